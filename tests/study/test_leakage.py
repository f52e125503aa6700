import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from feature_cohorts import make_patient_ids, write_cohort, write_feature_file, write_params
from notebook_runner import run_notebooks

from pdl1lib.analysis.pairs import NOT_HELD_OUT, exclude_training_pairs, read_pairs, register_pairs
from pdl1lib.datasets import leakage
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv
from pdl1lib.slides.fingerprints import compute_v1_fingerprint

TRAINING_IDS = make_patient_ids("Jones-")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("leakage")


@pytest.fixture(scope="module")
def params_file(directory):
    return write_params(directory, **write_cohort(directory, "own", TRAINING_IDS))


@pytest.fixture(scope="module")
def run_directory(params_file):
    return run_notebooks(params_file, "01 02 04")


def read_listing(run_directory):
    (path,) = (run_directory / "leakage").iterdir()
    return read_csv(path)


def make_slides(paths, patient_ids):
    return pd.DataFrame({"slide_id": map(str, paths), "patient_id": patient_ids, "path": map(str, paths)})


def test_a_copy_under_another_patient_is_refused_and_one_under_the_same_patient_is_not(tmp_path):
    params_file = write_params(tmp_path, **write_cohort(tmp_path, "own", TRAINING_IDS))
    table = pd.read_csv(tmp_path / "own.csv")
    shutil.copy(tmp_path / "own-0.h5", tmp_path / "again.h5")
    table.loc[len(table)] = TRAINING_IDS[0], "again.h5"
    table.to_csv(tmp_path / "own.csv", index=False)
    shutil.copy(tmp_path / "own-1.h5", tmp_path / "own-2.h5")
    with pytest.raises(InputError, match="2 of 31 slides have the same content as a slide of another patient"):
        run_notebooks(params_file, "01 02 04")
    run_directory = tmp_path / "runs/study"
    assert read_listing(run_directory)["slide_id"].tolist() == ["own-1", "own-2"]
    assert not (run_directory / "cache/aggregators").exists()

    table.drop(index=2).to_csv(tmp_path / "own.csv", index=False)
    run_notebooks(params_file, "01 02 04")
    assert (run_directory / "model").is_dir() and not list(run_directory.glob("leakage/*"))


def test_an_external_cohort_with_other_slides_of_the_patients_is_refused_before_training(params_file, tmp_path):
    respelled = ["jones-000", "JONES_001", "Jones 2"]
    external = write_cohort(tmp_path, "other", [*respelled, *make_patient_ids("New", 9)])
    with pytest.raises(InputError, match=r"3 of 12 slides .*same patient id.*independent_patient_ids"):
        run_notebooks(params_file, "01 02 04", external=external, out=tmp_path / "run")
    assert read_listing(tmp_path / "run")["patient_id"].tolist() == respelled
    assert not (tmp_path / "run/cache/aggregators").exists()


def test_independent_patient_ids_accepts_equal_ids_and_no_copied_file(directory, params_file, tmp_path):
    external = write_cohort(tmp_path, "other", TRAINING_IDS[:12]) | {"independent_patient_ids": True}
    assert (run_notebooks(params_file, "01 02 04", external=external, out=tmp_path / "run") / "model").is_dir()
    shutil.copy(directory / "own-20.h5", tmp_path / "other-3.h5")
    with pytest.raises(InputError, match=r"1 of 12 slides .*same slide content"):
        run_notebooks(params_file, "04", external=external, out=tmp_path / "run")


def test_a_saved_model_recognises_its_patients_by_ids_that_its_card_does_not_show(run_directory, tmp_path):
    assert "jones" not in (run_directory / "model/card.json").read_text().lower()
    cohort = write_cohort(tmp_path, "later", [name.upper() for name in TRAINING_IDS])
    with pytest.raises(InputError, match="would inflate"):
        run_notebooks(write_params(tmp_path, model=str(run_directory / "model"), **cohort), "01 02 04")
    expected = read_csv(run_directory / "labels.csv").query("split != 'test'")["patient_id"].str.upper()
    assert set(read_listing(tmp_path / "runs/study")["patient_id"]) == set(expected)


def test_a_second_patient_level_id_and_a_barcode_are_compared(tmp_path):
    training = make_slides(["", ""], ["S1", "TCGA-AA-0001"]).assign(case_id=["H24-7", None])
    record = leakage.build_training_record(training, tmp_path)
    new = make_slides(["", "", ""], ["h24-7", "tcga.aa.0001", "S2"])
    assert leakage.find_overlap(new, record, tmp_path, False).tolist() == [leakage.SAME_ID, leakage.SAME_BARCODE, ""]
    assert leakage.find_overlap(new, record, tmp_path, True).tolist() == ["", leakage.SAME_BARCODE, ""]


