"""Participant records as tables, the statistics specific to listeners (Sec. 4.5), and a simulated responder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from earmark.polyphony.assignment import VIEWS
from earmark.polyphony.features import POLYPHONIES
from earmark_studies.polyphony import errors
from earmark_studies.polyphony.listening.answers import AGE_GROUPS, Answer, ParticipantRecord, Study
from earmark_studies.polyphony.results import Predictions, Results
from earmark_studies.polyphony.scoring import compute_balanced_accuracy

PUBLISHED_BACKGROUND = {"age group": -0.31, "training time": -0.08}
PUBLISHED_VIEWS = {"F": 0.05, "p": 0.95, "df": "2, 69", "note": ""}


@dataclass(frozen=True)
class Listeners:
    """Records on one dataset. Statistics over participants use the finished ones; the others use every answer."""

    records: Sequence[ParticipantRecord]

    def __post_init__(self) -> None:
        if not any(record.answers for record in self.records):
            raise ValueError("Too few answers: no record has any")

    @property
    def dataset(self) -> str:
        return self.records[0].study.dataset

    @property
    def simulated(self) -> bool:
        return any(record.simulated for record in self.records)

    @property
    def name(self) -> str:
        return "Simulated responder" if self.simulated else "Listeners"

    def format_caption(self, *, finished_only: bool = False) -> str:
        """Say who answered, and on which sounds. `n` counts the participants whom a figure or table includes."""
        answers = self.answers.query("finished") if finished_only else self.answers
        sounds = "simulated sounds" if self.dataset == "simulated" else f"{self.dataset} items"
        return f"{self.name.lower()} (n = {answers.participant.nunique()}) on {sounds}"

    @cached_property
    def answers(self) -> pd.DataFrame:
        """A row for each answer."""
        rows = [
            {"participant": record.participant, "finished": record.finished, **vars(answer)}
            for record in self.records
            for answer in record.answers
        ]
        return pd.DataFrame(rows)

    @property
    def accuracy(self) -> float:
        return _compute_accuracy(self.answers)

    @property
    def active(self) -> pd.DataFrame | None:
        """Which classes each item holds; None for items without class labels."""
        stems = self.answers.groupby("item").stems.first()
        active = pd.DataFrame(
            {label: [label in item_stems for item_stems in stems] for label in self.records[0].classes}
        )
        return active.set_axis(stems.index) if active.any(axis=None) else None

    def summarize_participants(self) -> pd.DataFrame:
        """Age group, training time and balanced accuracy of everyone who finished."""
        rows = [
            {
                "participant": record.participant,
                "age_group": record.age_group,
                "training_min": sum(record.training_s.values()) / 60,
                "accuracy": Listeners([record]).accuracy,
            }
            for record in self.records
            if record.finished
        ]
        return pd.DataFrame(rows, columns=["participant", "age_group", "training_min", "accuracy"])

    def compute_background_correlations(self) -> pd.DataFrame:
        """Pearson's r of accuracy with the rank of the age group, where given, and with the training time."""
        participants = self.summarize_participants()
        with_age = participants[participants.age_group.isin(AGE_GROUPS)]
        tests = {
            "age group": errors.compute_pearson(with_age.age_group.map(AGE_GROUPS.index), with_age.accuracy),
            "training time": errors.compute_pearson(participants.training_min, participants.accuracy),
        }
        return pd.DataFrame.from_dict(tests, orient="index")

    def compute_view_accuracy(self) -> pd.DataFrame:
        """The proportion of correct answers, participants by views."""
        answers = self.answers.query("finished").eval("correct = estimate == truth")
        return answers.groupby(["participant", "view"]).correct.mean().unstack().reindex(columns=VIEWS)

    def compute_view_anova(self) -> dict[str, object]:
        """The paper's one-way ANOVA, with a value for each participant and view."""
        return errors.compute_anova(column.dropna() for _, column in self.compute_view_accuracy().items())

    def summarize_files(self, category: pd.Series) -> pd.DataFrame:
        """Each item's `truth`, its file `error` (Eq. 4), and its count of classes of each sound category."""
        files = errors.compute_file_errors(self.answers)
        if (active := self.active) is not None:
            for name in errors.CATEGORIES:
                files[f"{name} classes"] = active[category.index[category == name]].sum(axis=1)
        return files

    def find_covering_runs(self, results: Results) -> list[Predictions]:
        """Each method's first run, if it is on this dataset and its test mixtures include every presented item."""
        if results.runs.get_shared_parameter("dataset") != self.dataset:
            return []
        presented = [(answer.item, answer.stems) for record in self.records for answer in record.answers]
        runs = [(run, group_stems_by_item(run)) for run in map(results.get_first_run, results.methods)]
        return [run for run, test_stems in runs if all(test_stems.get(item) == stems for item, stems in presented)]

    def get_machine_answers(self, run: Predictions, task: str) -> pd.DataFrame:
        """A machine's answer to each item, as many times as the item was presented."""
        return self.answers[["item"]].merge(run.get_answers(task), on="item")

    def compute_machine_accuracy(self, results: Results) -> pd.DataFrame:
        """Balanced accuracy on the presented items, methods by tasks."""
        rows = {
            run.method: {task: _compute_accuracy(self.get_machine_answers(run, task)) for task in run.tasks}
            for run in self.find_covering_runs(results)
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["implicit", "explicit"])

    def format_table1(self, results: Results) -> pd.DataFrame:
        """The Humans row under the machines, all on the same items. The paper counts listeners as implicit."""
        if self.simulated:
            raise ValueError("Simulated answers give no Humans row")
        table = self.compute_machine_accuracy(results).astype(float)
        table.loc["Humans", "implicit"] = self.accuracy
        return table


