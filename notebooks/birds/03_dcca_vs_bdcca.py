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
# # DCRNN, DCCA and b-DCCA
#
# Labels are scarce, but a microphone and the birds' accelerometers record for hours. Can the unlabelled pairs teach a
# better detector for the microphone alone? This notebook trains the four rows of Kumar et al.'s Table 1,
# following their Algorithm 1 step by step, and one row of ours, fb-DCCA.
#
# **Reads** the simulated cage, [your own directory](../../docs/own-audio.md), or what it fetches: `finch-pairs` (Gu et
# al., Apache-2.0), `finch-song` (Koch et al., MIT) or the paper's `tworadiobirds`. **Writes** a run directory under
# `output_dir`. **Next:** [04_table](04_table.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs", "finch-pairs-constructed", "finch-song", "tworadiobirds", a directory
budget = "quick"  # or "standard", "paper"
condition = "clean"  # or "noisy", "very-noisy"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/birds/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name
methods = "DCRNN DCRNN* DCCA b-DCCA fb-DCCA"  # also "teacher-labels", "untrained", "end-to-end"
bins = 10  # B in Eq. 4
mapping = "count"  # or "sqrt", "square", "softplus"; "labels" bins the simulator's clips by their true labels
labelled_percent = 100  # of the training audio
split = "time"  # "random" and "copied" leak on purpose; see 06_when_it_helps
vocal_percent = 8  # "simulated" and "finch-pairs-constructed" only
unlabelled_minutes = 0  # simulator only; 0: as the budget has it
wing_flaps = True  # "simulated" and "finch-pairs-constructed" only
detector_steps = 0  # 0: as the budget has it
encoder_steps = 0  # 0: as the budget has it
dropout = 0.2  # of the GRU's input, in steps of 0.1
ignore = ""  # your own directory only: labels to leave out, such as "n,-"

# %% tags=["definition"]
import math
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from sklearn.decomposition import PCA
from torch import nn

from earmark.birds.annotations.reader import split_labels
from earmark.birds.features import BAND_COUNT, CLIP_FRAMES, split_clips
from earmark.birds.models import EMBEDDING_SIZE, compute_embedding
from earmark.io.tables import read_csv
from earmark.losses import cca_loss
from earmark.training import count_parameters, select_device, train_model
from earmark_studies import plots
from earmark_studies.birds import results
from earmark_studies.birds.data.catalog import get_dataset, load_folds
from earmark_studies.birds.dcca import blocks
from earmark_studies.birds.dcca.cpu_kernels import DCRNN, Encoder
from earmark_studies.birds.dcca.detectors import (
    CROP_COUNT,
    CROP_FRAMES,
    Detector,
    collect_weights,
    create_detection_loss,
)
from earmark_studies.birds.dcca.probe import compute_probe_validation_score, flatten_frames
from earmark_studies.birds.experiments import PaperExperiment
from earmark_studies.birds.methods import METHODS, find_unsupported_methods, get_palette
from earmark_studies.birds.results import build_cost_tables, measure_cost
from earmark_studies.runs import format_caption
from earmark_studies.spec_augment import apply_spec_augment

# %%
experiment = PaperExperiment.from_namespace(globals())  # raises ValueError for an invalid parameter
writer = experiment.create_writer()
settings = experiment.sizes
torch_device = select_device(device)
title = plots.escape_math(f"{format_caption(dataset, budget)}, {condition}")
palette = get_palette(METHODS)
plots.use_style()

# %% [markdown]
# ## The folds
#
# Audio is split by recording or by time before anything else. The validation blocks select each network's checkpoint
# and threshold. The test blocks are used once, at the end. `finch-pairs` has two folds, whose test counts are pooled.

# %%
scene = {"vocal_share": vocal_percent / 100, "wing_flaps": wing_flaps}
folds = load_folds(dataset, condition, settings.minutes, ignore=split_labels(ignore), **scene)
if split != "time":
    folds = blocks.split_randomly(folds, copy=split == "copied", seed=seed)
folds = [blocks.truncate_training_blocks(fold, labelled_percent) for fold in folds]
for fold in folds:
    blocks.check_labels(fold)
