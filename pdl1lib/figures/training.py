"""Learning curves."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pdl1lib.figures.maps import draw_heatmap, draw_slide
from pdl1lib.figures.style import CLASS_NAMES, PALETTE, create_panels
from pdl1lib.slides import Thumbnail, TileGrid, rasterize_values

TILE_CURVES = {
    "cross_entropy": "Cross-entropy, labelled tiles",
    "consistency": "Consistency loss",
    "validation": "Validation patient AUC",
    "spread": "SD of validation tile probabilities",
}


def plot_tile_training_curves(history: pd.DataFrame) -> Figure:
    figure, axes = create_panels(1, len(TILE_CURVES), size=(2.7, 2.6))
    for ax, (column, name) in zip(axes, TILE_CURVES.items(), strict=True):
        for fold, rows in history.groupby("fold"):
            ax.plot(rows["epoch"], rows[column], marker=".", label=f"Fold {fold}")
        ax.set(xlabel="Epoch", ylabel=name, ylim=(0, 1.02 if column == "validation" else None))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if history["fold"].nunique() > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_bag_training_curves(history: pd.DataFrame) -> Figure:
    stages = history.groupby("stage", sort=False)
    figure, axes = create_panels(1, len(stages), size=(3.6, 2.8))
    for ax, (stage, folds) in zip(axes, stages, strict=True):
        for _, rows in folds.groupby("fold"):
            lines = ax.plot(rows["epoch"], rows["train_loss"], ".--", color=PALETTE[0])
            lines += ax.plot(rows["epoch"], rows["validation_loss"], ".-", color=PALETTE[1])
        ax.set(title=stage[0].upper() + stage[1:], xlabel="Epoch", ylabel="Class-weighted loss", ylim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(lines, ["Training", "Validation"], loc="outside lower center", ncols=2)
    return figure


def plot_pseudo_labels(thumbnail: Thumbnail, grid: TileGrid, tiles: pd.DataFrame) -> Figure:
    """One slide, its tiles' `probability`, and their `target`: 1, 0 or negative for none."""
    figure, axes = create_panels(1, 3, size=(3.3, 3.2))
    draw_slide(axes[0], thumbnail)
    image = draw_heatmap(axes[1], thumbnail, rasterize_values(grid, tiles["probability"], thumbnail), "probability")
    figure.colorbar(image, ax=axes[1], label="Probability of PD-L1 high", shrink=0.7)
    targets = rasterize_values(grid, tiles["target"].where(tiles["target"] >= 0), thumbnail)
    image = draw_heatmap(axes[2], thumbnail, targets, "probability")
    handles = [
        Patch(color=image.cmap(float(label)), label=CLASS_NAMES[label]) for label in (1, 0) if (targets == label).any()
    ]
    handles.append(Patch(color="#BBBBBB", label="Unlabelled"))
    axes[2].legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3)
    for panel, title in zip(axes, ("Slide", "Teacher", "Pseudo-labels"), strict=True):
        panel.set_title(title)
    return figure
