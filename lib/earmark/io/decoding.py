"""Decoding of local files with FFmpeg, through PyAV.

Blocks are float32 arrays of shape (channels, samples), with a full scale of 1.
"""

import io
import itertools
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import soxr
from av.container import InputContainer

from earmark.io.containers import check_headers, find_id3_tags, find_stream_start

BLOCK_SAMPLES = 2**18
MAX_RATE = 10_000_000
# Self-contained formats only: playlists and concatenation scripts would make FFmpeg open other files or URLs.
_DEMUXERS = "wav,w64,aiff,caf,flac,ogg,mp3,aac,mov,matroska,asf,avi,au,amr,wv,ape,tta,ac3,eac3,nistsphere,ircam,voc"
# Without max_probe_packets, each 16-bit WAV is searched at length for a compressed stream.
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "max_probe_packets": "1"}


class NoAudioStreamError(ValueError):
    """A readable container, such as a video, has no audio stream."""


class _PatchedFile(io.FileIO):
    """A file whose bytes at some offsets are replaced. FFmpeg gets no path, so it cannot take one for a URL."""

    def __init__(self, path: Path, patches: dict[int, bytes], *, is_mpeg: bool) -> None:
        super().__init__(path)
        self.patches = dict(patches)
        self.is_mpeg = is_mpeg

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


class Decoder:
    """The first audio stream of a file, with the `rate` (Hz) and number of `channels` of its first frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.stat().st_size:
            raise ValueError(f"{path} is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                self.patches = check_headers(data)
            except EOFError as error:
                raise ValueError(f"{path} is cut short: {error}") from None
            except ValueError as error:
                raise ValueError(f"{path} is not supported: {error}") from None
            stream_start = find_stream_start(data)
            self.is_mpeg = data[stream_start : stream_start + 1] == b"\xff"
            self.options = _OPTIONS | {"skip_initial_bytes": str(stream_start)}
            if data[8:12] == b"WAVE" or data[:4] == b"riff":
                self.options["max_size"] = str(BLOCK_SAMPLES)  # bytes in a packet; small packets are slow
        with self._open_container() as container:
            stream = container.streams.audio[0]
            first_frame = next(decode_frames(container), None)
            if first_frame is None:
                raise ValueError(f"{path} holds no samples")
            self.rate = first_frame.sample_rate
            self.channels = first_frame.layout.nb_channels
            if not 1 <= self.rate <= MAX_RATE:
                raise ValueError(f"{path} is damaged: its sample rate is {self.rate} Hz")
            # The share of the declared samples that an intact file must give; edit lists can trim a few.
            share = {"flac": 1, "mov": 0.98}.get(container.format.name.split(",")[0], 0)
            self.min_frame_count = int(share * (stream.duration or 0) * (stream.time_base or 0) * self.rate)

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        try:
            file = _PatchedFile(self.path, self.patches, is_mpeg=self.is_mpeg)
            with file, av.open(file, "r", container_options=self.options) as container:
                if not container.streams.audio:
                    raise NoAudioStreamError(f"{self.path} is not audio: it has no audio stream")
                codec = container.streams.audio[0].codec_context
                if codec is None or "g726" in codec.name:  # for G.721 and G.726, FFmpeg can return noise
                    raise ValueError(f"{self.path} uses an unsupported codec, such as G.721. Convert it to PCM")
                if (container.format.name, codec.name) == ("caf", "alac"):
                    codec.options = {"flags2": "+skip_manual"}  # or FFmpeg trims the last packet twice
                yield container
        except av.FFmpegError as error:
            raise ValueError(f"{self.path} is not audio, or is damaged or cut short: {error.strerror}") from None

    def decode(self) -> Iterator[np.ndarray]:
        """Yield the whole stream. Blocks have `BLOCK_SAMPLES` samples, except at the end and where the rate changes."""
        position = 0
        with self._open_container() as container:
            for block in self._convert_frames(decode_frames(container)):
                position += block.shape[1]
                yield block
        if position < self.min_frame_count:
            raise ValueError(f"{self.path} is cut short: it ends after {position} samples")

    def _convert_frames(self, frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
        """Convert to the first frame's rate and channel count, which can change where files were joined."""
        for (rate, channels), group in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.nb_channels)):
            blocks: Iterable[np.ndarray] = map(_convert_to_array, _merge_frames(group))
            if channels != self.channels:
                blocks = (np.tile(block.mean(axis=0), (self.channels, 1)) for block in blocks)
            yield from (block for block in resample_blocks(blocks, rate, self.rate, self.channels) if block.size)


def decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Decode the first audio stream from the container's current position."""
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()  # type: ignore[misc]
        except av.InvalidDataError:
            if container.format.name != "mp3":  # tags and padding can lie between MP3 frames
                raise


def _merge_frames(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Merge short frames inside FFmpeg, because one array per frame costs more than decoding it."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the FIFO rejects gaps in timestamps
        fifo.write(frame)
        while fifo.samples >= BLOCK_SAMPLES and (merged := fifo.read(BLOCK_SAMPLES)):
            yield merged
    if merged := fifo.read():
        yield merged


def _convert_to_array(frame: av.AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    block = samples.astype(np.float32, order="C", copy=False)
    if samples.dtype.kind == "u":
        block -= 128
    if samples.dtype.kind != "f":
        block *= 2.0 ** (1 - frame.format.bits)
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
