"""What a path's name says: the kind of file, and the slide's id."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pdl1lib.errors import InputError

IMAGE_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SLIDE_SUFFIXES = {".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".scn", ".svs", ".svslide", ".vms", ".vmu"}
FEATURE_SUFFIXES = {".h5", ".hdf5"}


def is_feature_file(path: Path | str) -> bool:
    return Path(path).suffix.lower() in FEATURE_SUFFIXES


def derive_slide_id(path: Path | str) -> str:
    """The name without a known extension. Other dots stay, and a directory keeps its whole name."""
    path = _absolute(path)
    known = path.suffix.lower() in IMAGE_SUFFIXES | SLIDE_SUFFIXES | FEATURE_SUFFIXES
    return path.stem if known and not path.is_dir() else path.name


def derive_slide_ids(paths: Iterable[Path | str]) -> list[str]:
    """A distinct id for each path. Files that share a stem keep their extensions."""
    files = [_absolute(path) for path in paths]
    stems = [derive_slide_id(file) for file in files]
    # Ids name output files, and some file systems ignore letter case.
    uses = Counter(stem.casefold() for stem in stems)
    ids = [file.name if uses[stem.casefold()] > 1 else stem for file, stem in zip(files, stems, strict=True)]
    owners: dict[str, Path] = {}
    for identifier, file in zip(ids, files, strict=True):
        if other := owners.get(identifier.casefold()):
            raise InputError(
                f"{other} and {file} would both have the slide id '{identifier}'. "
                "Give each slide once, and rename one of two slides that share a name."
            )
        owners[identifier.casefold()] = file
    return ids


def _absolute(path: Path | str) -> Path:
    """Resolve `.` and `..` but not links, whose own names are the ones that the user chose."""
    return Path(os.path.normpath(Path(path).absolute()))
