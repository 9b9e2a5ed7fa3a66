"""Where runs are stored, and reading several of them as one table."""

import itertools
import json
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from earmark.io.tables import read_csv
from earmark.runs import (
    find_runs,
    get_dataset_name,
    has_results,
    have_same_data,
    list_changed_values,
    normalize_parameters,
)


def find_repository_root() -> Path:
    """Return the clone that contains the working directory or this package; without one, the working directory."""
    candidates = [Path.cwd(), *Path.cwd().parents, *Path(__file__).parents]
    return next((directory for directory in candidates if (directory / "notebooks/results").is_dir()), Path.cwd())


def get_recorded_directory(name: str) -> Path:
    """Return a directory of the runs that come with the repository."""
    return find_repository_root() / "notebooks/results" / name


def get_output_root() -> Path:
    """Return the directory under which notebooks write if `output_dir` is empty."""
    return Path(os.environ.get("EARMARK_RUNS") or find_repository_root() / "runs")


@dataclass(frozen=True)
class Runs:
    """Runs of one study: each directory with its `run.json`."""

    descriptions: dict[Path, dict[str, Any]]

    def get_shared_parameter(self, name: str) -> Any:
        """Return a parameter's value, which must be equal in all the runs that have it; None if none does."""
        values = {path: run["parameters"][name] for path, run in self.descriptions.items() if name in run["parameters"]}
        check_poolable((None, directory, normalize_parameters({name: value})) for directory, value in values.items())
        return next(iter(values.values()), None)

    @property
    def caption(self) -> str:
        """The data and budget, for the title of each table and figure."""
        return format_caption(self.get_shared_parameter("dataset"), self.get_shared_parameter("budget"))

    def read_table(self, name: str, *parameters: str) -> pd.DataFrame:
        """Concatenate one CSV of every run that has it, with a column for each of the named parameters."""
        tables = [
            read_csv(directory / f"{name}.csv").assign(**{key: run["parameters"][key] for key in parameters})
            for directory, run in self.descriptions.items()
            if (directory / f"{name}.csv").exists()
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def format_caption(dataset: str, budget: str) -> str:
    """Mark results as simulated, constructed or real."""
    data = f"real data ({get_dataset_name(dataset)})"
    if dataset == "simulated":
        data = "simulated data"
    elif dataset.endswith("-constructed"):
        data = f"a scene constructed from real sound ({dataset.removesuffix('-constructed')})"
    return f"{data}, {budget} budget"


def open_runs(run_dir: str | Path, study: str) -> Runs:
    """Open the runs in or under `run_dir`, which must share their dataset, budget and checksums.

    Runs that differ only in seed or condition must share their settings too.
    """
    runs = Runs(find_runs(run_dir, study))
    if not runs.descriptions:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    runs.get_shared_parameter("dataset")
    runs.get_shared_parameter("budget")
    finished = {directory: run for directory, run in runs.descriptions.items() if has_results(directory)}
    examples = {json.dumps(run["checksums"]): directory for directory, run in finished.items()}
    for first, second in itertools.combinations(examples.values(), 2):
        if not have_same_data(finished[first]["checksums"], finished[second]["checksums"]):
            raise _create_conflict_error(first, second, "the checksums of their data differ")
    check_poolable((_format_configuration(run), directory, run["settings"]) for directory, run in finished.items())
    return runs


def check_poolable(entries: Iterable[tuple[Hashable, Path, Mapping[str, Any]]]) -> None:
    """Require equal values of all the runs in each group. An entry is a group, a run's directory and its values."""
    first_entries: dict[Hashable, tuple[Path, Mapping[str, Any]]] = {}
    for group, directory, values in entries:
        first_directory, first_values = first_entries.setdefault(group, (directory, values))
        if changes := list_changed_values(first_values, values):
            raise _create_conflict_error(first_directory, directory, "; ".join(changes))


def check_distinct(entries: Iterable[tuple[str, Path]]) -> None:
    """Require that no two runs hold the same row. An entry is the row's description and a run's directory."""
    first_directories: dict[str, Path] = {}
    for row, directory in entries:
        if first_directories.setdefault(row, directory) != directory:
            raise _create_conflict_error(first_directories[row], directory, f"both hold {row}")


def _format_configuration(description: Mapping[str, Any]) -> str:
    parameters = normalize_parameters(description["parameters"]) | {"seed": None, "condition": None}
    return json.dumps(parameters, sort_keys=True)


def _create_conflict_error(first: Path, second: Path, reason: str) -> ValueError:
    return ValueError(f"{first} and {second} cannot be pooled: {reason}. Give a run_dir with one of them")
