"""The counting study's training and analysis notebooks."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soundfile

from earmark import training
from earmark.model_io import read_metadata
from earmark.polyphony import count, predict_classes
from earmark.training import Checkpointer
from earmark_studies.methods import UNKNOWN_COLOUR
from earmark_studies.polyphony import experiments as budgets
from earmark_studies.polyphony import experiments as plans
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import DATASETS, Dataset, load_stems
from earmark_studies.polyphony.data.mixing import Stem
from earmark_studies.polyphony.experiments import BUDGETS, EARMARK_STEPS
from earmark_studies.polyphony.methods import METHODS, Method, get_palette
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory
from notebook_runner import read_file_contents, run_in_process

pytestmark = pytest.mark.slow
run_paper_notebook = partial(run_in_process, "polyphony/02_train", device="cpu")
run_counter_notebook = partial(run_in_process, "polyphony/08_beyond", device="cpu", without="audioset")

# The example of docs/extending.md.
NEW_TRAINING_CELL = """
def build_linear(output_count):
    return nn.Sequential(nn.AdaptiveAvgPool2d((32, 1)), nn.Flatten(), nn.Linear(32, output_count))


run_method("Linear", train_classifier, build_linear)
"""


def load_tone_stems():
    def create_stem(hz, split, duration_s):
        times = np.arange(duration_s * 22_050) / 22_050
        name = f"{hz}-{split}"
        return Stem(name, label=f"{hz} Hz", source=name, origin=lambda: np.sin(2 * np.pi * hz * times))

    durations_s = {"train": 2, "validation": 3, "test": 4}
    pitches_hz = (200, 400, 800, 1600, 3200, 6400)
    return {split: [create_stem(hz, split, durations_s[split]) for hz in pitches_hz] for split in durations_s}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    sizes = {"train": 1, "validation": 1, "test": 2, "steps": 3, "batch": 4, "yolo_steps": 2, "yolo_batch": 2}
    monkeypatch.setitem(BUDGETS, "quick", replace(BUDGETS["quick"], **sizes))
    monkeypatch.setitem(EARMARK_STEPS, "quick", 3)
    monkeypatch.setattr(budgets, "EARMARK_BATCH", 6)


def read_reproducible_files(directory):
    """Read every file but those that hold wall-clock times."""
    return {path: contents for path, contents in read_file_contents(directory).items() if path.name != "timing.csv"}


def copy_recorded_run(name, directory, **changes):
    """Copy a recorded run, and update the sections of its `run.json` that `changes` names."""
    shutil.copytree(get_recorded_directory(f"polyphony/esc10/esc10-standard-{name}"), directory)
    description = json.loads((directory / "run.json").read_text())
    for section, values in changes.items():
        description[section] |= values
    (directory / "run.json").write_text(json.dumps(description))


def test_one_seed_gives_one_result(tmp_path):
    for name in "ab":
        run_paper_notebook(methods="VGG YoloTF", output_dir=tmp_path / name)
    first = read_reproducible_files(tmp_path / "a")
    assert any(path.suffix == ".safetensors" for path in first)
    assert first == read_reproducible_files(tmp_path / "b")


@pytest.mark.parametrize("train", [run_counter_notebook, partial(run_paper_notebook, methods="VGG")], ids=["08", "02"])
def test_a_counter_trains_on_a_directory_and_count_takes_its_run(tmp_path, train):
    for stem in load_stems("simulated")["test"]:
        path = tmp_path / "sounds" / f"={stem.label}" / f"{stem.name}.flac"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, stem.audio / abs(stem.audio).max(), 22_050)
    train(dataset=tmp_path / "sounds", output_dir=tmp_path / "runs")
    results = load_results(tmp_path / "runs")
    audio = mixing.render_mixtures(results.load_test_mixtures(download=False)).ravel()
    soundfile.write(tmp_path / "x.wav", audio, 22_050, "FLOAT")
    probabilities = count(tmp_path / "x.wav", run=tmp_path / "runs").filter(regex=r"p\d").to_numpy()
    assert probabilities == pytest.approx(results.predictions[0].tables["explicit"].to_numpy(), abs=0.02)
    assert "=chime" in results.predictions[0].tags
    if results.methods == ["earmark"]:
        assert list(predict_classes(tmp_path / "x.wav", run=tmp_path / "runs"))[2:] == list(results.predictions[0].tags)
    (weights,) = (tmp_path / "runs").rglob("explicit.safetensors")
    assert read_metadata(weights)["architecture"] in ("yamnet_counter", "vgg")

    shutil.rmtree(tmp_path / "sounds/=chime")
    assert results.load_test_mixtures(download=False) == []


def test_a_counter_resumes_on_usm_and_a_finished_run_is_not_trained_again(tmp_path, usm_directory, monkeypatch, capsys):
    save = Checkpointer.save

    def save_and_interrupt(checkpointer, state, *, force):
        save(checkpointer, state, force=force or state.step == 2)
        if state.step == 2:
            raise InterruptedError

    run_counter_notebook(dataset=usm_directory, output_dir=tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Checkpointer, "save", save_and_interrupt)
        run_counter_notebook(dataset=usm_directory, output_dir=tmp_path / "resumed")
    run_counter_notebook(dataset=usm_directory, output_dir=tmp_path / "resumed")
    assert "resumed at step 2" in capsys.readouterr().out
    assert read_reproducible_files(tmp_path / "resumed") == read_reproducible_files(tmp_path / "uninterrupted")

    monkeypatch.setattr(training, "train_model", lambda *arguments, **options: pytest.fail("trained again"))
    run_counter_notebook(dataset=usm_directory, output_dir=tmp_path / "resumed")
    assert "finished earlier" in capsys.readouterr().out


def test_the_papers_counters_train_on_usm(usm_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(usm_directory.parent))
    run_paper_notebook(dataset="usm", methods="VGG YoloT", output_dir=tmp_path / "runs")
    results = load_results(tmp_path / "runs")
    polyphonies = [mixture.polyphony for mixture in results.load_test_mixtures(download=False)]
    assert results.methods == ["VGG", "YoloT"]
    assert polyphonies == results.get_first_run("VGG").get_answers("explicit").truth.tolist()


def test_a_schedule_gets_its_own_run(tmp_path):
    run_paper_notebook(methods="VGG", schedule="earmark", output_dir=tmp_path)
    assert load_results(tmp_path).summarize_methods().examples["VGG"] == 3 * plans.EARMARK_BATCH
    assert (tmp_path / "simulated-quick-VGG-schedule=earmark-seed0/table.csv").exists()


def test_a_new_method_on_a_new_dataset_is_trained_and_drawn(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "Linear", Method("#ece133"))
    monkeypatch.setitem(DATASETS, "tones", Dataset(load_tone_stems))
    namespace = run_paper_notebook(dataset="tones", methods="Linear", output_dir=tmp_path, stop_at="## Results")
    exec(NEW_TRAINING_CELL, namespace)
    results = run_in_process("polyphony/03_table", run_dir=tmp_path)["results"]
    assert results.format_table1().loc["Linear", ("ours", "seeds")] == "1"
    assert "200 Hz" in results.get_first_run("Linear").tags
    assert len(run_in_process("polyphony/04_errors", run_dir=tmp_path)["mixtures"]) == 12


def test_an_unknown_stored_method_sorts_last_in_grey_in_every_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))
    copy_recorded_run("YoloT-seed0", tmp_path / "a", parameters={"method": "Another"})
    copy_recorded_run("earmark-seed0", tmp_path / "b")
    results = run_in_process("polyphony/03_table", run_dir=tmp_path)["results"]
    assert list(results.format_table1().index[-3:]) == ["earmark", "Another", "Humans"]
    assert get_palette(results.methods)["Another"] == UNKNOWN_COLOUR
    assert run_in_process("polyphony/04_errors", run_dir=tmp_path, method="Another")["run"].method == "Another"
    assert list(run_in_process("polyphony/05_boxes", run_dir=tmp_path)["precision"]) == ["Another"]


@pytest.mark.parametrize(
    "changes", [{"settings": {"steps": 1}}, {"parameters": {"percent": 50}}, {"checksums": {"esc10": "0"}}]
)
def test_seeds_that_are_not_comparable_are_named(tmp_path, changes):
    copy_recorded_run("YAMNet-seed0", tmp_path / "first-run")
    copy_recorded_run("YAMNet-seed1", tmp_path / "second-run", **changes)
    with pytest.raises(ValueError, match=r"(?s)first-run.*second-run"):
        load_results(tmp_path)
