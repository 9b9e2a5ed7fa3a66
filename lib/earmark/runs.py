"""Replacing a run directory so that neither a kill nor the replacement loses a finished run or a user's file.

The old directory is renamed to a backup, where `find_runs` still finds it. The new directory takes its name. The old
run's own files are then deleted, and all others move to the new directory.
"""

import json
import re
from pathlib import Path
from typing import Any

BACKUP_SUFFIX = ".replaced"
# What runs wrote before `run.json` listed their files.
UNLISTED_FILE_PATTERNS = {
    "birds": r"(table|training|counts|segments|example|batches)\.csv"
    r"|(DCRNN|DCRNNacc|DCCA|b-DCCA|untrained|end-to-end|earmark)(-encoders)?-fold\d+\.safetensors",
    "polyphony": r"(table|training|explicit|implicit|stems|network|boxes|validation)\.csv"
    r"|(explicit|implicit)\.safetensors",
}

FORMAT_VERSION = 1


def replace_run(run_directory: Path, staging_directory: Path) -> None:
    """Rename the complete run in `staging_directory` to `run_directory`."""
    if run_directory.exists():
        run_directory.rename(_get_backup_directory(run_directory))
    staging_directory.rename(run_directory)
    complete_replacement(run_directory)


def complete_replacement(run_directory: Path) -> None:
    """Finish a replacement, or undo one that was killed before the new run had its name. Otherwise do nothing."""
    backup_directory = _get_backup_directory(run_directory)
    if not backup_directory.exists():
        return
    if not run_directory.exists():
        backup_directory.rename(run_directory)
        return
    if (backup_directory / "run.json").exists():
        for path in _list_run_files(backup_directory):
            path.unlink()
        (backup_directory / "run.json").unlink()  # last, as it identifies the others
    for path in sorted(backup_directory.iterdir()):
        destination = run_directory / path.name
        while destination.exists():  # the new run has a file of this name
            destination = destination.with_stem(f"{destination.stem}.kept")
        path.rename(destination)
    backup_directory.rmdir()


def is_superseded(directory: Path) -> bool:
    """Return whether `directory` is the backup of a run whose replacement is in place."""
    name = directory.name.removeprefix(".").removesuffix(BACKUP_SUFFIX)
    return directory.name == f".{name}{BACKUP_SUFFIX}" and (directory.parent / name).exists()


def _get_backup_directory(run_directory: Path) -> Path:
    return run_directory.with_name(f".{run_directory.name}{BACKUP_SUFFIX}")


def _list_run_files(directory: Path) -> list[Path]:
    description = read_description(directory)
    paths = [path for path in directory.iterdir() if path.is_file()]
    if "files" in description:
        return [path for path in paths if path.name in description["files"]]
    if not (directory / "table.csv").exists():  # a "not run" result wrote only run.json
        return []
    return [path for path in paths if re.fullmatch(UNLISTED_FILE_PATTERNS[description["study"]], path.name)]


def read_description(run_directory: Path) -> dict[str, Any]:
    """Read a run's ``run.json``; raise ValueError if it is damaged or has another format version."""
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
    """Map the directory of each finished run of `study` in or under `run_dir` to its ``run.json``."""
    directories = sorted(path.parent for path in Path(run_dir).expanduser().rglob("run.json"))
    runs = {directory: read_description(directory) for directory in directories if ".partial-" not in directory.name}
    return {directory: run for directory, run in runs.items() if run["study"] == study}


def find_single_run(run_dir: str | Path, study: str) -> Path:
    """Return the directory of the only run of `study` in or under `run_dir`."""
    directories = list(find_runs(run_dir, study))
    if not directories:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    if len(directories) > 1:
        raise ValueError(f"{run_dir} holds several runs. Give one of: {', '.join(map(str, directories))}")
    return directories[0]
