"""03_dcca_vs_bdcca and balancing_cell, and the analyses of their runs."""

from contextlib import nullcontext
from dataclasses import replace

import nbformat
import papermill
import pytest
import soundfile
import torch
from nbclient.exceptions import DeadKernelError

import notebook_runner
from earmark import training
from earmark.birds import detect, read_events
from earmark.birds.events import rasterize_events
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.loading import load_classifier
from earmark.birds.models import apply_by_clip
from earmark.birds.scoring import count_frame_matches
from earmark.io.tables import read_csv
from earmark.losses import cca_loss
from earmark.runs import find_single_run, read_description
from earmark_studies import cluster
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.data.catalog import DATASETS, Dataset, plan_recordings
from earmark_studies.birds.experiments import BUDGETS, MAP_GRID, NAMED_GRIDS, PaperExperiment
from earmark_studies.birds.methods import METHODS, Method
from earmark_studies.birds.results import summarize_costs
from notebook_runner import read_file_contents, run_in_process, run_with_papermill

pytestmark = pytest.mark.slow

NOTEBOOK = "birds/03_dcca_vs_bdcca"
SMALL_BUDGET = replace(BUDGETS["quick"], detector_steps=40, encoder_steps=4)
KILL_IN_SECOND_TRAINING = f"""
import os
from earmark_studies.birds.experiments import BUDGETS, Budget
from earmark.training import Checkpointer

def save_and_kill(checkpointer, state, force, save=Checkpointer.save):
    save(checkpointer, state, force=force or state.step == 2)
    if state.step == 2 and not checkpointer.path.name.startswith("1-"):
        os.kill(os.getpid(), 9)

Checkpointer.save = save_and_kill
BUDGETS["quick"] = {SMALL_BUDGET!r}
"""
# The example of docs/extending.md, and a method that `detect` can load.
NEW_TRAINING_CELL = """
if "low-band" in selected:
    detectors["low-band"] = [train_detector("low-band", fold, lambda block: block.mic[:128], 128) for fold in folds]
if "mine" in selected:
    detectors["mine"] = [train_detector("mine", fold, lambda block: block.mic) for fold in folds]
"""


def simulate_recording(name):
    return simulate_cage(name, 24, vocal_fraction=0.2, mic_gain_db=15)


def plan_aviary(request):
    recordings = [simulate_recording(name) for name in ("a", "b", "c")]
    unlabelled = replace(simulate_recording("d"), events=None)
    return plan_recordings([*recordings, unlabelled])


