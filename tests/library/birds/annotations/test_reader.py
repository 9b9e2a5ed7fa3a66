import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from earmark import datasets
from earmark.birds import read_events
from earmark.birds.annotations.reader import split_labels

CLEAN = [(0.5, 0.75, "a"), (1.25, 2.0, "b")]
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tAnnotation\n"


def format_textgrid(events):
    intervals = []
    previous_offset = 0
    for onset, offset, label in events:
        intervals += [(previous_offset, onset, ""), (onset, offset, label)]
        previous_offset = offset
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 3, "<exists>", 1]
    lines += ['"IntervalTier"', '"calls"', 0, 3, len(intervals) + 1]
    lines += [part for a, b, label in [*intervals, (previous_offset, 30, " ")] for part in (a, b, f'"{label}"')]
    return "".join(f"{line}\n" for line in lines)


def format_rows(pattern, events):
    return "".join(pattern.format(*event, k=k) for k, event in enumerate(events, 1))


WRITERS = {
    "audacity.txt": lambda events: format_rows("{}\t{}\t{}\n\\\t100.0\t900.0\n", events),
    "raven.txt": lambda events: (
        RAVEN
        + format_rows("{k}\tWaveform 1\t1\t{0}\t{1}\t0\t9\t{2}\n{k}\tSpectrogram 1\t1\t{0}\t{1}\t0\t9\t{2}\n", events)
    ),
    "plain.CSV": lambda events: "onset_s,offset_s,label\n" + format_rows("{},{},{}\n", events),
    "das.csv": lambda events: (
        ",name,start_seconds,stop_seconds\n0,unused,,\n" + format_rows("{k},{2},{0},{1}\n", events)
    ),
    "das_placeholder.csv": lambda events: (
        "name,start_seconds,stop_seconds\n" + format_rows("{2},{0},{1}\n", events) + "unused,,0.0\n"
    ),
    "milliseconds.csv": lambda events: (
        "Onset (ms),offset_ms,label\n" + "".join(f"{1000 * a},{1000 * b},{label}\n" for a, b, label in events)
    ),
    "kaleidoscope.csv": lambda events: (
        "INDIR,FOLDER,IN FILE,OFFSET,DURATION,OUT FILE,TIME,TIME-12,AUTO ID*,MANUAL ID\n"
        + "".join(f"in,s,x.wav,{a},{b - a},x_{a}.wav,21:00:00,09:00:00,NoID,{label}\n" for a, b, label in events)
    ),
    "birdnet.txt": lambda events: format_rows("{0}\t{1}\t{2}\t0.9100\n", events),
    "sed_eval.tsv": lambda events: format_rows("audio/x.wav\t{}\t{}\t{}\n", events),
    "sed_eval_scenes.txt": lambda events: format_rows("x.wav\thome\t{}\t{}\t{}\tmixture\tx\n", events),
    "spaces.txt": lambda events: format_rows("{} {} {}\n", events),
    "regions.csv": lambda events: "".join(f"{a:.9f},1,{b - a:.9f},{label}\n" for a, b, label in events),
    "x.TextGrid": format_textgrid,
    "x.json": lambda events: json.dumps(
        {k: [e[i] for e in events] for i, k in enumerate(["onset", "offset", "cluster"])}
    ),
}


@pytest.fixture
def read(tmp_path):
    def read_rows(name, text, **options):
        (path := tmp_path / name).write_bytes(text.encode())
        return list(read_events(path, **options).itertuples(index=False, name=None))

    return read_rows


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_events(read, name, count):
    text = WRITERS[name](CLEAN[:count])
    assert read(name, text) == read(name, "\ufeff" + text.replace("\n", "\r\n")) == CLEAN[:count]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_notmat(tmp_path, count):
    onsets, offsets, labels = ([event[k] for event in CLEAN[:count]] for k in range(3))
    saved = {"onsets": 1000 * np.c_[onsets], "offsets": 1000 * np.c_[offsets], "labels": "".join(labels)}
    savemat(path := tmp_path / "x.wav.not.mat", saved)
    assert list(read_events(path).itertuples(index=False, name=None)) == CLEAN[:count]


