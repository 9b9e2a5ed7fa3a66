"""Power spectra with the two reference levels of their recording, the input of `SyllableDetector`.

The noise floor of each band is its mean power in the quietest frames. The loud level is the 99th percentile of the
frames' power; in a recording without a bird it lies just above the floor. Digital silence is excluded from both. No
level is absolute, so gain changes nothing. Spectra have two time steps for each frame of `frames.HOP` samples.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earmark.birds.features import MIN_POWER, compute_stft, find_silent_frames
from earmark.birds.frames import HOP, SAMPLE_RATE
from earmark.tensor_ops import compute_power

WINDOW_SIZE = 256
STEP_SIZE = HOP // 2
BINS = slice(2, 114)
BAND_HZ = np.fft.rfftfreq(WINDOW_SIZE, 1 / SAMPLE_RATE)[BINS]
BAND_LIMITS_HZ = (190, 10_600)
SONG_BANDS = slice(int(np.searchsorted(BAND_HZ, 500)), None)  # levels ignore the rumble below
QUIET_FRACTION = 0.15
LOUD_QUANTILE = 0.99


class Levels(NamedTuple):
    """A batch of spectra and their reference levels, all in the same unit of power."""

    power: Tensor  # (batch_size, step_count, band_count)
    noise_floor: Tensor  # (batch_size, 1, band_count)
    loud_level: Tensor  # (batch_size, 1, 1)


def compute_levels(audio: np.ndarray | Tensor) -> Levels:
    """Analyse 24 kHz audio of shape ``(..., sample_count)``."""
    spectrum = compute_stft(audio.reshape(-1, audio.shape[-1]), WINDOW_SIZE, STEP_SIZE).mT
    power = compute_power(spectrum[..., BINS])
    dc_power = compute_power(spectrum[..., 0])

    step_power = power[..., SONG_BANDS].mean(dim=2)
    is_signal = ~find_silent_frames(step_power, dc_power, dynamic_range_db=100)
    last_rank = (is_signal.sum(dim=1, keepdim=True) - 1).clamp_min(0)

    def compute_quantile(values: Tensor, fraction: float) -> Tensor:
        ordered = values.where(is_signal, torch.inf).sort(dim=1).values
        return ordered.gather(1, (fraction * last_rank).ceil().long())

    loud_level = compute_quantile(step_power, LOUD_QUANTILE).nan_to_num(posinf=1)[..., None]
    loudness = power[..., SONG_BANDS].sqrt().sqrt_().mean(dim=2)  # compressed, so that no single band decides
    is_quiet = (is_signal & (loudness <= compute_quantile(loudness, QUIET_FRACTION))).float()[:, None]
    noise_floor = is_quiet @ power / is_quiet.sum(dim=2, keepdim=True).clamp_min(1)
    # Bands that resampling has emptied, and noise 70 dB under the loud level, stay near zero after whitening.
    typical_floor = noise_floor.sort(dim=2).values[..., 3 * len(BAND_HZ) // 4, None]
    minimum_floor = torch.maximum(1e-3 * typical_floor, 1e-7 * loud_level).clamp_min(MIN_POWER)
    return Levels(power, noise_floor.maximum(minimum_floor), loud_level)
