"""Interpretation of a table's columns as times, recordings and labels.

Each row becomes an event, is a known placeholder or summary, or is an error.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from earmark.birds.annotations import headers
from earmark.birds.annotations.rows import (
    Annotations,
    NotAnnotationError,
    Row,
    format_names,
    names_audio_file,
    normalize_name,
    parse_number,
    parse_times,
)
from earmark.io.tables import Column, check_decimal_marks, find_column, list_locations

# Numbers, dates, Booleans and missing values.
_NON_TEXT = re.compile(r"[-+\d][\d\s.,:/+%TZeE-]*+(?<!^-)|\.\d++|nan?|n/a|none|null|-?inf|true|false", re.IGNORECASE)
_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|somme|(?P<mean>mean|average)):?", re.IGNORECASE)
_MISSING = re.compile(r"|nan?|n/a|none|null", re.IGNORECASE)
_NO_EVENT = re.compile(rf"{_MISSING.pattern}|no[ _]?calls?|silen(ce|t)|-", re.IGNORECASE)
_PRESENT = re.compile(r"1([.,]0+)?|true", re.IGNORECASE)
_PRESENT_OR_ABSENT = re.compile(r"[01]([.,]0+)?|true|false", re.IGNORECASE)

type _Names = dict[str, str]  # the recording of each row, by location
type _Labels = dict[str, list[str]]  # the labels of each row's events, by location


def interpret_columns(
    columns: list[Column], label_column: str | None, is_recording: Callable[[str], bool]
) -> Annotations:
    """Assign roles to `columns`, and group the rows by recording."""
    onsets, ends = _find_time_columns(columns)
    _drop_rows(columns, _find_summary_rows(columns, onsets, ends))

    fields = [column for column in columns if column not in (onsets, ends)]
    selected = [] if label_column is None else [_find_named_column(fields, label_column)]
    fields = [column for column in fields if column.cells and column not in selected]
    recordings = _find_recording_column(fields, is_recording)
    fields = [column for column in fields if column is not recordings]
    names = _get_recording_names(recordings, fields)

    defined_keys = _list_defined_label_keys(onsets)
    candidates = selected or _find_defined_labels(fields, defined_keys) or _infer_label_columns(fields, names)
    file_offsets = find_column(fields, "fileoffsets")
    rows = _build_rows(list_locations(columns), onsets, ends, fields)
    rows = _drop_placeholders(rows, onsets, fields, candidates)
    rows = _subtract_file_starts(rows, onsets, file_offsets, recordings)
    labels = _read_class_labels(rows, fields, candidates) or _read_labels(rows, candidates)
    rows = [row._replace(label=label) for row in rows for label in labels[row.location]]

    rows_by_name = _group_by_recording(rows, names, recordings.name)
    if onsets.key == headers.RAVEN_ONSET_KEY and not file_offsets.cells:
        _check_times_restart(rows_by_name, recordings)
    unused = [column.name for column in fields if _may_name_recordings(column) and column.key not in defined_keys]
    first_channel = _infer_first_channel(onsets, recordings, find_column(fields, "channel"))
    return Annotations(rows_by_name, recordings.name, [column.name for column in candidates], unused, first_channel)


# Times


def _find_time_columns(columns: list[Column]) -> tuple[Column, Column]:
    """Return the column of onsets, and that of offsets or durations."""
    if not (time_keys := headers.find_time_keys({column.key for column in columns})):
        raise NotAnnotationError("it has no onsets and offsets")
    onsets, ends = (find_column(columns, key) for key in time_keys)
    for column in (onsets, ends):
        _check_unit(column)
    check_decimal_marks([onsets, ends])
    return onsets, ends


def _check_unit(column: Column) -> None:
    if column.key.endswith(headers.SAMPLE_UNITS):
        raise ValueError(f"its times are in samples or frames, in '{column.name}'. Convert them to seconds")


def _read_seconds(column: Column, location: str) -> str:
    cell = column.get_numeric_cell(location)
    if column.key.endswith(headers.MILLISECOND_UNITS) and not math.isnan(parse_number(cell)):
        return repr(round(float(cell) / 1000, 9))
    return "" if _MISSING.fullmatch(cell) else cell


def _add_seconds(time: str, seconds: float) -> str:
    """Add `seconds` to a time. Text that is not a number is kept for the error message."""
    number = parse_number(time)
    return repr(round(number + seconds, 9) + 0.0) if seconds and not math.isnan(number + seconds) else time


def _subtract_file_starts(rows: list[Row], onsets: Column, file_offsets: Column, recordings: Column) -> list[Row]:
    """Count times from each row's own file. Raven's Begin Time counts from the start of a sequence of files."""
    if onsets.key != headers.RAVEN_ONSET_KEY or not (file_offsets.cells and rows):
        return rows
    starts_s = [parse_number(row.onset) - parse_number(_read_seconds(file_offsets, row.location)) for row in rows]
    if not recordings.cells:
        if np.ptp(starts_s) > 0.01:
            raise ValueError(f"'{file_offsets.name}' shows several recordings. Add the Begin File measurement in Raven")
        return rows
    return [
        row._replace(onset=_add_seconds(row.onset, -start_s), offset=_add_seconds(row.offset, -start_s))
        for row, start_s in zip(rows, starts_s, strict=True)
    ]


def _check_times_restart(rows_by_name: dict[str, list[Row]], recordings: Column) -> None:
    """Refuse a Raven table without File Offset whose times may run on from one recording to the next."""
    onsets = [[parse_number(row.onset) for row in rows] for rows in rows_by_name.values() if rows]
    spans = sorted((min(times), max(times)) for times in onsets)
    is_sequence = len(spans) > 1 and all(previous[1] < following[0] for previous, following in pairwise(spans))
    if is_sequence and recordings.key.startswith("begin"):
        raise ValueError(
            f"the column '{recordings.name}' names the recordings {format_names(rows_by_name)}, and Begin Time counts "
            "from the start of their sequence. Add the File Offset measurement in Raven"
        )


# Rows


def _build_rows(locations: list[str], onsets: Column, ends: Column, fields: list[Column]) -> list[Row]:
    """Return the rows without their labels."""
    selections, channels = find_column(fields, "selection"), find_column(fields, "channel")
    source_columns = [column for column in fields if _may_identify_source(column)]
    sources: dict[tuple[str, str], tuple[str, ...]] = {}
    rows = []
    for location in locations:
        onset, end = _read_seconds(onsets, location), _read_seconds(ends, location)
        offset = _add_seconds(end, parse_number(onset)) if ends.key in headers.DURATION_KEYS else end
        source = tuple(column.cells.get(location, "") for column in source_columns)
        # Raven lists a selection once for each view. With one source, those rows merge.
        source = sources.setdefault((selections.cells.get(location, location), onset), source)
        rows.append(Row(location, onset, offset, "", source, channels.cells.get(location, "")))
    return rows


def _may_identify_source(column: Column) -> bool:
    return bool(headers.SOURCE_KEY.fullmatch(column.key)) or not column.matches_pattern(_NON_TEXT)


def _drop_placeholders(rows: list[Row], onsets: Column, fields: list[Column], candidates: list[Column]) -> list[Row]:
    """Drop the rows that declare a silent recording or an unused label. Any other row without times is an error."""
    spare_times = [column for column in fields if column.key in headers.BOUNDARY_KEYS]
    species = [column for column in fields + candidates if column.key in headers.SPECIES_KEYS]

    def is_placeholder(row: Row) -> bool:
        if row.onset:
            return any(column.cells.get(row.location) == "nocall" for column in species)  # BirdNET
        for column in spare_times:
            if parse_number(column.get_numeric_cell(row.location)) > 0:
                _check_unit(column)
                raise ValueError(f"{row.location} has a time in '{column.name}', and none in '{onsets.name}'")
        if onsets.key == headers.DAS_ONSET_KEY:
            return not row.offset or parse_number(row.offset) == 0
        return not row.offset and all(_NO_EVENT.fullmatch(column.cells.get(row.location, "")) for column in candidates)

    return [row for row in rows if not is_placeholder(row)]


def _drop_rows(columns: list[Column], locations: set[str]) -> None:
    for column in columns:
        column.cells = {location: cell for location, cell in column.cells.items() if location not in locations}


def _find_summary_rows(columns: list[Column], onsets: Column, ends: Column) -> set[str]:
    """Find a spreadsheet's rows of sums or means."""
    cells = ((location, cell) for column in columns for location, cell in column.cells.items())
    markers = {location: match for location, cell in cells if (match := _SUMMARY.fullmatch(cell))}
    times = {
        location: [parse_number(column.get_numeric_cell(location)) for column in (onsets, ends)]
        for location in ends.cells
    }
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


