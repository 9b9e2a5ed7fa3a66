# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sweeps
#
# One seed and one setting seldom settle a question. This notebook runs a training notebook once for each point of a
# grid, on Dask: in local processes, on a scheduler that is up already, or through SLURM. A rerun does only what is
# missing, and one failed job does not stop the rest.
#
# **Reads** what the training notebook reads. **Writes** run directories under `output_dir`, and each job's executed
# notebook under its `report`. **Next:** give `output_dir` to an analysis notebook as `run_dir`.
# [The manual](../../docs/scale.md#sweeps) has commands for a cluster.

# %% tags=["parameters"]
notebook = "birds/03_dcca_vs_bdcca"  # or any other that trains; a wrong name gives the list
grid = {"methods": "DCRNN", "seed": [0, 1]}  # or the name of a recorded grid, such as "balancing"
output_dir = ""  # empty: runs/studies/sweep
scheduler = "local"  # or "slurm", or an address such as "tcp://127.0.0.1:8786"
workers = 2  # local processes or SLURM jobs; each runs one notebook at a time
slurm = {}  # options of dask-jobqueue's SLURMCluster, such as {"queue": "gpu", "cores": 8, "memory": "16GB"}

# %%
from pathlib import Path

import pandas as pd

from earmark.runs import find_runs
from earmark_studies import cluster
from earmark_studies.birds.experiments import NAMED_GRIDS
from earmark_studies.jobs import EXPERIMENTS, create_grid_jobs, create_named_jobs, find_pending_jobs
from earmark_studies.parameters import check_parameters
from earmark_studies.runs import Runs, get_output_root

# %%
check_parameters(
    globals(),
    notebook=EXPERIMENTS,
    grid=NAMED_GRIDS if isinstance(grid, str) else dict,
    output_dir=str,
    scheduler=str if "://" in str(scheduler) else ["local", "slurm", "or an address such as tcp://127.0.0.1:8786"],
    workers=range(1, 1001),
    slurm=dict,
)
output_directory = Path(output_dir or get_output_root() / "studies/sweep").expanduser()

# %% [markdown]
# ## The jobs
#
# Each list in the grid is an axis, and any other value applies to all jobs. A job is finished if `output_dir` holds its
# runs, with the same parameters, settings and data. A run whose settings or data have changed stops the sweep here.

# %%
if isinstance(grid, str):
    jobs = create_named_jobs(grid, output_directory)
else:
    jobs = create_grid_jobs(notebook, grid, output_directory)
pending_jobs = find_pending_jobs(jobs)
print(f"{len(jobs)} jobs, of which {len(jobs) - len(pending_jobs)} are finished")

# %% [markdown]
# ## Run them
#
# If a worker dies, another takes its job, and resumes from the last state that the training saved.

# %%
errors = {}
if pending_jobs:
    with cluster.connect_client(scheduler, workers, slurm) as client:
        errors = cluster.run_jobs(pending_jobs, client)
outcomes = {job.name: "finished earlier" for job in jobs}
outcomes |= {job.name: "failed" if job.name in errors else "run now" for job in pending_jobs}
pd.DataFrame([job.parameters for job in jobs]).assign(outcome=list(outcomes.values()))

# %% [markdown]
# The sweep ends as failed if any job did. Otherwise, here are the rows that `output_dir` holds now.

# %% tags=["nbval-ignore-output"]
failed = [
    f"{job.parameters}: {errors[job.name]} See {cluster.get_report_path(job)}" for job in jobs if job.name in errors
]
if failed:
    raise RuntimeError("\n".join([f"{len(failed)} of the jobs failed:", *failed]))
runs = Runs(find_runs(output_directory, EXPERIMENTS[jobs[0].notebook].study))
runs.read_table("table", "dataset", "budget").round(2)
