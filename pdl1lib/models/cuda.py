"""CUDA streams that overlap copies with compute, and a check of the driver."""

import os
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from pdl1lib.errors import Pdl1Error

STREAMS_PER_DEVICE = 3
FAST_PATH_VARIABLE = "PDL1_CUDA_FAST_PATH"


def is_fast_path_enabled() -> bool:
    """Side streams and fused cuDNN operators are opt-in, because they have run only under emulation."""
    return os.environ.get(FAST_PATH_VARIABLE) == "1"


@cache
def get_stream_pool(device_count: int, use_side_streams: bool) -> ThreadPoolExecutor:
    """Threads that each have a current device. With side streams, one copies while another computes.

    Engines share them, because cuDNN's plans are cached per thread and freed memory per stream.
    """
    indices = cycle(range(device_count))

    def initialize_thread() -> None:
        index = next(indices)
        torch.cuda.set_device(index)
        if use_side_streams:
            torch.cuda.set_stream(torch.cuda.Stream(index))

    threads_per_device = STREAMS_PER_DEVICE if use_side_streams else 1
    return ThreadPoolExecutor(threads_per_device * device_count, "pdl1-cuda", initialize_thread)


def upload_pixels(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` for use on its default stream. The fast path does not wait for the work queued there."""
    if device.type != "cuda" or not is_fast_path_enabled():
        return torch.from_numpy(pixels).to(device)
    with torch.cuda.stream(_get_copy_stream(device)):
        tiles = torch.from_numpy(pixels).to(device)
    tiles.record_stream(torch.cuda.default_stream(device))
    return tiles


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def make_memory_error(work: str) -> Pdl1Error:
    return Pdl1Error(
        f"The GPU has too little free memory for {work}. Stop other processes on it, "
        "or choose another with CUDA_VISIBLE_DEVICES."
    )


@cache
def warn_of_unusable_gpu() -> None:
    """For when torch has no CUDA device: it would take the CPU silently, even where the driver lists a GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (command := shutil.which("nvidia-smi")):
        return
    if subprocess.run([command, "-L"], capture_output=True).stdout.startswith(b"GPU "):
        warnings.warn(
            f"nvidia-smi lists a GPU that torch {torch.__version__} cannot use, so the CPU is used. Update the NVIDIA "
            "driver, or install a build of torch for your driver's CUDA version (docs/install.md).",
            stacklevel=1,
        )
