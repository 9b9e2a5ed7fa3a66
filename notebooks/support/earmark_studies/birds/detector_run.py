"""The bookkeeping of `07_beyond`: its folds as waveforms, its checkpoints and costs, and its run directory."""

import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from earmark.birds import fine_tune
from earmark.birds.annotations.reader import split_labels
from earmark.birds.batches import CROP_SIZE, Mixer, Schedule, train_detector
from earmark.birds.events import convert_frames_to_events, rasterize_events
from earmark.birds.features import FRAME_S, HOP
from earmark.birds.finetuning import SCHEDULES as FINE_TUNING_SCHEDULES
from earmark.birds.levels import compute_otsu_logits, track_levels
from earmark.birds.loading import find_initial_weights
from earmark.birds.models import SUBFRAMES, SyllableDetector
from earmark.birds.recordings import Recording, divide_spans
from earmark.model_io import load_weights
from earmark.training import count_parameters, select_device
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.data.catalog import PARTS, DataRequest, get_dataset
from earmark_studies.birds.data.corpora import limit_band
from earmark_studies.birds.dcca.blocks import Block, Fold, check_labels, truncate_training_blocks
from earmark_studies.birds.dcca.detectors import VOCAL_WEIGHT, Detector
from earmark_studies.birds.experiments import EARMARK_SCHEDULES, PRETRAINED_WEIGHTS, DetectorExperiment
from earmark_studies.runs import format_caption

type AudioView = Callable[[Recording], np.ndarray]  # the `(channel_count, sample_count)` audio that a network gets


