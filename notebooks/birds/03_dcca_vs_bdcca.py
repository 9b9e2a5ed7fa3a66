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
# better detector for the microphone alone? This notebook trains the four rows of Kumar et al.'s Table 1, following
# their Algorithm 1 step by step. Our variants and controls come after that.
#
# **Reads** the simulated cage, [your own directory](../../docs/train.md), or what it fetches: `finch-pairs` (Gu et
# al., Apache-2.0), `finch-song` (Koch et al., MIT) or the paper's `tworadiobirds`. **Writes** a run directory under
# `output_dir`. **Next:** [04_table](04_table.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs", "finch-pairs-constructed", "finch-song", "tworadiobirds", a directory
budget = "quick"  # or "standard", "paper"
condition = "clean"  # or "noisy", "very-noisy"
methods = "DCRNN DCRNN* DCCA b-DCCA fb-DCCA teacher-labels"  # also "DCCA-top5", "untrained", "end-to-end"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/birds/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name

# A first reading needs none of these options.
bins = 10  # B in Eq. 4
mapping = "count"  # or "sqrt", "square", "softplus"; "labels" bins the simulator's clips by their true labels
labelled_percent = 100  # of each training block; validation audio stays whole
split = "time"  # "random" and "copied" leak on purpose; see 06_when_it_helps
vocal_percent = 8  # "simulated" and "finch-pairs-constructed" only
unlabelled_minutes = 0  # simulator only; 0: as the budget has it
wing_flaps = True  # "simulated" and "finch-pairs-constructed" only
detector_steps = 0  # 0: as the budget has it
encoder_steps = 0  # 0: as the budget has it
dropout = 0.2  # of the GRU's input, in steps of 0.1
ignore = ""  # your own directory only: labels to leave out, such as "n,-"

# %% tags=["definition"]
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from scipy.stats import entropy
from torch import nn

from earmark.birds.features import BAND_COUNT, CLIP_FRAMES, split_clips
from earmark.birds.models import DCRNN, EMBEDDING_SIZE, Encoder, compute_embedding
from earmark.losses import cca_loss
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.dcca.blocks import PairedClips, list_full_clips
from earmark_studies.birds.dcca.detectors import Detector, Trainer, create_detection_loss
from earmark_studies.birds.dcca.probe import compute_probe_scores, flatten_frames
from earmark_studies.birds.experiments import PaperExperiment
from earmark_studies.birds.methods import METHODS, select_methods
from earmark_studies.runs import format_caption

# %%
experiment = PaperExperiment.from_namespace(globals())  # raises ValueError for an invalid parameter
settings = experiment.sizes
trainer = Trainer(experiment)  # runs Adam, keeps the best checkpoint, and records each training
train_network = trainer.train_network
title = plots.escape_math(f"{format_caption(dataset, budget)}, {condition}")
plots.use_style()

# %% [markdown]
# ## The data
#
# The audio is split by recording or by time before anything else. A *fold* is one such split, and a *block* is a span
# of one recording, with both spectrograms and its labels. The validation blocks select each network's checkpoint and
# threshold, and the test blocks are used once, at the end. A method that the data cannot support is skipped.

# %%
folds = experiment.load_folds()
selected, skipped = select_methods(methods.split(), folds[0].list_resources())
if trainer.writer.is_finished():
    selected = []
    print("This run is finished. Set overwrite = True to replace it.")
uses_unlabelled = any("unlabelled" in METHODS[name].requires for name in selected)
pd.DataFrame([fold.get_durations() for fold in folds], index=range(1, len(folds) + 1)).rename_axis("seconds in fold")

# %% [markdown]
# ## The detector
#
# The DCRNN (Sec. 5.1) gives each frame a probability of being vocal. Its convolutions pool over bands and never over
# time, so each of a clip's 375 frames keeps its own output. The shapes are (channels, frames, bands) up to the GRU,
# whose two directions are multiplied before the last layer.

# %%
figures.describe_layers(DCRNN(width=settings.width), torch.zeros(1, BAND_COUNT, CLIP_FRAMES))

