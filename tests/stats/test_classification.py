import numpy as np
import pytest
from scipy.stats import binomtest, mannwhitneyu, norm
from sklearn import metrics

from pdl1lib import stats
from pdl1lib.errors import InputError
from pdl1lib.stats.bootstrap import draw_bootstrap_weights
from pdl1lib.stats.decisions import find_rule_out_threshold

REFERENCES = {
    "accuracy": metrics.accuracy_score,
    "sensitivity": metrics.recall_score,
    "specificity": lambda truth, calls: metrics.recall_score(truth, calls, pos_label=0),
    "precision": metrics.precision_score,
    "f1": metrics.f1_score,
    "mcc": metrics.matthews_corrcoef,
}


@pytest.fixture
def cases():
    rng = np.random.default_rng(1)
    labels = (rng.random(90) < 0.35).astype(int)
    return labels, (labels + rng.normal(size=90)).round(1)  # rounded, so that there are ties


def test_estimates_match_scikit_learn_and_scipy(cases):
    labels, scores = cases
    found = stats.estimate_classification_metrics(labels, scores, scores > 0.5)
    for name, reference in REFERENCES.items():
        assert found[name].estimate == pytest.approx(reference(labels, (scores > 0.5).astype(int)))
    assert found["auc"].estimate == pytest.approx(metrics.roc_auc_score(labels, scores))
    wins = mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic
    assert stats.compute_auc(labels, scores) == pytest.approx(wins / labels.sum() / (1 - labels).sum())


def test_intervals_match_a_loop_over_the_same_resamples(cases):
    labels, scores = cases
    draws = [np.repeat(np.arange(90), row.astype(int)) for row in draw_bootstrap_weights(labels)[1:]]
    assert len(draws) == 2000
    assert {labels[rows].sum() for rows in draws} == {labels.sum()}
    found = stats.estimate_classification_metrics(labels, scores, scores > 0.5)
    aucs = [metrics.roc_auc_score(labels[rows], scores[rows]) for rows in draws]
    mccs = [np.corrcoef(labels[rows], scores[rows] > 0.5)[0, 1] for rows in draws]
    for name, values in (("auc", aucs), ("mcc", mccs)):
        assert [found[name].low, found[name].high] == pytest.approx(np.percentile(values, [2.5, 97.5]))


def test_copies_of_a_patient_do_not_narrow_the_interval(cases):
    labels, scores = cases
    copies = np.repeat(np.arange(90), 5)
    assert stats.estimate_auc(labels[copies], scores[copies], copies).low == pytest.approx(
        stats.estimate_auc(labels, scores).low, abs=0.02
    )
    assert stats.estimate_auc(labels[copies], scores[copies]).low > stats.estimate_auc(labels, scores).low + 0.04


def test_a_perfect_proportion_gets_wilsons_interval():
    labels = np.repeat([0, 1], [12, 8])
    found = stats.estimate_classification_metrics(labels, labels, labels)
    assert found["sensitivity"].low == pytest.approx(binomtest(8, 8).proportion_ci(method="wilson").low)
    assert all(value.low < value.estimate == value.high == 1 for value in found.values())


def test_precision_is_undefined_without_positive_predictions(cases):
    found = stats.estimate_classification_metrics(*cases, np.zeros(90))
    assert np.isnan(found["precision"].estimate)
    assert found["mcc"].estimate == 0
    assert found["sensitivity"].high > 0


def test_repeats_average_the_metric_and_not_the_scores(cases):
    labels, scores = cases
    assert stats.estimate_auc(labels, [scores, -3 * scores]).estimate == pytest.approx(0.5)


@pytest.mark.parametrize("labels, scores", [([1, 1], [0, 1]), ([1, 2], [0, 1]), ([0, 1], [0, np.nan]), ([0, 1], [1])])
def test_bad_input_is_refused(labels, scores):
    with pytest.raises(InputError):
        stats.estimate_auc(labels, scores)


