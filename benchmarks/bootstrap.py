"""The bootstrap of all metrics beside a scikit-learn loop over the same resamples."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import metrics

from pdl1lib import stats
from pdl1lib.stats.bootstrap import draw_bootstrap_weights


def time_bootstrap() -> Iterator[dict[str, Any]]:
    generator = np.random.default_rng(0)
    labels = (generator.random(1000) < 1 / 3).astype(int)
    scores = labels + generator.normal(size=1000)
    draws = [np.repeat(np.arange(1000), row.astype(int)) for row in draw_bootstrap_weights(labels)[1:]]

    started = time.perf_counter()
    ours = stats.estimate_classification_metrics(labels, scores, scores > 0.5)
    between = time.perf_counter()
    theirs = np.percentile([_all_metrics(labels[rows], scores[rows]) for rows in draws], [2.5, 97.5], axis=0)
    seconds, loop_seconds = between - started, time.perf_counter() - between

    difference = np.abs(theirs.T - [[ours[name].low, ours[name].high] for name in stats.METRICS]).max()
    yield {"seconds": seconds, "loop seconds": loop_seconds, "x loop": loop_seconds / seconds, "difference": difference}


def _all_metrics(labels: np.ndarray, scores: np.ndarray) -> list[float]:
    calls = (scores > 0.5).astype(int)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, calls)
    accuracy, mcc = metrics.accuracy_score(labels, calls), metrics.matthews_corrcoef(labels, calls)
    return [metrics.roc_auc_score(labels, scores), accuracy, recall[1], recall[0], precision[1], f1[1], mcc]
