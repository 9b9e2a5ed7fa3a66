"""The real recordings of `finch-pairs`, `finch-song` and `songbirds`, and the noise conditions."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from scipy import fft

from earmark import datasets
from earmark.birds.directories import find_recording_files, load_directory_recordings
from earmark.birds.events import TIME_COLUMNS
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.recordings import LazyRecording, Recording
from earmark.io.audio import open_audio, read_audio
from earmark.validation import check_choice
from earmark_studies.birds.data.tworadiobirds import split_released_clips

SPECIES = {"zebra-finch": "zebra-finch-g402", "bengalese-finch": "bengalese-finch-bird0", "canary": "canary-llb3"}
MOUSE_FILES = (1, 4, 7)
BENGALESE_SAMPLE_RATE = 32_000

CONDITIONS = {"clean": None, "noisy": 10, "very-noisy": -3}  # signal-to-noise ratio in dB
# Each recording's audio, then its label files. The upstream train and test directories overlap, so we ignore them.
FINCH_PAIRS = {
    "A": ("train/audio_count_0", ["train/audio_count_0", "train/audio_count_1"]),
    "B": ("train/audio_count_3", ["train/audio_count_3", "test/audio_count_2"]),
    "C": ("train/audio_count_2", ["train/audio_count_2"]),
    "D": ("test/audio_count_0", ["test/audio_count_0", "test/audio_count_1"]),
    "E": ("test/audio_count_3", ["test/audio_count_3"]),
}
_INVALID_SONG = "G402_43362.23821076_9_19_6_37_1.wav"  # one row of its annotations has invalid times


def load_species(species: str) -> list[Recording]:
    """Load the files of one key of `SPECIES`, in the order of their names."""
    datasets.fetch("songbirds")
    directory = datasets.get_data_directory() / "songbirds" / SPECIES[species]
    if species == "bengalese-finch":
        return _load_sequences(directory)
    return [
        recording.extract_span(0, recording.duration_s)
        for recording in load_directory_recordings(directory, ignore=["n"])
    ]


def split_first_files(species: str, file_count: int) -> tuple[list[Recording], list[Recording]]:
    """Return a species' first files, to fine-tune on, and the others, to test on."""
    recordings = load_species(species)
    return recordings[:file_count], recordings[file_count:]


def split_first_minute(species: str) -> tuple[list[Recording], list[Recording]]:
    """Return the first files that reach 60 s, and the others. The label `s` marks a syllable that was not typed."""
    recordings = [recording for recording in load_species(species) if (recording.events.label == "s").mean() < 0.5]
    file_count = np.cumsum([recording.duration_s for recording in recordings]).searchsorted(60) + 1
    return recordings[:file_count], recordings[file_count:]


def split_mouse_files(test_number: int) -> tuple[list[LazyRecording], list[LazyRecording]]:
    """Return the other files of `mouse-calls`, and the one with `test_number`."""
    paths = {path.stem: path for path in datasets.fetch("mouse-calls")}
    recordings = {}
    for number in MOUSE_FILES:
        path = paths[f"rec_{number}"]
        events = pd.read_csv(paths[f"gt_{number}"], names=TIME_COLUMNS)
        recordings[number] = LazyRecording(path.name, [(path, None)], open_audio(path).duration_s, events)
    test = recordings.pop(test_number)
    return list(recordings.values()), [test]


# The named datasets of `09_finetune`. Each function returns the recordings to fine-tune on, and those to test on.
FINE_TUNING_SPLITS: dict[str, Callable[[], tuple[list, list]]] = {
    "zebra-finch": partial(split_first_files, "zebra-finch", 5),
    "bengalese-finch": partial(split_first_files, "bengalese-finch", 5),
    "canary": partial(split_first_files, "canary", 1),
    "zebra-finch-types": partial(split_first_minute, "zebra-finch"),
    "bengalese-finch-types": partial(split_first_minute, "bengalese-finch"),
    "canary-types": partial(split_first_files, "canary", 2),
    "bdcca-release": split_released_clips,
    **{f"mouse-{number}": partial(split_mouse_files, number) for number in MOUSE_FILES},
}


