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
# # Beyond the paper: the `earmark` counter
#
# The paper's networks learn to count from a fixed set of mixtures, and from the count alone. But the mixing recipe
# provides more labels than that, and can generate new mixtures at every step. This notebook trains a small counter that
# way. Its last part shows the recorded results on real sounds, and how far the shipped counter can be trusted.
#
# **Reads** simulated stems, [your own directory](../../docs/own-audio.md), or what it fetches: ESC-10 (Piczak,
# CC BY 3.0), ESC-50 (Piczak, CC BY-NC 3.0; 884 MB) or the paper's USM. **Writes** a run directory under `output_dir`,
# unless that run is finished. **Next:** [09_count](09_count.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "esc10", "esc50", "esc50-unseen", "usm", the path of a directory
budget = "quick"  # or "standard", "paper"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/polyphony/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name
without = "nothing"  # or one idea to leave out: "audioset", "altering", "tagging", "ordinal"
percent = 100  # of the budget's steps

# %%
import itertools
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from scipy import stats
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from earmark import datasets
from earmark.io.tables import read_csv
from earmark.polyphony import count
from earmark.polyphony.counting import COLUMNS, name_classes
from earmark.polyphony.features import compute_yamnet_input
from earmark.polyphony.loading import load_counter
from earmark.polyphony.models import YAMNetCounter
from earmark.training import count_parameters, select_device, train_model
from earmark_studies import plots
from earmark_studies.downloads import prepare_dataset
from earmark_studies.polyphony import audibility, figures, scoring
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.augmentation import Remixer, augment_stem, mask_high_bands
from earmark_studies.polyphony.data.catalog import load_splits
from earmark_studies.polyphony.data.mixing import list_classes
from earmark_studies.polyphony.experiments import BUDGETS, EARMARK_BATCH, count_counter_steps, plan_counter_runs
from earmark_studies.polyphony.networks.yamnet import copy_yamnet_weights
from earmark_studies.polyphony.results import COUNT_COLUMNS, PUBLISHED, Predictions, load_results
from earmark_studies.polyphony.scoring import (
    apply_calibration,
    compute_log_loss,
    compute_reliability,
    fit_calibration,
    recover_logits,
)
from earmark_studies.runs import format_caption, get_recorded_directory

# %%
(writer,) = plan_counter_runs(globals())  # validates the parameters
sizes = BUDGETS[budget]
step_count = count_counter_steps(budget, percent)
torch_device = select_device(device)
caption = format_caption(dataset, budget)
plots.use_style()

# %% [markdown]
# ## More stems from few
#
# The splits and the test mixtures are those of [02_train](02_train.ipynb). With a few dozen stems in a class, a network
# soon memorizes each. **Altering** keeps replacing them with copies at another speed, through a random filter. Each
# batch is mixed anew from that pool, by the paper's recipe.

# %%
stems, mixtures = load_splits(dataset, {"validation": sizes.test, "test": sizes.test})
classes = list_classes(stems["train"])
remixer = Remixer(stems["train"], augmented_per_batch=0 if without == "altering" else 2, seed=seed)
per_polyphony = EARMARK_BATCH // 6
pd.DataFrame({"stems": map(len, stems.values())}, index=list(stems)).T

# %%
original = stems["train"][-1]
rng = np.random.default_rng(seed)
variants = [original, *(augment_stem(original, rng) for _ in range(3))]
fig, axes = plt.subplots(1, 4, figsize=(11, 2.4))
for ax, stem in zip(axes, variants, strict=True):
    audio = mixing.StemPlacement(stem, True, 0, 0.5).render()
    figures.draw_mel(ax, audio, title="Original" if stem is original else "Altered")
fig.suptitle(f"One training stem: {caption}")
plt.show()

# %% [markdown]
# ## The network
#
# The first 15 layers of YAMNet (Google, Apache-2.0) start from its **AudioSet** weights, and the first 11 stay frozen.
# The summary of a clip is the mean, the maximum and the minimum over time; the minimum is what is left between the loud
# sounds.

