import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from earmark.birds.features import BAND_HZ, FRAME_S
from earmark.birds.recordings import Recording
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.data.catalog import FINCH_FOLDS, get_dataset, load_folds
from earmark_studies.birds.data.corpora import add_noise
from earmark_studies.birds.dcca import blocks

MINUTES = dict.fromkeys(["train", "validation", "test", "unlabelled"], 1)


def is_overlapping(a, b):
    return a[0] == b[0] and a[1] < b[2] and b[1] < a[2]


def list_spans(blocks):
    return [(block.recording, block.start_s, block.start_s + len(block.vocal) * FRAME_S) for block in blocks]


def assert_disjoint(fold):
    for first, second in itertools.combinations(vars(fold).values(), 2):
        assert not any(itertools.starmap(is_overlapping, itertools.product(list_spans(first), list_spans(second))))


def test_no_validation_block_is_in_any_test():
    validation, test = ([span for fold in FINCH_FOLDS for span in fold[part]] for part in ("validation", "test"))
    assert not any(itertools.starmap(is_overlapping, itertools.product(validation, test)))


@pytest.mark.parametrize(
    ("dataset", "seconds"),
    [
        ("simulated", [[60, 60, 60, 60]]),
        pytest.param("finch-pairs", [[90, 10, 90, 200]] * 2, marks=pytest.mark.needs("finch-pairs")),
    ],
)
def test_no_test_audio_reaches_training(dataset, seconds):
    folds = load_folds(dataset, "noisy", MINUTES)
    assert [list(fold.get_durations().values()) for fold in folds] == seconds
    for fold in folds:
        assert_disjoint(fold)
        training_frames = {frame.numpy().tobytes() for block in fold.train + fold.unlabelled for frame in block.mic.T}
        assert not any(frame.numpy().tobytes() in training_frames for block in fold.test for frame in block.mic.T)


@pytest.mark.needs("finch-pairs")
def test_bands_that_hold_only_the_added_noise_are_zero():
    (block,) = load_folds("finch-pairs", "noisy", {}, parts=["validation"])[0].validation
    assert block.mic.any(dim=1).tolist() == (BAND_HZ <= 7750).tolist()


@pytest.mark.needs("finch-song")
def test_the_song_protocol():
    (fold,) = load_folds("finch-song", "clean", {})
    names = [block.recording for block in fold.train + fold.validation + fold.test]
    assert [len(part) for part in vars(fold).values()] == [4, 1, 13, 0] and names == sorted(set(names))


def test_features_do_not_depend_on_audio_outside_the_block():
    cage = simulate_cage("x", 8)
    before = blocks.Block.from_recording(cage.extract_span(0, 4)).mic
    cage.mic[96_000:] = 1
    assert torch.equal(blocks.Block.from_recording(cage.extract_span(0, 4)).mic, before)


@pytest.mark.parametrize(("percent", "expected"), [(10, (75, 15)), (50, (375, 75)), (100, (750, 150))])
def test_a_truncated_block_keeps_its_vocal_fraction(percent, expected):
    block = blocks.Block.from_recording(simulate_cage("x", 8).extract_span(0, 8))
    block.vocal[:] = torch.arange(750) >= 600
    (truncated,) = blocks.truncate_training_blocks(blocks.Fold([block], [], [], []), percent).train
    assert (len(truncated.vocal), truncated.vocal.sum()) == expected


def test_only_the_copied_split_leaks():
    folds = load_folds("simulated", "clean", MINUTES)
    assert_disjoint(blocks.split_randomly(folds, copy=False, seed=0)[0])
    (copied,) = blocks.split_randomly(folds, copy=True, seed=0)
    assert set(list_spans(copied.train)) & set(list_spans(copied.test))


@pytest.mark.parametrize(("condition", "snr_db"), [("noisy", 10), ("very-noisy", -3)])
def test_noise_is_seeded_and_at_its_level_on_the_microphone_alone(condition, snr_db):
    mic = np.repeat(np.float32([0, 2]), 24_000)
    clean = Recording("A", mic, np.zeros((2, 48_000)), pd.DataFrame({"onset_s": [1.0], "offset_s": [2.0]}))
    noisy = add_noise(clean, condition)
    assert 10 * np.log10(4 / (noisy.mic - mic).var()) == pytest.approx(snr_db, abs=0.1)
    assert not noisy.accelerometers.any() and np.array_equal(noisy.mic, add_noise(clean, condition).mic)


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_the_simulator_is_as_vocal_as_asked(share):
    assert simulate_cage("x", 300, vocal_fraction=share).events.eval("offset_s - onset_s").sum() / 300 == pytest.approx(
        share, rel=0.3
    )


