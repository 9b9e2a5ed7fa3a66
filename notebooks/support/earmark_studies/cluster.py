"""Running papermill jobs on Dask. Every worker needs this package, and the same paths as the client."""

import getpass
import logging
import os
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, Future, LocalCluster, as_completed, get_worker
from distributed.core import Status
from tqdm import tqdm

from earmark_studies.jobs import Job, execute_job, get_notebook_path

ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "1000000000"}  # as in the Makefile
# Dask always serves HTTP; an address of None means port 8787 on the scheduler's interfaces.
HTTP_ADDRESS = "127.0.0.1:0"
RESUBMIT_INTERVAL_S = 30.0
MAX_SUBMISSIONS = 3  # of consecutive SLURM jobs that end before their worker connects
ALLOWED_WORKER_FAILURES = 20  # for each job; a worker that reaches its wall time counts as one


@contextmanager
def connect_client(scheduler: str, workers: int, slurm: Mapping[str, Any]) -> Iterator[Client]:
    """Connect to "local" processes, to "slurm" jobs, or to the scheduler at an address.

    A cluster that is started here has its own TLS keys, so that other users of the machine cannot submit tasks.
    """
    with ExitStack() as stack:
        cluster: Any = scheduler
        if scheduler == "local":
            cluster = stack.enter_context(_create_local_cluster(workers))
        elif scheduler == "slurm":
            cluster = stack.enter_context(_create_slurm_cluster(**slurm))
        client = stack.enter_context(Client(cluster))
        if scheduler == "slurm":
            stack.enter_context(_maintain_worker_count(cluster, client, workers))
        yield client


def run_jobs(jobs: list[Job], client: Client) -> dict[str, str]:
    """Run all jobs, and return the error of each that failed, by name. A dead worker's job goes to another."""
    futures = {}
    for job in jobs:
        arguments = (get_notebook_path(job.notebook), get_report_path(job).resolve(), job.notebook_parameters)
        futures[client.submit(_execute_on_worker, *arguments, Path.cwd(), pure=False)] = job
    errors = {}
    for future in tqdm(as_completed(futures), "Jobs", len(jobs), leave=False):
        try:
            error = repr(future.exception()) if future.status == "error" else future.result()
        except CancelledError as cancellation:
            error = str(cancellation)
        if error:
            errors[futures[future].name] = error
        future.release()  # or Dask would run it again if its worker died
    return errors


def get_report_path(job: Job) -> Path:
    """Return the path of the job's executed notebook."""
    return job.output_dir / "report" / f"{job.name}.ipynb"


def _execute_on_worker(notebook: Path, report: Path, parameters: Mapping[str, Any], working_directory: Path) -> str:
    os.chdir(working_directory)  # a relative dataset path is relative to the client's directory
    thread_count = os.environ.get("EARMARK_JOB_THREADS") or max(1, CPU_COUNT // get_worker().state.nthreads)
    return execute_job(notebook, report, parameters, int(thread_count))


def _create_local_cluster(worker_count: int) -> LocalCluster:
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        security=True,
        silence_logs=logging.CRITICAL,
        env={"EARMARK_JOB_THREADS": str(max(1, CPU_COUNT // worker_count))} | ALLOCATOR_VARIABLES,
    )


def _create_slurm_cluster(cores: int = 2, memory: str = "8GB", **options: Any) -> Any:
    from dask_jobqueue import SLURMCluster

    # A worker runs one notebook at a time, which gets all of the SLURM job's cores.
    variables = {"EARMARK_JOB_THREADS": str(cores)} | ALLOCATOR_VARIABLES
    exports = [f"export {name}={value}" for name, value in variables.items()]
    options["job_script_prologue"] = [*options.get("job_script_prologue", []), *exports]
    http_arguments = ["--no-dashboard", "--dashboard-address", HTTP_ADDRESS]
    options["worker_extra_args"] = [*http_arguments, *options.get("worker_extra_args", [])]
    options["scheduler_options"] = {
        "dashboard": False,
        "dashboard_address": HTTP_ADDRESS,
        "allowed_failures": ALLOWED_WORKER_FAILURES,
        **options.get("scheduler_options", {}),
    }
    options = {"walltime": "24:00:00", "security": True, "shared_temp_directory": str(Path.cwd()), **options}
    options.setdefault("nanny", False)
    return SLURMCluster(cores=1, processes=1, job_cpu=cores, memory=memory, **options)


@contextmanager
def _maintain_worker_count(cluster: Any, client: Client, worker_count: int) -> Iterator[None]:
    """Periodically submit a new SLURM job for each that has ended. If none can start, cancel the client's tasks."""
    stop_event = threading.Event()
    failure_counts: Counter[str] = Counter()
    message = f"{MAX_SUBMISSIONS} SLURM jobs in a row ended before their workers connected. See their logs, slurm-*.out"

    def resubmit_workers() -> None:
        while not stop_event.wait(RESUBMIT_INTERVAL_S):
            connected_names = {worker["name"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()}
            for name in connected_names:
                del failure_counts[name]
            waiting_jobs = {name: job for name, job in dict(cluster.workers).items() if name not in connected_names}
            for name in _find_ended_jobs(waiting_jobs):
                waiting_jobs[name].status = Status.failed  # or closing the cluster fails after a rejected sbatch
                failure_counts[name] += 1
                if failure_counts[name] < MAX_SUBMISSIONS:
                    # Dask does this itself only for a worker that had connected. `scale` then submits it again.
                    cluster.loop.add_callback(cluster.workers.pop, name, None)
            if sum(count >= MAX_SUBMISSIONS for count in failure_counts.values()) == worker_count:
                client.cancel([Future(key, client) for key in list(client.futures)], reason="no workers", msg=message)
            cluster.scale(jobs=worker_count)

    cluster.scale(jobs=worker_count)
    thread = threading.Thread(target=resubmit_workers, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _find_ended_jobs(slurm_jobs: Mapping[str, Any]) -> list[str]:
    """Return the names of the SLURM jobs that sbatch rejected, or that are neither pending nor running."""
    if not slurm_jobs:
        return []
    command = ["squeue", "--all", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        queued_ids = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except OSError, subprocess.SubprocessError:  # a busy controller says nothing about the submitted jobs
        queued_ids = [job.job_id for job in slurm_jobs.values() if job.job_id]
    return [name for name, job in slurm_jobs.items() if job.job_id not in queued_ids]
