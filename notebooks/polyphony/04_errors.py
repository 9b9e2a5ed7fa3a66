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
# Every network miscounts more than half of the mixtures. Most of EffNetIN's errors are off by one, and the sounds that
# it misses are the quiet ones. This notebook puts a machine's answers through the analyses that the paper applies to
# its listeners (Sec. 4.5), and asks how many sounds can be heard at all.
#
# **Reads** the runs under `run_dir`; by default the recorded ones, on mixtures of real ESC-10 sounds (Piczak,
# CC BY 3.0), which the text describes. **Writes** nothing. **Next:** [05_boxes](05_boxes.ipynb).

# %% tags=["parameters"]
run_dir = ""  # one run, or a directory above several; empty: the recorded runs
method = ""  # empty: EffNetIN if it was run, or else the first that was
characters = {}  # changes to the classes' sound categories, such as {"chainsaw": "harmonic"}
download = False  # fetch the stems for the figure of a miscounted mixture, if they are missing

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import errors, figures, tables
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory

check_parameters(globals(), run_dir=str, method=str, characters=dict, download=bool)
plots.use_style()
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))
run = results.get_first_run(method or ("EffNetIN" if "EffNetIN" in results.methods else results.methods[0]))
answers = {task: run.get_answers(task) for task in run.tasks}
main_task = run.tasks[-1]  # explicit, where the method has it
title = f"{run.method} (seed {run.seed}), {results.runs.caption}"

# %% [markdown]
# ## Which counts are confused?
#
# As in the paper's Fig. 8, each row is a true polyphony, and the outlined cells hold the right answers. Below is the
# signed error $\epsilon_p = \hat y_p - y_p$. An implicit count can be 0 or over 6; both are wrong.

# %%
figures.draw_confusions(answers, title=title)

# %% [markdown]
# The implicit count falls behind as the polyphony grows, as each missed tag lowers it. The paper's listeners also
# counted too few, by 0.73 on average. The explicit count can allow for sounds that it does not hear, so it is less
# biased; but it hardly tells the middle counts apart.
#
# ## Are some sounds harder?
#
# The paper sorts its classes into harmonic, transient and noisy; where its text does not say, our choice is
# model-labelled. A file's error (Eq. 4) is $|\hat y_p - y_p|$. A class's error (Eq. 5) adds up the errors of the files
# that hold it, and divides by the number of classes. That grows with how often a class occurs, so we also give the mean
# over those files.

# %%
category = errors.build_category_table(run.tags.columns, characters).category
per_class = errors.compute_class_errors(answers[main_task], run.active)
measures = {"Class error, Eq. 5 as printed": per_class.eq5, "Mean error of the files with the class": per_class["mean"]}
figures.draw_class_bars(measures, category, title=f"Fig. 5, {main_task} count: {title}")

# %% [markdown]
# The paper's ANOVA compares the noisy classes with the others, by Eq. 5.

# %%
anovas = {"Listeners (published, USM)": errors.PUBLISHED_ANOVA}
for seed_run in results.get_runs(run.method):
    class_errors = errors.compute_class_errors(seed_run.get_answers(main_task), seed_run.active)
    anovas[f"{run.method}, seed {seed_run.seed}"] = errors.compare_sparse_with_noisy(class_errors.eq5, category)
tables.format_tests(pd.DataFrame.from_dict(anovas, orient="index"))

# %% [markdown]
# Rain stands out, but the noisy classes as a group are significantly harder for only one seed of three. These are
# Pearson's r of a file's error with its polyphony, and with its number of classes of each category. A fuller mixture
# has more of every category, so the last three rows partly repeat the first.

# %%
correlations = errors.compute_error_correlations(answers[main_task], run.active, category)
tables.format_tests(correlations).assign(**{"listeners' r (published, USM)": pd.Series(errors.PUBLISHED_CORRELATIONS)})

# %% [markdown]
# ## Quiet sounds are missed
#
# We know each stem's power in its mixture. A class is *missed* if it is there and its tag does not pass the threshold.

# %%
scores = run.tags.stack().rename("score").rename_axis(["item", "label"])
stem_scores = run.stems.join(scores, on=["item", "label"]).join(category, on="label")
stem_scores["missed"] = 100 * (stem_scores.score <= run.threshold)
stem_scores["level"] = 5 * (stem_scores.level_db.clip(-25) / 5).round()
style = {"palette": figures.CATEGORY_COLOURS, "marker": "o", "errorbar": ("se", 1.96)}
ax = sns.lineplot(stem_scores, x="level", y="missed", hue="category", **style)
ax.set(xlabel="Stem's power relative to the mixture (dB; the lowest bin is open)", ylabel="Missed (%)", title=title)
plt.show()

# %% [markdown]
# The level matters far more than the category. Here is the mixture that is under-counted most, with each stem's power
# relative to it. Every panel is scaled to its own peak, so look for the quiet stems in the first. It needs their audio.

# %% tags=["nbval-ignore-output"]
worst = answers[main_task].loc[answers[main_task].eval("truth - estimate").idxmax()]
if mixtures := results.load_test_mixtures(download=download):
    fig, axes = plt.subplots(1, 1 + worst.truth, figsize=(12, 2.6))
    figures.draw_stems(axes, mixtures[worst["item"]], title=f"Mixture, counted as {worst.estimate}")
    fig.suptitle(title)

# %% [markdown]
# ## How many stems can be heard at all?
#
# A stem that is masked everywhere cannot be counted. We divide each test mixture into 1,600 cells of 4 mel bands by 100
# ms, and call a stem *audible* if it exceeds all the others by some margin in some number of cells. An ideal counter
# finds every audible stem and nothing else, and maps their number to a polyphony in the best way. Its accuracy is the
# *ceiling*. This is a model of masking: no person has listened. The runs of [08_beyond](08_beyond.ipynb) store its
# levels.

# %%
if measured_run := next((other for other in results.predictions if "audibility" in other.tables), None):
    ceilings = errors.compute_ceilings(measured_run.stems, measured_run.tables["audibility"])
    figures.draw_ceilings(ceilings, results.compute_scores(), title=results.runs.caption)
    print(
        "Ceilings at 0 to 6 dB: {:.2f} to {:.2f}".format(
            *ceilings.query("0 <= margin_db <= 6").ceiling.agg(["min", "max"])
        )
    )
else:
    print("Skipped: none of these runs has audibility.csv.")

# %% [markdown]
# No criterion is the right one, and the ceiling depends strongly on it. Under a lenient one even
# `earmark` has far to go, and under a strict one it is already past the ceiling.
