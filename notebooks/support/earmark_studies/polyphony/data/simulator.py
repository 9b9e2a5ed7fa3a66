"""Simulated stems: three harmonic, three transient and three noisy classes.

Each synthesizer maps a generator and the sample times in seconds to audio. The order of its draws fixes its output.
"""

from collections.abc import Callable

import numpy as np
import scipy  # loads scipy.signal on first use
from numpy.random import Generator

from earmark.polyphony.features import SAMPLE_RATE


def _generate_tone(pitch_hz: np.ndarray, harmonic_count: int) -> np.ndarray:
    phase = 2 * np.pi * np.cumsum(pitch_hz) / SAMPLE_RATE
    return np.sum([np.sin(harmonic * phase) / harmonic for harmonic in range(1, harmonic_count + 1)], axis=0)


def _generate_noise(rng: Generator, times: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    band_hz = rng.uniform(0.8, 1.2) * np.array([low_hz, high_hz])
    bandpass = scipy.signal.butter(2, band_hz, "bandpass", fs=SAMPLE_RATE, output="sos")
    return scipy.signal.sosfilt(bandpass, rng.normal(size=len(times)))


def _generate_decays(rng: Generator, times: np.ndarray, period_s: float, decay_s: float) -> np.ndarray:
    return np.exp(-(times % (period_s * rng.uniform(0.7, 1.4))) / decay_s)


def _generate_modulation(rng: Generator, times: np.ndarray, rate_hz: float) -> np.ndarray:
    return np.sin(2 * np.pi * (rate_hz * rng.uniform(0.7, 1.4) * times + rng.random()))


def _generate_gate(rng: Generator, times: np.ndarray, rate_hz: float) -> np.ndarray:
    return np.clip(8 * _generate_modulation(rng, times, rate_hz), 0, 1)


def _synthesize_chime(rng: Generator, times: np.ndarray) -> np.ndarray:
    pitch_hz = np.full_like(times, rng.uniform(1200, 1800))
    return _generate_tone(pitch_hz, 2) * _generate_decays(rng, times, 1.2, 0.06)


def _synthesize_horn(rng: Generator, times: np.ndarray) -> np.ndarray:
    pitch_hz = np.full_like(times, rng.uniform(180, 320))
    return _generate_tone(pitch_hz, 8) * _generate_gate(rng, times, 0.8)


def _synthesize_siren(rng: Generator, times: np.ndarray) -> np.ndarray:
    pitch_hz = rng.uniform(600, 900) * (1 + 0.3 * _generate_modulation(rng, times, 0.6))
    return _generate_tone(pitch_hz, 4)


def _synthesize_whistle(rng: Generator, times: np.ndarray) -> np.ndarray:
    pitch_hz = rng.uniform(2500, 4000) * (1 + 0.1 * _generate_modulation(rng, times, 7))
    return _generate_tone(pitch_hz, 1) * _generate_gate(rng, times, 1.5)


SOUNDS: dict[str, Callable[[Generator, np.ndarray], np.ndarray]] = {
    "chime": _synthesize_chime,
    "click": lambda rng, times: _generate_noise(rng, times, 2000, 8000) * _generate_decays(rng, times, 0.3, 0.004),
    "hiss": lambda rng, times: _generate_noise(rng, times, 4500, 8500),
    "horn": _synthesize_horn,
    "knock": lambda rng, times: _generate_noise(rng, times, 150, 900) * _generate_decays(rng, times, 0.6, 0.02),
    "rumble": lambda rng, times: _generate_noise(rng, times, 40, 220),
    "siren": _synthesize_siren,
    "surf": lambda rng, times: _generate_noise(rng, times, 500, 2500) * (1.3 + _generate_modulation(rng, times, 0.3)),
    "whistle": _synthesize_whistle,
}


def simulate_stem(label: str, index: int) -> np.ndarray:
    """Synthesize 3 to 6 s of one class. The same `label` and `index` always give the same samples."""
    rng = np.random.default_rng([index, *label.encode()])
    sample_count = int(rng.uniform(3, 6) * SAMPLE_RATE)
    return SOUNDS[label](rng, np.arange(sample_count) / SAMPLE_RATE)
