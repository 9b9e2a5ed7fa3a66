"""The one figure style, and the few kinds of figure that both studies draw."""

import itertools
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

_BLUE = sns.color_palette("colorblind")[0]


def use_style() -> None:
    """Set the style of figures and tables."""
    figure = {"figure.dpi": 80, "figure.figsize": (9, 3.2), "figure.constrained_layout.use": True}
    axes = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    sns.set_theme("notebook", "ticks", "colorblind", font_scale=0.9, rc=figure | axes)
    pd.set_option("display.max_colwidth", None, "display.width", 160, "display.max_columns", 30)


def escape_math(text: str) -> str:
    """Escape a user's text, so that Matplotlib does not parse it as mathtext."""
    return text.replace("$", r"\$")


def draw_diagram(*chains: Sequence[str]) -> None:
    """Draw a flow chart with a row for each chain of boxes. Chains meet at boxes with the same text."""
    positions: dict[str, list[tuple[int, int]]] = {}
    for row, chain in enumerate(chains):
        for column, text in enumerate(chain):
            positions.setdefault(text, []).append((column, -row))
    column_count = max(map(len, chains))
    _, ax = plt.subplots(figsize=(1.9 * column_count, 0.85 * len(chains)))
    ax.set(xlim=(-0.5, column_count - 0.5), ylim=(0.5 - len(chains), 0.5))
    ax.set_axis_off()
    style = {"boxstyle": "round,pad=0.4", "facecolor": "#e8f1f8", "edgecolor": _BLUE}
    boxes = {}
    for text, coordinates in positions.items():
        x = max(column for column, _ in coordinates)
        y = float(np.mean([row for _, row in coordinates]))
        boxes[text] = ax.text(x, y, text, ha="center", va="center", size=9, bbox=style)
    for start, end in dict.fromkeys(pair for chain in chains for pair in itertools.pairwise(chain)):
        arrow = {"arrowstyle": "->", "color": "0.3", "shrinkA": 5, "shrinkB": 5}
        ax.annotate("", (0, 0.5), (1, 0.5), xycoords=boxes[end], textcoords=boxes[start], arrowprops=arrow)
    plt.show()


def draw_confusion_matrix(ax: Axes, counts: pd.DataFrame, *, title: str) -> None:
    """Draw counts, with the truth down and the estimate across, as percentages of each row."""
    percentages = 100 * counts.div(counts.sum(axis=1), axis=0)
    sns.heatmap(
        percentages,
        ax=ax,
        annot=True,
        fmt=".0f",
        cmap="Blues",
        vmin=0,
        vmax=100,
        cbar=False,
        annot_kws={"size": 9},
    )
    ax.set(title=title, xlabel="Estimate (% of row)", ylabel="Truth")
    ax.tick_params(axis="y", rotation=0)
