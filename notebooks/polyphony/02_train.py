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
# # Training the counters
#
# How many sound classes are in 5 s of audio? Abeßer et al. ask this of six networks, in two ways. This notebook
# trains them all, and one more. What matters most in a short training is what a network has learned before.
#
# The `budget` sets the length of training. A classifier gets 50 steps at `quick`, half an epoch at `standard`, and the
# paper's 200 epochs at `paper`.
#
# **Reads** simulated stems, [your own directory](../../docs/count.md#training-on-your-own-sounds), or what it fetches:
# ESC-10 (Piczak, CC BY 3.0), ESC-50 (Piczak, CC BY-NC 3.0; 884 MB) or the paper's USM. **Writes** a run directory for
# each method under `output_dir`, and skips those that are finished. **Next:** [03_table](03_table.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "esc10", "esc50", "usm", or the path of a directory
budget = "quick"  # or "standard", "paper"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/polyphony/<dataset>-<budget>
overwrite = False  # train finished methods again, and replace their runs
methods = "VGG PANN YAMNet EffNet EffNetIN YoloTF YoloT"
pann_weights = ""  # "download", or the path of the CNN14 checkpoint
coco_weights = "download"  # or a path; only the paper budget's YOLO can take them
schedule = "budget"  # or "earmark": the steps and batch size of 08_beyond

# %%
import time
from functools import cache, partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch import nn

from earmark.datasets import DataUnavailableError
from earmark.io.tables import read_csv
from earmark.training import count_parameters, select_device, train_model
from earmark_studies import plots
from earmark_studies.polyphony import figures, scoring
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_splits
from earmark_studies.polyphony.data.mixing import SPLITS, list_classes
from earmark_studies.polyphony.experiments import PaperExperiment
from earmark_studies.polyphony.networks import pann, yamnet
from earmark_studies.polyphony.networks.classifiers import build_efficientnet, build_vgg
from earmark_studies.polyphony.networks.inputs import Spectrograms
from earmark_studies.polyphony.networks.yolo import Yolo, estimate_mixture_boxes
from earmark_studies.polyphony.results import COUNT_COLUMNS, Predictions
from earmark_studies.runs import format_caption, get_recorded_directory, open_runs
from earmark_studies.spec_augment import apply_grid_distortion, apply_spec_augment

# %%
experiment = PaperExperiment.from_namespace(globals())  # validates the parameters
writers = {run.methods: run.create_writer() for run in experiment.list_runs()}
sizes = experiment.sizes
torch_device = select_device(device)
plots.use_style()

# %% [markdown]
# ## What training looks like
#
# A quick run is too short to show a trend, so these are the recorded runs on real sounds, whatever the parameters
# above.

# %%
figures.draw_learning_curves(open_runs(get_recorded_directory("polyphony/esc10"), "polyphony"))

# %% [markdown]
# EffNet and EffNetIN are one network. From ImageNet's weights, it is further after a quarter of the steps than it gets
# at all from random ones. YAMNet, a frozen network from AudioSet, starts as fast and then levels off, as only its small
# head can learn.
#
# ## Mixtures
#
# The stems are split by source recording first, and each split is mixed separately, so no recording occurs in two of
# them. The mixtures have fixed seeds: `seed` changes only the initial weights, the batches and the augmentation.

# %%
stems, mixtures = load_splits(dataset, {split: getattr(sizes, split) for split in SPLITS})
classes = list_classes(stems["train"])
pd.DataFrame({"stems": map(len, stems.values()), "mixtures": map(len, mixtures.values())}, index=SPLITS)

# %% [markdown]
# ## Two tasks
#
# Each network is trained twice (Sec. 2). An **explicit** counter predicts the polyphony $y_p \in \{1, \dots, 6\}$
# itself (Eq. 1), with a categorical cross-entropy. An **implicit** one tags each class as present or not (Eq. 2), with
# a binary cross-entropy, and counts the tags over a threshold (Eq. 3).

# %%
front_end = ["Mixture", "Log-mel\nspectrogram"]
plots.draw_diagram(
    [*front_end, "Network,\n6 outputs", "Softmax", "Explicit count:\nthe most probable"],
    [*front_end, "Network, an output\nfor each class", "Sigmoid", "Implicit count:\nhow many > 0.5"],
)

