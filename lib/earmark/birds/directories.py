"""The recordings in a user's directory.

The accelerometers of `x.wav` are `x_acc.wav`, or `x_acc1.wav` and `x_acc2.wav`. `annotations.search` finds its
annotations.
"""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from earmark.birds.annotations.reader import Labels
from earmark.birds.annotations.rows import fold_name, format_names
from earmark.birds.annotations.search import AnnotationIndex, AnnotationSource, list_annotation_files
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.recordings import LazyRecording
from earmark.io.audio import open_audio
from earmark.io.files import find_audio_files, map_files, raise_failures

LIMIT_HOURS = 50  # of training audio; the features of one hour take up to 2 GB of disk
_ACCELEROMETER_STEM = re.compile(r"(.+)[._-]acc\d*")


@dataclass(frozen=True)
class RecordingFiles:
    """A microphone file and the files that belong to it. `name` is its path relative to the directory."""

    name: str
    mic: Path
    accelerometers: list[Path]
    annotations: list[AnnotationSource]

    def read_annotations(self, ignore: Labels = (), channel: int | None = None) -> pd.DataFrame | None:
        """Return the annotated events, as `read_events` does, or None if the recording is unlabelled."""
        if not self.annotations:
            return None
        duration_s = open_audio(self.mic).duration_s
        tables = [source.read_events(ignore, duration_s, channel) for source in self.annotations]
        first, *others = (table[["onset_s", "offset_s"]].to_numpy() for table in tables)
        if any(other.shape != first.shape or not np.allclose(other, first, atol=1e-3) for other in others):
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
        return LazyRecording(self.name, channels, duration_s, self.read_annotations(ignore))


def find_recording_files(path: str | Path, *, require_all: bool = False) -> list[RecordingFiles]:
    """List the recording at `path`, or those under that directory, sorted by name.

    A table that also names absent recordings gives a `ValueError` with `require_all`, and otherwise a warning.
    """
    root = Path(path).expanduser()
    audio_paths = find_audio_files(root)
    stems = {(audio_path.parent, fold_name(audio_path.stem)) for audio_path in audio_paths}
    accelerometers = defaultdict(list)
    mic_paths = []
    for audio_path in audio_paths:
        match = _ACCELEROMETER_STEM.fullmatch(fold_name(audio_path.stem))
        if match and (audio_path.parent, match[1]) in stems:
            accelerometers[audio_path.parent, match[1]].append(audio_path)
        else:
            mic_paths.append(audio_path)
    if root.is_dir():
        index = AnnotationIndex(mic_paths, list_annotation_files(root))
        _report_unassigned(index, root, require_all)
    else:
        index = AnnotationIndex(mic_paths, list_annotation_files(root.parent, recursive=False))
    return [
        RecordingFiles(
            name=mic.name if mic == root else mic.relative_to(root).as_posix(),
            mic=mic,
            accelerometers=accelerometers[mic.parent, fold_name(mic.stem)],
            annotations=index.sources[mic],
        )
        for mic in mic_paths
    ]


def _report_unassigned(index: AnnotationIndex, root: Path, require_all: bool) -> None:
    for path, names in index.absent_names.items():
        message = f"{path} names recordings that are not in {root}: {format_names(names)}"
        if require_all:
            raise ValueError(f"{message}. Add the audio, or remove those rows")
        warnings.warn(message, stacklevel=3)
    paths_by_reason = defaultdict(list)
    for path, reason in index.skip_reasons.items():
        paths_by_reason[reason].append(str(path))
    for reason, paths in paths_by_reason.items():
        warnings.warn(f"Skipped {', '.join(paths)}: {reason}", stacklevel=3)


def load_directory_recordings(directory: str | Path, ignore: Labels = ()) -> list[LazyRecording]:
    """Open the recordings under `directory` for training, and validate their headers and annotations."""
    files_by_mic = {files.mic: files for files in find_recording_files(directory, require_all=True)}
    opened, failures = map_files(files_by_mic, lambda mic: files_by_mic[mic].open_recording(ignore))
    raise_failures(failures)
    recordings = list(opened.values())
    hours = sum(recording.duration_s for recording in recordings) / 3600
    if hours > LIMIT_HOURS:
        raise ValueError(f"{directory} holds {hours:.1f} hours of audio, and training takes at most {LIMIT_HOURS}")
    name_by_sensor_count = {len(recording.channels) - 1: recording.name for recording in recordings}
    if len(name_by_sensor_count) > 1:
        examples = ", ".join(f"{name} has {count}" for count, name in name_by_sensor_count.items())
        raise ValueError(f"The recordings in {directory} need the same number of accelerometers, but {examples}")
    if all(recording.events is None for recording in recordings):
        raise ValueError(
            f"No recording in {directory} has annotations: a file such as x.txt for x.wav, "
            "or a table with the columns file, onset_s and offset_s"
        )
    return recordings
