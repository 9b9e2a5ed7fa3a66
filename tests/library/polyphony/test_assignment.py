import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import contingency

from earmark.polyphony import assign_items

PAPER = np.repeat(np.arange(1, 7), 15)
VIEWS = ["none", "waveform", "mel"]
SEEDS = st.integers(0, 2**31)


def create_plan(polyphony, *sizes, seed=0):
    return assign_items(polyphony, *sizes, seed=seed).assign(truth=lambda plan: np.take(polyphony, plan["item"]))


@pytest.mark.parametrize("seed", [0, 1, 2**31])
def test_the_papers_design(seed):
    plan = create_plan(PAPER, seed=seed)
    assert np.bincount(plan["item"]).tolist() == [4] * 90
    assert not plan.duplicated(["participant", "item"]).any()
    assert pd.crosstab(plan.participant, plan.truth).isin([2, 3]).all(axis=None)
    assert (pd.crosstab(plan["view"], plan.truth) == 20).all(axis=None)
    assert plan["view"].tolist() == np.repeat(VIEWS, 5).tolist() * 24
    assert plan.position.tolist() == list(range(15)) * 24


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=3, max_size=40), st.integers(1, 15), SEEDS, st.data())
def test_any_size_is_even_to_within_one(polyphony, participants, seed, data):
    per_participant = data.draw(st.integers(3, len(polyphony)))
    plan = create_plan(polyphony, participants, per_participant, seed=seed)
    assert plan.groupby("participant")["item"].nunique().tolist() == [per_participant] * participants
    assert len(plan) == per_participant * participants
    assert np.ptp(np.bincount(plan["item"], minlength=len(polyphony))) <= 1
    for rows, columns in (("participant", "truth"), ("view", "truth"), ("view", "participant")):
        assert np.ptp(count_pairs(plan, rows, columns), axis=0).max() <= 1
    assert plan["view"].map(VIEWS.index).groupby(plan.participant).is_monotonic_increasing.all()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(3, 15), st.integers(2, 15), st.integers(3, 18), SEEDS)
def test_balanced_items_stay_balanced_in_every_view_and_for_everyone(
    per_polyphony, participants, per_participant, seed
):
    plan = create_plan(np.tile(np.arange(1, 7), per_polyphony), participants, per_participant, seed=seed)
    assert np.ptp(count_pairs(plan, "view", "truth")) <= 1
    assert np.ptp(count_pairs(plan, "participant", "truth")) <= 1


def count_pairs(plan, rows, columns):
    """A contingency table, much faster than `pd.crosstab`."""
    return contingency.crosstab(plan[rows].to_numpy(), plan[columns].to_numpy()).count


def test_the_design_of_a_seed_is_stable():
    # Stored answers resume by `seat` and position, so the assignment must not change between versions.
    assert assign_items(PAPER)["item"][:15].tolist() == [2, 18, 74, 0, 17, 35, 48, 71, 62, 39, 85, 82, 46, 16, 55]


def test_the_seed_fixes_the_design():
    assert assign_items(PAPER, seed=1).equals(assign_items(list(PAPER), seed=1))
    assert not assign_items(PAPER, seed=1).equals(assign_items(PAPER, seed=2))


@pytest.mark.slow
def test_the_position_is_independent_of_the_polyphony():
    plan = pd.concat([create_plan(PAPER, seed=seed) for seed in range(20)])
    assert plan.groupby("position").truth.mean().between(3.2, 3.8).all()


def test_participants_do_not_share_whole_lists():
    assert assign_items(PAPER).groupby("participant")["item"].agg(frozenset).nunique() == 24


@pytest.mark.parametrize(
    ("polyphony", "participants", "per_participant", "reason"),
    [
        (PAPER[:12], 24, 15, "12 items are too few for 15"),
        (PAPER, 0, 15, "participants must be"),
        (PAPER, 2.5, 15, "participants must be"),
        (PAPER, 24, 2, "3 views"),
        ([], 24, 15, "an integer for each item"),
        ([1, 2, np.nan], 1, 3, "an integer for each item"),
        (["a", "b", "c"], 1, 3, "an integer for each item"),
    ],
)
def test_an_impossible_design_is_rejected_with_the_reason(polyphony, participants, per_participant, reason):
    with pytest.raises(ValueError, match=reason):
        assign_items(polyphony, participants, per_participant)


@pytest.mark.slow
def test_the_import_loads_no_optional_modules():
    modules = {"timm", "cv2", "ipywidgets", "matplotlib", "scipy.optimize"}
    code = f"import sys, earmark.polyphony; print({modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
