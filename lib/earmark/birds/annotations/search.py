"""Assigning the annotation files in a directory to its recordings.

A sidecar file is named after its recording, such as `x.txt` for `x.wav`. A shared table has any name, and a column that
names recordings. File names are compared without case and in Unicode NFC form.
"""

import csv
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import pandas as pd

from earmark.birds.annotations.reader import MAX_FILE_MB, build_events, check_label_column, read_annotation_file
from earmark.birds.annotations.rows import (
    Annotations,
    NotAnnotationError,
    format_names,
    normalize_name,
    parse_number,
    split_name,
)
from earmark.io.files import is_hidden, list_files
from earmark.io.tables import prefix_errors

_SIDECAR_NAME = re.compile(
    r"(.+?)(?:\.(?:not\.mat|textgrid|json|csv|tsv|(?:table\.\d+\.)?selections\.txt|txt)|_annotations\.csv)"
)
_OUTPUT_NAME = re.compile(r".+\.(?:calls\.(?:csv|audacity\.txt|raven\.txt)|counts\.csv)")
_ABSOLUTE_PATH = re.compile(r"/|[a-zA-Z]:/")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json")


@dataclass(frozen=True)
class AnnotationSource:
    """One recording's rows in one file. A parsing error is kept, so that it fails only that recording."""

    path: Path
    content: Annotations | Exception
    recording_name: str = ""

    def read_events(self, ignore: Collection[str], duration_s: float) -> pd.DataFrame:
        """Return the validated events, or raise the parsing error."""
        with prefix_errors(self.path):
            if isinstance(self.content, Exception):
                raise self.content
            if ignore:  # without it, the labels do not affect the events
                check_label_column(self.content)
            return build_events(self.content.rows[self.recording_name], ignore, duration_s)


@dataclass
class AnnotationIndex:
    """The annotation sources of each microphone file, and a message for each table that names absent recordings."""

    sources: dict[Path, list[AnnotationSource]] = field(default_factory=lambda: defaultdict(list))
    absent_messages: list[str] = field(default_factory=list)


def index_annotations(root: Path, mic_paths: list[Path]) -> AnnotationIndex:
    """Parse the annotation files under the directory `root`, or beside the audio file `root`."""
    mics_by_stem = defaultdict(list)
    mics_by_sidecar = defaultdict(list)
    for mic in mic_paths:
        mics_by_stem[split_name(mic.name)[0]].append(mic)
        for name in {mic.stem, mic.name}:
            mics_by_sidecar[mic.parent, fold_name(name)].append(mic)
    audio_directories = {directory for mic in mic_paths for directory in mic.parents}

    index = AnnotationIndex()
    for path in _list_candidates(root):
        match = _SIDECAR_NAME.fullmatch(fold_name(path.name))
        owners = mics_by_sidecar.get((path.parent, match[1]), []) if match else []
        if not owners and (path.suffix.lower() not in _TABLE_SUFFIXES or _is_output(path, root)):
            continue
        try:
            content = read_annotation_file(path, lambda name: split_name(name)[0] in mics_by_stem, None)
            if not owners and not _has_numeric_times(content):
                continue
            is_sidecar = bool(owners) and _is_sidecar(content, owners, mics_by_stem)
            if is_sidecar:
                assigned = dict.fromkeys(owners, next(iter(content.rows)))
            else:
                assigned = _assign_names(path, content, mics_by_stem, path.parent in audio_directories)
        except (OSError, ValueError, csv.Error) as error:
            is_unrelated = isinstance(error, NotAnnotationError | OSError)
            for mic in owners or ([] if is_unrelated else _find_mentioned_mics(path, mics_by_stem)):
                index.sources[mic].append(AnnotationSource(path, error))
            continue
        for mic, name in assigned.items():
            index.sources[mic].append(AnnotationSource(path, content, name))
        assigned_names = set(assigned.values())
        absent = [name for name, rows in content.rows.items() if rows and name not in assigned_names]
        if absent and root.is_dir():
            if assigned:
                index.absent_messages.append(f"{path} names recordings that are not in {root}: {format_names(absent)}")
            else:
                warnings.warn(f"Skipped {path}: it has events, but names no recording in {root}", stacklevel=2)
    for mic, sources in index.sources.items():
        index.sources[mic] = _drop_metadata_files(sources)
    return index


def fold_name(name: str) -> str:
    """Return the form in which file names are compared."""
    return normalize_name(name).casefold()


def _list_candidates(root: Path) -> list[Path]:
    if root.is_dir():
        return [path for path in list_files(root) if path.is_file() and not is_hidden(path, root)]
    return sorted(path for path in root.parent.iterdir() if path.is_file() and (is_hidden(root) or not is_hidden(path)))


def _is_output(path: Path, root: Path) -> bool:
    """Return whether earmark wrote `path`: a detection or count table, or a file in a run directory."""
    in_run_directory = any((parent / "run.json").exists() for parent in path.parents if root in parent.parents)
    return in_run_directory or bool(_OUTPUT_NAME.fullmatch(path.name.lower()))


def _has_numeric_times(content: Annotations) -> bool:
    """Return False for a table whose start and end are dates or clock times, such as a recorder's log."""
    onsets = [parse_number(row.onset) for rows in content.rows.values() for row in rows]
    return not onsets or not all(map(math.isnan, onsets))


def _is_sidecar(content: Annotations, owners: list[Path], mics_by_stem: dict[str, list[Path]]) -> bool:
    """Return whether all rows belong to `owners`. The name in the table may predate a renaming of the audio."""
    if len(content.rows) > 1:
        return False
    named_mics = mics_by_stem.get(split_name(next(iter(content.rows)))[0])
    return not named_mics or owners[0] in named_mics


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


def _find_mentioned_mics(path: Path, mics_by_stem: dict[str, list[Path]]) -> list[Path]:
    """Find the recordings named in an unreadable table, whose annotations would otherwise be lost."""
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_FILE_MB * 10**6)
    if not re.search("onset|start|begin", text[:100_000], re.IGNORECASE):
        return []
    cells = {cell.strip() for cell in re.split(r'[\t\n;,|"]', text)}
    stems = {split_name(cell)[0] for cell in cells if math.isnan(parse_number(cell))}
    return [mic for stem in stems for mic in mics_by_stem.get(stem, [])]


def _drop_metadata_files(sources: list[AnnotationSource]) -> list[AnnotationSource]:
    """Drop sidecar files without onsets and offsets, such as a recorder's `x.json`, if another file has events."""
    return [source for source in sources if not isinstance(source.content, NotAnnotationError)] or sources
