import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from earmark.birds import score_events
from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S
from earmark.birds.levels import compute_otsu_threshold
from earmark.birds.scoring import Counts


def events(*spans):
    return pd.DataFrame(spans, columns=["onset_s", "offset_s"])


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=80))
def test_frame_f1_is_scikit_learns_by_both_routes(frames):
    true, found = np.array(frames).T
    lists = convert_frames_to_events(true), convert_frames_to_events(found)
    scores = score_events(*lists, duration_s=len(frames) * FRAME_S)
    assert scores.segment_f1 == pytest.approx(f1_score(true, found, zero_division=1))
    assert scores.frames == scores.segments


def test_events_match_within_the_collar():
    scores = score_events(events((1, 1.1), (2, 2.1), (3, 3.1)), events((1.02, 1.11), (2.04, 2.1)), duration_s=4)
    assert scores.events == Counts(1, 1, 2) and scores.event_f1 == 0.4


def test_a_long_segment_forgives_timing():
    assert score_events(events((1.1, 1.2)), events((1.7, 1.8)), duration_s=4, segment_s=1).segment_f1 == 1


@pytest.mark.parametrize(("reference", "estimate", "f1"), [([], [], 1), ([(1, 2)], [], 0), ([], [(1, 2)], 0)])
def test_empty_lists(reference, estimate, f1):
    scores = score_events(events(*reference), events(*estimate), duration_s=3)
    assert scores.segment_f1 == scores.event_f1 == f1


@pytest.mark.parametrize("span", [(2, 1), (-1, 1), (1, 9), (np.nan, 1)])
def test_an_invalid_event_is_named(span):
    with pytest.raises(ValueError, match="Row 1 of the estimate"):
        score_events(events(), events((0, 1), span), duration_s=3)


@given(st.integers(0, 1000))
def test_otsus_cut_leaves_the_least_variance_within_the_classes(seed):
    values = np.random.default_rng(seed).gamma(2, size=40)
    within = {
        cut: sum(x.var() * len(x) for x in (values[values <= cut], values[values > cut])) for cut in sorted(values)[:-1]
    }
    assert compute_otsu_threshold(values) == min(within, key=within.get)


@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 40), st.sampled_from([FRAME_S, 0.1, 1.0]))
def test_the_counts_are_sed_evals(seed, trues, founds, segment_s):
    with warnings.catch_warnings(action="ignore"):  # it imports the deprecated pkg_resources
        from sed_eval import sound_event
    rng = np.random.default_rng(seed)
    # So crowded that events overlap, and that a greedy matching would fall short.
    both = [(rng.uniform(0, rng.choice([0.3, 2]), (n, 2)) * [1, 0.2]).cumsum(axis=1) for n in (trues, founds)]
    lists = [[{"event_label": "call", "onset": a, "offset": b} for a, b in times] for times in both]
    scores = score_events(*(events(*times) for times in both), duration_s=3, segment_s=segment_s)
    segments = sound_event.SegmentBasedMetrics(["call"], segment_s).evaluate(*lists, 3)
    whole = sound_event.EventBasedMetrics(["call"], t_collar=0.025, percentage_of_length=0.2).evaluate(*lists)
    for ours, theirs in ((scores.segments, segments.overall), (scores.events, whole.overall)):
        assert (ours.tp, ours.tp + ours.fp, ours.tp + ours.fn) == (theirs["Ntp"], theirs["Nsys"], theirs["Nref"])


@given(st.text("abc", max_size=80), st.text("abc", max_size=80))
def test_syllable_error_rate_is_the_edit_distance_of_the_textbook_recurrence(expected, detected):
    row = list(range(len(detected) + 1))
    for index, label in enumerate(expected, 1):
        previous, row = row, [index]
        for column, other in enumerate(detected, 1):
            row.append(min(row[-1] + 1, previous[column] + 1, previous[column - 1] + (label != other)))
    reference, estimate = (
        pd.DataFrame({"onset_s": range(len(text)), "offset_s": range(1, len(text) + 1), "label": list(text)})[::-1]
        for text in (expected, detected)
    )
    assert score_events(reference, estimate, duration_s=100).syllable_error_rate == row[-1] / max(len(expected), 1)
    assert np.isnan(score_events(reference, estimate.drop(columns="label"), duration_s=100).syllable_error_rate)
