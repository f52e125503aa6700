"""Paired H&E and IHC sections, from the user's table to a correlation for each. One bad pair stops no other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pdl1lib import ihc
from pdl1lib.cohort import find_column, get_patient_columns, parse_barcode, parse_numbers, read_table, require_column
from pdl1lib.cohort.cells import format_examples
from pdl1lib.datasets.leakage import AMBIGUOUS_REASONS, TrainingRecord, find_overlap
from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.errors import InputError, Pdl1Error, SlideError
from pdl1lib.files import compute_digest
from pdl1lib.ihc.landmarks import COLUMNS as LANDMARK_COLUMNS
from pdl1lib.parallel import map_parallel, track_progress
from pdl1lib.params.cohort import DEFAULT_SOURCE, CohortSource
from pdl1lib.slides import TileGrid

if TYPE_CHECKING:
    from pdl1lib.inference.slide_model import SlideModel

MIN_HE_EOSIN, MAX_IHC_EOSIN = 0.1, 0.5  # fractions of the stained pixels
DAB_DENSITY, MIN_DAB_FRACTION = 0.15, 0.001  # a clearly stained pixel, and the fraction of the tissue that is
SCALE_SLACK = 1.25
NOT_HELD_OUT = "not held out"


@dataclass
class Pair:
    """Filled in step by step, for as long as its `status` is `ok`."""

    pair_id: str
    he: SlideSource
    ihc: SlideSource
    landmarks: Path | None = None
    patient_id: str | None = None
    status: str = "ok"
    detail: str = ""
    """The full reason for another status. It may name files."""
    flags: list[str] = field(default_factory=list)
    """Doubts about a pair that is kept."""

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.he.path, self.ihc.path, self.landmarks) if path]

    @contextmanager
    def exclude_on_error(self, status: str) -> Iterator[None]:
        try:
            yield
        except Pdl1Error as error:
            self.status, self.detail = status, str(error)


@dataclass(frozen=True)
class RegisteredPair:
    pair: Pair
    registration: ihc.Registration
    """Only the best attempt, if the pair's status is not `ok`."""


@dataclass(frozen=True)
class MeasuredPair(RegisteredPair):
    grid: TileGrid
    patches: pd.DataFrame
    """One row for each tile of `grid`: x, y, haematoxylin, dab and probability."""
    background_color: np.ndarray


@dataclass(frozen=True)
class ComparedPair:
    pair: Pair
    areas: pd.DataFrame
    dab: ihc.Correlation
    haematoxylin: ihc.Correlation
    """The prediction against the counterstain: high if it only follows how dense the nuclei are."""


def read_pairs(path: Path, params: CohortSource = DEFAULT_SOURCE) -> list[Pair]:
    """The rows of a table with pair_id, he, ihc, and optionally patient_id, he_mpp, ihc_mpp and landmarks."""
    given = read_table(path, params)
    table = pd.DataFrame({name: given[require_column(given, path, name)] for name in ("pair_id", "he", "ihc")})
    if (empty := table.isna().any(axis=1)).any():
        raise InputError(f"{path}, row {empty.argmax() + 1}: every pair needs a pair_id, an he and an ihc.")
    for stain in ("he", "ihc"):
        table[stain] = table[stain].map(lambda name: (path.parent / name).resolve())
        column = find_column(given, f"{stain}_mpp")
        table[f"{stain}_mpp"] = parse_numbers(given[column], path) if column else np.nan
    for key in (["pair_id"], ["he", "ihc"]):
        if (repeated := table.duplicated(key)).any():
            raise InputError(f"{path} repeats the pair {format_examples(table['pair_id'][repeated])}. List each once.")
    column = find_column(given, "landmarks")
    table["landmarks"] = given[column] if column else None
    patient_columns = get_patient_columns(given)
    table["patient_id"] = given[patient_columns[0]] if patient_columns else None
    return [
        Pair(
            row.pair_id,
            SlideSource(row.pair_id, row.he, None if pd.isna(row.he_mpp) else row.he_mpp),
            SlideSource(row.pair_id, row.ihc, None if pd.isna(row.ihc_mpp) else row.ihc_mpp),
            None if pd.isna(row.landmarks) else (path.parent / row.landmarks).resolve(),
            None if pd.isna(row.patient_id) else row.patient_id,
        )
        for row in table.itertuples()
    ]


def exclude_training_pairs(
    pairs: Sequence[Pair], record: TrainingRecord, cache_directory: Path, independent_patient_ids: bool
) -> None:
    """Set the status NOT_HELD_OUT on each pair whose H&E slide or patient the model was trained or validated on."""
    rows = [(index, name, str(pair.he.path)) for index, pair in enumerate(pairs) for name in _list_patient_ids(pair)]
    slides = pd.DataFrame(rows, columns=["pair_index", "patient_id", "path"], dtype=object)
    slides["reason"] = find_overlap(slides, record, cache_directory, independent_patient_ids)
    for index, reason in slides[slides["reason"] != ""].groupby("pair_index")["reason"].first().items():
        alternative = " If it is another person, give its `patient_id` or set `independent_patient_ids: true`."
        pairs[index].status = NOT_HELD_OUT
        pairs[index].detail = (
            f"It belongs to a training or validation patient of the model ({reason}). Use pairs of other patients."
            + alternative * (reason in AMBIGUOUS_REASONS)
        )


def _list_patient_ids(pair: Pair) -> list[str | None]:
    """The ids that may name the pair's patient. Without a patient_id, a pair_id other than a row number is one."""
    barcodes = [name for name in (pair.pair_id, pair.he.path.name, pair.ihc.path.name) if parse_barcode(name)]
    return [pair.patient_id or (None if pair.pair_id.isdecimal() else pair.pair_id), *barcodes]


