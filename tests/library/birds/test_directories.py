import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from earmark.birds import write_events
from earmark.birds.annotations.writer import EXPORT_SUFFIXES
from earmark.birds.directories import check_annotated, find_recording_files, load_directory_recordings

HEADER = "take,onset_s,offset_s,label\n"


def create_files(directory, audio_names, texts):
    for name in [*audio_names, *texts]:
        (directory / name).parent.mkdir(exist_ok=True)
    for name in audio_names:
        soundfile.write(directory / name, np.zeros(24_000), 8000)
    for name, text in texts.items():
        (directory / name).write_text(text)


def read_onsets(path, **options):
    tables = {files.name: files.read_annotations() for files in find_recording_files(path, **options)}
    return {name: None if table is None else table.onset_s.tolist() for name, table in tables.items()}


@pytest.mark.parametrize("table_names", [["labels.csv"], ["tables/all.txt"], ["a.csv", "b.csv"]])
@pytest.mark.parametrize("pattern", ["{}.wav", "{}", "{}.wav.not.mat", "D:\\old\\{}.wav"])
def test_one_table_labels_all_recordings(tmp_path, table_names, pattern):
    text = HEADER.replace("take", "Aufnahme") + "{},1,2,x\n{},0.5,1,x\n".format(*map(pattern.format, "ab"))
    create_files(tmp_path, ["a.wav", "a.flac", "b.wav", "c.wav"], dict.fromkeys(table_names, text))
    assert read_onsets(tmp_path) == {"a.flac": [1], "a.wav": [1], "b.wav": [0.5], "c.wav": None}


def test_equal_base_names_are_assigned_by_directory(tmp_path):
    create_files(tmp_path, ["1/x.wav", "2/x.wav"], {"labels.csv": HEADER + "1/x.wav,1,2,x\n2/x.wav,,,\n"})
    assert read_onsets(tmp_path) == {"1/x.wav": [1], "2/x.wav": []}
    (tmp_path / "labels.csv").write_text(HEADER + "x.wav,1,2,x\n")
    with pytest.raises(ValueError, match="Add its directory"):
        read_onsets(tmp_path)


def test_outputs_and_unrelated_files_are_skipped(tmp_path):
    table = HEADER + "a.wav,0,1,x\n"
    texts = {"a.txt": "1\t2\n", "a.json": '{"gain": 3}', "a.wav.calls.csv": table, "run/run.json": "{}"}
    texts |= {"run/x.csv": table, "notes.txt": "a.wav is loud", "log.csv": "file,start,end,gain\na.wav,10:00,10:05,0\n"}
    create_files(tmp_path, ["a.wav"], texts)
    with pytest.warns(UserWarning) as caught:
        assert read_onsets(tmp_path) == {"a.wav": [1]}
    messages = " ".join(str(warning.message) for warning in caught)
    assert [name for name in texts if name in messages] == ["a.json", "a.wav.calls.csv", "log.csv"]


def test_rows_of_absent_recordings_are_reported(tmp_path):
    create_files(tmp_path, ["a.wav"], {"labels.csv": HEADER + "a.wav,1,2,x\nb.wav,0,1,x\n"})
    assert read_onsets(tmp_path / "a.wav") == {"a.wav": [1]}
    with pytest.raises(ValueError, match=r"labels\.csv names recordings that are not in .*'b\.wav'"):
        load_directory_recordings(tmp_path)


def test_a_malformed_shared_table_is_an_error(tmp_path):
    create_files(tmp_path, ["a.wav"], {"labels.csv": HEADER + "a.wav,1,2,x,y\n"})
    with pytest.raises(ValueError, match=r"labels\.csv: row 2"):
        read_onsets(tmp_path)


def test_unicode_normalization_does_not_affect_matching(tmp_path):
    create_files(tmp_path, ["volie\u0300re.wav"], {"voli\u00e8re.txt": "1\t2\n"})
    assert list(read_onsets(tmp_path).values()) == [[1]]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("b.txt", "1\t2\tx\n", "names no recording"),
        ("a_labels.csv", "start,end\n1,2\n", "names no recording"),
        ("b.TextGrid", "", "no recording beside it"),
        ("labels/a.wav.not.mat", "", "no recording beside it"),
        ("a.xlsx", "PK", "not read from .xlsx"),
        ("labels.csv", "Datei;von;bis\na.wav;1,5;2\n", "no header names onset_s"),
        ("labels.json", '{"a.wav": {"onset": [1], "offset": [2]}}', "needs the lists"),
        ("labels.csv", "start,end\n1,2,3\n", "more than 2 cells"),
    ],
)
def test_an_unused_annotation_file_is_named_with_the_reason(tmp_path, name, text, reason):
    create_files(tmp_path, ["a.wav"], {name: text})
    with pytest.warns(UserWarning, match=f"Skipped .*{name}: .*{reason}"):
        assert read_onsets(tmp_path) == {"a.wav": None}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "texts",
    [
        {"reference.tsv": "b.wav\na.wav\t1\t2\tx\n"},
        {"a.BirdNET.results.txt": "1.0\t2.0\tAa, A\t0.9\n", "b.BirdNET.results.txt": ""},
        {"id.csv": "INDIR,FOLDER,IN FILE,OFFSET,DURATION,MANUAL ID\nC:\\x,,a.wav,1,1,x\nC:\\x,,b.wav,,,\n"},
        {"clips.csv": "file,start_time,end_time,ZEFI\na.wav,0,1,0\na.wav,1,2,1\nb.wav,0,1,0\n"},
    ],
)
def test_files_of_other_tools_label_a_directory(tmp_path, texts):
    create_files(tmp_path, ["a.wav", "b.wav"], texts)
    assert read_onsets(tmp_path) == {"a.wav": [1], "b.wav": []}


