"""Canonical correlation as a loss.

Views are ``(sample_count, dimension_count)`` tensors with matching rows. Integer and half-precision views are promoted
to float32. Covariances are formed and whitened in float64, which keeps them positive definite when units are dead or
duplicated. Apple's MPS has no float64, so its views are processed on the CPU. Results are on the views' device, and are
twice differentiable with respect to the views.
"""

from typing import Any

import torch
from torch import Tensor

from earmark.tensor_ops import multiply_matrix

__all__ = ["cca_loss", "compute_canonical_correlations"]


def cca_loss(
    h1: Tensor, h2: Tensor, *, ridge: float = 1e-4, top: int | None = None, weights: Tensor | None = None
) -> Tensor:
    """Compute minus the total correlation of two views.

    This is ``-||T||_tr`` with ``T = C11^(-1/2) C12 C22^(-1/2)``: Eq. 3 of Kumar et al. (2023), after Andrew et al.
    (2013).

    Parameters
    ----------
    h1, h2 : Tensor, shape (sample_count, dimension_count)
        The views. Their dimension counts may differ.
    ridge : float
        Added to the diagonals of C11 and C22; r1 in Sec. 3 of Kumar et al.
    top : int, optional
        Sum only this many of the largest correlations.
    weights : Tensor, shape (sample_count,), optional
        Non-negative weight of each sample in the means and covariances; no gradient flows to it. Integer weights equal
        repeated rows. Only ratios matter: rescaling the weights has the effect of changing `ridge` by less than one
        part in the number of positive weights.

    Returns
    -------
    Tensor, shape ()
        From 0 down to minus the smaller dimension count. It is float64 if a view is, and otherwise float32.

    Raises
    ------
    ValueError
        If shapes disagree, the samples of positive weight do not outnumber the dimensions, a value is not finite, a
        weight or `ridge` is negative, `top` is under 1, or a covariance is singular despite `ridge`.

    Examples
    --------
    >>> import torch
    >>> h = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    >>> round(cca_loss(h, 2 * h + 1).item(), 2)
    -3.0
    """
    if top is not None and top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    correlations = compute_canonical_correlations(h1, h2, ridge=ridge, weights=weights)
    return -correlations[:top].sum().to(torch.float64 if torch.float64 in (h1.dtype, h2.dtype) else torch.float32)


def compute_canonical_correlations(
    h1: Tensor, h2: Tensor, *, ridge: float = 1e-4, weights: Tensor | None = None
) -> Tensor:
    """Compute the singular values of ``T = C11^(-1/2) C12 C22^(-1/2)``.

    Parameters
    ----------
    h1, h2, ridge, weights
        As in `cca_loss`.

    Returns
    -------
    Tensor, shape (smaller dimension_count,)
        The canonical correlations in float64 (on MPS, float32), from 0 to 1, largest first.

    Raises
    ------
    ValueError
        As in `cca_loss`.

    Examples
    --------
    >>> import torch
    >>> h1 = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    >>> h2 = torch.tensor([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    >>> compute_canonical_correlations(h1, h2).round(decimals=2).tolist()
    [1.0, 0.0]
    """
    if h1.ndim != 2 or h1.shape[:-1] != h2.shape[:-1]:
        shapes = f"{tuple(h1.shape)} and {tuple(h2.shape)}"
        raise ValueError(f"Views must be (samples, dims) with equal samples, not {shapes}")
    if not ridge >= 0:
        raise ValueError(f"ridge must be at least 0, not {ridge}")
    dtype = torch.promote_types(torch.result_type(h1, h2), torch.float32)
    if h1.is_mps:
        return compute_canonical_correlations(h1.cpu(), h2.cpu(), ridge=ridge, weights=weights).float().to(h1.device)
    if weights is not None:
        weights = _normalize_weights(weights, len(h1)).to(h1.device, dtype)
    sample_count = len(h1) if weights is None else int(weights.count_nonzero())
    if sample_count <= (dimension_count := max(h1.shape[1], h2.shape[1])):
        consequence = "any two views would correlate perfectly. Use a larger batch"
        raise ValueError(f"{sample_count} samples are too few for {dimension_count} dimensions: {consequence}")
    # On the CPU: on a GPU, each small factorization would synchronize with the host.
    covariance = _Covariance.apply(h1.to(dtype), h2.to(dtype), weights).cpu()
    if not covariance.isfinite().all():
        raise ValueError("The views hold NaN or infinite values")
    covariance = covariance + ridge * torch.eye(covariance.shape[-1], dtype=covariance.dtype, device="cpu")
    # Cholesky factors whiten as the inverse square roots do, up to a rotation that preserves singular values.
    # Unlike eigenvectors, they have finite gradients where eigenvalues repeat.
    split = h1.shape[-1]
    factor1, status1 = torch.linalg.cholesky_ex(covariance[:split, :split])
    factor2, status2 = torch.linalg.cholesky_ex(covariance[split:, split:])
    if status1 or status2:
        raise ValueError(f"A view's covariance is singular with ridge={ridge}. Use a larger ridge")
    left_whitened = torch.linalg.solve_triangular(factor1, covariance[:split, split:], upper=False)
    return torch.linalg.svdvals(torch.linalg.solve_triangular(factor2, left_whitened.mT, upper=False)).to(h1.device)


