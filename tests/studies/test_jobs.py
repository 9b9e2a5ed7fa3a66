from dataclasses import replace

import pandas as pd
import pytest

from earmark_studies import jobs, parameters
from earmark_studies.polyphony.experiments import BUDGETS
from earmark_studies.runs import find_repository_root
from notebook_runner import execute_cells, read_notebook

NOTEBOOK = "birds/03_dcca_vs_bdcca"


def test_only_the_same_parameters_count_as_finished():
    directory = find_repository_root() / "notebooks/results"
    grid = {"dataset": "finch-pairs", "condition": "noisy", "methods": "DCRNN", "seed": [0, 7], "bins": [10, 3]}
    pending_jobs = jobs.find_pending_jobs(jobs.create_grid_jobs(NOTEBOOK, grid, directory))
    assert [(job.parameters["seed"], job.parameters["bins"]) for job in pending_jobs] == [(0, 3), (7, 10), (7, 3)]
    grid = {"dataset": "esc10", "budget": "standard", "methods": ["VGG YoloT", "VGG PANN"]}
    assert [
        job.parameters["methods"]
        for job in jobs.find_pending_jobs(jobs.create_grid_jobs("polyphony/02_train", grid, directory))
    ] == ["VGG PANN"]


def test_a_mistyped_axis_is_refused_before_any_job_runs(tmp_path):
    with pytest.raises(ValueError, match=r"'sed'.*dataset, budget"):
        jobs.create_grid_jobs(NOTEBOOK, {"sed": [0, 1]}, tmp_path)


def test_changed_settings_are_reported_and_the_run_is_kept(tmp_path, monkeypatch):
    grid_jobs = jobs.create_grid_jobs("polyphony/02_train", {"methods": "VGG"}, tmp_path)
    writer = grid_jobs[0].create_experiment().create_writer()
    writer.save({"table": pd.DataFrame({"f1": [1]})}, {}, device="cpu")
    assert jobs.find_pending_jobs(grid_jobs) == []
    monkeypatch.setitem(BUDGETS, "quick", replace(BUDGETS["quick"], steps=7))
    with pytest.raises(FileExistsError, match=r"VGG-seed0 .*steps is \d+, not 7.*overwrite"):
        jobs.find_pending_jobs(grid_jobs)
    assert (writer.run_directory / "table.csv").exists()


def test_planning_hashes_a_directory_once_and_creates_nothing(tmp_path, monkeypatch):
    hashed_directories = []
    monkeypatch.setattr(parameters, "compute_directory_checksum", lambda path: hashed_directories.append(path) or "")
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path / "data"))
    grid = {"dataset": [str(tmp_path), "usm"], "seed": [0, 1]}
    grid_jobs = jobs.create_grid_jobs("polyphony/02_train", grid, tmp_path / "out")
    assert jobs.find_pending_jobs(grid_jobs) == grid_jobs
    assert hashed_directories == [str(tmp_path)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("notebook", jobs.EXPERIMENTS)
def test_an_experiment_has_the_defaults_of_its_parameters_cell(notebook):
    cell = next(cell for cell in read_notebook(notebook).cells if cell.cell_type == "code")
    namespace = execute_cells([cell], {})
    del namespace["__builtins__"]
    assert namespace == jobs.get_default_parameters(notebook)
