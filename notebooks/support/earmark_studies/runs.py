"""Run directories: `run.json`, CSV tables and safetensors weights. A directory appears whole or not at all."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
from torch import nn

from earmark import datasets
from earmark.io.files import compute_directory_checksums
from earmark.io.tables import format_csv, read_csv
from earmark.model_io import save_weights
from earmark.runs import FORMAT_VERSION, complete_replacement, find_runs, is_superseded, read_description, replace_run
from earmark_studies.downloads import Archive, get_dataset_name, is_registered, resolve_dataset

PACKAGES = ("earmark", "torch", "numpy", "librosa", "scikit-learn", "timm", "libreyolo")

# These say where and whether to write, so they are not part of a run's identity.
EXECUTION_PARAMETERS = ("output_dir", "overwrite", "device")
_checksum_cache: ContextVar[dict[str, dict[str, str]]] = ContextVar("checksum_cache")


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


def get_default_output_directory(study: str, dataset: str, budget: str) -> Path:
    """Return the parent of a run's directory if `output_dir` is empty."""
    return get_output_root() / study / f"{get_dataset_name(dataset)}-{budget}"


class RunWriter:
    """Writes the run `name` under `parameters["output_dir"]`. `source` is the dataset's row in its study's table.

    The constructor creates nothing. It raises FileExistsError if a different run has that name, before any training.
    """

    def __init__(
        self,
        study: str,
        name: str,
        parameters: Mapping[str, Any],
        settings: Mapping[str, Any],
        source: DataSource,
    ) -> None:
        self._dataset = parameters["dataset"]
        self._source = source
        self._training_numbers = itertools.count(1)
        default_directory = get_default_output_directory(study, self._dataset, parameters["budget"])
        self.run_directory = Path(parameters["output_dir"] or default_directory).expanduser() / name
        self.overwrite = parameters["overwrite"]

        stored_parameters = {key: value for key, value in parameters.items() if key not in EXECUTION_PARAMETERS}
        identity = {"study": study, "parameters": stored_parameters, "settings": settings, "checksums": None}
        self.identity = json.loads(json.dumps(identity))
        archive = self._source.archive
        if not archive or archive.is_downloaded(self._dataset):  # planning a run must not start a download
            self._record_checksums()
        self.is_finished()

    def create_checkpoint_path(self) -> Path:
        """Return the path for the state of the run's next training. It is deleted when the run is saved."""
        self.run_directory.parent.mkdir(parents=True, exist_ok=True)  # fails now if output_dir is read-only
        return self._get_checkpoint_directory() / str(next(self._training_numbers))

    def is_finished(self) -> bool:
        """Return whether this run is stored and is to be kept. Raise FileExistsError if a different one is."""
        complete_replacement(self.run_directory)
        if not self.run_directory.exists():
            return False
        if not (self.run_directory / "run.json").exists():
            raise FileExistsError(f"{self.run_directory} exists and is not a run. Choose another output_dir")
        if self.overwrite or not has_results(self.run_directory):
            return False
        self.check_stored_run(self.run_directory)
        return True

    def check_stored_run(self, run_directory: Path) -> None:
        """Raise FileExistsError if the run in `run_directory` has other parameters, settings or data."""
        if differences := list_differences(read_description(run_directory), self.identity):
            raise FileExistsError(
                f"{run_directory} holds a finished run with other parameters, settings or data: "
                f"{'; '.join(differences)}. Move that directory out of output_dir, choose another output_dir, "
                "or set overwrite to True"
            )

    def save(
        self,
        tables: Mapping[str, pd.DataFrame],
        models: Mapping[str, nn.Module],
        *,
        device: object,
        skipped: Mapping[str, str] | None = None,
        metadata: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Write the run to a staging directory, then rename it. Without a table "table", it is a "not run" result.

        `metadata` maps a model's name to the keyword arguments of `save_weights`.
        """
        name = self.run_directory.name
        if self.is_finished():
            print(f"{name} was finished earlier and is kept. Set overwrite = True to replace it.")
        elif "table" not in tables and has_results(self.run_directory):
            print(f"{name} could not be run again, so the finished run is kept.")
            return
        else:
            self._record_checksums()
            staging_directory = self.run_directory.with_name(f".{name}.partial-{uuid.uuid4().hex}")
            staging_directory.mkdir(parents=True)
            for table_name, table in tables.items():
                (staging_directory / f"{table_name}.csv").write_bytes(format_csv(table).encode())
            for model_name, model in models.items():
                path = staging_directory / f"{model_name}.safetensors"
                save_weights(model, path, **(metadata or {}).get(model_name, {}))
            description = {
                "format_version": FORMAT_VERSION,
                **self.identity,
                "device": str(device),
                "skipped": skipped or {},
                "files": sorted(path.name for path in staging_directory.iterdir()),
                "versions": _read_package_versions(),
                "commit": _read_commit(),
            }
            (staging_directory / "run.json").write_text(json.dumps(description, indent=1) + "\n")
            replace_run(self.run_directory, staging_directory)
        if "table" in tables and self.identity["checksums"] is not None:
            shutil.rmtree(self._get_checkpoint_directory(), ignore_errors=True)

    def _record_checksums(self) -> None:
        if self.identity["checksums"] is None:
            self.identity["checksums"] = compute_checksums(self._dataset, self._source)

    def _get_checkpoint_directory(self) -> Path:
        self._record_checksums()
        identity = self.identity | {"parameters": normalize_parameters(self.identity["parameters"])}
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        return self.run_directory.with_name(f".{self.run_directory.name}.unfinished-{digest}")


@dataclass(frozen=True)
class Runs:
    """Runs of one study: each directory with its `run.json`."""

    descriptions: dict[Path, dict[str, Any]]

    def get_shared_parameter(self, parameter: str) -> Any:
        """Return a parameter's value, which must be equal in all the runs that have it; None if none does."""
        values = {
            directory: run["parameters"][parameter]
            for directory, run in self.descriptions.items()
            if parameter in run["parameters"]
        }
        normalize = resolve_dataset if parameter == "dataset" else str
        for (first, first_value), (second, second_value) in itertools.pairwise(values.items()):
            if normalize(first_value) != normalize(second_value):
                raise _create_conflict_error(first, second, f"{parameter} ({first_value}, {second_value})")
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


def has_results(run_directory: Path) -> bool:
    """Return whether a directory holds a finished run, as opposed to a "not run" result or nothing."""
    return (run_directory / "table.csv").exists()


def format_caption(dataset: str, budget: str) -> str:
    """Mark results as simulated, constructed or real."""
    special = {
        "simulated": "simulated data",
        "finch-pairs-constructed": "a scene constructed from real sound (finch-pairs)",
        "everything": "the data of the shipped weights, which has no real test set",
        "pretraining": "real song without finch-pairs, in noise",
    }
    return f"{special.get(dataset, f'real data ({get_dataset_name(dataset)})')}, {budget} budget"


def open_runs(run_dir: str | Path, study: str, *, distinct: tuple[str, ...] = ()) -> Runs:
    """Open the runs in or under `run_dir`, which must share their dataset, budget and checksums.

    Runs that differ only in seed or condition must share their settings too. No two runs may agree in all the
    parameters named by `distinct`.
    """
    runs = Runs({path: run for path, run in find_runs(run_dir, study).items() if not is_superseded(path)})
    if not runs.descriptions:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    runs.get_shared_parameter("dataset")
    runs.get_shared_parameter("budget")
    finished_runs = {path: run for path, run in runs.descriptions.items() if has_results(path)}
    _check_checksums(finished_runs)
    _check_settings(finished_runs)
    if distinct:
        _check_distinct(runs.descriptions, distinct)
    return runs


def _check_checksums(descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
    directories = {json.dumps(run["checksums"]): directory for directory, run in descriptions.items()}
    for first, second in itertools.combinations(directories.values(), 2):
        if not have_same_data(descriptions[first]["checksums"], descriptions[second]["checksums"]):
            raise _create_conflict_error(first, second, "the checksums of their data")


def _check_settings(descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
    first_directories: dict[str, Path] = {}
    for directory, run in descriptions.items():
        configuration = normalize_parameters(run["parameters"]) | {"seed": None, "condition": None}
        first = first_directories.setdefault(json.dumps(configuration, sort_keys=True), directory)
        if changes := list_changed_values(descriptions[first]["settings"], run["settings"]):
            raise _create_conflict_error(first, directory, f"settings ({'; '.join(changes)})")


def _check_distinct(descriptions: Mapping[Path, Mapping[str, Any]], parameters: tuple[str, ...]) -> None:
    first_directories: dict[tuple[Any, ...], Path] = {}
    for directory, run in descriptions.items():
        first = first_directories.setdefault(tuple(run["parameters"][key] for key in parameters), directory)
        if first != directory:
            raise ValueError(
                f"{first} and {directory} have the same {' and '.join(parameters)}. Give a run_dir with one"
            )


def _create_conflict_error(first: Path, second: Path, difference: str) -> ValueError:
    return ValueError(
        f"{first} and {second} differ in {difference} and cannot be pooled. Give a run_dir that holds one kind"
    )


def _read_package_versions() -> dict[str, str | None]:
    installed = {package.name.replace("-", "_").lower(): package.version for package in distributions()}
    return {name: installed.get(name.replace("-", "_")) for name in PACKAGES}


def _read_commit() -> str | None:
    root = find_repository_root()
    if not (shutil.which("git") and (root / ".git").exists()):
        return None
    command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


class DataSource(Protocol):
    """The part of a study's `Dataset` row that says where its files come from."""

    @property
    def downloads(self) -> Sequence[str]: ...

    @property
    def archive(self) -> Archive | None: ...


@contextmanager
def cache_checksums() -> Iterator[None]:
    """Within this context, read each dataset's files once."""
    token = _checksum_cache.set({})
    try:
        yield
    finally:
        _checksum_cache.reset(token)


def compute_checksums(dataset: str, source: DataSource) -> dict[str, str]:
    """Compute the checksums that `run.json` stores for a dataset's name or directory."""
    has_local_files = source.archive or Path(dataset).expanduser().is_dir()
    if source.downloads or is_registered(dataset) or not has_local_files:
        return {name: _compute_registry_checksum(name) for name in source.downloads}
    cache = _checksum_cache.get({})
    if dataset not in cache:
        compute = source.archive.compute_checksums if source.archive else compute_directory_checksums
        cache[dataset] = compute(dataset)
    return cache[dataset]


def _compute_registry_checksum(dataset: str) -> str:
    """Compute one SHA-256 over those of a registered dataset's files, which `datasets.fetch` verifies."""
    checksums = datasets.load_registry()[dataset]["sha256"]
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()


def normalize_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return comparable parameters: an empty value equals an omitted one, and a directory has one spelling."""
    normalized = {key: value for key, value in parameters.items() if key not in EXECUTION_PARAMETERS and value != ""}
    if "dataset" in normalized:
        normalized["dataset"] = resolve_dataset(normalized["dataset"])
    return normalized


def have_same_data(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Compare two runs' checksums. "files" decides if both have it; older runs have only the other keys."""
    if "files" in first and "files" in second:
        return first["files"] == second["files"]
    return all(first.get(key) == second.get(key) for key in {*first, *second} - {"files"})


def list_differences(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    """Describe how a stored `run.json` differs from a requested run. Checksums of None are not compared."""
    differences = list_changed_values({"study": stored["study"]}, {"study": requested["study"]})
    differences += list_changed_values(
        normalize_parameters(stored["parameters"]), normalize_parameters(requested["parameters"])
    )
    differences += list_changed_values(stored["settings"], requested["settings"])
    if requested["checksums"] is not None and not have_same_data(stored["checksums"], requested["checksums"]):
        differences.append("the dataset's checksum has changed")
    return differences


def list_changed_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Describe each key whose value differs, such as "steps is 60, not 80"."""
    return [
        f"{key} is {first.get(key)!r}, not {second.get(key)!r}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
