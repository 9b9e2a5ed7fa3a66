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
# # The paper's claims, and its Table 1
#
# **On our audio, the paper's ranking does not reproduce.** b-DCCA's batches are better balanced, and the accelerometers
# do beat a noisy microphone. But b-DCCA is not reliably ahead of plain DCCA or of the supervised DCRNN. Three seeds
# leave many of these comparisons undecided.
#
# **Reads** the runs of [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb) under `run_dir`; by default the recorded ones, on the
# real `finch-pairs` recordings (Gu et al., Apache-2.0). **Writes** nothing. **Next:**
# [05_released_models](05_released_models.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
download = False  # fetch the audio for sed_eval and Fig. 5 if it is missing

# %%
import warnings

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark.birds.features import FRAME_S
from earmark.birds.scoring import COLLAR_S, OFFSET_FRACTION
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.methods import METHODS, get_palette, sort_methods
from earmark_studies.parameters import check_parameters

check_parameters(globals(), run_dir=str, download=bool)
plots.use_style()

# %% [markdown]
# ## The claims
#
# Each row is a difference in frame F1 between recorded runs, taken seed by seed. A claim *holds* if the 95% interval
# of the mean lies above zero, and is *reversed* if it lies below. The seeds vary the training and not the audio, so
# other recordings could give other verdicts. None of this audio is the paper's.

# %%
results.evaluate_claims()

# %% [markdown]
# ## Table 1
#
# Scores are by frame (10.7 ms), with the counts pooled over two *folds*, or splits of the audio. The noisy conditions
# add white noise to the microphone, which is the only input at test time of every row but DCRNN*. The rows after b-DCCA
# are ours:
#
# - From [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb#Beyond-the-paper): fb-DCCA balances frames. `teacher-labels` is the
#   DCRNN, trained also on the audio that the *teacher*, DCRNN\*, has labelled.
# - From [07_beyond](07_beyond.ipynb): `earmark` is pre-trained on other birds, unless `-scratch`. Three rows use no
#   labels: `-zero-shot` is not fine-tuned, `-mic-only` teaches itself, and `-no-labels` learns from both sensors. Otsu
#   thresholds the energy.
#
# The published figures come from other recordings, a random split and a segment length that the paper does not give.
# Compare the order of the rows, and not the size of the figures.

# %%
runs = results.load_table1(run_dir)
counts = results.sort_rows(runs.read_table("counts", "condition", "seed"))
scores = results.compute_frame_scores(counts)
methods = sort_methods(counts.method)
palette = get_palette([*methods, *results.PUBLISHED.index])
caption = plots.escape_math(runs.caption)

# %%
panels = results.append_published(scores).groupby("condition", sort=False)
figure_size = (2 + 2.3 * len(panels), 1.5 + 0.25 * len(palette))
fig, axes = plt.subplots(1, len(panels), figsize=figure_size, sharey=True)
for ax, (name, rows) in zip(axes, panels, strict=True):
    style = {"x": "f1", "y": "method", "order": sort_methods(palette), "ax": ax}
    sns.barplot(rows, hue="method", palette=palette, errorbar=None, alpha=0.5, legend=False, **style)
    if rows.seed.notna().any():
        sns.stripplot(rows, color="0.15", size=3, jitter=False, **style)
    ax.set(title=name, xlabel="F1", ylabel="", xlim=(0, 1))
fig.suptitle(f"Ours: {caption}. A bar is a mean, and a dot a seed")
plt.show()

# %% [markdown]
# In figures, with each row's cost in one fold: its parameters at test time, the crops or clips that it draws in
# training, their duration, and the time taken. A teacher's training is included, and pre-training is not.

# %%
print(f"Mean frame F1: {runs.caption}", results.describe_budget(runs))
print(*results.find_constant_predictors(counts) or ["No detector collapsed to one class."], sep="\n")
results.summarize_table1(runs)

# %% [markdown]
# Our own claims get the same test as the paper's: the difference in F1, seed by seed, with its 95% interval.

# %%
pairs = [("earmark", "DCRNN"), ("earmark", "earmark-scratch"), ("earmark-no-labels", "DCRNN")]
pairs += [("earmark-no-labels", "earmark-mic-only"), ("teacher-labels", "DCRNN")]
results.compare_methods(scores, "f1", ["condition"], pairs).T

# %% [markdown]
# In the recorded runs, `earmark` leads the DCRNN on `clean` and `noisy`; on `very-noisy` the interval reaches zero.
# `earmark-no-labels` leads it in noise, and trails it on `clean`. In noise the accelerometers add only 0.01 to 0.02 to
# what the microphone can teach itself, and on `clean` nothing clear.
#
# ## Do unlabelled pairs help when labels are scarce?
#
# That is the paper's thesis. These recorded runs keep one span of each labelled training recording, with its share
# of calls, down to 9 s in all. The teacher loses the same labels, and every run keeps its 10 s of validation audio.