# %%
backbone = ["Log-mel,\n499 x 64", "YAMNet,\n15 of 27 layers", "256 features\nat 16 time steps"]
plots.draw_diagram(
    [*backbone, "Mean, max\nand min", "Count"], [*backbone, "Tags at each\ntime step", "Tags: the\nmaximum"]
)
torch.manual_seed(seed)
model = YAMNetCounter(classes).to(torch_device)
model.front.requires_grad_(without == "audioset")
torch.nn.init.constant_(model.tags_in_time.bias, -2.5)  # most classes are absent
print(f"{count_parameters(model):,} trainable parameters")

# %% [markdown]
# YAMNet's file is a 4 MB download. If it is unavailable, the run records why, and nothing is trained. A run on
# simulated sounds needs no download: it takes these layers from the shipped `esc10` counter.


# %%
def initialize_layers():
    """Return the name of the initial weights."""
    if without == "audioset":
        for layer in [*model.front[:-1], *model.back]:
            torch.nn.init.kaiming_normal_(layer[0].weight)  # without batch norm, PyTorch's default would vanish
        return "random weights"
    if dataset == "simulated":
        shipped = load_counter(weights="esc10").model
        model.front.load_state_dict(shipped.front.state_dict())
        model.back.load_state_dict(shipped.back.state_dict())
        return "AudioSet, then ESC-10"
    copy_yamnet_weights(model)
    return "AudioSet"


# %% [markdown]
# ## The loss
#
# A count says little about which sound the network missed. So **tagging** also trains it to predict which classes are
# present, and which are within 20 dB of the mixture at each time step. The **ordinal** term is the squared distance
# between the predicted and the true *cumulative* distribution of the count, so a count that is off by one costs less
# than one that is far off.


# %%
def compute_batch_loss():
    batch = remixer(per_polyphony)
    truth, tags, tags_in_time = (x.to(torch_device) for x in (batch.polyphony - 1, batch.tags, batch.tags_in_time))
    outputs = model(mask_high_bands(compute_yamnet_input(batch.audio.to(torch_device))))
    loss = cross_entropy(outputs.polyphony, truth)
    if without != "ordinal":
        distance = (outputs.polyphony.softmax(dim=1) - one_hot(truth, 6)).cumsum(dim=1)
        loss = loss + distance.square().sum(dim=1).mean()
    if without != "tagging":
        tagging_loss = binary_cross_entropy_with_logits(outputs.tags, tags)
        tagging_loss += binary_cross_entropy_with_logits(outputs.tags_in_time, tags_in_time)
        loss = loss + len(classes) * tagging_loss  # the sum over classes
    return loss


# %%
def train_counter():
    resumption = {
        "checkpoint_path": writer.create_checkpoint_path(),
        "skip_batch": lambda: remixer.draw_recipes(per_polyphony),
    }
    return train_model(model, compute_batch_loss, steps=step_count, learning_rate=2.5e-3, **resumption)


# %% [markdown]
# ## Calibrate, test and save
#
# The last weights are kept. On stems that it was not trained on, the network is too confident, and may count too high
# or too low throughout. Two numbers correct that, a scale $s$ and a tilt $\beta$ of the logits $z_k$:
#
# $$p_k \propto \exp(s z_k + \beta k)$$
#
# They minimize the log loss on the validation mixtures, which also give the threshold for tags.


# %%
@torch.no_grad()
def predict_logits(split):
    outputs = []
    for batch in itertools.batched(mixtures[split], EARMARK_BATCH):  # noqa: B911
        audio = torch.from_numpy(mixing.render_mixtures(batch))
        outputs.append(model(compute_yamnet_input(audio.to(torch_device))))
    count_logits = torch.cat([output.polyphony for output in outputs])
    tag_logits = torch.cat([output.tags for output in outputs])
    return count_logits.cpu(), tag_logits.cpu()


