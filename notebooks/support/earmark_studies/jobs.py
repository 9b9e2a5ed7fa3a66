"""Training notebooks as papermill jobs: which are finished, and running the others."""

import ast
import hashlib
import itertools
import json
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from earmark.runs import find_runs
from earmark.validation import check_choice
from earmark_studies.runs import RunWriter, cache_checksums, find_repository_root, has_results, normalize_parameters

# The function with which each training notebook validates its parameters and creates its RunWriters.
PLAN_FUNCTIONS = {
    "birds/03_dcca_vs_bdcca": "earmark_studies.birds.experiments:plan_paper_runs",
    "birds/09_finetune": "earmark_studies.birds.experiments:plan_fine_tuning_runs",
    "birds/11_general_detector": "earmark_studies.birds.experiments:plan_general_runs",
    "birds/07_beyond": "earmark_studies.birds.experiments:plan_detector_runs",
    "birds/10_balancing_runs": "earmark_studies.birds.experiments:plan_balancing_runs",
    "polyphony/02_train": "earmark_studies.polyphony.experiments:plan_paper_runs",
    "polyphony/08_beyond": "earmark_studies.polyphony.experiments:plan_counter_runs",
}


@dataclass(frozen=True)
class Job:
    """One execution of a training notebook, whose runs go to `output_dir`."""

    notebook: str
    parameters: Mapping[str, Any]
    output_dir: Path

    def __post_init__(self) -> None:
        check_choice("notebook", self.notebook, PLAN_FUNCTIONS)
        valid_names = [name for name in read_default_parameters(self.notebook) if name != "output_dir"]
        for name in self.parameters:
            check_choice("A parameter", name, valid_names)

    @property
    def notebook_parameters(self) -> dict[str, Any]:
        """All of the notebook's parameters, including its defaults and `output_dir`."""
        output_directory = self.output_dir.expanduser().resolve()
        return {**read_default_parameters(self.notebook), **self.parameters, "output_dir": str(output_directory)}

    @property
    def name(self) -> str:
        """An identifier that is equal for equal jobs, and valid as a file name."""
        key = json.dumps([normalize_parameters(self.notebook_parameters), str(self.output_dir)], sort_keys=True)
        return f"{Path(self.notebook).name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"

    def plan_runs(self) -> list[RunWriter]:
        """Return the writers that the notebook would create."""
        return pkgutil.resolve_name(PLAN_FUNCTIONS[self.notebook])(self.notebook_parameters)


def create_grid_jobs(notebook: str, grid: Mapping[str, Any], output_dir: Path) -> list[Job]:
    """Create a job for each combination of the grid's lists. Any other value applies to all jobs."""
    axes = [value if isinstance(value, list) else [value] for value in grid.values()]
    if not all(axes):
        raise ValueError("A list in the grid is empty, so there would be no job")
    jobs = [Job(notebook, dict(zip(grid, values, strict=True)), output_dir) for values in itertools.product(*axes)]
    return list({job.name: job for job in jobs}.values())


def find_pending_jobs(jobs: list[Job]) -> list[Job]:
    """Return the jobs that lack a finished run in or under their `output_dir`, or that set `overwrite`.

    Raise FileExistsError, listing the runs, if any stored run has a job's parameters but other settings or data.
    """
    index_runs = cache(_index_finished_runs)

    def is_finished(writer: RunWriter, output_directory: Path) -> bool:
        if writer.overwrite:
            return False
        index = index_runs(output_directory, writer.identity["study"])
        directories = index.get(_serialize_parameters(writer.identity), [])
        for directory in directories:
            writer.check_stored_run(directory)
        return writer.is_finished() or bool(directories)

    pending_jobs = []
    conflicts = []
    with cache_checksums():
        for job in jobs:
            try:
                finished_flags = [is_finished(writer, job.output_dir) for writer in _plan_valid_runs(job)]
            except FileExistsError as error:
                conflicts.append(str(error))
                continue
            if not finished_flags or not all(finished_flags):
                pending_jobs.append(job)
    if conflicts:
        raise FileExistsError("\n".join(["Stored runs conflict with the jobs, so no job was started:", *conflicts]))
    return pending_jobs


def execute_notebook(
    notebook: Path, report: Path, parameters: Mapping[str, Any], progress: IO[str] | None = None
) -> None:
    """Execute a notebook, write the executed copy to `report`, and forward its progress bars to `progress`."""
    import papermill

    report.parent.mkdir(parents=True, exist_ok=True)
    papermill.execute_notebook(
        notebook,
        report,
        dict(parameters),
        stderr_file=progress,
        progress_bar=False,
        extra_arguments=["--IPKernelApp.log_level=CRITICAL"],  # a kernel can log its own shutdown as an error
    )


def get_notebook_path(notebook: str) -> Path:
    """Return the path of a notebook such as "birds/04_table"."""
    return find_repository_root() / "notebooks" / f"{notebook}.ipynb"


@cache
def read_default_parameters(notebook: str) -> dict[str, Any]:
    """Read the values in a notebook's parameters cell."""
    import papermill

    parameters = papermill.inspect_notebook(str(get_notebook_path(notebook)))
    return {name: ast.literal_eval(parameter["default"]) for name, parameter in parameters.items()}


def _plan_valid_runs(job: Job) -> list[RunWriter]:
    """A job with an invalid value has no runs. Its notebook reports the error, and the other jobs still finish."""
    try:
        return job.plan_runs()
    except ValueError, FileNotFoundError:
        return []


def _index_finished_runs(output_directory: Path, study: str) -> dict[str, list[Path]]:
    index: dict[str, list[Path]] = {}
    for directory, description in find_runs(output_directory, study).items():
        if has_results(directory):
            index.setdefault(_serialize_parameters(description), []).append(directory)
    return index


def _serialize_parameters(description: Mapping[str, Any]) -> str:
    return json.dumps(normalize_parameters(description["parameters"]), sort_keys=True)