# %%
columns = {"explicit": COUNT_COLUMNS, "implicit": classes}
criteria = {"explicit": nn.CrossEntropyLoss(), "implicit": nn.BCEWithLogitsLoss()}
activations = {"explicit": nn.Softmax(dim=1), "implicit": nn.Sigmoid()}
polyphonies = {split: torch.tensor([mixture.polyphony for mixture in mixtures[split]]) for split in SPLITS}
targets = {
    "explicit": {split: polyphonies[split] - 1 for split in SPLITS},
    "implicit": {split: torch.tensor(mixing.encode_multi_hot(mixtures[split], classes)).float() for split in SPLITS},
}

# %% [markdown]
# ## Augmentation
#
# A training spectrogram gets grid distortion and SpecAugment, each with probability 0.5 (Sec. 5.3). The quick budget
# also pools it to a smaller size.

# %%
spectrograms = {split: Spectrograms(mixtures[split], torch_device) for split in SPLITS}


def load_spectrograms(split, indices):
    batch = nn.functional.avg_pool2d(spectrograms[split][indices], sizes.pool_factor)
    return (apply_spec_augment(apply_grid_distortion(batch)) if split == "train" else batch)[:, None]


# %%
torch.manual_seed(14)
example = spectrograms["train"].compute_batch(torch.tensor([2])).cpu()
images = {
    "Original": example,
    "Grid distortion": apply_grid_distortion(example, probability=1),
    "SpecAugment": apply_spec_augment(example, probability=1),
}
fig, axes = plt.subplots(1, 3, figsize=(10, 2.6))
for ax, (name, image) in zip(axes, images.items(), strict=True):
    figures.draw_mel_image(ax, image[0].numpy(), title=name)
fig.suptitle(f"One training mixture: {format_caption(dataset, budget)}")
plt.show()

# %% [markdown]
# The first shifts sounds a little in time and pitch, and the second hides a band and a span of time. Both keep the
# labels.

# %% [markdown]
# ## Training and testing
#
# One function trains any of the classifiers for one task. It keeps the checkpoint with the lowest validation loss.


# %%
@torch.no_grad()
def predict_logits(model, load_inputs, split):
    batches = torch.arange(len(mixtures[split])).split(16)
    return torch.cat([model(load_inputs(split, indices)) for indices in batches]).cpu()


# %%
def train_task(model, load_inputs, task, method):
    def compute_batch_loss():
        indices = torch.randint(len(mixtures["train"]), (sizes.batch,))
        batch_targets = targets[task]["train"][indices].to(torch_device, non_blocking=True)
        return criteria[task](model(load_inputs("train", indices)), batch_targets)

    def validate():
        return -criteria[task](predict_logits(model, load_inputs, "validation"), targets[task]["validation"]).item()

    options = {
        "validation_count": sizes.validation_count,
        "label": f"{method}, {task}",
        "checkpoint_path": writers[method].create_checkpoint_path(),
    }
    return train_model(model, compute_batch_loss, steps=sizes.steps, validate=validate, **options).assign(task=task)


# %% [markdown]
# The trained networks then score the test mixtures. Table 1 counts the classes over 0.5, as the paper does. The run
# also stores the threshold that counts best on the validation mixtures, which [03_table](03_table.ipynb) compares.


# %%
def evaluate_classifier(models, load_inputs):
    tables = {}
    for task, model in models.items():
        scores = activations[task](predict_logits(model, load_inputs, "test")).double()
        tables[task] = pd.DataFrame(scores.numpy().round(5), columns=columns[task])
    validation_scores = predict_logits(models["implicit"], load_inputs, "validation").sigmoid()
    threshold = scoring.select_counting_threshold(polyphonies["validation"], validation_scores)
    return tables | {"validation": pd.DataFrame({"threshold": [threshold]})}