def compute_partial_correlations(files: pd.DataFrame) -> pd.DataFrame:
    """Correlate the file error with each class count of `Listeners.summarize_files`, controlling for polyphony."""
    counts = files.drop(columns=["truth", "error"])
    tests = {name: compute_partial_pearson(counts[name], files.error, files.truth) for name in counts}
    return pd.DataFrame.from_dict(tests, orient="index", columns=["r", "p", "note"])


def compute_partial_pearson(x: ArrayLike, y: ArrayLike, control: ArrayLike) -> dict[str, object]:
    """Compute Pearson's `r` of the residuals of `x` and `y` from their regressions on `control`, and its `p`."""
    values = np.column_stack([x, y]).astype(float)
    design = np.column_stack([np.ones(len(values)), control])
    coefficients, _, rank, _ = np.linalg.lstsq(design, values)
    residuals = values - design @ coefficients
    degrees_of_freedom = len(values) - rank - 1
    if degrees_of_freedom < 1:
        return {"r": np.nan, "p": np.nan, "note": "too few values"}
    if np.isclose(residuals, 0).all(axis=0).any():
        return {"r": np.nan, "p": np.nan, "note": "one of the two varies only with the control"}
    r = stats.pearsonr(*residuals.T).statistic
    p = stats.beta.sf(r**2, 1 / 2, degrees_of_freedom / 2)  # equals the two-sided t-test, and is defined at |r| = 1
    return {"r": float(r), "p": float(p), "note": ""}


def simulate_listeners(
    study: Study, run: Predictions, get_detection_probability: Callable[[ParticipantRecord, str, str], float]
) -> Listeners:
    """Simulate a finished study on the test mixtures of `run`, to show and test the analyses. It is no hearing model.

    The responder detects each class with probability `get_detection_probability(record, view, label)`. Its estimate
    is the number detected, at least 1, and is certain with probability 1 / estimate. Its age group and training time
    are random.
    """
    stems = group_stems_by_item(run)
    items = [stems[index] for index in range(study.per_polyphony * len(POLYPHONIES))]
    classes = sorted({label for item in items for label in item})
    rng = np.random.default_rng([study.seed, 1])  # independent of the stream that `assign_items` uses
    records = []
    for participant_index, trials in study.assign_items([len(item) for item in items]).groupby("participant"):
        record = ParticipantRecord(
            study,
            classes,
            participant=f"simulated-{participant_index}",
            age_group=AGE_GROUPS[rng.integers(len(AGE_GROUPS))],
            participant_index=int(participant_index),
            simulated=True,
            training_s={"stems": round(rng.uniform(0, 600), 2)},
            answers=[],
        )
        for index, view in trials[["item", "view"]].itertuples(index=False):
            detections = [rng.random() < get_detection_probability(record, view, label) for label in items[index]]
            estimate = max(1, int(sum(detections)))
            certain = rng.random() < 1 / estimate
            record.answers.append(Answer(index, view, len(items[index]), items[index], estimate, certain))
        records.append(record)
    return Listeners(records)


def group_stems_by_item(run: Predictions) -> dict[int, dict[str, str]]:
    """For each test mixture of a run, its classes and their stems."""
    stems: dict[int, dict[str, str]] = {}
    for item, label, stem in run.stems[["item", "label", "stem"]].itertuples(index=False):
        stems.setdefault(item, {})[label] = stem
    return stems


def _compute_accuracy(answers: pd.DataFrame) -> float:
    return compute_balanced_accuracy(answers.truth, answers.estimate)