def _load_sequences(directory: Path) -> list[Recording]:
    """Read `Annotation.xml`: sequences in samples of their file, and notes relative to their sequence."""
    sequences = defaultdict(list)
    notes: dict[str | None, list[tuple]] = defaultdict(list)
    for sequence in ElementTree.parse(directory / "Annotation.xml").iter("Sequence"):
        name = sequence.findtext("WaveFileName")
        span = _read_span(sequence)
        sequences[name].append(span)
        notes[name] += [(*(span[0] + _read_span(note)), note.findtext("Label")) for note in sequence.iter("Note")]
    return [
        Recording(
            path.name,
            read_audio(path, sample_rate=SAMPLE_RATE),
            events=pd.DataFrame(notes[path.name], columns=[*TIME_COLUMNS, "label"]),
            labelled_spans=pd.DataFrame(sequences[path.name], columns=TIME_COLUMNS),
        )
        for path in sorted(directory.glob("Wave/*.wav"))
    ]


def _read_span(element: ElementTree.Element) -> np.ndarray:
    start, length = (int(element.findtext(tag, "")) for tag in ("Position", "Length"))
    return np.array([start, start + length]) / BENGALESE_SAMPLE_RATE


def list_event_samples(recording: Recording) -> np.ndarray:
    """Return the start and stop sample of each event, `(events, 2)`."""
    return (recording.events[["onset_s", "offset_s"]].to_numpy() * SAMPLE_RATE).round().astype(int)


def add_noise(recording: Recording, condition: str, level_reference: Recording | None = None) -> Recording:
    """Add white noise to the microphone alone, relative to its mean power in the labelled calls of `level_reference`.

    That is the recording itself by default. The noise is seeded by the recording's name, so every method and seed gets
    the same audio.
    """
    check_choice("condition", condition, CONDITIONS)
    if (snr_db := CONDITIONS[condition]) is None:
        return recording
    deviation = float(np.sqrt(_compute_call_power(level_reference or recording) / 10 ** (snr_db / 10)))
    noise = np.random.default_rng(list(recording.name.encode())).standard_normal(len(recording.mic), np.float32)
    return replace(recording, mic=recording.mic + deviation * noise)


def limit_band(recording: Recording, max_hz: float | None) -> Recording:
    """Remove the frequencies above `max_hz` from every channel."""
    if max_hz is None:
        return recording
    spectrum = fft.rfft(np.vstack([recording.mic, recording.accelerometers]))
    audio = fft.irfft(spectrum[:, : round(max_hz * recording.duration_s)], len(recording.mic))
    return replace(recording, mic=audio[0], accelerometers=audio[1:])


def _compute_call_power(recording: Recording) -> float:
    is_vocal = np.zeros(len(recording.mic), bool)
    for start, stop in list_event_samples(recording):
        is_vocal[start:stop] = True
    if not is_vocal.any():
        raise ValueError(f"{recording.name} has no labelled call to set the level of the noise by")
    return float(np.square(recording.mic[is_vocal], dtype=float).mean())


def load_finch_pairs() -> dict[str, Recording]:
    """Load recordings A to E, fetching them if needed. In C, E and the last 50 s of B only one bird is labelled."""
    datasets.fetch("finch-pairs")
    directory = datasets.get_data_directory() / "finch-pairs"
    recordings = {}
    for name, (audio_stem, label_stems) in FINCH_PAIRS.items():
        *accelerometers, mic = (
            read_audio(directory / f"{audio_stem}_channel_{channel}.wav", sample_rate=SAMPLE_RATE)
            for channel in (1, 2, 3)
        )
        birds = [json.loads((directory / f"{stem}_channel_1.json").read_text()) for stem in label_stems]
        events = pd.concat(pd.DataFrame({"onset_s": bird["onset"], "offset_s": bird["offset"]}) for bird in birds)
        recordings[name] = Recording(
            name, mic, np.stack(accelerometers), events.sort_values("onset_s", ignore_index=True)
        )
    return recordings


def load_finch_song() -> list[LazyRecording]:
    """Open the 18 files of the protocol, sorted by name, without the label `n`. Missing files are downloaded."""
    datasets.fetch("finch-song")
    recordings = find_recording_files(datasets.get_data_directory() / "finch-song/G402")
    return [files.open_recording(ignore=["n"]) for files in recordings if files.name != _INVALID_SONG]
