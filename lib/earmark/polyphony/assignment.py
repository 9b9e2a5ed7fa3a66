"""Balanced assignment of items and views to the participants of a listening test (Sec. 4.4).

A trial presents one item to one participant, with one view. Participants, positions and items are indexed from 0.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

VIEWS = ("none", "waveform", "mel")


def assign_items(
    polyphony: ArrayLike, participants: int = 24, per_participant: int = 15, seed: int = 0
) -> pd.DataFrame:
    """Assign distinct items to each participant, in three blocks: no view, the waveform, the mel spectrogram.

    These counts are equal, or differ by one where the sizes do not divide: the trials of each item, each
    participant's trials of a polyphony, each view's trials of a polyphony, and the sizes of a participant's three
    blocks. The order within a block is random.

    Parameters
    ----------
    polyphony : array_like of int, shape (item_count,)
        True polyphony of each item.
    participants : int
        Number of participants, at least 1.
    per_participant : int
        Number of trials for each participant, from 3 to `item_count`.
    seed : int
        Random seed. The same seed gives the same assignment.

    Returns
    -------
    DataFrame, shape (participants * per_participant, 4)
        One row per trial, with `participant`, `position`, `item` (an index into `polyphony`) and `view`.

    Raises
    ------
    ValueError
        If `polyphony` is not a non-empty sequence of integers, or a size is out of range.

    Examples
    --------
    >>> trials = assign_items([1, 1, 2, 2, 3, 3], participants=4, per_participant=3)
    >>> trials["view"][:3].tolist()
    ['none', 'waveform', 'mel']
    >>> trials.groupby("item").size().tolist()
    [2, 2, 2, 2, 2, 2]
    """
    polyphony = np.asarray(polyphony)
    _check_arguments(polyphony, participants, per_participant)
    rng = np.random.default_rng(seed)
    # A group is the set of items with one polyphony. Groups are numbered in random order.
    levels, level_indices = np.unique(polyphony, return_inverse=True)
    item_groups = rng.permutation(len(levels))[level_indices]

    # Round-robin distribution of the sorted trials gives each participant an equal share of each group.
    trial_pool = np.resize(_interleave_groups(item_groups, rng), participants * per_participant)
    groups_by_participant = np.sort(item_groups[trial_pool]).reshape(-1, participants).T
    items = _select_items(rng.permutation(groups_by_participant), item_groups, rng)

    participant = np.repeat(np.arange(participants), per_participant)
    position = np.tile(np.arange(per_participant), participants)
    view_indices = _assign_views(participant, item_groups[items], rng)
    order = np.lexsort((rng.random(len(items)), view_indices, participant))
    views = np.take(VIEWS, view_indices[order])
    return pd.DataFrame({"participant": participant, "position": position, "item": items[order], "view": views})


def _check_arguments(polyphony: np.ndarray, participants: int, per_participant: int) -> None:
    is_numeric_vector = polyphony.ndim == 1 and polyphony.size and polyphony.dtype.kind in "iuf"
    if not is_numeric_vector or not (np.isfinite(polyphony) & (polyphony == polyphony.round())).all():
        raise ValueError("polyphony must be a sequence with an integer for each item")
    if not isinstance(participants, int | np.integer) or participants < 1:
        raise ValueError(f"participants must be an integer of at least 1, not {participants!r}")
    if not isinstance(per_participant, int | np.integer) or per_participant < len(VIEWS):
        raise ValueError(f"per_participant must be an integer, at least 3 for the 3 views, not {per_participant!r}")
    if per_participant > len(polyphony):
        raise ValueError(f"{len(polyphony)} items are too few for {per_participant} distinct items per_participant")


def _interleave_groups(item_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation of the items in which every prefix contains each group in proportion to its size."""
    random_keys = pd.Series(rng.random(len(item_groups))).groupby(item_groups)
    quantiles = (random_keys.rank() - 0.5) / random_keys.transform("size")
    return np.argsort(quantiles.to_numpy(), kind="stable")


def _select_items(groups_by_participant: np.ndarray, item_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each participant in turn, select the least presented items of the required groups. Return them flattened."""
    presentation_counts = np.zeros(len(item_groups))
    selections = []
    for groups in groups_by_participant:
        candidates = np.argsort(presentation_counts + rng.random(len(item_groups)))
        for group, item_count in zip(*np.unique(groups, return_counts=True), strict=True):
            selected = candidates[item_groups[candidates] == group][:item_count]
            presentation_counts[selected] += 1
            selections.append(selected)
    return np.concatenate(selections)


def _assign_views(participant: np.ndarray, trial_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each view in turn an equal share of the unassigned trials of every participant and every group.

    Trials are the edges of a bipartite graph, so a feasible rounding of the shares exists. Random costs select one.
    """
    from scipy import optimize, sparse  # slow to import, and `count` does not need it

    trial_count = len(trial_groups)
    vertices = np.concatenate([participant, participant.max() + 1 + trial_groups])
    edges = np.tile(np.arange(trial_count), 2)
    incidence = sparse.csc_array((np.ones(len(edges)), (vertices, edges)))
    view_indices = np.zeros(trial_count, int)
    unassigned = np.ones(trial_count)
    for view_index in range(len(VIEWS)):
        shares = incidence @ unassigned / (len(VIEWS) - view_index)
        balance = optimize.LinearConstraint(incidence, np.floor(shares), np.ceil(shares))
        costs = rng.normal(size=trial_count)
        selected = optimize.milp(costs, constraints=balance, integrality=1, bounds=(0, unassigned)).x > 0.5
        view_indices[selected] = view_index
        unassigned[selected] = 0
    return view_indices
