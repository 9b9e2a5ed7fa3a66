"""Simulated training audio for the shipped detector: song of no particular species, machinery and cage sounds."""

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import fft, signal

from earmark.birds.features import SAMPLE_RATE
from earmark.birds.recordings import Recording

SYLLABLE_LENGTHS_S = {"i": 0.04, "a": 0.07, "b": 0.1, "c": 0.14, "d": 0.2}
MOTIFS = ("abcd", "abbc", "acd")
NOISE_SLOPES = {"white": 0, "pink": -0.5, "brown": -1}  # exponent of the amplitude spectrum


def simulate_song(rng: Generator, duration_s: float) -> Recording:
    """Simulate phrases of repeated or varied syllables: whistles, sweeps, harmonic stacks and trills."""
    audio = np.zeros(round(duration_s * SAMPLE_RATE), np.float32)
    events = []
    start = round(rng.uniform(0, 0.5) * SAMPLE_RATE)
    while start < len(audio):
        for syllable, gap_s in _generate_phrase(rng):
            if start + len(syllable) <= len(audio):
                audio[start : start + len(syllable)] = syllable
                events.append((start / SAMPLE_RATE, (start + len(syllable)) / SAMPLE_RATE))
            start += len(syllable) + round(gap_s * SAMPLE_RATE)
        start += round(rng.choice([0, 0, rng.uniform(0.2, 1.5)]) * SAMPLE_RATE)
    audio += _draw_log_uniform(rng, 3e-4, 1e-2) * rng.standard_normal(len(audio), np.float32)
    table = pd.DataFrame(events, columns=["onset_s", "offset_s"], dtype=float)
    return Recording("simulated song", audio, events=table)


def simulate_bird(name: str, duration_s: float, *, label_delay_s: float = 0) -> Recording:
    """Simulate bouts of one bird, which varies the five syllables of `MOTIFS`. The name is the recording's seed.

    Each label ends `label_delay_s` after its sound, as in a laboratory that includes the reverberation.
    """
    repertoire_rng = np.random.default_rng(4)
    repertoire = {
        label: _synthesize_syllable(repertoire_rng, length_s) for label, length_s in SYLLABLE_LENGTHS_S.items()
    }
    rng = np.random.default_rng(list(name.encode()))
    audio = 0.01 * rng.standard_normal(round(duration_s * SAMPLE_RATE), np.float32)
    events = []
    onset_s = rng.uniform(0.2, 0.6)
    while onset_s + 4 < duration_s:
        for label in "i" * rng.integers(1, 4) + "".join(rng.choice(MOTIFS, rng.integers(2, 4))):
            syllable = signal.resample(repertoire[label], round(len(repertoire[label]) * rng.lognormal(0, 0.03)))
            audio[round(onset_s * SAMPLE_RATE) :][: len(syllable)] += rng.lognormal(-1, 0.2) * syllable / syllable.std()
            offset_s = onset_s + len(syllable) / SAMPLE_RATE
            events.append((onset_s, offset_s + label_delay_s, label))
            onset_s = offset_s + rng.uniform(0.03, 0.06)
        onset_s += rng.uniform(1, 3)
    return Recording(name, audio, events=pd.DataFrame(events, columns=["onset_s", "offset_s", "label"]))


def simulate_steady_calls(rng: Generator, duration_s: float) -> Recording:
    """Simulate tones of up to 2.5 s and harmonic stacks of up to 0.5 s, at constant level, flat or gliding in pitch."""
    audio = _draw_log_uniform(rng, 1e-3, 0.1) * rng.standard_normal(round(duration_s * SAMPLE_RATE), np.float32)
    events = []
    onset_s = rng.uniform(0, 1)
    while onset_s + 0.5 < duration_s:
        is_tone = rng.random() < 0.35
        size = round(
            _draw_log_uniform(rng, 0.04, min(2.5, duration_s - onset_s - 0.01) if is_tone else 0.5) * SAMPLE_RATE
        )
        start_hz = _draw_log_uniform(rng, 1200, 7000) if is_tone else _draw_log_uniform(rng, 450, 1400)
        pitch_hz = start_hz * np.linspace(1, 1 + rng.choice([0, rng.uniform(-0.35, 0.45)]), size)
        amplitudes = np.arange(1.0, 2 if is_tone else rng.integers(4, 13)) ** -rng.uniform(0, 1.2)
        call = _sum_harmonics(pitch_hz, amplitudes) * signal.windows.tukey(size, rng.random() ** 2)
        audio[round(onset_s * SAMPLE_RATE) :][:size] += call / call.std() * 10 ** -rng.uniform(0, 0.5)
        events.append((onset_s, onset_s + size / SAMPLE_RATE))
        onset_s += size / SAMPLE_RATE + _draw_log_uniform(rng, 0.1, 2.5)
    table = pd.DataFrame(events, columns=["onset_s", "offset_s"], dtype=float)
    return Recording("simulated calls", audio, events=table)


