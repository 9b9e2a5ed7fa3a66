import librosa
import numpy as np
import pytest

from earmark.polyphony.features import build_mel_filters


@pytest.mark.slow
def test_mel_filters_equal_librosas():
    expected = librosa.filters.mel(sr=22_050, n_fft=1024, n_mels=128)
    np.testing.assert_allclose(build_mel_filters(), expected, rtol=1e-6, atol=1e-12, strict=True)
