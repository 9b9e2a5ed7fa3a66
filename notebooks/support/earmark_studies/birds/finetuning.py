"""The audio of `09_finetune`, divided into parts, and a detector's scores on one part."""

from collections.abc import Collection, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from earmark.birds.detection import detect_in_blocks
from earmark.birds.directories import load_directory_recordings
from earmark.birds.events import TIME_COLUMNS, rasterize_events
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.loading import FrameClassifier
from earmark.birds.recordings import divide_spans, list_full_spans, split_by_recording
from earmark.birds.scoring import Counts, count_event_matches
from earmark_studies.birds.data.corpora import FINE_TUNING_FILE_COUNTS, SPECIES, Song, load_species
from earmark_studies.birds.data.song_simulator import simulate_song

LIMIT_HOURS = 2  # of labelled audio, which is held in memory
HELD_OUT_FRACTION = 0.25  # of the events, where files cannot be held out
COLLAR_S = 0.01


def load_parts(dataset: str, ignore: Collection[str]) -> dict[str, list[Song]]:
    """Load the parts "train" and "held-out". A species of `songbirds` also has "test": all but its first files."""
    if dataset == "simulated":
        return _hold_out_last_file([_simulate_padded_song(index) for index in range(5)])
    if dataset in SPECIES:
        songs = load_species(dataset)
        file_count = FINE_TUNING_FILE_COUNTS[dataset]
        return _hold_out_last_file(songs[:file_count]) | {"test": songs[file_count:]}
    return _load_directory_parts(dataset, ignore)


def score_classifier(classifier: FrameClassifier, songs: Sequence[Song]) -> dict[str, float]:
    """Compute the frame scores, event F1 at a 10 ms collar, and each labelled boundary's distance to a detected one."""
    frame_counts = []
    event_counts = []
    errors_s = []
    for song in songs:
        estimate = detect_in_song(classifier, song)
        frame_count = len(song.audio) // HOP
        is_labelled = rasterize_events(song.labelled_spans, frame_count)
        expected = rasterize_events(song.events, frame_count)[is_labelled]
        detected = rasterize_events(estimate, frame_count)[is_labelled]
        frame_counts.append([(expected & detected).sum(), (detected & ~expected).sum(), (expected & ~detected).sum()])
        event_counts.append(asdict(count_event_matches(song.events, estimate, collar_s=COLLAR_S)))
        errors_s += [_measure_distances(song.events[column], estimate[column], song) for column in TIME_COLUMNS]
    frames = Counts(*np.sum(frame_counts, axis=0))
    median_s, high_s = np.percentile(np.concatenate(errors_s), [50, 90])
    return {
        "precision": frames.precision,
        "recall": frames.recall,
        "f1": frames.f1,
        "event_f1": Counts(**pd.DataFrame(event_counts).sum()).f1,
        "median_error_ms": 1000 * median_s,
        "p90_error_ms": 1000 * high_s,
    }


def detect_in_song(classifier: FrameClassifier, song: Song) -> pd.DataFrame:
    """Return the events that `detect` finds and that overlap a labelled span."""
    events = detect_in_blocks(iter([song.audio]), SAMPLE_RATE, classifier)
    events[TIME_COLUMNS] = events[TIME_COLUMNS].clip(lower=0)
    starts_s, stops_s = song.labelled_spans.to_numpy().T[..., None]
    return events[((events.offset_s.to_numpy() > starts_s) & (events.onset_s.to_numpy() < stops_s)).any(axis=0)]


def _measure_distances(expected_s: pd.Series, detected_s: pd.Series, song: Song) -> np.ndarray:
    """Measure the distance from each expected time to the nearest detected one; the song's duration without any."""
    distances_s = np.abs(expected_s.to_numpy()[:, None] - detected_s.to_numpy())
    return distances_s.min(axis=1, initial=len(song.audio) / SAMPLE_RATE)


def _load_directory_parts(directory: str, ignore: Collection[str]) -> dict[str, list[Song]]:
    labelled = [source for source in load_directory_recordings(directory, ignore) if source.events is not None]
    if (hours := sum(source.duration_s for source in labelled) / 3600) > LIMIT_HOURS:
        raise ValueError(
            f"{directory} holds {hours:.1f} hours of labelled audio, and fine-tuning takes at most {LIMIT_HOURS}. "
            "Use fewer files, or train with 07_beyond"
        )
    sources = {source.name: source for source in labelled}

    def load_songs(names: Collection[str]) -> list[Song]:
        spans = divide_spans(list_full_spans(source for source in labelled if source.name in names))
        return [Song.from_span(sources[name], start_s, stop_s) for name, start_s, stop_s in spans]

    names = {part: {name for name, _, _ in spans} for part, spans in split_by_recording(labelled).items()}
    training = load_songs((names["train"] | names["validation"]) - names["test"])
    held_out = load_songs(names["test"])
    if _count_events(training) and _count_events(held_out):
        return {"train": training, "held-out": held_out}
    return _hold_out_last_events(training + held_out)


def _hold_out_last_file(songs: list[Song]) -> dict[str, list[Song]]:
    return {"train": songs[:-1], "held-out": songs[-1:]} if len(songs) > 2 else _hold_out_last_events(songs)


def _hold_out_last_events(songs: list[Song]) -> dict[str, list[Song]]:
    """Cut each song in the gap before its last events. One without such a gap is all trained on."""
    parts: dict[str, list[Song]] = {"train": [], "held-out": []}
    for song in songs:
        events = song.events.sort_values("onset_s")
        gap_starts_s = events.offset_s.cummax().to_numpy()[:-1]
        gap_stops_s = events.onset_s.to_numpy()[1:]
        cuts_s = ((gap_starts_s + gap_stops_s) / 2)[gap_stops_s >= gap_starts_s]
        if len(cuts_s):
            cut_s = cuts_s[int((1 - HELD_OUT_FRACTION) * len(cuts_s))]
            parts["train"].append(song.extract_span(0, cut_s))
            parts["held-out"].append(song.extract_span(cut_s, len(song.audio) / SAMPLE_RATE))
        else:
            parts["train"].append(song)
    if not parts["held-out"]:
        raise ValueError(
            f"The annotations hold {_count_events(songs)} events. Fine-tuning needs two separate events or more, "
            "to train on some and to hold out the rest"
        )
    return parts


def _count_events(songs: Sequence[Song]) -> int:
    return sum(len(song.events) for song in songs)


def _simulate_padded_song(index: int) -> Song:
    """Simulate a laboratory whose labels end 15 ms after the sound, a convention that the detector has to learn."""
    song = Song.from_span(simulate_song(np.random.default_rng([2, index]), 6))
    song.events["offset_s"] = np.fmin(song.events.offset_s + 0.015, song.events.onset_s.shift(-1) - 0.005)
    return song
