"""Training `SyllableDetector` on batches of random crops, which are cut and augmented on the device.

Clips have a loud level of 1, so a gain in dB is relative to the bird's loud frames. Filters and noise are applied to
the Fourier transform of a whole crop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from earmark.birds.events import TIME_COLUMNS, rasterize_spans
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.levels import LEVEL_BAND_HZ, SONG_BANDS, STEP_SIZE, WINDOW_SIZE, Levels, compute_levels, track_levels
from earmark.birds.loading import FrameClassifier
from earmark.birds.models import SUBFRAMES
from earmark.birds.recordings import Recording
from earmark.io.disk_array import DiskArray, write_disk_array
from earmark.training import train_model

LABEL_SIZE = 16  # samples
CROP_SIZE = 192 * HOP  # 2 s
MAX_SPEED = 2
MIN_GAP_S = 0.006
GAP_WEIGHT = 5  # in the loss, of a subframe in a gap of up to 11 ms
MAX_SHARD_S = 2400  # of audio in memory
SHARD_BATCHES = 50  # drawn from one shard before the next is loaded

type Batch = tuple[Levels, Tensor]  # the spectra of each crop's channels, and (batch_size, subframe_count) labels

BIN_COUNT = CROP_SIZE // 2 + 1
UNIT_BIN_POWER = CROP_SIZE / (0.375 * WINDOW_SIZE)  # of white noise whose level is 1; 0.375 is a Hann window's power


@dataclass(frozen=True)
class Schedule:
    """The length of one training. A crop lasts 2 s."""

    steps: int
    batch_size: int
    learning_rate: float = 4e-3


@dataclass(frozen=True)
class Clip:
    """Audio on disk, scaled to a loud level of 1. `weight` is the relative probability of drawing one of its frames."""

    audio: DiskArray  # (sample_count, channel_count)
    labels: DiskArray  # (sample_count / LABEL_SIZE,): the probability of being vocal, or NaN if unlabelled
    noise_floor: Tensor  # (channel_count, band_count)
    weight: float = 1


class Crops(NamedTuple):
    """A batch of crops, with the noise floors of their clips."""

    audio: Tensor  # (batch_size, channel_count, CROP_SIZE)
    labels: Tensor  # (batch_size, CROP_SIZE / LABEL_SIZE)
    noise_floor: Tensor  # (batch_size, channel_count, band_count)


def rasterize_labels(events: pd.DataFrame, sample_count: int) -> np.ndarray:
    """Return 1 for each label step whose centre lies in an event, and 0 for the others."""
    bounds = (events[TIME_COLUMNS].to_numpy(float) * SAMPLE_RATE / LABEL_SIZE).round().astype(int)
    return rasterize_spans(bounds, sample_count // LABEL_SIZE).astype(np.float32)


def widen_gaps(events: pd.DataFrame) -> pd.DataFrame:
    """Shorten consecutive events that touch, so that `MIN_GAP_S` lies between them and the detector can part them."""
    onsets_s, offsets_s = events.sort_values("onset_s")[TIME_COLUMNS].to_numpy(float, copy=True).T
    gaps_s = onsets_s[1:] - offsets_s[:-1]
    margins_s = np.where(abs(gaps_s) < MIN_GAP_S, (MIN_GAP_S - gaps_s) / 2, 0)
    onsets_s[1:] += margins_s
    offsets_s[:-1] -= margins_s
    return pd.DataFrame({"onset_s": onsets_s, "offset_s": offsets_s})


def create_labelled_clip(recording: Recording, *, min_level_db: float = -np.inf) -> Clip:
    """Store a recording's microphone for training. Audio outside its labelled spans does not enter the loss.

    Nor do the parts of events that are quieter than `min_level_db`, relative to the loud level.
    """
    labels = rasterize_labels(widen_gaps(recording.events), len(recording.mic))
    labels[rasterize_labels(recording.get_labelled_spans(), len(recording.mic)) == 0] = np.nan
    levels = track_levels(recording.mic)
    is_quiet_step = (levels.power / levels.loud_level)[0, :, SONG_BANDS].mean(dim=1) < 10 ** (min_level_db / 10)
    is_quiet = np.resize(is_quiet_step.numpy().repeat(STEP_SIZE // LABEL_SIZE), len(labels))
    labels[is_quiet & (labels == 1)] = np.nan
    return create_clip(recording.mic[None], labels)


def predict_teacher_labels(teacher: FrameClassifier, recording: Recording) -> np.ndarray:
    """Label a recording by the mean of two logits: the microphone's, and the highest of the accelerometers'."""
    audio = np.vstack([recording.mic, recording.accelerometers])
    logits = torch.stack([teacher.compute_logits(channel - np.median(channel), slice(None)) for channel in audio])
    probabilities = ((logits[0] + logits[1:].amax(dim=0)) / 2).sigmoid()
    return probabilities.numpy().repeat(HOP // SUBFRAMES // LABEL_SIZE)


def create_clip(audio: np.ndarray, labels: np.ndarray) -> Clip:
    """Store ``(channel_count, sample_count)`` audio of a frame or more, repeated if it is too short for a crop."""
    frame_count = min(audio.shape[1], len(labels) * LABEL_SIZE) // HOP
    audio = audio[:, : frame_count * HOP].astype(np.float32, copy=False)
    audio = audio - np.median(audio[:, ::HOP], axis=1, keepdims=True)
    channel_levels = [track_levels(channel) for channel in audio]
    loud_level = max(levels.loud_level.quantile(0.75) for levels in channel_levels)
    noise_floors = [levels.noise_floor[0].median(dim=0).values for levels in channel_levels]
    repeat_count = math.ceil(MAX_SPEED * CROP_SIZE / audio.shape[1])
    return Clip(
        audio=write_disk_array([audio.T / loud_level.sqrt().item()] * repeat_count),
        labels=write_disk_array([labels[: frame_count * HOP // LABEL_SIZE]] * repeat_count),
        noise_floor=torch.stack(noise_floors) / loud_level,
    )


def assign_fraction(clips: Sequence[Clip], fraction: float) -> list[Clip]:
    """Weight the clips so that together they provide `fraction` of the crops, whatever their duration."""
    sample_count = sum(len(clip.audio) for clip in clips)
    return [replace(clip, weight=fraction / sample_count) for clip in clips]


class CropSampler:
    """Draws crops at random speeds. Half of a clip's crops lie near a vocal frame, however rare those are.

    Memory is bounded: clips are divided into shards of about `MAX_SHARD_S`, which are loaded in turn.
    """

    def __init__(self, clips: Sequence[Clip], device: torch.device) -> None:
        duration_s = sum(len(clip.audio) for clip in clips) / SAMPLE_RATE
        shard_count = min(math.ceil(duration_s / MAX_SHARD_S), len(clips))
        self.shards = [clips[index::shard_count] for index in range(shard_count)]
        self.device = device
        self.batch_count = 0
        self._load_shard(0)

    def draw_crops(self, batch_size: int, max_speed: float) -> Crops:
        """Draw crops whose speed, and so pitch, is changed by a factor between `1 / max_speed` and `max_speed`."""
        if (shard_index := self.batch_count // SHARD_BATCHES % len(self.shards)) != self.shard_index:
            self._load_shard(shard_index)
        self.batch_count += 1
        speed_draw, frame_draw, shift_draw = torch.rand(3, batch_size, dtype=torch.float64)  # MPS has no float64
        # A fifth keep their speed, and so are free of the faint aliases that interpolation adds.
        speeds = max_speed ** nn.functional.softshrink(2.5 * speed_draw - 1.25, 0.25)
        frames = torch.searchsorted(self.cumulative_weights, frame_draw * self.cumulative_weights[-1])
        clip_indices = self.clip_indices[frames]
        lengths = (speeds * CROP_SIZE).long()
        starts = (frames * HOP - shift_draw * lengths).long()
        starts = starts.minimum(self.bounds[clip_indices + 1] - lengths).maximum(self.bounds[clip_indices])
        starts, speeds, clip_indices = (x.to(self.device) for x in (starts, speeds.float(), clip_indices))

        segments = self.audio[starts[:, None] + torch.arange(math.ceil(max_speed * CROP_SIZE), device=self.device)].mT
        positions = speeds[:, None] * torch.arange(CROP_SIZE, device=self.device)
        label_indices = (starts[:, None] + positions[:, LABEL_SIZE // 2 :: LABEL_SIZE].long()) // LABEL_SIZE
        return Crops(_interpolate(segments, positions), self.labels[label_indices], self.noise_floors[clip_indices])

    def _load_shard(self, shard_index: int) -> None:
        clips = self.shards[shard_index]
        lengths = torch.tensor([len(clip.audio) for clip in clips])
        padding = np.zeros((MAX_SPEED * CROP_SIZE, len(clips[0].noise_floor)), np.float32)
        labels = [torch.from_numpy(clip.labels[:]) for clip in clips]
        weights = [clip.weight * _weight_frames(clip_labels) for clip, clip_labels in zip(clips, labels, strict=True)]
        self.shard_index = shard_index
        self.audio = torch.from_numpy(np.concatenate([*(clip.audio[:] for clip in clips), padding])).to(self.device)
        self.labels = torch.cat(labels).to(self.device)
        self.noise_floors = torch.stack([clip.noise_floor for clip in clips]).to(self.device)
        self.bounds = nn.functional.pad(lengths.cumsum(0), [1, 0])
        self.clip_indices = torch.repeat_interleave(lengths // HOP)
        self.cumulative_weights = torch.cat(weights).cumsum(0)


def _weight_frames(labels: Tensor) -> Tensor:
    frame_labels = labels[:: HOP // LABEL_SIZE]
    is_vocal = (frame_labels > 0.5).double()
    return (frame_labels.isfinite() + is_vocal / is_vocal.mean().clamp_min(0.01)) / (1 + is_vocal.any())


def _interpolate(segments: Tensor, positions: Tensor) -> Tensor:
    """Sample ``(batch_size, channel_count, size)`` audio at fractional positions, by cubic interpolation."""
    x = positions * (2 / (segments.shape[2] - 1)) - 1
    grid = torch.stack([x, torch.zeros_like(x)], dim=2)[:, None]
    return nn.functional.grid_sample(segments[:, :, None], grid, "bicubic", "border", align_corners=True)[:, :, 0]


class Mixer:
    """Random signals and filters of shape ``(batch_size, 1, BIN_COUNT)``, or ``(batch_size, 1, 1)`` if constant."""

    def __init__(self, clips: Sequence[Clip], batch_size: int, device: torch.device) -> None:
        self.sampler = CropSampler(clips, device)
        self.batch_size = batch_size
        self.device = device
        self.bin_hz = torch.linspace(0, SAMPLE_RATE / 2, BIN_COUNT, device=device)

    def draw_batch(self) -> Batch:
        """Draw the spectra and the labels of the next batch."""
        raise NotImplementedError

    def skip_batch(self) -> None:
        """Advance by one batch without drawing it, for resuming."""
        self.sampler.batch_count += 1

    def draw_uniform(self, low: float = 0, high: float = 1) -> Tensor:
        """Draw a number for each crop."""
        return torch.empty(self.batch_size, 1, 1, device=self.device).uniform_(low, high)

    def draw_mask(self, probability: float) -> Tensor:
        """Draw a Boolean for each crop."""
        return self.draw_uniform() < probability

    def draw_gain(self, low_db: float, high_db: float) -> Tensor:
        """Draw an amplitude factor for each crop, uniformly in dB."""
        return 10 ** self.draw_uniform(low_db / 20, high_db / 20)

    def draw_equalizer(self, deviation_db: float, knot_count: int = 8) -> Tensor:
        """Draw a frequency response that is linear in dB between equally spaced knots."""
        knots = deviation_db / 20 * torch.randn(self.batch_size, knot_count, device=self.device)
        positions = self.bin_hz * (2 * (knot_count - 1) / SAMPLE_RATE)
        hat_functions = (1 - (positions - torch.arange(knot_count, device=self.device)[:, None]).abs()).relu()
        return 10 ** (knots @ hat_functions)[:, None]

    def draw_white_noise(self, channel_count: int = 1) -> Tensor:
        """Draw the spectrum of white noise whose level is 1."""
        shape = (self.batch_size, channel_count, BIN_COUNT)
        return UNIT_BIN_POWER**0.5 * torch.randn(shape, dtype=torch.complex64, device=self.device)


class BirdMixer(Mixer):
    """Adapts to one recording setup: crops are warped, equalized and attenuated, and fresh noise restores the floor."""

    def __init__(
        self,
        clips: Sequence[Clip],
        batch_size: int,
        device: torch.device,
        *,
        max_speed: float = 1.1,
        max_attenuation_db: float = 6,
        equalizer_db: float = 3,
    ) -> None:
        super().__init__(clips, batch_size, device)
        self.max_speed = max_speed
        self.max_attenuation_db = max_attenuation_db
        self.equalizer_db = equalizer_db
        band_indices = np.interp(self.bin_hz.cpu(), LEVEL_BAND_HZ, np.arange(len(LEVEL_BAND_HZ))).round()
        self.band_indices = torch.from_numpy(band_indices).long().to(device)

    def draw_batch(self) -> Batch:
        """Draw the spectra and the labels of the next batch."""
        crops = self.sampler.draw_crops(self.batch_size, self.max_speed)
        attenuation = 10 ** (-self.max_attenuation_db / 20 * self.draw_uniform().square())
        gain = (attenuation * self.draw_equalizer(self.equalizer_db)).clamp_max(1)
        noise_power = (1 - gain.square()) * crops.noise_floor[..., self.band_indices]
        noise = noise_power.sqrt() * self.draw_white_noise(crops.audio.shape[1])
        audio = torch.fft.irfft(gain * torch.fft.rfft(crops.audio) + noise)
        levels = compute_levels(audio)
        loud_level = self.draw_gain(-8, 8).repeat_interleave(audio.shape[1], dim=0)
        return levels._replace(loud_level=loud_level), pool_labels(crops.labels)


def train_detector(
    model: nn.Module, mixer: Mixer, schedule: Schedule, *, vocal_weight: float = 1, **options: Any
) -> pd.DataFrame:
    """Train a `SyllableDetector` on a mixer's batches. The `options` and the result are those of `train_model`."""
    return train_model(
        model,
        lambda: compute_detection_loss(model, mixer.draw_batch(), vocal_weight),
        steps=schedule.steps,
        learning_rate=schedule.learning_rate,
        skip_batch=mixer.skip_batch,
        **options,
    )


def compute_detection_loss(model: nn.Module, batch: Batch, vocal_weight: float = 1) -> Tensor:
    """Compute the cross-entropy of the labelled subframes, with the highest logit of a crop's channels."""
    levels, labels = batch
    logits = model(levels).unflatten(0, (len(labels), -1)).amax(dim=1)
    # A missed gap joins two events, which costs far more than its few subframes.
    is_vocal = (labels > 0.5).float()
    is_gap = -nn.functional.max_pool1d(-nn.functional.max_pool1d(is_vocal, 5, 1, 2), 5, 1, 2) - is_vocal
    weights = labels.isfinite() * (1 + (GAP_WEIGHT - 1) * is_gap)
    criterion = nn.BCEWithLogitsLoss(weights, pos_weight=labels.new_full((), vocal_weight))
    return criterion(logits, labels.nan_to_num())


def pool_labels(labels: Tensor) -> Tensor:
    """Average a batch's labels over each subframe."""
    return labels.unflatten(1, (-1, HOP // SUBFRAMES // LABEL_SIZE)).mean(dim=2)
