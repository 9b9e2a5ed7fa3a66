"""Detection of vocalizations in audio files, arrays and directories. Times are in seconds of the input."""

import itertools
import math
import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from earmark.birds.annotations.writer import COMBINED_TABLE_NAME, EXPORT_SUFFIXES, format_events
from earmark.birds.directories import pair_accelerometers
from earmark.birds.events import TIME_COLUMNS, extract_spans, find_overlaps, merge_spans
from earmark.birds.features import FRAME_S, HOP, SAMPLE_RATE
from earmark.birds.levels import BAND_LIMITS_HZ, count_sounds_above, track_levels
from earmark.birds.loading import FrameClassifier, load_classifier
from earmark.birds.recordings import Recording, check_speed_factor
from earmark.birds.syllable_types import TypeClassifier, compute_event_features
from earmark.io.audio import AudioSource, iterate_windows, open_audio
from earmark.io.decoding import resample_blocks
from earmark.io.files import find_audio_files, process_directory
from earmark.validation import check_choice

# Each window is classified with context on both sides, which also gives a short last window its noise floor.
WINDOW_S = 64
CONTEXT_BEFORE_S = 16
CONTEXT_AFTER_S = 4


def detect(
    path: str | Path | ArrayLike,
    *,
    run: str | Path | None = None,
    method: str | None = None,
    channel: int | None = None,
    sample_rate: float | None = None,
    threshold: float | None = None,
    min_duration_s: float = 0,
    min_gap_s: float = 0,
    speed_factor: float | None = None,
) -> pd.DataFrame:
    """Detect the vocalizations in audio of any duration and sample rate.

    Parameters
    ----------
    path : str, Path or array of shape (samples,) or (channels, samples)
        An audio file, or its samples.
    run : str or Path, optional
        Run directory of `fine_tune` or of a training notebook. By default the shipped detector is used.
    method : str, optional
        Which of the run's detectors to use. By default the first of earmark, DCRNN, b-DCCA and DCCA that it has.
        "Otsu" needs no run: it thresholds the energy from 500 to 8,000 Hz.
    channel : int, optional
        Channel index, from 0. By default the channels are averaged, after inverting those of opposite polarity.
    sample_rate : float, optional
        Sample rate in Hz. Required for an array, and not allowed for a file.
    threshold : float, optional
        Probability between 0 and 1 at which an event starts and ends. By default the detector's own, 0.3 for the
        shipped one. A higher value gives fewer and shorter events.
    min_duration_s : float, optional
        Shorter events are dropped, after any have been merged.
    min_gap_s : float, optional
        Events that are closer than this many seconds are merged.
    speed_factor : float, optional
        Analyse the audio at this speed, from 0.01 to 100, to move its sounds into the detector's band of 190 to
        10,600 Hz: 0.1 turns 60 kHz into 6 kHz. All times stay those of the file. By default the run's, or 1.

    Returns
    -------
    pandas.DataFrame
        One row per event: `onset_s` and `offset_s` in seconds, the mean `probability` of its frames, and
        `level_db`, its RMS level up to 12 kHz (at the analysed speed) in dB relative to a sample value of 1. A run
        that has learned syllable types adds `label` and `label_probability`.

    Warns
    -----
    UserWarning
        If distinct sounds lie above the detector's band. The events inside the band are still returned.

    Raises
    ------
    FileNotFoundError
        If the file does not exist.
    ValueError
        If the audio is empty, truncated, undecodable or not finite, if `path` is a directory, or if an argument is
        out of range or does not match the audio or the run.

    Examples
    --------
    A harmonic chirp from 1.0 to 1.2 s, in noise:

    >>> import numpy as np
    >>> audio = np.random.default_rng(0).normal(0, 0.001, 48_000)
    >>> time_s = np.arange(4800) / 24_000
    >>> phase = 2 * np.pi * (600 * time_s + 500 * time_s**2)
    >>> audio[24_000:28_800] += sum(0.02 * np.sin(harmonic * phase) for harmonic in range(1, 9))
    >>> detect(audio, sample_rate=24_000)[["onset_s", "offset_s"]].round(1)
       onset_s  offset_s
    0      1.0       1.2
    """
    if isinstance(path, str | os.PathLike) and Path(path).expanduser().is_dir():
        raise ValueError(f"{path} is a directory. Use detect_directory(path, output_dir)")
    finder = EventFinder(_configure_classifier(run, method, threshold, speed_factor), min_duration_s, min_gap_s)
    return finder.find_events(open_audio(path, sample_rate), channel)


