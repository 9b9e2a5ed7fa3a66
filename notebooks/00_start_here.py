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
# These notebooks rebuild two machine-listening papers, teach their methods, and say what holds.
#
# - *Balanced Deep CCA for Bird Vocalization Detection* (Kumar, Anshuman, Rüttimann, Hahnloser and Arora, ICASSP 2023)
#   finds bird calls in a microphone's audio.
# - *Human and Machine Performance in Counting Sound Classes in Single-Channel Soundscapes* (Abeßer, Ullah, Ziegler and
#   Grollmisch, JAES 2023) asks listeners and networks how many kinds of sound are in 5 s of audio.
#
# **Take the [listening test](polyphony/06_listening_test.ipynb) first**, if you want to compare yourself with the
# networks. The counting chapters, and the end of this page, show some of its answers.
#
# **Reads** the recorded runs in `results/`. **Writes** nothing. **Next:** one of three paths. The two studies are
# independent.
#
# **Learn the methods**
#
# - Finding calls: [two sensors](birds/01_data.ipynb), [what they share](birds/02_cca.ipynb),
#   [the paper's method](birds/03_dcca_vs_bdcca.ipynb), then [our detector](birds/07_beyond.ipynb).
# - Counting sounds: [mixtures](polyphony/01_data.ipynb), [the paper's networks](polyphony/02_train.ipynb),
#   [sounds as boxes](polyphony/05_boxes.ipynb), then [our counter](polyphony/08_beyond.ipynb).
#
# **Check the results**
#
# - Finding calls: [each claim](birds/04_table.ipynb), [the authors' own models](birds/05_released_models.ipynb), then
#   [when balancing helps](birds/06_when_it_helps.ipynb).
# - Counting sounds: [each network](polyphony/03_table.ipynb), [why counting fails](polyphony/04_errors.ipynb), then
#   [listeners' answers](polyphony/07_listeners.ipynb).
#
# **Use it on your audio**
#
# - [Find calls](birds/08_detect.ipynb), then [learn your bird's syllables](birds/09_finetune.ipynb).
# - [Count and name sounds](polyphony/09_count.ipynb).
#
# The notebooks in `batch` are jobs: [sweep](batch/sweep.ipynb), [balancing_cell](batch/balancing_cell.ipynb),
# [train_detector](batch/train_detector.ipynb) and [benchmarks](batch/benchmarks.ipynb).
#
# The rest of this page is a summary of the results. They are from real audio unless marked, but **not from the papers'
# own datasets**, so compare the order of the methods, and not the size of the figures. A *budget* sets the length of
# training: seconds at `quick`, minutes at `standard`, and the papers' own at `paper`.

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
OUR_METHODS = ["fb-DCCA", "earmark-no-labels", "earmark"]
bird_runs = bird_results.load_runs(birds_dir or get_recorded_directory("birds/finch-pairs"))
counting_results = load_results(polyphony_dir or get_recorded_directory("polyphony/esc10"))

# %% [markdown]
# ## Can an accelerometer teach a microphone to find bird calls?
#
# An *accelerometer* on a bird's back records its voice and its movements, and little airborne noise. But few
# laboratories have one. The paper uses unlabelled recordings from both sensors to train a detector that then needs only
# the microphone. It compares:
#
# - **DCRNN**, a network trained on labelled microphone audio alone. **DCRNN\*** is the same on the accelerometers.
# - **DCCA** (deep canonical correlation analysis), which first learns features that both sensors share.
# - **b-DCCA**, which *balances* DCCA's batches so that they hold enough calls. The paper finds that it beats both DCCA
#   and the DCRNN.
#
# We add **fb-DCCA**, which balances single frames, and a detector of our own, **earmark**, that is pre-trained on other
# birds. As **earmark-no-labels** it is fine-tuned on both sensors without labels, though most of that row's score
# comes from pre-training.
#
# The score is *frame F1*: the harmonic mean of
# precision and recall over 10.7 ms frames, where 1 is perfect. Our zebra finches are those of Gu et al. (Apache-2.0),
# with white noise added to the microphone in two of three conditions.

