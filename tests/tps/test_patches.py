import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from shapely import box
from shapely.geometry import mapping

from pdl1lib.errors import InputError
from pdl1lib.ihc.tps.cohort import find_patch_directories, read_tps_slides, split_tps_patients
from pdl1lib.ihc.tps.model import balance_classes, check_classes
from pdl1lib.ihc.tps.patches import Patches, cut_patches, label_patches
from pdl1lib.ihc.tps.training import gather_patches
from pdl1lib.params.tps import TpsConfig
from pdl1lib.simulate.tps import simulate_tps_slide
from pdl1lib.slides import TileGrid


def table(tmp_path, **columns):
    names = [f"s{n}" for n in range(len(next(iter(columns.values()))))]
    base = {"slide_id": names, "patient_id": names, "path": [f"{name}.svs" for name in names]}
    pd.DataFrame(base | columns).to_csv(tmp_path / "slides.csv", index=False)
    return read_tps_slides(tmp_path / "slides.csv")


def test_a_patch_takes_the_one_class_that_covers_most_of_it():
    grid = TileGrid(np.array([(100 * n, 0) for n in range(6)]), 100, 100, 64, 0.5)
    regions = {
        "TP": [box(0, 0, 200, 100)],
        "TP2": [box(130, 0, 200, 100)],
        "TP3": [box(200, 0, 265, 100)],
        "TN": [box(265, 0, 440, 100)],
        "IP": [box(500, 0, 600, 100)],
        "OT": [box(500, 0, 600, 100)],
    }
    assert label_patches(grid, regions).tolist() == ["TP", "TP2", "TP3", "TN", "", ""]


def test_users_names_are_mapped_and_a_changed_file_is_read_again(tmp_path):
    simulate_tps_slide(tmp_path / "a.svs", 0, 0, patches=30, annotated=False)

    def labels(right, **classes):
        drawn = {"Tumour": box(0, 0, right, 800), "Fold": box(0, 0, 800, 800)}
        features = [{"geometry": mapping(shape), "properties": {"name": name}} for name, shape in drawn.items()]
        (tmp_path / "a.json").write_text(json.dumps(features))
        return cut_patches(tmp_path / "a.svs", None, tmp_path / "a.json", TpsConfig(classes=classes), tmp_path).label

    with pytest.raises(InputError, match=r"'Tumour', 'Fold'. Under `tps.classes`"):
        labels(512)
    half, more = (labels(right, tumour="TN", Fold="ignore") for right in (384, 768))
    assert set(half) == {"TN"}
    assert len(half) < len(more)
    assert set(labels(768, Tumour="TP1", Fold="ignore")) == {"TP1"}
    assert labels(1, Tumour="TP1", Fold="ignore").empty
    with pytest.raises(InputError, match=r"lies beyond a\.svs"):
        labels(9000, Tumour="TN", Fold="ignore")


def test_class_folders_keep_each_patch_with_its_class_and_patient(tmp_path):
    greys = {("positive", "007"): 40, ("positive", "8"): 90, ("TN", "007"): 200}
    for (name, patient), grey in greys.items():
        (tmp_path / "cut" / name / patient).mkdir(parents=True)
        Image.new("RGB", (128, 128), (grey,) * 3).save(tmp_path / "cut" / name / patient / "0.png")
    settings = TpsConfig(patches=tmp_path / "cut", classes={"positive": "TP"}, patch_px=32)
    patches, _ = gather_patches(read_tps_slides(None), find_patch_directories(settings), settings, tmp_path / "cache")
    read = Patches(patches).read(np.arange(3)).mean(axis=(1, 2, 3)).round()
    found = set(zip(patches.label, patches.patient_id, read, strict=True))
    assert found == {("TP", "007", 40), ("TP", "8", 90), ("TN", "007", 200)}

    (tmp_path / "cut" / "IP").mkdir()
    Image.new("RGB", (128, 128)).save(tmp_path / "cut" / "IP" / "0.png")
    with pytest.raises(InputError, match="CLASS/PATIENT/image"):
        find_patch_directories(settings)


def test_references_are_read_as_pathologists_write_them(tmp_path):
    slides = table(tmp_path, tps=["<1%", "1-49%", ">=50%", "5", ""], annotations=["a.xml", "", "", "", ""])
    assert slides.reference.tolist() == pytest.approx([0.5, 25, 75, 5, np.nan], nan_ok=True)
    assert [Path(slides.annotations[0]), slides.annotations[1]] == [tmp_path / "a.xml", ""]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tps": ["40-60%", "0"]}, "spans 1% or 50%"),
        ({"tps": ["120", "0"]}, "over 100"),
        ({"tps": ["0.6", "0.05"]}, "fractions"),
        ({"split": ["train", "other"]}, "train, val or test"),
        ({"split": ["train", "test"], "patient_id": ["p", "p"]}, "one side"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, **columns)


def test_patients_are_split_with_positives_on_every_side(tmp_path):
    slides = table(tmp_path, split=[""] * 24)
    patches = pd.DataFrame({"patient_id": slides.patient_id[:20], "label": ["TP1"] * 3 + ["TN"] * 17})
    sides = split_tps_patients(slides, patches, 0)
    assert sides[patches.patient_id].value_counts().to_dict() == {"train": 14, "val": 3, "test": 3}
    assert set(sides[patches.patient_id[:3]]) == {"train", "val", "test"}
    assert sides[slides.patient_id[20:]].eq("test").all()
    assert sides.equals(split_tps_patients(slides[::-1], patches[::-1], 0))
    assert not sides.equals(split_tps_patients(slides, patches, 1))


def test_validation_patients_come_from_a_given_training_set(tmp_path):
    slides = table(tmp_path, split=["train"] * 12 + ["Testing"] * 3)
    sides = split_tps_patients(slides, slides[["patient_id"]].assign(label="TN"), 0)
    assert sides.value_counts().to_dict() == {"train": 10, "test": 3, "val": 2}
    assert set(sides[["s12", "s13", "s14"]]) == {"test"}


def test_balancing_repeats_a_rare_class_and_samples_a_common_one():
    chosen = balance_classes(pd.DataFrame({"target": [0] * 3 + [1] * 50}), 9, seed=0)
    assert chosen[chosen.target == 0].index.value_counts().tolist() == [3, 3, 3]
    assert chosen[chosen.target == 1].index.nunique() == 9


def test_a_missing_class_is_named_before_training():
    labels = ["TP1", "TP2", "TN", "IP", "OT"]
    with pytest.raises(InputError, match=r"micro network .* no TP3 patches"):
        check_classes(pd.DataFrame({"label": labels * 2, "split": np.repeat(["train", "val"], 5)}))
