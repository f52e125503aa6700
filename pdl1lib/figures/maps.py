"""Slide thumbnails, heatmaps and tile galleries."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdl1lib.figures.style import (
    ATTENTION_COLORMAP,
    PROBABILITY_COLORMAP,
    add_scale_bar,
    create_panel_grid,
    create_panels,
)

if TYPE_CHECKING:
    from pdl1lib.slides import Thumbnail, TileGrid

COLOR_SCALES: dict[str, tuple[str, str, float]] = {
    "probability": ("Tile probability of PD-L1 high", PROBABILITY_COLORMAP, 1),
    "attention_percentile": ("Attention percentile (not a probability)", ATTENTION_COLORMAP, 100),
}
GRID_COLOR = (0, 90, 50)
SHEET_WIDTH_INCHES, SHEET_DPI, MAX_SHEET_COLUMNS = 10.5, 180, 6


def plot_contact_sheet(slides: Sequence[tuple[str, "Thumbnail", "TileGrid"]]) -> Figure:
    """A panel for each (title, preview, grid), with its tiles outlined. Fewer slides get larger panels."""
    columns = min(math.ceil(math.sqrt(len(slides))), MAX_SHEET_COLUMNS)
    width = min(6, SHEET_WIDTH_INCHES / columns)
    font_size = 10 if columns <= 3 else 8
    line_length = int(100 * width / font_size) + 2  # a character is about font_size / 100 inches wide
    titles = [textwrap.fill(f"{title} ({len(grid):,})", line_length) for title, _, grid in slides]
    aspect = min(1.0, max(preview.pixels.shape[0] / preview.pixels.shape[1] for _, preview, _ in slides))
    height = width * aspect + max(title.count("\n") + 1 for title in titles) * font_size / 60 + 0.05
    figure, axes = create_panel_grid(len(slides), columns, size=(width, height))
    for ax, title, (_, preview, grid) in zip(axes, titles, slides, strict=True):
        zoom = SHEET_DPI * width / max(preview.pixels.shape[:2])
        image = cv2.resize(preview.pixels, None, fx=zoom, fy=zoom)
        if grid.has_coords:
            scale = zoom / preview.downsample
            _draw_tile_outlines(image, (grid.coords - preview.origin) * scale, grid.size_level0 * scale)
        ax.imshow(image)
        ax.set_title(title, size=font_size, pad=3)
        ax.set_anchor("N")
        ax.set_axis_off()
    return figure


def plot_heatmap(thumbnail: "Thumbnail", heatmap: np.ndarray, kind: str, title: str) -> Figure:
    figure, axes = create_panels(1, 2, size=(4.5, 4.5))
    draw_slide(axes[0], thumbnail)
    figure.colorbar(
        draw_heatmap(axes[1], thumbnail, heatmap, kind), ax=axes[1], label=COLOR_SCALES[kind][0], shrink=0.7
    )
    figure.suptitle(title)
    return figure


def plot_heatmap_rows(slides: Sequence[tuple[str, "Thumbnail", dict[str, np.ndarray]]]) -> Figure:
    """One column for each (title, thumbnail, maps by kind): the slide on top and its maps below."""
    kinds = list(slides[0][2])
    figure, axes = create_panels(1 + len(kinds), len(slides), size=(2.1 + 0.8 / len(slides), 2.2))
    grid = axes.reshape(1 + len(kinds), -1)
    for column, (title, thumbnail, _) in zip(grid.T, slides, strict=True):
        draw_slide(column[0], thumbnail)
        column[0].set_title(title, size=8)
    for row, kind in zip(grid[1:], kinds, strict=True):
        images = [draw_heatmap(ax, slide[1], slide[2][kind], kind) for ax, slide in zip(row, slides, strict=True)]
        figure.colorbar(images[0], ax=list(row), shrink=0.85).set_label(COLOR_SCALES[kind][0], size=7)
    for ax in axes:
        ax.set_anchor("N")  # slides differ in shape
    return figure


def plot_gallery(rows: Sequence[tuple[str, Sequence[tuple[str, np.ndarray]]]], tile_um: float | None) -> Figure:
    """Rows of (heading, [(label, pixels)]). `tile_um` draws a scale bar."""
    columns = max(len(tiles) for _, tiles in rows)
    figure, axes = create_panels(len(rows), columns, size=(1.1 + 0.5 / columns, 1.3))
    for ax in axes:
        ax.set(xticks=[], yticks=[], frame_on=False)
    for row_axes, (heading, tiles) in zip(axes.reshape(len(rows), -1), rows, strict=True):
        row_axes[0].set_ylabel(heading)
        for ax, (label, pixels) in zip(row_axes, tiles, strict=False):
            ax.imshow(pixels)
            ax.set_title(label, size=6, pad=2)
        if tile_um and tiles:
            add_scale_bar(row_axes[0], tile_um / tiles[0][1].shape[1])
    return figure


def draw_slide(axes: Axes, thumbnail: "Thumbnail") -> None:
    axes.imshow(thumbnail.pixels)
    axes.set_axis_off()
    if thumbnail.mpp and math.isfinite(thumbnail.mpp):
        add_scale_bar(axes, thumbnail.mpp)


def draw_heatmap(axes: Axes, thumbnail: "Thumbnail", heatmap: np.ndarray, kind: str) -> Any:
    draw_slide(axes, replace(thumbnail, pixels=convert_to_greyscale(thumbnail.pixels)))
    _, colors, vmax = COLOR_SCALES[kind]
    return axes.imshow(heatmap, cmap=colors, vmin=0, vmax=vmax, alpha=0.75, interpolation="nearest")


def convert_to_greyscale(pixels: np.ndarray) -> np.ndarray:
    """The background of a heatmap, on which pink tissue would look like a high probability."""
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _draw_tile_outlines(image: np.ndarray, corners: np.ndarray, tile_px: float) -> None:
    """Outline each tile, or the tiled area if `tile_px` is under 5."""
    mask = np.zeros(image.shape[:2], np.uint8)
    for box in np.hstack([corners, corners + tile_px]).round().astype(int).tolist():
        cv2.rectangle(mask, box[:2], box[2:], 1, 1 if tile_px >= 5 else cv2.FILLED)
    if tile_px < 5:
        mask[cv2.erode(mask, np.ones((3, 3), np.uint8)) > 0] = 0
    image[mask > 0] = GRID_COLOR
