"""Training a frame detector on labelled blocks (Sec. 5.1), evaluating it on the test blocks, and saving the run."""

import math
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
from earmark.birds.features import CLIP_FRAMES, FRAME_S
from earmark.birds.models import apply_by_clip
from earmark.birds.scoring import count_event_matches, count_mask_matches, count_segment_matches
from earmark.io.disk_array import write_disk_array
from earmark.training import count_parameters, select_device, train_model
from earmark_studies.birds.data.catalog import get_dataset
from earmark_studies.birds.dcca.blocks import Block, Fold, View, concatenate_blocks
from earmark_studies.birds.dcca.cpu_kernels import enable_cpu_kernels
from earmark_studies.birds.experiments import BalancingExperiment, PaperExperiment
from earmark_studies.birds.methods import METHODS
from earmark_studies.birds.results import TrainingCost, build_cost_tables, build_run_tables, measure_cost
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
    def unlabelled_logits(self) -> list[Tensor]:
        """The logits of each unlabelled block. Read them only after training."""
        return [self.predict_logits(block) for block in self.fold.unlabelled]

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
    f1 = np.array([count_mask_matches(vocal, probability > threshold).f1 for threshold in THRESHOLDS])
    call_count = len(convert_frames_to_events(vocal))
    standard_error = np.sqrt(f1.max() * (1 - f1.max()) / call_count)
    candidates = THRESHOLDS[f1 >= f1.max() - standard_error]
    return float(candidates[np.abs(candidates - 0.5).argmin()])


class Trainer:
    """Trains the networks of one run, with checkpoints to resume from, and records each training's curve and cost."""

    def __init__(self, experiment: PaperExperiment | BalancingExperiment) -> None:
        self.experiment = experiment
        self.writer = experiment.create_writer()
        self.device = select_device(experiment.device)
        self.histories: list[pd.DataFrame] = []
        self.costs: dict[tuple[str, str], list[TrainingCost]] = {}  # for each method and network, that of each fold

    def train_network(
        self,
        method: str,
        network: str,
        model: nn.Module,
        compute_loss: Callable[[], Tensor],
        validate: Callable[[], float],
        steps: int,
    ) -> None:
        """Train a "detector" or "encoders" network, and keep the checkpoint with the highest `validate()`."""
        sizes = self.experiment.sizes
        is_detector = network == "detector"
        history = train_model(
            enable_cpu_kernels(model),
            compute_loss,
            steps=steps,
            learning_rate=sizes.detector_rate if is_detector else sizes.encoder_rate,
            validate=validate,
            validation_count=min(8, math.ceil(steps / 20)),
            label=f"{method} {network}",
            checkpoint_path=self.writer.create_checkpoint_path(),
        )
        self.histories.append(history.assign(method=method, network=network))
        batch_shape = (CROP_COUNT, CROP_FRAMES) if is_detector else (sizes.encoder_clips, CLIP_FRAMES)
        self.costs.setdefault((method, network), []).append(measure_cost(history, *batch_shape))

    def fit_detector(self, method: str, detector: Detector) -> Detector:
        """Train a detector on its fold's training blocks, and return it."""
        compute_loss = create_detection_loss(detector.model, detector.fold, detector.view)
        steps = self.experiment.sizes.detector_steps
        self.train_network(method, "detector", detector.model, compute_loss, detector.compute_validation_score, steps)
        return detector

    def save_run(
        self,
        selected: Sequence[str],
        detectors: Mapping[str, Sequence[Detector]],
        encoders: Mapping[str, Sequence[nn.ModuleDict]],
        skipped: Mapping[str, str],
        batches: pd.DataFrame,
    ) -> None:
        """Test the `selected` methods, and write the run. `detectors` and `encoders` have an item for each fold."""
        if missing := [name for name in selected if name not in detectors]:
            raise NotImplementedError(f"METHODS has a row for {', '.join(missing)}, but no cell adds it to `detectors`")
        evaluations = {name: [detector.evaluate_test_blocks() for detector in detectors[name]] for name in selected}
        parameters = self.experiment.stored_parameters
        tables = build_run_tables(evaluations, condition=parameters["condition"], seed=parameters["seed"])
        if self.histories:
            tables["training"] = pd.concat(self.histories)
        if len(batches):
            tables["batches"] = batches
        costs = {
            (name, fold_index + 1): self._list_costs(name, fold_index)
            for name in selected
            for fold_index in range(len(detectors[name]))
        }
        parameter_counts = {name: count_parameters(detectors[name][0].model) for name in selected}
        for name, pairs in encoders.items():
            parameter_counts[name] += count_parameters(pairs[0]["mic"])
        tables |= build_cost_tables(costs, parameter_counts)
        models, metadata = _collect_weights(detectors, encoders, get_dataset(self.experiment.dataset).max_hz)
        self.writer.save(tables, models, device=self.device, skipped=skipped, metadata=metadata)

    def _list_costs(self, method: str, fold_index: int) -> list[TrainingCost]:
        """A method's cost includes its teacher's."""
        counted = [method, "DCRNN*"] if METHODS[method].uses_teacher else [method]
        return [fold_costs[fold_index] for (name, _), fold_costs in self.costs.items() if name in counted]


def _collect_weights(
    detectors: Mapping[str, Sequence[Detector]], encoders: Mapping[str, Sequence[nn.Module]], max_hz: float | None
) -> tuple[dict[str, nn.Module], dict[str, dict[str, Any]]]:
    """Return the `models` and `metadata` of `RunWriter.save`."""
    models = {}
    metadata: dict[str, dict[str, Any]] = {}
    for method, fold_detectors in detectors.items():
        features = {"name": "spectrogram", "max_hz": max_hz} if METHODS[method].is_loadable else None
        for fold_index, detector in enumerate(fold_detectors):
            name = f"{method.replace('*', 'acc')}-fold{fold_index + 1}"
            models[name] = detector.model
            metadata[name] = {"features": features, "threshold": detector.threshold}
            if method in encoders:
                encoder_name = f"{method}-encoders-fold{fold_index + 1}"
                models[encoder_name] = encoders[method][fold_index]
                metadata[name]["encoder_file"] = f"{encoder_name}.safetensors"
    return models, metadata


def _locate_clip(clip: Block) -> dict[str, object]:
    return {"recording": clip.recording, "start_s": clip.start_s}


def _count_frames_by_threshold(clip: Block, probability: np.ndarray) -> pd.DataFrame:
    vocal = clip.vocal.numpy()
    rows = []
    for threshold in THRESHOLDS:
        counts = vars(count_mask_matches(vocal, probability > threshold))
        rows.append(_locate_clip(clip) | {"threshold": threshold, **counts, "tn": len(vocal) - sum(counts.values())})
    return pd.DataFrame(rows)


def _count_matches_by_unit(block: Block, estimate: pd.DataFrame) -> list[dict[str, object]]:
    reference = convert_frames_to_events(block.vocal)
    duration_s = len(block.vocal) * FRAME_S
    counts = {
        f"{frame_count} frames": count_segment_matches(
            reference, estimate, duration_s=duration_s, segment_s=frame_count * FRAME_S
        )
        for frame_count in SEGMENT_FRAMES
    }
    counts["event"] = count_event_matches(reference, estimate)
    return [{"unit": unit, **asdict(unit_counts)} for unit, unit_counts in counts.items()]
