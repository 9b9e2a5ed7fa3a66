"""Adapting the shipped detector to a user's recordings, from their labels or from their accelerometers."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from earmark.birds.annotations.reader import Labels, drop_labels, split_labels
from earmark.birds.annotations.rows import format_names
from earmark.birds.batches import (
    LABEL_SIZE,
    BirdMixer,
    Clip,
    Schedule,
    assign_fraction,
    create_clip,
    create_labelled_clip,
    predict_teacher_labels,
    train_detector,
)
from earmark.birds.detection import detect_in_recording
from earmark.birds.directories import load_directory_recordings
from earmark.birds.events import TIME_COLUMNS, find_mask_spans, find_overlaps
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.loading import (
    ARCHITECTURES,
    OTSU,
    FrameClassifier,
    create_syllable_classifier,
    find_initial_weights,
)
from earmark.birds.recordings import (
    AnyRecording,
    Recording,
    check_speed_factor,
    compute_checksum,
    divide_spans,
    hold_out_recordings,
    select_speed_factor,
    split_by_recording,
)
from earmark.birds.scoring import count_confusions, score_recordings
from earmark.birds.syllable_types import MIN_EXAMPLE_COUNT, TypeClassifier, count_examples, train_type_classifier
from earmark.io.files import compute_file_checksum
from earmark.io.tables import read_csv
from earmark.model_io import load_model, read_metadata
from earmark.runs import RunWriter, get_dataset_name
from earmark.training import SEEDS, select_device
from earmark.validation import check_choice

SCHEDULES = {"quick": Schedule(300, 8, 2e-3), "standard": Schedule(1500, 8, 2e-3)}
DETECTOR_NAME = "earmark-fold1"
DECISION_RULE = {"threshold": 0.5, "peak_margin": 1.5}  # of fine-tuned weights
RESULT_TABLES = ("table", "confusion", "notes")
LIMIT_HOURS = 2  # of labelled audio, which is held in memory
EVENT_F1_TOLERANCE = 0.02  # the loss that a larger gain in frame F1 may outweigh
MIN_HELD_OUT_EVENTS = 30
MIN_UNLABELLED_EVENTS = 8  # outside the labels, for a recording to count as partly labelled
LABEL_MARGIN_S = 0.02
MAX_TEACHER_S = 3600  # of unlabelled audio, spread evenly; the quick budget's crops add up to 80 minutes
TEACHER_VOCAL_WEIGHT = 2
TEACHER_CROP_RATIO = 0.5  # of the crops with the teacher's labels to those with the user's
TEACHER_HELD_OUT_FRACTION = 0.1  # at the end of each block
NO_LABELS_NOTE = (
    "There are no annotations, so the scores are against the teacher's events. They show how well the microphone alone "
    "matches both sensors, and not whether either is right. To measure that, label a file and use score_events"
)


@dataclass(frozen=True)
class FineTuningResult:
    """What `fine_tune` returns. Its docstring describes the fields."""

    run_directory: Path
    scores: pd.DataFrame
    confusion: pd.DataFrame
    notes: list[str]


def fine_tune(
    dataset: str | Path | Sequence[str | Path] | Sequence[AnyRecording],
    output_dir: str | Path,
    *,
    initial_run: str | Path | None = None,
    ignore: Labels = (),
    annotation_dir: str | Path | None = None,
    syllable_types: bool = True,
    speed_factor: float | None = None,
    budget: str = "quick",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    test: Sequence[AnyRecording] = (),
    name: str | None = None,
) -> FineTuningResult:
    """Adapt the detector to your recordings, and save it as a run for ``detect(path, run=output_dir)``.

    Recordings with annotations are trained on, except for a held-out part. Those without any are used if they have
    accelerometer files: the initial detector labels them from both kinds of sensor. A finished run is not trained
    again.

    Parameters
    ----------
    dataset : str, Path, or a list of audio files or of `Recording`
        A directory of audio with its annotations, its accelerometer files, or both. It may have up to two hours of
        labelled audio, at the analysed speed.
    output_dir : str or Path
        The run's directory is created in it.
    initial_run : str or Path, optional
        A run to start from, in place of the shipped weights.
    ignore : str, number or iterable of them, optional
        Labels that are not vocalizations, as in `read_events`.
    annotation_dir : str or Path, optional
        The `output_dir` of `detect_directory`, with the tables that you have corrected. Exported tables are never
        trained on without it.
    syllable_types : bool, optional
        Whether to learn the labels too, if there are two or more.
    speed_factor : float, optional
        As in `detect`. By default it is chosen from the pitch of the labelled events, and is 1 for birdsong.
    budget : {"quick", "standard"}, optional
        "standard" trains five times as long.
    seed : int, optional
        The seed of the batches.
    device : {"auto", "cpu", "cuda"}, optional
        Where to train.
    overwrite : bool, optional
        Replace a finished run of the same name.
    test : list of Recording, optional
        Labelled recordings that are only scored.
    name : str, optional
        The dataset's name in the run; by default that of its directory.

    Returns
    -------
    FineTuningResult
        `run_directory`; `scores`, a table with the frame and event scores of Otsu's method and of the detector before
        and after, the syllable error rate, and which detector is `kept`; `confusion`, the count of each
        labelled and detected type; and `notes`, which are also issued as warnings.

    Raises
    ------
    ValueError
        If a file or an argument is invalid, or the dataset has neither annotations nor accelerometers.
    FileExistsError
        If `output_dir` holds a run of this name with other options or data.

    Examples
    --------
    >>> result = fine_tune("my-bird", "runs/my-bird", ignore=["n"])  # doctest: +SKIP
    >>> fine_tune([Recording("cage", np.zeros(24_000))], "runs/cage")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: No recording in the dataset has annotations or accelerometers. ...
    """
    check_choice("budget", budget, SCHEDULES)
    check_speed_factor(speed_factor)
    if not (isinstance(seed, int) and seed in SEEDS):
        raise ValueError(f"seed must be a whole number from 0 to {SEEDS[-1]}, not {seed!r}")
    torch_device = select_device(device)
    initial_path = find_initial_weights(initial_run)
    recordings = _open_dataset(dataset, ignore, annotation_dir)
    name = name or (get_dataset_name(dataset) if isinstance(dataset, str | Path) else "recordings")
    parameters = {
        "dataset": name,
        "initial_run": str(initial_run or ""),
        "ignore": ",".join(map(str, split_labels(ignore))),
        "syllable_types": syllable_types,
        "speed_factor": float(speed_factor or 0),
        "budget": budget,
        "seed": seed,
    }
    settings = asdict(SCHEDULES[budget]) | {"initial_weights": compute_file_checksum(initial_path)}
    checksums = {"recordings": compute_checksum([*recordings, *test])}
    run_directory = Path(output_dir, f"{Path(name).name}-finetuned")
    writer = RunWriter(run_directory, "birds", parameters, settings, lambda: checksums, overwrite=overwrite)
    if not writer.is_finished():
        metadata = read_metadata(initial_path)
        initial_model: Any = load_model(initial_path, metadata, ARCHITECTURES)
        before = create_syllable_classifier(initial_model, metadata)
        data = _prepare_data(recordings, test, before, speed_factor)
        model = copy.deepcopy(initial_model).to(torch_device)
        with torch.random.fork_rng(devices=[torch_device] if torch_device.type == "cuda" else []):
            torch.manual_seed(seed)
            mixer = BirdMixer(data.clips, SCHEDULES[budget].batch_size, torch_device)
            options = {"label": "Fine-tuning", "checkpoint_path": writer.create_checkpoint_path()}
            history = train_detector(model, mixer, SCHEDULES[budget], vocal_weight=data.vocal_weight, **options)
        after = create_syllable_classifier(model, metadata | DECISION_RULE)
        classifiers = {"Otsu": OTSU, "before": before, "after": after}
        tables, selected, types = _evaluate_classifiers(classifiers, data, syllable_types)

        models = {DETECTOR_NAME: model if selected == "after" else initial_model}
        decision = {name: getattr(classifiers[selected], name) for name in DECISION_RULE}
        descriptions = {DETECTOR_NAME: {"features": "levels", "speed_factor": data.speed_factor, **decision}}
        if types:
            models["types"] = types
            descriptions["types"] = {"features": "levels"}
            descriptions[DETECTOR_NAME]["types_file"] = "types.safetensors"
        writer.save(tables | {"training": history}, models, device=torch_device, metadata=descriptions)
    scores, confusion, notes = (read_csv(writer.run_directory / f"{table}.csv") for table in RESULT_TABLES)
    for note in notes.note:
        warnings.warn(note, stacklevel=2)
    return FineTuningResult(writer.run_directory, scores, confusion, notes.note.tolist())


def crop_unlabelled_ends(recording: AnyRecording, classifier: FrameClassifier) -> AnyRecording:
    """Drop the audio before the first label, or after the last, if `classifier` finds that the song goes on there."""
    if recording.events is None or recording.events.empty or getattr(recording, "labelled_spans", None) is not None:
        return recording
    annotations = pd.concat([recording.events, getattr(recording, "ignored_events", None)])
    first_s = max(annotations.onset_s.min() - LABEL_MARGIN_S, 0)
    last_s = min(annotations.offset_s.max() + LABEL_MARGIN_S, recording.duration_s)
    spans = divide_spans([(recording.name, 0, recording.duration_s)])

    @cache
    def find_unlabelled_onsets(start_s: float, stop_s: float) -> pd.Series:
        detected = detect_in_recording(classifier, recording.extract_span(start_s, stop_s))[TIME_COLUMNS] + start_s
        return detected.onset_s[~find_overlaps(detected, annotations)]

    def count_unlabelled(start_s: float, stop_s: float) -> int:
        overlapping = [(start, stop) for _, start, stop in spans if start <= stop_s and stop >= start_s]
        return sum(find_unlabelled_onsets(*span).between(start_s, stop_s).sum() for span in overlapping)

    def has_song(start_s: float, stop_s: float) -> bool:
        if (event_count := count_unlabelled(start_s, stop_s)) < MIN_UNLABELLED_EVENTS:
            return False
        # Sounds that the annotations also leave out between their labels are left out on purpose.
        omission_rate = count_unlabelled(first_s, last_s) / max(last_s - first_s, 1)
        return event_count >= 3 * omission_rate * (stop_s - start_s)

    start_s = first_s if has_song(0, first_s) else 0
    stop_s = last_s if has_song(last_s, recording.duration_s) else recording.duration_s
    return recording.crop(start_s, stop_s) if stop_s - start_s < recording.duration_s else recording


def describe_cropping(recording: AnyRecording, cropped: AnyRecording, speed_factor: float = 1) -> str:
    """Name a recording that `crop_unlabelled_ends` has shortened."""
    return (
        f"The labels of {recording.name} cover only {speed_factor * cropped.duration_s:.1f} of its "
        f"{speed_factor * recording.duration_s:.1f} s, and the song goes on outside them, so the rest is not used"
    )


def score_classifier(
    classifier: FrameClassifier, recordings: Sequence[Recording], speed_factor: float = 1
) -> dict[str, float]:
    """Score a detector's events in labelled recordings, which play at `speed_factor`."""
    estimates = [detect_in_recording(classifier, recording) for recording in recordings]
    return score_recordings(recordings, estimates, speed_factor)