# %%
def draw_trend(scores, parameter, **labels):
    """Draw each method's mean F1, with a dot for each seed, over a logarithmic axis."""
    _, ax = plt.subplots(figsize=(8, 3.8))
    style = {"x": parameter, "y": "f1", "hue": "method", "palette": get_palette(METHODS), "ax": ax}
    sns.lineplot(scores, hue_order=sort_methods(scores.method), errorbar=None, **style)
    sns.scatterplot(scores, s=14, legend=False, **style)
    ax.set(xscale="log", ylabel="Frame F1", **labels)
    ax.set_xticks(scores[parameter].unique(), scores[parameter].unique())
    ax.minorticks_off()
    return ax


# %%
title = "Recorded: real data (finch-pairs), noisy"
scarce_scores = results.load_scarce_label_scores()
ax = draw_trend(scarce_scores, "labelled_percent", xlabel="Labelled audio (%)", title=title)
no_labels = results.load_table1().read_table("table").query("method == 'earmark-no-labels' and condition == 'noisy'")
if len(no_labels):
    ax.axhline(no_labels.f1.mean(), color="0.3", linestyle="--", label="earmark-no-labels")
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# These are the gains over the DCRNN with the same labels.

# %%
pairs = [(method, "DCRNN") for method in ("DCCA", "b-DCCA", "fb-DCCA", "teacher-labels")]
results.compare_methods(scarce_scores, "f1", ["labelled_percent"], pairs).T

# %% [markdown]
# No DCCA row is reliably ahead of the DCRNN at any size, so these runs do not confirm the thesis for the paper's
# method. They do for the unlabelled pairs: with a quarter or half of the labels, `teacher-labels` gains 0.1 or more.
# `earmark-no-labels`, with none at all, does about as well as `earmark` with half of them.
#
# ## Does more unlabelled audio help?
#
# `finch-pairs` has 200 s of it, and the paper eight hours. Only the simulator can cover that range. Each encoder makes
# five passes over the audio, as in the authors' code, which takes 75 to 4,500 steps. `teacher-labels` takes 300 to
# 2,400 steps, and so does the DCRNN, which shows what the steps alone are worth.

# %%
labels = {"xlabel": "Unlabelled audio (minutes)", "title": "Recorded: simulated data, 8% vocal, wing flaps"}
audio_scores = results.load_unlabelled_audio_scores()
ax = draw_trend(audio_scores, "unlabelled_minutes", **labels)
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()
results.compare_methods(audio_scores, "f1", ["unlabelled_minutes"], pairs[2:]).T

# %% [markdown]
# Three seeds show no gain for DCCA or b-DCCA, and cannot exclude one: with two hours or more, one of the three loses
# the calls. fb-DCCA catches up with the DCRNN at eight hours. Only `teacher-labels` passes it.
#
# ## Behind the scores
#
# The rest of this notebook returns to `run_dir`, and takes its middle condition. Each curve runs through the
# thresholds, with the counts pooled over seeds. The dot is the score at the threshold that the validation audio chose:
# the one nearest to 0.5 whose F1 is within one standard error of the best.

