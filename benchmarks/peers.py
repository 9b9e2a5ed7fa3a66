"""Each task, done by earmark and by its baseline on the same input.

`python benchmarks/peers.py [NAME ...]` prints a row of JSON for each benchmark. A `prepare_` function returns the two
callables and says how their results agree; it raises if they should agree and do not. A row whose baseline is not
installed has no times, and gives the reason under `agreement`.
"""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import librosa
import numpy as np
import pandas as pd
import pyloudnorm
import torch
from inputs import write_audio, write_cage_clips, write_cage_file, write_mixture_file
from torch import Tensor, nn

from earmark.birds import detect, detect_directory, score_events
from earmark.birds.features import BAND_COUNT, CLIP_FRAMES, FRAME_S
from earmark.birds.models import DCRNN, Encoder
from earmark.io.audio import read_audio
from earmark.losses import cca_loss, compute_canonical_correlations
from earmark.polyphony import count
from earmark.polyphony.features import SAMPLE_RATE, SAMPLES, compute_log_mel
from earmark.validation import check_choice
from earmark_studies.birds.dcca.cpu_kernels import enable_cpu_kernels
from earmark_studies.birds.dcca.detectors import CROP_COUNT, CROP_FRAMES
from earmark_studies.birds.dcca.probe import flatten_frames
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.simulator import simulate_stem

MIN_DURATION_S = 6
MIN_REPEATS = 3
DROPOUT = 0.2  # as in 03_dcca_vs_bdcca
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
rng = np.random.default_rng(0)


class Comparison(NamedTuple):
    run_earmark: Callable[[], object]
    run_baseline: Callable[[], object]
    agreement: str


class Benchmark(NamedTuple):
    prepare: Callable[[], Comparison]
    work: str
    baseline: str
    required_module: str


