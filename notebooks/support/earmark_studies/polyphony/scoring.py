"""Counting and its scores (Secs. 2 and 6). The truth argument precedes the estimate."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, special, stats
from sklearn import metrics

from earmark.polyphony.features import POLYPHONIES

PAPER_THRESHOLD = 0.5
CANDIDATE_THRESHOLDS = np.r_[np.arange(1, 10) / 1000, np.arange(1, 100) / 100]

MIN_PROBABILITY = 5e-6  # runs store five decimals
BIN_EDGES = [0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.6, 0.8, 1]


def count_explicitly(probabilities: ArrayLike) -> np.ndarray:
    """Eq. 1: return the most probable polyphony of `(item_count, 6)` probabilities."""
    return np.argmax(probabilities, axis=1) + 1


def count_implicitly(scores: ArrayLike, threshold: ArrayLike = PAPER_THRESHOLD) -> np.ndarray:
    """Eq. 3: count the `(item_count, class_count)` scores over a threshold, or over one for each class.

    The count can be 0 or over 6.
    """
    return np.greater(np.asarray(scores), threshold).sum(axis=1)


def compute_balanced_accuracy(truth: ArrayLike, estimate: ArrayLike) -> float:
    """Compute the mean recall over the true polyphonies. An estimate outside them is wrong."""
    return float(metrics.recall_score(truth, estimate, labels=np.unique(truth), average="macro"))


def compute_map(active: ArrayLike, scores: ArrayLike) -> float:
    """Compute the tagging mAP of `(item_count, class_count)` scores."""
    return float(metrics.average_precision_score(active, scores))


def select_counting_threshold(truth: ArrayLike, scores: ArrayLike) -> float:
    """Return the single threshold with the best counting accuracy on these validation items."""
    accuracies = [compute_balanced_accuracy(truth, count_implicitly(scores, value)) for value in CANDIDATE_THRESHOLDS]
    return float(CANDIDATE_THRESHOLDS[np.argmax(accuracies)])


def select_class_thresholds(active: ArrayLike, scores: ArrayLike) -> np.ndarray:
    """Return each class's threshold with the best tagging F1 on these items (Sec. 6)."""
    thresholds = []
    for class_active, class_scores in zip(np.asarray(active).T, np.asarray(scores, float).T, strict=True):
        precision, recall, candidates = metrics.precision_recall_curve(class_active, class_scores)
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        lowest_positive_score = candidates[f1[:-1].argmax()]
        thresholds.append(np.nextafter(lowest_positive_score, -np.inf))  # the comparison is strict
    return np.array(thresholds)


def draw_item_weights(strata: ArrayLike, resample_count: int) -> np.ndarray:
    """Return a row of ones, then how often each item is drawn in each bootstrap resample within its stratum."""
    strata = np.asarray(strata)
    rng = np.random.default_rng(0)
    weights = np.ones((1 + resample_count, len(strata)))
    for stratum in np.unique(strata):
        item_count = np.sum(strata == stratum)
        weights[1:, strata == stratum] = rng.multinomial(item_count, [1 / item_count] * item_count, resample_count)
    return weights


def compute_weighted_accuracy(truth: np.ndarray, estimate: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the balanced accuracy for each row of `draw_item_weights(truth, ...)`."""
    polyphonies, indices, sizes = np.unique(truth, return_inverse=True, return_counts=True)
    return weights @ ((estimate == truth) / sizes[indices]) / len(polyphonies)


def compute_weighted_average_precision(active: ArrayLike, scores: ArrayLike, weights: np.ndarray) -> np.ndarray:
    """Compute scikit-learn's average precision for each row of item `weights`, with one sort for all rows."""
    scores = np.asarray(scores)
    order = np.argsort(-scores)
    last_tied_ranks = stats.rankdata(-scores, "max").astype(int) - 1
    positive_weights = weights * np.asarray(active)
    true_positives = positive_weights[:, order].cumsum(axis=1)[:, last_tied_ranks]
    predicted_positives = weights[:, order].cumsum(axis=1)[:, last_tied_ranks]
    precisions = true_positives / predicted_positives.clip(1)
    return (positive_weights * precisions).sum(axis=1) / positive_weights.sum(axis=1).clip(1)


def apply_calibration(logits: ArrayLike, scale: float, slope: float) -> np.ndarray:
    """Return the probabilities that `YAMNetCounter` gives with this `calibration`."""
    return special.softmax(scale * np.asarray(logits, float) + slope * np.arange(len(POLYPHONIES)), axis=1)


def recover_logits(probabilities: ArrayLike, scale: float, slope: float) -> np.ndarray:
    """Invert `apply_calibration`, up to a constant for each item."""
    return (np.log(np.clip(probabilities, MIN_PROBABILITY, 1)) - slope * np.arange(len(POLYPHONIES))) / scale


def fit_calibration(truth: ArrayLike, logits: ArrayLike) -> tuple[float, float]:
    """Return the scale and the slope with the lowest log loss."""
    result = optimize.minimize(
        lambda x: compute_log_loss(truth, apply_calibration(logits, *x)), [1, 0], bounds=[(0.05, 3), (-2, 2)]
    )
    scale, slope = result.x.round(3).tolist()
    return scale, slope


def compute_log_loss(truth: ArrayLike, probabilities: ArrayLike) -> float:
    """Compute the mean of minus the natural logarithm of the true count's probability. A uniform guess has 1.79."""
    true_probabilities = np.take_along_axis(np.asarray(probabilities), np.asarray(truth)[:, None] - 1, axis=1)
    return float(-np.log(true_probabilities.clip(MIN_PROBABILITY)).mean())


def compute_reliability(truth: ArrayLike, probabilities: ArrayLike) -> pd.DataFrame:
    """Bin the probabilities of all six counts. Return each bin's mean, how often its counts are true, and its size."""
    is_true = np.asarray(truth)[:, None] == np.array(POLYPHONIES)
    pairs = pd.DataFrame({"probability": np.ravel(probabilities), "frequency": is_true.ravel()})
    bins = pairs.groupby(pd.cut(pairs.probability, BIN_EDGES, include_lowest=True), observed=True)
    return bins.mean().assign(size=bins.size()).reset_index(drop=True)
