"""Figures of the tumour proportion score (TPS)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pdl1lib.figures.style import GREY, HIGH, LOW, PALETTE, add_scale_bar, create_panels

# The positive classes are one hue, darker with more positive cells.
CLASS_STYLES = {
    "TP1": ("#6B2400", "TP1: tumour, all positive"),
    "TP2": (HIGH, "TP2: half positive"),
    "TP3": ("#F6C08A", "TP3: a quarter positive"),
    "TN": (LOW, "TN: negative tumour"),
    "IP": ("#6FD6B0", "IP: positive immune cells"),
    "OT": ("#DDDDDD", "OT: other"),
}


class ClassMap(NamedTuple):
    title: str
    pixels: np.ndarray
    """The slide's thumbnail, uint8 (h, w, 3)."""
    classes: np.ndarray
    """(h, w) indices into CLASS_STYLES, NaN where there is no patch."""
    mpp: float


def plot_example_patches(examples: Mapping[str, np.ndarray], patch_um: float) -> Figure:
    """A column for each class, from its uint8 patches (n, px, px, 3)."""
    rows = max(len(pixels) for pixels in examples.values())
    figure, axes = create_panels(rows, len(examples), size=(1.2, 1.2))
    for panel in axes:
        panel.set_axis_off()
    for column, (name, pixels) in zip(axes.reshape(rows, -1).T, examples.items(), strict=True):
        column[0].set_title(name)
        for panel, patch in zip(column, pixels, strict=False):
            panel.imshow(patch, extent=(0, patch_um, patch_um, 0))
    add_scale_bar(axes[0], 1)
    return figure


def plot_learning_curves(history: pd.DataFrame) -> Figure:
    """From network, epoch, cross_entropy and validation_loss."""
    figure, axes = create_panels(1, history.network.nunique(), size=(3.6, 2.6))
    for panel, (name, rows) in zip(axes, history.groupby("network"), strict=True):
        panel.plot(rows.epoch, rows.cross_entropy, "o-", markersize=3, label="Training")
        panel.plot(rows.epoch, rows.validation_loss, "s--", markersize=3, label="Validation")
        panel.set(title=f"{name.capitalize()} network", xlabel="Epoch", ylabel="Cross-entropy", ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0].legend()
    return figure


def plot_class_maps(maps: Sequence[ClassMap]) -> Figure:
    """Each slide above its patch classes, or beside them if there is one."""
    figure, axes = create_panels(
        *((1, 2) if len(maps) == 1 else (2, len(maps))), size=(4, 4.4) if len(maps) == 1 else (3, 3.1)
    )
    colors = ListedColormap([color for color, _ in CLASS_STYLES.values()])
    for class_map, slide_axes, class_axes in zip(maps, axes[: len(maps)], axes[len(maps) :], strict=True):
        for panel in (slide_axes, class_axes):
            panel.imshow(class_map.pixels)
            panel.set_axis_off()
        class_axes.imshow(
            class_map.classes, colors, vmin=-0.5, vmax=colors.N - 0.5, alpha=0.85, interpolation="nearest"
        )
        slide_axes.set_title(class_map.title, fontsize=9)
        if np.isfinite(class_map.mpp):  # ready-cut patches have no scale
            add_scale_bar(slide_axes, class_map.mpp)
    handles = [Patch(color=color, label=label) for color, label in CLASS_STYLES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def plot_agreement_scatter(scores: pd.DataFrame, cutoffs: Sequence[float]) -> Figure:
    """Both methods against `reference`, on square-root axes, which leave room around 1%."""
    figure, axes = create_panels(1, 2, size=(3.7, 3.7))
    axes[0].vlines(scores.reference, scores.tps_low, scores.tps_high, color=GREY, linewidth=0.5, alpha=0.6)
    for review, color, marker, label in (
        (False, LOW, "o", "Not flagged"),
        (True, HIGH, "^", "Flagged for review"),
    ):
        rows = scores[scores.review == review]
        axes[0].scatter(rows.reference, rows.tps, 14, color, marker, label=label, zorder=3, clip_on=False)
    axes[0].legend(loc="lower right", frameon=True, edgecolor="none", framealpha=1)
    axes[1].scatter(scores.reference, scores.tps_macro, 14, GREY, zorder=3, clip_on=False)
    for panel, name in zip(axes, ("Dual-scale", "Macro only"), strict=True):
        _format_percent_axes(panel, cutoffs)
        panel.set(title=name, xlabel="Reference TPS (%)", ylabel="Predicted TPS (%)")
    return figure


def plot_group_tables(tables: Mapping[str, np.ndarray], groups: Sequence[str]) -> Figure:
    """Counts (3, 3) by predicted and reference group, under each title."""
    figure, axes = create_panels(1, len(tables), size=(3.5, 3.2))
    for panel, (title, table) in zip(axes, tables.items(), strict=True):
        panel.imshow(table, "Blues", vmin=0)
        for (row, column), count in np.ndenumerate(table):
            color = "white" if count > 0.6 * table.max() else "black"
            panel.text(column, row, count, ha="center", va="center", color=color)
        panel.set_xticks(range(len(groups)), groups)
        panel.set_yticks(range(len(groups)), groups)
        panel.set(title=title, xlabel="Reference", ylabel="Predicted")
    return figure


def plot_roc_curves(curves: pd.DataFrame, points: pd.DataFrame) -> Figure:
    """From cutoff, sensitivity and specificity; `points` also has auc and youden_tps."""
    figure, (panel,) = create_panels(size=(4.6, 4.2))
    panel.plot([0, 1], [0, 1], ":", color=GREY)
    for point, color, line, marker in zip(points.itertuples(), PALETTE, ("-", "--"), "os", strict=False):
        rows = curves[curves.cutoff == point.cutoff]
        panel.plot(1 - rows.specificity, rows.sensitivity, line, color=color)
        label = f"TPS ≥ {point.cutoff}%: AUC {point.auc:.2f}, Youden point at {point.youden_tps:.1f}%"
        panel.plot(1 - point.specificity, point.sensitivity, marker + line, color=color, label=label)
    panel.set(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
    panel.legend(loc="lower right", frameon=True, edgecolor="none")
    return figure


def _format_percent_axes(panel: Axes, cutoffs: Sequence[float]) -> None:
    root = (lambda value: np.sign(value) * np.sqrt(np.abs(value)), lambda value: value * np.abs(value))
    panel.set_xscale("function", functions=root)
    panel.set_yscale("function", functions=root)
    ticks = [0, 1, 5, 10, 25, 50, 75, 100]
    panel.set(xlim=(-0.1, 104), ylim=(-0.1, 104), xticks=ticks, yticks=ticks, box_aspect=1)
    panel.plot([0, 100], [0, 100], color=GREY, linewidth=0.6)
    for cutoff in cutoffs:
        panel.axvline(cutoff, color=GREY, linestyle=":", linewidth=0.8)
        panel.axhline(cutoff, color=GREY, linestyle=":", linewidth=0.8)
