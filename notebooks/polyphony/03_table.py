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
# Every figure here is computed from the predictions that [02_train](02_train.ipynb) stored.
#
# **Reads** the runs under `run_dir`; by default the recorded ones, on mixtures of real ESC-10 sounds (Piczak,
# CC BY 3.0). **Writes** nothing. **Next:** [04_errors](04_errors.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures, scoring
from earmark_studies.polyphony.methods import get_palette
from earmark_studies.polyphony.results import PUBLISHED, load_results
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), run_dir=str)
plots.use_style()
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
first_run = results.predictions[0]

# %% [markdown]
# ## The table
#
# `map` is the tagging mean average precision. `implicit` and `explicit` are balanced accuracies of the count, for which
# chance is 1/6. `mae` is the mean absolute error of the explicit count, or of the implicit one where there is no other.
#
# The published figures are for USM, which has 26 classes. Tagging among fewer classes is easier, so compare the order
# of the rows, and not the size of the figures.

# %%
print(f"Table 1: {results.runs.caption}; {len(first_run.tags):,} test mixtures of {first_run.tags.shape[1]} classes")
for run in results.predictions:
    if run.is_scored_after_suppression:
        print(f"{run.method}, seed {run.seed}: scored after suppression; a new run is scored before it (see 05_boxes)")
results.format_table1()

# %% [markdown]
# The methods differ in cost. `parameters` are the trainable ones and `examples` the mixtures drawn in training, both
# for one network. `training_s` is the mean wall-clock time of a run, with its features, its evaluation and both tasks.
# It depends on the machine and its load, and a frozen network's later seeds reuse cached embeddings. NaN means that the
# runs did not record it.

# %%
results.summarize_costs()

# %% [markdown]
# `earmark` draws about six times as many examples as the others. In this recorded run, whatever `run_dir` is, the best
# of them takes `earmark`'s steps and batch size for each of its two tasks: [02_train](02_train.ipynb) with
# `schedule = "earmark"`.

# %%
long_results = load_results(get_recorded_directory("studies/equal-examples-counting"))
print(long_results.runs.caption)
long_results.compute_scores().round(2).join(long_results.summarize_costs()[["examples", "training_s"]], on="method")

# %% [markdown]
# The Humans row needs listeners: see [06_listening_test](06_listening_test.ipynb). Machine rows that were not run:

# %%
for method, row in results.list_missing_runs().iterrows():
    print(f"{method}: not run, as {row.reason}. To fill the row:\n  {row.command}")

# %% [markdown]
# ## How sure are these figures?
#
# These are 95% bootstrap intervals over the test mixtures. They are a lower limit of the uncertainty: the mixtures
# share a small set of stems, and another training seed would move the figures too.

# %%
rows = []
for run in results.predictions:
    intervals = {"map": scoring.compute_map_interval(run.active, run.tags)}
    for task in run.tasks:
        answers = run.get_answers(task)
        intervals[f"{task}_accuracy"] = scoring.compute_accuracy_interval(answers.truth, answers.estimate)
    for score, (low, high) in intervals.items():
        rows.append((run.method, run.seed, score, low, high, f"{low:.2f} to {high:.2f}"))
bounds = pd.DataFrame(rows, columns=["method", "seed", "score", "low", "high", "interval"])
bounds.pivot(index=["method", "seed"], columns="score", values="interval").loc[results.methods].fillna("")

# %%
chance_levels = {"map": first_run.active.to_numpy().mean(), "implicit_accuracy": 1 / 6, "explicit_accuracy": 1 / 6}
published = PUBLISHED.reindex(results.methods)
fig, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True)
for ax, (score, chance_level) in zip(axes, chance_levels.items(), strict=True):
    ends = bounds[bounds.score == score].melt("method", ["low", "high"])
    style = {"order": results.methods, "palette": get_palette(ends.method) or None, "errorbar": ("pi", 100)}
    sns.pointplot(ends, x="value", y="method", hue="method", ax=ax, **style)
    ax.scatter(published[score], range(len(published)), marker="x", color="black", zorder=3)
    ax.axvline(chance_level, color="0.6", linestyle=":")
    ax.set(xlabel=score.replace("_", " ").replace("map", "tagging mAP"), ylabel="")
fig.suptitle(f"Dots: {results.runs.caption}. Crosses: published, on USM. Dotted: our chance level")
plt.show()
print(f"Scoring every class by its frequency gives a mAP of {chance_levels['map']:.2f}")

# %% [markdown]
# ## The threshold of the implicit count
#
# In Table 1, the YOLOs and `earmark` count with a threshold chosen on the validation mixtures, and the other networks
# with the paper's 0.5. The first two columns below each apply one of those rules to every method, as means over seeds.
# NaN means that one of a method's runs stores no validation threshold.
#
# The paper also chooses for each class the threshold with the best F1 **on the test set** (Sec. 6), and calls the
# accuracy an upper bound. It is not a result, as it uses the test labels. Nor is it a bound: these thresholds are the
# best for tagging, and they can count worse than either of the others.

# %%
accuracies = results.compute_threshold_accuracies()
accuracies.loc["EffNetIN, published (USM)"] = {"fixed": 0.19, "test_f1": 0.27}
headings = {"fixed": "at 0.5", "validation": "validation threshold", "test_f1": "test-set F1 thresholds"}
accuracies.rename(columns=headings).astype(float).round(2)

# %% [markdown]
# ## Confusions
#
# The paper's Fig. 8 shows EffNetIN's explicit count. Here is each method's explicit count, where it has one.

# %%
runs = [results.get_first_run(method) for method in results.methods]
runs = [run for run in runs if "explicit" in run.tasks] or runs
panels = {f"{run.method}, {run.tasks[-1]}": run.get_answers(run.tasks[-1]) for run in runs}
figures.draw_confusions(panels, title=f"Fig. 8: {results.runs.caption}")

# %% [markdown]
# The diagonal holds the correct counts. [04_errors](04_errors.ipynb) asks what the rest has in common.
