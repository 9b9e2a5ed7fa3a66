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
# # Beyond the paper: the `earmark` detector
#
# The paper uses the accelerometers to learn a *representation*. We use them to get *labels*, start from a network that
# was pre-trained on other birds, and augment the few calls that we have. This notebook trains that detector for one
# cage, beside a baseline that needs no training. Its last part shows the recorded results on real finches.
#
# **Reads** the simulated cage, [your own directory](../../docs/own-audio.md), or what it fetches: `finch-pairs` (Gu et
# al., Apache-2.0), `finch-song` (Koch et al., MIT) or the paper's `tworadiobirds`. **Writes** a run directory under
# `output_dir`. **Next:** [08_detect](08_detect.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs", "finch-song", "tworadiobirds", a directory
budget = "quick"  # or "standard", "paper"
condition = "clean"  # or "noisy", "very-noisy"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/birds/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name
pretrained = True  # False gives the row earmark-scratch
without = "nothing"  # or one idea to leave out: "teacher", "apart", "sinking", "warping"
ignore = ""  # your own directory only: labels to leave out, such as "n,-"

# %%
from functools import partial

import librosa
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from sklearn.metrics import f1_score

from earmark.birds import detect, released
from earmark.birds.batches import (
    CROP_SIZE,
    LABEL_SIZE,
    BirdMixer,
    compute_detection_loss,
    create_clip,
    rasterize_labels,
)
from earmark.birds.events import rasterize_events
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.models import SUBFRAMES, SyllableDetector
from earmark.io.tables import read_csv
from earmark.model_io import load_weights
from earmark.training import count_parameters, select_device, train_model
from earmark_studies import plots
from earmark_studies.birds import figures, results, waveforms
from earmark_studies.birds.data.catalog import DataRequest, get_dataset, load_folds
from earmark_studies.birds.data.tworadiobirds import load_clips
from earmark_studies.birds.dcca import blocks
from earmark_studies.birds.dcca.detectors import VOCAL_WEIGHT
from earmark_studies.birds.experiments import PRETRAINED_WEIGHTS, plan_detector_runs
from earmark_studies.birds.methods import get_palette
from earmark_studies.birds.results import build_cost_tables, measure_cost
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import split_labels
from earmark_studies.runs import format_caption, get_recorded_directory

# %%
[writer] = plan_detector_runs(globals())
method, *baselines = writer.identity["parameters"]["methods"].split()
settings = writer.identity["settings"]
torch_device = select_device(device)
title = plots.escape_math(f"{format_caption(dataset, budget)}, {condition}")
plots.use_style()

# %% [markdown]
# ## The folds and the network
#
# The folds are those of [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb), with the same band limit, but hold waveforms.

# %%
request = DataRequest(dataset, condition, settings["minutes"], ignore=split_labels(ignore))
max_hz = get_dataset(dataset).max_hz
split_into_frames = partial(waveforms.split_into_frames, max_hz=max_hz)
folds = load_folds(dataset, condition, request.minutes, ignore=request.ignore, features=split_into_frames)
for fold in folds:
    blocks.check_labels(fold)
pd.DataFrame([fold.get_durations() for fold in folds], index=range(1, len(folds) + 1)).rename_axis("seconds in fold")

# %% [markdown]
# The network is the one behind `detect`, which [11_general_detector](11_general_detector.ipynb) describes. `earmark`
# starts from weights that were **pre-trained** there, on other birds' song in white noise. `earmark-scratch` starts
# from random ones, and so uses only the audio that the paper's methods get. `finch-song` is part of the pre-training
# audio, so its row is always `earmark-scratch`.


# %%
def create_model():
    torch.manual_seed(seed)
    model = SyllableDetector()
    if method == "earmark":
        load_weights(model, PRETRAINED_WEIGHTS)
    return model.to(torch_device)


print(f"{method}: {count_parameters(create_model()):,} trainable parameters")

# %% [markdown]
# ## Augmentation
#
# **Warping** changes a crop's speed, and so its pitch. **Sinking** attenuates it by a gain $a$ and restores the floor
# with fresh noise $N$, as $X' = aX + \sqrt{1 - a^2}\,N$. A loud call, whose shape is clear, then serves as an example
# of a faint one, and the added noise never repeats.

