"""The TPS study over many slides: gathering patches, and saving the model."""

import math
from pathlib import Path
from typing import Any

import pandas as pd

from pdl1lib.datasets.streaming import get_table_sources
from pdl1lib.errors import InputError, SlideError
from pdl1lib.ihc.tps.model import SCALES
from pdl1lib.ihc.tps.patches import cut_patches, get_patch_tiling
from pdl1lib.models.store import save_model
from pdl1lib.models.tile_model import TileModel
from pdl1lib.parallel import track_progress
from pdl1lib.params.tps import TpsConfig

KIND = "tps"


def gather_patches(
    slides: pd.DataFrame, directories: pd.DataFrame, settings: TpsConfig, cache: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every labelled patch (patient_id, label, pack, position), and the sources that gave none, with why."""
    annotated = slides[slides.annotations != ""]
    cut = directories.assign(slide_id=directories.label + "/" + directories.patient_id, mpp=math.nan)
    sources = get_table_sources(annotated) + get_table_sources(cut)
    patients = [*annotated.patient_id, *directories.patient_id]
    labels = [*map(Path, annotated.annotations), *directories.label]
    tables, unused = [], []
    for source, patient, label in zip(track_progress(sources, "Cutting patches"), patients, labels, strict=True):
        try:
            table = cut_patches(source.path, source.mpp, label, settings, cache)
            if table.empty:
                raise SlideError("No patch of tissue lies mostly in one annotated class.")
            tables.append(table.assign(patient_id=patient))
        except SlideError as error:
            unused.append((source.slide_id, str(error)))
    if not tables:
        cause = f" {unused[0][0]}: {unused[0][1]}" if unused else ""
        raise InputError(
            f"There are no patches to train TPS on.{cause} Give `tps.slides` "
            "an `annotations` column, or set `tps.patches`, or name a saved model in `tps.model`."
        )
    return pd.concat(tables, ignore_index=True), pd.DataFrame(unused, columns=["slide_id", "status"])


def save_tps_model(directory: Path, networks: dict[str, TileModel], settings: TpsConfig, **notes: Any) -> None:
    """Store both networks with all that scoring needs; `notes` go on the card as they are."""
    card = {
        "tiling": get_patch_tiling(settings),
        "classes": SCALES,
        "min_tumour_patches": settings.min_tumour_patches,
        "backbone": networks["macro"].encoder.spec.source,
    }
    save_model(directory, KIND, card | notes, networks)
