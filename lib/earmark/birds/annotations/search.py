"""Assigning the annotation files in a directory to its recordings.

A sidecar file is named after its recording, such as `x.txt` for `x.wav`. A shared table has any name, and a column that
names recordings. File names are compared without case and in Unicode NFC form. Each file that resembles an annotation
is used, or is listed with the reason why not.
"""

import csv
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from earmark.birds.annotations.reader import (
    MAX_FILE_MB,
    Labels,
    build_events,
    check_label_column,
    read_annotation_file,
    select_channel,
    split_labels,
)
from earmark.birds.annotations.rows import (
    SIDECAR_NAME,
    Annotations,
    NotAnnotationError,
    fold_name,
    format_names,
    has_audio_suffix,
    normalize_name,
    parse_number,
    split_name,
)
from earmark.birds.annotations.writer import COMBINED_TABLE_NAME, DEFAULT_LABEL, EXPORT_SUFFIXES
from earmark.io.files import is_hidden, list_files
from earmark.io.tables import prefix_errors

EXPORT_SKIP_REASON = "exports are read only from annotation_directory"

# An export, or a copy of one. Praat replaces the dots in a name with underscores.
_EXPORT_NAME = re.compile(r"(?P<recording>.+)(?P<separator>[._])calls(?![a-z]).*")
_COMBINED_STEM = COMBINED_TABLE_NAME.partition(".")[0]
_ABSOLUTE_PATH = re.compile(r"/|[a-zA-Z]:/")
_TIME_HEADER = re.compile("onset|offset|start|begin", re.IGNORECASE)
_TIME_CELLS = re.compile(r"""\d"?[\t;,|] ?"?\d|\d\.\d++ ++\d|"(onset|start|begin)""", re.IGNORECASE)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
_SUPPORTED_SUFFIXES = (*_TABLE_SUFFIXES, ".textgrid", ".not.mat")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".xml", ".eaf", ".svl", ".jams", ".ann", ".lab", ".lbl", ".mat")


@dataclass(frozen=True)
class AnnotationSource:
    """One recording's rows in one file. A parsing error is kept, so that it fails only that recording."""

    path: Path
    content: Annotations | Exception
    recording_name: str = ""

    @property
    def is_combined(self) -> bool:
        """Whether the file is the table of a whole directory's detections."""
        return self.path.name == COMBINED_TABLE_NAME

    @property
    def is_export(self) -> bool:
        """Whether the file has the name under which one recording's detections were written."""
        return self.path.name.endswith(tuple(EXPORT_SUFFIXES.values())) and not self.is_combined

    def read_events(self, ignore: Labels, duration_s: float, channel: int | None = None) -> pd.DataFrame:
        """Return the validated events, or raise the parsing error."""
        with prefix_errors(self.path):
            if isinstance(self.content, Exception):
                raise self.content
            try:
                check_label_column(self.content)
            except ValueError as error:
                if split_labels(ignore):  # without it, the labels do not affect the times
                    raise
                warnings.warn(f"Skipped the labels of {self.path}: {error}", stacklevel=2)
            rows = select_channel(self.content.rows[self.recording_name], channel, self.content.first_channel)
            events = build_events(rows, ignore, duration_s)
            if len(events) and (events.onset_s == events.offset_s).all():
                raise ValueError("all its events are points, with no duration. Mark their onsets and offsets")
            return events


