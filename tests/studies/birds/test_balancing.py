"""fb-DCCA's weights, and what the balancing map is built from."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earmark.birds.features import SAMPLE_RATE
from earmark_studies.birds.data import constructed
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.data.catalog import FINCH_FOLDS, FINCH_TRANSIENT_FOLDS
from earmark_studies.birds.data.corpora import list_event_samples
from earmark_studies.birds.dcca.definitions import load_definitions
from earmark_studies.birds.dcca.probe import describe_components


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(("vocal_count", "expected"), [(0, []), (1, [99]), (12, [49] * 12), (200, [19] * 30)])
def test_the_first_30_vocal_frames_carry_half_of_the_weight_up_to_99_each(vocal_count, expected):
    probability = torch.full((600,), 0.55)
    probability[::3][:vocal_count] = 0.65
    expected_weights = torch.ones(600)
    expected_weights[::3][: len(expected)] = torch.tensor(expected)
    torch.testing.assert_close(load_definitions().compute_frame_weights(probability), expected_weights)


def test_the_frame_weights_raise_the_correlation_of_a_rare_call():
    is_vocal = torch.arange(3000).view(1, -1) % 120 == 0
    call = 3 * is_vocal * torch.randn(1, 3000)
    views = [(call + torch.randn(1, 3000))[:, None] for _ in range(2)]
    sampler = SimpleNamespace(draw_indices=torch.arange, load_views=lambda indices: views)
    pair = {"mic": torch.nn.Identity(), "acc": torch.nn.Identity()}
    definitions = load_definitions()
    weighted = -definitions.compute_frame_balanced_loss(pair, sampler, 1, torch.where(is_vocal, 30.0, -30.0))
    covariance = np.cov(torch.cat(views)[:, 0].numpy(), aweights=np.where(is_vocal[0], 99, 1))
    assert weighted == pytest.approx(covariance[0, 1] / np.sqrt(covariance.diagonal().prod()), abs=1e-3)
    assert weighted > 0.5 - definitions.compute_correlation_loss(pair, sampler, 1)


def test_the_first_component_responds_to_the_shared_sound():
    is_shared = torch.arange(4000) < 400
    sound = 30 * is_shared * torch.randn(4000)
    h1 = torch.randn(4000, 3) + sound[:, None]
    h2 = torch.randn(4000, 2) - sound[:, None]
    table = describe_components(h1, h2, {"shared": is_shared, "other": ~is_shared})
    assert table.correlation.tolist() == pytest.approx([1, 0], abs=0.05)
    assert table.shared.tolist() == pytest.approx([10**0.5, 1], abs=0.15)
    assert table.other[0] < 0.1


@pytest.fixture(scope="module")
def recording():
    return simulate_cage("x", 10, vocal_fraction=0.2)


def test_lengthening_keeps_every_call_and_its_label(recording):
    longer = constructed.insert_quiet_stretches(recording, 4, np.random.default_rng(0))
    assert longer.duration_s == 40
    for (start, stop), (new_start, _) in zip(list_event_samples(recording), list_event_samples(longer), strict=True):
        assert np.array_equal(
            recording.accelerometers[:, start:stop], longer.accelerometers[:, new_start:][:, : stop - start]
        )
    fractions = [constructed.compute_vocal_fraction([item]) for item in (recording, longer)]
    assert fractions[1] == pytest.approx(fractions[0] / 4, rel=0.05)


def test_a_transient_reaches_both_sensors_at_once(recording):
    silent = replace(recording, mic=np.zeros(60 * SAMPLE_RATE), accelerometers=np.zeros((2, 60 * SAMPLE_RATE)))
    transient = np.random.default_rng(0).normal(size=SAMPLE_RATE)
    mixed = constructed.add_transients(silent, [transient], recording, np.random.default_rng(0))
    assert mixed.mic.any()
    assert np.array_equal(mixed.mic != 0, mixed.accelerometers.any(axis=0))


def test_no_transient_of_a_test_span_is_in_another_part():
    for fold in FINCH_FOLDS:
        sources = {
            part: {index for span in spans for index in FINCH_TRANSIENT_FOLDS[span]} for part, spans in fold.items()
        }
        assert sum(map(len, sources.values())) == len(set().union(*sources.values()))
