"""Sweeps. The jobs run a stand-in for a training notebook, which waits, fails on request and writes a run."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import dask
import nbformat
import psutil
import pytest
from distributed import LocalCluster

from earmark_studies import cluster, jobs
from earmark_studies.parameters import Experiment
from earmark_studies.runs import find_repository_root
from notebook_runner import run_in_process

pytestmark = pytest.mark.slow
NOTEBOOK = "birds/03_dcca_vs_bdcca"
BODY = """
import json, os, pathlib, time
assert seed != 13, "rejected"
directory = pathlib.Path(output_dir)
(directory / f"started-{seed}-{os.getppid()}").touch()
while (directory / "hold").exists():
    time.sleep(0.1)
(run := directory / f"seed{seed}").mkdir()
(run / "table.csv").write_text("f1\\n1\\n")
parameters = {"dataset": dataset, "budget": budget, "seed": seed}
description = {"format_version": 1, "study": "birds", "parameters": parameters, "settings": {}, "checksums": {}}
(run / "threads").write_text(os.environ["OMP_NUM_THREADS"])
(run / "run.json").write_text(json.dumps(description))
"""


@dataclass(frozen=True, kw_only=True)
class StandInExperiment(Experiment):
    study = "birds"
    settings = property(lambda self: {})
    source = SimpleNamespace(downloads=[], archive=None)
    run_name = property(lambda self: f"seed{self.seed}")

    seed: int = 0

    def list_rules(self):
        return {}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A checkout whose training notebook is the stand-in."""
    parameters = 'dataset = "simulated"\nbudget = "y"\nseed = 0\noutput_dir = ""'
    notebook = nbformat.read(find_repository_root() / "notebooks/batch/sweep.ipynb", 4)
    notebook.cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    notebook.cells += [nbformat.v4.new_code_cell(BODY)]
    for directory in ("notebooks/birds", "notebooks/results", "out"):
        (tmp_path / directory).mkdir(parents=True)
    nbformat.write(notebook, tmp_path / f"notebooks/{NOTEBOOK}.ipynb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(jobs.EXPERIMENTS, NOTEBOOK, StandInExperiment)


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def test_a_killed_worker_and_a_failed_job_stop_nothing_and_a_rerun_does_what_is_missing(clone, tmp_path):
    out = tmp_path / "out"
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local,
        ThreadPoolExecutor() as pool,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--host=127.0.0.1"]
        workers = [subprocess.Popen([*command, "--nthreads=1", "--no-nanny", "--no-dashboard"]) for _ in range(2)]

        def sweep(*seeds):
            parameters = {"grid": {"seed": list(seeds)}, "scheduler": local.scheduler_address, "output_dir": "out"}
            run_in_process("batch/sweep", **parameters)

        try:
            (out / "hold").touch()
            first = pool.submit(sweep, 0, 1, 13)
            wait_until(lambda: list(out.glob(f"started-*-{workers[0].pid}")))
            for process in [psutil.Process(workers[0].pid), *psutil.Process(workers[0].pid).children(True)]:
                process.send_signal(signal.SIGKILL)
            (out / "hold").unlink()
            with pytest.raises(RuntimeError, match=r"(?s)1 of the jobs failed.*13.*rejected"):
                first.result()
            assert sorted(path.name for path in out.glob("seed*")) == ["seed0", "seed1"]
            sweep(0, 1, 4)  # the stand-in would fail on a finished run
            assert (out / "seed4/threads").read_text() == str(cluster.CPU_COUNT)
        finally:
            for worker in workers:
                worker.kill()


def install_slurm(directory, monkeypatch, startup_command=""):
    """Put stand-ins on the PATH. A job is a process that runs `startup_command` and then its script."""
    programs = {
        "sbatch": f"""cp "$1" script-$$; touch queued-$$
            {startup_command}
            (bash script-$$; rm queued-$$) >/dev/null 2>&1 & echo Submitted batch job $$""",
        "squeue": "ls | sed -n s/^queued-//p",
        "scancel": "true",
    }
    for name, text in programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(cluster, "RESUBMIT_INTERVAL_S", 0.1)


@pytest.mark.parametrize("startup_command", ["echo exit 1 > script-$$", "exit 1"])
def test_sweep_fails_if_no_slurm_job_connects(clone, tmp_path, monkeypatch, startup_command):
    install_slurm(tmp_path, monkeypatch, startup_command)
    grid_jobs = jobs.create_grid_jobs(NOTEBOOK, {"seed": 0}, tmp_path / "out")
    with cluster.connect_client("slurm", 2, {"scheduler_options": {"host": "127.0.0.1"}}) as client:
        (error,) = cluster.run_jobs(grid_jobs, client).values()
    assert "before their workers connected" in error and len(list(tmp_path.glob("script-*"))) == 6


def test_slurm_resubmits_a_lost_worker_and_serves_http_on_loopback_only(clone, tmp_path, monkeypatch):
    install_slurm(tmp_path, monkeypatch, "mkdir first && echo exit 1 > script-$$")  # the first job never connects
    grid_jobs = jobs.create_grid_jobs(NOTEBOOK, {"seed": 0}, tmp_path / "out")
    options = {"queue": "gpu", "cores": 4, "scheduler_options": {"host": "127.0.0.1"}}
    short_timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"})
    with short_timeout, cluster.connect_client("slurm", 1, options) as client:
        client.wait_for_workers(1, timeout=120)
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        assert client.cluster.scheduler.http_server.port != 8787
        (worker_pid,) = client.run(os.getpid).values()
        os.kill(worker_pid, signal.SIGKILL)
        assert cluster.run_jobs(grid_jobs, client) == {} and jobs.find_pending_jobs(grid_jobs) == []
        client.shutdown()
    assert (tmp_path / "out/seed0/threads").read_text() == "4"
    script = max((path.read_text() for path in tmp_path.glob("script-*")), key=len)
    assert all(
        text in script
        for text in ("#SBATCH -p gpu", "--cpus-per-task=4", "tls://127.0.0.1", "--dashboard-address 127.0.0.1:0")
    )
