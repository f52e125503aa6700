"""Each finished notebook leaves a record of all that it read. Its results are valid while none of that has changed."""

import secrets
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, TypeAdapter, ValidationError

from pdl1lib import __version__
from pdl1lib.cache import STEP_VERSIONS, compute_content_digest, find_content_digest
from pdl1lib.errors import InputError, StaleError
from pdl1lib.files import check_format, fingerprint_path, has_metadata_fingerprint, read_json, write_json
from pdl1lib.run.relocation import Relocation, find_paths, map_paths
from pdl1lib.run.schema import Params

FORMAT = 1
STATE = ".pdl1"
SAVED_PARAMS = f"{STATE}/params.json"  # the keys that were set when a notebook last finished
SECTIONS_TRACKED_BY_KEY = ("mil", "evaluation")  # their keys concern different notebooks


@dataclass
class StageRecord:
    params: dict[str, Any] = field(default_factory=dict)  # those that it read, by dotted key
    uses: dict[str, str] = field(default_factory=dict)  # fingerprints of the user's files, by absolute path
    inputs: dict[str, str | None] = field(default_factory=dict)  # earlier notebooks' outputs; None if absent
    outputs: dict[str, str] = field(default_factory=dict)
    superseded: dict[str, str] = field(default_factory=dict)  # earlier outputs that this execution did not rewrite
    captions: dict[str, str] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)  # all that it displayed, for id_key.csv
    skipped: str | None = None
    failed: bool = False
    code: str | None = None  # digest of the notebook and library that `pdl1 run` executed; None if run interactively
    seconds: float = 0
    device: str | None = None
    version: str = "0.1.0"  # of pdl1lib; that release recorded none
    step_versions: dict[str, int] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # every path among the parameters, to detect a move
    content_digests: dict[str, str] = field(default_factory=dict)  # of `uses` and `outputs` with a metadata fingerprint

    @property
    def has_current_version(self) -> bool:
        return (self.version, self.step_versions) == (__version__, STEP_VERSIONS)


class TrackedParams:
    """A proxy that adds the dotted key of each parameter that is read to `read_keys`."""

    def __init__(self, params: BaseModel, read_keys: set[str], prefix: str = "") -> None:
        self._params, self._read_keys, self._prefix = params, read_keys, prefix

    def __getattr__(self, name: str) -> Any:
        value, fields = getattr(self._params, name), type(self._params).model_fields
        if self._prefix + name in SECTIONS_TRACKED_BY_KEY:
            return TrackedParams(value, self._read_keys, f"{name}.")
        self._read_keys.update(self._prefix + key for key in ([name] if name in fields else fields))
        return value

    def __repr__(self) -> str:
        return repr(self._params)


