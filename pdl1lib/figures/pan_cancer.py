"""Comparisons of runs. Each function takes rows of `run.results.gather_runs`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from pdl1lib.figures.style import GREY, MARKERS, PALETTE, create_panels

_DISPLAY_NAMES = {
    "frozen": "Frozen",
    "ffpe": "FFPE",
    "any": "Any preparation",
    "tertile": "Upper tertile",
    "quartile": "Upper quartile",
    "median": "Median",
    "number": "Fixed cut-off",
    "column": "Label column",
    "established": "PD-L1 is an established biomarker",
    "other": "Other cancer types",
    "": "In neither group's mean",
    "auc": "AUC",
}
# Fixed, so that a preparation, threshold or group looks the same whichever others are drawn.
_STYLE_INDICES = {
    **{"frozen": 0, "ffpe": 1, "any": 2},
    **{"tertile": 2, "quartile": 3, "median": 4, "number": 5, "column": 7},
    **{"established": 0, "other": 4, "": 7},
}


def plot_slide_counts(runs: pd.DataFrame) -> Figure:
    cohorts, kinds = _list_cohorts(runs), _list_categories(runs, "preparation")
    figure, (axes,) = create_panels(size=(5.2, 1.1 + len(cohorts) * (0.08 + 0.14 * len(kinds))))
    for kind, offset in zip(kinds, _compute_offsets(len(kinds), 0.8), strict=True):
        rows = runs[runs.preparation == kind]
        positions = rows.cohort.map(cohorts.index) + offset
        bars = axes.barh(
            positions, rows.slides, 0.8 / len(kinds), color=PALETTE[_STYLE_INDICES[kind]], label=_DISPLAY_NAMES[kind]
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, size=7)
    axes.set(xlabel="Labelled tumour slides", xlim=(0, 1.12 * runs.slides.max()))
    _format_cohort_axis(axes, runs)
    _add_legend(figure)
    return figure


def plot_auc_by_preparation(runs: pd.DataFrame, published: pd.DataFrame) -> Figure:
    """Ours with 95% intervals, and the `published` rows (cohort, auc, low, high) as hollow markers."""
    cohorts, kinds = _list_cohorts(runs), _list_categories(runs, "preparation")
    series = len(kinds) + (not published.empty)
    figure, (axes,) = create_panels(size=(5.6, 1.1 + len(cohorts) * (0.1 + 0.08 * series)))
    offsets = _compute_offsets(series, 0.75)
    for kind, offset in zip(kinds, offsets, strict=False):
        _draw_intervals(axes, runs[runs.preparation == kind], cohorts, offset, **_get_style(kind))
    if not published.empty:
        style = {"color": "black", "marker": "D", "markerfacecolor": "white"}
        _draw_intervals(axes, published, cohorts, offsets[-1], label="Published MILTS (frozen, upper tertile)", **style)
    _format_auc_axis(axes, runs)
    _format_cohort_axis(axes, runs)
    _add_legend(figure)
    return figure


def plot_auc_by_threshold(runs: pd.DataFrame) -> Figure:
    cohorts, kinds, rules = (
        _list_cohorts(runs),
        _list_categories(runs, "preparation"),
        _list_categories(runs, "threshold_rule"),
    )
    size = (3.6 if len(kinds) > 1 else 5.6, 1.3 + len(cohorts) * (0.1 + 0.08 * len(rules)))
    figure, axes = create_panels(1, len(kinds), size=size, sharey=True)
    for panel, kind in zip(axes, kinds, strict=True):
        for rule, offset in zip(rules, _compute_offsets(len(rules), 0.75), strict=True):
            rows = runs[(runs.preparation == kind) & (runs.threshold_rule == rule)]
            _draw_intervals(panel, rows, cohorts, offset, **_get_style(rule))
        panel.set_title(_DISPLAY_NAMES[kind])
        _format_auc_axis(panel, runs)
        _format_cohort_axis(panel, runs)
    _add_legend(figure)
    return figure


def plot_metric_bars(rows: pd.DataFrame, metrics: tuple[str, ...]) -> Figure:
    """A panel for each metric. `rows` has cohort, group and the metrics."""
    figure, axes = create_panels(1, len(metrics), size=(2, 1.3 + 0.21 * len(rows)), sharey=True)
    for panel, metric in zip(axes, metrics, strict=True):
        for group in _list_categories(rows, "group"):
            members = rows[rows.group == group]
            positions = members.cohort.map(_list_cohorts(rows).index)
            bars = panel.barh(
                positions, members[metric], color=PALETTE[_STYLE_INDICES[group]], label=_DISPLAY_NAMES[group]
            )
            panel.bar_label(bars, fmt="{:.2f}", padding=2, size=7)
        panel.set(xlabel=_DISPLAY_NAMES.get(metric, metric.capitalize()), xlim=(0, 1.2), xticks=[0, 0.5, 1])
        panel.spines.bottom.set_bounds(0, 1)
        _format_cohort_axis(panel, rows)
    _add_legend(figure)
    return figure


def plot_auc_against_expression(runs: pd.DataFrame) -> Figure:
    """A point for each cohort, and each group's spread along both axes as box plots."""
    shape = {"width_ratios": (8, 1), "height_ratios": (1, 8), "sharex": "col", "sharey": "row"}
    figure, (top, corner, main, right) = create_panels(2, 2, size=(3.1, 2.6), **shape)
    for position, group in enumerate(_list_categories(runs, "group")):
        rows, style = runs[runs.group == group], _get_style(group)
        main.plot(rows.median_expression, rows.auc, linestyle="", **style)
        box = {
            "positions": [position],
            "widths": 0.6,
            "whis": (0, 100),
            "patch_artist": True,
            "manage_ticks": False,
        }
        box |= {"boxprops": {"facecolor": style["color"]}, "medianprops": {"color": "black"}}
        top.boxplot(rows.median_expression, orientation="horizontal", **box)
        right.boxplot(rows.auc, **box)
    for margin in (top, corner, right):
        margin.axis("off")
    main.set(xlabel="Median expression of the cohort", ylabel="AUC")
    main.margins(0.12)
    _add_legend(figure)
    _annotate_points(main, runs)
    return figure