class DetectorRun:
    """One run of our detector. Its blocks hold labels only, and `read_block` gives their audio."""

    def __init__(self, experiment: DetectorExperiment) -> None:
        self.experiment = experiment
        self.writer = experiment.create_writer()
        self.method, *self.baselines = experiment.stored_parameters["methods"].split()
        self.schedule = EARMARK_SCHEDULES[experiment.budget]
        self.device = select_device(experiment.device)
        self.caption = f"{format_caption(experiment.dataset, experiment.budget)}, {experiment.condition}"
        self.histories: list[pd.DataFrame] = []
        self.costs: dict[int, list[results.TrainingCost]] = {}  # by the `id` of the fold

        dataset = get_dataset(experiment.dataset)
        ignore: Any = split_labels(experiment.ignore)
        request = DataRequest(experiment.dataset, experiment.condition, experiment.settings["minutes"], ignore=ignore)
        self.plan = dataset.plan(request)
        self._read_span = lru_cache(16)(lambda *span: limit_band(self.plan.read_span(*span), dataset.max_hz))

    @cached_property
    def folds(self) -> list[Fold]:
        folds = []
        for spans in self.plan.folds:
            fold = Fold(*([self._create_block(*span) for span in divide_spans(spans.get(part, []))] for part in PARTS))
            folds.append(truncate_training_blocks(fold, self.experiment.labelled_percent))
            check_labels(folds[-1])
        return folds

    def read_block(self, block: Block) -> Recording:
        """Return a block's audio, within the band of the paper's methods."""
        return self._read_span(block.recording, block.start_s, block.start_s + len(block.vocal) * FRAME_S)

    def train_detector(
        self,
        label: str,
        mixer: Mixer,
        get_audio: AudioView,
        fold: Fold,
        schedule: Schedule,
        vocal_weight: float = VOCAL_WEIGHT,
    ) -> Detector:
        """Train a network from the run's initial weights, and keep its best checkpoint on the validation blocks."""
        torch.manual_seed(self.experiment.seed)
        model = SyllableDetector()
        if self.method != "earmark-scratch":
            load_weights(model, PRETRAINED_WEIGHTS)
        detector = self._create_detector(model, get_audio, fold)
        options = {"label": label, "validate": detector.compute_validation_score, "validation_count": 4}
        checkpoint_path = self.writer.create_checkpoint_path()
        history = train_detector(
            model, mixer, schedule, vocal_weight=vocal_weight, checkpoint_path=checkpoint_path, **options
        )
        self._record_training(label, fold, history, schedule.batch_size)
        return detector

    def fine_tune_detector(self, recordings: Sequence[Recording], fold: Fold) -> Detector:
        """Return the pre-trained network after `fine_tune` on `recordings`; as it is, if there are none."""
        if not recordings:
            return self._create_detector(load_weights(SyllableDetector(), PRETRAINED_WEIGHTS), _get_mic, fold)
        named = [replace(recording, name=f"block {index}") for index, recording in enumerate(recordings)]
        options: dict[str, Any] = {"seed": self.experiment.seed, "device": self.experiment.device}
        start_s = time.monotonic()
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            result = fine_tune(named, directory, initial_run=PRETRAINED_WEIGHTS, **options)
            model = load_weights(SyllableDetector(), find_initial_weights(directory))
            history = pd.read_csv(result.run_directory / "training.csv")
        history.attrs["training_s"] = time.monotonic() - start_s
        self._record_training(self.method, fold, history, FINE_TUNING_SCHEDULES["quick"].batch_size)
        return self._create_detector(model, _get_mic, fold)

    def save(self, detectors: Sequence[Detector]) -> None:
        """Score each fold's detector and any baseline on the test blocks, and write the run."""
        thresholds = [self._get_threshold(detector) for detector in detectors]
        evaluations = {self.method: list(map(Detector.evaluate_test_blocks, detectors, thresholds, strict=True))}
        if self.baselines:
            evaluations["Otsu"] = [self._create_otsu_detector(fold).evaluate_test_blocks(0.5) for fold in self.folds]
        tables = results.build_run_tables(evaluations, condition=self.experiment.condition, seed=self.experiment.seed)
        costs = {(self.method, number): self.costs.get(id(fold), []) for number, fold in enumerate(self.folds, 1)}
        tables |= results.build_cost_tables(costs, {self.method: count_parameters(detectors[0].model)})
        if self.histories:
            tables["training"] = pd.concat(self.histories)
        names = [f"{self.method}-fold{number}" for number in range(1, len(detectors) + 1)]
        metadata = {
            name: {"features": "levels", "threshold": value} for name, value in zip(names, thresholds, strict=True)
        }
        models = {name: detector.model for name, detector in zip(names, detectors, strict=True)}
        self.writer.save(tables, models, device=self.device, metadata=metadata)

    def draw_example(self, detector: Detector) -> None:
        """Draw the most vocal clip of the first test block, with the detector's events."""
        block = detector.fold.test[0]
        clip = max(block.split_clips(), key=lambda clip: int(clip.vocal.sum()))
        start_s = clip.start_s - block.start_s
        detected = convert_frames_to_events(detector.predict_probability([block]) > self._get_threshold(detector))
        _, axes = plt.subplots(2, sharex=True, figsize=(10, 3), height_ratios=(3, 1))
        lanes = {"labels": convert_frames_to_events(block.vocal), self.method: detected}
        figures.draw_events(axes, self.read_block(clip).mic, lanes, start_s)
        axes[0].set_title(plots.escape_math(f"A test clip: {self.caption}"))
        plt.show()

    def _create_block(self, name: str, start_s: float, stop_s: float) -> Block:
        recording = self._read_span(name, start_s, stop_s)
        return Block(name, start_s, torch.from_numpy(rasterize_events(recording.events, len(recording.mic) // HOP)), ())

    def _create_detector(self, model: SyllableDetector, get_audio: AudioView, fold: Fold) -> Detector:
        def compute_frame_logits(block: Block) -> Tensor:
            """Take the most vocal channel. A frame's centre lies between its two middle subframes."""
            logits = torch.stack([model.predict_logits(track_levels(x)) for x in get_audio(self.read_block(block))])
            return logits.amax(dim=0).view(-1, SUBFRAMES)[:, 1:3].mean(dim=1)

        return Detector(model.to(self.device), compute_frame_logits, fold, lambda _, logits: logits)

    def _create_otsu_detector(self, fold: Fold) -> Detector:
        def compute_logits(block: Block) -> Tensor:
            return compute_otsu_logits(self.read_block(block).mic, slice(None), min_contrast_db=0)

        return Detector(torch.nn.Identity(), compute_logits, fold, lambda _, logits: logits)

    def _get_threshold(self, detector: Detector) -> float:
        return detector.threshold if self.experiment.method == "earmark" else 0.5

    def _record_training(self, label: str, fold: Fold, history: pd.DataFrame, batch_size: int) -> None:
        self.costs.setdefault(id(fold), []).append(results.measure_cost(history, batch_size, CROP_SIZE // HOP))
        self.histories.append(history.assign(network=label))


def _get_mic(recording: Recording) -> np.ndarray:
    return recording.mic[None]
