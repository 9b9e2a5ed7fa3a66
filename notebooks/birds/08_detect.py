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
# Give `path` a file or a directory. The notebook calls `detect_directory`, and draws what you need to judge its result.
# Without a `path`, it runs on a simulated bird. [The how-to](../../docs/detect.md) explains the options, and the
# [model card](../../lib/earmark/weights/README.md) says where the shipped detector fails.
#
# **Reads** the audio under `path`, and any [annotations](../../docs/annotations.md) beside it. **Writes** tables of
# events under `output_dir`. **Next:** [09_finetune](09_finetune.ipynb).

# %% tags=["parameters"]
path = ""  # an audio file or a directory; empty: a simulated recording
run_dir = ""  # a run directory of your own; empty: the shipped detector
method = ""  # "Otsu", or which of that run's detectors; empty: earmark if it has it, or else DCRNN
channel = -1  # the microphone's channel, from 0; -1 averages them
ignore = ""  # labels that are not vocalizations, such as "n,-"
output_dir = ""  # empty: runs/detections/<name of path>
formats = "csv audacity raven"  # also "textgrid"
overwrite = False  # replace tables that you have edited
threshold = 0.0  # a probability; 0: the detector's own
min_duration_s = 0.0  # shorter events are dropped
min_gap_s = 0.0  # closer events are merged
speed_factor = 0.0  # 0.1 moves 60 kHz to 6 kHz; 0: the run's, or 1
show_file = ""  # the file to draw, as the first table names it; empty: the first few
show_start_s = 0.0
show_duration_s = 12.0

# %%
import tempfile
from pathlib import Path

import pandas as pd
import soundfile
from IPython.display import display

from earmark.birds import detect_directory
from earmark.birds.directories import find_recording_files
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.loading import load_classifier
from earmark.io import files
from earmark.io.audio import open_audio
from earmark.validation import check_choice
from earmark_studies import plots
from earmark_studies.birds import review
from earmark_studies.birds.data.song_simulator import simulate_bird
from earmark_studies.runs import get_output_root

options = review.check_detection_parameters(globals())
plots.use_style()

# %%
if is_example := not path:
    temporary_directory = tempfile.TemporaryDirectory()
    bird = simulate_bird("simulated", 90)
    path = Path(temporary_directory.name, "simulated.wav")
    soundfile.write(path, bird.mic, SAMPLE_RATE, "FLOAT")
    bird.events.drop(index=20).to_csv(path.with_suffix(".csv"), index=False)
output_directory = Path(output_dir or get_output_root() / "detections" / Path(path).resolve().stem).expanduser()
sources = {source.name: source for source in find_recording_files(path)}
if show_file:
    check_choice("show_file", show_file, sources)

# %% [markdown]
# ## Detect
#
# Each file's tables are written as soon as it is done, so a rerun does only what is missing. A file that cannot be read
# does not stop the others: the last cell lists such files, and fails the run.

# %%
failure = None
try:
    table = detect_directory(path, output_directory, formats=formats.split(), overwrite=overwrite, **options)
    names = list(sources)
except files.FailedFilesError as error:
    failure, table, names = error, error.table, error.recordings
tables = dict(list(table.groupby("recording")))
events = {name: tables.get(name, table[:0]) for name in names}
durations_s = {name: open_audio(sources[name].mic).duration_s for name in names}

# %%
annotations, read_failures = files.map_files(
    names, lambda name: sources[name].read_annotations(ignore, options["channel"])
)
annotations = {name: reference for name, reference in annotations.items() if reference is not None}
print(f"{len(events)} of {len(sources)} files done; {len(annotations)} have annotations")

# %% tags=["nbval-ignore-output"]
totals = {name: (len(rows), (rows.offset_s - rows.onset_s).sum()) for name, rows in events.items()}
pd.DataFrame.from_dict(totals, orient="index", columns=["events", "vocal (s)"]).round(1)

# %% [markdown]
# ## When did the bird sing?
#
# The files lie end to end, in the order of their names. Each dot is an event. A bird that repeats a few syllables gives
# rows of dots at their durations.

# %%
if events:
    review.draw_timeline(events, durations_s)

# %% [markdown]
# ## Are the boundaries right?
#
# `show_file`, `show_start_s` and `show_duration_s` select the span. In Jupyter, call `draw_span` with any other.

# %%
speed = speed_factor or load_classifier(options["run"], options["method"]).speed_factor


def draw_span(name, start_s, duration_s):
    lanes = ({"labels": annotations[name]} if name in annotations else {}) | {method or "detected": events[name]}
    span_s = (start_s, start_s + duration_s)
    review.draw_file_span(sources[name], span_s, lanes, channel=options["channel"], speed_factor=speed)


for name in [name for name in events if show_file in ("", name)][:4]:
    draw_span(name, show_start_s, show_duration_s)

# %% [markdown]
# ## Which syllables, and in which order?
#
# A [fine-tuned](09_finetune.ipynb) run labels each event with its type. The shipped detector does not, so without such
# a run these are the types of your annotations. A transition is from one event to the next, within a second.

# %%
typed_events, origin = (events, "Detected types") if "label" in table else (annotations, "Annotated types")
if len({label for rows in typed_events.values() for label in rows.label}) > 1:
    review.draw_types(typed_events, durations_s, title=origin)
else:
    print("There are no types to draw.")

# %% [markdown]
# ## How close to the annotations?
#
# These labels count as vocalizations. If one of them means noise or silence, add it to `ignore`.

# %%
labels = pd.Series([label for rows in annotations.values() for label in rows.label], dtype=str, name="label")
labels.value_counts().to_frame("events").T

# %% [markdown]
# The counts are pooled over the annotated files: by frame, and by event, whose boundaries must be within 25 ms.

# %% tags=["nbval-ignore-output"]
if annotations:
    display(review.pool_scores(annotations, events).round(2))
else:
    print("There are no annotations to score against.")

# %% [markdown]
# These are the longest spans that only the annotations or only the detector mark. Some may be errors in the
# annotations: the example's leave out one syllable, which is in the middle of the figure. If the detector's errors are
# systematic, [fine-tune it](09_finetune.ipynb).

# %% tags=["nbval-ignore-output"]
for span in review.find_disagreements(annotations, events, count=2):
    print(f"{span.kind}: {1000 * span.duration_s:.0f} ms from {span.start_s:.2f} s")
    draw_span(span.name, max(0, span.start_s - speed / 2), min(span.duration_s + speed, 12 * speed))

# %%
files.raise_failures((failure.failures if failure else []) + read_failures)
print("The tables are written" + ("." if is_example else f" under {output_directory}"))
