"""The counting datasets. A new dataset is a loader and a row in `DATASETS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pooch

from earmark.datasets import fetch
from earmark.io.audio import open_audio, read_audio
from earmark.io.files import find_audio_files, group_copies, map_files, raise_failures
from earmark.polyphony.features import DURATION_S, POLYPHONIES, SAMPLE_RATE
from earmark.validation import check_choice
from earmark_studies.downloads import Archive, prepare_dataset
from earmark_studies.parameters import list_dataset_choices
from earmark_studies.polyphony.data import usm
from earmark_studies.polyphony.data.mixing import (
    SPLITS,
    Mixture,
    Stem,
    StemPlacement,
    draw_split,
    group_by_class,
    list_classes,
)
from earmark_studies.polyphony.data.simulator import SOUNDS, simulate_stem

type SplitStems = dict[str, list[Stem]]
type SplitMixtures = dict[str, list[Mixture]]

UNSEEN_DATASET = "esc50-unseen"  # no tagger can score its test classes
HELD_OUT_FOLDS = {"4": "validation", "5": "test"}
MAX_CUT_COUNT = 10  # of one recording of speech or music, so that a long one does not dominate its class

LIMIT_HOURS = 100  # an hour takes 0.3 GB of disk


@dataclass(frozen=True)
class Dataset:
    """A loader of stems to mix, and the files that it needs."""

    load_stems: Callable[[], SplitStems]
    downloads: tuple[str, ...] = ()  # names in registry.json
    archive: None = None


@dataclass(frozen=True)
class MixedDataset:
    """A loader of finished mixtures, which takes the dataset's name or the directory of its unpacked `archive`."""

    load_mixtures: Callable[[str], SplitMixtures]
    archive: Archive
    downloads: tuple[str, ...] = ()


def load_simulated_stems() -> SplitStems:
    """Simulate 20 stems of each class: 12 train, 4 validate and 4 test."""
    indices = {"train": range(12), "validation": range(12, 16), "test": range(16, 20)}
    return {
        split: [_create_simulated_stem(label, index) for label in SOUNDS for index in indices[split]]
        for split in SPLITS
    }


def load_esc10_stems() -> SplitStems:
    """Fetch ESC-10 if it is missing. Folds 1 to 3 train, 4 validates and 5 tests."""
    stems: SplitStems = {split: [] for split in SPLITS}
    for path in fetch("esc10"):
        if path.suffix == ".ogg":
            fold, source, _ = path.stem.split("-")
            label = path.parent.name.split(" - ")[1].lower()
            stems[HELD_OUT_FOLDS.get(fold, "train")].append(Stem(path.stem, label, source, path))
    return stems


def load_esc50_stems() -> SplitStems:
    """Fetch ESC-50 if it is missing, and split it as ESC-10. A source that is in the test fold does not validate."""
    paths = {path.name: path for path in fetch("esc50")}
    clips = pd.read_csv(paths["esc50.csv"], dtype=str)
    test_sources = clips.src_file[clips.fold == "5"]
    stems: SplitStems = {split: [] for split in SPLITS}
    for clip in clips[(clips.fold == "5") | ~clips.src_file.isin(test_sources)].itertuples():
        path = paths[clip.filename]
        stem = Stem(path.stem, clip.category.replace("_", " "), clip.src_file, path, is_padded=True)
        stems[HELD_OUT_FOLDS.get(clip.fold, "train")].append(stem)
    return stems


def load_unseen_class_stems() -> SplitStems:
    """Split ESC-50 by class as well as by fold: 30 classes train, 10 others validate and the last 10 test."""
    stems = load_esc50_stems()
    classes = list_classes(stems["train"])
    held_out = {"validation": classes[2::5], "test": classes[4::5]}
    class_splits = {label: split for split, labels in held_out.items() for label in labels}
    return {
        split: [stem for stem in stems[split] if class_splits.get(stem.label, "train") == split] for split in SPLITS
    }


