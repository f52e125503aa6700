"""Decoding in worker processes, for consumers that outrun what threads can decode under the GIL.

The workers are plain subprocesses: `multiprocessing` would import the user's script again, and cannot start from a
Dask worker. Each returns pixels through a mapped temporary file, since containers often limit /dev/shm to 64 MB.
"""

import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pdl1lib.errors import Pdl1Error
from pdl1lib.slides.source import Pixels, get_thread_count

R = TypeVar("R")

BUFFER_BYTES = 64 * 256**2 * 3  # the pixels of one job; also one tile of 2048 px
MIN_CORES, MAX_WORKERS = 4, 64
MIN_PIXELS = 256 * 256**2  # threads finish less than this sooner than the workers start


def get_worker_count(tile_count: int, tile_px: int) -> int:
    """The number of processes to decode these tiles with, or 0 where threads are faster."""
    is_worthwhile = get_thread_count() >= MIN_CORES and tile_count * tile_px**2 >= MIN_PIXELS
    return min(get_thread_count(), MAX_WORKERS) if is_worthwhile and get_job_size(tile_px) else 0


def get_job_size(tile_px: int) -> int:
    """The largest number of tiles in one call of `decode_in_worker`."""
    return BUFFER_BYTES // (3 * tile_px**2)


def decode_in_worker(decode: Callable[..., R], pixels: Pixels, rows: NDArray[np.int64], *arguments: Any) -> R:
    """Call `decode(out, *arguments)` in the next idle worker, and copy `out` to `pixels[rows]`. Thread-safe."""
    idle = _get_idle_workers(os.getpid())
    worker, reusable = idle.get(), None
    try:
        worker = worker or _Worker()
        shape = len(rows), *pixels.shape[1:]
        worker.connection.send((decode, shape, arguments))
        result = worker.connection.recv()
        pixels[rows] = np.ndarray(shape, np.uint8, worker.buffer)
        reusable = worker
    except (EOFError, ConnectionError) as error:
        raise Pdl1Error(
            "A tile decoding process was killed, most often for lack of memory. "
            "Give the job more memory or fewer cores, and run the same command again."
        ) from error
    finally:
        idle.put(reusable)
    if isinstance(result, Exception):
        raise result
    return result


class _Worker:
    """Exits when `connection` closes, and so never outlives its parent."""

    def __init__(self) -> None:
        self.connection, remote = Pipe()
        single_threaded = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1")
        with remote, tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(BUFFER_BYTES))  # a full disk is then an OSError, not a bus error
            self.buffer = mmap.mmap(file.fileno(), BUFFER_BYTES)
            descriptors = remote.fileno(), file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"from {__name__} import serve_jobs; serve_jobs{descriptors}"],
                pass_fds=descriptors,
                env=os.environ | single_threaded | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C goes to the parent alone
            )


@cache
def _get_idle_workers(process_id: int) -> LifoQueue[_Worker | None]:
    """None stands for a worker that has not been started. A forked process gets a queue of its own."""
    idle: LifoQueue[_Worker | None] = LifoQueue()
    for _ in range(min(get_thread_count(), MAX_WORKERS)):
        idle.put(None)
    return idle


def serve_jobs(connection_descriptor: int, buffer_descriptor: int) -> None:
    """The main loop of a worker."""
    connection, buffer = Connection(connection_descriptor), mmap.mmap(buffer_descriptor, BUFFER_BYTES)
    try:
        while True:
            decode, shape, arguments = connection.recv()
            try:
                result = decode(np.ndarray(shape, np.uint8, buffer), *arguments)
            except Exception as error:  # raised again in the parent
                result = error
            connection.send(result)
    except (EOFError, ConnectionError):
        return
