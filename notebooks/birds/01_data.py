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
# # Two sensors in a bird cage
#
# Kumar et al. record two zebra finches with a microphone on the wall and an accelerometer on each bird's back. The
# microphone is easy to set up, but noisy. The accelerometers sense the voice through the body, and every movement too.
#
# **Reads** the simulated cage and, where they are on this machine, `finch-pairs` and the authors' released clips.
# **Writes** nothing. **Next:** [02_cca](02_cca.ipynb).

# %% tags=["parameters"]
seed = 0  # of the simulated recording
download = False  # fetch the real data (115 MB) if it is missing

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Audio, display

from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import CLIP_FRAMES, FRAME_S, SAMPLE_RATE, split_clips
from earmark.training import SEEDS
from earmark_studies import plots
from earmark_studies.birds import figures
from earmark_studies.birds.data.cage_simulator import (
    compute_cage_statistics,
    compute_decibels,
    find_flap_frames,
    simulate_cage,
)
from earmark_studies.birds.data.catalog import FINCH_FOLDS
from earmark_studies.birds.data.corpora import CONDITIONS, add_noise, load_finch_pairs
from earmark_studies.birds.data.tworadiobirds import load_clips
from earmark_studies.birds.dcca.blocks import Block
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import check_parameters

check_parameters(globals(), seed=SEEDS, download=bool)
plots.use_style()

# %% [markdown]
# ## Look and listen
#
# Audio is at 24 kHz, and a 4 s clip becomes a spectrogram of 257 bands by 375 frames. We show each band in dB over its
# own median, as the networks get it. The two accelerometers are averaged into one view (Sec. 4). A frame is *vocal* if
# its centre lies in a labelled call.


# %%
def draw_clip(clip, title):
    fig, axes = plt.subplots(3, sharex=True, figsize=(9, 4), height_ratios=(6, 6, 1))
    figures.draw_spectrogram(axes[0], 10 * clip.mic, title="Microphone")
    figures.draw_spectrogram(axes[1], 10 * clip.acc, title="Accelerometers")
    figures.draw_lanes(axes[2], {"vocal": clip.vocal})
    fig.suptitle(title)
    return axes


def play_audio(recording, start_s):
    for audio in (recording.mic, recording.acc):
        display(Audio(audio[int(start_s * SAMPLE_RATE) :][: 4 * SAMPLE_RATE], rate=SAMPLE_RATE))


# %%
cage = simulate_cage(f"example-{seed}", 240)
clip = figures.find_example_clip([Block.from_recording(cage)])
is_flap = find_flap_frames(cage.name, cage.duration_s)[round(clip.start_s / FRAME_S) :][:CLIP_FRAMES]
print(f"Spectrogram: {tuple(clip.mic.shape)}; {clip.vocal.sum()} vocal frames, {is_flap.sum()} with a wing flap")
for ax in draw_clip(clip, "Simulated cage")[:2]:
    for flap in convert_frames_to_events(is_flap).itertuples():
        ax.axvspan(flap.onset_s - 0.03, flap.offset_s + 0.03, fill=False, edgecolor="C0", linewidth=2)
        ax.text(flap.onset_s - 0.06, 10, "wing flap", color="C0", ha="right", weight="bold")

# %% tags=["nbval-ignore-output"]
play_audio(cage, clip.start_s)  # the microphone, then the accelerometers

# %% [markdown]
# Calls are stacks of harmonics. The accelerometers get the low ones well, while the poor microphone hides the soft
# calls altogether. A *wing flap* is no call, but it fills every band of both sensors at once. A method that looks for
# what the two sensors share can therefore find the flaps in place of the calls.
#
# The recorded results use real finches. The cells that show them need that data, and are skipped without it.

# %% tags=["nbval-ignore-output"]
if has_real_data := prepare_dataset("finch-pairs", download=download):
    finches = load_finch_pairs()
    real_clips = Block.from_recording(finches["A"].extract_span(0, 90)).split_clips()
    real_clip = max(real_clips, key=lambda clip: clip.vocal.sum())
    draw_clip(real_clip, "Real: finch-pairs, recording A (Gu et al.)")

# %% tags=["nbval-ignore-output", "real-audio"]
if has_real_data:
    play_audio(finches["A"], real_clip.start_s)

