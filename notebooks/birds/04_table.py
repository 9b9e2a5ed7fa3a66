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
# # Table 1 of Kumar et al.
#
# Every figure here is computed from the counts that [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb) stored.
#
# **Reads** the runs under `run_dir`; by default the recorded ones, on the real `finch-pairs` recordings (Gu et al.,
# Apache-2.0). **Writes** nothing. **Next:** [05_released_models](05_released_models.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
download = False  # fetch the audio for sed_eval and Fig. 5 if it is missing

# %%
import itertools
import warnings

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark.birds.features import FRAME_S
from earmark.birds.scoring import COLLAR_S, OFFSET_FRACTION
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.methods import get_palette, sort_methods
from earmark_studies.birds.results import list_event_pairs, summarize_costs
from earmark_studies.parameters import check_parameters
from earmark_studies.runs import get_recorded_directory

# %%
check_parameters(globals(), run_dir=str, download=bool)
plots.use_style()
runs = results.load_runs(run_dir or get_recorded_directory("birds/finch-pairs"))
counts = results.sort_rows(runs.read_table("counts", "condition", "seed"))
conditions = list(counts.condition.unique())
methods = sort_methods(counts.method)
palette = get_palette([*methods, *results.PUBLISHED.index])
caption = plots.escape_math(runs.caption)

# %% [markdown]
# ## The table
#
# Scores are by frame (10.7 ms), with the counts pooled over the folds. They are means over seeds; `f1_sd` is the
# standard deviation of F1. DCRNN*'s input is the accelerometers, which get no added noise. The other rows use the
# microphone alone. fb-DCCA is ours. So are `earmark`, which is **pre-trained** on other birds, and `earmark-scratch`,
# which is not: see [07_beyond](07_beyond.ipynb), also for the `Otsu` baseline. Runs that differ in an option get
# separate rows.
#
# The published figures come from other recordings, a random split and a segment length that the paper does not give.
# Compare the order of the rows, and not the size of the figures.

# %%
print(f"Table 1: {runs.caption}")
print(*results.find_constant_predictors(counts) or ["No detector collapsed to one class."], sep="\n")
results.format_table1(runs)

# %% [markdown]
# Every network selects its threshold by one rule, on each fold's validation audio: the one nearest to 0.5 whose F1 is
# within one standard error of the best. In `finch-pairs` that audio lasts only 10 s, so here is F1 at a constant 0.5
# too.

# %%
network_counts = counts[(counts.threshold == 0.5) & ~counts.method.str.startswith("Otsu")]
constant_scores = results.aggregate_counts(network_counts, ["condition", "method", "seed"])
constant_scores.pivot_table(index="condition", columns="method", values="f1", sort=False).round(2)

# %% [markdown]
# A run also stores what each row costs in one fold: its parameters at test time, the training examples (crops or clips)
# that it draws, their total duration, and the wall time of training. A teacher's training is included, and pre-training
# is not.

# %%
costs = summarize_costs(runs)
print(costs.to_string() if len(costs) else "These runs have no costs.csv.")
print(results.describe_budget(runs))

# %%
scores = results.compute_frame_scores(counts)
bars = results.append_published(scores)
ax = sns.barplot(bars, x="condition", y="f1", hue="method", palette=palette, errorbar=("pi", 100))
ax.set(title=f"Ours: {caption}. Lines: the range over seeds", xlabel="", ylabel="Frame F1", ylim=(0, 1))
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
plt.show()

# %% [markdown]
# The paper's claims are that b-DCCA beats DCCA, and that it beats DCRNN. These are the differences in F1, seed by seed,
# with their 95% intervals, and the same for any fb-DCCA runs. The seeds vary the training and not the audio, so
# other recordings could differ by more.

# %%
results.compare_methods(scores, "f1", ["condition"], itertools.product(["b-DCCA", "fb-DCCA"], ["DCCA", "DCRNN"]))

# %% [markdown]
# ### With as many examples as `earmark`
#
# In these recorded runs, whatever `run_dir` is, the best of the other microphone rows in each condition draws as many
# examples as `earmark` and its pre-training together, for one seed. The DCRNN is there in every condition.

# %%
long_runs = results.load_runs(get_recorded_directory("studies/equal-examples"))
print(long_runs.caption, summarize_costs(long_runs).to_string(), sep="\n")
long_runs.read_table("table").round(2)

# %% [markdown]
# ## Precision against recall
#
# Each curve runs through the thresholds, with the counts pooled over seeds. The dot is the validation threshold's
# score.

