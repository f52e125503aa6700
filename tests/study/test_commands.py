"""`pdl1 run` and papermill with real kernels."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from notebook_runner import PDL1, ROOT, pdl1, run_notebooks
from typer.testing import CliRunner

from pdl1lib.cli import app
from pdl1lib.files import lock_directory, read_csv, read_json
from pdl1lib.run.execute import run_study
from pdl1lib.run.params_files import load_params
from pdl1lib.run.source_code import find_notebooks

MAIN_JOB = "01,02,03,04"


def same_predictions(first, second):
    return (first / "predictions.csv").read_bytes() == (second / "predictions.csv").read_bytes()


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_every_notebook_runs(reported):
    stages = read_json(reported / "provenance.json")["stages"]
    assert [stage["status"] for stage in stages.values()] == ["done"] * 12
    for figure in (reported / "figures").glob("*.png"):
        assert figure.with_suffix(".pdf").exists() and len(read_csv(figure.with_suffix(".csv")))


def test_notebooks_hold_tissue_as_jpeg_and_the_report_shows_every_figure(reported):
    kinds = {}
    for notebook in (reported / "notebooks").glob("*.ipynb"):
        page = (reported / f"report/{notebook.stem}.html").read_text()
        for output in (output for cell in read_json(notebook)["cells"] for output in cell.get("outputs", [])):
            if name := output.get("metadata", {}).get("pdl1_figure"):
                kinds[name] = set(output["data"])
                assert f'src="figures/{name}.webp"' in page
    assert "image/jpeg" in kinds["01_contact_sheet_1"] and "image/png" in kinds["05_performance"]


def test_pdl1_run_gives_the_same_predictions_as_the_cells_alone(reported, trained):
    assert same_predictions(reported, trained)


def test_a_rerun_does_nothing(cohort, reported):
    before = {path: path.stat().st_mtime_ns for path in reported.glob("[nrf]*/**/*.*")}
    result = invoke("run", cohort / "everything.yaml")
    assert result.output.count("up to date") == 12
    assert result.stdout.splitlines()[-1] == str(reported / "report/index.html")
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_the_report_is_safe_to_send(cohort, reported):
    pages = [path for path in (reported / "report").rglob("*") if path.suffix in (".html", ".csv")]
    assert len([page for page in pages if page.suffix == ".html"]) == 14
    for page in pages:
        text = re.sub(r'srcdoc=".*?"', "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for private in ("Smith", "<b>out", str(cohort), str(ROOT)):
            assert private not in text, page.name
        assert not re.search(r'(src|href)="(https?:)?//', text)
    key, cases = read_csv(reported / "id_key.csv", text=True), (reported / "report/cases.html").read_text()
    first = read_csv(reported / "cases.csv")["patient_id"][0]
    assert key.set_index("id")["code"][first] in cases


def test_plain_papermill_reads_paths_from_the_params_files_folder(cohort, trained, tmp_path):
    papermill = [Path(sys.executable).with_name("papermill"), ROOT / "notebooks/02_labels_splits.ipynb", "out.ipynb"]
    done = subprocess.run(
        [*papermill, "-f", cohort / "study.yaml", "-p", "out", "run"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run/labels.csv").read_bytes() == (trained / "labels.csv").read_bytes()


def test_a_misspelt_parameter_or_a_busy_folder_stops_before_any_work(cohort, tmp_path):
    result = invoke("run", cohort / "study.yaml", "--out", tmp_path / "run", "-p", "milts.epoch", "1")
    assert result.exit_code == 1 and "Did you mean `milts.epochs`" in result.output
    assert not (tmp_path / "run").exists()
    with lock_directory(tmp_path):
        assert "Another pdl1 command" in invoke("run", cohort / "study.yaml", "--out", tmp_path).output


def test_a_killed_kernel_is_explained(tmp_path):
    notebook = read_json(find_notebooks(ROOT / "params/demo.yaml", ["03"])[0])
    notebook["cells"][2]["source"] = "import os; os.kill(os.getpid(), 9)"
    path = tmp_path / "03_milts_training.ipynb"
    path.write_text(json.dumps(notebook))
    outcome = run_study(load_params(None, {"out": tmp_path / "run"}), [path])
    assert "lack of memory" in outcome.failures["03_milts_training"]
    assert "failed" in (tmp_path / "run/report/index.html").read_text()


def test_init_copies_the_notebooks_and_keeps_edits(tmp_path):
    invoke("init", tmp_path)
    (tmp_path / "params/demo.yaml").write_text("seed: 1")
    assert invoke("init", tmp_path).exit_code == 0
    assert (tmp_path / "params/demo.yaml").read_text() == "seed: 1"
    assert [path.parent for path in find_notebooks(tmp_path / "params/demo.yaml")] == [tmp_path / "notebooks"] * 12


@pytest.mark.slow
def test_after_a_kill_at_each_stage_the_same_command_gives_the_same_predictions(cohort, trained, tmp_path):
    words = ["run", cohort / "study.yaml", "--only", MAIN_JOB, "--out", tmp_path, "-p", "cache", tmp_path / "cache"]
    for sign in (
        "labels.csv",
        "cache/tiles/*/tiles.pack",
        "cache/checkpoints/[!.]*",
        "cache/features/*/[!.]*",
        "model/*",
    ):
        process = subprocess.Popen([PDL1, *words], stderr=subprocess.DEVNULL, start_new_session=True)
        while process.poll() is None and not any(tmp_path.glob(sign)):
            time.sleep(0.01)
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            victim.kill()
        assert process.wait() == -signal.SIGKILL, sign
    assert pdl1(*words).returncode == 0
    assert same_predictions(tmp_path, trained)


@pytest.mark.slow
def test_after_a_full_disk_the_same_command_gives_the_same_predictions(cohort, trained, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    words = ["run", cohort / "study.yaml", "--only", MAIN_JOB, "--out", tmp_path, "-p", "cache", tmp_path / "cache"]
    try:
        for size in ("20m", "210m", "1g"):  # full while tiling, then at the checkpoint, then at the model
            failed = pdl1(*words)
            assert failed.returncode == 1
            assert "disk is full" in failed.stderr and "Traceback" not in failed.stderr, failed.stderr
            subprocess.run(["mount", "-o", f"remount,size={size}", tmp_path], check=True)
        assert pdl1(*words).returncode == 0
        assert same_predictions(tmp_path, trained)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
def test_many_studies_share_tiles_and_go_on_past_a_failure(cohort, tmp_path):
    base = {"extends": str(cohort / "study.yaml"), "method": "mean_logistic", "external": [], "cache": None}
    studies = {"broken": {"gene": "ABSENT"}, "median": {"threshold": "median"}, "tertile": {}}
    for name, values in studies.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(base | values))
    result = pdl1("run", *sorted(tmp_path.glob("*.yaml")), "--only", "01,02,04,05,10", "--out", tmp_path / "runs")
    assert result.returncode == 1
    assert [line.split()[1] for line in result.stdout.splitlines()[:3]] == ["FAILED", "ok", "ok"]
    assert len(list((tmp_path / "runs/cache/tiles").iterdir())) == len(pd.read_csv(cohort / "slides.csv")) - 1
    assert "median" in (tmp_path / "runs/pan_cancer/report/10_pan_cancer.html").read_text()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    distributed = pytest.importorskip("distributed")
    import torch

    from pdl1lib.cluster import load_security

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    threads = {name: torch.get_num_threads() for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "env": threads}
    with distributed.LocalCluster(protocol="tls", security=load_security(), **options) as started:
        yield started


def run_and_kill_a_worker(cluster, folder, sign, *words):
    words = [*words, "--only", MAIN_JOB, "--out", folder, "-p", "cache", folder / "cache"]
    process = subprocess.Popen([PDL1, "run", *words, "-p", "scheduler", cluster.scheduler_address])
    while process.poll() is None and not any(folder.glob(sign)):
        time.sleep(0.01)
    busy = next(worker for worker in cluster.scheduler.workers.values() if worker.processing)
    os.kill(busy.pid, signal.SIGKILL)
    assert process.wait() == 0


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_result(cohort, trained, cluster, tmp_path):
    run_and_kill_a_worker(cluster, tmp_path, "cache/features/*/*.h5", cohort / "study.yaml")
    assert same_predictions(tmp_path, trained)


@pytest.mark.slow
def test_whole_studies_on_a_cluster_that_loses_a_worker_give_the_local_results(cohort, trained, cluster, tmp_path):
    for name, method in (("first", "milts"), ("second", "ridge")):
        (tmp_path / f"{name}.yaml").write_text(
            yaml.safe_dump({"extends": str(cohort / "study.yaml"), "method": method})
        )
    run_and_kill_a_worker(cluster, tmp_path / "runs", "cache/tiles/*/grid.npz", *sorted(tmp_path.glob("*.yaml")))
    local = run_notebooks(tmp_path / "second.yaml", "01 02 04", out=tmp_path / "local")
    assert same_predictions(tmp_path / "runs/first", trained)
    assert same_predictions(tmp_path / "runs/second", local)


@pytest.mark.slow
def test_the_report_works_in_a_browser_with_no_network(reported):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        for path in sorted((reported / "report").glob("*.html")):
            page.goto(path.as_uri())
            assert page.evaluate("[...document.images].every(image => image.loading == 'lazy' || image.naturalWidth)")
        page.goto((reported / "report/07_heatmaps.html").as_uri())
        page.frame_locator("iframe").first.get_by_text("Heatmap").click()
        page.get_by_role("link", name="Cases").click()
        page.get_by_role("button", name="Score").click()
        scores = [float(text) for text in page.locator("td:nth-child(2)").all_inner_texts()]
    assert len(scores) > 2 and scores == sorted(scores)
    assert not errors
    assert all(url.startswith(("file:", "data:", "blob:")) for url in requests)


@pytest.mark.slow
def test_run_all_in_jupyterlab_follows_a_changed_parameter(cohort, trained, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "params").mkdir()
    (tmp_path / "params/demo.yaml").write_text(yaml.safe_dump({"extends": str(cohort / "study.yaml"), "out": "../run"}))
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    options += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    settings = {name: str(tmp_path / "lab") for name in ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR")}
    lab = [Path(sys.executable).with_name("jupyter-lab"), *options]
    server = subprocess.Popen(lab, cwd=tmp_path, env=os.environ | settings, stderr=subprocess.PIPE, text=True)
    try:
        next(line for line in server.stderr if "is running at" in line)
        with playwright.sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1200, "height": 6000})
            page.set_default_timeout(120_000)

            def run_all(name, change=("", "")):
                stamp = tmp_path / "run/.pdl1" / f"{name}.json"
                before = stamp.stat().st_mtime_ns
                page.goto(f"http://127.0.0.1:{port}/lab/workspaces/{name}/tree/notebooks/{name}.ipynb?token=test")
                page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
                edit = "cell => cell.setSource(cell.getSource().replace(...change))"
                page.evaluate(
                    f"change => ({edit})(jupyterapp.shell.currentWidget.model.cells.get(1).sharedModel)", list(change)
                )
                page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
                assert stamp.stat().st_mtime_ns > before

            run_all("07_heatmaps")
            page.frame_locator("iframe[title='Slide viewer']").get_by_text("Heatmap").click()
            page.screenshot(path=tmp_path / "lab.png")
            assert (tmp_path / "run/cases.csv").read_bytes() == (trained / "cases.csv").read_bytes()
            run_all("02_labels_splits", ("threshold = None", 'threshold = "median"'))
        assert read_csv(tmp_path / "run/labels.csv")["label"].sum() == 12
    finally:
        server.terminate()
        server.communicate()