def read_landmarks(path: Path, params: CohortSource = DEFAULT_SOURCE) -> np.ndarray:
    table = read_table(path, params)
    return np.column_stack([parse_numbers(table[require_column(table, path, name)], path) for name in LANDMARK_COLUMNS])


def has_tile_probabilities(model: "SlideModel") -> bool:
    """False for a model that has only attention weights for its tiles."""
    fold_model = model.fold_models[0]
    if fold_model.tile_model and fold_model.tile_model.head:
        return True
    features = np.ones((2, fold_model.aggregator.feature_dim), np.float32)
    return fold_model.aggregator.score_bag(features).probabilities is not None


def register_pairs(pairs: Sequence[Pair], params: CohortSource = DEFAULT_SOURCE) -> list[RegisteredPair]:
    """Every pair that has a fit to show, failed ones included. Sets each held-out pair's status anew."""
    pairs = [pair for pair in pairs if pair.status != NOT_HELD_OUT]
    results = track_progress(
        map_parallel(partial(_register_pair, params=params), pairs), "Registering", len(pairs), "pair"
    )
    return [RegisteredPair(pair, result) for pair, result in zip(pairs, results, strict=True) if result]


def measure_pairs(registered: Sequence[RegisteredPair], model: "SlideModel", precision: str) -> list[MeasuredPair]:
    """Each H&E tile's probability beside the stains under it, for the pairs that are still `ok`."""
    usable = [entry for entry in registered if entry.pair.status == "ok"]
    scored = model.predict_slides([entry.pair.he for entry in usable], precision)
    measured = []
    for entry, slide in zip(usable, track_progress(scored, "Scoring", len(usable)), strict=True):
        pair = entry.pair
        with pair.exclude_on_error("could not be measured"), pair.ihc.open() as ihc_slide:
            if isinstance(slide, SlideError):
                raise slide
            stains = ihc.map_stains(ihc_slide)
            patches = ihc.measure_patches(slide.grid, entry.registration, stains)
            patches["probability"] = slide.slide_score.probabilities
            dab = stains.densities[..., 1]
            if np.mean(dab[np.isfinite(dab)] > DAB_DENSITY) < MIN_DAB_FRACTION:
                pair.flags.append("almost no DAB")
            if slide.flags:
                pair.flags.append(f"H&E: {slide.flags}")
            measured.append(MeasuredPair(pair, entry.registration, slide.grid, patches, stains.background_color))
    return measured


def compare_pairs(measured: Sequence[MeasuredPair], seed: int) -> list[ComparedPair]:
    compared = []
    for entry in measured:
        pair_seed = int(compute_digest(seed, entry.pair.pair_id), 16)
        with entry.pair.exclude_on_error("too few patches, or a constant map"):
            areas = ihc.match_areas(entry.patches)
            dab, haematoxylin = (
                ihc.correlate(areas, "probability", stain, pair_seed) for stain in ("dab", "haematoxylin")
            )
            compared.append(ComparedPair(entry.pair, areas, dab, haematoxylin))
    return compared


def build_pair_table(
    pairs: Sequence[Pair], registered: Sequence[RegisteredPair], compared: Sequence[ComparedPair] = ()
) -> pd.DataFrame:
    """One row for every pair given, with as much as is known of it."""
    rows = {
        pair.pair_id: {"status": pair.status, "detail": pair.detail, "flags": "; ".join(dict.fromkeys(pair.flags))}
        for pair in pairs
    }
    for entry in registered:
        rows[entry.pair.pair_id] |= asdict(entry.registration.quality)
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(
        columns=["status", "detail", "flags", *(column.name for column in fields(ihc.Quality))]
    )
    results = {
        result.pair.pair_id: (
            result.areas["n_patches"].sum(),
            *asdict(result.dab.r).values(),
            result.dab.p,
            result.haematoxylin.r.estimate,
        )
        for result in compared
    }
    columns = ["n_patches", "r", "low", "high", "p", "r_haematoxylin"]
    found = pd.DataFrame.from_dict(results, orient="index", columns=columns).astype({"n_patches": "Int64"})
    return table.join(found).rename_axis("pair_id").reset_index()


def _register_pair(pair: Pair, params: CohortSource) -> ihc.Registration | None:
    pair.status, pair.detail, pair.flags = "ok", "", []
    with pair.exclude_on_error("could not be read"), pair.he.open() as he_slide, pair.ihc.open() as ihc_slide:
        landmarks = read_landmarks(pair.landmarks, params) if pair.landmarks else None
        try:
            result = ihc.register(he_slide, ihc_slide, landmarks)
        except ihc.RegistrationError as error:
            pair.status, pair.detail = "did not register", str(error)
            return error.attempt
        with pair.exclude_on_error("not an H&E and a DAB section"):
            _check_stains(result)
        if not 1 / SCALE_SLACK < result.quality.scale * ihc_slide.mpp / he_slide.mpp < SCALE_SLACK:
            pair.flags.append("the fit contradicts the stated microns per pixel")
        return result
    return None


def _check_stains(registration: ihc.Registration) -> None:
    in_he, in_ihc = map(ihc.compute_eosin_fraction, (registration.he.pixels, registration.ihc_pixels))
    if in_he < MIN_HE_EOSIN or in_ihc > MAX_IHC_EOSIN:
        raise SlideError(
            f"Of the stained pixels, {in_he:.0%} are pink in `he` and {in_ihc:.0%} in `ihc`. "
            "Check that the columns are not swapped, and that the chromogen is DAB."
        )
