"""The recordings in a user's directory.

The accelerometers of `x.wav` are `x_acc.wav`, or `x_acc1.wav` and `x_acc2.wav`. `annotations.search` finds its
annotations.
"""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from earmark.birds.annotations.reader import Labels
from earmark.birds.annotations.rows import fold_name, format_names
from earmark.birds.annotations.search import (
    EXPORT_SKIP_REASON,
    AnnotationIndex,
    AnnotationSource,
    are_unchanged_exports,
    have_same_times,
    list_annotation_files,
    select_correction,
)
from earmark.birds.annotations.writer import EXPORT_SUFFIXES
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.recordings import LazyRecording
from earmark.io.audio import SUFFIXES, open_audio
from earmark.io.files import find_audio_files, map_files, raise_failures

LIMIT_HOURS = 50  # of training audio; the features of one hour take up to 2 GB of disk
_ACCELEROMETER_STEM = re.compile(r"(.+)[._-]acc\d*")

type AudioPaths = str | Path | Sequence[str | Path]  # a directory, an audio file, or a list of audio files


@dataclass(frozen=True)
class RecordingFiles:
    """A microphone file and the files that belong to it. `name` is its path relative to the directory."""

    name: str
    mic: Path
    accelerometers: list[Path]
    annotations: list[AnnotationSource]
    uses_annotation_directory: bool = False  # if so, `annotations` can hold exports, of which one may be corrected

    def read_annotations(self, ignore: Labels = (), channel: int | None = None) -> pd.DataFrame | None:
        """Return the annotated events, as `read_events` does, or None if the recording is unlabelled."""
        if not self.annotations:
            return None
        duration_s = open_audio(self.mic).duration_s
        if self.uses_annotation_directory:
            return select_correction(self.annotations, duration_s).read_events(ignore, duration_s, channel)
        tables = [source.read_events(ignore, duration_s, channel) for source in self.annotations]
        if not all(have_same_times(tables[0], table) for table in tables[1:]):
            paths = " and ".join(str(source.path) for source in self.annotations)
            raise ValueError(f"{paths} differ for {self.mic.name}. Keep one of them")
        return tables[0]

    def open_recording(self, ignore: Labels) -> LazyRecording:
        """Return the recording without loading its audio. Each channel of an accelerometer file is one sensor."""
        duration_s = open_audio(self.mic).duration_s
        channels: list[tuple[Path, int | None]] = [(self.mic, None)]
        for path in self.accelerometers:
            audio = open_audio(path)
            # Files at different sample rates round their durations differently.
            if abs(audio.duration_s - duration_s) > 4 / SAMPLE_RATE:
                raise ValueError(f"{self.mic} lasts {duration_s:.4f} s, but {path} lasts {audio.duration_s:.4f} s")
            channels += [(path, channel) for channel in range(audio.channels)]
        events = self.read_annotations(ignore)
        ignored_events = None
        if events is not None and ignore:
            with suppress(ValueError):  # ignored rows need not be valid events
                annotated: pd.DataFrame = self.read_annotations()
                ignored_events = annotated[~annotated.label.isin(events.label)]
        return LazyRecording(self.name, channels, duration_s, events, ignored_events)


def find_recording_files(
    path: AudioPaths, *, annotation_directory: str | Path | None = None, require_all: bool = False
) -> list[RecordingFiles]:
    """List the recordings under a directory, or those of the given audio files, sorted by name.

    Annotations under `annotation_directory`, in the layout of the audio, take priority over those beside the audio,
    unless they are unchanged exports. Exports are read only there. A table that also names absent recordings gives a
    `ValueError` with `require_all`, and otherwise a warning.
    """
    is_directory = isinstance(path, str | Path) and Path(path).expanduser().is_dir()
    root, accelerometers_by_mic = _find_audio(path)
    names = {mic: mic.relative_to(root).as_posix() for mic in accelerometers_by_mic}
    directories = [root] if is_directory else sorted({mic.parent for mic in names})
    paths = [file for directory in directories for file in list_annotation_files(directory, recursive=is_directory)]
    indices = [AnnotationIndex(names, paths)]

    corrections: dict[Path, list[AnnotationSource]] = {}
    if annotation_directory is not None:
        index, corrections = _index_annotation_directory(Path(annotation_directory), root, names, is_directory)
        indices.append(index)
        # An export that nobody has corrected is the detector's guess, and the user's own labels are worth more.
        corrections = {
            mic: sources
            for mic, sources in corrections.items()
            if not (indices[0].sources[mic] and are_unchanged_exports(sources))
        }
        for mic in corrections:
            for source in indices[0].sources[mic]:
                indices[0].skip_reasons[source.path] = "annotation_directory takes priority"
    recordings = [
        RecordingFiles(
            name, mic, accelerometers_by_mic[mic], corrections.get(mic) or indices[0].sources[mic], mic in corrections
        )
        for mic, name in names.items()
    ]
    if is_directory:  # beside single files lie the annotations of other recordings
        _report_absent_recordings(indices, root, require_all)
        _report_skipped_files(indices, {source.path.absolute() for files in recordings for source in files.annotations})
    return recordings


