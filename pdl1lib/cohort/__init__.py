"""Tables in, labels and splits out."""

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cancer_types import rank_within_types
from pdl1lib.cohort.cells import find_column, parse_numbers, require_column
from pdl1lib.cohort.covariates import read_clinical, read_immune
from pdl1lib.cohort.identifiers import get_patient_columns, normalize_id
from pdl1lib.cohort.labels import Cohort, describe_labelling, label_patients, read_saved_labelling
from pdl1lib.cohort.manifest import list_input_files, list_slide_files, list_slide_table_files, read_slides
from pdl1lib.cohort.privacy import is_harmless_column
from pdl1lib.cohort.scores import parse_score_ranges
from pdl1lib.cohort.splits import Splits, hold_out_all, split_for_training, split_patients
from pdl1lib.cohort.tables import read_table

__all__ = [
    "Cohort",
    "Splits",
    "describe_labelling",
    "find_column",
    "get_patient_columns",
    "hold_out_all",
    "is_harmless_column",
    "label_patients",
    "list_input_files",
    "list_slide_files",
    "list_slide_table_files",
    "normalize_id",
    "parse_barcode",
    "parse_numbers",
    "parse_score_ranges",
    "rank_within_types",
    "read_clinical",
    "read_immune",
    "read_saved_labelling",
    "read_slides",
    "read_table",
    "require_column",
    "split_for_training",
    "split_patients",
]
