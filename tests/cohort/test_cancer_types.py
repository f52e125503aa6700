import json

import pandas as pd
import pytest

from pdl1lib.cohort import (
    describe_labelling,
    label_patients,
    rank_within_types,
    read_saved_labelling,
    read_slides,
    split_patients,
)
from pdl1lib.errors import InputError
from pdl1lib.files import fingerprint_path
from pdl1lib.params.cohort import CohortParams, CohortSource

EXPRESSION = "patient_id,CD274\n" + "".join(f"p{n:02},{n}\n" for n in range(90))


def make_slides(*types, column="cancer_type", start=0):
    """Blocks of 30 patients, one for each type. Patient n has expression n."""
    rows = (f"s{n},p{n:02},site{n % 7},{types[(n - start) // 30]}\n" for n in range(start, start + 30 * len(types)))
    return f"slide_id,patient_id,site,{column}\n" + "".join(rows)


def count_high(cohort):
    return cohort.labels.groupby("cancer_type").label.sum().to_dict()


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("Cancer Type", ["tcga-luad", "Colon adenocarcinoma"], ["LUAD", "COAD"]),
        ("tumourType", ["Wilms", "chordoma "], ["WILMS", "CHORDOMA"]),
        ("cohort", ["lung", "Breast cancer"], ["LUNG", "BREAST CANCER"]),
        ("anything", ["KIRC", "KICH"], ["KIRC", "KICH"]),
    ],
)
def test_cutoffs_are_within_type(label, column, values, expected):
    cohort = label(make_slides(*values, column=column), EXPRESSION)
    assert count_high(cohort) == dict.fromkeys(expected, 10)
    assert cohort.labelling["cutoffs"] == pytest.approx(dict(zip(expected, [58 / 3, 30 + 58 / 3], strict=True)))
    assert set(cohort.slides.cancer_type) == set(expected)
    assert describe_labelling(cohort.labelling) == "CD274 above the upper tertile within each of 2 cancer types"


@pytest.mark.parametrize(
    ("column", "values"), [("type", ["biopsy", "resection"]), ("tumor_type", ["primary", "metastasis"])]
)
def test_other_categories_are_cancer_types_only_if_named(label, column, values):
    slides = make_slides(*values, column=column)
    assert "cancer_type" not in label(slides, EXPRESSION).labels
    assert list(count_high(label(slides, EXPRESSION, cancer_type_column=column)).values()) == [10, 10]


def test_expression_table_may_state_the_type(label):
    expression = "patient_id,project,CD274\n" + "".join(f"p{n:02},{['OV', 'UCEC'][n // 30]},{n}\n" for n in range(60))
    cohort = label(make_slides("a", "b", column="x"), expression)
    assert count_high(cohort) == {"OV": 10, "UCEC": 10}
    assert cohort.slides.cancer_type.value_counts().tolist() == [30, 30]


def test_types_are_selected_and_grouped(label):
    slides = make_slides("COAD", "READ", "STAD")
    assert count_high(label(slides, EXPRESSION, cancer_type=["coad", "STAD"])) == {"COAD": 10, "STAD": 10}
    groups = {"CRC": ["COAD", "READ"]}
    assert count_high(label(slides, EXPRESSION, cancer_type_groups=groups)) == {"CRC": 20, "STAD": 10}
    assert count_high(label(slides, EXPRESSION, cancer_type_groups=groups, cancer_type="CRC")) == {"CRC": 20}


@pytest.mark.parametrize(
    ("extra_row", "settings", "message"),
    [
        ("x,p70,a,MESO\n", {}, "'MESO' has 1 patients"),
        ("x,p70,a,\n", {}, "no cancer type for 1 patients"),
        ("x,p00,a,STAD\n", {}, "'p00' more than one cancer type"),
        ("", {"cancer_type": ["COAD", "STDA"]}, "names 'STDA'"),
    ],
)
def test_unusable_types_are_refused(label, extra_row, settings, message):
    with pytest.raises(InputError, match=message):
        label(make_slides("COAD", "STAD") + extra_row, EXPRESSION, **settings)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("folds", [1, 5])
def test_every_split_is_stratified_within_type(label, folds, seed):
    cohort = label(make_slides("COAD", "LUAD", "STAD"), EXPRESSION)
    rows = split_patients(cohort, CohortParams(folds=folds, seed=seed)).folds.merge(cohort.labels)
    counts = pd.crosstab([rows.fold, rows.split, rows.label], rows.cancer_type)
    assert counts.min(axis=None) > 0
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1


def test_site_preserved_folds_hold_every_type(label):
    types = ["COAD", "LUAD", "STAD"]
    rows = "".join(f"s{n},p{n:02},site{n // 30}-{n % 3},{types[n // 30]}\n" for n in range(90))
    cohort = label("slide_id,patient_id,site,cancer_type\n" + rows, EXPRESSION)
    labels = split_patients(cohort, CohortParams(folds=3, site_preserved=True)).labels
    assert (pd.crosstab(labels.fold, labels.cancer_type) == 10).all(axis=None)


