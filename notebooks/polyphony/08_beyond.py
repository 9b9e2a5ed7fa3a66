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
# The paper's networks learn to count from a fixed set of mixtures, and from the count alone. But whoever mixes the
# audio can make new mixtures at every step, and knows which sound is where. This notebook trains a small counter on
# all of that, from AudioSet weights. [03_table](03_table.ipynb) compares it with the paper's networks, and the
# [model card](../../lib/earmark/weights/README.md) scores the version that ships.
#
# **Reads** simulated stems, [your own directory](../../docs/count.md#training-on-your-own-sounds), or [what it
# fetches](../../docs/data.md): ESC-10 (Piczak, CC BY 3.0), ESC-50 (Piczak, CC BY-NC 3.0; 884 MB) or the paper's USM.
# **Writes** a run directory under `output_dir`, unless that run is finished. **Next:** [09_count](09_count.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "esc10", "esc50", "esc50-unseen", "usm", a directory; "esc50-field" and so on, as shipped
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
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from earmark.io.tables import read_csv
from earmark.polyphony.features import compute_yamnet_input
from earmark.polyphony.loading import load_yamnet
from earmark.polyphony.models import YAMNetCounter
from earmark.training import count_parameters, select_device, train_model
from earmark_studies import plots
from earmark_studies.polyphony import errors, figures, scoring
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.augmentation import Remixer, augment_stem, mask_high_bands
from earmark_studies.polyphony.data.catalog import FIELD_DATASETS, load_splits
from earmark_studies.polyphony.data.mixing import list_classes
from earmark_studies.polyphony.experiments import BUDGETS, EARMARK_BATCH, CounterExperiment
from earmark_studies.polyphony.results import COUNT_COLUMNS, Predictions
from earmark_studies.polyphony.scoring import apply_calibration, compute_log_loss, fit_calibration
from earmark_studies.runs import format_caption

# %%
experiment = CounterExperiment.from_namespace(globals())  # validates the parameters
writer = experiment.create_writer()
sizes = BUDGETS[budget]
step_count = experiment.settings["steps"]
torch_device = select_device(device)
caption = format_caption(dataset, budget)
plots.use_style()

# %% [markdown]
# ## More stems from few
#
# With a few dozen stems in a class, a network soon memorizes each. So **stem augmentation** keeps replacing them with
# copies at another speed, through a random filter. The splits and the test mixtures are those of
# [02_train](02_train.ipynb).

# %%
stems, mixtures = load_splits(dataset, {"validation": sizes.test, "test": sizes.test})
classes = list_classes(stems["train"])
print(f"{len(stems['train'])} training stems of {len(classes)} classes")

