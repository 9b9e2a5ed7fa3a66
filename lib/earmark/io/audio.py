"""Audio input, from files and arrays.

Samples are float32 with a full scale of 1. Times are in seconds of the source, and channel indices start at 0.
Audio is read in blocks, so memory does not grow with its duration. The mono signal is the mean of the channels,
after inverting those of opposite polarity.
"""

import itertools
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from earmark.io.decoding import BLOCK_SAMPLES, MAX_RATE, Decoder, decode_frames, resample_blocks

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".webm", ".mkv", ".avi", ".wmv", ".asf", ".ogv")
SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".sph", ".voc"),
    *(".flac", ".wv", ".ape", ".tta", ".ogg", ".oga", ".opus", ".spx", ".mp3", ".mp2", ".mpga", ".aac", ".m4a"),
    *(".m4b", ".m4r", ".3ga", ".3gpp", ".amr", ".weba", ".mka", ".wma", ".ac3", ".eac3"),
    *VIDEO_SUFFIXES,
)
MIN_POLARITY_CORRELATION = 0.2
_POLARITY_STRIDE = 11  # a subsample estimates the correlation at a fraction of the cost

_MAX_DISCARDED_SAMPLES = 16 * BLOCK_SAMPLES
_TIMESTAMP_RESOLUTION_NS = 20_000_000

type Span = tuple[float, float]  # start and stop, in seconds


