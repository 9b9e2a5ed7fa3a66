"""Detecting bird vocalizations with balanced deep CCA (Kumar et al., 2023)."""

from earmark.birds import released
from earmark.birds.annotations.reader import read_events
from earmark.birds.annotations.writer import write_events
from earmark.birds.detection import detect, detect_directory
from earmark.birds.finetuning import fine_tune
from earmark.birds.recordings import Recording
from earmark.birds.scoring import score_events

__all__ = [
    "Recording",
    "detect",
    "detect_directory",
    "fine_tune",
    "read_events",
    "released",
    "score_events",
    "write_events",
]
