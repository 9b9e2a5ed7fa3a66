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
# # When does balancing help?
#
# Balancing helps where calls are rare and both sensors share a louder sound, which plain DCCA learns instead of the
# calls. Under a linear probe, balancing clips, as the paper does, succeeds in about half of the simulated runs.
# Balancing frames, our fb-DCCA, succeeds in every run with up to 8% of calls, but mostly fails at 16%. Without such a
# sound there is little to gain, and b-DCCA can do harm. With the full detector, only fb-DCCA's gain over DCCA remains,
# no embedding beats the spectrogram on average, and training directly on the teacher's labels is best.
#
# **Reads** recorded runs on the simulated cage, on the real `finch-pairs` (Gu et al., Apache-2.0) and on scenes
# constructed from it. **Writes** nothing. **Next:** [07_beyond](07_beyond.ipynb). The text describes the recorded runs.

# %% tags=["parameters"]
run_dir = ""  # the runs of `make sweeps`; empty: the recorded ones
table_dir = ""  # Table 1's runs; empty: the recorded ones
map_dir = ""  # the runs of the grid "balancing"; empty: the recorded ones
detector_dir = ""  # the same for "balancing-detector"
constructed_dir = ""  # the same for "balancing-constructed"

# %%
import math

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark_studies import plots
from earmark_studies.birds import results
from earmark_studies.birds.methods import METHODS, get_palette, sort_methods
from earmark_studies.birds.results import SCENE_COLUMNS, load_cells
from earmark_studies.parameters import check_parameters
from earmark_studies.runs import get_recorded_directory, open_runs

# %%
check_parameters(globals(), run_dir=str, table_dir=str, map_dir=str, detector_dir=str, constructed_dir=str)
plots.use_style()
ENCODER_METHODS = ("DCCA", "b-DCCA", "fb-DCCA")
cells = load_cells(map_dir or get_recorded_directory("studies/balancing"))
probe = cells.read_table("table").sort_values(SCENE_COLUMNS, kind="stable")

# %% [markdown]
# ## The map
#
# Two things vary: how much of the time the birds vocalize, and whether they flap their wings, which is a louder sound
# that both sensors share. The grid was fixed before it was run. Each encoder takes 600 steps on 30 unlabelled minutes,
# with bins and weights from the teacher, DCRNN* ([balancing_cell](../batch/balancing_cell.ipynb)).
#
# The score is the average precision of a linear probe on the last step's embedding. An encoder is only useful if it
# beats the same probe on the spectrogram, the dashed line. Each dot is a seed, and each bar the median.


# %%
def draw_seeds(ax, rows, score, baseline):
    """Draw a dot for each seed of each method, and a line at the median of the method `baseline`."""
    ax.axhline(rows[rows.method == baseline][score].median(), color="0.4", linestyle="--", linewidth=1)
    rows = rows[rows.method.isin(METHODS)]
    axes = {"x": "method", "y": score, "order": sort_methods(rows.method), "ax": ax}
    sns.swarmplot(rows, hue="method", palette=get_palette(METHODS), size=4, legend=False, warn_thresh=1, **axes)
    median_style = {"marker": "_", "markersize": 22, "markeredgewidth": 1.5, "linestyle": "none", "color": "black"}
    sns.pointplot(rows, estimator="median", errorbar=None, **median_style, **axes)
    ax.tick_params(axis="x", labelsize=8)
    ax.set(xlabel="", ylabel=score.replace("_", " ").capitalize(), ylim=(0, 1))


# %%
def draw_cells(scores, title, score="average_precision", baseline="spectrogram", shared_sound="wing flaps"):
    """Draw a panel for each cell, starting with those that have the shared sound."""
    scenes = scores.sort_values(SCENE_COLUMNS[::-1], ascending=[False, True]).groupby(SCENE_COLUMNS, sort=False)
    row_count = scores.wing_flaps.nunique() if len(scenes) > 3 else 1
    column_count = math.ceil(len(scenes) / row_count)
    fig, axes = plt.subplots(row_count, column_count, figsize=(12, 0.6 + 2.8 * row_count), sharey=True, squeeze=False)
    for ax, ((vocal_percent, wing_flaps), rows) in zip(axes.flat, scenes, strict=False):
        draw_seeds(ax, rows, score, baseline)
        ax.set_title(f"{vocal_percent}% vocal, {'with' if wing_flaps else 'no'} {shared_sound}")
    fig.suptitle(title)
    plt.show()


draw_cells(probe, f"The linear probe: {cells.caption}")


