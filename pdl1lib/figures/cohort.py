"""Cohort figures: the flow chart, the labels and the splits."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pdl1lib.figures.style import CLASS_COLORS, CLASS_NAMES, GREY, create_panels

_CUTOFF_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def plot_flow_chart(flow: pd.DataFrame) -> Figure:
    """`flow` is `Cohort.flow`. Steps that dropped nothing are not drawn."""
    steps = flow[(flow.index == 0) | (flow.slides_dropped > 0)]
    figure, (axes,) = create_panels(size=(6.2, 0.75 * len(steps)))
    axes.set(xlim=(0, 1), ylim=(len(steps) - 0.6, -0.4))
    axes.axis("off")
    box = {"boxstyle": "round,pad=0.45", "facecolor": "#EAF3F9", "edgecolor": GREY}
    arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0}
    for row, step in enumerate(steps.itertuples()):
        title = "Input, all included" if len(steps) == 1 else {0: "Input", len(steps) - 1: "Included"}.get(row)
        text = (f"{title}: " if title else "") + _format_counts(step.slides, step.patients)
        axes.text(0.27, row, text, ha="center", va="center", bbox=box, weight="bold" if title else "normal")
        if row:
            axes.annotate("", (0.27, row - 0.2), (0.27, row - 0.8), arrowprops=arrow)
            axes.annotate("", (0.55, row - 0.52), (0.27, row - 0.52), arrowprops=arrow)
            reason = textwrap.shorten(step.step[0].upper() + step.step[1:], 60, placeholder="…")
            axes.text(
                0.56,
                row - 0.52,
                f"{reason}\n{_format_counts(step.slides_dropped, step.patients_dropped)}",
                va="center",
            )
    return figure


def plot_expression_histogram(labels: pd.DataFrame, gene: str, cutoffs: Mapping[str, float]) -> Figure:
    """Patients' `expression` by `label`, with a panel for each cancer type in `cutoffs`."""
    if len(cutoffs) > 1:  # `preparation` may have removed every patient of a type
        cutoffs = {name: cutoff for name, cutoff in cutoffs.items() if (labels.cancer_type == name).any()}
    columns = min(len(cutoffs), 3 if len(cutoffs) <= 9 else 4)
    size = (4.8, 3) if columns == 1 else (2.5, 2.2 if len(cutoffs) == columns else 1.7)
    figure, all_axes = create_panels(math.ceil(len(cutoffs) / columns), columns, size=size)
    for axes, (cancer_type, cutoff) in zip(all_axes, cutoffs.items(), strict=False):
        patients = labels if columns == 1 else labels[labels.cancer_type == cancer_type]
        _draw_histogram(axes, patients, cutoff)
        if columns > 1:
            name = textwrap.shorten(cancer_type, 30, placeholder="…")
            axes.set_title(f"{name}\n{patients.label.sum():,} of {len(patients):,} above {cutoff:.3g}", size=9)
    for axes in all_axes[len(cutoffs) :]:
        axes.axis("off")
    for axes in all_axes[::columns]:
        axes.set_ylabel("Patients")
    for axes in all_axes[len(cutoffs) - columns : len(cutoffs)]:
        axes.set_xlabel(f"{gene} expression")
    handles: list[Artist] = [
        Patch(color=CLASS_COLORS[label], label=f"{name} (n = {(labels.label == label).sum():,})")
        for label, name in CLASS_NAMES.items()
    ]
    handles.append(Line2D([], [], label="Cut-off" + f" {cutoff:.3g}" * (columns == 1), **_CUTOFF_STYLE))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, columnspacing=1)
    return figure


def _draw_histogram(axes: Axes, labels: pd.DataFrame, cutoff: float) -> None:
    """A long tail of positive values gets a logarithmic axis."""
    limits = np.array([min(labels.expression.min(), cutoff), max(labels.expression.max(), cutoff)])
    logarithmic = limits[0] > 0 and limits[1] > 8 * labels.expression.median()
    low, high, cut = np.log([*limits, cutoff]) if logarithmic else (*limits, cutoff)
    step = (high - low or 1) / np.clip(len(labels) // 4, 8, 36)
    # One edge lies on the cut-off, so that no bar holds both classes.
    edges = cut + step * np.arange(np.floor((low - cut) / step - 1e-9), np.ceil((high - cut) / step + 1e-9) + 1)
    edges = np.exp(edges + 1e-12) if logarithmic else edges + 1e-12 * step
    for label, group in labels.groupby("label"):
        axes.hist(group.expression, edges, color=CLASS_COLORS[label], edgecolor="white", lw=0.4)
    axes.axvline(cutoff, **_CUTOFF_STYLE)
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))


def plot_split_bars(counts: pd.DataFrame) -> Figure:
    """`counts` is `Splits.counts()`: a panel for each split, and in it a bar for each fold."""
    splits, folds = counts.split.unique(), counts.fold.nunique()
    figure, axes = create_panels(
        1, len(splits), size=(2.3 if len(splits) > 1 else 4, 1.2 + 0.26 * folds), sharex=True, sharey=True
    )
    titles = {"train": "Training", "val": "Validation", "test": "Test"}
    for panel, split in zip(axes, splits, strict=True):
        rows = counts[counts.split == split]
        panel.barh(rows.fold, rows.low, color=CLASS_COLORS[0], label=CLASS_NAMES[0])
        bars = panel.barh(rows.fold, rows.high, left=rows.low, color=CLASS_COLORS[1], label=CLASS_NAMES[1])
        panel.bar_label(bars, [f"{row.low} + {row.high}" for row in rows.itertuples()], padding=3, size=8)
        panel.set(title=titles[split], xlabel="Patients", xlim=(0, 1.5 * (counts.low + counts.high).max()))
    axes[0].set(ylim=(folds - 0.4, -0.6), yticks=range(folds if folds > 1 else 0), ylabel="Fold" * (folds > 1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _format_counts(slides: int, patients: int) -> str:
    return f"{slides:,} slide{'s' * (slides != 1)}, {patients:,} patient{'s' * (patients != 1)}"
