from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from earmark.birds import Recording, detect, detect_directory, fine_tune, finetuning, score_events
from earmark.birds.batches import Schedule
from earmark.birds.directories import load_directory_recordings
from earmark.birds.features import HOP
from earmark.birds.loading import FrameClassifier, find_initial_weights, load_classifier
from earmark.birds.recordings import hold_out_recordings, select_speed_factor
from earmark.model_io import read_weights
from synthetic import SAMPLE_RATE, synthesize_song, write_song

pytestmark = pytest.mark.filterwarnings("ignore:The held-out audio has only", "ignore:Otsu", "ignore:Fine-tuning did")
SONG = synthesize_song(0, 12)


@pytest.fixture(autouse=True)
def short_schedule(monkeypatch):
    monkeypatch.setitem(finetuning.SCHEDULES, "quick", Schedule(1, 2, 1e-5))


@pytest.fixture
def longer_schedule(monkeypatch):
    monkeypatch.setitem(finetuning.SCHEDULES, "quick", Schedule(40, 4, 3e-3))


def create_events(*spans_s):
    return pd.DataFrame(spans_s, columns=["onset_s", "offset_s"], dtype=float)


def create_recording(name, events):
    return Recording(name, np.zeros(3 * SAMPLE_RATE), events=events)


def count_events(recordings):
    return sum(len(recording.events) for recording in recordings)


def score_song(song, **options):
    return score_events(song.events, detect(song.mic, sample_rate=SAMPLE_RATE, **options), duration_s=song.duration_s)


