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
# # Table 1 of Abeßer et al.
#
# Does the paper's ranking hold on other sounds? Its main finding does: a network counts better when it is trained to
# count than when its tags are counted. For EffNetIN, the best of its networks, the gap is only 0.04, and not clear
# against the paper's "upper bound". YOLO's lead among the implicit counters does not appear with our smaller YOLOs.
#
# **Reads** the runs of [02_train](02_train.ipynb) under `run_dir`; by default the recorded ones, on mixtures of real
# ESC-10 sounds (Piczak, CC BY 3.0), which the text describes. **Writes** nothing. **Next:**
# [04_errors](04_errors.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs

# %%
import matplotlib.pyplot as plt

from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import tables
from earmark_studies.polyphony.methods import get_palette
from earmark_studies.polyphony.results import PUBLISHED, load_results
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), run_dir=str)
plots.use_style()
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
resampled = {method: tables.resample_scores(results.get_runs(method)) for method in results.methods}

# %% [markdown]
# ## Three scores
#
# *Tagging mAP* is the mean average precision of the class scores. The two *accuracies* say how often the count is
# exactly right, as a mean over the six polyphonies, so chance is 1/6.


# %%
def draw_score(ax, score, published_score, chance_level):
    for row, (method, colour) in enumerate(get_palette(results.methods).items()):
        if score in resampled[method]:
            values = resampled[method][score]
            ax.plot(tables.compute_interval(values), [row, row], color=colour, linewidth=2)
            ax.plot(values[0], row, "o", color=colour)
    ax.plot(PUBLISHED[published_score].reindex(results.methods), range(len(results.methods)), "x", color="0.4")
    ax.axvline(chance_level, color="0.6", linestyle=":")


# %%
active = results.predictions[0].active
fig, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True)
draw_score(axes[0], "map", "map", active.mean(axis=None))
draw_score(axes[1], "fixed", "implicit_accuracy", 1 / 6)
draw_score(axes[2], "explicit_accuracy", "explicit_accuracy", 1 / 6)
axes[0].set(xlabel="Tagging mAP", xlim=(0, 1), yticks=range(len(resampled)), yticklabels=resampled, yinverted=True)
tuned_accuracy = results.summarize_methods()["implicit, tuned"].to_numpy()
axes[1].plot(tuned_accuracy, range(len(resampled)), "ko", mfc="none", ms=10)
axes[1].set(xlabel="Implicit accuracy (rings: tuned threshold)", xlim=(0, 0.6))
axes[2].set(xlabel="Explicit accuracy", xlim=(0, 0.6))
fig.suptitle(f"Dots: {results.runs.caption}, with 95% intervals. Crosses: published, on USM. Dotted: our chance level")
plt.show()

# %% [markdown]
# Every network that has both counts is further right in the third panel than in the second. Yet none is right even half
# of the time. The published figures are for USM, which has 26 classes. Tagging among fewer is easier, so compare the
# order of the rows, and not the size of the figures.
#
# The intervals resample the test mixtures and the seeds. They are a lower limit of the uncertainty, as the mixtures
# share a small set of stems.
#
# ## The table
#
# An implicit count depends on its threshold, so it has two columns: at the paper's 0.5, and *tuned* on the validation
# mixtures. The recorded VGG, EffNet and EffNetIN did not store that threshold. Compare methods within one column. `mae`
# is the mean absolute error of the explicit count, or of YOLO's tuned one.

# %%
print(f"Table 1: {results.runs.caption}; {len(active):,} test mixtures of {active.shape[1]} classes")
results.format_table1()

# %% [markdown]
# The YOLOs need their tuning, as their scores are low. The Humans row needs listeners: see
# [06_listening_test](06_listening_test.ipynb). Machine rows that were not run:

# %%
for method, row in results.list_missing_runs().iterrows():
    print(f"{method}: not run, as {row.reason}. To fill the row:\n  {row.command}")

# %% [markdown]
# ## The paper's findings, one by one
#
# Each finding of Sec. 6 is an order of scores, which are listed from the expected highest. It *holds* if the difference
# is above zero throughout its interval, and *does not hold* if it is below. Only the paper's methods are compared, so
# YAMNet and `earmark` are left out. The YOLOs count with their tuned threshold here, and the others with 0.5.
#
# *Test-set thresholds* are the paper's "upper bound": for each class, the threshold with the best F1 on the test set.
# They are the best for tagging, which need not be the best for counting.

# %%
findings = tables.build_findings_table(results)
findings

# %% [markdown]
# Below the `paper` budget, our YOLOs are a quarter as wide as the paper's and have no COCO weights. So their rows test
# the idea at a small size, and do not contradict the paper's. At that size, boxes in time and frequency tag better than
# boxes in time alone, as published.
#
# ## Is `earmark` better, or only trained for longer?
#
# `earmark`, the counter of [08_beyond](08_beyond.ipynb), draws more training examples than the paper's networks.

# %%
results.summarize_methods()[["parameters", "examples"]].T

# %% [markdown]
# Here EffNetIN draws as many, in a recorded run of [02_train](02_train.ipynb) with `schedule = "earmark"`. The minutes
# are for one network on one core.

# %%
tables.build_equal_examples_table()

# %% [markdown]
# The interval of the difference in accuracy includes zero. What remains is a lower error, in less time.
