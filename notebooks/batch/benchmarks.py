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
# # Speed and scale
#
# Speed decides whether a reader reruns an experiment or only reads about it. This notebook times earmark beside the
# usual way to do each task, and shows how time and memory grow with the input. All the audio is simulated.
#
# **Reads** the recorded timings, unless `measure` names groups to time on this machine, as `make bench` does.
# **Writes** a CSV for each measured group under `output_dir`. The tasks and their baselines are in
# [`benchmarks/`](../../benchmarks).

# %% tags=["parameters"]
measure = ""  # any of "peers small growth tworadiobirds usm notebooks"; "peers" needs the extra `bench`
output_dir = ""  # empty: runs/speed

# %%
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark.io.files import write_atomically
from earmark.io.tables import format_csv, read_csv
from earmark.validation import check_choice
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.runs import find_repository_root, get_output_root, get_recorded_directory

check_parameters(globals(), measure=str, output_dir=str)
for group in measure.split():
    check_choice("measure", group, ["peers", "small", "growth", "tworadiobirds", "usm", "notebooks"])
output_directory = Path(output_dir or get_output_root() / "speed").expanduser()
plots.use_style()


# %%
def measure_timings(group):
    arguments = ["peers.py"] if group == "peers" else ["scale.py", group]
    directory = find_repository_root() / "benchmarks"
    process = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-3000:])
    table = pd.DataFrame(map(json.loads, process.stdout.splitlines()))
    write_atomically(output_directory / f"{group}.csv", format_csv(table, "%.4g").encode())
    return table


# %%
def load_timings(group):
    if group in measure.split():
        return measure_timings(group)
    return read_csv(get_recorded_directory(f"studies/speed/{group}.csv"))


def print_timings(group, table):
    print("Measured now:" if group in measure.split() else "Recorded:")
    print(table.to_string(na_rep=""))


# %% [markdown]
# ## Beside the baselines
#
# The two sides of a row alternate in one process, with the same input and thread count, and each time is a median.
# Where both compute the same result, the row fails unless they agree. Both train in float32. A row whose baseline is
# not installed says so.

# %%
peers = load_timings("peers").set_index("work")
peers["ratio"] = peers.baseline_s / peers.ours_s
table = peers.round({"ours_s": 4, "baseline_s": 4, "ratio": 2})
print_timings("peers", table[["baseline", "ours_s", "baseline_s", "ratio", "agreement"]])

# %%
ax = sns.scatterplot(peers, x="ratio", y="work", s=70)
ax.axvline(1, color="0.6")
ax.set(xscale="log", xlabel="Times as fast as the baseline", ylabel="", title="Speed, on simulated input")
plt.show()

# %% [markdown]
# The vertical line marks equal speed. The scores differ most, as sed_eval loops over segments and pairs of events in
# Python.
#
# ## Small cases
#
# From here on, each case is a new process, timed from its start. Its memory is the peak of its largest process. A
# first call is the median of five, and `ratio` compares it with importing PyTorch and pandas alone.

# %%
table = load_timings("small").groupby("case", sort=False)[["seconds", "peak_gb"]].median()
print_timings("small", table.assign(ratio=table.seconds / table.seconds["import torch, pandas"]).round(2))

# %% [markdown]
# ## Ten times the input
#
# Time should grow at most linearly with the input, and memory should stay nearly constant. Training is at the quick
# budget, on directories in the layouts of TwoRadioBirds and USM, at a tenth of their size and at their full size. Its
# number of steps is fixed, so the last row also computes the features of every USM mixture. The recorded training rows
# are for version 0.1.0, and were each measured on one core, while the other was busy.

# %%
for group in ("growth", "tworadiobirds", "usm"):
    table = load_timings(group).set_index(["case", "size"])
    ratios = table / table.groupby("case").shift()
    print_timings(group, table.join(ratios.add_suffix("_ratio")).round(2))

# %% [markdown]
# ## Each notebook
#
# Each runs with its default parameters; the recorded rows are for version 0.1.0. Binder restarts a kernel that uses
# more than 2 GB.

# %%
table = load_timings("notebooks").set_index("case")
print_timings("notebooks", table[["seconds", "peak_gb"]].round({"seconds": 0, "peak_gb": 2}))
