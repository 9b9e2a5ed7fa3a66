"""Simulated 16-bit audio files of any length for the benchmarks. A few minutes are simulated, and then repeated."""

import itertools
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr

from earmark.birds.recordings import Recording
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.polyphony.data import mixing, usm
from earmark_studies.polyphony.data.catalog import load_stems


@cache
def simulate_minute(index: int) -> Recording:
    """Simulate one minute of a cage."""
    return simulate_cage(f"benchmark-{index}", 60, mic_gain_db=10)


def write_audio(path: Path, blocks: Iterable[np.ndarray], sample_rate: int, channel_count: int = 1) -> Path:
    """Write blocks of samples as one file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", sample_rate, channel_count, "PCM_16") as file:
        for block in blocks:
            file.write(block)
    return path


def write_cage_file(path: Path, *, minutes: int) -> Path:
    """Write a microphone recording at the paper's 24 kHz."""
    return write_audio(path, (simulate_minute(index % 3).mic for index in range(minutes)), 24_000)


def write_cage_clips(directory: Path, *, clip_count: int) -> Path:
    """Write the audio of `write_cage_file` as files of 5 s."""
    clips = [clip for index in range(3) for clip in np.split(simulate_minute(index).mic, 12)]
    for index in range(clip_count):
        write_audio(directory / f"{index:04}.wav", [clips[index % len(clips)]], 24_000)
    return directory


def write_labelled_cage(directory: Path, *, minutes: int) -> Path:
    """Write one recording with its annotations. A call's label says whether it is short or long."""
    write_cage_file(directory / "cage.wav", minutes=minutes)
    events = pd.concat(simulate_minute(index % 3).events + 60 * index for index in range(minutes))
    labels = pd.qcut(events.offset_s - events.onset_s, 2, labels=["short", "long"])
    events.assign(label=labels).to_csv(directory / "cage.csv", index=False)
    return directory


def write_mixture_file(path: Path, *, minutes: int) -> Path:
    """Write concatenated mixtures at USM's 44.1 kHz."""
    mixtures = mixing.draw_split(load_stems("simulated"), "test", per_polyphony=2)
    minute = soxr.resample(mixing.render_mixtures(mixtures).ravel() / 2, 22_050, 44_100)
    return write_audio(path, itertools.repeat(minute, minutes), 44_100)


def write_tworadiobirds(directory: Path, *, minutes: int) -> Path:
    """Write eleven recordings in the layout of TwoRadioBirds, of which three are labelled."""
    tables = []
    for number in range(11):
        name = f"pair_{number:02}_SdrChannels.w64"
        segments = [simulate_minute((number + index) % 5) for index in range(minutes)]
        blocks = (np.vstack([segment.mic, segment.accelerometers]).T for segment in segments)
        write_audio(directory / "day" / name, blocks, 24_000, channel_count=3)
        if number < 3:
            events = pd.concat(segment.events + 60 * index for index, segment in enumerate(segments))
            onsets = (24_000 * events.onset_s).astype(int)
            offsets = (24_000 * events.offset_s).astype(int)
            tables.append(pd.DataFrame({"file": name, "onset": onsets, "duration": offsets - onsets}))
    labels = pd.concat(tables)
    labels[::2].to_csv(directory / "day_male_voc.csv", index=False)
    labels[1::2].to_csv(directory / "day_female_voc.csv", index=False)
    return directory


def write_usm(directory: Path, *, mixture_count: int) -> Path:
    """Write soundscapes in the layout of USM. They are hard links to 100 templates, which saves only disk space."""
    drawn = mixing.draw_split(load_stems("simulated"), "test", per_polyphony=20)
    templates = [mixture for mixture in drawn if mixture.polyphony > 1]
    labels = sorted({label for mixture in templates for label in mixture.labels})
    usm_classes = dict(zip(labels, usm.CLASSES, strict=False))
    for index, mixture in enumerate(templates):
        _write_soundscape(directory / f"templates/{index}", mixture, usm_classes)
    for split, twelfths in {"train": 10, "val": 1, "eval": 1}.items():
        (directory / split).mkdir()
        rows = []
        for number in range(mixture_count * twelfths // 12):
            index = number % len(templates)
            for path in (directory / f"templates/{index}").iterdir():
                (directory / split / f"{number}{path.name}").hardlink_to(path)
            for part in templates[index].parts:
                rows.append((number, usm_classes[part.stem.label], part.stem.name, part.foreground, part.gain_db))
        columns = ["usm_id", "class_usm", "file", "is_foreground", "mix_coeff_db"]
        pd.DataFrame(rows, columns=columns).to_csv(directory / f"usm_{split}.csv", sep=";", index=False)
    return directory


def _write_soundscape(directory: Path, mixture: mixing.Mixture, usm_classes: dict[str, str]) -> None:
    tracks = soxr.resample(mixture.render_tracks().T / 4, 22_050, 44_100)
    stereo_mix = tracks.sum(axis=1, keepdims=True).repeat(2, axis=1)
    write_audio(directory / "_mix.wav", [stereo_mix], 44_100, channel_count=2)
    for index, track in enumerate(tracks.T):
        write_audio(directory / f"_mix_stem_{index}.wav", [track], 44_100)
    np.save(directory / "_mix_target.npy", np.isin(usm.CLASSES, [usm_classes[label] for label in mixture.labels]))
