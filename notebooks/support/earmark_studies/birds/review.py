"""Checks, scores and figures of `08_detect` and `09_finetune`. Tables of events are keyed by recording name."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from earmark.birds.directories import RecordingFiles
from earmark.birds.events import convert_frames_to_events, rasterize_events, scale_events
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.birds.levels import STEPS_PER_S, track_levels
from earmark.birds.recordings import Recording
from earmark.birds.scoring import count_event_matches, count_frame_matches
from earmark.io.audio import read_audio
from earmark_studies import plots
from earmark_studies.birds import figures
from earmark_studies.birds.results import aggregate_counts
from earmark_studies.parameters import check_parameters

MAX_SHOWN_S = 600
MAX_TIMELINE_BINS = 300
MAX_SHOWN_TYPES = 16
MAX_TRANSITION_GAP_S = 1
GALLERY_COLUMNS = 8

type EventTables = Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class Disagreement:
    """A span that is "missed" by the detector, or "not annotated" although it was detected."""

    name: str
    kind: str
    start_s: float
    duration_s: float


def check_detection_parameters(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the parameters of `08_detect`, and return the keyword arguments that it shares with `detect`."""
    texts = ["path", "run_dir", "method", "ignore", "output_dir", "formats", "show_file"]
    numbers = ["threshold", "min_duration_s", "min_gap_s", "speed_factor", "show_start_s", "show_duration_s"]
    rules = dict.fromkeys(texts, str) | dict.fromkeys(numbers, float)
    parameters = check_parameters(namespace, channel=range(-1, 1024), overwrite=bool, **rules)
    if not (parameters["show_start_s"] >= 0 and FRAME_S <= parameters["show_duration_s"] <= MAX_SHOWN_S):
        raise ValueError(
            f"show_start_s must be 0 or more and show_duration_s between {FRAME_S:.3f} and {MAX_SHOWN_S}, "
            f"not {parameters['show_start_s']} and {parameters['show_duration_s']}"
        )
    return {
        "run": parameters["run_dir"] or None,
        "channel": None if parameters["channel"] < 0 else parameters["channel"],
        **{name: parameters[name] or None for name in ("method", "threshold", "speed_factor")},
        **{name: parameters[name] for name in ("min_duration_s", "min_gap_s")},
    }


def pool_scores(annotations: EventTables, events: EventTables) -> pd.DataFrame:
    """Pool the counts of the annotated recordings by frame and by event, and add their scores."""
    rows = [
        {"unit": unit, **asdict(count_matches(reference, events[name]))}
        for name, reference in annotations.items()
        for unit, count_matches in [("frame", count_frame_matches), ("event", count_event_matches)]
    ]
    return aggregate_counts(pd.DataFrame(rows), ["unit"]).set_index("unit")


def find_disagreements(annotations: EventTables, events: EventTables, *, count: int) -> list[Disagreement]:
    """Return the `count` longest spans on which the annotations and the detected events differ, if over one frame."""
    disagreements = []
    for name, reference in annotations.items():
        frame_count = math.ceil(max([0, *reference.offset_s, *events[name].offset_s]) / FRAME_S)
        expected = rasterize_events(reference, frame_count)
        detected = rasterize_events(events[name], frame_count)
        for kind, frames in {"missed": expected & ~detected, "not annotated": detected & ~expected}.items():
            spans_s = convert_frames_to_events(frames).to_numpy()
            disagreements += [Disagreement(name, kind, start_s, stop_s - start_s) for start_s, stop_s in spans_s]
    disagreements = [span for span in disagreements if span.duration_s > 1.5 * FRAME_S]  # one frame can be rounding
    return heapq.nlargest(count, disagreements, key=lambda disagreement: disagreement.duration_s)


def draw_timeline(events: EventTables, durations_s: Mapping[str, float]) -> None:
    """Draw the event rate and each event's duration over the concatenated files."""
    starts_s = np.cumsum([0, *(durations_s[name] for name in events)])
    onsets_s = np.concatenate(
        [rows.onset_s + start_s for rows, start_s in zip(events.values(), starts_s, strict=False)]
    )
    durations_ms = 1000 * np.concatenate([rows.offset_s - rows.onset_s for rows in events.values()])
    total_min = starts_s[-1] / 60
    bin_count = int(np.clip(math.ceil(total_min), 20, MAX_TIMELINE_BINS))
    counts, edges_min = np.histogram(onsets_s / 60, bin_count, (0, total_min))

    _, (top, bottom) = plt.subplots(2, sharex=True, figsize=(11, 4))
    top.stairs(counts / np.diff(edges_min), edges_min, fill=True)
    top.set(ylabel="Events a minute")
    bottom.plot(onsets_s / 60, durations_ms, ".", markersize=3, alpha=0.5)
    bottom.set(xlabel="Time (min)", ylabel="Duration (ms)", xlim=(0, total_min), ylim=0)
    if 1 < len(events) <= 50:
        bottom.vlines(starts_s[1:-1] / 60, 0, 1, "0.8", linewidth=0.5, transform=bottom.get_xaxis_transform())
    plt.show()


