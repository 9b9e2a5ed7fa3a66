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
# # Adapt the detector to your bird
#
# Laboratories differ in their birds, their microphones and where they mark a syllable's boundaries. A minute of labels
# is enough for `fine_tune` to learn your boundaries and your syllable types. Afterwards, `detect(path, run=output_dir)`
# uses the result. [The how-to](../../docs/fine-tune.md) also covers accelerometers in place of labels, and other
# animals.
#
# **Reads** a directory of audio and [annotations](../../docs/annotations.md). Without one it simulates a bird, whose
# labels end 15 ms after each sound. A [dataset's name](../../docs/data.md) fetches real recordings. **Writes** a run
# directory under `output_dir`. **Next:** [the counting study](../polyphony/01_data.ipynb).

# %% tags=["parameters"]
dataset = "simulated"  # a directory; or a name such as "zebra-finch", "bengalese-finch-types", "mouse-1"
output_dir = ""  # empty: runs/birds/<dataset>-finetuned
initial_run = ""  # a run to start from; empty: the shipped weights
ignore = ""  # labels that are not vocalizations, such as "n,-"
annotation_dir = ""  # the output_dir of 08_detect, with the tables that you have corrected
syllable_types = True  # learn the labels too, if there are two or more
speed_factor = 0.0  # 0.1 moves 60 kHz to 6 kHz; 0: chosen from the labelled events
budget = "quick"  # or "standard", which trains five times as long
seed = 0
device = "auto"  # or "cpu", "cuda"
overwrite = False  # replace a finished run of the same name

# %%
import warnings

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Audio, display

from earmark.birds import fine_tune
from earmark.birds.detection import detect_in_recording
from earmark.birds.directories import load_directory_recordings
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.loading import load_classifier
from earmark.birds.recordings import divide_spans, list_full_spans
from earmark_studies import plots
from earmark_studies.birds import figures, review
from earmark_studies.birds.data.corpora import FINE_TUNING_SPLITS
from earmark_studies.birds.data.song_simulator import simulate_bird
from earmark_studies.birds.experiments import FineTuningExperiment
from earmark_studies.runs import format_caption

experiment = FineTuningExperiment.from_namespace(globals())
title = plots.escape_math(format_caption(dataset, budget))
plots.use_style()

# %%
if dataset == "simulated":
    recordings, test = [simulate_bird(f"simulated-{index}", 12, label_delay_s=0.015) for index in range(5)], []
elif dataset in FINE_TUNING_SPLITS:
    recordings, test = FINE_TUNING_SPLITS[dataset]()
else:
    recordings, test = load_directory_recordings(dataset, ignore, annotation_directory=annotation_dir or None), []
print(f"{len(recordings)} recordings, {sum(recording.duration_s for recording in recordings):.0f} s in all")

# %% [markdown]
# ## Fine-tune
#
# The last fifth of the labelled files is held out. All the network's weights then train on 2 s crops of the others,
# each at its own speed and level. The types are learned afterwards, from each labelled event's spectrogram.

# %% tags=["nbval-ignore-output"]
options = {"initial_run": initial_run, "syllable_types": syllable_types, "speed_factor": speed_factor or None}
options |= {"budget": budget, "seed": seed, "device": device, "overwrite": overwrite}
with warnings.catch_warnings(action="ignore"):  # the notes are printed instead
    result = fine_tune(
        recordings, experiment.output_directory, ignore=ignore, test=test, name=experiment.name, **options
    )
print(title, *result.notes, sep="\n")
result.scores.set_index(["part", "method"]).round(3)

# %% [markdown]
# `f1` counts frames. `event_f1` counts events whose boundaries are within 10 ms, and the two errors are the distances
# from labelled boundaries to detected ones. The syllable error rate is the number of edits that turn the detected
# sequence of labels into yours, for each labelled syllable. Otsu's threshold needs no training. The new weights are
# `kept` if the sum of frame and event F1 rises, and event F1 falls by under 0.02.
#
# Here are two seconds of the last recording, which was held out if there are three or more.

# %%
classifier = load_classifier(result.run_directory)
shown = [recording.change_speed(classifier.speed_factor) for recording in [*recordings, *test][-4:]]
blocks = [recording.extract_span(*divide_spans(list_full_spans([recording]))[-1][1:]) for recording in shown]
detected = [detect_in_recording(classifier, block) for block in blocks]

# %%
block = blocks[-1]
start_s = max(0, pd.concat([block.events, detected[-1]]).onset_s.min() - 0.1)
lanes = {
    "labels": block.events,
    "before": detect_in_recording(load_classifier(initial_run or None), block),
    "after": detected[-1],
}
fig, axes = plt.subplots(2, sharex=True, figsize=(11, 3.4), height_ratios=(2, 1))
figures.draw_events(axes, block.extract_span(start_s, start_s + 2).mic, lanes, start_s)
axes[0].set_title(f"{plots.escape_math(block.name)}, at a speed factor of {classifier.speed_factor:g}: {title}")
plt.show()

# %% [markdown]
# ## The types
#
# Each row of the gallery is one type: events of the last recordings, from the most certain to the least. If a row
# mixes two shapes, that type needs more labels, or two names.

# %%
if classifier.types:
    syllables = pd.concat(detected, keys=range(len(blocks)), names=["block", None]).reset_index("block")
    review.draw_gallery(blocks, syllables, title=title)
else:
    print("This run has no types.")

# %% [markdown]
# The confusion matrix is of audio that the types were not learned from. `(none)` is a missed or an extra event.

# %%
if classifier.types:
    review.draw_type_confusions(result.confusion, title=title)

# %% [markdown]
# The least certain events are the ones to check by ear. To improve the run, correct its
# [exported tables](../../docs/fine-tune.md#correct-and-fine-tune-again) and fine-tune again.

# %% tags=["nbval-ignore-output"]
for event in syllables.nsmallest(3, "label_probability").itertuples() if classifier.types else []:
    block = blocks[event.block]
    print(f"{block.name}: {event.label!r} with a probability of {event.label_probability:.2f}")
    display(Audio(block.extract_span(max(event.onset_s - 0.1, 0), event.offset_s + 0.1).mic, rate=SAMPLE_RATE))
