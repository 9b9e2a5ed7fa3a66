"""Google's YAMNet (MobileNet v1, trained on AudioSet; Apache-2.0), frozen, in float32 from its int8 TFLite file."""

from pathlib import Path
from typing import Any

import numpy as np
import pooch
import tflite
import torch
from torch import Tensor, nn

from earmark import datasets
from earmark.polyphony.models import YAMNetCounter
from earmark_studies.polyphony.networks.inputs import Embedder

SAMPLE_RATE = 16_000
WINDOW_SIZE = 400
HOP = 160
FFT_SIZE = 512
PATCH_FRAMES = 96
PATCH_HOP = 80  # six patches then cover 5 s
EMBEDDING_SIZE = 1024
TENSOR_DTYPES = {tflite.TensorType.FLOAT32: "<f4", tflite.TensorType.INT32: "<i4", tflite.TensorType.INT8: "i1"}


class YAMNet(nn.Module):
    """Maps `(batch_size, sample_count)` audio at 16 kHz, of at least 0.975 s, to `(batch_size, 1024)`.

    Patch embeddings are pooled as CNN14 pools over time: the maximum plus the mean.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = tflite.Model.GetRootAs(path.read_bytes())
        graph = model.Subgraphs(0)
        self.convolutions = nn.Sequential()
        dense_layers = []
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            match tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()):
                case "CONV_2D":
                    self.convolutions.extend(_build_convolution(model, operator, is_depthwise=False))
                case "DEPTHWISE_CONV_2D":
                    self.convolutions.extend(_build_convolution(model, operator, is_depthwise=True))
                case "FULLY_CONNECTED":
                    dense_layers.append(_build_dense_layer(model, operator))
        # The first holds the 64 mel filters and the logarithm's offset; the second gives the 521 AudioSet logits.
        self.mel_filters, self.classifier = dense_layers
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.requires_grad_(False).eval()

    def forward(self, audio: Tensor) -> Tensor:
        embeddings = self.embed_patches(audio)
        return embeddings.amax(dim=1) + embeddings.mean(dim=1)

    def embed_patches(self, audio: Tensor) -> Tensor:
        """Return the embedding of each patch of 96 frames, `(batch_size, patch_count, 1024)`."""
        frames = audio.unfold(1, WINDOW_SIZE, HOP) * torch.hann_window(WINDOW_SIZE, device=audio.device)
        log_mel = self.mel_filters(torch.fft.rfft(frames, FFT_SIZE).abs()).log()
        patches = log_mel.unfold(1, PATCH_FRAMES, PATCH_HOP).mT  # (batch_size, patch_count, 96, 64)
        maps = self.convolutions(patches.flatten(0, 1)[:, None])
        return maps.mean(dim=(2, 3)).unflatten(0, patches.shape[:2])


def load_embedder() -> Embedder:
    """Load the registered file, which is fetched if it is missing; raise `DataUnavailableError` if that fails."""
    (path,) = datasets.fetch("yamnet")
    return Embedder(YAMNet(path), SAMPLE_RATE, pooch.file_hash(str(path)))


@torch.no_grad()
def copy_yamnet_weights(counter: YAMNetCounter) -> None:
    """Initialize a counter's convolutions with YAMNet's first ones; raise `DataUnavailableError` without its file.

    The counter's bands are in descending order, so that PyTorch's padding at stride 2 equals TensorFlow's.
    """
    (path,) = datasets.fetch("yamnet")
    layers, sources = ([x for x in model.modules() if isinstance(x, nn.Conv2d)] for model in (counter, YAMNet(path)))
    for layer, source in zip(layers, sources, strict=False):
        layer.load_state_dict({"weight": source.weight.flip(-1), "bias": source.bias})


def _build_convolution(model: Any, operator: Any, *, is_depthwise: bool) -> list[nn.Module]:
    """Build one convolution, whose batch norm is already folded in, with its padding and its ReLU6."""
    weight, bias = (_read_tensor(model, operator.Inputs(index)) for index in (1, 2))
    weight = weight.permute(3, 0, 1, 2) if is_depthwise else weight.permute(0, 3, 1, 2)
    graph = model.Subgraphs(0)
    _, input_height, _, input_channels = graph.Tensors(operator.Inputs(0)).ShapeAsNumpy().tolist()
    stride = input_height // graph.Tensors(operator.Outputs(0)).Shape(1)
    kernel_size = weight.shape[-1]
    padding = kernel_size // 2 if stride == 1 else 0
    groups = input_channels if is_depthwise else 1
    layer = nn.Conv2d(input_channels, len(weight), kernel_size, stride, padding, groups=groups, device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    # At stride 2, TensorFlow's "same" padding extends only the end of each axis.
    end_padding = [nn.ZeroPad2d((0, 1, 0, 1))] if stride == 2 else []
    return [*end_padding, layer, nn.ReLU6(inplace=True)]


def _build_dense_layer(model: Any, operator: Any) -> nn.Module:
    weight, bias = (_read_tensor(model, operator.Inputs(index)) for index in (1, 2))
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer


def _read_tensor(model: Any, index: int) -> Tensor:
    """Read a constant as float32. Quantization is symmetric, with one scale or one for each output channel."""
    tensor = model.Subgraphs(0).Tensors(index)
    values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(TENSOR_DTYPES[tensor.Type()])
    values = values.reshape(tensor.ShapeAsNumpy()).astype(np.float32)
    if tensor.Type() != tflite.TensorType.FLOAT32:
        scale_shape = [1] * values.ndim
        scale_shape[tensor.Quantization().QuantizedDimension()] = -1
        values *= tensor.Quantization().ScaleAsNumpy().reshape(scale_shape)
    return torch.from_numpy(values)
