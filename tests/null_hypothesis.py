"""The check that a pipeline finds nothing in shuffled labels."""

from contextlib import suppress

import numpy as np

from pdl1lib.errors import CollapseError

RESULT_COUNT, MAX_SEEDS = 10, 15  # an AUC of 25 patients has a standard error of 0.13


def assert_chance_level(compute_auc):
    """`compute_auc(seed)` runs with labels shuffled by `seed`. A collapse is no result, and another seed is tried."""
    aucs = []
    for seed in range(MAX_SEEDS):
        with suppress(CollapseError):
            aucs.append(compute_auc(seed))
        if len(aucs) == RESULT_COUNT:
            break
    assert len(aucs) == RESULT_COUNT, f"only {len(aucs)} of {MAX_SEEDS} seeds gave a result"
    assert 0.4 <= np.mean(aucs) <= 0.6, f"the mean AUC is not at chance level: {aucs}"
