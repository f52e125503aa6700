import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

from pdl1lib.cohort import read_clinical, read_immune
from pdl1lib.errors import InputError
from pdl1lib.stats import compute_auc
from pdl1lib.stats.boosting import compare_feature_sets
from pdl1lib.stats.correlation import compute_spearman_table

IDS = [f"p{n:02d}" for n in range(20)]
SLIDES = pd.DataFrame({"slide_id": IDS, "patient_id": IDS})


def test_clinical_columns_are_encoded_and_outcomes_left_out(write):
    banned = [
        "OS.time",
        "PFS_MONTHS",
        "vitalStatus",
        "Status",
        "Best response",
        "MRN",
        "Site",
        "PD-L1 TPS",
        "msi",
    ]
    columns = {
        "Patient ID": IDS,
        "age": range(50, 70),
        "stage": ["Stage IIA", "Stage IV", "Stage X", "Stage IIIB"] * 5,
        "ER status": ["Positive", "negative", "Equivocal", "NA"] * 5,
        "tumor site": ["a", "b", "c", "a"] * 5,
        "notes": [f"note {n}" for n in range(20)],
    } | dict.fromkeys(banned, range(20))
    path = write("c.csv", pd.DataFrame(columns).to_csv())
    found = read_clinical([path], SLIDES, label="MSI")
    assert list(found.values) == ["age", "stage", "ER status: positive", *(f"tumor site: {x}" for x in "abc")]
    assert found.values.iloc[:4, 1:3].fillna(-1).to_numpy().tolist() == [[2, 1], [4, 0], [-1, -1], [3, -1]]
    assert set(found.left_out.column) == {"column 1", "notes", *banned}
    assert list(read_clinical([path], SLIDES, ["Age", "site"]).values) == ["age", "Site"]
    with pytest.raises(InputError, match="'weight'"):
        read_clinical([path], SLIDES, ["weight"])


def test_immune_tables_read_the_same_in_either_direction(write):
    table = pd.DataFrame(
        {"B cells": np.arange(20) / 32, "P-value": 0.5, "RMSE": range(20)}, pd.Index(IDS, name="Mixture")
    )
    for text in (table.to_csv(), table.T.to_csv(sep=";", decimal=",")):
        assert read_immune([write("i.csv", text)], SLIDES).values.to_dict() == table[["B cells"]].to_dict()


def test_spearman_pairs_by_patient_and_corrects_for_the_number_of_features():
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(20, 3)), IDS, list("abc")).assign(flat=1.0)
    score = (features.a + rng.normal(size=20)).iloc[::-1]
    features.loc[IDS[:5], "b"] = np.nan
    table = compute_spearman_table(score, features)
    assert table.n.tolist() == [20, 15, 20, 20]
    assert table.rho[:3].tolist() == pytest.approx(features.assign(s=score).corr("spearman").s[:3].tolist())
    assert table.q[:3].tolist() == pytest.approx(multipletests(table.p[:3], method="fdr_bh")[1])
    assert ((table.low < table.rho) & (table.rho < table.high)).tolist() == [True, True, True, False]


def test_boosting_finds_the_planted_feature_without_seeing_held_out_labels():
    rng = np.random.default_rng(0)
    patients = pd.DataFrame({"label": rng.integers(2, size=200), "split": ["train", "train", "val", "test"] * 50})
    deep = pd.DataFrame(rng.normal(size=(200, 5)), columns=list("abcde"))
    deep["c"] += 3 * patients.label
    clinical = pd.DataFrame({"age": rng.normal(size=150)})
    scores, importance = compare_feature_sets(deep, clinical, patients)
    assert compute_auc(scores.label, scores.deep) > 0.9 > 0.7 > compute_auc(scores.label, scores.clinical)
    assert importance.feature[0] == "c"

    flipped = patients.assign(label=patients.label.where(patients.split == "train", 1 - patients.label))
    again, _ = compare_feature_sets(deep, clinical, flipped)
    pd.testing.assert_frame_equal(again.drop(columns="label"), scores.drop(columns="label"))


def read_columns(write, columns, **options):
    path = write("c.csv", pd.DataFrame({"patient_id": IDS} | columns).to_csv(index=False))
    found = read_clinical([path], SLIDES, **options)
    return found.values, dict(found.left_out.to_numpy())


def test_censored_ages_are_read(write):
    ages = [">89", "90+", "≥ 90", "90 or older", "<18", *range(40, 55)]
    assert read_columns(write, {"age": ages})[0].age[:6].tolist() == [90, 90, 90, 90, 17, 40]


@pytest.mark.parametrize("type_count", [1, 2])
def test_columns_that_restate_the_label_are_left_out(write, type_count):
    types = np.arange(20) % type_count
    level = np.arange(20) // type_count * type_count
    labels = SLIDES.assign(expression=level + 100.0 * types, label=(level >= 14).astype(int), cancer_type=types)
    restated = {
        "marker": -np.log1p(labels.expression),
        "z": level / 10,
        "flag": np.where(labels.label, "no", "yes"),
        "half": np.where(level >= 10, "high", "low"),
        "subtype": np.where(labels.label, "c", np.where(np.arange(20) // 2 % 2, "a", "b")),
    }
    columns = restated | {"age": np.random.default_rng(0).integers(40, 80, 20)}
    for selected_columns in ([], list(columns)):
        values, reasons = read_columns(write, columns, labels=labels, selected_columns=selected_columns)
        assert list(values) == ["age"]
        assert reasons == dict.fromkeys(restated, "restates the label")


def test_private_values_reach_features_only_if_named(write):
    private = {
        "surgeon": ["Okafor", "Lindqvist"] * 10,
        "grade_reviewer": ["AB", "CD"] * 10,
        "biopsy": ["2021-03-04", "2022-05-06"] * 10,
        "ref": range(7340011, 7340051, 2),
    }
    harmless = {"Smoking status": ["heavy", "light"] * 10, "ulcerated": ["Yes", "No"] * 10, "ki67": range(20)}
    values, reasons = read_columns(write, private | harmless)
    assert list(values) == ["Smoking status: light", "ulcerated: yes", "ki67"]
    assert set(reasons) == set(private)
    assert list(read_columns(write, private, selected_columns=["surgeon"])[0]) == ["surgeon: okafor"]


def test_first_row_of_a_headerless_table_is_not_shown_as_column_names(write):
    found = read_clinical([write("c.csv", "".join(f"{name},Surname {name}\n" for name in IDS))], SLIDES)
    assert found.left_out.column.tolist() == ["column 2"]
