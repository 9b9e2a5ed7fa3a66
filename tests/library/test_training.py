import contextlib
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from earmark import training as checkpoints
from earmark.tensor_ops import fuse_batch_norm
from earmark.training import train_model


def test_training_finds_the_least_squares_line():
    torch.manual_seed(0)
    model, x = nn.Linear(1, 1), torch.randn(50, 1)
    train_model(model, lambda: (model(x) - (3 * x - 1)).square().mean(), steps=300, learning_rate=0.1)
    assert (model.weight.item(), model.bias.item()) == pytest.approx((3, -1), abs=0.01)
    assert not model.training


def test_training_keeps_the_best_checkpoint():
    model, scores, biases = nn.Linear(1, 1), iter([0, 2, 1]), []

    def validate():
        biases.append(model.bias.item())
        return next(scores)

    train_model(model, lambda: model.bias.sum(), steps=30, validate=validate, validation_count=3)
    assert model.bias.item() == biases[1] != biases[2]


def test_training_stops_at_a_loss_that_is_not_finite():
    model = nn.Linear(1, 1)
    with pytest.raises(FloatingPointError, match="step 1"):
        train_model(model, lambda: model.bias.sum() * torch.nan, steps=3)


def train(directory, *, stop_at=None, target=1.0):
    torch.manual_seed(0)
    model, calls, rng = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), itertools.count(1), np.random.default_rng(0)

    def batch_loss():
        if next(calls) == stop_at:
            raise KeyboardInterrupt
        return (model(torch.randn(4, 2)) - target - rng.random()).square().mean()

    options = {
        "validate": lambda: -abs(model[1].bias.mean().item() - 0.1),
        "validation_count": 4,
        "skip_batch": rng.random,
    }
    history = train_model(
        model, batch_loss, steps=20, learning_rate=0.02, checkpoint_path=directory and directory / "1", **options
    )
    return history.to_dict(), model.state_dict(), torch.rand(1), next(calls) - 1


@pytest.mark.parametrize(("stop_at", "batches"), [(13, 9), (None, 1)])
def test_a_resumed_training_ends_as_an_unbroken_one(tmp_path, monkeypatch, stop_at, batches):
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_S", 0)
    with contextlib.suppress(KeyboardInterrupt):
        train(tmp_path, stop_at=stop_at)
    *resumed, batch_count = train(tmp_path)
    torch.testing.assert_close(resumed, train(None)[:-1], atol=0, rtol=0)
    assert batch_count == batches


def test_a_state_is_not_resumed_once_the_loss_has_changed(tmp_path):
    train(tmp_path)
    torch.testing.assert_close(train(tmp_path, target=2), train(None, target=2), atol=0, rtol=0)


def test_fusing_batch_norm_changes_no_output():
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3)),
        torch.randn(2, 1, 5, 5),
    )
    model(5 * x + 1)
    before = model.eval()(x)
    torch.testing.assert_close(fuse_batch_norm(model)(x), before)
    assert [type(layer) for layer in model] == [nn.Conv2d, nn.Identity, nn.ReLU, nn.BatchNorm2d]
