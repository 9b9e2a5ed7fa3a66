"""Audio with known events, for the library's tests, which run without the study package."""

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

from earmark.birds import Recording

SAMPLE_RATE = 24_000
# The start and end of the fundamental in Hz, the number of harmonics, and the duration in seconds.
SYLLABLES = {"a": (650, 600, 9, 0.12), "b": (2500, 4000, 1, 0.07), "c": (1400, 900, 4, 0.09)}


def synthesize_syllable(label, rng):
    start_hz, stop_hz, harmonic_count, duration_s = SYLLABLES[label]
    pitch_hz = rng.uniform(0.97, 1.03) * np.linspace(
        start_hz, stop_hz, round(rng.uniform(0.9, 1.1) * duration_s * SAMPLE_RATE)
    )
    phase = 2 * np.pi * np.cumsum(pitch_hz) / SAMPLE_RATE
    sound = sum(np.sin(harmonic * phase) / harmonic**0.5 for harmonic in range(1, harmonic_count + 1))
    return 0.1 * sound / sound.std() * signal.windows.tukey(len(sound), 0.1)


def synthesize_song(seed, duration_s, *, snr_db=30, gaps_s=(0.04, 0.2)):
    """Return syllables in random order, in white noise, with a clean accelerometer."""
    rng = np.random.default_rng(seed)
    voice = np.zeros(round(duration_s * SAMPLE_RATE))
    rows = []
    start = SAMPLE_RATE // 4
    while start < len(voice) - SAMPLE_RATE // 3:
        label = rng.choice(list(SYLLABLES))
        sound = synthesize_syllable(label, rng)
        voice[start : start + len(sound)] = sound
        rows.append((start / SAMPLE_RATE, (start + len(sound)) / SAMPLE_RATE, str(label)))
        start += len(sound) + round(rng.choice(gaps_s) * SAMPLE_RATE)
    channels = voice + rng.normal(0, [[0.1 * 10 ** (-snr_db / 20)], [0.003]], (2, len(voice)))
    mic, accelerometer = channels.astype(np.float32)
    return Recording(str(seed), mic, accelerometer[None], pd.DataFrame(rows, columns=["onset_s", "offset_s", "label"]))


def write_song(directory, song, *, rate=SAMPLE_RATE, has_labels=True, has_accelerometer=False):
    """Write a song's files, and return the microphone's. Another `rate` changes the speed."""
    directory.mkdir(exist_ok=True)
    soundfile.write(directory / f"{song.name}.wav", song.mic, rate, "FLOAT")
    if has_accelerometer:
        soundfile.write(directory / f"{song.name}_acc.wav", song.accelerometers.T, rate, "FLOAT")
    if has_labels:
        song.change_speed(rate / SAMPLE_RATE).events.to_csv(directory / f"{song.name}.csv", index=False)
    return directory / f"{song.name}.wav"
