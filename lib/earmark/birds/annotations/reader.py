"""Reading annotation files. Events are a table with `onset_s`, `offset_s` and `label`; times are in seconds."""

import csv
import math
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from earmark.birds.annotations.columns import interpret_columns
from earmark.birds.annotations.formats import parse_delimited, parse_json, parse_textgrid, read_notmat
from earmark.birds.annotations.rows import (
    Annotations,
    Row,
    fold_name,
    format_names,
    has_audio_suffix,
    is_same_path,
    normalize_name,
    parse_number,
    parse_times,
    split_name,
)
from earmark.birds.features import FRAME_S
from earmark.io.tables import prefix_errors, read_text

MAX_FILE_MB = 100
MAX_OVERHANG_S = FRAME_S  # tools round times, so those this far outside the audio are clipped

type Labels = str | float | Iterable[str | float]


class _Event(NamedTuple):
    onset_s: float
    offset_s: float
    label: str
    source: tuple[str, ...]


def read_events(
    path: str | Path,
    *,
    ignore: Labels = (),
    duration_s: float | None = None,
    recording: str | Path | None = None,
    label_column: str | None = None,
    channel: int | None = None,
) -> pd.DataFrame:
    r"""Read the events in an Audacity, Raven, Sonic Visualiser, TextGrid, `.not.mat`, CSV or JSON file.

    Parameters
    ----------
    path : str or Path
        The annotation file, of at most 100 MB. An empty file has no events.
    ignore : str, number or iterable of them, optional
        Labels to leave out, such as those for silence or noise: `["n", "-"]`, or one string `"n,-"`. The number 7
        matches "7" and "7.0".
    duration_s : float, optional
        The duration of the audio in seconds. If it is given, later times are an error.
    recording : str or Path, optional
        The recording to select from a table of several: a file name, a stem or a path.
    label_column : str, optional
        The column, JSON field or TextGrid tier that holds the labels. By default it is inferred.
    channel : int, optional
        Channel index, from 0. If the table has a channel column, only that channel's rows are read. Raven's
        `Channel` 1 is channel 0.

    Returns
    -------
    pandas.DataFrame
        Shape `(events, 3)`: `onset_s` and `offset_s` in seconds and `label` as text, sorted by time. Overlapping
        events with the same label are merged, unless they differ in another text column or in their channel.

    Raises
    ------
    ValueError
        If the file is malformed or too large, a row has invalid times, the table describes several recordings and
        `recording` does not select one, or several columns could hold the labels and `label_column` is not given.
    FileNotFoundError
        If `path` does not exist.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(directory.name, "labels.csv")
    >>> _ = path.write_text("file,start,end,call\na.wav,0.6,0.72,tet\na.wav,1.4,1.58,n\nb.wav,0.1,0.3,stack\n")
    >>> read_events(path, recording="a.wav", ignore=["n"])
       onset_s  offset_s label
    0      0.6      0.72   tet
    >>> directory.cleanup()
    """
    path = Path(path).expanduser()
    recording = None if recording is None else str(recording)

    @cache
    def list_known_stems() -> set[str]:
        paths = [recording] if recording else filter(has_audio_suffix, map(str, path.parent.glob("*")))
        return {split_name(name)[0] for name in paths}

    def is_recording(name: str) -> bool:
        return split_name(name)[0] in list_known_stems()

    with prefix_errors(path):
        annotations = read_annotation_file(path, is_recording, label_column)
        rows = _select_rows(annotations, recording, path)
        check_label_column(annotations)
        return build_events(select_channel(rows, channel, annotations.first_channel), ignore, duration_s)


def read_annotation_file(path: Path, is_recording: Callable[[str], bool], label_column: str | None) -> Annotations:
    """Parse a file in the format of its suffix. `is_recording` identifies recording names without a suffix."""
    size = path.stat().st_size
    if size > MAX_FILE_MB * 1e6:
        raise ValueError(f"it has {size / 1e6:.1f} MB, over the limit of {MAX_FILE_MB} MB for annotations")
    suffix = path.suffix.lower()
    if suffix == ".mat":
        if label_column not in (None, "labels"):
            raise ValueError(f"label_column={label_column!r} does not apply to a .not.mat file")
        return Annotations({"": read_notmat(path) if size else []})
    text = read_text(path)
    if not text.strip():
        return Annotations({"": []})
    if suffix == ".textgrid":
        return Annotations({"": parse_textgrid(text, label_column)})
    columns = parse_json(text, label_column) if suffix == ".json" else parse_delimited(text)
    return interpret_columns(columns, label_column, is_recording)


def check_label_column(annotations: Annotations) -> None:
    """Raise `ValueError` if several columns could hold the labels."""
    if len(annotations.label_candidates) > 1:
        candidates = format_names(annotations.label_candidates)
        raise ValueError(f"the labels could be in any of {candidates}. Pass label_column, or rename one to 'label'")


