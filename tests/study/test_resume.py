"""`embed` and `predict` resume, and lose no result on an interrupt, a kill, a failure or a second call."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from pdl1lib import files
from pdl1lib.cli import app
from pdl1lib.datasets.streaming import get_path_sources
from pdl1lib.errors import InputError, SlideError
from pdl1lib.inference import slide_jobs
from pdl1lib.inference.commands import embed
from pdl1lib.inference.result_store import OutputLayout, ResultStore
from pdl1lib.inference.slide_jobs import BOOKKEEPING_COLUMNS, SlideJob, SlideResult, run_slide_job
from pdl1lib.params.tiling import Tiling

RESNET18 = "timm/resnet18.tv_in1k"
LAYOUT = OutputLayout("table.csv", ["slide_id", "status", "text", *BOOKKEEPING_COLUMNS], [], [".copy", ".map"])


class CopyJob:
    """A slide is a text file. Its row and its outputs hold that text, which also selects the behaviour."""

    def __init__(self, directory):
        self.directory, self.output_directory = directory, directory / "out"
        self.computed_ids = []

    def write_slides(self, subdirectory="slides", **texts):
        for name, text in texts.items():
            files.write_text(self.directory / subdirectory / f"{name}.svs", text)
        return [self.directory / subdirectory / f"{name}.svs" for name in texts]

    def compute_result(self, source):
        self.computed_ids.append(source.slide_id)
        text = source.path.read_text() if source.path.exists() else "unreadable"
        if text == "interrupt":
            raise KeyboardInterrupt
        if text == "unreadable":
            return SlideResult({"status": "It cannot be read."})

        def write_files(directory):
            (directory / f"{source.slide_id}.copy").write_text(text)
            if text in ("fails late", "disk full"):
                raise SlideError("It failed late.") if text == "fails late" else OSError("No space left on device")
            if text != "no map":
                (directory / f"{source.slide_id}.map").write_text(text)

        return SlideResult({"status": "ok", "text": text}, write_files)

    def run_job(self, paths, mpp=None, **changes):
        self.computed_ids.clear()
        job = SlideJob("Copying", LAYOUT, "model-a", "auto", lambda sources: map(self.compute_result, sources))
        return run_slide_job(replace(job, **changes), get_path_sources(paths, mpp), self.output_directory)

    def read_table(self):
        return files.read_csv(self.output_directory / "table.csv", text=True).set_index("slide_id")

    def read_outputs(self):
        return {path.name: path.read_text() for path in self.output_directory.glob("[!.]*") if path.suffix != ".csv"}


@pytest.fixture
def job(tmp_path):
    return CopyJob(tmp_path)


def test_only_slides_whose_content_or_outputs_changed_are_recomputed(job):
    paths = job.write_slides(a="1", b="2", c="3", d="4")
    job.run_job(paths)
    job.write_slides(b="5")
    (job.output_directory / "c.map").unlink()
    (job.output_directory / "d.copy").write_text("")
    assert job.run_job(paths)["text"].tolist() == ["1", "5", "3", "4"]
    assert job.computed_ids == ["b", "c", "d"]
    (job.output_directory / "table.csv").unlink()
    job.run_job(paths)
    assert job.computed_ids == []
    assert job.read_table()["text"].to_dict() == {"a": "1", "b": "5", "c": "3", "d": "4"}


@pytest.mark.parametrize("change", [{"mpp": 0.25}, {"precision": "fp32"}, {"model_digest": "model-b"}])
def test_changed_settings_recompute_the_slide(job, change):
    paths = job.write_slides(a="1")
    job.run_job(paths)
    job.run_job(paths, **change)
    assert job.computed_ids == ["a"] and len(job.read_table()) == 1


def test_a_second_call_keeps_the_first_calls_rows_and_returns_its_own(job):
    job.run_job(job.write_slides(**{"007": "1", "a": "2"}))
    assert job.run_job(job.write_slides(b="3"))["slide_id"].tolist() == ["b"]
    assert job.read_table()["text"].to_dict() == {"007": "1", "a": "2", "b": "3"}


def test_an_interrupt_keeps_finished_and_earlier_results(job):
    job.run_job(job.write_slides(a="1", b="2", c="3"))
    with pytest.raises(KeyboardInterrupt):
        job.run_job(job.write_slides(a="4", b="interrupt", c="6"))
    assert job.read_table()["text"].to_dict() == {"a": "4", "b": "2", "c": "3"}
    assert [job.read_outputs()[f"{name}.map"] for name in "abc"] == ["4", "2", "3"]


@pytest.mark.parametrize("text", ["unreadable", "fails late"])
def test_a_failed_rerun_keeps_the_earlier_result_and_says_so(job, text):
    job.run_job(job.write_slides(a="1"))
    attempt = job.run_job(job.write_slides(a=text, b=text))
    assert "ok" not in set(attempt["status"]) and attempt["text"].isna().all()
    assert job.read_outputs() == {"a.copy": "1", "a.map": "1"}
    assert job.read_table().loc["a", ["status", "text", "rerun_error"]].tolist() == ["ok", "1", attempt["status"][0]]
    job.run_job(job.write_slides(a="1", b="2"))
    assert job.computed_ids == ["b"] and job.read_table()["rerun_error"].isna().all()


def test_a_full_disk_stops_the_job_and_publishes_no_partial_result(job):
    job.run_job(job.write_slides(a="1"))
    with pytest.raises(OSError, match="No space"):
        job.run_job(job.write_slides(b="2", a="disk full"))
    assert job.read_outputs() == {"a.copy": "1", "a.map": "1", "b.copy": "2", "b.map": "2"}
    assert job.read_table()["text"].to_dict() == {"a": "1", "b": "2"}


def test_a_stale_output_is_removed_with_its_row(job):
    job.run_job(job.write_slides(a="1"))
    job.run_job(job.write_slides(a="no map"))
    assert job.read_outputs() == {"a.copy": "no map"}


def test_another_model_may_replace_all_results_but_not_add_to_them(job, capsys):
    paths = job.write_slides(a="1", b="2")
    job.run_job(paths)
    with pytest.raises(InputError, match=r"another model.*such as b"):
        job.run_job(paths[:1], model_digest="model-b")
    assert job.computed_ids == []
    job.write_slides(b="unreadable")
    job.run_job(paths, model_digest="model-b")
    assert job.read_table()["model_id"].nunique() == 2
    assert "1 rows of table.csv, such as b" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a", "A"])
def test_a_different_slide_of_the_same_name_is_refused_and_a_moved_one_is_skipped(job, name):
    job.run_job(job.write_slides(a="1"))
    shutil.rmtree(job.directory / "slides")
    with pytest.raises(InputError, match="is a different slide"):
        job.run_job(job.write_slides("other", **{name: "2"}))
    job.run_job(job.write_slides("moved", a="1"))
    assert job.computed_ids == [] and job.read_outputs() == {"a.copy": "1", "a.map": "1"}


def test_a_directory_of_version_0_1_keeps_its_rows_and_files(job, capsys):
    names = ["table.csv", "a.copy", "a.map", "b.copy", "b.map"]
    for name in names:
        files.write_text(job.output_directory / name, "old")
    files.write_text(job.output_directory / "table.csv", "slide_id,status,text\na,ok,0.1234567890123456789\nb,ok,old\n")
    files.write_json(job.output_directory / ".pdl1-outputs.json", names)
    job.run_job(job.write_slides(b="no map", c="3"))
    assert job.read_table()["text"].to_dict() == {"a": "0.1234567890123456789", "b": "no map", "c": "3"}
    assert job.read_outputs() == {"a.copy": "old", "a.map": "old", "b.copy": "no map", "c.copy": "3", "c.map": "3"}
    assert "1 rows of table.csv, such as a" in capsys.readouterr().err


@pytest.mark.parametrize("rename_count", range(4))
def test_a_kill_between_any_two_renames_is_recovered(job, monkeypatch, rename_count):
    job.run_job(job.write_slides(a="1"))
    snapshot, renamed, replace_file = job.directory / "snapshot", [], Path.replace

    def snapshot_before_rename(path, target):
        if target.parent == job.output_directory:
            if len(renamed) == rename_count:
                shutil.copytree(job.output_directory, snapshot)
            renamed.append(target)
        return replace_file(path, target)

    monkeypatch.setattr(Path, "replace", snapshot_before_rename)
    paths = job.write_slides(a="2")
    job.run_job(paths)
    job.output_directory = snapshot
    job.run_job(paths)
    assert job.computed_ids == [] and job.read_outputs() == {"a.copy": "2", "a.map": "2"}
    assert job.read_table()["text"].tolist() == ["2"]


def test_files_are_written_in_another_thread_with_a_bounded_queue(job):
    backlogs, thread_ids = [], set()

    def write_slowly(_):
        time.sleep(0.01)
        thread_ids.add(threading.get_ident())
        backlogs.append(len(job.computed_ids) - len(backlogs))

    def compute_results(sources):
        return (replace(job.compute_result(source), write_files=write_slowly) for source in sources)

    job.run_job(job.write_slides(**{f"s{index}": "1" for index in range(12)}), compute_results=compute_results)
    assert threading.get_ident() not in thread_ids
    assert 1 < max(backlogs) <= slide_jobs.MAX_QUEUED_RESULTS + 1


def test_quick_results_share_commits(job, monkeypatch):
    commit_transaction, commits = ResultStore.commit_transaction, []
    monkeypatch.setattr(ResultStore, "commit_transaction", lambda store: commits.append(commit_transaction(store)))
    job.run_job(job.write_slides(**{f"s{index}": "1" for index in range(400)}))
    assert len(commits) < 100 and len(job.read_table()) == 400


KILLED_JOB = """
import sys, time
from pathlib import Path
from pdl1lib.cli import _interrupt_on_signals, _exit_on_error
from pdl1lib.inference.result_store import OutputLayout
from pdl1lib.inference.slide_jobs import SlideJob, SlideResult, run_slide_job
from pdl1lib.datasets.streaming import get_path_sources
import typer

