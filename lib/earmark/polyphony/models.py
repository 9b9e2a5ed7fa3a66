"""The convolutional networks of Abeßer et al., Sec. 5.3, YAMNet, and earmark's counter.

Each maps a batch of one-channel images to logits. Attribute names are the keys of stored weights, and
the order of the layers fixes their seeded initialization.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from earmark.polyphony.features import POLYPHONIES

EFFICIENTNET = "efficientnet_b0.ra_in1k"
# The output channels and the stride of each of YAMNet's depthwise and pointwise pairs.
YAMNET_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
FRONT_LAYER_COUNT = 11  # frozen in the counter, which therefore shares them with YAMNet
COUNTER_LAYER_COUNT = 15
PATCH_STEPS = 12  # YAMNet's 96 frames, after the front layers
PATCH_HOP_STEPS = 10  # six patches then cover 5 s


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


def _build_yamnet_layers(layer_count: int) -> list[nn.Module]:
    """Build the first of YAMNet's 27 convolutions, each with its ReLU6. Batch norm is folded into the weights."""
    convolutions = [nn.Conv2d(1, 32, 3, 2, 1)]
    for output_channels, stride in YAMNET_BLOCKS[: layer_count // 2]:
        channels = convolutions[-1].out_channels
        convolutions.append(nn.Conv2d(channels, channels, 3, stride, 1, groups=channels))
        convolutions.append(nn.Conv2d(channels, output_channels, 1))
    return [nn.Sequential(convolution, nn.ReLU6(inplace=True)) for convolution in convolutions]


class YAMNet(nn.Module):
    """Google's YAMNet: MobileNet v1, trained on the AudioSet `classes`.

    It takes patches with both axes reversed, and has its kernels reversed too. PyTorch's padding at stride 2 then
    equals that of TensorFlow, which pads only the end of an axis.
    """

    def __init__(self, classes: list[str]) -> None:
        super().__init__()
        self.classes = classes
        self.mel_filters = nn.Linear(257, 64)  # for 512 points at 16 kHz; the bias is the offset of the logarithm
        self.layers = nn.Sequential(*_build_yamnet_layers(27))
        self.classifier = nn.Linear(1024, len(classes))

    def embed_patches(self, log_mel: Tensor) -> Tensor:
        """Map ``(patch_count, 96, 64)`` log-mel magnitudes to ``(patch_count, 1024)``."""
        return self.layers(log_mel.flip(1, 2)[:, None]).mean(dim=(2, 3))

    def classify_front_maps(self, maps: Tensor) -> Tensor:
        """Map the output of `YAMNetCounter.compute_front_maps` to logits, ``(item_count, 6, class_count)``."""
        patches = maps.permute(0, 2, 3, 1).unfold(1, PATCH_STEPS, PATCH_HOP_STEPS).movedim(-1, 2).flip(2)
        hidden = self.layers[FRONT_LAYER_COUNT:](patches.flatten(0, 1).permute(0, 3, 1, 2))
        return self.classifier(hidden.mean(dim=(2, 3))).unflatten(0, (len(maps), -1))

    def get_counter_weights(self, part: str) -> dict[str, Tensor]:
        """Return these weights as the state of a counter's `part`, "front" or "back", whose time runs forward."""
        layers = {"front": self.layers[:FRONT_LAYER_COUNT], "back": self.layers[FRONT_LAYER_COUNT:COUNTER_LAYER_COUNT]}
        state = nn.Sequential(*layers[part]).state_dict(prefix=f"{part}.")
        return {key: value.flip(2) if value.ndim == 4 else value for key, value in state.items()}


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
        layers = _build_yamnet_layers(COUNTER_LAYER_COUNT)
        self.front = nn.Sequential(*layers[:FRONT_LAYER_COUNT])
        self.back = nn.Sequential(*layers[FRONT_LAYER_COUNT:])
        self.moments = nn.Sequential(nn.Linear(4 * 512, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())
        self.summary = nn.Sequential(nn.Linear(3 * 256, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())
        self.tags_in_time = nn.Linear(256, len(classes))
        self.polyphony = nn.Linear(256, len(POLYPHONIES))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> CounterOutputs:
        """Map the output of `compute_yamnet_input` to logits. A class's tag is its maximum over time."""
        return self.classify_front_maps(self.compute_front_maps(x))

    def compute_front_maps(self, x: Tensor) -> Tensor:
        """Apply the front layers, giving ``(item_count, 256, 63, 8)``."""
        return torch.cat([self.front(chunk) for chunk in x.split(2)])  # so that they fit in the cache

    def classify_front_maps(self, front_maps: Tensor) -> CounterOutputs:
        """Apply the other layers."""
        maps = self.back(nn.functional.avg_pool2d(front_maps, (2, 1), ceil_mode=True))
        sequence = self.moments(maps.permute(0, 2, 3, 1).reshape(-1, 4 * 512)).unflatten(0, (len(maps), -1))
        logits = self.polyphony(self.summary(pool_over_time(sequence)))
        scale, slope = self.calibration
        polyphony = scale * logits + slope * torch.arange(len(POLYPHONIES), device=maps.device)
        tags_in_time = self.tags_in_time(sequence).mT
        return CounterOutputs(polyphony, tags_in_time.amax(dim=2), tags_in_time)
