"""Scores of detected vocalizations, as sed_eval defines them; the tests compare with its counts.

The reference comes before the estimate. Only the syllable error rate depends on labels. Precision, recall and F1 are 1
where both lists are empty, and 0 where only one is.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from earmark.birds.events import TIME_COLUMNS, convert_events_to_frames, crop_events, rasterize_events, scale_events
from earmark.birds.features import FRAME_S, HOP
from earmark.birds.recordings import Recording

COLLAR_S = 0.025
FINE_COLLAR_S = 0.01
NO_EVENT = "(none)"
OFFSET_FRACTION = 0.2


@dataclass(frozen=True)
class Counts:
    """True positives, false positives and false negatives."""

    tp: int
    fp: int
    fn: int

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.tp + other.tp, self.fp + other.fp, self.fn + other.fn)

    @property
    def precision(self) -> float:
        """The fraction of estimates that are correct."""
        return self.tp / (self.tp + self.fp) if self.tp + self.fp else float(not self.fn)

    @property
    def recall(self) -> float:
        """The fraction of the reference that is detected."""
        return self.tp / (self.tp + self.fn) if self.tp + self.fn else float(not self.fp)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 2 * self.tp / (2 * self.tp + self.fp + self.fn) if self.tp + self.fp + self.fn else 1.0


@dataclass(frozen=True)
class Scores:
    """Scores by segment, by event and by frame."""

    segment_precision: float
    segment_recall: float
    segment_f1: float
    event_precision: float
    event_recall: float
    event_f1: float
    segments: Counts
    events: Counts
    frame_precision: float
    frame_recall: float
    frame_f1: float
    frames: Counts
    syllable_error_rate: float


def score_events(
    reference: pd.DataFrame,
    estimate: pd.DataFrame,
    *,
    duration_s: float,
    segment_s: float = FRAME_S,
    collar_s: float = COLLAR_S,
) -> Scores:
    """Score estimated events against reference events, by frame, by segment and by event.

    Parameters
    ----------
    reference, estimate : pandas.DataFrame
        One row for each event, with `onset_s` and `offset_s` in seconds, and optionally a `label`.
    duration_s : float
        The duration of the audio in seconds.
    segment_s : float, optional
        The segment length in seconds; one frame by default. A segment is active if any event overlaps it.
    collar_s : float, optional
        An event matches if its onset is within this many seconds, and its offset is within this many seconds or
        20% of the reference event's duration.

    Returns
    -------
    Scores
        `frame_f1`, `segment_f1` and `event_f1` from 0 to 1, the same for `precision` and `recall`, and the counts
        behind them. A frame (10.7 ms) is vocal if its centre lies in an event; frame F1 is the score of our tables.
        `syllable_error_rate` is the edit distance between the two sequences of labels, over the number of reference
        events; NaN unless both tables have labels.

    Raises
    ------
    ValueError
        If a column is missing, an event is not within the audio, or a duration is not positive.

    Examples
    --------
    >>> import pandas as pd
    >>> reference = pd.DataFrame({"onset_s": [1.0, 3.0], "offset_s": [2.0, 4.0]})
    >>> estimate = pd.DataFrame({"onset_s": [1.01], "offset_s": [2.0]})
    >>> scores = score_events(reference, estimate, duration_s=5)
    >>> scores.event_precision, scores.event_recall
    (1.0, 0.5)
    """
    segments = count_segment_matches(reference, estimate, duration_s=duration_s, segment_s=segment_s)
    events = count_event_matches(reference, estimate, collar_s=collar_s)
    frames = count_frame_matches(reference, estimate)
    scores = {
        f"{unit}_{score}": getattr(counts, score)
        for unit, counts in {"segment": segments, "event": events, "frame": frames}.items()
        for score in ("precision", "recall", "f1")
    }
    has_labels = "label" in reference and "label" in estimate
    error_rate = count_label_edits(reference, estimate) / max(len(reference), 1) if has_labels else math.nan
    return Scores(**scores, segments=segments, events=events, frames=frames, syllable_error_rate=error_rate)


def count_segment_matches(
    reference: pd.DataFrame, estimate: pd.DataFrame, *, duration_s: float, segment_s: float
) -> Counts:
    """Count matches by segment, as sed_eval does."""
    if not (0 < duration_s < math.inf and 0 < segment_s < math.inf):
        raise ValueError(f"duration_s and segment_s must be positive, not {duration_s} and {segment_s}")
    reference_spans = _convert_to_segments(_extract_times(reference, "reference", duration_s), segment_s)
    estimate_spans = _convert_to_segments(_extract_times(estimate, "estimate", duration_s), segment_s)
    return _count_overlaps(reference_spans, estimate_spans)


def _count_overlaps(reference_spans: np.ndarray, estimate_spans: np.ndarray) -> Counts:
    reference_count = _measure_union(reference_spans)
    estimate_count = _measure_union(estimate_spans)
    union_count = _measure_union(np.vstack([reference_spans, estimate_spans]))
    match_count = reference_count + estimate_count - union_count
    return Counts(tp=match_count, fp=estimate_count - match_count, fn=reference_count - match_count)


def count_event_matches(reference: pd.DataFrame, estimate: pd.DataFrame, *, collar_s: float = COLLAR_S) -> Counts:
    """Count matches by event, as sed_eval does: a maximum bipartite matching of the pairs within tolerance."""
    from scipy import sparse, spatial

    if not 0 < collar_s < math.inf:
        raise ValueError(f"collar_s must be positive, not {collar_s}")
    expected = _extract_times(reference, "reference", math.inf)
    detected = _extract_times(estimate, "estimate", math.inf)
    # sed_eval tests every pair, but only pairs with nearby onsets can match.
    onset_tree = spatial.KDTree(expected[:, :1])
    pairs = onset_tree.sparse_distance_matrix(spatial.KDTree(detected[:, :1]), 2 * collar_s, output_type="ndarray")
    rows, columns = pairs["i"], pairs["j"]
    onset_errors, offset_errors = np.abs(expected[rows] - detected[columns]).T
    offset_tolerances = np.maximum(collar_s, OFFSET_FRACTION * np.diff(expected)[rows, 0])
    is_match = (onset_errors <= collar_s) & (offset_errors <= offset_tolerances)
    match_indices = (rows[is_match], columns[is_match])
    graph = sparse.csr_array((np.ones(is_match.sum(), bool), match_indices), shape=(len(expected), len(detected)))
    match_count = int((sparse.csgraph.maximum_bipartite_matching(graph) >= 0).sum())
    return Counts(tp=match_count, fp=len(detected) - match_count, fn=len(expected) - match_count)


def _extract_times(events: pd.DataFrame, name: str, duration_s: float) -> np.ndarray:
    """Return the validated onsets and offsets, shape `(events, 2)`."""
    if not {"onset_s", "offset_s"} <= set(events):
        raise ValueError(f"The {name} must be a table with columns onset_s and offset_s")
    times = events[["onset_s", "offset_s"]].to_numpy(float)
    onsets, offsets = times.T
    is_valid = (onsets >= 0) & (onsets <= offsets) & (offsets <= duration_s + 1e-6)
    if not is_valid.all():
        index = is_valid.argmin()
        span = f"{onsets[index]} to {offsets[index]} s"
        raise ValueError(f"Row {events.index[index]} of the {name}, {span}, is not a span within the audio")
    return np.minimum(times, duration_s)


def _convert_to_segments(times: np.ndarray, segment_s: float) -> np.ndarray:
    # Rounding keeps a boundary that lies on the grid out of the next segment.
    onsets, offsets = np.round(times / segment_s, 6).T
    return np.column_stack([np.floor(onsets), np.ceil(offsets)])


def _measure_union(spans: np.ndarray) -> int:
    """Return the length of the union of intervals, shape `(spans, 2)`."""
    starts, stops = spans[spans[:, 0].argsort()].T
    max_stops = np.maximum.accumulate(np.r_[0, stops])
    return int((max_stops[1:] - np.maximum(starts, max_stops[:-1])).sum())


def count_frame_matches(reference: pd.DataFrame, estimate: pd.DataFrame) -> Counts:
    """Count matches by frame. A frame is vocal if its centre lies in an event."""
    return _count_overlaps(convert_events_to_frames(reference), convert_events_to_frames(estimate))


def count_mask_matches(expected: np.ndarray, detected: np.ndarray) -> Counts:
    """Count the matches of two masks of frames."""
    match_count = int((expected & detected).sum())
    return Counts(tp=match_count, fp=int(detected.sum()) - match_count, fn=int(expected.sum()) - match_count)


def count_label_edits(reference: pd.DataFrame, estimate: pd.DataFrame) -> int:
    """Compute the edit distance between the labels of two tables, each in the order of its onsets.

    This is Myers's (1999) algorithm, which keeps a column of the distance table as the bits of its differences.
    """
    expected, detected = (table.sort_values("onset_s").label.astype(str).tolist() for table in (reference, estimate))
    positions: dict[str, int] = defaultdict(int)
    for index, label in enumerate(expected):
        positions[label] |= 1 << index
    all_rows = (1 << len(expected)) - 1
    rises_down, falls_down = all_rows, 0
    for label in detected:
        candidates = positions[label] | falls_down
        equals_diagonal = (((candidates & rises_down) + rises_down) ^ rises_down) | candidates
        rises_across = (falls_down | ~(equals_diagonal | rises_down)) << 1 | 1
        falls_across = (rises_down & equals_diagonal) << 1
        rises_down = (falls_across | ~(equals_diagonal | rises_across)) & all_rows
        falls_down = rises_across & equals_diagonal & all_rows
    return len(detected) + rises_down.bit_count() - falls_down.bit_count()


def count_confusions(references: Sequence[pd.DataFrame], estimates: Sequence[pd.DataFrame]) -> Counter[tuple[str, str]]:
    """Count the pairs of a labelled event's label and that of the detected event at its centre, or `NO_EVENT`."""
    counts: Counter[tuple[str, str]] = Counter()
    for reference, estimate in zip(references, estimates, strict=True):
        spans = pd.IntervalIndex.from_arrays(estimate.onset_s, estimate.offset_s)
        indices = spans.get_indexer((reference.onset_s + reference.offset_s) / 2)
        counts.update(zip(reference.label, np.array([*estimate.label, NO_EVENT], object)[indices], strict=True))
        counts.update((NO_EVENT, label) for label in np.delete(estimate.label.to_numpy(), indices[indices >= 0]))
    return counts


