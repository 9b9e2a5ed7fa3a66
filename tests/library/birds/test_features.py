import json

import numpy as np
import pytest
import soundfile
import torch

from earmark.birds import detect
from earmark.birds.features import compute_spectrogram
from earmark.birds.legacy import compute_whitened_power
from earmark.birds.models import DCRNN
from earmark.model_io import save_weights

FRAME_COUNT = 375
AUDIO = np.random.default_rng(0).normal(0, 1e-3, 256 * FRAME_COUNT).astype(np.float32)
AUDIO[24_000:28_800] += 0.1 * np.sin(np.arange(4800) * 0.5)
FEATURES = {
    "spectrogram": compute_spectrogram,
    "whitened power": lambda audio: compute_whitened_power(audio).log1p(),
}


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("gain_db", [-120, -140, -200, 60])
def test_features_do_not_depend_on_gain(name, gain_db):
    compute_features = FEATURES[name]
    torch.testing.assert_close(
        compute_features(AUDIO * 10 ** (gain_db / 20)), compute_features(AUDIO), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("offset", [0, 1e-3, 0.3])
def test_digital_silence_does_not_change_the_features_of_the_sound(name, offset):
    compute_features = FEATURES[name]
    padded = np.pad(AUDIO, 2 * len(AUDIO)) + np.float32(offset)
    features = compute_features(padded)[:, 2 * FRAME_COUNT : 3 * FRAME_COUNT]
    assert (features - compute_features(AUDIO))[2:].abs().mean() < 0.03


@pytest.mark.parametrize("name", FEATURES)
def test_features_of_digital_silence_are_zero(name):
    assert not FEATURES[name](np.zeros(2560, np.float32)).any()


def test_dcrnn_finds_no_event_in_digital_silence(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "study": "birds"}))
    # At this threshold, an untrained network marks every frame that it is given.
    save_weights(DCRNN(), tmp_path / "DCRNN-fold1.safetensors", features="spectrogram", threshold=0.01)
    soundfile.write(tmp_path / "padded.wav", np.pad(AUDIO, (0, 5 * 24_000)), 24_000, "FLOAT")
    events = detect(tmp_path / "padded.wav", run=tmp_path)
    np.testing.assert_allclose(events[["onset_s", "offset_s"]], [[0, 4]], atol=0.03)


@pytest.mark.parametrize("frame_count", [1, 2, 101, 374])
def test_each_band_of_a_spectrogram_has_a_median_of_zero(frame_count):
    noise = np.random.default_rng(frame_count).standard_normal(256 * frame_count, np.float32)
    assert compute_spectrogram(noise).median(dim=1).values.abs().quantile(0.9) == 0


def test_band_limit_zeroes_only_the_bands_above_it():
    limited = compute_spectrogram(AUDIO, max_hz=7750)
    assert torch.equal(limited[:166], compute_spectrogram(AUDIO)[:166])
    assert not limited[166:].any()
