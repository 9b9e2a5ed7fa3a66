"""Adapting the shipped detector to a user's recordings."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from earmark.birds.batches import BirdMixer, Schedule, create_labelled_clip, train_detector
from earmark.birds.detection import detect_in_recording
from earmark.birds.directories import load_directory_recordings
from earmark.birds.loading import ARCHITECTURES, OTSU, FrameClassifier, create_syllable_classifier, find_initial_weights
from earmark.birds.recordings import AnyRecording, Recording, compute_checksum, hold_out_recordings
from earmark.birds.scoring import score_recordings
from earmark.io.files import compute_file_checksum
from earmark.io.tables import read_csv
from earmark.model_io import load_model, read_metadata
from earmark.runs import RunWriter, get_dataset_name
from earmark.training import SEEDS, select_device
from earmark.validation import check_choice

SCHEDULES = {"quick": Schedule(300, 8, 1e-3), "standard": Schedule(1500, 8, 1e-3)}


@dataclass(frozen=True)
class FineTuningResult:
    """The `run_directory` that `detect` takes as `run`, and the `scores` on audio that was not trained on."""

    run_directory: Path
    scores: pd.DataFrame


def fine_tune(
    dataset: str | Path | Sequence[AnyRecording],
    output_dir: str | Path,
    *,
    initial_run: str | Path = "",
    ignore: Sequence[str] = (),
    budget: str = "quick",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    test: Sequence[Recording] = (),
    name: str = "",
) -> FineTuningResult:
    """Adapt the detector to labelled recordings, and save it as a run."""
    check_choice("budget", budget, SCHEDULES)
    if seed not in SEEDS:
        raise ValueError(f"seed must be a whole number from 0 to {SEEDS[-1]}, not {seed!r}")
    torch_device = select_device(device)
    initial_path = find_initial_weights(initial_run)
    recordings: Sequence[AnyRecording]
    if isinstance(dataset, str | Path):
        recordings = load_directory_recordings(dataset, ignore)
        name = name or get_dataset_name(dataset)
    else:
        recordings = dataset
    parameters = {"dataset": name or "recordings", "initial_run": str(initial_run), "ignore": ",".join(ignore)}
    writer = RunWriter(
        Path(output_dir, f"{parameters['dataset']}-finetuned"),
        "birds",
        parameters | {"budget": budget, "seed": seed},
        asdict(SCHEDULES[budget]) | {"initial_weights": compute_file_checksum(initial_path)},
        lambda: {"recordings": compute_checksum([*recordings, *test])},
        overwrite=overwrite,
    )
    if not writer.is_finished():
        training, held_out = hold_out_recordings(recordings)
        metadata = read_metadata(initial_path)
        initial_model: Any = load_model(initial_path, metadata, ARCHITECTURES)
        torch.manual_seed(seed)
        model = copy.deepcopy(initial_model).to(torch_device)
        mixer = BirdMixer(list(map(create_labelled_clip, training)), SCHEDULES[budget].batch_size, torch_device)
        history = train_detector(model, mixer, SCHEDULES[budget], checkpoint_path=writer.create_checkpoint_path())
        classifiers = {
            "Otsu": OTSU,
            "before": create_syllable_classifier(initial_model, metadata),
            "after": create_syllable_classifier(model, metadata | {"threshold": 0.5}),
        }
        scores = pd.DataFrame(
            {"part": part, "method": method, **score_classifier(classifier, part_recordings)}
            for part, part_recordings in {"held-out": held_out, "test": test}.items()
            for method, classifier in classifiers.items()
            if part_recordings
        )
        f1 = scores[scores.part == "held-out"].set_index("method").f1
        selected = "after" if f1["after"] > f1["before"] else "before"
        decision = {"threshold": classifiers[selected].threshold, "peak_margin": classifiers[selected].peak_margin}
        writer.save(
            {"table": scores.assign(kept=scores.method == selected), "training": history},
            {"earmark-fold1": model if selected == "after" else initial_model},
            device=torch_device,
            metadata={"earmark-fold1": {"features": metadata["features"], **decision}},
        )
    return FineTuningResult(writer.run_directory, read_csv(writer.run_directory / "table.csv"))


def score_classifier(classifier: FrameClassifier, recordings: Sequence[Recording]) -> dict[str, float]:
    """Score a detector's events in labelled recordings."""
    return score_recordings(recordings, [detect_in_recording(classifier, recording) for recording in recordings])