def simulate_machinery(rng: Generator, duration_s: float) -> np.ndarray:
    """Simulate a sum of motors, hammering, modulated noise and isolated impacts, over steady noise."""
    time_s = np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    audio = _draw_log_uniform(rng, 3e-3, 1.5) * generate_noise(rng, len(time_s), rng.uniform(-1.5, 0))
    sources = [_simulate_motor, _simulate_hammering, _simulate_modulated_noise, _simulate_impacts]
    for index in rng.choice(len(sources), rng.choice([1, 1, 2, 3]), p=[0.3, 0.2, 0.3, 0.2]):
        sound = sources[index](rng, time_s)
        audio += _draw_log_uniform(rng, 0.1, 1) * sound / (sound.std() + 1e-9)
    return audio.astype(np.float32)


def generate_noise(rng: Generator, sample_count: int, slope: float) -> np.ndarray:
    """Generate Gaussian noise of unit variance whose amplitude spectrum is `frequency ** slope` above 20 Hz."""
    frequencies = fft.rfftfreq(sample_count, 1 / SAMPLE_RATE).clip(20).astype(np.float32)
    noise = fft.irfft(fft.rfft(rng.standard_normal(sample_count, np.float32)) * frequencies**slope, sample_count)
    return noise / noise.std()


def _generate_phrase(rng: Generator) -> list[tuple[np.ndarray, float]]:
    """Return syllables, each with the gap after it in seconds."""
    if rng.random() < 0.5:
        return [
            (_synthesize_syllable(rng, _draw_log_uniform(rng, 0.03, 0.4)), _draw_log_uniform(rng, 0.01, 0.2))
            for _ in range(rng.integers(1, 7))
        ]
    length_s = _draw_log_uniform(rng, 0.008, 0.25)
    gap_s = _draw_log_uniform(rng, 0.005, 0.04) + 0.15 * length_s
    syllable = _synthesize_syllable(rng, length_s)
    repeat_count = 2 + int(rng.uniform(0.3, 1) / (length_s + gap_s))
    return [(syllable * rng.lognormal(0, 0.15), gap_s * rng.lognormal(0, 0.08)) for _ in range(repeat_count)]


def _synthesize_syllable(rng: Generator, length_s: float) -> np.ndarray:
    """Join up to three notes, and fade them in and out."""
    note_count = rng.integers(1, 4) if length_s > 0.06 else 1
    sizes = (0.5 / note_count + 0.5 * rng.dirichlet(np.ones(note_count))) * length_s * SAMPLE_RATE
    syllable = np.concatenate([_synthesize_note(rng, int(size)) for size in sizes])
    position = np.linspace(0, 1, len(syllable))
    attack = np.minimum(position * length_s / _draw_log_uniform(rng, 0.001, 0.012), 1)
    release = np.minimum((1 - position) * length_s / _draw_log_uniform(rng, 0.001, 0.015), 1)
    syllable *= attack * release * np.exp(0.5 * _draw_curve(rng, len(syllable), 4))
    return syllable / syllable.std() * 10 ** (-1.2 * rng.random() ** 1.5)


