"""False-flag and detection rates of the input checks: python -m benchmarks.input_checks DATA_DIRECTORY.

The limits were chosen on other data than is tested here: the cancer types that TEST_TYPES omits, the colorectal slides
of even index, and other photographs and noise. The real IHC images and three H&E slides are the exception.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import cv2
import matplotlib.cbook
import numpy as np
import pandas as pd
import skimage
import typer
from PIL import Image
from sklearn.datasets import load_sample_image

from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.errors import SlideError
from pdl1lib.files import read_csv
from pdl1lib.ihc.tps.patches import get_patch_tiling
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.models.aggregator import Aggregator
from pdl1lib.models.encoders import load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.feature_distribution import fit_distribution_to_bags, sample_tiles
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.tiling import Tiling
from pdl1lib.params.tps import TpsConfig
from pdl1lib.slides import lay_grid, read_features, read_tiles, write_features
from pdl1lib.slides.quality_control import (
    SAMPLED_TILES,
    TileSampler,
    flag_ihc_patches,
    summarize_appearance,
)

TEST_TYPES = ["BLCA", "LUSC", "PAAD", "SKCM", "STAD", "TGCT"]
# The features of these types correlate with each other and not with the rest, as another checkpoint's would.
OTHER_CHECKPOINT_TYPES = ["ACC", "CESC"]
PHOTOGRAPHS = "motorcycle_left.png retina.jpg hubble_deep_field.jpg logo.png grass.png gravel.png camera.png coins.png"
NOISE_COLORS = [(235, 170, 205), (180, 110, 170), (130, 90, 50), (200, 160, 120), (150, 150, 190), (128, 128, 128)]
COHORT_SIZES, REPEATS = (12, 30), 5

Row = dict[str, Any]


@dataclass(frozen=True)
class Bag:
    features: np.ndarray
    appearance: dict[str, float]


def main(
    data: Annotated[Path, typer.Argument(help="The directory that holds crc_cohort, tcga_features and slides.")],
    work: Path = Path(__file__).parent / "work" / "input_checks",
    run: Annotated[Path | None, typer.Option(help="A one-split run on crc_cohort, whose model is also tested.")] = None,
) -> None:
    images = list_images(data, work / "images")
    tables = {
        "Feature files": measure_feature_files(data / "tcga_features"),
        "H&E": measure_he_models(data / "crc_cohort", images, work),
        "TPS": measure_tps_checks(images),
    }
    if run:
        tables[run.name] = measure_saved_model(run, images)
    for title, rows in tables.items():
        summary = pd.DataFrame(rows).groupby(["model", "input"], sort=False)["flagged"].agg(["size", "sum", "mean"])
        print(f"\n{title}\n{summary.to_string(formatters={'mean': '{:.1%}'.format})}", flush=True)


def measure_feature_files(directory: Path) -> Iterator[Row]:
    slides = pd.read_csv(directory / "slides.csv")
    slides = slides[slides["cancer_type"].isin(TEST_TYPES + OTHER_CHECKPOINT_TYPES)]
    arrays = [read_features(directory / path)[0] for path in slides["path"]]
    slides = slides.assign(
        bag=[Bag(array, {"n_tiles": len(array)}) for array in arrays], site=slides["patient_id"].str[5:7]
    )
    other_checkpoint = slides.query("cancer_type in @OTHER_CHECKPOINT_TYPES")["bag"].sample(50, random_state=0)
    for cancer_type in TEST_TYPES:
        cohort = slides[slides["cancer_type"] == cancer_type]
        for name, train, test in split_cohort(cohort, cohort):
            model = fit_model(train)
            yield from flag_bags(model, name, "held-out slides", test["bag"])
            if name != "held-out sites":
                yield from flag_bags(model, name, "ACC and CESC", other_checkpoint)
                yield from flag_corrupted_bags(model, name, train, test["bag"][:10])
    blca, stad = (slides[slides["cancer_type"] == name] for name in ("BLCA", "STAD"))
    yield from flag_bags(fit_model(blca), "BLCA", "STAD", stad["bag"])


def measure_he_models(directory: Path, images: dict[str, list[SlideSource]], work: Path) -> Iterator[Row]:
    """The default ridge model, with and without the statistics that a card of format 1 lacks."""
    tile_model = TileModel(load_encoder("timm/resnet34.tv_in1k"), Tiling().tile_px, middle=True)
    engine, slides = Engine(tile_model), pd.read_csv(directory / "slides.csv").sort_values("slide_id")
    sources = [SlideSource(row["slide_id"], directory / row["path"]) for row in slides.to_dict("records")]
    slides["bag"] = [load_bag(source, engine, work / "ridge") for source in sources]
    is_development = slides["patient_id"].isin(slides["patient_id"][::2])
    for name, train, test in split_cohort(slides, slides[~is_development]):
        yield from flag_bags(fit_model(train, tile_model), name, "held-out slides", test["bag"])
    model = fit_model(slides[is_development], tile_model)
    appearance = pd.DataFrame(bag.appearance for bag in slides["bag"][is_development])
    legacy_metadata = {"appearance": appearance[["eosin", "sharpness", "n_tiles"]].quantile(0.05).to_dict()}
    legacy_model = replace(
        model, fold_models=[replace(model.fold_models[0], distribution=None)], metadata=legacy_metadata
    )
    groups = {"held-out slides": list(slides["bag"][~is_development])}
    groups |= {kind: [load_bag(source, engine, work / "ridge") for source in images[kind]] for kind in images}
    for name, tested_model in (("format 2", model), ("format 1", legacy_model)):
        for kind, bags in groups.items():
            yield from flag_bags(tested_model, name, kind, bags)


def measure_tps_checks(images: dict[str, list[SlideSource]]) -> Iterator[Row]:
    for kind, sources in images.items():
        for source in sources:
            try:
                with source.open() as slide:
                    grid = lay_grid(slide, get_patch_tiling(TpsConfig()))
                    grid = grid.subset(np.arange(0, len(grid), max(1, len(grid) // SAMPLED_TILES)))
                    reasons = flag_ihc_patches(np.concatenate([batch.pixels for batch in read_tiles(slide, grid)]))
            except SlideError as error:
                reasons = [str(error)]
            yield {"model": "any", "input": kind, "flagged": bool(reasons)}


def measure_saved_model(run_directory: Path, images: dict[str, list[SlideSource]]) -> Iterator[Row]:
    model = SlideModel.load(run_directory / "model")
    for flagged in read_csv(run_directory / "slide_scores.csv")["flags"].notna():
        yield {"model": model.method, "input": "held-out slides", "flagged": flagged}
    for kind, sources in images.items():
        for result in model.predict_slides(sources):
            flagged = isinstance(result, SlideError) or bool(result.flags)
            yield {"model": model.method, "input": kind, "flagged": flagged}


def split_cohort(cohort: pd.DataFrame, testable: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Five folds by patient, five by site, and small training cohorts. Test slides come from `testable` only."""
    generator = np.random.default_rng(0)
    training_sets = []
    for name, column in (("held-out patients", "patient_id"), ("held-out sites", "site")):
        for held_out in np.array_split(generator.permutation(cohort[column].unique()), 5):
            training_sets.append((name, cohort[~cohort[column].isin(held_out)]))
    for size in np.repeat(COHORT_SIZES, REPEATS):
        patients = generator.permutation(cohort["patient_id"].unique())[:size]
        training_sets.append((f"{size} training patients", cohort[cohort["patient_id"].isin(patients)]))
    for name, train in training_sets:
        yield name, train, testable[~testable["patient_id"].isin(train["patient_id"])]