# %%
conditions = counts.condition.unique()
condition = conditions[len(conditions) // 2]
condition_counts = counts[counts.condition == condition]
is_variant = condition_counts.method.str.startswith("earmark-") & ("earmark" in methods)
curves = results.aggregate_counts(condition_counts[~is_variant], ["method", "threshold"]).query("tp > 0")
pooled_scores = results.compute_frame_scores(condition_counts[~is_variant], ["method"])
_, ax = plt.subplots(figsize=(7, 4))
style = {"x": "recall", "y": "precision", "hue": "method", "palette": palette, "ax": ax}
sns.lineplot(curves, sort=False, estimator=None, linewidth=1, **style)
sns.scatterplot(pooled_scores, legend=False, **style)
ax.set(title=f"{caption}, {condition}", xlim=(0, 1), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision")
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# In the recorded runs, the three DCCA curves lie mostly under the DCRNN's, so no other threshold would put them ahead.
# Silence is so common that calling a few percent of it vocal already costs much of the precision. These are the
# confusions of the first four rows.

# %%
first_rows = pooled_scores[:4]
fig, axes = plt.subplots(1, len(first_rows), figsize=(1 + 2.2 * len(first_rows), 2.6), squeeze=False)
for ax, row in zip(axes[0], first_rows.itertuples(), strict=True):
    matrix = pd.DataFrame([[row.tn, row.fp], [row.fn, row.tp]], ["silent", "vocal"], ["silent", "vocal"])
    plots.draw_confusion_matrix(ax, matrix, title=row.method)
    ax.label_outer(remove_inner_ticks=True)
fig.suptitle(f"{caption}, {condition}")
plt.show()

# %% [markdown]
# The paper scores by segment, and a longer segment tolerates larger errors of timing: in the recorded runs, segments of
# 1 s lift the DCRNN from 0.65 to 0.79. Scoring by event requires each call's onset within a collar, and its offset
# within that collar or 20% of the call.

# %%
segments = results.sort_rows(runs.read_table("segments", "condition", "seed")).query("condition == @condition")
unit_scores = results.aggregate_counts(segments, ["method", "seed", "unit"])
table = unit_scores.pivot_table(index="method", columns="unit", values="f1", sort=False)
unit_names = {unit: f"{int(unit.split()[0]) * FRAME_S * 1000:.0f} ms" for unit in table if unit != "event"}
table = table.rename(columns=unit_names | {"event": f"event, {1000 * COLLAR_S:.0f} ms collar"})
print(f"Precision and recall by frame, and F1 by segment length: {runs.caption}, {condition}")
scores[scores.condition == condition].groupby("method", sort=False)[["precision", "recall"]].mean().join(table).round(2)

# %% [markdown]
# ### Fig. 5: one clip
#
# This is the most vocal test clip of the first fold, with every method's detections for one seed. A run stores no
# labels, so they and the spectrogram are drawn only if the audio is available.

# %% tags=["nbval-ignore-output"]
run_directory = next(path for path, run in runs.descriptions.items() if run["parameters"]["condition"] == condition)
test_blocks = results.load_test_blocks(runs.descriptions[run_directory], download=download)

# %%
clip_key = ["condition", "seed", "recording", "start_s"]
example = runs.read_run_table(run_directory, "example", "condition", "seed").iloc[0]
examples = runs.read_table("example", "condition", "seed")
examples = results.sort_rows(examples[(examples[clip_key] == example[clip_key]).all(axis=1)])
lanes = {method: rows.probability > rows.threshold for method, rows in examples.groupby("method", sort=False)}

# %%
fig, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 5))
if test_blocks:
    clips = [clip for block in test_blocks[0] if block.recording == example.recording for clip in block.split_clips()]
    clip = min(clips, key=lambda clip: abs(clip.start_s - example.start_s))
    figures.draw_spectrogram(top, 10 * clip.mic)
    lanes = {"labels": clip.vocal} | lanes
    bottom.axhline(0.5, color="0.3", linewidth=1)
figures.draw_lanes(bottom, lanes)
top.set(title=f"Fig. 5, microphone and detections: {caption}, {condition}")
plt.show()

# %% [markdown]
# ### The same counts from sed_eval
#
# The paper scores with sed_eval, so we score that run's stored events with it again, or a simulated run's if the
# audio is absent.

# %%
can_rescore = test_blocks and (run_directory / "events.csv").exists()
rescored_run = results.load_runs(run_directory) if can_rescore else results.load_study("sed-eval")
(description,) = rescored_run.descriptions.values()
reference_blocks = test_blocks if can_rescore else results.load_test_blocks(description, download=False)
detected_events = rescored_run.read_table("events")


# %%
def run_sed_eval(method):
    """Return sed_eval's metrics by segment and by event. Times are in frames, which keeps segment edges exact."""
    with warnings.catch_warnings(action="ignore"):  # its dependency warns about pkg_resources
        from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    by_segment = SegmentBasedMetrics(["call"], time_resolution=1.0)
    by_event = EventBasedMetrics(["call"], t_collar=COLLAR_S / FRAME_S, percentage_of_length=OFFSET_FRACTION)
    for reference, estimate, frame_count in results.list_event_pairs(reference_blocks, detected_events, method):
        by_segment.evaluate(reference, estimate, evaluated_length_seconds=frame_count)
        by_event.evaluate(reference, estimate)
    return {"1 frames": by_segment, "event": by_event}


# %% tags=["nbval-ignore-output"]
stored_counts = rescored_run.read_table("segments").groupby(["method", "unit"])[["tp", "fp", "fn"]].sum()
are_equal = [
    stored_counts.loc[method, unit].tolist() == [metrics.overall[key] for key in ("Ntp", "Nfp", "Nfn")]
    for method in stored_counts.index.unique("method")
    for unit, metrics in run_sed_eval(method).items()
]
print(f"{sum(are_equal)} of {len(are_equal)} sets of counts, by frame and by event, agree: {rescored_run.caption}")
