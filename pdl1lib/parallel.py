"""Progress bars, prefetching in a thread, and mapping over threads or a Dask cluster."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from joblib import cpu_count
from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")


def track_progress(items: Iterable[T] | None, label: str, total: int | None = None, unit: str = "slide") -> Any:
    """A progress bar that appears after 2 s and updates every 2 s, which keeps a saved notebook small."""
    return tqdm(items, label, total, unit=unit, delay=2, mininterval=2, ncols=100, file=sys.stderr)


def prefetch_items(items: Iterable[T], depth: int = 2) -> Iterator[T]:
    """Produce up to `depth` items in a background thread while the caller works on the current one."""
    iterator, sentinel = iter(items), object()
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, iterator, sentinel) for _ in range(depth))
        while (item := pending.popleft().result()) is not sentinel:
            pending.append(pool.submit(next, iterator, sentinel))
            yield item  # type: ignore[misc]
    finally:
        pool.shutdown(cancel_futures=True)


def map_parallel(function: Callable[[T], R], items: Sequence[T], scheduler: str | None = None) -> Iterator[R]:
    """`function(item)` for each item, in order: on local threads, or on the workers of a Dask scheduler."""
    if scheduler is None:
        pool = ThreadPoolExecutor(min(cpu_count(), 8))
        try:
            yield from pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)
        return
    from pdl1lib.cluster import connect_client

    with connect_client(scheduler) as client:
        for future in [client.submit(function, item, pure=False) for item in items]:
            yield future.result()