# %% [markdown]
# These files were stored at 16 kHz, so they are empty above 8 kHz.
#
# ## Calls are short and sparse
#
# Sparseness is the paper's problem: a batch drawn at random is mostly silence. For `finch-pairs` we count only the
# audio in which both birds are labelled.

# %%
spans = {"simulated": [(cage, 0, cage.duration_s)]}
if has_real_data:
    spans["finch-pairs (real)"] = [(finches[name], 0, stop) for name, stop in (("A", 100), ("B", 50), ("D", 50))]

# %%
clip_rows = []
call_rows = []
for source, source_spans in spans.items():
    for recording, start_s, stop_s in source_spans:
        clips = Block.from_recording(recording.extract_span(start_s, stop_s)).split_clips()
        clip_rows += [(source, 100 * clip.vocal.float().mean().item()) for clip in clips]
        events = recording.events[recording.events.offset_s < stop_s]
        call_rows += [(source, 1000 * length_s) for length_s in events.offset_s - events.onset_s]
fractions = pd.DataFrame(clip_rows, columns=["data", "vocal"])
lengths = pd.DataFrame(call_rows, columns=["data", "ms"])

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3))
style = {"hue": "data", "stat": "percent", "common_norm": False, "element": "step"}
sns.histplot(fractions, x="vocal", binwidth=4, legend=False, ax=left, **style)
sns.histplot(lengths, x="ms", binwidth=20, ax=right, **style)
left.set(xlabel="Vocal frames in a 4 s clip (%)", ylabel="Clips (%)")
right.set(xlabel="Length of a call (ms)", ylabel="Calls (%)")
plt.show()

# %% tags=["nbval-ignore-output"]
medians = lengths.groupby("data").ms.median()
pd.DataFrame({"vocal frames (%)": fractions.groupby("data").vocal.mean(), "median call (ms)": medians}).round()

# %% [markdown]
# ## The noise conditions
#
# The microphone of `finch-pairs` is far cleaner than the paper's. So each condition adds white noise to the microphone
# alone, in training and test alike. Its level is set against the mean power inside the calls, which the few loud calls
# dominate: most calls lie well below that signal-to-noise ratio (SNR). Each band is drawn relative to its median, so
# more noise makes the calls paler.

# %%
recording, start_s = (finches["A"], real_clip.start_s) if has_real_data else (cage, clip.start_s)
fig, axes = plt.subplots(1, 3, figsize=(11, 2.6))
for ax, (condition, snr_db) in zip(axes, CONDITIONS.items(), strict=True):
    noisy = Block.from_recording(add_noise(recording, condition).extract_span(start_s, start_s + 4))
    figures.draw_spectrogram(ax, 10 * noisy.mic, title=condition if snr_db is None else f"{condition}, SNR {snr_db} dB")
fig.suptitle("Real: the microphone of finch-pairs (Gu et al.)" if has_real_data else "Simulated microphone")
plt.show()

# %% [markdown]
# ## The protocol
#
# `finch-pairs` has five recordings, A to E. Each fold tests on audio that it uses for nothing else. Spans are in
# seconds.


# %%
def format_spans(part):
    return ", ".join(f"{name} {start_s}-{stop_s}" for name, start_s, stop_s in part)


pd.DataFrame(FINCH_FOLDS, index=["fold 1", "fold 2"]).map(format_spans)

# %% [markdown]
# ## How real is the simulator?
#
# Its levels were set on the 11 *unlabelled* TwoRadioBirds clips that the authors released, and on nothing else. Without
# labels, a frame is *call-like* if the accelerometers stand out at 0.5 to 1.5 kHz only, and *broadband*, as in a wing
# flap, if they stand out above 5 kHz. The real column rests on 44 s of audio, so the match is a rough one.

# %% tags=["nbval-ignore-output"]
mic_db = split_clips(compute_decibels(cage.mic)).numpy()
acc_db = split_clips(compute_decibels(cage.acc)).numpy()
columns = {"simulated": compute_cage_statistics(mic_db, acc_db)}
if prepare_dataset("bdcca-release", download=download):
    mic_db = load_clips("unlabelled", "mic")
    acc_db = load_clips("unlabelled", "acc")
    columns["real"] = compute_cage_statistics(mic_db, acc_db)
pd.DataFrame(columns).astype(float).round(1)
