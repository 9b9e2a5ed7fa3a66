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
# **Next:** [10_balancing_runs](10_balancing_runs.ipynb).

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
import copy

import matplotlib.pyplot as plt
import pandas as pd
import torch

from earmark.birds.batches import BirdMixer, compute_detection_loss
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.loading import ARCHITECTURES, OTSU, create_syllable_classifier, load_classifier
from earmark.io.tables import read_csv
from earmark.model_io import load_model, read_metadata
from earmark.runs import find_runs
from earmark.training import select_device, train_model
from earmark_studies import plots
from earmark_studies.birds import figures
from earmark_studies.birds.experiments import find_initial_weights, plan_fine_tuning_runs
from earmark_studies.birds.finetuning import detect_in_song, load_parts, score_classifier
from earmark_studies.parameters import split_labels
from earmark_studies.runs import format_caption, get_recorded_directory

[writer] = plan_fine_tuning_runs(globals())
settings = writer.identity["settings"]
is_finished = writer.is_finished()
torch_device = select_device(device)
plots.use_style()

# %% [markdown]
# ## Hold out some audio
#
# The last fifth of the files, by name, is not trained on. With fewer than three files, the last quarter of each one's
# events is held out.

# %%
parts = load_parts(dataset, split_labels(ignore))
sizes = [(part, len(song.audio) / SAMPLE_RATE, len(song.events)) for part, songs in parts.items() for song in songs]
pd.DataFrame(sizes, columns=["part", "seconds", "events"]).groupby("part", sort=False).sum().round(1)

# %% [markdown]
# ## Fine-tune
#
# All the weights are trained, at a low learning rate, on 2 s crops. Each gets its own speed and equalizer and is
# attenuated, and fresh noise restores its floor.

# %%
initial_path = find_initial_weights(initial_run)
initial_metadata = read_metadata(initial_path)
initial_model = load_model(initial_path, initial_metadata, ARCHITECTURES)
classifiers = {"Otsu": OTSU, "before": create_syllable_classifier(initial_model, initial_metadata)}

# %%
if not is_finished:
    torch.manual_seed(seed)
    model = copy.deepcopy(initial_model).to(torch_device)
    clips = [song.create_clip() for song in parts["train"]]
    mixer = BirdMixer(clips, settings["batch_size"], torch_device)
    history = train_model(
        model,
        lambda: compute_detection_loss(model, mixer.draw_batch()),
        steps=settings["steps"],
        learning_rate=settings["learning_rate"],
        checkpoint_path=writer.create_checkpoint_path(),
        skip_batch=mixer.skip_batch,
    )
    classifiers["after"] = create_syllable_classifier(model, initial_metadata | {"threshold": 0.5})

# %% [markdown]
# ## Before and after
#
# `f1` is by frame, and `event_f1` has a collar of 10 ms. A boundary's error is the distance from a labelled onset or
# offset to the nearest detected one, so missed events count too. The fine-tuned weights are kept only if their frame F1
# on the held-out audio is higher. Otherwise the run holds the initial weights.

# %%
if not is_finished:
    rows = [
        {"part": part, "method": name, **score_classifier(classifier, parts[part])}
        for part in list(parts)[1:]
        for name, classifier in classifiers.items()
    ]
    scores = pd.DataFrame(rows)
    held_out_f1 = scores[scores.part == "held-out"].set_index("method").f1
    kept = "after" if held_out_f1["after"] > held_out_f1["before"] else "before"

# %% tags=["nbval-ignore-output"]
if not is_finished:
    tables = {"table": scores.assign(kept=scores.method == kept), "training": history}
    models = {"earmark-fold1": model if kept == "after" else initial_model}
    decision = {"threshold": classifiers[kept].threshold, "peak_margin": classifiers[kept].peak_margin}
    metadata = {"features": initial_metadata["features"], **decision}
    writer.save(tables, models, device=torch_device, metadata={"earmark-fold1": metadata})
print(format_caption(dataset, budget))
read_csv(writer.run_directory / "table.csv").set_index(["part", "method"]).round(3)

# %% [markdown]
# Two seconds of the held-out audio, with the events of the run as `detect` loads it:

# %%
song = max(parts["held-out"], key=lambda song: len(song.events))
start_s = max(0, song.events.onset_s.min() - 0.1)
shown = {"Otsu": OTSU, "before": classifiers["before"], "this run": load_classifier(writer.run_directory)}
lanes = {"labels": song.events} | {name: detect_in_song(classifier, song) for name, classifier in shown.items()}
fig, axes = plt.subplots(2, sharex=True, figsize=(11, 3.6), height_ratios=(2, 1))
figures.draw_events(axes, song.extract_span(start_s, start_s + 2).audio, lanes, start_s)
axes[0].set_title(plots.escape_math(song.name))
plt.show()

# %% [markdown]
# ## The recorded results
#
# From here on, the notebook reads recorded runs, whatever its parameters. Each starts from a detector that was never
# trained on that species (`11_general_detector` with `without` set to it, 1,500 steps and no second stage). It is
# given the first five files, or one of the canary, and tested on all the others.

# %%
tables = [
    read_csv(directory / "table.csv").assign(species=description["parameters"]["dataset"])
    for directory, description in find_runs(get_recorded_directory("studies/fine-tuning"), "birds").items()
]
recorded = pd.concat(tables).query("part == 'test'").drop(columns="part")
print("Real data (songbirds), quick budget, one seed")
recorded.set_index(["species", "method"]).round(3)