def test_the_interval_covers_the_true_value():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [133, 67])
    shift = np.sqrt(2) * norm.ppf(0.75)
    intervals = [stats.estimate_auc(labels, shift * labels + rng.normal(size=200)) for _ in range(1000)]
    assert 0.92 <= np.mean([one.low <= 0.75 <= one.high for one in intervals]) <= 0.98


def test_difference_of_two_perfect_aucs_has_a_nonzero_interval():
    labels = np.repeat([0, 1], [12, 8])
    margin = 1 - binomtest(8, 8).proportion_ci(method="wilson").low
    difference = stats.compare_auc(labels, labels, 2 * labels).difference
    assert (difference.low, difference.estimate, difference.high) == pytest.approx((-margin, 0, margin))
    assert stats.compare_auc(labels, labels, np.zeros(20)).verdict == "better"


def test_verdicts(cases):
    labels, scores = cases
    assert stats.compare_auc(labels, scores, -scores).verdict == "better"
    assert stats.compare_auc(labels, -scores, scores).verdict == "worse"
    assert stats.compare_auc(labels, scores, 2 * scores).verdict == "cannot tell"
    assert stats.compare_auc([0, 0, 1, 1], [1, 2, 3, 4], [4, 3, 2, 1]).verdict == "cannot tell"


def test_a_model_that_only_sees_the_site_is_at_chance_within_sites():
    sites, labels = np.repeat([0, 1], 10), np.repeat([0, 1, 0, 1], [8, 2, 2, 8])
    within, pairs = stats.estimate_within_group_auc(labels, sites, sites)
    assert (stats.compute_auc(labels, sites), within.estimate, pairs) == (0.8, 0.5, 32)


def test_youden_threshold_reaches_the_best_point_of_the_roc_curve(cases):
    labels, scores = cases
    calls = scores >= stats.find_youden_threshold(labels, scores)
    false, true, _ = metrics.roc_curve(labels, scores)
    assert calls[labels == 1].mean() - calls[labels == 0].mean() == pytest.approx(max(true - false))
    assert stats.find_youden_threshold([0, 0, 1, 1], [0.1, 0.2, 0.6, 0.9]) == pytest.approx(0.4)


def test_the_rule_out_threshold_keeps_its_sensitivity_on_new_patients():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 19)
    cuts = [find_rule_out_threshold(labels, rng.random(38), 0.9) for _ in range(500)]
    assert 1 - np.mean(cuts) == pytest.approx(0.9, abs=0.01)
    assert find_rule_out_threshold([0, 1, 1], [0.1, 0.5, 0.6], 0.9) == 0


def test_calibration_undoes_overconfidence_and_never_reverses_a_model():
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.05, 0.95, 4000)
    labels, scores = (rng.random(4000) < truth).astype(int), truth**3 / (truth**3 + (1 - truth) ** 3)
    calibrated = stats.ThresholdCalibrator.fit(labels, scores, 0.9).probability(scores)
    assert np.abs(calibrated - truth).max() < 0.03
    assert stats.estimate_brier_score(labels, calibrated).estimate == pytest.approx(
        metrics.brier_score_loss(labels, calibrated)
    )
    assert stats.ThresholdCalibrator.fit(labels, 1 - scores, 0.9).slope == 0


@pytest.mark.parametrize("call", [0, 1])
def test_constant_predictions_have_nonzero_intervals(call):
    labels = np.arange(20) < 7
    metrics = stats.estimate_classification_metrics(labels, np.arange(20), np.full(20, call))
    sensitivity, specificity = metrics["sensitivity"], metrics["specificity"]
    assert metrics["accuracy"].low == pytest.approx(0.35 * sensitivity.low + 0.65 * specificity.low)
    assert metrics["accuracy"].high == pytest.approx(0.35 * sensitivity.high + 0.65 * specificity.high)
    assert metrics["mcc"].low < 0 == metrics["mcc"].estimate < metrics["mcc"].high
    for name in ["f1", "precision"][: call + 1]:
        assert metrics[name].low <= metrics[name].estimate < metrics[name].high
