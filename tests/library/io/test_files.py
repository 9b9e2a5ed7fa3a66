import csv
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile

from earmark.io import files
from earmark.io.tables import format_csv, read_csv


def test_csv_is_that_of_pandas():
    table = pd.DataFrame(
        {
            "float": [-1 / 3, np.nan, np.inf],
            "single": np.float32([0.1, 2, 1e-9]),
            "nullable_float": pd.array([0.5, None, 1], "Float64"),
            "nullable_integer": pd.array([-1, None, 1], "Int64"),
            "boolean": [True, False, True],
            "text": ['a "b", c', None, "d\ne"],
            "category": pd.Categorical(["a", None, "b"]),
            "date": pd.to_datetime(["2024-05-01", None, "2024-05-02"]),
            7: [-1 / 3, None, ["a", 1]],
        }
    )
    for part in (table, table[:0], table[["float"]], pd.DataFrame()):
        assert format_csv(part, "%.3g") == part.to_csv(index=False, float_format="%.3g", lineterminator="\n")


def test_text_stays_text_in_a_spreadsheet_and_round_trips(tmp_path):
    names = ["=1+1", "+a", "-", "@b", "'=c", "007", "NA", "a,b"]
    table = pd.DataFrame({"label": names, "=score": -1.5})
    (path := tmp_path / "x.csv").write_text(format_csv(table))
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["label", "'=score"] and rows[0] == ["'=1+1", "-1.5"]
    assert not any(row[0].startswith(tuple("=+-@")) for row in rows)
    pd.testing.assert_frame_equal(read_csv(path), table)


def test_listing_is_recursive_and_case_insensitive(tmp_path):
    (tmp_path / "day").mkdir()
    for name in ("b.WAV", "day/a.flac", "._b.WAV", "notes.txt"):
        (tmp_path / name).touch()
    assert files.find_audio_files(tmp_path) == [tmp_path / "b.WAV", tmp_path / "day/a.flac"]
    with pytest.raises(FileNotFoundError, match="no file or directory"):
        files.find_audio_files(tmp_path / "missing")


def test_a_corrected_table_is_not_overwritten(tmp_path):
    a, b = tmp_path / "a.csv", tmp_path / "b.csv"
    files.write_new_files({a: "new"})
    files.write_new_files({a: "new"})
    a.write_text("corrected")
    with pytest.raises(FileExistsError, match=r"a\.csv"):
        files.write_new_files({b: "new", a: "new"})
    assert a.read_text() == "corrected" and not b.exists()
    files.write_new_files({a: "new"}, overwrite=True)
    assert a.read_text() == "new"


def test_listing_follows_symbolic_links_once(tmp_path):
    for name in ("root/a.wav", "root/b.m4a", "root/day/c.caf", "outside/d.wav"):
        files.write_atomically(tmp_path / name, b"")
    root = tmp_path / "root"
    for link, target in [("linked", "outside"), ("alias", "root/day"), ("day/loop", "root"), ("parent", ".")]:
        (root / link).symlink_to(tmp_path / target)
    assert files.find_audio_files(root) == [root / name for name in ("a.wav", "b.m4a", "day/c.caf", "linked/d.wav")]


def test_each_skipped_audio_file_is_named(tmp_path):
    for name in ("a.wav", ".trash/b.wav", "c.wac"):
        files.write_atomically(tmp_path / name, b"")
    (tmp_path / "d.wav").symlink_to("missing.wav")
    (tmp_path / "unmounted").symlink_to("missing")
    for name in ("f.wav.bak", "g"):
        soundfile.write(tmp_path / name, np.zeros(99), 8000, format="WAV")
    (tmp_path / "h.png").write_bytes(b"not audio")
    with av.open(tmp_path / "e.mp4", "w") as muxer:
        stream = muxer.add_stream("mpeg4", 1, width=16, height=16)
        muxer.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + stream.encode())
    with pytest.warns(UserWarning, match="Skipped") as caught:
        assert files.find_audio_files(tmp_path) == [tmp_path / "a.wav"]
    names = (".trash/b.wav", "c.wac", "d.wav", "e.mp4", "f.wav.bak", "g", "unmounted")
    expected = [f"Skipped {tmp_path / name}" for name in names]
    assert [str(warning.message).split(":")[0] for warning in caught] == expected


