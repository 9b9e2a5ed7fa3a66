"""The bird methods, in the order of Table 1. A new method is a row here and a training cell in its notebook."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial

from matplotlib.typing import ColorType

from earmark_studies.methods import assign_colours, sort_labels

PAPER_NOTEBOOK = "03_dcca_vs_bdcca"

# What a method can require of a dataset, and the reason recorded if the dataset lacks it.
REQUIREMENTS = {
    "accelerometer": "there are no accelerometers",
    "unlabelled": "there is no unlabelled recording of 4 s or more",
}
PAIRED_CLIPS = ("accelerometer", "unlabelled")


@dataclass(frozen=True)
class Method:
    """Where a method is trained, what it requires of a dataset, and how it is drawn."""

    colour: ColorType
    notebook: str = PAPER_NOTEBOOK
    requires: Collection[str] = ()  # keys of REQUIREMENTS
    uses_teacher: bool = False  # whether DCRNN*'s training counts towards its cost
    is_loadable: bool = False  # whether its detector is a DCRNN on `block.mic` or its embedding, as `detect` requires
    revision: int = 1  # raised when its training changes, so that runs of two recipes are not pooled
    published: tuple[float, float, float] | None = None  # precision, recall and F1 on TwoRadioBirds


METHODS = {
    "DCRNN": Method("#0173b2", is_loadable=True, published=(0.76, 0.77, 0.76)),
    "DCRNN*": Method("#7f7f7f", requires=["accelerometer"], published=(0.89, 0.94, 0.92)),
    "DCCA": Method("#de8f05", requires=PAIRED_CLIPS, is_loadable=True, published=(0.53, 0.67, 0.59)),
    "b-DCCA": Method(
        "#029e73", requires=PAIRED_CLIPS, uses_teacher=True, is_loadable=True, published=(0.98, 0.72, 0.83)
    ),
    "fb-DCCA": Method("#d55e00", requires=PAIRED_CLIPS, uses_teacher=True, is_loadable=True, revision=2),
    "DCCA-top5": Method("#882255", requires=PAIRED_CLIPS, is_loadable=True),
    "teacher-labels": Method("#bcbd22", requires=PAIRED_CLIPS, uses_teacher=True, is_loadable=True, revision=2),
    "untrained": Method("#ca9161", requires=PAIRED_CLIPS, is_loadable=True),
    "end-to-end": Method("#cc78bc", requires=PAIRED_CLIPS, uses_teacher=True),
    "earmark-zero-shot": Method("#c7c0e0", notebook="07_beyond"),
    "earmark-mic-only": Method("#fbafe4", notebook="07_beyond"),
    "earmark-no-labels": Method("#8e7cc3", notebook="07_beyond"),
    "earmark-scratch": Method("#5e3c99", notebook="07_beyond"),
    "earmark": Method("#1a1a1a", notebook="07_beyond"),
    "Otsu": Method("#56b4e9", notebook="07_beyond"),
}
sort_methods = partial(sort_labels, METHODS)
get_palette = partial(assign_colours, METHODS)


def select_methods(names: Iterable[str], available: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Return the methods whose requirements are all `available`, and the reason for skipping each of the others."""
    selected = []
    skipped = {}
    for name in dict.fromkeys(names):
        if missing := [requirement for requirement in METHODS[name].requires if requirement not in available]:
            skipped[name] = REQUIREMENTS[missing[0]]
            print(f"{name} is skipped, as {skipped[name]}.")
        else:
            selected.append(name)
    if not selected:
        raise ValueError(f"{' '.join(skipped)} cannot be trained, as {' and '.join(dict.fromkeys(skipped.values()))}")
    return selected, skipped
