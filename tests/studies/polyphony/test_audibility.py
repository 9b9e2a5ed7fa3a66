import numpy as np
import pytest

from earmark.polyphony.features import SAMPLE_RATE, SAMPLES
from earmark_studies.polyphony.data.mixing import Mixture, Stem, StemPlacement
from earmark_studies.polyphony.errors import compute_ceiling, measure_margins


def place_stem(samples, gain_db):
    return StemPlacement(Stem("x", "x", "x", lambda: samples), True, gain_db, 0)


def test_margins_of_one_sound_at_two_gains_are_their_difference():
    noise = np.random.default_rng(0).normal(size=SAMPLES)
    margins = measure_margins([Mixture((place_stem(noise, 0), place_stem(noise, -12)))])
    np.testing.assert_allclose(margins, [[12] * 3, [-12] * 3], atol=0.1)


def test_a_faint_tone_in_another_band_is_audible():
    low, high = (np.sin(2 * np.pi * hz * np.arange(SAMPLES) / SAMPLE_RATE) for hz in (300, 5000))
    assert (measure_margins([Mixture((place_stem(low, 0), place_stem(high, -20)))])["16"] > 30).all()


@pytest.mark.parametrize(("max_audible", "expected"), [(6, 1), (3, 0.5), (1, 1 / 6)])
def test_ceiling_counts_the_polyphonies_that_are_distinguishable(max_audible, expected):
    truth = np.repeat(np.arange(1, 7), [1, 2, 3, 4, 5, 6])
    assert compute_ceiling(truth, truth.clip(max=max_audible)) == pytest.approx(expected)
