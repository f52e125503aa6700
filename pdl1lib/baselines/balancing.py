"""The breast study's oversampling: small training bags are filled with augmented tiles."""

from pathlib import Path

import numpy as np
import torch

from pdl1lib import files
from pdl1lib.cache import get_cache_path
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.errors import InputError
from pdl1lib.models import hardware
from pdl1lib.models.augment import augment_tiles
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_model import to_input_tensor
from pdl1lib.parallel import track_progress
from pdl1lib.params.models import AugmentationConfig

AUGMENTATION = AugmentationConfig(brightness=0, contrast=0, saturation=0, hue=0, blur=0.3, noise=0.3)
BATCH_SIZE = 64


def oversample_bags(bags: BagDataset, bag_size: int) -> list[Path | None]:
    """For each bag, a .npy file with the features that bring it to `bag_size` tiles, or None if it has enough."""
    if (tile_model := bags.get_feature_extractor()) is None:
        raise InputError("`mil.balance` augments pixels, and the slide table lists feature files. Turn it off.")
    engine = Engine(tile_model, bags.precision)
    return [_oversample_bag(bags, index, bag_size, engine) for index in track_progress(range(len(bags)), "Balancing")]


def _oversample_bag(bags: BagDataset, index: int, bag_size: int, engine: Engine) -> Path | None:
    store, source = bags.store, bags.sources[index]
    tile_count = len(store.load_grid(source))
    if tile_count >= bag_size:
        return None
    feature_key = store.get_feature_key(bags.feature_paths[index])
    path = get_cache_path(store.cache, "augmented_features", feature_key, bag_size).with_suffix(".npy")
    if not path.exists():
        hardware.seed_everything(bag_size, tile_count)
        indices = np.sort(np.resize(np.random.default_rng(tile_count).permutation(tile_count), bag_size - tile_count))
        parts = []
        for batch in np.split(indices, range(BATCH_SIZE, len(indices), BATCH_SIZE)):
            tiles = augment_tiles(to_input_tensor(store.read_pixels(source, batch), engine.device), AUGMENTATION)
            parts.append(engine(tiles.mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()))
        with files.replace_atomically(path) as temporary:
            np.save(temporary, np.concatenate(parts))
    return path
