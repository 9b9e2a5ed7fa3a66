"""Conversion between tables of events and masks of frames. A frame is vocal if its centre lies in an event."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from earmark.birds.features import FRAME_S

TIME_COLUMNS = ["onset_s", "offset_s"]
# The crossings `start` and `stop` are in steps, interpolated between the steps' centres. `peak` is the highest
# probability, and `probability` and `power` are sums over the steps.
SPAN_DTYPE = np.dtype([(name, float) for name in ("start", "stop", "step_count", "peak", "probability", "power")])


def convert_events_to_frames(events: pd.DataFrame) -> np.ndarray:
    """Return the start and stop index of the frames whose centres lie in each event, shape ``(event_count, 2)``."""
    times_s = events[TIME_COLUMNS].to_numpy(float)
    indices = (times_s / FRAME_S).astype(int)
    return indices + ((indices + 0.5) * FRAME_S < times_s)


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


def scale_events(events: pd.DataFrame, factor: float) -> pd.DataFrame:
    """Multiply the events' times by `factor`."""
    return events.assign(**(events[TIME_COLUMNS] * factor))


def find_overlaps(events: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
    """Return whether each of `events` overlaps any of `others`."""
    onsets_s, offsets_s = others.sort_values("onset_s")[TIME_COLUMNS].to_numpy(float).T
    latest_offsets_s = np.maximum.accumulate(np.r_[-np.inf, offsets_s])
    return latest_offsets_s[onsets_s.searchsorted(events.offset_s)] > events.onset_s.to_numpy()


def extract_spans(chunks: Iterable[np.ndarray], threshold: float) -> Iterator[np.ndarray]:
    """Yield the sequences of steps whose probability exceeds `threshold`, also across chunks, as `SPAN_DTYPE`.

    Each chunk has shape ``(2, step_count)``: probability and power.
    """
    pending = np.zeros((2, 1))  # from the last step that is not above the threshold
    first_index = -1
    for chunk in itertools.chain(chunks, [np.zeros((2, 1))]):
        steps = np.hstack([pending, chunk])
        last_index = np.flatnonzero(steps[0] <= threshold)[-1]
        excess = steps[0, : last_index + 1] - threshold
        # Each edge is the step before a crossing. They alternate: upwards, then downwards.
        edges = np.flatnonzero(np.diff(excess > 0))
        crossings = first_index + edges + 0.5 + excess[edges] / (excess[edges] - excess[edges + 1])
        spans = np.zeros(len(edges) // 2, SPAN_DTYPE)
        spans["start"], spans["stop"] = crossings.reshape(-1, 2).T
        spans["step_count"] = np.diff(edges)[::2]
        spans["peak"] = np.maximum.reduceat(steps[0], edges + 1)[::2]
        spans["probability"], spans["power"] = np.add.reduceat(steps, edges + 1, axis=1)[:, ::2]
        yield spans
        pending = steps[:, last_index:]
        first_index += last_index


def merge_spans(spans: np.ndarray, min_gap: float) -> np.ndarray:
    """Join the consecutive spans that are under `min_gap` steps apart."""
    first_indices = np.flatnonzero(spans["start"] - np.r_[-np.inf, spans["stop"]][:-1] >= min_gap)
    merged = spans[first_indices]
    for name in ("stop", "peak"):
        merged[name] = np.maximum.reduceat(spans[name], first_indices)
    for name in ("step_count", "probability", "power"):
        merged[name] = np.add.reduceat(spans[name], first_indices)
    return merged
