import ast
import subprocess
import sys

from notebook_runner import ROOT

from pdl1lib.inference.registry import METHODS, get_method_class

# Each package may import only those on earlier lines.
LAYERS = [
    {"__version__", "errors", "display"},
    {"files", "names"},
    {"cache", "cluster"},
    {"params", "parallel", "stats"},
    {"cohort", "slides"},
    {"figures", "models", "simulate"},
    {"datasets"},
    {"milts", "ihc"},
    {"baselines"},
    {"inference"},
    {"model_selection"},
    {"analysis"},
    {"run"},
    {"cli"},
]
LEVELS = {package: level for level, packages in enumerate(LAYERS) for package in packages}
PACKAGE = ROOT / "pdl1lib"


def list_imported_packages(node):
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        modules = [f"{node.module}.{alias.name}" for alias in node.names]
    else:
        return []
    return [module.split(".")[1] for module in modules if module.startswith("pdl1lib.")]


def test_packages_import_only_from_earlier_layers():
    violations = []
    for file in PACKAGE.rglob("*.py"):
        package = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = [name for node in ast.walk(ast.parse(file.read_bytes())) for name in list_imported_packages(node)]
        violations += [(file.name, name) for name in imported if name != package and LEVELS[name] >= LEVELS[package]]
    assert not violations


def test_a_method_name_appears_only_in_the_registry_and_the_methods_package():
    names = set(METHODS) - {"milts"}  # which is also the name of a parameter
    for file in PACKAGE.rglob("*.py"):
        if file.name != "registry.py" and file.parent.name not in ("milts", "baselines"):
            constants = {
                node.value for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Constant)
            }
            assert not names & constants, file
    assert [get_method_class(name).name for name in METHODS] == list(METHODS)


def test_the_package_and_its_parameters_load_without_torch():
    code = (
        "import sys, pdl1lib; assert not {'torch', 'pandas', 'numpy'} & set(sys.modules);"
        "import pdl1lib.run.study; pdl1lib.Cohort, pdl1lib.open_slide, pdl1lib.evaluate_predictions;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
