"""The bird datasets and their folds. A new dataset is a row of `DATASETS` and a function that plans its folds.

Audio is split first, and each block gets its features on its own.
"""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from earmark.birds.annotations.reader import Labels
from earmark.birds.directories import check_annotated, load_directory_recordings
from earmark.birds.finetuning import crop_unlabelled_ends, describe_cropping
from earmark.birds.loading import load_classifier
from earmark.birds.recordings import (
    FoldSpans,
    LazyRecording,
    Recording,
    Span,
    divide_spans,
    list_full_spans,
    split_by_recording,
)
from earmark.validation import check_choice
from earmark_studies.birds.data.cage_simulator import VOCAL_FRACTION, simulate_cage
from earmark_studies.birds.data.constructed import (
    add_transients,
    compute_vocal_fraction,
    insert_quiet_stretches,
    load_transients,
)
from earmark_studies.birds.data.corpora import CONDITIONS, add_noise, load_finch_pairs, load_finch_song
from earmark_studies.birds.data.feature_cache import RecordingSource, compute_source_checksum, load_blocks
from earmark_studies.birds.data.tworadiobirds import ARCHIVE, load_tworadiobirds
from earmark_studies.birds.dcca.blocks import Features, Fold, compute_paper_features
from earmark_studies.downloads import Archive
from earmark_studies.parameters import list_dataset_choices

PARTS = ("train", "validation", "test", "unlabelled")
FINCH_UNLABELLED: list[Span] = [("B", 50, 100), ("C", 0, 100), ("E", 0, 50)]
FINCH_FOLDS: list[FoldSpans] = [
    {
        "train": [("D", 10, 50), ("B", 0, 50)],
        "validation": [("D", 0, 10)],
        "test": [("A", 0, 90)],
        "unlabelled": FINCH_UNLABELLED,
    },
    {
        "train": [("A", 0, 90)],
        "validation": [("A", 90, 100)],
        "test": [("D", 10, 50), ("B", 0, 50)],
        "unlabelled": FINCH_UNLABELLED,
    },
]
# The folds of ESC-10 that each span's transients come from: no two parts of a fold share a sound.
FINCH_TRANSIENT_FOLDS: dict[Span, list[int]] = {
    ("A", 0, 90): [1],
    ("D", 10, 50): [2],
    ("B", 0, 50): [2],
    ("A", 90, 100): [3],
    ("D", 0, 10): [3],
} | {span: [4, 5] for span in FINCH_UNLABELLED}
FINCH_MAX_HZ = 7750  # its files are 16 kHz audio, so higher bands hold only the added noise


@dataclass(frozen=True)
class DataRequest:
    """The arguments of `load_folds` that select the audio."""

    dataset: str
    condition: str
    minutes: Mapping[str, int]
    vocal_fraction: float = VOCAL_FRACTION
    ignore: Labels = ()
    wing_flaps: bool = True
    audio_seed: int = 0  # selects the draw of a simulated or constructed scene


@dataclass(frozen=True)
class DataPlan:
    """The spans of each fold, and the recordings that they name."""

    folds: list[FoldSpans]
    sources: Mapping[str, RecordingSource]

    def read_span(self, name: str, start_s: float, stop_s: float) -> Recording:
        """Read or simulate a span of a recording."""
        source = self.sources[name]
        return (source() if callable(source) else source).extract_span(start_s, stop_s)


@dataclass(frozen=True)
class Dataset:
    """How a dataset is split, where its files come from, and which noise conditions `plan` applies."""

    plan: Callable[[DataRequest], DataPlan]
    downloads: Sequence[str] = ()  # keys of registry.json
    archive: Archive | None = None
    conditions: Collection[str] = ("clean",)
    max_hz: float | None = None  # bands above hold no signal
    has_scene: bool = False  # whether `plan` applies `vocal_fraction` and `wing_flaps`
    fold_count: int = 1


def plan_recordings(recordings: Sequence[Recording | LazyRecording]) -> DataPlan:
    """Plan one fold that `split_by_recording` divides."""
    return DataPlan([split_by_recording(recordings)], _index_by_name(recordings))


def plan_simulated(request: DataRequest) -> DataPlan:
    """Plan one fold of one-minute recordings, each seeded by its name."""
    suffix = f"-seed{request.audio_seed}" if request.audio_seed else ""
    fold: FoldSpans = {
        part: [(f"{part}-{index}{suffix}", 0, 60) for index in range(count)] for part, count in request.minutes.items()
    }
    names = [name for spans in fold.values() for name, _, _ in spans]
    scene = (request.condition, request.vocal_fraction, request.wing_flaps)
    return DataPlan([fold], {name: partial(_simulate, name, *scene) for name in names})


def plan_finch_pairs(request: DataRequest) -> DataPlan:
    """Plan the two folds of `FINCH_FOLDS`."""
    recordings = [add_noise(recording, request.condition) for recording in load_finch_pairs().values()]
    return DataPlan(FINCH_FOLDS, _index_by_name(recordings))