# %%
original = stems["train"][len(stems["train"]) // 3]
rng = np.random.default_rng(seed)
variants = [original, *(augment_stem(original, rng) for _ in range(3))]
fig, axes = plt.subplots(1, 4, figsize=(11, 2.4))
for ax, stem in zip(axes, variants, strict=True):
    audio = mixing.StemPlacement(stem, True, 0, 0.5).render_track()
    figures.draw_mel(ax, audio, title="Original" if stem is original else "Augmented")
fig.suptitle(f"One training stem: {caption}")
plt.show()

# %% [markdown]
# A change of speed moves the pitch and the tempo together, and the filter changes which bands are strong.
#
# ## More labels from each mixture
#
# Each batch is mixed anew from that pool, by the paper's recipe. Besides the count, the mixer returns the classes that
# are present, and those within 20 dB of the mixture in each of 16 time steps.
#
# The shipped counters train on a dataset that ends in `-field`. That adds speech and music as two more classes, and
# puts half of the mixtures on a *floor* of steady noise, which is not counted. Real recordings always have one.

# %%
mixer_options = {"augmented_per_batch": 0 if without == "altering" else 2, "is_field": dataset in FIELD_DATASETS}
remixer = Remixer(stems["train"], seed=seed, **mixer_options)
per_polyphony = EARMARK_BATCH // 6

# %%
example = Remixer(stems["train"], seed=seed, **mixer_options)(1)
item = 3  # polyphony 4
is_present = example.tags[item].numpy() > 0
fig, (top, bottom) = plt.subplots(2, figsize=(8, 3.6), sharex=True, height_ratios=(2, 1))
figures.draw_mel(top, example.audio[item].numpy(), title=f"A training mixture and its labels in time: {caption}")
bottom.imshow(
    example.tags_in_time[item].numpy()[is_present], cmap="Blues", aspect="auto", extent=(0, 5, 3.5, -0.5), vmin=0
)
bottom.set_yticks(range(4), map(plots.escape_math, np.array(classes)[is_present]))
bottom.set(xlabel="Time (s)")
plt.show()

# %% [markdown]
# A dark cell is a class that the network should find at that time. A count alone would say only "four".
#
# ## The network
#
# YAMNet (Google, Apache-2.0) is a tagger of 27 layers, trained on **AudioSet**. The counter takes its first 15, and
# keeps the first 11 frozen. It summarizes a clip by the mean, the maximum and the minimum over time; the minimum is
# what is left between the loud sounds.

# %%
backbone = [
    "Log-mel,\n499 x 64",
    "11 frozen layers,\n256 x 63 x 8",
    "4 trained layers,\n512 x 16 x 4",
    "256 features\nat 16 time steps",
]
plots.draw_diagram(
    [*backbone, "Mean, max\nand min", "Count"], [*backbone, "Tags at each\ntime step", "Tags: the\nmaximum"]
)

# %%
torch.manual_seed(seed)
model = YAMNetCounter(classes).to(torch_device)
torch.nn.init.constant_(model.tags_in_time.bias, -2.5)  # most classes are absent
if without == "audioset":
    for layer in [*model.front, *model.back]:
        torch.nn.init.kaiming_normal_(layer[0].weight)  # without batch norm, PyTorch's default would vanish
else:
    yamnet = load_yamnet()
    model.load_state_dict(yamnet.get_counter_weights("front") | yamnet.get_counter_weights("back"), strict=False)
    model.front.requires_grad_(False)
print(f"{count_parameters(model):,} trainable parameters")

# %% [markdown]
# ## The loss
#
# The paper's cross-entropy gets two more terms. **Tagging** is a binary cross-entropy on the labels above, which tells
# the network *which* sound it missed. The **ordinal** term compares the predicted and the true *cumulative*
# distribution of the count, so a count that is off by one costs less than one that is far off:
#
# $$L_\text{ordinal} = \sum_{k=1}^{6} \Big(\sum_{j \le k} p_j - [y_p \le k]\Big)^2$$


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
# or too low throughout. Two numbers correct that, a scale $s$ and a slope $\beta$ of the logits $z_k$:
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
    scale, slope = fit_calibration(truth, count_logits)
    model.calibration.copy_(torch.tensor([scale, slope]))
    probabilities = apply_calibration(count_logits, scale, slope)
    scores = {"scale": scale, "tilt": slope, "log_loss": compute_log_loss(truth, probabilities)}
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
    start = "random weights" if without == "audioset" else "AudioSet"
    network = {"start": start, "input": "499 x 64", "parameters": count_parameters(model)}
    start_s = time.perf_counter()
    tables = {"training": train_counter()}
    tables["validation"], threshold = calibrate_counter()
    tables |= evaluate_counter()
    tables["timing"] = pd.DataFrame({"training_s": [round(time.perf_counter() - start_s, 1)]})
    tables["network"] = pd.DataFrame([network | {"mixtures_seen": EARMARK_BATCH * step_count, "threshold": threshold}])
    tables["stems"] = mixing.describe_mixtures(mixtures["test"])
    tables["audibility"] = errors.measure_margins(mixtures["test"])
    tables["table"] = Predictions("earmark", seed, tables).compute_scores()
    metadata = {"features": "yamnet_input", "threshold": threshold}
    writer.save(tables, {"explicit": model}, device=torch_device, metadata={"explicit": metadata})


# %% tags=["nbval-ignore-output"]
if writer.is_finished():
    print("This run was finished earlier, and is kept. Set overwrite = True to replace it.")
else:
    run_counter()
print(caption)
read_csv(writer.run_directory / "table.csv").round(2)

# %% [markdown]
# Chance is 1/6 for a count. The simulated classes are so easy to tag that their implicit count is the better one; on
# real sounds it is the explicit one.
#
# `without` leaves out one of the four ideas in bold, to see what it gives; the value for
# stem augmentation is `"altering"`. To use this run on a recording, pass its directory to `count` as `run`.
