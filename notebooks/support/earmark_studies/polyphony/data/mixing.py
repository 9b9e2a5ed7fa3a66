"""Stems, and the USM recipe (Abeßer, 2022) in mono. A mixture is stored as its recipe and rendered on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from earmark.io.audio import read_audio
from earmark.io.disk_array import DiskArray, write_disk_array
from earmark.polyphony.features import POLYPHONIES, SAMPLE_RATE, SAMPLES, normalize_peak

SPLITS = ("train", "validation", "test")
LOUDNESS_LUFS = -12
PADDING_AMPLITUDE = 1e-6  # resampled zeros are not exact

FOREGROUND_DB = (-6, 0)
BACKGROUND_DB = (-20, -8)
MAX_LAYER_STEMS = 3  # in the foreground, and in the background
# Fixed, so that every model and training seed gets the same mixtures.
SPLIT_SEEDS = {"test": 0, "validation": 1, "train": 2}


@dataclass(frozen=True)
class Stem:
    """One sound of one class. Stems with the same `source` come from the same recording, and share a split."""

    name: str
    label: str
    source: str
    origin: Path | Callable[[], np.ndarray] = field(repr=False, compare=False)  # a file, or a function giving samples
    is_padded: bool = False  # whether the file ends in zeros that are not part of the sound

    @property
    def audio(self) -> np.ndarray:
        """The samples at -12 LUFS."""
        return self.samples[:]

    @cached_property
    def samples(self) -> DiskArray | np.ndarray:
        """`audio`, for slicing. A file is decoded and measured once, and then cached on disk."""
        if isinstance(self.origin, Path):
            audio = read_audio(self.origin, sample_rate=SAMPLE_RATE)
            if self.is_padded:
                audio = audio[: np.flatnonzero(np.abs(audio) > PADDING_AMPLITUDE).max(initial=0) + 1]
            return write_disk_array([normalize_loudness(audio)])
        return normalize_loudness(self.origin())

    @cached_property
    def peak_index(self) -> int:
        """The index of the sample with the largest magnitude."""
        return int(np.abs(self.audio).argmax())


def normalize_loudness(audio: np.ndarray) -> np.ndarray:
    """Scale audio to -12 LUFS; return zeros if its loudness is undefined."""
    import pyloudnorm

    # The meter needs 0.4 s, and gates out blocks under -70 LUFS.
    peak = np.abs(audio).max()
    if peak < 0.01:
        audio = audio / (peak or 1)
    padded = np.pad(audio, (0, max(SAMPLE_RATE // 2 - len(audio), 0)))
    loudness = pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(padded)
    gain = 10 ** ((LOUDNESS_LUFS - loudness) / 20) if np.isfinite(loudness) else 0
    return (audio * gain).astype(np.float32)


def list_classes(stems: list[Stem]) -> list[str]:
    """Return the class names in alphabetical order."""
    return sorted({stem.label for stem in stems})


def group_by_class(stems: list[Stem]) -> list[list[Stem]]:
    """Return the stems of each class, in the order of `list_classes`."""
    return [[stem for stem in stems if stem.label == label] for label in list_classes(stems)]


@dataclass(frozen=True)
class StemPlacement:
    """A stem in a mixture. `position`, from 0 to 1, selects one of its possible crops or offsets."""

    stem: Stem
    foreground: bool
    gain_db: float
    position: float

    @property
    def start(self) -> int:
        """The stem's offset in samples of the mixture; negative if it is cropped."""
        earliest, latest = sorted((0, SAMPLES - len(self.stem.samples)))
        # A crop keeps the peak sample; otherwise it could hold only silence and still count as a class.
        earliest = max(earliest, -self.stem.peak_index)
        latest = min(latest, SAMPLES - 1 - self.stem.peak_index)
        return round(earliest + self.position * (latest - earliest))

    def render_track(self) -> np.ndarray:
        """Render the stem within 5 s, at its gain."""
        track = np.zeros(SAMPLES, np.float32)
        self.add_to_buffer(track)
        return track

    def add_to_buffer(self, buffer: np.ndarray) -> None:
        """Add the stem, at its offset and gain, to 5 s of audio in place."""
        start = self.start
        segment = self.stem.samples[max(-start, 0) : SAMPLES - start]
        offset = max(start, 0)
        buffer[offset : offset + len(segment)] += segment * 10 ** (self.gain_db / 20)


