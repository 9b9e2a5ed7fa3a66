import copy

import pytest
import torch
from torch import nn

from earmark_studies.birds.dcca import cpu_kernels as cpu_training
from earmark_studies.birds.dcca.cpu_kernels import DCRNN, apply_dropout


def compute_reference_logits(model, x):
    """Apply PyTorch's own layers, one after the other."""
    maps = model.blocks(x.mT[:, None])
    forward_states, backward_states = model.gru(maps.permute(0, 2, 3, 1).flatten(2))[0].chunk(2, dim=2)
    return model.output(forward_states * backward_states)[..., 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
@pytest.mark.parametrize(("shape", "width"), [((5, 257, 12), 8), ((3, 50, 9), 3), ((1, 16, 1), 2)])
def test_training_on_a_cpu_equals_pytorchs_layers(monkeypatch, dtype, tolerance, shape, width):
    monkeypatch.setattr(cpu_training, "CHUNK_SIZE", 2 * shape[1] * shape[2])  # chunks of unequal size
    torch.manual_seed(0)
    model = DCRNN(shape[1], width=width).to(dtype)
    for block in model.blocks:
        nn.init.normal_(block[1].weight)  # negative scales too
        nn.init.normal_(block[1].bias)
    reference = copy.deepcopy(model).double()
    x = torch.randn(shape, dtype=dtype) + 3
    x[:, -6:] = 0  # empty bands cause ties in the pooling
    x.requires_grad_()
    output_gradient = torch.randn(shape[0], shape[2], dtype=dtype)
    for _ in range(2):
        logits = model(x)
        expected = compute_reference_logits(reference, x.double())
    gradients = torch.autograd.grad(logits, [*model.parameters()], output_gradient, retain_graph=True)
    expected_gradients = torch.autograd.grad(expected, [*reference.parameters()], output_gradient, retain_graph=True)
    tolerances = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
    torch.testing.assert_close(logits, expected, **tolerances)
    torch.testing.assert_close(gradients, expected_gradients, **tolerances)
    torch.testing.assert_close(
        torch.autograd.grad(logits.sum(), x), torch.autograd.grad(expected.sum(), x), **tolerances
    )
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerances)


def test_frozen_batch_norm_keeps_its_statistics_in_training():
    model = DCRNN(16)
    model.blocks[0].eval()
    model(torch.randn(2, 16, 5))
    assert not model.blocks[0][1].running_mean.any()
    assert model.blocks[1][1].running_mean.any()


def test_dropout_zeroes_the_given_fraction_and_preserves_the_mean():
    torch.manual_seed(0)
    output = apply_dropout(nn.Dropout(0.2), torch.ones(100_000))
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("dropout", "is_training"), [(0, True), (0.5, False), (0.5, True)])
def test_only_dropout_in_training_draws_random_numbers(dropout, is_training):
    model = DCRNN(16, dropout=dropout).train(is_training)
    x = torch.randn(2, 16, 5)
    rng_state = torch.get_rng_state()
    is_deterministic = not (dropout and is_training)
    assert torch.equal(model(x), model(x)) == is_deterministic
    assert torch.equal(torch.get_rng_state(), rng_state) == is_deterministic
