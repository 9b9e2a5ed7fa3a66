"""Figures that several of the bird notebooks draw."""

import copy
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch import Tensor, nn

from earmark.birds import features
from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S, HOP, SAMPLE_RATE
from earmark.birds.levels import LEVEL_BAND_HZ, Levels
from earmark.birds.models import SUBFRAMES
from earmark.training import count_parameters
from earmark_studies.birds.dcca.blocks import Block
from earmark_studies.birds.methods import get_palette


def draw_spectrogram(ax: Axes, db: ArrayLike, *, title: str = "", start_s: float = 0) -> None:
    """Draw `(bands, frames)` in dB, over the 40 dB above its median."""
    db = np.asarray(db)
    extent = (start_s, start_s + db.shape[1] * FRAME_S, 0, SAMPLE_RATE / 2000)
    floor = np.median(db)
    ax.imshow(db, origin="lower", aspect="auto", extent=extent, cmap="Greys", vmin=floor, vmax=floor + 40)
    ax.set(title=title, xlabel="Time (s)", ylabel="kHz")
    ax.label_outer()


def draw_levels(ax: Axes, ratio: Tensor, *, title: str = "", min_db: float = 0) -> None:
    """Draw a ``(step_count, band_count)`` ratio of powers, such as `Levels.power` over a reference, over 50 dB."""
    extent = (0, len(ratio) * FRAME_S / 2, LEVEL_BAND_HZ[0] / 1000, LEVEL_BAND_HZ[-1] / 1000)
    db = 10 * ratio.T.cpu().clamp_min(1e-12).log10().numpy()
    ax.imshow(db, origin="lower", aspect="auto", extent=extent, cmap="Greys", vmin=min_db, vmax=min_db + 50)
    ax.set(title=title, xlabel="Time (s)", ylabel="kHz")
    ax.label_outer()


def draw_crops(levels: Levels, labels: Tensor, *, title: str) -> None:
    """Draw a mixer's batch end to end, over its labels."""
    _, (top, bottom) = plt.subplots(2, sharex=True, figsize=(10, 2.8), height_ratios=(6, 1))
    draw_levels(top, (levels.power / levels.noise_floor).flatten(0, 1), title=title)
    draw_lanes(bottom, {"vocal": labels.flatten()[::SUBFRAMES] > 0.5})
    plt.show()


def draw_events(axes: Sequence[Axes], audio: np.ndarray, lanes: Mapping[str, pd.DataFrame], start_s: float = 0) -> None:
    """Draw 24 kHz audio that begins at `start_s`, over a lane of bars for each named table of events."""
    stop_s = start_s + len(audio) / SAMPLE_RATE
    db = 10 * features.compute_spectrogram(np.pad(audio, (0, -len(audio) % HOP)))
    draw_spectrogram(axes[0], db, start_s=start_s)
    visible = {name: table[(table.offset_s > start_s) & (table.onset_s < stop_s)] for name, table in lanes.items()}
    _draw_bars(axes[1], visible, (start_s, stop_s))


def draw_lanes(ax: Axes, lanes: Mapping[str, ArrayLike]) -> None:
    """Draw a lane of bars for each named array of vocal frames. Methods get their colours, and labels red."""
    frame_count = max(np.asarray(vocal).size for vocal in lanes.values())
    events = {name: convert_frames_to_events(vocal) for name, vocal in lanes.items()}
    _draw_bars(ax, events, (0, frame_count * FRAME_S))


def _draw_bars(ax: Axes, lanes: Mapping[str, pd.DataFrame], span_s: tuple[float, float]) -> None:
    palette = get_palette(lanes) | dict.fromkeys(["labels", "vocal"], "C3")
    for row, (name, events) in enumerate(lanes.items()):
        spans = list(zip(events.onset_s, events.offset_s - events.onset_s, strict=True))
        ax.broken_barh(spans, (row - 0.4, 0.8), facecolor=palette[name], linewidth=0)
    ax.set_yticks(range(len(lanes)), list(lanes))
    ax.set(ylim=(len(lanes) - 0.5, -0.5), xlim=span_s, xlabel="Time (s)")
    ax.label_outer()


