"""Checks of a notebook's parameters cell, as papermill only warns about a mistyped name."""

import ast
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from earmark.validation import check_choice

BUDGETS = ("quick", "standard", "paper")
DEVICES = ("auto", "cpu", "cuda")
SEEDS = range(2**31)
COMMON_RULES: dict[str, Any] = {"seed": SEEDS, "device": DEVICES, "output_dir": str, "overwrite": bool}


def split_labels(text: str) -> list[str]:
    """Split a parameter that lists labels, such as "n,-"."""
    return [label.strip() for label in text.split(",") if label.strip()]


def check_parameters(namespace: Mapping[str, Any], **rules: type | Collection[Any]) -> dict[str, Any]:
    """Refuse an unknown name or an invalid value, and return the parameters.

    `namespace` is the notebook's `globals()`. Each keyword gives a parameter's type or its valid values.
    """
    for name in _list_injected_names(namespace):
        if name not in rules:
            raise ValueError(f"Unknown parameter {name!r}. The parameters are: {', '.join(rules)}")
    for name, rule in rules.items():
        value = namespace[name]
        if isinstance(rule, type):
            if type(value) is not rule and (type(value), rule) != (int, float):
                raise ValueError(f"{name} must be of type {rule.__name__}, not {value!r}")
        elif isinstance(rule, range):
            if type(value) is not int or value not in rule:
                raise ValueError(f"{name} must be a whole number from {rule[0]} to {rule[-1]}, not {value!r}")
        else:
            check_choice(name, value, rule)
    return {name: namespace[name] for name in rules}


def list_dataset_choices(names: Collection[str], dataset: object) -> list[str]:
    """List the valid values of `dataset`: these names, and the value itself if it is a directory."""
    is_directory = isinstance(dataset, str) and dataset and Path(dataset).expanduser().is_dir()
    return [*names, str(dataset) if is_directory else "or the path of a directory"]


def _list_injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """List the names assigned by the cell that papermill adds, read from IPython's history."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    nodes = ast.walk(ast.parse(cells[-1])) if cells else []
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