def detect_directory(
    path: str | Path,
    output_dir: str | Path,
    *,
    run: str | Path | None = None,
    method: str | None = None,
    channel: int | None = None,
    threshold: float | None = None,
    min_duration_s: float = 0,
    min_gap_s: float = 0,
    speed_factor: float | None = None,
    formats: Collection[str] = ("csv", "audacity", "raven"),
    overwrite: bool = False,
) -> pd.DataFrame:
    """Detect the vocalizations in each recording under a directory, and write its tables as soon as it is done.

    A rerun does only what is missing or out of date. Accelerometer files, such as `x_acc.wav`, are not searched.

    Parameters
    ----------
    path : str or Path
        A directory, with its subdirectories; or one audio file.
    output_dir : str or Path
        For `x.wav` it gets `x.wav.calls.csv` and the other `formats`, and for all recordings `all.calls.csv`.
    run, method, channel, threshold, min_duration_s, min_gap_s, speed_factor
        As in `detect`.
    formats : collection of {"csv", "audacity", "raven", "textgrid"}, optional
        The tables to write for each recording.
    overwrite : bool, optional
        Also replace tables that you have edited. By default those are kept.

    Returns
    -------
    pandas.DataFrame
        The columns of `detect`, after `recording`: the file's path relative to `path`.

    Raises
    ------
    FileNotFoundError
        If `path` holds no audio.
    ValueError
        If an argument is invalid; or, after all the other files are done, with a list of those that failed.

    Examples
    --------
    >>> import tempfile, wave
    >>> directory = tempfile.TemporaryDirectory()
    >>> with wave.open(f"{directory.name}/silence.wav", "wb") as file:
    ...     file.setparams((1, 2, 24_000, 0, "NONE", ""))
    ...     file.writeframes(bytes(48_000))
    >>> detect_directory(directory.name, f"{directory.name}/events").columns.tolist()
    ['recording', 'onset_s', 'offset_s', 'probability', 'level_db']
    >>> directory.cleanup()
    """
    format_names = [formats] if isinstance(formats, str) else list(formats)
    for format in format_names:
        check_choice("formats", format, EXPORT_SUFFIXES)
    classifier = _configure_classifier(run, method, threshold, speed_factor)
    finder = EventFinder(classifier, min_duration_s, min_gap_s)
    band_hz = (BAND_LIMITS_HZ[0] / classifier.speed_factor, BAND_LIMITS_HZ[1] / classifier.speed_factor)

    def format_files(name: str, events: pd.DataFrame) -> dict[str, str]:
        return {
            name + EXPORT_SUFFIXES[format]: format_events(events, format, channel=channel, band_hz=band_hz)
            for format in format_names
        }

    options = [classifier.threshold, classifier.speed_factor, min_duration_s, min_gap_s, channel or 0]
    return process_directory(
        path,
        output_dir,
        lambda audio_path: finder.find_events(open_audio(audio_path), channel),
        format_files,
        table_name=COMBINED_TABLE_NAME,
        settings=[classifier.checksum, channel is None, *map(float, options)],
        overwrite=overwrite,
        audio_paths=list(pair_accelerometers(find_audio_files(path))),
    )


@dataclass(frozen=True)
class EventFinder:
    """A classifier, with the options of `detect` that turn its probabilities into events."""

    classifier: FrameClassifier
    min_duration_s: float = 0
    min_gap_s: float = 0

    def __post_init__(self) -> None:
        if not (self.min_duration_s >= 0 and self.min_gap_s >= 0):
            values = f"{self.min_duration_s} and {self.min_gap_s}"
            raise ValueError(f"min_duration_s and min_gap_s must be 0 or more, not {values}")

    def find_events(self, source: AudioSource, channel: int | None = None) -> pd.DataFrame:
        """Return the table of `detect`."""
        onsets_s, offsets_s, probability, power = source.process_blocks(lambda x: self._find_spans(x, source), channel)
        onsets_s, offsets_s = np.clip([onsets_s, offsets_s], 0, source.duration_s)
        values = np.column_stack([onsets_s, offsets_s, probability, 10 * np.log10(power.clip(1e-40))])
        is_long_enough = (offsets_s > onsets_s) & (offsets_s - onsets_s >= self.min_duration_s)
        # Reflection makes audio under one frame periodic, which resembles a call.
        is_long_enough &= source.duration_s >= FRAME_S * self.classifier.speed_factor
        events = pd.DataFrame(values[is_long_enough], columns=[*TIME_COLUMNS, "probability", "level_db"])
        if (types := self.classifier.types) is None:
            return events
        times_s = values[is_long_enough, :2] / self.classifier.speed_factor
        rate = source.rate * self.classifier.speed_factor
        probabilities = source.process_blocks(lambda blocks: _predict_types(blocks, rate, times_s, types), channel)
        return types.label_events(events, probabilities).reset_index(drop=True)

    def _find_spans(self, blocks: Iterator[np.ndarray], source: AudioSource) -> tuple[np.ndarray, ...]:
        """Return each event's onset and offset, which can exceed the audio by a frame, mean probability and power."""
        classifier = self.classifier
        skipped_count, blocks = _skip_leading_silence(self._check_band(blocks, source))
        chunks = _classify_windows(blocks, source.rate * classifier.speed_factor, classifier)
        spans = np.concatenate(list(extract_spans(chunks, classifier.threshold)))
        min_peak_odds = math.exp(classifier.peak_margin) * classifier.threshold / (1 - classifier.threshold)
        step_s = HOP / classifier.subframes / SAMPLE_RATE * classifier.speed_factor
        spans = merge_spans(spans[spans["peak"] >= min_peak_odds / (1 + min_peak_odds)], self.min_gap_s / step_s)
        times_s = [spans[name] * step_s + skipped_count / source.rate for name in ("start", "stop")]
        return *times_s, spans["probability"] / spans["step_count"], spans["power"] / spans["step_count"]

    def _check_band(self, blocks: Iterator[np.ndarray], source: AudioSource) -> Iterator[np.ndarray]:
        """Pass the blocks on, and warn once if they hold sounds above the classifier's band."""
        min_hz, max_hz = (hz / self.classifier.speed_factor for hz in self.classifier.band_hz)
        sound_count = 0
        for block in blocks:
            if sound_count < 2 and source.rate > 2 * max_hz:
                sound_count += count_sounds_above(block, source.rate, max_hz)
            yield block
        if sound_count >= 2:
            warnings.warn(
                f"{source.name} has distinct sounds above the detector's band, {min_hz:,.0f} to {max_hz:,.0f} Hz. "
                "To detect those, set a lower speed_factor: 0.1 moves 60 kHz to 6 kHz",
                stacklevel=1,
            )