# %%
def summarize_cells(scores):
    """Return each cell's medians, and the number of seeds that beat the spectrogram."""
    by_seed = scores.pivot(index=[*SCENE_COLUMNS, "seed"], columns="method", values="average_precision")
    beats_spectrogram = by_seed[list(ENCODER_METHODS)].gt(by_seed.spectrogram, axis=0)
    medians = by_seed[["spectrogram", *ENCODER_METHODS]].groupby(SCENE_COLUMNS).median().round(2)
    win_counts = beats_spectrogram.groupby(SCENE_COLUMNS).sum()
    return pd.concat({"median": medians, "seeds over the spectrogram": win_counts}, axis=1)


summarize_cells(probe)

# %% [markdown]
# These are the mean differences, seed by seed, with their 95% intervals.

# %%
pairs = [("b-DCCA", "DCCA"), ("fb-DCCA", "DCCA"), ("fb-DCCA", "b-DCCA")]
results.compare_methods(probe, "average_precision", SCENE_COLUMNS, pairs)

# %% [markdown]
# **Without wing flaps**, DCCA and fb-DCCA beat the spectrogram in every run, and are close. b-DCCA does harm in two
# cells; at 8% it ends under the spectrogram for every seed. **With them**, a run either succeeds or fails outright, so
# the number of successes says more than a mean or a median. DCCA succeeds more often as calls get more common, and
# b-DCCA in about half of the runs throughout. A cell's seeds share their audio and their teacher, and so their bins.
#
# **fb-DCCA is not safe everywhere.** It never fails with up to 8% of calls, but at 16% it has the fewest successes of
# the three, though eight seeds cannot separate them there. We have not found the cause.
#
# ### Would stopping earlier be enough?
#
# The probe was fitted every 150 steps. Here each run keeps the checkpoint with the best validation score, as
# [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb) does, and is scored on the same test audio.


# %%
def select_checkpoints(runs):
    curves = runs.read_table("curves", *SCENE_COLUMNS)
    run_key = [*SCENE_COLUMNS, "method", "seed"]
    best_checks = curves.loc[curves.groupby([*run_key, "fold"]).validation.idxmax()]
    return best_checks.groupby(run_key).test.mean().rename("average_precision").reset_index()


summarize_cells(select_checkpoints(cells))

# %% [markdown]
# With wing flaps, stopping earlier makes DCCA's failures less severe, but adds successes only at 2%, where its median
# just reaches the spectrogram. The other two gain no success. Without flaps, it removes part of b-DCCA's harm.
#
# ## The mechanism
#
# Every canonical component counts once in the loss, whatever it responds to. We take the cell with the rarest calls and
# wing flaps: its worst run, and the best run of each kind of balancing. Each component has a root mean square of 1 over
# all test frames; the lines show it in the frames of a call, of a flap and of neither.

# %%
hardest_cell = "wing_flaps and vocal_percent == vocal_percent.min()"
responses = cells.read_table("components", *SCENE_COLUMNS).query(hardest_cell)
run_scores = probe.query(hardest_cell).query("method != 'spectrogram'").set_index(["method", "seed"]).average_precision
sounds = {"call": "C3", "wing_flap": "C0", "background": "0.6"}


def draw_components(ax, method, seed):
    rows = responses[(responses.method == method) & (responses.seed == seed)].set_index("component")
    sns.lineplot(rows[list(sounds)], palette=sounds, dashes=False, marker="o", markersize=4, ax=ax)
    ax.set(xlabel="Canonical component, by correlation", ylabel="Root mean square", ylim=(0, 8))
    ax.set_title(f"{method}, seed {seed}\nAverage precision {run_scores[method, seed]:.2f}")


# %%
fig, (*run_axes, right) = plt.subplots(1, 4, figsize=(14, 3.6))
shown_runs = [run_scores.idxmin(), *run_scores.groupby("method").idxmax()[["b-DCCA", "fb-DCCA"]]]
for ax, run in zip(run_axes, shown_runs, strict=True):
    draw_components(ax, *run)
call_response = responses.groupby(["method", "seed"]).call.max()
points = pd.concat([call_response, run_scores], axis=1).reset_index()
sns.scatterplot(points, x="call", y="average_precision", hue="method", palette=get_palette(METHODS), ax=right)
right.set(xlabel="Strongest component's response to calls", ylabel="Average precision", title="Every run of the cell")
fig.suptitle(f"What the components respond to: {cells.caption}")
plt.show()

# %%
print("Components that respond more to calls than to wing flaps")
responses.assign(is_call=responses.call > responses.wing_flap).groupby(["method", "seed"]).is_call.sum().unstack()

