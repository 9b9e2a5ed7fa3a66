"""Error analyses (Secs. 4.5 and 6), the same for machines and listeners, and the audibility of stems.

`answers` is a table with `item`, `truth` and `estimate`; an item may have several rows. `active` says which classes
each item holds, items by classes. `category` maps a class to "harmonic", "transient" or "noisy".
A statistic that the data cannot support comes back as NaN, with the reason in its `note`.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy import stats

from earmark.polyphony.features import POLYPHONIES, RANGE_DB, compute_mel_power
from earmark.validation import check_choice
from earmark_studies.polyphony.data.mixing import Mixture
from earmark_studies.polyphony.scoring import compute_balanced_accuracy

# The paper's 24 listeners, on USM (Sec. 4.5).
PUBLISHED_SUMMARY = {"accuracy": 0.31, "mean error": -0.73, "plurality right at": "1, 2, 3"}
PUBLISHED_CORRELATIONS = {"polyphony": 0.78, "harmonic classes": 0.24, "transient classes": 0.42, "noisy classes": 0.62}
PUBLISHED_ANOVA = {"F": 1.06, "p": 0.31, "df": "1, 24", "note": ""}  # of Eq. 5, noisy classes against the others

# Audibility is measured in 1,600 cells of 4 mel bands by 100 ms. In smaller cells, a noise often exceeds a louder one
# by chance.
CELL_SHAPE = (4, 5)  # bands, frames
CELL_COUNTS = (1, 16, 80)
MARGINS_DB = range(-12, 19, 3)

CATEGORIES = ("harmonic", "transient", "noisy")
_LABELS_BY_SOURCE = {
    "the paper": {
        "harmonic": "siren, speech",
        "transient": "dogs, dog bark, drilling, gunshot, hammer",
        "noisy": "airplane, bus, car, motorcycle, sawing, train, truck, wind",
    },
    "model-labelled": {
        "harmonic": "alarm, baby cry, birds, church bell, music, rooster, scream",
        "transient": "clock tick, fire crackling, glass break, jackhammer, person sneeze",
        "noisy": "chainsaw, cheering, helicopter, lawn mower, rain, sea waves, thunderstorm",
    },
    "the simulator": {"harmonic": "horn, whistle", "transient": "chime, click, knock", "noisy": "hiss, rumble, surf"},
}


def compute_confusion_matrix(answers: pd.DataFrame) -> pd.DataFrame:
    """Count answers by truth and estimate. Estimates of 0 or over 6 get columns too."""
    estimates = [*POLYPHONIES, *answers.estimate]
    columns = range(min(estimates), max(estimates) + 1)
    return pd.crosstab(answers.truth, answers.estimate).reindex(index=POLYPHONIES, columns=columns, fill_value=0)


def summarize_answers(answers: pd.DataFrame) -> pd.Series:
    """Compute the main statistics of a set of answers."""
    error = answers.estimate - answers.truth
    counts = compute_confusion_matrix(answers)
    correct_pluralities = [str(truth) for truth, row in counts.iterrows() if row[truth] > row.drop(truth).max()]
    return pd.Series(
        {
            "answers": len(answers),
            "accuracy": round(compute_balanced_accuracy(answers.truth, answers.estimate), 2),
            "mean error": round(error.mean(), 2),
            "mean absolute error": round(error.abs().mean(), 2),
            "share of errors off by one": round(float((error[error != 0].abs() == 1).mean()), 2),
            "plurality right at": ", ".join(correct_pluralities),
        }
    )


def compute_file_errors(answers: pd.DataFrame) -> pd.DataFrame:
    """Eq. 4: return each item's `truth` and its mean absolute `error`."""
    absolute_errors = (answers.estimate - answers.truth).abs()
    return answers.assign(error=absolute_errors).groupby("item")[["truth", "error"]].mean()


def compute_class_errors(answers: pd.DataFrame, active: pd.DataFrame) -> pd.DataFrame:
    """Compute each class's `eq5` as printed, and the `mean` error of the `files` that hold it.

    Eq. 5 divides by the number of classes, so it grows with how often a class occurs; the mean does not.
    """
    errors = compute_file_errors(answers).error
    present = active.loc[errors.index].astype(int)
    error_sums = errors @ present
    file_counts = present.sum()
    columns = {"files": file_counts, "eq5": error_sums / active.shape[1], "mean": error_sums / file_counts}
    return pd.DataFrame(columns).rename_axis("label")


def compute_error_correlations(answers: pd.DataFrame, active: pd.DataFrame | None, category: pd.Series) -> pd.DataFrame:
    """Correlate the file error with polyphony and, given `active`, with the class count of each category."""
    files = compute_file_errors(answers)
    predictors = {"polyphony": files.truth}
    if active is not None:
        for kind in CATEGORIES:
            predictors[f"{kind} classes"] = active.loc[files.index, category.index[category == kind]].sum(axis=1)
    correlations = {name: compute_pearson(values, files.error) for name, values in predictors.items()}
    return pd.DataFrame.from_dict(correlations, orient="index")


def compare_sparse_with_noisy(errors: pd.Series, category: pd.Series) -> dict[str, object]:
    """Compute the ANOVA of class errors between sparse (harmonic or transient) and noisy classes."""
    errors = errors.dropna()
    kinds = category[errors.index]
    return compute_anova([errors[kinds.isin(["harmonic", "transient"])], errors[kinds == "noisy"]])


def compute_pearson(x: ArrayLike, y: ArrayLike) -> dict[str, object]:
    """Compute Pearson's `r` and `p`."""
    x = np.asarray(x, float)
    y = np.asarray(y, float)
    if len(x) < 3 or not (np.ptp(x) and np.ptp(y)):
        note = "too few: it needs 3 values" if len(x) < 3 else "one of the two does not vary"
        return {"r": np.nan, "p": np.nan, "n": len(x), "note": note}
    r, p = stats.pearsonr(x, y)
    return {"r": float(r), "p": float(p), "n": len(x), "note": ""}


def compute_anova(groups: Iterable[ArrayLike]) -> dict[str, object]:
    """Compute the one-way `F` and `p`, with the degrees of freedom."""
    values = [np.asarray(group, float) for group in groups]
    if len(values) < 2 or min(map(len, values)) < 2:
        return {"F": np.nan, "p": np.nan, "df": "", "note": "too few: it needs 2 values in each group"}
    if not any(map(np.ptp, values)):
        return {"F": np.nan, "p": np.nan, "df": "", "note": "nothing varies within the groups"}
    f, p = stats.f_oneway(*values)
    between_df = len(values) - 1
    within_df = sum(map(len, values)) - len(values)
    return {"F": float(f), "p": float(p), "df": f"{between_df}, {within_df}", "note": ""}


def build_category_table(classes: Iterable[str], changes: Mapping[str, str] | None = None) -> pd.DataFrame:
    """Return each class's `category` and that entry's `source`. `changes` replaces or adds entries."""
    classes = list(classes)
    entries = {
        label: (category, source)
        for source, groups in _LABELS_BY_SOURCE.items()
        for category, labels in groups.items()
        for label in labels.split(", ")
    }
    for label, category in (changes or {}).items():
        check_choice("A class in characters", label, classes)
        check_choice(f"The category of {label}", category, CATEGORIES)
        entries[label] = (category, "yours")
    rows = [entries.get(label, ("unknown", "")) for label in classes]
    return pd.DataFrame(rows, index=pd.Index(classes, name="label"), columns=["category", "source"])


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