@pytest.fixture(scope="module", autouse=True)
def extended_tables():
    """Shorten the quick budget, and add a dataset row and a method row."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUDGETS, "quick", SMALL_BUDGET)
        patch.setitem(DATASETS, "aviary", Dataset(plan_aviary))
        patch.setitem(METHODS, "low-band", Method("purple"))
        patch.setitem(METHODS, "mine", Method("pink", is_loadable=True))
        yield


@pytest.fixture(scope="module")
def trained(extended_tables, tmp_path_factory):
    """The globals of the notebook with one more training cell, after it has run on the new dataset."""
    notebook = notebook_runner.read_notebook(NOTEBOOK)
    index = [cell.source.startswith("## Test, and save") for cell in notebook.cells].index(True)
    notebook.cells.insert(index, nbformat.v4.new_code_cell(NEW_TRAINING_CELL))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(notebook_runner, "read_notebook", lambda name: notebook)
        patch.setitem(BUDGETS, "quick", replace(SMALL_BUDGET, encoder_steps=25, encoder_clips=4))
        methods = "low-band mine DCCA b-DCCA fb-DCCA DCCA-top5 untrained"
        return run_in_process(NOTEBOOK, dataset="aviary", methods=methods, output_dir=tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def analysed(trained):
    return run_in_process("birds/04_table", run_dir=trained["output_dir"])


def test_a_new_method_on_a_new_dataset_reaches_the_table_and_its_figures(analysed):
    assert analysed["methods"] == ["DCCA", "b-DCCA", "fb-DCCA", "DCCA-top5", "untrained", "low-band", "mine"]
    assert analysed["palette"]["low-band"] == "purple"
    assert analysed["scores"].set_index("method").f1["low-band"] > 0.6
    assert list(analysed["lanes"]) == ["labels", *analysed["methods"]]


def test_sed_eval_gives_the_stored_counts(analysed):
    assert analysed["can_rescore"]
    assert analysed["stored_counts"].tp.sum() > 0
    assert analysed["are_equal"] == [True] * 2 * len(analysed["methods"])


@pytest.mark.parametrize("method", ["DCCA", "b-DCCA", "fb-DCCA"])
def test_encoders_beat_untrained_ones_and_mismatched_pairs(trained, method):
    (block,) = trained["folds"][0].validation

    def compute_correlation(pair, shift=0):
        h1 = apply_by_clip(pair["mic"], block.mic).T
        h2 = apply_by_clip(pair["acc"], block.acc).T
        return -cca_loss(h1, h2.roll(shift, dims=0)).item()

    (pair,) = trained["encoders"][method]
    assert compute_correlation(pair) > compute_correlation(trained["encoders"]["untrained"][0]) + 0.5
    assert compute_correlation(pair) > compute_correlation(pair, shift=750) + 0.5


def test_costs_count_the_teacher_only_for_methods_that_use_it(analysed):
    costs = summarize_costs(analysed["runs"])
    detector_examples = 40 * 24
    assert costs.examples.to_dict() == {
        "DCCA": detector_examples + 25 * 4,
        "b-DCCA": 2 * detector_examples + 25 * 4,
        "fb-DCCA": 2 * detector_examples + 25 * 4,
        "DCCA-top5": detector_examples + 25 * 4,
        "untrained": detector_examples,
        "low-band": detector_examples,
        "mine": detector_examples,
    }
    assert costs.parameters["DCCA"] > 10 * costs.parameters["low-band"]


def test_batch_entropy_is_one_bit_if_half_the_frames_are_vocal(trained, monkeypatch):
    logits = torch.ones_like(trained["teacher_logits"][0])
    logits[:, ::2] = -1
    monkeypatch.setitem(trained, "teacher_logits", [logits])
    assert trained["measure_batch_entropy"]("DCCA", 0)[-1] == pytest.approx(1, abs=1e-3)


def test_fb_dcca_and_top5_change_the_encoders_that_dcca_trains_on_the_same_batches(trained):
    weights = {name: pair["mic"].blocks[0][0].weight for name, (pair,) in trained["encoders"].items()}
    assert not torch.allclose(weights["fb-DCCA"], weights["DCCA"], atol=1e-3)
    assert not torch.allclose(weights["DCCA-top5"], weights["DCCA"], atol=1e-3)


@pytest.mark.parametrize("method", ["b-DCCA", "mine"])
def test_detect_gives_the_probabilities_of_the_trained_detector(trained, method):
    (detector,) = trained["detectors"][method]
    classifier = load_classifier(trained["output_dir"], method)
    logits = classifier.compute_logits(simulate_recording("c").mic, slice(None))
    torch.testing.assert_close(logits, detector.predict_logits(*detector.fold.test), atol=2e-3, rtol=0)
    assert classifier.threshold == detector.threshold


def test_detect_refuses_a_method_whose_input_it_cannot_compute(trained):
    with pytest.raises(ValueError, match="low-band"):
        detect(simulate_recording("c").mic, sample_rate=SAMPLE_RATE, run=trained["output_dir"], method="low-band")


def test_a_row_without_a_training_cell_is_an_error(tmp_path):
    with pytest.raises(NotImplementedError, match="low-band"):
        run_in_process(NOTEBOOK, dataset="aviary", methods="low-band", output_dir=tmp_path)


def test_a_new_dataset_whose_audio_changes_does_not_reuse_its_run(trained, monkeypatch):
    monkeypatch.setitem(BUDGETS, "quick", trained["settings"])
    assert PaperExperiment.from_namespace(trained).create_writer().is_finished()
    monkeypatch.setitem(DATASETS, "aviary", Dataset(lambda request: plan_recordings([simulate_recording("e")])))
    with pytest.raises(FileExistsError, match="loader_checksum"):
        PaperExperiment.from_namespace(trained).create_writer()


def test_the_teachers_labels_train_a_detector_with_dropout(tmp_path):
    options = {"methods": "teacher-labels", "dropout": 0.3, "detector_steps": 25}
    (detector,) = run_in_process(NOTEBOOK, dataset="aviary", output_dir=tmp_path, **options)["detectors"][
        "teacher-labels"
    ]
    pseudo_labels = detector.fold.train[-1].vocal.numpy()
    assert (pseudo_labels == rasterize_events(simulate_recording("d").events, len(pseudo_labels))).mean() > 0.85
    assert detector.model.dropout.p == 0.3
    assert detector.compute_validation_score() > 0.6


def test_a_mistyped_parameter_fails_before_anything_is_written(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match=r"'sed'\. The parameters are: dataset, budget"):
        run_with_papermill(NOTEBOOK, tmp_path, sed=1, output_dir=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_directory_trains_once_and_detect_takes_its_run(tmp_path, monkeypatch):
    (directory := tmp_path / "my birds").mkdir()
    for name in ("=a", "b", "c", "unlabelled"):
        recording = simulate_recording(name)
        soundfile.write(directory / f"{name}.wav", recording.mic, SAMPLE_RATE, "FLOAT")
        if name != "unlabelled":
            recording.events.to_csv(directory / f"{name}.csv", index=False)
    run_in_process(NOTEBOOK, dataset=directory, output_dir=tmp_path / "runs")
    run_directory = find_single_run(tmp_path / "runs", "birds")
    assert list(read_description(run_directory)["skipped"]) == ["DCRNN*", "DCCA", "b-DCCA", "fb-DCCA", "teacher-labels"]
    counts = count_frame_matches(read_events(directory / "c.csv"), detect(directory / "c.wav", run=run_directory))
    assert counts.f1 > 0.5
    assert counts.f1 == pytest.approx(read_csv(run_directory / "table.csv").f1[0], abs=0.03)

    contents = read_file_contents(run_directory)
    monkeypatch.setattr(training, "train_model", None)
    assert not run_in_process(NOTEBOOK, dataset=directory, output_dir=tmp_path / "runs")["detectors"]
    assert read_file_contents(run_directory) == contents


def test_one_seed_gives_one_result_even_after_a_kill(radio_directory, tmp_path, capsys):
    parameters = {"dataset": radio_directory, "methods": "b-DCCA", "device": "cpu", "encoder_steps": 3}
    run_in_process(NOTEBOOK, output_dir=tmp_path / "whole", **parameters)
    with pytest.raises(DeadKernelError):
        setup_code = KILL_IN_SECOND_TRAINING
        run_with_papermill(NOTEBOOK, tmp_path, setup_code=setup_code, output_dir=tmp_path / "killed", **parameters)
    run_in_process(NOTEBOOK, output_dir=tmp_path / "killed", **parameters)
    assert "resumed at step 2" in capsys.readouterr().out
    contents = read_file_contents(tmp_path / "whole")
    assert any(path.suffix == ".safetensors" for path in contents)
    resumed_contents = read_file_contents(tmp_path / "killed")
    assert resumed_contents.keys() == contents.keys()
    assert all(resumed_contents[path] == contents[path] for path in contents if path.name != "timing.csv")


def test_a_named_grid_trains_each_seed_on_its_own_audio(tmp_path, monkeypatch):
    def run_jobs(jobs, client):
        for job in jobs:
            run_in_process(job.notebook, **job.notebook_parameters)
        return {}

    grid = MAP_GRID | {"budget": "quick", "seed": [0, 1], "vocal_percent": 16, "wing_flaps": True}
    monkeypatch.setitem(NAMED_GRIDS, "balancing", (NAMED_GRIDS["balancing"][0], [grid]))
    monkeypatch.setattr(cluster, "connect_client", lambda *_: nullcontext())
    monkeypatch.setattr(cluster, "run_jobs", run_jobs)
    run_in_process("batch/sweep", grid="balancing", output_dir=tmp_path)
    scores = read_csv(tmp_path / "probe.csv").pivot(index="seed", columns="method", values="average_precision")
    assert set(scores) == {"spectrogram", "DCCA", "b-DCCA", "fb-DCCA", "DCCA-top5"}
    assert scores.stack().nunique() == 2 * 5
