import json

import pytest

from pdl1lib.errors import InputError


def make_table(cells, column="pdl1"):
    return f"slide_id;patient_id;{column}\n" + "".join(f"s{i:02};p{i:02};{cell}\n" for i, cell in enumerate(cells))


def get_labels(cohort, count):
    """One character a patient: 1, 0, or . for no result."""
    labels = cohort.labels.set_index("patient_id").label
    return "".join(str(labels.get(f"p{i:02}", ".")) for i in range(count))


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        ("+ - − '+ –", {}, "10010"),
        ("+ - negative Pos NA", {"positive": "+"}, "1001."),
        ("positive - negative", {}, "1.0"),
        ("3+ - 0 1+ 2", {"positive": ">= 2+"}, "1.001"),
        ("TC0 TC1 TC3", {"positive": ">= 1"}, "011"),
        ("TC0 TC1 TC60", {"positive": ">= 50"}, "001"),
        ("<1 1+ 50+", {"positive": ">= 1"}, "011"),
        ("0 0.5 1 5 100", {"positive": ">= 1"}, "00111"),
        ("0.2 0.7 1", {"positive": ">= 0.5"}, "011"),
        ("PD-L1_high PD-L1_low", {}, "10"),
        ("mutant wildtype", {"positive": "mutant"}, "10"),
        ("0 110 120 180 250 300", {"positive": ">= 100"}, "011111"),
        ("3.1 140.2 512.7", {"positive": "> 10"}, "011"),
        ("detected unknown", {"positive": "detected", "negative": "unknown"}, "10"),
    ],
)
def test_unambiguous_columns_need_no_further_key(label, cells, settings, expected):
    cohort = label(make_table(cells.split()), label_column="pdl1", **settings)
    assert get_labels(cohort, len(expected)) == expected


@pytest.mark.parametrize(
    ("cells", "positive", "message", "settings", "expected"),
    [
        ("pos neg necrotic", "pos", "'necrotic'", {"missing_values": "Necrotic"}, "10."),
        ("high low weak", None, "'weak'", {"negative": "weak"}, "100"),
        ("positive awaiting", "positive", "'awaiting'", {"negative": "awaiting"}, "10"),
        ("+ - ± ++", "+", r"'\+\+', '±'", {"positive": ["+", "++"], "missing_values": "±"}, "10.1"),
        ("1 0 9", "1", "'9'", {"missing_values": 9}, "10."),
        ("- 1+ 3+", ">= 1", "'-' is not a score", {"negative": "-"}, "011"),
        ("negative 5 70", ">= 1", "'negative' is not a score", {"negative": "negative"}, "011"),
        ("0 0.07 0.4 1", ">= 7", "'0.07'", {"score_scale": "fraction"}, "0111"),
        ("<0.01 0.01-0.49 >=0.5", ">= 1", "'>=0.5' could be fractions", {"score_scale": "fraction"}, "011"),
        ("0 0,5 1", ">= 1", "'0,5'", {"score_scale": "percent"}, "001"),
        ("<1% 0.8 60%", ">= 50", "'0.8'", {"score_scale": "fraction"}, "011"),
        ("0.05 0.6 70 0", ">= 50", "'0.05'", {"score_scale": "percent"}, "0010"),
        ("10 70 IC3 1+", ">= 50", "grades 'IC3', '1\\+'", {"positive": [">= 50", "IC3"], "negative": "1+"}, "0110"),
        ("0 2 3 70%", ">= 50", "'2', '3' could be grades", {"score_scale": "percent"}, "0001"),
        ("0 2+ 3+", ">= 50", "holds the grades", {"positive": ">= 3"}, "001"),
        ("TPS0 TPS60 CPS70", ">= 50", "mixes different scores", {"missing_values": "CPS70"}, "01."),
        ("0 60 101 45296", ">= 50", "'101', '45296'", {"missing_values": [101, 45296]}, "01.."),
        ("0 60 -99", ">= 50", "'-99'", {"missing_values": -99}, "01."),
        ("0 60 250", ">= 50", "'250'", {"score_scale": "unbounded"}, "011"),
    ],
)
def test_refusal_lists_the_values_and_names_a_key_that_resolves_it(label, cells, positive, message, settings, expected):
    table = make_table(cells.split())
    with pytest.raises(InputError, match=message) as refusal:
        label(table, label_column="pdl1", positive=positive)
    assert all(f"`{key}" in str(refusal.value) for key in settings)
    cohort = label(table, label_column="pdl1", **{"positive": positive} | settings)
    assert get_labels(cohort, len(expected)) == expected
    saved = json.loads(json.dumps(cohort.labelling))
    assert get_labels(label(table, saved_labelling=saved), len(expected)) == expected


def test_column_name_sets_the_range(label):
    assert get_labels(label(make_table([0, 250], "H-score"), label_column="H-score", positive="> 0"), 2) == "01"
    for column, cells in (("H-score", [0, 250, 301]), ("TMB", [2, 250, 9999]), ("TPS", range(95, 110))):
        with pytest.raises(InputError, match="outside the score's range"):
            label(make_table(cells, column), label_column=column, positive="> 3")


def test_value_in_two_classes_is_refused(label):
    with pytest.raises(InputError, match="'b' is in more than one"):
        label(make_table("abc"), label_column="pdl1", positive=["a", "b"], negative=["B", "c"])