def test_serial_numbers_and_categories_beside_distinct_patient_ids_are_no_overlap(tmp_path):
    training, new = (
        make_slides([""] * 6, make_patient_ids(prefix, 6)).assign(case_no=list("123456"), case=["new", "relapse"] * 3)
        for prefix in "AB"
    )
    assert (leakage.find_overlap(new, leakage.build_training_record(training, tmp_path), tmp_path, False) == "").all()


def test_a_version_1_record_detects_its_slides_and_does_not_trust_zero_padding(tmp_path):
    generator, paths = np.random.default_rng(0), [tmp_path / f"{index}.h5" for index in range(3)]
    paths[0].write_bytes(generator.bytes(4000))
    for path in paths[1:]:
        path.write_bytes(generator.bytes(1000) + bytes(3000))
    record = [f"4000-{hashlib.sha256(path.read_bytes()[2000:]).hexdigest()[:16]}" for path in paths[:2]]
    record.append("TCGA-AA-0001")
    public = make_slides(paths, ["TCGA-BB-0001", "TCGA-AA-0001", "TCGA-BB-0002"])
    assert leakage.find_overlap(public, record, tmp_path, False).tolist() == [
        leakage.SAME_CONTENT,
        leakage.SAME_BARCODE,
        "",
    ]
    private = make_slides(paths[:2], ["a", "b"])
    assert leakage.find_overlap(private, record, tmp_path, False).tolist() == [leakage.SAME_CONTENT, leakage.SAME_SIZE]
    assert leakage.find_overlap(private, record, tmp_path, True).tolist() == [leakage.SAME_CONTENT, ""]


def test_equal_sizes_alone_refuse_a_cohort_only_if_most_slides_have_nothing_else_to_compare(tmp_path):
    generator, paths = np.random.default_rng(0), [tmp_path / f"{index}.h5" for index in range(3)]
    for path, padding in zip(paths, (3000, 0, 0), strict=True):
        path.write_bytes(generator.bytes(4000 - padding) + bytes(padding))
    record, slides = [f"4000-{hashlib.sha256(bytes(2000)).hexdigest()[:16]}"], make_slides(paths, list("abc"))
    assert "cannot be checked" in leakage.check_train_test_overlap(
        slides, record, "the study", False, tmp_path, tmp_path
    )
    assert read_listing(tmp_path)["patient_id"].tolist() == ["a"]
    with pytest.raises(InputError, match="same file size"):
        leakage.check_train_test_overlap(slides[:1], record, "the study", False, tmp_path, tmp_path)


def test_a_record_of_a_later_version_is_refused(tmp_path):
    slides = make_slides([write_feature_file(tmp_path / "a.h5", np.eye(8))], ["a"])
    with pytest.raises(InputError, match="format version 3"):
        leakage.find_overlap(slides, {"format": 3}, tmp_path, False)


def test_ihc_pairs_of_training_patients_are_left_out(tmp_path):
    (tmp_path / "trained.svs").write_bytes(b"pixels"), (tmp_path / "copy.svs").write_bytes(b"pixels")
    training = make_slides([tmp_path / "trained.svs", "", "", ""], ["P1", "P2", "4", "TCGA-AA-0001"])
    (tmp_path / "pairs.csv").write_text(
        "pair_id,patient_id,he,ihc\n"
        "copied,,copy.svs,a.svs\n"
        "stated,p1,b.svs,c.svs\n"
        "P2,,d.svs,e.svs\n"
        "barcode,X,TCGA-AA-0001-01Z-00-DX2.svs,f.svs\n"
        "4,,g.svs,h.svs\n"
        "P1,Q9,i.svs,j.svs\n"
    )
    pairs = read_pairs(tmp_path / "pairs.csv")
    exclude_training_pairs(pairs, leakage.build_training_record(training, tmp_path), tmp_path, False)
    register_pairs(pairs)
    assert [pair.status for pair in pairs] == [NOT_HELD_OUT] * 4 + ["could not be read"] * 2


@pytest.mark.slow
def test_real_cohorts_overlap_only_themselves_in_both_record_versions(real_data, tmp_path):
    slides = pd.read_csv(real_data / "tcga_features/slides.csv")
    slides["path"] = [str(real_data / "tcga_features" / path) for path in slides["path"]]
    is_training = slides["cancer_type"] == "BLCA"
    training = slides[is_training]
    version_1 = [*training["patient_id"], *(compute_v1_fingerprint(Path(path))[0] for path in training["path"])]
    record = leakage.build_training_record(training, tmp_path)
    for table, learned_from in ((slides, version_1), (slides, record), (slides.assign(patient_id="new"), record)):
        assert (leakage.find_overlap(table, learned_from, tmp_path, False) != "").equals(is_training)