# %%
frame_scores = bird_results.sort_rows(bird_runs.read_table("table"))
frame_scores = frame_scores[frame_scores.method.isin([*bird_results.PUBLISHED.index, *OUR_METHODS])]
mean_f1 = frame_scores.pivot_table(index="method", columns="condition", values="f1", sort=False)
mean_f1["published (by segment)"] = bird_results.PUBLISHED.f1
print(f"Frame F1, mean over seeds: {bird_runs.caption}")
mean_f1.map("{:.2f}".format).replace("nan", "")

# %% [markdown]
# The published order does not appear. b-DCCA passes the DCRNN only in the heaviest noise, and there by [less than the
# seeds can establish](birds/04_table.ipynb). We have 200 s of unlabelled audio, where the paper has eight hours. In the
# added noise, `earmark-no-labels` beats the DCRNN. But our detector [fails](../lib/earmark/weights/README.md) on the
# paper's own noisy microphone.
#
# ## How many kinds of sound are in a soundscape?
#
# A network can count *implicitly*, by naming each class that it hears, or *explicitly*, by giving the number itself.
# The paper finds that explicit counting is better, and that it beats human listeners, who score 0.31. Its networks are
# convolutional classifiers (VGG, and EffNet, which starts from ImageNet weights as EffNetIN) and object detectors
# (YOLO). We add YAMNet and our own **earmark**, which both start from weights trained on AudioSet's sounds.
#
# The score is the fraction of mixtures whose count is exactly right. They hold one to six sounds of ESC-10 (Piczak,
# CC BY 3.0), so chance is 0.17. The YOLOs name classes over a tuned threshold; at the others' 0.5, they are below
# chance.

# %%
sources = {
    "ours": counting_results.compute_scores(),
    "published": PUBLISHED.reindex(counting_results.methods).reset_index(),
}
accuracies = pd.concat(
    table.assign(task=f"{task}, {source}", accuracy=table[f"{task}_accuracy"])
    for task in ("implicit", "explicit")
    for source, table in sources.items()
).reset_index(drop=True)
print(f"Accuracy, mean over seeds: {counting_results.runs.caption}")
mean_accuracy = accuracies.pivot_table(index="method", columns="task", values="accuracy", sort=False)
mean_accuracy.map("{:.2f}".format).replace("nan", "")

# %% [markdown]
# Explicit counting is better here too. `earmark` scores highest, but draws six times as many training examples; given
# as many, EffNetIN's accuracy is [not clearly lower](polyphony/03_table.ipynb).
#
# ## Both tables in one figure
#
# A bar is the mean over seeds, and its line spans the lowest to the highest seed.


# %%
def draw_bars(ax, table, x, y, get_palette):
    style = {"hue": "method", "palette": get_palette(table.method), "alpha": 0.7, "err_kws": {"color": "black"}}
    sns.barplot(table, x=x, y=y, errorbar=("pi", 100), ax=ax, **style)
    sns.move_legend(ax, "upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, title=None, columnspacing=0.8)
    ax.set(xlabel="")


# %% tags=["docs/tables.png"]
fig, (left, right) = plt.subplots(1, 2, figsize=(12, 4))
draw_bars(left, bird_results.append_published(frame_scores), "condition", "f1", bird_methods.get_palette)
left.set(title=f"Finding calls. Ours: {bird_runs.caption}", ylabel="F1", ylim=(0, 1))
draw_bars(right, accuracies, "task", "accuracy", counting_methods.get_palette)
right.set(title=f"Counting sounds. Ours: {counting_results.runs.caption}", ylabel="Accuracy")
plt.show()

# %% [markdown]
# ## `detect` and `count` at work
#
# Neither was trained on this audio: 4 s of a recording in `finch-pairs` that has no complete labels, and the first six
# test mixtures of `esc10`, which hold one to six classes. On the right, the line is the count, the shading each count's
# probability, and the lanes the names that `count` gives. The count is a separate output, so it can exceed the number
# of names.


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
    axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0)


# %% tags=["nbval-ignore-output", "docs/examples.png"]
if prepare_dataset("finch-pairs", download=download) and prepare_dataset("esc10", download=download):
    left, right = plt.figure(figsize=(11, 4)).subfigures(1, 2, width_ratios=(2, 3))
    draw_detection(left)
    draw_counting(right)
