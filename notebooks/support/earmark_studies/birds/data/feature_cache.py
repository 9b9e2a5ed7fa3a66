"""Blocks of features, cached on disk under a key of their audio, labels, settings and code.

An entry is one file of consecutive `.npy` arrays, three for each block: the labels and both views. It is written under
a lock and renamed into place. Beyond `MAX_CACHE_BYTES`, the least recently used entries are deleted.
`joblib.Memory` would map the arrays, and mapped pages that have been read count as resident: 0.7 GB an hour of audio.
"""

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO

import joblib
import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

import earmark
from earmark.birds.events import rasterize_events
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.recordings import LazyRecording, Recording, Span
from earmark.io.disk_array import DiskArray, release_memory
from earmark.io.files import get_cache_directory
from earmark_studies.birds.dcca.blocks import Block, Features

MAX_CACHE_BYTES = 10 * 2**30

# A recording, or a `functools.partial` that generates it from its arguments alone.
type RecordingSource = Recording | LazyRecording | Callable[[], Recording]


def load_blocks(spans: Sequence[Span], sources: Mapping[str, RecordingSource], features: Features) -> dict[Span, Block]:
    """Return the block of each span, computing the features only if the cache lacks them."""
    directory = get_cache_directory() / "bird-features"
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{_compute_key(spans, sources, features)}.npys"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _write_entry(path, spans, sources, features)
        path.touch()
        file = path.open("rb")  # the blocks keep it open, so eviction cannot affect them
    _evict_entries(directory)
    return {span: _read_block(file, span) for span in spans}


def compute_source_checksum(sources: Sequence[RecordingSource]) -> str:
    """Hash the recordings' audio and labels."""
    return joblib.hash([_describe_source(source) for source in sources], "sha1")


def _compute_key(spans: Sequence[Span], sources: Mapping[str, RecordingSource], features: Features) -> str:
    used_sources = [sources[name] for name in sorted({name for name, _, _ in spans})]
    # `features` can be a notebook's closure, so its output for a fixed signal identifies it.
    signal = np.random.default_rng(0).standard_normal((3, SAMPLE_RATE), np.float32)
    responses = [view.numpy() for view in features(signal[0], signal[1:])]
    return joblib.hash(
        [repr(spans), compute_source_checksum(used_sources), responses, _compute_code_checksum()], "sha1"
    )


def _describe_source(source: RecordingSource) -> object:
    if callable(source):
        return source
    events = None if source.events is None else source.events[["onset_s", "offset_s"]].to_numpy(float)
    if isinstance(source, LazyRecording):
        return [source.checksums, [channel for _, channel in source.channels], events]
    return [source.mic, source.accelerometers, events]


@cache
def _compute_code_checksum() -> str:
    directories = [Path(earmark.__file__).parent, Path(__file__).parents[2]]
    return joblib.hash([path.read_bytes() for directory in directories for path in sorted(directory.rglob("*.py"))])


def _write_entry(path: Path, spans: Sequence[Span], sources: Mapping[str, RecordingSource], features: Features) -> None:
    partial_path = path.with_suffix(".partial")
    with partial_path.open("wb") as file:
        for name, start_s, stop_s in tqdm(spans, "Features", leave=False):
            source = sources[name]
            recording = (source() if callable(source) else source).extract_span(start_s, stop_s)
            views = features(recording.mic, recording.accelerometers)
            np.save(file, rasterize_events(recording.events, views[0].shape[-1]))
            for view in views:
                np.save(file, view.movedim(-1, 0).contiguous().numpy())
            release_memory()
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


def _read_block(file: IO[bytes], span: Span) -> Block:
    name, start_s, _ = span
    vocal = torch.from_numpy(np.load(file))
    return Block(name, start_s, vocal, (_map_array(file), _map_array(file)))


def _map_array(file: IO[bytes]) -> DiskArray:
    """Return the next array without reading its data, and seek past it."""
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    array = DiskArray(file, file.tell(), shape[0], np.empty(shape[1:], dtype))
    file.seek(math.prod(shape) * dtype.itemsize, os.SEEK_CUR)
    return array


def _evict_entries(directory: Path) -> None:
    statuses = {}
    for path in [*directory.glob("*.npys"), *directory.glob("*.partial")]:
        with contextlib.suppress(FileNotFoundError):  # another job has renamed or evicted it
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            # An entry that another job holds locked stays until a later eviction.
            with contextlib.suppress(OSError), FileLock(path.with_suffix(".lock"), blocking=False):
                path.unlink()
