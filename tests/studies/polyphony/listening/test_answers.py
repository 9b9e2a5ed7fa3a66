import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from earmark_studies.polyphony.listening.answers import Answer, AnswerStore, Study, read_records

STUDY = Study("simulated")


def create_answer(item, estimate=1):
    return Answer(item, "none", 1, {"hiss": "hiss-16"}, estimate, True)


def sign_in(parent, code="p1", age_group="25-34", study=STUDY):
    return AnswerStore(parent, study).sign_in(code, age_group, ["hiss"])


@pytest.fixture
def store(tmp_path):
    """Holds p1, with one answer."""
    sign_in(tmp_path)
    store = AnswerStore(tmp_path, STUDY)
    store.add_answer("p1", 0, create_answer(7))
    return store


def test_a_participant_resumes(store, tmp_path):
    store.add_training_time("p1", "stems", 2)
    before = store.add_training_time("p1", "stems", 3)
    assert sign_in(tmp_path, " P1 ") == before
    assert (before.answers, before.training_s) == ([create_answer(7)], {"stems": 5})


def test_the_first_answer_is_kept(store):
    assert store.add_answer("p1", 0, create_answer(7, estimate=5)).answers == [create_answer(7)]
    with pytest.raises(ValueError, match="lacks earlier answers"):
        store.add_answer("p1", 2, create_answer(8))


def test_concurrent_participants_get_distinct_indices_and_lose_nothing(tmp_path):
    def run_session(window):
        code = sign_in(tmp_path, f"p{window // 2}").participant  # everyone has two windows open
        for position in range(3):
            AnswerStore(tmp_path, STUDY).add_answer(code, position, create_answer(position))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_session, range(48)))
    records = read_records(tmp_path)
    assert sorted(record.participant_index for record in records) == list(range(24))
    assert all(record.answers == [create_answer(0), create_answer(1), create_answer(2)] for record in records)
    assert sign_in(tmp_path, "one-more").participant_index in range(24)


def test_a_failed_write_leaves_the_earlier_answers(store, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        store.add_answer("p1", 1, create_answer(8))
    assert read_records(tmp_path)[0].answers == [create_answer(7)]
    assert store.add_answer("p1", 1, create_answer(8)).answers == [create_answer(7), create_answer(8)]


@pytest.mark.parametrize("code", ["../x", "=1+1", "<b>", "-1", "", " ", "a b", "a\nb", "x" * 33])
def test_an_unsafe_code_is_refused_before_anything_is_written(tmp_path, code):
    with pytest.raises(ValueError, match="1 to 32 letters"):
        sign_in(tmp_path, code)
    assert not list(tmp_path.iterdir())


def test_a_conflict_of_codes_or_studies_is_refused(store, tmp_path):
    with pytest.raises(ValueError, match="another age group"):
        sign_in(tmp_path, age_group="18-24")
    for code in ("p1", "p2"):
        with pytest.raises(ValueError, match="other settings"):
            sign_in(tmp_path, code, study=replace(STUDY, seed=1))


def test_copies_count_once(store, tmp_path):
    renamed_copy = store.directory / "a copy (1).json"
    renamed_copy.write_bytes(b"\xef\xbb\xbf" + sign_in(tmp_path).to_json().replace("\n", "\r\n").encode())
    (store.directory / "._listener-p1.json").write_bytes(b"\0")
    latest = store.add_answer("p1", 1, create_answer(8))
    assert read_records(tmp_path) == [latest]
    assert read_records(renamed_copy)[0].answers == [create_answer(7)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"answers": [create_answer(9)]}, "one code but different answers"),
        ({"participant": "p2", "study": Study("esc10")}, "cannot be pooled"),
        ({"participant": "p2", "simulated": True}, "cannot be pooled"),
    ],
)
def test_files_that_disagree_are_refused(store, tmp_path, change, reason):
    (tmp_path / "other.json").write_text(replace(sign_in(tmp_path), **change).to_json())
    with pytest.raises(ValueError, match=reason):
        read_records(tmp_path)


@pytest.mark.parametrize(
    ("corrupt_fields", "reason"),
    [
        (lambda file: file.update(format_version=2), "format version 2"),
        (lambda file: file.pop("simulated"), "simulated: Field required"),
        (lambda file: file.update(participant="=1+1"), "participant code"),
        (lambda file: file.update(training_s={"stems": -1}), "training_s.stems"),
        (lambda file: file["answers"].append(file["answers"][0]), "answered twice"),
        (lambda file: file["answers"][0].update(estimate=7), "answers.0.estimate"),
        (lambda file: file["answers"][0].update(certain="no"), "answers.0.certain"),
        (lambda file: file["answers"][0].update(truth=True), "answers.0.truth"),
        (lambda file: file["answers"][0].update(view="video"), "view cannot be"),
        (lambda file: file["study"].update(seed="0"), "study.seed"),
        (lambda file: file.update(comment=""), "comment"),
    ],
)
def test_a_bad_file_is_named_with_the_reason(store, corrupt_fields, reason):
    path = store.directory / "listener-p1.json"
    fields = json.loads(path.read_text())
    corrupt_fields(fields)
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=f"listener-p1.json.*{reason}"):
        read_records(store.directory)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "stu', b"[]", b"3", b"\xff\xd8\xff"])
def test_a_file_that_is_not_answers_is_named(tmp_path, content):
    (tmp_path / "listener-odd.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"odd\.json cannot be read"):
        read_records(tmp_path)


def test_no_answers_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="No answers"):
        read_records(tmp_path / "mistyped")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format_version": 1, "study": "birds"}', b"\xff\xd8\xff"])
def test_unrelated_json_is_ignored(store, tmp_path, content):
    (store.directory / "notes.json").write_bytes(content)
    (store.directory / "directory.json").mkdir()
    sign_in(tmp_path, "p2")
    assert [record.participant for record in read_records(tmp_path)] == ["p1", "p2"]


def test_a_corrupt_file_blocks_only_its_own_code(store, tmp_path):
    (store.directory / "listener-p1.json").write_text("{")
    assert sign_in(tmp_path, "p2").participant == "p2"
    with pytest.raises(ValueError, match=r"listener-p1\.json cannot be read"):
        sign_in(tmp_path, "p1")
    assert (store.directory / "listener-p1.json").read_text() == "{"


@pytest.mark.parametrize("name", ["listener-p1 (1).json", "from Alice.json", "download.txt"])
def test_a_renamed_download_is_read(store, tmp_path, name):
    expected = read_records(tmp_path)
    path = (store.directory / "listener-p1.json").rename(tmp_path / name)
    assert read_records(path) == expected
    if path.suffix == ".json":
        assert read_records(tmp_path) == expected


def test_format_1_is_read_resumed_and_written_unchanged(tmp_path):
    fields = {
        "format_version": 1,
        "study": {"dataset": "simulated", "per_polyphony": 15, "participants": 24, "per_participant": 15, "seed": 0},
        "classes": ["hiss"],
        "participant": "p1",
        "age_group": "25-34",
        "seat": 3,
        "simulated": False,
        "training_s": {"stems": 2.5},
        "answers": [
            {"item": 7, "view": "none", "truth": 1, "stems": {"hiss": "hiss-16"}, "estimate": 1, "certain": True}
        ],
    }
    text = json.dumps(fields, indent=1) + "\n"
    (tmp_path / "simulated").mkdir()
    (tmp_path / "simulated/listener-p1.json").write_text(text)
    (record,) = read_records(tmp_path)
    assert record.to_json() == text
    assert record.answers == [create_answer(7)]
    assert sign_in(tmp_path) == record
