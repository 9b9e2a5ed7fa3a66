"""Counting of sound classes in audio files and arrays, in consecutive windows of 5 s."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soxr
import torch
from numpy.typing import ArrayLike

from earmark.io.audio import AudioSource, iterate_windows, open_audio
from earmark.io.files import compute_file_checksum, process_directory
from earmark.io.tables import format_csv
from earmark.polyphony.features import DURATION_S, POLYPHONIES, SAMPLE_RATE, normalize_peak
from earmark.polyphony.loading import CountingModel, load_counter
from earmark.validation import check_choice

COLUMNS = [f"p{polyphony}" for polyphony in POLYPHONIES]
MIN_WINDOW_S = 0.1  # a shorter last window is rounding or encoder padding, and gets no row
BATCH_SIZE = 8
SILENCE_POWER = 1e-20


def count(
    path: str | Path | ArrayLike,
    *,
    run: str | Path | None = None,
    weights: str | None = None,
    channel: int | None = None,
    sample_rate: float | None = None,
    threshold: float | None = None,
    classes: Iterable[str] | None = None,
) -> pd.DataFrame:
    """Count the sound classes in each 5 s of audio of any duration and sample rate.

    Parameters
    ----------
    path : str, Path or array of shape (samples,) or (channels, samples)
        An audio file, or its samples.
    run : str or Path, optional
        Run directory of earmark, VGG, EffNet or EffNetIN. By default a shipped counter is used.
    weights : {"esc50", "esc10"}, optional
        Which shipped counter to use. The default, "esc50", is for non-commercial use (CC BY-NC 3.0). "esc10" was
        trained on fewer sounds, and is for any use (CC BY). Both give the same 32 names.
    channel : int, optional
        Channel index, from 0. By default the channels are averaged, after inverting those of opposite polarity.
    sample_rate : float, optional
        Sample rate in Hz. Required for an array, and not allowed for a file.
    threshold : float, optional
        The score, from 0 to 1, that a class must exceed to be named. By default the counter's own: 0.2 for a
        shipped one. It does not affect the count.
    classes : iterable of str, optional
        Name only these, of the columns of `predict_classes`. It does not affect the count.

    Returns
    -------
    pandas.DataFrame
        One row per window: `start_s` and `end_s` in seconds, the most probable `polyphony`, the probabilities `p1` to
        `p6`, their mean `expected_polyphony`, `classes`, and `level_db`, the RMS level relative to a sample value of 1.
        `classes` is a list of at most `polyphony` names, the highest score first. The paper's networks and runs of
        version 0.1.0 name no classes. Digital silence gives zeros, no classes and a level of -200 dB. A short last
        window is counted and named on the last 5 s of the audio. Audio of under 5 s is repeated to that length.

    Raises
    ------
    FileNotFoundError
        If the file does not exist.
    ValueError
        If the audio is empty, truncated, undecodable or not finite, or an argument is out of range or does not
        match the audio or the counter.

    Examples
    --------
    >>> import numpy as np
    >>> count(np.zeros(7 * 16_000), sample_rate=16_000)[["start_s", "end_s", "polyphony"]]
       start_s  end_s  polyphony
    0      0.0    5.0          0
    1      5.0    7.0          0
    """
    counter = load_counter(run, weights)
    naming_options = _resolve_naming_options(counter, threshold, classes)
    return _count_windows(open_audio(path, sample_rate), counter, channel, *naming_options)


def count_directory(
    path: str | Path,
    output_dir: str | Path,
    *,
    run: str | Path | None = None,
    weights: str | None = None,
    channel: int | None = None,
    threshold: float | None = None,
    classes: Iterable[str] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Apply `count` to each audio file under a directory, and write the tables.

    A file's table is written as soon as it is done. A rerun counts only the files that are new or changed.

    Parameters
    ----------
    path : str or Path
        A directory, which is searched recursively, or one audio file.
    output_dir : str or Path
        Gets ``x.wav.counts.csv`` for each ``x.wav``, and ``counts.csv`` with all the rows. Names are joined by "; ".
    run, weights, channel, threshold, classes
        As in `count`.
    overwrite : bool, optional
        Also replace tables that were edited. By default they are kept.

    Returns
    -------
    pandas.DataFrame
        The rows of `count`, after a column `recording` with each file's path relative to the directory.

    Raises
    ------
    FileNotFoundError
        If `path` holds no audio.
    ValueError
        If an argument is invalid or, after all the other files are done, if any file failed.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from scipy.io import wavfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     wavfile.write(f"{directory}/silence.wav", 16_000, np.zeros(16_000, np.int16))
    ...     count_directory(directory, directory)[["recording", "end_s", "polyphony"]]
         recording  end_s  polyphony
    0  silence.wav    1.0          0
    """
    counter = load_counter(run, weights)
    naming_options = _resolve_naming_options(counter, threshold, classes)

    def format_files(name: str, table: pd.DataFrame) -> dict[str, str]:
        return {f"{name}.counts.csv": format_csv(table.assign(classes=table.classes.map("; ".join)), "%.3f")}

    return process_directory(
        path,
        output_dir,
        lambda audio_path: _count_windows(open_audio(audio_path), counter, channel, *naming_options),
        format_files,
        table_name="counts.csv",
        settings=[compute_file_checksum(counter.path), channel, *naming_options],
        overwrite=overwrite,
    )


