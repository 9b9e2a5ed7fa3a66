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
# The balancing map has 2, 4, 8 and 16% vocal time, with and without wing flaps, a loud sound in both sensors. This
# notebook trains one cell of it: DCCA, b-DCCA and fb-DCCA for every seed. Eq. 4, the sampler and the frame weights are
# those of [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb), whose `definition` cells it executes.
# [06_when_it_helps](06_when_it_helps.ipynb) shows the recorded cells.
#
# The `quick` budget below only demonstrates the steps, and its scores mean nothing. `standard` takes eight seeds and
# 600 steps. [batch/sweep](../batch/sweep.ipynb) runs all the cells with `grid = "balancing"`.
# `finch-pairs-constructed` repeats a cell on real sound in a constructed scene: `finch-pairs`, lengthened with its own
# quiet stretches, and with ESC-10 transients in place of the wing flaps. Its eight runs of each method are four seeds
# in each of two folds.
#
# **Reads** the simulated cage, or what it fetches: `finch-pairs` (Gu et al., Apache-2.0) and ESC-10 (Piczak, CC BY
# 3.0). **Writes** a run directory under `output_dir`, and `probe.csv` of all the cells there. **Next:**
# [11_general_detector](11_general_detector.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs-constructed"
budget = "quick"  # or "standard"
vocal_percent = 16
wing_flaps = True  # on real sound: transients added to both sensors
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/balancing/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name

# %%
import itertools
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

from earmark.io.tables import read_csv
from earmark.training import select_device, train_model
from earmark_studies import plots
from earmark_studies.birds.data.catalog import load_folds
from earmark_studies.birds.dcca import blocks
from earmark_studies.birds.dcca.cpu_kernels import DCRNN
from earmark_studies.birds.dcca.definitions import load_definitions
from earmark_studies.birds.dcca.detectors import Detector, create_detection_loss
from earmark_studies.birds.dcca.probe import (
    classify_frames,
    describe_components,
    fit_probe,
    flatten_frames,
    score_probe,
)
from earmark_studies.birds.experiments import MAP_CONDITIONS, OPTIONS, BalancingExperiment
from earmark_studies.birds.methods import get_palette
from earmark_studies.birds.results import ENCODER_METHODS, write_probe_table
from earmark_studies.runs import format_caption

# %%
experiment = BalancingExperiment.from_namespace(globals())
writer = experiment.create_writer()
settings = experiment.sizes
torch_device = select_device(device)
definitions = load_definitions()
plots.use_style()

# %%
scene = {"vocal_share": vocal_percent / 100, "wing_flaps": wing_flaps}
folds = []  # a finished run is not trained again
if not writer.is_finished():
    folds = load_folds(dataset, MAP_CONDITIONS[dataset], settings.minutes, **scene)
for fold in folds:
    blocks.check_labels(fold)

# %% [markdown]
# ## The teacher
#
# One DCRNN* for each fold labels the unlabelled clips, for all seeds. No method uses their true labels.


# %%
def train_teacher(fold):
    torch.manual_seed(0)
    teacher = Detector(DCRNN().to(torch_device), lambda block: block.acc, fold)
    compute_loss = create_detection_loss(teacher.model, fold, teacher.view)
    schedule = {"steps": settings.teacher_steps, "learning_rate": settings.teacher_rate, "validation_count": 5}
    train_model(teacher.model, compute_loss, **schedule, validate=teacher.compute_validation_score, label="Teacher")
    return teacher


teachers = [train_teacher(fold) for fold in folds]

# %% [markdown]
# ## The probe
#
# The score is the average precision of a logistic regression on the logarithm of the frozen microphone embedding. It is
# fitted to the training frames, and needs no threshold. The same probe on the spectrogram is the baseline.


# %%
def load_labelled_clips(fold):
    """Return the microphone's and the accelerometers' clips, and their frames' labels, for each labelled part."""
    parts = {}
    for part in ("train", "validation", "test"):
        clips = blocks.list_full_clips(getattr(fold, part))
        mic, acc = blocks.PairedClips(clips, torch_device).load_views(torch.arange(len(clips)))
        parts[part] = {"mic": mic, "acc": acc, "vocal": blocks.concatenate_blocks(clips, "vocal")}
    return parts


def compute_probe_scores(samples, labelled):
    """`samples` has (frames, dimensions) features for each part."""
    probe = fit_probe(samples["train"].T, labelled["train"]["vocal"])
    return {part: score_probe(probe, samples[part].T, labelled[part]["vocal"]) for part in ("validation", "test")}


# %%
@torch.no_grad()
def embed_clips(encoder, clips):
    return torch.cat([flatten_frames(encoder(batch)).cpu() for batch in clips.split(8)])


def probe_encoder(encoder, labelled):
    embeddings = {part: (1000 * embed_clips(encoder, clips["mic"])).log1p() for part, clips in labelled.items()}
    return compute_probe_scores(embeddings, labelled)


# %% [markdown]
# ## The encoders
#
# Each seed has its own initial weights and batches. The last step's encoder is the one that counts; the scores at
# earlier checks are recorded too.


