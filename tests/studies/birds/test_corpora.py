"""The songbirds that the detector is trained on."""

import numpy as np
import pandas as pd
import pytest

from earmark.birds.batches import create_labelled_clip
from earmark_studies.birds.data.corpora import FINE_TUNING_SPLITS, load_species
from earmark_studies.birds.review import find_disagreements
from earmark_studies.birds.scenes import load_training_songs


def create_events(*spans_s):
    return pd.DataFrame(spans_s, columns=["onset_s", "offset_s"], dtype=float)


def test_longest_disagreements_come_first():
    annotations = {"a": create_events((1, 2), (5, 5.3)), "b": create_events()}
    events = {"a": create_events((1, 2.1)), "b": create_events((3, 3.5))}
    spans = [(span.name, span.kind, round(span.start_s)) for span in find_disagreements(annotations, events, count=2)]
    assert spans == [("b", "not annotated", 3), ("a", "missed", 5)]


@pytest.mark.slow
@pytest.mark.needs("songbirds")
def test_bengalese_notes_are_relative_to_their_sequences():
    songs = load_species("bengalese-finch")
    assert len(songs) == 68
    assert songs[0].labelled_spans.iloc[0].tolist() == pytest.approx([1, 2.349])
    assert songs[0].events.iloc[0, :2].tolist() == pytest.approx([1.07, 1.154])
    assert np.isnan(create_labelled_clip(songs[0]).labels[:1500]).all()


@pytest.mark.slow
@pytest.mark.needs("songbirds")
def test_without_zebra_finch_no_source_holds_one():
    assert list(load_training_songs("zebra-finch")) == ["bengalese-finch", "canary", "simulated"]


@pytest.mark.slow
@pytest.mark.needs("songbirds")
def test_types_train_on_the_first_typed_files_that_reach_a_minute():
    training, test = FINE_TUNING_SPLITS["zebra-finch-types"]()
    assert sum(song.duration_s for song in training[:-1]) < 60 <= sum(song.duration_s for song in training)
    assert not any("s" in set(song.events.label) for song in training + test)
