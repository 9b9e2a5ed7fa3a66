"""Comparison of a file's headers with its size, because FFmpeg decodes most truncated files without an error.

These functions take the file's bytes, decode nothing, and raise `EOFError` on truncation.
"""

import re
from mmap import mmap
from typing import Literal, NamedTuple

# Sizes that SoX, arecord, GStreamer and FFmpeg write to a pipe, some rounded to whole frames.
_PLACEHOLDER_RANGES = [(0x7EFFF000, 0x7F000100), (0x7FFEF000, 0x80000100), (0xFFFF0000, 2**32), (2**62, 2**64)]
_ID3_HEADER = re.compile(rb"ID3[\2-\4]\0[\0\x10\x40\x80\xc0]([\0-\x0f][\0-\x7f]{3})")
_NONZERO_BYTE = re.compile(rb"[^\0]")


class _ChunkFormat(NamedTuple):
    first_offset: int
    id_bytes: int
    size_bytes: int
    byte_order: Literal["little", "big"]
    alignment: int
    counted_header_bytes: int = 0  # included in each chunk's size


_CHUNK_FORMATS = {
    **dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _ChunkFormat(12, 4, 4, "little", 2)),
    b"FORM": _ChunkFormat(12, 4, 4, "big", 2),
    b"riff": _ChunkFormat(40, 16, 8, "little", 8, counted_header_bytes=24),
    b"caff": _ChunkFormat(8, 4, 8, "big", 1),
}


def find_id3_tags(data: bytes) -> dict[int, int]:
    """Map the offset of each ID3v2 tag that begins in `data` to its size in bytes."""
    return {match.start(): _get_tag_size(match) for match in _ID3_HEADER.finditer(data)}


def _get_tag_size(header: re.Match[bytes]) -> int:
    return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(header[1])))


def find_stream_start(data: mmap) -> int:
    """Return the first offset after any ID3v2 tags and the zero padding that follows them."""
    offset = 0
    while header := _ID3_HEADER.match(data, offset):
        next_byte = _NONZERO_BYTE.search(data, offset + _get_tag_size(header))
        offset = next_byte.start() if next_byte else len(data)
    return offset


def check_headers(data: mmap) -> dict[int, bytes]:
    """Raise `EOFError` if the file is truncated. Return corrections of wrong size fields, by file offset."""
    start = find_stream_start(data)
    header = data[start : start + 64]
    if header[:4] == b"RIFX":
        raise ValueError("it is a big-endian WAV file, which FFmpeg misreads. Convert it to ordinary WAV")
    if header[8:12] == b"AVI ":
        _check_end(int.from_bytes(header[4:8], "little"), data)
    elif header[:4] in _CHUNK_FORMATS:
        return _check_chunks(data, start, _CHUNK_FORMATS[header[:4]])
    elif header[:4] == b"OggS":
        _check_last_ogg_page(data)
    elif header[:4] == b".snd" and header[8:12] != b"\xff" * 4:
        _check_end(int.from_bytes(header[4:8]) + int.from_bytes(header[8:12]), data)
    elif xing := re.search(rb"(?s)\0{7}(?:Xing|Info)\0{3}[\3\7\13\17].{4}(.{4})", header):
        # Some encoders count the leading tag in the size.
        _check_end(int.from_bytes(xing[1]), data)
    elif segment := re.search(rb"(?s)^\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67\x01(\0.{6})", header):  # Matroska
        _check_end(segment.end() + int.from_bytes(segment[1]), data)
    return {}


def _check_end(declared_end: int, data: mmap) -> None:
    if declared_end > len(data):
        raise EOFError(f"its header declares {declared_end} bytes, and it has {len(data)}")


def _check_chunks(data: mmap, start: int, layout: _ChunkFormat) -> dict[int, bytes]:
    offset = start + layout.first_offset
    rf64_offset = None
    while any(name := data[offset : offset + 4]):
        body = offset + layout.id_bytes + layout.size_bytes
        size_field = slice(offset + layout.id_bytes, body)
        if name == b"ds64":
            rf64_offset = body + 8
        if name == b"data" and rf64_offset:
            size_field = slice(rf64_offset, rf64_offset + 8)
        size = max(int.from_bytes(data[size_field], layout.byte_order) - layout.counted_header_bytes, 0)
        if name in (b"data", b"SSND"):
            return {} if _is_size_correct(data, body, size) else _correct_sizes(len(data), size_field, body, layout)
        offset = body + size + -size % layout.alignment
    return {}


def _correct_sizes(file_size: int, size_field: slice, body: int, layout: _ChunkFormat) -> dict[int, bytes]:
    """Encode sizes that extend the data chunk and, except in CAF, the outer chunk to the end of the file."""
    fields = [(size_field.start, size_field.stop - size_field.start, body)]
    if (outer_body := layout.id_bytes + layout.size_bytes) < layout.first_offset:
        fields.append((layout.id_bytes, layout.size_bytes, outer_body))
    return {
        offset: min(file_size - start + layout.counted_header_bytes, 256**width - 1).to_bytes(width, layout.byte_order)
        for offset, width, start in fields
    }


def _is_size_correct(data: mmap, body: int, size: int) -> bool:
    if body + size > len(data):
        if not any(start <= size < stop for start, stop in _PLACEHOLDER_RANGES):
            _check_end(body + size - 8, data)  # some writers count the chunk header in the size
        return False
    trailer = data[body + size : body + size + 64]
    if re.match(rb"(?s)\0?RIFF.{4}WAVE", trailer):
        raise ValueError("it is several WAV files joined into one. Give the original files")
    # Anything but a chunk, a tag or padding is samples: the recorder never updated the size.
    is_metadata = re.match(rb"(?s)\0{0,7}(\w[\w ]{3}.{0,3}\0|LIST|list|TAG|ID3|APET)", trailer)
    is_padding = len(data) - body - size < 128 or not _NONZERO_BYTE.search(data, body + size)
    return bool(size and (is_metadata or is_padding))


def _check_last_ogg_page(data: mmap) -> None:
    page = data.rfind(b"OggS\0")
    segment_sizes = data[page + 27 : page + 27 + int.from_bytes(data[page + 26 : page + 27])]
    _check_end(page + 27 + len(segment_sizes) + sum(segment_sizes), data)
    if not data[page + 5] & 4:
        raise EOFError("its last Ogg page has no end-of-stream flag")