def fit_model(train: pd.DataFrame, tile_model: TileModel | None = None) -> SlideModel:
    """With the statistics of the input checks, and an aggregator that is not trained."""
    bags = [sample_tiles(bag.features) for bag in train["bag"]]
    distribution = fit_distribution_to_bags(bags, train["patient_id"].to_numpy())
    metadata = {"appearance": summarize_appearance(pd.DataFrame(bag.appearance for bag in train["bag"]))}
    return SlideModel(
        [FoldModel(tile_model, Aggregator("ridge", bags[0].shape[1]), distribution)], [], Tiling(), metadata
    )


def flag_bags(model: SlideModel, name: str, kind: str, bags: Sequence[Bag | None] | pd.Series) -> Iterator[Row]:
    """None stands for a slide that was refused."""
    for bag in bags:
        flagged = bag is None or bool(model.flag_slide(bag.appearance, [bag.features]))
        yield {"model": name, "input": kind, "flagged": flagged}


def flag_corrupted_bags(model: SlideModel, name: str, train: pd.DataFrame, bags: pd.Series) -> Iterator[Row]:
    generator, tiles = np.random.default_rng(0), np.concatenate([bag.features for bag in train["bag"]])
    for bag in bags:
        features = bag.features
        corrupted = {
            "zero or constant": np.full_like(features, generator.integers(3)),
            "standard normal": generator.normal(size=features.shape),
            "normal with the training moments": generator.normal(tiles.mean(0), tiles.std(0), features.shape),
            "halved or doubled": features * generator.choice([0.5, 2]),
            "permuted columns": features[:, generator.permutation(features.shape[1])],
        }
        for kind, values in corrupted.items():
            yield from flag_bags(model, name, kind, [Bag(values, {})])


