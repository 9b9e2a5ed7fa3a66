"""Counting of sound classes in audio files and arrays, in consecutive windows of 5 s."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soxr
import torch
from numpy.typing import ArrayLike

from earmark.io.audio import AudioSource, iterate_windows, open_audio
from earmark.polyphony.features import DURATION_S, POLYPHONIES, SAMPLE_RATE, normalize_peak
from earmark.polyphony.loading import CountingModel, load_counter

COLUMNS = [f"p{polyphony}" for polyphony in POLYPHONIES]
MIN_WINDOW_S = 0.1  # a shorter last window is rounding or encoder padding, and gets no row
BATCH_SIZE = 8


def count(
    path: str | Path | ArrayLike,
    *,
    run: str | Path | None = None,
    weights: str | None = None,
    channel: int | None = None,
    sample_rate: float | None = None,
) -> pd.DataFrame:
    """Count the sound classes in each 5 s of audio of any duration and sample rate.

    Parameters
    ----------
    path : str, Path or array of shape (samples,) or (channels, samples)
        An audio file, or its samples.
    run : str or Path, optional
        Run directory of earmark, VGG, EffNet or EffNetIN. By default a shipped counter is used.
    weights : {"esc50", "esc10"}, optional
        Which shipped counter to use. The default, "esc50", has 50 classes and is for non-commercial use (CC BY-NC
        3.0). "esc10" has ten, and is for any use (CC BY 3.0).
    channel : int, optional
        Channel index, from 0. By default the channels are averaged, after inverting those of opposite polarity.
    sample_rate : float, optional
        Sample rate in Hz. Required for an array, and not allowed for a file.

    Returns
    -------
    pandas.DataFrame
        One row per window: `start_s` and `end_s` in seconds, the most probable `polyphony`, the probabilities `p1` to
        `p6`, their mean `expected_polyphony`, and `classes`. That is a list of at most `polyphony` class names, most
        probable first, without those under the counter's threshold. The paper's networks and runs of version 0.1.0
        name no classes. Digital silence gives zeros and no classes. A short last window is padded by reflection.

    Raises
    ------
    FileNotFoundError
        If the file does not exist.
    ValueError
        If the audio is empty, truncated, undecodable or not finite, or an argument does not match it.

    Examples
    --------
    >>> import numpy as np
    >>> count(np.zeros(7 * 16_000), sample_rate=16_000)[["start_s", "end_s", "polyphony"]]
       start_s  end_s  polyphony
    0      0.0    5.0          0
    1      5.0    7.0          0
    """
    counter = load_counter(run, weights)
    table, probabilities = _predict_windows(open_audio(path, sample_rate), counter, channel)
    counts, tags = np.hsplit(probabilities, [len(COLUMNS)])
    table["polyphony"] = np.where(counts.any(axis=1), counts.argmax(axis=1) + 1, 0)
    table[COLUMNS] = counts
    table["expected_polyphony"] = counts @ np.array(POLYPHONIES)
    table["classes"] = name_classes(pd.DataFrame(tags, columns=counter.classes), table.polyphony, counter.threshold)
    return table


def predict_classes(
    path: str | Path | ArrayLike,
    *,
    run: str | Path | None = None,
    weights: str | None = None,
    channel: int | None = None,
    sample_rate: float | None = None,
) -> pd.DataFrame:
    """Predict the probability that each of a counter's classes is present, in the windows of `count`.

    Parameters
    ----------
    path, run, weights, channel, sample_rate
        As in `count`.

    Returns
    -------
    pandas.DataFrame
        One row per window: `start_s` and `end_s` in seconds, then a column for each class. A row need not sum to 1.

    Raises
    ------
    FileNotFoundError, ValueError
        As in `count`. Also ValueError if the run's network names no classes.

    Examples
    --------
    >>> import numpy as np
    >>> predict_classes(np.zeros(16_000), sample_rate=16_000, weights="esc10").columns[:5].tolist()
    ['start_s', 'end_s', 'baby cry', 'chainsaw', 'clock tick']
    """
    counter = load_counter(run, weights)
    if not counter.classes:
        raise ValueError(f"The network of {run} names no classes. Give a new run of polyphony/08_beyond")
    table, probabilities = _predict_windows(open_audio(path, sample_rate), counter, channel)
    return pd.concat([table, pd.DataFrame(probabilities[:, len(COLUMNS) :], columns=counter.classes)], axis=1)


def name_classes(tags: pd.DataFrame, polyphony: ArrayLike, threshold: float) -> list[list[str]]:
    """List the columns of each row's highest probabilities over `threshold`, at most `polyphony` of them."""
    lengths = np.minimum(polyphony, (tags.to_numpy() > threshold).sum(axis=1))
    ranked_names = tags.columns.to_numpy()[np.argsort(-tags.to_numpy(), kind="stable")]
    return [names[:length].tolist() for names, length in zip(ranked_names, lengths, strict=True)]


def _predict_windows(
    source: AudioSource, counter: CountingModel, channel: int | None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the windows' times, and the probabilities of their polyphonies and then of the classes."""
    probabilities = source.process_blocks(lambda blocks: _predict_probabilities(blocks, source.rate, counter), channel)
    start_s = DURATION_S * np.arange(len(probabilities), dtype=float)
    times = pd.DataFrame({"start_s": start_s, "end_s": np.minimum(start_s + DURATION_S, source.duration_s)})
    is_kept = (times.end_s - start_s >= MIN_WINDOW_S) | (start_s == 0)
    return times[is_kept], probabilities[is_kept]


def _predict_probabilities(blocks: Iterator[np.ndarray], rate: float, counter: CountingModel) -> np.ndarray:
    size = round(DURATION_S * rate)
    windows = (_prepare_window(window, size) for window, _ in iterate_windows(blocks, size))
    probabilities = [np.zeros((0, len(COLUMNS) + len(counter.classes)))]
    for batch in itertools.batched(windows, BATCH_SIZE):  # noqa: B911
        audio = torch.from_numpy(np.stack(batch))
        has_signal = audio.amax(dim=1, keepdim=True) > 0
        probabilities.append((counter.predict_probabilities(audio) * has_signal).numpy())
    return np.vstack(probabilities)


def _prepare_window(window: np.ndarray, size: int) -> np.ndarray:
    """Pad to `size` samples, centre, resample and normalize. Resampling each window alone keeps silence exactly 0."""
    padded = np.pad(window - window[0], (0, size - len(window)), "symmetric")
    padded -= padded[: len(window)].mean()
    return normalize_peak(soxr.resample(padded, size / DURATION_S, SAMPLE_RATE))
