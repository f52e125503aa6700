"""The tile probabilities and attention of held-out slides, and every slide's embedding, on disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pdl1lib.files import check_format, replace_atomically
from pdl1lib.stats import compute_percentiles

if TYPE_CHECKING:
    from pdl1lib.model_selection.validation import CrossValidation

FORMAT = 1
ARRAYS = ("probabilities", "attention", "x", "y", "size")


@dataclass(frozen=True)
class TileScores:
    """Arrays by slide id, in the order of the slide's grid. One that the file does not hold is empty.

    `x`, `y` and `size` are in level-0 pixels, and -1 for tiles without coordinates.
    """

    probabilities: dict[str, np.ndarray] = field(default_factory=dict)
    attention: dict[str, np.ndarray] = field(default_factory=dict)
    x: dict[str, np.ndarray] = field(default_factory=dict)
    y: dict[str, np.ndarray] = field(default_factory=dict)
    size: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "Tile probability" if self.probabilities else "Attention percentile"

    def get_ranking(self, slide_id: str) -> np.ndarray:
        """From 0 to 1: the probabilities where there are any, else the attention percentiles."""
        return self.probabilities[slide_id] if self.probabilities else compute_percentiles(self.attention[slide_id])

    def save(self, path: Path) -> None:
        arrays = {name: np.concatenate([*getattr(self, name).values()]) for name in ARRAYS if getattr(self, name)}
        counts = np.array([len(values) for values in self.x.values()])
        save_arrays(path, {"slide_ids": np.array(list(self.x)), "counts": counts} | arrays)

    @classmethod
    def load(cls, path: Path) -> "TileScores":
        arrays = load_arrays(path)
        offsets, slide_ids = np.cumsum(arrays["counts"])[:-1], arrays["slide_ids"].tolist()
        stored = [name for name in ARRAYS if name in arrays]
        return cls(**{name: dict(zip(slide_ids, np.split(arrays[name], offsets), strict=True)) for name in stored})


def collect_slide_results(result: "CrossValidation") -> tuple[pd.DataFrame, TileScores, dict[str, np.ndarray]]:
    """The held-out slides' scores and flags, their tile scores, and each fold's embeddings of all slides."""
    from pdl1lib.models.aggregator import SlideScore

    tables, tiles, embeddings = [], TileScores(), {}
    for index, scored in enumerate(result.scored):
        scores, slides = [SlideScore.average_scores(row) for row in scored.results], scored.bags.slides
        embeddings[f"slide_ids_{index}"] = slides["slide_id"].to_numpy(str)
        embeddings[f"embeddings_{index}"] = np.stack([score.embedding for score in scores])
        rows = np.flatnonzero(slides["split"] == "test")
        test = scored.bags.select_slides(slides.iloc[rows])
        model = result.model.select_fold(index) if len(result.scored) > 1 else result.model
        tables.append(
            test.slides.assign(fold=index, score=[scores[row].score for row in rows], flags=model.flag_slides(test))
        )
        for source, row in zip(test.sources, rows, strict=True):
            grid = test.store.load_grid(source)
            geometry = np.column_stack([grid.coords, np.full(len(grid), grid.size_level0)])
            geometry = geometry if grid.has_coords else np.full_like(geometry, -1)
            for name, array in zip(
                ARRAYS, [scores[row].probabilities, scores[row].attention, *geometry.T], strict=True
            ):
                if array is not None:
                    getattr(tiles, name)[source.slide_id] = array.astype(np.float32 if name in ARRAYS[:2] else np.int32)
    columns = ["slide_id", "patient_id", "fold", "label", "score", "n_tiles", "flags"]
    return pd.concat(tables)[columns], tiles, embeddings


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with replace_atomically(path) as temporary:
        np.savez(temporary, allow_pickle=False, format=FORMAT, **arrays)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as stored:
        check_format(path, stored["format"].item(), FORMAT)
        return dict(stored)
