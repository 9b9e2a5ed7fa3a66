"""Building the VGG and EfficientNet for training."""

from typing import Any

import torch
from torch import Tensor, nn

from earmark.datasets import DataUnavailableError
from earmark.polyphony.models import EFFICIENTNET, VGG, create_efficientnet


def build_vgg(outputs: int) -> VGG:
    """Build a VGG whose convolutions train in the blocked layout on AVX2, where other layouts have slow gradients."""
    model = VGG(outputs)
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        model.convolutions.register_forward_pre_hook(_convert_to_blocked)
        model.convolutions.register_forward_hook(lambda module, inputs, maps: maps.to_dense())
    return model


def _convert_to_blocked(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    return x.to_mkldnn() if module.training and x.is_cpu else x


def build_efficientnet(outputs: int, *, imagenet: bool) -> nn.Module:
    """Build EffNet, from random weights, or EffNetIN; raise DataUnavailableError if those cannot be fetched."""
    try:
        model: Any = create_efficientnet(outputs, imagenet=imagenet)
    except (OSError, RuntimeError) as error:
        cause = f"timm/{EFFICIENTNET} could not be fetched from huggingface.co ({type(error).__name__})"
        raise DataUnavailableError(f"{cause}; run again with a network") from error
    # timm scales this layer by its few outputs, which starts a short run from very large logits.
    model.get_classifier().reset_parameters()
    model.architecture = "efficientnet_b0"
    model.arguments = {"outputs": outputs}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.register_forward_pre_hook(_pad_small_maps)
    return model


def _pad_small_maps(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    """Pad a map that is lower than the kernel before the layer, whose own padding would make its gradient slow."""
    (x,) = inputs
    margin = layer.kernel_size[0] // 2
    is_small = x.shape[2] < layer.kernel_size[0]
    layer.padding = (0, 0) if is_small else (margin, margin)
    return nn.functional.pad(x, [margin] * 4) if is_small else x
