"""Parsers of the annotation formats."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from earmark.birds.annotations.headers import FILE_LABEL, RECORDING_KEY, find_time_keys
from earmark.birds.annotations.rows import NotAnnotationError, Row, format_names, names_audio_file
from earmark.io.tables import SEPARATORS, Column, find_table, normalize_header, parse_columns

# A time and the separator after it. A comma is a decimal comma only if another separator follows.
_FIRST_CELL = re.compile(r'\s*+"?-?\.?\d[\d.]*+(?:,\d++(?=(?:[eE]-?\d++)?"?[\t;|]))?(?:[eE][-+]?\d++)?"? *+([\t;,|])')
_SPACED_TIMES = re.compile(r"^ *+(-?[\d.]++) ++(-?[\d.]++)(?: ++|$)", re.MULTILINE)
_FIRST_TEXT_CELL = re.compile(rf'\s*+"?([^"\n{SEPARATORS}]++)')
_INTEGER = re.compile(r"-?\d++")
_NUMBER = re.compile(r"-?\d++([.,]\d++)?")
_NANOSECONDS = re.compile(r"-?\d++[.,]\d{9}")  # Sonic Visualiser's precision; Audacity's is microseconds

TEXTGRID_EMPTY_LABEL = "(no label)"  # stands for an empty label, as a blank interval is not an event
_MAX_FIELD_LENGTH = 4096  # a file-level field is repeated for each event

# Possessive quantifiers never backtrack, so tokenizing takes linear time.
_TOKEN = re.compile(
    r"""
      "(?P<string>(?:[^"]++|"")*+)"
    | (?P<unterminated_string>")
    | <(?P<flag>\w++)>
    | (?P<number>[-+.]?\d[^\s"!]*+|-\.\d++)
    | ![^\n]*+ | \[[ \d]*+\] | [^\s"=]++
    """,
    re.VERBOSE,
)


def parse_delimited(text: str) -> list[Column]:
    """Return the columns of a table, with inferred headers if it has none."""
    lines = text.split("\n")
    if columns := find_table(lines, find_time_keys):
        return columns
    if (match := _FIRST_TEXT_CELL.match(text)) and names_audio_file(match[1].strip()):
        return _parse_event_list(lines)
    if not _FIRST_CELL.match(text):
        text = _SPACED_TIMES.sub(r"\1\t\2\t", text)
        lines = text.split("\n")
    if not (match := _FIRST_CELL.match(text)):
        raise NotAnnotationError(
            "it does not begin with an Audacity label, and no header names onset_s and offset_s. Add such a header"
        )
    return parse_columns(lines, match[1], _infer_header(parse_columns(lines, match[1], [""] * 5)))


def _parse_event_list(lines: list[str]) -> list[Column]:
    """Parse sed_eval's headerless rows: file, an optional scene, onset, offset and label."""
    separator = next((separator for separator in SEPARATORS if any(separator in line for line in lines)), "\t")
    for header in (["file", "onset", "offset", "label"], ["file", "location", "onset", "offset", "label", "", ""]):
        with suppress(ValueError):  # the rows have more cells
            columns = parse_columns(lines, separator, header)
            if any(map(_NUMBER.match, columns[header.index("onset")].cells.values())):
                return columns
    raise NotAnnotationError("it begins with a file name, and has no header. Add one: file,onset_s,offset_s,label")


def _infer_header(columns: list[Column]) -> list[str]:
    """Distinguish Audacity's columns from those of a Sonic Visualiser region layer. Refuse ambiguous ones."""
    times, values, durations, fourth, fifth = columns
    has_nanoseconds = times.matches_pattern(_NANOSECONDS) and not values.matches_pattern(_NANOSECONDS)
    has_durations = durations.matches_pattern(_NUMBER) and not durations.matches_pattern(_INTEGER)
    has_integer_values = values.matches_pattern(_INTEGER) and not times.matches_pattern(_INTEGER)
    if has_durations and (has_nanoseconds or (has_integer_values and fourth.cells)):
        return ["time", "value", "duration", *(["level"] if fifth.cells else []), "label"]
    if has_nanoseconds or (has_durations and (has_integer_values or times.separator != "\t")):
        headers = "onset_s,offset_s or time,value,duration"
        raise ValueError(f"its second column could hold offsets or values. Add a header: {headers}")
    has_confidences = times.separator == "\t" and not has_durations and fourth.matches_pattern(_NUMBER)  # BirdNET
    return ["onset", "offset", "label", *(["confidence"] if has_confidences else [])]


def parse_json(text: str, label_column: str | None) -> list[Column]:
    """Return a column for each field of the events."""
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    except RecursionError:
        raise NotAnnotationError("its JSON is nested too deeply") from None
    events = _transpose_lists(content, label_column) if isinstance(content, dict) else content
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise NotAnnotationError('it needs the lists "onset" and "offset", or a list of objects with those fields')
    names = dict.fromkeys(name for event in events for name in event) if events else ("onset", "offset")
    columns = {name: Column(name) for name in names}
    for number, event in enumerate(events, 1):
        for name, value in event.items():
            if value is not None and (cell := str(value).strip()):
                columns[name].cells[f"row {number}"] = cell
    return list(columns.values())


def _transpose_lists(content: dict[str, Any], label_column: str | None) -> list[dict[str, Any]] | None:
    """Return the fields of each event, or None if `content` has no lists of times."""
    lists = {name: values for name, values in content.items() if isinstance(values, list)}
    names_by_key = {normalize_header(name): name for name in lists}
    if not (time_keys := find_time_keys(names_by_key)):
        return None
    event_count = len(lists[names_by_key[time_keys[0]]])
    for key, name in names_by_key.items():
        if len(lists[name]) != event_count and key in (*time_keys, "label", "labels", "name", "annotation", "cluster"):
            raise ValueError(f"it has {event_count} onsets and {len(lists[name])} values in {name!r}")
    parallel = {name: values for name, values in lists.items() if len(values) == event_count}
    fields = _select_file_fields(content, label_column)
    events = [fields | dict(zip(parallel, values, strict=True)) for values in zip(*parallel.values(), strict=True)]
    # A row without times or a label declares a silent recording.
    return events or [dict.fromkeys([*fields, *parallel]) | {"file": fields.get("file")}]


def _select_file_fields(content: dict[str, Any], label_column: str | None) -> dict[str, str]:
    """Select the recording, the label and `label_column` from the scalar fields."""
    fields: dict[str, str] = {}
    for name, value in content.items():
        key = normalize_header(name)
        is_label = key in ("label", "labels", "name", "annotation", "species", "cluster")
        if isinstance(value, str | int | float) and (name == label_column or is_label or RECORDING_KEY.fullmatch(key)):
            role = FILE_LABEL if is_label else "file"
            fields.setdefault(name if name == label_column else role, str(value)[:_MAX_FIELD_LENGTH])
    return fields


def read_notmat(path: Path) -> list[Row]:
    """Return the events in the file at `path`."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, squeeze_me=True, variable_names=["onsets", "offsets", "labels"])
        # squeeze_me turns the arrays of a single-event file into scalars.
        onsets, offsets = (np.ravel(variables[name]) / 1000 for name in ("onsets", "offsets"))
        labels = variables["labels"] if isinstance(variables["labels"], str) else np.ravel(variables["labels"])
    except Exception as error:  # loadmat raises many exception types for a damaged file
        raise ValueError(f"it is not a .not.mat file of evsonganaly ({error!r})") from error
    if not len(onsets) == len(offsets) == len(labels):
        raise ValueError(f"it has {len(onsets)} onsets, {len(offsets)} offsets and {len(labels)} labels")
    events = enumerate(zip(onsets, offsets, labels, strict=True), 1)
    return [Row(f"row {number}", str(onset), str(offset), str(label)) for number, (onset, offset, label) in events]


def parse_textgrid(text: str, tier_name: str | None = None) -> list[Row]:
    """Return the non-blank intervals of all interval tiers, or only of those named `tier_name`."""
    tokens = (match for match in _TOKEN.finditer(text) if match.lastgroup)
    _, object_class, _, _, flag = _read_tokens(tokens, "string", "string", "number", "number", "flag")
    if object_class != "TextGrid":
        raise ValueError(f"it holds a Praat {object_class[:40]!r}, not a TextGrid")
    tier_count = int(*_read_tokens(tokens, "number")) if flag == "exists" else 0
    tiers = [_read_tier(tokens) for _ in range(tier_count)]
    if next(tokens, None):
        raise ValueError("the TextGrid has more tiers or intervals than its sizes declare")
    if tier_name is not None and tier_name not in (names := [tier.name for tier in tiers]):
        raise ValueError(f"label_column={tier_name!r} is not one of the tiers {format_names(names)}")
    tiers = [tier for tier in tiers if tier_name in (None, tier.name)]
    rows = [row for tier in tiers for row in tier.rows]
    if point_tiers := format_names(tier.name for tier in tiers if tier.point_count):
        cause = f"the point tier {point_tiers} has no durations"
        if not rows:
            raise ValueError(f"{cause}. Mark the events in an interval tier")
        warnings.warn(f"Skipped points in a TextGrid: {cause}. Select a tier with label_column", stacklevel=2)
    return rows


class _Tier(NamedTuple):
    name: str
    rows: list[Row]
    point_count: int


def _read_tier(tokens: Iterator[re.Match[str]]) -> _Tier:
    tier_class, name, _, _, size = _read_tokens(tokens, "string", "string", "number", "number", "number")
    if tier_class == "TextTier":
        points = [_read_tokens(tokens, "number", "string") for _ in range(int(size))]
        return _Tier(name, [], len(points))
    rows = []
    for number in range(1, int(size) + 1):
        onset, offset, text = _read_tokens(tokens, "number", "number", "string")
        if text.strip():
            label = "" if text == TEXTGRID_EMPTY_LABEL else text
            rows.append(Row(f"row {number} of tier {name[:80]}", onset, offset, label, source=(name,)))
    return _Tier(name, rows, 0)


def _read_tokens(tokens: Iterator[re.Match[str]], *token_types: str) -> list[str]:
    values = []
    for token_type in token_types:
        match = next(tokens, None)
        if match is None:
            raise ValueError(f"it is not a complete TextGrid in text format: expected a {token_type} at the end")
        if match.lastgroup != token_type:
            line_number = match.string.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line_number} has {match[0][:40]!r} where a TextGrid has a {token_type}")
        values.append(match[token_type].replace('""', '"'))
    return values
