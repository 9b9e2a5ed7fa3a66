"""The forward passes of `DCRNN` and `Encoder`, rearranged to run faster on a CPU. See `enable_cpu_kernels`.

With 8 channels and 8 units, the DCRNN's layers are bound by memory traffic and by per-operation overhead. The encoder
is bound by arithmetic, which Winograd's convolution F(5, 3) reduces from 15 products to 7. Both compute the outputs,
gradients and running statistics of PyTorch's layers, up to rounding.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from earmark.birds.models import DCRNN, Encoder

CHUNK_SIZE = 2**18  # input values; the feature maps of so many fit in a processor's cache

TILE_FRAMES = 5  # outputs of one tile of Winograd's convolution, which evaluates polynomials at these seven points
_POWERS = torch.linalg.vander(torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5], dtype=torch.float64))
INPUT_TRANSFORM = _POWERS.inverse().T.float()
KERNEL_TRANSFORM = _POWERS[:, :3].float()
OUTPUT_TRANSFORM = _POWERS[:, :TILE_FRAMES].T.float()


def enable_cpu_kernels[Model: nn.Module](model: Model) -> Model:
    """Make each `DCRNN` and `Encoder` in `model` use these kernels for inputs on a CPU, and return `model`.

    Subclasses keep their own `forward`.
    """
    kernels = {DCRNN: _apply_dcrnn, Encoder: _apply_encoder}
    for module in model.modules():
        if type(module) in kernels:
            module.forward = MethodType(kernels[type(module)], module)
    return model


def _apply_dcrnn(model: Any, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return DCRNN.forward(model, x)
    sequence = apply_dropout(model.dropout, apply_blocks(model.blocks, x))
    forward_states, backward_states = apply_gru(model.gru, sequence)
    return model.output(forward_states * backward_states)[..., 0]


def _apply_encoder(model: Any, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return Encoder.forward(model, x)
    rows = x.mT
    for convolution, norm, _ in model.blocks:
        rows = _convolve_winograd(rows, convolution)
        rows = norm(rows.flatten(0, 1)[..., None, None]).relu_().view(rows.shape)
    return rows.mT


def apply_blocks(blocks: Any, x: Tensor) -> Tensor:
    """Apply blocks of convolution, batch norm, max pooling and ReLU.

    Batch norm is monotonic in each channel, so it can follow the pooling. Each chunk of clips then passes from one
    batch norm to the next while it is in the cache. Feature maps are ``(clip_count, band_count, frame_count *
    channel_count)``, so that elementwise operations run along long rows.

    Parameters
    ----------
    blocks : torch.nn.Sequential
        The ``blocks`` of a `DCRNN`.
    x : Tensor, shape (batch_size, band_count, frame_count)
        The input.

    Returns
    -------
    Tensor, shape (batch_size, frame_count, band_count // 8 * channel_count)
    """
    frame_count = x.shape[2]
    chunks = x.contiguous().split(max(1, CHUNK_SIZE // x[0].numel()))
    affine = None
    for convolution, norm, *_ in blocks:
        # Where batch norm is decreasing, pooling selects the minimum: the maximum of the negated channel.
        sign = torch.where(norm.weight < 0, -1, 1)
        kernel = (convolution.weight.mT * sign[:, None, None, None]).contiguous(memory_format=torch.channels_last)
        convolved = (_convolve(_activate(chunk, affine), kernel) for chunk in chunks)
        if norm.training:
            pooled, means, variances = zip(*map(_PoolWithMoments.apply, convolved), strict=True)
            column_sizes = x.new_tensor([len(chunk) * chunk.shape[1] for chunk in chunks])
            mean, variance = _combine_moments(torch.stack(means), torch.stack(variances), column_sizes, len(sign))
            # The convolution's bias cancels in batch norm: it affects only the running mean, and its gradient is zero.
            value_count = column_sizes.sum() * frame_count
            _update_running_statistics(norm, sign * mean + convolution.bias, variance, value_count)
        else:
            pooled = tuple(map(_pool_bands, convolved))
            mean, variance = sign * (norm.running_mean - convolution.bias), norm.running_var
        scale = sign * norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias - mean * scale + 0 * convolution.bias
        affine = scale.repeat(frame_count), shift.repeat(frame_count)
        chunks = pooled
    maps = [_activate(chunk, affine).unflatten(2, (frame_count, -1)).transpose(1, 2) for chunk in chunks]
    return torch.cat(maps).flatten(2)


def _activate(rows: Tensor, affine: tuple[Tensor, Tensor] | None) -> Tensor:
    """Finish the previous block, if there is one: batch norm's scale and shift, then ReLU."""
    if affine is None:
        return rows
    # With these statistics, batch_norm is `rows * scale + shift` with a fused gradient.
    zeros = torch.zeros_like(affine[0])
    return nn.functional.batch_norm(rows.flatten(0, 1), zeros, zeros, *affine, eps=1).relu_().view_as(rows)


def _convolve(rows: Tensor, kernel: Tensor) -> Tensor:
    images = rows.unflatten(2, (-1, kernel.shape[1])).permute(0, 3, 1, 2)
    return nn.functional.conv2d(images, kernel, padding=1).permute(0, 2, 3, 1).flatten(2)


def _pool_bands(rows: Tensor) -> Tensor:
    return torch.maximum(rows[:, :-1:2], rows[:, 1::2])


def _combine_moments(means: Tensor, variances: Tensor, sizes: Tensor, channel_count: int) -> tuple[Tensor, Tensor]:
    """Compute each channel's mean and variance from those of each chunk's columns, which hold `sizes` values."""
    means = means.unflatten(1, (-1, channel_count))
    variances = variances.unflatten(1, (-1, channel_count))
    fractions = sizes / sizes.sum()
    mean = fractions @ means.mean(dim=1)
    return mean, fractions @ (variances + (means - mean).square()).mean(dim=1)


@torch.no_grad()
def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, value_count: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, momentum)
    norm.running_var.lerp_(variance * value_count / (value_count - 1), momentum)


