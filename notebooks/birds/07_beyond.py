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
from dataclasses import replace
from functools import lru_cache, partial

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

from earmark.birds.annotations.reader import split_labels
from earmark.birds.batches import CROP_SIZE, LABEL_SIZE, BirdMixer, create_clip, rasterize_labels, train_detector
from earmark.birds.events import rasterize_events
from earmark.birds.features import FRAME_S, HOP
from earmark.birds.levels import compute_levels, compute_otsu_logits
from earmark.birds.models import SUBFRAMES, SyllableDetector
from earmark.birds.recordings import divide_spans
from earmark.io.tables import read_csv
from earmark.model_io import load_weights
from earmark.training import count_parameters, select_device
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.data.catalog import PARTS, DataRequest, get_dataset
from earmark_studies.birds.data.corpora import limit_band
from earmark_studies.birds.dcca.blocks import Block, Fold, check_labels
from earmark_studies.birds.dcca.detectors import VOCAL_WEIGHT, Detector
from earmark_studies.birds.experiments import EARMARK_SCHEDULES, PRETRAINED_WEIGHTS, DetectorExperiment
from earmark_studies.birds.results import build_cost_tables, measure_cost
from earmark_studies.runs import format_caption

# %%
experiment = DetectorExperiment.from_namespace(globals())
writer = experiment.create_writer()
method, *baselines = experiment.stored_parameters["methods"].split()
schedule = EARMARK_SCHEDULES[budget]
torch_device = select_device(device)
title = plots.escape_math(f"{format_caption(dataset, budget)}, {condition}")
plots.use_style()

# %% [markdown]
# ## The folds and the network
#
# The folds are those of [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb), with the same band limit, but hold waveforms.

# %%
plan = get_dataset(dataset).plan(
    DataRequest(dataset, condition, experiment.settings["minutes"], ignore=split_labels(ignore))
)
max_hz = get_dataset(dataset).max_hz


@lru_cache(16)
def read_span(name, start_s, stop_s):
    return limit_band(plan.read_span(name, start_s, stop_s), max_hz)


def read_block(block):
    return read_span(block.recording, block.start_s, block.start_s + len(block.vocal) * FRAME_S)


# %%
def create_block(name, start_s, stop_s):
    recording = read_span(name, start_s, stop_s)
    return Block(name, start_s, torch.from_numpy(rasterize_events(recording.events, len(recording.mic) // HOP)), ())


folds = [
    Fold(*([create_block(*span) for span in divide_spans(spans.get(part, []))] for part in PARTS))
    for spans in plan.folds
]
for fold in folds:
    check_labels(fold)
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


def load_labelled_clips(fold_index, get_audio):
    recordings = map(read_block, folds[fold_index].train)
    return [create_clip(get_audio(item), rasterize_labels(item.events, len(item.mic))) for item in recordings]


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


def compute_frame_logits(model, audio):
    """Take the most vocal channel. A frame's centre lies between its two middle subframes."""
    logits = torch.stack([model.predict_logits(compute_levels(channel)) for channel in audio]).amax(dim=0)
    return logits.view(-1, SUBFRAMES)[:, 1:3].mean(dim=1)


def train_network(label, clips, get_audio, fold_index, schedule, vocal_weight=VOCAL_WEIGHT):
    model = create_model()
    detector = Detector(model, lambda block: get_audio(read_block(block)), folds[fold_index], compute_frame_logits)
    mixer = create_mixer(clips, schedule.batch_size, torch_device)
    options = {"label": label, "validate": detector.compute_validation_score, "validation_count": 4}
    checkpoint_path = writer.create_checkpoint_path()
    history = train_detector(
        model, mixer, schedule, vocal_weight=vocal_weight, checkpoint_path=checkpoint_path, **options
    )
    costs[method, fold_index + 1].append(measure_cost(history, schedule.batch_size, CROP_SIZE // HOP))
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
def select_sensors(recording):
    return recording.acc[None] if without == "apart" else recording.accelerometers


def generate_pseudo_labelled_clips(fold_index):
    unlabelled = folds[fold_index].unlabelled
    if without == "teacher" or not unlabelled or not len(read_block(unlabelled[0]).accelerometers):
        return
    teacher_schedule = replace(schedule, steps=schedule.steps // 4, batch_size=schedule.batch_size // 2)
    clips = load_labelled_clips(fold_index, select_sensors)
    teacher = train_network("teacher", clips, select_sensors, fold_index, teacher_schedule, vocal_weight=1)
    for block in unlabelled:
        probability = teacher.predict_probability([block])
        yield create_clip(read_block(block).mic[None], probability.repeat(HOP // LABEL_SIZE))


# %%
def train_student(fold_index):
    clips = [*labelled_clips[fold_index], *generate_pseudo_labelled_clips(fold_index)]
    return train_network(method, clips, lambda recording: recording.mic[None], fold_index, schedule)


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
    otsu = (
        torch.nn.Identity(),
        lambda block: compute_otsu_logits(read_block(block).mic, slice(None), min_contrast_db=0),
    )
    evaluations["Otsu"] = [Detector(*otsu, fold, lambda _, logits: logits).evaluate_test_blocks(0.5) for fold in folds]

# %% tags=["nbval-ignore-output"]
if detectors:
    tables = results.build_run_tables(evaluations, condition=condition, seed=seed) | {"training": pd.concat(histories)}
    tables |= build_cost_tables(costs, {method: count_parameters(detectors[0].model)})
    named = {f"{method}-fold{index}": detector for index, detector in enumerate(detectors, 1)}
    metadata = {name: {"features": "levels", "threshold": detector.threshold} for name, detector in named.items()}
    writer.save(tables, {name: item.model for name, item in named.items()}, device=torch_device, metadata=metadata)
print(title)
read_csv(writer.run_directory / "table.csv").round(2)
