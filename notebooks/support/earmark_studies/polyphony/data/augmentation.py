"""New training mixtures at every step, from stems with random speed and equalization."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from earmark.polyphony.features import POLYPHONIES, SAMPLE_RATE, SAMPLES, YAMNET_FLOOR
from earmark_studies.polyphony.data.mixing import (
    Mixture,
    Stem,
    StemPlacement,
    draw_mixture,
    encode_multi_hot,
    group_by_class,
    list_classes,
)

TIME_STEPS = 16  # of the counter's last feature map
MAX_AUGMENTED_STEMS = 500  # they are held in memory
AUDIBLE_DB = -20  # a stem's power relative to the mixture's, in one time step
EQUALIZER_POINTS = 8

COMMON_CLASSES = ("music", "speech")
COMMON_PROBABILITY = 0.2  # that one of them replaces a mixture's first stem
FLOOR_COUNT = 200
FLOOR_DB = (-45, -15)  # a gain, like those of the stems
FLOOR_PROBABILITY = 0.5
FLOOR_ONLY_PROBABILITY = 0.15  # of the single sounds that have a floor


@dataclass(frozen=True)
class Batch:
    audio: Tensor  # (item_count, sample_count)
    polyphony: Tensor  # (item_count,), from 1 to 6
    tags: Tensor  # (item_count, class_count)
    tags_in_time: Tensor  # (item_count, class_count, 16): whether a class is audible


def augment_stem(stem: Stem, rng: np.random.Generator, *, log_speed: float = 0.35, gain_db: float = 5) -> Stem:
    """Resample a stem by up to exp(±`log_speed`), and apply a smooth filter whose gains have deviation `gain_db`."""
    speed = np.exp(rng.uniform(-log_speed, log_speed))
    gains = 10 ** (rng.normal(0, gain_db, EQUALIZER_POINTS) / 20)

    def render_samples() -> np.ndarray:
        # A crop contains the peak, so it cannot reach beyond this range.
        audio = stem.samples[max(stem.peak_index - 2 * SAMPLES, 0) : stem.peak_index + 2 * SAMPLES]
        fft_size = fft.next_fast_len(len(audio), real=True)
        spectrum = fft.rfft(audio, fft_size)
        warped_frequencies = np.linspace(0, 1, len(spectrum)) ** 0.4
        spectrum *= np.interp(warped_frequencies, np.linspace(0, 1, EQUALIZER_POINTS), gains)
        resampled_size = fft.next_fast_len(round(fft_size / speed), real=True)
        return fft.irfft(spectrum, resampled_size)[: len(audio) * resampled_size // fft_size]

    return replace(stem, origin=render_samples)


def generate_floor(seed: int) -> np.ndarray:
    """Generate 5 s of steady Gaussian noise, with a random slope and a random smooth filter."""
    rng = np.random.default_rng(seed)
    octaves = np.log2(fft.rfftfreq(SAMPLES, 1 / SAMPLE_RATE).clip(40))
    gains_db = rng.uniform(-7, 1) * octaves
    gains_db += np.interp(octaves, np.linspace(octaves[0], octaves[-1], 12), rng.normal(0, 4, 12))
    return fft.irfft(fft.rfft(rng.normal(size=SAMPLES)) * 10 ** ((gains_db - gains_db.max()) / 20))


def mask_high_bands(yamnet_input: Tensor) -> Tensor:
    """Set up to 16 of the highest bands of a tenth of the items to the floor, as sample rates from 8 kHz do."""
    shape = (len(yamnet_input), 1, 1, 1)
    band_counts = torch.randint(17, shape) * (torch.rand(shape) < 0.1)
    mask = torch.arange(yamnet_input.shape[3]) < band_counts
    return yamnet_input.masked_fill(mask.to(yamnet_input.device), math.log(YAMNET_FLOOR))


class Remixer:
    """Mixes by the USM recipe from a pool of stems, of which `augmented_per_batch` are replaced before each batch.

    With `is_field`, speech and music are drawn and augmented more often than the other classes. And half of the
    mixtures lie on steady noise, which is not a class; a few of those have no stem, so no tag and the lowest count.
    """

    def __init__(
        self, stems: list[Stem], *, augmented_per_batch: int = 2, is_field: bool = False, seed: int = 0
    ) -> None:
        self.classes = list_classes(stems)
        self.augmented_per_batch = augmented_per_batch
        self.rng = np.random.default_rng(seed)
        self.originals = group_by_class(stems)
        self.pool = group_by_class(stems)
        self.augmented_indices: dict[tuple[int, int], None] = {}  # an ordered set, oldest first
        self.is_field = is_field
        self.common_indices = [self.classes.index(label) for label in COMMON_CLASSES if is_field]
        self.floors = [Stem("floor", "", "", partial(generate_floor, floor_seed)) for floor_seed in range(FLOOR_COUNT)]

    def draw_recipes(self, per_polyphony: int) -> list[tuple[Mixture, StemPlacement | None]]:
        """Draw the next batch's mixtures and floors without rendering them, so that a resumed run can skip batches."""
        class_indices = self.rng.integers(len(self.pool), size=self.augmented_per_batch).tolist()
        if self.is_field and class_indices:
            class_indices.append(int(self.rng.choice(self.common_indices)))
        for class_index in class_indices:
            stem_index = int(self.rng.integers(len(self.pool[class_index])))
            self.pool[class_index][stem_index] = augment_stem(self.originals[class_index][stem_index], self.rng)
            self.augmented_indices[class_index, stem_index] = None
        for class_index, stem_index in list(self.augmented_indices)[:-MAX_AUGMENTED_STEMS]:
            self.pool[class_index][stem_index] = self.originals[class_index][stem_index]
            del self.augmented_indices[class_index, stem_index]
        return [self._draw_recipe(polyphony) for polyphony in [*POLYPHONIES] * per_polyphony]

    def _draw_recipe(self, polyphony: int) -> tuple[Mixture, StemPlacement | None]:
        mixture = draw_mixture(self.pool, polyphony, self.rng)
        if not self.is_field:
            return mixture, None
        common_stems = self.pool[self.rng.choice(self.common_indices)]
        common_stem = common_stems[self.rng.integers(len(common_stems))]
        if self.rng.random() < COMMON_PROBABILITY and common_stem.label not in mixture.labels:
            mixture = Mixture((replace(mixture.parts[0], stem=common_stem), *mixture.parts[1:]))
        if self.rng.random() > FLOOR_PROBABILITY:
            return mixture, None
        if polyphony == 1 and self.rng.random() < FLOOR_ONLY_PROBABILITY:
            mixture = Mixture(())
        return mixture, StemPlacement(
            self.floors[self.rng.integers(FLOOR_COUNT)], False, self.rng.uniform(*FLOOR_DB), 0
        )

    def __call__(self, per_polyphony: int) -> Batch:
        """Draw and render the next batch."""
        mixtures, floors = zip(*self.draw_recipes(per_polyphony), strict=True)
        audio = np.zeros((len(mixtures), SAMPLES), np.float32)
        energy = np.zeros((len(mixtures), len(self.classes), TIME_STEPS), np.float32)
        for item, (mixture, floor) in enumerate(zip(mixtures, floors, strict=True)):
            if floor:
                floor.add_to_buffer(audio[item])
            for part in mixture.parts:
                track = part.render_track()
                audio[item] += track
                segments = track[: SAMPLES - SAMPLES % TIME_STEPS].reshape(TIME_STEPS, -1)
                energy[item, self.classes.index(part.stem.label)] = np.vecdot(segments, segments)
        is_audible = energy > 10 ** (AUDIBLE_DB / 10) * (energy.sum(axis=1, keepdims=True) + 1e-3)
        return Batch(
            audio=torch.from_numpy(audio),
            polyphony=torch.tensor([max(mixture.polyphony, 1) for mixture in mixtures]),
            tags=torch.from_numpy(encode_multi_hot(mixtures, self.classes)).float(),
            tags_in_time=torch.from_numpy(is_audible).float(),
        )
