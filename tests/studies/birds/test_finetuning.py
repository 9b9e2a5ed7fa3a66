"""The parts and scores of fine-tuning, and the songbirds that it is recorded on."""

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from earmark.birds.batches import create_labelled_clip
from earmark.birds.directories import load_directory_recordings
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.finetuning import score_classifier
from earmark.birds.loading import FrameClassifier
from earmark.birds.recordings import Recording, hold_out_recordings
from earmark_studies.birds.data.corpora import load_species
from earmark_studies.birds.review import find_disagreements
from earmark_studies.birds.scenes import load_training_songs


def create_events(*spans_s):
    return pd.DataFrame(spans_s, columns=["onset_s", "offset_s"], dtype=float)


def write_recording(path, events, seed=0):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.01, 3 * SAMPLE_RATE), SAMPLE_RATE)
    events.to_csv(path.with_suffix(".csv"), index=False)


def load_parts(directory):
    return dict(zip(["train", "held-out"], hold_out_recordings(load_directory_recordings(directory)), strict=True))


def count_events(parts):
    return {part: sum(len(song.events) for song in songs) for part, songs in parts.items()}


def test_scores_count_only_labelled_spans():
    def compute_logits(audio, frames):
        times_s = (torch.arange(16 * len(audio) // HOP) + 0.5) * 16 / SAMPLE_RATE
        return sum(20 * ((times_s > start) & (times_s < start + 0.2)) for start in (0.504, 1.02, 2.5)) - 10.0

    audio = np.random.default_rng(0).normal(size=3 * SAMPLE_RATE).astype(np.float32)
    song = Recording("x", audio, events=create_events((0.5, 0.7), (1, 1.2)), labelled_spans=create_events((0, 2)))
    scores = score_classifier(FrameClassifier(compute_logits, 0.5, subframes=16), [song])
    assert scores["f1"] == pytest.approx(1 - 0.024 / 0.4, abs=0.02)
    assert scores["event_f1"] == 0.5
    assert scores["median_error_ms"] == pytest.approx(12, abs=0.5)
    assert scores["p90_error_ms"] == pytest.approx(20, abs=0.5)


def test_last_of_five_files_is_held_out(tmp_path):
    for index in range(5):
        write_recording(tmp_path / f"{index}.wav", create_events((1, 2)), seed=index)
    names = {part: [song.name for song in songs] for part, songs in load_parts(tmp_path).items()}
    assert names == {"train": ["0.wav", "1.wav", "2.wav", "3.wav"], "held-out": ["4.wav"]}


def test_single_file_is_cut_between_events_even_if_they_all_come_early(tmp_path):
    write_recording(tmp_path / "x.wav", create_events(*[(onset, onset + 0.05) for onset in np.arange(8) / 10]))
    parts = load_parts(tmp_path)
    assert count_events(parts) == {"train": 6, "held-out": 2}
    assert len(parts["train"][0].mic) == round(0.575 * SAMPLE_RATE)


def test_events_are_held_out_if_the_last_file_has_none(tmp_path):
    for index in range(3):
        write_recording(tmp_path / f"{index}.wav", create_events(*[(0.5, 1), (2, 2.5)] * (index < 2)), seed=index)
    assert count_events(load_parts(tmp_path)) == {"train": 2, "held-out": 2}


def test_one_event_is_refused(tmp_path):
    write_recording(tmp_path / "x.wav", create_events((1, 2)))
    with pytest.raises(ValueError, match="two separate events"):
        load_parts(tmp_path)


def test_longest_disagreements_come_first():
    annotations = {"a": create_events((1, 2), (5, 5.3)), "b": create_events()}
    events = {"a": create_events((1, 2.1)), "b": create_events((3, 3.5))}
    spans = [(span.path, span.kind, round(span.start_s)) for span in find_disagreements(annotations, events, count=2)]
    assert spans == [("b", "not annotated", 3), ("a", "missed", 5)]


@pytest.mark.slow
@pytest.mark.needs("songbirds")
def test_bengalese_notes_are_relative_to_their_sequences():
    songs = load_species("bengalese-finch")
    assert len(songs) == 68
    assert songs[0].labelled_spans.iloc[0].tolist() == pytest.approx([1, 2.349])
    assert songs[0].events.iloc[0, :2].tolist() == pytest.approx([1.07, 1.154])
    assert np.isnan(create_labelled_clip(songs[0]).labels[:1500]).all()


@pytest.mark.slow
@pytest.mark.needs("songbirds")
def test_without_zebra_finch_no_source_holds_one():
    assert list(load_training_songs("zebra-finch")) == ["bengalese-finch", "canary", "simulated"]
