import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.birds import read_events, write_events
from earmark.birds.annotations.writer import EXPORT_SUFFIXES, format_events

AWKWARD_LABELS = ['"', '"a"', '"a', 'b"', 'say "hi"', '"a, b"', "a\tb", "a\nb", "noise, wing", "a;b", "=1+1", "-", "'-"]
AWKWARD_LABELS += ["+", "@a", "7", "007", "1.5", "0", "nocall", "", "NA", "nan", "\\", "é", "x.wav"]


def create_events(rows):
    return pd.DataFrame(rows, columns=["onset_s", "offset_s", "label"])


def read_rows(path):
    return list(read_events(path).itertuples(index=False, name=None))


@pytest.mark.parametrize("suffix", EXPORT_SUFFIXES.values())
def test_awkward_labels_round_trip(tmp_path, suffix):
    tables = [[(0.5, 0.75, label)] for label in [*AWKWARD_LABELS, "total", "Mean"]]
    tables += [[(1, 2, "a"), (2, 3, label), (3, 4, "b")] for label in ("total", "", "7")]
    tables += [[(1, 1.5, "a"), (2, 2.5, "b"), (3, 4, label)] for label in ("1", "", "mean")]
    tables += [[], [(index, index + 1, label) for index, label in enumerate(AWKWARD_LABELS)]]
    for rows in tables:
        write_events(create_events(rows), tmp_path / f"x{suffix}", overwrite=True)
        assert read_rows(tmp_path / f"x{suffix}") == rows


@pytest.mark.parametrize("format", EXPORT_SUFFIXES)
@given(st.dictionaries(st.sampled_from(AWKWARD_LABELS), st.tuples(st.integers(0, 10**7), st.integers(1, 10**7))))
def test_overlapping_events_round_trip(tmp_path_factory, format, spans):
    rows = [(start / 1e6, (start + length) / 1e6, label) for label, (start, length) in spans.items()]
    path = tmp_path_factory.getbasetemp() / f"overlapping{EXPORT_SUFFIXES[format]}"
    path.write_text(format_events(create_events(rows).assign(probability=1.0, level_db=-30.5), format), "utf-8")
    assert read_rows(path) == sorted(rows)


def test_crowsetta_reads_the_exports(tmp_path):
    crowsetta = pytest.importorskip("crowsetta")
    events = create_events([(0.5, 0.75, "a"), (0.75, 2.0, 'say "b"'), (1.0, 1.5, "c")])
    for name in ("x.txt", "x.selections.txt", "x.TextGrid"):
        write_events(events, tmp_path / name, duration_s=3)
    assert crowsetta.formats.seq.AudSeq.from_file(tmp_path / "x.txt").labels.tolist() == events.label.tolist()
    boxes = crowsetta.formats.bbox.Raven.from_file(tmp_path / "x.selections.txt").to_bbox()
    assert [(box.onset, box.offset, box.label) for box in boxes] == list(events.itertuples(index=False, name=None))
    tiers = crowsetta.formats.seq.TextGrid.from_file(tmp_path / "x.TextGrid", keep_empty=True).tiers
    bounds = [[(interval.xmin, interval.xmax) for interval in tier.intervals] for tier in tiers]
    assert bounds == [[(0, 0.5), (0.5, 0.75), (0.75, 2), (2, 3)], [(0, 1), (1, 1.5), (1.5, 3)]]


def test_csv_and_raven_hold_the_other_columns():
    events = pd.DataFrame({"onset_s": [1], "offset_s": [2], "probability": np.float32(0.5), "level_db": -3}, index=[9])
    assert format_events(events, "csv").split() == [
        "onset_s,offset_s,probability,level_db,label",
        "1.000000,2.000000,0.500000,-3,call",
    ]
    text = format_events(events, "raven", channel=1, band_hz=(2000, 90_000))
    (row,) = csv.DictReader(text.splitlines(), delimiter="\t")
    expected = {"Selection": 1, "Channel": 2, "Low Freq (Hz)": 2000, "High Freq (Hz)": 90_000, "Probability": 0.5}
    assert {name: float(row[name]) for name in expected} == expected
    assert (row["Annotation"], row["level_db"]) == ("call", "-3")


def test_repeated_column_names_are_refused():
    with pytest.raises(ValueError, match="distinct names"):
        format_events(pd.DataFrame([(1, 2, 3, 4)], columns=["onset_s", "offset_s", "x", "x"]), "csv")


def test_a_formula_stays_text_in_csv():
    assert format_events(create_events([(1, 2, "=1+1")]), "csv").endswith(",'=1+1\n")


def test_a_corrected_file_is_replaced_only_with_overwrite(tmp_path):
    events = create_events([(1, 2, "a")])
    path = tmp_path / "new/x.txt"
    write_events(events, path)
    write_events(events, path)
    path.write_text("1\t3\tb\n")
    with pytest.raises(FileExistsError, match="overwrite"):
        write_events(events, path)
    assert read_rows(path) == [(1, 3, "b")]
    write_events(events, path, format="raven", overwrite=True)
    assert path.read_text().startswith("Selection\t")


@pytest.mark.parametrize(
    ("times", "name", "options", "message"),
    [
        ((1, 2), "x.dat", {}, "Pass format"),
        ((1, 2), "x.txt", {"format": "praat"}, "textgrid"),
        ((1, 2), "x.raven.txt", {"channel": -1}, "channel"),
        ((2, 1), "x.csv", {}, "index 0: 2 to 1"),
        ((1, np.nan), "x.csv", {}, "invalid times"),
        ((1, 1), "x.TextGrid", {}, "no duration"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, times, name, options, message):
    with pytest.raises(ValueError, match=message):
        write_events(create_events([(*times, "a")]), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
