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
# # Why counting fails
#
# The paper studies its listeners' errors (Sec. 4.5). Here a machine's answers go through the same analyses, and a few
# more. The last table checks each finding of the paper's Sec. 6.
#
# **Reads** the runs under `run_dir`; by default the recorded ones, on mixtures of real ESC-10 sounds (Piczak,
# CC BY 3.0). **Writes** nothing. **Next:** [05_boxes](05_boxes.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
method = ""  # empty: EffNetIN if it was run, or else the first that was
characters = {}  # changes to the table of sound categories below, such as {"chainsaw": "harmonic"}
download = False  # fetch the stems for the figure of the worst mixtures, if they are missing

# %%
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from scipy import stats
from sklearn.metrics import average_precision_score

from earmark import datasets
from earmark.polyphony import count
from earmark.polyphony.counting import COLUMNS, name_classes
from earmark_studies import plots
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import errors, figures, scoring
from earmark_studies.polyphony.errors import build_category_table
from earmark_studies.polyphony.methods import METHODS, get_palette
from earmark_studies.polyphony.results import PUBLISHED, load_results
from earmark_studies.polyphony.scoring import apply_calibration, compute_log_loss, compute_reliability, recover_logits
from earmark_studies.runs import get_recorded_directory

# %%
check_parameters(globals(), run_dir=str, method=str, characters=dict, download=bool)
plots.use_style()
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
run = results.get_first_run(method or ("EffNetIN" if "EffNetIN" in results.methods else results.methods[0]))
answers = {task: run.get_answers(task) for task in run.tasks}
main_task = run.tasks[-1]  # explicit, where the method has it
title = f"{run.method} (seed {run.seed}), {results.runs.caption}"
print(title)

# %% [markdown]
# ## Explicit against implicit
#
# The signed error is $\epsilon_p = \hat y_p - y_p$. An implicit count can be 0 or over 6; both are scored as wrong.

# %%
figures.draw_confusions(answers, title=title)
summaries = {task: errors.summarize_answers(table) for task, table in answers.items()}
summaries["listeners (published, USM)"] = errors.PUBLISHED_SUMMARY
pd.DataFrame(summaries).loc[summaries[main_task].index].fillna("")

# %% [markdown]
# A mean error below zero is under-counting, as the paper's listeners did.
#
# ## By file and by class
#
# The file error (Eq. 4) is the mean of $|\hat y_p - y_p|$ over a file's answers; a machine gives one. The class error
# (Eq. 5) adds up the errors of the files that hold a class, and divides by the number of classes. That grows with how
# often a class occurs, so we also give the mean over those files.
#
# The paper sorts its classes into harmonic, transient and noisy. Where its text does not say, our choice is
# model-labelled. Change it with `characters`.

# %%
category_table = build_category_table(run.tags.columns, characters)
category = category_table.category
per_class = errors.compute_class_errors(answers[main_task], run.active)
category_table.join(per_class).round(2)

# %%
measures = {"Class error, Eq. 5 as printed": per_class.eq5, "Mean error of the files with the class": per_class["mean"]}
figures.draw_class_bars(measures, category, title=f"Fig. 5, {main_task} count: {title}")

# %% [markdown]
# Does a file's error grow with its polyphony, or with the number of classes of one kind? These are Pearson's r.

# %%
correlations = errors.compute_error_correlations(answers[main_task], run.active, category)
correlations.assign(**{"listeners' r (published, USM)": pd.Series(errors.PUBLISHED_CORRELATIONS)}).round(3)

# %% [markdown]
# Are sparse (harmonic and transient) classes easier than noisy ones? This is a one-way ANOVA of the class errors.

# %%
tests = {name: errors.compare_sparse_with_noisy(values, category) for name, values in measures.items()}
tests["Listeners, Eq. 5 (published, USM)"] = {"F": 1.06, "p": 0.31, "df": "1, 24", "note": ""}
pd.DataFrame.from_dict(tests, orient="index").round(2)

