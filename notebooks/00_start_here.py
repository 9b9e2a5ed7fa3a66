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
# # earmark: start here
#
# These notebooks rebuild two machine-listening papers, and say what holds. The results below are computed from recorded
# runs on real audio, but **not on the papers' own datasets**. So compare the order of the rows, and not the size of the
# figures.
#
# **Reads** the recorded runs in `results/`. **Writes** nothing. **Next:** either study's first notebook, below.

# %% tags=["parameters"]
birds_dir = ""  # a directory of your own bird runs; empty: the recorded ones
polyphony_dir = ""  # the same for the counting runs
download = False  # fetch the audio of the last figure if it is missing

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from earmark.birds import detect
from earmark.birds.features import SAMPLE_RATE as BIRD_RATE
from earmark.io.tables import read_csv
from earmark.polyphony import count
from earmark.polyphony.features import SAMPLE_RATE, compute_log_mel
from earmark_studies import plots
from earmark_studies.birds import figures as bird_figures
from earmark_studies.birds import methods as bird_methods
from earmark_studies.birds import results as bird_results
from earmark_studies.birds.data.corpora import load_finch_pairs
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures as counting_figures
from earmark_studies.polyphony import methods as counting_methods
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.results import PUBLISHED, load_results
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), birds_dir=str, polyphony_dir=str, download=bool)
plots.use_style()
bird_runs = bird_results.load_runs(birds_dir or get_recorded_directory("birds/finch-pairs"))
counting_results = load_results(polyphony_dir or get_recorded_directory("polyphony/esc10"))

# %% [markdown]
# ## Can an accelerometer teach a microphone to find bird calls?
#
# *Balanced Deep CCA for Bird Vocalization Detection* (Kumar, Anshuman, Rüttimann, Hahnloser and Arora, ICASSP 2023)
# learns from unlabelled pairs of microphone and accelerometer audio, in batches balanced so that they hold enough
# calls. It reports that this b-DCCA beats both plain DCCA and a supervised DCRNN. DCRNN* uses the accelerometers.
#
# Our recordings are `finch-pairs` (Gu et al., Apache-2.0), with noise added to the microphone in two of three
# conditions. `earmark` is our own method, in both studies, and `Otsu` is a baseline that needs no training.

# %%
frame_scores = bird_results.compute_frame_scores(bird_runs.read_table("counts", "condition", "seed"))
frame_scores = bird_results.sort_rows(frame_scores)
mean_f1 = frame_scores.pivot_table(index="method", columns="condition", values="f1", sort=False)
mean_f1["published (TwoRadioBirds)"] = bird_results.PUBLISHED.f1
print(f"Frame F1, mean over seeds: {bird_runs.caption}")
mean_f1.round(2)

# %% [markdown]
# fb-DCCA is our variant of b-DCCA, and `earmark` is pre-trained on other birds, unlike `earmark-scratch`.
#
# Balancing helps where calls are rare and both sensors share a louder sound: in a simulated cage with wing flaps and 2
# to 8% of calls, a linear probe on the final embedding beats the spectrogram in 4 of 24 runs for DCCA, 13 for b-DCCA
# and all for fb-DCCA. Elsewhere it gains little or does harm, and with the full detector only fb-DCCA's gain over DCCA
# remains, no embedding beats the spectrogram on average, and training on DCRNN*'s labels is best
# ([06_when_it_helps](birds/06_when_it_helps.ipynb)).
#
# ## How many kinds of sound are in a soundscape?
#
# *Human and Machine Performance in Counting Sound Classes in Single-Channel Soundscapes* (Abeßer, Ullah, Ziegler and
# Grollmisch, JAES 2023) asks listeners and networks to count up to six classes in 5 s. It reports that a network does
# best when it counts *explicitly*, and not *implicitly* by naming the classes, and that it then beats the listeners.
#
# Our mixtures follow the paper's recipe, with ESC-10 sounds (Piczak, CC BY 3.0). Chance is 1/6. EffNetIN starts from
# ImageNet weights, and YAMNet and `earmark` from AudioSet weights. `earmark` also draws six times as many examples.

# %%
print(f"Tagging mAP, accuracy of the count and mean absolute error: {counting_results.runs.caption}")
counting_results.format_table1()

# %% [markdown]
# ## The findings in one figure
#
# On the left, each dot is a seed, and each grey line is the spectrogram, which an encoder has to beat. A bar is the
# mean over seeds, and its line spans the lowest to the highest seed.

# %%
sources = {
    "ours": counting_results.compute_scores(),
    "published": PUBLISHED.reindex(counting_results.methods).reset_index(),
}
accuracy_tables = [
    table.assign(task=f"{task}\n{source}", accuracy=table[f"{task}_accuracy"])
    for task in ("implicit", "explicit")
    for source, table in sources.items()
]


# %%
def draw_balancing(ax):
    probe = read_csv(get_recorded_directory("studies/balancing/probe.csv")).query("wing_flaps")
    probe["calls"] = probe.vocal_percent.astype(str) + "%"
    axes = {"x": "calls", "y": "average_precision", "ax": ax}
    baseline_style = {"marker": "_", "markersize": 42, "markeredgewidth": 1, "linestyle": "none", "color": "0.4"}
    sns.pointplot(probe.query("method == 'spectrogram'"), errorbar=None, **baseline_style, **axes)
    rows = probe.query("method != 'spectrogram'")
    palette = bird_methods.get_palette(rows.method)
    sns.swarmplot(rows, hue="method", palette=palette, dodge=True, size=3, warn_thresh=1, **axes)
    sns.move_legend(ax, "upper center", ncols=3, title=None, columnspacing=0.3, handletextpad=0, markerscale=2)
    ax.set(xlabel="Vocal time", ylabel="Average precision", ylim=(0, 0.95))
    ax.set_title("Balancing, with wing flaps\nsimulated, standard budget")