@dataclass
class _TrainingData:
    """A dataset at its `speed_factor`. Without `labelled` recordings, the held-out events are the teacher's."""

    speed_factor: float
    clips: list[Clip]
    vocal_weight: float
    labelled: list[Recording]  # those among the clips
    scored_parts: dict[str, list[Recording]]
    notes: list[str]


def _open_dataset(dataset: Any, ignore: Labels, annotation_dir: str | Path | None) -> Sequence[AnyRecording]:
    """Return the recordings that can be trained on."""
    recordings: Sequence[AnyRecording]
    if isinstance(dataset, str | Path) or all(isinstance(item, str | Path) for item in dataset):
        recordings = load_directory_recordings(dataset, ignore, annotation_directory=annotation_dir or None)
    elif annotation_dir:
        raise ValueError(f"annotation_dir={str(annotation_dir)!r} applies to audio files, not to a list of Recording")
    elif len({recording.name for recording in dataset}) < len(dataset):
        raise ValueError("Each Recording of dataset needs a name of its own")
    else:
        recordings = [replace(recording, events=drop_labels(recording.events, ignore)) for recording in dataset]
    usable = [recording for recording in recordings if recording.events is not None or recording.sensor_count]
    if not usable:
        raise ValueError(
            f"No recording in {dataset if isinstance(dataset, str | Path) else 'the dataset'} has annotations or "
            "accelerometers. For x.wav, add labels such as x.txt, or an accelerometer file x_acc.wav"
        )
    return usable


