"""The manual's examples, and the steps of MILTS that a reader replaces in notebooks 03 and 04."""

import contextlib
import io
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from notebook_runner import ROOT

import pdl1lib
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json

LABEL_BOTTOM_TILES = "pseudo_labeler = lambda values, label, fraction: assign_pseudo_labels(-values, label, fraction)"
USE_MAXIMUM = "tile_statistics = lambda values: [values.max()]"


def run_edited_notebook(params_file, number, replacements=None):
    """Execute the cells in this process, with each key of `replacements` replaced in their source."""
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    namespace, edits = {}, {"params_file = None": f"params_file = {str(params_file)!r}"} | (replacements or {})
    for old, new in edits.items():
        assert any(old in cell for cell in cells)
        cells = [cell.replace(old, new) for cell in cells]
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            exec(cell, namespace)
    return namespace


def test_replaced_steps_change_the_predictions_and_bypass_the_cache(pixel_study, tmp_path):
    settings = {"method": "milts", "tiling": {"tile_px": 32}, "split": {"train": 0.4, "val": 0.3, "test": 0.3}}
    settings["mil"] = {"baselines": ["teacher_student_mean"]}
    (params_file := tmp_path / "study.yaml").write_text(yaml.safe_dump(pixel_study | settings))
    run, directory = partial(run_edited_notebook, params_file), tmp_path / "runs/study"

    def compute_scores(edits_03=None, edits_04=None):
        run("03", edits_03), run("04", edits_04)
        return read_csv(directory / "predictions.csv").set_index("patient_id")["score"]

    run("01"), run("02")
    original = compute_scores()
    assert not original.equals(compute_scores(edits_04={"tile_statistics = compute_tile_statistics": USE_MAXIMUM}))
    slide = read_csv(directory / "cohort.csv").drop_duplicates("patient_id", keep=False).iloc[0]
    with pytest.raises(InputError, match="code is not saved"):
        pdl1lib.load_model(directory / "model").predict(slide["path"])
    with pytest.raises(InputError, match="differs from"):
        pdl1lib.load_model(directory / "model", tile_statistics=lambda values: [values.min()])
    restored = pdl1lib.load_model(directory / "model", tile_statistics=lambda values: [values.max()])
    scores = read_csv(directory / "predictions.csv").set_index("patient_id")["score"]
    assert restored.predict(slide["path"]).score == pytest.approx(scores[slide["patient_id"]], abs=1e-5)

    edits = {"pseudo_labeler = assign_pseudo_labels": LABEL_BOTTOM_TILES}
    edits["study.build_method()"] = f"type(study.build_method())(**{pixel_study['milts'] | {'ema': 0.5}})"
    assert not original.equals(compute_scores(dict([next(iter(edits.items()))])))
    compute_scores(edits)
    assert run("06")["study"].build_method("supervised_mean").config.ema == 0.5
    cards = [read_json(directory / name / "card.json") for name in ("model", "baselines/teacher_student_mean")]
    assert cards[0]["parts"]["tiles-0"] == cards[1]["parts"]["tiles-0"]
    assert original.equals(compute_scores())


def test_a_pseudo_labeler_with_the_wrong_output_is_refused(pixel_study):
    class BrokenMilts(pdl1lib.MiltsClassifier):
        def fit(self, train, val):
            return self.fit_tile_classifier(train, val, lambda probabilities, *_: probabilities)

    cohort = pdl1lib.Cohort.from_tables(pixel_study["slides"], pixel_study["expression"])
    with pytest.raises(InputError, match="`pseudo_labeler` returned shape"):
        pdl1lib.fit_model(cohort, BrokenMilts(**pixel_study["milts"]), tiling={"tile_px": 32})


def test_the_manuals_examples_run(pixel_study, tmp_path, monkeypatch):
    """They run as written, except that the default network, tile size and schedule are small."""
    monkeypatch.chdir(shutil.copytree(Path(pixel_study["slides"]).parent, tmp_path / "study"))
    for name in ("fit_model", "cross_validate", "compare_methods"):
        options = {"encoder": pixel_study["milts"]["backbone"], "tiling": {"tile_px": 32}}
        monkeypatch.setattr(pdl1lib, name, partial(getattr(pdl1lib, name), **options))
    cohort = pdl1lib.Cohort.from_tables("slides.csv", "expression.tsv")
    pdl1lib.fit_model(cohort).save("runs/study/model")
    shutil.copy(cohort.slides["path"][0], "case.svs")
    schedule = ", ".join(f"{key}={value}" for key, value in pixel_study["milts"].items() if key != "backbone")
    namespace = {}
    for page in ("README.md", "docs/python-api.md"):
        examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        assert examples
        for example in examples:
            exec(example.replace("epochs=2", schedule), namespace)
    assert 0 <= namespace["restored"].predict("case.svs").score <= 1
    assert np.isfinite(namespace["result"].tiles[["x", "y", "size", "probability"]]).all(axis=None)
    assert "0.5 µm/px" in namespace["slide"]._repr_html_()
    assert namespace["figure"]._repr_png_()[0].startswith(b"\x89PNG")
    assert list(namespace["comparison"].index) == ["max_pool", "ridge"]