def load_bag(source: SlideSource, engine: Engine, cache: Path) -> Bag | None:
    """Features are computed once and kept in `cache`. None if the slide is refused."""
    path = cache / f"{source.slide_id}.h5"
    try:
        with source.open() as slide:
            grid = lay_grid(slide, Tiling())
            sampler = TileSampler(len(grid))
            batches = list(sampler.watch(read_tiles(slide, grid)))
    except SlideError:
        return None
    if not path.exists():
        write_features(path, np.concatenate([engine(batch.pixels) for batch in batches]), grid)
    return Bag(read_features(path)[0], sampler.appearance())


def list_images(data: Path, directory: Path) -> dict[str, list[SlideSource]]:
    """Real H&E and IHC from other laboratories, and images that are neither, which are written to `directory`."""

    def save_image(name: str, pixels: np.ndarray) -> SlideSource:
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{name}.png", compress_level=1)
        return SlideSource(name, directory / f"{name}.png", 0.5)

    def read_image(path: Path | str) -> np.ndarray:
        return np.asarray(Image.open(path).convert("RGB"))

    def list_sources(pattern: str, mpp: float | None) -> list[SlideSource]:
        return [SlideSource(path.stem, path, mpp) for path in sorted(data.glob(pattern)) if "_mask" not in path.name]

    bundled = Path(skimage.__file__).parent / "data"
    photographs = [read_image(bundled / name) for name in PHOTOGRAPHS.split()]
    photographs += [load_sample_image("flower.jpg"), read_image(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))]  # type: ignore[arg-type]
    tiles = sorted((data / "tissue_tiles").rglob("*.jpg"))
    # A mosaic of 25 tiles for each of the ten source slides.
    mosaics = []
    for _, paths in pd.Series(tiles).groupby([path.name.partition("_")[0] for path in tiles]):
        sample = np.stack([read_image(path) for path in paths.sample(25, replace=len(paths) < 25, random_state=0)])
        mosaics.append(sample.reshape(5, 5, 150, 150, 3).swapaxes(1, 2).reshape(750, 750, 3))
    he_slides = [*list_sources("slides/CMU*.svs", None), *list_sources("slides/tcga*.svs", 0.5)]
    ihc_slides = [*list_sources("slides/luna*", None), SlideSource("skimage_ihc", bundled / "ihc.png", 0.5)]
    sections = list_sources("registration/*.jpg", 1)
    return {
        "H&E slides": he_slides + [source for source in sections if "-He-" in source.slide_id],
        "H&E tile mosaics": [save_image(f"mosaic_{index}", pixels) for index, pixels in enumerate(mosaics)],
        "H&E thumbnails": list_sources("thumbnails/histo*/*.png", 0.5),
        "IHC": ihc_slides + [source for source in sections if "-He-" not in source.slide_id],
        "greyscale H&E": [
            save_image(f"grey_{index}", cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
            for index, pixels in enumerate(mosaics)
        ],
        "photographs": [
            save_image(f"photograph_{index}_{side}", cv2.resize(pixels, (side, side)))
            for index, pixels in enumerate(photographs)
            for side in (512, 1024)
        ],
        "noise": [save_image(f"noise_{index}", pixels) for index, pixels in enumerate(generate_noise())],
    }


def generate_noise(size_px: int = 512) -> Iterator[np.ndarray]:
    """Each colour with white, 1/f and 1/f² amplitude spectra, in luminance alone and in each channel."""
    generator = np.random.default_rng(1)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(size_px)] * 2)).clip(1 / size_px)
    for color in NOISE_COLORS:
        for exponent in (0, 1, 2):
            for channel_count in (1, 3):
                spectrum = np.fft.fft2(generator.normal(size=(channel_count, size_px, size_px))) / frequency**exponent
                noise = np.fft.ifft2(spectrum).real.transpose(1, 2, 0)
                yield color + generator.uniform(15, 40) * (noise - noise.mean()) / noise.std()


if __name__ == "__main__":
    typer.run(main)
