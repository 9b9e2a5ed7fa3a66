"""Loading a trained detector: the shipped one, or one from a run directory.

The metadata of a weights file names a key of `ARCHITECTURES` and a key of `FEATURES`. An architecture has a method
``predict_logits(features, frames)``. A feature function maps 24 kHz audio to a tensor with frames on its last axis.
`SyllableDetector` always takes the features ``levels``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from earmark import model_io
from earmark.birds.features import HOP, compute_spectrogram
from earmark.birds.legacy import DilatedDetector, compute_whitened_power, infer_metadata
from earmark.birds.levels import BAND_LIMITS_HZ, OTSU_BAND_HZ, compute_otsu_logits, track_levels
from earmark.birds.models import CONTEXT_FRAMES, DCRNN, SUBFRAMES, Encoder, SyllableDetector, compute_embedding
from earmark.birds.syllable_types import TypeClassifier
from earmark.io.files import compute_file_checksum
from earmark.model_io import WEIGHTS_SUFFIX
from earmark.runs import find_single_run
from earmark.tensor_ops import fuse_batch_norm
from earmark.validation import check_choice

ARCHITECTURES = {network.architecture: network for network in (DCRNN, DilatedDetector, SyllableDetector)}
FEATURES: dict[str, Callable] = {"spectrogram": compute_spectrogram, "whitened_power": compute_whitened_power}
# In order of preference. Their weights also load without metadata.
METHODS = ("earmark", "DCRNN", "b-DCCA", "DCCA")


@dataclass(frozen=True)
class FrameClassifier:
    """A detector. `compute_logits` maps 24 kHz audio and a slice of its frames to `subframes` logits a frame."""

    compute_logits: Callable[[np.ndarray, slice], Tensor]
    threshold: float
    subframes: int = 1
    band_hz: tuple[float, float] = (0, np.inf)
    peak_margin: float = 0  # an event's highest logit must exceed the threshold's by this much
    speed_factor: float = 1
    types: TypeClassifier | None = None
    checksum: str = ""  # of the files that it was loaded from


OTSU = FrameClassifier(compute_otsu_logits, threshold=0.5, band_hz=OTSU_BAND_HZ)


def create_syllable_classifier(model: SyllableDetector, metadata: dict[str, Any]) -> FrameClassifier:
    """Wrap a network that is in evaluation mode, with the settings in the metadata of its weights."""

    def compute_logits(audio: np.ndarray, frames: slice) -> Tensor:
        # The network has never met an input whose two ends are within its context; it has met digital silence.
        frame_range = range(len(audio) // HOP)[frames]
        padding = CONTEXT_FRAMES if len(audio) < CONTEXT_FRAMES * HOP else 0
        levels = track_levels(np.pad(audio, padding * HOP) if padding else audio)
        return model.predict_logits(levels, slice(frame_range.start + padding, frame_range.stop + padding))

    settings = {name: metadata[name] for name in ("threshold", "peak_margin", "speed_factor") if name in metadata}
    return FrameClassifier(compute_logits, subframes=SUBFRAMES, band_hz=BAND_LIMITS_HZ, **settings)


def load_classifier(run: str | Path | None = None, method: str | None = None) -> FrameClassifier:
    """Load the shipped detector, Otsu's, or the first fold's detector of a run, with its threshold."""
    if method == "Otsu":
        return OTSU
    if run is None:
        check_choice("Without a run, method", method or "earmark", ["earmark", "Otsu"])
        return _load_shipped_classifier()
    run_directory = find_single_run(run, "birds")
    thresholds = _read_thresholds(run_directory)
    described = [path for path in sorted(run_directory.glob(f"[!.]*{WEIGHTS_SUFFIX}")) if model_io.read_metadata(path)]
    described_methods = [path.name.removesuffix(WEIGHTS_SUFFIX) for path in described]
    methods = [name for name in METHODS if name in thresholds or name in described_methods]
    methods += [name for name in described_methods if name not in METHODS]
    if not methods:
        raise ValueError(f"{run_directory} holds none of the detectors {', '.join(METHODS)}")
    method = method or methods[0]
    check_choice("method", method, methods)
    path = run_directory / f"{method}{WEIGHTS_SUFFIX}"
    metadata = model_io.read_metadata(path) or infer_metadata(path, method)
    if metadata.get("threshold") is None:
        if method not in thresholds:
            raise ValueError(f"Neither {path} nor counts.csv gives a threshold for {method}")
        metadata["threshold"] = thresholds[method]
    return _build_classifier(path, metadata)


def find_initial_weights(initial_run: str | Path | None) -> Path:
    """Return the weights of a run's `SyllableDetector`, that file itself, or by default the shipped ones."""
    if not initial_run:
        return model_io.SHIPPED_WEIGHTS / "detector.safetensors"
    is_file = Path(initial_run).suffix == ".safetensors"
    paths = [Path(initial_run)] if is_file else find_single_run(initial_run, "birds").glob(f"earmark*{WEIGHTS_SUFFIX}")
    for path in sorted(paths):
        if model_io.read_metadata(path).get("architecture") == SyllableDetector.architecture:
            return path
    raise ValueError(
        f"initial_run {initial_run} holds no weights of the shipped detector's network. "
        "Give a new run of 07_beyond, fine_tune or train_detector, or leave it empty for the shipped weights"
    )


@cache
def _load_shipped_classifier() -> FrameClassifier:
    path = model_io.SHIPPED_WEIGHTS / "detector.safetensors"
    return _build_classifier(path, model_io.read_metadata(path))


def _build_classifier(path: Path, metadata: dict[str, Any]) -> FrameClassifier:
    classifier = replace(_build_detector(path, metadata), checksum=compute_file_checksum(path))
    if "types_file" not in metadata:
        return classifier
    types_path = path.with_name(metadata["types_file"])
    architectures = {TypeClassifier.architecture: TypeClassifier}
    types: Any = model_io.load_model(types_path, model_io.read_metadata(types_path), architectures)
    return replace(classifier, types=types, checksum=classifier.checksum + compute_file_checksum(types_path))


def _build_detector(path: Path, metadata: dict[str, Any]) -> FrameClassifier:
    model: Any = fuse_batch_norm(model_io.load_model(path, metadata, ARCHITECTURES))
    if isinstance(model, SyllableDetector):
        return create_syllable_classifier(model, metadata)
    compute_features = model_io.bind_features(path, metadata, FEATURES)
    encoder = None
    if "encoder_file" in metadata:
        with model_io.preserve_rng_state():
            encoder = model_io.load_weights(Encoder(), path.with_name(metadata["encoder_file"]), prefix="mic.")

    def compute_logits(audio: np.ndarray, frames: slice) -> Tensor:
        features = compute_features(audio)
        logits = model.predict_logits(features if encoder is None else compute_embedding(encoder, features), frames)
        if metadata["features"]["name"] == "spectrogram":
            # Digital silence is all zeros there. No network is trained on that, so its output would be arbitrary.
            logits = logits.masked_fill(~features[:, frames].any(dim=0), -torch.inf)
        return logits

    return FrameClassifier(compute_logits, metadata["threshold"])


def _read_thresholds(run_directory: Path) -> dict[str, float]:
    """Read the threshold that each method chose in the first fold."""
    path = run_directory / "counts.csv"
    if not path.exists():
        return {}
    chosen = pd.read_csv(path).query("fold == 1 and chosen == 1")
    return chosen.groupby("method").threshold.first().to_dict()