def _select_rows(annotations: Annotations, recording: str | None, path: Path) -> list[Row]:
    rows = annotations.rows
    summary = f"the column '{annotations.recording_column}' names the recordings {format_names(rows)}"
    if recording is None:
        if len(rows) > 1:
            raise ValueError(f"{summary}. Select one with recording=")
        return next(iter(rows.values()))
    if "" in rows:
        is_sidecar = fold_name(path.name).startswith(f"{split_name(recording)[0]}.")
        if annotations.unused_columns and not is_sidecar:
            raise ValueError(f"recording={recording!r} is in none of {format_names(annotations.unused_columns)}")
        return rows[""]
    exact_name = normalize_name(recording)
    matches = [exact_name] if exact_name in rows else [name for name in rows if is_same_path(name, recording)]
    if not matches:
        raise ValueError(f"recording={recording!r} is not in the table: {summary}")
    if len(matches) > 1:
        raise ValueError(f"recording={recording!r} matches {format_names(matches)}. Give more of its path")
    return rows[matches[0]]


def select_channel(rows: list[Row], channel: int | None, first_channel: int | None) -> list[Row]:
    """Return the rows of `channel`, and those of all channels: without a number, or with DAS's -1."""
    if channel is None:
        return rows
    if channel < 0:
        raise ValueError(f"channel must be 0 or more, not {channel}")
    if first_channel is None:
        raise ValueError(
            f"channel={channel} is ambiguous, as the column 'channel' may not count from 0. "
            "Split the table by channel, and remove that column"
        )
    return [row for row in rows if not row.channel or float(row.channel) in (-1, channel + first_channel)]


def split_labels(labels: Labels) -> list[str | float]:
    """Return `ignore` as a list. One string is a CSV row, such as "n,-"; the strings in a list are whole labels."""
    if isinstance(labels, str):
        cells = next(csv.reader([labels.replace("\n", ",")], skipinitialspace=True))
        return [cell.strip() for cell in cells if cell.strip()]
    return list(labels) if isinstance(labels, Iterable) else [labels]


def drop_labels(events: pd.DataFrame | None, ignore: Labels) -> pd.DataFrame | None:
    """Return a table of events with its labels as text, and without those in `ignore`."""
    if events is None:
        return None
    labels = events.get("label", pd.Series("", events.index)).astype(str).fillna("")
    return events.assign(label=labels).loc[~labels.map(_create_label_matcher(ignore)).astype(bool)]


def _create_label_matcher(ignore: Labels) -> Callable[[str], bool]:
    labels = split_labels(ignore)
    if isinstance(ignore, str) and ignore:
        labels.append(ignore)  # it may be one label with a comma
    texts = {unicodedata.normalize("NFC", str(label).strip()) for label in labels}
    numbers = {parse_number(str(label)) for label in labels if not isinstance(label, str)} - {math.nan}
    return lambda label: unicodedata.normalize("NFC", label.strip()) in texts or parse_number(label) in numbers


def build_events(rows: Iterable[Row], ignore: Labels, duration_s: float | None) -> pd.DataFrame:
    """Validate `rows`, drop those with a label in `ignore`, and merge overlapping events."""
    is_ignored = _create_label_matcher(ignore)
    duration_s = math.inf if duration_s is None else duration_s
    events = [_parse_row(row, duration_s) for row in rows if row.onset or row.offset or not is_ignored(row.label)]
    events = [event for event in events if not is_ignored(event.label)]
    table = pd.DataFrame(_merge_overlaps(events), columns=_Event._fields).drop(columns="source")
    return table.astype({"onset_s": float, "offset_s": float, "label": str})


def _parse_row(row: Row, duration_s: float) -> _Event:
    onset_s, offset_s = parse_times(row)
    if not -MAX_OVERHANG_S <= onset_s <= offset_s:
        cause = "a negative time" if min(onset_s, offset_s) < 0 else "its offset before its onset"
        raise ValueError(f"{row.location} has {cause}: {onset_s:g} to {offset_s:g} s")
    if offset_s > duration_s + MAX_OVERHANG_S:
        raise ValueError(
            f"{row.location} ends at {offset_s:g} s, after the audio's duration_s={duration_s:g}. "
            "Times must be in seconds, not in samples or milliseconds"
        )
    onset_s, offset_s = (min(max(0.0, time_s), duration_s) for time_s in (onset_s, offset_s))
    return _Event(onset_s, offset_s, row.label.strip(), row.source)


def _merge_overlaps(events: list[_Event]) -> list[_Event]:
    """Merge the overlapping events that have the same label and source."""
    merged: list[_Event] = []
    for event in sorted(set(events), key=lambda event: (event.label, event.source, event)):
        is_same_kind = merged and (event.label, event.source) == (merged[-1].label, merged[-1].source)
        if is_same_kind and event.onset_s < merged[-1].offset_s - 1e-9:
            merged[-1] = merged[-1]._replace(offset_s=max(merged[-1].offset_s, event.offset_s))
        else:
            merged.append(event)
    return sorted(merged)
