"""What the parsers return: events whose times are still text, grouped by recording."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from earmark.io.audio import SUFFIXES

# The case-folded name of an annotation file. The group is the name or stem of its recording.
SIDECAR_NAME = re.compile(
    r"(.+?)(?:\.not\.mat|\.textgrid|\.json|(?:\.table\.\d+)?\.selections\.txt|_annotations\.csv"
    r"|(?:\.birdnet\.[a-z.]{1,30})?\.(?:csv|tsv|txt))"
)


class NotAnnotationError(ValueError):
    """The file has no onsets and offsets."""


class Row(NamedTuple):
    """An event as written in a file. `location` identifies it in error messages."""

    location: str
    onset: str
    offset: str
    label: str
    source: tuple[str, ...] = ()  # the row's other text, such as the bird; rows that differ in it are not merged
    channel: str = ""


class Annotations(NamedTuple):
    """A file's rows by recording name. The only name is "" if the file names no recording."""

    rows: dict[str, list[Row]]
    recording_column: str = ""
    label_candidates: Sequence[str] = ()  # with more than one, the labels are empty
    unused_columns: Sequence[str] = ()  # text columns that might name recordings
    first_channel: int | None = 0  # the number of the first channel in `Row.channel`; None if it is unknown


def format_names(names: Iterable[str]) -> str:
    """Join the first 20 of `names` for an error message."""
    quoted = [f"'{name[:200]}'" for name in names]
    return ", ".join(quoted[:20]) + (f" and {len(quoted) - 20} more" if len(quoted) > 20 else "")


def parse_number(text: str) -> float:
    """Return the number in `text`, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_times(row: Row) -> tuple[float, float]:
    """Return the onset and the offset of `row`, or raise `ValueError` if one is not a finite number."""
    onset_s, offset_s = parse_number(row.onset), parse_number(row.offset)
    if not (row.onset or row.offset):
        raise ValueError(f"{row.location} has the label {row.label[:40]!r} and no times. Add them, or ignore the label")
    if not math.isfinite(onset_s + offset_s):
        raise ValueError(
            f"{row.location} has {row.onset[:40]!r} and {row.offset[:40]!r}, which are not both times in seconds"
        )
    return onset_s, offset_s


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC form, with forward slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def fold_name(name: str) -> str:
    """Return the form in which file names are compared."""
    return normalize_name(name).casefold()


def has_audio_suffix(name: str) -> bool:
    """Return whether `name` ends with the suffix of an audio format."""
    return name.lower().endswith(SUFFIXES)


def names_audio_file(name: str) -> bool:
    """Return whether `name` identifies an audio file, as both `x.wav` and `x.wav.not.mat` do."""
    return has_audio_suffix(name.lower().removesuffix(".not.mat"))


def split_name(name: str) -> list[str]:
    """Return the case-folded components of a path, last first, without its annotation and audio suffixes."""
    match = SIDECAR_NAME.fullmatch(fold_name(name))
    path = match[1] if match else fold_name(name)
    stem = path.rpartition(".")[0] if has_audio_suffix(path) else path
    return [part for part in reversed(stem.split("/")) if part not in ("", ".", "..")] or [""]


def is_same_path(name: str, other: str) -> bool:
    """Return whether one path is the end of the other, apart from case and suffixes."""
    return all(part == other_part for part, other_part in zip(split_name(name), split_name(other), strict=False))