pd.DataFrame([fold.get_durations() for fold in folds], index=range(1, len(folds) + 1)).rename_axis("seconds in fold")

# %% [markdown]
# DCRNN* needs accelerometers, and Algorithm 1 needs unlabelled clips too. A row that the data cannot support is
# skipped, and the run records why. A finished run is not trained again.

# %%
skipped = find_unsupported_methods(methods.split(), folds[0].list_resources())
selected = [name for name in dict.fromkeys(methods.split()) if name not in skipped]
if not selected:
    raise ValueError(f"{methods} cannot be trained, as {' and '.join(dict.fromkeys(skipped.values()))}")
for name, reason in skipped.items():
    print(f"{name} is skipped, as {reason}.")
if writer.is_finished():
    selected = []
print(f"Training {', '.join(selected)}." if selected else "This run is finished. Set overwrite = True to replace it.")
uses_unlabelled = any("unlabelled" in METHODS[name].requires for name in selected)

# %% [markdown]
# ## DCRNN and DCRNN*
#
# The supervised detector (Sec. 5.1) gives each frame a probability, and trains on binary cross-entropy. DCRNN's input
# is the microphone. DCRNN* is the same network on the accelerometers, so it is a reference and not a competitor.

# %%
layers = ["3 convolutions,\npooled over bands", "Bidirectional\nGRU", "Dense,\nsigmoid"]
plots.draw_diagram(["Spectrogram,\n257 bands", *layers, "Probability of\neach frame"])
print(f"{count_parameters(DCRNN(width=settings.width)):,} trainable parameters")

# %%
histories = []
costs = {}  # for each method and network, the cost in each fold


def train_network(method, network, model, compute_loss, validate, steps):
    """Train a "detector" or "encoders" network, and keep the checkpoint with the highest `validate()`."""
    is_detector = network == "detector"
    learning_rate = settings.detector_rate if is_detector else settings.encoder_rate
    options = {"validation_count": min(8, math.ceil(steps / 20)), "label": f"{method} {network}", "validate": validate}
    checkpoint_path = writer.create_checkpoint_path()
    history = train_model(
        model, compute_loss, steps=steps, learning_rate=learning_rate, checkpoint_path=checkpoint_path, **options
    )
    histories.append(history.assign(method=method, network=network))
    batch_shape = (CROP_COUNT, CROP_FRAMES) if is_detector else (settings.encoder_clips, CLIP_FRAMES)
    costs.setdefault((method, network), []).append(measure_cost(history, *batch_shape))


# %%
def train_detector(method, fold, view, bands=BAND_COUNT, steps=settings.detector_steps):
    """Train a DCRNN on `view(block)`, which has `bands` rows."""
    torch.manual_seed(seed)
    model = DCRNN(bands, width=settings.width, dropout=dropout).to(torch_device)
    detector = Detector(model, view, fold)
    compute_loss = create_detection_loss(model, fold, view)
    train_network(method, "detector", model, compute_loss, detector.compute_validation_score, steps)
    return detector


# %%
detectors = {}  # for each method, a Detector for each fold
detector_inputs = {}  # for the methods that `detect` can load, how it computes their input
spectrogram_input = {"name": "spectrogram", "max_hz": get_dataset(dataset).max_hz}
if "DCRNN" in selected:
    detectors["DCRNN"] = [train_detector("DCRNN", fold, lambda block: block.mic) for fold in folds]
    detector_inputs["DCRNN"] = spectrogram_input
if "DCRNN*" in selected or uses_unlabelled:
    detectors["DCRNN*"] = [train_detector("DCRNN*", fold, lambda block: block.acc) for fold in folds]

# %% [markdown]
# ## Algorithm 1
#
# DCCA trains an encoder for each sensor so that their outputs correlate ([02_cca](02_cca.ipynb)), and needs no labels.
# But most frames are silent, so its batches hold few calls. b-DCCA lets DCRNN* estimate how vocal each unlabelled clip
# is, sorts the clips into bins by that, and draws from all bins equally.

# %%
stages = ["Unlabelled\nclips", "DCRNN* counts\nvocal frames", "Bins,\nEq. 4", "Balanced\nbatch"]
plots.draw_diagram(*([*stages, f"{view}\nencoder", "Correlation,\nEq. 5"] for view in ("Microphone", "Accelerometer")))