# %% [markdown]
# In the failed run, all 50 components describe wing flaps. A successful b-DCCA run has about one that responds strongly
# to calls. That is enough for the probe, and the runs without one fail (right). In every fb-DCCA run, over half of the
# components respond more to calls than to flaps, though the most correlated ones still describe the flaps.
#
# ## With the full detector
#
# A linear probe may miss what a DCRNN can find. So we repeat the cells where b-DCCA gains and loses the most on average
# (2% with wing flaps, 8% without), and the first of them without the flaps. The detector and the frame F1 are those of
# [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb), where an encoder keeps its best checkpoint on validation audio. The dashed
# line is the DCRNN on the spectrogram. The control `teacher-labels` is that network, also trained on the teacher's
# labels for the unlabelled audio, with no CCA. It takes as many steps as an encoder and its detector together, which is
# more than the plain DCRNN takes. The table has the means over three seeds.

# %%
detector_runs = open_runs(detector_dir or get_recorded_directory("studies/balancing-detector"), "birds")
detector_scores = detector_runs.read_table("table", *SCENE_COLUMNS)
draw_cells(detector_scores, f"The DCRNN: {detector_runs.caption}", score="f1", baseline="DCRNN")
detector_scores.pivot_table(index=SCENE_COLUMNS, columns="method", values="f1", sort=False).round(2)

# %% [markdown]
# **The control beats all three embeddings in every run**, and none of them reaches the plain DCRNN's mean. So beating
# the spectrogram under a linear probe does not imply a better detector. With wing flaps, fb-DCCA has the highest mean
# of the three, but b-DCCA's gain does not reappear, and without flaps little of its loss does. Three seeds are few for
# runs that can fail outright.
#
# ## On real sound, in a constructed scene
#
# The two 2% cells, **constructed** from `finch-pairs` with its noisy microphone. Each recording is lengthened with
# its own quiet stretches until calls are as rare, and ESC-10 transients (Piczak, CC BY 3.0) are added to both sensors
# in place of the wing flaps. Each dot is a seed's mean over the two folds.

# %%
constructed_cells = load_cells(constructed_dir or get_recorded_directory("studies/balancing-constructed"))
constructed_scores = constructed_cells.read_table("table")
draw_cells(constructed_scores, f"The linear probe: {constructed_cells.caption}", shared_sound="transients")
summarize_cells(constructed_scores)

# %%
results.compare_methods(constructed_scores, "average_precision", SCENE_COLUMNS, pairs)

# %% [markdown]
# The gain holds on real sound: with the transients both kinds of balancing are ahead of DCCA, and without them neither
# is. It is smaller than in the simulator, as DCCA does not fail outright here, and b-DCCA does no harm.
#
# ## On the real recordings as they are
#
# These are the differences in frame F1 among the runs of [04_table](04_table.ipynb), with 200 s of unlabelled audio.

# %%
table_runs = results.load_runs(table_dir or get_recorded_directory("birds/finch-pairs"))
table_scores = results.compute_frame_scores(table_runs.read_table("counts", "condition", "seed"))
print(f"Means over seeds, with 95% intervals: {table_runs.caption}")
results.compare_methods(table_scores, "f1", ["condition"], pairs)

# %% [markdown]
# These recordings have about 11% of calls, no added transients, and little unlabelled audio. Neither kind of balancing
# is reliably ahead of plain DCCA in them.
#
# ## Copying before a random split
#
# The release copies its most vocal clips 25 times and then splits at random, so copies of a clip are in both training
# and test. We do the same to the most vocal tenth of our clips. `random` splits the clips at random with no copies.
#
# Copying also fills the test set with vocal clips, which raises F1 on its own. To separate that from leakage, the last
# row scores the split by time with the same clips counted 25 times.

# %%
runs = open_runs(run_dir or get_recorded_directory("studies/when-it-helps"), "birds")
counts = runs.read_table("counts", "split", "seed").query("chosen == 1 and method == 'DCRNN'")
clip_key = ["seed", "recording", "start_s"]
reweighted = counts.query("split == 'copied'")[clip_key].merge(counts.query("split == 'time'"), on=clip_key)
counts = pd.concat([counts, reweighted.assign(split="time, copies counted")])
f1 = results.aggregate_counts(counts, ["split", "seed"]).pivot(index="seed", columns="split", values="f1")
f1 = f1[["time", "random", "copied", "time, copies counted"]]
print(f"The DCRNN's frame F1 over {len(f1)} seeds: {runs.caption}, {runs.get_shared_parameter('condition')}")
print("Leakage (copied minus the last row):", results.describe_difference(f1.copied - f1["time, copies counted"]))
gains = f1.drop(columns="time").sub(f1.time, axis=0).apply(results.describe_difference)
pd.DataFrame({"F1": f1.mean().round(2), "minus time": gains}).loc[f1.columns].fillna("")

# %% [markdown]
# Copying raises F1 greatly, but nearly all of that comes from the changed test set, and little from leakage. This is
# the effect on our data and our network. It does not measure any effect on the published figures.
