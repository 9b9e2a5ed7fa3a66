import numpy as np
import pytest
import torch
from scipy import signal

from earmark.birds import models
from earmark.birds.levels import LEVEL_BAND_HZ, WINDOW_SIZE, compute_levels
from earmark.birds.models import SyllableDetector

NOISE = np.random.default_rng(0).normal(size=256 * 900)
WHITE_NOISE_POWER = 0.375 * WINDOW_SIZE  # the sum of a squared Hann window


def test_noise_floor_is_found_in_any_colour_under_song_and_beside_silence():
    audio = 1e-3 * signal.lfilter([1], [1, -0.9], NOISE)
    audio[60_000:] *= 30
    _, response = signal.freqz([1], [1, -0.9], LEVEL_BAND_HZ, fs=24_000)
    expected = 1e-6 * WHITE_NOISE_POWER * abs(response) ** 2
    ratio = compute_levels(np.pad(audio, (0, 10**6))).noise_floor.flatten().numpy() / expected
    assert ratio.mean() == pytest.approx(1, abs=0.12)
    assert ratio.std() < 0.1


def test_loud_level_follows_the_song_and_ignores_a_brief_bang():
    audio = NOISE.copy()
    audio[:24_000] *= 100
    audio[100_000:100_500] *= 10_000
    assert compute_levels(audio).loud_level.item() == pytest.approx(100**2 * WHITE_NOISE_POWER, rel=0.3)


def test_each_recording_of_a_batch_has_its_own_levels():
    batch = np.stack([NOISE, np.r_[1e-4 * NOISE[:100_000], np.zeros(len(NOISE) - 100_000)], 0 * NOISE])
    for index, audio in enumerate(batch):
        for batched, single in zip(compute_levels(batch), compute_levels(audio), strict=True):
            torch.testing.assert_close(batched[index], single[0], atol=0, rtol=1e-3)


def test_chunks_give_the_logits_of_the_whole(monkeypatch):
    torch.manual_seed(0)
    model = SyllableDetector().eval()
    levels = compute_levels(NOISE * np.repeat(np.exp(NOISE[:900]), 256))
    monkeypatch.setattr(models, "CHUNK_FRAMES", 250)
    torch.testing.assert_close(model.predict_logits(levels, slice(130, 2000)), model(levels)[0, 4 * 130 :])
