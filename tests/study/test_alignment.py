"""Heatmaps and GeoJSON land where the tissue is, whatever the scan's scale and the tiles' overlap."""

import json

import numpy as np
import pytest
import shapely
import torch
from torch import nn

from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.figures import maps
from pdl1lib.figures.maps import plot_heatmap
from pdl1lib.inference import commands as predict
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.models.aggregator import PoolingAggregator
from pdl1lib.models.encoders import Encoder, EncoderSpec
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.tiling import Tiling
from pdl1lib.simulate import write_pyramid
from pdl1lib.stats import ThresholdCalibrator

PLANTED_UM = shapely.box(256, 640, 768, 896)  # off centre and oblong, so that a flip or a swap of axes shows


def build_darkness_model(overlap):
    """Its tile probability is high where more than three fifths of the tile is planted."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    network[2].weight.data, network[2].bias.data = torch.eye(3), torch.zeros(3)
    tiles = TileModel(Encoder(EncoderSpec("test", "timm", {}, (0,) * 3, (1,) * 3, None), network), 32, classes=2)
    tiles.head[1].weight.data[1, 0], tiles.head[1].bias.data[1] = -200, 200 * (230 - 0.6 * 120) / 255
    fold_model = FoldModel(tiles, PoolingAggregator("supervised_mean", 3, np.mean))
    facts = {"appearance": {}, "simulated": True}
    return SlideModel([fold_model], [ThresholdCalibrator(0.5, 0, 1, 0)], Tiling(tile_px=32, overlap=overlap), facts)


@pytest.mark.parametrize("mpp, overlap", [(0.5, 0), (0.25, 0), (0.5, 0.5), (0.25, 0.5)])
def test_maps_land_on_the_planted_region(tmp_path, monkeypatch, mpp, overlap):
    pixels = np.full((round(1152 / mpp), round(1280 / mpp), 3), 245, np.uint8)
    edge, (left, top, right, bottom) = round(128 / mpp), (round(side / mpp) for side in PLANTED_UM.bounds)
    pixels[edge:-edge, edge:-edge] = 230, 150, 200
    pixels[top:bottom, left:right] = 110, 60, 150
    write_pyramid(tmp_path / "slide.svs", pixels, mpp)
    drawn = []
    monkeypatch.setattr(predict, "load_model", lambda _: build_darkness_model(overlap))
    monkeypatch.setattr(maps, "plot_heatmap", lambda *shown: drawn.append(shown) or plot_heatmap(*shown))
    predict.predict(tmp_path, [tmp_path / "slide.svs"], tmp_path / "out")

    squares = json.loads((tmp_path / "out/slide.geojson").read_bytes())["features"]
    hot = [
        shapely.geometry.shape(one["geometry"])
        for one in squares
        if one["properties"]["measurements"]["probability"] > 0.5
    ]
    assert shapely.union_all(hot).equals(shapely.box(left, top, right, bottom))
    thumbnail, heat = drawn[0][:2]
    dark = thumbnail.pixels[..., 0] < 170
    assert ((heat > 0.1) & dark).sum() / ((heat > 0.1) | dark).sum() > 0.98
