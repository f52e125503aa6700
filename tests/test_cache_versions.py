"""Pins each cached step's version to its output on a tiny input.

If a step's output changes on purpose, increment its entry in `cache.STEP_VERSIONS`, and copy the version and the values
from the failure message to EXPECTED. Without the increment, users' caches would keep serving the old output.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
import timm
import torch
from safetensors.torch import save_file

from pdl1lib.baselines.balancing import oversample_bags
from pdl1lib.cache import STEP_VERSIONS
from pdl1lib.datasets.bags import BagDataset, select_usable_slides
from pdl1lib.datasets.tile_store import TileStore
from pdl1lib.ihc.tps.cohort import find_patch_directories, read_tps_slides
from pdl1lib.ihc.tps.model import SCALES, train_scale
from pdl1lib.ihc.tps.patches import Patches
from pdl1lib.ihc.tps.training import gather_patches, save_tps_model
from pdl1lib.inference.registry import METHODS, get_method_class, trains_tiles
from pdl1lib.inference.tps_model import TpsModel
from pdl1lib.params.simulation import Simulation
from pdl1lib.params.tiling import Tiling
from pdl1lib.params.tps import TpsConfig
from pdl1lib.simulate import simulate_study
from pdl1lib.slides.fingerprints import load_slide_fingerprints

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the values depend on the CPU's random generator")

RELATIVE_TOLERANCE = 2e-3  # processors differ in rounding, which training amplifies
EXPECTED = {
    "simulated": (1, [2408400.0, 206.85, 54.63, 206.8]),
    "fingerprints": (1, [135.0, 212.0, 169.0, 49.0, 255.0, 186.0, 200.0]),
    "tiles": (1, [4096.0, 39.0, 21504.0, 184.29, 56.509, 184.36, 0.93762, 0.99287, 0.55623]),
    "features": (1, [112.0, 3.5663, 4.4047, 2.9883]),
    "augmented_features": (1, [176.0, 3.6797, 4.5834, 3.0371]),
    "checkpoints": (1, [0.96051, 2.4309, 2.9895, 2.4309]),
    "aggregators": (1, [0.43363, 0.50253, 0.4242, 0.51308, 0.68253, 0.4948, 0.58012, 0.45435, 0.60506]),
    "tps_patches": (1, [118.0, 219.0, 336.0, 43.0, 155.0, 21.0, 6.0, 6144.0, 196.45, 51.228, 196.45]),
    "tps_checkpoints": (1, [1.3864, 1.3858, 1.0985, 1.0982]),
    "tps_classes": (1, [1.0, 114.0]),
}


def write_backbone(directory):
    torch.manual_seed(0)
    model_args = {"channels": [8, 8, 8, 16], "stem_width": 8, "zero_init_last": False}
    network = timm.create_model("test_resnet", num_classes=0, **model_args)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 32, 32)], network)
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    preprocessing = {key: network.pretrained_cfg[key] for key in ("mean", "std", "input_size")}
    config = {"architecture": "test_resnet", "model_args": model_args, "pretrained_cfg": preprocessing}
    (directory / "config.json").write_text(json.dumps(config | {"num_classes": 0}))


def summarize_array(values):
    """The size, and three means that depend on the values' level, spread and order."""
    values = np.asarray(values, float).ravel()
    weights = np.random.default_rng(0).random(values.size) ** 4
    return [values.size, np.abs(values).mean(), values.std(), np.average(np.abs(values), weights=weights)]