# %% [markdown]
# It trains on the binary cross-entropy of the labelled frames, in which we count vocal ones three times. The row DCRNN
# takes the microphone. DCRNN* is the same network on the accelerometers: no competitor, as birds seldom wear them, but
# the *teacher* of Algorithm 1.


# %%
def train_detector(method, fold, view, band_count=BAND_COUNT):
    """Train a DCRNN on `view(block)`, which has `band_count` rows."""
    torch.manual_seed(seed)
    model = DCRNN(band_count, width=settings.width, dropout=dropout).to(trainer.device)
    return trainer.fit_detector(method, Detector(model, view, fold))


detectors = {}  # for each method, a Detector for each fold
if "DCRNN" in selected:
    detectors["DCRNN"] = [train_detector("DCRNN", fold, lambda block: block.mic) for fold in folds]
if "DCRNN*" in selected or uses_unlabelled:
    detectors["DCRNN*"] = [train_detector("DCRNN*", fold, lambda block: block.acc) for fold in folds]

# %% [markdown]
# ## Algorithm 1
#
# DCCA trains an encoder for each sensor so that their outputs correlate ([02_cca](02_cca.ipynb)), and needs no labels.
# But most frames are silent, so its batches hold few calls. b-DCCA lets the teacher estimate how vocal each unlabelled
# clip is, sorts the clips into bins by that, and draws from all bins equally.

# %%
stages = ["Unlabelled\nclips", "Teacher counts\nvocal frames", "Bins,\nEq. 4", "Balanced\nbatch"]
plots.draw_diagram(*([*stages, f"{view}\nencoder", "Correlation,\nEq. 5"] for view in ("Microphone", "Accelerometer")))

# %% [markdown]
# ### Steps 1 to 3: count each clip's vocal frames
#
# The teacher gives each frame of a 4 s clip a probability $\hat y^a_t$, and
#
# $$m = \sum_t [\hat y^a_t > 0.6].$$
#
# That is the mapping `count`. The paper's future work (Sec. 8) is to try others.

# %% tags=["definition"]
TEACHER_THRESHOLD = 0.6


def predict_clip_logits(teacher):
    return torch.cat([split_clips(logits) for logits in teacher.unlabelled_logits])


def count_vocal_frames(logits):
    return (logits.sigmoid() > TEACHER_THRESHOLD).sum(dim=1)


MAPPINGS = {  # from (clips, frames) logits to each clip's m
    "count": count_vocal_frames,
    "sqrt": lambda logits: count_vocal_frames(logits).sqrt(),
    "square": lambda logits: count_vocal_frames(logits).square(),
    "softplus": lambda logits: nn.functional.softplus(logits).sum(dim=1),
}

# %%
if uses_unlabelled:
    unlabelled_clips = [PairedClips(list_full_clips(fold.unlabelled), trainer.device) for fold in folds]
    teacher_logits = [predict_clip_logits(teacher) for teacher in detectors["DCRNN*"]]
    example_clip = figures.find_example_clip(folds[0].validation)
    probability = detectors["DCRNN*"][0].predict_probability([example_clip])
    figures.draw_predictions(example_clip, probability, TEACHER_THRESHOLD, title=f"A validation clip: {title}")

# %% [markdown]
# The teacher follows the calls, which are plain in the accelerometers and faint in the microphone. It ignores the
# simulator's wing flaps, the stripes that fill every band of both sensors.
#
# ### Step 4: sort the clips into bins
#
# With $M$ the largest $m$, a clip goes to one of $B$ bins:
#
# $$n = \left\lceil \frac{m}{M} B \right\rceil \qquad \text{(Eq. 4)}$$


# %% tags=["definition"]
def assign_bins(m, bin_count):
    """Return each clip's bin n, from 1 to `bin_count`. Clips with m = 0 join bin 1."""
    if not m.any():
        raise ValueError(
            "The teacher found no vocal frame in the unlabelled clips, so M = 0 and Eq. 4 is undefined. "
            "Raise detector_steps, or give unlabelled audio that holds calls"
        )
    return (m.double() * bin_count / m.max()).ceil().long().clamp(1, bin_count)


