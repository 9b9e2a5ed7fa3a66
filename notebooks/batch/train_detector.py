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
# # Train the shipped detector
#
# This job trains the weights behind `detect`, which have to work on birds, rooms and recorders that they have not met,
# and to stay silent where there is no bird. [07_beyond](../birds/07_beyond.ipynb) explains the network and its
# simulated laboratories. `make weights` runs the job for each file that ships.
#
# **Reads** simulated song or, with `dataset="everything"`, fetches the data of the
# [model card](../../lib/earmark/weights/README.md): `songbirds`, `finch-song`, `finch-pairs` and `esc10`. **Writes** a
# run directory under `output_dir`.

# %% tags=["parameters"]
dataset = "simulated"  # or "everything", for the shipped weights; "pretraining": the same without finch-pairs
budget = "quick"  # or "standard"
steps = 0  # of the first stage; 0: the budget's
second_stage = True
without = "nothing"  # with "everything", a species to omit: "zebra-finch", "bengalese-finch" or "canary"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/birds/general-<dataset>-<budget>
overwrite = False  # replace a finished run of the same name

# %%
from dataclasses import replace

import numpy as np
import pandas as pd
import seaborn as sns
import torch

from earmark.birds.batches import train_detector
from earmark.birds.finetuning import score_classifier
from earmark.birds.loading import OTSU, create_syllable_classifier
from earmark.birds.models import SyllableDetector
from earmark.io.tables import read_csv
from earmark.training import select_device
from earmark_studies import plots
from earmark_studies.birds.data.song_simulator import simulate_song
from earmark_studies.birds.experiments import GeneralExperiment
from earmark_studies.birds.scenes import (
    SceneMixer,
    create_machinery_clips,
    create_negative_clips,
    create_song_clips,
    create_steady_clips,
    load_training_songs,
    simulate_songs,
)
from earmark_studies.runs import format_caption

experiment = GeneralExperiment.from_namespace(globals())
writer = experiment.create_writer()
schedule = experiment.schedule
is_finished = writer.is_finished()
torch_device = select_device(device)
plots.use_style()

# %% [markdown]
# ## The audio
#
# Simulated whistles, harmonic stacks and trills add to the few real birds. Laboratories differ in how much silence they
# include in a syllable, so the parts of a labelled event that lie 41 dB under the loud level do not enter the loss.

# %%
is_real = dataset != "simulated"
omitted = "finch-pairs" if dataset == "pretraining" else without
songs = load_training_songs(omitted) if is_real else {"simulated": simulate_songs(10)}
clips = create_song_clips(songs)
negatives = create_negative_clips() if is_real else create_machinery_clips(20)
pd.Series({source: sum(len(song.events) for song in songs[source]) for source in songs}).to_frame("events")

# %% [markdown]
# ## Training
#
# After the first stage, a call of constant pitch and level can be taken for a motor. So a second stage, a fifth as long
# and at a quarter of the learning rate, adds such calls to the same mixture.


# %%
def train_stage(stage, clips, schedule):
    mixer = SceneMixer(clips, negatives, schedule.batch_size, torch_device)
    history = train_detector(model, mixer, schedule, checkpoint_path=writer.create_checkpoint_path())
    return history.assign(stage=stage)


# %%
if not is_finished:
    torch.manual_seed(seed)
    model = SyllableDetector().to(torch_device)
    history = train_stage("first", clips, schedule)
    if second_stage:
        torch.manual_seed(seed + 1)
        all_clips = clips + create_steady_clips(60 if is_real else 5)
        schedule = replace(schedule, steps=max(1, schedule.steps // 5), learning_rate=schedule.learning_rate / 4)
        history = pd.concat([history, train_stage("second", all_clips, schedule)], ignore_index=True)
    ax = sns.lineplot(history, x="step", y="loss", hue="stage")
    ax.set(xlabel="Step of the stage", ylabel="Cross-entropy", ylim=0)

# %% [markdown]
# ## Check, and save
#
# The last weights are kept. They are less sure of a bird that they have not met, so the threshold is 0.3, which was
# selected on the first five files of a species left out of training. Against false alarms, an event counts only if its
# highest logit exceeds the threshold's by `peak_margin`, which was selected on ESC-10's fold 5. The scores are on new
# simulated song, so they show only that training worked.

# %% tags=["nbval-ignore-output"]
metadata = {"features": {"name": "levels"}, "threshold": 0.3, "peak_margin": 2.35}
if not is_finished:
    test_songs = [simulate_song(np.random.default_rng([3, index]), 8) for index in range(5)]
    classifiers = {"Otsu": OTSU, "earmark": create_syllable_classifier(model, metadata)}
    rows = [{"method": name, **score_classifier(classifier, test_songs)} for name, classifier in classifiers.items()]
    tables = {"table": pd.DataFrame(rows), "training": history}
    writer.save(tables, {"earmark-fold1": model}, device=torch_device, metadata={"earmark-fold1": metadata})
print(f"Trained on {format_caption(dataset, budget)}; tested on simulated song")
read_csv(writer.run_directory / "table.csv").set_index("method").round(2)
