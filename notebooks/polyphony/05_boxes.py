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
# # Sounds as boxes
#
# If each sound were an object in the spectrogram, an object detector could find them, and counting would be easy. But a
# detector needs boxes to learn from, and USM has none. The paper estimates them from each mixture's stems (Sec. 5.4.1).
# This notebook shows how, and what YOLOv7 learns: it tags the classes well above chance, and is a poor counter.
#
# **Reads** the runs under `run_dir`; by default the recorded ones, on mixtures of real ESC-10 sounds (Piczak,
# CC BY 3.0). **Writes** nothing. **Next:** [06_listening_test](06_listening_test.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
seed = 0  # of the simulated example
download = False  # fetch the stems for the spectrograms under the predicted boxes, if they are missing

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.metrics import average_precision_score

from earmark.training import SEEDS
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.errors import build_category_table
from earmark_studies.polyphony.networks.yolo import LabelledBoxes, estimate_boxes, estimate_mixture_boxes
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), run_dir=str, seed=SEEDS, download=bool)
plots.use_style()

# %% [markdown]
# ## From a stem to its boxes
#
# The stem's spectrogram becomes a grey image of 640 x 640 pixels. It is blurred, and cut halfway between its weakest
# and strongest points. Each connected region gets a box, and boxes smaller than the mean box are dropped.

# %%
stems = [stem for stem in load_stems("simulated")["train"] if stem.label in ("knock", "whistle", "rumble")]
example_stems = {stem.label: stem for stem in stems[seed % 12 :: 12]}
mixture = mixing.Mixture(tuple(mixing.StemPlacement(stem, True, 0, 0.5) for stem in example_stems.values()))
colours = dict(zip(example_stems, sns.color_palette(), strict=False))

# %%
fig, axes = plt.subplots(3, 4, figsize=(11, 5.6))
for row, label, track in zip(axes, mixture.labels, mixture.render_tracks(), strict=True):
    steps = estimate_boxes(track)
    images = {label: steps.image, "blurred": steps.blurred, "threshold, candidates": steps.binary, "kept": steps.image}
    for ax, (name, image) in zip(row, images.items(), strict=True):
        figures.draw_mel_image(ax, image, title=name, cmap="Greys")
    for ax, boxes in ((row[2], steps.candidates), (row[3], steps.boxes)):
        figures.draw_boxes(ax, LabelledBoxes([label] * len(boxes), boxes).build_table(), colours)
fig.suptitle("Fig. 6, estimating boxes: simulated stems")
plt.show()

# %% [markdown]
# The rumble gets one long box, and each knock its own. But the whistle keeps one of six: its first box is so large that
# the others fall below the mean area. So these labels are noisy.

# %% [markdown]
# ## Two strategies
#
# YoloTF learns those boxes. YoloT learns only their times, as a sound event detector would (Sec. 5.4.2).

# %%
fig, axes = plt.subplots(1, 2, figsize=(10, 3))
mixture_boxes = estimate_mixture_boxes(mixture)
strategies = {"YoloTF": mixture_boxes, "YoloT": mixture_boxes.span_all_frequencies()}
for ax, (name, boxes) in zip(axes, strategies.items(), strict=True):
    figures.draw_mel(ax, mixture.render_audio(), title=name, cmap="Greys")
    figures.draw_boxes(ax, boxes.build_table(), colours)
fig.legend(handles=figures.create_legend_handles(colours), loc="outside right center")
fig.suptitle("Fig. 7, the two strategies: a simulated mixture")
plt.show()

# %% [markdown]
# ## What the detectors find
#
# A run keeps the boxes that pass its threshold in its first test mixtures. The spectrograms beneath need the stems'
# audio; without it, the boxes are drawn on their own.

# %%
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
runs = [run for run in map(results.get_first_run, results.methods) if "boxes" in run.tables]
if not runs:
    raise ValueError("run_dir holds no run of YoloTF or YoloT")
classes = list(runs[0].tags.columns)
colours = dict(zip(classes, sns.color_palette("colorblind", len(classes)), strict=True))

# %% tags=["nbval-ignore-output"]
mixtures = results.load_test_mixtures(download=download)

# %%
fig, axes = plt.subplots(len(runs), 3, figsize=(12, 0.8 + 2.4 * len(runs)), squeeze=False)
for run, row in zip(runs, axes, strict=True):
    for item, ax in enumerate(row, 1):
        truth = ", ".join(run.stems.label[run.stems["item"] == item])
        figures.draw_mel(ax, mixtures[item].render_audio() if mixtures else [0] * 2048, cmap="Greys")
        ax.set_title(f"{run.method}; true classes:\n{plots.escape_math(truth)}", size=9)
        boxes = run.tables["boxes"].query("item == @item")
        figures.draw_boxes(ax, boxes, colours)
        ax.set(xlim=(-0.15, 5.15), ylim=np.array([-0.04, 1.04]) * ax.get_ylim()[1])  # for boxes on the image's edge
        handles = figures.create_legend_handles({label: colours[label] for label in boxes.label})
        ax.legend(handles=handles, loc="lower right", ncols=2, fontsize=7, frameon=bool(handles))
fig.suptitle(f"Predicted boxes in test mixtures: {results.runs.caption}")
plt.show()

# %% [markdown]
# Each legend names the classes that were found. YoloTF's boxes fit the dog's barks, but both networks miss some classes
# and add others, so the number of classes is often wrong.
#
# ## From boxes to tags
#
# A class's score is its maximum over all boxes. Suppression keeps only the best class of each box and at most 300
# boxes, so after it a class that is present can score 0. [02_train](02_train.ipynb) therefore takes the maxima before
# suppression, and stores both kinds. Here are their means over seeds, each with its own validation threshold.

# %%
comparisons = results.runs.read_table("suppression", "method")
comparisons.groupby(["method", "scores"], sort=False).mean().round(2) if len(comparisons) else None

# %% [markdown]
# Suppression erases a sixth of YoloT's present classes, as its boxes overlap more. Yet it hardly changes either score.
#
# ## Which classes suit boxes?
#
# The paper found transient sounds easiest to tag with boxes, and noisy ones hardest.
# Our categories are mostly model-labelled.

# %%
category = build_category_table(classes).category
precision = pd.DataFrame(index=classes)
for method in (run.method for run in runs):
    seed_precisions = [average_precision_score(run.active, run.tags, average=None) for run in results.get_runs(method)]
    precision[method] = np.mean(seed_precisions, axis=0)
measures = {f"Average precision of {name}": precision[name] for name in precision}
figures.draw_class_bars(measures, category, title=f"Fig. 9: {results.runs.caption}", max_value=1)
precision.assign(chance=runs[0].active.mean()).groupby(category).mean().round(2)

# %% [markdown]
# Here the harmonic classes are the easiest, so the paper's order does not appear. But they are only two, a rooster and
# a baby, and our networks are small.