def test_one_error_lists_every_invalid_file(tmp_path):
    texts = {"a.txt": "2\t1\n", "b.txt": "-0.0012\t1\n", "c.txt": "8000\t9000\n", "d.txt": "1\t1\tpoint\n"}
    create_files(tmp_path, [f"{stem}.wav" for stem in "abcde"], texts)
    (tmp_path / "e.txt").symlink_to("missing.txt")
    with pytest.raises(ValueError, match=r"(?s)4 of the files.*a\.txt: row 1.*c\.txt: row 1.*d\.txt: .*points.*e\.txt"):
        load_directory_recordings(tmp_path)


def test_ambiguous_labels_are_reported(tmp_path):
    create_files(tmp_path, ["a.wav"], {"a.csv": "start,end,Ruf,Ort\n0,1,x,perch\n1,2,y,floor\n"})
    (files,) = find_recording_files(tmp_path)
    with pytest.warns(UserWarning, match="'Ruf', 'Ort'"):
        assert files.read_annotations().label.tolist() == ["", ""]
    with pytest.raises(ValueError, match="'Ruf', 'Ort'"):
        files.read_annotations("x")


def write_onsets(path, *onsets, label="call"):
    events = pd.DataFrame({"onset_s": onsets}).assign(offset_s=lambda table: table.onset_s + 0.25, label=label)
    write_events(events, path, overwrite=True)


@pytest.fixture
def audio(tmp_path):
    """Two recordings, whose detections at 1 s are exported in every format to `out` and to `audio/out`."""
    names = ["a.wav", "day/b c.wav"]
    (tmp_path / "audio").mkdir()
    create_files(tmp_path / "audio", names, {})
    for output_directory in (tmp_path / "out", tmp_path / "audio/out"):
        for name in names:
            for suffix in EXPORT_SUFFIXES.values():
                write_onsets(output_directory / (name + suffix), 1)
        rows = "".join(f"{name},1.0000,1.2500,0.9\n" for name in names)
        (output_directory / "all.calls.csv").write_text("recording,onset_s,offset_s,probability\n" + rows)
    return tmp_path / "audio"


def read_corrected_onsets(audio):
    return list(read_onsets(audio, annotation_directory=audio / "out").values())


def test_exports_are_not_read_by_default(audio):
    shutil.copytree(audio / "out", audio, dirs_exist_ok=True)
    write_onsets(audio / "a_wav_calls.TextGrid", 2)
    (audio / "out/a.Table.1.selections.txt").write_text("Begin Time (s)\tEnd Time (s)\tBegin File\n1\t2\ta.wav\n")
    shutil.copy(audio / "all.calls.csv", audio / "all.calls (1).csv")
    with pytest.warns(UserWarning, match="exports are read only from annotation_directory"):
        assert list(read_onsets(audio).values()) == [None, None]
    assert read_onsets(audio / "a.wav") == {"a.wav": None}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        *([f"b c.wav{suffix}"] for suffix in EXPORT_SUFFIXES.values()),
        ["b_c_wav_calls.TextGrid"],
        ["b c.Table.1.selections.txt"],
        ["b c.wav.calls.raven.selections.txt"],
        ["b c.txt"],
        ["b c.wav.calls.raven.txt", "b c.wav.calls.audacity.txt"],
    ],
)
@pytest.mark.parametrize("onsets", [[], [1.002], [1, 2]])
def test_the_corrected_format_is_used(audio, names, onsets):
    for name in names:
        write_onsets(audio / "out/day" / name, *onsets)
    assert read_corrected_onsets(audio) == [[1], onsets]


def test_a_changed_label_is_a_correction(audio):
    write_onsets(audio / "out/a.wav.calls.raven.txt", 1, label="n")
    recordings = load_directory_recordings(audio, "n", annotation_directory=audio / "out")
    assert [len(recording.events) for recording in recordings] == [0, 1]


