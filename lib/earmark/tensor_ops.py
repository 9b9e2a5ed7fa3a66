"""Tensor operations that the networks share."""

import itertools

import torch
from torch import Tensor, nn


def compute_power(spectrum: Tensor) -> Tensor:
    """Compute the squared magnitude of a complex tensor."""
    return torch.add(*torch.view_as_real(spectrum).square().unbind(-1))


def multiply_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    """Compute ``x @ matrix``; on a CPU as a convolution, whose kernels use the widest vectors of every vendor."""
    if not x.is_cpu:
        return x @ matrix
    rows = x.reshape(1, 1, -1, len(matrix)).permute(0, 3, 1, 2)
    product = nn.functional.conv2d(rows, matrix.T[..., None, None])
    return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def fuse_batch_norm[Model: nn.Module](model: Model) -> Model:
    """Merge each batch norm into the convolution declared just before it, in a model in evaluation mode."""
    for parent in list(model.modules()):
        for (name, layer), (next_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                parent.add_module(name, nn.utils.fuse_conv_bn_eval(layer, norm))
                parent.add_module(next_name, nn.Identity())
    return model