def _prepare_data(
    recordings: Sequence[AnyRecording],
    test: Sequence[AnyRecording],
    teacher: FrameClassifier,
    speed_factor: float | None,
) -> _TrainingData:
    speed_factor = speed_factor or select_speed_factor(recordings) or teacher.speed_factor
    recordings = [recording.change_speed(speed_factor) for recording in recordings]
    labelled = [recording for recording in recordings if recording.events is not None]
    if (hours := sum(recording.duration_s for recording in labelled) / 3600) > LIMIT_HOURS:
        raise ValueError(
            f"At speed_factor={speed_factor:g}, the labelled audio lasts {hours:.1f} hours, and fine-tuning takes at "
            f"most {LIMIT_HOURS}. Use fewer files"
        )
    cropped = [crop_unlabelled_ends(recording, teacher) for recording in labelled]
    pairs = zip(labelled, cropped, strict=True)
    notes = [describe_cropping(whole, part, speed_factor) for whole, part in pairs if part is not whole]
    taught_clips, taught_blocks = _label_with_teacher(recordings, teacher)
    test = [recording.change_speed(speed_factor) for recording in test]
    scored_parts = {"test": [recording.extract_span(0, recording.duration_s) for recording in test]} if test else {}
    if not labelled:
        notes.append(NO_LABELS_NOTE)
        scored_parts = {"held-out": taught_blocks} | scored_parts
        return _TrainingData(speed_factor, taught_clips, TEACHER_VOCAL_WEIGHT, [], scored_parts, notes)
    training, held_out = hold_out_recordings(cropped)
    clips = assign_fraction(list(map(create_labelled_clip, training)), 1)
    clips += assign_fraction(taught_clips, TEACHER_CROP_RATIO)
    return _TrainingData(speed_factor, clips, 1, training, {"held-out": held_out} | scored_parts, notes)


