"""Writing events for spreadsheets, Audacity, Raven and Praat."""

from pathlib import Path

import numpy as np
import pandas as pd

from earmark.birds.annotations.formats import TEXTGRID_EMPTY_LABEL
from earmark.birds.levels import BAND_LIMITS_HZ
from earmark.io.files import write_new_files
from earmark.io.tables import format_csv, format_tsv, normalize_header, quote_text
from earmark.validation import check_choice

# An export's name is that of its audio file, followed by the suffix of its format.
EXPORT_SUFFIXES = {
    "csv": ".calls.csv",
    "audacity": ".calls.audacity.txt",
    "raven": ".calls.raven.txt",
    "textgrid": ".calls.TextGrid",
}
COMBINED_TABLE_NAME = f"all{EXPORT_SUFFIXES['csv']}"  # the events of a whole directory, with a `recording` column
DEFAULT_LABEL = "call"

_REQUIRED_COLUMNS = ("onset_s", "offset_s", "label")
_DECIMALS = 6
_FLOAT_FORMAT = f"%.{_DECIMALS}f"
_FORMATS_BY_SUFFIX = {  # the first match applies
    ".csv": "csv",
    ".textgrid": "textgrid",
    ".raven.txt": "raven",
    ".selections.txt": "raven",
    ".txt": "audacity",
}

type _Columns = dict[str, pd.Series | np.ndarray]  # a DataFrame costs milliseconds for each file of a directory
type _Interval = tuple[float, float, str]


def write_events(
    events: pd.DataFrame,
    path: str | Path,
    format: str | None = None,
    *,
    channel: int | None = None,
    band_hz: tuple[float, float] = BAND_LIMITS_HZ,
    duration_s: float | None = None,
    overwrite: bool = False,
) -> None:
    """Write events as a CSV, Audacity, Raven or TextGrid file, which `read_events` reads back.

    Parameters
    ----------
    events : pandas.DataFrame
        `onset_s` and `offset_s` in seconds, which are written to a microsecond. Without a `label` column, each event
        is labelled "call". CSV and Raven files also hold the other columns.
    path : str or Path
        The file to write, atomically. Missing parent directories are created.
    format : {"csv", "audacity", "raven", "textgrid"}, optional
        By default it is inferred from the suffix: `.csv`, `.TextGrid`, `.raven.txt` or `.selections.txt` for Raven,
        and any other `.txt` for Audacity.
    channel : int, optional
        Channel index, from 0, for Raven's `Channel` column, which counts from 1. By default the first.
    band_hz : tuple of float, optional
        The lowest and highest frequency of Raven's selections. By default the shipped detector's band.
    duration_s : float, optional
        The duration of the audio in seconds, at which a TextGrid ends. By default it ends with the last event.
    overwrite : bool, optional
        Whether to replace a file with other contents, which may hold a user's corrections.

    Raises
    ------
    ValueError
        If the format is unknown, a time is missing or invalid, or an event for a TextGrid has no duration.
    FileExistsError
        If `path` exists with other contents and `overwrite` is false.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pandas as pd
    >>> from earmark.birds import read_events
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(directory.name, "cage.TextGrid")
    >>> write_events(pd.DataFrame({"onset_s": [0.6, 1.4], "offset_s": [0.72, 1.58], "label": ["tet", "stack"]}), path)
    >>> read_events(path)
       onset_s  offset_s  label
    0      0.6      0.72    tet
    1      1.4      1.58  stack
    >>> directory.cleanup()
    """
    path = Path(path).expanduser()
    format = _infer_format(path) if format is None else format
    text = format_events(events, format, channel=channel, band_hz=band_hz, duration_s=duration_s)
    write_new_files({path: text}, overwrite)


def format_events(
    events: pd.DataFrame,
    format: str,
    *,
    channel: int | None = None,
    band_hz: tuple[float, float] = BAND_LIMITS_HZ,
    duration_s: float | None = None,
) -> str:
    """Return the text that `write_events` writes."""
    check_choice("format", format, list(EXPORT_SUFFIXES))
    table = _normalize_events(events)
    match format:
        case "csv":
            return format_csv(table, _FLOAT_FORMAT)
        case "audacity":
            return format_tsv({name: table[name] for name in _REQUIRED_COLUMNS}, _FLOAT_FORMAT, has_header=False)
        case "raven":
            return format_tsv(_build_raven_table(table, channel or 0, band_hz), _FLOAT_FORMAT)
        case _:
            return _format_textgrid(table, duration_s or 0)