# %% [markdown]
# **Steps 1 to 3.** Cut the unlabelled audio into 4 s clips. DCRNN*, the teacher, gives each frame a probability
# $\hat y^a_t$, and
#
# $$m = \sum_t [\hat y^a_t > 0.6]$$
#
# counts a clip's vocal frames. That is the mapping `count`; the others are the paper's future work (Sec. 8).

# %% tags=["definition"]
TEACHER_THRESHOLD = 0.6


def count_vocal_frames(logits):
    return (logits.sigmoid() > TEACHER_THRESHOLD).sum(dim=1)


MAPPINGS = {  # from (clips, frames) logits to each clip's m
    "count": count_vocal_frames,
    "sqrt": lambda logits: count_vocal_frames(logits).sqrt(),
    "square": lambda logits: count_vocal_frames(logits).square(),
    "softplus": lambda logits: nn.functional.softplus(logits).sum(dim=1),
}


# %% tags=["definition"]
def predict_clip_logits(teacher):
    return torch.cat([split_clips(teacher.predict_logits(block)) for block in teacher.fold.unlabelled])


# %%
if uses_unlabelled:
    unlabelled_clips = [blocks.list_full_clips(fold.unlabelled) for fold in folds]
    true_labels = [torch.stack([clip.vocal for clip in clips]) for clips in unlabelled_clips]
    teacher_logits = [predict_clip_logits(teacher) for teacher in detectors["DCRNN*"]]
    print("{} unlabelled clips of {} frames".format(*teacher_logits[0].shape))

# %% [markdown]
# **Step 4.** With $M$ the largest $m$, a clip goes to one of $B$ bins:
#
# $$n = \left\lceil \frac{m}{M} B \right\rceil \qquad \text{(Eq. 4)}$$


# %% tags=["definition"]
def assign_bins(m, bin_count):
    """Return each clip's bin n, from 1 to `bin_count`. Clips with m = 0 join bin 1."""
    if bin_count < 1:
        raise ValueError(f"bin_count must be at least 1, not {bin_count}")
    if not m.any():
        raise ValueError(
            "The teacher found no vocal frame in the unlabelled clips, so M = 0 and Eq. 4 is undefined. "
            "Train the accelerometer's detector for longer, or give unlabelled audio that holds calls"
        )
    return (m.double() * bin_count / m.max()).ceil().long().clamp(1, bin_count)


# %% [markdown]
# **Steps 5 and 6.** A batch draws bins uniformly, so a clip in a bin of $N_n$ clips has probability
# $\propto 1 / N_n$. A bin is *thin* if it holds less than an equal share of the clips. Its clips are drawn often, so
# SpecAugment masks them. Plain DCCA is the same sampler with one bin: that is the only difference between the two.


# %% tags=["definition"]
class BalancedSampler:
    def __init__(self, clips, clip_bins):
        bin_sizes = clip_bins.bincount()
        self.clips = clips
        self.clip_weights = 1 / bin_sizes[clip_bins]
        self.is_thin = bin_sizes[clip_bins] * bin_sizes.count_nonzero() < len(clip_bins)

    def draw_indices(self, clip_count):
        return torch.multinomial(self.clip_weights, clip_count, replacement=True)

    def load_views(self, indices):
        """Return the microphone's and the accelerometers' (clips, bands, frames) spectrograms."""
        views = self.clips.load_views(indices)
        thin_rows = self.is_thin[indices].nonzero()[:, 0].to(views[0].device, non_blocking=True)
        for view in views:  # separate masks, as a shared mask would itself be a correlation to learn
            view[thin_rows] = apply_spec_augment(view[thin_rows], probability=1)
        return views


# %%
def compute_clip_bins(method, fold_index):
    if method in ("DCCA", "fb-DCCA"):
        return torch.ones(len(unlabelled_clips[fold_index]), dtype=int)
    if mapping == "labels":
        return assign_bins(true_labels[fold_index].sum(dim=1), bins)
    return assign_bins(MAPPINGS[mapping](teacher_logits[fold_index]), bins)