def _label_with_teacher(
    recordings: Sequence[AnyRecording], teacher: FrameClassifier
) -> tuple[list[Clip], list[Recording]]:
    """Return clips of the unlabelled audio with the teacher's labels, and some of its blocks with held-out events."""
    from tqdm import tqdm

    sources = {recording.name: recording for recording in recordings}
    spans = divide_spans(split_by_recording(recordings)["unlabelled"])
    spans = spans[:: max(math.ceil(sum(stop_s - start_s for _, start_s, stop_s in spans) / MAX_TEACHER_S), 1)]
    clips = []
    held_out: list[Recording] = []
    has_events = False
    for name, start_s, stop_s in tqdm(spans, "Labelling from both sensors", leave=False):
        block = sources[name].extract_span(start_s, stop_s)
        labels = predict_teacher_labels(teacher, block)
        events = pd.DataFrame(find_mask_spans(labels > 0.5) * LABEL_SIZE / SAMPLE_RATE, columns=TIME_COLUMNS)
        has_events |= not events.empty
        cut_s = (1 - TEACHER_HELD_OUT_FRACTION) * block.duration_s
        labels[round(cut_s * SAMPLE_RATE / LABEL_SIZE) :] = np.nan
        clips.append(create_clip(block.mic[None], labels))
        if sum(recording.duration_s for recording in held_out) < MAX_TEACHER_S / 4:
            span = pd.DataFrame([(cut_s, block.duration_s)], columns=TIME_COLUMNS)
            held_out.append(
                Recording(name, block.mic.copy(), events=events[events.offset_s > cut_s], labelled_spans=span)
            )
    if not has_events and all(recording.events is None for recording in recordings):
        raise ValueError("The detector finds no vocalization in the two sensors together, so it has nothing to teach")
    return clips, held_out


