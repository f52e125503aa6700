import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from pdl1lib.errors import InputError
from pdl1lib.ihc.tps.evaluation import build_roc_tables, compare_methods
from pdl1lib.stats import tps_agreement
from pdl1lib.stats.agreement import assign_tps_group, estimate_cutoff_rates

# Table 4 of the dual-scale paper: rows are the method's groups and columns the pathologists'.
DUAL_SCALE = [[65, 5, 0], [3, 24, 3], [0, 1, 9]]
MACRO_ONLY = [[57, 1, 0], [11, 22, 1], [0, 7, 11]]


def slides_of(table):
    typical = np.array([0, 20, 70])
    predicted, reference = np.divmod(np.repeat(np.arange(9), np.ravel(table)), 3)
    return typical[reference], typical[predicted]


@pytest.mark.parametrize(
    ("table", "kappa", "lin"),
    [
        (DUAL_SCALE, (0.79, 0.68, 0.90), (0.88, 0.83, 0.92)),
        (MACRO_ONLY, (0.68, 0.56, 0.80), (0.83, 0.76, 0.88)),
    ],
)
def test_table_4_gives_the_papers_table_5(table, kappa, lin):
    result = tps_agreement(*slides_of(table))
    assert result.table.tolist() == table
    assert round(result.kappa.estimate, 2) == kappa[0]
    assert round(result.lin_ccc_grouped.estimate, 2) == lin[0]
    # The paper does not say how it got its intervals. Those of Lin's coefficient are narrower than ours.
    assert (result.kappa.low, result.kappa.high) == pytest.approx(kappa[1:], abs=0.02)
    assert result.lin_ccc_grouped.low < lin[1] < lin[2] < result.lin_ccc_grouped.high


@pytest.mark.parametrize(
    ("table", "cutoff", "published"),
    [
        (DUAL_SCALE, 1, [88.10, 95.59, 90.24]),
        (MACRO_ONLY, 1, [97.62, 83.82, 87.23]),
        (DUAL_SCALE, 50, [75.00, 98.98, 81.82]),
        (MACRO_ONLY, 50, [91.67, 92.86, 73.33]),
    ],
)
def test_table_4_gives_the_papers_table_3(table, cutoff, published):
    rates = estimate_cutoff_rates(*slides_of(table), cutoff)
    assert [round(100 * rates[name].estimate, 2) for name in ("sensitivity", "specificity", "f1")] == published


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), max_size=30))
def test_coefficients_match_their_definitions(pairs):
    x, y = np.array([(0, 0), (70, 30), *pairs], float).T
    result = tps_agreement(x, y)
    groups = assign_tps_group(x), assign_tps_group(y)
    assert result.kappa.estimate == pytest.approx(cohen_kappa_score(*groups))
    quadratic = cohen_kappa_score(*groups, labels=[0, 1, 2], weights="quadratic")
    assert result.lin_ccc_grouped.estimate == pytest.approx(quadratic)
    lin = 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)
    assert result.lin_ccc.estimate == pytest.approx(lin)


def test_a_score_on_a_cutoff_is_in_the_higher_group():
    assert assign_tps_group([0, 0.99, 1, 49.9, 50, 100]).tolist() == [0, 0, 1, 1, 2, 2]


def test_perfect_agreement_on_few_slides_is_still_uncertain():
    few, many = (tps_agreement([0, 20, 70] * n, [0, 20, 70] * n).kappa for n in (2, 50))
    assert few.estimate == many.estimate == 1
    assert few.low < 0.5 < 0.95 < many.low < 1


def test_one_group_has_no_kappa():
    assert np.isnan(tps_agreement([0, 0, 0], [0, 0, 0.5]).kappa.estimate)


def test_repeated_slides_of_a_patient_do_not_narrow_the_interval():
    reference, predicted = slides_of(DUAL_SCALE)
    once = tps_agreement(reference, predicted).kappa
    repeated = tps_agreement(reference.repeat(4), predicted.repeat(4), np.arange(110).repeat(4)).kappa
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high), abs=0.015)


@pytest.mark.parametrize("predicted", [[1, np.nan], [1, 101], [-1, 5], [1]])
def test_what_is_not_a_percentage_for_each_slide_is_refused(predicted):
    with pytest.raises(InputError):
        tps_agreement([0, 50], predicted)


def test_wide_ranges_give_groups_but_no_concordance_of_percentages():
    columns = {
        "reference": [0.5, 25, 25],
        "reference_width": [1, 48, 48],
        "tps": [0, 4, 8],
        "tps_macro": [2, 9, 60],
    }
    scores = pd.DataFrame(columns | {"patient_id": list("abc")})
    result = compare_methods(scores)["Dual-scale"]
    assert result.kappa.estimate == 1
    assert np.isnan(result.lin_ccc.estimate)
    points = build_roc_tables(scores)[1]
    assert points[["cutoff", "auc", "youden_tps"]].to_numpy().tolist() == [[1, 1, 2]]
