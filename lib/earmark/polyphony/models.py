"""The convolutional networks of Abeßer et al., Sec. 5.3, and earmark's counter.

Each maps a batch of one-channel images to logits. Attribute names are the keys of stored weights, and
the order of the layers fixes their seeded initialization.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from earmark.polyphony.features import POLYPHONIES

EFFICIENTNET = "efficientnet_b0.ra_in1k"
# The input channels, output channels and stride of each depthwise and pointwise pair.
YAMNET_BLOCKS = [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1), (256, 512, 2), (512, 512, 1)]


class VGG(nn.Module):
    """Six convolutions, global max and mean pooling, and two dense layers that give `outputs` logits."""

    architecture = "vgg"

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.arguments = {"outputs": outputs}
        first = [_build_vgg_block(1, 32), _build_vgg_block(32, 32), _build_vgg_block(32, 32), nn.MaxPool2d(2)]
        second = [_build_vgg_block(32, 64), _build_vgg_block(64, 64), nn.MaxPool2d(2)]
        self.convolutions = nn.Sequential(*first, *second, _build_vgg_block(64, 128))
        self.head = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Map log-mel spectrograms to logits of shape ``(batch_size, outputs)``."""
        maps = self.convolutions(x)
        return self.head(torch.cat([maps.amax((2, 3)), maps.mean((2, 3))], dim=1))


def _build_vgg_block(input_channels: int, output_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, 3, padding=1), nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True)
    )


def create_efficientnet(outputs: int, *, imagenet: bool = False) -> nn.Module:
    """Build timm's EfficientNet-B0 on one channel, from random weights (EffNet) or ImageNet's (EffNetIN)."""
    import timm

    return timm.create_model(EFFICIENTNET, pretrained=imagenet, in_chans=1, num_classes=outputs)


class CounterOutputs(NamedTuple):
    """The logits of `YAMNetCounter`."""

    polyphony: Tensor  # (batch_size, 6)
    tags: Tensor  # (batch_size, classes)
    tags_in_time: Tensor  # (batch_size, classes, 16)


def pool_over_time(sequence: Tensor) -> Tensor:
    """Join the mean, the maximum and the minimum over the time steps of ``(batch_size, step_count, size)``."""
    return torch.cat([sequence.mean(dim=1), sequence.amax(dim=1), sequence.amin(dim=1)], dim=1)


class YAMNetCounter(nn.Module):
    """The first 15 layers of YAMNet, with heads for the polyphony and for each of the named `classes`.

    `calibration` holds a scale for the count's logits, and a slope that is added to them once for each class counted.
    """

    architecture = "yamnet_counter"
    calibration: Tensor

    def __init__(self, classes: list[str]) -> None:
        super().__init__()
        self.arguments = {"classes": classes}
        layers = [nn.Conv2d(1, 32, 3, 2, 1)]
        for input_channels, output_channels, stride in YAMNET_BLOCKS:
            layers += [
                nn.Conv2d(input_channels, input_channels, 3, stride, 1, groups=input_channels),
                nn.Conv2d(input_channels, output_channels, 1),
            ]
        activated = [nn.Sequential(layer, nn.ReLU6(inplace=True)) for layer in layers]
        self.front = nn.Sequential(*activated[:11], nn.AvgPool2d((2, 1), ceil_mode=True))
        self.back = nn.Sequential(*activated[11:])
        self.moments = nn.Sequential(nn.Linear(4 * 512, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())
        self.summary = nn.Sequential(nn.Linear(3 * 256, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())
        self.tags_in_time = nn.Linear(256, len(classes))
        self.polyphony = nn.Linear(256, len(POLYPHONIES))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> CounterOutputs:
        """Map the output of `compute_yamnet_input` to logits. A class's tag is its maximum over time."""
        maps = self.back(torch.cat([self.front(chunk) for chunk in x.split(2)]))  # so that they fit in the cache
        sequence = self.moments(maps.permute(0, 2, 3, 1).reshape(-1, 4 * 512)).unflatten(0, (len(x), -1))
        logits = self.polyphony(self.summary(pool_over_time(sequence)))
        scale, slope = self.calibration
        polyphony = scale * logits + slope * torch.arange(len(POLYPHONIES), device=x.device)
        tags_in_time = self.tags_in_time(sequence).mT
        return CounterOutputs(polyphony, tags_in_time.amax(dim=2), tags_in_time)
