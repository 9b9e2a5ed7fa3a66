import numpy as np
import pytest
from scipy import special
from sklearn.metrics import log_loss

from earmark_studies.polyphony.scoring import (
    apply_calibration,
    compute_log_loss,
    compute_reliability,
    fit_calibration,
    recover_logits,
)

rng = np.random.default_rng(0)
LOGITS = rng.normal(0, 2, (6000, 6))
PROBABILITIES = special.softmax(0.5 * LOGITS - 0.3 * np.arange(6), axis=1)
TRUTH = 1 + rng.multinomial(1, PROBABILITIES).argmax(axis=1)


def test_log_loss_is_that_of_scikit_learn():
    assert compute_log_loss(TRUTH, PROBABILITIES) == pytest.approx(log_loss(TRUTH, PROBABILITIES))


def test_fit_recovers_the_scale_and_the_slope_that_generated_the_counts():
    assert fit_calibration(TRUTH, LOGITS) == pytest.approx((0.5, -0.3), abs=0.03)


def test_recovered_logits_take_another_calibration():
    logits = recover_logits(PROBABILITIES, 0.5, -0.3)
    np.testing.assert_allclose(apply_calibration(logits, 1, 0), special.softmax(LOGITS, axis=1), atol=1e-9)


def test_reliability_separates_true_probabilities_from_overconfident_ones():
    calibrated = compute_reliability(TRUTH, PROBABILITIES)
    assert calibrated["size"].sum() == PROBABILITIES.size
    np.testing.assert_allclose(calibrated.frequency, calibrated.probability, atol=0.05)
    top_bin = compute_reliability(TRUTH, special.softmax(LOGITS, axis=1)).iloc[-1]
    assert top_bin.frequency < top_bin.probability - 0.2
