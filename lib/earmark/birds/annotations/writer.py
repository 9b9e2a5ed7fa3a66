"""Writing events for spreadsheets, Audacity and Raven."""

from pathlib import Path

import pandas as pd

from earmark.birds.features import BAND_LIMITS_HZ
from earmark.io.files import write_new_files
from earmark.io.tables import format_csv


def write_events(events: pd.DataFrame, stem: str | Path, overwrite: bool = False) -> None:
    """Write `detect`'s table as `<stem>.calls.csv`, `<stem>.calls.audacity.txt` and `<stem>.calls.raven.txt`."""
    raven_columns = {
        "Selection": range(1, len(events) + 1),
        "View": "Spectrogram 1",
        "Channel": 1,
        "Begin Time (s)": events.onset_s,
        "End Time (s)": events.offset_s,
        "Low Freq (Hz)": float(BAND_LIMITS_HZ[0]),
        "High Freq (Hz)": float(BAND_LIMITS_HZ[1]),
        "Annotation": "call",
        "Probability": events.probability,
    }
    tsv_options = {"sep": "\t", "index": False, "float_format": "%.4f", "lineterminator": "\n"}
    text_by_suffix = {
        "csv": format_csv(events, "%.4f"),
        "audacity.txt": events[["onset_s", "offset_s"]].assign(label="call").to_csv(header=False, **tsv_options),
        "raven.txt": pd.DataFrame(raven_columns, index=events.index).to_csv(**tsv_options),
    }
    # The annotation search skips file names with ".calls.".
    write_new_files({Path(f"{stem}.calls.{suffix}"): text for suffix, text in text_by_suffix.items()}, overwrite)
