from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from notebook_runner import run_notebooks
from null_hypothesis import assert_chance_level
from sklearn.metrics import roc_auc_score

import pdl1lib
from pdl1lib.datasets.bags import Fold
from pdl1lib.errors import CollapseError, InputError, SlideError
from pdl1lib.files import read_csv
from pdl1lib.inference.commands import predict


class FirstFeatureClassifier:
    def __init__(self):
        self.fitted_slides = []

    def fit(self, train, val):
        self.fitted_slides += [bag.slide_id for split in (train, val) for bag in split]
        self.state = {
            "center": np.mean([bag.features[:, 0].mean() for bag in train]),
            "scales": (torch.ones(1), np.ones(1)),
        }
        return self

    def predict_score(self, bag):
        assert not hasattr(bag, "label")
        return 1 / (1 + np.exp((self.state["center"] - bag.features[:, 0].mean()) * self.state["scales"][1] / 4))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture(scope="module")
def cohort(feature_tables):
    return pdl1lib.Cohort.from_tables(*feature_tables)


def test_cross_validation_equals_the_notebooks(feature_tables, cohort, tmp_path):
    for name, table in zip(("slides", "expression"), feature_tables, strict=True):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "study.yaml").write_text(
        yaml.safe_dump({"slides": "slides.csv", "expression": "expression.csv", "seed": 3})
    )
    run_directory = run_notebooks(tmp_path / "study.yaml", "01 02 04")
    result = pdl1lib.cross_validate(cohort, seed=3)
    pd.testing.assert_frame_equal(result.predictions, read_csv(run_directory / "predictions.csv"), check_dtype=False)
    expected = roc_auc_score(result.predictions["label"], result.predictions["score"])
    assert expected > 0.8
    for predictions in (result.predictions, str(run_directory / "predictions.csv")):
        assert pdl1lib.evaluate_predictions(predictions).loc["auc", "estimate"] == pytest.approx(expected)
    with np.load(run_directory / "tile_scores.npz") as stored:
        assert (stored["x"][:4].tolist(), stored["y"][:4].tolist()) == ([0, 0, 0, 256], [0, 256, 512, 0])
        assert len(stored["size"]) == len(stored["probabilities"]) == 9 * 60


@pytest.mark.parametrize("layout", ["indexed", "genes by samples", "filtered"])
def test_dataframes_in_other_layouts_give_the_same_cohort(feature_tables, cohort, layout):
    slides, expression = feature_tables
    tables = {
        "indexed": (slides.set_index("slide_id"), expression.set_index("patient_id", drop=False)),
        "genes by samples": (slides, expression.set_index("patient_id").T),
        "filtered": (slides.sample(frac=1, random_state=0), expression.set_axis(range(100, 160))),
    }
    pd.testing.assert_frame_equal(pdl1lib.Cohort.from_tables(*tables[layout]).labels, cohort.labels)


def test_a_users_method_is_copied_for_each_fold_and_sees_no_test_patient(cohort):
    method = FirstFeatureClassifier()
    result = pdl1lib.cross_validate(cohort, method, folds=3)
    assert method.fitted_slides == []
    for index, fold_model in enumerate(result.model.fold_models):
        fitted_slides = fold_model.aggregator.predict_score.__self__.fitted_slides
        assert sorted(fitted_slides) == sorted(result.predictions.query(f"fold != {index}")["patient_id"])
    assert result.predictions.groupby("label")["probability"].mean().diff().iloc[1] > 0.3
    assert result.confounders.loc["Site alone", "verdict"] == "better"
    assert "FirstFeatureClassifier" in result._repr_html_()


def test_methods_are_compared_on_the_same_folds(cohort):
    table = pdl1lib.compare_methods(cohort, {"own": FirstFeatureClassifier(), "ridge": "ridge"}, folds=3)
    predictions = pdl1lib.cross_validate(cohort, "ridge", folds=3).predictions
    assert table.loc["ridge", "auc"] == pytest.approx(roc_auc_score(predictions["label"], predictions["score"]))
    assert table.loc["ridge", "delta_auc"] == pytest.approx(table["auc"].diff().iloc[1])
    assert table.loc["ridge", "delta_low"] < table.loc["ridge", "delta_auc"] < table.loc["ridge", "delta_high"]


def test_a_users_method_is_saved_without_pickle_and_needs_its_class(cohort, tmp_path):
    model, path = pdl1lib.fit_model(cohort, FirstFeatureClassifier()), cohort.slides["path"][0]
    model.save(str(tmp_path))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}
    restored = pdl1lib.load_model(str(tmp_path), method=FirstFeatureClassifier())
    assert restored.predict(path).get_row() == model.predict(path).get_row()
    with pytest.raises(InputError, match=r"method=FirstFeatureClassifier\(\)"):
        pdl1lib.load_model(tmp_path)