def run_he_steps(root):
    table = pd.read_csv(root / "inputs/slides.csv").drop_duplicates("patient_id")
    table["path"] = [str(root / "inputs" / path) for path in table["path"]]
    table = table.assign(mpp=np.nan, label=np.arange(len(table)) % 2, expression=np.arange(len(table)) % 4)
    store, backbone = TileStore(root / "cache", Tiling(tile_px=32)), str(root / "backbone")
    slides = select_usable_slides(table, store.tile_slides(table, pack=True))
    bags = BagDataset(slides, store, backbone, "fp32", label_rule="median")
    train, val = bags.select_slides(slides[:4]), bags.select_slides(slides[4:])
    grid, pack = store.load_grid(bags.sources[0]), store.load_pack(bags.sources[0])
    outputs = {
        "simulated": summarize_array(tifffile.imread(table["path"].iloc[0])),
        "tiles": [grid.coords.sum(), slides["n_tiles"].sum(), *summarize_array(pack.read(range(len(pack))))],
        "features": summarize_array(bags[0].features),
        "augmented_features": summarize_array(np.load(oversample_bags(val, 16)[0])),
        "checkpoints": [],
        "aggregators": [],
    }
    outputs["tiles"] += slides[["sharpness", "eosin", "gradient_ratio"]].mean().tolist()
    for name in sorted(METHODS):
        tile_settings = {"backbone": backbone, "batch": 8, "aggregator_epochs": 2}
        method = get_method_class(name)(epochs=2, **(tile_settings if trains_tiles(name) else {"encoder": backbone}))
        fold_model = method.fit(train, val)
        features = val.with_tile_model(fold_model.tile_model)
        if trains_tiles(name):
            outputs["checkpoints"].append(np.abs(features[0].features - val[0].features).mean())
        outputs["aggregators"].append(fold_model.predict_score(features[0]))
    return outputs


def run_tps_steps(root):
    sizes = {"patch_px": 32, "patches_per_class": 8, "micro_patches_per_class": 8, "epochs": 2, "batch_size": 8}
    settings, cache = TpsConfig(backbone=str(root / "backbone"), dense_units=8, **sizes), root / "cache"
    slides = read_tps_slides(root / "inputs/tps/slides.csv")
    patches, _ = gather_patches(slides, find_patch_directories(settings), settings, cache)
    both_splits = pd.concat([patches.assign(split="train"), patches.assign(split="val")], ignore_index=True)
    results = {scale: train_scale(scale, both_splits, settings, 0, "fp32", cache) for scale in SCALES}
    save_tps_model(root / "tps_model", {scale: result.network for scale, result in results.items()}, settings)
    classes = TpsModel(root / "tps_model", cache).predict(slides["path"].iloc[0], precision="fp32").tiles["class"]
    return {
        "tps_patches": [*patches["label"].value_counts().sort_index(), *summarize_array(Patches(patches).read([0, 9]))],
        "tps_checkpoints": [loss for result in results.values() for loss in result.history.iloc[-1, 1:]],
        "tps_classes": classes.value_counts().sort_index().tolist(),
    }


def run_steps(root):
    """Run every cached step on the inputs in `root`. Returns numbers that summarize each step's output."""
    (fingerprint,) = load_slide_fingerprints([str(root / "bytes.svs")], root / "cache")
    hashes = [int(value[-2:], 16) for value in sorted(fingerprint)]
    return run_he_steps(root) | run_tps_steps(root) | {"fingerprints": hashes}


def list_cache_entries(root):
    """Without `digests`, which maps a file's path and modification time to the content digest that keys hold."""
    names = (path.relative_to(root / "cache") for path in (root / "cache").rglob("*"))
    return {name for name in names if name.parts[0] != "digests"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    simulate_study(Simulation(patients=6, tiles=4, tps_annotated=8, tps_patches=100), root / "inputs")
    write_backbone(root / "backbone")
    (root / "bytes.svs").write_bytes(np.random.default_rng(0).bytes(2**18))
    return root


@pytest.fixture(scope="module")
def outputs(root):
    with pytest.MonkeyPatch.context() as patch:  # a few steps leave a random backbone's output nearly constant
        patch.setattr("pdl1lib.models.tile_training._check_collapse", lambda *_, **__: None)
        yield run_steps(root)


@pytest.mark.parametrize("step", STEP_VERSIONS)
def test_step_output_changes_only_with_its_version(outputs, step):
    actual = STEP_VERSIONS[step], [float(f"{value:.5g}") for value in outputs[step]]
    version, values = EXPECTED.get(step, (None, []))
    assert actual == (version, pytest.approx(values, rel=RELATIVE_TOLERANCE)), f'"{step}": {actual},'


def test_no_key_holds_a_path_or_a_modification_time(root, outputs, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    run_steps(copy)
    assert {name.parts[0] for name in list_cache_entries(root)} == set(STEP_VERSIONS) - {"simulated"}
    assert list_cache_entries(copy) == list_cache_entries(root)
