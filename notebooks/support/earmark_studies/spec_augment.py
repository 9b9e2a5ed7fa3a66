"""Augmentation of `(batch, bands, frames)` spectrograms, drawn independently for each item."""

import torch
from torch import Tensor, nn


def apply_spec_augment(x: Tensor, *, bands: float = 0.15, frames: float = 0.15, probability: float = 0.5) -> Tensor:
    """SpecAugment (Park et al., 2019): zero one span of bands and one span of frames.

    `bands` and `frames` are the maximum mask widths, as fractions of their axes.
    An item is masked with the given `probability`.
    """
    band_mask = _draw_span_masks(len(x), x.shape[1], bands)
    frame_mask = _draw_span_masks(len(x), x.shape[2], frames)
    is_masked = torch.rand(len(x), 1) < probability
    band_mask = (band_mask & is_masked).to(x.device, non_blocking=True)
    frame_mask = (frame_mask & is_masked).to(x.device, non_blocking=True)
    return x.masked_fill(band_mask[:, :, None] | frame_mask[:, None, :], 0)


def apply_grid_distortion(x: Tensor, *, cells: int = 5, limit: float = 0.3, probability: float = 0.5) -> Tensor:
    """Cut each axis into `cells` and stretch each by up to `limit`, keeping the edges in place."""
    stretch = limit * (torch.rand(len(x), 1) < probability)
    rows = _draw_warped_axis(x.shape[1], cells, stretch)
    columns = _draw_warped_axis(x.shape[2], cells, stretch)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
    grid = grid.to(x.device, non_blocking=True)
    return nn.functional.grid_sample(x[:, None], grid, padding_mode="border", align_corners=True)[:, 0]


def _draw_span_masks(count: int, size: int, max_fraction: float) -> Tensor:
    width = (torch.rand(count, 1) * (int(max_fraction * size) + 1)).floor()
    start = (torch.rand(count, 1) * (size - width + 1)).floor()
    return (torch.arange(size) >= start) & (torch.arange(size) < start + width)


def _draw_warped_axis(size: int, cells: int, stretch: Tensor) -> Tensor:
    widths = 1 + stretch * (2 * torch.rand(len(stretch), cells) - 1)
    knots = nn.functional.pad(widths.cumsum(1), (1, 0)) / widths.sum(1, keepdim=True)
    return 2 * nn.functional.interpolate(knots[:, None], size, mode="linear", align_corners=True)[:, 0] - 1
