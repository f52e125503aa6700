"""A notebook's interface to its parameters and to the inputs and outputs in its run directory."""

import fnmatch
import html
import io
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import pandas as pd
import PIL.Image
from IPython.display import HTML, Image, display

from pdl1lib import files
from pdl1lib.errors import IncompleteRunError, StaleError
from pdl1lib.run.cell_events import get_cell_errors, is_interactive, stop_notebook, track_cell_errors
from pdl1lib.run.inputs import prepare_run
from pdl1lib.run.kernel import format_values_in_force, load_notebook_params
from pdl1lib.run.parameters_cell import CellWatcher
from pdl1lib.run.privacy import ID_COLUMNS, Pseudonymizer
from pdl1lib.run.provenance import (
    SAVED_PARAMS,
    STATE,
    ProvenanceStore,
    StageRecord,
    TrackedParams,
    initialize_run_directory,
)
from pdl1lib.run.schema import Params
from pdl1lib.run.staging import StagingDirectory
from pdl1lib.run.stale_messages import describe_missing_output, describe_stale_output, describe_unused_tile_training

if TYPE_CHECKING:
    from matplotlib.figure import Figure


BATCH_VARIABLE = "PDL1_BATCH"  # set in the kernels of `pdl1 run`
# Written by every complete execution, the last of them near the notebook's end. A glob pattern must match one output.
REQUIRED_OUTPUTS = {
    "01_tiling": ["slides.csv"],
    "02_labels_splits": ["cohort.csv", "labels.csv", "folds.csv"],
    "03_milts_training": ["tile_models/*", "figures/03_*"],
    "04_slide_aggregation": ["predictions.csv", "model", "figures/04_patient_scores.png"],
    "05_evaluation": ["metrics.json"],
    "06_baselines_ablation": ["baselines.csv"],
    "07_heatmaps": ["cases.csv"],
    "08_embeddings": ["figures/08_umap.png"],
    "10_pan_cancer": ["pan_cancer.csv", "figures/10_metrics.png"],
    "11_ihc_tps": ["tps_scores.csv", "tps_cutoffs.csv"],
    "12_ihc_correlation": ["ihc_correlation.json", "figures/12_correlation.png"],
}


def open_run(notebook: str, namespace: Mapping[str, Any]) -> "Run":
    """Validate the parameters in a notebook's `globals()`, display them, and open its run directory."""
    watcher = CellWatcher(namespace)
    params, params_file = load_notebook_params(watcher.values)
    run = Run(notebook, params, watcher)
    track_cell_errors()
    # Markdown, because the report copies HTML and text outputs and must not contain paths.
    display({"text/markdown": format_values_in_force(watcher.values, run.untracked_params, params_file)}, raw=True)
    if is_interactive() and (notice := describe_unused_tile_training(run._store, notebook)):
        run.show_text(notice)
    return run


