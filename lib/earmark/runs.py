"""Run directories: `run.json`, CSV tables and safetensors weights.

A run's identity is its study, parameters, settings and the checksums of its data. Its directory appears whole or not
at all. To replace a run, the old directory is renamed to a backup, where `find_runs` still finds it, and the new one
takes its name. The old run's own files are then deleted, and all others move to the new directory.
"""

import hashlib
import itertools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from earmark.io.tables import format_csv
from earmark.model_io import save_weights

FORMAT_VERSION = 1
PACKAGES = ("earmark", "torch", "numpy", "librosa", "scikit-learn", "timm", "libreyolo")
BACKUP_SUFFIX = ".replaced"
STAGING_SUFFIX = ".partial-"

type Checksums = dict[str, str]


class RunWriter:
    """Writes one run to `run_directory`.

    The constructor creates nothing. So that no training is wasted, it raises `FileExistsError` if a different run has
    that name, and `OSError` if the run could not be saved. `compute_checksums` may return None until the data has been
    downloaded.
    """

    def __init__(
        self,
        run_directory: Path,
        study: str,
        parameters: Mapping[str, Any],
        settings: Mapping[str, Any],
        compute_checksums: Callable[[], Checksums | None],
        *,
        overwrite: bool = False,
    ) -> None:
        self.run_directory = run_directory.expanduser()
        self.overwrite = overwrite
        identity = {"study": study, "parameters": parameters, "settings": settings, "checksums": compute_checksums()}
        self.identity = json.loads(json.dumps(identity))
        self._compute_checksums = compute_checksums
        self._training_numbers = itertools.count(1)
        if not self.is_finished():
            _check_writable(self.run_directory.parent)

    def create_checkpoint_path(self) -> Path:
        """Return the path for the state of the run's next training. It is deleted when the run is saved."""
        return self._get_checkpoint_directory() / str(next(self._training_numbers))

    def is_finished(self) -> bool:
        """Return whether this run is stored and is to be kept. Raise `FileExistsError` if a different one is."""
        if _get_backup_directory(self.run_directory).exists():
            with lock_directory(self.run_directory.parent):
                _complete_replacement(self.run_directory)
        if not self.run_directory.exists():
            return False
        if not (self.run_directory / "run.json").exists():
            raise FileExistsError(f"{self.run_directory} exists and is not a run. Choose another output_dir")
        if not has_results(self.run_directory):
            return False
        if not self.overwrite:
            self.check_stored_run(self.run_directory)
        elif "files" not in read_description(self.run_directory):
            raise FileExistsError(
                f"{self.run_directory} is a run of earmark 0.1.0, which does not list its files and so cannot be "
                "replaced. Move that directory out of output_dir"
            )
        return not self.overwrite

    def check_stored_run(self, run_directory: Path) -> None:
        """Raise `FileExistsError` if the run in `run_directory` has other parameters, settings or data."""
        if differences := _list_differences(read_description(run_directory), self.identity):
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
        """Write the run. Without a table "table", it is a "not run" result.

        `metadata` maps a model's name to the keyword arguments of `save_weights`. Of several processes that save to
        one directory, each finds what those before it have saved.
        """

        def write_files(directory: Path) -> None:
            for name, table in tables.items():
                (directory / f"{name}.csv").write_bytes(format_csv(table).encode())
            for name, model in models.items():
                save_weights(model, directory / f"{name}.safetensors", **(metadata or {}).get(name, {}))
            description = {
                "format_version": FORMAT_VERSION,
                **self.identity,
                "device": str(device),
                "skipped": skipped or {},
                "files": sorted(path.name for path in directory.iterdir()),
                "versions": _read_package_versions(),
                "commit": _read_commit(),
            }
            (directory / "run.json").write_text(json.dumps(description, indent=1) + "\n")

        checkpoint_directory = self._get_checkpoint_directory()
        with lock_directory(self.run_directory.parent):
            if self.is_finished():
                print(f"{self.run_directory.name} was finished earlier and is kept. To replace it, set overwrite.")
            elif "table" not in tables and has_results(self.run_directory):
                print(f"{self.run_directory.name} could not be run again, so the finished run is kept.")
            else:
                _replace_run(self.run_directory, write_files)
        if "table" in tables:
            shutil.rmtree(checkpoint_directory, ignore_errors=True)

    def _get_checkpoint_directory(self) -> Path:
        self.identity["checksums"] = self.identity["checksums"] or self._compute_checksums() or {}
        identity = self.identity | {"parameters": normalize_parameters(self.identity["parameters"])}
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        return self.run_directory.with_name(f".{self.run_directory.name}.unfinished-{digest}")


def read_description(run_directory: Path) -> dict[str, Any]:
    """Read a run's ``run.json``; raise `ValueError` if it is damaged or has another format version."""
    path = run_directory / "run.json"
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(description, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    version = description.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"{run_directory} has format version {version}; this earmark reads {FORMAT_VERSION}")
    return description


