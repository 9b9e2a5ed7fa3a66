"""How far each stem stands out of its mixture, and the counting accuracy that this allows.

A cell is 4 mel bands by 100 ms, so 5 s have 1,600. In smaller cells, a noise often exceeds a louder one by chance.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from earmark.polyphony.features import RANGE_DB, compute_mel_power
from earmark_studies.polyphony.data.mixing import Mixture
from earmark_studies.polyphony.results import Predictions

CELL_SHAPE = (4, 5)  # bands, frames
CELL_COUNTS = (1, 16, 80)
MARGINS_DB = range(-12, 19, 3)


def measure_margins(mixtures: Sequence[Mixture]) -> pd.DataFrame:
    """Return a row for each stem. Column "n" is its level over all other stems, in dB, in its n-th best cell.

    The level of the others is floored at 80 dB under the loudest cell, which is the range of the paper's features.
    """
    margins = []
    for mixture in mixtures:
        power = (
            torch.nn.functional.avg_pool2d(compute_mel_power(mixture.render_tracks()), CELL_SHAPE).flatten(1).double()
        )
        total = power.sum(dim=0)
        others = (total - power).clamp_min(10 ** (-RANGE_DB / 10) * total.max())
        ratios = (power / others).nan_to_num().topk(max(CELL_COUNTS)).values
        margins.append(10 * ratios[:, np.array(CELL_COUNTS) - 1].clamp_min(1e-10).log10())
    return pd.DataFrame(torch.cat(margins).numpy().round(1), columns=list(map(str, CELL_COUNTS)))


def compute_ceiling(truth: ArrayLike, audible_counts: ArrayLike) -> float:
    """Compute the best balanced accuracy of any rule that maps the number of audible stems to a polyphony."""
    likelihoods = pd.crosstab(np.asarray(truth), np.asarray(audible_counts), normalize="index")
    return float(likelihoods.max().sum() / len(likelihoods))


def compute_ceilings(stems: pd.DataFrame, margins: pd.DataFrame) -> pd.DataFrame:
    """For each criterion, compute the fractions of stems and of whole mixtures that are audible, and the ceiling."""
    rows = []
    for cell_count, margin_db in itertools.product(CELL_COUNTS, MARGINS_DB):
        is_audible = margins[str(cell_count)] > margin_db
        items = is_audible.groupby(stems.item)
        rows.append(
            (cell_count, margin_db, is_audible.mean(), items.all().mean(), compute_ceiling(items.size(), items.sum()))
        )
    return pd.DataFrame(rows, columns=["cells", "margin_db", "audible stems", "all audible", "ceiling"])


def compare_by_audibility(run: Predictions) -> pd.DataFrame:
    """Compare a counter on stems that exceed the others in 16 cells and on those that do not.

    The count's error is for mixtures of four classes, as those of few classes are both more audible and easier.
    """
    is_audible = run.tables["audibility"]["16"] > 0
    scores = run.stems.join(run.tags.stack().rename("score"), on=["item", "label"]).score
    answers = run.get_answers("explicit").assign(is_audible=is_audible.groupby(run.stems.item).all())
    errors = answers.query("truth == 4").eval("error = estimate - truth").groupby("is_audible").error
    columns = {
        "stems tagged": (scores > run.threshold).groupby(is_audible).mean(),
        "mean count error, 4 classes": errors.mean(),
        "mixtures of 4": errors.size(),
    }
    return pd.DataFrame(columns).rename({True: "audible (all stems)", False: "masked (a stem or more)"})