def create_sampler(method, fold_index):
    clips = blocks.PairedClips(unlabelled_clips[fold_index], torch_device)
    return BalancedSampler(clips, compute_clip_bins(method, fold_index))


# %%
if "b-DCCA" in selected:
    torch.manual_seed(seed)
    clip_bins = compute_clip_bins("b-DCCA", 0)
    drawn_bins = {name: clip_bins[create_sampler(name, 0).draw_indices(5000)] for name in ("DCCA", "b-DCCA")}
    bars = {"discrete": True, "multiple": "dodge", "stat": "percent", "common_norm": False, "shrink": 0.8}
    ax = sns.histplot(pd.DataFrame(drawn_bins), palette=palette, **bars)
    ax.set(xlabel="Bin, from silent to most vocal", ylabel="Clips drawn (%)", title=f"Fig. 3, the bins: {title}")
    plt.show()

# %% [markdown]
# DCCA's bars are the sizes of the bins; b-DCCA's are level over the bins that hold a clip.
#
# ### fb-DCCA: balance frames, not clips (ours)
#
# This is in neither the paper nor its release. Even a clip of the top bin is mostly silence, and drawing the few such
# clips often discards most of the audio. Frame-balanced DCCA draws clips uniformly, as DCCA does, and weights each
# frame in the means and covariances of the loss. With $\bar y$ the batch's mean of the teacher's probabilities,
#
# $$w_t = (1 - \hat y^a_t) + \hat y^a_t \min\left(\frac{1 - \bar y}{\bar y}, 99\right),$$
#
# so the vocal frames carry half of the weight, unless that takes over 99 times a silent frame's.

# %% tags=["definition"]
MAX_VOCAL_WEIGHT = 99


def compute_frame_weights(probability):
    """Map the teacher's probabilities for a batch, with its frames on the last axis, to w."""
    vocal_share = probability.mean(dim=-1, keepdim=True)
    vocal_weight = ((1 - vocal_share) / vocal_share).clamp(1, MAX_VOCAL_WEIGHT)
    return (1 - probability) + probability * vocal_weight


# %% [markdown]
# **Step 7.** Train both encoders to maximise $\mathrm{corr}(f_{\theta_1}(X^m), f_{\theta_2}(X^a))$ (Eq. 5), with each
# frame as a sample. All three methods start from the same weights and take the same number of steps.


# %% tags=["definition"]
def create_encoders(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"mic": Encoder(), "acc": Encoder()})


def compute_correlation_loss(pair, sampler, clip_count, frame_probability=None):
    """Return Eq. 5's loss for one batch; with the teacher's `frame_probability` for every clip, fb-DCCA's."""
    indices = sampler.draw_indices(clip_count)
    mic_clips, acc_clips = sampler.load_views(indices)
    weights = None if frame_probability is None else compute_frame_weights(frame_probability[indices].flatten())
    return cca_loss(flatten_frames(pair["mic"](mic_clips)), flatten_frames(pair["acc"](acc_clips)), weights=weights)


# %% [markdown]
# Correlation on held-out audio can stay high while an encoder loses the calls, so it cannot select the checkpoint.
# Like every detector, an encoder keeps the checkpoint with the highest average precision on the validation frames. For
# an encoder that is the score of a *linear probe*: a logistic regression on its embedding of the training frames.


# %%
def train_encoders(method, fold_index):
    fold = folds[fold_index]
    pair = create_encoders(seed).to(torch_device)
    sampler = create_sampler(method, fold_index)
    frame_probability = teacher_logits[fold_index].sigmoid() if method == "fb-DCCA" else None
    compute_loss = partial(compute_correlation_loss, pair, sampler, settings.encoder_clips, frame_probability)
    validate = partial(compute_probe_validation_score, lambda block: compute_embedding(pair["mic"], block.mic), fold)
    train_network(method, "encoders", pair, compute_loss, validate, settings.encoder_steps)
    return pair


# %%
encoders = {}  # for each method, a pair for each fold
for method in ("DCCA", "b-DCCA", "fb-DCCA"):
    if method in selected:
        encoders[method] = [train_encoders(method, fold_index) for fold_index in range(len(folds))]

