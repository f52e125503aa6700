"""The inference engine, which encodes uint8 tiles to features."""

import copy
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from pdl1lib.errors import CollapseError, InputError, SlideError
from pdl1lib.models import cuda, hardware
from pdl1lib.models.encoders import Encoder
from pdl1lib.models.fused import fuse_convolutions
from pdl1lib.models.fusion_check import find_fusion_error
from pdl1lib.models.int8 import Int8Network
from pdl1lib.models.tile_model import TileModel, to_input_tensor

CPU_PIXELS = 8 * 256**2  # per core and forward pass, so that activations fit in the CPU cache
GPU_PIXELS = 256 * 256**2
# A network of only these layers, such as a ResNet or VGG, supports batch-norm folding and pure half precision.
FOLDABLE_LAYERS = (
    *(nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Linear, nn.Identity, nn.Dropout, nn.Flatten),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    nn.Sequential,  # an empty one, which replaces a pruned stage
)


class Engine:
    """A copy of a tile model's encoder, frozen and optimised for inference. It uses every visible GPU.

    `dtype` overrides the dtype that `precision` selects.
    """

    def __init__(self, model: TileModel, precision: str = "auto", dtype: torch.dtype | None = None) -> None:
        self.devices = hardware.get_devices()
        self.device = self.devices[0]
        self.on_gpu = self.device.type == "cuda"
        self.dtype = dtype or hardware.get_compute_dtype("fp32" if precision == "fp32" else "auto")
        self.feature_dim = model.feature_dim
        self.is_quantized = precision == "int8"
        layers = [layer for layer in model.encoder.network.modules() if not list(layer.children())]
        self._is_foldable = all(type(layer) in FOLDABLE_LAYERS for layer in layers)
        if self.is_quantized and not (self._is_foldable and hardware.supports_int8()):
            raise InputError(
                "int8 needs a ResNet or VGG, on an x86 processor with VNNI and no GPU. Use --precision auto."
            )
        if not all(parameter.isfinite().all() for parameter in model.encoder.parameters()):
            raise CollapseError("The encoder's weights contain NaN or infinity. Download or train the model again.")
        self._input_px = model.encoder.spec.input_px or model.options["tile_px"]
        self._replicas = [self._build_replica(model.encoder, device) for device in self.devices]
        # Data parallelism across cores is faster than intra-op parallelism. Int8Network is not thread-safe.
        self._worker_count = 1 if self.on_gpu or self.is_quantized else torch.get_num_threads()
        self._map: Any = map
        if self.on_gpu:
            self._map = cuda.get_stream_pool(len(self.devices), cuda.is_fast_path_enabled()).map
        elif self._worker_count > 1:
            self._map = hardware.create_single_threaded_pool().map
        pixels = GPU_PIXELS if self.on_gpu else CPU_PIXELS * self._worker_count
        self.batch_size = max(1, pixels // max(model.encoder.spec.input_px or 0, model.options["tile_px"]) ** 2)
        """The maximum number of tiles in one forward pass. It is halved when a GPU runs out of memory."""

    @torch.inference_mode()
    def calibrate(self, pixels: np.ndarray) -> None:
        """Set the int8 activation ranges from a sample of a slide's tiles."""
        encoder, network = self._replicas[0]
        network.calibrate(encoder.preprocess(to_input_tensor(pixels, self.device)).to(self.dtype))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Features float32 (n, feature_dim) of uint8 tiles (n, h, w, 3)."""
        return self._collect_features(self._submit_tiles(pixels))

    def encode_batches(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The features of each batch. The next batch is submitted first, so that the device does not wait."""
        pending: deque[Iterator[Tensor]] = deque()
        for pixels in batches:
            pending.append(self._submit_tiles(pixels))
            if len(pending) > self.on_gpu:
                yield self._collect_features(pending.popleft())
        yield from map(self._collect_features, pending)

    def _build_replica(self, encoder: Encoder, device: torch.device) -> tuple[Encoder, Any]:
        encoder = copy.deepcopy(encoder).eval().requires_grad_(False).to(device)
        network: Any = encoder.network
        if self._is_foldable:
            network = fuse(network, inplace=True)
            can_fuse = cuda.is_fast_path_enabled() if self.on_gpu else hardware.supports_onednn()
            if can_fuse and self._check_fusion(network, device):
                network = self._fuse_network(network, device)
            else:
                network.to(device, self.dtype, memory_format=torch.channels_last)
        if self.on_gpu:
            torch.cuda.synchronize(device)  # other streams read these weights
        return encoder, network

    def _fuse_network(self, folded: Any, device: torch.device) -> Any:
        network: Any = fuse_convolutions(folded, None if self.on_gpu or self.is_quantized else self.dtype)
        network.to(device, self.dtype, memory_format=torch.channels_last)
        return Int8Network(network) if self.is_quantized else network

    def _check_fusion(self, folded: fx.GraphModule, device: torch.device) -> bool:
        """Whether the fused network equals `folded` on one random tile. If not: a warning, or for int8 an error."""

        def run_fused(network_copy: fx.GraphModule, tiles: Tensor) -> Tensor:
            network = self._fuse_network(network_copy, device)
            with torch.inference_mode():
                if self.is_quantized:
                    network.calibrate(tiles.to(self.dtype))
                return network(tiles.to(self.dtype))

        pixels = np.random.default_rng(0).integers(0, 256, (1, self._input_px, self._input_px, 3), np.uint8)
        tiles = 2 * to_input_tensor(pixels, device) - 1
        if error := find_fusion_error(folded, run_fused, tiles, torch.int8 if self.is_quantized else self.dtype):
            cause = f"The fused convolutions of torch {torch.__version__} failed their check on {device} ({error})"
            if self.is_quantized:
                raise InputError(f"{cause}, and int8 requires them. Use --precision auto.")
            warnings.warn(f"{cause}. Plain convolutions are used, which are slower.", stacklevel=1)
        return not error

    def _submit_tiles(self, pixels: np.ndarray) -> Iterator[Tensor]:
        if self.on_gpu:
            return self._map(self._encode_on_gpu, _split_tiles(pixels, self.batch_size))
        pass_count = min(len(pixels), self._worker_count * math.ceil(len(pixels) / self.batch_size))
        return self._map(self._encode_tiles, np.array_split(pixels, pass_count))

    @staticmethod
    def _collect_features(parts: Iterator[Tensor]) -> np.ndarray:
        features = np.concatenate([part.numpy() for part in parts])
        if not np.isfinite(features).all():
            raise SlideError("The encoder returned features that are not finite. Use precision fp32.")
        return features

    def _encode_on_gpu(self, pixels: np.ndarray) -> Tensor:
        """Pads to one of a few batch sizes, since cuDNN plans each new shape at the cost of several passes."""
        batch_size = self.batch_size
        if len(pixels) > batch_size:
            return torch.cat([self._encode_on_gpu(part) for part in _split_tiles(pixels, batch_size)])
        padded_size = min(size for size in (batch_size, batch_size // 2, batch_size // 8) if size >= len(pixels))
        try:
            return self._encode_tiles(pixels, torch.cuda.current_device(), padded_size)
        except torch.OutOfMemoryError as error:
            if batch_size == 1:
                raise cuda.make_memory_error("one tile") from error
            self.batch_size = min(self.batch_size, batch_size // 2)
        return self._encode_on_gpu(pixels)  # outside the handler, whose traceback holds the activations

    @torch.inference_mode()
    def _encode_tiles(self, pixels: np.ndarray, device_index: int = 0, padded_size: int = 0) -> Tensor:
        encoder, network = self._replicas[device_index]
        tiles = encoder.preprocess(to_input_tensor(pixels, self.devices[device_index], padded_size))
        # Attention and layer norms need autocast's fp32 exceptions.
        with torch.autocast(
            self.device.type, self.dtype, enabled=not self._is_foldable and self.dtype != torch.float32
        ):
            features = network(tiles.to(self.dtype) if self._is_foldable else tiles)
        return features[: len(pixels)].float().cpu()


def _split_tiles(pixels: np.ndarray, size: int) -> list[np.ndarray]:
    return [pixels[start : start + size] for start in range(0, len(pixels), size)]