# %%
omissions = {"warping": {"max_speed": 1}, "sinking": {"max_attenuation_db": 0, "equalizer_db": 0}}
create_mixer = partial(BirdMixer, **{"max_speed": 1.2} | omissions.get(without, {}))
plan = get_dataset(dataset).plan(request)


def load_labelled_clips(fold_index, get_audio):
    return [
        create_clip(
            waveforms.limit_band(get_audio(recording), max_hz), rasterize_labels(recording.events, len(recording.mic))
        )
        for recording in waveforms.iterate_training_recordings(plan, fold_index)
    ]


# %%
labelled_clips = [load_labelled_clips(index, lambda recording: recording.mic[None]) for index in range(len(folds))]
torch.manual_seed(seed)
crops, labels = create_mixer(labelled_clips[0], 3, torch.device("cpu")).draw_batch()
fig, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=(6, 1))
figures.draw_levels(top, (crops.power / crops.noise_floor).flatten(0, 1), title=f"Three training crops: {title}")
figures.draw_lanes(bottom, {"vocal": labels.flatten()[::SUBFRAMES] > 0.5})
plt.show()

# %% [markdown]
# As for the paper's methods, vocal frames count three times in the loss, and the validation audio selects the
# checkpoint, by average precision, and the threshold.

# %%
histories = []
costs = {(method, index + 1): [] for index in range(len(folds))}


