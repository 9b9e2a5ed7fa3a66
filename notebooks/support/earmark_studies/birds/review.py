"""The parts of `08_detect` that check its parameters and summarize its detections."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from earmark.birds import detect
from earmark.birds.events import convert_frames_to_events, rasterize_events
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark_studies.parameters import check_parameters

MAX_SHOWN_S = 600
MAX_TIMELINE_BINS = 300


@dataclass(frozen=True)
class Disagreement:
    """A span that is "missed" by the detector, or "not annotated" although it was detected."""

    path: Path
    kind: str
    start_s: float
    duration_s: float


def check_detection_parameters(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the parameters of `08_detect`, and return the keyword arguments of `detect`."""
    texts = dict.fromkeys(["path", "run_dir", "method", "ignore", "output_dir", "show_file"], str)
    numbers = dict.fromkeys(["threshold", "min_duration_s", "min_gap_s", "show_start_s", "show_duration_s"], float)
    parameters = check_parameters(namespace, channel=range(-1, 1024), overwrite=bool, **texts, **numbers)
    if not (parameters["show_start_s"] >= 0 and FRAME_S <= parameters["show_duration_s"] <= MAX_SHOWN_S):
        raise ValueError(
            f"show_start_s must be 0 or more and show_duration_s between {FRAME_S:.3f} and {MAX_SHOWN_S}, "
            f"not {parameters['show_start_s']} and {parameters['show_duration_s']}"
        )
    options = {
        "run": parameters["run_dir"] or None,
        "method": parameters["method"] or None,
        "threshold": parameters["threshold"] or None,
        "min_duration_s": parameters["min_duration_s"],
        "min_gap_s": parameters["min_gap_s"],
    }
    detect(np.zeros(1), sample_rate=SAMPLE_RATE, **options)  # an invalid option fails now, not once for each file
    return options | {"channel": None if parameters["channel"] < 0 else parameters["channel"]}


def draw_timeline(events: Mapping[Path, pd.DataFrame], durations_s: Mapping[Path, float]) -> None:
    """Draw the event rate and each event's duration over the concatenated files."""
    starts_s = np.cumsum([0, *(durations_s[path] for path in events)])
    tables = list(events.values())
    onsets_min = (
        np.concatenate([table.onset_s + start_s for table, start_s in zip(tables, starts_s, strict=False)]) / 60
    )
    durations_ms = 1000 * np.concatenate([table.offset_s - table.onset_s for table in tables])
    total_min = starts_s[-1] / 60
    bin_count = int(np.clip(math.ceil(total_min), 20, MAX_TIMELINE_BINS))
    counts, edges_min = np.histogram(onsets_min, bin_count, (0, total_min))
    _, (top, bottom) = plt.subplots(2, sharex=True, figsize=(11, 4))
    top.stairs(counts / np.diff(edges_min), edges_min, fill=True)
    top.set(ylabel="Events a minute")
    bottom.plot(onsets_min, durations_ms, ".", markersize=3, alpha=0.5)
    bottom.set(xlabel="Time (min)", ylabel="Duration (ms)", xlim=(0, total_min), ylim=0)
    if 1 < len(events) <= 50:
        bottom.vlines(starts_s[1:-1] / 60, 0, 1, "0.8", linewidth=0.5, transform=bottom.get_xaxis_transform())


def find_disagreements(
    annotations: Mapping[Path, pd.DataFrame], events: Mapping[Path, pd.DataFrame], *, count: int
) -> list[Disagreement]:
    """Return the `count` longest spans of frames on which the annotations and the detected events differ."""
    disagreements = []
    for path, reference in annotations.items():
        frame_count = math.ceil(max([0, *reference.offset_s, *events[path].offset_s]) / FRAME_S)
        expected = rasterize_events(reference, frame_count)
        detected = rasterize_events(events[path], frame_count)
        for kind, frames in {"missed": expected & ~detected, "not annotated": detected & ~expected}.items():
            spans_s = convert_frames_to_events(frames).to_numpy()
            disagreements += [Disagreement(path, kind, start_s, stop_s - start_s) for start_s, stop_s in spans_s]
    return heapq.nlargest(count, disagreements, key=lambda disagreement: disagreement.duration_s)
