"""A tile classifier: an encoder, and a head on its features."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdl1lib.models.encoders import Encoder, EncoderSpec


class TileModel(nn.Module):
    """With no `classes` it is a frozen feature extractor.

    `dense` replaces the encoder's pooling by a dense layer of that many units on the flattened last feature map.
    `middle` replaces a convolutional encoder's features by those of its middle stages.
    """

    def __init__(
        self, encoder: Encoder, tile_px: int, classes: int = 0, dense: int = 0, dropout: float = 0, middle: bool = False
    ) -> None:
        super().__init__()
        self.options: dict[str, Any] = {
            "tile_px": tile_px,
            "classes": classes,
            "dense": dense,
            "dropout": dropout,
            "middle": middle,
        }
        self.encoder = encoder
        self.is_reproducible = True  # False if a function from a notebook took part in its training
        self.history: Any = None  # the learning curve, as a DataFrame, of a model that was just trained
        if middle and encoder.spec.input_px is None and hasattr(encoder.network, "forward_intermediates"):
            encoder.network = _MiddleStages(encoder.network)
        if dense:
            encoder.network = nn.Sequential(_FeatureMap(encoder.network), nn.Flatten())
            encoder.network.extend([nn.Linear(self._measure_feature_dim(), dense), nn.ReLU()])
        self.feature_dim = self._measure_feature_dim()
        self.head: nn.Module | None = None
        if classes:
            linear = nn.Linear(self.feature_dim, classes)
            # A random head would rank tiles by a random direction, which pseudo-labelling would then reinforce.
            nn.init.zeros_(linear.weight)
            nn.init.zeros_(linear.bias)
            self.head = nn.Sequential(nn.Dropout(dropout), linear)
        self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        """Logits for RGB tiles (n, 3, h, w) in 0 to 1."""
        features = self.encoder(tiles)
        with torch.autocast(tiles.device.type, enabled=False):
            return features if self.head is None else self.head(features.float())

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Class probabilities (n, classes) from the encoder's features (n, feature_dim)."""
        if self.head is None:
            raise ValueError("A frozen encoder has no tile probabilities.")
        weight, bias = (parameter.detach().cpu() for parameter in self.head.parameters())
        return torch.addmm(bias, torch.tensor(features), weight.T).double().softmax(dim=1).numpy()

    def freeze_early_layers(self, convolution_count: int) -> None:
        """Freeze everything before the last `convolution_count` convolutions."""
        modules = list(self.modules())
        first_trainable = [index for index, module in enumerate(modules) if isinstance(module, nn.Conv2d)][
            -convolution_count:
        ][0]
        for module in modules[:first_trainable]:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad = False

    def train(self, mode: bool = True) -> "TileModel":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()  # a frozen layer keeps its statistics too
        return self

    def get_config(self) -> dict[str, Any]:
        return {"encoder": asdict(self.encoder.spec)} | self.options

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TileModel":
        options = dict(config)
        return cls(Encoder(EncoderSpec(**options.pop("encoder"))), **options)

    def _measure_feature_dim(self) -> int:
        tile_px = self.options["tile_px"]
        with torch.no_grad():
            return self.encoder.eval()(torch.zeros(1, 3, tile_px, tile_px)).shape[1]


class _FeatureMap(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        if hasattr(network, "pre_logits"):
            network.pre_logits = nn.Identity()  # VGG's own dense layers: 120 million unused weights
        self.network = network

    def forward(self, tiles: Tensor) -> Tensor:
        return self.network.forward_features(tiles)


class _MiddleStages(nn.Module):
    """Each channel's mean and standard deviation, at half and three quarters of the depth.

    These stages encode texture. The last stage of an ImageNet network encodes object classes that tissue lacks.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.stages = [math.ceil(fraction * len(network.feature_info)) - 1 for fraction in (0.5, 0.75)]
        network.prune_intermediate_layers(self.stages)
        self.network = network

    def forward(self, tiles: Tensor) -> Tensor:
        maps = self.network.forward_intermediates(tiles, self.stages, stop_early=True, intermediates_only=True)
        moments = []
        for stage in maps:
            values = stage.float()
            mean = values.mean((2, 3))
            moments += [mean, (values.square().mean((2, 3)) - mean.square()).clamp_min(0).sqrt()]  # std() is slow
        return torch.cat(moments, dim=1)


def to_input_tensor(pixels: np.ndarray | Tensor, device: torch.device, padded_size: int = 0) -> Tensor:
    """Copy uint8 tiles (n, h, w, 3) to `device`, and convert them there to float (n, 3, h, w) in [0, 1].

    Black tiles are appended up to `padded_size`.
    """
    tiles = torch.as_tensor(pixels).to(device)
    if padded_size > len(tiles):
        tiles = torch.cat([tiles, tiles.new_zeros(padded_size - len(tiles), *tiles.shape[1:])])
    return tiles.permute(0, 3, 1, 2).float().div_(255)
