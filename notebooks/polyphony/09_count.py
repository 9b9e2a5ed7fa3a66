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
# # Count the sounds in your own recordings
#
# How many sound classes are active in each 5 s of a recording, and which? Set `path` to a file or a directory
# ([formats](../../docs/own-audio.md)); without it, the notebook runs on simulated mixtures. The shipped counter's
# [model card](../../lib/earmark/weights/README.md) says what it was evaluated on and where it fails.
#
# **Reads** the audio under `path`. **Writes** a CSV for each file under `output_dir`.
# **Next:** back to [the start](../00_start_here.ipynb).

# %% tags=["parameters"]
path = ""  # an audio file or a directory; empty: six consecutive simulated mixtures, of 1 to 6 classes
run_dir = ""  # a run directory of your own; empty: a shipped counter
weights = ""  # "esc10" for the counter whose licence allows commercial use; empty: the 50-class one, or that of run_dir
channel = -1  # channel index, from 0; -1 averages the channels
output_dir = ""  # empty: runs/counts/<name of path>
overwrite = False  # replace tables that differ from the new ones

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import soundfile

from earmark.io import files
from earmark.io.audio import read_audio_start
from earmark.io.tables import format_csv
from earmark.polyphony import count
from earmark.polyphony.features import SAMPLE_RATE, compute_log_mel
from earmark.polyphony.loading import load_counter
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.runs import get_output_root

# %%
check_parameters(globals(), path=str, run_dir=str, weights=str, channel=range(-1, 1024), output_dir=str, overwrite=bool)
plots.use_style()
model_options = {"run": run_dir or None, "weights": weights or None}
load_counter(**model_options)  # an invalid option fails here, and not once per file
channel_index = None if channel < 0 else channel

# %%
if path:
    input_path = Path(path).expanduser()
else:
    temporary_directory = tempfile.TemporaryDirectory()
    input_path = Path(temporary_directory.name, "simulated.wav")
    mixtures = mixing.draw_split(load_stems("simulated"), "test", per_polyphony=1)
    soundfile.write(input_path, mixing.render_mixtures(mixtures).ravel(), SAMPLE_RATE)
input_directory = input_path if input_path.is_dir() else input_path.parent
output_directory = Path(output_dir or get_output_root() / "counts" / input_path.resolve().stem).expanduser()

# %% [markdown]
# ## Count
#
# For each 5 s window, `count` returns the probabilities $p_k$ of $k = 1, \dots, 6$ classes, the most probable
# `polyphony`, their mean `expected_polyphony`, and the names of the most probable `classes`. Digital silence has a
# count of 0. A file that cannot be read does not stop the others: the last cell lists such files and fails the run.

# %%
names = {file: file.relative_to(input_directory).as_posix() for file in files.find_audio_files(input_path)}
counts, read_failures = files.map_files(names, lambda file: count(file, channel=channel_index, **model_options))
print(f"Counted {len(counts)} of {len(names)} files")


# %%
def write_counts(file: Path) -> None:
    table_path = output_directory / f"{names[file]}.counts.csv"
    table = counts[file].assign(classes=counts[file].classes.map("; ".join))
    files.write_new_files({table_path: format_csv(table, "%.3f")}, overwrite)


_, write_failures = files.map_files(counts, write_counts)

# %% tags=["nbval-ignore-output"]
summary = {names[file]: (len(table), table.polyphony.mean()) for file, table in counts.items()}
pd.DataFrame.from_dict(summary, orient="index", columns=["windows", "mean count"]).round(1)

# %% [markdown]
# ## Inspect
#
# The figures show the whole of up to four files. The line is `polyphony` and the shading is $p_k$: where that spreads
# over several counts, the estimate is uncertain. The bars are the classes that it names most often. A sound outside the
# counter's classes still counts, but gets no name or that of a similar class. A file of up to two minutes also gets
# its spectrogram. The shipped counters were trained on real sounds alone, and count the simulated ones too low.


# %%
def draw_recording(file):
    table = counts[file]
    duration_s = table.end_s.iloc[-1]
    height_ratios = (2, 2, 3) if duration_s <= 120 else (2, 3)
    fig, axes = plt.subplots(len(height_ratios), sharex=True, figsize=(11, 5), height_ratios=height_ratios)
    if duration_s <= 120:
        audio = read_audio_start(file, 120, sample_rate=SAMPLE_RATE, channel=channel_index)
        figures.draw_mel_image(axes[0], compute_log_mel(audio).numpy(), duration_s=duration_s)
    figures.draw_counts(axes[-2:], table)
    fig.suptitle(plots.escape_math(names[file]))
    plt.show()


for file in list(counts)[:4]:
    draw_recording(file)

# %%
files.raise_failures(read_failures + write_failures)
print(f"The tables are written under {output_directory}" if path else "The tables are written.")