def find_runs(run_dir: str | Path, study: str) -> dict[Path, dict[str, Any]]:
    """Map the directory of each saved run of `study` in or under `run_dir` to its ``run.json``."""
    directories = sorted(path.parent for path in Path(run_dir).expanduser().rglob("run.json"))
    runs = {directory: read_description(directory) for directory in directories if _is_current(directory)}
    return {directory: run for directory, run in runs.items() if run["study"] == study}


def find_single_run(run_dir: str | Path, study: str) -> Path:
    """Return the directory of the only run of `study` in or under `run_dir`."""
    directories = list(find_runs(run_dir, study))
    if not directories:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    if len(directories) > 1:
        raise ValueError(f"{run_dir} holds several runs. Give one of: {', '.join(map(str, directories))}")
    return directories[0]


def has_results(run_directory: Path) -> bool:
    """Return whether a directory holds a finished run, as opposed to a "not run" result or nothing."""
    return (run_directory / "table.csv").exists()


def lock_directory(directory: Path) -> AbstractContextManager:
    """Return a reentrant lock that makes other processes wait to write in `directory`, which is created."""
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory.resolve() / ".earmark.lock", is_singleton=True)


def get_dataset_name(dataset: str | Path) -> str:
    """Return a dataset's name, or the last component of its directory's path."""
    return str(dataset) if Path(dataset).name == dataset else Path(dataset).expanduser().resolve().name


def normalize_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return comparable parameters. An empty value equals an omitted one. Checksums, not paths, tell data apart."""
    normalized = {key: value for key, value in parameters.items() if value != ""}
    if "dataset" in normalized:
        normalized["dataset"] = get_dataset_name(normalized["dataset"])
    return normalized


def have_same_data(first: Checksums, second: Checksums) -> bool:
    """Compare two runs' checksums. "files", that of a directory, decides if both have it."""
    if "files" in first and "files" in second:
        return first["files"] == second["files"]
    common_keys = first.keys() & second.keys()
    return first == second or (bool(common_keys) and all(first[key] == second[key] for key in common_keys))


def list_changed_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Describe each key whose value differs, such as "steps is 60, not 80"."""
    return [
        f"{key} is {first.get(key)!r}, not {second.get(key)!r}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]


def _list_differences(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    parameters = [normalize_parameters(run["parameters"]) | {"study": run["study"]} for run in (stored, requested)]
    differences = list_changed_values(*parameters) + list_changed_values(stored["settings"], requested["settings"])
    if requested["checksums"] is not None and not have_same_data(stored["checksums"], requested["checksums"]):
        differences.append("the dataset's checksum has changed")
    return differences


def _check_writable(output_directory: Path) -> None:
    existing_path = next(path for path in [output_directory, *output_directory.absolute().parents] if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise type(error)(f"output_dir {output_directory} is not writable: {error.strerror}") from None


def _replace_run(run_directory: Path, write_files: Callable[[Path], None]) -> None:
    """Fill a staging directory and rename it. The caller holds the lock, so any existing one is from a killed save."""
    staging_directory = run_directory.with_name(f".{run_directory.name}{STAGING_SUFFIX}new")
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        staging_directory.mkdir()
        write_files(staging_directory)
        if run_directory.exists():
            run_directory.rename(_get_backup_directory(run_directory))
        staging_directory.rename(run_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        _complete_replacement(run_directory)


def _complete_replacement(run_directory: Path) -> None:
    """Finish a replacement, or undo one that stopped before the new run had its name. Otherwise do nothing."""
    backup_directory = _get_backup_directory(run_directory)
    if not backup_directory.exists():
        return
    if not run_directory.exists():
        backup_directory.rename(run_directory)
        return
    if (backup_directory / "run.json").exists():
        run_files = read_description(backup_directory).get("files", [])
        for path in [path for path in backup_directory.iterdir() if path.name in run_files]:
            path.unlink()
        (backup_directory / "run.json").unlink()  # last, as it identifies the others
    for path in sorted(backup_directory.iterdir()):
        destination = run_directory / path.name
        while destination.exists():  # the new run has a file of this name
            destination = destination.with_stem(f"{destination.stem}.kept")
        path.rename(destination)
    backup_directory.rmdir()


def _get_backup_directory(run_directory: Path) -> Path:
    return run_directory.with_name(f".{run_directory.name}{BACKUP_SUFFIX}")


def _is_current(directory: Path) -> bool:
    """Return False for a staging directory, and for the backup of a run whose replacement is in place."""
    successor = directory.parent / directory.name.removeprefix(".").removesuffix(BACKUP_SUFFIX)
    is_superseded = directory.name == f".{successor.name}{BACKUP_SUFFIX}" and successor.exists()
    return STAGING_SUFFIX not in directory.name and not is_superseded


def _read_package_versions() -> dict[str, str | None]:
    from importlib.metadata import distributions

    return {name: next((package.version for package in distributions(name=name)), None) for name in PACKAGES}


def _read_commit() -> str | None:
    """Return the commit of the clone that this package is imported from; None for an installed wheel."""
    root = Path(__file__).parents[2]
    if not (shutil.which("git") and (root / ".git").exists() and (root / "lib/earmark").is_dir()):
        return None
    command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
