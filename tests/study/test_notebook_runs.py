"""Notebooks in a real kernel with an edited parameters cell, and what an error, a skip or an interrupt leaves."""

# ruff: noqa: F811  imported fixtures
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from feature_project import PATIENT_COUNT, inputs, project  # noqa: F401
from jupyter_client.manager import start_new_kernel
from notebook_runner import PDL1, ROOT, pdl1, run_notebooks

from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json
from pdl1lib.run import Run, staging
from pdl1lib.run.params_files import load_params
from pdl1lib.run.provenance import ProvenanceStore, initialize_run_directory


class Kernel:
    """Executes cells as JupyterLab does: with a cell id, and whether or not an earlier cell failed."""

    def __init__(self, client):
        self.client, self.messages = client, []

    def execute_cell(self, source, cell_id="scratch"):
        content = {"code": source, "silent": False, "store_history": True, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(request)
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                self.messages.append(message["content"])
                if message["content"].get("execution_state") == "idle":
                    reply = self.client.get_shell_msg(timeout=300)
                    while reply["parent_header"]["msg_id"] != request["header"]["msg_id"]:
                        reply = self.client.get_shell_msg(timeout=300)
                    return reply["content"].get("ename"), reply["content"].get("evalue")

    def get_displayed(self, mime_type):
        return "\n".join(message.get("data", {}).get(mime_type, "") for message in self.messages)

    def get_error_lines(self):
        """What JupyterLab would display in red boxes."""
        return [line for message in self.messages for text in message.get("traceback", []) for line in text.split("\n")]

    def execute_notebook(self, number, cell_count=None, **values):
        """Edit the parameters cell and run all cells. Returns the first error's class and message."""
        self.messages.clear()
        for cell in read_code_cells(number, values)[:cell_count]:
            if (error := self.execute_cell(cell["source"], cell["id"]))[0]:
                return error
        return None

    def execute_last_cell(self, number):
        return self.execute_cell("run.finish()", read_code_cells(number, {})[-1]["id"])


@pytest.fixture(scope="module")
def kernel_client():
    manager, client = start_new_kernel(startup_timeout=300, extra_arguments=["--HistoryManager.enabled=False"])
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(kernel_client, project):
    kernel = Kernel(kernel_client)
    kernel.execute_cell(f"import os; os.chdir({str(project / 'notebooks')!r}); get_ipython().reset()")
    return kernel


def read_code_cells(number, values):
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    cells = [cell | {"source": "".join(cell["source"])} for cell in read_json(path)["cells"]]
    cells = [cell for cell in cells if cell["cell_type"] == "code"]
    cells[0]["source"] += "".join(f"\n{key} = {value!r}" for key, value in values.items())
    return cells


def edit_notebook(path, cell_index, transform):
    notebook = read_json(path)
    cell = notebook["cells"][cell_index]
    cell["source"] = transform("".join(cell["source"]))
    path.write_text(json.dumps(notebook))


def read_results(run_directory):
    """The bytes of every result file."""
    paths = [path for path in run_directory.rglob("*") if path.is_file()]
    files = {str(path.relative_to(run_directory)): path.read_bytes() for path in paths}
    return {
        name: content for name, content in files.items() if not name.startswith((".", "cache", "provenance", "id_key"))
    }


def get_status(run_directory, notebook):
    return read_json(run_directory / "provenance.json")["stages"][notebook]["status"]


def test_slides_alone_gets_the_defaults_coded_ids_and_its_own_run_directory(kernel, project, inputs):
    assert kernel.execute_notebook("01", slides=inputs["slides"]) is None
    (run_directory,) = (project / "runs").iterdir()
    assert run_directory.name.startswith("study-") and str(run_directory) in str(kernel.messages)
    params = read_json(run_directory / "provenance.json")["params"]
    assert (params["simulate"], params["method"], params["tiling"]["tile_px"]) == (None, "ridge", 256)
    assert kernel.execute_cell("assert run.public('Okafor00').startswith('id-')")[0] is None

    assert kernel.execute_notebook("02", **inputs) is None
    assert get_status(run_directory, "01_tiling") == get_status(run_directory, "02_labels_splits") == "done"


def test_the_demo_file_is_refused_with_real_slides(kernel, project, inputs):
    error = kernel.execute_notebook("01", params_file="params/demo.yaml", slides=inputs["slides"])
    assert error[0] == "InputError" and "`simulate` cannot be combined with `slides`" in error[1]
    assert not (project / "runs").exists()


def test_each_name_has_its_run_directory_and_a_name_alone_continues_that_run(kernel, project, inputs):
    assert kernel.execute_notebook("02", name="median", threshold="median", **inputs) is None
    assert kernel.execute_notebook("02", name="quartile", threshold="quartile", **inputs) is None
    assert kernel.execute_notebook("01", name="median") is None
    positive_counts = {path.name: read_csv(path / "labels.csv")["label"].sum() for path in project.glob("runs/*")}
    assert positive_counts == {"median": PATIENT_COUNT / 2, "quartile": PATIENT_COUNT / 4}
    assert len(read_csv(project / "runs/median/slides.csv")) == PATIENT_COUNT
    assert get_status(project / "runs/median", "02_labels_splits") == "done"


def test_only_the_latest_parameters_cell_counts(kernel, project):
    assert "Did you mean `threshold`" in kernel.execute_notebook("02", treshold="median")[1]
    assert kernel.execute_notebook("01", 2, params_file="params/own.yaml", seed=7) is None
    kernel.execute_cell("model = object()")
    assert kernel.execute_notebook("09", 2, params_file="params/own.yaml")[0] == "NotebookSkipped"
    assert read_json(project / "runs/own/provenance.json")["params"]["seed"] == 0


def test_a_variable_that_reuses_a_key_of_the_cell_is_no_parameter(kernel):
    assert kernel.execute_notebook("02", 1, params_file="params/own.yaml", seed=7) is None
    kernel.execute_cell("for seed in range(3): threshold = object()")
    assert kernel.execute_cell(read_code_cells("02", {})[1]["source"])[0] is None
    assert kernel.execute_cell("assert (run.params.seed, run.params.threshold, seed) == (7, None, 2)")[0] is None


def test_a_key_of_a_section_is_refused_with_its_full_name(kernel):
    kernel.execute_notebook("01", params_file="params/own.yaml", tile_px=128)
    assert kernel.get_error_lines()[1:] == ["  `tile_px` is not a parameter. Did you mean `tiling.tile_px`?"]


def test_values_in_force_are_displayed_in_a_format_that_the_report_omits(kernel, project):
    assert kernel.execute_notebook("02", 2, params_file="params/own.yaml", seed=7) is None
    lines = {line.strip() for line in kernel.get_displayed("text/markdown").splitlines()}
    assert lines >= {f"Run directory: {project / 'runs/own'}", "folds = 2", "seed = 7", "threshold = 'tertile'"}
    assert str(project) not in kernel.get_displayed("text/html") + kernel.get_displayed("text/plain")


def test_an_edit_without_open_run_stops_the_next_step(kernel, project):
    assert kernel.execute_notebook("02", params_file="params/own.yaml") is None
    for threshold, expected_error in (("median", "IncompleteRunError"), (None, None)):
        kernel.execute_notebook("02", 1, params_file="params/own.yaml", threshold=threshold)
        for cell in read_code_cells("02", {})[2:]:
            assert kernel.execute_cell(cell["source"], cell["id"])[0] == expected_error
        assert all(
            "`threshold` in the parameters cell has not taken effect" in line for line in kernel.get_error_lines()
        )
        assert read_csv(project / "runs/own/labels.csv")["label"].sum() == PATIENT_COUNT / 3


def test_a_changed_parameter_gives_one_line_whose_remedy_works(kernel, project):
    changes = {"threshold": "median", "seed": 3}
    run_notebooks(project / "params/own.yaml", "01 02", **changes)
    kernel.execute_notebook("04", params_file="params/own.yaml")
    (line,) = kernel.get_error_lines()
    assert "have `seed = 3`, `threshold = 'median'`, and this notebook has `seed = 0`, `threshold = None`" in line
    assert kernel.execute_notebook("04", 2, params_file="params/own.yaml", **changes) is None


def test_a_changed_key_of_a_section_is_shown_alone(kernel, project):
    run_notebooks(project / "params/own.yaml", "01 02", tiling={"tile_px": 128})
    message = kernel.execute_notebook("04", params_file="params/own.yaml")[1]
    assert "have `tiling = {'tile_px': 128}`, and this notebook has `tiling = {'tile_px': 256}`" in message


def test_notebook_04_reports_a_method_that_differs_from_that_of_03(kernel, project, monkeypatch):
    monkeypatch.setattr("pdl1lib.run.notebook.REQUIRED_OUTPUTS", {})
    run = Run("03_milts_training", load_params(project / "params/own.yaml", {"method": "milts"}))
    run.write_json("tile_models/training.json", run.params.method)
    run.finish()
    kernel.execute_notebook("04", params_file="params/own.yaml")
    assert "To use that tile model, set `method = &#x27;milts&#x27;`" in kernel.get_displayed("text/html")


@pytest.mark.parametrize(
    "values",
    [
        {"params_file": "absent.yaml"},
        {"params_file": 3},
        {"slides": "absent.csv"},
        {"slides": "params"},
        {"params_file": "params/own.yaml", "expression": "params/demo.yaml"},
        {"params_file": "params/own.yaml", "model": "absent"},
        {"params_file": "params/own.yaml", "gene": "ABSENT"},
        {"params_file": "params/own.yaml", "folds": 100},
        {"params_file": "params/own.yaml", "out": "params"},
    ],
)
def test_an_input_error_displays_no_traceback(kernel, values):
    kind, message = kernel.execute_notebook("02", **values)
    assert "\n".join(kernel.get_error_lines()) == f"{kind}: {message}"


def test_papermill_stops_at_a_skip_and_succeeds(project):
    notebook, output = project / "notebooks/12_ihc_correlation.ipynb", project / "out.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, output, "-p", "params_file", "params/own.yaml"]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    assert read_json(output)["cells"][-1]["execution_count"] is None
    assert get_status(project / "runs/own", "12_ihc_correlation").startswith("skipped")


def test_running_too_early_gives_one_line_that_names_the_notebooks(kernel, project, inputs):
    study = {"params_file": "params/own.yaml", "immune": inputs["expression"]}
    expected = dict.fromkeys(["05", "06", "07", "09"], "notebooks 01, 02 and 04")
    for number, notebooks in (expected | {"04": "notebooks 01 and 02", "10": "notebooks 01, 02, 04 and 05"}).items():
        kernel.execute_notebook(number, **study)
        lines = kernel.get_error_lines()
        assert len(lines) == 1 and f"Run {notebooks} first" in lines[0], "\n".join(lines)
    run_notebooks(project / "params/own.yaml", "01 02")
    assert "Run notebook 04 first" in kernel.execute_notebook("05", **study)[1]


def test_a_skip_displays_no_error_and_stops_later_cells(kernel):
    assert kernel.execute_notebook("12", params_file="params/own.yaml")[0] == "NotebookSkipped"
    assert kernel.execute_last_cell("12")[0] == "NotebookSkipped"
    assert kernel.get_displayed("text/html").count("Skipped. There are no paired sections.") == 2
    assert not [message for message in kernel.messages if "traceback" in message or message.get("name") == "stderr"]


def test_the_owner_sees_the_id_and_path_of_a_failed_slide(kernel, project, inputs):
    directory = shutil.copytree(Path(inputs["slides"]).parent, project / "data")
    (directory / "Okafor07.h5").unlink()
    assert kernel.execute_notebook("01", name="own", slides="data/slides.csv") is None
    assert "<td>Okafor07</td>" in kernel.get_displayed("text/html")
    assert f"<td>{directory / 'Okafor07.h5'}</td>" in kernel.get_displayed("text/html")
    assert "Okafor07" in set(read_csv(project / "runs/own/id_key.csv")["id"])


def test_relative_paths_start_at_the_project_directory(kernel, project, inputs):
    shutil.copytree(project / "params", project / "notebooks/params")
    kernel.execute_cell("from pathlib import Path, PosixPath")
    paths = {"params_file": "params/own.yaml", "slides": "a.csv", "expression": Path("b.csv"), "out": "results"}
    assert kernel.execute_notebook("02", 2, **paths) is None
    displayed = kernel.get_displayed("text/markdown")
    assert all(str(project / path) in displayed for path in paths.values())


def test_a_simulated_study_never_overwrites_a_real_one(project):
    run_directory = run_notebooks(project / "params/own.yaml", "02")
    with pytest.raises(InputError, match="holds a study of your own data"):
        run_notebooks(project / "params/demo.yaml", "02", out=run_directory)


def test_an_error_a_partial_execution_or_a_skip_changes_no_result(kernel, project):
    run_directory = run_notebooks(project / "params/own.yaml", "01 02 04")
    expected = read_results(run_directory)
    study = {"params_file": "params/own.yaml", "evaluation": {"rule_out_sensitivity": 0.5}}

    assert kernel.execute_notebook("04", 2, **study) is None
    assert kernel.execute_last_cell("04")[0] == "IncompleteRunError"
    assert read_results(run_directory) == expected

    assert kernel.execute_notebook("04", -1, **study) is None
    kernel.execute_cell("1 / 0", "added-cell")
    assert "failed with ZeroDivisionError" in kernel.execute_last_cell("04")[1]
    assert read_results(run_directory) == expected
    assert get_status(run_directory, "04_slide_aggregation") == "failed"

    kernel.execute_cell("1 / 1", "added-cell")
    assert kernel.execute_last_cell("04")[0] is None
    assert (run_directory / "model/card.json").read_bytes() != expected["model/card.json"]
    assert get_status(run_directory, "04_slide_aggregation") == "done"

    expected = read_results(run_directory)
    (project / "params/own.yaml").write_text("seed: 0")
    assert kernel.execute_notebook("04", **study)[0] == "NotebookSkipped"
    kernel.execute_last_cell("04")
    assert read_results(run_directory) == expected
    assert get_status(run_directory, "04_slide_aggregation").startswith("skipped")


def test_an_interrupted_commit_is_completed_by_the_next_notebook(tmp_path, monkeypatch):
    def write_outputs(value):
        run = Run("20_custom", load_params(None, {"out": tmp_path}))
        run.get_output_path("directory").mkdir(exist_ok=True)
        for path in (
            run.get_output_path("a.json"),
            run.get_output_path("directory") / "file.json",
            run.get_output_path("z.json"),
        ):
            path.write_text(value)
        run.finish()

    def move_until_directory(source, destination):
        if destination.name == "directory":
            raise KeyboardInterrupt
        source.replace(destination)

    write_outputs("old")
    (tmp_path / "directory/notes.txt").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging.shutil, "move", move_until_directory)
        write_outputs("new")
    Run("21_custom", load_params(None, {"out": tmp_path}))
    expected = dict.fromkeys(["a.json", "directory/file.json", "z.json"], b"new") | {"directory/notes.txt": b"mine"}
    assert read_results(tmp_path) == expected
    assert ProvenanceStore(tmp_path).are_outputs_intact("20_custom")