def import_keras_models() -> ModuleType:
    """Import the Keras networks, after giving TensorFlow as many threads as torch."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
    import keras_models

    return keras_models


def build_training_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def prepare_dcrnn_step(band_count: int) -> Comparison:
    spectrograms = rng.standard_normal((CROP_COUNT, band_count, CROP_FRAMES), np.float32)
    labels = np.float32(rng.random((CROP_COUNT, CROP_FRAMES)) < 0.1)
    model = enable_cpu_kernels(DCRNN(band_count, dropout=DROPOUT))
    keras_model = import_keras_models().build_dcrnn(band_count, CROP_FRAMES, DROPOUT)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count == sum(np.prod(weight.shape) for weight in keras_model.trainable_weights)

    def compute_loss() -> Tensor:
        return nn.BCEWithLogitsLoss()(model(torch.from_numpy(spectrograms)), torch.from_numpy(labels))

    run_baseline = partial(keras_model.train_on_batch, spectrograms[..., None], labels[..., None])
    return Comparison(build_training_step(model, compute_loss), run_baseline, "as many parameters")


def prepare_bdcca_step(clip_count: int) -> Comparison:
    views = rng.standard_normal((2, clip_count, CLIP_FRAMES, BAND_COUNT), np.float32)
    keras_models = import_keras_models()
    encoders = enable_cpu_kernels(nn.ModuleList([Encoder(), Encoder()]))

    def compute_embeddings() -> list[Tensor]:
        return [flatten_frames(encoder(torch.from_numpy(x).mT)) for encoder, x in zip(encoders, views, strict=True)]

    embeddings = [embedding.detach() for embedding in compute_embeddings()]
    expected = -keras_models.compute_correlation_loss(np.hstack(embeddings))
    np.testing.assert_allclose(compute_canonical_correlations(*embeddings).norm(), expected, rtol=1e-3)
    run_earmark = build_training_step(encoders, lambda: cca_loss(*compute_embeddings()))
    run_baseline = partial(keras_models.build_encoders().train_on_batch, list(views), np.zeros(clip_count))
    return Comparison(run_earmark, run_baseline, "the same correlations")


def prepare_loss() -> Comparison:
    from cca_zoo.deep.objectives import CCALoss

    h1 = torch.randn(12_000, 50, generator=torch.Generator().manual_seed(0))
    h2 = h1.roll(1, 1) + h1.roll(1, 0)
    views = [h1.requires_grad_(), h2.requires_grad_()]
    baseline_loss = CCALoss(1e-4)
    squared_sum = compute_canonical_correlations(*views).square().sum().float()
    torch.testing.assert_close(squared_sum, -baseline_loss(views), rtol=1e-3, atol=0)
    return Comparison(
        lambda: torch.autograd.grad(cca_loss(*views), views),
        lambda: torch.autograd.grad(baseline_loss(views), views),
        "the same correlations",
    )


def prepare_detect() -> Comparison:
    path = write_cage_file(Path(TEMPORARY_DIRECTORY.name, "cage.wav"), minutes=10)
    model = import_keras_models().build_dcrnn()

    def run_baseline() -> np.ndarray:
        audio, _ = librosa.load(path, sr=24_000)
        decibels = librosa.amplitude_to_db(np.abs(librosa.stft(audio, n_fft=512, hop_length=256)))
        clips = decibels[:, : decibels.shape[1] // 375 * 375].reshape(257, -1, 375, 1).swapaxes(0, 1)
        is_vocal = model.predict(clips, verbose=0).ravel() > 0.5
        return np.flatnonzero(np.diff(is_vocal, prepend=False, append=False)).reshape(-1, 2) * FRAME_S

    return Comparison(partial(detect, path), run_baseline, "other networks")


def prepare_detect_directory(clip_count: int) -> Comparison:
    directory = write_cage_clips(Path(TEMPORARY_DIRECTORY.name, "clips"), clip_count=clip_count)
    clips = (read_audio(path, sample_rate=24_000) for path in sorted(directory.iterdir()))
    path = write_audio(Path(TEMPORARY_DIRECTORY.name, "clips.wav"), clips, 24_000)

    def run_earmark() -> pd.DataFrame:
        return detect_directory(directory, tempfile.mkdtemp(dir=TEMPORARY_DIRECTORY.name))

    return Comparison(run_earmark, partial(detect, path), "the same audio")


def compute_librosa_log_mel(audio: np.ndarray) -> np.ndarray:
    power = librosa.feature.melspectrogram(y=audio, sr=SAMPLE_RATE, n_fft=1024, hop_length=441, n_mels=128)
    decibels = librosa.power_to_db(power, ref=np.max, amin=1e-20)
    return (decibels - decibels.min()) / np.ptp(decibels)


def prepare_count() -> Comparison:
    import timm

    path = write_mixture_file(Path(TEMPORARY_DIRECTORY.name, "mixtures.wav"), minutes=10)
    # As in the paper, one network counts and another tags.
    counter, tagger = (timm.create_model("efficientnet_b0", in_chans=1, num_classes=size).eval() for size in (6, 26))

    @torch.no_grad()
    def run_baseline() -> list[tuple[Tensor, Tensor]]:
        audio, _ = librosa.load(path, sr=SAMPLE_RATE)
        log_mels = np.stack([compute_librosa_log_mel(window) for window in audio.reshape(-1, SAMPLES)])
        batches = torch.from_numpy(log_mels)[:, None].split(8)
        return [(counter(batch).argmax(dim=1) + 1, tagger(batch) > 0) for batch in batches]

    return Comparison(partial(count, path), run_baseline, "other networks")


def prepare_mixtures() -> Comparison:
    stems = load_stems("simulated")["train"]
    meter = pyloudnorm.Meter(SAMPLE_RATE)
    raw_audio = {stem.name: np.float32(simulate_stem(stem.label, int(stem.name.split("-")[1]))) for stem in stems}
    mixtures = mixing.draw_mixtures(stems, per_polyphony=16, seed=0)

    def render_with_pyloudnorm(mixture: mixing.Mixture) -> np.ndarray:
        mix = np.zeros(SAMPLES, np.float32)
        for part in mixture.parts:
            audio = raw_audio[part.stem.name]
            audio = pyloudnorm.normalize.loudness(audio, meter.integrated_loudness(audio), -12)
            excerpt = audio[max(-part.start, 0) : SAMPLES - part.start]
            mix[max(part.start, 0) :][: len(excerpt)] += excerpt * 10 ** (part.gain_db / 20)
        return mix / np.abs(mix).max()

    def run_baseline() -> list[np.ndarray]:
        return [compute_librosa_log_mel(render_with_pyloudnorm(mixture)) for mixture in mixtures]

    def run_earmark() -> Tensor:
        batches = (mixtures[start : start + 16] for start in range(0, len(mixtures), 16))
        return torch.cat([compute_log_mel(mixing.render_mixtures(batch)) for batch in batches])

    np.testing.assert_allclose(run_earmark(), run_baseline(), atol=1e-3)
    return Comparison(run_earmark, run_baseline, "the same features")


def prepare_scores(duration_s: float, event_count: int) -> Comparison:
    from sed_eval import sound_event

    onsets = np.sort(rng.uniform(0.1, duration_s - 1, event_count))
    reference = np.column_stack([onsets, onsets + rng.uniform(0.05, 0.3, event_count)])
    estimate = np.sort(reference + rng.normal(0, 0.015, reference.shape))
    tables = [pd.DataFrame(times, columns=["onset_s", "offset_s"]) for times in (reference, estimate)]
    event_lists = [
        [{"event_label": "call", "onset": onset, "offset": offset} for onset, offset in times.tolist()]
        for times in (reference, estimate)
    ]
    run_earmark = partial(score_events, *tables, duration_s=duration_s)
    scores = run_earmark()

    def run_baseline() -> None:
        by_segment = sound_event.SegmentBasedMetrics(["call"], FRAME_S).evaluate(*event_lists, duration_s)
        by_event = sound_event.EventBasedMetrics(["call"], t_collar=0.025, percentage_of_length=0.2)
        by_event.evaluate(*event_lists)
        for counts, expected in ((scores.segments, by_segment.overall), (scores.events, by_event.overall)):
            assert counts.tp == expected["Ntp"]
            assert counts.tp + counts.fp == expected["Nsys"]
            assert counts.tp + counts.fn == expected["Nref"]

    return Comparison(run_earmark, run_baseline, "the same counts")


BENCHMARKS = {
    # The batches of 03_dcca_vs_bdcca: crops of a spectrogram or an embedding, and 8 clips, or 32 at the paper budget.
    "dcrnn": Benchmark(partial(prepare_dcrnn_step, 257), "DCRNN training step, 24 x 257 x 48", "Keras", "tensorflow"),
    "dcrnn-embedding": Benchmark(
        partial(prepare_dcrnn_step, 50), "DCRNN training step, 24 x 50 x 48", "Keras", "tensorflow"
    ),
    "bdcca": Benchmark(
        partial(prepare_bdcca_step, 8), "b-DCCA training step, 8 x 257 x 375", "Keras, the release's loss", "tensorflow"
    ),
    "bdcca-paper": Benchmark(
        partial(prepare_bdcca_step, 32),
        "b-DCCA training step, 32 x 257 x 375",
        "Keras, the release's loss",
        "tensorflow",
    ),
    "loss": Benchmark(prepare_loss, "cca_loss and its gradient, 12,000 x 50", "cca-zoo", "cca_zoo"),
    "detect": Benchmark(prepare_detect, "detect, 10 minutes", "librosa, Keras DCRNN", "tensorflow"),
    "directory": Benchmark(
        partial(prepare_detect_directory, 2000), "detect_directory, 2,000 files of 5 s", "detect, one file", "earmark"
    ),
    "count": Benchmark(prepare_count, "count, 10 minutes", "librosa, two EfficientNet-B0", "timm"),
    "mixtures": Benchmark(prepare_mixtures, "96 training mixtures with features", "pyloudnorm, librosa", "librosa"),
    "half-hour": Benchmark(
        partial(prepare_scores, 1800, 1500), "Scores, half an hour, 1,500 events", "sed_eval", "sed_eval"
    ),
    "hour": Benchmark(partial(prepare_scores, 3600, 3000), "Scores, an hour, 3,000 events", "sed_eval", "sed_eval"),
}


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_benchmark(benchmark: Benchmark) -> dict[str, Any]:
    """Return the median times. The two sides alternate, so that both run under the same machine load."""
    row = {"work": benchmark.work, "baseline": benchmark.baseline}
    if find_spec(benchmark.required_module) is None:
        reason = f"not run: {benchmark.required_module} is not installed in Python {sys.version.split()[0]}"
        return row | {"ours_s": np.nan, "baseline_s": np.nan, "agreement": reason}
    *sides, agreement = benchmark.prepare()
    timings = [[time_call(side) for side in sides]]
    if benchmark.baseline != "sed_eval":  # pure Python needs no warm-up, and takes long
        timings.clear()
        while len(timings) < MIN_REPEATS or np.sum(timings) < MIN_DURATION_S:
            timings.append([time_call(side) for side in sides])
    ours_s, baseline_s = np.median(timings, axis=0)
    return row | {"ours_s": ours_s, "baseline_s": baseline_s, "agreement": agreement}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or list(BENCHMARKS)
    for name in names:
        check_choice("NAME", name, BENCHMARKS)
    for name in names:
        print(json.dumps(measure_benchmark(BENCHMARKS[name])), flush=True)
