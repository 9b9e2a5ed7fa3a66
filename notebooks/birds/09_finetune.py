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
# # Adapt the detector to your bird
#
# Laboratories differ in their birds, their microphones and where they mark a syllable's boundaries. A few labelled
# files are enough to adapt the shipped detector to yours. Afterwards, `detect(path, run=output_dir)` uses the result.
#
# **Reads** a directory of audio and [annotations](../../docs/annotations.md); one file is enough. Without one it
# simulates five, whose labels end 15 ms after each sound. A species name fetches `songbirds` (Koch et al.; Koumura and
# Okanoya; Cohen et al.). **Writes** a run directory under `output_dir`.
# **Next:** [the counting study](../polyphony/01_data.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # a directory; or "zebra-finch", "bengalese-finch", "canary"
output_dir = ""  # empty: runs/birds/<dataset>-finetuned
initial_run = ""  # a run of 11_general_detector or of this notebook; empty: the shipped weights
ignore = ""  # labels that are not vocalizations, such as "n,-"
budget = "quick"  # or "standard", which trains five times as long
seed = 0
device = "auto"  # or "cpu", "cuda"
overwrite = False  # replace a finished run of the same name

# %%
from dataclasses import replace

import numpy as np

from earmark.birds import fine_tune
from earmark.birds.annotations.reader import split_labels
from earmark_studies import plots
from earmark_studies.birds.data.corpora import FINE_TUNING_FILE_COUNTS, SPECIES, load_species
from earmark_studies.birds.data.song_simulator import simulate_song
from earmark_studies.birds.experiments import FineTuningExperiment

experiment = FineTuningExperiment.from_namespace(globals())
plots.use_style()

# %% [markdown]
# ## Hold out some audio
#
# The last fifth of the files, by name, is not trained on. With fewer than three files, the last quarter of each one's
# events is held out.


# %%
def simulate_padded_song(index):
    song = replace(simulate_song(np.random.default_rng([2, index]), 6), name=str(index))
    song.events["offset_s"] = np.fmin(song.events.offset_s + 0.015, song.events.onset_s.shift(-1) - 0.005)
    return song


recordings, test = dataset, []
if dataset == "simulated":
    recordings = [simulate_padded_song(index) for index in range(5)]
elif dataset in SPECIES:
    songs = load_species(dataset)
    recordings, test = songs[: FINE_TUNING_FILE_COUNTS[dataset]], songs[FINE_TUNING_FILE_COUNTS[dataset] :]

# %% tags=["nbval-ignore-output"]
options = {"initial_run": initial_run, "budget": budget, "seed": seed, "device": device, "overwrite": overwrite}
name = "" if recordings is dataset else dataset
result = fine_tune(
    recordings, experiment.output_directory, ignore=split_labels(ignore), test=test, name=name, **options
)
result.scores.set_index(["part", "method"]).round(3)
