"""The networks of Kumar et al., Sec. 6, and earmark's detector.

Each takes ``(batch_size, ..., band_count, frame_count)`` and preserves the frame count. Attribute names are the keys
of stored weights, and the order of the layers fixes their seeded initialization. Feature maps are channels-last: with
so few channels, memory order determines the speed. Only 2-D layers keep that order, so layers over time have one row.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from earmark.birds.features import BAND_COUNT, CLIP_FRAMES, split_clips
from earmark.birds.levels import LEVEL_BAND_HZ, SONG_BANDS, Levels

EMBEDDING_SIZE = 50
CHUNK_FRAMES = 6000
CHUNK_CLIPS = CHUNK_FRAMES // CLIP_FRAMES

SUBFRAMES = 4
CONTEXT_FRAMES = 84  # on each side, that a logit of `SyllableDetector` depends on
LEVEL_RANGE = 14  # natural logarithm of power: 61 dB under the loud level
SPECTRAL_SHAPES = [(2, 16, 5, 2), (16, 16, 3), (16, 32, 3)]
DILATIONS = (1, 2, 4, 8, 16, 32, 1)  # 0.7 s of context on each side


class DCRNN(nn.Module):
    """Three convolutions that pool over frequency, then a bidirectional GRU.

    Parameters
    ----------
    bands : int
        Rows of the input: 257 for a spectrogram, 50 for an embedding.
    width : int
        The number of GRU units, and of filters in the first and last convolution; the second has twice as many.
    dropout : float
        The probability of zeroing each input of the GRU in training.
    """

    architecture = "dcrnn"

    def __init__(self, bands: int = BAND_COUNT, *, width: int = 8, dropout: float = 0.0) -> None:
        super().__init__()
        self.arguments = {"bands": bands, "width": width, "dropout": dropout}
        blocks = []
        for inputs, outputs in itertools.pairwise([1, width, 2 * width, width]):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            blocks.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d((1, 2)), nn.ReLU()))
        self.blocks = nn.Sequential(*blocks).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dropout = nn.Dropout(dropout)
        self.gru = nn.GRU(bands // 8 * width, width, batch_first=True, bidirectional=True)
        self.output = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(batch_size, bands, frame_count)`` to logits of shape ``(batch_size, frame_count)``."""
        images = x.mT.contiguous()[..., None].permute(0, 3, 1, 2)  # (batch, 1, frames, bands)
        sequence = self.dropout(self.blocks(images).permute(0, 2, 3, 1).flatten(2))
        forward_states, backward_states = self.gru(sequence)[0].chunk(2, dim=2)
        return self.output(forward_states * backward_states)[..., 0]

    def predict_logits(self, features: Tensor, frames: slice) -> Tensor:
        """Compute the logits of some frames of a ``(bands, frame_count)`` recording."""
        return apply_by_clip(self, features)[frames]