@dataclass(frozen=True)
class Mixture:
    """One to six stems, all of different classes. `recording` is their sum, in a dataset that is already mixed."""

    parts: tuple[StemPlacement, ...]
    recording: Stem | None = None

    @property
    def polyphony(self) -> int:
        return len(self.parts)

    @property
    def labels(self) -> list[str]:
        return [part.stem.label for part in self.parts]

    def render_tracks(self) -> np.ndarray:
        """Render the stems at their levels in the mixture, `(polyphony, sample_count)`.

        Without a `recording`, they add up to `render_audio()`.
        """
        tracks = np.stack([part.render_track() for part in self.parts])
        return tracks / (np.abs(tracks.sum(axis=0)).max() or 1)

    def render_audio(self) -> np.ndarray:
        """Render the mixture, 5 s long."""
        audio = np.zeros(SAMPLES, np.float32)
        for part in [StemPlacement(self.recording, True, 0, 0)] if self.recording else self.parts:
            part.add_to_buffer(audio)
        return normalize_peak(audio)


def draw_mixtures(stems: list[Stem], *, per_polyphony: int, seed: int) -> list[Mixture]:
    """Draw mixtures whose polyphony cycles from 1 to 6. A smaller set is a prefix of a larger one."""
    class_stems = group_by_class(stems)
    if len(class_stems) < max(POLYPHONIES):
        raise ValueError(f"Mixing needs stems of at least {max(POLYPHONIES)} classes, not {len(class_stems)}")
    rng = np.random.default_rng(seed)
    return [draw_mixture(class_stems, polyphony, rng) for _ in range(per_polyphony) for polyphony in POLYPHONIES]


def draw_split(stems: dict[str, list[Stem]], split: str, *, per_polyphony: int) -> list[Mixture]:
    """Draw the protocol's mixtures of one split."""
    return draw_mixtures(stems[split], per_polyphony=per_polyphony, seed=SPLIT_SEEDS[split])


def draw_mixture(class_stems: list[list[Stem]], polyphony: int, rng: np.random.Generator) -> Mixture:
    """Draw one mixture from a list of stems for each class."""
    foreground_count = 1
    if polyphony > 1:
        minimum = max(1, polyphony - MAX_LAYER_STEMS)
        maximum = min(MAX_LAYER_STEMS, polyphony - 1)
        foreground_count = int(rng.integers(minimum, maximum + 1))
    parts = []
    for part_index, class_index in enumerate(rng.permutation(len(class_stems))[:polyphony]):
        candidates = class_stems[class_index]
        stem = candidates[rng.integers(len(candidates))]
        is_foreground = part_index < foreground_count
        gain_db = float(rng.uniform(*(FOREGROUND_DB if is_foreground else BACKGROUND_DB)))
        parts.append(StemPlacement(stem, is_foreground, gain_db, rng.random()))
    return Mixture(tuple(parts))


def render_mixtures(mixtures: Sequence[Mixture]) -> np.ndarray:
    """Render the mixtures' audio, `(item_count, sample_count)`."""
    return np.stack([mixture.render_audio() for mixture in mixtures])


def encode_multi_hot(mixtures: Sequence[Mixture], classes: Sequence[str]) -> np.ndarray:
    """Encode the class activity y_c of Sec. 2, `(item_count, class_count)`."""
    return np.array([[label in mixture.labels for label in classes] for mixture in mixtures])


def describe_mixtures(mixtures: Sequence[Mixture]) -> pd.DataFrame:
    """Return a row for each stem of each mixture. `level_db` is its power relative to the mixture's."""
    rows = []
    for item, mixture in enumerate(mixtures):
        tracks = mixture.render_tracks()
        mixture_power = np.square(tracks.sum(axis=0)).mean() or 1
        relative_powers = np.square(tracks).mean(axis=1) / mixture_power
        levels_db = 10 * np.log10(relative_powers.clip(1e-10))  # a stem of USM may be silent
        for part, level_db in zip(mixture.parts, levels_db.tolist(), strict=True):
            start_s = part.start / SAMPLE_RATE
            rows.append((item, part.stem.label, part.stem.name, part.foreground, part.gain_db, start_s, level_db))
    columns = ["item", "label", "stem", "foreground", "gain_db", "start_s", "level_db"]
    return pd.DataFrame(rows, columns=columns).round(2)
