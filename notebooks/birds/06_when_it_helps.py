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
# **In the simulator, it helps where both sensors share a sound that is louder than the calls, and reliably only if it
# balances frames.** With such a sound, plain DCCA learns it and loses the calls in two runs of three. Balancing clips,
# as the paper does, still fails in half of the runs. Balancing frames, our fb-DCCA, fails in none, though its embedding
# gives no better detector there than the spectrogram. Without such a sound there is little to gain. b-DCCA can do
# harm with or without one. On real sound, neither kind of balancing shows a clear gain.
#
# **Reads** recorded runs on the simulated cage and on the real `finch-pairs` (Gu et al., Apache-2.0). **Writes**
# nothing. **Next:** [07_beyond](07_beyond.ipynb). The text describes the recorded runs.

# %% tags=["parameters"]
run_dir = ""  # the runs of the grid "splits", which compares splits; empty: the recorded ones
table_dir = ""  # the same for Table 1
map_dir = ""  # the same for "balancing"
detector_dir = ""  # the same for "balancing-detector"
constructed_dir = ""  # the same for "balancing-constructed"

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark_studies import plots
from earmark_studies.birds import results
from earmark_studies.birds.methods import METHODS, get_palette, sort_methods
from earmark_studies.birds.results import SCENE_COLUMNS
from earmark_studies.parameters import check_parameters
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), run_dir=str, table_dir=str, map_dir=str, detector_dir=str, constructed_dir=str)
plots.use_style()
palette = get_palette(METHODS)

# %% [markdown]
# ## The map
#
# Two things vary in the simulated cage: how much of the time the birds vocalize, and whether they
# [flap their wings](01_data.ipynb#Look-and-listen). The *map* is the grid of these eight settings, its *cells*. In
# each, every seed has its own 30 unlabelled minutes and its own teacher, and each encoder takes 600 steps
# ([balancing_cell](../batch/balancing_cell.ipynb)). DCCA-top5 is plain DCCA on its five largest correlations.
#
# The score is the average precision of a linear probe on the last step's embedding. From it we subtract the same
# probe's score on that seed's spectrogram, so an encoder is useful only above the dashed line.


# %%
def draw_cells(cells, shared_sound="wing flaps"):
    """Draw a panel with and one without the shared sound, with a dot for each seed."""
    scores = results.pivot_seeds(cells.read_table("table"), *SCENE_COLUMNS, score="average_precision")
    gains = scores.drop(columns="spectrogram").sub(scores.spectrogram, axis=0).stack().rename("gain").reset_index()
    fig, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True)
    for ax, has_sound in zip(axes, [True, False], strict=True):
        style = {"x": "vocal_percent", "y": "gain", "hue": "method", "palette": palette, "dodge": True, "size": 4}
        sns.swarmplot(gains[gains.wing_flaps == has_sound], legend=not has_sound, warn_thresh=1, ax=ax, **style)
        ax.axhline(0, color="0.4", linestyle="--", linewidth=1)
        ax.set(xlabel="Vocal time (%)", ylabel="Average precision minus the spectrogram's")
        ax.set_title(f"{'With' if has_sound else 'Without'} {shared_sound}")
    sns.move_legend(axes[1], "upper left", bbox_to_anchor=(1, 1))
    fig.suptitle(f"One dot a seed: {cells.caption}")
    plt.show()


cells = results.load_cells(map_dir)
draw_cells(cells)

# %% [markdown]
# **With wing flaps**, a run of DCCA or b-DCCA either finds the calls or loses them, so the number of successes says
# more than a mean. **Without them**, DCCA always succeeds. Keeping the best checkpoint on validation audio, as
# [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb) does, changes little for the paper's two methods.


# %%
def count_successes(curves):
    scores = curves.groupby([*SCENE_COLUMNS, "method", "seed"]).test.mean().unstack("method")
    is_success = scores.gt(scores.pop("spectrogram"), axis=0).groupby("wing_flaps")
    return is_success.sum()[sort_methods(scores)].assign(of=is_success.size())


