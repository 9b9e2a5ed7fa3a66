"""The training audio of the shipped detector: real and simulated song, in simulated laboratories."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from earmark import datasets
from earmark.birds.batches import (
    CROP_SIZE,
    LABEL_SIZE,
    Batch,
    Clip,
    CropSampler,
    Mixer,
    assign_fraction,
    create_clip,
    create_labelled_clip,
    pool_labels,
    rasterize_labels,
)
from earmark.birds.events import TIME_COLUMNS
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.levels import ISOLATED_FLOOR, Levels, compute_levels
from earmark.birds.recordings import Recording
from earmark.io.audio import read_audio
from earmark.tensor_ops import compute_power
from earmark_studies.birds.data.corpora import SPECIES, load_finch_pairs, load_finch_song, load_species
from earmark_studies.birds.data.song_simulator import simulate_machinery, simulate_song, simulate_steady_calls

SONG_BINS = slice(500 * CROP_SIZE // SAMPLE_RATE, None)
# The relative number of crops from each source.
SOURCE_WEIGHTS = {"zebra-finch": 5, "finch-pairs": 4, "bengalese-finch": 4, "canary": 3, "simulated": 3, "steady": 3}
FINCH_PAIRS_SPANS = [("A", 0, 100), ("B", 0, 50), ("D", 0, 50)]  # where both birds are labelled
# The other classes are voices, which resemble calls once their speed is changed.
NEGATIVE_CLASSES = ("Rain", "Sea waves", "Clock tick", "Helicopter", "Chainsaw", "Fire crackling")
# Annotators differ in how much silence they include in a syllable, so a general detector is trained on none of it.
MIN_LEVEL_DB = -41
ACCELEROMETER_FRACTION = 0.15  # of the crops
ISOLATED_FRACTION = 0.08


class SceneMixer(Mixer):
    """Simulates other laboratories: other birds, rooms, sensors, neighbouring cages, noise and machinery."""

    def __init__(
        self,
        clips: Sequence[Clip],
        negatives: Sequence[Clip],
        batch_size: int,
        device: torch.device,
    ) -> None:
        super().__init__(clips, batch_size, device)
        self.negatives = CropSampler(negatives, device)
        self.time_s = torch.arange(CROP_SIZE, device=device) / SAMPLE_RATE

    def draw_batch(self) -> Batch:
        has_bird = self.draw_mask(0.75)
        is_accelerometer = self.draw_mask(ACCELEROMETER_FRACTION)
        # In most recordings the loud level comes from the bird, even where the crop is quiet. Under such a level, an
        # accelerometer's low-passed notes would be as faint as a neighbour's, whose label is the opposite.
        has_loud_song = has_bird & self.draw_mask(0.75) & ~is_accelerometer
        crops = self.sampler.draw_crops(self.batch_size, max_speed=1.5)
        song = torch.fft.rfft(crops.audio)
        mixture = torch.where(
            is_accelerometer,
            self.draw_accelerometer_scene(song, has_bird),
            self.draw_microphone_scene(song, has_bird, has_loud_song),
        )
        audio = torch.fft.irfft((mixture + self.draw_coloured_noise()) * self.draw_band_limits())

        labels = crops.labels.where(has_bird[:, 0], 0)
        is_isolated = self.draw_mask(ISOLATED_FRACTION)
        is_recorded = torch.where(is_isolated, self.draw_cuts(labels, has_bird), self.draw_gate())
        levels = compute_levels(self.clip_peaks(audio) * is_recorded)
        noise_floor = levels.noise_floor.minimum(ISOLATED_FLOOR * levels.loud_level).where(
            is_isolated, levels.noise_floor
        )
        loud_level = levels.loud_level.where(is_isolated, self.draw_loud_level(levels, has_bird, has_loud_song))
        labels = labels.where(is_recorded[:, 0, ::LABEL_SIZE], 0)
        return Levels(levels.power, noise_floor, loud_level), pool_labels(labels)

    def draw_microphone_scene(self, song: Tensor, has_bird: Tensor, has_loud_song: Tensor) -> Tensor:
        room = 1 + self.draw_mask(0.25) * self.draw_gain(-26, -8) * self.draw_reverberation()
        own_song = has_bird * _apply_filter(song, room * self.draw_equalizer(5))
        path = 1 + self.draw_mask(0.7) * self.draw_reverberation()
        neighbour = _apply_filter(song.roll(1, dims=0), path * self.draw_equalizer(6))
        neighbour_gain = (has_loud_song & self.draw_mask(0.5)) * self.draw_gain(-62, -34)
        return own_song + neighbour_gain * neighbour + self.draw_interference(has_bird)

    def draw_accelerometer_scene(self, song: Tensor, has_bird: Tensor) -> Tensor:
        """Draw a sensor on the bird's back: its voice through a low-pass, and the thumps of its movements."""
        voice = _apply_filter(song, self.draw_low_pass(700, 4000) * self.draw_equalizer(3))
        envelope = torch.zeros_like(self.time_s)
        for _ in range(4):
            decay = (self.time_s - self.draw_uniform(-0.2, 2)) / self.draw_gain(-50, -15)
            envelope = envelope + self.draw_mask(0.4) * self.draw_gain(-30, 10) * (decay > 0) * (-decay.abs()).exp()
        wing_beats = (torch.pi * self.draw_uniform(15, 35) * self.time_s).sin().square().where(self.draw_mask(0.4), 1)
        thumps = torch.fft.rfft(envelope * wing_beats * torch.fft.irfft(self.draw_white_noise()))
        return has_bird * self.draw_gain(-20, 0) * voice + _apply_filter(thumps, self.draw_low_pass(200, 8000))

    def draw_low_pass(self, min_hz: float, max_hz: float) -> Tensor:
        """Draw a response that falls by 6 to 18 dB an octave above its cutoff."""
        cutoff_hz = min_hz * (max_hz / min_hz) ** self.draw_uniform()
        return 1 / (1 + (self.bin_hz / cutoff_hz) ** self.draw_uniform(1, 3))

    def draw_loud_level(self, levels: Levels, has_bird: Tensor, has_loud_song: Tensor) -> Tensor:
        """Draw the loud level of the recording that each crop is from."""
        loud_level = levels.loud_level.maximum(has_loud_song * self.draw_gain(-10, 10))
        # Where calls fill less than 1% of a recording, the loud level lies between them and the floor.
        is_sparse = has_bird & ~has_loud_song & self.draw_mask(0.4)
        floor_level = levels.noise_floor.median(dim=2, keepdim=True).values
        return loud_level * (2 * floor_level / loud_level).clamp_max(1) ** (is_sparse * self.draw_uniform())

    def draw_cuts(self, labels: Tensor, has_bird: Tensor) -> Tensor:
        """Draw a mask that leaves sounds without any background: a crop's events, or a span if it has no bird."""
        start_s = self.draw_uniform(-1, 1)
        in_span = (self.time_s > start_s) & (self.time_s < start_s + self.draw_uniform(0.5, 3))
        return torch.where(has_bird, (labels != 0).repeat_interleave(LABEL_SIZE, dim=1)[:, None], in_span)

    def draw_reverberation(self) -> Tensor:
        """Draw the transfer function of a tail of unit energy that decays by 60 dB in 30 to 300 ms."""
        decay = 10 ** (-3 * self.time_s / self.draw_gain(-30, -10))
        tail = torch.randn_like(decay) * decay
        return torch.fft.rfft(tail / tail.norm(dim=2, keepdim=True))

    def draw_interference(self, has_bird: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(self.negatives.draw_crops(self.batch_size, max_speed=1.7).audio)
        gain = torch.where(
            has_bird, self.draw_mask(0.4) * self.draw_gain(-45, -5), self.draw_mask(0.85) * self.draw_gain(-12, 10)
        )
        return gain * _apply_filter(spectrum, self.draw_equalizer(6))

    def draw_coloured_noise(self) -> Tensor:
        """Draw white noise, or noise that slopes by -12 to +3 dB an octave."""
        slope = (self.bin_hz.clamp_min(20) / 1000) ** self.draw_uniform(-2, 0.5)
        colour = slope * self.draw_equalizer(3, knot_count=24) ** self.draw_uniform(0, 1.5)
        gain = torch.where(self.draw_mask(0.22), self.draw_gain(-25, -3), self.draw_gain(-75, -25))
        return gain * _apply_filter(self.draw_white_noise(), colour.where(self.draw_mask(0.6), 1))

    def draw_band_limits(self) -> Tensor:
        """Draw the low-pass of a low sample rate or of a codec, and a recorder's high-pass."""
        max_hz = self.draw_uniform(3500, 11_000).where(self.draw_mask(0.25), SAMPLE_RATE)
        min_hz = self.draw_uniform(50, 700).where(self.draw_mask(0.3), 1)
        return ((max_hz - self.bin_hz) / 300).clamp(0, 1) * (self.bin_hz / min_hz).clamp_max(1) ** 3

    def draw_gate(self) -> Tensor:
        """Draw a mask that is false in a span of digital silence, as where a file is padded."""
        start_s = self.draw_uniform(-1, 2)
        is_silent = (self.time_s > start_s) & (self.time_s < start_s + 1.3) & self.draw_mask(0.08)
        return ~is_silent

    def clip_peaks(self, audio: Tensor) -> Tensor:
        limit = audio.abs().amax(dim=2, keepdim=True) * self.draw_gain(-12, 0).where(self.draw_mask(0.05), 1)
        return audio.clamp(-limit, limit)


def _apply_filter(spectrum: Tensor, response: Tensor) -> Tensor:
    """Filter each crop without changing its power above 500 Hz."""
    filtered = spectrum * response
    before, after = (compute_power(x[..., SONG_BINS]).sum(dim=2, keepdim=True) for x in (spectrum, filtered))
    return filtered * (before / after.clamp_min(1e-20)).sqrt()


def load_training_songs(without: str) -> dict[str, list[Recording]]:
    """Load real and simulated song, except the species `without`. `finch-song` and `finch-pairs` are zebra finch.

    `without` can also be "finch-pairs", which keeps the other zebra finch.
    """
    songs = {species: load_species(species) for species in SPECIES if species != without}
    if without != "zebra-finch":
        songs["zebra-finch"] += [recording.extract_span(0, recording.duration_s) for recording in load_finch_song()]
    if without not in ("zebra-finch", "finch-pairs"):
        pairs = load_finch_pairs()
        songs["finch-pairs"] = [pairs[name].extract_span(*span) for name, *span in FINCH_PAIRS_SPANS]
    return songs | {"simulated": simulate_songs(50)}


def simulate_songs(count: int) -> list[Recording]:
    """Simulate songs of 8 s."""
    rng = np.random.default_rng(0)
    return [simulate_song(rng, 8) for _ in range(count)]


def create_song_clips(songs: dict[str, list[Recording]]) -> list[Clip]:
    """Store the songs as clips, weighted by `SOURCE_WEIGHTS`."""
    clips = []
    for source, source_songs in songs.items():
        clips += assign_fraction(
            [create_labelled_clip(song, min_level_db=MIN_LEVEL_DB) for song in source_songs], SOURCE_WEIGHTS[source]
        )
    return clips


def create_steady_clips(count: int) -> list[Clip]:
    """Store clips of simulated steady calls, with their share of `SOURCE_WEIGHTS`."""
    rng = np.random.default_rng(2)
    return create_song_clips({"steady": [simulate_steady_calls(rng, 8) for _ in range(count)]})


def create_negative_clips() -> list[Clip]:
    """Store folds 1 to 4 of ESC-10's `NEGATIVE_CLASSES` and simulated machinery, in equal shares."""
    datasets.fetch("esc10")
    directory = datasets.get_data_directory() / "esc10"
    paths = [path for name in NEGATIVE_CLASSES for path in sorted(directory.glob(f"* - {name}/[1-4]-*.ogg"))]
    real = [_create_negative_clip(read_audio(path, sample_rate=SAMPLE_RATE)) for path in paths]
    return assign_fraction(real, 1) + assign_fraction(create_machinery_clips(300), 1)


def create_machinery_clips(count: int) -> list[Clip]:
    """Store clips of simulated machinery."""
    rng = np.random.default_rng(1)
    return [_create_negative_clip(simulate_machinery(rng, 4.2)) for _ in range(count)]


def _create_negative_clip(audio: np.ndarray) -> Clip:
    return create_clip(audio[None], rasterize_labels(pd.DataFrame(columns=TIME_COLUMNS), len(audio)))
