"""Recordings with their labels, and their division into spans for training, validation and test."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np
import pandas as pd
import pooch

from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.io.audio import SUFFIXES, read_audio
from earmark.io.files import group_copies

MAX_BLOCK_S = 120  # bounds the memory that computing features takes
CLIP_S = 4
TIME_FRACTIONS = {"train": (0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1)}

type Span = tuple[str, float, float]  # a recording's name, and the start and stop in seconds
type FoldSpans = dict[str, list[Span]]  # the spans of each part of a fold


@dataclass(frozen=True)
class Recording:
    """A microphone, `(samples,)`, and any accelerometers, `(sensors, samples)`, at 24 kHz, with labelled events."""

    name: str
    mic: np.ndarray
    accelerometers: np.ndarray
    events: pd.DataFrame

    def __post_init__(self) -> None:
        if len(self.mic) != self.accelerometers.shape[1]:
            raise ValueError(
                f"{self.name}: the microphone has {len(self.mic)} samples "
                f"and the accelerometers have {self.accelerometers.shape[1]}"
            )

    @property
    def acc(self) -> np.ndarray:
        """The accelerometer view: the mean of the two waveforms (Sec. 4)."""
        return self.accelerometers.mean(axis=0)

    @property
    def duration_s(self) -> float:
        """The duration in seconds."""
        return len(self.mic) / SAMPLE_RATE

    def extract_span(self, start_s: float, stop_s: float) -> Self:
        """Return a span, with event times relative to its start."""
        span = slice(round(start_s * SAMPLE_RATE), round(stop_s * SAMPLE_RATE))
        events = _select_events(self.events, start_s, stop_s)
        return replace(self, mic=self.mic[span], accelerometers=self.accelerometers[:, span], events=events)


@dataclass(frozen=True)
class LazyRecording:
    """A recording that is still on disk. `events` is None if it is unlabelled."""

    name: str
    channels: list[tuple[Path, int | None]]  # the microphone's file and channel, then each accelerometer's
    duration_s: float
    events: pd.DataFrame | None

    @cached_property
    def checksums(self) -> list[str]:
        """The SHA-256 of each file, the microphone's first."""
        return [pooch.file_hash(str(path)) for path in dict.fromkeys(path for path, _ in self.channels)]

    def extract_span(self, start_s: float, stop_s: float) -> Recording:
        """Read a span, with event times relative to its start."""
        signals = [
            read_audio(path, sample_rate=SAMPLE_RATE, channel=channel, span_s=(start_s, stop_s))
            for path, channel in self.channels
        ]
        sample_count = min(map(len, signals))
        audio = np.stack([signal[:sample_count] for signal in signals])
        events = _select_events(self.events, start_s, stop_s)
        return Recording(self.name, audio[0], audio[1:], events)


def _select_events(events: pd.DataFrame | None, start_s: float, stop_s: float) -> pd.DataFrame:
    if events is None:
        return convert_frames_to_events([])
    overlaps_span = (events.offset_s >= start_s) & (events.onset_s <= stop_s)
    return events.loc[overlaps_span, ["onset_s", "offset_s"]] - start_s


def list_full_spans(recordings: Iterable[Recording | LazyRecording]) -> list[Span]:
    """Return one span for each recording that lasts a frame or more."""
    return [(recording.name, 0, recording.duration_s) for recording in recordings if recording.duration_s >= FRAME_S]


def divide_spans(spans: Iterable[Span]) -> list[Span]:
    """Divide long spans into nearly equal blocks of whole clips, so that none is too short for its noise floor."""
    blocks = []
    for name, start_s, stop_s in spans:
        duration_s = stop_s - start_s
        block_count = math.ceil(duration_s / MAX_BLOCK_S)
        starts_s = [start_s + CLIP_S * round(index * duration_s / block_count / CLIP_S) for index in range(block_count)]
        blocks += [(name, *bounds) for bounds in itertools.pairwise([*starts_s, stop_s])]
    return blocks


def split_by_recording(recordings: Sequence[Recording | LazyRecording]) -> FoldSpans:
    """Test on the last fifth of the labelled recordings, and validate on the fifth before; with under three, by time.

    Copies of a recording count as one. An unlabelled copy of a labelled recording is omitted.
    """
    labelled_groups = []
    unlabelled = []
    for copies in _group_copies(recordings):
        labelled_copies = [recording for recording in copies if recording.events is not None]
        if not labelled_copies:
            unlabelled += list_full_spans(copies)
        elif spans := list_full_spans(labelled_copies):
            labelled_groups.append(spans)
    split_groups = _split_groups_by_time if len(labelled_groups) < 3 else _split_groups_by_order
    return split_groups(labelled_groups) | {"unlabelled": unlabelled}


def _group_copies(recordings: Sequence[Recording | LazyRecording]) -> list[list[Recording | LazyRecording]]:
    """Group the recordings whose names differ only in the audio suffix, or whose microphone files are identical."""
    recording_keys = []
    for recording in recordings:
        path = PurePosixPath(recording.name.casefold())
        keys = [("name", str(path.with_suffix("") if path.suffix in SUFFIXES else path))]
        if isinstance(recording, LazyRecording):
            keys.append(("checksum", recording.checksums[0]))
        recording_keys.append(keys)
    return [[recordings[index] for index in indices] for indices in group_copies(recording_keys)]


def _split_groups_by_order(groups: list[list[Span]]) -> FoldSpans:
    holdout_count = max(1, len(groups) // 5)
    parts = {
        "train": groups[: -2 * holdout_count],
        "validation": groups[-2 * holdout_count : -holdout_count],
        "test": groups[-holdout_count:],
    }
    return {part: list(itertools.chain.from_iterable(part_groups)) for part, part_groups in parts.items()}


def _split_groups_by_time(groups: list[list[Span]]) -> FoldSpans:
    # One copy of each: copies of unequal length would be cut at different times.
    spans = [copies[0] for copies in groups]
    return {
        part: [(name, start * duration_s, stop * duration_s) for name, _, duration_s in spans]
        for part, (start, stop) in TIME_FRACTIONS.items()
    }