def predict_classes(
    path: str | Path | ArrayLike,
    *,
    run: str | Path | None = None,
    weights: str | None = None,
    channel: int | None = None,
    sample_rate: float | None = None,
) -> pd.DataFrame:
    """Score each of a counter's classes from 0 to 1, in the windows of `count`, which names the highest.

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
    >>> predict_classes(np.zeros(16_000), sample_rate=16_000).columns[:5].tolist()
    ['start_s', 'end_s', 'airplane', 'alarm', 'birds']
    """
    counter = load_counter(run, weights)
    if not counter.classes:
        raise ValueError(f"The network of {run} names no classes. Give a new run of polyphony/08_beyond")
    table, probabilities, _ = _predict_windows(open_audio(path, sample_rate), counter, channel)
    return pd.concat([table, pd.DataFrame(probabilities[:, len(COLUMNS) :], columns=counter.classes)], axis=1)


def name_classes(scores: pd.DataFrame, polyphony: ArrayLike, threshold: float) -> list[list[str]]:
    """List the columns of each row's highest scores over `threshold`, at most `polyphony` of them."""
    lengths = np.minimum(polyphony, (scores.to_numpy() > threshold).sum(axis=1))
    ranked_names = scores.columns.to_numpy()[np.argsort(-scores.to_numpy(), kind="stable")]
    return [names[:length].tolist() for names, length in zip(ranked_names, lengths, strict=True)]


def _resolve_naming_options(
    counter: CountingModel, threshold: float | None, classes: Iterable[str] | None
) -> tuple[float, list[str]]:
    """Validate `threshold` and `classes`, and replace None with the counter's own."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, not {threshold!r}")
    if classes is None:
        classes = counter.classes
    selected_classes = [classes] if isinstance(classes, str) else list(dict.fromkeys(classes))
    for name in selected_classes:
        check_choice("Each of classes", name, counter.classes)
    return counter.threshold if threshold is None else float(threshold), selected_classes


def _count_windows(
    source: AudioSource, counter: CountingModel, channel: int | None, threshold: float, selected_classes: list[str]
) -> pd.DataFrame:
    table, probabilities, levels_db = _predict_windows(source, counter, channel)
    counts, scores = np.hsplit(probabilities, [len(COLUMNS)])
    table["polyphony"] = np.where(counts.any(axis=1), counts.argmax(axis=1) + 1, 0)
    table[COLUMNS] = counts
    table["expected_polyphony"] = counts @ np.array(POLYPHONIES)
    selected_scores = pd.DataFrame(scores, columns=counter.classes)[selected_classes]
    table["classes"] = name_classes(selected_scores, table.polyphony, threshold)
    table["level_db"] = levels_db
    return table


def _predict_windows(
    source: AudioSource, counter: CountingModel, channel: int | None
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the windows' times, the output of `counter.predict_probabilities` for each, and their levels in dB."""
    rows = source.process_blocks(lambda blocks: _measure_windows(blocks, source.rate, counter), channel)
    start_s = DURATION_S * np.arange(len(rows), dtype=float)
    times = pd.DataFrame({"start_s": start_s, "end_s": np.minimum(start_s + DURATION_S, source.duration_s)})
    is_kept = (times.end_s - start_s >= MIN_WINDOW_S) | (start_s == 0)
    powers = rows[is_kept, -1].clip(SILENCE_POWER)
    return times[is_kept], rows[is_kept, :-1], 10 * np.log10(powers)


def _measure_windows(blocks: Iterator[np.ndarray], rate: float, counter: CountingModel) -> np.ndarray:
    """Return a row for each window: the counter's output, then the power of the window's own samples."""
    size = round(DURATION_S * rate)
    # With a window of context, the last `size` samples are the window itself or, at the end, the last 5 s.
    windows = (
        (_prepare_window(samples[-size:], size), np.var(samples[start:] - samples[start]))
        for samples, start in iterate_windows(blocks, size, before=size)
    )
    rows = [np.zeros((0, len(COLUMNS) + len(counter.classes) + 1))]
    for batch in itertools.batched(windows, BATCH_SIZE):  # noqa: B911
        audio, powers = map(np.stack, zip(*batch, strict=True))
        probabilities = counter.predict_probabilities(torch.from_numpy(audio)).numpy()
        rows.append(np.column_stack([probabilities * (powers[:, None] > 0), powers]))
    return np.vstack(rows)


def _prepare_window(window: np.ndarray, size: int) -> np.ndarray:
    """Centre, resample and normalize a window. Audio of under `size` samples is repeated."""
    padded = np.pad(window - window[0], (0, size - len(window)), "wrap")
    padded -= padded[: len(window)].mean()
    return normalize_peak(soxr.resample(padded, size / DURATION_S, SAMPLE_RATE))