# %% [markdown]
# ## Beyond the paper
#
# **Quiet sounds.** We know each stem's power in its mixture. A class is *missed* if it is there and its tag score does
# not pass the threshold.

# %%
scores = run.tags.stack().rename("score").rename_axis(["item", "label"])
stem_scores = run.stems.join(scores, on=["item", "label"]).join(category, on="label")
stem_scores["missed"] = 100 * (stem_scores.score <= run.threshold)
stem_scores["level"] = 5 * (stem_scores.level_db.clip(-25) / 5).round()
style = {"palette": figures.CATEGORY_COLOURS, "marker": "o", "errorbar": ("se", 1.96)}
ax = sns.lineplot(stem_scores, x="level", y="missed", hue="category", **style)
ax.set(xlabel="Stem's power relative to the mixture (dB; the lowest bin is open)", ylabel="Missed (%)", title=title)
stem_scores.groupby("foreground").missed.mean().round().rename("missed (%)").to_frame()

# %% [markdown]
# **The threshold.** Every missed class lowers the implicit count, and a lower threshold trades misses for false alarms.
# This sweep is on the test set, so it must not be used to choose a threshold.

# %%
truth = answers["implicit"].truth
thresholds = np.arange(1, 100) / 100
sweep = pd.DataFrame({threshold: scoring.count_implicitly(run.tags, threshold) for threshold in thresholds})
means = sweep.groupby(truth).mean().stack().rename("count").rename_axis(["polyphony", "threshold"]).reset_index()
accuracies = sweep.apply(lambda counts: scoring.compute_balanced_accuracy(truth, counts))

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2))
sns.lineplot(means, x="threshold", y="count", hue="polyphony", palette="viridis", legend="full", ax=left)
sns.lineplot(accuracies, color=get_palette([run.method])[run.method], ax=right)
for ax, label in ((left, "Mean implicit count"), (right, "Implicit accuracy")):
    ax.axvline(run.threshold, color="0.6", linestyle=":")
    ax.set(xlabel="Threshold (dotted: the one used)", ylabel=label)
sns.move_legend(left, "upper left", bbox_to_anchor=(1, 1))
fig.suptitle(title)
plt.show()

# %% [markdown]
# **The worst mixtures** of three different polyphonies, stem by stem. The figure needs the stems' audio.

# %%
worst = answers[main_task].eval("error = abs(estimate - truth)").sort_values("error", ascending=False, kind="stable")
worst = worst.drop_duplicates("truth")[:3]
worst_stems = worst.merge(stem_scores, on="item").set_index(["item", "truth", "estimate", "label"])
worst_stems[["stem", "foreground", "level_db", "score"]].round(2)

# %% tags=["nbval-ignore-output"]
if mixtures := results.load_test_mixtures(download=download):
    fig, axes = plt.subplots(len(worst), 1 + worst.truth.max(), figsize=(12, 5), squeeze=False)
    for row, answer in zip(axes, worst.itertuples(), strict=True):
        figures.draw_stems(row, mixtures[answer.item], title=f"Item {answer.item}: counted {answer.estimate}")
    fig.suptitle(title)

# %% [markdown]
# ## How many stems can be heard at all?
#
# A stem that is masked everywhere cannot be counted. We divide each test mixture into 1,600 cells of 4 mel bands by
# 100 ms, and compare each stem's level with that of all the others. A stem is *audible* if it exceeds them by a margin
# in enough cells. The runs of [08_beyond](08_beyond.ipynb) store these levels.
#
# Take an ideal counter that finds every audible stem, never takes one sound for two, and knows nothing of the rest. Its
# accuracy is the *ceiling*, if it maps the number of audible stems to a polyphony in the best way. That depends on the
# criterion, so it is a reference and not a bound. It is a model of masking, and no person has listened.

# %%
measured_runs = [seed_run for seed_run in results.predictions if "audibility" in seed_run.tables]
if measured_runs:
    ceilings = errors.compute_ceilings(measured_runs[0].stems, measured_runs[0].tables["audibility"])
    figures.draw_ceilings(ceilings, results.compute_scores(), title=results.runs.caption)
    print(ceilings.query("margin_db in [0, 6]").round(2).to_string(index=False))
