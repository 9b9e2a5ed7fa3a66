import itertools

import librosa
import numpy as np
import pyloudnorm
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.polyphony.features import SAMPLE_RATE, compute_log_mel
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import SPLITS, Stem
from earmark_studies.polyphony.networks import inputs

STEMS = load_stems("simulated")


def test_log_mel_agrees_with_librosa():
    audio = STEMS["train"][0].audio[:44_100]
    power = librosa.feature.melspectrogram(y=audio, sr=22_050, n_fft=1024, hop_length=441, n_mels=128)
    db = librosa.power_to_db(power, ref=np.max, top_db=80)
    np.testing.assert_allclose(compute_log_mel(audio), (db - db.min()) / -db.min(), atol=1e-3)
    assert compute_log_mel(np.zeros(110_250)).shape == (128, 251) and not compute_log_mel(np.zeros(110_250)).any()


@pytest.mark.parametrize("gain", [1, 1e-5])
def test_a_stem_is_normalized_to_minus_12_lufs(gain):
    stem = Stem("x", "x", "x", lambda: gain * np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE))
    assert pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(stem.audio) == pytest.approx(-12, abs=0.01)


@given(st.integers(0, 1000))
def test_mixtures_follow_the_usm_recipe(seed):
    mixtures = mixing.draw_mixtures(STEMS["test"], per_polyphony=1, seed=seed)
    assert [len(set(mixture.labels)) for mixture in mixtures] == [1, 2, 3, 4, 5, 6]
    for mixture in mixtures:
        foreground = [part.gain_db for part in mixture.parts if part.foreground]
        background = [part.gain_db for part in mixture.parts if not part.foreground]
        assert 1 <= len(foreground) <= 3 and (mixture.polyphony > 1) <= len(background) <= 3
        assert all(-6 <= gain <= 0 for gain in foreground) and all(-20 <= gain <= -8 for gain in background)
        tracks = mixture.render_tracks()
        audio = mixture.render_audio()
        assert np.abs(tracks.sum(axis=0) - audio).max() < 1e-5
        assert np.abs(audio).max() == 1 and tracks.any(axis=1).all()


@pytest.mark.parametrize("dataset", ["simulated", pytest.param("esc10", marks=pytest.mark.needs("esc10"))])
def test_no_test_source_reaches_training(dataset):
    stems = load_stems(dataset)
    mixtures = [mixing.draw_split(stems, split, per_polyphony=200) for split in SPLITS]
    sources = [{part.stem.source for mixture in split for part in mixture.parts} for split in mixtures]
    assert all(sources) and not any(a & b for a, b in itertools.combinations(sources, 2))
    assert mixing.draw_split(stems, "test", per_polyphony=3) == mixtures[2][:18]


def test_cached_spectrograms_equal_those_computed_for_each_batch(monkeypatch):
    mixtures = mixing.draw_split(STEMS, "test", per_polyphony=3)
    indices = torch.tensor([17, 0, 5, 0])
    expected = torch.stack([compute_log_mel(mixtures[index].render_audio()) for index in indices])
    torch.testing.assert_close(inputs.Spectrograms(mixtures, torch.device("cpu"))[indices], expected)
    monkeypatch.setattr(inputs, "CPU_CACHE_BYTES", 0)
    torch.testing.assert_close(inputs.Spectrograms(mixtures, torch.device("cpu"))[indices], expected)
