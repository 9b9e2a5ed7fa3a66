import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from earmark.birds.events import convert_frames_to_events, rasterize_events
from earmark.birds.features import FRAME_S, compute_spectrogram, compute_stft

NOISE = np.random.default_rng(0).normal(0, 0.1, 96_000).astype(np.float32)


@given(st.lists(st.booleans()))
def test_frames_survive_the_trip_through_events(vocal):
    assert rasterize_events(convert_frames_to_events(vocal), len(vocal)).tolist() == vocal


def test_a_frame_is_vocal_if_its_centre_is_in_an_event():
    events = pd.DataFrame({"onset_s": [0.6, 3.4], "offset_s": [2.4, 3.6]}) * FRAME_S
    assert rasterize_events(events, 5).tolist() == [False, True, False, True, False]


def test_the_spectrogram_is_scipys():
    expected = signal.ShortTimeFFT.from_window("hann", 24_000, 512, 256).stft(NOISE, 0, 375, k_offset=128)
    assert expected.shape == (257, 375)
    np.testing.assert_allclose(compute_stft(NOISE).abs(), np.abs(expected), atol=1e-4)


@pytest.mark.parametrize("gain", [0.01, 5])
def test_neither_the_gain_nor_a_bang_moves_the_input(gain):
    loud = gain * NOISE
    torch.testing.assert_close(compute_spectrogram(loud), compute_spectrogram(NOISE), atol=0.01, rtol=0)
    loud[:256] *= 1000
    assert (compute_spectrogram(loud) - compute_spectrogram(NOISE))[:, 3:].abs().mean() < 0.01