def plan_constructed_finch_pairs(request: DataRequest) -> DataPlan:
    """Plan `FINCH_FOLDS` with each span lengthened to `vocal_fraction`; with `wing_flaps`, add transients to it."""
    originals = load_finch_pairs()
    labelled = [originals[name].extract_span(*bounds_s) for fold in FINCH_FOLDS for name, *bounds_s in fold["test"]]
    length_factor = compute_vocal_fraction(labelled) / request.vocal_fraction
    recordings = {}
    for index, (span, esc10_folds) in enumerate(FINCH_TRANSIENT_FOLDS.items()):
        name, start_s, stop_s = span
        rng = np.random.default_rng([index, request.audio_seed])
        recording = replace(originals[name].extract_span(start_s, stop_s), name=f"{name}{start_s}-{stop_s}")
        recording = add_noise(insert_quiet_stretches(recording, length_factor, rng), request.condition, originals[name])
        if request.wing_flaps:
            recording = add_transients(recording, load_transients(esc10_folds), originals[name], rng)
        recordings[span] = recording
    folds = [
        {part: list_full_spans(map(recordings.__getitem__, spans)) for part, spans in fold.items()}
        for fold in FINCH_FOLDS
    ]
    return DataPlan(folds, _index_by_name(list(recordings.values())))


def plan_finch_song(request: DataRequest) -> DataPlan:
    """By name, the first four files train, the fifth validates and the rest test."""
    recordings = load_finch_song()
    spans = list_full_spans(recordings)
    return DataPlan([{"train": spans[:4], "validation": spans[4:5], "test": spans[5:]}], _index_by_name(recordings))


def plan_tworadiobirds(request: DataRequest) -> DataPlan:
    """Plan the paper's dataset, from its archive or from a directory that holds its files."""
    return plan_recordings(load_tworadiobirds(request.dataset))


def plan_directory(request: DataRequest) -> DataPlan:
    """Plan a directory of the user's recordings."""
    recordings = load_directory_recordings(request.dataset, request.ignore)
    check_annotated(recordings, request.dataset)
    cropped = [crop_unlabelled_ends(recording, load_classifier()) for recording in recordings]
    for recording, part in zip(recordings, cropped, strict=True):
        if part is not recording:
            warnings.warn(describe_cropping(recording, part), stacklevel=1)
    return plan_recordings(cropped)


FINCH_PAIRS = Dataset(
    plan_finch_pairs, downloads=["finch-pairs"], conditions=CONDITIONS, max_hz=FINCH_MAX_HZ, fold_count=len(FINCH_FOLDS)
)
DATASETS = {
    "simulated": Dataset(plan_simulated, conditions=CONDITIONS, has_scene=True),
    "finch-pairs": FINCH_PAIRS,
    "finch-pairs-constructed": replace(
        FINCH_PAIRS, plan=plan_constructed_finch_pairs, downloads=["esc10", "finch-pairs"], has_scene=True
    ),
    "finch-song": Dataset(plan_finch_song, downloads=["finch-song"]),
    "tworadiobirds": Dataset(plan_tworadiobirds, archive=ARCHIVE),
}


def get_dataset(name: str) -> Dataset:
    """Return the row of a dataset's name or of a directory's path; raise ValueError for anything else."""
    if name in DATASETS:
        return DATASETS[name]
    check_choice("dataset", name, list_dataset_choices(DATASETS, name))
    archive_rows = [row for row in DATASETS.values() if row.archive and row.archive.matches(name)]
    return archive_rows[0] if archive_rows else Dataset(plan_directory)


def compute_loader_checksum(dataset: str) -> str | None:
    """Hash the recordings of a row that declares no files. Return None for other datasets, which `RunWriter` hashes."""
    row = DATASETS.get(dataset)
    if not row or row.downloads or row.archive or row.plan is plan_simulated:
        return None
    plan = row.plan(DataRequest(dataset, next(iter(row.conditions)), {}, VOCAL_FRACTION, ()))
    return compute_source_checksum(list(plan.sources.values()))


def list_conditions(dataset: str) -> list[str]:
    """Return the noise conditions of a dataset's protocol."""
    return list(get_dataset(dataset).conditions)


def load_folds(
    dataset: str,
    condition: str,
    minutes: Mapping[str, int],
    *,
    vocal_fraction: float = VOCAL_FRACTION,
    ignore: Labels = (),
    wing_flaps: bool = True,
    audio_seed: int = 0,
    features: Features | None = None,
    parts: Collection[str] = PARTS,
) -> list[Fold]:
    """Load the folds of a dataset or a directory, with their features from the cache where possible.

    `minutes` is the number of one-minute recordings that the simulator generates for each part. `ignore` lists the
    labels to omit from a directory's annotations. `features` defaults to the paper's, which are zero
    above the dataset's `max_hz`. Parts that are not in `parts` are empty.
    """
    check_choice("condition", condition, list_conditions(dataset))
    row = get_dataset(dataset)
    plan = row.plan(DataRequest(dataset, condition, minutes, vocal_fraction, ignore, wing_flaps, audio_seed))
    folds = [{part: divide_spans(fold.get(part, [])) for part in parts} for fold in plan.folds]
    distinct_spans = sorted({span for fold in folds for spans in fold.values() for span in spans})
    features = features or partial(compute_paper_features, max_hz=row.max_hz)
    blocks = load_blocks(distinct_spans, plan.sources, features)
    return [Fold(**{part: [blocks[span] for span in fold.get(part, [])] for part in PARTS}) for fold in folds]


def _simulate(name: str, condition: str, vocal_fraction: float, wing_flaps: bool) -> Recording:
    return add_noise(simulate_cage(name, 60, vocal_fraction=vocal_fraction, wing_flaps=wing_flaps), condition)


def _index_by_name(recordings: Sequence[Recording | LazyRecording]) -> dict[str, RecordingSource]:
    return {recording.name: recording for recording in recordings}