class AnnotationIndex:
    """The annotation sources of each microphone file, and what was not assigned to any."""

    def __init__(self, mic_paths: Iterable[Path], annotation_paths: list[Path], *, use_exports: bool = False) -> None:
        self.sources: dict[Path, list[AnnotationSource]] = {mic: [] for mic in mic_paths}
        self.skip_reasons: dict[Path, str] = {}
        self.absent_names: dict[Path, list[str]] = {}  # of each table that also names recordings that are present
        self._use_exports = use_exports
        self._mics_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._mics_by_name: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        self._mics_by_praat_name: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        self._audio_directories = {directory for mic in self.sources for directory in mic.parents}
        for mic in self.sources:
            self._mics_by_stem[split_name(mic.name)[0]].append(mic)
            for name in {mic.stem, mic.name}:
                self._mics_by_name[mic.parent, fold_name(name)].append(mic)
            self._mics_by_praat_name[mic.parent, _replace_punctuation(fold_name(mic.name))].append(mic)
        self._exported_stems = {
            (path.parent, split_name(recording)[0])
            for path in annotation_paths
            if (recording := _get_exported_recording(path)) and recording != _COMBINED_STEM
        }
        for path in annotation_paths:
            self._add_file(path)
        for mic in self.sources:
            self._drop_metadata_files(mic)
            # A user who deletes a recording's exports excludes it, although the combined table still has its rows.
            if self._exported_stems and all(source.is_combined for source in self.sources[mic]):
                self.sources[mic] = []

    def _add_file(self, path: Path) -> None:
        name = fold_name(path.name)
        matching_mics = self._find_matching_mics(path)
        if not name.endswith(_SUPPORTED_SUFFIXES):
            self.skip_reasons[path] = f"annotations are not read from {path.suffix} files. Save it as CSV"
        elif not (matching_mics or self._use_exports) and self._is_export_or_copy(path):
            self.skip_reasons[path] = EXPORT_SKIP_REASON
        elif not (matching_mics or name.endswith(_TABLE_SUFFIXES)):
            self.skip_reasons[path] = "no recording beside it has that name"
        else:
            try:
                self._add_content(path, read_annotation_file(path, self._is_recording, None), matching_mics)
            except (OSError, ValueError, csv.Error) as error:
                self._add_error(path, error, matching_mics)

    def _find_matching_mics(self, path: Path) -> list[Path]:
        """Find the microphone files after which `path` is named."""
        match = SIDECAR_NAME.fullmatch(fold_name(path.name))
        if match and (mics := self._mics_by_name.get((path.parent, match[1]))):
            return mics
        recording = _get_exported_recording(path)
        if not self._use_exports or recording is None or recording == _COMBINED_STEM:
            return []
        mics = self._mics_by_name.get((path.parent, recording))
        similar_mics = self._mics_by_praat_name.get((path.parent, _replace_punctuation(recording)), [])
        return mics or (similar_mics if len(similar_mics) == 1 else [])

    def _is_export_or_copy(self, path: Path) -> bool:
        """Return whether `path` is an export, or lies beside one under the name of the same recording."""
        return bool(_get_exported_recording(path)) or (path.parent, split_name(path.name)[0]) in self._exported_stems

    def _is_recording(self, name: str) -> bool:
        return split_name(name)[0] in self._mics_by_stem

    def _add_content(self, path: Path, content: Annotations, matching_mics: list[Path]) -> None:
        if matching_mics and self._is_sidecar(content, matching_mics[0]):
            names_by_mic = dict.fromkeys(matching_mics, next(iter(content.rows)))
        elif matching_mics or _has_numeric_times(content):
            names_by_mic = _assign_names(path, content, self._mics_by_stem, path.parent in self._audio_directories)
        else:
            self.skip_reasons[path] = "its times are not numbers of seconds"
            return
        for mic, name in names_by_mic.items():
            self.sources[mic].append(AnnotationSource(path, content, name))
        assigned_names = set(names_by_mic.values())
        if absent_names := [name for name, rows in content.rows.items() if rows and name not in assigned_names]:
            if not names_by_mic:
                self.skip_reasons[path] = "it has events, but names no recording that is present"
            elif path.name != COMBINED_TABLE_NAME:
                self.absent_names[path] = absent_names

    def _is_sidecar(self, content: Annotations, mic: Path) -> bool:
        """Return whether all rows belong to `mic`. The name in the table may predate a renaming of the audio."""
        named_mics = self._mics_by_stem.get(split_name(next(iter(content.rows)))[0])
        return len(content.rows) == 1 and (not named_mics or mic in named_mics)

    def _add_error(self, path: Path, error: Exception, matching_mics: list[Path]) -> None:
        """Fail the recordings that an unreadable file belongs to or names, whose annotations would be lost."""
        if not (matching_mics or isinstance(error, OSError)):
            with path.open(encoding="utf-8", errors="replace") as file:
                text = file.read(MAX_FILE_MB * 10**6)
            if not isinstance(error, NotAnnotationError):
                matching_mics = self._find_mentioned_mics(text)
            elif not _TIME_CELLS.search(text[:100_000]):  # notes or settings
                return
        for mic in matching_mics:
            self.sources[mic].append(AnnotationSource(path, error))
        if not matching_mics:
            self.skip_reasons[path] = str(error)

    def _find_mentioned_mics(self, text: str) -> list[Path]:
        if not _TIME_HEADER.search(text[:100_000]):
            return []
        cells = {cell.strip() for cell in re.split(r'[\t\n;,|"]', text)}
        stems = {split_name(cell)[0] for cell in cells if math.isnan(parse_number(cell))}
        return [mic for stem in stems for mic in self._mics_by_stem.get(stem, [])]

    def _drop_metadata_files(self, mic: Path) -> None:
        """Drop sidecar files without onsets and offsets, such as a recorder's `x.json`, if another file has events."""
        metadata = [source for source in self.sources[mic] if isinstance(source.content, NotAnnotationError)]
        if len(metadata) < len(self.sources[mic]):
            self.sources[mic] = [source for source in self.sources[mic] if source not in metadata]
            self.skip_reasons |= {source.path: str(source.content) for source in metadata}


