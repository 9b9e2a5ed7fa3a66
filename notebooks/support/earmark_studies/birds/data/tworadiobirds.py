"""The full TwoRadioBirds dataset (Kumar et al.): 11 hours of a microphone and two accelerometers, 3 labelled."""

import io
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import torch

from earmark import datasets
from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import HOP
from earmark.birds.recordings import LazyRecording, Recording
from earmark.birds.released import DATASET, ENCODERS, VIEWS, load_encoder, split_batches
from earmark.io.audio import open_audio
from earmark.io.tables import read_columns
from earmark.validation import check_choice
from earmark_studies import downloads

ARCHIVE = downloads.Archive("tworadiobirds", "10.5281/zenodo.7253729", "*_SdrChannels.w64", "*_voc.csv")
BIRDS = ("male", "female")


def load_tworadiobirds(dataset: str) -> list[LazyRecording]:
    """Validate the layout and open the recordings, sorted by name. One that no table names is unlabelled."""
    directory = ARCHIVE.locate(dataset)
    paths = downloads.find_files(directory, ARCHIVE.file_pattern)
    tables = {bird: downloads.find_files(directory, f"*_{bird}_voc.csv") for bird in BIRDS}
    missing = _list_missing_tables(tables)
    if not paths:
        missing.insert(0, "recordings (<date>/<name>_SdrChannels.w64)")
    if missing:
        raise FileNotFoundError(f"{directory} lacks {', '.join(missing)}")
    labels = pd.concat([_read_labels(table, paths) for bird_tables in tables.values() for table in bird_tables])
    return [_open_recording(path, directory, labels[labels.path == path]) for path in paths]


def _list_missing_tables(tables: dict[str, list[Path]]) -> list[str]:
    """Each date needs both tables: without one, that bird's calls would count as silence."""
    dates = {bird: {path.name.removesuffix(f"_{bird}_voc.csv") for path in tables[bird]} for bird in BIRDS}
    expected_dates = sorted(set().union(*dates.values())) or ["<date>"]
    return [f"{date}_{bird}_voc.csv" for date in expected_dates for bird in BIRDS if date not in dates[bird]]


def _read_labels(table: Path, paths: list[Path]) -> pd.DataFrame:
    labels = read_columns(table, file=str, onset=int, duration=int)
    path_by_name = {name: _find_recording(name, table, paths) for name in labels.file.unique()}
    return labels.assign(path=labels.file.map(path_by_name), table=table)


def _find_recording(name: str, table: Path, paths: list[Path]) -> Path:
    """Find the recording called `name`. If several dates have one, select that of `table`."""
    matches = [path for path in paths if name in (path.name, path.stem)]
    if len(matches) > 1:
        matches = [path for path in matches if table.name.startswith(f"{path.parent.name}_")]
    if len(matches) != 1:
        raise FileNotFoundError(f"{table} labels {name}, but that recording is missing, or is there twice")
    return matches[0]


def _open_recording(path: Path, directory: Path, labels: pd.DataFrame) -> LazyRecording:
    audio = open_audio(path)
    offsets = labels.onset + labels.duration
    if audio.channels != 3:
        raise ValueError(f"{path} has {audio.channels} channels, and not a microphone and two accelerometers")
    if len(out_of_range := labels[offsets > audio.frame_count]):
        raise ValueError(f"{out_of_range.table.iloc[0]}: {out_of_range.index[0]} ends after {path.name} does")
    events = pd.DataFrame({"onset_s": labels.onset, "offset_s": offsets}, dtype=float) / audio.rate
    name = path.relative_to(directory).as_posix()
    return LazyRecording(
        name, [(path, channel) for channel in range(3)], audio.duration_s, events if len(events) else None
    )


@torch.no_grad()
def encode_spectrograms(name: str, view: str, spectrograms: np.ndarray) -> np.ndarray:
    """Compute embeddings with a released encoder.

    Parameters
    ----------
    name : {"dcca", "bdcca"}
        The pair of encoders.
    view : {"mic", "acc"}
        The microphone's encoder, or the accelerometer's.
    spectrograms : ndarray, shape (clip_count, 257, 375)
        In dB below each clip's maximum.

    Returns
    -------
    ndarray, shape (clip_count, 50, 375)

    Raises
    ------
    ValueError, ModuleNotFoundError, DataUnavailableError
        As in `earmark.birds.released.predict`.
    """
    check_choice("name", name, ENCODERS)
    check_choice("view", view, VIEWS)
    return torch.cat([load_encoder(name, view)(batch) for batch in split_batches(spectrograms)]).numpy()


def load_clips(part: str, view: str) -> np.ndarray:
    """Load the 11 released clips of one part, sorted by file name.

    Parameters
    ----------
    part : {"labelled", "unlabelled"}
        The set of clips.
    view : {"mic", "acc", "labels"}
        Only the labelled part has labels.

    Returns
    -------
    ndarray, shape (11, 257, 375)
        In dB below each clip's maximum. Labels have one value for each of the 375 frames of a clip.

    Raises
    ------
    ValueError
        If `part` or `view` is unknown.
    DataUnavailableError
        If the clips cannot be fetched.
    """
    check_choice("part", part, ("labelled", "unlabelled"))
    check_choice("view", view, (*VIEWS, "labels") if part == "labelled" else VIEWS)
    return np.stack([read_clip(path) for path in datasets.fetch(DATASET) if path.parent.parts[-2:] == (part, view)])


def read_clip(path: Path) -> np.ndarray:
    """Read a ``.npy`` file as float32. x86's float128 is decoded here, as NumPy lacks it on Windows and Arm Macs."""
    with path.open("rb") as file:
        prefix = file.read(10)
        header = file.read(int.from_bytes(prefix[8:], "little"))
        if b"'<f16'" not in header:
            return np.load(path).astype(np.float32)
        # A 16-byte record with the same header reads on every platform.
        records = np.load(io.BytesIO(prefix + header.replace(b"'<f16'", b"'|V16'") + file.read()))
    # 80-bit extended precision: 64 bits of mantissa, 15 of exponent and a sign, then padding.
    fields = records.view([("mantissa", "<u8"), ("sign_exponent", "<u2"), ("padding", "V6")])
    exponent = (fields["sign_exponent"] & 0x7FFF).astype(np.int32) - 16383 - 63
    magnitude = np.ldexp(fields["mantissa"].astype(float), exponent)
    return np.where(fields["sign_exponent"] >> 15, -magnitude, magnitude).astype(np.float32)


def split_released_clips() -> tuple[list[Recording], list[Recording]]:
    """Return the unlabelled and the labelled clips, with waveforms estimated from their spectrograms."""
    unlabelled = zip(load_clips("unlabelled", "mic"), load_clips("unlabelled", "acc"), strict=True)
    labelled = zip(load_clips("labelled", "mic"), load_clips("labelled", "labels"), strict=True)
    training = [
        Recording(f"unlabelled {index}", _invert_spectrogram(mic), _invert_spectrogram(acc)[None])
        for index, (mic, acc) in enumerate(unlabelled)
    ]
    test = [
        Recording(f"labelled {index}", _invert_spectrogram(mic), events=convert_frames_to_events(labels.ravel() > 0.5))
        for index, (mic, labels) in enumerate(labelled)
    ]
    return training, test


def _invert_spectrogram(decibels: np.ndarray) -> np.ndarray:
    """Estimate the phases (Griffin and Lim, 1984). The padding puts each column at the centre of a frame."""
    return np.pad(librosa.griffinlim(10 ** (decibels / 20), hop_length=HOP, rng=0), HOP // 2, "reflect")