# %%
def train_classifier(method, build_model, load_inputs=load_spectrograms, start="random weights"):
    models = {}
    histories = []
    for task in ("implicit", "explicit"):
        torch.manual_seed(seed)
        models[task] = build_model(len(columns[task])).to(torch_device, memory_format=torch.channels_last)
        histories.append(train_task(models[task], load_inputs, task, method))
    input_size = " x ".join(map(str, load_inputs("test", torch.tensor([0])).shape[2:])) or "embeddings"
    network = {"start": start, "input": input_size, "parameters": count_parameters(models["explicit"])}
    network |= {"mixtures_seen": sizes.steps * sizes.batch, "threshold": scoring.PAPER_THRESHOLD}
    tables = {"training": pd.concat(histories), "network": pd.DataFrame([network])}
    return tables | evaluate_classifier(models, load_inputs), models


# %% [markdown]
# Each method's run is written as soon as it ends, with its wall-clock time, features and evaluation included. If its
# pre-trained weights are unavailable, its row reads "not run" with the reason: random weights never replace them.

# %%
describe_test_mixtures = cache(lambda: mixing.describe_mixtures(mixtures["test"]))


def save_run(method, tables, models, training_s):
    tables["timing"] = pd.DataFrame({"training_s": [round(training_s, 1)]})
    tables["stems"] = describe_test_mixtures()
    tables["table"] = Predictions(method, seed, tables).compute_scores()
    takes_spectrograms = tables["network"].input[0] != "embeddings"
    metadata = (
        {"explicit": {"features": {"name": "log_mel", "shrink": sizes.pool_factor}}} if takes_spectrograms else {}
    )
    writers[method].save(tables, models, device=torch_device, metadata=metadata)


# %%
def run_method(method, train, *arguments, **options):
    if method not in writers:
        return print(f"{method}: not requested")
    if writers[method].is_finished():
        return print(f"{method}: finished earlier, and kept")
    start_s = time.perf_counter()
    try:
        tables, models = train(method, *arguments, **options)
    except DataUnavailableError as reason:
        print(f"{method}: not run, as {reason}")
        return writers[method].save({}, {}, device=torch_device, skipped={method: str(reason)})
    save_run(method, tables, models, time.perf_counter() - start_s)
    print(f"{method}: trained")


# %% [markdown]
# ## VGG
#
# Six 3 x 3 convolutions, with the maximum and the mean of the last feature map as the summary of the clip.

# %%
vgg = build_vgg(6).eval()
maps = torch.zeros(1, 1, 128, 251)
shapes = []
for layer in vgg.convolutions:
    maps = layer(maps)
    shapes.append(("Max pooling" if isinstance(layer, nn.MaxPool2d) else "Convolution", *maps.shape[1:]))
print(f"With two dense layers on 2 x 128 values: {count_parameters(vgg):,} trainable parameters")
pd.DataFrame(shapes, columns=["layer", "channels", "bands", "frames"])

# %%
run_method("VGG", train_classifier, build_vgg)

# %% [markdown]
# ## EffNet and EffNetIN
#
# EfficientNet-B0, once from random weights and once from ImageNet's (21 MB, fetched by timm). All layers are trained.

# %%
run_method("EffNet", train_classifier, partial(build_efficientnet, imagenet=False))

# %% tags=["nbval-ignore-output"]
run_method("EffNetIN", train_classifier, partial(build_efficientnet, imagenet=True), start="ImageNet")

# %% [markdown]
# ## PANN and YAMNet
#
# What does a network trained on AudioSet give? It stays frozen, so each mixture's embedding is computed once and
# cached, and only a small head is trained. PANN is the paper's row, and needs the published CNN14 checkpoint: see
# `pann_weights`. YAMNet is our addition: the same recipe on Google's smaller network (Apache-2.0), which ships with
# the library.

# %%
print(f"PANN: {count_parameters(pann.build_head(6)):,} trainable parameters")
print(f"YAMNet: {count_parameters(pann.build_head(6, yamnet.EMBEDDING_SIZE)):,} trainable parameters")


# %%
def train_head(method, load_embedder, network_name):
    embedder = load_embedder()
    embeddings = {split: embedder.embed_mixtures(mixtures[split], torch_device) for split in SPLITS}
    build_head = partial(pann.build_head, embedding_size=embeddings["train"].shape[1])
    start = f"the {network_name} checkpoint with SHA-256 {embedder.checksum[:12]}"
    return train_classifier(method, build_head, lambda split, indices: embeddings[split][indices], start)


