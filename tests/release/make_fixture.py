"""Writes version_1.tar.xz. Run it with the released package first on the path; test_version_1.py describes the content.

git worktree add ../release d93cbfd
PYTHONPATH=$PWD/../release python tests/release/make_fixture.py EMPTY_DIRECTORY
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import cv2
import pandas as pd
import shapely.affinity
import tifffile
import timm
import torch
import yaml
from safetensors.torch import save_file

from pdl1lib.files import get_bundled_directory
from pdl1lib.params.simulation import Simulation
from pdl1lib.simulate import simulate_study

MPP = 2.0
COMMON = {"expression": "he/expression.tsv", "precision": "fp32", "cache": "cache", "tiling": {"tile_px": 64}}
STUDIES = {
    "ridge": COMMON | {"slides": "he/slides.csv", "folds": 3, "mil": {"encoder": "backbone"}},
    "features": COMMON | {"slides": "features.csv", "split": {"train": 0.5, "val": 0.25, "test": 0.25}},
    "milts": COMMON
    | {
        "slides": "he/slides.csv",
        "split": {"train": 0.5, "val": 0.25, "test": 0.25},
        "method": "milts",
        "milts": {"backbone": "backbone", "epochs": 10, "batch": 32, "aggregator_epochs": 10},
    },
    "tps": {
        "precision": "fp32",
        "cache": "cache",
        "tps": {"slides": "ihc/slides.csv", "backbone": "backbone", "patch_px": 32, "dense_units": 16}
        | {"trained_convolutions": 20, "patches_per_class": 300, "micro_patches_per_class": 100}
        | {"epochs": 10, "batch_size": 32, "learning_rate": 0.01, "anneal": True},
    },
}
# Executed at kernel start-up. One bit per TransMIL weight compresses 10 MB to under 0.5 MB.
BINARIZE_TRANSMIL = """
from pdl1lib.models import aggregator as _aggregator

def _train_and_binarize(network, *arguments, train=_aggregator.train_bag_model):
    history = train(network, *arguments)
    if isinstance(network, _aggregator.TransMil):
        for weight in (parameter.data for parameter in network.parameters() if parameter.numel() > 4096):
            weight.copy_(weight.sign() * weight.abs().mean())
    return history

