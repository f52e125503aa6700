"""How well scores match labels."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdl1lib.figures.style import CLASS_COLORS, CLASS_NAMES, GREY, MARKERS, PALETTE, create_panel_grid, create_panels

METRIC_NAMES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "f1": "F1",
    "mcc": "MCC",
}
LINE_STYLES = ["-", "--", "-.", ":"]


def plot_score_strips(patients: pd.DataFrame, by: str, threshold: float | None = None) -> Figure:
    """Columns `by`, label and score."""
    splits = ["train", "val", "test"]
    groups = sorted(patients[by].unique(), key=lambda name: splits.index(name) if name in splits else 3)
    figure, (axes,) = create_panels(size=(2.4 + 1.0 * len(groups), 3.2))
    jitter = np.random.default_rng(0).uniform(-0.12, 0.12, len(patients))
    positions = patients[by].map(groups.index).to_numpy(float) + jitter + 0.4 * (patients["label"].to_numpy() - 0.5)
    for label, name in CLASS_NAMES.items():
        rows = (patients["label"] == label).to_numpy()
        axes.scatter(
            positions[rows], patients["score"][rows], 12, CLASS_COLORS[label], marker=MARKERS[label], label=name
        )
    if threshold is not None:
        axes.axhline(threshold, color=GREY, linestyle="--", linewidth=1)
    axes.set_xticks(range(len(groups)), [str(group).replace(", ", ",\n") for group in groups])
    axes.set(ylabel="Patient score", ylim=(-0.03, 1.03), xlim=(-0.6, len(groups) - 0.4))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def plot_performance(curves: pd.DataFrame, confusion: np.ndarray, auc: str, prevalence: float) -> Figure:
    """ROC, precision-recall and the confusion matrix. `curves` has curve, x and y."""
    figure, (roc, recall, matrix) = create_panels(1, 3, size=(3.2, 3.2))
    draw_roc(roc, {f"AUC {auc}": curves[curves["curve"] == "roc"]})
    roc.legend(loc="lower right")
    points = curves[curves["curve"] == "precision_recall"]
    recall.plot(points["x"], points["y"], drawstyle="steps-post")
    recall.axhline(prevalence, color=GREY, linestyle=":", linewidth=1, label="Chance")
    recall.set(xlabel="Recall (sensitivity)", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    recall.legend(loc="lower left")
    draw_confusion(matrix, confusion)
    return figure


def plot_confusion_matrices(matrices: Mapping[str, np.ndarray]) -> Figure:
    figure, axes = create_panel_grid(len(matrices), 4, size=(2.3, 2.2))
    for ax, (name, matrix) in zip(axes, matrices.items(), strict=True):
        draw_confusion(ax, matrix)
        ax.set_title(name)
    return figure


def plot_roc_panels(curves: pd.DataFrame, panel: str, line: str) -> Figure:
    """One panel for each value of the column `panel`, with a curve for each value of `line`."""
    groups = curves.groupby(panel, sort=False)
    figure, axes = create_panel_grid(len(groups), 3, size=(3.6, 3.9 + 0.18 * curves[line].nunique()))
    for ax, (title, rows) in zip(axes, groups, strict=True):
        draw_roc(
            ax,
            {f"{name} (AUC {subset['auc'].iloc[0]:.2f})": subset for name, subset in rows.groupby(line, sort=False)},
        )
        ax.set_title(str(title))
        ax.set_anchor("N")  # leaves the spare height to the legend
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17))
    return figure


def plot_forest(table: pd.DataFrame, xlabel: str, reference: float | None = None) -> Figure:
    """One interval per row, from the columns name, estimate, low and high."""
    figure, (axes,) = create_panels(size=(6.8, 0.9 + 0.27 * len(table)))
    rows = np.arange(len(table))
    axes.hlines(rows, table["low"], table["high"], color=PALETTE[0])
    axes.plot(table["estimate"], rows, "o", color=PALETTE[0], markersize=5)
    if reference is not None:
        axes.axvline(reference, color=GREY, linestyle=":", linewidth=1)
    axes.set_yticks(rows, table["name"])
    axes.set(xlabel=xlabel, ylim=(len(table) - 0.4, -0.6))
    for row, (value, low, high) in enumerate(table[["estimate", "low", "high"]].to_numpy(float)):
        text = f"{value:.2f} ({low:.2f} to {high:.2f})" if np.isfinite(value) else "not defined"
        axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", size=8)
    return figure


def plot_metric_bars(table: pd.DataFrame, series: str, metrics: Sequence[str] = tuple(METRIC_NAMES)) -> Figure:
    """Grouped bars with intervals, from the columns `series`, metric, estimate, low and high."""
    groups = table.groupby(series, sort=False)
    figure, (axes,) = create_panels(size=(max(6.5, 1.5 + len(metrics) * (0.35 + 0.14 * len(groups))), 3.5))
    width = 0.8 / len(groups)
    for index, (name, rows) in enumerate(groups):
        rows = rows.set_index("metric").loc[list(metrics)]
        positions = np.arange(len(metrics)) + (index + 0.5) * width - 0.4
        axes.bar(positions, rows["estimate"], width, label=name, color=f"C{index}")
        axes.vlines(positions, rows["low"], rows["high"], color="#444444", linewidth=0.8)
    axes.set_xticks(range(len(metrics)), [METRIC_NAMES[metric] for metric in metrics])
    axes.set(ylabel="Estimate and 95% interval", ylim=(None, 1.03))
    figure.legend(loc="outside upper center", ncols=min(4, len(groups)))
    return figure


def plot_radar(table: pd.DataFrame, panel: str, spoke: str, line: str) -> Figure:
    """For each value of `panel`, the column `estimate` by `spoke`, with a polygon for each `line`."""
    groups = table.groupby(panel, sort=False)
    figure, axes = create_panel_grid(len(groups), 2, size=(4.6, 4.8), subplot_kw={"polar": True})
    for ax, (title, rows) in zip(axes, groups, strict=True):
        spokes = list(rows[spoke].unique())
        angles = np.linspace(0, 2 * np.pi, len(spokes) + 1)
        for index, (name, subset) in enumerate(rows.groupby(line, sort=False)):
            values = subset.set_index(spoke)["estimate"].reindex([*spokes, spokes[0]])
            ax.plot(angles, values, marker=MARKERS[index % len(MARKERS)], markersize=4, linewidth=1.2, label=name)
        ax.set_xticks(angles[:-1], [METRIC_NAMES.get(name, name) for name in spokes])
        ax.set_title(title, weight="bold")
        ax.set(ylim=(min(0, rows["estimate"].min()), 1), theta_offset=np.pi / 2, theta_direction=-1)
        ax.set_rlabel_position(180 / len(spokes))
        for label, angle in zip(ax.get_xticklabels(), angles, strict=False):
            label.set_horizontalalignment(
                "center" if abs(np.sin(angle)) < 0.1 else "left" if angle < np.pi else "right"
            )
        ax.tick_params(axis="y", labelsize=7, colors=GREY)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2 * min(2, len(groups)))
    return figure


def plot_reliability(bins: pd.DataFrame) -> Figure:
    """Columns predicted, estimate, low and high."""
    figure, (axes,) = create_panels(size=(3.6, 3.6))
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    axes.vlines(bins["predicted"], bins["low"], bins["high"], color=PALETTE[0])
    axes.plot(bins["predicted"], bins["estimate"], "o-")
    axes.set(xlabel="Calibrated probability", ylabel="Fraction of patients who are PD-L1 high", aspect=1)
    return figure


def draw_roc(axes: Axes, curves: Mapping[str, pd.DataFrame]) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    for index, (name, points) in enumerate(curves.items()):
        axes.plot(points["x"], points["y"], LINE_STYLES[index % 4], color=f"C{index}", label=name)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)


def draw_confusion(axes: Axes, counts: np.ndarray) -> None:
    axes.imshow(counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(
            column,
            row,
            str(count),
            ha="center",
            va="center",
            color="w" if count > 0.6 * counts.max() else "k",
        )
    axes.set(xticks=[0, 1], yticks=[0, 1], xticklabels=["Low", "High"], yticklabels=["Low", "High"])
    axes.set(xlabel="Predicted", ylabel="True", frame_on=False)


def plot_auc_grid(table: pd.DataFrame) -> Figure:
    """The column `estimate` by name (rows) and method (columns). Blank where it is not defined."""
    grid = table.pivot(index="name", columns="method", values="estimate").astype(float)
    grid = grid.loc[table["name"].unique(), table["method"].unique()]
    figure, (axes,) = create_panels(size=(4.2 + 0.55 * grid.shape[1], 1.6 + 0.27 * len(grid)))
    image = axes.imshow(grid, cmap="PuOr", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        if np.isfinite(value):
            color = "w" if abs(value - 0.5) > 0.3 else "k"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=color)
    axes.set_xticks(range(grid.shape[1]), grid.columns, rotation=35, ha="right")
    axes.set_yticks(range(len(grid)), grid.index)
    axes.set_frame_on(False)
    figure.colorbar(image, label="AUC")
    return figure