curves = cells.read_table("curves", *SCENE_COLUMNS)
run_curves = curves.groupby([*SCENE_COLUMNS, "method", "seed", "fold"])
checkpoints = {"last step": run_curves.step.idxmax(), "best checkpoint": run_curves.validation.idxmax()}
print("Runs that beat the spectrogram")
pd.concat({name: count_successes(curves.loc[indices]) for name, indices in checkpoints.items()})

# %% [markdown]
# These are the mean differences in each cell, seed by seed, with their 95% intervals.

# %%
probe = cells.read_table("table").sort_values(SCENE_COLUMNS[::-1], ascending=[False, True])
pairs = [("b-DCCA", "DCCA"), ("fb-DCCA", "DCCA"), ("fb-DCCA", "DCCA-top5")]
results.compare_methods(probe, "average_precision", SCENE_COLUMNS[::-1], pairs)

# %% [markdown]
# With flaps, b-DCCA's gain over DCCA excludes zero in one cell of four, and fb-DCCA's in all of them. DCCA-top5 needs
# no teacher, and without flaps it is within 0.02 of fb-DCCA. With them it is behind in every cell, though at 2% it
# beats the spectrogram for every seed.
#
# ## Why DCCA loses the calls
#
# The loss counts each of its 50 canonical components once, whatever it responds to. Here are those of one seed, with
# the rarest calls and wing flaps. Each component has a root mean square of 1 over all test frames, and the lines show
# it in the frames of a call, of a flap and of neither.

# %%
responses = cells.read_table("components", *SCENE_COLUMNS)
responses = responses.query("wing_flaps and vocal_percent == vocal_percent.min()")
sounds = {"call": "C3", "wing_flap": "C0", "background": "0.6"}
fig, axes = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True)
for ax, method in zip(axes, ["DCCA", "b-DCCA", "fb-DCCA"], strict=True):
    rows = responses.query("method == @method and seed == seed.min()").set_index("component")
    sns.lineplot(rows[list(sounds)], palette=sounds, dashes=False, legend=ax is axes[-1], ax=ax)
    ax.set(title=method, xlabel="Canonical component, by correlation", ylabel="Root mean square")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
fig.suptitle(f"What the components respond to: {cells.caption}")
plt.show()

# %%
print("Components that respond more to calls than to wing flaps, over all seeds of that cell")
call_counts = (responses.call > responses.wing_flap).groupby([responses.method, responses.seed]).sum()
call_counts.groupby("method").agg(["min", "max"]).loc[sort_methods(responses.method)]

# %% [markdown]
# fb-DCCA gives the calls about half of the components. Under the other methods the flaps dominate every component, or
# all but one, so the calls can survive only as a weak part of them.
#
# ## Why b-DCCA can do harm
#
# The top bins of Eq. 4 often hold one or two clips, yet each bin supplies an equal share of the draws. If clip $i$ is
# drawn with probability $p_i$, the encoders in effect train on $1 / \sum_i p_i^2$ clips. For DCCA that is all 450.

# %%
if "effective_clips" in cells.read_table("teacher"):  # runs of earmark 0.2.0 do not record it
    teachers = cells.read_table("teacher", *SCENE_COLUMNS, "seed").query("not wing_flaps")
    by_seed = results.pivot_seeds(probe, *SCENE_COLUMNS, score="average_precision")
    points = teachers.join((by_seed["b-DCCA"] - by_seed.DCCA).rename("gain"), on=[*SCENE_COLUMNS, "seed"])
    ax = sns.scatterplot(points, x="effective_clips", y="gain", style="vocal_percent", color=palette["b-DCCA"])
    ax.axhline(0, color="0.4", linestyle="--", linewidth=1)
    ax.set(xlabel="b-DCCA's effective clip count", ylabel="Average precision minus DCCA's")
    ax.set_title(f"Without wing flaps, one dot a seed: {cells.caption}")
    ax.legend(title="Vocal time (%)")
    print(f"Rank correlation: {points.effective_clips.corr(points.gain, method='spearman'):.1f}")

