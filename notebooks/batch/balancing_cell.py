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
# # One cell of the balancing map
#
# This job trains one seed of one cell of the map that [06_when_it_helps](../birds/06_when_it_helps.ipynb) shows. The
# seed draws the audio, the teacher and the encoders. Eq. 4, the sampler and the losses are those of
# [03_dcca_vs_bdcca](../birds/03_dcca_vs_bdcca.ipynb), whose `definition` cells it executes.
#
# The `quick` budget only demonstrates the steps, and its scores mean nothing. [sweep](sweep.ipynb) runs every cell and
# seed at the `standard` budget with `grid = "balancing"`.
#
# **Reads** the simulated cage, or what it fetches: `finch-pairs` (Gu et al., Apache-2.0) and ESC-10 (Piczak, CC BY
# 3.0). **Writes** a run directory under `output_dir`, and `probe.csv` of all the runs there.

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs-constructed"
budget = "quick"  # or "standard"
vocal_percent = 16
wing_flaps = True  # on real sound: transients added to both sensors
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/balancing/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name

# %%
from functools import partial

import pandas as pd
import torch

from earmark.birds.models import DCRNN, apply_by_clip
from earmark.io.tables import read_csv
from earmark.training import train_model
from earmark_studies.birds.dcca.blocks import PairedClips, concatenate_blocks, list_full_clips
from earmark_studies.birds.dcca.cpu_kernels import enable_cpu_kernels
from earmark_studies.birds.dcca.definitions import load_definitions
from earmark_studies.birds.dcca.detectors import Detector, Trainer
from earmark_studies.birds.dcca.probe import classify_frames, compute_probe_scores, describe_components
from earmark_studies.birds.experiments import BalancingExperiment, PaperExperiment
from earmark_studies.birds.results import write_probe_table

# %%
experiment = BalancingExperiment.from_namespace(globals())
settings = experiment.sizes
trainer = Trainer(experiment)
definitions = load_definitions()
folds = [] if trainer.writer.is_finished() else experiment.load_folds()

# %% [markdown]
# ## The teacher and the four losses
#
# The teacher is DCRNN* without dropout. No method uses the true labels of the unlabelled clips. If a sampler draws clip
# $i$ with probability $p_i$, its *effective clip count* is $1 / \sum_i p_i^2$: the number of equally likely clips that
# would repeat as often.


# %%
def train_teacher(fold):
    torch.manual_seed(seed)
    return trainer.fit_detector("DCRNN*", Detector(DCRNN().to(trainer.device), lambda block: block.acc, fold))


def create_losses(teacher):
    """Return each method's loss as a function of the encoders and the batch size, and a description of the bins."""
    clips = PairedClips(list_full_clips(teacher.fold.unlabelled), trainer.device)
    logits = definitions.predict_clip_logits(teacher)
    clip_bins = definitions.assign_bins(definitions.count_vocal_frames(logits), PaperExperiment.bins)
    balanced = definitions.BalancedSampler(clips, clip_bins)
    uniform = definitions.BalancedSampler(clips, torch.ones_like(clip_bins))
    losses = {
        "DCCA": partial(definitions.compute_correlation_loss, sampler=uniform),
        "b-DCCA": partial(definitions.compute_correlation_loss, sampler=balanced),
        "fb-DCCA": partial(definitions.compute_frame_balanced_loss, sampler=uniform, logits=logits),
        "DCCA-top5": partial(definitions.compute_correlation_loss, sampler=uniform, top=5),
    }
    probabilities = balanced.clip_weights / balanced.clip_weights.sum()
    return losses, {"clips": len(clips), "effective_clips": 1 / probabilities.square().sum().item()}


# %% [markdown]
# ## The encoders
#
# The score is the average precision of the linear probe on the last step's embedding. Four checkpoints are scored, to
# show what stopping earlier would give. The same probe on the spectrogram is the baseline.

# %%
SCORED_PARTS = ("validation", "test")


def train_encoders(method, compute_loss, fold):
    """Return the last step's encoders, and the probe's scores at each checkpoint."""
    pair = enable_cpu_kernels(definitions.create_encoders(seed).to(trainer.device))
    scores = []

    def validate():
        scores.append(compute_probe_scores(definitions.create_embedding_view(pair), fold, SCORED_PARTS))
        return scores[-1]["validation"]

    compute_batch_loss = partial(compute_loss, pair, clip_count=settings.encoder_clips)
    schedule = {"steps": settings.encoder_steps, "learning_rate": settings.encoder_rate, "validation_count": 4}
    history = train_model(pair, compute_batch_loss, **schedule, validate=validate, keep_best=False, label=method)
    return pair, pd.DataFrame(scores).assign(step=history.step)


# %%
curves = []
teacher_rows = []
encoders = {}  # those of the last fold
for fold_number, fold in enumerate(folds, 1):
    teacher = train_teacher(fold)
    losses, bin_description = create_losses(teacher)
    teacher_rows.append({"validation": teacher.compute_validation_score()} | bin_description)
    baseline = pd.DataFrame([compute_probe_scores(lambda block: block.mic, fold, SCORED_PARTS)])
    curves.append(baseline.assign(step=settings.encoder_steps, method="spectrogram", fold=fold_number))
    for method, compute_loss in losses.items():
        encoders[method], scores = train_encoders(method, compute_loss, fold)
        curves.append(scores.assign(method=method, fold=fold_number))

# %% [markdown]
# ## The canonical components
#
# The simulator knows which frames hold a call and which a wing flap. We record how strongly each canonical component of
# the test embeddings responds to either.

# %%
tables = {}
if folds and dataset == "simulated" and wing_flaps:
    frame_masks = classify_frames(folds[0].test, vocal_percent / 100)
    spectrograms = {view: concatenate_blocks(folds[0].test, view) for view in ("mic", "acc")}
    responses = []
    for method, pair in encoders.items():
        h1, h2 = (apply_by_clip(pair[view], spectrogram).T for view, spectrogram in spectrograms.items())
        responses.append(describe_components(h1, h2, frame_masks).round(3).assign(method=method, seed=seed))
    tables["components"] = pd.concat(responses)

# %% [markdown]
# ## Save
#
# With two folds, a method's score is the mean over them.

# %%
if folds:
    tables |= {"curves": pd.concat(curves).assign(seed=seed), "teacher": pd.DataFrame(teacher_rows)}
    last_scores = tables["curves"].query("step == @settings.encoder_steps").groupby(["method", "seed"], sort=False)
    tables["table"] = last_scores.test.mean().rename("average_precision").reset_index()
    tables["table"].insert(0, "vocal_percent", vocal_percent)
    tables["table"].insert(1, "wing_flaps", wing_flaps)
    trainer.writer.save(tables, {}, device=trainer.device)
write_probe_table(experiment.output_directory)
print("probe.csv has the columns", ", ".join(read_csv(experiment.output_directory / "probe.csv")))

# %% tags=["nbval-ignore-output"]
read_csv(trainer.writer.run_directory / "table.csv").round(2)
