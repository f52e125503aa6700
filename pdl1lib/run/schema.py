"""The parameters of one study."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator, model_validator

from pdl1lib.baselines.config import FrozenEncoderConfig
from pdl1lib.inference.registry import DEFAULT_METHOD, METHODS
from pdl1lib.milts.config import MiltsConfig
from pdl1lib.params.base import ConfigSection, InputPath
from pdl1lib.params.cohort import CohortParams, CohortSource
from pdl1lib.params.fitting import MAX_LOST_SLIDE_FRACTION
from pdl1lib.params.simulation import Simulation
from pdl1lib.params.tiling import Tiling
from pdl1lib.params.tps import TpsConfig

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]


class MilConfig(FrozenEncoderConfig):
    baselines: list[MethodName] | None = None
    """What notebook 06 compares with `method`. Default: all, but those that train tiles only if `method` does."""
    repeats: int = Field(1, ge=1)
    """Trainings of each method in notebook 06, with successive seeds. Their metrics are averaged."""


class CohortChecks(ConfigSection):
    """What a user may accept for one cohort."""

    max_lost_slide_fraction: float = Field(MAX_LOST_SLIDE_FRACTION, ge=0, le=1)
    """The study stops before training if a larger fraction of the cohort's labelled slides cannot be used."""
    independent_patient_ids: bool = False
    """Equal ids in this cohort (or `ihc_pairs`) and the model's are different people. Files are still compared."""


class ExternalCohortConfig(CohortChecks, CohortSource):
    name: str = "external"
    """What figures and tables call this cohort."""


class EvaluationConfig(ConfigSection):
    subgroups: list[str] | None = None
    """Columns of the slide table to report by. Default: those of a known harmless kind with 2 to 8 values."""
    rule_out_sensitivity: float = Field(0.9, gt=0, lt=1)
    """The sensitivity that the rule-out threshold is set for."""
    viewers: int = Field(2, ge=0)
    """Slides that get a zoomable view."""
    cases: int = Field(100, ge=0)
    """Patients shown with images in the report's table of cases, confident errors first."""


class Params(CohortChecks, CohortParams):
    out: InputPath | None = None
    """The run directory. Default: `runs/<name of the params file>`."""
    cache: InputPath | None = None
    """Where tiles, features and checkpoints are kept. Studies may share it. Default: `cache` in the run directory."""
    scheduler: str | None = None
    """Address of a Dask scheduler for the per-slide work."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` uses half precision where the hardware has it."""
    method: MethodName = DEFAULT_METHOD
    """The model that is trained, evaluated and saved. `milts` is the paper's, and needs a GPU for whole slides."""
    model: InputPath | None = None
    """A saved model to evaluate on this cohort, in place of training one."""
    external: list[ExternalCohortConfig] = Field([])
    """Further cohorts, scored with the frozen model and threshold."""
    ihc_pairs: InputPath | None = None
    """Table of paired H&E and IHC sections for notebook 12."""
    tiling: Tiling = Tiling()
    """How slides are cut into tiles."""
    milts: MiltsConfig = MiltsConfig()
    """The trained tile model and its aggregator."""
    mil: MilConfig = MilConfig()
    """The frozen encoder and the baselines."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """What is reported."""
    tps: TpsConfig = TpsConfig()
    """Tumour proportion score from IHC, notebook 11."""
    simulate: Simulation | None = None
    """Simulate the inputs."""

    @field_validator("external", mode="before")
    @classmethod
    def _wrap_single_cohort(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @field_validator("external")
    @classmethod
    def _check_distinct_names(cls, cohorts: list[ExternalCohortConfig]) -> list[ExternalCohortConfig]:
        names = ["train", "val", "test", *(cohort.name for cohort in cohorts)]
        if len(set(names)) < len(names):
            raise ValueError("give each cohort its own `name`, other than train, val and test")
        return cohorts

    @model_validator(mode="after")
    def _check_method_is_set(self) -> "Params":
        if "milts" in self.model_fields_set and "method" not in self.model_fields_set:
            raise ValueError(
                "`milts` is set, and the default method would ignore it. Add `method: milts`, or `method: ridge`."
            )
        return self
