import numpy as np
import pandas as pd
import pytest

from pdl1lib.datasets.bags import BagDataset, Fold
from pdl1lib.model_selection.confounders import evaluate_confounders, score_confounders
from pdl1lib.model_selection.metrics import iterate_subgroups


def check(train_rates, test_rates, score):
    """Two sites, with these shares of high patients."""
    rows = [
        {"split": split, "site": site, "label": int(index < 50 * rate), "n_tiles": 10}
        for split, rates in (("train", train_rates), ("test", test_rates))
        for site, rate in zip("AB", rates, strict=True)
        for index in range(50)
    ]
    slides = pd.DataFrame(rows).rename_axis("patient_id").reset_index()
    test = slides.query("split == 'test'").assign(score=score)[["patient_id", "label", "score"]]
    return evaluate_confounders(test, score_confounders([Fold(0, BagDataset(slides, store=None))]))


def test_a_model_that_reads_the_site_is_no_better_than_the_site():
    found = check((0.8, 0.2), (0.8, 0.2), lambda rows: rows["site"] == "A")
    assert found["site"]["auc"]["estimate"] == pytest.approx(0.8)
    assert (found["site"]["verdict"], found["same_site_auc"]["estimate"]) == ("cannot tell", 0.5)


def test_a_useless_model_does_not_win_because_the_shortcut_misleads():
    found = check((0.8, 0.2), (0.2, 0.8), np.random.default_rng(0).random(100))
    assert found["site"]["auc"]["estimate"] == pytest.approx(0.2)
    assert found["site"]["verdict"] == "cannot tell"


def test_a_patient_whose_slides_differ_is_in_one_subgroup_only():
    slides = pd.DataFrame({"patient_id": list("aabc"), "specimen": ["biopsy", "surgical", "biopsy", None]})
    groups = iterate_subgroups(pd.DataFrame({"patient_id": list("abc")}), slides, ["Specimen"])
    assert {value: list(rows["patient_id"]) for _, value, rows in groups} == {"biopsy": ["b"], "mixed": ["a"]}


def test_only_named_or_harmless_columns_become_subgroups():
    slides = pd.DataFrame({"patient_id": list("abcd"), "Sex": list("FFMM"), "surgeon": ["Abe", "Roy"] * 2})
    assert {column for column, _, _ in iterate_subgroups(slides[["patient_id"]], slides, None)} == {"Sex"}
    assert [value for _, value, _ in iterate_subgroups(slides[["patient_id"]], slides, ["surgeon"])] == ["Abe", "Roy"]
