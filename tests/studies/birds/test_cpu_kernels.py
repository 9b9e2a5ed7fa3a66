import copy

import pytest
import torch
from torch import nn

from earmark.birds.models import DCRNN, Encoder
from earmark_studies.birds.dcca import cpu_kernels
from earmark_studies.birds.dcca.cpu_kernels import apply_dropout, enable_cpu_kernels


def compute_reference_logits(model, x):
    """Apply PyTorch's own layers, one after the other."""
    maps = model.blocks(x.mT[:, None])
    forward_states, backward_states = model.gru(maps.permute(0, 2, 3, 1).flatten(2))[0].chunk(2, dim=2)
    return model.output(forward_states * backward_states)[..., 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
@pytest.mark.parametrize(("shape", "width"), [((5, 257, 12), 8), ((3, 50, 9), 3), ((1, 16, 1), 2)])
def test_training_on_a_cpu_equals_pytorchs_layers(monkeypatch, dtype, tolerance, shape, width):
    monkeypatch.setattr(cpu_kernels, "CHUNK_SIZE", 2 * shape[1] * shape[2])  # chunks of unequal size
    torch.manual_seed(0)
    model = enable_cpu_kernels(DCRNN(shape[1], width=width)).to(dtype)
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


@pytest.mark.parametrize("shape", [(5, 257, 375), (3, 50, 9), (1, 16, 1)])
def test_evaluation_on_a_cpu_equals_pytorchs_layers(shape):
    torch.manual_seed(0)
    model = enable_cpu_kernels(DCRNN(shape[1])).double().eval()
    for _, norm, *_ in model.blocks:
        for values in (norm.weight, norm.bias, norm.running_mean):
            nn.init.normal_(values)
        nn.init.uniform_(norm.running_var, 0.5, 2)
    x = torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(model(x), compute_reference_logits(model, x), atol=1e-9, rtol=0)


def test_frozen_batch_norm_keeps_its_statistics_in_training():
    model = enable_cpu_kernels(DCRNN(16))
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
    model = enable_cpu_kernels(DCRNN(16, dropout=dropout)).train(is_training)
    x = torch.randn(2, 16, 5)
    rng_state = torch.get_rng_state()
    is_deterministic = not (dropout and is_training)
    assert torch.equal(model(x), model(x)) == is_deterministic
    assert torch.equal(torch.get_rng_state(), rng_state) == is_deterministic


@pytest.mark.parametrize("frame_count", [3, 10, 48])
@pytest.mark.parametrize("is_training", [True, False])
def test_winograds_convolution_gives_the_outputs_gradients_and_statistics_of_pytorchs(frame_count, is_training):
    torch.manual_seed(0)
    encoder = enable_cpu_kernels(Encoder(20)).train(is_training)
    reference = Encoder(20).train(is_training)
    reference.load_state_dict(encoder.state_dict())
    x = torch.randn(4, 20, frame_count)
    outputs = [encoder(x), reference.blocks(x[:, :, None])[:, :, 0]]
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    for parameter, expected in zip(encoder.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad, atol=1e-4, rtol=1e-2)


def test_the_kernels_apply_to_nested_networks_and_follow_their_copies(monkeypatch):
    class Subclass(Encoder):
        pass

    networks = enable_cpu_kernels(nn.ModuleList([nn.Sequential(Encoder(20)), Subclass(20)]))
    convolutions = []
    convolve = cpu_kernels._convolve_winograd
    monkeypatch.setattr(
        cpu_kernels, "_convolve_winograd", lambda rows, layer: convolutions.append(layer) or convolve(rows, layer)
    )
    copies = copy.deepcopy(networks)
    for network in copies:
        network(torch.randn(2, 20, 5))
    assert convolutions == [block[0] for block in copies[0][0].blocks]