def train_detector(label, clips, view, fold_index, *, steps, batch_size, vocal_weight=VOCAL_WEIGHT):
    model = create_model()
    detector = waveforms.create_detector(model, view, folds[fold_index])
    mixer = create_mixer(clips, batch_size, torch_device)
    schedule = {"steps": steps, "learning_rate": settings["learning_rate"], "checks": 4, "label": label}
    resumption = {"checkpoint_path": writer.create_checkpoint_path(), "skip_batch": mixer.skip_batch}
    history = train_model(
        model,
        lambda: compute_detection_loss(model, mixer.draw_batch(), vocal_weight),
        validate=detector.compute_validation_score,
        **schedule | resumption,
    )
    costs[method, fold_index + 1].append(measure_cost(history, batch_size, CROP_SIZE // HOP))
    histories.append(history.assign(network=label))
    return detector


# %% [markdown]
# ## The accelerometers as a teacher
#
# The same network is first trained on the accelerometers. It keeps them **apart** and takes the higher of their two
# logits, so one bird's wing flaps do not mask the other's call. This **teacher** then gives each frame of the
# unlabelled audio a probability, and the microphone's network trains on those beside the true labels. The teacher's
# loss has no class weight, which would inflate its probabilities. Without accelerometers, or without unlabelled audio,
# it trains on the labels alone.

# %%
student = ["Warp\nand sink", "Microphone's\nnetwork"]
plots.draw_diagram(
    ["Unlabelled\naccelerometers", "Teacher's\nlabels", *student], ["Labelled\naudio", "True labels", *student]
)


# %%
def select_sensors(accelerometers):
    return accelerometers.mean(0)[None] if without == "apart" else accelerometers


def generate_pseudo_labelled_clips(fold_index):
    unlabelled = folds[fold_index].unlabelled
    if without == "teacher" or not unlabelled or not len(unlabelled[0].acc):
        return
    clips = load_labelled_clips(fold_index, lambda recording: select_sensors(recording.accelerometers))
    schedule = {"steps": settings["steps"] // 4, "batch_size": settings["batch_size"] // 2, "vocal_weight": 1}
    teacher = train_detector("teacher", clips, lambda block: select_sensors(block.acc), fold_index, **schedule)
    for block in unlabelled:
        probability = teacher.predict_probability([block])
        yield create_clip(waveforms.join_frames(block.mic), probability.repeat(HOP // LABEL_SIZE))


# %%
def train_student(fold_index):
    clips = [*labelled_clips[fold_index], *generate_pseudo_labelled_clips(fold_index)]
    schedule = {"steps": settings["steps"], "batch_size": settings["batch_size"]}
    return train_detector(method, clips, lambda block: block.mic, fold_index, **schedule)


detectors = [] if writer.is_finished() else [train_student(index) for index in range(len(folds))]
if detectors:
    ax = sns.lineplot(pd.concat(histories, ignore_index=True), x="step", y="loss", hue="network", errorbar=None)
    ax.set(xlabel="Step", ylabel="Cross-entropy", title=f"Training: {title}", ylim=0)

# %% [markdown]
# ## Test, and save
#
# The `Otsu` baseline takes the energy from 0.5 to 8 kHz, and cuts each recording's levels in two where they separate
# best. It has no threshold to select.

# %%
evaluations = {method: [detector.evaluate_test_blocks() for detector in detectors]}
if detectors and baselines:
    evaluations["Otsu"] = [waveforms.create_otsu_detector(fold).evaluate_test_blocks(0.5) for fold in folds]

# %% tags=["nbval-ignore-output"]
if detectors:
    tables = results.build_run_tables(evaluations, condition=condition, seed=seed) | {"training": pd.concat(histories)}
    tables |= build_cost_tables(costs, {method: count_parameters(detectors[0].model)})
    named = {f"{method}-fold{index}": detector for index, detector in enumerate(detectors, 1)}
    metadata = {name: {"features": "levels", "threshold": detector.threshold} for name, detector in named.items()}
    writer.save(tables, {name: item.model for name, item in named.items()}, device=torch_device, metadata=metadata)
print(title)
read_csv(writer.run_directory / "table.csv").round(2)

# %% [markdown]
# ## The recorded results
#
# From here on, the notebook reads the recorded runs on real finches, whatever its parameters. Every method uses the
# microphone alone at test time. `finch-song` has no accelerometers, and five labelled files.

# %%
runs = {
    "finch-pairs, ": get_recorded_directory("birds/finch-pairs"),
    "finch-song, ": get_recorded_directory("studies/finch-song"),
}
scores = pd.concat(
    results.compute_frame_scores(results.load_runs(path).read_table("counts", "condition", "seed")).assign(data=name)
    for name, path in runs.items()
).query("method != 'DCRNN*'")
scores = scores.assign(test=scores.data + scores.condition)
print("Frame F1, mean over seeds: real data, standard budget")
print("Seeds:", scores.groupby("data").seed.nunique().rename(lambda name: name.strip(", ")).to_dict())
scores.pivot_table(index="test", columns="method", values="f1", sort=False).round(3).astype(object).fillna("")

# %%
palette = get_palette(scores.method)
ax = sns.barplot(scores.reset_index(), x="test", y="f1", hue="method", palette=palette, errorbar=("pi", 100))
ax.set(title="Real data, standard budget. Lines: the range over seeds", xlabel="", ylabel="Frame F1", ylim=(0, 1))
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
plt.show()

# %% [markdown]
# ## On the paper's own clips
#
# The shipped detector was not trained on TwoRadioBirds. The release holds only spectrograms, so we estimate waveforms
# from the 11 labelled ones (Griffin and Lim, 1984). The authors' DCRNN may have been trained on them. These are 44 s of
# audio, so see [05_released_models](05_released_models.ipynb) for how wide the intervals are.


# %%
def detect_frames(db, method):
    audio = librosa.griffinlim(10 ** (db / 20), hop_length=HOP, rng=0)
    events = detect(np.pad(audio, HOP // 2, "reflect"), sample_rate=SAMPLE_RATE, method=method)
    return rasterize_events(events, db.shape[1])


# %% tags=["nbval-ignore-output"]
if reason := released.get_unavailable_reason():
    print(f"The released models are skipped: {reason}")
elif prepare_dataset(released.DATASET, download=False):
    mic = load_clips("labelled", "mic")
    estimates = {name: np.stack([detect_frames(db, name) for db in mic]) for name in ("earmark", "Otsu")}
    estimates["DCRNN, released"] = released.predict("mic", mic) > 0.5
    for name, frames in estimates.items():
        print(f"{name}: frame F1 {f1_score(load_clips('labelled', 'labels').flatten() > 0.5, frames.flatten()):.2f}")