def test_scores_count_only_labelled_spans():
    def compute_logits(audio, frames):
        times_s = (torch.arange(16 * len(audio) // HOP) + 0.5) * 16 / SAMPLE_RATE
        return sum(20 * ((times_s > start) & (times_s < start + 0.2)) for start in (0.504, 1.02, 2.5)) - 10.0

    audio = np.random.default_rng(0).normal(size=3 * SAMPLE_RATE).astype(np.float32)
    song = Recording("x", audio, events=create_events((0.5, 0.7), (1, 1.2)), labelled_spans=create_events((0, 2)))
    classifier = FrameClassifier(compute_logits, 0.5, subframes=16)
    scores = finetuning.score_classifier(classifier, [song])
    assert scores["f1"] == pytest.approx(1 - 0.024 / 0.4, abs=0.02)
    assert scores["event_f1"] == 0.5
    assert scores["median_error_ms"] == pytest.approx(12, abs=0.5)
    assert scores["p90_error_ms"] == pytest.approx(20, abs=0.5)
    assert finetuning.score_classifier(classifier, [song], 0.1)["p90_error_ms"] == pytest.approx(2, abs=0.05)


def test_last_of_five_recordings_is_held_out():
    parts = hold_out_recordings([create_recording(name, create_events((1, 2))) for name in "abcde"])
    assert [[recording.name for recording in part] for part in parts] == [["a", "b", "c", "d"], ["e"]]


def test_single_recording_is_cut_between_events_even_if_they_all_come_early():
    events = create_events(*[(onset, onset + 0.05) for onset in np.arange(8) / 10])
    training, held_out = hold_out_recordings([create_recording("x", events)])
    assert (count_events(training), count_events(held_out)) == (6, 2)
    assert training[0].duration_s == pytest.approx(0.575)


def test_events_are_held_out_if_the_last_recording_has_none():
    events = create_events((0.5, 1), (2, 2.5))
    recordings = [create_recording("a", events), create_recording("b", events), create_recording("c", events[:0])]
    assert list(map(count_events, hold_out_recordings(recordings))) == [2, 2]


def test_one_event_is_refused():
    with pytest.raises(ValueError, match="two separate events"):
        hold_out_recordings([create_recording("x", create_events((1, 2)))])


@pytest.mark.slow
def test_labelling_convention_is_learned_once(tmp_path, longer_schedule):
    song = replace(SONG, events=SONG.events.assign(offset_s=SONG.events.offset_s + 0.02, label="call"))
    directory = write_song(tmp_path / "song", song).parent
    random_state = torch.get_rng_state()
    result = fine_tune(directory, tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert result.scores.set_index("method").kept.to_dict() == {"Otsu": False, "before": False, "after": True}
    assert score_song(song, run=tmp_path / "run").frame_f1 > score_song(song).frame_f1 + 0.04
    assert "label" not in detect(song.mic, sample_rate=SAMPLE_RATE, run=tmp_path / "run")

    status = (result.run_directory / "run.json").stat()
    assert fine_tune(f"{directory}/", tmp_path / "run").scores.equals(result.scores)
    assert (result.run_directory / "run.json").stat().st_ino == status.st_ino
    with pytest.raises(FileExistsError, match="seed is 0, not 1"):
        fine_tune(directory, tmp_path / "run", seed=1)
    write_song(directory, SONG)
    with pytest.raises(FileExistsError, match="checksum"):
        fine_tune(directory, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f1", "event_f1", "expected"), [(0.97, 0.9, "after"), (0.99, 0.85, "before"), (0.8, 0.91, "before")]
)
def test_events_and_frames_together_decide_which_weights_are_kept(tmp_path, monkeypatch, f1, event_f1, expected):
    scores = iter([{"f1": 0.95, "event_f1": 0.9}, {"f1": 0.9, "event_f1": 0.9}, {"f1": f1, "event_f1": event_f1}])
    monkeypatch.setattr(finetuning, "score_classifier", lambda *_: next(scores))
    result = fine_tune([SONG], tmp_path, syllable_types=False)
    assert result.scores.query("kept").method.item() == expected
    stored, initial = (read_weights(find_initial_weights(run)) for run in (tmp_path, None))
    assert all(torch.equal(stored[key], initial[key].to(stored[key].dtype)) for key in stored) == (expected == "before")
    assert any("Otsu" in note for note in result.notes) == (expected == "before")
    assert any("too short" in note for note in result.notes)


@pytest.mark.slow
def test_types_are_learned_and_a_rare_label_is_named(tmp_path):
    events = SONG.events.assign(label=["rare", *SONG.events.label[1:].replace({"a": "007", "b": "=NA"})])
    with pytest.warns(UserWarning, match="under 3 examples: 'rare'"):
        result = fine_tune([replace(SONG, events=events)], tmp_path / "run")
    assert result.scores.query("kept").syllable_error_rate.item() == 0
    assert set(result.confusion.reference) == {"007", "=NA", "c"}

    song = synthesize_song(1, 70)  # two windows
    song.events["label"] = song.events.label.replace({"a": "007", "b": "=NA"})
    table = detect_directory(write_song(tmp_path / "new", song), tmp_path / "events", run=tmp_path / "run")
    assert table.label.tolist() == song.events.label.tolist()
    assert table.label_probability.between(0.9, 1).all()
    assert "\t007\n" in (tmp_path / "events/1.wav.calls.audacity.txt").read_text()
    assert list(detect(np.zeros(9), sample_rate=SAMPLE_RATE, run=tmp_path / "run"))[-2:] == [
        "label",
        "label_probability",
    ]
    assert score_song(replace(song, mic=1e-3 * song.mic), run=tmp_path / "run").syllable_error_rate == 0


@pytest.mark.slow
def test_touching_notes_come_apart(tmp_path, longer_schedule):
    training, test = (synthesize_song(seed, 12, gaps_s=(0, 0.1)) for seed in (0, 1))
    fine_tune([training], tmp_path)
    assert score_song(test, run=tmp_path).syllable_error_rate < 0.05


@pytest.mark.slow
def test_accelerometers_alone_teach_the_microphone(tmp_path, longer_schedule):
    directory = tmp_path / "cage"
    write_song(directory, synthesize_song(0, 20, snr_db=-10), has_labels=False)
    with pytest.raises(ValueError, match="annotations or accelerometers"):
        fine_tune(directory, tmp_path / "run")
    write_song(directory, synthesize_song(0, 20, snr_db=-10), has_labels=False, has_accelerometer=True)
    with pytest.warns(UserWarning, match="not whether either is right"), pytest.warns(match="too short to tell"):
        fine_tune(directory, tmp_path / "run")
    test = synthesize_song(1, 10, snr_db=-10)
    assert score_song(test, run=tmp_path / "run").frame_f1 > score_song(test).frame_f1 + 0.03


@pytest.mark.slow
def test_labels_and_accelerometers_are_used_together(tmp_path, monkeypatch):
    mixers = []
    monkeypatch.setattr(finetuning, "train_detector", lambda _, mixer, *a, **k: mixers.append(mixer) or pd.DataFrame())
    fine_tune([SONG, replace(synthesize_song(1, 5), events=None)], tmp_path, syllable_types=False)
    labelled, taught = (clip.labels[:] for clip in mixers[0].sampler.shards[0])
    assert set(labelled) == {0, 1}
    assert len(set(taught[np.isfinite(taught)])) > 100


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "expected"), [(24_000, 1), (480_000, 0.2), (4000, 7)])
def test_speed_factor_follows_the_pitch_of_the_events(tmp_path, rate, expected):
    write_song(tmp_path, SONG, rate=rate)
    assert select_speed_factor(load_directory_recordings(tmp_path)) == pytest.approx(expected, rel=0.5)


@pytest.mark.slow
def test_the_run_stores_its_speed_factor_and_times_stay_those_of_the_file(tmp_path):
    path = write_song(tmp_path / "bat", SONG, rate=240_000)
    fine_tune([path], tmp_path / "run", speed_factor=0.1)
    events = detect(path, run=tmp_path / "run")
    np.testing.assert_allclose(events.onset_s, SONG.events.onset_s / 10, atol=1e-3)
    assert events.label.tolist() == SONG.events.label.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [slice(12), slice(20, 32), slice(None)])