def test_superseded_files_are_deleted_only_after_pdl1_run_has_executed_every_cell(tmp_path):
    for names in (["kept.json", "old.json", "edited.json"], ["kept.json"]):
        run = Run("20_custom", load_params(None, {"out": tmp_path}))
        for name in names:
            run.write_json(name, 1)
        run.finish()
    (tmp_path / "edited.json").write_text("2")
    assert (tmp_path / "old.json").exists() and ProvenanceStore(tmp_path).get_valid_output("old.json") is None
    ProvenanceStore(tmp_path).record_code_digest("20_custom", "code")
    assert set(read_results(tmp_path)) == {"kept.json", "edited.json"}


def test_an_unwritable_run_directory_suggests_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"is not writable .* --out"):
        initialize_run_directory(tmp_path / "file/runs/study")


def test_pdl1_run_ignores_saved_values_a_long_tmpdir_and_a_foreign_kernel(project):
    saved_values = '\nthreshold = "median"\nslides = "absent.csv"\nseed = 5'
    edit_notebook(project / "notebooks/02_labels_splits.ipynb", 1, lambda source: source + saved_values)
    temporary, kernel_directory = project / ("t" * 110), project / "jupyter/kernels/python3"
    temporary.mkdir()
    kernel_directory.mkdir(parents=True)
    spec = {"argv": [sys.executable, "-c", "raise SystemExit(1)"], "display_name": "Other", "language": "python"}
    (kernel_directory / "kernel.json").write_text(json.dumps(spec))
    environment = os.environ | {"TMPDIR": str(temporary), "JUPYTER_PATH": str(project / "jupyter")}
    result = pdl1("run", project / "params/own.yaml", "--only", "02", "--out", project / "{run}", env=environment)
    assert result.returncode == 0, result.stderr
    assert read_csv(project / "{run}/labels.csv")["label"].sum() == PATIENT_COUNT / 3
    assert read_json(project / "{run}/provenance.json")["seed"] == 0


