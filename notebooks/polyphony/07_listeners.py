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
# # How listeners count
#
# This is the paper's Sec. 4.5, for answers from [06_listening_test](06_listening_test.ipynb), with the code that
# [04_errors](04_errors.ipynb) uses for the machines. The paper's own answers are not public, and none come with
# earmark. **Without `answers_dir`, a simulated responder answers, and the figures say nothing about people.**
#
# **Reads** the answers under `answers_dir` and the runs under `run_dir`. **Writes** nothing.
# **Next:** [08_beyond](08_beyond.ipynb).

# %% tags=["parameters"]
answers_dir = ""  # a directory of answers, such as "../../answers", or one downloaded file; empty: simulate
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
method = ""  # the machine of Fig. 8; empty: EffNetIN if it was run, or else the first that was
characters = {}  # changes to the table of sound categories, such as {"chainsaw": "harmonic"}
seed = 0  # of the simulated responder

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import display

from earmark.polyphony.assignment import VIEWS
from earmark_studies import plots
from earmark_studies.parameters import SEEDS, check_parameters
from earmark_studies.polyphony import errors, figures
from earmark_studies.polyphony.errors import build_category_table
from earmark_studies.polyphony.listening import analysis
from earmark_studies.polyphony.listening.answers import AGE_CHOICES, Study, read_records
from earmark_studies.polyphony.methods import METHODS
from earmark_studies.polyphony.results import PUBLISHED, load_results
from earmark_studies.runs import get_recorded_directory

# %%
check_parameters(globals(), answers_dir=str, run_dir=str, method=["", *METHODS], characters=dict, seed=SEEDS)
plots.use_style()
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
run = results.get_first_run(method or ("EffNetIN" if "EffNetIN" in results.methods else results.methods[0]))

# %% [markdown]
# ## The answers
#
# The simulated responder takes the paper's design on the runs' test mixtures. Its rule: it detects each class of an
# item with probability 0.8 and answers with how many it detected, or 1 if none. It is certain with probability one over
# that answer. Its age group and training time are random. So it under-counts, more so at a high polyphony, and any
# effect of age, training, view or kind of sound is chance.

# %%
if answers_dir:
    listeners = analysis.Listeners(read_records(answers_dir))
else:
    study = Study(results.runs.get_shared_parameter("dataset"), seed=seed)
    listeners = analysis.simulate_listeners(study, run, lambda record, view, label: 0.8)
records = listeners.records
answers = listeners.answers
title = listeners.caption
print(f"{title}: {len(answers)} answers to {answers['item'].nunique()} items")
print(f"{sum(record.finished for record in records)} of {len(records)} records are finished")

# %% [markdown]
# The design: how many answers each view has at each true polyphony.

# %%
pd.crosstab(answers["view"], answers.truth).reindex(VIEWS, fill_value=0)

# %% [markdown]
# ## Certain and uncertain answers (Fig. 4)
#
# The signed error is $\epsilon_p = \hat y_p - y_p$, so a mean below zero is under-counting.

# %%
panels = {"All": answers, "Certain": answers[answers.certain], "Uncertain": answers[~answers.certain]}
figures.draw_confusions(panels, title=f"Fig. 4: {title}")
summaries = {name: errors.summarize_answers(panel) for name, panel in panels.items() if len(panel)}
summaries["All (published, USM)"] = errors.PUBLISHED_SUMMARY
pd.DataFrame(summaries).loc[summaries["All"].index].fillna("")

# %% [markdown]
# ## Age, training and view
#
# Each point is a participant who finished. Where the answers cannot support a statistic, its `note` says why.

