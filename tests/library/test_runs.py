import itertools
import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

from earmark.io.tables import read_csv
from earmark.model_io import load_weights
from earmark.runs import RunWriter, find_runs, find_single_run, read_description


def create_writer(directory, name="first", *, checksums=None, overwrite=False, **changes):
    parameters = {"dataset": "simulated", "seed": 0} | changes
    return RunWriter(directory / name, "birds", parameters, {"steps": 1}, lambda: checksums or {}, overwrite=overwrite)


def read_f1(directory):
    return [read_csv(run / "table.csv").f1.item() for run in find_runs(directory, "birds")]


def save(run, f1=0.5, model=None):
    run.save({"table": pd.DataFrame({"f1": [f1]})}, {"model": model or torch.nn.Linear(2, 1)}, device="cpu")


def read_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    save(create_writer(tmp_path), model=(model := torch.nn.Linear(2, 1)))
    assert read_f1(tmp_path) == [0.5]
    assert torch.equal(load_weights(torch.nn.Linear(2, 1), tmp_path / "first/model.safetensors").weight, model.weight)


def test_a_finished_run_is_replaced_only_when_asked(tmp_path):
    save(create_writer(tmp_path))
    before = read_contents(tmp_path / "first")
    save(create_writer(tmp_path), f1=0.9)
    with pytest.raises(FileExistsError, match="other parameters"):
        create_writer(tmp_path, seed=1)
    assert read_contents(tmp_path / "first") == before
    save(create_writer(tmp_path, overwrite=True), f1=0.9)
    assert read_f1(tmp_path) == [0.9]


def test_a_directory_that_is_no_run_is_never_replaced(tmp_path):
    (tmp_path / "first").mkdir()
    with pytest.raises(FileExistsError, match="not a run"):
        create_writer(tmp_path, overwrite=True)


def test_checksums_and_not_paths_identify_the_data(tmp_path):
    save(create_writer(tmp_path, dataset="data/x", checksums={"folder": "1", "files": "2"}))
    assert create_writer(tmp_path, dataset="./data/x/", checksums={"files": "2"}, ignore="").is_finished()
    with pytest.raises(FileExistsError, match="checksum has changed"):
        create_writer(tmp_path, dataset="data/x", checksums={"files": "3"})


@pytest.mark.parametrize(("second_seed", "expected_errors"), [(0, 0), (1, 1)])
def test_simultaneous_saves_act_in_turn(tmp_path, monkeypatch, second_seed, expected_errors):
    write_weights = safetensors.torch.save
    monkeypatch.setattr(safetensors.torch, "save", lambda *arguments: time.sleep(0.2) or write_weights(*arguments))
    writers = [create_writer(tmp_path), create_writer(tmp_path, seed=second_seed)]
    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(save, writers[0], 0.1)
        time.sleep(0.1)
        errors = [future.exception() for future in (first, executor.submit(save, writers[1], 0.9))]
    assert (
        sum(isinstance(error, FileExistsError) for error in errors)
        == len(list(filter(None, errors)))
        == expected_errors
    )
    (f1,) = read_f1(tmp_path)
    assert read_description(tmp_path / "first")["parameters"]["seed"] == (f1 == 0.9) * second_seed


def test_a_failed_save_leaves_no_staging_directory(tmp_path):
    writer = create_writer(tmp_path)
    with pytest.raises(TypeError):
        writer.save({"table": pd.DataFrame({"f1": [1]})}, {"model": None}, device="cpu")
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


def test_an_unwritable_output_directory_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"output_dir .*runs is not writable"):
        create_writer(tmp_path / "file/runs")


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
    save(create_writer(tmp_path, name, overwrite=True))
    assert not list(tmp_path.glob(".*partial*"))


def test_a_later_format_is_refused(tmp_path):
    save(create_writer(tmp_path))
    (tmp_path / "first/run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        find_runs(tmp_path, "birds")


def test_a_run_without_a_list_of_its_files_opens_but_is_not_replaced(tmp_path):
    save(create_writer(tmp_path))
    description = read_description(tmp_path / "first")
    del description["files"]
    (tmp_path / "first/run.json").write_text(json.dumps(description))
    assert create_writer(tmp_path).is_finished()
    with pytest.raises(FileExistsError, match="Move that directory"):
        create_writer(tmp_path, overwrite=True)


def test_a_not_run_result_never_replaces_a_finished_run(tmp_path):
    save(create_writer(tmp_path))
    before = read_contents(tmp_path / "first")
    create_writer(tmp_path, overwrite=True).save({}, {}, device="cpu", skipped={"PANN": "no weights"})
    assert read_contents(tmp_path / "first") == before


@pytest.mark.parametrize("old_tables", [[], ["table", "batches"]])
def test_a_replacement_deletes_only_the_old_runs_files(tmp_path, old_tables):
    create_writer(tmp_path).save(dict.fromkeys(old_tables, pd.DataFrame({"f1": [0]})), {}, device="cpu")
    run_directory = tmp_path / "first"
    (run_directory / "plots").mkdir()
    for name in ("notes.csv", "plots/table.csv", "model.safetensors"):
        (run_directory / name).write_text("user")
    save(create_writer(tmp_path, overwrite=True))
    for name in ("notes.csv", "plots/table.csv", "model.kept.safetensors"):
        assert (run_directory / name).read_text() == "user"
    assert not (run_directory / "batches.csv").exists()
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [run_directory]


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
    assert read_f1(tmp_path) == [0.5 if operation_index < 2 else 0.9]
    assert create_writer(tmp_path).is_finished()
    assert set(read_contents(tmp_path / "first")) == {"run.json", "table.csv", "model.safetensors", "notes.txt"}


def test_all_files_follow_the_umask(tmp_path):
    previous_umask = os.umask(0o022)
    try:
        save(create_writer(tmp_path))
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "first").iterdir()} == {0o644}
