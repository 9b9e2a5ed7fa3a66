"""Decoding of local files: PCM with NumPy, and everything else with FFmpeg, through PyAV.

Blocks are float32 arrays of shape (channels, samples), with a full scale of 1. Sample indices count from a file's first
sample, on the recording's own timeline: a span that the file omits is filled with silence.
"""

import io
import itertools
import mmap
import struct
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import av
import numpy as np
import soxr
from av.container import InputContainer

from earmark.io.containers import Header, PcmLayout, find_id3_tags, parse_cbin_header, parse_header

BLOCK_SAMPLES = 2**18
MAX_RATE = 10_000_000
MAX_GAP_HOURS = 48  # in all of a file
MIN_GAP_S = 0.015  # Matroska rounds timestamps, and a lost Opus packet lasts 20 ms
_GAP_FRAME_COUNT = 8  # consecutive frames that must be late; fewer are jitter
_MAX_DISCARDED_SAMPLES = 16 * BLOCK_SAMPLES  # to start further in, seek
# Self-contained formats only: playlists and concatenation scripts would make FFmpeg open other files or URLs.
_DEMUXERS = "wav,w64,aiff,caf,flac,ogg,mp3,aac,mov,matroska,asf,avi,au,amr,wv,ape,tta,ac3,eac3,nistsphere,ircam,voc"
_TIMESTAMPED_FORMATS = ("matroska", "mov", "ogg", "asf", "flac")

# AudioMoth replaces silence with a marker of 256 samples. Its first 32 are the bits, as -1 and 1 and lowest first,
# of the number of such lengths that it replaces. The others are 0.
_MARKER_SAMPLES = 256
_MARKER_BITS = 32
_MARKER_END = np.array([-1] * 4 + [0] * (_MARKER_SAMPLES - _MARKER_BITS), "<i2").tobytes()  # the high bits are unset


class NoAudioStreamError(ValueError):
    """A readable container, such as a video, has no audio stream."""


class Decoder(Protocol):
    """A signal with a sample `rate` in Hz. `frame_count` is its length, if that is known without decoding."""

    rate: float
    channels: int
    frame_count: int | None

    def decode(self, start: int = 0) -> Iterator[np.ndarray]:
        """Yield the blocks from sample index `start` to the end. None is empty or longer than `BLOCK_SAMPLES`."""


