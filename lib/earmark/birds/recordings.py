"""Recordings with their labels, and their division into spans for training, validation and test."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np
import pandas as pd
import soxr

from earmark.birds.events import TIME_COLUMNS, convert_frames_to_events, crop_events, scale_events
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.io.audio import SUFFIXES, open_audio, read_audio
from earmark.io.files import compute_file_checksum, group_copies

MAX_BLOCK_S = 120  # bounds the memory that computing features takes
CLIP_S = 4
TIME_FRACTIONS = {"train": (0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1)}
HELD_OUT_FRACTION = 0.25  # of the events, where files cannot be held out
SPEED_FACTOR_LIMITS = (0.01, 100)
SONG_PITCH_HZ = (900, 9000)  # sounds whose median pitch lies outside are moved to `HIGH_` or `LOW_TARGET_HZ`
HIGH_TARGET_HZ = 6500
LOW_TARGET_HZ = 2000
MAX_PITCH_EVENTS = 60

type Span = tuple[str, float, float]  # a recording's name, and the start and stop in seconds
type FoldSpans = dict[str, list[Span]]  # the spans of each part of a fold
type AnyRecording = Recording | LazyRecording


@dataclass(frozen=True)
class Recording:
    """Audio at 24 kHz, with its labelled events.

    Parameters
    ----------
    name : str
        A name that no other recording of the dataset has.
    mic : ndarray, shape (sample_count,)
        The microphone.
    accelerometers : ndarray, shape (sensor_count, sample_count), optional
        Sensors on the birds, in step with the microphone.
    events : pandas.DataFrame, optional
        `onset_s`, `offset_s` and any `label`. Without it, the recording is unlabelled.
    labelled_spans : pandas.DataFrame, optional
        `onset_s` and `offset_s` of the spans in which every event is labelled; by default the whole recording.

    Raises
    ------
    ValueError
        If the microphone and the accelerometers differ in length.

    Examples
    --------
    >>> events = pd.DataFrame({"onset_s": [1.0], "offset_s": [1.2]})
    >>> Recording("cage", np.zeros(48_000), events=events).duration_s
    2.0
    """

    name: str
    mic: np.ndarray
    accelerometers: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    events: pd.DataFrame = None
    labelled_spans: pd.DataFrame = None

    def __post_init__(self) -> None:
        if not len(self.accelerometers):
            object.__setattr__(self, "accelerometers", np.zeros((0, len(self.mic)), np.float32))
        if self.mic.ndim != 1 or self.accelerometers.shape[1:] != self.mic.shape:
            raise ValueError(
                f"{self.name}: mic must have shape (samples,) and accelerometers (sensors, samples), "
                f"not {self.mic.shape} and {self.accelerometers.shape}"
            )

    @property
    def acc(self) -> np.ndarray:
        """The accelerometer view: the mean of the two waveforms (Sec. 4)."""
        return self.accelerometers.mean(axis=0)

    @property
    def duration_s(self) -> float:
        """The duration in seconds."""
        return len(self.mic) / SAMPLE_RATE

    @cached_property
    def checksums(self) -> list[str]:
        """The SHA-256 of the microphone's samples, and that of the accelerometers'."""
        return [hashlib.sha256(audio.tobytes()).hexdigest() for audio in (self.mic, self.accelerometers)]

    @property
    def sensor_count(self) -> int:
        """The number of accelerometers."""
        return len(self.accelerometers)

    def read_mic(self, start_s: float, stop_s: float) -> tuple[np.ndarray, float]:
        """Return a span of the microphone with its sample rate."""
        return self.mic[round(start_s * SAMPLE_RATE) : round(stop_s * SAMPLE_RATE)], SAMPLE_RATE

    def change_speed(self, factor: float) -> Self:
        """Return the recording as it plays at `factor` times its speed."""
        if factor == 1:
            return self
        audio = soxr.resample(np.vstack([self.mic, self.accelerometers]).T, factor * SAMPLE_RATE, SAMPLE_RATE).T
        tables = {name: getattr(self, name) for name in ("events", "labelled_spans")}
        scaled = {name: scale_events(table, 1 / factor) for name, table in tables.items() if table is not None}
        return replace(self, mic=audio[0], accelerometers=audio[1:], **scaled)

    def crop(self, start_s: float, stop_s: float) -> Self:
        """Return a span of a labelled recording."""
        return self.extract_span(start_s, stop_s)

    def get_labelled_spans(self) -> pd.DataFrame:
        """Return `labelled_spans`, or the span of the whole recording."""
        whole_span = pd.DataFrame([(0.0, self.duration_s)], columns=TIME_COLUMNS)
        return whole_span if self.labelled_spans is None else self.labelled_spans

    def extract_span(self, start_s: float, stop_s: float) -> Self:
        """Return a span, whose times count from its start. An unlabelled recording gives an empty table of events."""
        samples = slice(round(start_s * SAMPLE_RATE), round(stop_s * SAMPLE_RATE))
        return replace(
            self,
            mic=self.mic[samples],
            accelerometers=self.accelerometers[:, samples],
            events=_crop_optional_events(self.events, start_s, stop_s),
            labelled_spans=crop_events(self.get_labelled_spans(), start_s, stop_s),
        )


@dataclass(frozen=True)
class LazyRecording:
    """A recording that is still on disk. `events` is None if it is unlabelled."""

    name: str
    channels: list[tuple[Path, int | None]]  # the microphone's file and channel, then each accelerometer's
    duration_s: float
    events: pd.DataFrame
    ignored_events: pd.DataFrame = None  # annotated, but not as vocalizations
    start_s: float = 0  # in its files
    speed_factor: float = 1  # its other times are at this speed

    @property
    def sensor_count(self) -> int:
        """The number of accelerometers."""
        return len(self.channels) - 1

    def read_mic(self, start_s: float, stop_s: float) -> tuple[np.ndarray, float]:
        """Read a span of the microphone at its file's sample rate, and return that rate too."""
        path, channel = self.channels[0]
        rate = open_audio(path).rate
        return read_audio(path, sample_rate=rate, channel=channel, span_s=self._locate(start_s, stop_s)), rate

    def change_speed(self, factor: float) -> Self:
        """Return the recording as it plays at `factor` times its speed."""
        tables = {name: getattr(self, name) for name in ("events", "ignored_events")}
        scaled = {name: scale_events(table, 1 / factor) for name, table in tables.items() if table is not None}
        return replace(self, duration_s=self.duration_s / factor, speed_factor=self.speed_factor * factor, **scaled)

    def crop(self, start_s: float, stop_s: float) -> Self:
        """Return a span of a labelled recording, without reading it."""
        events = crop_events(self.events, start_s, stop_s)
        file_start_s, _ = self._locate(start_s, stop_s)
        return replace(self, start_s=file_start_s, duration_s=stop_s - start_s, events=events, ignored_events=None)

    @cached_property
    def checksums(self) -> list[str]:
        """The SHA-256 of each file, the microphone's first."""
        return [compute_file_checksum(path) for path in dict.fromkeys(path for path, _ in self.channels)]

    def extract_span(self, start_s: float, stop_s: float) -> Recording:
        """Read a span, whose times count from its start."""
        signals = [
            read_audio(
                path, sample_rate=SAMPLE_RATE / self.speed_factor, channel=channel, span_s=self._locate(start_s, stop_s)
            )
            for path, channel in self.channels
        ]
        sample_count = min(map(len, signals))
        audio = np.stack([signal[:sample_count] for signal in signals])
        return Recording(self.name, audio[0], audio[1:], _crop_optional_events(self.events, start_s, stop_s))

    def _locate(self, start_s: float, stop_s: float) -> tuple[float, float]:
        return self.start_s + start_s * self.speed_factor, self.start_s + stop_s * self.speed_factor


