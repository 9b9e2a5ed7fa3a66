"""The counter of version 0.1.0 and its features, which stored runs still need."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from earmark.polyphony.features import BAND_COUNT, POLYPHONIES, RANGE_DB, compute_mel_decibels
from earmark.polyphony.models import pool_over_time


def compute_mel_input(audio: Tensor) -> Tensor:
    """Compute `PolyphonyCounter`'s input, shape ``(item_count, 1, 128, 126)``: 1 at the peak, -1 at 80 dB less.

    Frames are averaged in pairs, to 40 ms. Unlike the paper's features, these keep each item's dynamic range, as a
    higher floor indicates more sounds.
    """
    return 1 + 2 * torch.nn.functional.avg_pool1d(compute_mel_decibels(audio), 2, ceil_mode=True)[:, None] / RANGE_DB


class ResNetCounter(nn.Module):
    """The counter in runs of version 0.1.0: two stages of ResNet-18, with heads for the count and `classes` tags."""

    architecture = "counter"

    def __init__(self, classes: int) -> None:
        super().__init__()
        front_layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(1, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            pool=nn.MaxPool2d(3, 2, 1),
            act=nn.ReLU(inplace=True),
            layer1=nn.Sequential(_ResidualBlock(64, 64), _ResidualBlock(64, 64)),
            layer2=nn.Sequential(_ResidualBlock(64, 128), _ResidualBlock(128, 128)),
        )
        self.front = nn.Sequential(front_layers)
        self.narrow = nn.Sequential(nn.Conv2d(128, 96, 3, (2, 1), 1, bias=False), nn.BatchNorm2d(96), nn.ReLU())
        self.moments = nn.Sequential(
            nn.Conv1d(96 * BAND_COUNT // 16, 256, 1, bias=False), nn.BatchNorm1d(256), nn.ReLU()
        )
        self.summary = nn.Sequential(nn.Linear(3 * 256, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())
        self.tags_in_time = nn.Conv1d(256, classes, 1)
        self.tags = nn.Linear(256, classes)
        self.polyphony = nn.Linear(256, len(POLYPHONIES))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        """Map the output of `compute_mel_input` to the logits of the polyphony."""
        sequence = self.moments(self.narrow(self.front(x)).flatten(1, 2))
        return self.polyphony(self.summary(pool_over_time(sequence.mT)))


class _ResidualBlock(nn.Module):
    """ResNet's basic block. It halves both axes where it doubles the channels."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        stride = output_channels // input_channels
        self.conv1 = nn.Conv2d(input_channels, output_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(output_channels)
        self.conv2 = nn.Conv2d(output_channels, output_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(output_channels)
        shortcut = (
            [nn.Conv2d(input_channels, output_channels, 1, stride, bias=False), nn.BatchNorm2d(output_channels)]
            if stride > 1
            else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu_()
