"""Classification of events into syllable types, by kernel ridge regression on their spectra.

An event's features are its log spectrum stretched to a fixed number of steps, the spectrum just before and after it,
and its log duration. They do not depend on the event's level.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from earmark.birds.events import TIME_COLUMNS
from earmark.birds.levels import LEVEL_BAND_HZ, STEPS_PER_S, Levels, track_levels
from earmark.birds.recordings import Recording

EVENT_STEPS = 12
CONTEXT_STEPS = 4  # on each side
CONTEXT_S = 0.1
CONTEXT_WEIGHT = 0.5
DURATION_WEIGHT = 30
FEATURE_COUNT = (EVENT_STEPS + 2 * CONTEXT_STEPS) * len(LEVEL_BAND_HZ) // 2 + 1
KERNEL_RATE = 0.4  # the kernel's exponent at the mean squared distance between examples
RIDGE = 0.01
LOGIT_SCALE = 10  # of the regression's outputs, which are near 0 or 1
JITTERS_S = (0, 0.003, 0.003)  # the deviation of the boundaries in each copy of an example
MIN_EXAMPLE_COUNT = 3
MAX_EXAMPLE_COUNT = 1200  # of all types together; training time grows with its cube
NOISE_LABEL = ""  # of the detector's false events


class TypeClassifier(nn.Module):
    """Maps the features of events to a logit for each of `labels`, from `example_count` stored examples."""

    architecture = "syllable_types"
    examples: Tensor
    coefficients: Tensor
    kernel_rate: Tensor

    def __init__(self, labels: list[str], example_count: int) -> None:
        super().__init__()
        self.arguments = {"labels": labels, "example_count": example_count}
        self.labels = labels
        self.register_buffer("examples", torch.zeros(example_count, FEATURE_COUNT, dtype=torch.float16))
        self.register_buffer("coefficients", torch.zeros(example_count, len(labels)))
        self.register_buffer("kernel_rate", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(event_count, FEATURE_COUNT)`` features to logits of shape ``(event_count, label_count)``."""
        kernel = (-self.kernel_rate * torch.cdist(features, self.examples.float()).square()).exp()
        return LOGIT_SCALE * kernel @ self.coefficients

    def fit(self, features: Tensor, label_indices: Tensor) -> None:
        """Store the examples, and solve for their coefficients."""
        self.examples.copy_(features)
        squared_distances = torch.cdist(self.examples.float(), self.examples.float()).square()
        self.kernel_rate.copy_(KERNEL_RATE / squared_distances.mean().clamp_min(1e-6))
        kernel = (-self.kernel_rate * squared_distances).exp() + RIDGE * torch.eye(len(features))
        self.coefficients.copy_(torch.linalg.solve(kernel, torch.eye(len(self.labels))[label_indices]))

    def label_events(self, events: pd.DataFrame, probabilities: Tensor) -> pd.DataFrame:
        """Add each event's most probable `label` and its `label_probability`, and drop the events that are noise."""
        highest, indices = probabilities.double().max(dim=1)
        labels = pd.array(np.array(self.labels, object)[indices.numpy()], dtype=str)
        return events.assign(label=labels, label_probability=highest.numpy())[labels != NOISE_LABEL]


def compute_event_features(levels: Levels, times_s: np.ndarray) -> Tensor:
    """Compute the features of one recording's events, whose onsets and offsets are the rows of `times_s`."""
    relative_power = ((levels.power + levels.noise_floor) / levels.loud_level)[0]
    log_spectra = (nn.functional.avg_pool1d(relative_power, 2) + 1e-4).log()
    onsets_s, offsets_s = torch.tensor(times_s).T[..., None]
    durations_s = (offsets_s - onsets_s).clamp_min(1 / STEPS_PER_S)
    context_s = torch.linspace(0, CONTEXT_S, CONTEXT_STEPS + 1)[1:]
    event_edges_s = onsets_s + durations_s * torch.linspace(0, 1, EVENT_STEPS + 1)
    edges_s = torch.cat([onsets_s - context_s.flip(0), event_edges_s, onsets_s + durations_s + context_s], dim=1)
    patches = _average_between(log_spectra, edges_s * STEPS_PER_S)

    before, event, after = patches.split([CONTEXT_STEPS, EVENT_STEPS, CONTEXT_STEPS], dim=1)
    level = event.mean(dim=(1, 2), keepdim=True)
    context = CONTEXT_WEIGHT * (torch.cat([before, after], dim=1) - level)
    return torch.cat([(event - level).flatten(1), context.flatten(1), DURATION_WEIGHT * durations_s.log()], 1).float()


def count_examples(recordings: Sequence[Recording]) -> pd.Series:
    """Count the events of each label. Events without a label are of no type."""
    labels = pd.Series([label for recording in recordings for label in recording.events.get("label", [])], dtype=str)
    return labels[labels != NOISE_LABEL].value_counts().sort_index()


def train_type_classifier(
    recordings: Sequence[Recording], false_events: Sequence[pd.DataFrame], labels: list[str]
) -> TypeClassifier:
    """Learn `labels` from the recordings' events, and noise from the detector's `false_events` in each."""
    tables = [
        pd.concat([recording.events[recording.events.label.isin(labels)], noise.assign(label=NOISE_LABEL)])
        for recording, noise in zip(recordings, false_events, strict=True)
    ]
    rng = np.random.default_rng(0)
    shuffled = pd.concat(tables, keys=range(len(tables))).sample(frac=1, random_state=rng)
    # Taking the types in turn keeps all the examples of the rare ones.
    examples = shuffled.iloc[shuffled.groupby("label").cumcount().argsort(kind="stable")[:MAX_EXAMPLE_COUNT]]
    features = []
    example_labels = []
    for index, table in examples.groupby(level=0):
        times_s = table[TIME_COLUMNS].to_numpy(float)
        jittered_s = np.vstack([rng.normal(times_s, jitter_s) for jitter_s in JITTERS_S])
        features.append(compute_event_features(track_levels(recordings[index].mic), jittered_s))
        example_labels += table.label.tolist() * len(JITTERS_S)
    label_indices, distinct_labels = pd.factorize(pd.Series(example_labels), sort=True)
    classifier = TypeClassifier(distinct_labels.tolist(), len(label_indices))
    classifier.fit(torch.cat(features), torch.from_numpy(label_indices))
    return classifier


def _average_between(rows: Tensor, edges: Tensor) -> Tensor:
    """Average `rows` between consecutive fractional indices, on the last axis of `edges`. The outer rows extend."""
    indices = edges.floor().long().clamp(0, len(rows) - 1)
    sums_before = rows.double().cumsum(dim=0) - rows
    integrals = sums_before[indices] + (edges - indices)[..., None] * rows[indices]
    return integrals.diff(dim=1) / edges.diff(dim=1)[..., None]
