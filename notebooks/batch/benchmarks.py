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
# This notebook times earmark beside the usual way to do each task, and shows how time and memory grow with the input.
# The audio is simulated, except in the comparison with vak. [The speed page](../../docs/speed.md) names the machine.
#
# **Reads** the recorded timings, unless `measure` names groups to time on this machine, as `make bench` does.
# **Writes** a CSV for each measured group under `output_dir`. The tasks and their baselines are in
# [`benchmarks/`](../../benchmarks).

# %% tags=["parameters"]
measure = ""  # any of "peers vak small growth tworadiobirds usm notebooks"; the first two need the extras bench and vak
initial_run = ""  # for "vak": a run of train_detector without Bengalese finches; empty: train one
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

check_parameters(globals(), measure=str, initial_run=str, output_dir=str)
commands = {"peers": ["peers.py"], "vak": ["syllables.py", initial_run]}
commands |= {group: ["scale.py", group] for group in ("small", "growth", "tworadiobirds", "usm", "notebooks")}
for group in measure.split():
    check_choice("measure", group, commands)
output_directory = Path(output_dir or get_output_root() / "speed").expanduser()
plots.use_style()


# %%
def measure_timings(group):
    script, *arguments = commands[group]
    command = [sys.executable, find_repository_root() / "benchmarks" / script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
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
# Where both compute the same result, the row fails unless they agree. Both train in float32.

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
# Python. The baseline of `detect_directory` is our own `detect` on the same audio in one file, so that row shows what
# short files and their three exports cost.
#
# ## Learning syllables, beside vak
#
# `fine_tune` and [vak](https://github.com/vocalpy/vak)'s TweetyNet each learn a Bengalese finch's syllables from its
# first minute of song, and are scored on the rest (real audio: Bird0 of Koumura and Okanoya, 2016, CC BY 4.0). vak
# stops at its first checkpoint that matches the error of `fine_tune`, or after 400 s. Times are CPU seconds on one
# thread, for one seed, without imports and scoring.
#
# `fine_tune` starts from a detector that was trained on other species, and **that pre-training is not counted**.
# TweetyNet starts from random weights, with the settings of vak's tutorial and the log spectrogram that it recommends.
# In vak's favour, it spends no audio or time on validation, each checkpoint gets the post-processing that is best on
# the test audio, and its labels get a short gap between notes that touch, which its majority vote would join.

# %%
checkpoints = load_timings("vak")
table = checkpoints.loc[checkpoints.groupby("method").syllable_error_rate.idxmin()].set_index("method")
print_timings("vak", table.round({"cpu_s": 0, "syllable_error_rate": 4}))
has_matched = table.syllable_error_rate["vak"] <= table.syllable_error_rate["fine_tune"]
cpu_s = checkpoints.groupby("method").cpu_s.max()
print(
    f"vak {'matched fine_tune' if has_matched else 'had not matched fine_tune'} after {cpu_s['vak']:.0f} s, "
    f"{cpu_s['vak'] / cpu_s['fine_tune']:.1f} times as long. Its row is its best checkpoint."
)

# %%
ax = sns.lineplot(checkpoints, x="cpu_s", y="syllable_error_rate", hue="method", marker="o")
ax.set(xlabel="CPU time (s)", ylabel="Syllable error rate", xlim=0, ylim=0, title="Bird0, real audio")
plt.show()

# %% [markdown]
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
# Time should grow at most linearly with the input. Memory should stay nearly constant, except in `fine_tune`, which
# holds its labelled audio. The two training notebooks run at the quick budget, on directories in the layouts of
# TwoRadioBirds and USM, at a tenth of their size and at their full size. Their number of steps is fixed, so the last
# row also computes the features of every USM mixture.

# %%
for group in ("growth", "tworadiobirds", "usm"):
    table = load_timings(group).set_index(["case", "size"])
    ratios = table / table.groupby("case").shift()
    print_timings(group, table.join(ratios.add_suffix("_ratio")).round(2))

# %% [markdown]
# ## Each notebook
#
# Each runs with its default parameters. The recorded times are from Binder's conda environment, without the real data
# or the allocator options. Binder restarts a kernel that uses more than 2 GB.

# %%
table = load_timings("notebooks").set_index("case")
print_timings("notebooks", table[["seconds", "peak_gb"]].round({"seconds": 0, "peak_gb": 2}))
