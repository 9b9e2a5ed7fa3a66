"""Interpretation of a table's columns as times, recordings and labels."""

import math
import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from earmark.birds.annotations import headers
from earmark.birds.annotations.rows import (
    Annotations,
    NotAnnotationError,
    Row,
    format_names,
    has_audio_suffix,
    normalize_name,
    parse_number,
)
from earmark.io.tables import Column, find_column

# Numbers, dates, Booleans and missing values.
_NON_TEXT = re.compile(r"[-+\d][\d\s.,:/+%TZeE-]*+(?<!^-)|\.\d++|nan?|n/a|none|null|-?inf|true|false", re.IGNORECASE)
_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|somme|(?P<mean>mean|average)):?", re.IGNORECASE)
_MISSING = re.compile("None|NA|nan")


def interpret_columns(
    columns: list[Column], label_column: str | None, is_recording: Callable[[str], bool]
) -> Annotations:
    """Assign roles to `columns`, and group the rows by recording."""
    if not (time_keys := headers.find_time_keys({column.key for column in columns})):
        raise NotAnnotationError("it has no onsets and offsets")
    onsets, ends = (find_column(columns, key) for key in time_keys)
    _drop_rows(columns, _find_summary_rows(columns, onsets, ends))

    others = [column for column in columns if column not in (onsets, ends)]
    selected = [] if label_column is None else [_find_named_column(others, label_column)]
    others = [column for column in others if column.cells and column not in selected]
    recordings = _find_recording_column(others, is_recording)
    others = [column for column in others if column is not recordings]
    names = _get_recording_names(recordings, others)
    defined_keys = ["label", "labels", "name" if onsets.key == "startseconds" else "annotation"]
    defined_keys += [] if onsets.separator else ["cluster"]  # WhisperSeg's JSON
    candidates = selected or _find_label_columns(others, names, defined_keys)
    labels = candidates[0].cells if len(candidates) == 1 else {}
    file_starts = _compute_file_starts(onsets, find_column(others, "fileoffsets"), recordings)

    rows: dict[str, list[Row]] = {name: [] for name in names.values()} or {"": []}
    for location in onsets.cells | ends.cells:
        onset, end = (column.get_numeric_cell(location) for column in (onsets, ends))
        # DAS declares a label, and other tools a silent recording, in a row without times.
        if {onset.lower(), end.lower()} <= {"", "nan", "na"}:
            continue
        if len(rows) > 1 and location not in names:
            raise ValueError(f"{location} names no recording in the column '{recordings.name}'")
        offset = _add_seconds(end, parse_number(onset)) if ends.key in headers.DURATION_KEYS else end
        onset, offset = (_add_seconds(time, -file_starts.get(location, 0)) for time in (onset, offset))
        rows[names.get(location) or next(iter(rows))].append(Row(location, onset, offset, labels.get(location, "")))
    if onsets.key == "begintimes" and recordings.key.startswith("begin") and not file_starts:
        _check_times_restart(rows, recordings.name)
    unused = [column.name for column in others if _may_name_recordings(column) and column.key not in defined_keys]
    return Annotations(rows, recordings.name, [column.name for column in candidates], unused)


def _parse_time(column: Column, location: str) -> float:
    return parse_number(column.get_numeric_cell(location))


def _add_seconds(time: str, seconds: float) -> str:
    """Add `seconds` to a time. Text that is not a number is kept for the error message."""
    number = parse_number(time)
    return repr(round(number + seconds, 9) + 0.0) if seconds and not math.isnan(number) else time


def _compute_file_starts(onsets: Column, file_offsets: Column, recordings: Column) -> dict[str, float]:
    """Return when each row's file starts. Raven's Begin Time counts from the start of a sequence of files."""
    locations = file_offsets.cells if onsets.key == "begintimes" else {}
    starts = {location: _parse_time(onsets, location) - _parse_time(file_offsets, location) for location in locations}
    if starts and not recordings.cells and np.ptp(list(starts.values())) > 0.01:
        raise ValueError(f"'{file_offsets.name}' shows several recordings. Add the Begin File measurement in Raven")
    return starts if recordings.cells else {}


def _check_times_restart(rows: dict[str, list[Row]], column_name: str) -> None:
    """Refuse a Raven table without File Offset whose times may run on from one recording to the next."""
    onsets = [[parse_number(row.onset) for row in own_rows] for own_rows in rows.values() if own_rows]
    spans = sorted((min(times), max(times)) for times in onsets)
    if len(spans) > 1 and all(previous[1] < following[0] for previous, following in pairwise(spans)):
        raise ValueError(
            f"the column '{column_name}' names the recordings {format_names(rows)}, and Begin Time counts from the "
            "start of their sequence. Add the File Offset measurement in Raven"
        )


def _drop_rows(columns: list[Column], locations: set[str]) -> None:
    for column in columns:
        column.cells = {location: cell for location, cell in column.cells.items() if location not in locations}


