"""07_beyond, 08_detect, 09_finetune and train_detector."""

import numpy as np
import pytest
import soundfile
import torch

from earmark.birds import detect, read_events
from earmark.birds.batches import BirdMixer, Schedule, create_labelled_clip
from earmark.birds.events import rasterize_events
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.finetuning import SCHEDULES as FINE_TUNING_SCHEDULES
from earmark.birds.loading import find_initial_weights
from earmark.birds.scoring import count_frame_matches
from earmark.io.tables import read_csv
from earmark.model_io import read_metadata, read_weights
from earmark.runs import find_single_run, read_description
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.dcca.blocks import Block, Fold
from earmark_studies.birds.detector_run import DetectorRun
from earmark_studies.birds.experiments import EARMARK_SCHEDULES, PRETRAINED_WEIGHTS, DetectorExperiment
from notebook_runner import read_file_contents, run_in_process
from synthetic import synthesize_song, write_song

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_schedules(monkeypatch):
    monkeypatch.setitem(EARMARK_SCHEDULES, "quick", Schedule(30, 6))
    monkeypatch.setitem(FINE_TUNING_SCHEDULES, "quick", Schedule(2, 2, 1e-4))


def write_cage_directory(directory, *, has_sensors, vocal_fraction):
    directory.mkdir()
    for name in ("=a", "b", "c", "unlabelled"):
        cage = simulate_cage(name, 32, vocal_fraction=vocal_fraction, mic_gain_db=15)
        soundfile.write(directory / f"{name}.wav", cage.mic, SAMPLE_RATE, "FLOAT")
        if has_sensors:
            soundfile.write(directory / f"{name}_acc.wav", cage.accelerometers.T, SAMPLE_RATE, "FLOAT")
        if name != "unlabelled":
            cage.events.to_csv(directory / f"{name}.csv", index=False)
    return directory


def run_on_cpu(name, **parameters):
    return run_in_process(name, device="cpu", **parameters)


@pytest.mark.parametrize(("has_sensors", "vocal_fraction"), [(False, 0.02), (True, 0.1)])
def test_detector_trains_on_a_directory_once_and_detect_takes_its_run(tmp_path, has_sensors, vocal_fraction):
    directory = write_cage_directory(tmp_path / "my birds", has_sensors=has_sensors, vocal_fraction=vocal_fraction)
    parameters = {"dataset": directory, "output_dir": tmp_path / "runs"}
    run_on_cpu("birds/07_beyond", **parameters)
    run = find_single_run(tmp_path / "runs", "birds")
    assert not read_description(run)["skipped"]
    assert ("teacher, accelerometers" in read_csv(run / "training.csv").network.tolist()) == has_sensors
    counts = count_frame_matches(read_events(directory / "c.csv"), detect(directory / "c.wav", run=run))
    assert counts.f1 > 0.5
    assert counts.f1 == pytest.approx(read_csv(run / "table.csv").f1[0], abs=0.03)

    stored = read_file_contents(run)
    assert not run_on_cpu("birds/07_beyond", **parameters)["detectors"]
    assert read_file_contents(run) == stored


