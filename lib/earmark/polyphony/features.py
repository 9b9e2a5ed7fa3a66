"""The log-mel features of Abeßer et al., Sec. 5.2.

Audio is ``(item_count, sample_count)`` or ``(sample_count,)`` at 22,050 Hz. 5 s give 128 bands by 251 frames. Levels
are relative to each item's peak.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from earmark.tensor_ops import compute_power, multiply_matrix

SAMPLE_RATE = 22_050
DURATION_S = 5
SAMPLES = SAMPLE_RATE * DURATION_S
FFT_SIZE = 1024
HOP = 441
BAND_COUNT = 128
RANGE_DB = 80
YAMNET_FLOOR = 0.001
YAMNET_FFT_SIZE = 768

POLYPHONIES = range(1, 7)


@cache
def build_mel_filters() -> Tensor:
    """Build Slaney's triangular filters of unit area, shape ``(128, 513)``; they equal librosa's defaults."""
    # The scale is linear up to 1 kHz, which is 15 mel. Above that, 27 mel are a factor of 6.4.
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, BAND_COUNT + 2)
    edges_hz = np.where(mels < 15, 200 / 3 * mels, 1000 * np.exp(log_step * (mels - 15)))
    triangles = _build_triangles(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE), edges_hz)
    return torch.from_numpy(triangles * 2 / (edges_hz[2:] - edges_hz[:-2])[:, None]).float()


def _build_triangles(positions: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Evaluate a triangle of height 1 over each three consecutive `edges`, with a column for each position."""
    return np.stack([np.interp(positions, edges[index : index + 3], [0, 1, 0]) for index in range(len(edges) - 2)])


def compute_mel_power(audio: np.ndarray | Tensor) -> Tensor:
    """Compute the mel power spectrogram, shape ``(..., 128, frame_count)``."""
    samples = torch.as_tensor(audio, dtype=torch.float32)
    window = torch.hann_window(FFT_SIZE, device=samples.device)
    stft = torch.stft(samples, FFT_SIZE, HOP, window=window, pad_mode="constant", return_complex=True)
    return multiply_matrix(compute_power(stft.mT), build_mel_filters().T.to(samples.device)).mT


def compute_mel_decibels(audio: np.ndarray | Tensor) -> Tensor:
    """Compute each item's mel spectrogram in dB, from 0 at its peak down to -80."""
    power = compute_mel_power(audio)
    peak = power.amax((-2, -1), keepdim=True).clamp_min(torch.finfo(power.dtype).tiny)
    return 10 * (power / peak).clamp_min(10 ** (-RANGE_DB / 10)).log10().contiguous()


def compute_log_mel(audio: np.ndarray | Tensor) -> Tensor:
    """Compute the paper's features: each item's decibels, rescaled from 0 at its minimum to 1 at its peak.

    The range is at most 80 dB. Silence gives zeros.
    """
    decibels = compute_mel_decibels(audio)
    minimum = decibels.amin((-2, -1), keepdim=True)
    return (decibels - minimum) / -minimum.clamp_max(-1e-6)


@cache
def _build_yamnet_filters() -> Tensor:
    """Build YAMNet's 64 triangular filters, from 7,500 Hz down to 125 Hz on the HTK scale, shape ``(385, 64)``."""
    bin_mels = np.log1p(np.fft.rfftfreq(YAMNET_FFT_SIZE, 1 / SAMPLE_RATE) / 700)
    triangles = _build_triangles(bin_mels, np.linspace(np.log1p(125 / 700), np.log1p(7500 / 700), 66))
    return torch.from_numpy(triangles).flip(0).T.float()


def compute_yamnet_input(audio: Tensor) -> Tensor:
    """Compute YAMNet's log-mel magnitudes without resampling to its 16 kHz, shape ``(item_count, 1, 499, 64)``.

    The window of 551 samples lasts 25 ms, and the hop of 220 lasts 10 ms. Each item is scaled to a peak of 1.
    """
    window = torch.hann_window(551, device=audio.device)
    frames = (audio / audio.abs().amax(dim=1, keepdim=True).clamp_min(1e-30)).unfold(1, len(window), 220) * window
    magnitudes = compute_power(torch.fft.rfft(frames, YAMNET_FFT_SIZE)).sqrt_()
    filters = _build_yamnet_filters().to(audio.device) * (512 / YAMNET_FFT_SIZE)  # YAMNet's transform has 512 points
    return (multiply_matrix(magnitudes, filters) + YAMNET_FLOOR).log_()[:, None]


def normalize_peak(audio: np.ndarray) -> np.ndarray:
    """Scale audio to a peak of 1, so that an item's peak carries no information about its polyphony.

    This is the last step for every item, single stems too. It cancels the recipe's division of the gains by their sum.
    """
    return audio / (np.abs(audio).max() or 1)