def open_decoder(path: Path) -> Decoder:
    """Open the first audio stream of a file. Raise `ValueError` if the file is empty, truncated or not audio."""
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            header = parse_cbin_header(path) if path.suffix.lower() == ".cbin" else parse_header(data)
        except EOFError as error:
            raise ValueError(f"{path} is truncated: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
    decoder = _PcmDecoder(path, header.pcm) if header.pcm else _FFmpegDecoder(path, header)
    if not 1 <= decoder.rate <= MAX_RATE:
        raise ValueError(f"{path} is damaged: its sample rate is {decoder.rate} Hz")
    if decoder.frame_count == 0:
        raise ValueError(f"{path} holds no samples")
    return decoder


class ArrayDecoder:
    """The `Decoder` of an array of shape (channels, samples)."""

    def __init__(self, samples: np.ndarray, rate: float) -> None:
        self.samples = samples
        self.rate = rate
        self.channels = len(samples)
        self.frame_count: int | None = samples.shape[1]

    def decode(self, start: int = 0) -> Iterator[np.ndarray]:
        """Yield copies of the samples from index `start`."""
        for index in range(start, self.samples.shape[1], BLOCK_SAMPLES):
            yield np.array(self.samples[:, index : index + BLOCK_SAMPLES], np.float32, order="C")


class _PcmDecoder:
    """Reads samples directly. FFmpeg takes longer to open a short WAV file than a network takes to classify it."""

    def __init__(self, path: Path, layout: PcmLayout) -> None:
        self.path = path
        self.layout = layout
        self.rate = layout.rate
        self.channels = layout.channels
        self.frame_bytes = layout.channels * layout.sample_bytes
        # Each run of stored samples: its start and stop on the timeline, and the silence that was omitted before it.
        self.runs = []
        run_start = omitted_count = 0
        markers = _find_silence_markers(path, layout) if (layout.dtype, layout.channels) == ("<i2", 1) else []
        for index, silence_count in markers:
            self.runs.append((run_start, index + omitted_count, omitted_count))
            run_start = index + omitted_count + silence_count
            omitted_count += silence_count - _MARKER_SAMPLES
            _check_gaps(path, omitted_count / max(self.rate, 1))
        self.frame_count: int | None = layout.size // self.frame_bytes + omitted_count
        self.runs.append((run_start, self.frame_count, omitted_count))

    def decode(self, start: int = 0) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            for run_start, run_stop, omitted_count in self.runs:
                yield from _generate_silence(self.channels, run_start - start)
                for index in range(max(start, run_start), run_stop, BLOCK_SAMPLES):
                    file.seek(self.layout.offset + (index - omitted_count) * self.frame_bytes)
                    yield self._read_block(file, min(BLOCK_SAMPLES, run_stop - index))
                start = max(start, run_stop)

    def _read_block(self, file: io.BufferedReader, frame_count: int) -> np.ndarray:
        dtype = np.dtype(self.layout.dtype)
        data = file.read(frame_count * self.frame_bytes)
        if len(data) < frame_count * self.frame_bytes:
            raise ValueError(f"{self.path} is truncated: it shrank while it was read")
        if self.layout.sample_bytes == 3:
            # Overlapping 32-bit words, each with a byte of its neighbour as the lowest.
            padded = b"\0" + data if self.layout.dtype.startswith("<") else data + b"\0"
            samples = np.ndarray(len(data) // 3, dtype, padded, strides=3) & ~0xFF
        else:
            samples = np.frombuffer(data, dtype)
        if self.layout.unused_high_bits:
            samples = samples << self.layout.unused_high_bits
        return _convert_to_float(samples.reshape(frame_count, self.channels).T)


def _find_silence_markers(path: Path, layout: PcmLayout) -> Iterator[tuple[int, int]]:
    """Yield the sample index of each of AudioMoth's markers, and the number of samples that it replaces."""
    with path.open("rb") as file:
        for start in range(0, layout.size // 2, BLOCK_SAMPLES):
            file.seek(layout.offset + 2 * start)
            data = file.read(min(2 * (BLOCK_SAMPLES + _MARKER_SAMPLES - 1), layout.size - 2 * start))
            prefix_bytes = 2 * _MARKER_SAMPLES - len(_MARKER_END)
            offset = -1
            while (offset := data.find(_MARKER_END, offset + 1 + prefix_bytes) - prefix_bytes) >= 0:
                bits = np.frombuffer(data, "<i2", _MARKER_BITS, offset)
                count = sum(1 << index for index, bit in enumerate(bits) if bit == 1)
                if offset % 2 == 0 and count and (np.abs(bits) == 1).all():
                    yield start + offset // 2, count * _MARKER_SAMPLES


class _PatchedFile(io.FileIO):
    """A file whose bytes at some offsets are replaced. FFmpeg gets no path, so it cannot take one for a URL."""

    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(path)
        self.patches = dict(header.patches)
        self.seek(header.stream_start)
        self.is_mpeg = super().read(1) == b"\xff"
        self.seek(0)

    def read(self, size: int | None = -1) -> bytes:
        position = self.tell()
        data = super().read(size)
        if self.is_mpeg:  # where MP3 files were joined, FFmpeg would take parts of a tag for frames
            self.patches = {start: patch for start, patch in self.patches.items() if start + len(patch) > position}
            self.patches |= {position + index: bytes(length) for index, length in find_id3_tags(data).items()}
        for offset, patch in self.patches.items():
            index = max(offset - position, 0)
            overlap = patch[max(position - offset, 0) : max(position + len(data) - offset, 0)]
            data = data[:index] + overlap + data[index + len(overlap) :]
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:  # a damaged header gave the offset
            return -1


class _FFmpegDecoder:
    """Converts to the rate and channel count of the first frame, which can change where files were joined."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.header = header
        self.frame_count: int | None = None
        with self._open_container() as container:
            self.format = container.format.name.split(",")[0]
            first_frame = next(self._decode_frames(container), None)
            if first_frame is None:
                raise ValueError(f"{path} holds no samples")
            self.rate: float = first_frame.sample_rate
            self.channels = first_frame.layout.nb_channels
            self.first_pts = first_frame.pts or 0
            stream = container.streams.audio[0]
            self.declared_count = round((stream.duration or 0) * (stream.time_base or 0) * self.rate)
            self.fixed_frame_size = 0
            if self.format == "flac":
                min_size, max_size = struct.unpack_from(">HH", stream.codec_context.extradata or bytes(4))
                self.fixed_frame_size = max_size if min_size == max_size else 0

    def decode(self, start: int = 0) -> Iterator[np.ndarray]:
        is_far = start > _MAX_DISCARDED_SAMPLES
        if is_far and self.format != "flac":
            # Seeking in lossy streams is not sample-exact, and decoding from the start for each span is quadratic.
            yield from _decode_to_temporary_file(self).decode(start)
            return
        with self._open_container() as container:
            frames = self._decode_frames(container)
            position = 0
            if is_far:
                # FLAC's timestamps are sample indices. Seeking reaches a frame at or before `start`, if there is one.
                container.seek(self.first_pts + start, stream=container.streams.audio[0])
                first_frames = list(itertools.islice(frames, 1))
                position = (first_frames[0].pts or 0) - self.first_pts if first_frames else start
                frames = itertools.chain(first_frames, frames)
            for block in self._convert_frames(frames):
                if position + block.shape[1] > start:
                    yield block[:, max(start - position, 0) :]
                position += block.shape[1]
        self._check_length(position)

    def _check_length(self, frame_count: int) -> None:
        # Only the last frame of a FLAC stream is short, so then a larger declared length is the recorder's mistake.
        if self.fixed_frame_size and frame_count % self.fixed_frame_size:
            return
        min_fraction = {"flac": 1, "mov": 0.98}.get(self.format, 0)  # edit lists can trim a few samples
        if frame_count < min_fraction * self.declared_count:
            lengths = f"its header declares {self.declared_count} samples, and it has {frame_count}"
            raise ValueError(f"{self.path} is truncated: {lengths}")

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        options = {
            "format_whitelist": _DEMUXERS,
            "protocol_whitelist": "none",
            "skip_initial_bytes": str(self.header.stream_start),
        }
        try:
            with (
                _PatchedFile(self.path, self.header) as file,
                av.open(file, "r", container_options=options) as container,
            ):
                if not container.streams.audio:
                    raise NoAudioStreamError(f"{self.path} is not audio: it has no audio stream")
                codec = container.streams.audio[0].codec_context
                if codec is None or "g726" in codec.name:  # for G.721 and G.726, FFmpeg can return noise
                    raise ValueError(f"{self.path} uses an unsupported codec, such as G.721. Convert it to PCM")
                if (container.format.name, codec.name) == ("caf", "alac"):
                    codec.options = {"flags2": "+skip_manual"}  # or FFmpeg trims the last packet twice
                yield container
        except av.FFmpegError as error:
            raise ValueError(f"{self.path} is not audio, or is damaged or truncated: {error.strerror}") from None

    def _decode_frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        for packet in container.demux(audio=0):
            try:
                yield from packet.decode()  # type: ignore[misc]
            except av.InvalidDataError:
                if self.format != "mp3":  # tags and padding can lie between MP3 frames
                    raise

    def _convert_frames(self, frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
        timed_frames = (
            _measure_gaps(frames) if self.format in _TIMESTAMPED_FORMATS else zip(frames, itertools.repeat(0.0))
        )
        silence_count = 0
        for (rate, channels, gaps_s), group in itertools.groupby(
            timed_frames, lambda pair: (pair[0].sample_rate, pair[0].layout.nb_channels, pair[1])
        ):
            _check_gaps(self.path, gaps_s)
            yield from _generate_silence(self.channels, round(gaps_s * self.rate) - silence_count)
            silence_count = round(gaps_s * self.rate)
            blocks: Iterable[np.ndarray] = _merge_frames(frame for frame, _ in group)
            if channels != self.channels:
                blocks = (np.tile(block.mean(axis=0), (self.channels, 1)) for block in blocks)
            yield from (block for block in resample_blocks(blocks, rate, self.rate, self.channels) if block.size)


@lru_cache(maxsize=4)
def _decode_to_temporary_file(decoder: Decoder) -> Decoder:
    """Decode to an unnamed file, which is deleted when it leaves the cache."""
    with tempfile.TemporaryFile() as file:
        file.writelines(block.T.tobytes() for block in decoder.decode())
        file.flush()
        return ArrayDecoder(np.memmap(file, np.float32, "r").reshape(-1, decoder.channels).T, decoder.rate)


def _measure_gaps(frames: Iterator[av.AudioFrame]) -> Iterator[tuple[av.AudioFrame, float]]:
    """Pair each frame with the total duration of the gaps before it: the delay that its successors share."""
    pending: deque[av.AudioFrame] = deque()
    delays_s: deque[float] = deque()
    expected_s = None
    delay_s = gaps_s = 0.0
    while True:
        for frame in itertools.islice(frames, _GAP_FRAME_COUNT - len(pending)):
            if frame.time is not None:
                if expected_s is None or frame.time - expected_s < delay_s - 1:  # chained streams restart their times
                    expected_s = frame.time - delay_s
                delay_s = frame.time - expected_s
            if expected_s is not None:
                expected_s += frame.samples / frame.sample_rate
            pending.append(frame)
            delays_s.append(delay_s)
        if not pending:
            return
        if min(delays_s) > gaps_s + MIN_GAP_S:
            gaps_s = min(delays_s)
        delays_s.popleft()
        yield pending.popleft(), gaps_s


def _check_gaps(path: Path, gaps_s: float) -> None:
    if gaps_s > 3600 * MAX_GAP_HOURS:
        raise ValueError(f"{path} omits {gaps_s / 3600:.0f} hours of its timeline, and the limit is {MAX_GAP_HOURS}")


def _generate_silence(channels: int, frame_count: int) -> Iterator[np.ndarray]:
    for start in range(0, frame_count, BLOCK_SAMPLES):
        yield np.zeros((channels, min(BLOCK_SAMPLES, frame_count - start)), np.float32)


def _merge_frames(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Merge short frames inside FFmpeg, because one array per frame costs more than decoding it."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the FIFO rejects gaps in timestamps
        fifo.write(frame)
        while fifo.samples >= BLOCK_SAMPLES and (merged := fifo.read(BLOCK_SAMPLES)):
            yield _convert_to_block(merged)
    if merged := fifo.read():
        yield _convert_to_block(merged)


def _convert_to_block(frame: av.AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray()
    return _convert_to_float(samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T)


def _convert_to_float(samples: np.ndarray) -> np.ndarray:
    block = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "u":
        block -= 128
    if samples.dtype.kind != "f":
        block *= 2.0 ** (1 - 8 * samples.itemsize)
    return block


def resample_blocks(
    blocks: Iterable[np.ndarray], old_rate: float, new_rate: float, channels: int | None = None
) -> Iterator[np.ndarray]:
    """Resample consecutive blocks as one signal. They are (samples,), or (channels, samples) if `channels` is given."""
    if old_rate == new_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(old_rate, new_rate, channels or 1)
    for block in blocks:
        yield stream.resample_chunk(np.ascontiguousarray(block.T)).T
    yield stream.resample_chunk(np.zeros((0, channels) if channels else 0, np.float32), last=True).T