@pytest.mark.parametrize(
    ("changes", "methods"),
    [
        ({}, "earmark Otsu"),
        ({"method": "earmark-zero-shot"}, "earmark-zero-shot"),
        ({"pretrained": False}, "earmark-scratch"),
        ({"dataset": "finch-song"}, "earmark-scratch Otsu"),
    ],
)
def test_pretrained_weights_are_used_only_if_not_trained_on_the_test_audio(tmp_path, changes, methods):
    run = DetectorRun(DetectorExperiment(output_dir=str(tmp_path), device="cpu", **changes))
    assert run.writer.identity["parameters"]["methods"] == methods
    song = synthesize_song(0, 5)
    run.read_block = lambda _: song
    blocks = [Block("x", 0, torch.from_numpy(rasterize_events(song.events, len(song.mic) // 256)), ())]
    mixer = BirdMixer([create_labelled_clip(song)], 2, run.device)
    model = run.train_detector("x", mixer, lambda item: item.mic[None], Fold(*[blocks] * 4), Schedule(1, 2, 0)).model
    is_pretrained = torch.equal(model.merge.weight, read_weights(PRETRAINED_WEIGHTS)["merge.weight"].float())
    assert is_pretrained == ("scratch" not in methods) == ("initial_weights" in run.writer.identity["settings"])


def test_a_row_without_labels_does_not_depend_on_the_training_labels(tmp_path):
    directory = write_cage_directory(tmp_path / "birds", has_sensors=True, vocal_fraction=0.1)
    tables = []
    for name in ("true", "wrong"):
        run_on_cpu("birds/07_beyond", dataset=directory, method="earmark-no-labels", output_dir=tmp_path / name)
        tables.append(read_csv(find_single_run(tmp_path / name, "birds") / "counts.csv"))
        for path in (directory / "=a.csv", directory / "b.csv"):
            path.write_text("onset_s,offset_s\n0,20\n25,32\n")
    assert tables[0].equals(tables[1])


def test_general_detector_gives_a_run_that_fine_tuning_and_detect_take(tmp_path):
    run_on_cpu("batch/train_detector", steps=2, output_dir=tmp_path)
    assert read_metadata(find_initial_weights(tmp_path)).items() <= read_metadata(find_initial_weights("")).items()
    assert detect(np.zeros(100), sample_rate=SAMPLE_RATE, run=tmp_path).empty


def test_a_fine_tuned_run_gives_08_detect_its_types_and_its_speed(tmp_path):
    directory = write_song(tmp_path / "bat", synthesize_song(0, 8), rate=10 * SAMPLE_RATE).parent
    notebook = run_on_cpu("birds/09_finetune", dataset=directory, output_dir=tmp_path / "run", speed_factor=0.1)
    assert set(notebook["syllables"].label) == {"a", "b", "c"}
    notebook = run_in_process("birds/08_detect", path=directory, run_dir=tmp_path / "run", output_dir=tmp_path / "out")
    assert notebook["origin"] == "Detected types"
    assert notebook["table"].label.tolist() == read_events(directory / "0.csv").label.tolist()


def test_other_files_finish_and_the_run_fails_with_a_list(tmp_path):
    (tmp_path / "in/day 2").mkdir(parents=True)
    (tmp_path / "in/bad.wav").write_text("words")
    soundfile.write(tmp_path / "in/short.wav", np.zeros(10), SAMPLE_RATE)
    for name in ("$x_^$ <b>.wav", "day 2/$x_^$ <b>.wav"):
        soundfile.write(tmp_path / "in" / name, simulate_cage("x", 3).mic, SAMPLE_RATE)
    with pytest.raises(ValueError, match=r"(?s)1 of the files failed.*bad\.wav is not audio"):
        run_in_process("birds/08_detect", path=tmp_path / "in", output_dir=tmp_path / "out", show_start_s=1)
    assert len(list((tmp_path / "out").rglob("*.wav.calls.csv"))) == 3


@pytest.mark.parametrize("parameters", [{"threshold": 2}, {"show_file": "x.wav"}, {"show_duration_s": 0}])
def test_invalid_parameter_fails_before_any_table_is_written(tmp_path, parameters):
    soundfile.write(tmp_path / "a.wav", np.zeros(10), SAMPLE_RATE)
    with pytest.raises(ValueError, match=next(iter(parameters))):
        run_in_process("birds/08_detect", path=tmp_path, output_dir=tmp_path / "out", **parameters)
    assert not (tmp_path / "out").exists()


def test_only_the_selected_channel_is_scored_and_exported(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.c_[np.zeros(72_000), simulate_cage("x", 3, mic_gain_db=30).mic], SAMPLE_RATE)
    (tmp_path / "a.txt").write_text("Channel\tBegin Time (s)\tEnd Time (s)\n1\t0.5\t1\n2\t2\t2.5\n")
    parameters = {"path": tmp_path / "a.wav", "output_dir": tmp_path / "out", "channel": 1, "method": "Otsu"}
    (reference,) = run_in_process("birds/08_detect", **parameters)["annotations"].values()
    assert reference.onset_s.tolist() == [2]
    export = tmp_path / "out/a.wav.calls.raven.txt"
    assert read_events(export, channel=0).empty and not read_events(export, channel=1).empty