# %% [markdown]
# ### Steps 5 and 6: draw from all bins equally
#
# A clip in a bin of $N_n$ clips then has probability $\propto 1 / N_n$. A bin is *thin* if it holds less than an equal
# share of the clips. Its clips are drawn often, so SpecAugment masks a span of their bands and of their frames. Plain
# DCCA is the same sampler with one bin: that is the only difference between the two.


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
        return self.clips.load_views(indices, is_masked=self.is_thin[indices])


# %%
def compute_clip_bins(fold_index):
    if mapping == "labels":
        return assign_bins(unlabelled_clips[fold_index].vocal.sum(dim=1), bins)
    return assign_bins(MAPPINGS[mapping](teacher_logits[fold_index]), bins)


def create_sampler(fold_index, *, is_balanced):
    clips = unlabelled_clips[fold_index]
    return BalancedSampler(clips, compute_clip_bins(fold_index) if is_balanced else torch.ones(len(clips), dtype=int))


# %%
if "b-DCCA" in selected:
    torch.manual_seed(seed)
    samplers = {"DCCA": create_sampler(0, is_balanced=False), "b-DCCA": create_sampler(0, is_balanced=True)}
    draws = {name: sampler.draw_indices(5000) for name, sampler in samplers.items()}
    figures.draw_bins({name: compute_clip_bins(0)[draws[name]] for name in draws}, title=f"Fig. 3, the bins: {title}")
    first_batches = {name: sampler.load_views(draws[name][:8])[1] for name, sampler in samplers.items()}
    figures.draw_batches(first_batches, title=f"The accelerometers in one batch of each sampler: {title}")

# %% [markdown]
# DCCA's bars are the sizes of the bins, and b-DCCA's are level over the bins that hold a clip. Its batches hold
# more calls, and blank stripes where SpecAugment masked a clip. Wide grey stripes are the accelerometers' radio noise.
# The paper credits its gain to the higher entropy of vocal and silent frames in such a batch. Here is the mean over
# 1,000 batches; half vocal would give 1 bit.


# %%
def measure_batch_entropy(method, fold_index):
    """Count by the true labels in the simulator, and otherwise by the teacher's."""
    is_vocal = teacher_logits[fold_index].sigmoid() > TEACHER_THRESHOLD
    is_vocal = unlabelled_clips[fold_index].vocal if dataset == "simulated" else is_vocal
    torch.manual_seed(0)
    indices = create_sampler(fold_index, is_balanced=method == "b-DCCA").draw_indices(1000 * settings.encoder_clips)
    vocal_fractions = is_vocal.float().mean(dim=1)[indices].view(1000, -1).mean(dim=1)
    return method, fold_index + 1, entropy([vocal_fractions, 1 - vocal_fractions], base=2).mean()


rows = [measure_batch_entropy(name, i) for name in ("DCCA", "b-DCCA") if name in selected for i in range(len(folds))]
batches = pd.DataFrame(rows, columns=["method", "fold", "entropy_bits"])
batches.astype({"entropy_bits": float}).round(1)

# %% [markdown]
# ### Step 7: train the encoders
#
# Each sensor has an encoder $f_\theta$. It treats the 257 bands as channels and convolves over time alone, so each
# frame becomes 50 numbers. The shapes are (channels, 1, frames).

# %%
figures.describe_layers(Encoder(), torch.zeros(1, BAND_COUNT, CLIP_FRAMES))

# %% [markdown]
# Both are trained to maximise $\mathrm{corr}(f_{\theta_1}(X^m), f_{\theta_2}(X^a))$ (Eq. 5), with each frame of the
# batch as one sample. Every method starts from the same weights and takes the same number of steps.


# %% tags=["definition"]
def create_encoders(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"mic": Encoder(), "acc": Encoder()})


def embed_batch(pair, sampler, indices):
    """Return H1 and H2, each (frames, 50)."""
    mic_clips, acc_clips = sampler.load_views(indices)
    return flatten_frames(pair["mic"](mic_clips)), flatten_frames(pair["acc"](acc_clips))


def compute_correlation_loss(pair, sampler, clip_count, top=None):
    return cca_loss(*embed_batch(pair, sampler, sampler.draw_indices(clip_count)), top=top)