else:
    print("Skipped: none of these runs has audibility.csv.")

# %% [markdown]
# The criterion of 0 dB in 16 cells asks that a stem be the louder part of 1% of the spectrogram. If masking is what
# limits a counter, it should find the stems that pass this test and miss the others, and count better where all pass.

# %%
if measured_runs:
    print(f"{measured_runs[0].method} (seed {measured_runs[0].seed}), {results.runs.caption}")
    print(errors.compare_by_audibility(measured_runs[0]).round(2).to_string())

# %% [markdown]
# In the recorded runs, the counter tags most stems that pass and few that do not, so the criterion describes it. But
# masking explains only part of the errors: the ceiling at that criterion lies well above every measured accuracy, and
# the count is hardly lower where a stem is masked. The other errors are on sounds that are audible. So judge Table 1
# against that ceiling, and not against 1.
#
# ## The findings of Sec. 6
#
# Each finding is an order of scores. Both sides of every comparison are means over all the seeds of the paper's methods
# here. The evidence shows how close it is: [03_table](03_table.ipynb) gives the intervals, and an order inside them may
# reverse with other seeds.

# %%
paper_methods = [name for name, row in METHODS.items() if row.published]
mean_scores = results.compute_scores().groupby("method").mean().reindex(paper_methods)
tagging = mean_scores["map"]
implicit = mean_scores.implicit_accuracy
explicit = mean_scores.explicit_accuracy
test_f1 = results.compute_threshold_accuracies().test_f1.reindex(paper_methods)


# %%
def average_over_seeds(method, compute_score):
    return pd.Series([compute_score(seed_run) for seed_run in results.get_runs(method)], dtype=float).mean()


def compute_off_by_one_fraction(run):
    distances = run.get_answers("explicit").eval("abs(estimate - truth)")
    return (distances[distances > 0] == 1).mean()


def compute_category_precision(run, kind):
    precisions = pd.Series(average_precision_score(run.active, run.tags, average=None), run.tags.columns)
    return precisions[category == kind].mean()


# %%
off_by_one = average_over_seeds("EffNetIN", compute_off_by_one_fraction)
precisions = [
    average_over_seeds("YoloTF", partial(compute_category_precision, kind=kind))
    for kind in ("transient", "harmonic", "noisy")
]


# %%
def check_descending(*values):
    if np.isnan(values).any():
        return "cannot be tested here", "it needs a method or a kind of class that these runs lack"
    verdict = "holds here" if (np.diff(values) < 0).all() else "does not hold here"
    qualifier = ", a near tie" if np.abs(np.diff(values)).min() < 0.03 else ""
    return verdict, " against ".join(f"{value:.3f}" for value in values) + qualifier


# %%
findings = {
    "The best explicit count beats the best implicit one": check_descending(explicit.max(), implicit.max()),
    "EffNetIN has the best explicit count": check_descending(explicit["EffNetIN"], explicit.drop("EffNetIN").max()),
    "EffNetIN tags best": check_descending(tagging["EffNetIN"], tagging.drop("EffNetIN").max()),
    "YoloTF has the best implicit count": check_descending(implicit["YoloTF"], implicit.drop("YoloTF").max()),
    "Most of EffNetIN's errors are off by one": check_descending(off_by_one, 0.5),
    "Test-set thresholds raise its implicit count": check_descending(test_f1["EffNetIN"], implicit["EffNetIN"]),
    "Even so, its explicit count is better": check_descending(explicit["EffNetIN"], test_f1["EffNetIN"]),
    "ImageNet weights help counting": check_descending(explicit["EffNetIN"], explicit["EffNet"]),
    "ImageNet weights help tagging": check_descending(tagging["EffNetIN"], tagging["EffNet"]),
    "EffNetIN counts better than the frozen PANN": check_descending(explicit["EffNetIN"], explicit["PANN"]),
}

