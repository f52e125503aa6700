"""Which patients are studied, how they are labelled, and who is held out."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pdl1lib.params.base import ConfigSection, InputPath


def convert_to_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _convert_to_string(value: Any) -> Any:
    """YAML reads `1` and `yes` as a number and a boolean, while table cells are text."""
    return str(value) if isinstance(value, int | float) else value


def _unwrap_single(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("expected the name of a text encoding, such as cp1252") from None
    return name


def _convert_to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Paths = Annotated[list[InputPath], BeforeValidator(convert_to_list)]
Cell = Annotated[str, BeforeValidator(_convert_to_string)]
OptionalCells = Annotated[list[Cell], BeforeValidator(convert_to_list)]
Cells = Annotated[OptionalCells, Field(min_length=1)]
OneOrMoreCells = Annotated[Cell | Annotated[list[Cell], Field(min_length=1)] | None, BeforeValidator(_unwrap_single)]


class CohortSource(ConfigSection):
    """One labelled cohort."""

    slides: InputPath | None = None
    """Slide table: slide_id, patient_id, path; optional mpp, site, preparation, split and any subgroup."""
    slide_folder: InputPath | None = None
    """Where the slides are, if the table has no full paths. By default, the table's directory."""
    patient_tables: Paths = Field(default_factory=list)
    """Tables with one row per patient (cancer type, receptors, labels), joined to the slide table."""
    patient_column: str | None = None
    """The column that identifies the person, where several id columns disagree."""
    similar_patient_ids: Literal["merge", "distinct"] | None = None
    """Whether ids such as `007` and `7` are one patient. By default such a pair is refused."""
    expression: InputPath | None = None
    """Expression table, samples by genes or genes by samples."""
    sample_id_kind: Literal["patient", "slide"] | None = None
    """What the ids of a `sample_id` column or of a matrix's header are, where they match both kinds."""
    tumor_samples: OptionalCells = Field(default_factory=list)
    """Patterns of the tumour samples' ids, such as `*_T`, where no barcode or column tells tumour from normal."""
    gene: str = "CD274"
    """Symbol or Ensembl id of the gene."""
    threshold: Literal["median", "tertile", "quartile", "model"] | float | None = None
    """Patients with expression above it are PD-L1 high: a number in the table's units, a quantile within each cancer
    type, or `model` for a saved model's cut-off. By default `tertile`; with a saved model or an external cohort, see
    [the rules](own-cohort.md#external-cohorts-and-saved-models)."""
    label_column: str | None = None
    """Instead of expression: the column of the slide table, or of a patient table, with the label."""
    positive: OneOrMoreCells = None
    """The value of that column, a rule such as `>= 1`, or a list of both, that makes a patient positive."""
    negative: OptionalCells = Field(default_factory=list)
    """Further values of that column that mean PD-L1 low."""
    missing_values: OptionalCells = Field(default_factory=list)
    """Further values of that column that mean no result, such as `no tumour` or `999`."""
    score_scale: Literal["percent", "fraction", "unbounded"] | None = None
    """The scale of that column's numbers, where it is ambiguous. A rule on fractions is written in percent."""
    preparation: Annotated[Literal["frozen", "ffpe"] | None, BeforeValidator(_convert_to_lowercase)] = None
    """Keep only these slides. The cut-off and the split are the same for both."""
    cancer_type: OneOrMoreCells = None
    """Keep only this cancer type, such as COAD, or a list of types. TNBC is taken from BRCA by receptor status."""
    cancer_type_column: str | None = None
    """The column with the cancer type, if its name and values are not recognised."""
    cancer_type_groups: dict[str, Cells] = Field(default_factory=dict)
    """Types to analyse as one, such as `{CRC: [COAD, READ]}`."""
    sheets: OptionalCells = Field(default_factory=list)
    """The sheet to read from each workbook, or sheets to concatenate. By default the first visible one."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The encoding of tables that are not UTF-8 or UTF-16, such as `cp1250` or `shift_jis`."""
    where: dict[str, Cells] = Field(default_factory=dict)
    """Keep only slides whose columns have these values, such as `{specimen: biopsy}`."""

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        if self.positive is not None and self.label_column is None:
            raise ValueError("`positive` needs `label_column`. To cut expression, use `threshold`")
        if self.label_column is not None and self.threshold is not None:
            raise ValueError("`threshold` cuts expression. To cut `label_column`, use `positive: '>= 1'`")
        return self


DEFAULT_SOURCE = CohortSource()
TABLE_KEYS = ("sheets", "encoding", "patient_column", "similar_patient_ids", "tumor_samples")
"""The keys that say how to read any slide table, whatever its labels."""


class SplitFractions(ConfigSection):
    train: float = Field(default=0.60, gt=0, lt=1)
    """Fraction of patients in the training split."""
    val: float = Field(default=0.15, gt=0, lt=1)
    """Fraction in the validation split, for early stopping, the score threshold and calibration."""
    test: float = Field(default=0.25, gt=0, lt=1)
    """Fraction in the test split."""

    @model_validator(mode="after")
    def _validate_sum(self) -> Self:
        total = self.train + self.val + self.test
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"train, val and test must add up to 1, not {total:g}")
        return self


class FetchConfig(ConfigSection):
    api: str = "https://api.gdc.cancer.gov"
    """Base URL of the GDC API."""
    workers: int = Field(default=4, ge=1, le=16)
    """Concurrent downloads."""
    attempts: int = Field(default=6, ge=1, le=20)
    """Maximum attempts per request."""
    wait_s: float = Field(default=2, ge=0)
    """Delay before the first retry, in seconds. It doubles with each retry."""
    sources: InputPath | None = None
    """List of the published tables to fetch, such as data_manifests/table_sources.csv."""


class CohortParams(CohortSource):
    """The cohort that a study trains on, and how it is split."""

    name: str | None = None
    """The study's name in figures and reports."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seed of the split and of every other random choice."""
    split: SplitFractions | None = None
    """Fractions of a single split. A `split` column in the slide table overrides them."""
    folds: int | None = Field(default=None, ge=1, le=100)
    """Cross-validation folds; 1 is one split. Under 300 patients, a study that names no split gets 5."""
    site_preserved: bool = False
    """Cross-validate with all the patients of a site in one fold, so that test sites are unseen."""
    immune: Paths = Field(default_factory=list)
    """Tables of immune-cell fractions, for notebook 09."""
    clinical: Paths = Field(default_factory=list)
    """Tables of clinical features, for notebook 09."""
    clinical_features: list[str] = Field(default_factory=list)
    """Columns of those tables to use. By default, numbers and known clinical categories, without outcomes."""
    compare: Paths = Field(default_factory=list)
    """Run directories for notebook 10. By default, this run alone."""
    fetch: FetchConfig = FetchConfig()
    """How `pdl1 fetch` downloads."""

    @model_validator(mode="after")
    def _validate_site_folds(self) -> Self:
        if self.site_preserved and self.folds == 1:
            raise ValueError("`site_preserved` needs cross-validation: set `folds` to 2 or more")
        return self
