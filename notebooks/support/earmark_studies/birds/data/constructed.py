"""Real recordings with calls made rare, and optionally with real transient sounds added to both sensors.

A recording is lengthened by inserting its own quiet stretches, so every call stays. The transients, from ESC-10, have
the rate, the durations and the levels relative to a median call that the simulator's wing flaps have.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import soxr
from numpy.random import Generator
from scipy import ndimage, signal

from earmark import datasets
from earmark.birds.events import rasterize_events
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.recordings import Recording
from earmark.io.audio import read_audio
from earmark_studies.birds.data.cage_simulator import CALL_ACC_DB, CALL_MIC_DB, FLAP_ACC_DB, FLAP_MIC_DB, FLAPS_PER_S
from earmark_studies.birds.data.corpora import list_event_samples

ACTIVE_DB = 6  # over a sensor's median frame
MARGIN_FRAMES = 5  # around activity
MIN_QUIET_FRAMES = 20
FADE_SAMPLES = 48  # at each end of a piece, so that a join does not click
SOURCE_RATE = 16_000  # of finch-pairs; a transient must not fill bands that the recordings lack
TRANSIENT_CLASSES = ("tick", "sneeze", "crackling")


def compute_vocal_fraction(recordings: Sequence[Recording]) -> float:
    """Return the fraction of the recordings' frames that are vocal."""
    masks = [rasterize_events(recording.events, len(recording.mic) // HOP) for recording in recordings]
    return float(np.concatenate(masks).mean())


def insert_quiet_stretches(recording: Recording, length_factor: float, rng: Generator) -> Recording:
    """Lengthen a recording by `length_factor`, inserting random quiet stretches of it inside its quiet stretches."""
    audio = np.vstack([recording.mic, recording.accelerometers])
    quiet_bounds = _find_quiet_bounds(recording, audio)
    cuts = quiet_bounds.sum(axis=1) // 2
    inserted_count = max(0, round((length_factor - 1) * audio.shape[1]))
    gap_lengths = rng.multinomial(inserted_count, rng.dirichlet(np.ones(len(cuts))))
    # Each sensor draws its own: stretches that recur in both at once would be a correlation to memorise.
    filler = np.stack([_draw_filler(channel, quiet_bounds, inserted_count, rng) for channel in audio])
    pieces = np.split(audio, cuts, axis=1)
    gaps = np.split(filler, gap_lengths.cumsum(), axis=1)  # the last one is empty
    joined = np.hstack([_fade(part) for pair in zip(pieces, gaps, strict=True) for part in pair])
    delays_s = np.r_[0, gap_lengths.cumsum()] / SAMPLE_RATE
    event_delays_s = delays_s[np.searchsorted(cuts / SAMPLE_RATE, recording.events.onset_s)]
    return Recording(recording.name, joined[0], joined[1:], recording.events.add(event_delays_s, axis=0))


def _find_quiet_bounds(recording: Recording, audio: np.ndarray) -> np.ndarray:
    """Return the start and stop sample of each stretch with no label and no sensor over `ACTIVE_DB`."""
    frame_count = audio.shape[1] // HOP
    power = audio[:, : frame_count * HOP].reshape(len(audio), frame_count, HOP).var(axis=2)
    is_loud = (power > np.median(power, axis=1, keepdims=True) * 10 ** (ACTIVE_DB / 10)).any(axis=0)
    is_active = is_loud | rasterize_events(recording.events, frame_count)
    is_quiet = ~ndimage.binary_dilation(is_active, iterations=MARGIN_FRAMES)
    bounds = np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2)
    return HOP * bounds[bounds[:, 1] - bounds[:, 0] >= MIN_QUIET_FRAMES]


def _draw_filler(channel: np.ndarray, quiet_bounds: np.ndarray, sample_count: int, rng: Generator) -> np.ndarray:
    stretches = [_fade(channel[start:stop]) for start, stop in quiet_bounds]
    repeat_count = sample_count // sum(map(len, stretches)) + 1
    order = rng.permutation(repeat_count * len(stretches)) % len(stretches)
    return np.concatenate([stretches[index] for index in order])[:sample_count]


def _fade(audio: np.ndarray) -> np.ndarray:
    positions = np.arange(audio.shape[-1], dtype=np.float32)
    return audio * np.minimum(1, np.minimum(positions, positions[::-1]) / FADE_SAMPLES)


def load_transients(esc10_folds: Collection[int]) -> list[np.ndarray]:
    """Load half a second from the peak of each clock tick, sneeze and fire crackle in some folds of ESC-10."""
    transients = []
    for path in datasets.fetch("esc10"):
        if path.parent.name.endswith(TRANSIENT_CLASSES) and int(path.name[0]) in esc10_folds:
            audio = soxr.resample(read_audio(path, sample_rate=SOURCE_RATE), SOURCE_RATE, SAMPLE_RATE)
            start = np.clip(np.abs(audio).argmax() - SAMPLE_RATE // 50, 0, len(audio) - SAMPLE_RATE // 2)
            transients.append(audio[start : start + SAMPLE_RATE // 2])
    return transients


def add_transients(
    recording: Recording, transients: Sequence[np.ndarray], level_reference: Recording, rng: Generator
) -> Recording:
    """Add each transient to the microphone and one accelerometer. `level_reference` gives the median call's level."""
    calls = [slice(start, stop) for start, stop in list_event_samples(level_reference) if stop > start]
    mic_call_rms = np.median([level_reference.mic[call].std() for call in calls])
    acc_call_rms = np.median([level_reference.accelerometers[:, call].std(axis=1).max() for call in calls])
    mic = recording.mic.copy()
    accelerometers = recording.accelerometers.copy()
    for _ in range(rng.poisson(FLAPS_PER_S * recording.duration_s)):
        sound = transients[int(rng.integers(len(transients)))][: int(rng.uniform(0.1, 0.5) * SAMPLE_RATE)]
        sound = sound * signal.windows.tukey(len(sound), 0.1)
        start = rng.integers(len(mic) - len(sound))
        samples = slice(start, start + len(sound))
        mic_db = rng.normal(*FLAP_MIC_DB) - CALL_MIC_DB[0]
        acc_db = rng.normal(*FLAP_ACC_DB) - CALL_ACC_DB[0]
        mic[samples] += sound / sound.std() * mic_call_rms * 10 ** (mic_db / 20)
        sensor = rng.integers(len(accelerometers))
        accelerometers[sensor, samples] += sound / sound.std() * acc_call_rms * 10 ** (acc_db / 20)
    return replace(recording, mic=mic, accelerometers=accelerometers)
