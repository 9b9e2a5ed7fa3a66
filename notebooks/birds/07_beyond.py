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
# The paper uses the accelerometers to learn a *representation*. Why not use them to get *labels*? A network that
# already knows other birds can listen to both kinds of sensor, and teach a copy of itself that has only the microphone.
# This notebook builds that network, and trains it for one cage: with the labels that the paper's methods get, or with
# none. [04_table](04_table.ipynb) has the recorded results.
#
# **Reads** the simulated cage, [your own directory](../../docs/train.md), or what it fetches: `finch-pairs` (Gu et al.,
# Apache-2.0), `finch-song` (Koch et al., MIT) or the paper's `tworadiobirds`. **Writes** a run directory under
# `output_dir`. **Next:** [08_detect](08_detect.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # or "finch-pairs", "finch-song", "tworadiobirds", a directory
budget = "quick"  # or "standard", "paper"
condition = "clean"  # or "noisy", "very-noisy"
seed = 0
device = "auto"  # or "cpu", "cuda"
output_dir = ""  # empty: runs/birds/<dataset>-<budget>
overwrite = False  # replace a finished run of the same name
method = "earmark"  # or, without labels: "earmark-zero-shot", "earmark-no-labels", "earmark-mic-only"
pretrained = True  # False gives the row earmark-scratch
labelled_percent = 100  # of the training audio
without = "nothing"  # or one idea to leave out: "teacher", "apart", "sinking", "warping"
ignore = ""  # your own directory only: labels to leave out, such as "n,-"

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from earmark.birds.batches import LABEL_SIZE, BirdMixer, create_clip, rasterize_labels
from earmark.birds.features import HOP, SAMPLE_RATE
from earmark.birds.levels import track_levels
from earmark.birds.models import SyllableDetector
from earmark.training import count_parameters
from earmark_studies import plots
from earmark_studies.birds import figures, scenes
from earmark_studies.birds.data.song_simulator import simulate_bird
from earmark_studies.birds.detector_run import DetectorRun
from earmark_studies.birds.experiments import DetectorExperiment

run = DetectorRun(DetectorExperiment.from_namespace(globals()))  # the folds, and the records of each training
plots.use_style()

# %% [markdown]
# ## An input that works in any laboratory
#
# Recorders differ in gain and in noise, so the network never sees a level in itself. A recording has a noise floor $F$
# in each band, the mean power of its quietest frames, and a loud level $L$, the 99th percentile of its frames' power.
# The network takes the power $P$ relative to each:
#
# $$x_1 = \log\left(1 + \frac{P}{F}\right) \qquad x_2 = \max\left(0,\ 14 + \log\frac{P + F}{L}\right)$$

# %%
song = simulate_bird("example", 8).mic[: 4 * SAMPLE_RATE]
levels = track_levels(np.r_[song, song / 20])
fig, axes = plt.subplots(2, sharex=True, figsize=(10, 3.8))
figures.draw_levels(axes[0], levels.power[0] / levels.power.max(), title="Simulated song: the power", min_db=-65)
figures.draw_levels(axes[1], (levels.power / levels.noise_floor)[0], title="Over its noise floor, $x_1$")
plt.show()

# %% [markdown]
# Halfway through, someone turned the gain down. $F$ and $L$ follow such changes of the background, so both halves look
# alike to the network. The lower panel is $x_1$, which shows faint calls. $x_2$ resembles the upper one, with a limit
# 61 dB below $L$: it separates a bird from its far fainter neighbours.
#
# ## The network, and what it has met before
#
# Convolutions over time and frequency find harmonics. Dilated ones over time then add 0.7 s of context on each side,
# and give a probability every 2.7 ms, four for each of the paper's frames. A second input, the level over all bands
# against that of nearby peaks, marks the gaps between notes.

# %%
temporal_layers = ["7 dilated\nconvolutions", "4 probabilities\na frame"]
plots.draw_diagram(
    ["$x_1$ and $x_2$,\n112 bands", "3 convolutions over\ntime and frequency", *temporal_layers],
    ["Broadband level", "1 convolution", *temporal_layers],
)
print(f"{count_parameters(SyllableDetector()):,} trainable parameters")

# %% [markdown]
# It is **pre-trained** on other birds, in simulated laboratories ([train_detector](../batch/train_detector.ipynb)).
# Each 2 s crop gets its own speed, equalizer and noise. Some also get reverberation, machinery or a neighbour, or
# become an accelerometer's signal, and a quarter have no bird. Unlike those behind `detect`, this notebook's weights
# have never met `finch-pairs`.

