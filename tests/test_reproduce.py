"""scripts/reproduce.py, in a checkout whose notebooks are stand-ins that copy a recorded run."""

import importlib.util
import os

import nbformat
import pytest

from earmark_studies import jobs
from notebook_runner import ROOT

BIRD_RUNS = ROOT / "notebooks/results/birds/finch-pairs"
COUNTING_RUNS = ROOT / "notebooks/results/polyphony/esc10"
RECORDED_RUNS = {
    "birds/03_dcca_vs_bdcca": BIRD_RUNS / "finch-pairs-standard-clean-seed0",
    "birds/07_beyond": BIRD_RUNS / "finch-pairs-standard-clean-earmark+Otsu-seed0",
    "polyphony/02_train": COUNTING_RUNS / "esc10-standard-VGG-seed0",
    "polyphony/08_beyond": COUNTING_RUNS / "esc10-standard-earmark-seed0",
}


def write_stand_in(notebook, code):
    """Keep the notebook's metadata and parameters cell, and replace the rest with `code`."""
    contents = nbformat.read(ROOT / f"notebooks/{notebook}.ipynb", 4)
    contents.cells = [cell for cell in contents.cells if "parameters" in cell.metadata.get("tags", [])]
    contents.cells.append(nbformat.v4.new_code_cell(f"import os, shutil\n{code}"))
    jobs.get_notebook_path(notebook).parent.mkdir(exist_ok=True)
    nbformat.write(contents, jobs.get_notebook_path(notebook))


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    (tmp_path / "notebooks/results").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for name in jobs.THREAD_VARIABLES:  # so that they are restored
        monkeypatch.setenv(name, os.environ.get(name, "1"))
    specification = importlib.util.spec_from_file_location("reproduce", ROOT / "scripts/reproduce.py")
    script = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(script)
    return script


@pytest.mark.slow
def test_reproduce_trains_and_prints_both_tables(reproduce, tmp_path, capsys):
    for notebook, run in RECORDED_RUNS.items():
        write_stand_in(notebook, f"shutil.copytree({str(run)!r}, os.path.join(output_dir, {run.name!r}))")
    for notebook in ("birds/04_table", "polyphony/03_table"):
        write_stand_in(notebook, "assert len(os.listdir(run_dir)) == 2")
    reproduce.main(["simulated", "quick", "out", "3", ""])
    progress, tables = capsys.readouterr().out.split("\n\n", 1)
    assert len(progress.splitlines()) == 7
    assert all(text in tables for text in ("Kumar et al., Table 1", "b-DCCA", "Abeßer et al., Table 1", "VGG"))
    for notebook in RECORDED_RUNS:
        (report,) = tmp_path.glob(f"out/report/simulated-quick/{notebook}*-seed3.ipynb")
        experiment = jobs.EXPERIMENTS[notebook](**nbformat.read(report, 4).metadata.papermill.parameters)
        assert (experiment.dataset, experiment.budget, experiment.seed) == ("simulated", "quick", 3)


@pytest.mark.slow
def test_failed_notebook_is_named_and_does_not_stop_the_next(reproduce, tmp_path, capsys):
    write_stand_in("birds/07_beyond", "assert seed, 'rejected'")
    calls = {f"seed{seed}": ("birds/07_beyond", {"seed": seed}) for seed in (0, 1)}
    with pytest.raises(SystemExit, match="1 of the notebooks failed"):
        reproduce.run_notebooks(calls, tmp_path, worker_count=1)
    assert capsys.readouterr().out.startswith("seed0 failed: AssertionError: rejected\nseed1 finished")


@pytest.mark.parametrize(("index", "name"), [(0, "DATA"), (1, "BUDGET"), (3, "SEEDS"), (4, "PANN")])
def test_invalid_argument_is_named(reproduce, index, name):
    arguments = ["simulated", "quick", "out", "0", ""]
    arguments[index] = "typo"
    with pytest.raises(SystemExit, match=f"{name}.*typo"):
        reproduce.main(arguments)
