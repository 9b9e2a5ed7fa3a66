import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch

from earmark.birds.recordings import LazyRecording
from earmark.io import audio
from earmark_studies.birds.data import feature_cache
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.dcca.blocks import Block, compute_paper_features

SPAN = ("x", 0, 2)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/bird-features"


@pytest.fixture
def writes(cache_directory, monkeypatch):
    """The path of each entry that is computed."""
    paths = []
    write_entry = feature_cache._write_entry

    def record_write(path, *arguments):
        paths.append(path)
        write_entry(path, *arguments)

    monkeypatch.setattr(feature_cache, "_write_entry", record_write)
    return paths


def simulate(name="x"):
    return simulate_cage(name, 2, vocal_fraction=0.3)


def load_block(recording, features=compute_paper_features):
    return feature_cache.load_blocks([SPAN], {"x": recording}, features)[SPAN]


def test_concurrent_loads_compute_once_and_equal_the_uncached_features(writes):
    expected = Block.from_recording(simulate())
    with ThreadPoolExecutor(3) as pool:
        blocks = list(pool.map(load_block, [simulate() for _ in range(3)]))
    assert len(writes) == 1
    for block in blocks:
        assert all(torch.equal(getattr(block, name), getattr(expected, name)) for name in ("mic", "acc", "vocal"))


def test_other_audio_labels_or_features_are_computed_again(writes):
    recording = simulate()
    load_block(recording)
    load_block(replace(recording, mic=recording.mic[::-1].copy()))
    load_block(replace(recording, events=recording.events + 0.1))
    for gain in (2, 3):
        load_block(recording, lambda *signals, gain=gain: [gain * view for view in compute_paper_features(*signals)])
    assert len(set(writes)) == 5


def test_a_changed_audio_reader_is_not_served_from_the_cache(writes, monkeypatch):
    load_block(simulate())
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path == Path(audio.__file__)))
    monkeypatch.setattr(feature_cache, "_compute_code_checksum", feature_cache._compute_code_checksum.__wrapped__)
    load_block(simulate())
    assert len(writes) == 2


def test_a_changed_file_is_read_again(cache_directory, tmp_path):
    path = tmp_path / "x.wav"
    spectrograms = []
    for name in "xy":
        soundfile.write(path, simulate(name).mic, 24_000, "FLOAT")
        spectrograms.append(load_block(LazyRecording("x", [(path, None)], 2, None)).mic)
    assert torch.equal(spectrograms[1], Block.from_recording(simulate("y")).mic)
    assert not torch.equal(*spectrograms)


def test_an_interrupted_write_is_not_reused(cache_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(feature_cache, "release_memory", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            load_block(simulate())
    assert not list(cache_directory.glob("*.npys"))
    assert load_block(simulate()).mic.shape == (257, 187)


def test_the_least_recently_used_entry_is_evicted_and_stays_readable(writes, cache_directory, monkeypatch):
    blocks = [load_block(simulate(name)) for name in "ab"]
    for path in writes:
        os.utime(path, (0, 0))
    load_block(simulate("a"))
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 2 * writes[0].stat().st_size)
    load_block(simulate("c"))
    assert set(cache_directory.glob("*.npys")) == {writes[0], writes[2]}
    assert torch.equal(blocks[1].mic, Block.from_recording(simulate("b")).mic)
