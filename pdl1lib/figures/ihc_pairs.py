"""Paired sections: how well they were registered, and how the H&E prediction compares with DAB."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdl1lib.figures.style import GREY, HIGH, LOW, PROBABILITY_COLORMAP, add_scale_bar, create_panel_grid, create_panels
from pdl1lib.slides import Thumbnail
from pdl1lib.stats import Estimate

DAB_COLORMAP = "YlOrBr"
CHECKERBOARD_SIZE = 8


def plot_registration(
    he: Thumbnail, ihc: np.ndarray, agreement: np.ndarray, misaligned: np.ndarray, title: str
) -> Figure:
    """Both sections, a checkerboard overlay, and their local agreement. All arrays share `he`'s frame."""
    square_px = math.ceil(max(ihc.shape) / CHECKERBOARD_SIZE)
    checkerboard = (np.indices(ihc.shape[:2]) // square_px).sum(axis=0) % 2 == 0
    overlay = np.where(checkerboard[..., None], he.pixels, ihc)
    images = {"H&E": he.pixels, "IHC, registered": ihc, "Overlay": overlay, "Local agreement": he.pixels}
    figure, axes = _plot_image_row(he, images, title)
    _draw_overlay(axes[3], agreement, "PuOr", (-1, 1), "Correlation of tissue patterns")
    if misaligned.any():
        axes[3].contourf(misaligned, [0.5, 1.5], colors="none", hatches=["////"])
    return figure


def plot_pair_maps(he: Thumbnail, probability: np.ndarray, dab: np.ndarray, stains: np.ndarray, title: str) -> Figure:
    """The prediction and DAB per patch, and the green and blue stain image, all in `he`'s frame."""
    images = {"H&E": he.pixels, "Predicted from H&E": he.pixels, "Measured on IHC": he.pixels}
    figure, axes = _plot_image_row(he, images | {"DAB green, haematoxylin blue": stains}, title)
    _draw_overlay(axes[1], probability, PROBABILITY_COLORMAP, (0, 1), "Probability of PD-L1 high")
    _draw_overlay(axes[2], dab, DAB_COLORMAP, (0, None), "DAB optical density")
    return figure


def plot_pair_scatter(areas: dict[str, pd.DataFrame], bands: dict[str, pd.DataFrame]) -> Figure:
    """One panel for each title: probability against dab over the matched areas, with the fitted line."""
    figure, axes = create_panel_grid(len(areas), 4, size=(2.8, 2.7))
    for panel, (title, points) in zip(axes, areas.items(), strict=True):
        band = bands[title]
        panel.fill_between(band["at"], band["low"], band["high"], color=HIGH, alpha=0.25, linewidth=0)
        panel.plot(band["at"], band["estimate"], color=HIGH)
        panel.scatter(points["dab"], points["probability"], s=9, color=LOW, linewidths=0)
        panel.set(title=title, xlabel="DAB optical density", ylabel="Predicted probability", ylim=(-0.03, 1.03))
    return figure


def plot_pair_summary(slides: pd.DataFrame, mean: Estimate, null: np.ndarray) -> Figure:
    """Each pair's r (columns pair_id, r, low, high, r_haematoxylin), and their mean against its null."""
    figure, (forest, histogram) = create_panels(1, 2, size=(4, max(3, 1.4 + 0.22 * len(slides))))
    rows, last = np.arange(len(slides)), len(slides)
    forest.axvline(0, color=GREY, linewidth=0.8)
    forest.hlines(rows, slides["low"], slides["high"], color=LOW)
    forest.plot(slides["r"], rows, "o", color=LOW, label="With DAB")
    forest.plot(slides["r_haematoxylin"], rows, "x", color="black", label="With haematoxylin (control)")
    forest.plot([mean.low, mean.high], [last, last], color=HIGH)
    forest.plot(mean.estimate, last, "D", color=HIGH)
    forest.set_yticks([*rows, last], [*slides["pair_id"], "Mean"])
    forest.set(xlim=(-1.03, 1.03), ylim=(last + 0.6, -0.6), xlabel="Pearson's r of the prediction")
    histogram.hist(null, np.linspace(-1, 1, 81), color=GREY, label="Spatial null")
    histogram.axvline(mean.estimate, color=HIGH, label="Observed mean")
    histogram.set(xlim=(-1.03, 1.03), xlabel="Mean r with DAB", ylabel="Surrogates")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _plot_image_row(he: Thumbnail, images: dict[str, np.ndarray], title: str) -> tuple[Figure, np.ndarray]:
    height, width = he.pixels.shape[:2]
    figure, axes = create_panels(1, len(images), size=(2.5, 1.15 + min(2.5 * height / width, 4)))
    for panel, (name, pixels) in zip(axes, images.items(), strict=True):
        panel.imshow(pixels)
        panel.set_title(name)
        panel.set_axis_off()
        panel.set_anchor("S")
    add_scale_bar(axes[0], he.mpp)
    figure.suptitle(title)
    return figure, axes


def _draw_overlay(axes: Axes, values: np.ndarray, colors: str, limits: tuple[float, float | None], label: str) -> None:
    image = axes.imshow(values, cmap=colors, vmin=limits[0], vmax=limits[1], interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, location="bottom", shrink=0.8, pad=0.02, panchor=False, label=label)
