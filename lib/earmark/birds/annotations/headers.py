"""The headers that identify a column's role, as keys of `normalize_header`."""

import re
from collections.abc import Collection, Sequence

SECOND_UNITS = ("seconds", "times", "s", "sec", "secs", "timeseconds", "timesec", "time", "")
MILLISECOND_UNITS = ("ms", "sms", "timems", "msec", "timemsec", "milliseconds")
SAMPLE_UNITS = ("sample", "samples", "timesamples", "index", "idx", "ind", "frame", "frames")  # refused by name
_ALL_UNITS = SECOND_UNITS + MILLISECOND_UNITS + SAMPLE_UNITS

RAVEN_ONSET_KEY = "begintimes"
DAS_ONSET_KEY = "startseconds"
KALEIDOSCOPE_FILE_KEY = "infile"
KALEIDOSCOPE_LABEL_KEYS = ("manualid", "autoid", "topmatch")  # by priority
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
SOURCE_KEY = re.compile(r"(bird|individual|animal|caller|speaker|subject|source|cage|channel)(id|no|number)?")
METADATA_KEY = re.compile(
    r"selection|view|channel|id|uuid|notes|comments?|remarks?|sex|site|location|unnamed|indir|outdir|score"
    r"|(annotat|observ|record|review|label+)[eo]r(name|id)?|analyst|author|user|recordist"
    r"|.*(date|time|freqhz|quality|confidence|probability|file|path)"
)


def _list_keys(stems: Sequence[str], units: Sequence[str]) -> list[str]:
    return [stem + unit for unit in units for stem in stems]


def _list_key_pairs(units: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """List the keys of onsets, each with those of the offsets or durations that can accompany them, by priority."""
    onsets, offsets = _list_keys(["onset"], units), _list_keys(["offset"], units)
    starts = [*_list_keys(["begin", "start"], units), "tstart", "tmin"]
    ends = [*_list_keys(["end", "stop"], units), "tend", "tstop", "tmax"]
    durations = _list_keys(["duration", "delta"], units)
    # Kaleidoscope's OFFSET is the onset within the file, and its TIME is a clock time.
    return [(onsets, offsets + ends), (starts, ends + offsets), ([*onsets, *starts, "offset", "time"], durations)]


_KEY_PAIRS = [
    pair for units in (SECOND_UNITS, SECOND_UNITS + MILLISECOND_UNITS, _ALL_UNITS) for pair in _list_key_pairs(units)
]
BOUNDARY_KEYS = _list_keys(["onset", "offset", "begin", "start", "end", "stop"], _ALL_UNITS)
DURATION_KEYS = _list_keys(["duration", "delta"], _ALL_UNITS)


def find_time_keys(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the key of the onsets and that of the offsets or durations, or None."""
    key_set = set(keys)
    for first_keys, second_keys in _KEY_PAIRS:
        first = next((key for key in first_keys if key in key_set), None)
        if first and (second := next((key for key in second_keys if key in key_set), None)):
            return first, second
    return None
