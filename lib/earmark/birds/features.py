"""The frame grid, and spectrograms of 24 kHz audio.

Frame k covers [k, k + 1) * FRAME_S, and is vocal if its centre lies in an event. Spectrograms have shape
``(band_count, frame_count)``, with 375 frames in 4 s. No level is absolute, so gain changes no feature.
"""

import numpy as np
import torch
from torch import Tensor, nn

from earmark.tensor_ops import compute_power

SAMPLE_RATE = 24_000
HOP = 256
FRAME_S = HOP / SAMPLE_RATE
CLIP_FRAMES = 375  # 4 s

FFT_SIZE = 512
BAND_COUNT = FFT_SIZE // 2 + 1
BAND_HZ = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
MIN_POWER = torch.finfo(torch.float32).tiny
DC_BANDS = 2  # the Hann window spreads a constant over these first bands
DC_LEAKAGE = 1e-13  # and rounding errors leave less than this fraction of its power in each other band


def compute_stft(audio: np.ndarray | Tensor, fft_size: int = FFT_SIZE, hop: int = HOP) -> Tensor:
    """Compute the complex spectrum of ``(..., sample_count)`` audio, with a window centred on each whole hop."""
    padding = (fft_size - hop) // 2
    samples = nn.functional.pad(torch.as_tensor(audio, dtype=torch.float32), [padding, padding])
    window = torch.hann_window(fft_size, device=samples.device)
    return torch.stft(samples, fft_size, hop, window=window, center=False, return_complex=True)


def compute_spectrogram(audio: np.ndarray, max_hz: float | None = None) -> Tensor:
    """Compute the input of the paper's networks: the level above each band's median.

    A median depends neither on the recording's gain nor on one loud transient. Bands that lie 20 dB under the typical
    band, such as those emptied by resampling, are zero. Frames of digital silence are zero too, and are excluded from
    the medians.

    Parameters
    ----------
    audio : ndarray, shape (sample_count,)
        Samples at 24 kHz.
    max_hz : float, optional
        Bands above this frequency are set to zero.

    Returns
    -------
    Tensor, shape (257, frame_count)
        In units of 10 dB.
    """
    power = compute_power(compute_stft(audio))
    is_silent = find_silent_frames(power[DC_BANDS:].mean(dim=0), power[0], dynamic_range_db=120)
    if is_silent.all():
        return torch.zeros_like(power)
    decibels = 10 * power.clamp_min(MIN_POWER).log10()
    medians = _compute_row_medians(decibels[:, ~is_silent] if is_silent.any() else decibels)
    floor = medians.median() - 20
    spectrogram = (decibels.clamp_min(floor) - medians.clamp_min(floor)) / 10
    spectrogram[:, is_silent] = 0
    if max_hz is not None:
        spectrogram[np.searchsorted(BAND_HZ, max_hz, side="right") :] = 0
    return spectrogram


def _compute_row_medians(values: Tensor) -> Tensor:
    """Return a column of `torch.median`'s values, by NumPy's vectorized partition."""
    rank = (values.shape[1] - 1) // 2
    return torch.from_numpy(np.partition(values.contiguous().numpy(), rank)[:, [rank]])


def find_silent_frames(mean_power: Tensor, dc_power: Tensor, *, dynamic_range_db: float) -> Tensor:
    """Mark digital silence: frames that are constant, or more than `dynamic_range_db` under the loudest.

    `mean_power` is each frame's mean over the bands of interest, and `dc_power` its power at 0 Hz. Both have
    shape ``(..., frame_count)``.
    """
    is_constant = mean_power <= DC_LEAKAGE * dc_power
    return is_constant | (mean_power <= 10 ** (-dynamic_range_db / 10) * mean_power.amax(dim=-1, keepdim=True))


def split_clips(x: Tensor) -> Tensor:
    """Return the whole 4 s clips of ``(..., frame_count)`` as a ``(clip_count, ..., 375)`` view."""
    clip_count = x.shape[-1] // CLIP_FRAMES
    return x[..., : clip_count * CLIP_FRAMES].unflatten(-1, (clip_count, CLIP_FRAMES)).movedim(-2, 0)
