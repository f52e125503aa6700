"""What `pdl1 fetch` keeps on disk: verified downloads, and a log of the tables that it wrote."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from pdl1lib.cohort.gdc import GdcClient, GdcFile, compute_md5, get_partial_path
from pdl1lib.cohort.locate import SlideDirectory
from pdl1lib.errors import InputError
from pdl1lib.files import check_format, fingerprint_path, read_json, replace_atomically, write_csv, write_json

FORMAT_VERSION = 1
_RESERVED_BYTES = 2**28

Destinations = dict[GdcFile, Path]


class DownloadLog:
    """The GDC release, the tables written and the downloads verified, in a JSON file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        initial: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "release": None,
            "written": [],
            "checked": {},
        }
        self.content: dict[str, Any] = read_json(path) if path.exists() else initial
        check_format(path, self.content.get("format_version"), FORMAT_VERSION)

    def check_overwrite(self, table: Path) -> None:
        if table.exists() and fingerprint_path(table) not in self.content["written"]:
            raise InputError(
                f"{table} exists, and `pdl1 fetch` did not write it or it has been edited since. "
                "Move it away, or name another file in the params."
            )

    def write_table(self, path: Path, table: pd.DataFrame) -> None:
        self.check_overwrite(path)
        with replace_atomically(path) as temporary:
            if path.suffix == ".csv":
                write_csv(temporary, table)
            elif path.suffix == ".xlsx":
                table.to_excel(temporary, index=False)
            else:
                table.to_csv(temporary, sep="\t", index=False, lineterminator="\n")
            # Recorded before the rename, so that `check_overwrite` accepts the table after a kill in between.
            self.content["written"] = sorted({*self.content["written"], fingerprint_path(temporary)})
            self.save()

    def save(self) -> None:
        write_json(self.path, self.content)


def resolve_destinations(files: list[GdcFile], directory: Path) -> Destinations:
    """Each file's existing path in `directory` or one level below, else its download destination."""
    index = SlideDirectory(directory)
    found = {file: Path(index.find(file.get_destination(directory).name)) for file in files}
    return {file: path if path.is_file() else file.get_destination(directory) for file, path in found.items()}


def count_missing_bytes(destinations: Destinations) -> int:
    return sum(_count_remaining_bytes(file, path) for file, path in destinations.items())


def check_disk_space(required_bytes: dict[Path, int]) -> None:
    """Raise InputError unless each file system has free space for the `required_bytes` of its directories."""
    disks: dict[int, Path] = {}
    totals: Counter[int] = Counter()
    for directory, size in required_bytes.items():
        existing = next(parent for parent in (directory, *directory.parents) if parent.exists())
        disks[existing.stat().st_dev] = existing
        totals[existing.stat().st_dev] += size
    for disk, size in totals.items():
        free = shutil.disk_usage(disks[disk]).free
        if size and size + _RESERVED_BYTES > free:
            raise InputError(
                f"The download needs {format_size(size + _RESERVED_BYTES)}, and {disks[disk]} has "
                f"{format_size(free)} free. Free disk space, set `slide_folder` to a larger disk, "
                "or try fewer patients with --patients."
            )


def download_files(client: GdcClient, destinations: Destinations, log: DownloadLog, description: str) -> None:
    """Download missing files and verify existing ones. One failure does not stop the other files."""
    verified, failures = log.content["checked"], []

    def download_or_verify(file: GdcFile, path: Path) -> str:
        if not path.exists():
            client.download(file, path, bar.update)
        elif verified.get(file.md5) != fingerprint_path(path) and compute_md5(path) != file.md5:
            raise InputError(f"{path} fails the GDC's md5 checksum. Delete it, and run the command again.")
        return fingerprint_path(path)

    with (
        tqdm(total=count_missing_bytes(destinations), desc=description, unit="B", unit_scale=True) as bar,
        ThreadPoolExecutor(client.settings.workers) as pool,
    ):
        futures = {pool.submit(download_or_verify, file, path): file for file, path in destinations.items()}
        try:
            for future in as_completed(futures):
                try:
                    verified[futures[future].md5] = future.result()
                except InputError as error:
                    failures.append(str(error))
        except BaseException:  # Ctrl-C or a full disk: do not wait for downloads in progress
            client.stop_event.set()
            pool.shutdown(cancel_futures=True)
            raise
    log.save()
    if failures:
        raise InputError("\n".join([f"{len(failures)} of {len(destinations)} {description} failed.", *failures[:5]]))


def format_size(size: int) -> str:
    return tqdm.format_sizeof(size, "B")


def _count_remaining_bytes(file: GdcFile, path: Path) -> int:
    partial = get_partial_path(path)
    return 0 if path.exists() else max(file.size - (partial.stat().st_size if partial.exists() else 0), 0)