@pytest.mark.parametrize("name", [*WRITERS, "x.not.mat"])
def test_an_empty_file_is_a_silent_recording(tmp_path, name):
    (tmp_path / name).touch()
    assert read_events(tmp_path / name).to_dict("list") == {"onset_s": [], "offset_s": [], "label": []}


@pytest.mark.parametrize(
    "text",
    [
        "Onset_S;OFFSET_S;Label\n0,5;0,75;a\n1,25;2;b\n",
        "Bird 7, day 2\n\nlabel, Onset (s), Offset (s)\n\na, 0.5, 0.75\n,,\nb, 1.25, 2\n\n",
        'sep=;\n"onset_s";"offset_s";"label";\n"1.25";"2";"b";\n"0.5";"0.75";"a";\n',
        "onset_s,offset_s,label\n1.25,1.8,b\n0.5,0.75,a\n1.5,2,b\n1.3,1.4,b\n0.5,0.75,a\n",
        '"0.5"\t"0.75"\t"a"\n"1.25"\t"2"\t"b"\n',
        "0,5;0,75;a\n1,25;2;b\n",
        "Start Time,End Time,Ruf,Notes\n0.5,0.75,a,faint\n1.25,2,b,loud\n",
        "start,end,species,cluster\n0.5,0.75,finch,a\n1.25,2,finch,b\n",
        "Start (s),End (s),Scientific name,Common name,File\n0.5,0.75,A a,a,x.wav\n1.25,2,B b,b,x.wav\n",
        "TIME,VALUE,DURATION,LABEL\n0.5,1,0.25,a\n1.25,2,0.75,b\n",
        "name,start_seconds,stop_seconds\na,0.5,0.75\nb,1.25,2\nTotal,,2.75\n",
        "name,start_seconds,stop_seconds\na,0.5,0.75\nb,1.25,2\nTotal,1.75,2.75\n",
        "start,end,label\n0.5,0.75,a\n1.25,2,b\n1.75,2.75,\n",
        "start,end,label\n0.5,0.75,a\n1.25,2,b\n,2.75,\n",
        "start,end,label\n0.5,0.75,a\n1.25,2,b\n1.75,2.75,Sum\n0.875,1.375,Mean\n",
        "0.5,1,0.25,a\n1.25,2,0.75,b\n",
        "start,end,call,verified\n0.5,0.75,a,0\n1.25,2,b,1\n",
        "x.wav\t5e-1\t0.75\ta\nx.wav\t1.25e0\t2\tb\n",
        "start,end,a,b\n0.5,0.75,1,0\n1.25,2,0,1\n",
        "start_s,duration_ms,onset_sample,offset_sample,label\n0.5,250,8000,12000,a\n1.25,750,20000,32000,b\n",
        "IN FILE,OFFSET,DURATION,TOP1MATCH,TOP2MATCH,MANUAL ID\nx.wav,0.5,0.25,a,c,\nx.wav,1.25,0.75,c,a,b\n",
        "file,start,end,label\nx.wav,0.5,0.75,a\nx.wav,1.25,2,b\nx.wav,NA,NA,none\n",
        "0.5,0.75,a\n1.25,2,b\n",
        "\n0,5\t0,75\ta\r1,25\t2,0\tb",
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, text):
    assert read("x.csv", text) == CLEAN


def test_events_that_touch_or_differ_in_label_stay_apart(read):
    assert len(read("x.txt", "0\t1\ta\n1\t2\ta\n0.5\t1.5\tb\n")) == 3


def test_labels_can_be_left_out(read):
    assert read("x.txt", "0\t0.1\t-\n0.5\t0.75\ta\n1\t1.1\tn\n", ignore=["-", "n"]) == CLEAN[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2,1", "offset before its onset"),
        ("-1,1", "negative"),
        ("1,", "not both times"),
        ("1,nan", "not both times"),
        ("-0.02,1", "negative"),
        ("1,3.02", "duration_s=3"),
        ("24000,48000", "samples"),
        ("1,5,2,5", "more than 2 cells"),
    ],
)
def test_a_bad_row_is_named(read, row, cause):
    with pytest.raises(ValueError, match=rf"x\.csv: row 4 .*{cause}"):
        read("x.csv", f"onset_s,offset_s\n0,1\n\n{row}\n", duration_s=3)


