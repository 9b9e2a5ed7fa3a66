"""The detector of version 0.1.0 and its features, which stored runs still need."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from earmark import model_io
from earmark.birds.features import BAND_COUNT, MIN_POWER, compute_stft, find_silent_frames
from earmark.birds.models import EMBEDDING_SIZE, build_spectral_layer, build_temporal_layer, predict_in_chunks
from earmark.model_io import WEIGHTS_SUFFIX
from earmark.tensor_ops import compute_power

WHITENED_BINS = slice(6, 166)  # 280 to 7,750 Hz, which 16 kHz audio still holds
WHITENED_BAND_COUNT = WHITENED_BINS.stop - WHITENED_BINS.start
NOISE_FRACTION = 0.2  # of the frames
MIN_NOISE_FRAMES = 16
DILATED_SPECTRAL_SHAPES = [(1, 16, 7), (16, 16, 3), (16, 32, 3)]


def compute_whitened_power(audio: np.ndarray) -> Tensor:
    """Compute the input of `DilatedDetector`: each band's power in units of its noise, shape ``(160, frame_count)``.

    The noise floor is the mean of the quietest frames, so it is found even in a file that is mostly song. Digital
    silence is excluded from it, and bands that resampling has emptied stay near zero.
    """
    spectrum = compute_stft(audio)
    power = compute_power(spectrum[WHITENED_BINS])
    mean_power = power.mean(dim=0)
    candidates = torch.nonzero(~find_silent_frames(mean_power, compute_power(spectrum[0]), dynamic_range_db=100))[:, 0]
    if not len(candidates):
        return power
    loudness = power.sqrt().sqrt_().mean(dim=0)
    noise_frame_count = max(MIN_NOISE_FRAMES, round(NOISE_FRACTION * len(candidates)))
    noise_frames = candidates[loudness[candidates].argsort()[:noise_frame_count]]
    noise_floor = power[:, noise_frames].mean(dim=1, keepdim=True)
    empty_band_power = 1e-3 * float(noise_floor.quantile(0.75))
    rounding_power = 1e-14 * float(mean_power.max())
    return power / noise_floor.clamp_min(max(empty_band_power, rounding_power, MIN_POWER))


class DilatedDetector(nn.Module):
    """The detector in runs of version 0.1.0: three 2-D convolutions, then dilated ones over time.

    Parameters
    ----------
    width : int
        The number of channels of the layers over time.
    """

    architecture = "dilated"

    def __init__(self, *, width: int = 64) -> None:
        super().__init__()
        self.harmonics = nn.Sequential(*(build_spectral_layer(*shape) for shape in DILATED_SPECTRAL_SHAPES))
        self.merge = nn.Conv2d(32 * WHITENED_BAND_COUNT // 8, width, 1)
        self.context = nn.ModuleList(build_temporal_layer(width, width, 3, dilation) for dilation in (1, 2, 4, 8, 1))
        self.output = build_temporal_layer(width, 1, 1, 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, power: Tensor) -> Tensor:
        """Map the output of `compute_whitened_power` to logits of shape ``(1, frame_count)``."""
        maps = self.harmonics((power.T + 1).log()[None, None])
        x = self.merge(maps.permute(0, 2, 3, 1).flatten(2)[:, None].permute(0, 3, 1, 2))
        for layer in self.context:
            x = layer(x).add_(x)
        return self.output(x).flatten(1)

    def predict_logits(self, power: Tensor, frames: slice = slice(None)) -> Tensor:
        """Compute the logits of some frames of a ``(160, frame_count)`` recording."""
        return predict_in_chunks(lambda span: self(power[:, span]), range(power.shape[1])[frames], overlap=32)


def infer_metadata(path: Path, method: str) -> dict[str, Any]:
    """Describe a file without metadata from its method's name and its tensor shapes."""
    weights = model_io.read_weights(path)
    if method == "earmark":
        arguments = {"width": len(weights["merge.bias"])}
        return {"architecture": "dilated", "arguments": arguments, "features": {"name": "whitened_power"}}
    arguments = {
        "bands": BAND_COUNT if method == "DCRNN" else EMBEDDING_SIZE,
        "width": weights["output.weight"].shape[1],
    }
    metadata = {"architecture": "dcrnn", "arguments": arguments, "features": {"name": "spectrogram"}}
    if method != "DCRNN":
        metadata["encoder_file"] = f"{method}-encoders{WEIGHTS_SUFFIX}"
    return metadata
