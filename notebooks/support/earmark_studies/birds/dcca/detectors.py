"""Training a frame detector on labelled blocks (Sec. 5.1), and evaluating it on the test blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor, nn

from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S
from earmark.birds.models import apply_by_clip
from earmark.birds.scoring import count_event_matches, count_segment_matches
from earmark.io.disk_array import write_disk_array
from earmark_studies.birds.dcca.blocks import Block, Fold, View, concatenate_blocks
from earmark_studies.spec_augment import apply_spec_augment

CROP_COUNT = 24  # in a batch
CROP_FRAMES = 48
VOCAL_WEIGHT = 3.0
THRESHOLDS = np.r_[1, 2, 5:100:5, 98, 99] / 100
SEGMENT_FRAMES = (1, 5, 20, 94)


def create_detection_loss(model: nn.Module, fold: Fold, view: View) -> Callable[[], Tensor]:
    """Return a function that draws masked half-second crops of the training blocks and computes their cross-entropy."""
    device = next(model.parameters()).device
    inputs = write_disk_array(view(block).T.numpy() for block in fold.train)
    crop_labels = concatenate_blocks(fold.train, "vocal").float().unfold(0, CROP_FRAMES, 1)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(VOCAL_WEIGHT, device=device))

    def compute_batch_loss() -> Tensor:
        starts = torch.randint(len(crop_labels), (CROP_COUNT,))
        crops = torch.from_numpy(np.stack([inputs[start : start + CROP_FRAMES] for start in starts.tolist()])).mT
        logits = model(apply_spec_augment(crops.to(device, non_blocking=True), frames=0.05))
        return criterion(logits, crop_labels[starts].to(device, non_blocking=True))

    return compute_batch_loss


@dataclass(frozen=True)
class Detector:
    """A frame classifier, with its view of the audio and its fold. `apply_model` computes the logits of a view."""

    model: nn.Module
    view: View
    fold: Fold
    apply_model: Callable[[nn.Module, Tensor], Tensor] = apply_by_clip

    def predict_logits(self, block: Block) -> Tensor:
        """Return the logit of each frame."""
        return self.apply_model(self.model, self.view(block))

    def predict_probability(self, blocks: list[Block]) -> np.ndarray:
        """Return the probability of each frame of the concatenated blocks."""
        return torch.cat([self.predict_logits(block) for block in blocks]).sigmoid().numpy()

    def compute_validation_score(self) -> float:
        """Return the average precision on the validation blocks."""
        blocks = self.fold.validation
        return float(average_precision_score(concatenate_blocks(blocks, "vocal"), self.predict_probability(blocks)))

    @cached_property
    def threshold(self) -> float:
        """The result of `select_threshold` on the validation blocks. Read it only after training."""
        blocks = self.fold.validation
        return select_threshold(concatenate_blocks(blocks, "vocal").numpy(), self.predict_probability(blocks))

    def evaluate_test_blocks(self, threshold: float | None = None) -> dict[str, pd.DataFrame]:
        """Return the counts and predictions that the analyses need. No label is copied into them."""
        threshold = threshold or self.threshold
        counts = []
        segments = []
        events = []
        examples = []
        for block_index, block in enumerate(self.fold.test):
            probability = self.predict_probability([block])
            estimate = convert_frames_to_events(probability > threshold)
            segments += _count_matches_by_unit(block, estimate)
            event_frames = (estimate / FRAME_S).round().astype(int).set_axis(["start_frame", "stop_frame"], axis=1)
            events.append(event_frames.assign(block=block_index))
            for clip in block.split_clips():
                clip_probability, probability = np.split(probability, [len(clip.vocal)])
                counts.append(_count_frames_by_threshold(clip, clip_probability))
                examples.append((clip, clip_probability))
        example_clip, example_probability = max(examples, key=lambda example: example[0].vocal.sum())
        example = {"threshold": threshold, "probability": example_probability.astype(float).round(3)}
        return {
            "counts": pd.concat(counts).assign(chosen=lambda table: (table.threshold == threshold).astype(int)),
            "segments": pd.DataFrame(segments).groupby("unit", sort=False).sum().reset_index(),
            "events": pd.concat(events),
            "example": pd.DataFrame(_locate_clip(example_clip) | example),
        }


def select_threshold(vocal: np.ndarray, probability: np.ndarray) -> float:
    """Return the value in `THRESHOLDS` nearest to 0.5 whose frame F1 is within one standard error of the highest.

    The error counts each call as one sample. With few calls, the highest F1 alone would follow their noise.
    """
    detected = probability > THRESHOLDS[:, None]
    f1 = 2 * (detected & vocal).sum(axis=1) / (detected.sum(axis=1) + vocal.sum())
    call_count = len(convert_frames_to_events(vocal))
    standard_error = np.sqrt(f1.max() * (1 - f1.max()) / call_count)
    candidates = THRESHOLDS[f1 >= f1.max() - standard_error]
    return float(candidates[np.abs(candidates - 0.5).argmin()])


def collect_weights(
    detectors: Mapping[str, Sequence[Detector]],
    encoders: Mapping[str, Sequence[nn.Module]],
    detector_inputs: Mapping[str, Any],
) -> tuple[dict[str, nn.Module], dict[str, dict[str, Any]]]:
    """Return the `models` and `metadata` of `RunWriter.save`. `detector_inputs` holds `features` of `save_weights`."""
    models = {}
    metadata = {}
    for method, fold_detectors in detectors.items():
        for fold_index, detector in enumerate(fold_detectors):
            name = f"{method.replace('*', 'acc')}-fold{fold_index + 1}"
            models[name] = detector.model
            metadata[name] = {"features": detector_inputs.get(method), "threshold": detector.threshold}
            if method in encoders:
                encoder_name = f"{method}-encoders-fold{fold_index + 1}"
                models[encoder_name] = encoders[method][fold_index]
                metadata[name]["encoder_file"] = f"{encoder_name}.safetensors"
    return models, metadata


def _locate_clip(clip: Block) -> dict[str, object]:
    return {"recording": clip.recording, "start_s": clip.start_s}


def _count_frames_by_threshold(clip: Block, probability: np.ndarray) -> pd.DataFrame:
    vocal = clip.vocal.numpy()
    detected = probability > THRESHOLDS[:, None]
    masks = {"tp": detected & vocal, "fp": detected & ~vocal, "fn": ~detected & vocal, "tn": ~detected & ~vocal}
    counts = {name: mask.sum(axis=1) for name, mask in masks.items()}
    return pd.DataFrame(_locate_clip(clip) | {"threshold": THRESHOLDS} | counts)


def _count_matches_by_unit(block: Block, estimate: pd.DataFrame) -> list[dict[str, object]]:
    reference = convert_frames_to_events(block.vocal)
    duration_s = len(block.vocal) * FRAME_S
    counts = {
        f"{frames} frames": count_segment_matches(
            reference, estimate, duration_s=duration_s, segment_s=frames * FRAME_S
        )
        for frames in SEGMENT_FRAMES
    }
    counts["event"] = count_event_matches(reference, estimate)
    return [{"unit": unit, **asdict(unit_counts)} for unit, unit_counts in counts.items()]
