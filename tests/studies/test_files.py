import csv
import os

import av
import numpy as np
import pandas as pd
import pytest

from earmark.io import files
from earmark.io.tables import format_csv, read_csv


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
    with av.open(tmp_path / "e.mp4", "w") as muxer:
        stream = muxer.add_stream("mpeg4", 1, width=16, height=16)
        muxer.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + stream.encode())
    with pytest.warns(UserWarning, match="Skipped") as caught:
        assert files.find_audio_files(tmp_path) == [tmp_path / "a.wav"]
    expected = [f"Skipped {tmp_path / name}" for name in (".trash/b.wav", "c.wac", "d.wav", "e.mp4")]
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