def create_embedding_view(pair):
    return lambda block: compute_embedding(pair["mic"], block.mic)


# %% [markdown]
# Correlation can keep rising while an encoder loses the calls, so it cannot select the checkpoint. A *linear probe*
# can: we fit a logistic regression to the embedding of the training frames, and take its average precision on the
# validation frames.


# %%
def train_encoders(method, fold_index, compute_loss=compute_correlation_loss, **loss_options):
    pair = create_encoders(seed).to(trainer.device)
    sampler = create_sampler(fold_index, is_balanced=method == "b-DCCA")
    compute_batch_loss = partial(compute_loss, pair, sampler, settings.encoder_clips, **loss_options)

    def validate():
        return compute_probe_scores(create_embedding_view(pair), folds[fold_index])["validation"]

    train_network(method, "encoders", pair, compute_batch_loss, validate, settings.encoder_steps)
    return pair


encoders = {}  # for each method, a pair for each fold
for method in ("DCCA", "b-DCCA"):
    if method in selected:
        encoders[method] = [train_encoders(method, fold_index) for fold_index in range(len(folds))]

# %% [markdown]
# A quick run ends before the methods part, so these are the curves of **recorded** runs, in a simulated cage with rare
# calls and wing flaps. Each line is a seed.

# %%
recorded_runs = results.load_study("balancing-detector")
figures.draw_encoder_curves(recorded_runs.read_table("training", "seed"), title=f"Recorded: {recorded_runs.caption}")

# %% [markdown]
# The correlation rises in every run, but the probe's score rises only in two of b-DCCA's eight, and in none of DCCA's.
# [06_when_it_helps](06_when_it_helps.ipynb) shows what the encoders learn instead.
#
# ### Steps 9 and 10: embed the labelled audio
#
# The microphone encoder's output $H_1$ is the embedding. We compress it with a logarithm, as we do spectrograms. From
# here on the accelerometers are not used.

# %%
if "b-DCCA" in encoders:
    embedding = compute_embedding(encoders["b-DCCA"][0]["mic"], example_clip.mic)
    figures.draw_embedding(example_clip, embedding, title=f"b-DCCA on the same clip: {title}")

# %% [markdown]
# Dark is a high output. The microphone's noise is gone from most rows, as the accelerometers do not share it. In the
# simulator the rows respond to the louder calls, and most of all to a wing flap. The softest calls are lost.
#
# ## Detection from the embedding
#
# A DCRNN is trained on $H_1$ in place of the spectrogram (Sec. 5.3), with the encoder frozen. That completes the paper.


# %%
def train_embedding_detectors(method):
    views = map(create_embedding_view, encoders[method])
    return [train_detector(method, fold, view, EMBEDDING_SIZE) for fold, view in zip(folds, views, strict=True)]


for method in encoders:
    detectors[method] = train_embedding_detectors(method)

# %% [markdown]
# ## Beyond the paper
#
# ### Two other remedies for rare calls
#
# **fb-DCCA** balances frames, not clips. Even a clip of the top bin is mostly silence, and drawing the few such clips
# often discards most of the audio. So fb-DCCA draws clips uniformly, and weights the frames in the means and
# covariances of the loss. It takes the first 30 frames of a batch that the teacher calls vocal. If those are a fraction
# $q$ of the batch, each gets the weight
#
# $$w = \min\left(\frac{1 - q}{q}, 99\right),$$
#
# and every other frame gets 1. In a batch of eight clips, 30 frames thus carry half of the weight. Spread over all the
# vocal frames, that weight is too thin where calls are common, and the encoders learn the wing flaps again.

# %% tags=["definition"]
WEIGHTED_FRAME_COUNT = 30
MAX_VOCAL_WEIGHT = 99


def compute_frame_weights(probability):
    """Map the teacher's probability for each frame of a batch to its weight."""
    is_vocal = probability > TEACHER_THRESHOLD
    is_weighted = is_vocal & (is_vocal.cumsum(0) <= WEIGHTED_FRAME_COUNT)
    q = is_weighted.float().mean()
    return torch.where(is_weighted, ((1 - q) / q).clamp(1, MAX_VOCAL_WEIGHT), 1)