@pytest.mark.parametrize("name", ["x.csv", "x.json", "x.not.mat", "x.TextGrid"])
def test_a_file_of_another_kind_is_named(read, name):
    with pytest.raises(ValueError, match=name):
        read(name, "start and stop\n" * 20)


@pytest.mark.parametrize("header", ["filename", "notated_path", "sound.files", "Datei", ""])
@pytest.mark.parametrize("pattern", ["{}.wav", "C:\\audio\\{}.WAV", "{}"])
def test_recordings_are_never_merged(read, tmp_path, header, pattern):
    (tmp_path / "cage_a.wav").touch()
    text = f"{header},start,end,label\n{pattern.format('cage_a')},0.5,0.75,a\n{pattern.format('cage_b')},1.25,2,b\n"
    with pytest.raises(ValueError, match=f"column '{header}'.*cage_a.*cage_b"):
        read("x.csv", text)
    assert read("x.csv", text, recording="cage_b.wav") == CLEAN[1:]
    with pytest.raises(ValueError, match="cage_c"):
        read("x.csv", text, recording="cage_c.wav")


@pytest.mark.parametrize(
    "content",
    [
        {"file": ["1/x.wav", "2/x.wav"], "onset": [0.5, 1.25], "offset": [0.75, 2], "label": ["a", "b"]},
        [{"path": f"{day}/x", "start": a, "end": b, "label": c} for day, (a, b, c) in enumerate(CLEAN, 1)],
        {"dir": [1, 2], "file": ["x.wav"] * 2, "onset": [0.5, 1.25], "offset": [0.75, 2], "label": ["a", "b"]},
    ],
)
def test_equal_base_names_need_their_directory(read, content):
    assert read("x.json", json.dumps(content), recording="/data/2/x.wav") == CLEAN[1:]
    with pytest.raises(ValueError, match="more of its path"):
        read("x.json", json.dumps(content), recording="x.wav")


@pytest.mark.parametrize(
    "content", [{"a.wav": {"onset": [1], "offset": [2]}}, [{"onset": [1], "offset": [2]}], [[1, 2]], [{}]]
)
def test_nested_json_is_refused(read, content):
    with pytest.raises(ValueError, match=r"x\.json"):
        read("x.json", json.dumps(content))


def test_an_event_labelled_total_is_kept(read):
    assert read("x.csv", "start,end,label\n0.5,0.75,a\n1.25,2,total\n")[1] == (1.25, 2, "total")


def test_raven_sequences_use_the_file_offset(read):
    text = "Begin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tAnnotation\n1\t2\ta.wav\t1\ta\n"
    text += "11.25\t12\tb.wav\t1.25\tb\n"
    assert read("x.txt", text, recording="b") == CLEAN[1:]
    with pytest.raises(ValueError, match="Add the File Offset"):
        read("x.txt", text.replace("File Offset (s)", "Power"), recording="b")
    with pytest.raises(ValueError, match="Add the Begin File"):
        read("x.txt", "Begin Time (s)\tEnd Time (s)\tFile Offset (s)\n1\t2\t1\n11\t12\t1\n")


def test_ambiguous_label_columns_are_named(read):
    text = "start,end,Call Type,Behaviour\n0.5,0.75,a,perch\n1.25,2,b,flight\n"
    with pytest.raises(ValueError, match="'Call Type', 'Behaviour'"):
        read("x.csv", text)
    assert read("x.csv", text, label_column="call type") == CLEAN


def test_json_event_labels_override_file_level_fields(read):
    text = json.dumps(json.loads(WRITERS["x.json"](CLEAN)) | {"species": "finch", "sr": 16000, "type": ["x", "y"]})
    assert read("x.json", text) == CLEAN
    assert read("x.json", text, label_column="species")[0][2] == "finch"


@pytest.mark.parametrize("ignore", [7, [7], [7.0], "7", np.array([7])])
def test_numeric_labels_can_be_ignored(read, ignore):
    assert read("x.txt", "0\t1\t7\n1\t2\t8\n", ignore=ignore) == [(1, 2, "8")]