def _ends_with_unlabelled_total(columns: list[Column], times: dict[str, list[float]]) -> bool:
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


# Recordings and channels


def _has_audio_names(column: Column) -> bool:
    counts = Counter(column.cells.values())
    return 2 * sum(count for cell, count in counts.items() if names_audio_file(cell)) > counts.total()


def _may_name_recordings(column: Column) -> bool:
    is_known = headers.LABEL_KEY.fullmatch(column.key) or headers.METADATA_KEY.fullmatch(column.key)
    return (column.key in ("name", "id", "unnamed") or not is_known) and not column.matches_pattern(_NON_TEXT)


def _find_recording_column(columns: list[Column], is_recording: Callable[[str], bool]) -> Column:
    """Return the column that names recordings, by its header or its cells, or an empty column."""
    columns = [column for column in columns if column.key not in ("label", "annotation")]
    columns = [column for column in columns if not column.matches_pattern(_MISSING)]
    named = [column for column in columns if headers.RECORDING_KEY.fullmatch(column.key)]
    unknown = filter(_may_name_recordings, columns)
    matches = (
        [column for column in named if column.key in ("beginpath", "beginfile", headers.KALEIDOSCOPE_FILE_KEY)]
        or list(filter(_has_audio_names, named))
        or list(filter(_has_audio_names, columns))
        or named
        or [column for column in columns if column.key == "annotpath"]  # crowsetta, without notated_path
        or [column for column in unknown if any(map(is_recording, set(column.cells.values())))]
    )
    return max(matches, key=lambda column: (len(set(column.cells.values())), "path" in column.key), default=Column(""))