# %%
participants = listeners.summarize_participants()
by_view = listeners.compute_view_accuracy()
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, width_ratios=(3, 2, 2))
sns.stripplot(participants, x="age_group", y="accuracy", order=AGE_CHOICES, jitter=False, alpha=0.5, ax=left)
sns.scatterplot(participants, x="training_min", y="accuracy", alpha=0.5, ax=middle)
right.plot(VIEWS, by_view.T.to_numpy(), color="C0", marker="o", alpha=0.2)
right.plot(VIEWS, by_view.mean(), color="black", marker="o")
left.set(xlabel="Age group (years)", ylabel="Accuracy", ylim=(-0.05, 1.05))
left.tick_params(axis="x", rotation=25)
middle.set(xlabel="Training time (min)")
right.set(xlabel="View (black: the mean)")
fig.suptitle(f"Accuracy by participant: {title}")
plt.show()

# %% [markdown]
# Pearson's r of a participant's balanced accuracy with the rank of their age group, and with their training time:

# %%
published = {"r (published, USM)": pd.Series(analysis.PUBLISHED_BACKGROUND)}
listeners.compute_background_correlations().assign(**published).round(3)

# %% [markdown]
# The one-way ANOVA has each participant's accuracy in each view. As in the paper, it treats the three
# as independent, and the views come in a fixed order, so practice and fatigue count as effects of the view.

# %%
tests = {listeners.name: listeners.compute_view_anova(), "Published (USM)": analysis.PUBLISHED_VIEWS}
pd.DataFrame.from_dict(tests, orient="index").round(2)

# %% [markdown]
# ## By file and by class (Eqs. 4 and 5)
#
# The file error (Eq. 4) is the mean of $|\hat y_p - y_p|$ over a file's answers. Does it grow with the polyphony, or
# with the number of classes of one kind? The kinds are those of [04_errors](04_errors.ipynb), partly model-labelled.

# %%
active = listeners.active
category = build_category_table(records[0].classes, characters).category
correlations = errors.compute_error_correlations(answers, active, category)
correlations.assign(**{"r (published, USM)": pd.Series(errors.PUBLISHED_CORRELATIONS)}).round(3)

# %% [markdown]
# The class error (Eq. 5) adds up the errors of the files that hold a class, and divides by the number of classes. That
# grows with how often a class occurs, so we also give the mean over those files. The ANOVA asks whether sparse
# (harmonic and transient) classes differ from noisy ones.

# %%
if active is None:
    print("Skipped: these items have no class labels.")
else:
    per_class = errors.compute_class_errors(answers, active).query("files > 0")
    measures = {"Class error, Eq. 5 as printed": per_class.eq5, "Mean error of the files with it": per_class["mean"]}
    figures.draw_class_bars(measures, category, title=f"Fig. 5: {title}")
    tests = {name: errors.compare_sparse_with_noisy(values, category) for name, values in measures.items()}
    tests["Eq. 5 (published, USM)"] = {"F": 1.06, "p": 0.31, "df": "1, 24", "note": ""}
    display(pd.DataFrame.from_dict(tests, orient="index").round(2))

# %% [markdown]
# ## Beside a machine (Fig. 8)
#
# The machine is scored on the presented items, each weighted by its number of presentations.

# %%
if run.method in [covering.method for covering in listeners.find_covering_runs(results)]:
    task = run.tasks[-1]  # explicit, where the method has it
    panels = {listeners.name: answers, f"{run.method}, {task}": listeners.get_machine_answers(run, task)}
    figures.draw_confusions(panels, title=f"Fig. 8: {title}\nMachine: {results.runs.caption}")
    display(pd.DataFrame({name: errors.summarize_answers(panel) for name, panel in panels.items()}))
else:
    print(f"Skipped: the run of {run.method} does not cover these items. It needs one on the same dataset.")

# %% [markdown]
# ## The Humans row of Table 1
#
# Balanced accuracy, with every machine that covers the same items. The paper lists its listeners under the implicit
# count, as most said that they named the sounds first and then counted them.

# %%
if listeners.simulated:
    print("No Humans row: these answers are simulated.")
else:
    measured = listeners.format_table1(results)
    published = PUBLISHED.rename(columns=lambda name: name.removesuffix("_accuracy")).reindex_like(measured)
    table = pd.concat({"ours, on the presented items": measured, "published (USM)": published}, axis=1)
    print(title)
    display(table.round(2).astype(object).fillna(""))