@pytest.mark.parametrize("text", ["0.6,1,0.12\n1.4,2,0.18\n", "0.600000000,1,tet\n"])
def test_ambiguous_headerless_tables_are_refused(read, text):
    with pytest.raises(ValueError, match="a header"):
        read("x.csv", text)


def generate_events(random, labels):
    times = np.cumsum(random.integers(1, 10**6, 2 * random.integers(1, 9))).reshape(-1, 2) / 10**6
    return [(float(onset), float(offset), str(random.choice(labels))) for onset, offset in times]


@pytest.mark.parametrize("name", [*WRITERS, "x.not.mat"])
def test_random_events_round_trip(tmp_path, name):
    random = np.random.default_rng(0)
    for _ in range(15):
        events = generate_events(random, list("ab7-"))
        if name in WRITERS:
            (tmp_path / name).write_text(WRITERS[name](events))
        else:
            onsets, offsets, labels = zip(*events, strict=True)
            variables = {"onsets": 1000 * np.c_[onsets], "offsets": 1000 * np.c_[offsets], "labels": "".join(labels)}
            savemat(tmp_path / name, variables)
        assert read_events(tmp_path / name).to_numpy().tolist() == [pytest.approx(list(event)) for event in events]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_long_textgrids_round_trip(tmp_path, encoding):
    events = generate_events(np.random.default_rng(1), ['a "b"', "é\n5", "! <x> [1]", "xmin = 3"])
    text = '\ufeffFile type = "ooTextFile"\nObject class = "TextGrid"\nxmin = -1\nxmax = 99 ! "comment" 4\n'
    text += 'tiers? <exists>\nsize = 2\nitem []:\nitem [1]:\n"TextTier" "points" -1 99 1 0.5 "p"\nitem [2]:\n'
    text += f'class = "IntervalTier"\nname = "calls"\nxmin = -1\nxmax = 99\nintervals: size = {len(events)}\n'
    escaped = [(onset, offset, label.replace('"', '""')) for onset, offset, label in events]
    text += format_rows('intervals [{k}]:\nxmin = {0:.9e}\nxmax = {1}\ntext = "{2}"\n', escaped)
    (tmp_path / "x.TextGrid").write_bytes(text.encode(encoding))
    with pytest.warns(UserWarning, match="point tier 'points'"):
        assert list(read_events(tmp_path / "x.TextGrid").itertuples(index=False, name=None)) == events


FRAGMENTS = [*'"\t,;\n\\[]{}:-!0 \0', "1e999", "nan", "null", "a.wav", "Total", "file", '"x":[]', "9" * 30]


@pytest.mark.parametrize("name", WRITERS)
def test_mutated_files_give_events_or_a_value_error(read, name):
    random = np.random.default_rng(0)
    for _ in range(60):
        text = WRITERS[name](CLEAN)
        for _ in range(random.integers(1, 4)):
            index = random.integers(len(text) + 1)
            text = text[:index] + FRAGMENTS[random.integers(len(FRAGMENTS))] + text[index + random.integers(6) :]
        try:
            assert all(0 <= onset <= offset < np.inf for onset, offset, _ in read(name, text))
        except ValueError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", ["x.csv", "x.json", "x.TextGrid"])
@pytest.mark.parametrize("fragment", ["[", '"', " ", "1", "1,", "<a", "[ ", '{"a":'])
def test_repetitive_input_is_refused_in_linear_time(read, name, fragment):
    start = time.process_time()
    with pytest.raises(ValueError, match=name):
        read(name, fragment * 30_000 + "x")
    assert time.process_time() - start < 3


def test_oversized_files_are_refused(tmp_path):
    with (tmp_path / "x.TextGrid").open("wb") as file:
        file.truncate(101 * 10**6)
    with pytest.raises(ValueError, match="limit of 100 MB"):
        read_events(tmp_path / "x.TextGrid")


@pytest.mark.needs("finch-song")
def test_the_real_file_with_an_invalid_row_is_refused():
    with pytest.raises(ValueError, match=r"6_37_1\.wav\.not\.mat: row 19 has its offset before its onset"):
        read_events(datasets.get_data_directory() / "finch-song/G402/G402_43362.23821076_9_19_6_37_1.wav.not.mat")