def _get_recording_names(recordings: Column, columns: list[Column]) -> _Names:
    """Return the recording of each row, with its directory if another column holds that."""
    matches = [column for column in columns if column.key in headers.DIRECTORY_KEYS and not _has_audio_names(column)]
    prefixes = {location: f"{cell}/" for column in matches for location, cell in column.cells.items()}
    return {location: normalize_name(prefixes.get(location, "") + name) for location, name in recordings.cells.items()}


def _group_by_recording(rows: list[Row], names: _Names, column_name: str) -> dict[str, list[Row]]:
    rows_by_name: dict[str, list[Row]] = {name: [] for name in names.values()} or {"": []}
    for row in rows:
        if len(rows_by_name) > 1 and row.location not in names:
            raise ValueError(f"{row.location} names no recording in the column '{column_name}'")
        rows_by_name[names.get(row.location) or next(iter(rows_by_name))].append(row)
    return rows_by_name


def _infer_first_channel(onsets: Column, recordings: Column, channels: Column) -> int | None:
    """Return the number that the table gives to the first channel, or None if that is unknown."""
    numbers = set(map(parse_number, channels.cells.values()))
    if any(map(math.isnan, numbers)):
        return None
    if 0 in numbers or onsets.key == headers.DAS_ONSET_KEY or recordings.key == headers.KALEIDOSCOPE_FILE_KEY:
        return 0
    return 1 if onsets.key == headers.RAVEN_ONSET_KEY or not numbers else None


# Labels


def _find_named_column(columns: list[Column], name: str) -> Column:
    matches = [column for column in columns if column.name == name]
    matches = matches or [column for column in columns if column.name.casefold() == str(name).strip().casefold()]
    if len(matches) != 1:
        names = format_names(column.name for column in columns)
        raise ValueError(f"label_column={name!r} must name exactly one of the columns {names}")
    return matches[0]


def _list_defined_label_keys(onsets: Column) -> list[str]:
    """List the keys that hold the labels by definition of the table's format, by priority."""
    keys = ["label", "labels", "name" if onsets.key == headers.DAS_ONSET_KEY else "annotation"]
    return keys if onsets.separator else [*keys, "cluster"]  # WhisperSeg's JSON


def _find_defined_labels(columns: list[Column], defined_keys: list[str]) -> list[Column]:
    for key in defined_keys:
        if defined := [column for column in columns if column.key == key]:
            return defined
    # Kaleidoscope fills MANUAL ID only in the rows that a user has reviewed.
    identifications = [column for key in headers.KALEIDOSCOPE_LABEL_KEYS for column in columns if column.key == key]
    merged = Column("MANUAL ID")
    for column in reversed(identifications):
        merged.cells |= column.cells
    return [merged] if identifications else []