def draw_bars(ax, table, x, y, get_palette):
    palette = get_palette(table.method)
    sns.barplot(table, x=x, y=y, hue="method", palette=palette, errorbar=("pi", 100), ax=ax)
    sns.move_legend(ax, "upper center", ncols=4, title=None, columnspacing=0.7, handlelength=0.8)
    ax.set(xlabel="")


# %% tags=["docs/tables.png"]
fig, (first, left, right) = plt.subplots(1, 3, figsize=(14.5, 3.8), width_ratios=(6, 9, 8))
draw_balancing(first)
draw_bars(left, bird_results.append_published(frame_scores), "condition", "f1", bird_methods.get_palette)
left.set(title=f"Finding calls\nours: {bird_runs.caption}", ylabel="Frame F1", ylim=(0, 1.2))
draw_bars(right, pd.concat(accuracy_tables, ignore_index=True), "task", "accuracy", counting_methods.get_palette)
right.set(title=f"Counting classes\nours: {counting_results.runs.caption}", ylabel="Balanced accuracy", ylim=(0, 0.66))
plt.show()

# %% [markdown]
# ## `detect` and `count` at work
#
# Neither was trained on this audio: 4 s of a recording in `finch-pairs` that has no complete labels, and the first six
# test mixtures of `esc10`, which hold one to six classes. The cell needs both datasets.


# %%
def draw_detection(figure):
    audio = load_finch_pairs()["C"].mic
    events = detect(audio, sample_rate=BIRD_RATE)
    start_s = 4 * (events.onset_s // 4).mode()[0]  # the 4 s with the most events
    axes = figure.subplots(2, sharex=True, height_ratios=(8, 1))
    clip = audio[round(start_s * BIRD_RATE) :][: 4 * BIRD_RATE]
    bird_figures.draw_events(axes, clip, {"earmark": events}, start_s)
    axes[0].set(title="detect: zebra finches (Gu et al.)", ylim=(0, 8))


# %%
def draw_counting(figure):
    mixtures = mixing.draw_split(load_stems("esc10"), "test", per_polyphony=1)
    audio = mixing.render_mixtures(mixtures).ravel()
    axes = figure.subplots(3, sharex=True, height_ratios=(3, 3, 4))
    title = "count: 1 to 6 sounds of ESC-10 (Piczak)"
    counting_figures.draw_mel_image(axes[0], compute_log_mel(audio).numpy(), title=title, duration_s=30)
    counting_figures.draw_counts(axes[1:], count(audio, sample_rate=SAMPLE_RATE))
    axes[1].plot(np.arange(2.5, 30, 5), [mixture.polyphony for mixture in mixtures], "kx", label="true")
    axes[1].legend(loc="upper left")


# %% tags=["nbval-ignore-output", "docs/examples.png"]
if prepare_dataset("finch-pairs", download=download) and prepare_dataset("esc10", download=download):
    left, right = plt.figure(figsize=(11, 4)).subfigures(1, 2, width_ratios=(2, 3))
    draw_detection(left)
    draw_counting(right)

# %% [markdown]
# ## The order to read in
#
# The two studies are independent. A *training* notebook writes run directories, and an *analysis* notebook reads them.
#
# | Birds | |
# |---|---|
# | [01_data](birds/01_data.ipynb) | Look at and listen to both sensors |
# | [02_cca](birds/02_cca.ipynb) | From linear to deep CCA |
# | [03_dcca_vs_bdcca](birds/03_dcca_vs_bdcca.ipynb) | Training: Algorithm 1 step by step, and fb-DCCA |
# | [04_table](birds/04_table.ipynb) | Analysis: Table 1, and what lies behind it |
# | [05_released_models](birds/05_released_models.ipynb) | The authors' own models on their own clips |
# | [06_when_it_helps](birds/06_when_it_helps.ipynb) | Analysis: when balancing helps, and why |
# | [07_beyond](birds/07_beyond.ipynb) | Training: our own detector |
# | [08_detect](birds/08_detect.ipynb) | Find the calls in your own recordings |
# | [09_finetune](birds/09_finetune.ipynb) | Training: adapt the shipped detector to your bird |
# | [balancing_cell](batch/balancing_cell.ipynb) | Training: one cell of the balancing map |
# | [11_general_detector](birds/11_general_detector.ipynb) | Training: the shipped detector, and its false alarms |
#
# | Polyphony | |
# |---|---|
# | [01_data](polyphony/01_data.ipynb) | Stems, mixtures and their overlap |
# | [02_train](polyphony/02_train.ipynb) | Training: every network, for both tasks |
# | [03_table](polyphony/03_table.ipynb) | Analysis: Table 1, with intervals |
# | [04_errors](polyphony/04_errors.ipynb) | Analysis: why counting fails, what is audible, and which findings hold |
# | [05_boxes](polyphony/05_boxes.ipynb) | Analysis: sounds as boxes, for YOLO |
# | [06_listening_test](polyphony/06_listening_test.ipynb) | Take the listening test yourself |
# | [07_listeners](polyphony/07_listeners.ipynb) | Analysis: listeners' answers, beside the machines' |
# | [08_beyond](polyphony/08_beyond.ipynb) | Training: our own counter, and its calibration |
# | [09_count](polyphony/09_count.ipynb) | Count and name the sounds in your own recordings |
#
# | At scale | |
# |---|---|
# | [sweep](batch/sweep.ipynb) | Run a grid of trainings, here or on a cluster |
# | [benchmarks](batch/benchmarks.ipynb) | Speed beside the usual tools, and memory on the full datasets |