def compute_results(sources):
    yield from [SlideResult({"status": "ok"})] * 3
    time.sleep(600)

def main(directory: Path):
    job = SlideJob("", OutputLayout("table.csv", ["slide_id", "status"], [], []), "", "auto", compute_results)
    with _exit_on_error(), _interrupt_on_signals():
        run_slide_job(job, get_path_sources(sorted(directory.glob("slides/*")), None), directory / "out")

typer.run(main)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_slow_slide_leaves_the_finished_rows(job, signal_number):
    job.write_slides(a="1", b="2", c="3", d="4")
    with subprocess.Popen([sys.executable, "-c", KILLED_JOB, job.directory], stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 120
        while not ((job.output_directory / "table.csv").exists() and len(job.read_table()) == 3):
            if process.poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        os.kill(process.pid, signal_number)
        messages = process.stderr.read().decode()
    assert job.read_table().index.tolist() == ["a", "b", "c"]
    if signal_number == signal.SIGTERM:
        assert process.returncode == 130 and "Traceback" not in messages
        assert messages.splitlines()[-1].startswith("Interrupted.")


def write_tile_directory(directory, seed):
    directory.mkdir()
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8)).save(directory / "tile.png")
    return directory


def test_embed_resumes_keeps_a_good_file_and_refuses_another_tiling(tmp_path):
    slides, output_directory = [write_tile_directory(tmp_path / name, ord(name)) for name in "ab"], tmp_path / "out"
    arguments = ["embed", *map(str, slides), "--out", str(output_directory), "--encoder", RESNET18, "--tile-px", "32"]
    assert CliRunner().invoke(app, arguments).stderr.startswith("Device: ")
    inodes = {path.name: path.stat().st_ino for path in output_directory.glob("*.h5")}
    (slides[1] / "tile.png").write_bytes(b"truncated")
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "Skipping 1 of 2" in result.stderr and "earlier result is kept" in result.stderr
    assert len(inodes) == 2 and inodes == {path.name: path.stat().st_ino for path in output_directory.glob("*.h5")}
    with pytest.raises(InputError, match="another model, encoder or tiling"):
        embed(slides[:1], output_directory, RESNET18, Tiling(tile_px=64))

    # Version 0.1 listed file names only, and its table held only the last call's slides.
    for name in (".pdl1-slides.json", "slides.csv"):
        (output_directory / name).unlink()
    (output_directory / ".pdl1-outputs.json").write_text(json.dumps(["a.h5", "b.h5", "slides.csv"]))
    with pytest.raises(InputError, match=r"b\.h5 was extracted with tile_px 32, not 64"):
        embed(slides[:1], output_directory, RESNET18, Tiling(tile_px=64))
    assert embed(slides[:1], output_directory, RESNET18, Tiling(tile_px=32))["status"].tolist() == ["ok"]
