"""Run folders: `run.json`, CSV tables and safetensors weights. A folder appears whole or not at all."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from torch import Tensor, nn

from earmark import archives, datasets
from earmark.files import csv_text, folder_checksum, read_csv
from earmark.training import Model

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("weights")
PACKAGES = ("earmark", "torch", "numpy", "librosa", "scikit-learn", "timm", "libreyolo")
# These say where and whether to write, so they do not make a run different.
PLACEMENT = ("output_dir", "overwrite", "device")


def checkout() -> Path:
    """The clone around the working folder or the library; without one, the working folder."""
    folders = [Path.cwd(), *Path.cwd().parents, *Path(__file__).parents]
    return next((folder for folder in folders if (folder / "notebooks/results").is_dir()), Path.cwd())


def recorded(name: str) -> Path:
    """A folder of the runs that come with the repository."""
    return checkout() / "notebooks/results" / name


def output_root() -> Path:
    """Where notebooks write if `output_dir` is empty."""
    return Path(os.environ.get("EARMARK_RUNS") or checkout() / "runs")


def default_output(study: str, dataset: str, budget: str) -> Path:
    """Where runs go if `output_dir` is empty."""
    return output_root() / study / f"{datasets.short_name(dataset)}-{budget}"


class RunWriter:
    """The folder `name` under `parameters["output_dir"]`. A clash is refused now, before any training."""

    def __init__(self, study: str, name: str, parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        parent = parameters["output_dir"] or default_output(study, parameters["dataset"], parameters["budget"])
        self.folder = Path(parent).expanduser() / name
        self.overwrite = parameters["overwrite"]
        kept = {key: value for key, value in parameters.items() if key not in PLACEMENT}
        identity = {"study": study, "parameters": kept, "settings": settings}
        self.identity = json.loads(json.dumps(identity | {"checksums": _checksums(parameters["dataset"])}))
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.finished()
        key = hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:12]
        self.states, self.trainings = self.folder.with_name(f".{name}.unfinished-{key}"), itertools.count(1)

    def next_state(self) -> Path:
        """Where the run's next training keeps its state. It lasts until the run is saved."""
        return self.states / str(next(self.trainings))

    def finished(self) -> bool:
        """Whether this very run is there already, and is to be kept."""
        if not self.folder.exists():
            return False
        if not (self.folder / "run.json").exists():
            raise FileExistsError(f"{self.folder} is in the way and is not a run. Choose another output_dir")
        if self.overwrite or not (self.folder / "table.csv").exists():  # no table: everything was skipped
            return False
        old = read_description(self.folder)
        if any(old[key] != value for key, value in self.identity.items()):
            raise FileExistsError(
                f"{self.folder} holds a finished run with other parameters, settings or data. "
                "Choose another output_dir, or set overwrite to True"
            )
        return True

    def save(
        self,
        tables: Mapping[str, pd.DataFrame],
        models: Mapping[str, nn.Module],
        *,
        device: object,
        skipped: Mapping[str, str] | None = None,
    ) -> None:
        """Write the run beside its folder, then rename it into place."""
        if self.finished():
            print(f"{self.folder.name} was finished earlier and is kept. Set overwrite = True to replace it.")
            return shutil.rmtree(self.states, ignore_errors=True)
        partial = self.folder.with_name(f".{self.folder.name}.partial-{uuid.uuid4().hex}")
        partial.mkdir()
        for name, table in tables.items():
            (partial / f"{name}.csv").write_bytes(csv_text(table).encode())
        for name, model in models.items():
            weights = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
            safetensors.torch.save_file(weights, partial / f"{name}.safetensors")
        description = {"format_version": FORMAT_VERSION, **self.identity, "device": str(device)}
        description |= {"skipped": skipped or {}, **_provenance()}
        (partial / "run.json").write_text(json.dumps(description, indent=1) + "\n")
        replaced = partial.with_name(partial.name + "-replaced")
        if self.folder.exists():
            self.folder.rename(replaced)
        partial.rename(self.folder)
        for leftover in (replaced, self.states):
            shutil.rmtree(leftover, ignore_errors=True)