def compute_frame_balanced_loss(pair, sampler, clip_count, logits):
    indices = sampler.draw_indices(clip_count)
    weights = compute_frame_weights(logits[indices].sigmoid().flatten())
    return cca_loss(*embed_batch(pair, sampler, indices), weights=weights)


# %% [markdown]
# **DCCA-top5** is plain DCCA on its five largest correlations, in place of all 50. It needs no teacher.

# %%
if "fb-DCCA" in selected:
    encoders["fb-DCCA"] = [
        train_encoders("fb-DCCA", fold_index, compute_frame_balanced_loss, logits=logits)
        for fold_index, logits in enumerate(teacher_logits)
    ]
    detectors["fb-DCCA"] = train_embedding_detectors("fb-DCCA")
if "DCCA-top5" in selected:
    encoders["DCCA-top5"] = [train_encoders("DCCA-top5", fold_index, top=5) for fold_index in range(len(folds))]
    detectors["DCCA-top5"] = train_embedding_detectors("DCCA-top5")

# %% [markdown]
# ### Two controls
#
# If the teacher is good enough to balance by, why not train on its labels? **`teacher-labels`** is the DCRNN on the
# microphone's spectrogram, with the same number of steps, but its training audio includes the unlabelled blocks with
# the teacher's labels. **`untrained`** asks what CCA adds at all: its encoder keeps its random initial weights.


# %%
def train_on_teacher_labels(teacher):
    pseudo_labelled = [
        replace(block, vocal=logits.sigmoid() > TEACHER_THRESHOLD)
        for block, logits in zip(teacher.fold.unlabelled, teacher.unlabelled_logits, strict=True)
    ]
    fold = replace(teacher.fold, train=teacher.fold.train + pseudo_labelled)
    return train_detector("teacher-labels", fold, lambda block: block.mic)


if "teacher-labels" in selected:
    detectors["teacher-labels"] = [train_on_teacher_labels(teacher) for teacher in detectors["DCRNN*"]]
if "untrained" in selected:
    encoders["untrained"] = [create_encoders(seed).to(trainer.device).eval() for _ in folds]
    detectors["untrained"] = train_embedding_detectors("untrained")

# %% [markdown]
# ### The paper's future work
#
# Sec. 8 proposes one model that is trained on both objectives at once. **`end-to-end`** adds the mean canonical
# correlation of a balanced batch to the detection loss. It takes a detector's number of steps, and in them draws as
# many unlabelled clips as b-DCCA does.


# %%
def train_end_to_end(fold_index, fold):
    pair = create_encoders(seed)
    model = nn.Sequential(pair["mic"], DCRNN(EMBEDDING_SIZE, width=settings.width, dropout=dropout))
    networks = nn.ModuleList([model, pair["acc"]]).to(trainer.device)
    detector = Detector(model, lambda block: block.mic, fold)
    sampler = create_sampler(fold_index, is_balanced=True)
    compute_detection_loss = create_detection_loss(model, fold, detector.view)
    clip_count = max(1, round(settings.encoder_steps * settings.encoder_clips / settings.detector_steps))

    def compute_loss():
        return compute_detection_loss() + compute_correlation_loss(pair, sampler, clip_count) / EMBEDDING_SIZE

    validate = detector.compute_validation_score
    train_network("end-to-end", "detector", networks, compute_loss, validate, settings.detector_steps)
    return detector


if "end-to-end" in selected:
    detectors["end-to-end"] = [train_end_to_end(fold_index, fold) for fold_index, fold in enumerate(folds)]

# %% [markdown]
# ## Test, and save
#
# Each detector takes its threshold from the validation blocks, and is then scored by frame on the test blocks. A
# [new method](../../docs/extending.md) adds its training cell above this one.

# %% tags=["nbval-ignore-output"]
if selected:
    trainer.save_run(selected, detectors, encoders, skipped, batches)
run = results.load_runs(trainer.writer.run_directory)
print(title, results.describe_budget(run), sep="\n")
run.read_table("table").round(2)