def draw_file_span(
    source: RecordingFiles, span_s: tuple[float, float], lanes: EventTables, *, channel: int | None, speed_factor: float
) -> None:
    """Draw a span of a file as the detector gets it, over a lane for each table of events."""
    audio = read_audio(source.mic, sample_rate=SAMPLE_RATE / speed_factor, channel=channel, span_s=span_s)
    if len(audio) < FRAME_S * SAMPLE_RATE:
        print(f"{source.name} has no audio from {span_s[0]:g} s on, so there is nothing to draw")
        return
    _, axes = plt.subplots(2, sharex=True, figsize=(11, 2.6), height_ratios=(4, 1))
    slowed_lanes = {name: scale_events(rows, 1 / speed_factor) for name, rows in lanes.items()}
    figures.draw_events(axes, audio, slowed_lanes, span_s[0] / speed_factor)
    axes[1].xaxis.set_major_formatter(lambda time_s, _: f"{time_s * speed_factor:.6g}")
    axes[0].yaxis.set_major_formatter(lambda kilohertz, _: f"{kilohertz / speed_factor:.3g}")
    axes[0].set_title(plots.escape_math(source.name))
    plt.show()


def draw_types(events: EventTables, durations_s: Mapping[str, float], *, title: str) -> None:
    """Draw the durations and the rates of the commonest types, and the transitions between them."""
    table = pd.concat(events, names=["name", None]).reset_index(drop=False, level="name").reset_index(drop=True)
    table["label"] = table.label.map(plots.escape_math)
    counts = table.label.value_counts()[:MAX_SHOWN_TYPES].sort_index()
    following = table.groupby("name")[["onset_s", "label"]].shift(-1)
    is_transition = following.onset_s - table.offset_s < MAX_TRANSITION_GAP_S
    transitions = pd.crosstab(table.label[is_transition], following.label[is_transition])

    fig, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 2 + 0.25 * len(counts)))
    sns.stripplot(x=1000 * (table.offset_s - table.onset_s), y=table.label, order=counts.index, size=2.5, ax=left)
    left.set(xlabel="Duration (ms)", ylabel="Type", xlim=0)
    sns.barplot(x=60 * counts / sum(durations_s[name] for name in events), y=counts.index, ax=middle)
    middle.set(xlabel="Events a minute", ylabel="")
    plots.draw_confusion_matrix(right, transitions.reindex(counts.index, columns=counts.index, fill_value=0), title="")
    right.set(xlabel="Next type (% of row)", ylabel="Type")
    fig.suptitle(title)
    plt.show()


def draw_gallery(recordings: Sequence[Recording], events: pd.DataFrame, *, title: str) -> None:
    """Draw a row of events for each type, at even ranks of certainty. `events.block` indexes `recordings`."""
    ratios = [(levels.power / levels.noise_floor)[0] for levels in map(track_levels, (item.mic for item in recordings))]
    labels = events.label.value_counts()[:MAX_SHOWN_TYPES].sort_index().index
    if labels.empty:
        return
    size = (11, 0.6 + 0.8 * len(labels))
    fig, axes = plt.subplots(len(labels), GALLERY_COLUMNS, figsize=size, sharex=True, sharey=True, squeeze=False)
    width_s = (events.offset_s - events.onset_s).quantile(0.95)
    for label, row_axes in zip(labels, axes, strict=True):
        rows = events[events.label == label].sort_values("label_probability", ascending=False)
        ranks = np.unique(np.linspace(0, len(rows) - 1, GALLERY_COLUMNS).round().astype(int))
        for ax, event in zip(row_axes, rows.iloc[ranks].itertuples(), strict=False):
            steps = slice(int(event.onset_s * STEPS_PER_S), math.ceil(event.offset_s * STEPS_PER_S))
            figures.draw_levels(ax, ratios[event.block][steps])
            ax.text(0.97, 0.95, f"{event.label_probability:.2f}", size=8, ha="right", va="top", transform=ax.transAxes)
            ax.set(xlim=(0, width_s))
        row_axes[0].set_ylabel(f"{plots.escape_math(label)}\nkHz")
    fig.suptitle(f"Detected events of each type, with their probabilities: {title}")
    plt.show()


def draw_type_confusions(confusion: pd.DataFrame, *, title: str) -> None:
    """Draw the `confusion` of a fine-tuning result: its test part if it has one."""
    part = confusion.part.iloc[-1]
    rows = confusion[confusion.part == part].fillna("(no label)")
    labels = sorted({*rows.reference, *rows.label})
    counts = rows.pivot_table("count", "reference", "label", "sum").reindex(labels, columns=labels).fillna(0)
    _, ax = plt.subplots(figsize=(3 + 0.4 * len(labels), 1.6 + 0.3 * len(labels)))
    counts = counts.rename(index=plots.escape_math, columns=plots.escape_math)
    plots.draw_confusion_matrix(ax, counts, title=f"{rows['count'].sum()} {part} events\n{title}")
    plt.show()
