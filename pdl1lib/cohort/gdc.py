"""A client for the open files of the Genomic Data Commons."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
import tenacity

from pdl1lib.errors import InputError
from pdl1lib.files import make_file_stem, replace_atomically
from pdl1lib.params.cohort import FetchConfig

PAGE_SIZE = 500
_MAX_BACKOFF_S = 120
_FIELDS = "file_id,file_name,file_size,md5sum,experimental_strategy,associated_entities.entity_submitter_id"

T = TypeVar("T")


@dataclass(frozen=True)
class GdcFile:
    id: str
    name: str
    size: int  # bytes
    md5: str
    strategy: str  # "Tissue Slide", "Diagnostic Slide", "RNA-Seq"
    entity: str  # the barcode of its aliquot or slide

    def get_destination(self, directory: Path) -> Path:
        """The file's path in gdc-client's layout."""
        return directory / make_file_stem(self.id) / make_file_stem(self.name)


class _InvalidResponseError(Exception):
    """An invalid response, after which the request is retried."""


def get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.download")


def compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class GdcClient:
    """Thread-safe. Setting `stop_event` cancels all downloads."""

    def __init__(self, settings: FetchConfig, http: httpx.Client) -> None:
        self.settings, self.http, self.stop_event = settings, http, threading.Event()

    def get_release(self) -> str:
        return self._request_json("GET", "status", None, lambda response: str(response["data_release"]))

    def list_files(self, **conditions: str) -> list[GdcFile]:
        """Every open file whose fields have these values; `__` in a name stands for a dot."""
        filters = [
            {"op": "in", "content": {"field": field.replace("__", "."), "value": [value]}}
            for field, value in (conditions | {"access": "open"}).items()
        ]
        query = {"filters": {"op": "and", "content": filters}, "fields": _FIELDS, "sort": "file_id:asc"}
        files: list[GdcFile] = []
        while True:
            page, total = self._request_json(
                "POST", "files", query | {"size": PAGE_SIZE, "from": len(files)}, _parse_files
            )
            files += page
            if len(files) >= total:
                break
        if len({file.id for file in files}) != total:
            raise InputError("The GDC's list of files changed while it was read. Run the same command again.")
        return files

    def download(self, file: GdcFile, path: Path, progress: Callable[[int], object]) -> None:
        """Fetch a file, resuming a partial download. `progress` is called with each change in its size, in bytes."""
        partial = get_partial_path(path)
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()

        def attempt() -> None:
            if partial.stat().st_size < file.size:
                self._download_remainder(file, partial, progress)
            size = partial.stat().st_size
            if size < file.size:
                raise _InvalidResponseError(f"only {size:,} of {file.size:,} bytes arrived")
            if compute_md5(partial) != file.md5:
                partial.write_bytes(b"")
                progress(-size)
                raise _InvalidResponseError("its md5 checksum is wrong")

        self._retry(file.name, attempt)
        partial.replace(path)

    def download_unlisted(self, file_id: str, path: Path, check: Callable[[Path], object]) -> None:
        """Fetch a paper's supplement. It has no listed checksum, so `check` must accept it instead."""
        content = self._retry(path.name, lambda: self._send_request("GET", f"data/{file_id}", None).content)
        with replace_atomically(path) as temporary:
            temporary.write_bytes(content)
            check(temporary)

    def _download_remainder(self, file: GdcFile, partial: Path, progress: Callable[[int], object]) -> None:
        start = partial.stat().st_size
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with self.http.stream("GET", self._build_url(f"data/{file.id}"), headers=headers) as response:
            if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                partial.write_bytes(b"")
                progress(-start)
                raise _InvalidResponseError("the server would not resume it")
            response.raise_for_status()
            resumed = response.status_code == httpx.codes.PARTIAL_CONTENT
            progress(0 if resumed else -start)
            with partial.open("ab" if resumed else "wb") as output:
                for chunk in response.iter_bytes():
                    progress(output.write(chunk))
                    if self.stop_event.is_set() or output.tell() > file.size:
                        break

    def _request_json(self, method: str, endpoint: str, query: Any, parse: Callable[[Any], T]) -> T:
        def attempt() -> T:
            response = self._send_request(method, endpoint, query)
            try:
                return parse(response.json())
            except (ValueError, LookupError, TypeError) as error:
                raise _InvalidResponseError(f"unexpected reply {response.text[:200]!r}") from error

        return self._retry(f"/{endpoint}", attempt)

    def _send_request(self, method: str, endpoint: str, query: Any) -> httpx.Response:
        return self.http.request(method, self._build_url(endpoint), json=query).raise_for_status()

    def _build_url(self, endpoint: str) -> str:
        return f"{self.settings.api.rstrip('/')}/{endpoint}"

    def _retry(self, description: str, attempt: Callable[[], T]) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            stop=tenacity.stop_after_attempt(self.settings.attempts) | tenacity.stop_when_event_set(self.stop_event),
            wait=self._compute_backoff,
            sleep=tenacity.sleep_using_event(self.stop_event),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except (httpx.HTTPError, _InvalidResponseError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise InputError(
                f"Could not get {description} from {self.settings.api}: {cause}. Check the connection and "
                "`fetch.api`, then run the same command again: downloads resume."
            ) from error

    def _compute_backoff(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        retry_after = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
        backoff = self.settings.wait_s * 2 ** (state.attempt_number - 1)
        return min(max(backoff, int(retry_after) if retry_after.isdigit() else 0), _MAX_BACKOFF_S)


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError | _InvalidResponseError)


def parse_page(response: Any) -> tuple[list[dict[str, Any]], int]:
    """The hits in one response of /files, and the total over all pages."""
    hits, pagination = response["data"]["hits"], response["data"]["pagination"]
    if not hits and pagination["from"] < pagination["total"]:
        raise _InvalidResponseError("a page of the list of files came back empty")
    return hits, int(pagination["total"])


def _parse_files(response: Any) -> tuple[list[GdcFile], int]:
    hits, total = parse_page(response)
    files = [
        GdcFile(
            hit["file_id"],
            hit["file_name"],
            int(hit["file_size"]),
            hit["md5sum"],
            hit.get("experimental_strategy", ""),
            (hit.get("associated_entities") or [{}])[0].get("entity_submitter_id", ""),
        )
        for hit in hits
    ]
    return files, total