def check_speed_factor(speed_factor: float | None) -> None:
    """Raise `ValueError` unless `speed_factor` is None or within its limits."""
    low, high = SPEED_FACTOR_LIMITS
    if speed_factor is not None and not low <= speed_factor <= high:
        raise ValueError(f"speed_factor must be from {low} to {high}, not {speed_factor!r}")


def select_speed_factor(recordings: Sequence[AnyRecording]) -> float | None:
    """Return the speed that moves the labelled events into the detector's band; None if there are no events."""
    labelled = [recording for recording in recordings if recording.events is not None]
    events = [
        (recording, onset_s, offset_s)
        for recording in labelled
        for onset_s, offset_s in recording.events[TIME_COLUMNS].to_numpy()
    ]
    pitches_hz = pd.Series([_measure_pitch(*event) for event in events[:: 1 + len(events) // MAX_PITCH_EVENTS]])
    if pitches_hz.isna().all():
        return None
    pitch_hz = pitches_hz.median()
    if SONG_PITCH_HZ[0] <= pitch_hz <= SONG_PITCH_HZ[1]:
        return 1
    factor = (HIGH_TARGET_HZ if pitch_hz > SONG_PITCH_HZ[1] else LOW_TARGET_HZ) / pitch_hz
    return float(f"{np.clip(factor, *SPEED_FACTOR_LIMITS):.1g}")


def _measure_pitch(recording: AnyRecording, onset_s: float, offset_s: float) -> float:
    """Return the strongest frequency of an event, among those that rise over the second around it; or NaN."""
    from scipy import signal

    start_s = max(onset_s - 0.5, 0)
    audio, rate = recording.read_mic(start_s, min(offset_s + 0.5, recording.duration_s))
    if len(audio) < 512:
        return math.nan
    frequencies, times_s, power = signal.spectrogram(audio, rate, "hann", 512)
    in_event = (times_s >= onset_s - start_s) & (times_s <= offset_s - start_s)
    if not in_event.any():
        return math.nan
    event_power = power[1:, in_event].mean(axis=1)
    # A quarter of the spans are background even in dense song. Noise averages 3.5 times their lowest quartile.
    is_distinct = event_power > 20 * np.quantile(power[1:], 0.25, axis=1)
    return frequencies[1:][(event_power * is_distinct).argmax()] if is_distinct.any() else math.nan


def _crop_optional_events(events: pd.DataFrame | None, start_s: float, stop_s: float) -> pd.DataFrame:
    return convert_frames_to_events([]) if events is None else crop_events(events, start_s, stop_s)


def compute_checksum(recordings: Iterable[AnyRecording]) -> str:
    """Compute a SHA-256 of the recordings' names, audio and labels."""
    digest = hashlib.sha256()
    for recording in recordings:
        tables = [recording.events, getattr(recording, "labelled_spans", None)]
        texts = [None if table is None else table.to_csv(index=False) for table in tables]
        digest.update(ascii([recording.name, recording.checksums, texts]).encode())
    return digest.hexdigest()


def list_full_spans(recordings: Iterable[AnyRecording]) -> list[Span]:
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


def split_by_recording(recordings: Sequence[AnyRecording]) -> FoldSpans:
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


def _group_copies(recordings: Sequence[AnyRecording]) -> list[list[AnyRecording]]:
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


def hold_out_recordings(recordings: Sequence[AnyRecording]) -> tuple[list[Recording], list[Recording]]:
    """Load the labelled audio as a part to train on, and a held-out part.

    That is the last fifth of the recordings. With under three, it is the last quarter of each one's events.
    """
    labelled = {recording.name: recording for recording in recordings if recording.events is not None}

    def load_blocks(names: set[str]) -> list[Recording]:
        spans = list_full_spans(recording for name, recording in labelled.items() if name in names)
        return [labelled[name].extract_span(start_s, stop_s) for name, start_s, stop_s in divide_spans(spans)]

    parts = split_by_recording(list(labelled.values()))
    names = {part: {name for name, _, _ in spans} for part, spans in parts.items()}
    training = load_blocks((names["train"] | names["validation"]) - names["test"])
    held_out = load_blocks(names["test"])
    if _count_events(training) and _count_events(held_out):
        return training, held_out
    return _hold_out_last_events(training + held_out)


def _hold_out_last_events(recordings: list[Recording]) -> tuple[list[Recording], list[Recording]]:
    """Cut each recording in the gap before its last events. One without such a gap is all trained on."""
    training = []
    held_out = []
    for recording in recordings:
        events = recording.events.sort_values("onset_s")
        gap_starts_s = events.offset_s.cummax().to_numpy()[:-1]
        gap_stops_s = events.onset_s.to_numpy()[1:]
        cuts_s = ((gap_starts_s + gap_stops_s) / 2)[gap_stops_s >= gap_starts_s]
        if len(cuts_s):
            cut_s = cuts_s[int((1 - HELD_OUT_FRACTION) * len(cuts_s))]
            training.append(recording.extract_span(0, cut_s))
            held_out.append(recording.extract_span(cut_s, recording.duration_s))
        else:
            training.append(recording)
    if not held_out:
        raise ValueError(
            f"The annotations hold {_count_events(recordings)} events. Fine-tuning needs two separate events or more, "
            "to train on some and to hold out the rest"
        )
    return training, held_out


def _count_events(recordings: Sequence[Recording]) -> int:
    return sum(len(recording.events) for recording in recordings)
