import random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdl1lib.cohort import hold_out_all, label_patients, read_slides, split_patients
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortParams


def make_study(directory, patients, shuffle=0, get_split=lambda number, kind: "", **options):
    """Patient n has expression n. Every fifth has no FFPE slide, and every seventh else no frozen one."""
    rows = [
        f"{n}{kind},p{n},{kind},site{n % 11},{get_split(n, kind)}\n"
        for n in range(patients)
        for kind in (["frozen"] if n % 5 == 0 else ["FFPE"] if n % 7 == 0 else ["frozen", "FFPE"])
    ]
    values = [f"p{n},{n}\n" for n in range(patients)]
    random.Random(shuffle).shuffle(rows), random.Random(shuffle).shuffle(values)
    (directory / "s.csv").write_text("slide_id,patient_id,preparation,site,split\n" + "".join(rows))
    (directory / "x.csv").write_text("patient_id,CD274\n" + "".join(values))
    params = CohortParams(slides=directory / "s.csv", expression=directory / "x.csv", **options)
    cohort = label_patients(params, read_slides(params))
    return cohort, split_patients(cohort, params)


@settings(max_examples=15)
@given(patients=st.integers(60, 150), folds=st.integers(1, 4), seed=st.integers(0, 99), by_site=st.booleans())
def test_splits_partition_patients_whatever_the_order_or_preparation(tmp_path_factory, patients, folds, seed, by_site):
    directory = tmp_path_factory.mktemp("splits")
    options = {"folds": folds, "seed": seed, "site_preserved": by_site and folds > 1}
    cohort, splits = make_study(directory, patients, **options)
    assert len(splits.folds) == folds * patients == len(splits.folds.drop_duplicates(["fold", "patient_id"]))
    assert splits.counts()[["low", "high"]].to_numpy().min() > 0
    if folds > 1:
        tested = splits.folds[splits.folds.split == "test"]
        assert sorted(tested.patient_id) == sorted(cohort.labels.patient_id)
        spread = cohort.slides.merge(splits.labels).groupby("site").fold.nunique()
        assert (spread.max() == 1) == by_site
    for preparation in ("frozen", "ffpe"):
        part, part_splits = make_study(directory, patients, shuffle=seed + 1, preparation=preparation, **options)
        assert part.labelling == cohort.labelling
        assert 0 < len(part_splits.folds) == len(part_splits.folds.merge(splits.folds)) < len(splits.folds)


def test_fractions_are_stratified_and_the_seed_matters(tmp_path):
    splits = make_study(tmp_path, 300)[1]
    assert splits.counts()[["low", "high"]].to_numpy().tolist() == [[120, 60], [30, 15], [50, 25]]
    assert not splits.labels.equals(make_study(tmp_path, 300, seed=1)[1].labels)


@pytest.mark.parametrize(
    ("options", "folds"), [({}, 5), ({"folds": 1}, 1), ({"split": {}}, 1), ({"split": {}, "folds": 3}, 3)]
)
def test_a_small_study_is_cross_validated_unless_it_names_a_split(tmp_path, options, folds):
    splits = make_study(tmp_path, 299, **options)[1]
    assert splits.folds.fold.nunique() == folds
    assert ("fold" in splits.labels) == (folds > 1)


def test_the_smallest_cohort_has_both_classes_everywhere_or_is_refused(tmp_path):
    assert make_study(tmp_path, 6, folds=1, threshold="median")[1].counts()[["low", "high"]].to_numpy().min() == 1
    with pytest.raises(InputError, match="No PD-L1 high patient is in"):
        make_study(tmp_path, 6, folds=1)
    with pytest.raises(InputError, match="need 12 sites"):
        make_study(tmp_path, 60, folds=12, site_preserved=True)


def test_split_column_is_used(tmp_path):
    names = ["Training", "Validation", "TEST"]
    cohort, splits = make_study(tmp_path, 30, get_split=lambda n, kind: names[n % 3])
    assignments = splits.labels.set_index("patient_id").split
    assert assignments.to_dict() == {f"p{n}": ["train", "val", "test"][n % 3] for n in range(30)}
    assert set(hold_out_all(cohort).labels.split) == {"test"}

    two_way = make_study(tmp_path, 30, get_split=lambda n, kind: "test" if n % 3 == 2 else "train")[1].labels
    pd.testing.assert_series_equal(two_way.split == "test", splits.labels.split == "test")
    assert "val" in set(two_way.split)


@pytest.mark.parametrize(
    ("get_split", "message"),
    [
        (lambda n, kind: "train" if kind == "FFPE" else "test", "must be in one split"),
        (lambda n, kind: "test" if n < 5 else "train", "No PD-L1 high patient is in 'test'"),
        (lambda n, kind: "train" if n else "", "empty for 'p0'"),
        (lambda n, kind: "A", "not 'A'"),
    ],
)
def test_an_invalid_split_column_is_refused(tmp_path, get_split, message):
    with pytest.raises(InputError, match=message):
        make_study(tmp_path, 30, get_split=get_split, preparation="ffpe")