@pytest.mark.slow
def test_pdl1_run_keeps_every_result_after_an_interrupt_or_an_error(project):
    notebook, run_directory = project / "notebooks/02_labels_splits.ipynb", project / "runs/own"
    arguments = ["run", project / "params/own.yaml", "--only", "02"]
    assert pdl1(*arguments).returncode == 0
    expected = read_results(run_directory)
    arguments += ["-p", "threshold", "median"]

    marker = project / "last_cell_started"
    edit_notebook(notebook, -1, lambda _: f"open({str(marker)!r}, 'w'); import time; time.sleep(600)")
    process = subprocess.Popen(
        [PDL1, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not marker.exists():
        time.sleep(0.05)
    kernels = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    lines = process.communicate(timeout=60)[1].strip().splitlines()
    assert process.returncode == 130 and len(lines) == 3 and "Interrupted" in lines[-1], lines
    assert not any(child.is_running() for child in kernels)
    assert read_results(run_directory) == expected

    for source, message in (("1 / 0", "02_labels_splits.failed.ipynb"), ("pass", "without calling `run.finish()`")):
        edit_notebook(notebook, -1, lambda _, source=source: source)
        assert message in pdl1(*arguments).stderr
        assert get_status(run_directory, "02_labels_splits") == "failed"
        actual = read_results(run_directory)
        assert all(actual[name.replace("report", "previous_report", 1)] == expected[name] for name in expected)

    shutil.copy(ROOT / "notebooks" / notebook.name, notebook)
    assert pdl1(*arguments).returncode == 0
    assert set(read_results(run_directory)) == set(expected)
    assert read_csv(run_directory / "labels.csv")["label"].sum() == PATIENT_COUNT / 2


@pytest.mark.slow
def test_no_id_path_password_or_traceback_reaches_the_report(project, inputs):
    directory = shutil.copytree(Path(inputs["slides"]).parent, project / "Ada Okafor/PD L1")
    (directory / "Okafor00.h5").write_text("damaged")
    values = {"slides": directory / "slides.csv", "slide_folder": directory, "immune": directory / "Okafor.csv"}
    values |= {"expression": (directory / "expression.csv").rename(directory / "Okafor RNA.csv")}
    values |= {"fetch": {"api": "https://ada:Okafor@example.invalid"}}
    (project / "params/own.yaml").write_text(json.dumps(values, default=str))
    edit_notebook(project / "notebooks/04_slide_aggregation.ipynb", -1, lambda _: "open(f'{run.params.slides}.x')")
    result = pdl1("run", project / "params/own.yaml", "--only", "01,02,04")
    assert "Okafor/PD L1/slides.csv.x" in result.stderr
    pages = [path for path in (project / "runs/own/report").rglob("*") if path.suffix in (".html", ".csv")]
    assert "1 not used" in (project / "runs/own/report/index.html").read_text()
    secret = initialize_run_directory(project / "runs/own")
    for page in pages:
        assert not [text for text in ("Okafor", "PD L1", str(project), secret, "Traceback") if text in page.read_text()]
