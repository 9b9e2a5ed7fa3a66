"""The stimuli of a study: mono, 5 s long and peak-normalised, so that only the content depends on the polyphony."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from earmark import datasets
from earmark.io.audio import read_audio
from earmark.polyphony.features import POLYPHONIES, SAMPLE_RATE, SAMPLES, normalize_peak
from earmark.validation import check_choice
from earmark_studies.parameters import list_dataset_choices
from earmark_studies.polyphony.data import usm
from earmark_studies.polyphony.data.catalog import list_stem_datasets, load_stems
from earmark_studies.polyphony.data.mixing import Mixture, Stem, StemPlacement, draw_split, list_classes
from earmark_studies.polyphony.listening.answers import Study

USM_STIMULI = "usm-stimuli"
DATASET_NAMES = (*list_stem_datasets(), USM_STIMULI)
EXAMPLE_COUNT = 11  # for each class and each polyphony (Sec. 4.3)


@dataclass(frozen=True)
class Item:
    """A sound, rendered on demand. `stems` maps each class in it to its stem's name, where these are known."""

    polyphony: int
    stems: dict[str, str]
    render_audio: Callable[[], np.ndarray]


@dataclass(frozen=True)
class StimulusSet:
    """A study's test items, and its training examples by step and category."""

    classes: list[str]
    test: list[Item]
    training: dict[str, dict[str, list[Item]]]


def load_stimuli(study: Study) -> StimulusSet:
    """Load or download a study's items. Test item k is the models' test mixture k; `usm-stimuli` is used in full."""
    check_choice("dataset", study.dataset, list_dataset_choices(DATASET_NAMES, study.dataset))
    if study.dataset == USM_STIMULI:
        stimuli = [
            Item(int(path.parent.name), {}, partial(_read_stimulus, path)) for path in datasets.fetch(USM_STIMULI)
        ]
        # The stimuli do not say which classes they hold, but the paper's listeners saw the list.
        return StimulusSet(usm.CLASSES, stimuli, {})
    stems = load_stems(study.dataset)
    test = draw_split(stems, "test", per_polyphony=study.per_polyphony)
    mixtures = draw_split(stems, "train", per_polyphony=EXAMPLE_COUNT)
    by_polyphony = {
        f"{polyphony} classes": [_create_item(mixture) for mixture in mixtures if mixture.polyphony == polyphony]
        for polyphony in POLYPHONIES[1:]
    }
    training = {"stems": _select_class_examples(stems["train"], study.seed), "mixtures": by_polyphony}
    return StimulusSet(list_classes(stems["test"]), [_create_item(mixture) for mixture in test], training)


def _select_class_examples(stems: list[Stem], seed: int) -> dict[str, list[Item]]:
    shuffled = [stems[index] for index in np.random.default_rng(seed).permutation(len(stems))]
    placements = [StemPlacement(stem, foreground=True, gain_db=0, position=0.5) for stem in shuffled]
    items = [_create_item(Mixture((placement,))) for placement in placements]
    return {label: [item for item in items if label in item.stems][:EXAMPLE_COUNT] for label in list_classes(stems)}


def _create_item(mixture: Mixture) -> Item:
    return Item(mixture.polyphony, {part.stem.label: part.stem.name for part in mixture.parts}, mixture.render_audio)


def _read_stimulus(path: Path) -> np.ndarray:
    audio = read_audio(path, sample_rate=SAMPLE_RATE)[:SAMPLES]
    return normalize_peak(np.pad(audio, (0, SAMPLES - len(audio))))
