"""Audio input, from files and arrays.

Samples are float32 with a full scale of 1. Times are in seconds of the source, and channel indices start at 0.
Audio is read in blocks, so memory does not grow with its duration. The mono signal is the mean of the channels,
after inverting those of opposite polarity.
"""

import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from earmark.io.containers import find_rec_file
from earmark.io.decoding import MAX_RATE, ArrayDecoder, Decoder, open_decoder, resample_blocks

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".webm", ".mkv", ".avi", ".wmv", ".asf", ".ogv")
SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".sph", ".voc"),
    *(".flac", ".wv", ".ape", ".tta", ".ogg", ".oga", ".opus", ".spx", ".mp3", ".mp2", ".mpga", ".aac", ".m4a"),
    *(".m4b", ".m4r", ".3ga", ".3gpp", ".amr", ".weba", ".mka", ".wma", ".ac3", ".eac3", ".cbin"),
    *VIDEO_SUFFIXES,
)
MIN_POLARITY_CORRELATION = 0.2
_POLARITY_STRIDE = 11  # a subsample estimates the correlation at a fraction of the cost
_TIMESTAMP_RESOLUTION_NS = 20_000_000

type Span = tuple[float, float]  # start and stop, in seconds


class AudioSource:
    """A signal with a sample `rate` in Hz. `decode` yields it in blocks of shape (channels, samples)."""

    def __init__(self, name: str, decoder: Decoder) -> None:
        self.name = name
        self.rate = decoder.rate
        self.channels = decoder.channels
        self.decode = decoder.decode
        # What is None is measured by the first pass.
        self._frame_count = decoder.frame_count
        self._polarities = np.ones(1, np.float32) if self.channels == 1 else None

    @property
    def frame_count(self) -> int:
        """The number of samples per channel. A compressed file is decoded once to count them."""
        if self._frame_count is None:
            deque(self._decode_and_measure(), maxlen=0)
        return self._frame_count or 0

    @property
    def duration_s(self) -> float:
        """The duration in seconds."""
        return self.frame_count / self.rate

    def process_blocks[T](self, function: Callable[[Iterator[np.ndarray]], T], channel: int | None = None) -> T:
        """Call `function` with the consecutive mono blocks, all of which it must consume.

        The polarities are measured while it consumes the plain mean, so that most audio is decoded only once.
        It is called again only if a channel is inverted.
        """
        if self._polarities is None or self._frame_count is None:
            result = function(self.mix_channels(block, channel) for block in self._decode_and_measure())
            if channel is not None or np.all(self._polarities == np.ones(self.channels)):
                return result
        return function(self.mix_channels(block, channel) for block in self.decode())

    def read_span(self, span_s: Span, channel: int | None = None) -> Iterator[np.ndarray]:
        """Yield the consecutive mono blocks of a span, which may end after the signal does."""
        start, stop = (round(time_s * self.rate) for time_s in span_s)
        if not 0 <= start <= stop:
            raise ValueError(f"span_s must satisfy 0 <= start <= stop, but is {span_s}")
        if channel is None and self._polarities is None:
            deque(self._decode_and_measure(), maxlen=0)
        remaining_count = stop - start
        for block in self.decode(start):
            yield self.mix_channels(block[:, :remaining_count], channel)
            remaining_count -= block.shape[1]
            if remaining_count <= 0:
                return

    def mix_channels(self, block: np.ndarray, channel: int | None) -> np.ndarray:
        """Return the `channel` of `block`, or by default the mean of its channels."""
        if channel is not None and channel not in range(self.channels):
            raise ValueError(f"{self.name} has no channel {channel}: its {self.channels} are numbered from 0")
        if channel is not None or self.channels == 1:
            mono = block[int(channel or 0)]
        else:
            aligned = block if self._polarities is None else block * self._polarities[:, None]
            mono = aligned.sum(axis=0) / self.channels
        if not np.isfinite(mono).all():
            raise ValueError(f"{self.name} holds NaN or infinite samples")
        return mono

    def _decode_and_measure(self) -> Iterator[np.ndarray]:
        frame_count = 0
        covariance = np.zeros((self.channels, self.channels))
        for block in self.decode():
            frame_count += block.shape[1]
            if self.channels > 1:
                covariance += _compute_scatter_matrix(block[:, ::_POLARITY_STRIDE].copy())
            yield block
        self._frame_count = frame_count
        self._polarities = _estimate_polarities(covariance, frame_count // _POLARITY_STRIDE)


def open_audio(source: str | Path | ArrayLike, sample_rate: float | None = None) -> AudioSource:
    """Open a file path, or an array of shape (samples,) or (channels, samples) with its `sample_rate` in Hz.

    An empty, truncated or non-audio file is a `ValueError`. Damage inside the stream is raised when it is read.
    """
    if not isinstance(source, str | os.PathLike):
        return _open_array(np.asarray(source), sample_rate)
    if sample_rate is not None:
        raise ValueError(f"sample_rate={sample_rate!r} applies only to arrays: the file {source} has its own rate")
    path = Path(source).expanduser().absolute()
    return _open_file(path, get_file_version(path))


def list_source_files(path: Path) -> list[Path]:
    """List the files that make up a recording: `path`, and the .rec file of a .cbin file."""
    return [file for file in (path, find_rec_file(path)) if file]


def get_file_version(path: Path) -> str:
    """Return a string that changes whenever the recording at `path` does, without reading it."""
    statuses = [file.stat() for file in list_source_files(path)]
    # A file that was just written can change again without a new timestamp.
    if any(0 <= time.time_ns() - status.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS for status in statuses):
        return uuid.uuid4().hex
    return str([(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses])


@lru_cache(maxsize=4096)
def _open_file(path: Path, version: str) -> AudioSource:
    """Open a file once per `version`, so that reading many spans does not rescan it."""
    return AudioSource(str(path), open_decoder(path))


def _open_array(array: np.ndarray, sample_rate: float | None) -> AudioSource:
    if array.dtype.kind not in "fiu":
        raise TypeError(f"path must be a file path or an array of real numbers, but has dtype {array.dtype}")
    if not isinstance(sample_rate, Real) or not 1 < float(sample_rate) <= MAX_RATE:
        raise ValueError(f"An array needs sample_rate in Hz, up to {MAX_RATE}, but sample_rate={sample_rate!r}")
    if not array.size:
        raise ValueError(f"The array holds no samples: its shape is {array.shape}")
    if array.ndim not in (1, 2) or len(array) > array.shape[-1]:
        raise ValueError(f"The array must have shape (samples,) or (channels, samples), but has shape {array.shape}")
    return AudioSource("The array", ArrayDecoder(np.atleast_2d(array), float(sample_rate)))


def _compute_scatter_matrix(block: np.ndarray) -> np.ndarray:
    """Sum the products of each pair of centred channels. Non-finite samples are reported elsewhere."""
    with np.errstate(invalid="ignore", over="ignore"):
        centred = block - block.mean(axis=1, keepdims=True)
        return np.nan_to_num([centred @ channel for channel in centred], posinf=0, neginf=0)


def _estimate_polarities(covariance: np.ndarray, sample_count: int) -> np.ndarray:
    """Give each channel the sign, 1 or -1, that aligns it with the most correlated channel before it."""
    deviations = np.sqrt(covariance.diagonal()).clip(min=1e-100)
    correlation = covariance / np.outer(deviations, deviations)
    threshold = max(MIN_POLARITY_CORRELATION, 4 / np.sqrt(max(sample_count, 20)))  # four standard errors
    polarities = np.ones(len(covariance), np.float32)
    for index in range(1, len(covariance)):
        reference = np.abs(correlation[index, :index]).argmax()
        if abs(correlation[index, reference]) > threshold:
            polarities[index] = polarities[reference] * np.sign(correlation[index, reference])
    return polarities


def iterate_windows(
    blocks: Iterable[np.ndarray], size: int, *, before: int = 0, after: int = 0
) -> Iterator[tuple[np.ndarray, int]]:
    """Split consecutive mono blocks into windows of `size` samples, with context.

    Yields
    ------
    window : numpy.ndarray, shape (samples,)
        Up to `before` samples of context, up to `size` new samples, and up to `after` samples of context.
    start : int
        Index of the first new sample in `window`.
    """
    buffer = np.zeros(0, np.float32)
    pending = []
    start = 0
    for block in blocks:
        pending.append(block)
        if len(buffer) + sum(map(len, pending)) >= start + size + after:
            buffer = np.concatenate([buffer, *pending])
            pending = []
        while len(buffer) >= start + size + after:
            yield buffer[: start + size + after], start
            buffer = buffer[max(start + size - before, 0) :]
            start = min(start + size, before)
    buffer = np.concatenate([buffer, *pending])
    for index in range(start, len(buffer), size):
        yield buffer[max(index - before, 0) :][: before + size + after], min(index, before)


def read_audio(
    path: str | Path, *, sample_rate: float, channel: int | None = None, span_s: Span | None = None
) -> np.ndarray:
    """Read a file as a mono signal.

    Parameters
    ----------
    path : str or Path
        A local audio file.
    sample_rate : int
        Rate of the result, in Hz.
    channel : int, optional
        Channel index. By default the channels are averaged.
    span_s : tuple of float, optional
        Start and stop in seconds. By default the whole file is read.

    Returns
    -------
    numpy.ndarray, shape (samples,)
    """
    source = open_audio(path)

    def concatenate_blocks(blocks: Iterator[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *resample_blocks(blocks, source.rate, sample_rate)])

    if span_s is None:
        return source.process_blocks(concatenate_blocks, channel)
    return concatenate_blocks(source.read_span(span_s, channel))


def read_audio_start(path: str | Path, seconds: int, *, sample_rate: float, channel: int | None = None) -> np.ndarray:
    """Read at most the first `seconds` of a file, zero-padded to at least 50 ms so that it can be plotted."""
    audio = read_audio(path, sample_rate=sample_rate, channel=channel, span_s=(0, seconds))
    return np.pad(audio, (0, max(int(sample_rate / 20) - len(audio), 0)))
