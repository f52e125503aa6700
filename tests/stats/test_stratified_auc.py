import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from pdl1lib import stats


def make_patients(seed, sizes=(40, 25, 12), decimals=1):
    """Strata that differ in prevalence and in mean score. Rounding creates tied scores."""
    generator = np.random.default_rng(seed)
    stratum = np.repeat(np.arange(len(sizes)), sizes)
    label = np.concatenate([np.arange(size) < size * (index + 1) / 4 for index, size in enumerate(sizes)]).astype(int)
    score = (3 * stratum + 0.7 * label + generator.normal(size=len(label))).round(decimals)
    return pd.DataFrame({"stratum": stratum.astype(str), "label": label, "score": score})


def compute_expected_auc(patients):
    groups = [rows for _, rows in patients.groupby("stratum") if rows["label"].nunique() == 2]
    return np.average([roc_auc_score(rows["label"], rows["score"]) for rows in groups], weights=list(map(len, groups)))


@given(st.integers(0, 1000), st.integers(0, 3))
def test_auc_and_roc_area_equal_the_weighted_mean_of_within_stratum_aucs(seed, decimals):
    patients = make_patients(seed, (40, 25, 12, 6), decimals)  # the last stratum has one class
    arguments, expected = (patients["label"], patients["score"], patients["stratum"]), compute_expected_auc(patients)
    fpr, tpr = stats.compute_roc_curve(*arguments)
    assert stats.compute_auc(*arguments) == pytest.approx(expected)
    assert np.trapezoid(tpr, fpr) == pytest.approx(expected)
    assert (np.diff(tpr) > -1e-12).all() and (tpr[0], tpr[-1]) == pytest.approx((0, 1))


def test_interval_matches_a_bootstrap_within_stratum_and_class():
    patients, generator = make_patients(0, (80, 50, 24)), np.random.default_rng(1)
    cells = list(patients.groupby(["stratum", "label"]).indices.values())
    label, score, stratum = (patients[column].to_numpy() for column in ("label", "score", "stratum"))
    draws = [np.concatenate([generator.choice(rows, len(rows)) for rows in cells]) for _ in range(1500)]
    expected = np.percentile(
        [stats.compute_auc(label[rows], score[rows], stratum[rows]) for rows in draws], [2.5, 97.5]
    )
    actual = stats.estimate_auc(label, score, strata=stratum)
    assert [actual.low, actual.high] == pytest.approx(expected, abs=0.012)
    assert stats.estimate_classification_metrics(label, score, score > 3, stratum)["auc"] == actual


def test_one_stratum_gives_exactly_the_unstratified_result():
    patients = make_patients(0)
    arguments = patients["label"], patients["score"], patients["score"] > 3
    assert stats.estimate_classification_metrics(
        *arguments, ["BLCA"] * len(patients)
    ) == stats.estimate_classification_metrics(*arguments)


def test_a_score_offset_per_stratum_is_no_improvement():
    patients = make_patients(0)
    shifted = patients["score"] - 6 * patients["stratum"].astype(int)
    arguments = patients["label"], patients["score"], shifted.round(1)
    assert stats.compare_auc(*arguments).difference.estimate > 0.2
    assert stats.compare_auc(*arguments, patients["stratum"]).difference.estimate == pytest.approx(0)


def test_within_group_auc_forms_no_pair_across_strata():
    patients = make_patients(0)
    estimate, pair_count = stats.estimate_within_group_auc(
        patients["label"], patients["score"], ["one site"] * len(patients), patients["stratum"]
    )
    assert estimate.estimate == pytest.approx(compute_expected_auc(patients))
    assert pair_count == 10 * 30 + 13 * 12 + 9 * 3


def test_auc_is_undefined_if_no_stratum_has_both_classes():
    assert np.isnan(stats.estimate_auc([0, 0, 1, 1], [1, 2, 3, 4], strata=list("aabb")).estimate)