def test_truncated_notmat_files_give_a_value_error(tmp_path):
    savemat(path := tmp_path / "x.not.mat", {"onsets": [500.0], "offsets": [750.0], "labels": "a"})
    data = path.read_bytes()
    for size in range(1, len(data) - 8, 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"x\.not\.mat"):
            read_events(path)


def test_times_just_outside_the_audio_are_clipped(read):
    assert read("x.txt", "-0.01\t1\ta\n2\t3.01\tb\n", duration_s=3) == [(0, 1, "a"), (2, 3, "b")]


@pytest.mark.parametrize(
    ("header", "birds"), [("bird", ["cage_a", "cage_b"]), ("Bird ID", [1, 2]), ("Channel", [1, 2])]
)
def test_rows_of_different_sources_are_not_merged(read, header, birds):
    text = header + ",start,end,label,power\n{},0.5,0.9,tet,3.1\n{},0.7,1.2,tet,4.5\n"
    assert read("x.csv", text.format(*birds)) == [(0.5, 0.9, "tet"), (0.7, 1.2, "tet")]
    assert read("x.csv", text.format(birds[0], birds[0])) == [(0.5, 1.2, "tet")]


@pytest.mark.parametrize(
    ("header", "label"), [("", "1"), ("", ""), ("", "total"), ("start\tend\tlabel\n", "1"), ("start\tend\tlabel\n", "")]
)
def test_an_event_at_the_sums_of_the_others_is_kept(read, header, label):
    assert read("x.txt", f"{header}1\t1.5\ta\n2\t2.5\tb\n3\t4\t{label}\n")[2:] == [(3, 4, label)]


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2), st.sampled_from(["a", "1", "", "sum"])), max_size=5))
def test_no_audacity_row_vanishes(tmp_path_factory, steps):
    times = np.cumsum([step[:2] for step in steps]).reshape(-1, 2).tolist()
    events = [(*pair, step[2]) for pair, step in zip(times, steps, strict=True)]
    (path := tmp_path_factory.getbasetemp() / "rows.txt").write_text(format_rows("{}\t{}\t{}\n", events))
    assert list(read_events(path).itertuples(index=False, name=None)) == events


@pytest.mark.parametrize(
    ("ignore", "expected"),
    [
        ("n,-", ["noise, wing", "wing"]),
        (" n, - ,", ["noise, wing", "wing"]),
        (["noise, wing"], ["n", "-", "wing"]),
        ('"noise, wing",n', ["-", "wing"]),
        ("noise, wing", ["n", "-"]),
    ],
)
def test_ignore_is_a_list_or_comma_separated(read, ignore, expected):
    text = '0\t1\tn\n1\t2\t-\n2\t3\t"noise, wing"\n3\t4\twing\n'
    assert [label for *_, label in read("x.txt", text, ignore=ignore)] == expected


def test_an_empty_string_lists_no_labels(read):
    assert split_labels("") == []
    assert read("x.txt", "0\t1\t\n", ignore="") == [(0, 1, "")]


def test_quotation_marks_in_audacity_labels_are_text(read):
    labels = ['"a', '"b"', 'c"']
    assert [label for *_, label in read("x.txt", "0\t1\t{}\n1\t2\t{}\n2\t3\t{}\n".format(*labels))] == labels


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6),
    st.sampled_from([int, float, bool]),
    st.sampled_from([1, 2]),
)
def test_class_columns_give_an_event_for_each_one(tmp_path_factory, clips, cell_type, hop_s):
    rows = [(hop_s * index, hop_s * index + 2, *map(cell_type, clip)) for index, clip in enumerate(clips)]
    path = tmp_path_factory.getbasetemp() / "clips.csv"
    path.write_text("file,start_time,end_time,ZEFI,BEFI\n" + format_rows("x.wav,{},{},{},{}\n", rows))
    for index, name in enumerate(["ZEFI", "BEFI"], 2):
        expected = {second for row in rows if row[index] for second in range(row[0], row[1])}
        for events in (read_events(path), read_events(path, label_column=name)):
            spans = events[events.label == name].to_numpy()
            assert {second for start, stop, _ in spans for second in range(int(start), int(stop))} == expected
            assert set(events.label) <= {"ZEFI", "BEFI"}