class ProvenanceStore:
    """The records of one run directory, validated against `params`, or by default against its last parameters."""

    def __init__(self, directory: Path, params: dict[str, Any] | None = None) -> None:
        self.directory = directory
        self._is_archived = params is None
        if params is None:
            saved = read_json(directory / "provenance.json")["params"]
            params = map_paths(saved, Relocation({"out": saved["out"]}, {"out": str(directory.resolve())}).translate)
        self.params: dict[str, Any] = params
        self._cache = Path(params["cache"] or directory / "cache")
        files = sorted((directory / STATE).glob("[0-9]*.json"))
        self.records = {file.stem: StageRecord(**read_json(file)) for file in files}
        self._reasons: dict[str, str | None] = {}

    def find_producer(self, name: str, before: str = "~") -> str | None:
        """The notebook that wrote the output `name`."""
        return next((key for key, record in self.records.items() if key < before and name in record.outputs), None)

    def get_stale_reason(self, notebook: str) -> str | None:
        """None if the notebook's results follow from the current parameters and inputs."""
        if notebook not in self._reasons:
            self._reasons[notebook] = self._find_change(notebook)
        return self._reasons[notebook]

    def are_outputs_intact(self, notebook: str) -> bool:
        """Whether the notebook's outputs are unchanged since it wrote them."""
        return all(self.is_output_intact(notebook, name) for name in self.records[notebook].outputs)

    def is_output_intact(self, notebook: str, name: str) -> bool:
        return self._is_unchanged(self.records[notebook], name, self.directory / name)

    def get_valid_output(self, name: str) -> Path | None:
        producer = self.find_producer(name)
        path = self.directory / name
        return path if producer and not self.get_stale_reason(producer) and path.exists() else None

    def find_dependencies(self, notebook: str) -> set[str]:
        """The notebooks whose outputs `notebook` last read, directly or through others."""
        inputs = self.records.get(notebook, StageRecord()).inputs
        producers = {producer for name in inputs if (producer := self.find_producer(name, before=notebook))}
        return producers.union(*map(self.find_dependencies, producers))

    def check_versions(self, notebooks: Iterable[str], rerun: Collection[str] = ()) -> None:
        """Refuse to build on `notebooks` if another version computed them or their dependencies, except `rerun`."""
        required = {name for notebook in notebooks for name in (notebook, *self.find_dependencies(notebook))}
        if outdated := sorted(name for name in required - set(rerun) if not self.records[name].has_current_version):
            version = self.records[outdated[0]].version
            origin = f"pdl1lib {version}, and this is {__version__}"
            origin = "a step that has since changed" if version == __version__ else origin
            numbers = ",".join(name[:2] for name in outdated)
            raise StaleError(
                f"Earlier results were computed by {origin}. Run notebooks {numbers} again first, "
                "or `pdl1 run` without --only."
            )

    def relocate_table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """The output `name`, with its `path` column translated to the study's current location."""
        if "path" not in table or not (producer := self.find_producer(name)):
            return table
        return table.assign(path=map_paths(table["path"].tolist(), self._build_relocation(producer).translate))

    def complete_record(self, record: StageRecord, read_keys: set[str], staging_directory: Path) -> None:
        """Fill in the parameters, versions and digests of a record whose `uses` and `outputs` are set."""
        record.params = {key: _get_param(self.params, key) for key in sorted(read_keys | {"simulate"})}
        record.version, record.step_versions = __version__, dict(STEP_VERSIONS)
        # A change to a path that the notebook did not read must not be taken for a move of the study.
        located = {key.partition(".")[0] for key in read_keys} | {"out", "cache", "slides", "slide_folder"}
        record.paths = find_paths({key: value for key, value in self.params.items() if key in located})
        # Slides are not hashed here, which could take hours: the cache has their digests once they are tiled.
        named = {path for key, path in record.paths.items() if not key.endswith("slide_folder")}
        fingerprints = {path: record.uses[path] for path in named & set(record.uses)} | record.outputs
        for name, fingerprint in fingerprints.items():
            path = staging_directory / name if (staging_directory / name).exists() else self.directory / name
            if has_metadata_fingerprint(path) and fingerprint_path(path) == fingerprint:
                record.content_digests[name] = compute_content_digest(path, self._cache)

    def record_code_digest(self, notebook: str, code: str) -> None:
        """Record the code that `pdl1 run` executed. If it ran every cell, delete the superseded files."""
        record = replace(self.records[notebook], code=code)
        if not record.skipped:
            for name, fingerprint in record.superseded.items():
                path = self.directory / name
                if path.is_file() and not self.find_producer(name) and fingerprint_path(path) == fingerprint:
                    path.unlink()
            record.superseded = {}
        self._write_record(notebook, record)

    def mark_failed(self, notebook: str) -> None:
        """Keep the notebook's earlier outputs, and let no other notebook read them."""
        self._write_record(notebook, replace(self.records.get(notebook, StageRecord()), failed=True))

    def write_provenance(self) -> None:
        stages = {}
        inputs: dict[str, str] = {}
        for notebook, record in self.records.items():
            stages[notebook] = {
                "status": self.status(notebook),
                "seconds": round(record.seconds, 1),
                "device": record.device,
                "pdl1lib": record.version if record.params else None,
            }
            translate = self._build_relocation(notebook).translate
            inputs |= {translate(path): fingerprint for path, fingerprint in record.uses.items()}
        write_json(
            self.directory / "provenance.json",
            {
                "format": FORMAT,
                "params": self.params,
                "seed": self.params["seed"],
                "versions": _get_package_versions(),
                "device": next((record.device for record in self.records.values() if record.device), None),
                "stages": stages,
                "inputs": inputs,
            },
        )

    def status(self, notebook: str) -> str:
        if notebook not in self.records:
            return "not run"
        if self.records[notebook].failed:
            return "failed"
        if reason := self.get_stale_reason(notebook):
            return f"out of date: {reason}"
        skipped = self.records[notebook].skipped
        return f"skipped: {skipped}" if skipped else "done"

    def _write_record(self, notebook: str, record: StageRecord) -> None:
        write_json(self.directory / STATE / f"{notebook}.json", asdict(record))
        self.records = dict(sorted((self.records | {notebook: record}).items()))
        self._reasons.clear()
        self.write_provenance()

    def _build_relocation(self, notebook: str) -> Relocation:
        record = self.records[notebook]
        return Relocation(record.paths or find_paths(record.params), find_paths(self.params))

    def _is_unchanged(self, record: StageRecord, name: str, path: Path) -> bool:
        """Whether `path` equals the recorded file `name`. Content decides if a copy changed modification times."""
        fingerprint = record.outputs.get(name) or record.uses[name]
        if fingerprint_path(path) == fingerprint:
            return True
        expected = record.content_digests.get(name) or find_content_digest(Path(name), fingerprint, self._cache)
        return expected is not None and compute_content_digest(path, self._cache) == expected

    def _find_change(self, notebook: str) -> str | None:
        record = self.records.get(notebook)
        if record is None:
            return "it has not been run"
        if record.failed:
            return f"notebook {notebook} failed"
        translate = self._build_relocation(notebook).translate
        for key, value in map_paths(record.params, translate).items():
            current = _get_param(self.params, key)
            if current != value and current != _fill_defaults(key, value):
                return f"the parameter `{key}` has changed"
        for name, fingerprint in record.inputs.items():
            producer = self.find_producer(name, before=notebook)
            if producer and (reason := self.get_stale_reason(producer)):
                return reason
            if fingerprint != (self.records[producer].outputs[name] if producer else None):
                return f"{name} has changed"
        for name in record.uses:
            path = Path(translate(name))
            if self._is_archived and not path.exists():  # a finished run stays readable without its slides
                continue
            if not self._is_unchanged(record, name, path):
                return "an input file has changed"
        return None