@pytest.mark.parametrize(
    ("method", "column"), [("ridge", "probability"), (pdl1lib.ClamClassifier(epochs=1), "attention")]
)
def test_a_prediction_equals_the_commands_row(cohort, tmp_path, method, column):
    pdl1lib.fit_model(cohort, method).save(tmp_path / "model")
    path = cohort.slides["path"][0]
    result, row = (
        pdl1lib.load_model(tmp_path / "model").predict(path),
        predict(tmp_path / "model", [path], tmp_path / "out"),
    )
    assert [result.score, result.prediction, result.probability] == row.loc[
        0, ["score", "prediction", "probability"]
    ].tolist()
    assert list(result.tiles) == ["x", "y", "size", "probability", "attention"]
    assert list(result.tiles.dropna(axis="columns")) == ["x", "y", "size", column]
    assert "<img" in result._repr_html_()
    with pytest.raises(SlideError, match="trained on feature files"):
        pdl1lib.load_model(tmp_path / "model").predict("case.svs")


def test_fit_model_leaves_out_the_tables_test_patients(feature_tables):
    slides = feature_tables[0].assign(split=["train"] * 45 + ["test"] * 15)
    model = pdl1lib.fit_model(pdl1lib.Cohort.from_tables(slides, feature_tables[1]), FirstFeatureClassifier())
    assert (
        sorted(model.fold_models[0].aggregator.predict_score.__self__.fitted_slides) == slides["slide_id"][:45].tolist()
    )


def test_bad_input_is_refused_with_its_cause(feature_tables, cohort, tmp_path, monkeypatch):
    slides, expression = feature_tables
    with pytest.raises(InputError, match="Did you mean `threshold`"):
        pdl1lib.Cohort.from_tables(slides, expression, treshold="median")
    with pytest.raises(InputError, match="Did you mean `epochs`"):
        pdl1lib.MiltsClassifier(epoch=5)
    with pytest.raises(InputError, match="Did you mean `cache_directory`"):
        pdl1lib.fit_model(cohort, cache_dir=tmp_path)
    with pytest.raises(InputError, match="Unknown method 'lasso'"):
        pdl1lib.fit_model(cohort, "lasso")
    with pytest.raises(InputError, match="or an instance"):
        pdl1lib.fit_model(cohort, FirstFeatureClassifier)
    missing = slides.assign(path=slides["path"].mask(slides.index < 10, slides["slide_id"] + "-missing.h5"))
    with pytest.raises(InputError, match="10 of 60 labelled slides"):
        pdl1lib.fit_model(pdl1lib.Cohort.from_tables(missing, expression))
    (tmp_path / "copy.h5").write_bytes(Path(slides["path"][1]).read_bytes())
    copied = slides.assign(path=[str(tmp_path / "copy.h5"), *slides["path"][1:]])
    with pytest.raises(InputError, match="same content as a slide of another patient"):
        pdl1lib.cross_validate(pdl1lib.Cohort.from_tables(copied, expression))
    monkeypatch.setattr(FirstFeatureClassifier, "predict_score", lambda self, bag: 3.5)
    with pytest.raises(InputError, match=r"returned 3\.5; expected one number from 0 to 1"):
        pdl1lib.fit_model(cohort, FirstFeatureClassifier())


def test_shuffled_labels_give_chance_and_a_leak_or_collapse_fails_that_check(feature_tables, monkeypatch):
    slides, expression = feature_tables

    def compute_auc(seed):
        shuffled = expression.assign(CD274=np.random.default_rng(seed).permutation(expression["CD274"]))
        predictions = pdl1lib.cross_validate(pdl1lib.Cohort.from_tables(slides, shuffled), folds=2).predictions
        return roc_auc_score(predictions["label"], predictions["score"])

    def collapse(_):
        raise CollapseError

    assert_chance_level(compute_auc)
    with pytest.raises(AssertionError, match="only 0 of 15 seeds"):
        assert_chance_level(collapse)
    monkeypatch.setattr(Fold, "train", property(lambda fold: fold.bags))
    with pytest.raises(AssertionError, match="not at chance level"):
        assert_chance_level(compute_auc)


def test_users_text_stays_text_in_displays(feature_tables):
    slides = feature_tables[0].assign(**{"<b>pdl1": ["high", "low"] * 30})
    page = pdl1lib.Cohort.from_tables(slides, label_column="<b>pdl1")._repr_html_()
    assert "&lt;b&gt;pdl1" in page
    assert "<b>pdl1" not in page
