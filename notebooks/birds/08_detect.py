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
# # Find the calls in your own recordings
#
# Give `path` a file or a directory. Without one, the notebook runs on a simulated recording. The shipped detector's
# [model card](../../lib/earmark/weights/README.md) says what it was measured on and where it fails.
#
# **Reads** the audio under `path`, and any [annotations](../../docs/annotations.md) beside it. **Writes** a CSV, an
# Audacity and a Raven table for each file, under `output_dir`. **Next:** [09_finetune](09_finetune.ipynb).

# %% tags=["parameters"]
path = ""  # an audio file or a directory; empty: a simulated recording
run_dir = ""  # a run directory of your own; empty: the shipped detector
method = ""  # "Otsu", or which of that run's detectors; empty: earmark if it has it, or else DCRNN
channel = -1  # the microphone's channel, from 0; -1 averages them
ignore = ""  # labels that are not vocalizations, such as "n,-"
output_dir = ""  # empty: runs/detections/<name of path>
overwrite = False  # replace tables that differ from the new ones
threshold = 0.0  # a probability; 0: the detector's own
min_duration_s = 0.0  # shorter events are dropped
min_gap_s = 0.0  # closer events are merged
show_file = ""  # the file to draw, as the first table names it; empty: the first few
show_start_s = 0.0
show_duration_s = 12.0

# %%
import tempfile
from dataclasses import asdict
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import soundfile
from IPython.display import display

from earmark.birds import detect
from earmark.birds.annotations.writer import EXPORT_SUFFIXES, format_events
from earmark.birds.directories import find_recording_files
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.birds.scoring import count_event_matches, count_frame_matches
from earmark.io import files
from earmark.io.audio import open_audio, read_audio
from earmark.validation import check_choice
from earmark_studies import plots
from earmark_studies.birds import figures, results, review
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.runs import get_output_root

options = review.check_detection_parameters(globals())
plots.use_style()

# %%
if is_example := not path:
    temporary_directory = tempfile.TemporaryDirectory()
    cage = simulate_cage("example", 150, vocal_share=0.15, mic_gain_db=15)
    path = Path(temporary_directory.name, "simulated.wav")
    soundfile.write(path, cage.mic, SAMPLE_RATE, "FLOAT")
    cage.events.assign(label="call").to_csv(path.with_suffix(".csv"), index=False)
output_directory = Path(output_dir or get_output_root() / "detections" / Path(path).resolve().stem).expanduser()
sources = {source.mic: source for source in find_recording_files(path)}
if show_file:
    check_choice("show_file", show_file, [source.name for source in sources.values()])

# %% [markdown]
# ## Detect
#
# A file that cannot be read does not stop the others. The last cell lists such files, and fails the run.


# %%
def write_tables(mic):
    texts = {}
    for format in ("csv", "audacity", "raven"):
        table_path = output_directory / (sources[mic].name + EXPORT_SUFFIXES[format])
        texts[table_path] = format_events(events[mic], format, channel=options["channel"])
    files.write_new_files(texts, overwrite)


# %%
events, detection_failures = files.map_files(sources, lambda mic: detect(mic, **options))
annotations, read_failures = files.map_files(
    events, lambda mic: sources[mic].read_annotations(ignore, options["channel"])
)
annotations = {mic: table for mic, table in annotations.items() if table is not None}
_, write_failures = files.map_files(events, write_tables)
durations_s = {mic: open_audio(mic).duration_s for mic in events}
print(f"{len(events)} of {len(sources)} files done; {len(annotations)} have annotations")

# %% tags=["nbval-ignore-output"]
totals = {sources[mic].name: (len(table), (table.offset_s - table.onset_s).sum()) for mic, table in events.items()}
pd.DataFrame.from_dict(totals, orient="index", columns=["events", "vocal (s)"]).round(1)

# %% [markdown]
# ## Timeline
#
# All the audio, with the files end to end in the order of their names. Syllable types show as bands of equal duration.

# %%
if events:
    review.draw_timeline(events, durations_s)
    plt.show()

# %% [markdown]
# ## Spectrograms
#
# `show_file`, `show_start_s` and `show_duration_s` select the span. In Jupyter, call `draw_span` with any other.


# %%
def draw_span(mic, start_s, duration_s):
    audio = read_audio(mic, sample_rate=SAMPLE_RATE, channel=options["channel"], span_s=(start_s, start_s + duration_s))
    lanes = {"labels": annotations[mic]} if mic in annotations else {}
    _, axes = plt.subplots(2, sharex=True, figsize=(11, 2.6), height_ratios=(4, 1))
    figures.draw_events(axes, audio, lanes | {method or "detected": events[mic]}, start_s)
    axes[0].set_title(plots.escape_math(sources[mic].name))
    plt.show()


# %%
for mic in [mic for mic in events if show_file in ("", sources[mic].name)][:4]:
    if show_start_s + FRAME_S < durations_s[mic]:
        draw_span(mic, show_start_s, show_duration_s)
    else:
        print(f"{sources[mic].name} ends at {durations_s[mic]:.2f} s, so there is nothing to draw at show_start_s")

# %% [markdown]
# ## Score
#
# These are the labels that count as vocalizations. If one of them means noise or silence, add it to `ignore`.

# %%
labels = pd.Series([label for table in annotations.values() for label in table.label], dtype=str, name="label")
labels.value_counts().to_frame("events").T

# %% [markdown]
# The counts are pooled over the annotated files, by frame and by event, as in [04_table](04_table.ipynb).

# %% tags=["nbval-ignore-output"]
rows = []
for mic, reference in annotations.items():
    frame_counts = count_frame_matches(reference, events[mic])
    event_counts = count_event_matches(reference, events[mic])
    rows += [{"unit": "frame", **asdict(frame_counts)}, {"unit": "event", **asdict(event_counts)}]
if rows:
    display(results.aggregate_counts(pd.DataFrame(rows), ["unit"]).set_index("unit").round(2))
else:
    print("There are no annotations to score against.")

# %% [markdown]
# ## The worst disagreements
#
# These are the longest spans that only the annotations or only the detector mark. Some may be errors in the
# annotations. If the detector's errors are systematic, [fine-tune it](09_finetune.ipynb).

# %% tags=["nbval-ignore-output"]
for span in review.find_disagreements(annotations, events, count=3):
    print(f"{span.kind}: {1000 * span.duration_s:.0f} ms from {span.start_s:.2f} s")
    draw_span(span.path, max(0, span.start_s - 1), min(span.duration_s + 2, 12))

# %%
files.raise_failures(detection_failures + read_failures + write_failures)
print("The tables are written" + ("." if is_example else f" under {output_directory}"))
