"""The style of every figure: colour-blind safe, and legible at a journal's page width."""

import io
import math
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

# Okabe and Ito's palette and a wine red: one colour for each method.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999", "#882255"]
MARKERS = "os^Dv<>PX"
LOW, HIGH, GREY = PALETTE[0], PALETTE[1], "#777777"
CLASS_COLORS = {0: LOW, 1: HIGH}
CLASS_NAMES = {0: "PD-L1 low", 1: "PD-L1 high"}
PROBABILITY_COLORMAP = "RdBu_r"
ATTENTION_COLORMAP = "viridis"  # never the probability's colours, so that the two cannot be confused

mpl.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=PALETTE),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.fontsize": 8,
        "legend.frameon": False,
        "pdf.fonttype": 42,
        "savefig.dpi": 200,
        "text.parse_math": False,  # ids and column names may hold dollar signs
    }
)


class InlineFigure(Figure):
    """Displays in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue(), {"width": round(100 * self.get_figwidth())}


def create_panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (3.6, 3.2), **options: Any
) -> tuple[Figure, np.ndarray]:
    """A figure and its flat array of axes. `size` is that of one panel, in inches."""
    figure = InlineFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def create_panel_grid(
    count: int, max_columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, np.ndarray]:
    """As `create_panels`, with exactly `count` axes in rows of at most `max_columns`."""
    columns = min(count, max_columns)
    figure, axes = create_panels(math.ceil(count / columns), columns, size, **options)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def add_scale_bar(axes: Axes, microns_per_unit: float) -> None:
    """Draw a bar of a round length, about a fifth as wide as the axes."""
    target = abs(np.diff(axes.get_xlim())[0]) * microns_per_unit / 4
    power = 10 ** np.floor(np.log10(target))
    microns = max(step * power for step in (1, 2, 5) if step * power <= target)
    label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    bar = AnchoredSizeBar(
        axes.transData, microns / microns_per_unit, label, "lower right", pad=0.2, fontproperties={"size": 7}
    )
    bar.size_bar.get_children()[0].set_linewidth(2)
    bar.patch.set(alpha=0.75, linewidth=0)
    axes.add_artist(bar)
