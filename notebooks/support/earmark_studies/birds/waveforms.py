"""Blocks whose two views are waveforms, and the detectors of `07_beyond` that take them."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import fft
from torch import Tensor, nn

from earmark.birds.energy import compute_otsu_logits
from earmark.birds.features import HOP, SAMPLE_RATE, compute_levels
from earmark.birds.models import SUBFRAMES, SyllableDetector
from earmark.birds.recordings import Recording, divide_spans
from earmark_studies.birds.data.catalog import DataPlan
from earmark_studies.birds.dcca.blocks import Block, Fold, View
from earmark_studies.birds.dcca.detectors import Detector


def limit_band(audio: np.ndarray, max_hz: float | None) -> np.ndarray:
    """Remove the frequencies above `max_hz` from ``(channel_count, sample_count)`` audio."""
    if max_hz is None:
        return audio
    sample_count = audio.shape[1]
    spectrum = fft.rfft(audio)[:, : round(sample_count * max_hz / SAMPLE_RATE)]
    return fft.irfft(spectrum, sample_count)


def split_into_frames(mic: np.ndarray, accelerometers: np.ndarray, max_hz: float | None) -> tuple[Tensor, Tensor]:
    """Return the samples of both views, each of shape ``(channel_count, HOP, frame_count)``."""
    frames = torch.from_numpy(limit_band(np.vstack([mic, accelerometers]), max_hz)).unfold(1, HOP, HOP).mT
    return frames[:1], frames[1:]


def join_frames(view: Tensor) -> np.ndarray:
    """Return a view's ``(channel_count, sample_count)`` audio."""
    return view.mT.flatten(1).numpy()


def iterate_training_recordings(plan: DataPlan, fold_index: int) -> Iterator[Recording]:
    """Yield a fold's labelled training audio with its events, whose times are finer than a block's frames."""
    for name, start_s, stop_s in divide_spans(plan.folds[fold_index]["train"]):
        source = plan.sources[name]
        yield (source() if callable(source) else source).extract_span(start_s, stop_s)


def create_detector(model: SyllableDetector, view: View, fold: Fold) -> Detector:
    """Score a view's most vocal channel by frame. A frame's centre lies between its two middle subframes."""

    def compute_frame_logits(_: nn.Module, frames: Tensor) -> Tensor:
        audio = torch.from_numpy(join_frames(frames)).to(model.merge.weight.device)
        logits = torch.stack([model.predict_logits(compute_levels(channel)) for channel in audio]).amax(dim=0)
        return logits.view(-1, SUBFRAMES)[:, 1:3].mean(dim=1)

    return Detector(model, view, fold, compute_frame_logits)


def create_otsu_detector(fold: Fold) -> Detector:
    """Return the baseline whose logit is a frame's level over its block's Otsu threshold, in dB."""

    def compute_margin(block: Block) -> Tensor:
        return compute_otsu_logits(join_frames(block.mic)[0], slice(None), min_contrast_db=0)

    return Detector(nn.Identity(), compute_margin, fold, lambda _, margin: margin)
