"""Loading a trained counter: the shipped one, or one from a run directory.

The metadata of a weights file names a key of `ARCHITECTURES` and a key of `FEATURES`. A feature function maps
``(item_count, sample_count)`` audio at 22,050 Hz to the network's input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from earmark import model_io
from earmark.polyphony import naming
from earmark.polyphony.features import compute_log_mel, compute_yamnet_input
from earmark.polyphony.legacy import ResNetCounter, compute_mel_input
from earmark.polyphony.models import VGG, YAMNet, YAMNetCounter, create_efficientnet
from earmark.runs import find_single_run, read_description
from earmark.validation import check_choice

ARCHITECTURES: dict[str, Any] = {network.architecture: network for network in (YAMNetCounter, ResNetCounter, VGG)}
ARCHITECTURES["efficientnet_b0"] = create_efficientnet
FEATURES: dict[str, Callable[..., Tensor]] = {
    "yamnet_input": compute_yamnet_input,
    "mel_input": compute_mel_input,
    "log_mel": lambda audio, shrink: nn.functional.avg_pool2d(compute_log_mel(audio), shrink)[:, None],
}
TAG_WEIGHTS = {"esc50": 0.3, "esc10": 0}  # of each shipped counter's tags in its names
YAMNET_PATH = model_io.SHIPPED_WEIGHTS / "yamnet.safetensors"
PAPER_ARCHITECTURES = {"VGG": "vgg", "EffNet": "efficientnet_b0", "EffNetIN": "efficientnet_b0"}


@dataclass(frozen=True)
class CountingModel:
    """A trained network. `classes` is empty if it names none; it names those whose probability exceeds `threshold`."""

    path: Path
    model: nn.Module
    compute_features: Callable[[Tensor], Tensor]
    classes: list[str]
    threshold: float

    @torch.no_grad()
    def predict_probabilities(self, audio: Tensor) -> Tensor:
        """Map ``(item_count, sample_count)`` audio to the probabilities of the 6 polyphonies, then of the classes."""
        outputs = self.model(self.compute_features(audio))
        if isinstance(outputs, Tensor):
            return outputs.softmax(dim=1)
        return torch.cat([outputs.polyphony.softmax(dim=1), outputs.tags.sigmoid()], dim=1)


@dataclass(frozen=True)
class ShippedCountingModel(CountingModel):
    """A counter whose `classes` are `naming.NAMES`, scored by the rest of YAMNet on the counter's front layers."""

    model: YAMNetCounter
    yamnet: YAMNet
    name_scorer: naming.NameScorer

    @torch.no_grad()
    def predict_probabilities(self, audio: Tensor) -> Tensor:
        """Map ``(item_count, sample_count)`` audio to the probabilities of the 6 polyphonies, then name scores."""
        front_maps = self.model.compute_front_maps(self.compute_features(audio))
        outputs = self.model.classify_front_maps(front_maps)
        patch_probabilities = self.yamnet.classify_front_maps(front_maps).sigmoid()
        scores = self.name_scorer.compute_scores(patch_probabilities, outputs.tags.sigmoid())
        return torch.cat([outputs.polyphony.softmax(dim=1), scores], dim=1)


def load_yamnet() -> YAMNet:
    """Load the shipped YAMNet, frozen and in float32. The file has int8 weights, each with a ``_scale`` tensor."""
    stored = model_io.read_weights(YAMNET_PATH)
    weights = {key: value for key, value in stored.items() if not key.endswith("_scale")}
    for key, value in weights.items():
        if value.dtype == torch.int8:
            weights[key] = value * stored[f"{key}_scale"]
    with model_io.preserve_rng_state():
        yamnet = YAMNet(model_io.read_metadata(YAMNET_PATH)["classes"])
    yamnet.load_state_dict(weights)
    return yamnet.requires_grad_(False).eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_counter(run: str | Path | None = None, weights: str | None = None) -> CountingModel:
    """Load the explicit counter of a run, or one of the shipped sets of weights."""
    if run is None:
        return _load_shipped_counter("esc50" if weights is None else weights)
    if weights is not None:
        raise ValueError(f"Give either run or weights, not both: run is {run} and weights is {weights!r}")
    path = find_single_run(run, "polyphony") / "explicit.safetensors"
    metadata = model_io.read_metadata(path) if path.exists() else {}
    metadata = metadata or _infer_metadata(path)
    model = model_io.load_model(path, metadata, ARCHITECTURES)
    classes = metadata["arguments"]["classes"] if isinstance(model, YAMNetCounter) else []
    return CountingModel(
        path, model, model_io.bind_features(path, metadata, FEATURES), classes, metadata.get("threshold") or 0
    )


@cache
def _load_shipped_counter(weights: str) -> ShippedCountingModel:
    """Load a counter's file, which omits the front layers as they are YAMNet's."""
    check_choice("weights", weights, TAG_WEIGHTS)
    path = model_io.SHIPPED_WEIGHTS / f"counter-{weights}.safetensors"
    tag_classes = model_io.read_metadata(path)["arguments"]["classes"]
    yamnet = load_yamnet()
    with model_io.preserve_rng_state():
        model = YAMNetCounter(tag_classes).eval()
        name_scorer = naming.NameScorer(yamnet.classes, tag_classes, TAG_WEIGHTS[weights])
    model.load_state_dict(model_io.read_weights(path) | yamnet.get_counter_weights("front"))
    return ShippedCountingModel(path, model, compute_yamnet_input, naming.NAMES, naming.THRESHOLD, yamnet, name_scorer)


def _infer_metadata(path: Path) -> dict[str, Any]:
    """Describe a file without metadata from its run's method and settings."""
    description = read_description(path.parent)
    method = description["parameters"]["method"]
    if method == "earmark":
        arguments = {"classes": len(model_io.read_weights(path)["tags.bias"])}
        return {"architecture": "counter", "arguments": arguments, "features": {"name": "mel_input"}}
    if method not in PAPER_ARCHITECTURES:
        raise ValueError(f"{path.parent} is a run of {method}; count takes one of earmark, VGG, EffNet or EffNetIN")
    features = {"name": "log_mel", "shrink": description["settings"]["shrink"]}
    return {"architecture": PAPER_ARCHITECTURES[method], "arguments": {"outputs": 6}, "features": features}
