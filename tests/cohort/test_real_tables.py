from pathlib import Path

import pandas as pd
import pytest

from pdl1lib import cohort
from pdl1lib.cohort.expression import read_expression, read_star_counts
from pdl1lib.cohort.gdc import parse_page
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json
from pdl1lib.params.cohort import CohortSource
from pdl1lib.run.params_files import load_params

ROOT = Path(__file__).parents[2]
TYPES = read_csv(ROOT / "data_manifests" / "cancer_types.csv")


def label(source):
    return cohort.label_patients(source, cohort.read_slides(source))


def make_slide_table(ids):
    return pd.DataFrame({"slide_id": list(ids), "patient_id": list(ids)})


def test_each_cancer_type_has_params_of_its_own():
    studies = [load_params(ROOT / "params" / f"{code.lower()}.yaml") for code in TYPES.cancer_type]
    assert [study.cancer_type for study in studies] == list(TYPES.cancer_type)
    assert len({study.slides for study in studies}) == len({study.expression for study in studies}) == 20
    named = {path.name for study in studies for path in (*study.immune, *study.clinical, *study.patient_tables)}
    assert named == set(read_csv(studies[0].fetch.sources).file)


@pytest.mark.slow
def test_the_public_tables_give_the_papers_cohorts(real_data):
    tables = {
        "slides": real_data / "tables/gdc_manifest_tcga_all_slides.tsv.gz",
        "expression": real_data / "tables/tcga_cd274_pancan.tsv",
        "patient_tables": [
            real_data / "tables/tcga_cdr.tsv.gz",
            real_data / "tables/tcga_brca_receptor_status.tsv",
        ],
    }
    main = []
    for row in TYPES.itertuples():
        params = load_params(ROOT / "params" / f"{row.cancer_type.lower()}.yaml", tables)
        labelled = label(params)
        assert cohort.split_patients(labelled, params).counts().split.tolist() == ["train", "val", "test"]
        main += [labelled] * (row.pdl1_established == "yes")
    assert sum(labelled.population.patient_id.nunique() for labelled in main) == 3109
    assert sum(len(labelled.slides) for labelled in main) == 4212


def test_the_colorectal_cohort_and_its_covariates(real_data):
    tables = real_data / "tables"
    labelled = label(
        CohortSource(
            slides=real_data / "crc_cohort/slides.csv",
            expression=tables / "tcga_cd274_pancan.tsv",
            cancer_type_groups={"CRC": ["COAD", "READ"]},
        )
    )
    assert labelled.labels.label.value_counts().tolist() == [170, 85]
    paths = [
        tables / "TCGA.Kallisto.fullIDs.cibersort.relative.tsv.gz",
        tables / "tcga_leukocyte_fraction.tsv.gz",
    ]
    immune = cohort.read_immune(paths, labelled.slides).values
    assert immune.columns[22:].tolist() == ["Leukocyte fraction"]
    assert immune.iloc[:, :22].dropna().sum(axis=1).to_numpy() == pytest.approx(1)
    clinical = cohort.read_clinical([tables / "tcga_cdr.tsv.gz", tables / "tcga_mutation_load.tsv.gz"], labelled.slides)
    assert {name.partition(":")[0] for name in clinical.values} == {
        *("type", "age_at_initial_pathologic_diagnosis", "gender", "race", "ajcc_pathologic_tumor_stage"),
        *("histological_type", "Cohort", "Silent_per_Mb", "Non-silent_per_Mb"),
    }


def test_a_matrix_and_gdcs_own_files(real_data):
    matrix = real_data / "tables/tcga_acc_150genes_matrix.csv"
    expected = pd.read_csv(matrix, index_col=0).loc["CD274"]
    assert read_expression(matrix, "CD274", make_slide_table(expected.index)).values.to_dict() == expected.to_dict()
    star = real_data / "formats/gdc_star_counts_fixture.tsv"
    assert read_star_counts(star, "TSPAN6") == read_star_counts(star, "ENSG00000000003") == 7064.554216748428
    with pytest.raises(InputError, match="no row or column for CD274"):
        read_star_counts(star, "CD274")
    for name, count in (("from0", 2), ("from101", 5)):
        hits, total = parse_page(read_json(real_data / f"formats/gdc_api_files_reply_{name}.json"))
        assert (len(hits), total) == (count, 931947)


def test_stamp_and_cibersortx_tables(real_data):
    formats = real_data / "formats"
    slides = cohort.read_slides(CohortSource(slides=formats / "kather_TCGA-CRC-DX_SLIDE.csv"))
    assert set(slides.slide_id) == set(pd.read_csv(formats / "kather_TCGA-CRC-DX_SLIDE.csv").FILENAME)

    tables = {
        "slides": formats / "kather_TCGA-STAD-DX_SLIDE.csv",
        "patient_tables": formats / "kather_TCGA-STAD-DX_CLINI.csv",
    }
    labels = label(CohortSource(**tables, label_column="ARID1A_driver", positive="DRIVER")).labels
    truth = pd.read_csv(tables["patient_tables"], index_col="PATIENT").ARID1A_driver
    assert labels.label.tolist() == (truth[labels.patient_id] == "DRIVER").tolist()

    expected = pd.read_csv(formats / "cibersortx_results.csv", index_col=0).iloc[:, :22].sort_index()
    found = cohort.read_immune([formats / "cibersortx_results.csv"], make_slide_table(expected.index)).values
    pd.testing.assert_frame_equal(found, expected.loc[:, expected.nunique() > 1], check_names=False)


def test_the_templates_are_valid_tables():
    templates = ROOT / "data_manifests" / "templates"
    for settings in ({"expression": templates / "expression.tsv"}, {"label_column": "tps", "positive": ">= 1"}):
        assert label(CohortSource(slides=templates / "slides.csv", **settings)).labels.label.tolist() == [1, 0]
    cptac = cohort.read_slides(CohortSource(slides=templates / "cptac_slides.csv"))
    assert cptac.excluded.tolist() == ["", "normal tissue", ""]
