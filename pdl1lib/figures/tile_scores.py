"""Distributions of tile scores, morphotypes and embeddings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

from pdl1lib.figures.maps import COLOR_SCALES, draw_heatmap
from pdl1lib.figures.style import CLASS_COLORS, CLASS_NAMES, GREY, MARKERS, PALETTE, create_panels

if TYPE_CHECKING:
    from pdl1lib.slides import Thumbnail

MAX_LEGEND_SITES = 7


def plot_violins(tiles: pd.DataFrame) -> Figure:
    """Columns label and value."""
    figure, (axes,) = create_panels(size=(3.4, 3.2))
    for label, values in tiles.groupby("label")["value"]:
        if values.nunique() > 1:
            body = axes.violinplot(values, [label], widths=0.8, showextrema=False)["bodies"][0]
            body.set(color=CLASS_COLORS[label], alpha=0.6)
        axes.vlines(label, *values.quantile([0.25, 0.75]), color="black", linewidth=3)
        axes.plot(label, values.median(), "o", color="white", markeredgecolor="black", markersize=5)
    axes.set_xticks([0, 1], [f"{name}\npatients" for name in CLASS_NAMES.values()])
    axes.set(ylabel=COLOR_SCALES["probability"][0], ylim=(-0.02, 1.02))
    return figure


def plot_enrichment_bars(table: pd.DataFrame) -> Figure:
    """Columns morphotype, share_high, share_low and q."""
    figure, (axes,) = create_panels(size=(5.5, 1.1 + 0.36 * len(table)))
    rows = np.arange(len(table))
    for label, column in ((1, "share_high"), (0, "share_low")):
        name = f"{CLASS_NAMES[label]} patients"
        axes.barh(rows + 0.38 * (0.5 - label), 100 * table[column], 0.38, color=CLASS_COLORS[label], label=name)
    for row, q in enumerate(table["q"]):
        axes.text(1.02, row, f"q = {q:.2g}", transform=axes.get_yaxis_transform(), va="center", size=8)
    axes.set_yticks(rows, [f"Morphotype {number}" for number in table["morphotype"]])
    axes.set(xlabel="Mean fraction of a patient's tiles (%)", ylim=(len(table) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def plot_embedding_panels(points: pd.DataFrame, method: str, value_name: str, colormap: str) -> Figure:
    """Columns x, y, label, value and site: the same points coloured by each of the last three."""
    figure, (classes, values, sites) = create_panels(1, 3, size=(3.5, 4.0))
    size = float(np.clip(3000 / len(points), 3, 22))
    _scatter_by_class(classes, points, size)
    markers = values.scatter(points["x"], points["y"], size, points["value"], cmap=colormap, vmin=0, vmax=1)
    markers.set(edgecolor=GREY, linewidth=size / 50)
    figure.colorbar(markers, values.inset_axes([0.1, -0.16, 0.8, 0.04]), orientation="horizontal", label=value_name)
    named = points.loc[points["site"] != "", "site"].value_counts().index[:MAX_LEGEND_SITES]
    if len(rest := points[~points["site"].isin(named)]):
        sites.scatter(rest["x"], rest["y"], size, "#CCCCCC", linewidth=0, label="Other or unknown")
    for site, color, marker in zip(named, PALETTE, MARKERS, strict=False):
        subset = points[points["site"] == site]
        sites.scatter(subset["x"], subset["y"], size, color, marker=marker, linewidth=0, label=site)
    for axes, title in ((classes, "True class"), (values, "Model"), (sites, "Site")):
        axes.set(title=title, xlabel=f"{method} 1", ylabel=f"{method} 2", xticks=[], yticks=[])
    for axes in (classes, sites):
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=3, markerscale=(22 / size) ** 0.5)
    return figure


def plot_embedding_insets(
    points: pd.DataFrame, insets: Sequence[tuple[str, "Thumbnail", np.ndarray]], kind: str
) -> Figure:
    """The t-SNE of slides, with the heatmaps of some (slide_id, thumbnail, heatmap) on either side."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    rows = (len(insets) + 1) // 2
    layout = figure.add_gridspec(rows, 3, width_ratios=[1, 3, 1])
    centre = figure.add_subplot(layout[:, 1])
    _scatter_by_class(centre, points, 22)
    centre.set(xlabel="t-SNE 1", xticks=[], yticks=[])
    centre.set_ylabel("t-SNE 2", loc="bottom")
    figure.legend(loc="outside upper center", ncols=2)
    points_by_slide = points.set_index("slide_id")
    sorted_by_x = sorted(insets, key=lambda inset: points_by_slide.loc[inset[0], "x"])
    for column, column_insets in ((0, sorted_by_x[:rows]), (2, sorted_by_x[rows:])):
        for row, (name, thumbnail, heatmap) in enumerate(
            sorted(column_insets, key=lambda inset: -points_by_slide.loc[inset[0], "y"])
        ):
            axes, point = figure.add_subplot(layout[row, column]), points_by_slide.loc[name]
            image = draw_heatmap(axes, thumbnail, heatmap, kind)
            axes.set_axis_on()
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color=CLASS_COLORS[point["label"]], linewidth=2)
            ends = (1 - column / 2, 0.5), (point["x"], point["y"]), axes.transAxes, centre.transData
            figure.add_artist(ConnectionPatch(*ends, color=GREY, linewidth=0.6, in_layout=False))
    figure.colorbar(image, ax=figure.axes, shrink=0.6, label=COLOR_SCALES[kind][0])
    return figure


def _scatter_by_class(axes: Axes, points: pd.DataFrame, size: float) -> None:
    for label, subset in points.groupby("label"):
        markers = axes.scatter(subset["x"], subset["y"], size, CLASS_COLORS[label], marker=MARKERS[label])
        markers.set(linewidth=0, label=CLASS_NAMES[label], alpha=0.85)
