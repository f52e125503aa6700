"""A run directory's cohort, folds and methods, as the objects of the library. Notebooks 03 to 08 start here."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from pdl1lib.cohort import describe_labelling, label_patients, list_input_files, list_slide_files, read_slides
from pdl1lib.datasets import leakage
from pdl1lib.datasets.bags import BagDataset, Fold, build_folds, check_both_classes, select_usable_slides
from pdl1lib.datasets.slide_loss import SlideLoss
from pdl1lib.datasets.tile_store import TileStore
from pdl1lib.errors import InputError
from pdl1lib.inference.registry import METHODS, get_method_class, trains_tiles
from pdl1lib.model_selection.cancer_types import check_auc_defined
from pdl1lib.params.tiling import Tiling
from pdl1lib.run.notebook import Run
from pdl1lib.run.schema import ExternalCohortConfig
from pdl1lib.slides.feature_source import resolve_feature_source

if TYPE_CHECKING:
    from pdl1lib.analysis.tile_views import TileViews
    from pdl1lib.datasets.fold_model import FoldModel
    from pdl1lib.inference.slide_model import SlideModel
    from pdl1lib.model_selection.validation import CrossValidation
    from pdl1lib.models.tile_model import TileModel

UNUSABLE_EXTERNAL_SLIDES = "unusable_external_slides.csv"
TILE_TRAINING_RECORD = "tile_models/training.json"  # how notebook 03 departed from the parameters


@dataclass(frozen=True)
class ExternalCohort:
    bags: BagDataset  # the usable slides
    status: pd.DataFrame  # of every labelled slide
    label_rule: str
    slide_loss: SlideLoss
    input_paths: list[Path]


def open_store(run: Run) -> TileStore:
    """A saved model brings its own tiling."""
    tiling = Tiling(**_read_saved_card(run)["tiling"]) if run.params.model else run.params.tiling
    return TileStore(run.cache, tiling, run.scheduler)


def _read_saved_card(run: Run) -> dict[str, Any]:
    from pdl1lib.models.store import read_card

    directory = cast(Path, run.params.model)
    run.uses(directory / "card.json")
    return read_card(directory)


class Study:
    def __init__(self, run: Run) -> None:
        if run.params.slides is None:
            run.skip("This study has no H&E cohort. Set `slides` to give it one.")
        self.run = run
        self.store = open_store(run)
        self.labelling = run.read_json("labelling.json")
        labeled = run.read_csv("cohort.csv", text=True).astype({"mpp": float})
        labeled = labeled.merge(run.read_csv("labels.csv")[["patient_id", "label", "expression"]])
        status = run.read_csv("slides.csv")
        self.slides = select_usable_slides(labeled, status)
        requested_count = int((~status["status"].str.startswith("excluded")).sum())
        self.slide_loss = SlideLoss.from_tables(requested_count, labeled, self.slides)
        run.uses(*self.slides["path"])
        expected_source = _read_saved_card(run).get("feature_source") if run.params.model else None
        self.feature_source = resolve_feature_source(self.slides["path"], expected_source)
        settings = {"precision": run.params.precision, "seed": run.params.seed, "label_rule": self.labelling["rule"]}
        self.bags = BagDataset(self.slides, self.store, **settings)
        self.folds = build_folds(self.bags, run.read_csv("folds.csv"))

    def validate_inputs(self) -> None:
        """Before any training: report lost slides, and refuse a large loss, a leak or an unusable external cohort."""
        run, params, name = self.run, self.run.params, "the study"
        self.slide_loss.check_limit(params.max_lost_slide_fraction, name, str(run.directory / "slides.csv"))
        if text := self.slide_loss.describe():
            run.warn(text)
        for fold in self.folds:
            for split in ("test",) if params.model else ("train", "val", "test"):
                check_both_classes(fold.get_split(split).slides, f"Split `{split}`")
        check_auc_defined(pd.concat([fold.test.slides for fold in self.folds]), "the test split")
        leakage.check_duplicate_slides(self.slides, name, run.cache, run.directory)
        if params.model:
            self._check_overlap(self.slides, name, params.independent_patient_ids)
        # Untracked, because training does not depend on the external cohorts.
        for source in run.untracked_params.external:
            self._load_external(source)

    def build_method(self, name: str | None = None) -> Any:
        """The study's method, or another, with the study's parameters and the changes made to them in notebook 03."""
        name = name or self.run.params.method
        method_class = get_method_class(name)
        section = self.run.params.milts if trains_tiles(name) else self.run.params.mil
        settings = {key: getattr(section, key) for key in method_class.config_class.model_fields}
        if trains_tiles(name):
            settings |= self._read_tile_training_record()["settings"]
        if Path(weights := settings.get("backbone") or settings["encoder"]).is_absolute():
            self.run.uses(weights)
        return method_class(**settings)

    def save_tile_classifiers(self, method: Any, classifiers: list["TileModel"]) -> None:
        """One for each fold. Later notebooks use these, and `method`'s settings for the other tile methods."""
        from pdl1lib.models.store import save_module

        for fold, classifier in zip(self.folds, classifiers, strict=True):
            save_module(self.run.get_output_path(f"tile_models/fold-{fold.index}.safetensors"), classifier)
        given, used = (config.model_dump(mode="json") for config in (self.run.params.milts, method.config))
        changed = {key: value for key, value in used.items() if value != given[key]}
        is_replaced = not all(classifier.is_reproducible for classifier in classifiers)
        self.run.write_json(TILE_TRAINING_RECORD, {"settings": changed, "has_replaced_step": is_replaced})

    def load_tile_classifier(self, method: Any, fold: Fold) -> "TileModel | None":
        """Notebook 03's if `method` trains tiles as the study's method does; else the method's own."""
        from pdl1lib.models.store import load_module
        from pdl1lib.models.tile_model import TileModel

        training = METHODS[method.name].tile_training
        if training and training == METHODS[self.run.params.method].tile_training:
            return load_module(
                self.run.get_input_path(f"tile_models/fold-{fold.index}.safetensors"), TileModel.from_config
            )
        return method.fit_tile_classifier(fold.train, fold.val)

    def calibrate_ensemble(
        self, fold_models: list["FoldModel"], score_training_slides: bool = True
    ) -> "CrossValidation":
        from pdl1lib.model_selection.validation import calibrate_ensemble

        options = self.run.params.evaluation.rule_out_sensitivity, self.run.simulated, score_training_slides
        return calibrate_ensemble(fold_models, self.folds, self.labelling, *options)

    def cross_validate(self, name: str, repeat: int = 0) -> "CrossValidation":
        """Notebooks 03 and 04 for any method. A `repeat` above 0 trains anew, with that offset to the seed."""
        method, fold_models = self.build_method(name), []
        if repeat and trains_tiles(name) and self._has_replaced_step():
            raise InputError(
                "A step was replaced in notebook 03 or 04, and cannot be repeated here. Set `mil.repeats` to 1."
            )
        for fold in self.folds:
            seeded = replace(fold, bags=replace(fold.bags, seed=fold.bags.seed + repeat))
            train, val = seeded.train, seeded.val
            tile_model = method.fit_tile_classifier(train, val) if repeat else self.load_tile_classifier(method, fold)
            fold_models.append(method.fit_aggregator(tile_model, train, val))
        return self.calibrate_ensemble(fold_models, score_training_slides=False)

    def save_results(self, result: "CrossValidation") -> pd.DataFrame:
        """Write the model, the predictions and what notebooks 07 to 09 read. Returns the held-out slides' scores."""
        from pdl1lib.analysis.tile_scores import collect_slide_results, save_arrays

        slide_scores, tile_scores, embeddings = collect_slide_results(result)
        self.run.write_csv("predictions.csv", result.predictions)
        self.run.write_csv("slide_scores.csv", slide_scores)
        tile_scores.save(self.run.get_output_path("tile_scores.npz"))
        save_arrays(self.run.get_output_path("slide_embeddings.npz"), embeddings)
        result.model.save(self.run.get_output_path("model"))
        return slide_scores

    def load_tile_views(self) -> "TileViews":
        from pdl1lib.analysis.tile_scores import TileScores
        from pdl1lib.analysis.tile_views import TileViews

        tile_scores = TileScores.load(self.run.get_input_path("tile_scores.npz"))
        return TileViews(self.bags, self.run.read_csv("slide_scores.csv"), tile_scores)

    @cached_property
    def externals(self) -> dict[str, ExternalCohort]:
        cohorts = {source.name: self._load_external(source) for source in self.run.params.external}
        self.run.uses(*(path for cohort in cohorts.values() for path in cohort.input_paths))
        return cohorts

    def predict_externals(self, model: "SlideModel") -> dict[str, pd.DataFrame]:
        """For each external cohort, its patients' rows, with the cohort's name as their `split`."""
        from pdl1lib.model_selection.validation import predict_cohort

        return {name: predict_cohort(model, cohort.bags, name) for name, cohort in self.externals.items()}

    def flag_external_slides(self, model: "SlideModel") -> pd.DataFrame:
        """Every external slide's `cohort`, status and `flags`."""
        tables = {
            name: cohort.status.merge(
                cohort.bags.slides[["slide_id"]].assign(flags=model.flag_slides(cohort.bags)), how="left"
            )
            for name, cohort in self.externals.items()
        }
        return pd.concat(tables, names=["cohort"]).reset_index("cohort").fillna({"flags": ""})

    def _read_tile_training_record(self) -> dict[str, Any]:
        if trains_tiles(self.run.params.method) and self.run.has_input(TILE_TRAINING_RECORD):
            return self.run.read_json(TILE_TRAINING_RECORD)
        return {"settings": {}, "has_replaced_step": False}

    def _has_replaced_step(self) -> bool:
        from pdl1lib.inference.slide_model import SlideModel

        aggregator = SlideModel.load(self.run.get_input_path("model")).fold_models[0].aggregator
        return self._read_tile_training_record()["has_replaced_step"] or "tile_statistics" in aggregator.get_config()

    @cached_property
    def _development_record(self) -> leakage.TrainingRecord:
        """What a test or external cohort must not overlap: the saved model's patients, or all splits of this study."""
        if self.run.params.model:
            return _read_saved_card(self.run)["learned_from"]
        return leakage.build_training_record(self.slides, self.run.cache)

    def _check_overlap(self, slides: pd.DataFrame, name: str, independent_ids: bool) -> None:
        directories = self.run.cache, self.run.directory
        if text := leakage.check_train_test_overlap(
            slides, self._development_record, name, independent_ids, *directories
        ):
            self.run.warn(text)

    def _load_external(self, source: ExternalCohortConfig) -> ExternalCohort:
        run, name = self.run, f"the external cohort {source.name}"
        given = read_slides(source)
        cohort = label_patients(
            source, given, _read_saved_card(run)["labelling"] if run.params.model else self.labelling
        )
        labeled = cohort.slides.merge(cohort.labels[["patient_id", "label"]])
        self._check_overlap(labeled, name, source.independent_patient_ids)
        leakage.check_duplicate_slides(labeled, name, run.cache, run.directory)
        status = self.store.tile_slides(labeled)
        usable = select_usable_slides(labeled, status)
        loss = SlideLoss.from_tables(int((given["excluded"] == "").sum()), labeled, usable)
        try:
            loss.check_limit(source.max_lost_slide_fraction, name, str(run.directory / UNUSABLE_EXTERNAL_SLIDES))
        except InputError:
            run.write_diagnostics(UNUSABLE_EXTERNAL_SLIDES, status[status["status"] != "ok"])
            raise
        if text := loss.describe():
            run.warn(f"External cohort {source.name}: {text}")
        check_both_classes(usable, f"The external cohort {source.name}")
        check_auc_defined(usable, name)
        resolve_feature_source(usable["path"], self.feature_source)
        paths = [*list_input_files(source), *list_slide_files(source, labeled)]
        return ExternalCohort(
            self.bags.select_slides(usable), status, describe_labelling(cohort.labelling), loss, paths
        )