def detect_in_recording(classifier: FrameClassifier, recording: Recording) -> pd.DataFrame:
    """Return the events that `detect` finds and that overlap a labelled span."""
    finder = EventFinder(replace(classifier, speed_factor=1, band_hz=(0, math.inf)))
    events = finder.find_events(open_audio(recording.mic, SAMPLE_RATE))
    return events[find_overlaps(events, recording.get_labelled_spans())]


def _configure_classifier(
    run: str | Path | None, method: str | None, threshold: float | None, speed_factor: float | None
) -> FrameClassifier:
    if threshold is not None and not 0 < threshold < 1:
        raise ValueError(f"threshold must be between 0 and 1, not {threshold}")
    check_speed_factor(speed_factor)
    classifier = load_classifier(run, method)
    return replace(
        classifier, threshold=threshold or classifier.threshold, speed_factor=speed_factor or classifier.speed_factor
    )


def _iterate_frame_windows(blocks: Iterator[np.ndarray], rate: float) -> Iterator[tuple[np.ndarray, slice]]:
    """Yield whole frames of 24 kHz audio with context, and the slice of the frames that are new."""
    size = WINDOW_S * SAMPLE_RATE
    context = {"before": CONTEXT_BEFORE_S * SAMPLE_RATE, "after": CONTEXT_AFTER_S * SAMPLE_RATE}
    for window, start in iterate_windows(resample_blocks(blocks, rate, SAMPLE_RATE), size, **context):
        yield np.pad(window, (0, -len(window) % HOP), "reflect"), slice(start // HOP, (start + size) // HOP)


def _classify_windows(blocks: Iterator[np.ndarray], rate: float, classifier: FrameClassifier) -> Iterator[np.ndarray]:
    """Yield the probability and the power of each window's steps."""
    for window, frames in _iterate_frame_windows(blocks, rate):
        probability = classifier.compute_logits(window, frames).sigmoid().numpy()
        steps = window.reshape(-1, HOP)[frames].reshape(len(probability), -1)
        yield np.stack([probability, np.einsum("ij,ij->i", steps, steps) / steps.shape[1]])


def _predict_types(
    blocks: Iterator[np.ndarray], rate: float, times_s: np.ndarray, types: TypeClassifier
) -> torch.Tensor:
    """Compute each event's probability of each type, in the window that holds its onset."""
    probabilities = torch.zeros(len(times_s), len(types.labels))
    for index, (window, frames) in enumerate(_iterate_frame_windows(blocks, rate)):
        selected = slice(*times_s[:, 0].searchsorted([index * WINDOW_S, (index + 1) * WINDOW_S]))
        if len(times_s[selected]):
            window_start_s = index * WINDOW_S - frames.start * HOP / SAMPLE_RATE
            features = compute_event_features(track_levels(window), times_s[selected] - window_start_s)
            probabilities[selected] = types(features).softmax(dim=1)
    return probabilities


def _skip_leading_silence(blocks: Iterator[np.ndarray]) -> tuple[int, Iterator[np.ndarray]]:
    """Return the number of leading constant samples, and the remaining blocks without their DC offset.

    Frames then align with the signal in the same way, whatever the duration of the silence.
    """
    first_block = next(blocks)
    skipped_count = 0
    for block in itertools.chain([first_block], blocks):
        is_signal = block != first_block[0]
        if is_signal.any():
            start = int(is_signal.argmax())
            if skipped_count + start == 1:  # a single sample is not silence
                start = 0
            head = np.concatenate([block[start:], next(blocks, block[:0])])
            dc_offset = _compute_median(head[: len(first_block)])
            return skipped_count + start, (samples - dc_offset for samples in itertools.chain([head], blocks))
        skipped_count += len(block)
    return skipped_count, iter([])


def _compute_median(samples: np.ndarray) -> np.floating:
    """Return `np.median(samples)` in a tenth of its time: NumPy vectorizes a partition only around one index."""
    partitioned = np.partition(samples, len(samples) // 2)
    return (partitioned[: (len(samples) + 1) // 2].max() + partitioned[len(samples) // 2]) / 2
