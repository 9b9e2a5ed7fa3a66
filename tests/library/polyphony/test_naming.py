import numpy as np
import pytest
import torch

from earmark import datasets
from earmark.model_io import SHIPPED_WEIGHTS, read_metadata
from earmark.polyphony.loading import YAMNET_PATH
from earmark.polyphony.naming import AUDIOSET_CLASSES, NAMES, OUTRANKED_NAMES, TAG_CLASSES, THRESHOLD, NameScorer

AUDIOSET = read_metadata(YAMNET_PATH)["classes"]


def list_members(lists):
    return [member for members in lists for member in members.split("; ")]


def score_names(probabilities, tags=None, patch_count=6):
    """Return the nonzero scores of a window in which `patch_count` patches have these AudioSet probabilities."""
    tags = tags or {"cow": 0.0}
    patches = torch.zeros(1, 6, len(AUDIOSET))
    for label, probability in probabilities.items():
        patches[0, :patch_count, AUDIOSET.index(label)] = probability
    scores = NameScorer(AUDIOSET, list(tags), 0.5).compute_scores(patches, torch.tensor([list(tags.values())]))
    return {name: score for name, score in zip(NAMES, scores[0].tolist(), strict=True) if score}


@pytest.mark.needs("usm-metadata")
def test_the_first_names_are_the_papers_classes():
    assert NAMES[:26] == datasets.fetch("usm-metadata")[0].read_text().splitlines()


def test_the_mappings_hold_only_known_classes_and_each_once():
    paths = SHIPPED_WEIGHTS.glob("counter-*.safetensors")
    tag_classes = [label for path in paths for label in read_metadata(path)["arguments"]["classes"]]
    for mapping, known_classes in ((AUDIOSET_CLASSES, AUDIOSET), (TAG_CLASSES, tag_classes)):
        members = list_members(mapping.values())
        assert set(members) <= set(known_classes) and len(set(members)) == len(members)
    assert {*TAG_CLASSES, *OUTRANKED_NAMES, *list_members(names for _, names in OUTRANKED_NAMES.values())} <= {*NAMES}


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"Water": 0.9, "Rain": 0.3}, ["rain"]),
        ({"Water": 0.9}, ["water"]),
        ({"Engine": 0.9, "Power tool": 0.5, "Chainsaw": 0.6}, ["sawing"]),
        ({"Alarm": 0.7, "Siren": 0.7}, ["siren"]),
        ({"Vehicle horn, car horn, honking": 0.6, "Vehicle": 0.9}, ["car"]),
        ({"Power tool": 0.6}, ["drilling"]),
        ({"Cough": 0.9, "Speech": 0.4}, []),
    ],
)
def test_one_sound_gets_one_name(probabilities, expected):
    assert [name for name, score in score_names(probabilities).items() if score > THRESHOLD] == expected


def test_a_score_is_the_mean_of_the_two_best_patches():
    assert score_names({"Bark": 0.8}, patch_count=1) == pytest.approx({"dogs": 0.4})
    assert score_names({"Bark": 0.8}, patch_count=2) == pytest.approx({"dogs": 0.8})


def test_a_tag_moves_its_own_name_but_neither_creates_nor_removes_it():
    assert score_names({"Bark": 0.4, "Bus": 0.4}, {"dog": 0.9}) == pytest.approx({"dogs": np.sqrt(0.36), "bus": 0.4})
    assert score_names({}, {"dog": 1.0}) == {}
    assert score_names({"Bark": 0.9}, {"dog": 0.0})["dogs"] > THRESHOLD