def test_renaming_changes_the_checksum_and_moving_does_not(tmp_path):
    for name in ("r0.csv", "r0.wav", "r1.m4a", "run/run.json", "run/table.csv"):
        files.write_atomically(tmp_path / "data" / name, name.encode())
    before = files.compute_directory_checksum(tmp_path / "data")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert files.compute_directory_checksum(moved) == before
    (moved / "r0.csv").rename(moved / "r0.old.csv")
    after = files.compute_directory_checksum(moved)
    assert after != before


def test_failed_write_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "a.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for name in ("a.csv", "b.csv"):
        with pytest.raises(OSError, match="No space"):
            files.write_new_files({tmp_path / name: "new"}, overwrite=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "old"}


def test_atomic_write_follows_the_umask(tmp_path):
    previous_umask = os.umask(0o027)
    try:
        files.write_atomically(tmp_path / "a", b"")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o640


class Pass:
    """Runs `process_directory` on files that hold a row count instead of audio, and records which it computes."""

    def __init__(self, root):
        self.input = root / "in"
        self.output = self.input / "out"
        for name, row_count in {"=a.wav": 2, "day/b.wav": 1, "silent.wav": 0}.items():
            files.write_atomically(self.input / name, str(row_count).encode())

    def __call__(self, gain=1, path=None, **options):
        self.computed = []

        def compute_table(audio_path):
            self.computed.append(audio_path.name)
            indices = np.arange(int(audio_path.read_text()))
            classes = pd.Series([["rain", "007"][: index + 1] for index in indices], dtype=object)
            return pd.DataFrame({"level": np.float32(gain * (indices + 1) / 3), "index": indices, "classes": classes})

        def format_files(name, table):
            return {f"{name}.csv": table.level.to_csv(), f"{name}.txt": f"{table.level.sum():.2f}"}

        arguments = (path or self.input, self.output, compute_table, format_files)
        return files.process_directory(*arguments, table_name="all.csv", settings={"gain": gain}, **options)

    def read_outputs(self):
        return {path.relative_to(self.output).as_posix(): path.read_text() for path in self.output.rglob("[!.]*.*")}


@pytest.fixture
def run_pass(tmp_path):
    return Pass(tmp_path)


def test_pass_writes_each_recordings_files_and_a_combined_table(run_pass):
    table = run_pass()
    assert table.recording.tolist() == ["=a.wav", "=a.wav", "day/b.wav"]
    assert table.classes.tolist() == [["rain"], ["rain", "007"], ["rain"]]
    outputs = run_pass.read_outputs()
    assert len(outputs) == 7 and outputs["day/b.wav.txt"] == "0.33" and outputs["silent.wav.txt"] == "0.00"
    assert outputs["all.csv"].splitlines()[::2] == ["recording,level,index,classes", "'=a.wav,0.6667,1,rain; 007"]
    assert run_pass(path=run_pass.input / "day/b.wav").recording.tolist() == ["b.wav"]
    assert run_pass(audio_paths=[run_pass.input / "day/b.wav"]).recording.tolist() == ["day/b.wav"]


def test_rerun_returns_the_same_table_and_writes_nothing(run_pass):
    time.sleep(0.03)  # the status of a file that was just written is not trusted
    table = run_pass()
    times = {path: path.stat().st_mtime_ns for path in run_pass.output.rglob("*.*") if path.suffix != ".lock"}
    pd.testing.assert_frame_equal(run_pass(), table, check_exact=True)
    assert not run_pass.computed and times == {path: path.stat().st_mtime_ns for path in times}