def _evaluate_classifiers(
    classifiers: dict[str, FrameClassifier], data: _TrainingData, learns_types: bool
) -> tuple[dict[str, pd.DataFrame], str, TypeClassifier | None]:
    """Select "before" or "after", and learn the types for it. Return the tables of `RESULT_TABLES` too."""
    rows = {
        (part, method): score_classifier(classifier, recordings, data.speed_factor)
        for part, recordings in data.scored_parts.items()
        for method, classifier in classifiers.items()
    }
    held_out = pd.DataFrame(rows)["held-out"].loc[["f1", "event_f1"]]
    gains = held_out.after - held_out.before
    # The teacher's agreement with its own initial weights says nothing against its student.
    is_better = not data.labelled or (gains.sum() > 0 and gains.event_f1 > -EVENT_F1_TOLERANCE)
    selected = "after" if is_better else "before"
    notes = data.notes + _describe_reliability(held_out, selected, data)

    types = None
    confusions = {}
    example_counts = count_examples(data.labelled + data.scored_parts["held-out"])
    if learns_types and len(example_counts) > 1:
        labels = example_counts.index[example_counts >= MIN_EXAMPLE_COUNT].tolist()
        if rare_labels := example_counts.index.difference(labels).tolist():
            notes.append(f"Not learned, with under {MIN_EXAMPLE_COUNT} examples: {format_names(rare_labels)}")
        if len(labels) > 1:
            part_types = _train_types(classifiers["before"], data, labels)
            types = part_types["test"]
            for part, recordings in data.scored_parts.items():
                classifier = replace(classifiers[selected], types=part_types[part])
                estimates = [detect_in_recording(classifier, recording) for recording in recordings]
                rows[part, selected] = score_recordings(recordings, estimates, data.speed_factor)
                confusions[part] = count_confusions([recording.events for recording in recordings], estimates)

    scores = pd.DataFrame(rows).T.rename_axis(["part", "method"]).reset_index()
    confusion = pd.DataFrame(
        [(part, *pair, count) for part, counts in confusions.items() for pair, count in sorted(counts.items())],
        columns=["part", "reference", "label", "count"],
    )
    tables = [scores.assign(kept=scores.method == selected), confusion, pd.DataFrame({"note": notes})]
    return dict(zip(RESULT_TABLES, tables, strict=True)), selected, types


def _describe_reliability(held_out: pd.DataFrame, selected: str, data: _TrainingData) -> list[str]:
    """`held_out` has the frame and the event F1 of each method."""
    notes = []
    if selected == "before":
        notes.append("Fine-tuning did not improve frame and event F1 together, so the run keeps the initial weights")
    if data.labelled and held_out.Otsu.sum() > held_out[selected].sum():
        notes.append('Otsu\'s threshold beats this run on the held-out audio. Consider detect(method="Otsu")')
    if (event_count := sum(len(recording.events) for recording in data.scored_parts["held-out"])) < MIN_HELD_OUT_EVENTS:
        notes.append(f"The held-out audio has only {event_count} events: too short to tell which detector is better")
    return notes


def _train_types(initial: FrameClassifier, data: _TrainingData, labels: list[str]) -> dict[str, TypeClassifier]:
    """Train the types to score on each part. Those for "test" are saved, and also train on the held-out audio.

    The examples of noise are the `initial` detector's, as the trained one hardly errs in its own audio.
    """
    recordings = data.labelled + data.scored_parts["held-out"]
    pairs = ((detect_in_recording(initial, recording), recording.events) for recording in recordings)
    false_events = [detected[~find_overlaps(detected, events)] for detected, events in pairs]
    return {
        "held-out": train_type_classifier(data.labelled, false_events[: len(data.labelled)], labels),
        "test": train_type_classifier(recordings, false_events, labels),
    }
