"""CPU time to learn Bird0's syllables from its first minute: `fine_tune` beside vak's TweetyNet, each on one thread.

`python benchmarks/syllables.py [INITIAL_RUN]` prints a row of JSON for `fine_tune`, and one for each of vak's
checkpoints up to the first that matches its error, or up to `TIMEOUT_S`. Imports and scoring on the test audio are not
timed. INITIAL_RUN is a run of `batch/train_detector` without Bengalese finches; by default one is trained, untimed.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import attrs
import dask
import lightning
import numpy as np
import pandas as pd
import soundfile
import torch
import vak
from vak.transforms import frame_labels
from vak.transforms.defaults.frame_classification import InferItemTransform

from earmark.birds import Recording, fine_tune
from earmark.birds.events import TIME_COLUMNS, crop_events
from earmark.birds.finetuning import score_classifier
from earmark.birds.loading import load_classifier
from earmark.birds.scoring import score_recordings
from earmark.datasets import get_data_directory
from earmark.io.audio import read_audio
from earmark_studies.birds.data.corpora import BENGALESE_SAMPLE_RATE, FINE_TUNING_SPLITS, SPECIES
from earmark_studies.jobs import Job, execute_notebook, find_pending_jobs, get_notebook_path
from earmark_studies.runs import get_output_root

TIMEOUT_S = 400  # of vak's CPU time
CHECKPOINT_STEPS = 100
PRETRAINING = {"dataset": "everything", "budget": "standard", "without": "bengalese-finch", "steps": 2500}

# The settings of vak's tutorial, gy6or6_train.toml, with the spectrogram of its gy6or6_train_better.toml.
SPECTROGRAM = {"fft_size": 512, "step_size": 64, "transform_type": "log_spect", "freq_cutoffs": [500, 8000]}
MODEL = {"name": "TweetyNet", "network": {"hidden_size": 256}, "optimizer": {"lr": 1e-3}, "loss": {}, "metrics": {}}
WINDOW_SIZE = 176
BATCH_SIZE = 8
# Those of the tutorial's prediction and evaluation, each also without the vote. A checkpoint gets its best.
POSTPROCESSING = [
    {"majority_vote": majority_vote, "min_segment_dur": duration_s}
    for majority_vote in (True, False)
    for duration_s in (0.01, 0.02)
]
FRAME_S = SPECTROGRAM["step_size"] / BENGALESE_SAMPLE_RATE
MIN_GAP_S = 3 * FRAME_S  # without background frames between two notes, the majority vote joins them


def print_row(method: str, step: int, cpu_s: float, error_rate: float) -> None:
    row = {"method": method, "step": step, "cpu_s": cpu_s, "syllable_error_rate": error_rate}
    print(json.dumps(row), file=sys.__stdout__, flush=True)


def pretrain_detector() -> Path:
    """Train a detector without Bengalese finches, unless that run is finished, and return its directory."""
    job = Job("batch/train_detector", PRETRAINING, get_output_root() / "birds/without-bengalese-finch")
    if find_pending_jobs([job]):
        execute_notebook(get_notebook_path(job.notebook), job.output_dir / "report.ipynb", job.notebook_parameters)
    return job.output_dir


def measure_fine_tune(training: list[Recording], test: list[Recording], initial_run: Path, directory: Path) -> float:
    """Print the row of `fine_tune` with its default options, and return its error rate."""
    start_s = time.process_time()
    run_directory = fine_tune(training, directory, initial_run=initial_run, device="cpu").run_directory
    cpu_s = time.process_time() - start_s
    error_rate = score_classifier(load_classifier(run_directory), test)["syllable_error_rate"]
    print_row("fine_tune", int(pd.read_csv(run_directory / "training.csv").step.max()), cpu_s, error_rate)
    return error_rate


def read_labelled_audio(recording: Recording) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the start and the original samples of each run of adjoining sequences. vak has no unlabelled frames."""
    path = get_data_directory() / "songbirds" / SPECIES["bengalese-finch"] / "Wave" / recording.name
    spans = recording.labelled_spans
    for _, run in spans.groupby((spans.onset_s > spans.offset_s.shift() + FRAME_S).cumsum()):
        span_s = (run.onset_s.min(), run.offset_s.max())
        yield span_s[0], read_audio(path, sample_rate=BENGALESE_SAMPLE_RATE, span_s=span_s)


def write_vak_files(recordings: list[Recording], directory: Path) -> None:
    """Write the labelled audio, with annotations in crowsetta's format `simple-seq`."""
    for recording in recordings:
        for index, (start_s, audio) in enumerate(read_labelled_audio(recording)):
            path = directory / f"{index}-{recording.name}"
            soundfile.write(path, audio, BENGALESE_SAMPLE_RATE)
            events = crop_events(recording.events, start_s, start_s + len(audio) / BENGALESE_SAMPLE_RATE)
            offsets_s = np.fmin(events.offset_s, events.onset_s.shift(-1) - MIN_GAP_S)
            events.assign(offset_s=offsets_s).to_csv(f"{path}.csv", index=False)