# %%
def create_loss(method, pair, clips, teacher_logits):
    clip_bins = torch.ones(len(teacher_logits), dtype=int)
    if method == "b-DCCA":
        clip_bins = definitions.assign_bins(definitions.MAPPINGS["count"](teacher_logits), OPTIONS["bins"])
    sampler = definitions.BalancedSampler(clips, clip_bins)
    frame_probability = teacher_logits.sigmoid() if method == "fb-DCCA" else None
    return partial(definitions.compute_correlation_loss, pair, sampler, settings.encoder_clips, frame_probability)


# %%
def train_encoders(method, seed, clips, teacher_logits, labelled):
    """Return the last step's encoders, and the probe's scores at each check."""
    pair = definitions.create_encoders(seed).to(torch_device)
    checks = []

    def record_scores():
        checks.append(probe_encoder(pair["mic"], labelled))
        return len(checks)  # increasing, so that the last checkpoint is kept

    schedule = {
        "steps": settings.encoder_steps,
        "learning_rate": settings.encoder_rate,
        "validation_count": settings.checks,
    }
    compute_loss = create_loss(method, pair, clips, teacher_logits)
    history = train_model(pair, compute_loss, **schedule, validate=record_scores, label=f"{method}, seed {seed}")
    return pair, pd.DataFrame(checks).assign(seed=seed, step=history.step)


# %%
curves = []
trained = {}  # the last fold's encoders
for fold_number, teacher in enumerate(teachers, 1):
    labelled = load_labelled_clips(teacher.fold)
    spectrograms = {part: flatten_frames(clips["mic"]).cpu() for part, clips in labelled.items()}
    baseline = compute_probe_scores(spectrograms, labelled) | {"step": settings.encoder_steps, "fold": fold_number}
    curves.append(pd.DataFrame({"seed": range(settings.seed_count)} | baseline).assign(method="spectrogram"))
    unlabelled = blocks.PairedClips(blocks.list_full_clips(teacher.fold.unlabelled), torch_device)
    teacher_logits = definitions.predict_clip_logits(teacher)
    for method, seed in itertools.product(ENCODER_METHODS, range(settings.seed_count)):
        trained[method, seed], scores = train_encoders(method, seed, unlabelled, teacher_logits, labelled)
        curves.append(scores.assign(method=method, fold=fold_number))

# %% [markdown]
# ## The canonical components
#
# The simulator knows which frames hold a call and which a wing flap. For every seed we record how strongly each
# canonical component of the test embeddings responds to either.

# %%
responses = []
if folds and dataset == "simulated":
    frame_masks = classify_frames(folds[0].test, **scene)
    for (method, seed), pair in trained.items():
        h1, h2 = (embed_clips(pair[view], labelled["test"][view]) for view in ("mic", "acc"))
        responses.append(describe_components(h1, h2, frame_masks).round(3).assign(method=method, seed=seed))

# %% [markdown]
# ## Save
#
# With two folds, a seed's score is the mean over them. The probe on the spectrogram has no random element, so its seeds
# are equal.

# %%
if folds:
    tables = {"curves": pd.concat(curves)} | ({"components": pd.concat(responses)} if responses else {})
    last_scores = tables["curves"].query("step == @settings.encoder_steps").groupby(["method", "seed"], sort=False)
    table = last_scores.test.mean().rename("average_precision").reset_index()
    table.insert(0, "vocal_percent", vocal_percent)
    table.insert(1, "wing_flaps", wing_flaps)
    teacher_scores = pd.DataFrame({"validation": [teacher.compute_validation_score() for teacher in teachers]})
    writer.save(tables | {"table": table, "teacher": teacher_scores}, {}, device=torch_device)
write_probe_table(writer.run_directory.parent)
print("probe.csv has the columns", ", ".join(read_csv(writer.run_directory.parent / "probe.csv")))

# %%
table = read_csv(writer.run_directory / "table.csv")
ax = sns.swarmplot(table, x="method", y="average_precision", hue="method", palette=get_palette(table.method))
ax.set(xlabel="", ylabel="Average precision", ylim=(0, 1), title=f"One dot a seed: {format_caption(dataset, budget)}")
plt.show()

# %% [markdown]
# Every canonical component counts once in the loss, whatever it responds to. These are the components of the runs with
# the lowest and the highest score. Each has a root mean square of 1 over all test frames; the lines show it in the
# frames of a call, of a wing flap and of neither.

# %%
if dataset == "simulated":
    run_scores = table.query("method != 'spectrogram'").set_index(["method", "seed"]).average_precision
    run_components = read_csv(writer.run_directory / "components.csv").groupby(["method", "seed"])
    fig, axes = plt.subplots(1, 2, sharey=True)
    for ax, run in zip(axes, [run_scores.idxmin(), run_scores.idxmax()], strict=True):
        lines = run_components.get_group(run).set_index("component")[["call", "wing_flap", "background"]]
        sns.lineplot(lines, palette=["C3", "C0", "0.6"], dashes=False, ax=ax)
        ax.set(xlabel="Canonical component, by correlation", ylabel="Root mean square")
        ax.set_title("{}, seed {}: average precision {:.2f}".format(*run, run_scores[run]))
    fig.suptitle(format_caption(dataset, budget))