# %%
def calibrate_counter():
    truth = [mixture.polyphony for mixture in mixtures["validation"]]
    count_logits, tag_logits = predict_logits("validation")
    scale, tilt = fit_calibration(truth, count_logits)
    model.calibration.copy_(torch.tensor([scale, tilt]))
    probabilities = apply_calibration(count_logits, scale, tilt)
    scores = {"scale": scale, "tilt": tilt, "log_loss": compute_log_loss(truth, probabilities)}
    scores["accuracy"] = scoring.compute_balanced_accuracy(truth, scoring.count_explicitly(probabilities))
    return pd.DataFrame([scores]), scoring.select_counting_threshold(truth, tag_logits.sigmoid())


# %%
def evaluate_counter():
    count_logits, tag_logits = predict_logits("test")
    probabilities = pd.DataFrame(count_logits.double().softmax(dim=1).numpy().round(5), columns=COUNT_COLUMNS)
    tags = pd.DataFrame(tag_logits.double().sigmoid().numpy().round(5), columns=classes)
    tested_classes = [label for label in list_classes(stems["test"]) if label in classes]
    return {"explicit": probabilities, "implicit": tags[tested_classes or classes]}


# %%
def run_counter():
    network = {"start": initialize_layers(), "input": "499 x 64", "parameters": count_parameters(model)}
    start_s = time.perf_counter()
    tables = {"training": train_counter()}
    tables["validation"], threshold = calibrate_counter()
    tables |= evaluate_counter()
    tables["timing"] = pd.DataFrame({"training_s": [round(time.perf_counter() - start_s, 1)]})
    tables["network"] = pd.DataFrame([network | {"mixtures_seen": EARMARK_BATCH * step_count, "threshold": threshold}])
    tables["stems"] = mixing.describe_mixtures(mixtures["test"])
    tables["audibility"] = audibility.measure_margins(mixtures["test"])
    tables["table"] = Predictions("earmark", seed, tables).compute_scores()
    metadata = {"features": "yamnet_input", "threshold": threshold}
    writer.save(tables, {"explicit": model}, device=torch_device, metadata={"explicit": metadata})


# %% tags=["nbval-ignore-output"]
if writer.is_finished():
    print("This run was finished earlier, and is kept. Set overwrite = True to replace it.")
else:
    try:
        run_counter()
    except datasets.DataUnavailableError as reason:
        print(f"Not run, as {reason}")
        writer.save({}, {}, device=torch_device, skipped={"earmark": str(reason)})
table_path = writer.run_directory / "table.csv"
if table_path.exists():
    print(caption, read_csv(table_path).round(2).to_string(index=False), sep="\n")

# %% [markdown]
# ## The recorded results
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
    for name, results in [*recorded.items(), ("esc10", long_results)]
    for run in results.get_runs("EffNetIN") + results.get_runs("earmark")
]
groups = pd.DataFrame(rows).groupby(["dataset", "method", "examples"])
print("Real data, standard budget")
groups.mean().round(3).assign(seeds=groups.size())

# %% [markdown]
# ## Can the probabilities be trusted?
#
# A user's sounds are mostly of classes that the counter was not trained on. `esc50-unseen` tests that: 30 classes of
# ESC-50 train, ten others calibrate, and the last ten test. The shipped counter is the `esc50` run above, with the
# scale and the tilt of this run in place of its own. Here are both runs before and after that calibration.

# %%
unseen_run = load_results(get_recorded_directory("studies/unseen-classes")).get_first_run("earmark")
seen_run = recorded["esc50"].get_first_run("earmark")
shipped_calibration = unseen_run.tables["validation"].loc[0, ["scale", "tilt"]]
predictions = {}
for test_name, run in {"seen classes": seen_run, "unseen classes": unseen_run}.items():
    logits = recover_logits(run.tables["explicit"], *run.tables["validation"].loc[0, ["scale", "tilt"]])
    for version, numbers in {"uncalibrated": (1, 0), "as shipped": shipped_calibration}.items():
        predictions[test_name, version] = get_truth(run), apply_calibration(logits, *numbers)
print("Scale {:.2f} and tilt {:.2f}. A uniform guess has a log loss of 1.79".format(*shipped_calibration))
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