@dataclass
class AudioSource:
    """A signal with a sample `rate` in Hz. `decode` yields it in blocks of shape (channels, samples)."""

    name: str
    rate: float
    channels: int
    decode: Callable[[], Iterator[np.ndarray]]
    frame_count: int | None = None  # samples per channel; this and `polarities` are measured by the first pass
    polarities: np.ndarray | None = None

    @property
    def duration_s(self) -> float:
        """The duration in seconds, once `process_blocks` has read the signal."""
        return (self.frame_count or 0) / self.rate

    def process_blocks[T](self, function: Callable[[Iterator[np.ndarray]], T], channel: int | None = None) -> T:
        """Call `function` with the consecutive mono blocks, all of which it must consume.

        The polarities are measured while it consumes the plain mean, so that most audio is decoded only once.
        It is called again only if a channel is inverted.
        """
        if self.polarities is None:
            result = function(self.mix_channels(block, channel) for block in self._decode_and_measure())
            if channel is not None or np.all(self.polarities == np.ones(self.channels)):
                return result
        return function(self.mix_channels(block, channel) for block in self.decode())

    def mix_channels(self, block: np.ndarray, channel: int | None) -> np.ndarray:
        """Return the `channel` of `block`, or by default the mean of its channels."""
        if channel is not None and channel not in range(self.channels):
            raise ValueError(f"{self.name} has no channel {channel}: its {self.channels} are numbered from 0")
        if channel is not None or self.channels == 1:
            mono = block[int(channel or 0)]
        else:
            aligned = block if self.polarities is None else block * self.polarities[:, None]
            mono = aligned.sum(axis=0) / self.channels
        if not np.isfinite(mono).all():
            raise ValueError(f"{self.name} holds NaN or infinite samples")
        return mono

    def _decode_and_measure(self) -> Iterator[np.ndarray]:
        frame_count = 0
        covariance = np.zeros((self.channels, self.channels))
        for block in self.decode():
            frame_count += block.shape[1]
            covariance += _compute_scatter_matrix(block[:, ::_POLARITY_STRIDE].copy())
            yield block
        self.frame_count = frame_count
        self.polarities = _estimate_polarities(covariance, frame_count // _POLARITY_STRIDE)


def open_audio(source: str | Path | ArrayLike, sample_rate: float | None = None) -> AudioSource:
    """Open a file path, or an array of shape (samples,) or (channels, samples) with its `sample_rate` in Hz."""
    if not isinstance(source, str | os.PathLike):
        return _open_array(np.asarray(source), sample_rate)
    if sample_rate is not None:
        raise ValueError(f"sample_rate={sample_rate!r} applies only to arrays: the file {source} has its own rate")
    decoder = Decoder(Path(source).expanduser())
    return AudioSource(str(decoder.path), decoder.rate, decoder.channels, decoder.decode)


def _open_array(array: np.ndarray, sample_rate: float | None) -> AudioSource:
    if array.dtype.kind not in "fiu":
        raise TypeError(f"path must be a file path or an array of real numbers, but has dtype {array.dtype}")
    if not isinstance(sample_rate, Real) or not 1 < float(sample_rate) <= MAX_RATE:
        raise ValueError(f"An array needs sample_rate in Hz, up to {MAX_RATE}, but sample_rate={sample_rate!r}")
    if not array.size:
        raise ValueError(f"The array holds no samples: its shape is {array.shape}")
    if array.ndim not in (1, 2) or len(array) > array.shape[-1]:
        raise ValueError(f"The array must have shape (samples,) or (channels, samples), but has shape {array.shape}")
    samples = np.atleast_2d(array)

    def iterate_blocks() -> Iterator[np.ndarray]:
        for start in range(0, samples.shape[1], BLOCK_SAMPLES):
            yield samples[:, start : start + BLOCK_SAMPLES].astype(np.float32, order="C")

    return AudioSource("The array", float(sample_rate), len(samples), iterate_blocks)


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


class _SeekingDecoder(Decoder):
    """A decoder that can start at any sample. `frame_count` is None unless the header gives it exactly."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open_container() as container:
            stream = container.streams.audio[0]
            is_pcm = container.format.name in ("wav", "w64") and stream.codec_context.name.startswith("pcm_")
            self.is_seekable = is_pcm or container.format.name == "flac"
            self.frame_count = stream.duration if is_pcm and not self.patches else None

    def decode_span(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the samples from index `start` to `stop`, or to the end of the file."""
        for position, block in self._decode_near(start):
            if position + block.shape[1] > start:
                yield block[:, max(start - position, 0) : stop - position]
            if position + block.shape[1] >= stop:
                return

    def _decode_near(self, start: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield blocks with the index of their first sample, beginning at or before `start`."""
        if start <= _MAX_DISCARDED_SAMPLES:
            yield from _enumerate_blocks(self.decode(), 0)
        elif self.is_seekable:
            yield from self._seek_and_decode(start)
        else:
            # Seeking in lossy streams is not sample-exact, and decoding from the start for each span is quadratic.
            samples = np.memmap(_write_decoded_copy(self), np.float32, "r").reshape(-1, self.channels)
            for index in range(start, len(samples), BLOCK_SAMPLES):
                yield index, samples[index : index + BLOCK_SAMPLES].T

    def _seek_and_decode(self, start: int) -> Iterator[tuple[int, np.ndarray]]:
        end = start
        with self._open_container() as container:
            container.seek(start, stream=container.streams.audio[0])  # its timestamps are sample indices
            frames = decode_frames(container)
            if first_frame := next(frames, None):
                blocks = self._convert_frames(itertools.chain([first_frame], frames))
                for position, block in _enumerate_blocks(blocks, first_frame.pts or 0):
                    end = position + block.shape[1]
                    yield position, block
        if end < self.min_frame_count:
            raise ValueError(f"{self.path} is cut short: it ends after {end} samples")


def _enumerate_blocks(blocks: Iterator[np.ndarray], position: int) -> Iterator[tuple[int, np.ndarray]]:
    for block in blocks:
        yield position, block
        position += block.shape[1]


@lru_cache(maxsize=4)
def _write_decoded_copy(decoder: Decoder) -> IO[bytes]:
    """Decode to an unnamed temporary file, which is deleted when it leaves the cache."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(block.T.tobytes() for block in decoder.decode())
    file.flush()
    return file


class AudioFile:
    """An audio file, or the first audio stream of a video file, with its `rate` in Hz and number of `channels`.

    An empty, truncated or non-audio file is a `ValueError`. Damage inside the stream is raised when it is read.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        status = self.path.stat()
        # A file that was just written can change again without a new timestamp, so it is not cached.
        is_recent = 0 <= time.time_ns() - status.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        open_file = _open_file.__wrapped__ if is_recent else _open_file
        self._decoder, self.source = open_file(self.path.absolute(), version)
        self.rate = self._decoder.rate
        self.channels = self._decoder.channels

    @property
    def frames(self) -> int:
        """The number of samples per channel. A compressed file is decoded once to count them."""
        if self.source.frame_count is None:
            self._measure_source()
        return self.source.frame_count or 0

    @property
    def duration_s(self) -> float:
        """The duration in seconds."""
        return self.frames / self.rate

    def read_span(self, span_s: Span, channel: int | None = None) -> Iterator[np.ndarray]:
        """Yield consecutive mono blocks at the file's own rate."""
        start, stop = (round(time_s * self.rate) for time_s in span_s)
        if not 0 <= start <= stop:
            raise ValueError(f"span_s must satisfy 0 <= start <= stop, but is {span_s}")
        if channel is None and self.channels > 1 and self.source.polarities is None:
            self._measure_source()
        for block in self._decoder.decode_span(start, stop):
            yield self.source.mix_channels(block, channel)

    def _measure_source(self) -> None:
        self.source.process_blocks(lambda blocks: deque(blocks, maxlen=0), channel=0)


@lru_cache(maxsize=4096)
def _open_file(path: Path, version: tuple[int, ...]) -> tuple[_SeekingDecoder, AudioSource]:
    """Open a file once per `version`, so that reading many spans does not rescan it."""
    decoder = _SeekingDecoder(path)
    return decoder, AudioSource(str(path), decoder.rate, decoder.channels, decoder.decode, decoder.frame_count)


def read_audio(
    path: str | Path, *, sample_rate: int, channel: int | None = None, span_s: Span | None = None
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
    file = AudioFile(path)

    def concatenate_blocks(blocks: Iterator[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *resample_blocks(blocks, file.rate, sample_rate)])

    if span_s is None:
        return file.source.process_blocks(concatenate_blocks, channel)
    return concatenate_blocks(file.read_span(span_s, channel))


def read_audio_start(path: str | Path, seconds: int, *, sample_rate: int, channel: int | None = None) -> np.ndarray:
    """Read at most the first `seconds` of a file, zero-padded to at least 50 ms so that it can be plotted."""
    audio = read_audio(path, sample_rate=sample_rate, channel=channel, span_s=(0, seconds))
    return np.pad(audio, (0, max(sample_rate // 20 - len(audio), 0)))