def _display_text(text: str) -> None:
    display(HTML(f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</p>'))


def _encode_for_display(png: Path) -> bytes:
    """Plots stay PNG. Tissue becomes JPEG, or the contact sheets of 1,000 slides would make a notebook of 120 MB."""
    jpeg = io.BytesIO()
    PIL.Image.open(png).convert("RGB").save(jpeg, "jpeg", quality=85)
    return jpeg.getvalue() if 2 * jpeg.tell() < png.stat().st_size else png.read_bytes()


class Run:
    def __init__(self, notebook: str, params: Params, watcher: CellWatcher | None = None) -> None:
        self._watcher = watcher
        self._started = time.monotonic()
        self._given_values = params.model_dump(mode="json", exclude_unset=True)
        params = prepare_run(params)
        self.notebook = notebook
        self.directory = cast(Path, params.out)
        self.cache = params.cache or self.directory / "cache"
        self.scheduler = params.scheduler
        self.simulated = params.simulate is not None
        self._values = params.model_dump(mode="json")
        self._read_keys: set[str] = set()
        self._tracked_params = cast(Params, TrackedParams(params, self._read_keys))
        self.untracked_params = params  # for checks that change no output: reads do not make results stale
        self._record = StageRecord()
        self._pseudonymizer = Pseudonymizer(initialize_run_directory(self.directory), self.simulated, self._record.uses)
        self._displayed_ids: set[str] = set()
        self._outputs: set[str] = set()
        self._committed: dict[str, str] = {}
        self._diagnostics: dict[str, str] = {}
        self._staging = StagingDirectory(self.directory, notebook)
        self._store = ProvenanceStore(self.directory, self._values)

    @property
    def params(self) -> Params:
        """Each key that is read becomes a dependency of this notebook's results."""
        self._check_can_continue()
        return self._tracked_params

    def uses(self, *paths: Path | str | None) -> None:
        """Declare files or directories from outside the run directory that the results depend on."""
        self._record.uses |= {str(path): files.fingerprint_path(Path(path)) for path in paths if path}

    def has_input(self, name: str) -> bool:
        """Whether an earlier notebook wrote `name`. Raises StaleError if it is there but out of date."""
        self._check_can_continue()
        # The producer may have been rerun since this notebook was opened.
        if self._get_unusable_reason(name) or not all(
            record.has_current_version for record in self._store.records.values()
        ):
            self._store = ProvenanceStore(self.directory, self._values)
        producer = self._store.find_producer(name, before=self.notebook)
        if producer and (reason := self._get_unusable_reason(name)):
            show_values = BATCH_VARIABLE not in os.environ
            raise StaleError(describe_stale_output(self._store, producer, name, reason, show_values))
        if producer:
            self._store.check_versions([producer])
        self._record.inputs[name] = self._store.records[producer].outputs[name] if producer else None
        return producer is not None

    def get_input_path(self, name: str) -> Path:
        if not self.has_input(name):
            raise StaleError(describe_missing_output(self._store, self.notebook, name))
        return self.directory / name

    def get_output_path(self, name: str) -> Path:
        """The path to write `name` to, and to read it back from. `finish` moves it into the run directory."""
        self._check_can_continue()
        self._outputs.add(name)
        return self._staging.prepare_path(name)

    def write_diagnostics(self, name: str, table: pd.DataFrame) -> Path:
        """Write a table that an error will refer to, at once. A later execution without it removes it."""
        files.write_csv(self.directory / name, table)
        self._diagnostics[name] = files.fingerprint_path(self.directory / name)
        files.write_json(self._diagnostics_record, self._diagnostics)
        return self.directory / name

    def read_csv(self, name: str, text: bool = False) -> pd.DataFrame:
        table = files.read_csv(self.get_input_path(name), text)
        return self._store.relocate_table(name, table)

    def read_json(self, name: str) -> Any:
        return files.read_json(self.get_input_path(name))

    def write_csv(self, name: str, table: pd.DataFrame) -> None:
        files.write_csv(self.get_output_path(name), table)

    def write_json(self, name: str, content: Any) -> None:
        files.write_json(self.get_output_path(name), content)

    def public(self, identifier: str) -> str:
        """The pseudonym of an id, for notebooks and figures, which are shared. `id_key.csv` decodes it."""
        self._displayed_ids.add(identifier)
        return self._pseudonymizer.pseudonymize_id(identifier)

    def show(self, table: pd.DataFrame, rows: int = 40, identify: bool = False) -> None:
        """Display the first `rows` rows, with pseudonymized ids and no paths.

        `identify` keeps the real ids and paths in an interactive session, but never under papermill or `pdl1 run`.
        """
        self._check_can_continue()
        self._record_ids(table)
        head = (
            table.head(rows)
            if identify and is_interactive()
            else self._pseudonymizer.pseudonymize_table(table.head(rows))
        )
        with pd.option_context("display.max_colwidth", None):
            display(HTML(head.to_html(index=False, na_rep="", float_format="{:.3g}".format, border=0)))
        if len(table) > rows:
            self.show_text(f"The first {rows} of {len(table)} rows.")

    def show_text(self, text: str) -> None:
        """Display a sentence. Under `pdl1 run`, whose executed notebooks become the report, paths are removed."""
        self._check_can_continue()
        _display_text(self._pseudonymizer.redact_text(text) if BATCH_VARIABLE in os.environ else text)

    def warn(self, text: str) -> None:
        """Like `say`, and also on the command line of `pdl1 run`."""
        self.show_text(text)
        if BATCH_VARIABLE in os.environ:
            print(f"Warning: {text}", file=sys.stderr, flush=True)

    def save_figure(self, name: str, figure: "Figure", source: pd.DataFrame, caption: str) -> None:
        """Show a figure, and save it as PNG and PDF with its source data."""
        if self.simulated:
            figure.text(1, 1, "Simulated data", ha="right", va="bottom", color="#B00020", weight="bold")
        for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", None)):
            with files.replace_atomically(self.get_output_path(f"figures/{name}.{suffix}")) as temporary:
                figure.savefig(temporary, bbox_inches="tight", metadata=metadata)
        self.write_csv(f"figures/{name}.csv", source)
        self._record_ids(source)
        self._record.captions[name] = caption
        width = round(100 * figure.get_figwidth())
        image_bytes = _encode_for_display(self.get_output_path(f"figures/{name}.png"))
        display(Image(image_bytes, width=width, alt=caption), metadata={"pdl1_figure": name})
        self.show_text(caption)

    def skip(self, reason: str) -> NoReturn:
        """End the notebook here. Papermill and Run All both stop at this, and neither counts it a failure."""
        self.show_text(f"Skipped. {reason}")
        self._record.skipped = reason
        self._commit()
        stop_notebook()

    def finish(self) -> None:
        """Replace the notebook's outputs in the run directory, and record what it read. Deletes no result."""
        self._check_can_continue()
        self._commit()
        if is_interactive():  # `pdl1 run` writes the key with the report
            self._extend_id_key()

    def _check_can_continue(self) -> None:
        """JupyterLab runs any cell at any time: also after an edit of the parameters cell, and after a skip."""
        if self._watcher and (changed_keys := self._watcher.find_changed_keys()):
            raise IncompleteRunError(
                f"The change of `{changed_keys[0]}` in the parameters cell has not taken effect. "
                "Rerun the notebook from the cell that calls `open_run`."
            )
        if self._record.skipped:
            _display_text(f"Skipped. {self._record.skipped}")
            stop_notebook()

    def _extend_id_key(self) -> None:
        path = self.directory / "id_key.csv"
        known_ids = files.read_csv(path, text=True)["id"] if path.exists() else []
        if len(key := self._pseudonymizer.build_key_table([*known_ids, *self._displayed_ids])) > len(known_ids):
            files.write_csv(path, key)

    def _commit(self) -> None:
        record, store = self._record, ProvenanceStore(self.directory, self._values)
        staged = [name for name in sorted(self._outputs) if (self._staging.path / name).exists()]
        self._check_complete({*staged, *self._committed}, store)
        record.ids = sorted(self._displayed_ids)
        record.outputs = self._committed | {name: files.fingerprint_path(self._staging.path / name) for name in staged}
        store.complete_record(record, self._read_keys, self._staging.path)
        previous = store.records.get(self.notebook, StageRecord())
        earlier_outputs = previous.superseded | previous.outputs
        record.superseded = {name: value for name, value in earlier_outputs.items() if name not in record.outputs}
        record.seconds = time.monotonic() - self._started
        if hardware := sys.modules.get("pdl1lib.models.hardware"):
            record.device = hardware.describe_device()

        records = {f"{STATE}/{self.notebook}.json": asdict(record), SAVED_PARAMS: self._given_values}
        for name, content in records.items():
            files.write_json(self._staging.path / name, content)
        self._staging.commit([*staged, *records])
        self._committed = record.outputs
        ProvenanceStore(self.directory, self._values).write_provenance()
        self._remove_old_diagnostics()

    def _check_complete(self, written: set[str], store: ProvenanceStore) -> None:
        remedy = "Its results in the run directory are unchanged. Rerun the notebook from the parameters cell."
        if errors := get_cell_errors():
            store.mark_failed(self.notebook)
            raise IncompleteRunError(f"A cell of {self.notebook} failed with {errors[0]}. {remedy}")
        required = [] if self._record.skipped else REQUIRED_OUTPUTS.get(self.notebook, [])
        missing = sorted(self._outputs - written) + [name for name in required if not fnmatch.filter(written, name)]
        if missing:
            raise IncompleteRunError(f"{self.notebook} has not written {missing[0]}. {remedy}")

    @property
    def _diagnostics_record(self) -> Path:
        return self.directory / STATE / f"diagnostics-{self.notebook}.json"

    def _remove_old_diagnostics(self) -> None:
        if self._diagnostics_record.exists():
            for name, value in files.read_json(self._diagnostics_record).items():
                if name not in self._diagnostics and files.fingerprint_path(self.directory / name) == value:
                    (self.directory / name).unlink()

    def _record_ids(self, table: pd.DataFrame) -> None:
        for column in table.columns.intersection(ID_COLUMNS):
            self._displayed_ids.update(table[column].dropna())

    def _get_unusable_reason(self, name: str) -> str | None:
        producer = self._store.find_producer(name, before=self.notebook)
        if producer is None:
            return "it is missing"
        if not self._store.is_output_intact(producer, name):
            return "it was changed or removed after it was written"
        return self._store.get_stale_reason(producer)
