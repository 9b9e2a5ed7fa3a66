import itertools
import json
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import safetensors.torch
import torch

from earmark.model_io import load_weights
from earmark.runs import find_single_run
from earmark_studies.runs import RunWriter, open_runs


def create_writer(directory, name="first", steps=1, **changes):
    parameters = {
        "dataset": "simulated",
        "budget": "quick",
        "seed": 0,
        "output_dir": str(directory),
        "overwrite": False,
    }
    return RunWriter("birds", name, parameters | changes, {"steps": steps}, SimpleNamespace(downloads=[], archive=None))


def save(run, f1=0.5, model=None):
    run.save({"table": pd.DataFrame({"f1": [f1]})}, {"model": model or torch.nn.Linear(2, 1)}, device="cpu")


def read_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    save(create_writer(tmp_path), model=(model := torch.nn.Linear(2, 1)))
    runs = open_runs(tmp_path, "birds")
    assert runs.read_table("table", "seed").to_dict("records") == [{"f1": 0.5, "seed": 0}]
    assert runs.caption == "simulated data, quick budget"
    assert torch.equal(load_weights(torch.nn.Linear(2, 1), tmp_path / "first/model.safetensors").weight, model.weight)


def test_a_finished_run_is_replaced_only_when_asked(tmp_path):
    save(create_writer(tmp_path))
    before = read_contents(tmp_path / "first")
    save(create_writer(tmp_path), f1=0.9)
    with pytest.raises(FileExistsError, match="other parameters"):
        create_writer(tmp_path, seed=1)
    assert read_contents(tmp_path / "first") == before
    save(create_writer(tmp_path, overwrite=True), f1=0.9)
    assert open_runs(tmp_path, "birds").read_table("table").f1.tolist() == [0.9]


def test_a_directory_that_is_no_run_is_never_replaced(tmp_path):
    (tmp_path / "first").mkdir()
    with pytest.raises(FileExistsError, match="not a run"):
        create_writer(tmp_path, overwrite=True)


def test_changed_data_is_not_taken_for_a_finished_run(tmp_path):
    (tmp_path / "x.csv").write_text("onset_s,offset_s\n")
    save(create_writer(tmp_path, dataset=str(tmp_path)))
    assert create_writer(tmp_path, dataset=str(tmp_path)).is_finished()
    (tmp_path / "x.csv").write_text("onset_s,offset_s\n1,2\n")
    with pytest.raises(FileExistsError, match="or data"):
        create_writer(tmp_path, dataset=str(tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["first", "second"])
@pytest.mark.parametrize("moment", [(safetensors.torch, "save"), (Path, "rename")])
def test_a_killed_run_leaves_the_finished_ones_intact(tmp_path, name, moment):
    def die_while_saving():
        setattr(*moment, lambda *_: os.kill(os.getpid(), 9))
        save(create_writer(tmp_path, name, overwrite=True), f1=0.9)

    save(create_writer(tmp_path))
    before = read_contents(tmp_path / "first")
    (process := multiprocessing.get_context("fork").Process(target=die_while_saving)).start()
    process.join()
    assert process.exitcode == -9
    assert read_contents(find_single_run(tmp_path, "birds")) == before
    assert create_writer(tmp_path).is_finished() and not create_writer(tmp_path, "second").is_finished()


def test_unlike_runs_are_not_pooled(tmp_path):
    save(create_writer(tmp_path))
    save(create_writer(tmp_path, "second", budget="standard"))
    with pytest.raises(ValueError, match="differ in budget"):
        open_runs(tmp_path, "birds")


def test_a_later_format_is_refused(tmp_path):
    save(create_writer(tmp_path))
    (tmp_path / "first/run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        open_runs(tmp_path, "birds")


def rewrite_as_unlisted(run_directory):
    """Remove the keys that the first writers of format 1 did not store."""
    description = json.loads((run_directory / "run.json").read_text())
    del description["files"]
    description["checksums"].pop("files", None)
    (run_directory / "run.json").write_text(json.dumps(description))


def test_a_renamed_label_file_changes_the_identity_and_an_older_run_stays_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("x").mkdir()
    Path("x/r0.csv").write_text("onset_s,offset_s\n")
    save(create_writer("out", "older", dataset="x", ignore=""))
    rewrite_as_unlisted(Path("out/older"))
    save(create_writer("out", dataset="./x/", seed=1))
    assert create_writer("out", "older", dataset="x/").is_finished()
    assert len(open_runs("out", "birds").descriptions) == 2
    Path("x/r0.csv").rename("x/r0.old.csv")
    with pytest.raises(FileExistsError, match="checksum has changed"):
        create_writer("out", dataset="x", seed=1)
    save(create_writer("out", "renamed", dataset="x", seed=2))
    with pytest.raises(ValueError, match=r"first and .*renamed differ in the checksums"):
        open_runs("out", "birds")


def test_seeds_with_other_settings_are_not_pooled(tmp_path):
    save(create_writer(tmp_path))
    save(create_writer(tmp_path, "other-method", steps=2, method="other"))
    assert len(open_runs(tmp_path, "birds").descriptions) == 2
    save(create_writer(tmp_path, "second", steps=2, seed=1))
    with pytest.raises(ValueError, match=r"first and .*second differ in settings \(steps is 1, not 2"):
        open_runs(tmp_path, "birds")


def test_a_not_run_result_never_replaces_a_finished_run(tmp_path):
    save(create_writer(tmp_path))
    before = read_contents(tmp_path / "first")
    create_writer(tmp_path, overwrite=True).save({}, {}, device="cpu", skipped={"PANN": "no weights"})
    assert read_contents(tmp_path / "first") == before


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("old_tables", [[], ["table", "batches"]])
def test_a_replacement_deletes_only_the_old_runs_files(tmp_path, old_tables, is_listed):
    create_writer(tmp_path).save(dict.fromkeys(old_tables, pd.DataFrame({"f1": [0]})), {}, device="cpu")
    run_directory = tmp_path / "first"
    if not is_listed:
        rewrite_as_unlisted(run_directory)
    (run_directory / "plots").mkdir()
    for name in ("notes.csv", "plots/table.csv", "model.safetensors"):
        (run_directory / name).write_text("user")
    save(create_writer(tmp_path, overwrite=True))
    for name in ("notes.csv", "plots/table.csv", "model.kept.safetensors"):
        assert (run_directory / name).read_text() == "user"
    assert not (run_directory / "batches.csv").exists()
    assert list(tmp_path.iterdir()) == [run_directory]


@pytest.mark.parametrize("operation_index", range(7))
def test_an_interrupted_replacement_loses_nothing(tmp_path, monkeypatch, operation_index):
    save(create_writer(tmp_path))
    (tmp_path / "first/notes.txt").write_text("user")
    indices = itertools.count()

    def add_interrupt(operation):
        def call(*arguments):
            if next(indices) == operation_index:
                raise KeyboardInterrupt
            return operation(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(Path, name, add_interrupt(getattr(Path, name)))
        save(create_writer(tmp_path, overwrite=True), f1=0.9)
    assert open_runs(tmp_path, "birds").read_table("table").f1.tolist() == [0.5 if operation_index < 2 else 0.9]
    assert create_writer(tmp_path).is_finished()
    assert set(read_contents(tmp_path / "first")) == {"run.json", "table.csv", "model.safetensors", "notes.txt"}


def test_all_files_follow_the_umask(tmp_path):
    previous_umask = os.umask(0o022)
    try:
        save(create_writer(tmp_path))
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "first").iterdir()} == {0o644}
