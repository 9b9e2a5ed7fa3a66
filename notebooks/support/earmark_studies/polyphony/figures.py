"""Figures that several of the counting notebooks draw."""

from collections.abc import Mapping

import librosa
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.typing import ColorType

from earmark.polyphony.counting import COLUMNS
from earmark.polyphony.features import DURATION_S, SAMPLE_RATE, compute_log_mel
from earmark_studies import plots
from earmark_studies.polyphony.data.mixing import Mixture, describe_mixtures
from earmark_studies.polyphony.errors import compute_confusion_matrix
from earmark_studies.polyphony.methods import get_palette, sort_methods
from earmark_studies.runs import Runs

MAX_CLASS_LANES = 12
_PALETTE = sns.color_palette("colorblind")
CATEGORY_COLOURS = {"harmonic": _PALETTE[9], "transient": _PALETTE[6], "noisy": _PALETTE[7], "unknown": _PALETTE[8]}


def convert_hz_to_height(hz: np.ndarray) -> np.ndarray:
    """Convert hertz to a fraction of a mel spectrogram's height."""
    return librosa.hz_to_mel(hz) / librosa.hz_to_mel(SAMPLE_RATE / 2)


def draw_mel_image(
    ax: Axes, image: np.ndarray, *, title: str = "", cmap: str = "magma", duration_s: float = DURATION_S
) -> None:
    """Draw an image of a mel spectrogram, with axes in seconds and kilohertz."""
    ax.imshow(image, origin="lower", aspect="auto", extent=(0, duration_s, 0, 1), cmap=cmap)
    kilohertz = np.array([0.5, 1, 2, 4, 8])
    ax.set_yticks(convert_hz_to_height(1000 * kilohertz), [f"{value:g}" for value in kilohertz])
    ax.set(title=title, xlabel="Time (s)", ylabel="Frequency (kHz)")
    ax.label_outer()


def draw_mel(ax: Axes, audio: np.ndarray, *, title: str = "", cmap: str = "magma") -> None:
    """Draw the features of 5 s of audio."""
    draw_mel_image(ax, compute_log_mel(audio).numpy(), title=title, cmap=cmap)


def draw_stems(axes: np.ndarray, mixture: Mixture, *, title: str = "Mixture", cmap: str = "magma") -> None:
    """Draw a mixture in the first of `axes`, and in the next its stems, with their power relative to it."""
    draw_mel(axes[0], mixture.render_audio(), title=title, cmap=cmap)
    stems = describe_mixtures([mixture]).itertuples()
    for ax, stem, track in zip(axes[1:], stems, mixture.render_tracks(), strict=False):
        draw_mel(ax, track, title=f"{plots.escape_math(stem.label)}, {round(stem.level_db)} dB", cmap=cmap)
    for ax in axes[1 + mixture.polyphony :]:
        ax.set_visible(False)


def draw_boxes(ax: Axes, boxes: pd.DataFrame, colours: Mapping[str, ColorType]) -> None:
    """Outline boxes, given in seconds and hertz, on a mel spectrogram."""
    for box in boxes.itertuples():
        low, high = convert_hz_to_height(np.array([box.low_hz, box.high_hz]))
        size = (box.offset_s - box.onset_s, high - low)
        ax.add_patch(Rectangle((box.onset_s, low), *size, fill=False, color=colours[box.label], linewidth=2))


def create_legend_handles(colours: Mapping[str, ColorType]) -> list[Patch]:
    """Create a legend entry for each colour of `draw_boxes`."""
    return [Patch(color=colour, label=plots.escape_math(label)) for label, colour in colours.items()]


def draw_learning_curves(runs: Runs) -> None:
    """Draw the validation loss of each classifier and task, as the mean and the range over seeds."""
    history = runs.read_table("training", "method")
    history = history[history.method.isin(history.query("task == 'explicit'").method)].eval("loss = -validation")
    fig, axes = plt.subplots(1, 2, figsize=(10, 3.2))
    style = {"hue_order": sort_methods(history.method), "palette": get_palette(history.method), "marker": "o"}
    for ax, task in zip(axes, ("explicit", "implicit"), strict=True):
        rows = history[history.task == task]
        sns.lineplot(rows, x="step", y="loss", hue="method", errorbar=("pi", 100), legend=ax is axes[1], ax=ax, **style)
        ax.set(title=f"The {task} task", xlabel="Training step", ylabel="Validation cross-entropy")
    axes[0].axhline(np.log(6), color="0.6", linestyle=":")
    sns.move_legend(axes[1], "upper left", bbox_to_anchor=(1, 1))
    fig.suptitle(f"Learning curves: {runs.caption}. Dotted: a uniform guess. Shaded: the range over seeds")
    plt.show()