class CheckpointScorer(lightning.Callback):
    """Scores TweetyNet on `test`, and stops its training at `target_error_rate` or `TIMEOUT_S`."""

    def __init__(self, test: list[Recording], target_error_rate: float) -> None:
        self.test = test
        self.target_error_rate = target_error_rate
        self.spectrograms = [
            [(start_s, *compute_spectrogram(audio)) for start_s, audio in read_labelled_audio(recording)]
            for recording in test
        ]
        self.start_s = time.process_time()

    def on_train_batch_end(self, trainer: lightning.Trainer, model: lightning.LightningModule, *_: object) -> None:
        if trainer.global_step % CHECKPOINT_STEPS:
            return
        cpu_s = time.process_time() - self.start_s
        standardizer = trainer.train_dataloader.dataset.item_transform.frames_transform.transforms[0]
        error_rate = self.compute_error_rate(model.eval(), InferItemTransform(WINDOW_SIZE, standardizer))
        model.train()
        print_row("vak", trainer.global_step, cpu_s, error_rate)
        trainer.should_stop = error_rate <= self.target_error_rate or cpu_s >= TIMEOUT_S
        self.start_s = time.process_time() - cpu_s

    @torch.no_grad()
    def compute_error_rate(self, model: lightning.LightningModule, transform: InferItemTransform) -> float:
        """Predict as `vak predict` does, and return the lowest error rate of `POSTPROCESSING`."""
        estimates = [[] for _ in POSTPROCESSING]
        for spectrograms in self.spectrograms:
            predictions = []
            for start_s, frames, times_s in spectrograms:
                item = transform(frames)
                classes = model.network(item["frames"]).argmax(dim=1).flatten().numpy()[item["padding_mask"]]
                predictions.append((classes, start_s + times_s))
            for tables, options in zip(estimates, POSTPROCESSING, strict=True):
                tables.append(pd.concat(extract_events(*pair, model.labelmap, options) for pair in predictions))
        return min(score_recordings(self.test, tables)["syllable_error_rate"] for tables in estimates)


def compute_spectrogram(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return vak's frames and their times."""
    frames, _, times_s = vak.prep.spectrogram_dataset.spect.spectrogram(audio, BENGALESE_SAMPLE_RATE, **SPECTROGRAM)
    return frames, times_s


def extract_events(classes: np.ndarray, times_s: np.ndarray, labelmap: dict, options: dict) -> pd.DataFrame:
    classes = frame_labels.postprocess(classes, FRAME_S, labelmap["background"], **options)
    segments = frame_labels.to_segments(classes, labelmap, times_s)
    columns = {name: [] if x is None else x for name, x in zip(["label", *TIME_COLUMNS], segments, strict=True)}
    return pd.DataFrame(columns)


def measure_vak(training: list[Recording], test: list[Recording], target_error_rate: float, directory: Path) -> None:
    """Run `vak prep` and `vak train` in this process.

    Two replacements favour vak: all of `training` is trained on, and no time goes to validation or to saving weights.
    """
    write_vak_files(training, directory)
    labels = {label for recording in training for label in recording.events.label}
    scorer = CheckpointScorer(test, target_error_rate)
    preparation = vak.prep.frame_classification.frame_classification
    with (
        dask.config.set(scheduler="synchronous"),
        patch.object(preparation, "assign_samples_to_splits", lambda _, files, *__: files.assign(split="train")),
        patch.object(vak.train.frame_classification, "get_train_callbacks", return_value=[scorer]),
        patch.object(lightning.Trainer, "save_checkpoint"),
    ):
        _, dataset_path = preparation.prep_frame_classification_dataset(
            directory,
            input_type="spect",
            purpose="train",
            audio_format="wav",
            spect_params=attrs.asdict(vak.config.SpectParamsConfig(**SPECTROGRAM)),
            annot_format="simple-seq",
            labelset=labels,
        )
        vak.train.frame_classification.train_frame_classification_model(
            MODEL,
            {"name": None, "path": dataset_path, "params": {"window_size": WINDOW_SIZE}},
            {"accelerator": "cpu", "devices": 1},
            BATCH_SIZE,
            num_epochs=50,  # as in TweetyNet's paper; the scorer stops far earlier
            num_workers=0,
            results_path=directory,
        )


if __name__ == "__main__":
    initial_run = Path(sys.argv[1]) if any(sys.argv[1:]) else pretrain_detector()
    torch.set_num_threads(1)
    training, test = FINE_TUNING_SPLITS["bengalese-finch-types"]()
    with tempfile.TemporaryDirectory() as earmark_directory, tempfile.TemporaryDirectory() as vak_directory:
        error_rate = measure_fine_tune(training, test, initial_run, Path(earmark_directory))
        torch.manual_seed(0)
        with redirect_stdout(sys.stderr):  # vak's log and progress bars
            measure_vak(training, test, error_rate, Path(vak_directory))