@dataclass(frozen=True)
class Runs:
    """Finished runs of one study, on one dataset at one budget: each folder with its `run.json`."""

    descriptions: dict[Path, dict[str, Any]]

    def shared(self, parameter: str) -> Any:
        """A parameter's value, which has to be the same in all the runs that have it; None if none does."""
        found = [run["parameters"][parameter] for run in self.descriptions.values() if parameter in run["parameters"]]
        values = {str(value): value for value in found}
        if len(values) > 1:
            raise ValueError(
                f"These runs differ in {parameter} ({', '.join(sorted(values))}) and cannot be pooled. "
                "Give a run_dir that holds one kind"
            )
        return next(iter(found), None)

    @property
    def caption(self) -> str:
        """Which data and budget, for the title of each table and figure."""
        return caption(self.shared("dataset"), self.shared("budget"))

    def table(self, name: str, *parameters: str) -> pd.DataFrame:
        """One CSV of every run that has it, with a column for each of the named parameters."""
        tables = [
            read_csv(folder / f"{name}.csv").assign(**{key: run["parameters"][key] for key in parameters})
            for folder, run in self.descriptions.items()
            if (folder / f"{name}.csv").exists()
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def caption(dataset: str, budget: str) -> str:
    """Mark results as simulated or real."""
    special = {
        "simulated": "simulated data",
        "everything": "the data of the shipped weights, which has no real test set",
    }
    return f"{special.get(dataset, f'real data ({datasets.short_name(dataset)})')}, {budget} budget"


def read_description(folder: Path) -> dict[str, Any]:
    """A run's `run.json`."""
    try:
        description = json.loads((folder / "run.json").read_text())
    except json.JSONDecodeError as error:
        raise ValueError(f"{folder / 'run.json'} is damaged: {error}") from None
    if description.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {description.get('format_version')}; this earmark reads {FORMAT_VERSION}"
        )
    return description


def find_runs(run_dir: str | Path, study: str) -> dict[Path, dict[str, Any]]:
    """Every finished run of a study in or under `run_dir`."""
    folders = sorted(path.parent for path in Path(run_dir).expanduser().rglob("run.json"))
    runs = {folder: read_description(folder) for folder in folders if ".partial-" not in folder.name}
    return {folder: run for folder, run in runs.items() if run["study"] == study}


def open_runs(run_dir: str | Path, study: str, *, distinct: tuple[str, ...] = ()) -> Runs:
    """The runs in or under `run_dir`. No two may agree in all the parameters named by `distinct`."""
    runs = Runs(find_runs(run_dir, study))
    if not runs.descriptions:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    runs.shared("dataset")
    runs.shared("budget")
    seen: dict[tuple[Any, ...], Path] = {}
    for folder, run in runs.descriptions.items() if distinct else ():
        other = seen.setdefault(tuple(run["parameters"][key] for key in distinct), folder)
        if other != folder:
            raise ValueError(f"{other} and {folder} have the same {' and '.join(distinct)}. Give a run_dir with one")
    return runs


def one_run(run_dir: str | Path, study: str) -> Path:
    """The folder of the only run in or under `run_dir`."""
    folders = list(open_runs(run_dir, study).descriptions)
    if len(folders) > 1:
        raise ValueError(f"{run_dir} holds several runs. Give one of: {', '.join(map(str, folders))}")
    return folders[0]


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a safetensors file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. The recorded runs come without weights: train one yourself")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def load_weights(model: Model, path: Path) -> Model:
    """The model with a file's weights, in evaluation mode."""
    model.load_state_dict(read_weights(path))
    return model.eval()


def _checksums(dataset: str) -> dict[str, str]:
    if datasets.is_named(dataset):
        sources = {"simulated": [], "everything": ["esc10", "finch-pairs", "finch-song"]}.get(dataset, [dataset])
        return {name: datasets.checksum(name) for name in sources}
    for name in archives.ARCHIVES:
        if archives.is_archive(name, dataset):
            return {name: archives.checksum(dataset)}
    return {"folder": folder_checksum(dataset)}


def _provenance() -> dict[str, Any]:
    installed = {package.name.replace("-", "_").lower(): package.version for package in metadata.distributions()}
    versions = {name: installed.get(name.replace("-", "_")) for name in PACKAGES}
    commit = None
    if shutil.which("git") and (checkout() / ".git").exists():
        command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
        commit = subprocess.run(command, cwd=checkout(), capture_output=True, text=True).stdout.strip() or None
    return {"versions": versions, "commit": commit}