_aggregator.train_bag_model = _train_and_binarize
"""


def run_pdl1(*arguments):
    command = [sys.executable, "-c", "from pdl1lib.cli import app; app()", *map(str, arguments)]
    subprocess.run(command, check=True)


def write_backbone(directory):
    torch.manual_seed(0)
    model_args = {"channels": [8, 8, 8, 16], "stem_width": 8, "zero_init_last": False}
    network = timm.create_model("test_resnet", num_classes=0, **model_args)
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 0, "model_args": model_args}
    preprocessing = {key: network.pretrained_cfg[key] for key in ("mean", "std", "input_size")}
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))


def copy_downsampled(source, destination):
    """Copy a simulated cohort with its slides and annotations at MPP microns per pixel."""
    (destination / "slides").mkdir(parents=True)
    for table in ("slides.csv", "expression.tsv"):
        if (source / table).exists():
            shutil.copy(source / table, destination)
    for path in source.glob("slides/*.svs"):
        with tifffile.TiffFile(path) as tiff:
            scale = float(tiff.pages[0].description.rpartition("MPP = ")[2]) / MPP
            pixels = cv2.resize(tiff.pages[0].asarray(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        options = {"tile": (128, 128), "compression": "jpeg", "compressionargs": {"level": 70}, "metadata": None}
        output = destination / "slides" / path.name
        tifffile.imwrite(output, pixels, description=f"Aperio Image Library\r\n|MPP = {MPP}", **options)
        if path.with_suffix(".geojson").exists():
            content = json.loads(path.with_suffix(".geojson").read_text())
            for feature in content["features"]:
                geometry = shapely.affinity.scale(shapely.geometry.shape(feature["geometry"]), scale, scale, 1, (0, 0))
                feature["geometry"] = geometry.__geo_interface__
            output.with_suffix(".geojson").write_text(json.dumps(content))


def record_release(root):
    write_backbone(root / "backbone")
    settings = Simulation(patients=24, tiles=8, external_patients=9, tps_annotated=8, tps_scored=2, tps_patches=100)
    simulate_study(settings, root / "cache/simulated")
    for source, destination in ((".", "he"), ("external", "new"), ("tps", "ihc")):
        copy_downsampled(root / "cache/simulated" / source, root / destination)
    startup = root / "cache/ipython/profile_default/startup"
    startup.mkdir(parents=True)
    (startup / "binarize.py").write_text(BINARIZE_TRANSMIL)
    os.environ["IPYTHONDIR"] = str(root / "cache/ipython")

    slides = sorted(root.glob("he/slides/*")) + sorted(root.glob("new/slides/*"))
    run_pdl1("embed", *slides, "--out", "features", "--encoder", "backbone", "--tile-px", 64, "--precision", "fp32")
    table = pd.read_csv("he/slides.csv")
    table.assign(path="features/" + table["slide_id"] + ".h5").to_csv("features.csv", index=False)
    for name, values in STUDIES.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(values))
        run_pdl1("run", f"{name}.yaml", "--only", "11" if name == "tps" else "01,02,03,04,05")
    shutil.move("runs/tps/tps_model", "tps_model")
    shutil.copy("runs/tps/tps_splits.csv", "ihc")
    for name, model, pattern in (
        ("ridge", "runs/ridge/model", "new/slides/*"),
        ("milts", "runs/milts/model", "new/slides/*"),
        ("features", "runs/features/model", "features/EXT*.h5"),
        ("tps", "tps_model", "ihc/slides/TPS*.svs"),
    ):
        run_pdl1("predict", model, *sorted(root.glob(pattern)), "--out", f"cache/{name}", "--precision", "fp32")
        shutil.copy(f"cache/{name}/predictions.csv", f"predictions_{name}.csv")


def write_archive(root, archive):
    """Replace `root` by a placeholder, and list what the test needs to restore the recorded fingerprints."""
    training_slide = pd.read_csv("ihc/tps_splits.csv").query("split == 'train'")["patient_id"].iloc[0]
    omitted = ["cache/**/*", "runs/tps/**/*", "ihc/slides/ANN*", "ihc/slides.csv", "tps.yaml"]
    for name in ("ridge", "milts"):
        omitted += [f"runs/{name}/{pattern}" for pattern in ("notebooks/*", "report/**/*", "figures/*.p[nd][gf]")]
    paths = set(root.rglob("*")) - {path for pattern in omitted for path in root.glob(pattern)}
    manifest = {"mtime_ns": {}, "relocated": {}}
    paths = sorted(path for path in paths | {root / f"ihc/slides/{training_slide}.svs"} if path.is_file())
    for path in paths:
        name, content = str(path.relative_to(root)), path.read_bytes()
        manifest["mtime_ns"][name] = path.stat().st_mtime_ns
        if bytes(root) in content:
            manifest["relocated"][name] = hashlib.sha256(content).hexdigest()[:20]
            path.write_bytes(
                content.replace(bytes(root), b"@ROOT@").replace(bytes(get_bundled_directory("notebooks")), b"notebooks")
            )
    (root / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted([*paths, root / "manifest.json"], key=lambda path: path.suffix):
            member = tarfile.TarInfo(str(path.relative_to(root)))  # with no owner
            member.size = path.stat().st_size
            with path.open("rb") as file:
                tar.addfile(member, file)


if __name__ == "__main__":
    archive_path, root_directory = Path(__file__).resolve().with_name("version_1.tar.xz"), Path(sys.argv[1]).resolve()
    root_directory.mkdir(exist_ok=True)
    os.chdir(root_directory)
    record_release(root_directory)
    write_archive(root_directory, archive_path)