def test_rerun_updates_only_what_is_missing_or_outdated(run_pass):
    run_pass()
    expected = run_pass.read_outputs()
    shutil.rmtree(run_pass.output / "day")
    os.utime(run_pass.input / "=a.wav", (0, 0))
    run_pass()
    assert not run_pass.computed and run_pass.read_outputs() == expected
    files.write_atomically(run_pass.input / "=a.wav", b"3")
    os.utime(run_pass.input / "=a.wav", (0, 0))  # the same size and modification time
    (run_pass.input / "day/b.wav").unlink()
    assert run_pass().recording.tolist() == ["=a.wav"] * 3 and run_pass.computed == ["=a.wav"]
    run_pass(gain=2)
    assert len(run_pass.computed) == 2 and run_pass.read_outputs()["=a.wav.txt"] == "4.00"


@pytest.mark.parametrize("name", ["day/b.wav.txt", "all.csv"])
def test_edited_output_is_kept_and_fails_once_it_is_outdated(run_pass, name):
    run_pass()
    (run_pass.output / name).write_text("edited")
    (run_pass.output / "day/b.wav.csv").unlink()
    assert len(run_pass()) == 3 and "day/b.wav.csv" in run_pass.read_outputs()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"(?s)1 of the files failed.*{name} exists"):
            run_pass(gain=2)
    assert run_pass.read_outputs()[name] == "edited" and run_pass.read_outputs()["=a.wav.txt"] == "2.00"
    run_pass(gain=2, overwrite=True)
    assert run_pass.read_outputs()[name] != "edited"


def test_failures_are_listed_after_the_other_files_are_written(run_pass):
    (run_pass.input / "=a.wav").write_text("not a number")
    files.write_atomically(run_pass.output / "silent.wav.txt", b"the user's own")
    with pytest.raises(ValueError, match=r"(?s)2 of the files.*=a\.wav: invalid.*silent\.wav\.txt exists") as caught:
        run_pass()
    assert caught.value.recordings == caught.value.table.recording.tolist() == ["day/b.wav"]
    outputs = run_pass.read_outputs()
    assert outputs.pop("silent.wav.txt") == "the user's own"
    assert sorted(outputs) == ["all.csv", "day/b.wav.csv", "day/b.wav.txt"]


@pytest.mark.parametrize("rename_count", range(5))
@pytest.mark.parametrize("next_gain", [1, 2, 3])
def test_interrupted_pass_is_completed_by_the_next(run_pass, tmp_path, monkeypatch, rename_count, next_gain):
    renames = [Path.replace] * rename_count

    def rename_or_interrupt(path, target):
        if not renames:
            raise KeyboardInterrupt
        renames.pop()(path, target)

    run_pass()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_or_interrupt)
        run_pass(gain=2)
    with (run_pass.output / ".all.csv.jsonl").open("a") as manifest:
        manifest.write('{"partial')
    uninterrupted = Pass(tmp_path / "other")
    pd.testing.assert_frame_equal(run_pass(next_gain), uninterrupted(next_gain))
    assert run_pass.read_outputs() == uninterrupted.read_outputs()
    assert next_gain != 2 or "=a.wav" not in run_pass.computed
    run_pass(next_gain)
    assert not run_pass.computed


def test_concurrent_passes_run_in_turn(run_pass):
    thread_ids = []

    def compute_table(path):
        thread_ids.append(threading.get_ident())
        time.sleep(0.01)
        return pd.DataFrame({"thread": [threading.get_ident()]})

    def run_with_settings(settings):
        arguments = (run_pass.input, run_pass.output, compute_table, lambda name, table: {f"{name}.csv": str(table)})
        return files.process_directory(*arguments, table_name="all.csv", settings=settings)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(run_with_settings, [0, 1]))
    assert thread_ids == [thread_ids[0]] * 3 + [thread_ids[-1]] * 3
    assert all(str(thread_ids[-1]) in text for text in run_pass.read_outputs().values())
