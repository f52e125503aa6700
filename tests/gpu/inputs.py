"""Small models with random weights, and tiles for them."""

import numpy as np
import timm
import torch

from pdl1lib.models.encoders import Encoder, EncoderSpec
from pdl1lib.models.tile_model import TileModel, to_input_tensor
from pdl1lib.models.trainer import TrainingConfig
from pdl1lib.params.models import AugmentationConfig

TRAINING_CONFIG = TrainingConfig(3, 64, 0.01, 0.001, AugmentationConfig(), ema=0.9, consistency=1)


def build_model(architecture="resnet18", tile_px=64, input_px=None, **options):
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # timm zeroes some scales, which would hide whole branches
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
            torch.nn.init.normal_(layer.bias, std=0.1)
    spec = EncoderSpec(architecture, "timm", {}, (0.5,) * 3, (0.25,) * 3, input_px)
    return TileModel(Encoder(spec, network), tile_px, **options)


def make_pixels(count, tile_px=64):
    """Tiles that differ in colour, so that one in the wrong row changes its features."""
    generator = np.random.default_rng(0)
    noise = generator.integers(0, 96, (count, tile_px, tile_px, 3), np.uint8)
    return noise + generator.integers(0, 160, (count, 1, 1, 3), np.uint8)


@torch.no_grad()
def encode_on_cpu(model, pixels):
    return model.encoder(to_input_tensor(pixels, torch.device("cpu"))).numpy()


def get_relative_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