def load_speech_music_stems() -> SplitStems:
    """Fetch the speech and music if they are missing, and cut them to 5 s. Each class's last file by name tests."""
    paths = [path for path in fetch("speech-music") if path.suffix == ".ogg"]
    test_paths = {path.parent: path for path in paths}.values()
    stems: SplitStems = {"train": [], "test": []}
    for path in paths:
        last_start_s = open_audio(path).duration_s - DURATION_S
        cut_count = min(1 + int(last_start_s), MAX_CUT_COUNT)
        for index, start_s in enumerate(np.linspace(0, last_start_s, cut_count).tolist()):
            read_cut = partial(read_audio, path, sample_rate=SAMPLE_RATE, span_s=(start_s, start_s + DURATION_S))
            stem = Stem(f"{path.stem}-{index}", path.parent.name, path.stem, read_cut)
            stems["test" if path in test_paths else "train"].append(stem)
    return stems


def layer_stems(stems: list[Stem]) -> list[Stem]:
    """Lay another stem of its class under each, as in a conversation or an ensemble. Some music also gets a beat."""
    rng = np.random.default_rng(0)
    layered = []
    for class_stems in group_by_class(stems):
        for index, stem in enumerate(class_stems):
            layers = [stem, class_stems[rng.integers(len(class_stems))]]
            if stem.label == "music" and index % 2:
                layers += [_create_simulated_stem(label, index) for label in ("knock", "click")]
            mixture = Mixture(tuple(StemPlacement(layer, True, rng.uniform(-8, 0), rng.random()) for layer in layers))
            layered.append(Stem(f"{stem.name}-layered", stem.label, stem.source, mixture.render_audio))
    return layered


def _add_speech_and_music(row: Dataset) -> Dataset:
    """Add speech and music to a dataset's training stems. Its validation and test mixtures stay the same."""

    def load_stems() -> SplitStems:
        stems = row.load_stems()
        added = load_speech_music_stems()["train"]
        return stems | {"train": stems["train"] + added + layer_stems(added)}

    return Dataset(load_stems, downloads=(*row.downloads, "speech-music"))


DATASETS: dict[str, Dataset | MixedDataset] = {
    "simulated": Dataset(load_simulated_stems),
    "esc10": Dataset(load_esc10_stems, downloads=("esc10",)),
    "esc50": Dataset(load_esc50_stems, downloads=("esc50",)),
    UNSEEN_DATASET: Dataset(load_unseen_class_stems, downloads=("esc50",)),
    "usm": MixedDataset(usm.load_usm, archive=usm.ARCHIVE),
}
# The shipped counters' data. `08_beyond` also puts a floor under their training mixtures.
FIELD_DATASETS = {
    f"{name}-field": _add_speech_and_music(row)
    for name, row in DATASETS.items()
    if isinstance(row, Dataset) and row.downloads
}
DATASETS |= FIELD_DATASETS
COUNTER_ONLY_DATASETS = (UNSEEN_DATASET, *FIELD_DATASETS)  # only 08_beyond takes these


def get_dataset(name: str) -> Dataset | MixedDataset:
    """Return the row of a name, or of a directory that holds an unpacked archive or a user's stems."""
    check_choice("dataset", name, list_dataset_choices(DATASETS, name))
    if name in DATASETS:
        return DATASETS[name]
    for row in DATASETS.values():
        if row.archive and row.archive.matches(name):
            return row
    return Dataset(partial(load_directory_stems, Path(name).expanduser()))


def list_stem_datasets() -> list[str]:
    """Return the datasets that are mixed from stems, and that every notebook takes."""
    return [name for name, row in DATASETS.items() if isinstance(row, Dataset) and name not in COUNTER_ONLY_DATASETS]


def load_stems(dataset: str) -> SplitStems:
    """Load the stems of a dataset or a directory, by split."""
    row = get_dataset(dataset)
    if isinstance(row, MixedDataset):
        raise ValueError(f"dataset {dataset!r} is already mixed. Give stems: {', '.join(list_stem_datasets())}")
    return row.load_stems()


def load_splits(dataset: str, per_polyphony: Mapping[str, int]) -> tuple[SplitStems, SplitMixtures]:
    """Load the stems, and draw `per_polyphony[split]` mixtures of each polyphony. A `MixedDataset` is used whole."""
    row = get_dataset(dataset)
    if isinstance(row, MixedDataset):
        mixtures = row.load_mixtures(dataset)
        return {split: _collect_stems(split_mixtures) for split, split_mixtures in mixtures.items()}, mixtures
    stems = row.load_stems()
    return stems, {split: draw_split(stems, split, per_polyphony=count) for split, count in per_polyphony.items()}