def list_annotation_files(directory: Path, *, recursive: bool = True) -> list[Path]:
    """List the files with an annotation's suffix, apart from hidden ones, count tables and those of runs."""
    paths = list_files(directory) if recursive else sorted(directory.iterdir())
    run_directories = {path.parent for path in paths if path.name == "run.json"} - {directory}
    return [
        path
        for path in paths
        if path.name.lower().endswith(_SUPPORTED_SUFFIXES + _UNSUPPORTED_SUFFIXES)
        and (path.is_file() or not path.exists())  # a broken link is reported when it is read
        and not (is_hidden(path, directory) or path.name.endswith(".counts.csv"))
        and run_directories.isdisjoint(path.parents)
    ]


def _get_exported_recording(path: Path) -> str | None:
    """Return what precedes "calls" in the name of an export, or None for any other file."""
    match = _EXPORT_NAME.fullmatch(fold_name(path.name))
    if match and (match["separator"] == "." or has_audio_suffix(match["recording"].replace("_", "."))):
        return match["recording"]
    return None


def _replace_punctuation(name: str) -> str:
    return re.sub(r"\W", "_", name)


def have_same_times(events: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Return whether two tables have the same onsets and offsets, apart from rounding to milliseconds."""
    times_s, other_times_s = (table[["onset_s", "offset_s"]].to_numpy() for table in (events, other))
    return times_s.shape == other_times_s.shape and np.allclose(times_s, other_times_s, rtol=0, atol=1e-3)


def select_correction(sources: list[AnnotationSource], duration_s: float) -> AnnotationSource:
    """Return the file that a user corrected among one recording's exports, or any export if there is none."""
    versions = _group_equal_sources(sorted(sources, key=lambda source: source.is_combined), duration_s)
    original = _find_original_version(versions)
    edits = [version[0] for version in versions if version is not original]
    corrections = [source for source in edits if not source.is_combined]
    if len(corrections) > 1:
        paths = " and ".join(str(source.path) for source in corrections)
        raise ValueError(f"{paths} differ, and each may be a correction. Keep only the correct file of that recording")
    for source in edits:
        if source.is_combined:
            warnings.warn(f"Skipped rows of {source.path} that differ from their recording's own files", stacklevel=2)
    return (corrections or original)[0]


def are_unchanged_exports(sources: list[AnnotationSource]) -> bool:
    """Return whether one recording has several exports, which all agree."""
    try:
        return len(sources) > 1 and len(_group_equal_sources(sources, math.inf)) == 1
    except ValueError:  # reading the recording reports it
        return False


def _group_equal_sources(sources: list[AnnotationSource], duration_s: float) -> list[list[AnnotationSource]]:
    groups: list[tuple[pd.DataFrame, list[AnnotationSource]]] = []
    for source in sources:
        events = source.read_events((), duration_s).replace({"label": {"": DEFAULT_LABEL}})
        for group_events, group in groups:
            if have_same_times(events, group_events) and events.label.equals(group_events.label):
                group.append(source)
                break
        else:
            groups.append((events, [source]))
    return [group for _, group in groups]


def _find_original_version(versions: list[list[AnnotationSource]]) -> list[AnnotationSource]:
    """Return the group of equal files that holds the detector's output, or an empty list if that is unknown."""
    combined = next((version for version in versions if version[-1].is_combined), [])
    csv_version = next((version for version in versions if any(map(_is_csv_export, version))), [])
    repeated = [version for version in versions if _count_exports(version) + (version is combined) > 1]
    if len(repeated) < 2:
        return (repeated or [combined or csv_version])[0]
    # One correction was saved in several formats.
    is_confirmed = _count_exports(csv_version) > 1 and combined in ([], csv_version)
    return csv_version if is_confirmed else []


def _count_exports(sources: list[AnnotationSource]) -> int:
    return sum(source.is_export for source in sources)


def _is_csv_export(source: AnnotationSource) -> bool:
    return source.is_export and source.path.suffix == ".csv"


def _has_numeric_times(content: Annotations) -> bool:
    """Return False for a table whose start and end are dates or clock times, such as a recorder's log."""
    onsets = [parse_number(row.onset) for rows in content.rows.values() for row in rows]
    return not onsets or not all(map(math.isnan, onsets))


def _assign_names(
    table: Path, content: Annotations, mics_by_stem: dict[str, list[Path]], has_own_audio: bool
) -> dict[Path, str]:
    """Map each microphone file to the name by which `table` refers to it."""
    names_by_mic = defaultdict(list)
    for name in content.rows:
        candidates = mics_by_stem.get(split_name(name)[0], [])
        scores = {mic: _score_match(name, mic, table, has_own_audio) for mic in candidates}
        best_score = max(scores.values(), default=0)
        # Several formats of one recording, such as x.wav and x.flac, share its annotations.
        matches = [mic for mic, score in scores.items() if score == best_score > 0]
        if len({mic.parent for mic in matches}) > 1:
            raise ValueError(f"{name!r} matches {format_names(map(str, matches))}. Add its directory in the table")
        for mic in matches:
            names_by_mic[mic].append(name)
    assigned = {}
    for mic, own_names in names_by_mic.items():
        closest = _select_closest_names(str(mic.absolute()), own_names)
        if len(closest) > 1:
            raise ValueError(f"{format_names(closest)} all match {mic}. Use one name for each recording")
        assigned[mic] = closest[0]
    return assigned


def _count_common_components(name: str, other: str) -> int:
    """Count the trailing path components that two names share."""
    pairs = zip(split_name(name), split_name(other), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _select_closest_names(recording: str, candidates: Collection[str]) -> list[str]:
    """Return the `candidates` that share most components with `recording`. The exact base name breaks ties."""
    recording = normalize_name(recording)
    base_name = recording.rpartition("/")[2]

    def compute_score(name: str) -> tuple[int, ...]:
        other = name.rpartition("/")[2]
        common_count = _count_common_components(recording, name)
        is_suffix = common_count == len(split_name(name))
        return name == recording, common_count, is_suffix, other == base_name, other.lower() == base_name.lower()

    best_score = max(map(compute_score, candidates), default=None)
    return [name for name in candidates if compute_score(name) == best_score]


def _score_match(name: str, mic: Path, table: Path, has_own_audio: bool) -> float:
    """Score how well `name` identifies `mic`, which has the same stem. 0 means another recording."""
    parts = split_name(name)
    is_below_table = mic.is_relative_to(table.parent)
    if is_below_table and parts == split_name(str(mic.relative_to(table.parent))):
        return math.inf
    if len(parts) == 1:
        return is_below_table or not has_own_audio
    common_count = _count_common_components(name, str(mic.absolute()))
    # An absolute path may be from another machine, and a table may have moved together with its audio.
    may_have_moved = _ABSOLUTE_PATH.match(name) or mic.parent == table.parent
    return common_count if common_count > 1 or may_have_moved else 0