class _PoolWithMoments(torch.autograd.Function):
    """The maximum of each pair of bands, and the mean and variance of each column before pooling."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(rows.flatten(0, 1), None, None, 0)
        ctx.save_for_backward(rows, mean)
        return _pool_bands(rows), mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, pooled_gradient: Tensor, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        column_size = rows.shape[0] * rows.shape[1]
        slope = 2 * variance_gradient / column_size
        gradient = torch.addcmul(mean_gradient / column_size - slope * mean, rows, slope)
        # 1 where the second band is the maximum. A float mask is vectorized, and a Boolean one is not.
        is_second = torch.gt(rows[:, 1::2], rows[:, :-1:2], out=rows.new_empty(pooled_gradient.shape))
        gradient[:, 1::2].addcmul_(is_second, pooled_gradient)
        gradient[:, :-1:2].addcmul_(1 - is_second, pooled_gradient)
        return gradient


def apply_dropout(dropout: nn.Dropout, x: Tensor) -> Tensor:
    """Apply dropout with uniform random numbers, which are faster to draw than Bernoulli ones."""
    if not (dropout.training and 0 < dropout.p < 1):
        return dropout(x)
    return x * torch.rand_like(x).ge_(dropout.p).div_(1 - dropout.p)


def apply_gru(gru: nn.GRU, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the forward and backward states of a bidirectional GRU on ``(batch_size, frame_count, input_size)``."""
    parameters: Any = gru.all_weights
    input_weight, hidden_weight, input_bias, hidden_bias = map(torch.stack, zip(*parameters, strict=True))
    projected = nn.functional.linear(x, input_weight.flatten(0, 1), input_bias.flatten())
    forward_gates, backward_gates = projected.permute(1, 2, 0).chunk(2, dim=1)
    input_gates = torch.stack([forward_gates, backward_gates.flip(0)], dim=1).contiguous()
    states = _Recurrence.apply(input_gates, hidden_weight, hidden_bias[..., None]).permute(1, 3, 0, 2)
    return states[0], states[1].flip(1)


