"""Runs the real notebooks' cells in this process, which avoids starting a kernel for each test."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

from pdl1lib.run.params_files import load_params

ROOT = Path(__file__).parents[1]
PDL1 = str(Path(sys.executable).with_name("pdl1"))


def run_notebooks(params_file, numbers, **overrides):
    for number in numbers.split():
        (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
        namespace = {}  # with no input history, every key in it is a parameter
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            for cell in json.loads(path.read_bytes())["cells"]:
                if cell["cell_type"] == "code":
                    exec(compile("".join(cell["source"]), path.name, "exec"), namespace)
                if "parameters" in cell["metadata"].get("tags", []):
                    namespace |= {"params_file": str(params_file)} | overrides
    return load_params(params_file, overrides).out


def pdl1(*arguments, **options):
    return subprocess.run([PDL1, *map(str, arguments)], capture_output=True, text=True, **options)