def _infer_label_columns(columns: list[Column], names: _Names) -> list[Column]:
    """Return the columns that could hold the labels: those with per-event values, or else file-level ones."""
    synonyms = [key for key in headers.SPECIES_KEYS if any(column.key == key for column in columns)][1:]
    candidates = [column for column in columns if _may_hold_labels(column) and column.key not in synonyms]
    named = [column for column in candidates if headers.LABEL_KEY.fullmatch(column.key)]
    per_event = [column for column in candidates if _is_per_event(column, names)]
    if len(named) == 1 and named[0] in per_event and named[0].key in (*headers.SPECIES_KEYS, "name", "cluster"):
        return named
    file_level = named or (candidates if len(candidates) == 1 else [])
    return per_event or file_level or [column for column in columns if column.name == headers.FILE_LABEL]


def _may_hold_labels(column: Column) -> bool:
    is_path = headers.RECORDING_KEY.fullmatch(column.key) or column.key in headers.DIRECTORY_KEYS
    if is_path or _has_audio_names(column) or column.name == headers.FILE_LABEL:
        return False
    is_metadata = headers.METADATA_KEY.fullmatch(column.key) or column.matches_pattern(_NON_TEXT)
    return bool(headers.LABEL_KEY.fullmatch(column.key)) or not is_metadata


def _is_per_event(column: Column, names: _Names) -> bool:
    """Return whether the header says that `column` describes events, or its values vary within a recording."""
    if headers.LABEL_KEY.fullmatch(column.key) and column.key not in (*headers.SPECIES_KEYS, "name"):
        return True
    pairs = {(names.get(location), cell) for location, cell in column.cells.items()}
    return len(pairs) > len({name for name, _ in pairs})


def _read_labels(rows: list[Row], candidates: list[Column]) -> _Labels:
    cells = candidates[0].cells if len(candidates) == 1 else {}
    return {row.location: [cells.get(row.location, "")] for row in rows}


def _read_class_labels(rows: list[Row], fields: list[Column], candidates: list[Column]) -> _Labels:
    """Read a table with a 0/1 column for each class, as OpenSoundscape saves it. Return no labels for any other."""
    has_times = any(math.isfinite(parse_number(row.onset)) for row in rows)
    if not has_times or any(headers.LABEL_KEY.fullmatch(column.key) for column in candidates):
        return {}
    selected = [column for column in candidates if column not in fields]
    numeric = [column for column in selected or fields if _may_be_class(column)]
    classes = [column for column in numeric if column.matches_pattern(_PRESENT_OR_ABSENT)]
    has_clips = bool(numeric) and _are_consecutive_clips(rows)
    if has_clips and len(rows) > 1 and not (classes or candidates):
        names = format_names(column.name for column in numeric)
        raise ValueError(f"its rows are clips with scores in {names}. Convert the scores to 0 or 1, or add labels")
    if not classes or (candidates and not has_clips):
        return {}
    labels = {
        row.location: [column.name for column in classes if _PRESENT.fullmatch(column.cells.get(row.location, ""))]
        for row in rows
    }
    has_other_labels = candidates != selected
    if not all(labels.values()) and (has_other_labels or not has_clips):
        for row in rows:
            parse_times(row)  # an invalid time also makes clips seem irregular
        names = format_names(column.name for column in classes)
        raise ValueError(f"rows with 0 in {names} may not be events. Remove them, or name a column 'label'")
    return {} if has_other_labels else labels


def _may_be_class(column: Column) -> bool:
    is_known = headers.METADATA_KEY.fullmatch(column.key) or headers.SOURCE_KEY.fullmatch(column.key)
    is_time = column.key in headers.BOUNDARY_KEYS or column.key in headers.DURATION_KEYS
    return bool(column.name) and not (is_known or is_time) and column.matches_pattern(_NON_TEXT)


def _are_consecutive_clips(rows: list[Row]) -> bool:
    """Return whether most rows have one duration and leave no gap from 0 s, so that they also cover silence."""
    onsets_s, offsets_s = np.array([(parse_number(row.onset), parse_number(row.offset)) for row in rows]).T
    durations_s = offsets_s - onsets_s
    is_full_clip = np.isclose(durations_s, durations_s.max(), atol=1e-3)  # a file's last clip can be shorter
    has_gap = np.diff(np.unique(onsets_s)) > durations_s.max() + 1e-3
    return bool(onsets_s.min() == 0 and is_full_clip.mean() > 0.5 and has_gap.sum() <= len(has_gap) / 2)
