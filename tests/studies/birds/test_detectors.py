import numpy as np
import pytest

from earmark.birds import Recording
from earmark.birds.features import SAMPLE_RATE
from earmark_studies.birds.data.corpora import limit_band
from earmark_studies.birds.dcca.detectors import select_threshold


@pytest.mark.parametrize(("call_count", "expected"), [(2, 0.5), (200, 0.25)])
def test_threshold_moves_from_the_default_only_with_enough_calls(call_count, expected):
    # A threshold under 0.28 gives an F1 of 0.89, and one above it 0.75.
    vocal = np.tile([1, 1, 1, 1, 1, 0, 0, 0], call_count).astype(bool)
    probability = np.tile([0.9, 0.9, 0.9, 0.28, 0, 0, 0, 0], call_count)
    assert select_threshold(vocal, probability) == expected


def test_band_limit_removes_only_the_higher_tone():
    low, high = (np.sin(2 * np.pi * hz * np.arange(SAMPLE_RATE) / SAMPLE_RATE)[None] for hz in (7000, 8000))
    np.testing.assert_allclose(limit_band(Recording("tones", (low + high)[0]), 7750).mic, low[0], atol=1e-9)
