import io
import time

import numpy as np
import pytest
import soundfile

from earmark_studies.polyphony.listening.analysis import Listeners, group_stems_by_item
from earmark_studies.polyphony.listening.answers import Study, read_records
from earmark_studies.polyphony.listening.page import ListeningTest, encode_wav
from earmark_studies.polyphony.listening.stimuli import load_stimuli
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory


def require_dataset(dataset):
    return pytest.param(dataset, marks=pytest.mark.needs(dataset))


@pytest.fixture(scope="module")
def results():
    return load_results(get_recorded_directory("polyphony/esc10"))


@pytest.fixture
def open_page(results, tmp_path, monkeypatch):
    # Plots are slow; test_browser.py draws them.
    monkeypatch.setattr(f"{ListeningTest.__module__}.render_png", lambda audio, views: b"png")

    def create_page(dataset="simulated"):
        study = Study(dataset, per_participant=3)
        page = ListeningTest(study, load_stimuli(study), tmp_path, results)
        send_action(page, "sign_in", code="p1", age_group="25-34")
        return page

    return create_page


def send_action(page, action, **fields):
    """Return the error message, or "" if there is none."""
    return page.handle_request({"action": action, "screen_id": page.screen["id"], **fields}).get("error", "")


def submit_answer(page, count, **fields):
    return send_action(page, "answer", **{"count": count, "certain": True, "played": True} | fields)


@pytest.mark.parametrize("dataset", ["simulated", require_dataset("esc10"), require_dataset("usm-stimuli")])
def test_every_clip_has_the_same_size_and_peak(dataset):
    items = load_stimuli(Study(dataset, per_polyphony=5)).test
    assert np.bincount([item.polyphony for item in items]).tolist() == [0, 5, 5, 5, 5, 5, 5]
    files = [encode_wav(item.render_audio()) for item in items]
    assert len({(len(file), file[:44]) for file in files}) == 1
    assert [np.abs(soundfile.read(io.BytesIO(file))[0]).max() for file in files] == pytest.approx([1] * 30, abs=1e-4)


@pytest.mark.parametrize("dataset", [require_dataset("esc10")])
def test_the_recorded_runs_cover_the_items(dataset, results):
    test_stems = group_stems_by_item(results.get_first_run("VGG"))
    assert [item.stems for item in load_stimuli(Study(dataset)).test] == [test_stems[index] for index in range(90)]


def test_training_shares_no_stem_with_the_test():
    stimuli = load_stimuli(Study("simulated"))
    assert list(stimuli.training["stems"]) == stimuli.classes
    groups = [items for step in stimuli.training.values() for items in step.values()]
    assert [len(items) for items in groups] == [11] * (len(stimuli.classes) + 5)
    training_stems = {stem for items in groups for item in items for stem in item.stems.values()}
    assert training_stems.isdisjoint(stem for item in stimuli.test for stem in item.stems.values())


def test_training_time_is_saved_by_step(open_page, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    page = open_page()
    for duration_s, action in ((10, "next_example"), (5, "next_step"), (7, "start_test"), (100, "next_example")):
        clock[0] += duration_s
        send_action(page, action)
    assert read_records(tmp_path)[0].training_s == {"stems": 15, "mixtures": 7}


def test_a_new_page_resumes_at_the_training_step(open_page):
    send_action(open_page(), "next_step")
    assert open_page().screen["title"].startswith("Training 2")


def test_the_last_selected_category_is_shown(open_page):
    page = open_page()
    screen = page.screen
    for category in screen["categories"][1:3]:
        send_action(page, "select_category", category=category, screen_id=screen["id"])
    assert page.screen["audio"] == encode_wav(page.stimuli.training["stems"][category][0].render_audio())


def test_a_repeated_message_advances_one_step(open_page):
    page = open_page()
    answer = {"count": "2", "certain": True, "played": True}
    steps = [("next_example", "Training 1"), ("next_step", "Training 2"), ("next_step", "Clip 1"), ("answer", "Clip 2")]
    for action, expected_title in steps:
        screen_id = page.screen["id"]
        for _ in range(2):
            assert not send_action(page, action, screen_id=screen_id, **answer)
        assert page.screen["id"] == screen_id + 1
        assert page.screen["title"].startswith(expected_title)


def test_a_bad_count_an_unplayed_clip_and_a_second_window_add_nothing(open_page, tmp_path):
    first_page = open_page()
    second_page = open_page()
    send_action(first_page, "start_test")
    send_action(second_page, "start_test")
    for count in ("", "0", "7", "2.5", "<b>"):
        assert "from 1 to 6" in submit_answer(first_page, count)
    assert "Play the clip" in submit_answer(first_page, "3", played=False)
    assert not submit_answer(first_page, "2")
    assert "another window" in submit_answer(second_page, "5")
    assert second_page.screen["title"] == "Clip 2 of 3"
    assert [answer.estimate for answer in read_records(tmp_path)[0].answers] == [2]


@pytest.mark.parametrize("dataset", [require_dataset("usm-stimuli")])
def test_the_stimuli_have_no_training_and_no_labels(dataset, open_page, tmp_path):
    page = open_page(dataset)
    assert len(page.classes) == 26
    for _ in range(3):
        submit_answer(page, "3")
    assert page.screen["title"] == "Thank you"
    assert Listeners(read_records(tmp_path)).active is None
