"""Decisions from band energy alone: Otsu's detector, and the test for sound above a detector's band."""

import numpy as np
import torch
from torch import Tensor

from earmark.birds.features import BAND_HZ, DC_BANDS, MIN_POWER, compute_stft, find_silent_frames
from earmark.io.audio import AudioSource
from earmark.tensor_ops import compute_power

MIN_HZ = 500
OTSU_MAX_HZ = 8000
DISTINCT_RATIO = 30  # of a band's power over its median; noise averaged over four windows never reaches it


def compute_otsu_threshold(values: np.ndarray) -> float:
    """Return the value that maximizes the variance between the two classes that it separates (Otsu, 1979)."""
    ordered = np.sort(values.astype(float))
    lower_counts = np.arange(1, len(ordered))
    sums = (ordered - ordered.mean()).cumsum()[:-1]
    return float(ordered[np.argmax(sums**2 / (lower_counts * lower_counts[::-1])) if len(sums) else 0])


def compute_otsu_logits(audio: np.ndarray, frames: slice, min_contrast_db: float = 6) -> Tensor:
    """Compute the level over Otsu's threshold in dB, for some frames of 24 kHz audio.

    The threshold lies at least `min_contrast_db` above the tenth percentile; steady noise never reaches the default.
    Digital silence is excluded from both.
    """
    power = compute_power(compute_stft(audio))
    level_db = 10 * power[slice(*BAND_HZ.searchsorted([MIN_HZ, OTSU_MAX_HZ]))].sum(dim=0).clamp_min(MIN_POWER).log10()
    signal_db = level_db[~find_silent_frames(power[DC_BANDS:].mean(dim=0), power[0], dynamic_range_db=120)].numpy()
    if not len(signal_db):
        return torch.full_like(level_db[frames], -torch.inf)
    return level_db[frames] - max(compute_otsu_threshold(signal_db), np.percentile(signal_db, 10) + min_contrast_db)


def is_above_band(source: AudioSource, channel: int | None, max_hz: float, *, has_events: bool) -> bool:
    """Return whether the distinct sounds lie above `max_hz`: all of them, or four in five if no event was detected."""
    window_size = 2 ** round(np.log2(source.rate / 200))
    frequencies = torch.fft.rfftfreq(window_size, 1 / source.rate)
    is_in_band = (frequencies > MIN_HZ) & (frequencies <= max_hz)
    above_count = 0
    inside_count = 0
    for block in (block for block in source.decode() if block.shape[1] >= 4 * window_size):
        samples = torch.tensor(source.mix_channels(block, channel))
        windows = samples.unfold(0, 4 * window_size, 4 * window_size).unflatten(1, (4, -1))
        power = compute_power(torch.fft.rfft(windows * torch.hann_window(window_size))).mean(dim=1)
        distinct_power = power * (power > DISTINCT_RATIO * power.median(dim=0).values)
        above = distinct_power[:, frequencies > max_hz].sum(dim=1)
        inside = distinct_power[:, is_in_band].sum(dim=1)
        is_inside = inside > 0.01 * above  # less than that is leakage from an abrupt onset
        # A codec switches its faint highest bands on and off, which is no sound.
        above_count += int(((above > 0.3 * power[:, is_in_band].sum(dim=1)) & ~is_inside).sum())
        inside_count += int(is_inside.sum())
        if has_events and inside_count:
            return False
    return above_count > 4 * inside_count + 1
