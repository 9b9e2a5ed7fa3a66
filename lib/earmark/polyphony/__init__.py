"""Counting sound classes in soundscapes (Abeßer et al., 2023)."""

from earmark.polyphony.assignment import assign_items
from earmark.polyphony.counting import count, count_directory, predict_classes

__all__ = ["assign_items", "count", "count_directory", "predict_classes"]