def _synthesize_note(rng: Generator, size: int) -> np.ndarray:
    time_s = np.arange(size) / SAMPLE_RATE
    is_whistle = rng.random() < 0.55
    log_pitch = rng.uniform(0.02, 0.25) * _draw_curve(rng, size, int(rng.integers(2, 5)))
    if rng.random() < 0.25:  # vibrato
        log_pitch += rng.uniform(0, 0.12) * np.sin(2 * np.pi * rng.uniform(20, 150) * time_s)
    if rng.random() < 0.3:  # the jitter of a rough or juvenile voice
        log_pitch += rng.uniform(0, 0.12) * _draw_curve(rng, size, 2 + size // 60)
    if is_whistle:
        pitch_hz = _draw_log_uniform(rng, 1400, 7000) * np.exp(log_pitch)
        amplitudes = _draw_log_uniform(rng, 0.01, 0.5) ** np.arange(4)
    else:
        base_hz = _draw_log_uniform(rng, 400, 1500)
        pitch_hz = base_hz * np.exp(0.6 * log_pitch)
        octaves = np.log2(np.arange(base_hz, 10_000, base_hz) / _draw_log_uniform(rng, 900, 5000))
        amplitudes = np.exp(-np.abs(octaves) * rng.uniform(0.5, 2.5) + rng.normal(0, 0.4, len(octaves)))
    note = _sum_harmonics(pitch_hz, amplitudes)
    return note / (note.std() + 1e-3) * rng.lognormal(0, 0.4)


def _simulate_motor(rng: Generator, time_s: np.ndarray) -> np.ndarray:
    """Simulate an engine or a drill: harmonics that drift slowly and last longer than any syllable."""
    activity = _draw_activity(rng, time_s)
    log_pitch = _draw_log_uniform(rng, 0.002, 0.2) * _draw_curve(rng, len(time_s), int(rng.integers(3, 14)))
    pitch_hz = _draw_log_uniform(rng, 40, 3000) * np.exp(log_pitch) * (1 + rng.uniform(0, 0.6) * (activity - 1))
    tone = _sum_harmonics(pitch_hz, rng.lognormal(0, 1.2, 24) / np.arange(1, 25) ** rng.uniform(0, 1))
    roughness = np.exp(rng.uniform(0, 0.7) * _draw_curve(rng, len(time_s), int(_draw_log_uniform(rng, 8, 300))))
    noise = _draw_log_uniform(rng, 0.03, 1.5) * tone.std() * _draw_resonant_noise(rng, len(time_s))
    return (tone + noise) * roughness * activity


def _simulate_hammering(rng: Generator, time_s: np.ndarray) -> np.ndarray:
    rate_hz = _draw_log_uniform(rng, 3, 60)
    phase = (rate_hz * time_s + rng.uniform(0, 0.5) * _draw_curve(rng, len(time_s), 20)) % 1
    envelope = np.exp(-phase / rate_hz / _draw_log_uniform(rng, 0.002, 0.05))
    return envelope * _draw_resonant_noise(rng, len(time_s)) * _draw_activity(rng, time_s)


def _simulate_modulated_noise(rng: Generator, time_s: np.ndarray) -> np.ndarray:
    log_envelope = _draw_log_uniform(rng, 0.1, 1) * _draw_curve(rng, len(time_s), int(_draw_log_uniform(rng, 4, 80)))
    if rng.random() < 0.6:  # a rotor or a piston
        phase = _draw_log_uniform(rng, 1.5, 30) * time_s + rng.uniform(0, 0.4) * _draw_curve(rng, len(time_s), 12)
        log_envelope = 0.2 * log_envelope + _draw_log_uniform(rng, 0.1, 1.5) * np.sin(2 * np.pi * phase)
    return np.exp(log_envelope) * _draw_resonant_noise(rng, len(time_s)) * _draw_activity(rng, time_s)


def _simulate_impacts(rng: Generator, time_s: np.ndarray) -> np.ndarray:
    """Simulate pecks, hops and clanks: an instant attack and an exponential decay."""
    audio = np.zeros(len(time_s))
    size = SAMPLE_RATE // 2
    for start in rng.integers(len(audio) - size, size=rng.integers(2, 16)):
        decay = np.exp(-time_s[:size] / _draw_log_uniform(rng, 0.001, 0.05))
        audio[start : start + size] += rng.lognormal(0, 1) * decay * _draw_resonant_noise(rng, size)
    return audio


def _draw_activity(rng: Generator, time_s: np.ndarray) -> np.ndarray:
    """Draw a gate between 0 and 1 that is always on, or on for 0.8 s or more at a time."""
    if rng.random() < 0.4:
        return np.ones(len(time_s))
    on_s = rng.uniform(0.8, 3)
    phase_s = (time_s + rng.uniform(0, 4)) % (on_s + rng.uniform(0.1, 2))
    return (np.minimum(phase_s, on_s - phase_s) / _draw_log_uniform(rng, 0.01, 0.3)).clip(0, 1)


def _draw_resonant_noise(rng: Generator, size: int) -> np.ndarray:
    noise = generate_noise(rng, size, rng.uniform(-1, 0.2))
    for _ in range(rng.integers(5)):
        resonator = signal.iirpeak(_draw_log_uniform(rng, 300, 9000), _draw_log_uniform(rng, 3, 100), fs=SAMPLE_RATE)
        resonance = signal.lfilter(*resonator, noise)
        noise = noise + _draw_log_uniform(rng, 0.2, 2) * resonance / resonance.std()
    return noise / noise.std()


def _sum_harmonics(pitch_hz: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
    phase = (2 * np.pi * (np.cumsum(pitch_hz / SAMPLE_RATE) % 1)).astype(np.float32)
    audio = np.zeros(len(phase), np.float32)
    for harmonic, amplitude in enumerate(amplitudes.tolist(), 1):
        audio += amplitude * np.sin(harmonic * phase + harmonic**2) * (pitch_hz < SAMPLE_RATE / 2 / harmonic)
    return audio


def _draw_curve(rng: Generator, size: int, knot_count: int) -> np.ndarray:
    return np.interp(np.linspace(0, knot_count - 1, size), np.arange(knot_count), rng.normal(size=knot_count))


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
