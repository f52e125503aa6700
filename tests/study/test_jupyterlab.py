"""The main path in a real browser, with the command of `make lab`."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from feature_project import PATIENT_COUNT, inputs, project  # noqa: F401  fixtures
from notebook_runner import ROOT

from pdl1lib.files import read_csv

ERROR_BOX = ".jp-OutputArea-output[data-mime-type='application/vnd.jupyter.stderr']"


@pytest.fixture
def lab_url(project):  # noqa: F811
    (project / ".venv").symlink_to(sys.prefix)
    recipe = re.search(r"^lab:.*\n\t(.+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = (
        f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=test --expose-app-in-browser "
        "--LabApp.extension_manager=readonly "
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    )
    command = f"exec env {recipe.replace('$(BIN)', '.venv/bin').replace('$$', '$')} {options}"
    environment = os.environ | dict.fromkeys(
        ["JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"], str(project / ".lab")
    )
    environment["PATH"] = os.defpath  # the virtual environment is not activated
    server = subprocess.Popen(command, shell=True, cwd=project, env=environment, stderr=subprocess.PIPE, text=True)
    try:
        next(line for line in server.stderr if "is running at" in line)
        yield f"http://127.0.0.1:{port}/lab"
    finally:
        server.terminate()
        server.communicate()


@pytest.mark.slow
def test_the_main_path_with_edited_cells(project, lab_url):  # noqa: F811
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1300, "height": 1500})
        page.set_default_timeout(180_000)

        def run_all(notebook, *lines):
            """Append `lines` to the parameters cell and run all cells. Returns the text of each error box."""
            page.goto(f"{lab_url}/workspaces/{notebook}/tree/notebooks/{notebook}.ipynb?token=test")
            page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
            page.evaluate(
                """text => {
                    const cell = jupyterapp.shell.currentWidget.model.cells.get(1).sharedModel;
                    cell.setSource(cell.getSource() + text);
                }""",
                "\n".join(["", "params_file = 'params/own.yaml'", *lines]),
            )
            page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').catch(() => {})")
            page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(0)")
            page.get_by_text("Parameters in force").wait_for()
            page.screenshot(path=project / f"{notebook}.png")
            return page.locator(ERROR_BOX).all_text_contents()

        assert run_all("03_milts_training", "!pdl1 --help") == []
        assert page.get_by_text("Skipped. ").count() == 1 and page.get_by_text("Usage: pdl1").count() == 1
        assert page.request.get(lab_url.replace("/lab", "/api/contents/params/own.yaml?token=test")).ok
        (error,) = run_all("05_evaluation")
        assert "Run notebooks 01, 02 and 04 first" in error
        for notebook in ("01_tiling", "02_labels_splits", "04_slide_aggregation"):
            assert not [text for text in run_all(notebook, "threshold = 'median'") if "Error" in text]
    assert read_csv(project / "runs/own/predictions.csv")["label"].sum() == PATIENT_COUNT / 2