def _update_state(input_gates: Tensor, hidden_gates: Tensor, state: Tensor) -> Tensor:
    """Compute a GRU's next state. The gates are in PyTorch's order, on the last axis but one."""
    reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, dim=-2)
    size = state.shape[-2]
    candidate = torch.addcmul(input_gates[..., -size:, :], reset, hidden_gates[..., -size:, :]).tanh()
    return torch.lerp(candidate, state, update)


class _Recurrence(torch.autograd.Function):
    """Both directions in one loop. Gates are ``(frame_count, 2, 3 * hidden_size, batch_size)``."""

    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        states = [input_gates.new_zeros(2, weight.shape[2], input_gates.shape[3])]
        for gates in input_gates:
            states.append(_update_state(gates, torch.baddbmm(bias, weight, states[-1]), states[-1]))
        stacked = torch.stack(states)
        ctx.save_for_backward(input_gates, weight, bias, stacked[:-1])
        return stacked[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input_gates, weight, bias, previous_states = ctx.saved_tensors
        # `_update_state` is elementwise, so one pass gives its derivatives in every frame.
        arguments = [
            x.detach().requires_grad_() for x in (input_gates, weight @ previous_states + bias, previous_states)
        ]
        with torch.enable_grad():
            input_slopes, hidden_slopes, state_slopes = torch.autograd.grad(_update_state(*arguments).sum(), arguments)
        state_gradients = output_gradient.clone(memory_format=torch.contiguous_format)
        for frame in range(len(state_gradients) - 1, 0, -1):
            gradient = state_gradients[frame]
            gate_gradient = hidden_slopes[frame] * torch.cat([gradient] * 3, dim=1)
            state_gradients[frame - 1].addcmul_(state_slopes[frame], gradient).baddbmm_(weight.mT, gate_gradient)
        gate_gradients = state_gradients.repeat(1, 1, 3, 1)
        hidden_gradients = hidden_slopes * gate_gradients
        weight_gradient = (hidden_gradients @ previous_states.mT).sum(dim=0)
        return input_slopes * gate_gradients, weight_gradient, hidden_gradients.sum(dim=(0, 3))[..., None]


def _convolve_winograd(rows: Tensor, convolution: Any) -> Tensor:
    """Apply a convolution over time to ``(batch_size, frame_count, channel_count)``."""
    batch_size, frame_count, channel_count = rows.shape
    tiles = INPUT_TRANSFORM @ _Tiles.apply(rows).flatten(1)
    kernels = KERNEL_TRANSFORM @ convolution.weight[:, :, 0].permute(2, 1, 0).flatten(1)
    products = tiles.unflatten(1, (-1, channel_count)) @ kernels.unflatten(1, (channel_count, -1))
    outputs = (OUTPUT_TRANSFORM @ products.flatten(1)).view(TILE_FRAMES, batch_size, -1, convolution.out_channels)
    return outputs.permute(1, 2, 0, 3).flatten(1, 2)[:, :frame_count] + convolution.bias


class _Tiles(torch.autograd.Function):
    """Zero-padded tiles of seven frames that overlap by two, ``(7, batch_size, tile_count, channel_count)``.

    The gradient of `Tensor.unfold` is the same, but slower.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.frame_count = rows.shape[1]
        padded = nn.functional.pad(rows, (0, 0, 1, 1 + -ctx.frame_count % TILE_FRAMES))
        return padded.unfold(1, TILE_FRAMES + 2, TILE_FRAMES).permute(3, 0, 1, 2).contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tile_gradient: Tensor) -> Tensor:
        gradient = tile_gradient[1:-1].permute(1, 2, 0, 3).clone(memory_format=torch.contiguous_format)
        gradient[:, :-1, -1] += tile_gradient[0, :, 1:]
        gradient[:, 1:, 0] += tile_gradient[-1, :, :-1]
        return gradient.flatten(1, 2)[:, : ctx.frame_count]