def score_recordings(
    recordings: Sequence[Recording], estimates: Sequence[pd.DataFrame], speed_factor: float = 1
) -> dict[str, float]:
    """Pool the scores of each recording's estimated events, within its labelled spans and at its original speed.

    They are the frame scores, event F1 at a collar of 10 ms, the distance of labelled boundaries to detected ones and,
    if the estimates have labels, the syllable error rate.
    """
    frames = events = Counts(0, 0, 0)
    errors_s = []
    edit_counts = []
    for recording, slowed_estimate in zip(recordings, estimates, strict=True):
        tables = (recording.events, slowed_estimate, recording.get_labelled_spans())
        reference, estimate, spans = (scale_events(table, speed_factor) for table in tables)
        frame_count = int(len(recording.mic) * speed_factor / HOP)
        expected, detected, is_labelled = (
            rasterize_events(table, frame_count) for table in (reference, estimate, spans)
        )
        frames += count_mask_matches(expected[is_labelled], detected[is_labelled])
        events += count_event_matches(reference, estimate, collar_s=FINE_COLLAR_S)
        for column in TIME_COLUMNS:
            distances_s = np.abs(reference[column].to_numpy()[:, None] - estimate[column].to_numpy())
            errors_s += distances_s.min(axis=1, initial=recording.duration_s * speed_factor).tolist()
        if "label" in estimate:
            edit_counts += [
                count_label_edits(crop_events(reference, *span_s), crop_events(estimate, *span_s))
                for span_s in spans[TIME_COLUMNS].to_numpy()
            ]
    median_s, high_s = pd.Series(errors_s, dtype=float).quantile([0.5, 0.9])
    scores = {"precision": frames.precision, "recall": frames.recall, "f1": frames.f1, "event_f1": events.f1}
    scores |= {"median_error_ms": 1000 * median_s, "p90_error_ms": 1000 * high_s}
    if edit_counts:
        scores["syllable_error_rate"] = sum(edit_counts) / max(events.tp + events.fn, 1)
    return scores
