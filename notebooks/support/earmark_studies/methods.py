"""The order and the colours of a study's methods, which follow from its table `METHODS`."""

from collections.abc import Iterable, Mapping
from typing import Any

import seaborn as sns
from matplotlib.typing import ColorType

UNKNOWN_COLOUR = "#949494"


def get_base_method(label: str) -> str:
    """Strip the options from a label such as "b-DCCA (bins=3)"."""
    return label.partition(" (")[0]


def sort_labels(methods: Mapping[str, Any], labels: Iterable[str]) -> list[str]:
    """Return the distinct labels in the order of `methods`, followed by those of unknown methods."""
    ranks = {name: rank for rank, name in enumerate(methods)}
    return sorted(set(labels), key=lambda label: (ranks.get(get_base_method(label), len(ranks)), label))


def assign_colours(methods: Mapping[str, Any], labels: Iterable[str]) -> dict[str, ColorType]:
    """Map each label to its method's colour, or to grey. Further variants of one method get lighter shades."""
    variants: dict[str, list[str]] = {}
    for label in sort_labels(methods, labels):
        variants.setdefault(get_base_method(label), []).append(label)
    palette: dict[str, ColorType] = {}
    for name, variant_labels in variants.items():
        colour = methods[name].colour if name in methods else UNKNOWN_COLOUR
        lighter_shades = sns.light_palette(colour, len(variant_labels) + 1, reverse=True)[1:-1]
        palette.update(zip(variant_labels, [colour, *lighter_shades], strict=True))
    return palette
