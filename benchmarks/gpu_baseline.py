"""The baseline where LazySlide is not installed: OpenSlide and Pillow in a DataLoader on all cores."""

import copy
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pdl1lib.models import hardware
from pdl1lib.models.tile_model import TileModel
from pdl1lib.slides import TileGrid
from pdl1lib.slides.source import get_thread_count


class SlideTiles(Dataset):
    def __init__(self, path: Path, grid: TileGrid, tile_px: int) -> None:
        self.path, self.grid, self.tile_px = path, grid, tile_px

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        return openslide.OpenSlide(self.path)

    def __len__(self) -> int:
        return len(self.grid)

    def __getitem__(self, index: int) -> Tensor:
        region = self.slide.read_region(self.grid.coords[index].tolist(), 0, (self.grid.size_level0,) * 2)
        return torch.from_numpy(np.array(region.convert("RGB").resize((self.tile_px,) * 2, Image.Resampling.BILINEAR)))


@torch.inference_mode()
def time_baseline(model: TileModel, path: Path, grid: TileGrid, batch_size: int) -> tuple[float, np.ndarray]:
    """Tiles per second, and the features.

    It is given the grid, keeps its workers, sends pinned uint8, and runs a channels-last model under autocast without
    waiting for each batch. An untimed first pass starts the workers and plans the convolutions.
    """
    device, dtype = hardware.get_device(), hardware.get_compute_dtype("auto")
    encoder = copy.deepcopy(model.encoder).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    loader = DataLoader(
        SlideTiles(path, grid, encoder.spec.input_px or grid.tile_px),
        batch_size,
        num_workers=get_thread_count(),
        pin_memory=device.type == "cuda",
        persistent_workers=True,
    )
    for _ in range(2):
        started = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            parts = [encoder(tiles.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255) for tiles in loader]
        features = torch.cat(parts).float().cpu().numpy()
    return len(grid) / (time.perf_counter() - started), features
