"""The real recordings of `finch-pairs`, `finch-song` and `songbirds`, and the noise conditions."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from earmark import datasets
from earmark.birds.batches import LABEL_SIZE, Clip, create_clip, rasterize_labels
from earmark.birds.directories import find_recording_files, load_directory_recordings
from earmark.birds.events import TIME_COLUMNS
from earmark.birds.features import SAMPLE_RATE, SONG_BANDS, STEP_SIZE, compute_levels
from earmark.birds.recordings import LazyRecording, Recording
from earmark.io.audio import read_audio
from earmark.validation import check_choice

SPECIES = {"zebra-finch": "zebra-finch-g402", "bengalese-finch": "bengalese-finch-bird0", "canary": "canary-llb3"}
FINE_TUNING_FILE_COUNTS = {"zebra-finch": 5, "bengalese-finch": 5, "canary": 1}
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


@dataclass(frozen=True)
class Song:
    """24 kHz audio, its events, and the spans in which every event is labelled."""

    name: str
    audio: np.ndarray
    events: pd.DataFrame
    labelled_spans: pd.DataFrame

    @classmethod
    def from_span(cls, source: Recording | LazyRecording, start_s: float = 0, stop_s: float | None = None) -> Song:
        """Read a span of a fully labelled recording; by default all of it."""
        recording = source.extract_span(start_s, stop_s or source.duration_s)
        spans = pd.DataFrame([(0.0, recording.duration_s)], columns=TIME_COLUMNS)
        return cls(recording.name, recording.mic, recording.events.clip(0, recording.duration_s), spans)

    def extract_span(self, start_s: float, stop_s: float) -> Song:
        """Return a span, whose times count from its start."""
        events, spans = (
            (table.loc[(table.offset_s > start_s) & (table.onset_s < stop_s), TIME_COLUMNS] - start_s)
            for table in (self.events, self.labelled_spans)
        )
        return Song(self.name, self.audio[round(start_s * SAMPLE_RATE) : round(stop_s * SAMPLE_RATE)], events, spans)

    def create_clip(self, *, min_level_db: float = -np.inf) -> Clip:
        """Store the song for training. Audio outside the labelled spans does not enter the loss.

        Nor do the parts of events that are quieter than `min_level_db`, relative to the loud level.
        """
        labels = rasterize_labels(self.events, len(self.audio))
        labels[rasterize_labels(self.labelled_spans, len(self.audio)) == 0] = np.nan
        levels = compute_levels(self.audio)
        min_power = 10 ** (min_level_db / 10) * levels.loud_level.item()
        is_quiet_step = levels.power[0, :, SONG_BANDS].mean(dim=1) < min_power
        is_quiet = np.resize(is_quiet_step.numpy().repeat(STEP_SIZE // LABEL_SIZE), len(labels))
        labels[is_quiet & (labels == 1)] = np.nan
        return create_clip(self.audio[None], labels)


def load_species(species: str) -> list[Song]:
    """Load the files of one key of `SPECIES`, in the order of their names."""
    datasets.fetch("songbirds")
    directory = datasets.get_data_directory() / "songbirds" / SPECIES[species]
    if species == "bengalese-finch":
        return _load_sequences(directory)
    return [Song.from_span(recording) for recording in load_directory_recordings(directory, ignore=["n"])]


def _load_sequences(directory: Path) -> list[Song]:
    """Read `Annotation.xml`: sequences in samples of their file, and notes relative to their sequence."""
    sequences = defaultdict(list)
    notes: dict[str | None, list[np.ndarray]] = defaultdict(list)
    for sequence in ElementTree.parse(directory / "Annotation.xml").iter("Sequence"):
        name = sequence.findtext("WaveFileName")
        span = _read_span(sequence)
        sequences[name].append(span)
        notes[name] += [span[0] + _read_span(note) for note in sequence.iter("Note")]
    return [
        Song(
            path.name,
            read_audio(path, sample_rate=SAMPLE_RATE),
            pd.DataFrame(notes[path.name], columns=TIME_COLUMNS),
            pd.DataFrame(sequences[path.name], columns=TIME_COLUMNS),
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