# %%
if encoders:
    curves = pd.concat(histories, ignore_index=True).query("network == 'encoders'").eval("correlation = -loss")
    fig, (left, right) = plt.subplots(1, 2)
    style = {"x": "step", "hue": "method", "palette": palette, "errorbar": None, "marker": "o"}
    sns.lineplot(curves, y="correlation", ax=left, **style)
    sns.lineplot(curves, y="validation", legend=False, ax=right, **style)
    left.set(xlabel="Step", ylabel=f"Training correlation (of {EMBEDDING_SIZE})")
    right.set(xlabel="Step", ylabel="Validation average precision")
    fig.suptitle(f"Training the encoders: {title}")

# %% [markdown]
# A higher correlation does not imply a better encoder: it can come from memorised clips, or from a shared sound that is
# not a call. The probe's score tells the two apart.
#
# The paper credits its gain to batches of higher entropy over vocal and silent frames. Here is that entropy, as the
# mean of 1,000 batches: by the true labels in the simulator, and otherwise by the teacher's.


# %%
def estimate_batch_entropy(method, fold_index):
    teacher_labels = teacher_logits[fold_index].sigmoid() > TEACHER_THRESHOLD
    labels = true_labels[fold_index] if dataset == "simulated" else teacher_labels
    torch.manual_seed(0)
    indices = create_sampler(method, fold_index).draw_indices(1000 * settings.encoder_clips)
    vocal_shares = labels.float().mean(dim=1)[indices].view(1000, -1).mean(dim=1)
    entropy_bits = torch.distributions.Bernoulli(vocal_shares).entropy().mean().item() / math.log(2)
    return {"method": method, "fold": fold_index + 1, "entropy_bits": entropy_bits}


unweighted = [name for name in encoders if name != "fb-DCCA"]
batches = pd.DataFrame(estimate_batch_entropy(name, index) for name in unweighted for index in range(len(folds)))
if unweighted:
    print(batches.round(1).to_string(index=False))

# %% [markdown]
# **Step 9.** The microphone encoder's output $H_1$ is the embedding, which we compress with a logarithm as we do
# spectrograms. Here are validation frames, on the two directions in which it varies most. What both sensors share
# is not only calls: wing flaps correlate just as well.


# %%
def draw_embedding(ax, encoder, shown_blocks):
    h1 = compute_embedding(encoder, blocks.concatenate_blocks(shown_blocks, "mic")).T
    frames = pd.DataFrame(PCA(2, random_state=0).fit_transform(h1), columns=["First component", "Second component"])
    frames["frame"] = ["vocal" if vocal else "silent" for vocal in blocks.concatenate_blocks(shown_blocks, "vocal")]
    style = {"hue": "frame", "palette": {"silent": "0.7", "vocal": "C3"}, "s": 9, "linewidth": 0}
    style["legend"] = ax.get_subplotspec().is_last_col()
    sns.scatterplot(frames.sort_values("frame"), x="First component", y="Second component", ax=ax, **style)


# %%
if encoders:
    fig, axes = plt.subplots(1, len(encoders), figsize=(9, 3.6), squeeze=False)
    for ax, (method, pairs) in zip(axes[0], encoders.items(), strict=True):
        draw_embedding(ax, pairs[0]["mic"], folds[0].validation[:2])
        ax.set_title(method)
    sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
    fig.suptitle(f"Embeddings: {title}")

# %% [markdown]
# ## Detection from the embeddings
#
# A DCRNN is trained on $H_1$ in place of the spectrogram (Sec. 5.3), with the encoder frozen. From here on the
# accelerometers are not used. The `untrained` control keeps the encoder at its random initial weights.

# %%
stages = ["Microphone\nspectrogram", "Encoder,\nfrozen", "Embedding,\n50 dimensions", "DCRNN"]
plots.draw_diagram([*stages, "Probability of\neach frame"])


# %%
def train_embedding_detector(method, fold, pair):
    return train_detector(method, fold, lambda block: compute_embedding(pair["mic"], block.mic), EMBEDDING_SIZE)


if "untrained" in selected:
    encoders["untrained"] = [create_encoders(seed).to(torch_device).eval() for _ in folds]
