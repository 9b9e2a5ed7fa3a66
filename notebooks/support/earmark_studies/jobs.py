"""Training notebooks as papermill jobs: which are finished, and running the others."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import IO, Any

from earmark.runs import RunWriter, find_runs, has_results, normalize_parameters
from earmark.validation import check_choice
from earmark_studies.birds.experiments import EXPERIMENTS as BIRD_EXPERIMENTS
from earmark_studies.birds.experiments import NAMED_GRIDS
from earmark_studies.parameters import Experiment
from earmark_studies.polyphony.experiments import EXPERIMENTS as COUNTING_EXPERIMENTS
from earmark_studies.runs import find_repository_root

EXPERIMENTS = {experiment.notebook: experiment for experiment in [*BIRD_EXPERIMENTS, *COUNTING_EXPERIMENTS]}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Job:
    """One execution of a training notebook, whose runs go to `output_dir`."""

    notebook: str
    parameters: Mapping[str, Any]
    output_dir: Path

    def __post_init__(self) -> None:
        check_choice("notebook", self.notebook, EXPERIMENTS)
        valid_names = [name for name in get_default_parameters(self.notebook) if name != "output_dir"]
        for name in self.parameters:
            check_choice("A parameter", name, valid_names)

    @property
    def notebook_parameters(self) -> dict[str, Any]:
        """All of the notebook's parameters, including its defaults and `output_dir`."""
        output_directory = self.output_dir.expanduser().resolve()
        return {**get_default_parameters(self.notebook), **self.parameters, "output_dir": str(output_directory)}

    @property
    def name(self) -> str:
        """An identifier that is equal for equal jobs, and valid as a file name."""
        key = json.dumps(self.notebook_parameters, sort_keys=True)
        return f"{Path(self.notebook).name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"

    def create_experiment(self) -> Experiment:
        """Validate the parameters as the notebook does."""
        return EXPERIMENTS[self.notebook](**self.notebook_parameters)


def create_grid_jobs(notebook: str, grid: Mapping[str, Any], output_dir: Path) -> list[Job]:
    """Create a job for each combination of the grid's lists. Any other value applies to all jobs."""
    axes = [value if isinstance(value, list) else [value] for value in grid.values()]
    if not all(axes):
        raise ValueError("A list in the grid is empty, so there would be no job")
    jobs = [Job(notebook, dict(zip(grid, values, strict=True)), output_dir) for values in itertools.product(*axes)]
    return list({job.name: job for job in jobs}.values())


def create_named_jobs(name: str, output_directory: Path) -> list[Job]:
    """Create the jobs of a row of `NAMED_GRIDS`."""
    notebook, grids = NAMED_GRIDS[name]
    return [job for grid in grids for job in create_grid_jobs(notebook, grid, output_directory)]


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
    checksum_cache: dict[str, Any] = {}
    for job in jobs:
        try:
            finished_flags = [is_finished(writer, job.output_dir) for writer in _create_writers(job, checksum_cache)]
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
        request_save_on_cell_execute=False,  # the report is still saved at the end, and after an error
        extra_arguments=["--IPKernelApp.log_level=CRITICAL"],  # a kernel can log its own shutdown as an error
    )


def execute_job(notebook: Path, report: Path, parameters: Mapping[str, Any], thread_count: int) -> str:
    """Execute a notebook beside others, with `thread_count` threads. Return its error, or ""."""
    from papermill import PapermillExecutionError

    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))  # the kernel inherits them
    try:
        execute_notebook(notebook, report, parameters)
    except PapermillExecutionError as error:
        return f"{error.ename}: {error.evalue}"
    except (OSError, RuntimeError) as error:  # such as a kernel that died
        return repr(error)
    return ""


def get_notebook_path(notebook: str) -> Path:
    """Return the path of a notebook such as "birds/04_table"."""
    return find_repository_root() / "notebooks" / f"{notebook}.ipynb"


def get_default_parameters(notebook: str) -> dict[str, Any]:
    """Return the values in a training notebook's parameters cell."""
    return {field.name: field.default for field in fields(EXPERIMENTS[notebook])}


def _create_writers(job: Job, checksum_cache: dict[str, Any]) -> list[RunWriter]:
    """A job with an invalid value has no runs. Its notebook reports the error, and the other jobs still finish."""
    try:
        return [run.create_writer(checksum_cache) for run in job.create_experiment().list_runs()]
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