# %% tags=["nbval-ignore-output"]
run_method("PANN", train_head, lambda: pann.load_embedder(pann.find_checkpoint(pann_weights)), "CNN14")
run_method("YAMNet", train_head, yamnet.load_embedder, "YAMNet")

# %% [markdown]
# ## YoloTF and YoloT
#
# YOLOv7 draws a box round each sound, after training on boxes estimated from the stems
# ([05_boxes](05_boxes.ipynb) shows how). YoloT's boxes span all frequencies. A class's score is its maximum over all
# boxes, before suppression, and the threshold for counting is chosen on the validation mixtures. Below the paper
# budget, the network is narrower, the image is smaller and there are no COCO weights.

# %%
get_training_boxes = cache(lambda index: estimate_mixture_boxes(mixtures["train"][index]))


# %%
def fit_yolo(model, method):
    def compute_batch_loss():
        indices = torch.randint(len(mixtures["train"]), (sizes.yolo_batch,))
        boxes = [get_training_boxes(index) for index in indices.tolist()]
        if method == "YoloT":
            boxes = [item_boxes.span_all_frequencies() for item_boxes in boxes]
        return model.compute_loss(spectrograms["train"][indices], boxes)

    def validate():
        return scoring.compute_map(targets["implicit"]["validation"], model.predict_scores(spectrograms["validation"]))

    model.set_batch_norm_momentum(sizes.yolo_steps)
    options = {
        "validation_count": sizes.validation_count,
        "label": method,
        "checkpoint_path": writers[method].create_checkpoint_path(),
    }
    return train_model(model, compute_batch_loss, steps=sizes.yolo_steps, validate=validate, **options)


# %%
def score_yolo(predict_scores):
    threshold = scoring.select_counting_threshold(polyphonies["validation"], predict_scores(spectrograms["validation"]))
    scores = predict_scores(spectrograms["test"]).round(5)
    active = targets["implicit"]["test"].numpy() > 0
    accuracy = scoring.compute_balanced_accuracy(polyphonies["test"], scoring.count_implicitly(scores, threshold))
    summary = {"map": scoring.compute_map(active, scores), "implicit_accuracy": accuracy}
    return scores, threshold, summary | {"present_classes_at_zero": (scores[active] == 0).mean()}


# %%
def evaluate_yolo(model):
    scores, threshold, summary = score_yolo(model.predict_scores)
    _, _, suppressed_summary = score_yolo(model.predict_suppressed_scores)  # for the comparison in 05_boxes
    comparison = [{"scores": "before suppression", **summary}, {"scores": "after suppression", **suppressed_summary}]
    boxes = model.detect_boxes(spectrograms["test"][torch.arange(len(scores))[:24]])
    tables = {"implicit": pd.DataFrame(scores, columns=classes), "suppression": pd.DataFrame(comparison)}
    return tables | {"boxes": boxes[boxes.score > threshold]}, threshold


# %%
def train_yolo(method):
    torch.manual_seed(seed)
    model = Yolo(classes, width=sizes.yolo_width, image_size=sizes.yolo_image)
    if uses_coco := sizes.yolo_width == 1:
        model.load_coco_weights(coco_weights)
    history = fit_yolo(model.to(torch_device, memory_format=torch.channels_last), method)
    tables, threshold = evaluate_yolo(model)
    network = {"start": "COCO" if uses_coco else "random weights", "input": "{} x {}".format(*model.image_size)}
    network |= {"parameters": count_parameters(model), "mixtures_seen": sizes.yolo_steps * sizes.yolo_batch}
    tables["network"] = pd.DataFrame([network | {"threshold": threshold}])
    return tables | {"training": history.assign(task="implicit")}, {"implicit": model}


# %%
run_method("YoloTF", train_yolo)
run_method("YoloT", train_yolo)

# %% [markdown]
# ## Results
#
# Chance is 1/6 for a count. The quick budget shows that the whole path works; it is too short to rank the methods.

# %% tags=["nbval-ignore-output"]
table_paths = [writer.run_directory / "table.csv" for writer in writers.values()]
stored_tables = [read_csv(path) for path in table_paths if path.exists()]
print(format_caption(dataset, budget))
pd.concat(stored_tables, ignore_index=True).round(2) if stored_tables else None
