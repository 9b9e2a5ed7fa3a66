"""The headers that identify a column's role, as keys of `normalize_header`."""

import re
from collections.abc import Collection

_UNITS = ("seconds", "times", "s", "sec", "secs", "timeseconds", "timesec", "time", "")
_ONSET_KEYS = [f"onset{unit}" for unit in _UNITS]
_OFFSET_KEYS = [f"offset{unit}" for unit in _UNITS]
_START_KEYS = [f"{stem}{unit}" for unit in _UNITS for stem in ("begin", "start")] + ["tstart", "tmin"]
_END_KEYS = [f"{stem}{unit}" for unit in _UNITS for stem in ("end", "stop")] + ["tend", "tstop", "tmax"]
DURATION_KEYS = [f"{stem}{unit}" for unit in _UNITS for stem in ("duration", "delta")]
DIRECTORY_KEYS = ("folder", "subfolder", "directory", "dir", "path")
SPECIES_KEYS = ("species", "commonname", "scientificname", "speciescode")  # synonyms, by priority
FILE_LABEL = "(file-level label)"  # not a key: the name of the column made from the single label of a JSON file
RECORDING_KEY = re.compile(
    r"(?!end|annot|label|selection|profile|spect|image)[a-z]{0,20}(file|path|recording|wav|audio)s?(name|id|stem|no)?s?"
    r"|(clip|take|track|rec|sound|video)(name|id)|clip|take|rec|fname|fn|stem|basename|ytid|recordingnumber|filenumber"
)
LABEL_KEY = re.compile(
    r"[a-z]{0,20}(label|type|class|category|cluster|annotation|species|tag)s?(id|name|code)?"
    r"|name|syllables?|commonname|scientificname"
)
METADATA_KEY = re.compile(
    r"selection|view|channel|id|uuid|notes|comments?|remarks?|sex|site|location|unnamed"
    r"|(annotat|observ|record|review|label+)[eo]r(name|id)?|analyst|author|user|recordist"
    r"|.*(date|time|freqhz|quality|confidence|file|path)"
)


def find_time_keys(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the key of the onsets and that of the offsets or durations, or None."""
    for first_keys, second_keys in (
        (_ONSET_KEYS, _OFFSET_KEYS + _END_KEYS),
        (_START_KEYS, _END_KEYS + _OFFSET_KEYS),
        ([*_ONSET_KEYS, *_START_KEYS, "time"], DURATION_KEYS),
    ):
        first = next((key for key in first_keys if key in keys), None)
        if first and (second := next((key for key in second_keys if key in keys), None)):
            return first, second
    return None