for method, pairs in encoders.items():
    detectors[method] = [train_embedding_detector(method, fold, pair) for fold, pair in zip(folds, pairs, strict=True)]
    detector_inputs[method] = spectrogram_input

# %% [markdown]
# If the teacher is good enough to balance by, why not train on its labels? The control `teacher-labels` is the DCRNN on
# the microphone's spectrogram, trained on the labelled audio and on the unlabelled audio with the teacher's labels. It
# takes as many steps as an encoder and its detector together.


# %%
def train_on_teacher_labels(teacher):
    pseudo_labelled = [
        replace(block, vocal=teacher.predict_logits(block).sigmoid() > TEACHER_THRESHOLD)
        for block in teacher.fold.unlabelled
    ]
    fold = replace(teacher.fold, train=teacher.fold.train + pseudo_labelled)
    steps = settings.encoder_steps + settings.detector_steps
    return train_detector("teacher-labels", fold, lambda block: block.mic, steps=steps)


if "teacher-labels" in selected:
    detectors["teacher-labels"] = [train_on_teacher_labels(teacher) for teacher in detectors["DCRNN*"]]
    detector_inputs["teacher-labels"] = spectrogram_input

# %% [markdown]
# The paper's future work (Sec. 8) is one model trained on both objectives at once. `end-to-end` adds the mean canonical
# correlation of a balanced batch to the detection loss. It takes a detector's number of steps, and in them draws as
# many unlabelled clips as b-DCCA does.


# %%
def train_end_to_end(fold_index, fold):
    pair = create_encoders(seed).to(torch_device)
    sampler = create_sampler("b-DCCA", fold_index)
    model = nn.Sequential(pair["mic"], DCRNN(EMBEDDING_SIZE, width=settings.width, dropout=dropout)).to(torch_device)
    detector = Detector(model, lambda block: block.mic, fold)
    compute_detection_loss = create_detection_loss(model, fold, detector.view)
    clip_count = max(1, round(settings.encoder_steps * settings.encoder_clips / settings.detector_steps))

    def compute_loss():
        return compute_detection_loss() + compute_correlation_loss(pair, sampler, clip_count) / EMBEDDING_SIZE

    networks = nn.ModuleList([model, pair["acc"]])
    validate = detector.compute_validation_score
    train_network("end-to-end", "detector", networks, compute_loss, validate, settings.detector_steps)
    return detector


if "end-to-end" in selected:
    detectors["end-to-end"] = [train_end_to_end(fold_index, fold) for fold_index, fold in enumerate(folds)]

# %% [markdown]
# ## Test, and save
#
# A [new method](../../docs/extending.md) adds its training cell above this one.

# %% tags=["nbval-ignore-output"]
if missing := [name for name in selected if name not in detectors]:
    raise NotImplementedError(f"METHODS has a row for {', '.join(missing)}, but no cell adds it to `detectors`")
if selected:
    evaluations = {name: [detector.evaluate_test_blocks() for detector in detectors[name]] for name in selected}
    tables = results.build_run_tables(evaluations, condition=condition, seed=seed)
    if histories:
        tables["training"] = pd.concat(histories)
    if len(batches):
        tables["batches"] = batches

# %% [markdown]
# A method's cost includes its teacher's, and its parameters are those that it uses at test time.


# %%
def list_costs(method, fold_index):
    counted = [method, "DCRNN*"] if METHODS[method].uses_teacher else [method]
    return [fold_costs[fold_index] for (name, _), fold_costs in costs.items() if name in counted]


def count_test_parameters(method):
    encoder_count = count_parameters(encoders[method][0]["mic"]) if method in encoders else 0
    return encoder_count + count_parameters(detectors[method][0].model)


# %% tags=["nbval-ignore-output"]
if selected:
    method_costs = {(name, index + 1): list_costs(name, index) for name in selected for index in range(len(folds))}
    tables |= build_cost_tables(method_costs, {name: count_test_parameters(name) for name in selected})
    models, metadata = collect_weights(detectors, encoders, detector_inputs)
    writer.save(tables, models, device=torch_device, skipped=skipped, metadata=metadata)
print(title)
read_csv(writer.run_directory / "table.csv").round(2)