def write_recording(directory, name, seconds=5, events="1\t2\tcall\n3\t3.5\tn\n", sensors=0):
    noise = np.random.default_rng(list(name.encode())).normal(0, 0.1, (seconds * 8000, 1 + sensors))
    soundfile.write(directory / f"{name}.WAV", noise[:, 0], 8000)
    for k in range(1, 1 + sensors):
        soundfile.write(directory / f"{name}_acc{k}.wav", noise[:, k], 8000)
    if events is not None:
        (directory / f"{name}.txt").write_text(events)


@pytest.mark.parametrize("sensors", [0, 2])
def test_a_directory_is_split_by_recording(tmp_path, sensors):
    for name, events in {"a": "", "b": "1\t2\tcall\n3\t4\tn\n", "c": "1\t2\n", "d": "1\t2\n", "e": None}.items():
        write_recording(tmp_path, name, events=events, sensors=sensors)
    (fold,) = load_folds(str(tmp_path), "clean", MINUTES, ignore=["n"])
    assert ["".join(block.recording[0] for block in part) for part in vars(fold).values()] == ["ab", "c", "d", "e"]
    assert [int(block.vocal.sum()) for block in fold.train] == [0, 93]
    assert len(fold.train[0].acc) == (257 if sensors else 0)


def test_one_recording_is_split_by_time(tmp_path):
    write_recording(tmp_path, "a", seconds=10)
    (fold,) = load_folds(str(tmp_path), "clean", MINUTES)
    assert list(fold.get_durations().values()) == [6, 2, 2, 0]
    assert_disjoint(fold)
    with pytest.raises(ValueError, match="validation audio have no vocal frame"):
        blocks.check_labels(fold)


def list_names(fold):
    return [sorted({block.recording for block in part}) for part in vars(fold).values()]


def test_copies_of_a_recording_stay_in_one_part(tmp_path):
    for name in ("r0", "r1", "r2"):
        write_recording(tmp_path, name)
    soundfile.write(tmp_path / "r2.flac", *soundfile.read(tmp_path / "r2.WAV"))
    shutil.copy(tmp_path / "r0.WAV", tmp_path / "z.wav")
    shutil.copy(tmp_path / "r0.txt", tmp_path / "z.txt")
    shutil.copy(tmp_path / "r1.WAV", tmp_path / "unlabelled.wav")
    (fold,) = load_folds(str(tmp_path), "clean", MINUTES)
    assert list_names(fold) == [["r0.WAV", "z.wav"], ["r1.WAV"], ["r2.WAV", "r2.flac"], []]


def test_a_test_split_without_calls_is_refused(tmp_path):
    for name, events in {"a": "1\t2\n", "b": "1\t2\n", "c": ""}.items():
        write_recording(tmp_path, name, events=events)
    with pytest.raises(ValueError, match=r"test audio have no vocal frame in their labels: c\.WAV"):
        blocks.check_labels(*load_folds(str(tmp_path), "clean", MINUTES))


@pytest.mark.parametrize("name", ["esc10", "finch", ""])
def test_an_unknown_name_is_never_another_dataset(name):
    with pytest.raises(ValueError, match="The choices are: simulated, finch-pairs"):
        get_dataset(name)


def test_sensors_of_different_lengths_give_both(tmp_path):
    write_recording(tmp_path, "a", sensors=1)
    write_recording(tmp_path, "a", seconds=6)
    with pytest.raises(ValueError, match=r"a\.WAV lasts 6\.0000 s, but .*a_acc1\.wav lasts 5\.0000 s"):
        load_folds(str(tmp_path), "clean", MINUTES)


def test_two_annotations_that_differ_are_refused(tmp_path):
    write_recording(tmp_path, "a")
    (tmp_path / "a.Table.1.selections.txt").write_text("Selection\tBegin Time (s)\tEnd Time (s)\n1\t1\t2\n")
    with pytest.raises(ValueError, match="differ"):
        load_folds(str(tmp_path), "clean", MINUTES)


def test_a_long_recording_is_read_in_blocks_with_its_labels_aligned(tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.001, 250 * 8000)
    audio[167 * 8000 : 169 * 8000] *= 100
    for index, name in enumerate("abc"):
        audio[0] = index / 1000  # identical files would count as one recording
        soundfile.write(tmp_path / f"{name}.wav", audio, 8000)
        (tmp_path / f"{name}.txt").write_text("167\t169\n")
    (fold,) = load_folds(str(tmp_path), "clean", {}, parts=["test"])
    assert [block.start_s for block in fold.test] == [0, 84, 168] and fold.get_durations()["test"] == 250
    loud = blocks.concatenate_blocks(fold.test, "mic")[10:70].mean(dim=0) > 3
    assert (loud != blocks.concatenate_blocks(fold.test, "vocal")).sum() <= 2 and loud.sum() > 180