def _infer_format(path: Path) -> str:
    for suffix, format in _FORMATS_BY_SUFFIX.items():
        if path.name.lower().endswith(suffix):
            return format
    raise ValueError(f"The suffix of {path} implies no format. Pass format, one of {', '.join(EXPORT_SUFFIXES)}")


def _normalize_events(events: pd.DataFrame) -> _Columns:
    """Return the columns of `events`, with validated, rounded times and a text label in each row."""
    columns = dict(events.items())
    if not {"onset_s", "offset_s"} <= columns.keys():
        raise ValueError(f"events must have the columns onset_s and offset_s, not {list(events.columns)}")
    if len(columns) < len(events.columns):
        raise ValueError(f"The columns of events must have distinct names, not {list(events.columns)}")
    onsets_s, offsets_s = (columns[name].to_numpy(float).round(_DECIMALS) for name in ("onset_s", "offset_s"))
    is_valid = (onsets_s >= 0) & (onsets_s <= offsets_s) & np.isfinite(offsets_s)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"events has invalid times at index {index}: {onsets_s[index]:g} to {offsets_s[index]:g} s")
    labels = columns["label"].astype(str).fillna("") if "label" in columns else np.full(len(events), DEFAULT_LABEL)
    return columns | {"onset_s": onsets_s, "offset_s": offsets_s, "label": labels}


def _build_raven_table(events: _Columns, channel: int, band_hz: tuple[float, float]) -> _Columns:
    if channel < 0:
        raise ValueError(f"channel must be 0 or more, not {channel}")
    event_count = len(events["label"])
    columns = {
        "Selection": np.arange(1, event_count + 1),
        "View": np.full(event_count, "Spectrogram 1"),
        "Channel": np.full(event_count, channel + 1),
        "Begin Time (s)": events["onset_s"],
        "End Time (s)": events["offset_s"],
        "Low Freq (Hz)": np.full(event_count, band_hz[0], float),
        "High Freq (Hz)": np.full(event_count, band_hz[1], float),
        "Annotation": events["label"],
    }
    used_keys = set(map(normalize_header, [*columns, *_REQUIRED_COLUMNS]))
    for name, column in events.items():
        if normalize_header(str(name)) not in used_keys:
            columns["Probability" if name == "probability" else name] = column
    return columns


def _format_textgrid(events: _Columns, duration_s: float) -> str:
    """Format `events` in Praat's long text format."""
    end_s = float(max([duration_s, *events["offset_s"]])) or 1.0  # Praat requires a positive duration
    tiers = _assign_tiers(events)
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {end_s}"]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, tier in enumerate(tiers, 1):
        name = "calls" if tier_number == 1 else f"calls{tier_number}"
        intervals = _fill_gaps(tier, end_s)
        fields = ['class = "IntervalTier"', f'name = "{name}"', "xmin = 0", f"xmax = {end_s}"]
        fields.append(f"intervals: size = {len(intervals)}")
        for number, (start_s, stop_s, label) in enumerate(intervals, 1):
            fields += [f"intervals [{number}]:", f"    xmin = {start_s}", f"    xmax = {stop_s}"]
            fields.append(f"    text = {quote_text(label)}")
        lines += [f"    item [{tier_number}]:", *(f"        {field}" for field in fields)]
    return "\n".join(lines) + "\n"


def _assign_tiers(events: _Columns) -> list[list[_Interval]]:
    """Put each event in the first tier in which it overlaps no other."""
    tiers: list[list[_Interval]] = [[]]
    for onset_s, offset_s, label in sorted(zip(*(events[name].tolist() for name in _REQUIRED_COLUMNS), strict=True)):
        if onset_s == offset_s:
            raise ValueError(f"The event at {onset_s:g} s has no duration, which a TextGrid interval requires")
        tier = next((tier for tier in tiers if not tier or tier[-1][1] <= onset_s), None)
        if tier is None:
            tiers.append(tier := [])
        tier.append((onset_s, offset_s, label.strip() or TEXTGRID_EMPTY_LABEL))
    return tiers


def _fill_gaps(tier: list[_Interval], end_s: float) -> list[_Interval]:
    """Add blank intervals, as those of a tier must cover it from 0 to `end_s`."""
    gap_starts_s = [0.0, *(offset_s for _, offset_s, _ in tier)]
    gap_stops_s = [*(onset_s for onset_s, _, _ in tier), end_s]
    gaps = [(start_s, stop_s, "") for start_s, stop_s in zip(gap_starts_s, gap_stops_s, strict=True)]
    return sorted(tier + [gap for gap in gaps if gap[0] < gap[1]])
