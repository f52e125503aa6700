"""Removing paths and private ids from outputs that are shared."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pdl1lib.files import compute_digest
from pdl1lib.params.base import iterate_fields
from pdl1lib.run.params_files import contains_type
from pdl1lib.run.schema import Params

ID_COLUMNS = ("slide_id", "patient_id", "pair_id")
MESSAGE_COLUMNS = ("status", "reason")
PATH_COLUMNS = ("path", "directory")
PUBLIC_BARCODE = re.compile(r"TCGA-\w\w-\w{4}(-[0-9A-Z]{2,4})*(\.[0-9a-fA-F-]{36})?|C3[LN]-\d{5}(-\d\d)?")
_PATH = re.compile(r"""(?<![\w/<.:])(?:/[^\s/'"<>]+){2,}/?|\b[A-Za-z]:\\\S+""")
_SLIDE_FILE_NAME = re.compile(r"(?<!\S)\S*\w\.(?:svs|tiff?|ndpi|mrxs|scn|dcm|png|jpe?g|h5|pt|npy)\b", re.IGNORECASE)
# Parameters of free text that describe the method. Any other may hold an id, a host name or a password.
PUBLIC_TEXT_PARAMS = {"name", "gene", "label_column", "positive", "negative", "missing_values", "cancer_type"}
PUBLIC_TEXT_PARAMS |= {"backbone", "encoder", "subgroups", "clinical_features", "cancer_type_groups"}


def select_public_params(params: Mapping[str, Any]) -> dict[str, str]:
    """The parameters that are set, by dotted name. Paths and unlisted free text are shown as "(set)"."""
    annotations = {name: field.annotation for name, field in iterate_fields(Params)}
    sections = {name.rpartition(".")[0] for name in annotations}

    def flatten(value: Any, key: str, label: str) -> Iterator[tuple[str, str]]:
        if value in (None, [], {}) or key in ("out", "cache"):
            return
        if key in sections:
            is_list = isinstance(value, list)
            for name, item in enumerate(value, 1) if is_list else value.items():
                yield from flatten(item, key if is_list else f"{key}.{name}".lstrip("."), f"{label}.{name}".lstrip("."))
        elif key.rpartition(".")[2] in PUBLIC_TEXT_PARAMS:
            yield label, Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)
        else:
            is_private = any(contains_type(annotations.get(key, str), kind) for kind in (str, Path))
            yield label, "(set)" if is_private else str(value)

    return dict(flatten(params, "", ""))


class Pseudonymizer:
    """Replaces each id other than a public barcode by a code. Without the run's secret, codes cannot be guessed."""

    def __init__(self, secret: str, simulated: bool, inputs: Collection[str]) -> None:
        self._secret, self._simulated, self._inputs = secret, simulated, inputs
        self._index_inputs()

    def pseudonymize_id(self, identifier: str) -> str:
        if self._simulated or PUBLIC_BARCODE.fullmatch(identifier):
            return identifier
        return f"id-{compute_digest(self._secret, identifier)[:8]}"

    def redact_text(self, text: str) -> str:
        """`text` without paths and input file names: a slide is often named after its patient."""
        if len(self._inputs) != self._indexed_count:  # a notebook declares inputs as it goes
            self._index_inputs()
        for prefix in (prefix for prefix in self._known_paths if prefix in text):  # first: `_PATH` ends at a space
            text = re.sub(rf"{re.escape(prefix)}(?!\w)(?:[/\\]\S*\w)?", "[file]", text)
        for name in (name for name in self._known_names if name in text):
            text = re.sub(rf"(?<![\w.]){re.escape(name)}(?!\w)", "[file]", text)
        return _SLIDE_FILE_NAME.sub("[file]", _PATH.sub("[file]", text))

    def pseudonymize_table(self, table: pd.DataFrame) -> pd.DataFrame:
        pseudonymized = table.drop(columns=list(PATH_COLUMNS), errors="ignore")
        for column in pseudonymized.columns.intersection(MESSAGE_COLUMNS):
            pseudonymized[column] = pseudonymized[column].map(
                {text: self.redact_text(text) for text in pseudonymized[column].dropna().unique()}
            )
            for id_column in pseudonymized.columns.intersection(ID_COLUMNS):
                pseudonymized[column] = list(map(self._remove_id, pseudonymized[column], pseudonymized[id_column]))
        for column in pseudonymized.columns.intersection(ID_COLUMNS):
            pseudonymized[column] = pseudonymized[column].map(
                {text: self.pseudonymize_id(text) for text in pseudonymized[column].dropna().unique()}
            )
        return pseudonymized

    def _index_inputs(self) -> None:
        """Index the input paths, their parent directories and their file names, longest first."""
        paths = {Path(path) for path in self._inputs}
        directories = {directory for path in paths for directory in path.parents[:-2]}
        self._known_paths = sorted((str(path) for path in paths | directories if path.name), key=len, reverse=True)
        self._known_names = sorted({path.name for path in paths} - {""}, key=len, reverse=True)
        self._indexed_count = len(self._inputs)

    def _remove_id(self, message: Any, identifier: Any) -> Any:
        if isinstance(message, str) and isinstance(identifier, str) and identifier and identifier in message:
            return re.sub(rf"(?<![\w.]){re.escape(identifier)}(?!\w)", "[id]", message)
        return message

    def build_key_table(self, identifiers: Iterable[str]) -> pd.DataFrame:
        rows = [(self.pseudonymize_id(name), name) for name in sorted(set(identifiers))]
        return pd.DataFrame([row for row in rows if row[0] != row[1]], columns=["code", "id"])
