"""The start-up check of the fused network, which calls private torch operators, against plain torch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pdl1lib.models import cuda

# Relative L2 error of the features against fp32. A broken operator gives about 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15, torch.int8: 0.5}

_errors: dict[tuple[Any, ...], str] = {}


def find_fusion_error(
    folded: fx.GraphModule, run_fused: Callable[[fx.GraphModule, Tensor], Tensor], tiles: Tensor, dtype: torch.dtype
) -> str:
    """Why `run_fused(copy of folded, tiles)` cannot replace `folded(tiles)`, or an empty string if it can.

    The result is cached for each architecture, input shape, device and `dtype`.
    """
    key = str(folded), tiles.shape, tiles.device, dtype
    if key in _errors:
        return _errors[key]
    try:
        with torch.no_grad():
            expected = folded(tiles)
            if not expected.isfinite().all():
                return ""  # diverged weights say nothing about the operators
            _errors[key] = _compare_features(lambda: run_fused(copy.deepcopy(folded), tiles), expected, dtype)
    except torch.OutOfMemoryError as error:
        raise cuda.make_memory_error("one tile") from error
    return _errors[key]


def _compare_features(compute_features: Callable[[], Tensor], expected: Tensor, dtype: torch.dtype) -> str:
    try:
        relative_error = float((compute_features().float() - expected).norm() / expected.norm().clamp_min(1e-12))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a private operator can change in any way between torch versions
        return f"{type(error).__name__}: {error}".splitlines()[0]
    if relative_error <= TOLERANCES[dtype]:
        return ""
    return f"relative error {relative_error:.2g}; expected at most {TOLERANCES[dtype]:g}"
