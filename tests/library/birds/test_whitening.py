import numpy as np
import pytest
import torch
from scipy import signal

from earmark.birds.legacy import DilatedDetector, compute_whitened_power

NOISE = np.random.default_rng(0).normal(size=240_000)


def test_the_floor_is_found_in_any_colour_under_song_and_beside_silence():
    audio = 1e-3 * signal.lfilter([1], [1, -0.95], NOISE)
    audio[72_000:] *= 30
    floor = compute_whitened_power(np.pad(audio, (0, 10**6)))[:, :280].mean(dim=1)
    assert floor.mean() == pytest.approx(1, abs=0.1) and floor.std() < 0.1


def test_chunks_give_the_logits_of_the_whole():
    torch.manual_seed(0)
    model = DilatedDetector().eval()
    power = compute_whitened_power(np.tile(NOISE, 7))
    torch.testing.assert_close(model.predict_logits(power), model(power)[0], atol=1e-4, rtol=0)
