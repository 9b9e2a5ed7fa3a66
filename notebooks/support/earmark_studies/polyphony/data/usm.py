"""The full USM dataset (Abeßer, 2022): 24,000 soundscapes with their stems, in directories train, val and eval."""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earmark import datasets
from earmark.io.tables import read_columns
from earmark.polyphony.features import POLYPHONIES
from earmark_studies import downloads
from earmark_studies.polyphony.data.mixing import SPLIT_SEEDS, Mixture, Stem, StemPlacement

ARCHIVE = downloads.Archive("usm", "10.5281/zenodo.6413788", "*_mix_stem_0.wav", "usm_*")
SPLIT_DIRECTORIES = {"train": "train", "validation": "val", "test": "eval"}
CLASSES = [
    "airplane",
    "alarm",
    "birds",
    "bus",
    "car",
    "cheering",
    "church bell",
    "dogs",
    "drilling",
    "glass break",
    "gunshot",
    "hammer",
    "helicopter",
    "jackhammer",
    "lawn mower",
    "motorcycle",
    "music",
    "rain",
    "sawing",
    "scream",
    "siren",
    "speech",
    "thunderstorm",
    "train",
    "truck",
    "wind",
]
# The registry has no SHA-256 of the training table. This is its object ID in the tree of the pinned commit.
GIT_BLOB_IDS = {"usm_train.csv": "61d46167e41ce3867db915978a1c97eb90095b0e"}


def load_usm(dataset: str) -> dict[str, list[Mixture]]:
    """Return each split's soundscapes, then as many single stems as there are soundscapes of an average polyphony.

    This validates the layout and reads no audio.
    """
    root = ARCHIVE.locate(dataset)
    directories = {path.parent.name: path.parent for path in downloads.find_files(root, "*_mix.wav")}
    if missing := [name for name in SPLIT_DIRECTORIES.values() if name not in directories]:
        raise FileNotFoundError(f"{root} lacks the directory {' and '.join(missing)}, with files such as 0_mix.wav")
    tables = {name: read_metadata(_find_metadata(root, f"usm_{name}.csv")) for name in SPLIT_DIRECTORIES.values()}
    for name, table in tables.items():
        _check_files(directories[name], table)
    splits = {}
    for split, name in SPLIT_DIRECTORIES.items():
        soundscapes = list(_iterate_soundscapes(directories[name], tables[name]))
        splits[split] = soundscapes + _draw_single_stems(soundscapes, SPLIT_SEEDS[split])
    return splits


def read_metadata(path: Path) -> pd.DataFrame:
    """Read a table with a row for each stem; `stem_index` numbers the stems of a soundscape."""
    table = read_columns(path, usm_id=int, class_usm=str, file=str, is_foreground=str, mix_coeff_db=float)
    table = table.assign(class_usm=table.class_usm.str.lower(), stem_index=table.groupby("usm_id").cumcount())
    unknown = table[~table.class_usm.isin(CLASSES)]
    if len(unknown):
        raise ValueError(f"{path}: {unknown.index[0]} has {unknown.class_usm.iloc[0]!r}, which is not a class of USM")
    return table.assign(is_foreground=table.is_foreground.str.lower().isin(["true", "1"]))


def fetch_metadata(name: str) -> Path:
    """Return a published table, downloaded if it is missing, and verified."""
    if name not in GIT_BLOB_IDS:
        return datasets.fetch_file("usm-metadata", name, datasets.load_registry()["usm-metadata"]["sha256"][name])
    path = datasets.fetch_file("usm-metadata", name, None)
    if _compute_git_blob_id(path.read_bytes()) != GIT_BLOB_IDS[name]:
        path.unlink()  # so that the next call downloads it again
        raise datasets.DataUnavailableError(
            f"The Git blob hash of {datasets.get_url('usm-metadata', name)} does not match {GIT_BLOB_IDS[name]}. "
            f"Download it into {path.parent}."
        )
    return path


def _compute_git_blob_id(contents: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def _find_metadata(root: Path, name: str) -> Path:
    """Prefer the user's own table under `root`, which may list only part of the dataset."""
    paths = downloads.find_files(root, name)
    return paths[0] if paths else fetch_metadata(name)


def _check_files(directory: Path, table: pd.DataFrame) -> None:
    expected = {f"{usm_id}_mix{suffix}" for usm_id in table.usm_id for suffix in (".wav", "_target.npy")}
    expected |= {f"{row.usm_id}_mix_stem_{row.stem_index}.wav" for row in table.itertuples()}
    present = {path.name.replace("_targets.", "_target.") for path in directory.iterdir()}
    if missing := sorted(expected - present, key=lambda name: (int(name.split("_")[0]), name)):
        examples = ", ".join(missing[:5]) + (", ..." if len(missing) > 5 else "")
        raise FileNotFoundError(
            f"{directory} lacks {len(missing)} of the files that usm_{directory.name}.csv implies: {examples}. "
            "To use a part, put a shorter table beside it"
        )


def _iterate_soundscapes(directory: Path, table: pd.DataFrame) -> Iterator[Mixture]:
    # The archive and its README spell these files' names differently.
    target_paths = {re.sub(r"_mix|_targets?\.npy", "", path.name): path for path in directory.glob("*.npy")}
    soundscape_rows: dict[int, dict[str, Any]] = {}
    for row in table.itertuples():
        soundscape_rows.setdefault(row.usm_id, {})[row.class_usm] = row
    for usm_id, rows in soundscape_rows.items():
        mix_path = directory / f"{usm_id}_mix.wav"
        labels = []
        for index, listed_label in enumerate(rows):
            # A stem's own target file, where there is one, takes precedence over the order of the table.
            labels += _read_labels(target_paths.get(f"{usm_id}_stem_{index}")) or [listed_label]
        if not sorted(labels) == sorted(rows) == _read_labels(target_paths[str(usm_id)]):
            raise ValueError(f"The targets of {mix_path} disagree with usm_{directory.name}.csv")
        parts = []
        for index, label in enumerate(labels):
            path = directory / f"{usm_id}_mix_stem_{index}.wav"
            stem = Stem(path.name, label, rows[label].file, path)
            parts.append(StemPlacement(stem, rows[label].is_foreground, rows[label].mix_coeff_db, 0))
        yield Mixture(tuple(parts), Stem(mix_path.name, "", "", mix_path))


def _read_labels(target_path: Path | None) -> list[str]:
    if target_path is None:
        return []
    active = np.load(target_path).ravel()
    if active.size != len(CLASSES):
        raise ValueError(f"{target_path} has {active.size} values, and not one for each of {len(CLASSES)} classes")
    return [CLASSES[index] for index in np.flatnonzero(active)]


def _draw_single_stems(soundscapes: list[Mixture], seed: int) -> list[Mixture]:
    stems = [part.stem for mixture in soundscapes for part in mixture.parts]
    stem_count = math.ceil(len(soundscapes) / len(POLYPHONIES[1:]))
    indices = np.random.default_rng(seed).permutation(len(stems))[:stem_count]
    return [Mixture((StemPlacement(stems[index], True, 0, 0),)) for index in indices]
