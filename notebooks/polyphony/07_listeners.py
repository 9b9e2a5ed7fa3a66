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
# The paper's listeners counted too few sounds, and seemed to find noisy ones the hardest (Sec. 4.5). **The correlations
# behind the second finding can come from the number of sounds alone.** A partial correlation tells the two apart.
#
# The paper's answers, on its dataset USM, are not public; [06_listening_test](06_listening_test.ipynb) collects new
# ones. **Without `answers_dir` a simulated responder answers, and the figures say nothing about people.**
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
from earmark.training import SEEDS
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import errors, figures, tables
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
# The responder detects each class of a clip with probability 0.8, and answers how many it detected, at least 1. Age,
# training, picture and kind of sound play no part, so we know what each test should find.

# %%
if answers_dir:
    listeners = analysis.Listeners(read_records(answers_dir))
else:
    study = Study(results.runs.get_shared_parameter("dataset"), seed=seed)
    listeners = analysis.simulate_listeners(study, run, lambda record, view, label: 0.8)
answers = listeners.answers
title = listeners.format_caption()
print(f"{title}: {len(answers)} answers to {answers['item'].nunique()} items")

# %% [markdown]
# ## Too many or too few? (Fig. 4)
#
# The error is the estimate minus the true count, or *polyphony*: $\epsilon_p = \hat y_p - y_p$. The responder is
# certain with probability $1 / \hat y_p$.

# %%
panels = {"All": answers, "Certain": answers[answers.certain], "Uncertain": answers[~answers.certain]}
figures.draw_confusions(panels, title=f"Fig. 4: {title}")
summaries = {name: errors.summarize_answers(panel) for name, panel in panels.items() if len(panel)}
summaries["All (published, USM)"] = errors.PUBLISHED_SUMMARY
pd.DataFrame(summaries).loc[["answers", *errors.PUBLISHED_SUMMARY]].fillna("")

# %% [markdown]
# Cells left of the outlined ones, and a mean error below zero, are under-counting. The *plurality* is the most frequent
# answer. The table's accuracy is the mean over the polyphonies, whereas the histograms count answers, and many of the
# certain ones are at polyphony 1.
#
# ## Do age, training or a picture help?
#
# A clip's *view* is the picture shown with it: none, the waveform or the mel spectrogram.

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
fig.suptitle(f"Accuracy by participant: {listeners.format_caption(finished_only=True)}")
plt.show()

# %% [markdown]
# Pearson's $r$ tests the first two panels, and the paper's one-way ANOVA the third. It treats a person's three scores
# as independent, and the views come in a fixed order, so fatigue counts as an effect of the view.

# %%
published = {"r (published, USM)": pd.Series(analysis.PUBLISHED_BACKGROUND)}
display(tables.format_tests(listeners.compute_background_correlations()).assign(**published))
tests = {listeners.name: listeners.compute_view_anova(), "Published (USM)": analysis.PUBLISHED_VIEWS}
tables.format_tests(pd.DataFrame.from_dict(tests, orient="index"))

# %% [markdown]
# ## Which sounds are hard to count? (Eq. 4)
#
# A clip's *file error* is its mean $|\epsilon_p|$. The paper correlates it with the clip's number of harmonic,
# transient and noisy classes. Our categories, from [04_errors](04_errors.ipynb), are partly model-labelled.

# %%
category = errors.build_category_table(listeners.records[0].classes, characters).category
correlations = errors.compute_error_correlations(answers, listeners.active, category)
tables.format_tests(correlations).assign(**{"r (published, USM)": pd.Series(errors.PUBLISHED_CORRELATIONS)})

# %% [markdown]
# The responder treats all sounds alike, yet every category correlates with its error: a clip with more noisy
# classes tends to have more classes altogether. It does not show the published lead of noisy over transient classes.

# %%
files = listeners.summarize_files(category)
if "noisy classes" in files:
    _, ax = plt.subplots(figsize=(8, 3.8))
    for polyphony, clips in files.groupby(files.truth.astype(int)):
        x = clips["noisy classes"] + 0.04 * (polyphony - 3.5)  # the offset keeps the polyphonies apart
        sns.regplot(x=x, y=clips.error, ci=None, color=plt.cm.viridis(polyphony / 6.5), label=polyphony, ax=ax)
    sns.regplot(files, x="noisy classes", y="error", ci=None, scatter=False, color="k", line_kws={"ls": "--"}, ax=ax)
    ax.set(xlabel="Noisy classes in the clip", ylabel="File error", xticks=files["noisy classes"].unique())
    ax.set(title=f"A point for each clip: {title}")
    ax.legend(title="Polyphony", loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()

# %% [markdown]
# The dashed line, through all clips, is the paper's comparison. Each coloured line compares clips of one polyphony,
# and for the responder most are flat. The *partial correlation* does likewise: it removes the trend with polyphony $y$
# from the error $e$ and the class count $c$, and correlates what is left.
#
# $$r_{ec \cdot y} = \frac{r_{ec} - r_{ey} \, r_{cy}}{\sqrt{(1 - r_{ey}^2)(1 - r_{cy}^2)}}$$

# %%
if "noisy classes" in files:
    display(tables.format_tests(analysis.compute_partial_correlations(files)).rename(columns={"r": "partial r"}))
else:
    print("Skipped: these items have no class labels.")

# %% [markdown]
# The responder's are near zero, as they should be; a positive one marks a category that is harder than the others.
# The p-values are approximate, as errors spread more at a high polyphony. The paper's conclusion may still hold: only
# its answers could decide.
#
# ## By class (Eq. 5, Fig. 5)
#
# Eq. 5 sums the errors of the clips that hold a class, so it grows with how often the class occurs; their mean does
# not. The ANOVA compares noisy classes with the rest. The responder's ranking is chance.

# %%
if listeners.active is not None:
    per_class = errors.compute_class_errors(answers, listeners.active).query("files > 0")
    measures = {"Class error, Eq. 5 as printed": per_class.eq5, "Mean error of the files with it": per_class["mean"]}
    figures.draw_class_bars(measures, category, title=f"Fig. 5: {title}")
    tests = {name: errors.compare_sparse_with_noisy(values, category) for name, values in measures.items()}
    tests["Eq. 5 (published, USM)"] = errors.PUBLISHED_ANOVA
    display(tables.format_tests(pd.DataFrame.from_dict(tests, orient="index")))

# %% [markdown]
# ## Beside the machines (Fig. 8, Table 1)
#
# A machine is scored on the same clips, each as often as it was presented.

# %%
if run.method in [covering.method for covering in listeners.find_covering_runs(results)]:
    task = run.tasks[-1]  # explicit, where the method has it
    panels = {listeners.name: answers, f"{run.method}, {task}": listeners.get_machine_answers(run, task)}
    figures.draw_confusions(panels, title=f"Fig. 8: {title}\nMachine: {results.runs.caption}")
else:
    print(f"Skipped: the run of {run.method} does not cover these items. It needs one on the same dataset.")

# %% [markdown]
# Unlike the responder, the machine can count too many. Real answers also give Table 1's Humans row, under the
# *implicit* count: most of the paper's listeners said that they named the sounds and then counted them.

# %%
if listeners.simulated:
    print("No Humans row: these answers are simulated.")
else:
    measured = listeners.format_table1(results)
    published = PUBLISHED.rename(columns=lambda name: name.removesuffix("_accuracy")).reindex_like(measured)
    table = pd.concat({"ours, on the presented items": measured, "published (USM)": published}, axis=1)
    print(title)
    display(table.round(2).astype(object).fillna(""))
