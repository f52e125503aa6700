"""Finding the file of a slide that a table only names."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import format_examples
from pdl1lib.errors import InputError
from pdl1lib.names import FEATURE_SUFFIXES, IMAGE_SUFFIXES, SLIDE_SUFFIXES

# Among paths with one stem, a slide precedes its thumbnail, its directory and its features.
_PRECEDENCE = dict.fromkeys(IMAGE_SUFFIXES, 1) | dict.fromkeys(FEATURE_SUFFIXES, 3)
_PRECEDENCE |= dict.fromkeys([*SLIDE_SUFFIXES, ".tif", ".tiff"], 0)
_DIRECTORY_PRECEDENCE = 2
COMMON_SUFFIXES = ("", ".svs", ".tif", ".tiff", ".ndpi", ".mrxs", ".h5")


def strip_extension(name: str) -> str:
    """Only a known extension is removed, because slide names have dots of their own."""
    stem, dot, extension = name.rpartition(".")
    return stem if dot + extension.lower() in _PRECEDENCE else name


class SlideDirectory:
    """An index of the slides in a directory and one level below it, which is gdc-client's layout."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()

    def find(self, name: str) -> str:
        """The absolute path for a path, file name or slide id; "" for an id that has no file."""
        path = Path(name.replace("\\", "/")).expanduser()
        if len(path.parts) > 1:
            return str((self.directory / path).resolve())
        found = self._paths_by_name.get(name)
        if not found:
            return str(self.directory / name) if strip_extension(name) != name else ""
        best = sorted({str(path.resolve()) for rank, path in found if rank == min(found)[0]})
        if len(best) > 1:
            choices = format_examples(Path(*Path(found).parts[-2:]) for found in best)
            raise InputError(
                f"The slide '{name}' could be any of {choices} in {self.directory}. Say which in a `path` column."
            )
        return best[0]

    @cached_property
    def _paths_by_name(self) -> dict[str, list[tuple[tuple[int, int], Path]]]:
        index = defaultdict(list)
        for depth, pattern in enumerate(("*", "*/*")):
            for path in self.directory.glob(pattern):
                precedence = _DIRECTORY_PRECEDENCE if path.is_dir() else _PRECEDENCE.get(path.suffix.lower())
                names = {path.name} if precedence in (None, _DIRECTORY_PRECEDENCE) else {path.name, path.stem}
                if precedence is not None and parse_barcode(path.name):
                    names.add(path.name.partition(".")[0])  # GDC puts a UUID after the barcode
                for name in names:
                    index[name].append(((len(_PRECEDENCE) if precedence is None else precedence, depth), path))
        return index