class Encoder(nn.Module):
    """One view's f_theta: four convolutions over time, on an input of `bands` rows."""

    def __init__(self, bands: int = BAND_COUNT) -> None:
        super().__init__()
        blocks = []
        for inputs, outputs in itertools.pairwise([bands, 128, 128, 128, EMBEDDING_SIZE]):
            convolution = nn.Conv2d(inputs, outputs, (1, 3), padding=(0, 1))
            blocks.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)))
        self.blocks = nn.Sequential(*blocks).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(batch_size, bands, frame_count)`` to embeddings of shape ``(batch_size, 50, frame_count)``."""
        rows = x.mT.contiguous()[:, None].permute(0, 3, 1, 2)  # (batch, bands, 1, frames)
        return self.blocks(rows)[:, :, 0]


@torch.no_grad()
def apply_by_clip(model: nn.Module, x: Tensor) -> Tensor:
    """Apply a model to a ``(band_count, frame_count)`` input of any length, in clips of 4 s."""
    device = next(model.parameters()).device
    clips = split_clips(x)
    remainder = x[None, :, len(clips) * CLIP_FRAMES :]
    batches = [batch for batch in (*clips.split(CHUNK_CLIPS), remainder) if batch.numel()]
    outputs = [output for batch in batches for output in model(batch.to(device)).cpu()]
    return torch.cat(outputs, dim=-1)


def compute_embedding(encoder: nn.Module, spectrogram: Tensor) -> Tensor:
    """Compute the log-compressed embedding H1; without compression, wing flaps can exceed any call by far.

    Parameters
    ----------
    encoder : Encoder
        Microphone encoder, in evaluation mode.
    spectrogram : Tensor, shape (257, frame_count)
        Level above each band's median, in units of 10 dB.

    Returns
    -------
    Tensor, shape (50, frame_count)
    """
    return (1000 * apply_by_clip(encoder, spectrogram)).log1p() / 5


def build_spectral_layer(inputs: int, outputs: int, band_count: int, time_stride: int = 1) -> nn.Module:
    """Build a convolution `band_count` wide that halves the bands, a batch norm and a ReLU."""
    kernel_size = (2 + time_stride, band_count)
    convolution = nn.Conv2d(inputs, outputs, kernel_size, (time_stride, 2), (1, band_count // 2), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def build_temporal_layer(inputs: int, outputs: int, kernel_size: int, dilation: int) -> nn.Module:
    """Build a batch norm, a ReLU and a convolution over time that preserves the frame count."""
    padding = kernel_size // 2 * dilation
    convolution = nn.Conv2d(inputs, outputs, (1, kernel_size), padding=(0, padding), dilation=(1, dilation))
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution)


@torch.no_grad()
def predict_in_chunks(forward: Callable[[slice], Tensor], frames: range, overlap: int, subframes: int = 1) -> Tensor:
    """Join the logits of chunks with `overlap` frames of context. `forward` maps a span to a batch of one."""
    logits = []
    for start in frames[::CHUNK_FRAMES]:
        stop = min(start + CHUNK_FRAMES, frames.stop)
        first = max(start - overlap, 0)
        chunk = forward(slice(first, stop + overlap))
        logits.append(chunk[0, subframes * (start - first) : subframes * (stop - first)])
    return torch.cat(logits).cpu()


class SyllableDetector(nn.Module):
    """Three 2-D convolutions over time and frequency, then dilated ones over time that also see the envelope.

    Parameters
    ----------
    width : int
        The number of channels of the layers over time.
    """

    architecture = "syllable"

    def __init__(self, *, width: int = 64) -> None:
        super().__init__()
        self.arguments = {"width": width}
        self.spectral = nn.Sequential(*(build_spectral_layer(*shape) for shape in SPECTRAL_SHAPES))
        self.merge = nn.Conv2d(32 * len(LEVEL_BAND_HZ) // 8, width, 1)
        self.envelope = nn.Conv2d(4, width, (1, 6), (1, 2), (0, 2))
        self.context = nn.ModuleList(build_temporal_layer(width, width, 3, dilation) for dilation in DILATIONS)
        self.output = build_temporal_layer(width, SUBFRAMES, 1, 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, levels: Levels) -> Tensor:
        """Map the spectra of `frame_count` frames to logits of shape ``(batch_size, 4 * frame_count)``."""
        whitened = (levels.power / levels.noise_floor).add_(1)
        envelopes = _compute_envelopes(levels, whitened)
        above_floor = whitened.log_()
        below_loud = (above_floor + ((levels.noise_floor / levels.loud_level).log() + LEVEL_RANGE)).relu_()
        images = torch.stack([above_floor, below_loud], dim=3).permute(0, 3, 1, 2)
        rows = self.spectral(images).permute(0, 2, 3, 1).flatten(2)[:, None].permute(0, 3, 1, 2)
        x = self.merge(rows) + self.envelope(envelopes)
        for layer in self.context:
            x = layer(x).add_(x)
        return self.output(x).permute(0, 2, 3, 1).flatten(1)

    def predict_logits(self, levels: Levels, frames: slice = slice(None)) -> Tensor:
        """Compute the logits of some frames of one recording."""

        def compute_logits(span: slice) -> Tensor:
            chunk = levels.slice_steps(slice(2 * span.start, 2 * span.stop))
            return self(Levels(*(tensor.to(self.merge.weight.device) for tensor in chunk)))

        frame_count = levels.power.shape[1] // 2
        return predict_in_chunks(
            compute_logits, range(frame_count)[frames], overlap=CONTEXT_FRAMES, subframes=SUBFRAMES
        )


def _compute_envelopes(levels: Levels, whitened: Tensor) -> Tensor:
    """Compute the broadband level relative to the floor, the loud level, and the peaks within 40 and 170 ms."""
    above_floor = whitened[..., SONG_BANDS].mean(dim=2).log()
    level = (levels.power[..., SONG_BANDS].mean(dim=2) / levels.loud_level[..., 0] + 1e-7).log()
    below_peaks = [level - nn.functional.max_pool1d(level, 2 * radius + 1, 1, radius) for radius in (8, 32)]
    envelopes = torch.stack([above_floor - 4, level + 6, *below_peaks], dim=2) / 3
    return envelopes[:, None].permute(0, 3, 1, 2)