def describe_layers(model: nn.Module, x: Tensor) -> pd.DataFrame:
    """List the blocks and layers that a batch of one passes through, with their output shapes and parameter counts."""
    rows = [("input", tuple(x.shape[1:]), 0)]

    def record_layer(layer: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> None:
        name = ", ".join(type(part).__name__ for part in list(layer.children()) or [layer])
        shape = (output[0] if isinstance(output, tuple) else output).shape[1:]
        rows.append((name, tuple(shape), count_parameters(layer)))

    model = copy.deepcopy(model).eval()
    for child in model.children():
        for layer in child if isinstance(child, nn.Sequential) else [child]:
            layer.register_forward_hook(record_layer)
    model(x)
    return pd.DataFrame(rows, columns=["layer", "output shape", "parameters"])


def find_example_clip(blocks: Sequence[Block]) -> Block:
    """Return a clip with many vocal frames and, if possible, many frames of movement in the accelerometers."""

    def count_example_frames(clip: Block) -> tuple[int, int]:
        vocal_count = int(clip.vocal.sum())
        movement_count = int(((clip.acc.mean(dim=0) > 1) & ~clip.vocal).sum())  # 10 dB over all bands
        return min(vocal_count, movement_count), vocal_count

    return max((clip for block in blocks for clip in block.split_clips()), key=count_example_frames)


def draw_predictions(clip: Block, probability: np.ndarray, threshold: float, *, title: str) -> None:
    """Draw both views of a clip, over a detector's probability for each frame and the labels."""
    fig, (top, middle, bottom) = plt.subplots(3, sharex=True, figsize=(9, 4.6))
    draw_spectrogram(top, 10 * clip.mic, title="Microphone")
    draw_spectrogram(middle, 10 * clip.acc, title="Accelerometers")
    times_s = (np.arange(len(probability)) + 0.5) * FRAME_S
    bottom.fill_between(times_s, clip.vocal, step="mid", color="C3", alpha=0.3, linewidth=0, label="labels")
    bottom.plot(times_s, probability, color="0.2", label="teacher")
    bottom.axhline(threshold, color="0.5", linestyle="--", linewidth=1, label="threshold")
    bottom.set(xlabel="Time (s)", ylabel="Probability")
    bottom.legend(loc="upper left", bbox_to_anchor=(1, 1))
    fig.suptitle(title)
    plt.show()


def draw_bins(drawn_bins: Mapping[str, Tensor], *, title: str) -> None:
    """Draw a histogram of the bins from which each method's sampler drew its clips."""
    bars = {"discrete": True, "multiple": "dodge", "stat": "percent", "common_norm": False, "shrink": 0.8}
    ax = sns.histplot(pd.DataFrame(drawn_bins), palette=get_palette(drawn_bins), **bars)
    ax.set(xlabel="Bin, from silent to most vocal", ylabel="Clips drawn (%)", title=title)
    plt.show()


def draw_batches(batches: Mapping[str, Tensor], *, title: str) -> None:
    """Draw a row for each named batch of `(clip_count, bands, frames)` spectrograms."""
    clip_count = len(next(iter(batches.values())))
    fig, axes = plt.subplots(len(batches), clip_count, figsize=(12, 3.6), squeeze=False)
    for row, (name, batch) in zip(axes, batches.items(), strict=True):
        for ax, spectrogram in zip(row, batch.cpu(), strict=True):
            draw_spectrogram(ax, 10 * spectrogram)
        row[0].set_ylabel(f"{name}\nkHz")
    fig.suptitle(title)
    plt.show()


def draw_encoder_curves(training: pd.DataFrame, *, title: str) -> None:
    """Draw the correlation and the probe's score of DCCA's and b-DCCA's encoders, with a line for each seed."""
    curves = training.query("network == 'encoders' and method in ['DCCA', 'b-DCCA']").eval("correlation = -loss")
    fig, (left, right) = plt.subplots(1, 2)
    style = {"x": "step", "hue": "method", "palette": get_palette(curves.method), "units": "seed", "estimator": None}
    sns.lineplot(curves, y="correlation", linewidth=1, ax=left, **style)
    sns.lineplot(curves, y="validation", linewidth=1, legend=False, ax=right, **style)
    left.set(xlabel="Step", ylabel="Total correlation in training (of 50)")
    right.set(xlabel="Step", ylabel="Probe's average precision", ylim=(0, None))
    fig.suptitle(title)
    plt.show()


def draw_embedding(clip: Block, embedding: Tensor, *, title: str) -> None:
    """Draw a clip's microphone spectrogram, its `(dimensions, frames)` embedding and its labels."""
    fig, (top, middle, bottom) = plt.subplots(3, sharex=True, figsize=(9, 4.6), height_ratios=(5, 7, 1))
    draw_spectrogram(top, 10 * clip.mic, title="Microphone")
    extent = (0, embedding.shape[1] * FRAME_S, 0.5, len(embedding) + 0.5)
    middle.imshow(embedding, origin="lower", aspect="auto", extent=extent, cmap="Greys", interpolation="nearest")
    middle.set(title="Embedding $H_1$", ylabel="Dimension")
    draw_lanes(bottom, {"labels": clip.vocal})
    fig.suptitle(title)
    plt.show()
