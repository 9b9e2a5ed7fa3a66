"""Conversion between tables of events and masks of frames. A frame is vocal if its centre lies in an event."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from earmark.birds.features import FRAME_S

TIME_COLUMNS = ["onset_s", "offset_s"]


def convert_events_to_frames(events: pd.DataFrame) -> np.ndarray:
    """Return the start and stop index of the frames whose centres lie in each event, shape ``(event_count, 2)``."""
    return np.ceil(events[TIME_COLUMNS].to_numpy(float) / FRAME_S - 0.5).astype(int)


def rasterize_spans(bounds: np.ndarray, size: int) -> np.ndarray:
    """Return a mask of `size` values that is true from each start index of `bounds` up to its stop index."""
    mask = np.zeros(size, bool)
    for start, stop in bounds.clip(0):
        mask[start:stop] = True
    return mask


def rasterize_events(events: pd.DataFrame, frame_count: int) -> np.ndarray:
    """Return a mask that is true for vocal frames."""
    return rasterize_spans(convert_events_to_frames(events), frame_count)


def crop_events(events: pd.DataFrame, start_s: float, stop_s: float) -> pd.DataFrame:
    """Return the parts of the events that lie in a span, with times relative to its start."""
    selected = events[(events.offset_s > start_s) & (events.onset_s < stop_s)]
    return selected.assign(**(selected[TIME_COLUMNS].clip(start_s, stop_s) - start_s))


def convert_frames_to_events(vocal: ArrayLike) -> pd.DataFrame:
    """Return one event for each run of vocal frames."""
    return pd.DataFrame(find_mask_spans(vocal) * FRAME_S, columns=TIME_COLUMNS)


def find_mask_spans(mask: ArrayLike) -> np.ndarray:
    """Return the start and stop index of each run of true values, shape ``(span_count, 2)``."""
    return np.flatnonzero(np.diff(np.asarray(mask, bool), prepend=False, append=False)).reshape(-1, 2)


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