def _get_param(params: dict[str, Any], dotted_key: str) -> Any:
    section, _, key = dotted_key.rpartition(".")
    return (_get_param(params, section) if section else params).get(key)


def _fill_defaults(key: str, value: Any) -> Any:
    """A stored parameter with the defaults of the nested keys that were added after it was stored."""
    try:
        adapter = TypeAdapter[Any](Params.model_fields[key].rebuild_annotation())
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except (KeyError, ValidationError):
        return value


def is_current(directory: Path, notebook: str) -> bool:
    """Whether a run directory holds valid results of `notebook`, from any version of pdl1lib."""
    return (directory / "provenance.json").is_file() and ProvenanceStore(directory).get_stale_reason(notebook) is None


def initialize_run_directory(directory: Path) -> str:
    """Make `directory` a run directory, unless it holds other files. Returns its secret for pseudonymizing ids."""
    marker = directory / STATE / "run.json"
    has_other_files = directory.is_file() or any(not entry.name.startswith(".") for entry in directory.glob("*"))
    if has_other_files and not marker.parent.is_dir():
        raise InputError(
            f"{directory} holds files that pdl1lib did not write, and a run could overwrite them. "
            "Name a new or empty directory with `out` or --out."
        )
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=marker.parent).close()
    except OSError as error:
        raise InputError(
            f"The run directory {directory} is not writable ({error.strerror}). Name another with --out, or `out`."
        ) from None
    if not marker.exists():
        write_json(marker, {"format": FORMAT, "secret": secrets.token_hex(16)})
    content = read_json(marker)
    check_format(marker, content["format"], FORMAT)
    return content["secret"]


@cache
def _get_package_versions() -> dict[str, str]:
    from importlib.metadata import version
    from platform import python_version

    packages = ("torch", "timm", "numpy", "pandas", "scikit-learn", "openslide-python", "papermill")
    return {"pdl1lib": __version__, "python": python_version()} | {name: version(name) for name in packages}
