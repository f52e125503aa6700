"""The model's score against immune and clinical features."""

import re
import textwrap

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pdl1lib.figures.style import GREY, PALETTE, create_panels

_CORRELATION_COLORMAP = "PuOr_r"  # not the probability's colours
_FEATURE_SET_NAMES = {"deep": "Deep features", "clinical": "Clinical features", "both": "Both"}
_FEATURE_SET_COLORS = dict(zip(_FEATURE_SET_NAMES, (PALETTE[0], PALETTE[4], PALETTE[2]), strict=True))
MAX_FEATURES = 40


def plot_correlation_heatmap(table: pd.DataFrame, by: str) -> Figure:
    """Rows of `compute_spearman_table`, with a column of the map for each value of `by`.

    Bold is p < 0.05 and a star is q < 0.05. Features known in under a quarter of the columns are not
    drawn, and of many features only those with the smallest p.
    """
    p_summary = table.groupby("feature").p.agg(["count", "min"])
    shown = p_summary["min"][4 * p_summary["count"] >= p_summary["count"].max()].nsmallest(MAX_FEATURES).index
    features = [feature for feature in table.feature.unique() if feature in shown]
    columns = list(table[by].unique())
    rho, p, q, n = (
        table.pivot(index="feature", columns=by, values=name).reindex(index=features, columns=columns)
        for name in ("rho", "p", "q", "n")
    )
    is_wide = len(columns) <= 3
    names = [_format_feature_name(name) + (f" (n = {n.loc[name].max():.0f})" if is_wide else "") for name in features]
    size = (1.2 + 0.062 * max(map(len, names)) + (0.95 if is_wide else 0.42) * len(columns), 1.3 + 0.22 * len(features))
    figure, (axes,) = create_panels(size=size)
    image = axes.imshow(rho.to_numpy(float), cmap=_CORRELATION_COLORMAP, vmin=-1, vmax=1, aspect="auto")
    axes.set_facecolor("#CCCCCC")
    for (row, column), value in np.ndenumerate(rho.to_numpy(float)):
        if np.isfinite(value):
            axes.text(
                column,
                row,
                f"{round(value, 2) + 0:.2f}".replace("-", "−") + "*" * bool(q.iat[row, column] < 0.05),
                ha="center",
                va="center",
                size=8 if is_wide else 6.5,
                color="white" if abs(value) > 0.6 else "black",
                weight="bold" if p.iat[row, column] < 0.05 else "normal",
            )
    axes.set_yticks(range(len(features)), names, size=8)
    headers = [textwrap.fill(column, 12) for column in columns] if is_wide else columns
    axes.set_xticks(range(len(columns)), headers, size=8, rotation=0 if is_wide else 90)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(
        image,
        label="Spearman's ρ",
        shrink=min(1, 10 / len(features)),
        aspect=14,
        fraction=0.3 / len(columns),
        ticks=[-1, 0, 1],
    )
    return figure


def plot_feature_set_aucs(table: pd.DataFrame) -> Figure:
    """`table` has features ("deep", "clinical", "both"), auc, low, high."""
    figure, (axes,) = create_panels(size=(5, 1.9))
    for position, row in enumerate(table.itertuples()):
        axes.hlines(position, row.low, row.high, color=_FEATURE_SET_COLORS[row.features])
        axes.plot(row.auc, position, "o", color=_FEATURE_SET_COLORS[row.features])
        text = f"{row.auc:.2f} ({row.low:.2f} to {row.high:.2f})"
        axes.text(1.02, position, text, va="center", size=8, transform=axes.get_yaxis_transform())
    axes.axvline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set_yticks(range(len(table)), table.features.map(_FEATURE_SET_NAMES))
    axes.set(xlim=(min(0.4, table.low.min() - 0.03), 1.02), ylim=(len(table) - 0.5, -0.5))
    axes.set_xlabel("AUC of XGBoost on held-out patients")
    return figure


def plot_shap_bars(top: pd.DataFrame, fractions: pd.DataFrame) -> Figure:
    """`top` has feature, kind and mean_abs_shap. `fractions` has each fold's (index) fraction for each kind."""
    figure, (left, right) = create_panels(1, 2, size=(3.9, 3.2), width_ratios=(3, 2))
    left.barh(range(len(top)), top.mean_abs_shap, color=list(top.kind.map(_FEATURE_SET_COLORS)))
    left.set_yticks(range(len(top)), top.feature.map(_format_feature_name), size=8)
    left.invert_yaxis()
    left.set(xlabel="Mean |SHAP value| (log-odds)", title="Top features" + " in fold 0" * (len(fractions) > 1))
    right.bar(fractions.index, fractions.deep, color=_FEATURE_SET_COLORS["deep"])
    right.bar(fractions.index, fractions.clinical, bottom=fractions.deep, color=_FEATURE_SET_COLORS["clinical"])
    right.set(ylabel="Fraction of total |SHAP|", ylim=(0, 1), title="All features")
    right.set(
        **{"xticks": fractions.index, "xlabel": "Fold"} if len(fractions) > 1 else {"xticks": [], "xlim": (-1, 1)}
    )
    handles = [Patch(color=_FEATURE_SET_COLORS[kind], label=_FEATURE_SET_NAMES[kind]) for kind in ("deep", "clinical")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return figure


def _format_feature_name(name: str) -> str:
    """Replace underscores and R's dots with spaces, and truncate to 64 characters."""
    text = " ".join(re.sub(r"_|\.(?!\d)", " ", name).split())
    return text if len(text) <= 64 else f"{text[:63]}…"