# %% [markdown]
# The harm goes with a low count. That count is a property of one draw of the audio as much as of the cell: a single
# very vocal clip raises $M$, and leaves the bins below it nearly empty.
#
# ## With the full detector
#
# A linear probe may miss what a DCRNN can find. So we repeat the cell with 2% of calls and wing flaps in
# [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb), and score by frame F1. The same cell tests the paper's free choices and
# its future work: the number of bins $B$, the mapping, and the end-to-end model. These seeds share one draw of the
# audio, and each trains its own teacher.

# %%
detector_scores = results.load_detector_scores(detector_dir)
_, ax = plt.subplots(figsize=(8, 4.4))
style = {"x": "f1", "y": "method", "order": sort_methods(detector_scores.method), "hue": "method", "legend": False}
sns.swarmplot(
    detector_scores, palette=get_palette(detector_scores.method), size=4, linewidth=0.4, warn_thresh=1, **style
)
ax.axvline(detector_scores.query("method == 'DCRNN'").f1.mean(), color="0.4", linestyle="--", linewidth=1)
ax.set(xlabel="Frame F1", ylabel="", title="Simulated, 2% vocal with wing flaps. Dashed: the DCRNN's mean")
plt.show()

# %%
results.summarize_detectors(detector_scores)

# %% [markdown]
# fb-DCCA, DCCA-top5 and the end-to-end model never fail here, but **none of them beats the DCRNN on the spectrogram**.
# Nor does `teacher-labels`, which fails twice with calls this rare. b-DCCA fails in most runs, and here falls
# behind plain DCCA; no $B$ or mapping brings it ahead. The rows with five seeds lack the two on which b-DCCA succeeds,
# so their differences from it are too favourable. With an untrained encoder, the detector fails every time.
#
# ## On real sound
#
# The two 2% cells can be [constructed](../../docs/data.md#protocols) from `finch-pairs`: its calls are spread out, and
# transients from ESC-10 (Piczak, CC BY 3.0) replace the wing flaps. Each seed's score is its mean over two folds.

# %%
constructed_cells = results.load_cells(constructed_dir or get_recorded_directory("studies/balancing-constructed"))
draw_cells(constructed_cells, "added transients")
constructed_pairs = [(method, "DCCA") for method in ("b-DCCA", "fb-DCCA", "DCCA-top5")]
results.compare_methods(constructed_cells.read_table("table"), "average_precision", ["wing_flaps"], constructed_pairs)

# %% [markdown]
# **The simulator's failure does not appear here.** Every encoder beats the spectrogram, and four seeds establish no
# gain for either kind of balancing. DCCA-top5 is ahead of plain DCCA, with and without the transients.
#
# As it was recorded, `finch-pairs` has about 11% of calls, no added transients, and only 200 s of unlabelled audio.
# These are the differences in frame F1 among the runs of [04_table](04_table.ipynb).

# %%
table_runs = results.load_table1(table_dir)
print(f"Means over seeds, with 95% intervals: {table_runs.caption}")
results.compare_methods(table_runs.read_table("table"), "f1", ["condition"], pairs)

# %% [markdown]
# Neither kind of balancing is reliably ahead of plain DCCA there.
#
# ## Copying before a random split
#
# The release copies its most vocal clips 25 times and then splits at random, so copies of a clip are in both training
# and test. We do the same to the most vocal tenth of our clips. `random` splits the clips at random with no copies.
#
# Copying also fills the test set with vocal clips, which raises F1 on its own. To separate that from leakage, the last
# row scores the split by time with the same clips counted 25 times.

# %%
runs = results.load_study("splits", run_dir)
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