# %%
cnns = ["VGG", "EffNet", "EffNetIN"]
yolos = ["YoloTF", "YoloT"]
needs_listeners = ("cannot be tested here", "it needs listeners' answers on the same items")
findings |= {
    "Every CNN tags better than either YOLO": check_descending(tagging[cnns].min(), tagging[yolos].max()),
    "YoloTF tags better than YoloT": check_descending(*tagging[yolos]),
    "YoloTF counts better than YoloT": check_descending(*implicit[yolos]),
    "YoloTF finds transient, then harmonic, then noisy classes best": check_descending(*precisions),
    "EffNetIN counts better than listeners": needs_listeners,
    "It tells high polyphonies apart, where listeners stop at three": needs_listeners,
    "Listeners count familiar sounds best": needs_listeners,
}
if any(seed_run.is_scored_after_suppression for seed_run in results.predictions):
    for finding, (verdict, evidence) in findings.items():
        if "yolo" in finding.lower() and "hold" in verdict:
            findings[finding] = "uncertain", f"{evidence}, scored after suppression (see 05_boxes)"
print(results.runs.caption)
pd.DataFrame.from_dict(findings, orient="index", columns=["verdict", "evidence"])

# %% [markdown]
# ## The `earmark` counter
#
# From here on, the notebook reads the recorded runs on real sounds, whatever its parameters. EffNetIN is the best of
# the paper's counters. `examples` are the mixtures drawn in training; on `esc10`, one EffNetIN draws as many as ours.
#
# Table 1 and `count` take the most probable count, the *mode*, as the paper does (Eq. 1). The *median* of the six
# probabilities is off by less on average, but on unseen classes it is exactly right less often.


# %%
def score_probabilities(truth, probabilities):
    scores = {"log loss": compute_log_loss(truth, probabilities)}
    for rule, select_count in {"mode": scoring.count_explicitly, "median": scoring.count_by_median}.items():
        estimate = select_count(np.asarray(probabilities))
        scores[f"accuracy, {rule}"] = scoring.compute_balanced_accuracy(truth, estimate)
        scores[f"error, {rule}"] = np.abs(estimate - truth).mean()
    return scores


def get_truth(run):
    return run.get_answers("explicit").truth


# %%
recorded = {name: load_results(get_recorded_directory(f"polyphony/{name}")) for name in ("esc10", "esc50")}
long_results = load_results(get_recorded_directory("studies/equal-examples-counting"))
rows = [
    {"dataset": name, "method": run.method, "examples": run.tables["network"].mixtures_seen[0]}
    | {"mAP": run.compute_scores()["map"][0]}
    | score_probabilities(get_truth(run), run.tables["explicit"])
    for name, dataset_results in [*recorded.items(), ("esc10", long_results)]
    for run in dataset_results.get_runs("EffNetIN") + dataset_results.get_runs("earmark")
]
groups = pd.DataFrame(rows).groupby(["dataset", "method", "examples"])
print("Real data, standard budget")
groups.mean().round(3).assign(seeds=groups.size())

# %% [markdown]
# ## Can the probabilities be trusted?
#
# A user's sounds are mostly of classes that the counter was not trained on. `esc50-unseen` tests that: 30 classes of
# ESC-50 train, ten others calibrate, and the last ten test. The shipped counter is the `esc50` run above, with the
# scale and the slope of this run in place of its own. Here are both runs before and after that calibration.

# %%
unseen_run = load_results(get_recorded_directory("studies/unseen-classes")).get_first_run("earmark")
seen_run = recorded["esc50"].get_first_run("earmark")
shipped_calibration = unseen_run.tables["validation"].loc[0, ["scale", "tilt"]]
predictions = {}
for test_name, test_run in {"seen classes": seen_run, "unseen classes": unseen_run}.items():
    logits = recover_logits(test_run.tables["explicit"], *test_run.tables["validation"].loc[0, ["scale", "tilt"]])
    for version, numbers in {"uncalibrated": (1, 0), "as shipped": shipped_calibration}.items():
        predictions[test_name, version] = get_truth(test_run), apply_calibration(logits, *numbers)