def test_nocall_is_a_placeholder_only_as_a_species(read):
    text = "Begin Time (s)\tEnd Time (s)\t{}\tBegin Path\tFile Offset (s)\n0\t3\tnocall\tx.wav\t0\n"
    assert read("x.txt", text.format("Species Code")) == []
    assert read("x.txt", text.format("Annotation")) == [(0, 3, "nocall")]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.csv", "label,onset_s,offset_s,onset_sample,offset_sample\n,,,3200,5120\n", "samples.*'onset_sample'"),
        ("x.csv", "Begin Sample,End Sample\n3200,5120\n", "samples.*'Begin Sample'"),
        ("x.json", '[{"onset": 1, "offset": 2}, {"start": 3, "end": 4}]', "row 2 has a time in 'start'"),
        ("x.csv", "file,start,end,label\nx.wav,,,tet\n", "row 2 has the label 'tet' and no times"),
        ("x.csv", "start;end\n0,5;0,75\n1.200;1.201\n", "decimal marks are mixed: row 2 has '0,5', and row 3"),
        ("x.csv", "start,end\n0:01.5,0:02.5\n", "not both times in seconds"),
        ("x.csv", "start,end,ZEFI,BEFI\n0.5,0.75,0,0\n1.25,2,1,0\n", "0 in 'ZEFI', 'BEFI'"),
        ("x.csv", "start,end,split,ZEFI\n0,2,train,0\n2,4,test,1\n", "0 in 'ZEFI'"),
        ("x.csv", "start_time,end_time,ZEFI\n0,2,-3.2\n2,4,1.7\n", "scores in 'ZEFI'"),
        ("x.csv", "start_time,end_time,ZEFI\n?,2,1\n2,4,0\n", "row 2 has '.' and '2'"),
        ("x.json", "// note\n[]", "not valid JSON"),
        ("x.tsv", "tet\t0.5\t0.75\n", "Add such a header"),
        ("x.TextGrid", '"ooTextFile" "TextGrid" 0 3 <exists> 1 "TextTier" "p" 0 3 1 0.5 "a"', "point tier 'p'"),
        ("x.TextGrid", "ooBinaryFile\x08TextGrid\0\0", "Praat's binary format"),
        ("x.xlsx", "PK\x03\x04\x14\0", "workbook"),
        ("x.csv", "s\0t\0a\0r\0t\0", "UTF-16 without a byte-order mark"),
    ],
)
def test_an_error_names_the_cause(read, name, text, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read(name, text)


def test_a_row_without_times_can_be_ignored(read):
    assert read("x.csv", "start,end,label\n,,wind\n0.5,0.75,a\n", ignore="wind") == CLEAN[:1]
    assert read("x.json", '{"onset": [], "offset": [], "species": "finch", "file": "x.wav"}', recording="x") == []


@pytest.mark.parametrize(
    "text",
    [
        "Channel\tBegin Time (s)\tEnd Time (s)\tAnnotation\n1\t0.5\t0.75\ta\n2\t1.25\t2\tb\n",
        "channel,start,end,label\n0,0.5,0.75,a\n1,1.25,2,b\n",
    ],
)
def test_channel_counts_from_zero(read, text):
    assert [read("x.txt", text, channel=channel) for channel in (None, 0, 1)] == [CLEAN, CLEAN[:1], CLEAN[1:]]


def test_rows_without_a_channel_apply_to_all(read):
    assert read("x.txt", WRITERS["audacity.txt"](CLEAN), channel=1) == CLEAN
    text = "name,start_seconds,stop_seconds,channel\na,0.5,0.75,-1\nb,1.25,2,1\nc,3,4,2\n"
    assert read("x.csv", text, channel=1) == CLEAN


def test_unknown_channel_numbering_is_refused(read):
    with pytest.raises(ValueError, match="channel=1 is ambiguous"):
        read("x.csv", "channel,start,end\n1,0.5,0.75\n2,1.25,2\n", channel=1)
