import numpy as np
import pytest

from pdl1lib.ihc.tps.score import score_slide

PLACES = np.argwhere(np.ones((20, 20)))


def score(minimum=20, **counts):
    classes = np.repeat(list(counts), list(counts.values()))
    return score_slide(classes, PLACES[: len(classes)], minimum)


def test_the_formula_on_a_case_worked_by_hand():
    result = score(TP1=10, TP2=20, TP3=40, TN=130, IP=50, OT=50)
    assert (result.tps, result.tps_macro, result.tumour_patches) == (15, 35, 200)


def test_no_tumour_is_no_score():
    result = score(IP=30, OT=30)
    assert np.isnan([result.tps, result.tps_macro]).all()
    assert (result.review, result.flags) == (True, "no tumour found")


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        ({"TN": 400}, ""),
        ({"TP1": 400}, ""),
        ({"TP1": 100, "TN": 300}, ""),
        ({"TP1": 4, "TN": 396}, "interval spans 1%"),
        ({"TN": 40}, "interval spans 1%"),
        ({"TP1": 190, "TN": 210}, "interval spans 50%"),
        ({"TP1": 19, "OT": 300}, "only 19 tumour patches"),
    ],
)
def test_what_is_flagged_for_review(counts, reason):
    result = score(**counts)
    assert (result.review, result.flags) == (bool(reason), reason)
    assert result.tps_low <= result.tps <= result.tps_high > result.tps_low


def test_clustered_positives_widen_the_interval():
    classes = np.where(PLACES[:, 0] < 8, "TP1", "TN")
    clustered = score_slide(classes, PLACES, 20)
    mixed = score_slide(np.random.default_rng(0).permutation(classes), PLACES, 20)
    assert clustered.tps == mixed.tps == 40
    assert clustered.tps_high - clustered.tps_low > 2.5 * (mixed.tps_high - mixed.tps_low)