def _normalize_weights(weights: Tensor, row_count: int) -> Tensor:
    """Return each sample's coefficient in the covariance, in a column."""
    if isinstance(weights, Tensor) and weights.is_mps:
        weights = weights.cpu()
    weights = torch.as_tensor(weights, dtype=torch.float64).detach()
    if weights.shape != (row_count,):
        raise ValueError(f"weights must have shape ({row_count},), one for each sample, not {tuple(weights.shape)}")
    if not ((weights.isfinite() & (weights >= 0)).all() and weights.any()):
        raise ValueError("weights must be finite and non-negative, and not all zero")
    # The weights are repeat counts, unless their mean is under 1: a sum of 1 would leave no degree of freedom.
    repeated_count = weights.sum().maximum(weights.count_nonzero())
    return (weights / weights.sum() * repeated_count / (repeated_count - 1))[:, None]


def _center_views(h1: Tensor, h2: Tensor, weights: Tensor | None) -> Tensor:
    """Concatenate the views, subtract their means, and scale each row by the square root of its weight."""
    joined = torch.cat([h1, h2], dim=1)
    if weights is None:
        return joined.sub_(joined.mean(dim=0))
    return (joined - (joined * weights).sum(dim=0) / weights.sum()) * weights.sqrt()


def _compute_gram_matrix(x: Tensor) -> Tensor:
    """Compute ``x.T @ x`` in float64. On a CPU, compute only its lower triangle, from chunks that fit in the cache."""
    chunk_size, block_size = (2048, 48) if x.is_cpu else x.shape
    gram = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
    for chunk in map(Tensor.double, x.split(chunk_size)):
        for start in range(0, x.shape[1], block_size):
            gram[start:, start : start + block_size] += chunk[:, start:].T @ chunk[:, start : start + block_size]
    return gram.tril() + gram.tril(-1).T


class _Covariance(torch.autograd.Function):
    """The joint covariance of both views in float64. Its gradient is one product, where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, h1: Tensor, h2: Tensor, weights: Tensor | None) -> Tensor:
        centered = _center_views(h1, h2, weights)
        ctx.save_for_backward(h1, h2, weights, centered)
        ctx.divisor = h1.shape[-2] - 1 if weights is None else 1
        return _compute_gram_matrix(centered) / ctx.divisor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        h1, h2, weights, centered = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph from the views to `centered`
            centered = _center_views(h1, h2, weights)
        joined_gradient = multiply_matrix(centered, (gradient + gradient.mT).to(centered) / ctx.divisor)
        if weights is not None:
            joined_gradient = joined_gradient * weights.sqrt()
        return *joined_gradient.split([h1.shape[-1], h2.shape[-1]], dim=-1), None