def draw_confusions(panels: Mapping[str, pd.DataFrame], *, title: str) -> None:
    """Draw each set of answers as a confusion matrix above a histogram of the signed error (Figs. 4 and 8)."""
    size = (3.6 * len(panels), 5)
    fig, axes = plt.subplots(2, len(panels), figsize=size, squeeze=False, height_ratios=(3, 2))
    for (name, answers), (top, bottom) in zip(panels.items(), axes.T, strict=True):
        if answers.empty:
            top.set(title=f"{name}: no answers")
            top.set_axis_off()
            bottom.set_axis_off()
            continue
        counts = compute_confusion_matrix(answers)
        plots.draw_confusion_matrix(top, counts, title=name)
        for row, column in enumerate(counts.columns.get_indexer(counts.index)):
            top.add_patch(Rectangle((column, row), 1, 1, fill=False, edgecolor="0.2", clip_on=False))
        error = (answers.estimate - answers.truth).to_numpy()
        sns.histplot(x=error, discrete=True, stat="percent", color="0.6", ax=bottom)
        bottom.axvline(error.mean(), color="black", linestyle="--", label=f"mean {error.mean():+.2f}")
        bottom.set(xlabel="Estimate minus truth", ylabel="Answers (%)", xlim=(-6.5, 6.5), xticks=range(-6, 7, 2))
        bottom.legend(loc="upper right", handlelength=1, fontsize=8)
    fig.suptitle(title)
    plt.show()


def draw_class_bars(
    values: Mapping[str, pd.Series], category: pd.Series, *, title: str, max_value: float | None = None
) -> None:
    """Draw each measure with a bar for each class, sorted and coloured by category (Figs. 5 and 9)."""
    fig, axes = plt.subplots(1, len(values), figsize=(10, 1.2 + 0.25 * len(category)), squeeze=False)
    for ax, (name, value) in zip(axes[0], values.items(), strict=True):
        bars = pd.DataFrame({name: value, "category": category}).dropna().sort_values(name)
        is_last = ax is axes[0, -1]
        labels = bars.index.map(plots.escape_math)
        sns.barplot(bars, x=name, y=labels, hue="category", palette=CATEGORY_COLOURS, legend=is_last, ax=ax)
        ax.set(ylabel="", xlim=(0, max_value))
    sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
    fig.suptitle(title)
    plt.show()


def draw_ceilings(ceilings: pd.DataFrame, scores: pd.DataFrame, *, title: str) -> None:
    """Draw `errors.compute_ceilings` against the margin, with a line at the best mean accuracy in `scores`."""
    fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2))
    curves = ceilings.astype({"cells": str})
    style = {"x": "margin_db", "hue": "cells", "palette": "crest", "marker": "o"}
    sns.lineplot(curves, y="audible stems", ax=left, **style)
    left.legend(title="Minimum cell count")
    sns.lineplot(curves, y="ceiling", legend=False, ax=right, **style)
    accuracies = scores.groupby("method").explicit_accuracy.mean()
    right.axhline(accuracies.max(), color="black", linestyle="--", label=f"{accuracies.idxmax()}, measured")
    right.legend()
    for ax, label in ((left, "Fraction of stems that are audible"), (right, "Ceiling of the accuracy")):
        ax.set(xlabel="Margin over the other stems (dB)", ylabel=label, ylim=(0, 1.02))
    fig.suptitle(title)
    plt.show()


def draw_counts(axes: np.ndarray, table: pd.DataFrame) -> None:
    """Draw a table of `count` in two axes: the counts with their probabilities, and the most often named classes."""
    top, bottom = axes
    edges_s = [table.start_s.iloc[0], *table.end_s]
    top.pcolormesh(edges_s, np.arange(7) + 0.5, table[COLUMNS].T, cmap="Blues", vmin=0, vmax=1)
    top.stairs(table.polyphony, edges_s, baseline=None, color="C3", linewidth=2 if len(table) < 200 else 0.5)
    top.set(ylabel="Count", yticks=range(7), ylim=(-0.2, 6.5))
    named = table.explode("classes").dropna()
    labels = named.classes.value_counts().index[:MAX_CLASS_LANES]
    for lane, label in enumerate(labels):
        windows = named[named.classes == label]
        spans = zip(windows.start_s, windows.end_s - windows.start_s, strict=True)
        bottom.broken_barh(list(spans), (lane - 0.4, 0.8), color="C0", linewidth=0.5)
    bottom.set_yticks(range(len(labels)), map(plots.escape_math, labels))
    bottom.set(xlabel="Time (s)", ylim=(max(len(labels), 4) - 0.5, -0.5))
