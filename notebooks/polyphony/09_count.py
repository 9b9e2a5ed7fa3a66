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
# How many kinds of sound are in each 5 s of a recording, and which? Set `path` to a file or a directory
# ([options](../../docs/count.md)); without it, the notebook runs on simulated mixtures. The
# [model card](../../lib/earmark/weights/README.md) says how well the counter does, and where it fails.
#
# **Reads** the audio under `path`. **Writes** a CSV for each file under `output_dir`, and one of all of them.
# **Next:** back to [the start](../00_start_here.ipynb).

# %% tags=["parameters"]
path = ""  # an audio file or a directory; empty: six consecutive simulated mixtures, of 1 to 6 classes
run_dir = ""  # a run directory of your own; empty: a shipped counter
weights = ""  # "esc10" for the counter whose licence allows commercial use; empty: the default, or that of run_dir
channel = -1  # channel index, from 0; -1 averages the channels
threshold = -1.0  # the score from 0 to 1 that a name needs; -1: the counter's own
classes = ""  # name only these, such as "birds,speech"; empty: all
output_dir = ""  # empty: runs/counts/<name of path>
overwrite = False  # replace tables that were edited

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import soundfile

from earmark import datasets
from earmark.io.audio import read_audio
from earmark.io.files import FailedFilesError
from earmark.polyphony import count, count_directory
from earmark.polyphony.features import SAMPLE_RATE, compute_log_mel
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_speech_music_stems, load_stems
from earmark_studies.runs import get_output_root

# %%
text_rules = dict.fromkeys(["path", "run_dir", "weights", "classes", "output_dir"], str)
check_parameters(globals(), **text_rules, channel=range(-1, 1024), threshold=float, overwrite=bool)
plots.use_style()
options = {
    "run": run_dir or None,
    "weights": weights or None,
    "channel": None if channel < 0 else channel,
    "threshold": None if threshold == -1 else threshold,
    "classes": [name.strip() for name in classes.split(",")] if classes else None,
}

# %% [markdown]
# ## How to read a result
#
# For each 5 s window, the counter gives the probabilities $p_k$ of $k = 1, \dots, 6$ classes, which are the shading
# below. The line is the most probable count, and the bars are the names. Where the shading spreads, the count is
# uncertain.


# %%
def draw_recording(table, audio, title):
    height_ratios = (2, 2) if audio is None else (2, 2, 2)
    fig, axes = plt.subplots(len(height_ratios), sharex=True, figsize=(11, 5), height_ratios=height_ratios)
    if audio is not None:
        figures.draw_mel_image(axes[0], compute_log_mel(audio).numpy(), duration_s=table.end_s.iloc[-1])
    figures.draw_counts(axes[-2:], table)
    fig.suptitle(plots.escape_math(title))
    return axes


# %% [markdown]
# This example mixes real sounds that the default counter was not trained on; the true ones stand above each window. It
# is skipped with a `path`, or where [the data](../../docs/data.md) is not on the machine.

# %% tags=["nbval-ignore-output"]
if not path and all(map(datasets.is_downloaded, ["esc10", "speech-music"])):
    stems = {stem.label: stem for stem in load_stems("esc10")["test"] + load_speech_music_stems()["test"]}
    scenes = [["speech"], ["music"], ["rooster", "dog bark"], ["speech", "rain"], ["music", "dog bark", "chainsaw"]]
    examples = [
        mixing.Mixture(tuple(mixing.StemPlacement(stems[label], True, 0, 0.5) for label in scene)) for scene in scenes
    ]
    audio = mixing.render_mixtures(examples).ravel()
    title = "Real sounds: ESC-10 (Piczak, CC BY 3.0), LibriSpeech and K. MacLeod (CC BY 4.0)"
    axes = draw_recording(count(audio, sample_rate=SAMPLE_RATE), audio, title)
    axes[0].secondary_xaxis("top").set_xticks(np.arange(2.5, 25, 5), map(", ".join, scenes))

# %% [markdown]
# A name is one of 32, so a rooster is `birds` and a chainsaw `sawing`. A sound outside that list still counts, and
# should get no name. The last two windows show the limits. Both are counted far too high, as a loud, noisy sound could
# hide others, and in the last no class scores over the `threshold`.
#
# ## Count
#
# A file that cannot be read does not stop the others: the last cell lists such files and fails the run. A second run
# counts only what is new.

# %%
if path:
    input_path = Path(path).expanduser()
else:
    temporary_directory = tempfile.TemporaryDirectory()
    input_path = Path(temporary_directory.name, "simulated.wav")
    mixtures = mixing.draw_split(load_stems("simulated"), "test", per_polyphony=1)
    soundfile.write(input_path, mixing.render_mixtures(mixtures).ravel(), SAMPLE_RATE)
output_directory = Path(output_dir or get_output_root() / "counts" / input_path.resolve().stem).expanduser()

# %%
failure = None
try:
    counts = count_directory(input_path, output_directory, overwrite=overwrite, **options)
except FailedFilesError as error:
    if error.table.empty:
        raise
    counts, failure = error.table, error
print(f"Files counted: {counts.recording.nunique()}")

# %% [markdown]
# ## Summarize
#
# One window's count is often wrong, so compare recordings by the mean of `expected_polyphony`, $\sum_k k p_k$. The
# other columns are the share of each recording's time in which a class is named.

# %% tags=["nbval-ignore-output"]
windows = counts.assign(duration_s=counts.end_s - counts.start_s)
summary = windows.groupby("recording").agg({"duration_s": "sum", "expected_polyphony": "mean"})
named_s = windows.explode("classes").pivot_table("duration_s", "recording", "classes", aggfunc="sum")
summary = summary.join(named_s.div(summary.duration_s, axis=0)).fillna(0)
summary.round(2)

# %% [markdown]
# ## Inspect
#
# The figures show up to four files, with the spectrogram of those of up to two minutes. The simulated sounds are unlike
# any real ones, so expect few names and low counts for them.

# %%
for name in summary.index[:4]:
    audio_path = input_path / name if input_path.is_dir() else input_path
    is_short = summary.duration_s[name] <= 120
    audio = read_audio(audio_path, sample_rate=SAMPLE_RATE, channel=options["channel"]) if is_short else None
    draw_recording(counts[counts.recording == name], audio, name)
    plt.show()

# %%
if failure:
    raise failure
print(f"The tables are written under {output_directory}" if path else "The tables are written.")
