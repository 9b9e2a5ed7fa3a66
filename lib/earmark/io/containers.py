"""File headers: where the samples are, and whether all of them are present.

FFmpeg decodes most truncated files without an error, and misreads some valid WAV files, so headers are parsed here.
These functions decode nothing. They raise `EOFError` on truncation, and otherwise a `ValueError` whose message
continues the file's name.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from mmap import mmap
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

# Sizes that SoX, arecord, GStreamer and FFmpeg write to a pipe, some rounded to whole frames.
_PLACEHOLDER_RANGES = [(0x7EFFF000, 0x7F000100), (0x7FFEF000, 0x80000100), (0xFFFF0000, 2**32), (2**62, 2**64)]
_CHUNK_HEADER_BYTES = 8
_MAX_IGNORED_BYTES = 128  # after the samples, fewer bytes than this are not audio
_MAX_TRAILER_BYTES = 2**18  # searched for metadata chunks if the size of the samples is wrong
_WAVE_PCM, _WAVE_FLOAT, _WAVE_EXTENSIBLE = 1, 3, 0xFFFE
_OGG_HEADER_BYTES = 27
_OGG_END_OF_STREAM = 4

_NONZERO_BYTE = re.compile(rb"[^\0]")
_PADDING = re.compile(rb"\0{0,7}")
_CHUNK_ID = re.compile(rb"(?=\w[\w ]{3})")
_SHORT_CHUNK_HEADER = re.compile(rb"\w[\w ]{3}.{0,3}\0", re.DOTALL)  # an ID, and a size that has a zero byte
_METADATA_ID = re.compile(rb"LIST|list|guan|wamd|iXML|id3 |ID3|TAG|APET")
_WAV_HEADER = re.compile(rb"RIFF.{4}WAVE", re.DOTALL)
_ID3_HEADER = re.compile(
    rb"""ID3
    [\2-\4]\0                          # version
    [\0\x10\x40\x80\xc0]               # flags
    (?P<size>[\0-\x0f][\0-\x7f]{3})    # seven bits in each byte
    """,
    re.VERBOSE,
)
_XING_HEADER = re.compile(
    rb"""\0{7}                         # the end of the first MP3 frame's empty side information
    (?:Xing|Info)
    \0{3}[\3\7\13\17]                  # flags, with those of the next two fields set
    .{4}                               # frame count
    (?P<size>.{4})
    """,
    re.VERBOSE | re.DOTALL,
)
_MATROSKA_HEADER = re.compile(
    rb"""\x1a\x45\xdf\xa3 .*?          # the EBML element
    \x18\x53\x80\x67                   # the ID of the segment
    \x01 (?P<size>\0.{6})              # an unknown size has all bits set, and does not match
    """,
    re.VERBOSE | re.DOTALL,
)
_AUDIO_SIGNATURE = re.compile(
    rb"""(RIFF|RIFX|RF64|BW64) .{4} WAVE
    | FORM .{4} AIF[FC]
    | .{4} ftypM4A
    | riff\x2e\x91 | caff\0 | fLaC | OggS\0 | ID3[\2-\4]\0 | \.snd\0 | wvpk | NIST_1A
    """,
    re.VERBOSE | re.DOTALL,
)


class PcmLayout(NamedTuple):
    """Uncompressed, interleaved samples, which occupy `size` bytes of a file from `offset`."""

    offset: int
    size: int
    rate: float
    channels: int
    sample_bytes: int
    dtype: str  # int32 for 3-byte samples
    unused_high_bits: int = 0


@dataclass
class Header:
    """How to read a file: directly if it has a `pcm` layout, else with FFmpeg from `stream_start`."""

    stream_start: int = 0
    patches: dict[int, bytes] = field(default_factory=dict)  # corrections of wrong size fields, by file offset
    pcm: PcmLayout | None = None


class _ChunkFormat(NamedTuple):
    first_offset: int
    id_bytes: int
    size_bytes: int
    byte_order: Literal["little", "big"]
    alignment: int
    counted_header_bytes: int = 0  # included in each chunk's size
    data_prefix_bytes: int = 0  # in the chunk of samples, before them

    def read_size(self, size_field: bytes) -> int:
        return max(int.from_bytes(size_field, self.byte_order) - self.counted_header_bytes, 0)

    def encode_size(self, size: int, width: int) -> bytes:
        return min(size + self.counted_header_bytes, 256**width - 1).to_bytes(width, self.byte_order)


_CHUNK_FORMATS = {
    **dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _ChunkFormat(12, 4, 4, "little", 2)),
    b"RIFX": _ChunkFormat(12, 4, 4, "big", 2),
    b"FORM": _ChunkFormat(12, 4, 4, "big", 2, data_prefix_bytes=8),  # AIFF
    b"riff": _ChunkFormat(40, 16, 8, "little", 8, counted_header_bytes=24),  # Wave64
    b"caff": _ChunkFormat(8, 4, 8, "big", 1, data_prefix_bytes=4),
}


def has_audio_signature(path: Path) -> bool:
    """Return whether a file begins as one of the common audio formats does."""
    with path.open("rb") as file:
        return bool(_AUDIO_SIGNATURE.match(file.read(12)))


def find_id3_tags(data: bytes) -> dict[int, int]:
    """Map the offset of each ID3v2 tag that begins in `data` to its size in bytes."""
    return {match.start(): _get_tag_size(match) for match in _ID3_HEADER.finditer(data)}


def _get_tag_size(header: re.Match[bytes]) -> int:
    return len(header[0]) + sum(byte << 7 * index for index, byte in enumerate(reversed(header["size"])))


def parse_header(data: mmap) -> Header:
    """Parse a file's header, after any ID3v2 tags and their padding, and compare it with the file's size."""
    start = 0
    while tag := _ID3_HEADER.match(data, start):
        next_byte = _NONZERO_BYTE.search(data, start + _get_tag_size(tag))
        start = next_byte.start() if next_byte else len(data)
    header = data[start : start + 64]
    signature = header[:4]
    if header[8:12] == b"AVI ":
        _check_end(int.from_bytes(header[4:8], "little"), data)
    elif signature in _CHUNK_FORMATS:
        parsed = _parse_chunks(data, start, _CHUNK_FORMATS[signature])
        if signature == b"RIFX" and not parsed.pcm:
            raise ValueError("is a compressed big-endian WAV file, which is not supported. Convert it to PCM")
        return parsed
    elif signature == b"OggS":
        _check_last_ogg_page(data)
    elif signature == b".snd" and header[8:12] != b"\xff" * 4:  # AU: the offset and the size of the samples
        _check_end(int.from_bytes(header[4:8]) + int.from_bytes(header[8:12]), data)
    elif xing := _XING_HEADER.search(header):
        _check_end(int.from_bytes(xing["size"]), data)  # not from `start`: some encoders count the leading tag
    elif segment := _MATROSKA_HEADER.match(header):
        _check_end(segment.end() + int.from_bytes(segment["size"]), data)
    return Header(start)


def _check_end(declared_end: int, data: mmap) -> None:
    if declared_end > len(data):
        raise EOFError(f"its header declares {declared_end} bytes, and it has {len(data)}")


def _check_last_ogg_page(data: mmap) -> None:
    page = data.rfind(b"OggS\0")
    table = page + _OGG_HEADER_BYTES
    segment_count = int.from_bytes(data[table - 1 : table])
    _check_end(table + segment_count + sum(data[table : table + segment_count]), data)
    flags = data[page + 5]
    if not flags & _OGG_END_OF_STREAM:
        raise EOFError("its last Ogg page has no end-of-stream flag")


def _parse_chunks(data: mmap, start: int, chunks: _ChunkFormat) -> Header:
    offset = start + chunks.first_offset
    wave_format = b""
    rf64_size_field = None
    while any(name := data[offset : offset + 4]):
        body = offset + chunks.id_bytes + chunks.size_bytes
        size_field = (name == b"data" and rf64_size_field) or slice(offset + chunks.id_bytes, body)
        size = chunks.read_size(data[size_field])
        if name == b"ds64":
            rf64_size_field = slice(body + 8, body + 16)
        elif name == b"fmt ":
            wave_format = data[body : body + min(size, 40)]
        elif name in (b"data", b"SSND"):
            true_size = _measure_data_chunk(data, body, size, chunks)
            if true_size <= chunks.data_prefix_bytes:
                raise ValueError("holds no samples")
            header = Header(start, pcm=_parse_wave_format(wave_format, data, body, true_size, chunks.byte_order))
            if true_size != size:
                header.patches[size_field.start] = chunks.encode_size(true_size, size_field.stop - size_field.start)
                if (outer_body := chunks.id_bytes + chunks.size_bytes) < chunks.first_offset:  # CAF has none
                    header.patches[chunks.id_bytes] = chunks.encode_size(len(data) - outer_body, chunks.size_bytes)
            return header
        offset = body + size + -size % chunks.alignment
    return Header(start)


def _measure_data_chunk(data: mmap, body: int, size: int, chunks: _ChunkFormat) -> int:
    """Return the true size of the chunk of samples, which begins at `body` and declares `size` bytes."""
    end = body + size
    if size and end == len(data):
        return size
    next_offset = _skip_padding(data, end)
    if _WAV_HEADER.match(data, next_offset):
        raise ValueError("is several WAV files joined into one. Give the original files")
    if _METADATA_ID.match(data, next_offset) or _is_trailer(data, next_offset, chunks):
        return size
    available_size = next(_find_trailers(data, body, chunks), len(data)) - body
    if size > available_size:
        # Recorders count the chunk's header in its size, or write the size of the file or of its outer chunk.
        file_sizes = (len(data), body + available_size)
        is_miscounted = any(size in (file_size, file_size - _CHUNK_HEADER_BYTES) for file_size in file_sizes)
        if not is_miscounted and not any(low <= size < high for low, high in _PLACEHOLDER_RANGES):
            _check_end(end - _CHUNK_HEADER_BYTES, data)
        return available_size
    is_padding = available_size - size < _MAX_IGNORED_BYTES or not _NONZERO_BYTE.search(data, end)
    if size and (is_padding or _SHORT_CHUNK_HEADER.match(data, next_offset)):
        return size
    return available_size  # the recorder never updated the size


def _skip_padding(data: mmap, offset: int) -> int:
    padding = _PADDING.match(data, min(offset, len(data)))
    return padding.end() if padding else offset


def _find_trailers(data: mmap, body: int, chunks: _ChunkFormat) -> Iterator[int]:
    offsets = (match.start() for match in _CHUNK_ID.finditer(data, max(body, len(data) - _MAX_TRAILER_BYTES)))
    return (offset for offset in offsets if _is_trailer(data, offset, chunks))


def _is_trailer(data: mmap, offset: int, chunks: _ChunkFormat, max_chunk_count: int = 32) -> bool:
    """Return whether whole chunks fill the file from `offset` to its end."""
    body = offset + chunks.id_bytes + chunks.size_bytes
    size = chunks.read_size(data[offset + chunks.id_bytes : body])
    if not (_CHUNK_ID.match(data, offset) and 0 < size <= len(data) - body and max_chunk_count):
        return False
    next_offset = _skip_padding(data, body + size)
    return next_offset == len(data) or _is_trailer(data, next_offset, chunks, max_chunk_count - 1)


def _parse_wave_format(chunk: bytes, data: mmap, offset: int, size: int, byte_order: str) -> PcmLayout | None:
    """Parse the format chunk of a WAV file. Return None unless the samples are plain integers or floats."""
    order = "<" if byte_order == "little" else ">"
    fields = struct.unpack(f"{order}HHIIHH8xI", chunk.ljust(28, b"\0")[:28])
    tag, channels, rate, _, frame_bytes, bits, subformat = fields
    is_extensible = tag == _WAVE_EXTENSIBLE
    sample_bytes = (bits + 7) // 8
    if 0 < channels * sample_bytes < frame_bytes and frame_bytes % channels == 0:
        sample_bytes = frame_bytes // channels
    dtypes = {
        _WAVE_PCM: {1: "u1", 2: "i2", 3: "i4", 4: "i4", 8: "i8"},
        _WAVE_FLOAT: {4: "f4", 8: "f8"},
    }
    dtype = dtypes.get(subformat if is_extensible else tag, {}).get(sample_bytes)
    is_cool_edit_float = (tag, bits, chunk[16:]) == (_WAVE_PCM, 32, b"\2\0\1\0")
    if not dtype or not channels or is_cool_edit_float:
        return None
    layout = PcmLayout(offset, size, rate, channels, sample_bytes, order + dtype)
    return _resolve_24_in_32(layout, data) if (tag, bits, sample_bytes) == (_WAVE_PCM, 24, 4) else layout


def _resolve_24_in_32(layout: PcmLayout, data: mmap) -> PcmLayout | None:
    """Tell from the samples which of three encodings a plain header with 24 bits in 4 bytes stands for."""
    first_byte = _NONZERO_BYTE.search(data, layout.offset)
    start = first_byte.start() - (first_byte.start() - layout.offset) % 4 if first_byte else layout.offset
    excerpt = data[start : min(start + 2**16, layout.offset + layout.size)]
    words = np.frombuffer(excerpt, layout.dtype, len(excerpt) // 4)
    high_bytes = (words >> 24) & 0xFF
    float_exponents = (words[words != 0] >> 23) & 0xFF
    if ((float_exponents > 100) & (float_exponents < 152)).all():
        return None  # Cool Edit's floats, with a full scale of 2**23, which FFmpeg reads
    is_right_justified = (words & 0xFF).any() and np.isin(high_bytes, [0, 0xFF]).all()  # as ALSA's S24_LE
    return layout._replace(unused_high_bits=8 if is_right_justified else 0)


def find_rec_file(path: Path) -> Path | None:
    """Return the .rec file that holds the header of an evsonganaly .cbin file, if `path` is one and has one."""
    if path.suffix.lower() != ".cbin":
        return None
    candidates = (path.with_suffix(".rec"), path.with_suffix(".REC"), path.with_name(f"{path.name}.rec"))
    return next(filter(Path.is_file, candidates), None)


def parse_cbin_header(path: Path) -> Header:
    """Parse the .rec file of a .cbin file, which holds only big-endian 16-bit samples."""
    rec_path = find_rec_file(path)
    if rec_path is None:
        raise ValueError(f"needs {path.stem}.rec beside it, which gives its sample rate and channel count")
    lines = re.findall(r"(?m)^\s*(\w+) *=\s*(\d+\.?\d*(?:e[-+]?\d)?\d?)\s*$", rec_path.read_text("latin-1").lower())
    values = {key: float(value) for key, value in lines}
    rate = values.get("adfreq")
    channels = int(values.get("chans", 0))
    if not rate or not channels:
        raise ValueError(f"needs the lines 'ADFREQ = <sample rate>' and 'Chans = <channel count>' in {rec_path.name}")
    size = path.stat().st_size
    frame_count = size // (2 * channels)
    declared_count = int(values.get("samples", 0))  # of one channel, or of all
    if frame_count < declared_count != frame_count * channels:
        raise EOFError(f"{rec_path.name} declares {declared_count} samples, and it has {frame_count}")
    return Header(pcm=PcmLayout(0, size, rate, channels, sample_bytes=2, dtype=">i2"))