@pytest.mark.parametrize(
    ("kept_names", "corrected_name"),
    [
        ([], "a.wav.calls.raven.txt"),
        (["all.calls.csv"], "a.wav.calls.csv"),
        (["a.wav.calls.csv"], "a.wav.calls.raven.txt"),
        (["all.calls.csv", "a.wav.calls.raven.txt"], "a.wav.calls.csv"),
        (["a.wav.calls.audacity.txt", "a.wav.calls.raven.txt"], "a.wav.calls.csv"),
    ],
)
def test_a_correction_is_found_among_fewer_formats(audio, kept_names, corrected_name):
    for path in (audio / "out").glob("*.*"):
        if path.name not in kept_names:
            path.unlink()
    write_onsets(audio / "out" / corrected_name, 2)
    assert read_corrected_onsets(audio) == [[2], [1]]


@pytest.mark.parametrize(
    "onsets",
    [
        {"a.wav.calls.raven.txt": 2, "a.wav.calls.csv": 0.5},
        {"a.wav.calls.raven.txt": 2, "a_wav_calls.TextGrid": 0.5},
        {"a.wav.calls.raven.txt": 2, "a.wav.calls.csv": 2},
        {"a.wav.calls.raven.txt": 2, "a.wav.calls.audacity.txt": 2, "a.wav.calls.TextGrid": 2},
    ],
)
def test_ambiguous_corrections_are_refused(audio, onsets):
    for name, onset in onsets.items():
        write_onsets(audio / "out" / name, onset)
    with pytest.raises(ValueError, match="each may be a correction"):
        read_corrected_onsets(audio)


def test_the_combined_table_is_used_only_without_other_exports(audio):
    (audio / "out/all.calls.csv").write_text("recording,onset_s,offset_s\na.wav,2,2.5\nday/b c.wav,2,2.5\nz.wav,1,2\n")
    shutil.rmtree(audio / "out/day")
    with pytest.warns(UserWarning, match=r"Skipped rows of .*all\.calls\.csv"):
        assert read_corrected_onsets(audio) == [[1], None]
    for path in (audio / "out").glob("a.*"):
        path.unlink()
    assert read_corrected_onsets(audio) == [[2], [2]]


def test_only_a_corrected_export_takes_priority_over_the_labels_beside_the_audio(audio, tmp_path):
    for directory in (audio / "out", tmp_path / "out/day"):
        shutil.rmtree(directory)
    create_files(audio, [], {"a.txt": "2\t2.5\n", "day/b c.txt": "2\t2.5\n"})
    assert list(read_onsets(audio, annotation_directory=tmp_path / "out").values()) == [[2], [2]]
    (tmp_path / "out/a.wav.calls.audacity.txt").write_text("1.1\t1.5\n")
    with pytest.warns(UserWarning, match=r"a\.txt: annotation_directory takes priority"):
        assert list(read_onsets(audio, annotation_directory=tmp_path / "out").values()) == [[1.1], [2]]


def test_an_annotation_directory_without_matches_is_refused(audio, tmp_path):
    with pytest.raises(FileNotFoundError, match="annotation_directory"):
        find_recording_files(audio, annotation_directory=tmp_path / "missing")
    with pytest.raises(ValueError, match=r"no annotations of these recordings, such as .*a\.wav\.calls\.csv"):
        find_recording_files(audio, annotation_directory=audio / "out/day")


def test_listed_files_find_their_exports_in_a_subdirectory(audio, tmp_path):
    write_onsets(tmp_path / "out/day/b c.wav.calls.TextGrid", 2)
    assert read_onsets([audio / "day/b c.wav"], annotation_directory=tmp_path / "out") == {"b c.wav": [2]}


def test_listed_files_bring_their_annotations_and_accelerometers(tmp_path):
    names = ["1/x.wav", "1/x_acc.wav", "1/y.wav", "1/y_acc.wav", "2/x.wav", "2/x_acc.wav"]
    create_files(tmp_path, names, {"1/x.txt": "1\t2\n", "2/labels.csv": HEADER + "x.wav,0,1,x\nz.wav,1,2,x\n"})
    recordings = load_directory_recordings([tmp_path / name for name in ("2/x.wav", "1/x.wav", "1/x_acc.wav")])
    assert {recording.name: recording.events.onset_s.tolist() for recording in recordings} == {
        "1/x.wav": [1],
        "2/x.wav": [0],
    }
    assert [recording.channels[1][0] for recording in recordings] == [tmp_path / names[1], tmp_path / names[5]]


def test_a_caller_decides_whether_annotations_are_required(tmp_path):
    create_files(tmp_path, ["a.wav", "a_acc.wav"], {})
    (recording,) = load_directory_recordings(tmp_path)
    assert recording.events is None
    with pytest.raises(ValueError, match="No recording in cage has annotations"):
        check_annotated([recording], "cage")
