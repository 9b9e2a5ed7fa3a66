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
# The detector of [07_beyond](07_beyond.ipynb) is trained for one cage. The same network, behind `detect`, has to work
# on birds, rooms and recorders that it was not trained on, and to stay silent where there is no bird. This notebook
# trains it, and its last part shows the recorded false alarms. [09_finetune](09_finetune.ipynb) has its scores on other
# species.
#
# **Reads** simulated song or, with `dataset="everything"`, fetches the data of the
# [model card](../../lib/earmark/weights/README.md): `songbirds`, `finch-song`, `finch-pairs` and `esc10`. **Writes** a
# run directory under `output_dir`. **Next:** [the counting study](../polyphony/01_data.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "everything", for the shipped weights; "pretraining", for those that 07_beyond starts from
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

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

from earmark.birds.batches import train_detector
from earmark.birds.features import compute_levels
from earmark.birds.finetuning import score_classifier
from earmark.birds.loading import OTSU, create_syllable_classifier
from earmark.birds.models import SUBFRAMES, SyllableDetector
from earmark.io.tables import read_csv
from earmark.training import count_parameters, select_device
from earmark_studies import plots
from earmark_studies.birds import figures
from earmark_studies.birds.data.song_simulator import simulate_song
from earmark_studies.birds.experiments import GeneralExperiment
from earmark_studies.birds.scenes import (
    NoiseMixer,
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
# ## Two reference levels
#
# A recording has a noise floor $F$ in each band, the mean power of its quietest frames, and a loud level $L$, the 99th
# percentile of its frames' power. The network takes the power $P$ relative to each:
#
# $$x_1 = \log\left(1 + \frac{P}{F}\right) \qquad x_2 = \max\left(0,\ 14 + \log\frac{P + F}{L}\right)$$

# %%
song = songs["simulated"][0].extract_span(0, 4)
levels = compute_levels(song.mic)
fig, axes = plt.subplots(2, sharex=True, figsize=(9, 3.6))
figures.draw_levels(axes[0], levels.power[0] / levels.noise_floor[0], title="Simulated song over its noise floor")
figures.draw_levels(axes[1], levels.power[0] / levels.loud_level[0], title="Relative to its loud level", min_db=-30)
plt.show()

# %% [markdown]
# The first shows faint calls whatever the microphone, and the second separates a bird from its far fainter neighbours.
# Neither depends on the gain. The network also gets the broadband envelope, and gives a probability every 2.7 ms.

# %%
temporal_layers = ["7 dilated\nconvolutions", "4 probabilities\na frame"]
plots.draw_diagram(
    ["$x_1$ and $x_2$,\n112 bands", "3 convolutions over\ntime and frequency", *temporal_layers],
    ["Broadband level", "1 convolution", *temporal_layers],
)
print(f"{count_parameters(SyllableDetector()):,} trainable parameters")

# %% [markdown]
# ## Simulated laboratories
#
# Each 2 s crop gets its own speed, equalizer and coloured noise. Some also get reverberation, a band limit, clipping,
# digital silence, another bird 34 to 58 dB down, or machinery. A quarter have no bird.

# %%
torch.manual_seed(seed)
crops, labels = SceneMixer(clips, negatives, 5, torch.device("cpu")).draw_batch()
fig, (top, bottom) = plt.subplots(2, sharex=True, figsize=(11, 3), height_ratios=(6, 1))
figures.draw_levels(top, (crops.power / crops.noise_floor).flatten(0, 1), title="Five training crops, end to end")
figures.draw_lanes(bottom, {"vocal": labels.flatten()[::SUBFRAMES] > 0.5})
plt.show()

# %% [markdown]
# ## Training
#
# After the first stage, a call of constant pitch and level can be taken for a motor. So a second stage, a fifth as long
# and at a quarter of the learning rate, adds such calls to the same mixture.
#
# `pretraining` leaves out `finch-pairs`, and replaces the simulated laboratories by white noise, at up to 10 dB over
# the song's loud level.


# %%
def train_stage(stage, clips, schedule):
    batching = (schedule.batch_size, torch_device)
    mixer = NoiseMixer(clips, *batching) if dataset == "pretraining" else SceneMixer(clips, negatives, *batching)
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
    sns.lineplot(history, x="step", y="loss", hue="stage").set(
        xlabel="Step of the stage", ylabel="Cross-entropy", ylim=0
    )

# %% [markdown]
# ## Check, and save
#
# The last weights are kept, with a threshold of 0.5. Against false alarms, an event counts only if its highest logit
# exceeds the threshold's by `peak_margin`, which was selected on ESC-10's fold 5. The scores are on new simulated song,
# so they show only that training worked.

# %% tags=["nbval-ignore-output"]
metadata = {"features": {"name": "levels"}, "threshold": 0.5, "peak_margin": 1.5}
if not is_finished:
    test_songs = [simulate_song(np.random.default_rng([3, index]), 8) for index in range(5)]
    classifiers = {"Otsu": OTSU, "earmark": create_syllable_classifier(model, metadata)}
    rows = [{"method": name, **score_classifier(classifier, test_songs)} for name, classifier in classifiers.items()]
    tables = {"table": pd.DataFrame(rows), "training": history}
    writer.save(tables, {"earmark-fold1": model}, device=torch_device, metadata={"earmark-fold1": metadata})
print(f"Trained on {format_caption(dataset, budget)}; tested on simulated song")
read_csv(writer.run_directory / "table.csv").set_index("method").round(2)
