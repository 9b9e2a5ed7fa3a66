"""The names of bird runs, and which runs can share a table."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from earmark.runs import RunWriter
from earmark_studies import cluster
from earmark_studies.birds import results
from earmark_studies.birds.experiments import OPTIONS, PaperExperiment
from earmark_studies.birds.methods import get_palette
from earmark_studies.methods import UNKNOWN_COLOUR
from earmark_studies.runs import get_recorded_directory
from notebook_runner import run_in_process

DEFAULTS = {"dataset": "simulated", "budget": "quick", "condition": "clean", "seed": 0, "methods": "DCRNN"}


def create_parameters(output_directory, **parameters):
    return DEFAULTS | OPTIONS | {"output_dir": str(output_directory), "overwrite": False} | parameters


def create_run_writer(parameters, settings):
    stored = {name: value for name, value in parameters.items() if name not in ("output_dir", "overwrite")}
    directory = Path(parameters["output_dir"])
    return RunWriter(directory / str(len(list(directory.iterdir()))), "birds", stored, settings, dict)


def save_run(writer, parameters, tp=5):
    counts = pd.DataFrame({"method": parameters["methods"].split(), "tp": tp, "fp": 5, "fn": 5, "tn": 9})
    table = counts[["method"]].assign(condition=parameters["condition"], seed=parameters["seed"])
    writer.save({"counts": counts.assign(chosen=1, fold=1), "table": table}, {}, device="cpu")
    return writer.run_directory


def write_run(output_directory, *, steps=1, tp=5, **parameters):
    parameters = create_parameters(output_directory, **parameters)
    return save_run(create_run_writer(parameters, {"steps": steps}), parameters, tp)


def test_runs_that_differ_in_ignore_get_different_directories(tmp_path):
    names = [PaperExperiment(dataset=str(tmp_path), ignore=ignore).run_name for ignore in ("", "n", "N", "../a/b")]
    assert len({name.lower() for name in names}) == 4
    assert not any("/" in name for name in names)
    assert names[0] == f"{tmp_path.name}-quick-clean-seed0"


def test_runs_that_differ_in_an_option_get_separate_rows(tmp_path):
    write_run(tmp_path, methods="unknown b-DCCA")
    write_run(tmp_path, methods="b-DCCA", bins=3, tp=15)
    write_run(tmp_path, methods="DCRNN", ignore="$n")
    f1 = results.format_table1(results.load_runs(tmp_path)).loc["clean", ("ours", "f1")]
    expected = {"DCRNN (ignore=%24n)": "0.50", "b-DCCA": "0.50", "b-DCCA (bins=3)": "0.75", "unknown": "0.50"}
    assert list(f1.items()) == list(expected.items())
    palette = get_palette(f1.index)
    assert palette["unknown"] == UNKNOWN_COLOUR
    assert len(set(palette.values())) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1, "steps": 2, "bins": 3}, "steps is 1, not 2"), ({"methods": "DCRNN DCCA"}, "both hold")],
)
def test_conflicting_runs_are_named(tmp_path, change, message):
    directories = [write_run(tmp_path), write_run(tmp_path, **change)]
    with pytest.raises(ValueError, match=message) as error:
        results.load_runs(tmp_path)
    assert all(str(directory) in str(error.value) for directory in directories)


def test_a_run_that_stores_no_dropout_opens_but_is_not_pooled_with_newer_ones(tmp_path):
    parameters = create_parameters(tmp_path)
    del parameters["dropout"]
    save_run(create_run_writer(parameters, {"steps": 1}), parameters)
    assert results.load_runs(tmp_path).read_table("table").method.tolist() == ["DCRNN"]
    write_run(tmp_path, seed=1)
    with pytest.raises(ValueError, match="has_dropout"):
        results.load_runs(tmp_path)


def test_a_revised_method_is_not_pooled_with_its_earlier_runs_but_the_other_methods_are(tmp_path):
    def write_revised_run(**parameters):
        parameters = create_parameters(tmp_path, **parameters)
        save_run(create_run_writer(parameters, {"steps": 1, "revisions": {"teacher-labels": 2}}), parameters)

    write_run(tmp_path, methods="DCRNN")
    write_revised_run(methods="DCRNN teacher-labels", seed=1)
    assert len(results.load_runs(tmp_path).read_table("table")) == 3
    write_run(tmp_path, methods="teacher-labels")
    with pytest.raises(ValueError, match="revision of teacher-labels"):
        results.load_runs(tmp_path)


@pytest.mark.parametrize(
    "name", ["balancing", "balancing-detector", "free-choices", "unlabelled-audio", "equal-examples", "splits"]
)
def test_each_named_grid_is_recorded_with_one_run_for_each_job(name, tmp_path, monkeypatch):
    directory = shutil.copytree(get_recorded_directory(f"studies/{name}"), tmp_path / name)
    monkeypatch.setattr(cluster, "connect_client", lambda *_: pytest.fail("A job has no recorded run"))
    outcomes = run_in_process("batch/sweep", grid=name, output_dir=directory)["outcomes"]
    assert list(outcomes.values()) == ["finished earlier"] * len(list(directory.glob("*/run.json")))


def test_a_difference_uses_the_seeds_that_both_sides_have():
    # The standard error is 0.1, and Student's 97.5% quantile with one degree of freedom is 12.706.
    assert results.describe_difference([0.1, np.nan, 0.3]) == "+0.20 (-1.07 to +1.47)"


def test_methods_are_compared_seed_by_seed_within_each_group():
    rows = [("a", 0, 0.5), ("a", 1, 0.9), ("b", 1, 0.6), ("b", 0, 0.4)]
    noisy = pd.DataFrame(rows, columns=["method", "seed", "f1"]).assign(condition="noisy")
    scores = pd.concat([noisy, noisy[:2].assign(condition="clean")])
    comparison = results.compare_methods(scores, "f1", ["condition"], [("a", "b"), ("a", "absent")])
    assert comparison.to_dict() == {"a minus b": {"clean": "no common seed", "noisy": "+0.20 (-1.07 to +1.47)"}}
    assert results.compare_methods(scores, "f1", ["condition"], [("a", "absent")]).empty


def test_a_detector_of_one_class_is_reported():
    rows = [("DCRNN", 5, 1, 1, 90), ("DCCA", 0, 0, 6, 91), ("b-DCCA", 6, 91, 0, 0)]
    counts = pd.DataFrame(rows, columns=["method", "tp", "fp", "fn", "tn"])
    silent, vocal = results.find_constant_predictors(counts.assign(condition="clean", seed=0, fold=1, chosen=1))
    assert silent.startswith("DCCA") and silent.endswith("only silence") and vocal.endswith("only vocal frames")


def test_the_interval_is_students():
    assert results.compute_t_interval([1, 2, 3]) == pytest.approx((2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [([0.2, 0.21], "holds"), ([-0.2, np.nan, -0.21], "reversed"), ([0.1, 0.3], "undecided"), ([0.3], "undecided")],
)
def test_a_verdict_needs_an_interval_that_excludes_zero(differences, verdict):
    assert results.judge_difference(differences) == verdict


def test_a_seed_of_the_map_is_compared_with_its_own_spectrogram():
    rows = [("spectrogram", 0, 0.2), ("spectrogram", 1, 0.8), ("DCCA", 0, 0.3), ("DCCA", 1, 0.9)]
    scores = pd.DataFrame(rows, columns=["method", "seed", "average_precision"])
    table = results.summarize_cells(scores.assign(wing_flaps=True, vocal_percent=2))
    assert table.loc[True, 2].to_dict() == {"seeds": 2, "spectrogram": "0.50", "DCCA": "0.60 (2)"}
