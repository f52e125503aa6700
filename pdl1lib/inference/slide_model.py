"""A fitted H&E model: one model for each fold, with all that is needed to score a new slide."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pdl1lib.cohort import describe_labelling
from pdl1lib.datasets.bags import Bag, BagDataset
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.datasets.streaming import EncodedSlide, SlideSource, encode_slides, read_feature_file
from pdl1lib.display import render_table
from pdl1lib.errors import InputError, SlideError
from pdl1lib.inference.prediction import PREDICT_LAYOUT, SlidePrediction
from pdl1lib.inference.registry import get_method_class, get_method_title
from pdl1lib.inference.result_store import OutputLayout
from pdl1lib.inference.user_method import UserAggregator, UserFoldModel
from pdl1lib.models.aggregator import Aggregator, SlideScore
from pdl1lib.models.engine import Engine
from pdl1lib.models.feature_distribution import FeatureDistribution
from pdl1lib.models.store import HEADER_KEYS, load_module, read_card, save_model
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import Slide, lay_grid
from pdl1lib.slides.quality_control import APPEARANCE_COLUMNS, flag_appearance, is_constant
from pdl1lib.stats import ThresholdCalibrator

STRUCTURE_KEYS = ("method", "tiling", "mpp", "encoder", "threshold", "decisions")  # other keys are `metadata`
# With a known encoder only non-tissue remains to be found, so the residual limit leaves room for another laboratory.
KNOWN_ENCODER_TOLERANCE = 1.35


@dataclass(frozen=True, eq=False, repr=False)
class SlideModel:
    """An ensemble. Its score is the mean of the folds' scores, and its threshold the mean of their thresholds."""

    fold_models: Sequence[FoldModel]
    calibrators: Sequence[ThresholdCalibrator]
    tiling: Tiling
    metadata: dict[str, Any]
    """The label rule, and the training slides' appearance, fingerprints and counts."""
    _engines: dict[str, list[Engine]] = field(default_factory=dict)
    layout: ClassVar[OutputLayout] = PREDICT_LAYOUT
    error_row: ClassVar[dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"SlideModel({', '.join(f'{key}: {value}' for key, value in self._summarize_model().items())})"

    def _repr_html_(self) -> str:
        return render_table("H&E model, for research and not for diagnosis", self._summarize_model())

    @property
    def method(self) -> str:
        return self.fold_models[0].aggregator.method

    @property
    def threshold(self) -> float:
        return float(np.mean([calibrator.threshold for calibrator in self.calibrators]))

    @property
    def tile_models(self) -> list[TileModel]:
        """The distinct ones: folds with a frozen encoder share it. Empty for a model of feature files."""
        return list(dict.fromkeys(model.tile_model for model in self.fold_models if model.tile_model))

    def predict(self, slide: Slide | Path | str, mpp: float | None = None, precision: str = "auto") -> SlidePrediction:
        """Score an open slide, or the path of a slide or a feature file. `mpp` overrides the file's scale."""
        (result,) = self.predict_slides([SlideSource.from_input(slide, mpp)], precision)
        if isinstance(result, SlideError):
            raise result
        return result

    def predict_slides(
        self, sources: Sequence[SlideSource], precision: str = "auto"
    ) -> Iterator[SlidePrediction | SlideError]:
        """For each source in order, its prediction or the reason that it has none."""
        if self.tile_models:
            if precision not in self._engines:
                self._engines[precision] = [Engine(model, precision) for model in self.tile_models]
            slides = encode_slides(sources, lambda _, slide: lay_grid(slide, self.tiling), self._engines[precision])
        else:
            slides = (read_feature_file(source, self.metadata.get("feature_source", {})) for source in sources)
        for slide in slides:
            try:
                yield SlideError(slide.error) if slide.error else self._build_prediction(slide)
            except SlideError as error:
                yield error

    def classify_scores(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Columns score, prediction, probability and ruled_out from the folds' scores (cases, folds)."""
        score, pairs = scores.mean(axis=1), zip(self.calibrators, scores.T, strict=True)
        return {
            "score": score,
            "prediction": (score >= self.threshold).astype(int),
            "probability": np.mean([calibrator.probability(values) for calibrator, values in pairs], axis=0),
            "ruled_out": (score < np.mean([calibrator.rule_out for calibrator in self.calibrators])).astype(int),
        }

    def select_fold(self, index: int) -> "SlideModel":
        return SlideModel([self.fold_models[index]], [self.calibrators[index]], self.tiling, self.metadata)

    def flag_slides(self, bags: BagDataset) -> list[str]:
        """For each bag, why it needs review, or an empty string."""
        datasets = [*map(bags.with_tile_model, self.tile_models)] or [bags.with_tile_model(None)]
        appearances = bags.slides.reindex(columns=APPEARANCE_COLUMNS).astype(float).to_dict("records")
        return [
            self.flag_slide(appearance, [dataset[index].features for dataset in datasets])
            for index, appearance in enumerate(appearances)
        ]

    def save(self, directory: Path | str) -> None:
        parts: dict[str, Any] = {}
        for index, model in enumerate(self.fold_models):
            modules = {"aggregator": model.aggregator, "tiles": model.tile_model, "distribution": model.distribution}
            parts |= {f"{name}-{index}": module for name, module in modules.items() if module is not None}
        card = {
            "method": self.method,
            "tiling": self.tiling,
            "mpp": self.tiling.tile_um / self.tiling.tile_px,
            "encoder": self._get_encoder_spec(),
            "threshold": self.threshold,
            "decisions": [asdict(calibrator) for calibrator in self.calibrators],
        }
        save_model(Path(directory).expanduser(), "he", card | self.metadata, parts)

    @classmethod
    def load(cls, directory: Path | str, method: Any = None, tile_statistics: Any = None) -> "SlideModel":
        """See `load_model`."""
        card = read_card(Path(directory))
        if card["kind"] != "he":
            raise InputError(f"{directory} is a {card['kind']} model; expected an H&E model.")
        builders: dict[str, Any] = {
            "tiles": TileModel.from_config,
            "aggregator": partial(_restore_aggregator, method=method, tile_statistics=tile_statistics),
            "distribution": FeatureDistribution.from_config,
        }

        @cache
        def load_file(kind: str, file_name: str | None) -> Any:
            return load_module(Path(directory, Path(file_name).name), builders[kind]) if file_name else None

        fold_models = []
        for index in range(len(card["decisions"])):
            modules = [load_file(kind, card["parts"].get(f"{kind}-{index}")) for kind in builders]
            fold_models.append((UserFoldModel if isinstance(modules[1], UserAggregator) else FoldModel)(*modules))
        calibrators = [ThresholdCalibrator(**values) for values in card["decisions"]]
        metadata = {key: value for key, value in card.items() if key not in (*HEADER_KEYS, *STRUCTURE_KEYS)}
        return cls(fold_models, calibrators, Tiling(**card["tiling"]), metadata)

    def _pair_features(self, features: Sequence[np.ndarray]) -> list[tuple[FoldModel, np.ndarray]]:
        """`features` has one array for each of `tile_models`, or the one of a feature file."""
        indices = {model: index for index, model in enumerate(self.tile_models)}
        return [(model, features[indices[model.tile_model] if model.tile_model else 0]) for model in self.fold_models]

    def _build_prediction(self, slide: EncodedSlide) -> SlidePrediction:
        pairs = self._pair_features(slide.features)
        scores = [model.score_bag(Bag(slide.source.slide_id, features, slide.grid)) for model, features in pairs]
        flags = self.flag_slide(slide.appearance, slide.features)
        calls = self.classify_scores(np.array([[result.score for result in scores]]))
        prediction, probability = (None if flags else calls[name].item() for name in ("prediction", "probability"))
        return SlidePrediction(
            slide.source,
            slide.grid,
            SlideScore.average_scores(scores),
            calls["score"].item(),
            prediction,
            probability,
            flags,
            slide.unreadable,
            self.metadata["simulated"],
        )

    def flag_slide(self, appearance: Mapping[str, float], features: Sequence[np.ndarray]) -> str:
        """Why a slide needs review, or an empty string. `features` has one array for each of `tile_models`."""
        reasons = flag_appearance(appearance, self.metadata["appearance"])
        if not self.tile_models and is_constant(features[0]):
            return "; ".join([*reasons, "constant features"])
        tolerance = KNOWN_ENCODER_TOLERANCE if self._get_encoder_spec() else 1
        # Only stored features can have been rescaled, and a fine-tuned encoder's norm varies with the class.
        votes = [
            model.distribution.is_outlier(values, tolerance, check_norm=not self.tile_models)
            for model, values in self._pair_features(features)
            if model.distribution
        ]
        if votes and np.mean(votes) >= 0.5:
            reasons.append("features unlike the training slides")
        return "; ".join(reasons)

    def _get_encoder_spec(self) -> dict[str, Any] | None:
        if self.tile_models:
            return asdict(self.tile_models[0].encoder.spec)
        name = self.metadata.get("feature_source", {}).get("encoder")
        return {"source": name} if name else None

    def _summarize_model(self) -> dict[str, Any]:
        slides = f"slides, in {self.tiling.tile_um:g} µm tiles at {self.tiling.tile_px} px"
        features = f"feature files of dimension {self.fold_models[0].aggregator.feature_dim}"
        return {
            "method": get_method_title(self.method),
            "input": slides if self.tile_models else features,
            "encoder": (self._get_encoder_spec() or {"source": "not stated"})["source"],
            "PD-L1 high": describe_labelling(self.metadata["labelling"]),
            "training patients": f"{self.metadata['training_patients']}" + ", simulated" * self.metadata["simulated"],
            "folds": len(self.fold_models),
            "threshold": round(self.threshold, 3),
        }


def _restore_aggregator(config: dict[str, Any], method: Any, tile_statistics: Any) -> Aggregator:
    if "state_layout" in config:
        return UserAggregator.from_config(config, method)
    return get_method_class(config["method"]).restore_aggregator(config, tile_statistics)
