import itertools

import numpy as np
import pandas as pd
import pytest
import soundfile

from earmark.datasets import fetch
from earmark_studies.polyphony.data import catalog as datasets
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import list_classes


@pytest.fixture(autouse=True)
def generated_esc50(tmp_path, monkeypatch):
    """One clip of each of 50 classes in each fold. A source of class 0 spans folds 4 and 5."""
    rows = [
        (f"{fold}-{index}.wav", fold, f"class_{index:02}", 100 * fold + index)
        for fold in range(1, 6)
        for index in range(50)
    ]
    clips = pd.DataFrame(rows, columns=["filename", "fold", "category", "src_file"]).replace({"src_file": {400: 500}})
    clips.to_csv(tmp_path / "esc50.csv")
    soundfile.write(
        tmp_path / "1-0.wav", np.r_[np.random.default_rng(0).normal(0, 0.1, 44_100), np.zeros(4 * 44_100)], 44_100
    )
    monkeypatch.setattr(datasets, "fetch", lambda dataset: [tmp_path / name for name in ["esc50.csv", *clips.filename]])


def test_esc50_shares_no_source_between_splits_and_drops_the_padding():
    stems = load_stems("esc50")
    assert [len(split_stems) for split_stems in stems.values()] == [150, 49, 50]
    for first, second in itertools.combinations(stems.values(), 2):
        assert {stem.source for stem in first}.isdisjoint(stem.source for stem in second)
    assert len(stems["train"][0].audio) == pytest.approx(22_050, abs=200)


def test_unseen_classes_follow_the_protocol():
    classes = {split: list_classes(stems) for split, stems in load_stems("esc50-unseen").items()}
    assert classes["test"] == [f"class {index:02}" for index in range(4, 50, 5)]
    assert classes["validation"] == [f"class {index:02}" for index in range(2, 50, 5)]
    assert classes["train"] == [f"class {index:02}" for index in range(50) if index % 5 not in (2, 4)]


@pytest.mark.needs("speech-music")
def test_a_field_dataset_adds_training_stems_alone_and_no_test_recording(monkeypatch):
    fetch_generated = datasets.fetch
    monkeypatch.setattr(datasets, "fetch", lambda name: (fetch if name == "speech-music" else fetch_generated)(name))
    plain = load_stems("esc50")
    field = load_stems("esc50-field")
    added = field["train"][len(plain["train"]) :]
    assert field | {"train": plain["train"]} == plain
    assert list_classes(added) == ["music", "speech"] and len({stem.source for stem in added}) == 6
    assert {stem.source for stem in added}.isdisjoint(["5703-47212-0000", "vibe-ace"])
    assert len(added[-1].audio) == pytest.approx(5 * 22_050, abs=2)
