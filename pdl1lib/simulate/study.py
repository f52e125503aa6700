"""A whole simulated study on disk, and the parameters that point to it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from pdl1lib.errors import InputError
from pdl1lib.files import check_format, read_json, replace_atomically, write_csv, write_json
from pdl1lib.parallel import map_parallel, track_progress
from pdl1lib.params.simulation import Simulation
from pdl1lib.simulate import cohort
from pdl1lib.simulate.anatomy import TissueClass
from pdl1lib.simulate.he import compute_tissue_fractions, simulate_he
from pdl1lib.simulate.mosaic import find_tiles
from pdl1lib.simulate.pairs import simulate_pair
from pdl1lib.simulate.tps import plan_tps_slides, simulate_tps_slide

FORMAT_VERSION = 1
METADATA_FILE = "simulation.json"
LOCK_FILE = ".simulation.lock"


def simulate_study(settings: Simulation, directory: Path) -> dict[str, Any]:
    """Write the study under `directory`, or what is still missing of it, and return the params that name it."""
    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK_FILE):
        metadata = _initialize_directory(settings, directory)
        if not metadata["complete"]:
            if settings.patients:
                _write_cohort(settings, directory, external=False)
            if settings.external_patients:
                _write_cohort(settings, directory / "external", external=True)
            if settings.ihc_pairs:
                _write_pairs(settings, directory / "pairs")
            if settings.tps_annotated or settings.tps_scored:
                _write_tps_slides(settings, directory / "tps")
            write_json(directory / METADATA_FILE, metadata | {"complete": True})
    return _build_params(settings, directory)


def _initialize_directory(settings: Simulation, directory: Path) -> dict[str, Any]:
    """Read or create the metadata. Raises InputError if `directory` holds another study or unrelated files."""
    metadata = {"format": FORMAT_VERSION, "settings": settings.model_dump(mode="json"), "complete": False}
    if (directory / METADATA_FILE).exists():
        stored = read_json(directory / METADATA_FILE)
        check_format(directory / METADATA_FILE, stored.get("format"), FORMAT_VERSION)
        if stored["settings"] != metadata["settings"]:
            raise InputError(f"{directory} holds a study simulated with other settings. Choose an empty directory.")
        return stored
    if any(not path.name.startswith(".") for path in directory.iterdir()):
        raise InputError(f"{directory} holds files that are not a simulated study. Choose an empty directory.")
    write_json(directory / METADATA_FILE, metadata)
    return metadata


def _build_params(settings: Simulation, directory: Path) -> dict[str, Any]:
    def get_table_paths(parent: Path, *names: str) -> dict[str, str]:
        return {Path(name).stem: str(parent / name) for name in names}

    params: dict[str, Any] = {}
    if settings.patients:
        params |= get_table_paths(directory, "slides.csv", "expression.tsv", "immune.csv", "clinical.csv")
    if settings.external_patients:
        params["external"] = [
            {"name": "Site X", **get_table_paths(directory / "external", "slides.csv", "expression.tsv")}
        ]
    if settings.ihc_pairs:
        params |= get_table_paths(directory / "pairs", "ihc_pairs.csv")
    if settings.tps_annotated or settings.tps_scored:
        params["tps"] = get_table_paths(directory / "tps", "slides.csv")
    return params


def _write_cohort(settings: Simulation, directory: Path, external: bool) -> None:
    rng = np.random.default_rng([settings.seed, external])
    real_tiles = find_tiles(settings.tissue_classes) if settings.tissue_classes else None
    slides, plans = cohort.plan_slides(rng, settings, directory, external)
    _run_jobs([partial(simulate_he, plan, real_tiles) for plan in plans if not plan.path.exists()], "H&E slides")
    fractions = (
        pd.DataFrame([compute_tissue_fractions(plan.path) for plan in plans]).groupby(slides["patient_id"]).mean()
    )
    high, lymphoid = fractions[TissueClass.SOLID], fractions[TissueClass.LYMPHOID]
    write_csv(directory / "slides.csv", slides)
    write_csv(directory / "truth.csv", pd.DataFrame({"high_share": high, "lymphoid_share": lymphoid}).reset_index())
    with replace_atomically(directory / "expression.tsv") as temporary:
        cohort.sample_expression(rng, high).to_csv(temporary, sep="\t", index=False)
    write_csv(directory / "immune.csv", cohort.sample_immune_fractions(rng, high, lymphoid))
    write_csv(directory / "clinical.csv", cohort.sample_clinical_features(rng, high))


def _write_pairs(settings: Simulation, directory: Path) -> None:
    seeds = np.random.default_rng([settings.seed, 4]).integers(2**63, size=settings.ihc_pairs).tolist()
    names = [f"PAIR-{number + 1:02d}" for number in range(settings.ihc_pairs)]
    jobs = [
        partial(simulate_pair, directory, seed, settings.independent_ihc, settings.pair_tiles, name)
        for seed, name in zip(seeds, names, strict=True)
    ]
    pairs = _run_jobs(jobs, "paired sections")
    paths = {"he": [pair.he.name for pair in pairs], "ihc": [pair.ihc.name for pair in pairs]}
    write_csv(directory / "ihc_pairs.csv", pd.DataFrame({"pair_id": names, **paths}))


def _write_tps_slides(settings: Simulation, directory: Path) -> None:
    plan = plan_tps_slides(settings)
    paths = "slides/" + plan["slide_id"] + ".svs"
    jobs = [
        partial(simulate_tps_slide, directory / path, row.seed, row.intended, settings.tps_patches, row.annotated)
        for path, row in zip(paths, plan.itertuples(), strict=True)
    ]
    columns = {
        "slide_id": plan["slide_id"],
        "patient_id": plan["slide_id"],
        "path": paths,
        "annotations": paths.str.replace(".svs", ".geojson").where(plan["annotated"]),
        "tps": _run_jobs(jobs, "IHC slides"),
    }
    write_csv(directory / "slides.csv", pd.DataFrame(columns))


def _run_jobs(jobs: Sequence[Callable[[], Any]], description: str) -> list[Any]:
    return list(track_progress(map_parallel(lambda job: job(), jobs), f"Simulating {description}", len(jobs)))