def _find_summary_rows(columns: list[Column], onsets: Column, ends: Column) -> set[str]:
    """Find a spreadsheet's rows of sums or means."""
    cells = ((location, cell) for column in columns for location, cell in column.cells.items())
    markers = {location: match for location, cell in cells if (match := _SUMMARY.fullmatch(cell))}
    times = {location: (_parse_time(onsets, location), _parse_time(ends, location)) for location in ends.cells}
    valid_times = {location: pair for location, pair in times.items() if math.isfinite(sum(pair))}
    summary_rows = markers.keys() - valid_times.keys()
    addends = [pair for location, pair in valid_times.items() if location not in markers]
    if not (onsets.has_header and addends):
        return summary_rows
    # "Total" could also be a label, so a row with both times must match the other rows, apart from rounding.
    sums, means = np.sum(addends, axis=0), np.mean(addends, axis=0)
    for location in markers.keys() & valid_times.keys():
        if np.allclose(times[location], means if markers[location]["mean"] else sums, rtol=0, atol=0.0051):
            summary_rows.add(location)
    if not markers and _ends_with_unlabelled_total(columns, times):
        summary_rows.add(next(reversed(times)))
    return summary_rows


def _ends_with_unlabelled_total(columns: list[Column], times: dict[str, tuple[float, float]]) -> bool:
    """Return whether the last row holds the sums of the others, and is the only one with no cell in a text column."""
    *earlier_rows, last_row = times
    text_columns = [column for column in columns if not column.matches_pattern(_NON_TEXT)]
    if times.keys() - {location for column in text_columns for location in column.cells} != {last_row}:
        return False
    addends = [times[location] for location in earlier_rows]
    # The sums of only two rows can be the times of the next event by chance.
    if len(addends) < 2 or (len(addends) == 2 and times[last_row][0] >= np.max(addends)):
        return False
    return bool((np.isclose(times[last_row], np.sum(addends, axis=0), rtol=1e-9) | np.isnan(times[last_row])).all())


def _find_named_column(columns: list[Column], name: str) -> Column:
    matches = [column for column in columns if column.name == name]
    matches = matches or [column for column in columns if column.name.casefold() == str(name).strip().casefold()]
    if len(matches) != 1:
        names = format_names(column.name for column in columns)
        raise ValueError(f"label_column={name!r} must name exactly one of the columns {names}")
    return matches[0]


def _has_audio_names(column: Column) -> bool:
    return 2 * sum(map(has_audio_suffix, column.cells.values())) > len(column.cells)


def _may_name_recordings(column: Column) -> bool:
    is_known = headers.LABEL_KEY.fullmatch(column.key) or headers.METADATA_KEY.fullmatch(column.key)
    return (column.key in ("name", "id", "unnamed") or not is_known) and not column.matches_pattern(_NON_TEXT)


def _find_recording_column(columns: list[Column], is_recording: Callable[[str], bool]) -> Column:
    """Return the column that names recordings, by its header or its cells, or an empty column."""
    columns = [
        column
        for column in columns
        if column.key not in ("label", "annotation") and not column.matches_pattern(_MISSING)
    ]
    named = [column for column in columns if headers.RECORDING_KEY.fullmatch(column.key)]
    unknown = filter(_may_name_recordings, columns)
    matches = (
        [column for column in named if column.key in ("beginpath", "beginfile")]
        or list(filter(_has_audio_names, named))
        or list(filter(_has_audio_names, columns))
        or named
        or [column for column in columns if column.key == "annotpath"]  # crowsetta, without notated_path
        or [column for column in unknown if any(map(is_recording, set(column.cells.values())))]
    )
    return max(matches, key=lambda column: (len(set(column.cells.values())), "path" in column.key), default=Column(""))


def _get_recording_names(recordings: Column, columns: list[Column]) -> dict[str, str]:
    """Return the recording of each row, with its directory if another column holds that."""
    matches = [column for column in columns if column.key in headers.DIRECTORY_KEYS and not _has_audio_names(column)]
    prefixes = {location: f"{cell}/" for column in matches for location, cell in column.cells.items()}
    return {location: normalize_name(prefixes.get(location, "") + name) for location, name in recordings.cells.items()}


def _find_label_columns(columns: list[Column], names: dict[str, str], defined_keys: list[str]) -> list[Column]:
    """Return the columns that could hold the labels. The first of `defined_keys` that is present takes priority."""
    for key in defined_keys:
        if defined := [column for column in columns if column.key == key]:
            return defined
    synonyms = [key for key in headers.SPECIES_KEYS if any(column.key == key for column in columns)][1:]
    candidates = [column for column in columns if _may_hold_labels(column) and column.key not in synonyms]
    named = [column for column in candidates if headers.LABEL_KEY.fullmatch(column.key)]
    # A column that is constant in each recording is a file-level field, unless its header says otherwise.
    specific = {column for column in named if column.key not in (*headers.SPECIES_KEYS, "name")}
    per_event = [column for column in candidates if column in specific or _varies_within_recording(column, names)]
    if len(named) == 1 and named[0].key in (*headers.SPECIES_KEYS, "name", "cluster") and named[0] in per_event:
        return named
    constant = named or (candidates if len(candidates) == 1 else [])
    return per_event or constant or [column for column in columns if column.name == headers.FILE_LABEL]


def _may_hold_labels(column: Column) -> bool:
    is_path = headers.RECORDING_KEY.fullmatch(column.key) or column.key in headers.DIRECTORY_KEYS
    if is_path or _has_audio_names(column) or column.name == headers.FILE_LABEL:
        return False
    is_metadata = headers.METADATA_KEY.fullmatch(column.key) or column.matches_pattern(_NON_TEXT)
    return bool(headers.LABEL_KEY.fullmatch(column.key)) or not is_metadata


def _varies_within_recording(column: Column, names: dict[str, str]) -> bool:
    pairs = {(names.get(location), cell) for location, cell in column.cells.items()}
    return len(pairs) > len({name for name, _ in pairs})
