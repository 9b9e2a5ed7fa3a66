import numpy as np
import pytest
import soundfile

from earmark.birds.directories import find_recording_files, load_directory_recordings

HEADER = "take,onset_s,offset_s,label\n"


def create_files(directory, audio_names, texts):
    for name in [*audio_names, *texts]:
        (directory / name).parent.mkdir(exist_ok=True)
    for name in audio_names:
        soundfile.write(directory / name, np.zeros(24_000), 8000)
    for name, text in texts.items():
        (directory / name).write_text(text)


def read_onsets(path):
    tables = {files.name: files.read_annotations() for files in find_recording_files(path)}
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
    texts |= {"run/x.csv": table, "notes.txt": "a.wav is loud", "log.csv": "file,start,end\na.wav,10:00,10:05\n"}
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
