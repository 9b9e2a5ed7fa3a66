"""Detection of vocalizations in audio files and arrays. Times are in seconds of the input."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from earmark.birds.events import TIME_COLUMNS, extract_spans
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.levels import OTSU_BAND_HZ
from earmark.birds.loading import FrameClassifier, load_classifier
from earmark.birds.recordings import Recording
from earmark.io.audio import AudioSource, iterate_windows, open_audio
from earmark.io.decoding import resample_blocks
from earmark.tensor_ops import compute_power

# Each window is classified with context on both sides, which also gives a short last window its noise floor.
WINDOW_S = 64
CONTEXT_BEFORE_S = 16
CONTEXT_AFTER_S = 4
DISTINCT_RATIO = 30  # of a band's power over its median; noise averaged over four windows never reaches it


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
) -> pd.DataFrame:
    """Detect the vocalizations in audio of any duration and sample rate.

    Parameters
    ----------
    path : str, Path or array of shape (samples,) or (channels, samples)
        An audio file, or its samples.
    run : str or Path, optional
        Run directory of a training notebook. By default the shipped detector is used.
    method : str, optional
        Which of the run's detectors to use. By default the first of earmark, DCRNN, b-DCCA and DCCA that it has.
        "Otsu" needs no run: it thresholds the energy from 500 to 8,000 Hz.
    channel : int, optional
        Channel index, from 0. By default the channels are averaged, after inverting those of opposite polarity.
    sample_rate : float, optional
        Sample rate in Hz. Required for an array, and not allowed for a file.
    threshold : float, optional
        Probability between 0 and 1 at which an event starts and ends. By default the detector's own, 0.5 for the
        shipped one. A higher value gives fewer and shorter events.
    min_duration_s : float, optional
        Shorter events are dropped, after any have been merged.
    min_gap_s : float, optional
        Events that are closer than this many seconds are merged.

    Returns
    -------
    pandas.DataFrame
        One row per event: `onset_s` and `offset_s` in seconds, the mean `probability` of its frames, and
        `level_db`, its RMS level up to 12 kHz in dB relative to a sample value of 1.

    Raises
    ------
    FileNotFoundError
        If the file does not exist.
    ValueError
        If the audio is empty, truncated, undecodable or not finite, if its distinct sounds lie above the
        detector's band, or if an argument is out of range or does not match the audio or the run.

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
    if threshold is not None and not 0 < threshold < 1:
        raise ValueError(f"threshold must be between 0 and 1, not {threshold}")
    if not (min_duration_s >= 0 and min_gap_s >= 0):
        raise ValueError(f"min_duration_s and min_gap_s must be 0 or more, not {min_duration_s} and {min_gap_s}")
    source = open_audio(path, sample_rate)
    classifier = load_classifier(run, method)
    classifier = replace(classifier, threshold=threshold or classifier.threshold)
    events = source.process_blocks(lambda blocks: detect_in_blocks(blocks, source.rate, classifier, min_gap_s), channel)
    min_hz, max_hz = classifier.band_hz
    if source.rate > 2 * max_hz and is_above_band(source, channel, max_hz, has_events=not events.empty):
        raise ValueError(f"{source.name} has its sounds above the detector's band, {min_hz:,} to {max_hz:,} Hz")
    events[TIME_COLUMNS] = events[TIME_COLUMNS].clip(0, source.duration_s)
    duration_s = events.offset_s - events.onset_s
    return events[(duration_s > 0) & (duration_s >= min_duration_s)].reset_index(drop=True)


def detect_in_recording(classifier: FrameClassifier, recording: Recording) -> pd.DataFrame:
    """Return the events that `detect` finds and that overlap a labelled span."""
    events = detect_in_blocks(iter([recording.mic]), SAMPLE_RATE, classifier)
    events[TIME_COLUMNS] = events[TIME_COLUMNS].clip(lower=0)
    starts_s, stops_s = recording.get_labelled_spans()[TIME_COLUMNS].to_numpy().T[..., None]
    return events[((events.offset_s.to_numpy() > starts_s) & (events.onset_s.to_numpy() < stops_s)).any(axis=0)]


