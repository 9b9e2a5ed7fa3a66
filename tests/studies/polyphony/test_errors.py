import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, balanced_accuracy_score

from earmark_studies.polyphony import errors, scoring

ANSWERS = pd.DataFrame({"item": [0, 0, 1, 1, 2], "truth": [1, 1, 2, 2, 3], "estimate": [1, 2, 5, 1, 3]})
ACTIVE = pd.DataFrame([[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]], columns=list("abcd")).astype(bool)


def test_equation_4():
    assert errors.compute_file_errors(ANSWERS).error.tolist() == [(0 + 1) / 2, (3 + 1) / 2, 0]


def test_equation_5_and_the_mean():
    result = errors.compute_class_errors(ANSWERS, ACTIVE)
    assert result.eq5.tolist() == [(0.5 + 2 + 0) / 4, (2 + 0) / 4, 0, 0]
    assert result["mean"].tolist() == pytest.approx([2.5 / 3, 1, 0, np.nan], nan_ok=True)


def test_the_summary():
    result = errors.summarize_answers(ANSWERS)
    assert result[["accuracy", "mean error", "share of errors off by one"]].tolist() == [0.5, 0.6, 0.67]


def test_the_anova_is_between_sparse_and_noisy_classes():
    category = pd.Series(["harmonic", "transient", "noisy", "noisy"])
    assert errors.compare_sparse_with_noisy(pd.Series([1, 3, 5, 7]), category)["F"] == pytest.approx(16 / (4 / 2))
    assert "too few" in errors.compare_sparse_with_noisy(pd.Series([1, 3, 5]), category)["note"]


def test_counts():
    assert scoring.count_explicitly(np.eye(6)[[0, 5]]).tolist() == [1, 6]
    assert scoring.count_implicitly([[0.5] * 7, [0.6] * 7]).tolist() == [0, 7]


def test_a_count_out_of_range_is_wrong_and_shown():
    answers = pd.DataFrame({"item": range(4), "truth": [1, 1, 1, 6], "estimate": [0, 1, 1, 7]})
    assert scoring.compute_balanced_accuracy(answers.truth, answers.estimate) == pytest.approx((2 / 3 + 0) / 2)
    assert errors.compute_confusion_matrix(answers).loc[[1, 6], [0, 7]].to_numpy().tolist() == [[1, 0], [0, 1]]


def test_resampled_accuracy_has_the_binomial_deviation():
    truth, estimate = np.random.default_rng(0).integers(1, 7, (2, 3000))
    accuracy = balanced_accuracy_score(truth, estimate)
    resampled = scoring.compute_weighted_accuracy(truth, estimate, scoring.draw_item_weights(truth, 500))
    assert [scoring.compute_balanced_accuracy(truth, estimate), resampled[0]] == pytest.approx([accuracy] * 2)
    assert resampled.std() == pytest.approx((accuracy * (1 - accuracy) / 3000) ** 0.5, rel=0.1)


def test_weighted_average_precision_is_that_of_scikit_learn():
    rng = np.random.default_rng(1)
    active = rng.random(60) < 0.4
    scores = (0.3 * active + rng.random(60)).round(1)  # with ties
    weights = scoring.draw_item_weights(np.zeros(60), 5)
    expected = [average_precision_score(active, scores, sample_weight=row) for row in weights]
    assert scoring.compute_weighted_average_precision(active, scores, weights) == pytest.approx(expected)


def test_thresholds_separate_what_can_be_separated():
    active = np.array([[1, 0], [1, 1], [0, 1]], bool)
    scores = np.array([[0.2, 0.6], [0.3, 0.9], [0.1, 0.7]])
    assert np.array_equal(scores > scoring.select_class_thresholds(active, scores), active)
    assert 0.1 <= scoring.select_counting_threshold([1, 2], [[0.3, 0.1], [0.3, 0.2]]) < 0.2
