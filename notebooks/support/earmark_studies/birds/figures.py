"""Figures that several of the bird notebooks draw."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch import Tensor

from earmark.birds import features
from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S, HOP, SAMPLE_RATE
from earmark.birds.levels import LEVEL_BAND_HZ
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