print("Scale {:.2f} and slope {:.2f}. A uniform guess has a log loss of 1.79".format(*shipped_calibration))
pd.DataFrame({key: score_probabilities(*pair) for key, pair in predictions.items()}).T.round(3)

# %%
curves = pd.concat({key: compute_reliability(*pair) for key, pair in predictions.items()})
curves = curves.rename_axis(["test", "version", "bin"]).reset_index().query("size >= 20")
fig, axes = plt.subplots(1, 2, figsize=(8, 4), sharey=True)
for ax, (test_name, rows) in zip(axes, curves.groupby("test"), strict=True):
    ax.axline((0, 0), slope=1, color="0.7", linestyle=":")
    sns.lineplot(rows, x="probability", y="frequency", hue="version", palette=["C1", "black"], marker="o", ax=ax)
    ax.set(
        title=test_name, xlabel="Probability given to a count", ylabel="How often it is true", xlim=(0, 1), ylim=(0, 1)
    )
fig.suptitle("Reliability: real data (ESC-50), standard budget")
plt.show()

# %% [markdown]
# On the dotted line, a probability means what it says; below it, the counter is overconfident. Bins of fewer than 20
# probabilities are left out.
#
# ## Are the names right?
#
# `count` names the most probable classes over the threshold, and never more than its count. Precision is the fraction
# of those names that are in the mixture, and recall the fraction of its classes that are named.


# %%
def list_names(run, probabilities, threshold):
    return pd.Series(name_classes(run.tags, scoring.count_explicitly(probabilities), threshold))


def score_names(run, probabilities):
    names = list_names(run, probabilities, run.threshold).explode().dropna()
    is_present = np.array([run.active.at[item, label] for item, label in names.items()])
    return {"threshold": run.threshold, "precision": is_present.mean(), "recall": is_present.sum() / len(run.stems)}


esc10_run = recorded["esc10"].get_first_run("earmark")
shipped = {
    "esc50": (seen_run, predictions["seen classes", "as shipped"][1]),
    "esc10": (esc10_run, esc10_run.tables["explicit"]),
}
pd.DataFrame({weights: score_names(*pair) for weights, pair in shipped.items()}).T.round(2)

# %% [markdown]
# For a sound outside its classes, every name is wrong. This is what the 30-class run says about single sounds of the
# ten test classes, at the shipped counter's threshold.

# %%
names = list_names(unseen_run, predictions["unseen classes", "as shipped"][1], seen_run.threshold)
single_stems = unseen_run.stems.drop_duplicates("item", keep=False)
first_names = single_stems.assign(name=single_stems.item.map(names.str[0])).groupby("label").name
print(f"{first_names.count().sum() / len(single_stems):.0%} of these sounds get a name")
commonest = first_names.agg(lambda group: ", ".join(group.value_counts().sort_index().nlargest(2).index))
pd.DataFrame({"named": (first_names.count() / first_names.size()).round(2), "commonest names": commonest})

# %% [markdown]
# ## On the paper's own stimuli
#
# These are 30 clips of the paper's listening test, from other recordings and partly of other classes. Nothing was
# chosen on them. The interval is Wilson's. The cell needs the stimuli.

# %% tags=["nbval-ignore-output"]
if prepare_dataset("usm-stimuli", download=False):
    paths = datasets.fetch("usm-stimuli")
    truth = np.array([int(path.parent.name) for path in paths])
    table = pd.concat([count(path)[:1] for path in paths])
    correct_count = int((table.polyphony == truth).sum())
    low, high = stats.binomtest(correct_count, len(paths)).proportion_ci(method="wilson")
    print(f"earmark, shipped: {correct_count} of {len(paths)} right (accuracy {low:.2f} to {high:.2f})")
    print(pd.Series(score_probabilities(truth, table[COLUMNS])).round(2).to_string())
    print(f"Mean signed error {(table.polyphony - truth).mean():+.2f}")
    print(f"The paper's listeners (published, on all its stimuli): {PUBLISHED.implicit_accuracy['Humans']}")
