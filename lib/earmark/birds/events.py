"""Conversion between tables of events and masks of frames. A frame is vocal if its centre lies in an event."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from earmark.birds.features import FRAME_S

TIME_COLUMNS = ["onset_s", "offset_s"]


def rasterize_events(events: pd.DataFrame, frames: int) -> np.ndarray:
    """Return a Boolean mask of shape `(frames,)` that is true for vocal frames."""
    centres = (np.arange(frames) + 0.5) * FRAME_S
    vocal = np.zeros(frames, bool)
    for start, stop in np.searchsorted(centres, events[["onset_s", "offset_s"]].to_numpy(float)):
        vocal[start:stop] = True
    return vocal


def convert_frames_to_events(vocal: ArrayLike) -> pd.DataFrame:
    """Return one event for each run of vocal frames."""
    edges = np.flatnonzero(np.diff(np.asarray(vocal, bool), prepend=False, append=False))
    return pd.DataFrame(edges.reshape(-1, 2) * FRAME_S, columns=["onset_s", "offset_s"])


def extract_spans(chunks: Iterable[np.ndarray], threshold: float) -> Iterator[pd.DataFrame]:
    """Yield the sequences of steps whose probability exceeds `threshold`, also across chunks.

    Each chunk has shape ``(2, step_count)``: probability and power. Tables hold their sums, the `step_count`, the
    `peak` probability, and the crossings `start` and `stop` in steps, interpolated linearly between the steps' centres.
    """
    pending = np.zeros((2, 1))  # from the last step that is not above the threshold
    first_index = -1
    for chunk in itertools.chain(chunks, [np.zeros((2, 1))]):
        steps = np.hstack([pending, chunk])
        last = np.flatnonzero(steps[0] <= threshold)[-1]
        excess = steps[0, : last + 1] - threshold
        edges = np.flatnonzero(np.diff(excess > 0))
        crossings = first_index + edges + 0.5 + excess[edges] / (excess[edges] - excess[edges + 1])
        probability, power = np.add.reduceat(steps, edges + 1, axis=1)[:, ::2]
        peak = np.maximum.reduceat(steps[0], edges + 1)[::2]
        columns = {"start": crossings[::2], "stop": crossings[1::2], "step_count": np.diff(edges)[::2]}
        yield pd.DataFrame(columns | {"peak": peak, "probability": probability, "power": power})
        pending = steps[:, last:]
        first_index += last