def test_saved_cutoff_is_reused_only_on_the_same_table(label):
    saved = json.loads(json.dumps(label(make_slides("BLCA"), EXPRESSION).labelling))
    slides = make_slides("STAD", start=10)
    resaved = "gene\t" + "\t".join(f"p{n:02}" for n in range(90)) + "\nCD274\t" + "\t".join(f"{n}.0" for n in range(90))
    for same_table in (EXPRESSION, resaved):
        cohort = label(slides, same_table, saved)
        assert count_high(cohort) == {"STAD": 20}
        assert describe_labelling(cohort.labelling) == "CD274 above 19.33, the model's cut-off"
    other_table = "patient_id,CD274\n" + "".join(f"p{n:02},{0.9 * n}\n" for n in range(90))
    for threshold, expected in ((None, 10), ("model", 18), ("median", 15), (35, 1)):
        assert count_high(label(slides, other_table, saved, threshold=threshold)) == {"STAD": expected}
    assert count_high(label(make_slides("BLCA", "STAD", start=5), EXPRESSION, saved)) == {"BLCA": 15, "STAD": 10}
    with pytest.raises(InputError, match="set on CD274"):
        label(slides, EXPRESSION.replace("CD274", "CD8A"), saved, gene="CD8A")
    with pytest.raises(InputError, match="needs a trained model"):
        label(slides, EXPRESSION, threshold="model")
    with pytest.raises(InputError, match=r"another table\. Set `threshold`"):
        label(slides, other_table, label(slides, EXPRESSION, threshold=20).labelling)


def test_saved_cutoffs_apply_to_their_own_types(label):
    saved = label(make_slides("BLCA", "LUAD"), EXPRESSION).labelling
    slides = make_slides("LUAD", "STAD", start=25)
    assert count_high(label(slides, EXPRESSION, saved)) == {"LUAD": 5, "STAD": 10}
    with pytest.raises(InputError, match="none for the cancer type 'STAD'"):
        label(slides, EXPRESSION, saved, threshold="model")


def test_version_1_card_finds_its_table_in_the_provenance(label, write):
    labelling = {"format_version": 1, "gene": "CD274", "rule": "median", "cutoff": 24.5}
    card = write("run/model/card.json", json.dumps({"labelling": labelling}))
    slides = make_slides("BLCA")
    assert describe_labelling(read_saved_labelling(card)) == "CD274 above 24.5, the median"
    assert count_high(label(slides, EXPRESSION, read_saved_labelling(card))) == {"BLCA": 15}
    assert count_high(label(slides, EXPRESSION, read_saved_labelling(card), threshold="model")) == {"BLCA": 5}
    inputs = {"/moved/e.csv": fingerprint_path(write("e.csv", EXPRESSION))}
    write(
        "run/provenance.json", json.dumps({"params": {"model": None, "expression": "/moved/e.csv"}, "inputs": inputs})
    )
    assert count_high(label(slides, EXPRESSION, read_saved_labelling(card))) == {"BLCA": 5}


def test_ties_are_not_called_a_quantile(label):
    expression = "patient_id,CD274\n" + "".join(f"p{n:02},{max(n, 26)}\n" for n in range(60))
    labelling = label(make_slides("BLCA"), expression).labelling
    assert labelling["rule"] == "number"
    assert describe_labelling(labelling) == "CD274 above 26, which only 10% of patients exceed because of ties"
    assert "ties leave 10% of BLCA high" in describe_labelling(label(make_slides("BLCA", "STAD"), expression).labelling)


def test_ranks_within_type_remove_differences_between_types():
    values = pd.DataFrame({"type_only": [1, 1, 5, 5, 5], "x": [1, 2, 40, None, 30]})
    ranks = rank_within_types(values, pd.Series(list("aabbb")))
    assert ranks.fillna(-1).to_dict("list") == {"type_only": [0.5] * 5, "x": [0.25, 0.75, 0.75, -1, 0.25]}


def test_nine_main_types_in_one_study(real_data):
    source = CohortSource(
        slides=real_data / "tcga_features/slides.csv",
        expression=real_data / "tables/tcga_cd274_pancan.tsv",
        patient_tables=real_data / "tables/tcga_brca_receptor_status.tsv",
        cancer_type=["BLCA", "CESC", "COAD", "KIRP", "LUAD", "LUSC", "SKCM", "STAD", "TNBC"],
    )
    labels = label_patients(source, read_slides(source)).labels
    assert len(labels) == 2102
    assert labels.groupby("cancer_type").label.mean().tolist() == pytest.approx([1 / 3] * 9, abs=0.01)