def _annotate_points(axes: Axes, runs: pd.DataFrame) -> None:
    """Label each point at the anchor with the fewest overlaps."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    points = list(zip(runs.median_expression, runs.auc, strict=True))
    occupied = [Bbox([[x - 5, y - 5], [x + 5, y + 5]]) for x, y in axes.transData.transform(points)]
    anchors: list[dict[str, Any]] = [
        {"xytext": (x, y), "ha": ha, "va": va}
        for y, va in ((0, "center"), (4, "bottom"), (-4, "top"))
        for x, ha in ((5, "left"), (-5, "right"), (0, "center"))
    ]
    for name, point in zip(runs.cohort, points, strict=True):
        texts = [axes.annotate(name, point, textcoords="offset points", size=7, **anchor) for anchor in anchors]
        best = min(texts, key=lambda text: text.get_window_extent().count_overlaps(occupied))
        occupied.append(best.get_window_extent())
        for text in texts:
            if text is not best:
                text.remove()


def _draw_intervals(axes: Axes, rows: pd.DataFrame, cohorts: list[str], offset: float, **style: Any) -> None:
    positions = [cohorts.index(cohort) + offset for cohort in rows.cohort]
    axes.hlines(positions, rows.low, rows.high, color=style["color"], linewidth=1)
    axes.plot(rows.auc, positions, linestyle="", markersize=4, **style)


def _format_auc_axis(axes: Axes, runs: pd.DataFrame) -> None:
    axes.axvline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set(xlabel="AUC with 95% interval", xlim=(min(0.4, runs.low.min() - 0.02), 1.01))


def _format_cohort_axis(axes: Axes, runs: pd.DataFrame) -> None:
    cohorts = _list_cohorts(runs)
    axes.set_yticks(range(len(cohorts)), cohorts)
    axes.set_ylim(len(cohorts) - 0.4, -0.6)
    for position in range(1, len(cohorts), 2):
        axes.axhspan(position - 0.5, position + 0.5, color="#F2F2F2", linewidth=0, zorder=0)
    groups = runs.groupby("cohort", sort=False).group.first().to_numpy()
    for position in np.flatnonzero(groups[1:] != groups[:-1]).tolist():
        axes.axhline(position + 0.5, color=GREY, linewidth=0.8)


def _add_legend(figure: Figure) -> None:
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if list(handles) != [_DISPLAY_NAMES[""]]:
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=3)


def _get_style(kind: str) -> dict[str, Any]:
    return {
        "color": PALETTE[_STYLE_INDICES[kind]],
        "marker": MARKERS[_STYLE_INDICES[kind]],
        "label": _DISPLAY_NAMES[kind],
    }


def _list_cohorts(runs: pd.DataFrame) -> list[str]:
    return list(runs.cohort.unique())


def _list_categories(runs: pd.DataFrame, column: str) -> list[str]:
    return [kind for kind in _STYLE_INDICES if kind in set(runs[column])]


def _compute_offsets(count: int, span: float) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * span / count