def _find_audio(path: AudioPaths) -> tuple[Path, dict[Path, list[Path]]]:
    """Return the directory to which names are relative, and the accelerometer files of each microphone file."""
    if isinstance(path, str | Path):
        audio_paths = find_audio_files(path)
        root = Path(path).expanduser()
        if root.is_dir():
            return root, pair_accelerometers(audio_paths)
        root = root.parent
    elif audio_paths := [_normalize_path(audio_path) for item in path for audio_path in find_audio_files(item)]:
        root = Path(os.path.commonpath([audio_path.parent for audio_path in audio_paths]))
    else:
        raise ValueError("The list of audio files is empty")
    siblings = [file for directory in {file.parent for file in audio_paths} for file in directory.iterdir()]
    sensors = [file for file in siblings if file.suffix.lower() in SUFFIXES and _get_mic_stem(file)]
    pairs = pair_accelerometers(sorted({*audio_paths, *sensors}))
    return root, {mic: pairs[mic] for mic in sorted(pairs.keys() & audio_paths)}


def _normalize_path(path: Path) -> Path:
    """Return an absolute path without "..". Links are kept, as annotations lie beside the link."""
    return Path(os.path.normpath(path.absolute()))


def _get_mic_stem(accelerometer: Path) -> str | None:
    match = _ACCELEROMETER_STEM.fullmatch(fold_name(accelerometer.stem))
    return match[1] if match else None


def pair_accelerometers(audio_paths: list[Path]) -> dict[Path, list[Path]]:
    """Map each microphone file to its accelerometer files."""
    stems = {(path.parent, fold_name(path.stem)) for path in audio_paths}
    accelerometers = defaultdict(list)
    mic_paths = []
    for path in audio_paths:
        if (key := (path.parent, _get_mic_stem(path))) in stems:
            accelerometers[key].append(path)
        else:
            mic_paths.append(path)
    return {mic: accelerometers[mic.parent, fold_name(mic.stem)] for mic in mic_paths}


def _index_annotation_directory(
    directory: Path, root: Path, names: dict[Path, str], is_whole_directory: bool
) -> tuple[AnnotationIndex, dict[Path, list[AnnotationSource]]]:
    """Index `directory` as if the audio lay in it. Also return the sources of each microphone file that has any."""
    mirror = directory = directory.expanduser()
    if not directory.is_dir():
        raise FileNotFoundError(f"annotation_directory={str(directory)!r} is not a directory")
    if not is_whole_directory:  # the files may be from a subdirectory of the one that was exported
        parts = _normalize_path(root).parts[1:]
        mirror = next(filter(Path.is_dir, (directory.joinpath(*parts[start:]) for start in range(len(parts) + 1))))
    index = AnnotationIndex(
        [mirror / name for name in names.values()], list_annotation_files(directory), use_exports=True
    )
    sources = {mic: index.sources[mirror / name] for mic, name in names.items() if index.sources[mirror / name]}
    if not sources:
        example = mirror / (next(iter(names.values())) + EXPORT_SUFFIXES["csv"])
        raise ValueError(
            f"annotation_directory={str(directory)!r} has no annotations of these recordings, such as {example}"
        )
    return index, sources


def _report_absent_recordings(indices: list[AnnotationIndex], root: Path, require_all: bool) -> None:
    for index in indices:
        for path, names in index.absent_names.items():
            message = f"{path} names recordings that are not in {root}: {format_names(names)}"
            if require_all:
                raise ValueError(f"{message}. Add the audio, or remove those rows")
            warnings.warn(message, stacklevel=3)


def _report_skipped_files(indices: list[AnnotationIndex], used_paths: set[Path]) -> None:
    """Warn once for each reason. If one directory contains the other, a file can be in both indices."""
    reasons = {path.absolute(): reason for index in indices for path, reason in index.skip_reasons.items()}
    paths_by_reason = defaultdict(list)
    for path, reason in reasons.items():
        if path not in used_paths:
            paths_by_reason[reason].append(str(path))
    for reason, paths in paths_by_reason.items():
        listing = format_names(paths) if reason == EXPORT_SKIP_REASON else ", ".join(paths)
        warnings.warn(f"Skipped {listing}: {reason}", stacklevel=3)


def load_directory_recordings(
    directory: AudioPaths, ignore: Labels = (), *, annotation_directory: str | Path | None = None
) -> list[LazyRecording]:
    """Open the recordings of `find_recording_files` for training, and validate their headers and annotations.

    All of them may be unlabelled: `check_annotated` refuses that.
    """
    recording_files = find_recording_files(directory, annotation_directory=annotation_directory, require_all=True)
    files_by_mic = {files.mic: files for files in recording_files}
    opened, failures = map_files(files_by_mic, lambda mic: files_by_mic[mic].open_recording(ignore))
    raise_failures(failures)
    recordings = list(opened.values())
    dataset_name = directory if isinstance(directory, str | Path) else "the list of audio files"
    hours = sum(recording.duration_s for recording in recordings) / 3600
    if hours > LIMIT_HOURS:
        raise ValueError(
            f"There are {hours:.1f} hours of audio in {dataset_name}. Training takes at most {LIMIT_HOURS}"
        )
    name_by_sensor_count = {recording.sensor_count: recording.name for recording in recordings}
    if len(name_by_sensor_count) > 1:
        examples = ", ".join(f"{name} has {count}" for count, name in name_by_sensor_count.items())
        raise ValueError(f"The recordings in {dataset_name} need the same number of accelerometers, but {examples}")
    return recordings


def check_annotated(recordings: Iterable[LazyRecording], dataset_name: str | Path) -> None:
    """Raise `ValueError` if all of `recordings` are unlabelled."""
    if all(recording.events is None for recording in recordings):
        raise ValueError(
            f"No recording in {dataset_name} has annotations: a file such as x.txt for x.wav, "
            "or a table with the columns file, onset_s and offset_s"
        )
