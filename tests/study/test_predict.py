import json

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from pdl1lib.cli import app
from pdl1lib.errors import InputError
from pdl1lib.files import lock_directory, read_csv
from pdl1lib.inference.commands import predict
from pdl1lib.simulate import simulate_pair
from pdl1lib.slides import open_slide


def held_out(cohort, trained):
    return read_csv(trained / "slide_scores.csv").merge(read_csv(trained / "cohort.csv")[["slide_id", "path"]])


def test_predict_gives_the_runs_own_scores_and_finishes_after_a_bad_slide(cohort, trained, tmp_path):
    slides = held_out(cohort, trained).head(3)
    (tmp_path / "broken.svs").write_bytes(b"not a slide")
    words = ["predict", trained / "model", tmp_path / "broken.svs", *slides["path"], "--out", tmp_path / "out"]
    result = CliRunner().invoke(app, list(map(str, words)))
    table = read_csv(tmp_path / "out/predictions.csv")
    assert result.exit_code == 1
    assert "cannot be read" in table["status"][0] and pd.isna(table["score"][0])
    assert table["score"][1:].tolist() == pytest.approx(slides["score"].tolist(), abs=1e-3)
    stem = tmp_path / "out" / table["slide_id"][1]
    tiles = pd.read_csv(f"{stem}.tiles.csv")
    squares = json.loads(stem.with_suffix(".geojson").read_bytes())["features"]
    assert [square["geometry"]["coordinates"][0][0] for square in squares] == tiles[["x", "y"]].to_numpy().tolist()
    assert Image.open(f"{stem}.heatmap.png").width > 500


def test_slides_unlike_the_training_slides_are_flagged_and_not_called(cohort, trained, tmp_path):
    path = held_out(cohort, trained).query("n_tiles >= 8")["path"].iloc[0]
    with open_slide(path) as slide:
        pixels = slide.thumbnail(4096, mpp=0.5).pixels
    middle = np.array(pixels.shape[:2]) // 2 - 140
    pictures = {
        "same": pixels,
        "blurred": cv2.GaussianBlur(pixels, (0, 0), 16),
        "crumb": pixels[middle[0] : middle[0] + 280, middle[1] : middle[1] + 280],
    }
    with open_slide(simulate_pair(tmp_path, 0, tiles=30).ihc) as slide:
        pictures["ihc"] = slide.thumbnail(4096, mpp=0.5).pixels
    for name, picture in pictures.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.jpg", quality=95)
    table = predict(trained / "model", [tmp_path / f"{name}.jpg" for name in pictures], tmp_path / "out", mpp=0.5)
    assert table["status"].tolist() == ["ok", "review", "review", "review"]
    assert table["prediction"].isna().tolist() == [False, True, True, True]
    for found, expected in zip(table["flags"][1:], ["blurred", "too little tissue", "not stained like"], strict=True):
        assert expected in found


def test_real_slides_are_scored_and_one_with_no_scale_is_refused(real_data, trained, tmp_path):
    slides = [real_data / "slides" / name for name in ("CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs")]
    table = predict(trained / "model", slides, tmp_path)
    assert 0 < table["score"][0] < 1
    assert "--mpp" in table["status"][1]
    assert 0 < predict(trained / "model", slides[1:], tmp_path, mpp=0.5)["score"][0] < 1


def test_predict_overwrites_nobody_elses_files_and_waits_for_no_one(cohort, trained, tmp_path):
    slides = list(held_out(cohort, trained)["path"][:1])
    with pytest.raises(InputError, match="did not write it"):
        predict(trained / "model", slides, trained)
    with lock_directory(tmp_path), pytest.raises(InputError, match="Another pdl1 command"):
        predict(trained / "model", slides, tmp_path)


def test_a_model_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "card.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade pdl1lib"):
        predict(tmp_path, [], tmp_path / "out")