@pytest.mark.parametrize("block_s", [120, 8])
def test_song_outside_the_labels_is_not_trained_on_as_silence(tmp_path, monkeypatch, labelled, block_s):
    monkeypatch.setattr("earmark.birds.recordings.MAX_BLOCK_S", block_s)
    events = SONG.events[labelled]
    write_song(tmp_path, replace(SONG, events=events))
    (recording,) = load_directory_recordings(tmp_path)
    cropped = finetuning.crop_unlabelled_ends(recording, load_classifier())
    assert (cropped is recording) == (len(events) == len(SONG.events))
    assert score_song(cropped.extract_span(0, cropped.duration_s)).event_f1 == 1


@pytest.mark.slow
def test_a_partly_labelled_file_is_named_but_ignored_labels_count_as_labels(tmp_path):
    write_song(
        tmp_path / "song", replace(SONG, events=SONG.events.assign(label=np.where(SONG.events.index < 12, "x", "n")))
    )
    assert not any("cover only" in note for note in fine_tune(tmp_path / "song", tmp_path / "a", ignore="n").notes)
    write_song(tmp_path / "song", replace(SONG, events=SONG.events[:12]))
    with pytest.warns(UserWarning, match=r"labels of 0\.wav cover only"):
        fine_tune(tmp_path / "song", tmp_path / "b", syllable_types=False)


@pytest.mark.slow
def test_exports_are_trained_on_only_from_annotation_dir(tmp_path):
    directory = write_song(tmp_path / "song", SONG, has_labels=False).parent
    detect_directory(directory, directory / "events")
    SONG.events.to_csv(directory / "events/0.wav.calls.audacity.txt", sep="\t", header=False, index=False)
    with pytest.raises(ValueError, match="annotations or accelerometers"), pytest.warns(UserWarning, match="Skipped"):
        fine_tune(directory, tmp_path / "run")
    fine_tune(directory, tmp_path / "run", annotation_dir=directory / "events")
    assert score_song(SONG, run=tmp_path / "run").syllable_error_rate == 0


@pytest.mark.parametrize("options", [{"budget": "paper"}, {"seed": -1}, {"device": "gpu"}, {"speed_factor": 0}])
def test_invalid_option_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fine_tune([SONG], tmp_path, **options)


def test_initial_run_of_another_network_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1, "study": "birds"}')
    with pytest.raises(ValueError, match="no weights of the shipped detector's network"):
        fine_tune([SONG], tmp_path / "run", initial_run=tmp_path)