# %%
curves = results.aggregate_counts(counts, ["condition", "method", "threshold"]).query("tp > 0")
pooled_scores = results.compute_frame_scores(counts, ["condition", "method"])
fig, axes = plt.subplots(1, len(conditions), figsize=(1 + 3.2 * len(conditions), 3.4), sharey=True, squeeze=False)
style = {"x": "recall", "y": "precision", "hue": "method", "palette": palette}
for ax, condition in zip(axes[0], conditions, strict=True):
    condition_curves = curves[curves.condition == condition]
    sns.lineplot(condition_curves, sort=False, estimator=None, legend=ax is axes[0, 0], ax=ax, **style)
    sns.scatterplot(pooled_scores[pooled_scores.condition == condition], legend=False, ax=ax, **style)
    ax.set(title=condition, xlim=(0, 1), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision")
fig.suptitle(caption)
plt.show()

# %% [markdown]
# ## Frame confusions
#
# Silence is so common that a few percent of false positives already cost much of the precision.

# %%
figure_size = (2 * len(methods), 0.5 + 1.9 * len(conditions))
fig, axes = plt.subplots(len(conditions), len(methods), figsize=figure_size, squeeze=False)
for ax in axes.flat:
    ax.set_axis_off()  # a method need not have a run in every condition
for row in pooled_scores.itertuples():
    matrix = pd.DataFrame([[row.tn, row.fp], [row.fn, row.tp]], ["silent", "vocal"], ["silent", "vocal"])
    ax = axes[conditions.index(row.condition), methods.index(row.method)]
    ax.set_axis_on()
    plots.draw_confusion_matrix(ax, matrix, title=f"{row.method}\n{row.condition}")
    ax.label_outer(remove_inner_ticks=True)
fig.suptitle(caption)
plt.show()

# %% [markdown]
# ## The score depends on the segment length
#
# The paper scores by segment. A longer segment tolerates larger errors of timing. Scoring by event requires each call's
# onset within a collar, and its offset within that collar or 20% of the call.

# %%
segments = results.sort_rows(runs.read_table("segments", "condition", "seed"))
unit_scores = results.aggregate_counts(segments, ["condition", "method", "seed", "unit"])
table = unit_scores.pivot_table(index=["condition", "method"], columns="unit", values="f1", sort=False)
unit_names = {unit: f"{int(unit.split()[0]) * FRAME_S * 1000:.0f} ms" for unit in table if unit != "event"}
print(f"F1: {runs.caption}")
table.rename(columns=unit_names | {"event": f"event, {1000 * COLLAR_S:.0f} ms collar"}).round(2)

# %% [markdown]
# ## One run, scored by sed_eval
#
# The counts above are earmark's; the paper uses sed_eval. A run stores its detected events and no labels, so the rest
# of this notebook needs the audio. It takes the first run of the middle condition.

# %% tags=["nbval-ignore-output"]
condition = conditions[len(conditions) // 2]
run_directory = next(path for path, run in runs.descriptions.items() if run["parameters"]["condition"] == condition)
test_blocks = results.load_test_blocks(runs.descriptions[run_directory], download=download)

# %% [markdown]
# If that run has no `events.csv`, or its audio is absent, sed_eval scores a recorded run on the simulator instead.

# %%
can_rescore = test_blocks and (run_directory / "events.csv").exists()
rescored_run = results.load_runs(run_directory if can_rescore else get_recorded_directory("studies/sed-eval"))
(description,) = rescored_run.descriptions.values()
reference_blocks = test_blocks if can_rescore else results.load_test_blocks(description, download=False)
detected_events = rescored_run.read_table("events")
stored_counts = results.aggregate_counts(rescored_run.read_table("segments"), ["method", "unit"])


# %%
def run_sed_eval(method):
    """Return sed_eval's metrics by segment and by event. Times are in frames, which keeps segment edges exact."""
    with warnings.catch_warnings(action="ignore"):  # its dependency warns about pkg_resources
        from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    by_segment = SegmentBasedMetrics(["call"], time_resolution=1.0)
    by_event = EventBasedMetrics(["call"], t_collar=COLLAR_S / FRAME_S, percentage_of_length=OFFSET_FRACTION)
    for reference, estimate, frame_count in list_event_pairs(reference_blocks, detected_events, method):
        by_segment.evaluate(reference, estimate, evaluated_length_seconds=frame_count)
        by_event.evaluate(reference, estimate)
    return {"1 frames": by_segment, "event": by_event}


# %% tags=["nbval-ignore-output"]
metrics = {method: run_sed_eval(method) for method in stored_counts.method.unique()}
reported_method = next(iter(metrics))
print(f"sed_eval's report for {reported_method}, by frame: {rescored_run.caption}")
print(metrics[reported_method]["1 frames"].result_report_overall())

# %% tags=["nbval-ignore-output"]
comparison = stored_counts.query("unit in ['1 frames', 'event']").set_index(["method", "unit"])[["tp", "fp", "fn"]]
sed_eval_counts = comparison.copy()
for method, unit in comparison.index:
    totals = metrics[method][unit].overall
    sed_eval_counts.loc[(method, unit), :] = [int(totals[key]) for key in ("Ntp", "Nfp", "Nfn")]
print("The counts agree:", sed_eval_counts.equals(comparison))
pd.concat({"earmark": comparison, "sed_eval": sed_eval_counts}, axis=1)

# %% [markdown]
# ## Fig. 5: one clip
#
# This is the most vocal test clip of the first fold, in the middle condition, with every method's detections for one
# seed. The spectrogram and the labels are drawn if the audio is available.

# %%
clip_key = ["condition", "seed", "recording", "start_s"]
example = runs.read_run_table(run_directory, "example", "condition", "seed").iloc[0]
examples = runs.read_table("example", "condition", "seed")
examples = results.sort_rows(examples[(examples[clip_key] == example[clip_key]).all(axis=1)])
lanes = {method: rows.probability > rows.threshold for method, rows in examples.groupby("method", sort=False)}

# %%
fig, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 4), height_ratios=(3, 2))
if test_blocks:
    clips = [clip for block in test_blocks[0] if block.recording == example.recording for clip in block.split_clips()]
    clip = min(clips, key=lambda clip: abs(clip.start_s - example.start_s))
    figures.draw_spectrogram(top, 10 * clip.mic)
    lanes = {"labels": clip.vocal} | lanes
figures.draw_lanes(bottom, lanes)
top.set(title=f"Fig. 5, microphone and detections: {caption}, {condition}")
plt.show()