def prepare_stems(dataset: str, *, download: bool) -> bool:
    """Return whether a stored run's dataset is on this machine. `download` fetches registered files, not archives."""
    row = DATASETS.get(dataset)
    if row is None:
        return Path(dataset).expanduser().is_dir()
    if row.archive:
        return row.archive.is_downloaded(dataset)
    return all(prepare_dataset(name, download=download) for name in row.downloads)


def _create_simulated_stem(label: str, index: int) -> Stem:
    name = f"{label}-{index}"
    return Stem(name, label, name, partial(simulate_stem, label, index))


def _collect_stems(mixtures: list[Mixture]) -> list[Stem]:
    """Return the stems of the recorded soundscapes; the single stems among `mixtures` repeat those."""
    return [part.stem for mixture in mixtures if mixture.recording for part in mixture.parts]


def load_directory_stems(directory: Path) -> dict[str, list[Stem]]:
    """Validate the files, and split each class: by name, the last two fifths of its sources validate and test."""
    paths = {path.relative_to(directory): path for path in find_audio_files(directory)}
    _check_layout(directory, paths)
    sources = _identify_sources(paths)
    stems = {path: Stem(name.as_posix(), name.parts[0], sources[name], path) for name, path in paths.items()}
    _, failures = map_files(stems, lambda path: _check_not_silent(stems[path]))
    raise_failures(failures)

    source_splits: dict[str, str] = {}
    split_stems: dict[str, list[Stem]] = {split: [] for split in SPLITS}
    for class_stems in group_by_class(list(stems.values())):
        class_sources = sorted({stem.source for stem in class_stems})
        source_splits |= _split_sources(class_sources, source_splits)
        if len({source_splits[source] for source in class_sources}) < len(SPLITS):
            raise ValueError(
                f"{directory / class_stems[0].label} needs 3 recordings, one for each split, and has "
                f"{len(class_sources)}: {', '.join(class_sources[:5])}. Copies of a recording share its split"
            )
        for stem in class_stems:
            split_stems[source_splits[stem.source]].append(stem)
    return split_stems


def _check_layout(directory: Path, paths: dict[Path, Path]) -> None:
    for name, path in paths.items():
        if len(name.parts) < 2:
            raise ValueError(f"{path} is not in the subdirectory of a class")
    class_count = len({name.parts[0] for name in paths})
    if class_count < max(POLYPHONIES):
        raise ValueError(f"{directory} needs a subdirectory for each of at least 6 classes, and has {class_count}")
    durations_s, _ = map_files(paths.values(), lambda path: open_audio(path).duration_s)
    hours = sum(durations_s.values()) / 3600
    if hours > LIMIT_HOURS:
        raise ValueError(f"{directory} holds {hours:.1f} hours of audio, and training takes at most {LIMIT_HOURS}")


def _identify_sources(paths: dict[Path, Path]) -> dict[Path, str]:
    """Map each relative path to the first name, in alphabetical order, of the source that it belongs to."""
    entries = {name: "/".join(name.parts[:2]) for name in paths}  # the class, then a file or a directory of cuts
    keys = [
        (entry, "/".join(name.with_suffix("").parts[:2]), pooch.file_hash(str(paths[name])))
        for name, entry in entries.items()
    ]
    names = list(paths)
    sources: dict[Path, str] = {}
    for indices in group_copies(keys):
        copies = [names[index] for index in indices]
        sources |= dict.fromkeys(copies, min(entries[name] for name in copies))
    return sources


def _split_sources(sources: list[str], assigned: dict[str, str]) -> dict[str, str]:
    """Return the split of each source that no earlier class has `assigned`."""
    held_out_count = max(1, len(sources) // 5)
    remaining = [source for source in sources if source not in assigned]
    splits = {}
    for split in ("test", "validation"):
        missing_count = held_out_count - sum(assigned.get(source) == split for source in sources)
        for _ in range(min(missing_count, len(remaining))):
            splits[remaining.pop()] = split
    return splits | dict.fromkeys(remaining, "train")


def _check_not_silent(stem: Stem) -> None:
    if not stem.audio.any():
        raise ValueError(f"The stem {stem.name} is silent")