# %%
torch.manual_seed(1)
song_clips = scenes.create_song_clips({"simulated": scenes.simulate_songs(4)})
laboratories = scenes.SceneMixer(song_clips, scenes.create_machinery_clips(4), 5, torch.device("cpu"))
figures.draw_crops(*laboratories.draw_batch(), title="Five pre-training crops of simulated song, end to end")

# %% [markdown]
# ## Learning one cage
#
# The folds are those of [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb). They hold few calls, so each crop is varied.
# *Warping* changes its speed. *Sinking* attenuates it by a gain $a$ and restores the floor with fresh noise $N$, as
# $X' = aX + \sqrt{1 - a^2}\,N$: a loud call, whose shape is clear, then serves as an example of a faint one.

# %%
omissions = {"warping": {"max_speed": 1}, "sinking": {"max_attenuation_db": 0, "equalizer_db": 0}}
augmentation = {"max_speed": 1.2} | omissions.get(without, {})


def create_labelled_clips(fold, get_audio):
    recordings = map(run.read_block, fold.train)
    return [create_clip(get_audio(item), rasterize_labels(item.events, len(item.mic))) for item in recordings]


def train_network(label, clips, get_audio, fold, schedule, **options):
    mixer = BirdMixer(clips, schedule.batch_size, run.device, **augmentation)
    return run.train_detector(label, mixer, get_audio, fold, schedule, **options)


# %% [markdown]
# ## Both sensors as the teacher
#
# The teacher is two copies of the network, each briefly trained on the labels. One has the microphone. The other has
# the accelerometers, which it keeps *apart* by taking the higher of their logits, so that one bird's wing flaps do not
# mask the other's call. The teacher's logit is the mean of the two:
#
# $$z_t = \tfrac{1}{2}\left(z_t^{m} + \max_k z_t^{a_k}\right)$$


# %%
def get_mic(recording):
    return recording.mic[None]


def get_accelerometers(recording):
    return recording.acc[None] if without == "apart" else recording.accelerometers


def train_teacher(fold):
    schedule = replace(run.schedule, steps=run.schedule.steps // 4, batch_size=run.schedule.batch_size // 2)
    networks = [
        train_network(label, create_labelled_clips(fold, get_audio), get_audio, fold, schedule, vocal_weight=1)
        for label, get_audio in {"teacher, microphone": get_mic, "teacher, accelerometers": get_accelerometers}.items()
    ]
    return lambda block: torch.stack([network.predict_logits(block) for network in networks]).mean(dim=0).sigmoid()


# %% [markdown]
# The student trains on the microphone: on the true labels, and on the teacher's probabilities for the unlabelled audio.
# As for the paper's methods, vocal frames count three times, and validation audio selects checkpoint and threshold.


# %%
def train_student(fold):
    clips = create_labelled_clips(fold, get_mic)
    if without != "teacher" and fold.unlabelled and run.read_block(fold.unlabelled[0]).sensor_count:
        teacher = train_teacher(fold)
        for block in fold.unlabelled:
            clips.append(create_clip(get_mic(run.read_block(block)), teacher(block).numpy().repeat(HOP // LABEL_SIZE)))
    return train_network(run.method, clips, get_mic, fold, run.schedule)


# %% [markdown]
# **With no labels at all**, the pre-trained network is the teacher as it is, and every threshold is 0.5. That is what
# [`fine_tune`](../../docs/fine-tune.md) does with a directory that has accelerometers and no annotations. In the
# control `earmark-mic-only`, the second sensor is the microphone again. `earmark-zero-shot` is not trained at all.


# %%
def train_without_labels(fold):
    recordings = [
        replace(run.read_block(block), events=None) for block in fold.train + fold.validation + fold.unlabelled
    ]
    if method == "earmark-mic-only":
        recordings = [replace(recording, accelerometers=get_mic(recording)) for recording in recordings]
    return run.fine_tune_detector([] if method == "earmark-zero-shot" else recordings, fold)


# %%
train = train_student if method == "earmark" else train_without_labels
detectors = [] if run.writer.is_finished() else [train(fold) for fold in run.folds]

# %% [markdown]
# ## Test, and save
#
# The `Otsu` baseline needs no training: it cuts each recording's levels in two where they separate best. The figure is
# a test clip, with the student's events, from the microphone alone.

# %% tags=["nbval-ignore-output"]
if detectors:
    run.save(detectors)
    run.draw_example(detectors[0])
print(run.caption)
pd.read_csv(run.writer.run_directory / "table.csv").round(2)
