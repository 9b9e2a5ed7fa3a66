"""A simulated cage: two finches' calls and song, wing flaps, radio noise, a poor microphone and two accelerometers.

Levels are set so that `compute_cage_statistics` comes close to its values on the unlabelled TwoRadioBirds clips.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from scipy import fft, signal
from torch import Tensor

from earmark.birds.features import BAND_HZ, HOP, MIN_POWER, SAMPLE_RATE, compute_stft
from earmark.birds.recordings import Recording
from earmark.tensor_ops import compute_power

VOCAL_FRACTION = 0.08
# The real microphone's noise floor: dB, relative to its lowest point, at some frequencies in Hz.
MIC_FLOOR = {100: 20, 250: 15, 500: 11, 1000: 7, 2000: 2, 4000: 0, 6000: 1, 8000: 3, 10_000: 4, 12_000: -4}
# Mean and deviation of a sound's level, in dB over white noise at the level of the sensor's floor.
CALL_MIC_DB, CALL_ACC_DB = (-4, 8), (12, 10)
FLAP_MIC_DB, FLAP_ACC_DB = (11, 6), (31, 8)
FLAPS_PER_S, RADIO_BURSTS_PER_S = 0.12, 0.06


def simulate_cage(
    name: str,
    duration_s: float,
    *,
    vocal_fraction: float = VOCAL_FRACTION,
    mic_gain_db: float = 0,
    wing_flaps: bool = True,
) -> Recording:
    """A recording in which the birds vocalize for about `vocal_fraction` of the time. The name is its seed.

    `mic_gain_db` lifts the calls over the microphone's noise, as a better microphone would. Without `wing_flaps`,
    the calls and the noise are the same.
    """
    if not 0 < vocal_fraction <= 0.4:
        raise ValueError(f"vocal_fraction must be over 0 and at most 0.4, not {vocal_fraction}")
    rng = np.random.default_rng([1, *name.encode()])
    size = round(duration_s * SAMPLE_RATE)
    floor_db = np.interp(fft.rfftfreq(size, 1 / SAMPLE_RATE), list(MIC_FLOOR), list(MIC_FLOOR.values()))
    mic = fft.irfft(fft.rfft(rng.standard_normal(size, np.float32)) * np.float32(10) ** (floor_db / 20), size)
    accelerometers = rng.standard_normal((2, size), np.float32)
    events = []
    for onset_s, length_s, bird in _generate_syllables(rng, duration_s, vocal_fraction):
        voice = _synthesize_voice(rng, length_s)
        # Skin contact decides how much of the voice reaches the accelerometer (Sec. 2).
        contact = signal.butter(4, rng.uniform(1000, 7000 if bird else 2500), fs=SAMPLE_RATE, output="sos")
        _add_sound(mic, onset_s, np.diff(voice, prepend=0), rng.normal(*CALL_MIC_DB) + mic_gain_db)
        _add_sound(accelerometers[bird], onset_s, signal.sosfilt(contact, voice), rng.normal(*CALL_ACC_DB))
        events.append((onset_s, onset_s + length_s))
    for onset_s in rng.uniform(0, duration_s, rng.poisson(FLAPS_PER_S * duration_s)):
        t = np.arange(int(rng.uniform(0.1, 0.5) * SAMPLE_RATE)) / SAMPLE_RATE
        beats = np.sin(np.pi * rng.uniform(20, 30) * t) ** 2
        gain_db = 0 if wing_flaps else -np.inf  # the random draws are the same either way
        _add_sound(mic, onset_s, beats * rng.normal(size=len(t)), rng.normal(*FLAP_MIC_DB) + gain_db)
        accelerometer = accelerometers[rng.integers(2)]
        _add_sound(accelerometer, onset_s, beats * rng.normal(size=len(t)), rng.normal(*FLAP_ACC_DB) + gain_db)
    for onset_s in rng.uniform(0, duration_s, rng.poisson(RADIO_BURSTS_PER_S * duration_s)):
        hiss = np.diff(rng.normal(size=int(rng.uniform(0.1, 1) * SAMPLE_RATE)))
        _add_sound(accelerometers[rng.integers(2)], onset_s, hiss, rng.normal(8, 4))
    table = pd.DataFrame(events, columns=["onset_s", "offset_s"], dtype=float)
    return Recording(name, (1e-3 * mic).astype(np.float32), 1e-3 * accelerometers, table)


def find_flap_frames(name: str, duration_s: float, vocal_fraction: float = VOCAL_FRACTION) -> Tensor:
    """Return a mask of the frames in which a simulated recording has a wing flap."""
    with_flaps = simulate_cage(name, duration_s, vocal_fraction=vocal_fraction).mic
    without_flaps = simulate_cage(name, duration_s, vocal_fraction=vocal_fraction, wing_flaps=False).mic
    return torch.from_numpy((with_flaps != without_flaps).reshape(-1, HOP).any(axis=1))


def _generate_syllables(rng: Generator, duration_s: float, vocal_fraction: float) -> Iterator[tuple[float, float, int]]:
    """Onset, length and bird of each syllable. Calls come in exchanges, and only the male, bird 0, sings."""
    time_s = 0.0
    while True:
        is_song = rng.random() < 0.1
        lengths = rng.lognormal(np.log(0.08), 0.4, rng.integers(4, 9) if is_song else rng.geometric(0.5))
        gaps = rng.uniform(*((0.02, 0.05) if is_song else (0.05, 0.2)), len(lengths))
        time_s += rng.exponential(max(lengths.sum() * (1 / vocal_fraction - 1) - gaps.sum(), 0))
        for length_s, gap_s in zip(lengths, gaps, strict=True):
            if time_s + length_s > duration_s:
                return
            yield time_s, length_s, 0 if is_song else int(rng.integers(2))
            time_s += length_s + gap_s


def _synthesize_voice(rng: Generator, length_s: float) -> np.ndarray:
    """A harmonic stack whose pitch glides and arches."""
    u = np.linspace(0, 1, int(length_s * SAMPLE_RATE))
    pitch = rng.uniform(500, 750) * (1 + rng.uniform(-0.25, 0.1) * u + rng.uniform(0, 0.15) * np.sin(np.pi * u))
    harmonics = np.arange(1, 11)[:, None]
    stack = np.sin(harmonics * 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE) / harmonics
    return stack.sum(axis=0) * signal.windows.tukey(len(u), 0.25)


def _add_sound(channel: np.ndarray, onset_s: float, sound: np.ndarray, level_db: float) -> None:
    target = channel[int(onset_s * SAMPLE_RATE) :][: len(sound)]
    target += (sound * 10 ** (level_db / 20) / sound.std())[: len(target)]


def compute_cage_statistics(mic_db: np.ndarray, acc_db: np.ndarray) -> pd.Series:
    """What can be measured without labels on `(clips, 257, frames)` spectrograms in dB."""

    def compute_excess_db(db: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
        power = (10 ** (db[:, (low_hz <= BAND_HZ) & (high_hz > BAND_HZ)] / 10)).mean(axis=1)
        return 10 * np.log10(power / np.median(power, axis=1, keepdims=True))

    low = compute_excess_db(acc_db, 500, 1500)
    high = compute_excess_db(acc_db, 5000, 10_000)
    mic = compute_excess_db(mic_db, 1000, 6000)
    calls = (low > 10) & (low > high + 6)
    movement = high > 10
    return pd.Series(
        {
            "call-like frames (%)": 100 * calls.mean(),
            "accelerometer over its floor in them (median dB)": np.median(low[calls]),
            "microphone over its floor in them (median dB)": np.median(mic[calls]),
            "broadband frames (%)": 100 * movement.mean(),
            "accelerometer over its floor in those (median dB)": np.median(high[movement]),
            "microphone over its floor in those (median dB)": np.median(mic[movement]),
        }
    )


def compute_decibels(audio: np.ndarray) -> Tensor:
    """Compute the power spectrogram in dB."""
    return 10 * compute_power(compute_stft(audio)).clamp_min(MIN_POWER).log10()