def detect_in_blocks(
    blocks: Iterator[np.ndarray], rate: float, classifier: FrameClassifier, min_gap_s: float = 0
) -> pd.DataFrame:
    """Detect events in consecutive mono blocks at `rate` Hz. Times can exceed the audio's by up to a frame."""
    skipped_count, blocks = _skip_leading_silence(blocks)
    spans = pd.concat(extract_spans(_classify_windows(blocks, rate, classifier), classifier.threshold))
    min_peak_odds = np.exp(classifier.peak_margin) * classifier.threshold / (1 - classifier.threshold)
    spans = spans[spans.peak >= min_peak_odds / (1 + min_peak_odds)]
    step_s = HOP / classifier.subframes / SAMPLE_RATE
    is_continuation = (spans.start - spans.stop.shift()) * step_s < min_gap_s
    groups = spans.groupby((~is_continuation).cumsum().to_numpy())
    times_s = pd.DataFrame({"onset_s": groups.start.first(), "offset_s": groups.stop.last()}) * step_s
    means = groups[["probability", "power"]].sum().div(groups.step_count.sum(), axis=0)
    levels_db = 10 * np.log10(means.power.clip(lower=1e-40))
    return (times_s + skipped_count / rate).assign(probability=means.probability, level_db=levels_db)


def _classify_windows(blocks: Iterator[np.ndarray], rate: float, classifier: FrameClassifier) -> Iterator[np.ndarray]:
    size = WINDOW_S * SAMPLE_RATE
    context = {"before": CONTEXT_BEFORE_S * SAMPLE_RATE, "after": CONTEXT_AFTER_S * SAMPLE_RATE}
    for window, start in iterate_windows(resample_blocks(blocks, rate, SAMPLE_RATE), size, **context):
        padded = np.pad(window, (0, -len(window) % HOP), "reflect")
        probability = classifier.compute_logits(padded, slice(start // HOP, (start + size) // HOP)).sigmoid().numpy()
        steps = padded[start : start + size].reshape(len(probability), -1)
        yield np.stack([probability, np.einsum("ij,ij->i", steps, steps) / steps.shape[1]])


def _skip_leading_silence(blocks: Iterator[np.ndarray]) -> tuple[int, Iterator[np.ndarray]]:
    """Return the number of leading constant samples, and the remaining blocks without their DC offset.

    Frames then align with the signal in the same way, whatever the duration of the silence.
    """
    first_block = next(blocks)
    skipped_count = 0
    for block in itertools.chain([first_block], blocks):
        signal_indices = np.flatnonzero(block != first_block[0])
        if len(signal_indices):
            start = int(signal_indices[0])
            if skipped_count + start == 1:  # a single sample is not silence
                start = 0
            head = np.concatenate([block[start:], next(blocks, block[:0])])
            dc_offset = np.median(head[: len(first_block)])
            return skipped_count + start, (samples - dc_offset for samples in itertools.chain([head], blocks))
        skipped_count += len(block)
    return skipped_count, iter([])


def is_above_band(source: AudioSource, channel: int | None, max_hz: float, *, has_events: bool) -> bool:
    """Return whether the distinct sounds lie above `max_hz`: all of them, or four in five if no event was detected."""
    window_size = 2 ** round(np.log2(source.rate / 200))
    frequencies = torch.fft.rfftfreq(window_size, 1 / source.rate)
    is_in_band = (frequencies > OTSU_BAND_HZ[0]) & (frequencies <= max_hz)
    above_count = 0
    inside_count = 0
    for block in (block for block in source.decode() if block.shape[1] >= 4 * window_size):
        samples = torch.tensor(source.mix_channels(block, channel))
        windows = samples.unfold(0, 4 * window_size, 4 * window_size).unflatten(1, (4, -1))
        power = compute_power(torch.fft.rfft(windows * torch.hann_window(window_size))).mean(dim=1)
        distinct_power = power * (power > DISTINCT_RATIO * power.median(dim=0).values)
        above = distinct_power[:, frequencies > max_hz].sum(dim=1)
        inside = distinct_power[:, is_in_band].sum(dim=1)
        is_inside = inside > 0.01 * above  # less than that is leakage from an abrupt onset
        # A codec switches its faint highest bands on and off, which is no sound.
        above_count += int(((above > 0.3 * power[:, is_in_band].sum(dim=1)) & ~is_inside).sum())
        inside_count += int(is_inside.sum())
        if has_events and inside_count:
            return False
    return above_count > 4 * inside_count + 1
