"""What a polyphony run holds, and the scores computed from it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earmark.io.tables import read_csv
from earmark.polyphony.features import POLYPHONIES
from earmark_studies.polyphony import scoring
from earmark_studies.polyphony.data.catalog import load_splits, prepare_stems
from earmark_studies.polyphony.data.mixing import Mixture
from earmark_studies.polyphony.methods import METHODS, PAPER_NOTEBOOK, sort_methods
from earmark_studies.runs import Runs, check_distinct, check_poolable, open_runs

SCORES = ["map", "implicit_accuracy", "explicit_accuracy", "mae"]
NETWORK_HEADINGS = {"start": "start", "parameters": "parameters", "mixtures_seen": "examples"}
SCORE_HEADINGS = {
    "map": "map",
    "fixed": "implicit at 0.5",
    "validation": "implicit, tuned",
    "explicit_accuracy": "explicit",
    "mae": "mae",
}
COUNT_COLUMNS = [str(polyphony) for polyphony in POLYPHONIES]
# The paper's Table 1, on USM.
PUBLISHED = pd.DataFrame(
    [*(dict(zip(SCORES, row.published, strict=False)) for row in METHODS.values()), {"implicit_accuracy": 0.31}],
    index=pd.Index([*METHODS, "Humans"], name="method"),
)


@dataclass(frozen=True)
class Predictions:
    """One method's outputs on the test mixtures, for one seed. A table of scores has a row for each item."""

    method: str
    seed: int
    tables: Mapping[str, pd.DataFrame]

    @property
    def stems(self) -> pd.DataFrame:
        """A row for each stem of each item."""
        return self.tables["stems"]

    @property
    def tags(self) -> pd.DataFrame:
        """Class scores, items by classes."""
        return self.tables["implicit"]

    @cached_property
    def active(self) -> pd.DataFrame:
        """True class activity, in the shape of `tags`."""
        stem_counts = self.stems.groupby(["item", "label"]).size().unstack(fill_value=0)
        return stem_counts.reindex(columns=self.tags.columns, fill_value=0) > 0

    @property
    def threshold(self) -> float:
        """The score over which a class counts."""
        return float(self.tables["network"].threshold.iloc[0])

    @property
    def tasks(self) -> list[str]:
        return [task for task in ("implicit", "explicit") if task in self.tables]

    def get_answers(self, task: str) -> pd.DataFrame:
        """Return `item`, `truth` and `estimate`: the table that every error analysis takes."""
        answers = self.stems.groupby("item").size().rename("truth").reset_index()
        if task == "explicit":
            return answers.assign(estimate=scoring.count_explicitly(self.tables[task][COUNT_COLUMNS]))
        return answers.assign(estimate=scoring.count_implicitly(self.tags, self.threshold))

    def compute_scores(self) -> pd.DataFrame:
        """Compute the row of `table.csv`. `mae` is that of the explicit count where there is one."""
        row = {"method": self.method, "seed": self.seed}
        if self.active.any(axis=None):  # not so if all the test classes are unseen
            row["map"] = scoring.compute_map(self.active, self.tags)
        for task in self.tasks:
            answers = self.get_answers(task)
            row[f"{task}_accuracy"] = scoring.compute_balanced_accuracy(answers.truth, answers.estimate)
            row["mae"] = (answers.estimate - answers.truth).abs().mean()
        return pd.DataFrame([row]).reindex(columns=["method", "seed", *SCORES])

    def count_at_thresholds(self) -> dict[str, np.ndarray]:
        """Count implicitly under each rule for the threshold.

        `fixed` is the paper's 0.5. `validation` is absent if the run stored no threshold chosen on validation data.
        `test_f1` uses each class's best threshold for tagging on the test set (Sec. 6), so it is neither a result nor
        a bound.
        """
        thresholds = {
            "fixed": scoring.PAPER_THRESHOLD,
            "validation": self._get_validation_threshold(),
            "test_f1": scoring.select_class_thresholds(self.active, self.tags),
        }
        return {
            rule: scoring.count_implicitly(self.tags, value) for rule, value in thresholds.items() if value is not None
        }

    def _get_validation_threshold(self) -> float | None:
        if "threshold" in self.tables.get("validation", ()):
            return float(self.tables["validation"].threshold.iloc[0])
        # YOLO and earmark count with their validation threshold; the other networks count with the paper's.
        return self.threshold if "boxes" in self.tables or "validation" in self.tables else None


@dataclass(frozen=True)
class Results:
    """The runs under one directory, in the order of Table 1."""

    runs: Runs
    predictions: list[Predictions]

    @property
    def methods(self) -> list[str]:
        return sort_methods(run.method for run in self.predictions)

    def get_runs(self, method: str) -> list[Predictions]:
        """Return a method's runs, sorted by seed."""
        return [run for run in self.predictions if run.method == method]

    def get_first_run(self, method: str) -> Predictions:
        """Return a method's run with the lowest seed."""
        if method not in self.methods:
            raise ValueError(f"No run of {method!r} here. There are runs of: {', '.join(self.methods)}")
        return self.get_runs(method)[0]

    def count_seeds(self, method: str) -> int:
        """Count a method's runs."""
        return len(self.get_runs(method))

    def load_test_mixtures(self, *, download: bool) -> list[Mixture]:
        """Draw the test mixtures again; return none if their stems are missing or have changed since the runs."""
        dataset = self.runs.get_shared_parameter("dataset")
        if not prepare_stems(dataset, download=download):
            return []
        run = self.predictions[0]
        _, mixtures = load_splits(dataset, {"test": len(run.tags) // len(POLYPHONIES)})
        if [part.stem.name for mixture in mixtures["test"] for part in mixture.parts] != run.stems.stem.tolist():
            print(f"Skipped: {dataset} no longer gives the test mixtures of these runs.")
            return []
        return mixtures["test"]

    def compute_scores(self) -> pd.DataFrame:
        """Compute a row for each method and seed from the predictions."""
        return pd.concat([run.compute_scores() for run in self.predictions], ignore_index=True)

    def summarize_methods(self) -> pd.DataFrame:
        """Return each method's network and mean scores. Each implicit accuracy applies one rule to every method."""
        rows = []
        for run in self.predictions:
            truth = run.get_answers("implicit").truth
            accuracies = {
                rule: scoring.compute_balanced_accuracy(truth, estimate)
                for rule, estimate in run.count_at_thresholds().items()
            }
            rows.append(run.compute_scores().join(run.tables["network"]).assign(**accuracies))
        groups = (
            pd.concat(rows)
            .reindex(columns=["method", *NETWORK_HEADINGS, *SCORE_HEADINGS])
            .groupby("method", sort=False)
        )
        table = groups[list(NETWORK_HEADINGS)].first().assign(seeds=groups.size())
        return table.join(groups[list(SCORE_HEADINGS)].mean(skipna=False)).rename(
            columns=NETWORK_HEADINGS | SCORE_HEADINGS
        )

    def format_table1(self) -> pd.DataFrame:
        """Format our means over seeds beside the published figures, as text."""
        names = pd.Index([*sort_methods([*METHODS, *self.methods]), "Humans"], name="method")
        means = self.summarize_methods()[list(SCORE_HEADINGS.values())]
        published = PUBLISHED.rename(columns=lambda name: name.removesuffix("_accuracy"))
        table = pd.concat({"ours": means.reindex(names), "published (USM)": published.reindex(names)}, axis=1)
        text = table.map(lambda value: "" if np.isnan(value) else f"{value:.2f}")
        tuned = ("ours", SCORE_HEADINGS["validation"])
        text.loc[names.isin(self.methods) & table[tuned].isna(), tuned] = "not stored"
        text.loc[~names.isin(self.methods), ("ours", "map")] = "not run"
        text.insert(len(SCORE_HEADINGS), ("ours", "seeds"), [str(self.count_seeds(name) or "") for name in names])
        return text

    def list_missing_runs(self) -> pd.DataFrame:
        """Return the `reason` for each missing machine row, and the `command` that fills it."""
        reasons = _collect_skip_reasons(self.runs)
        rows = [
            (method, reasons.get(method, "it was not requested"), self._format_command(method))
            for method in METHODS
            if method not in self.methods
        ]
        return pd.DataFrame(rows, columns=["method", "reason", "command"]).set_index("method")

    def _format_command(self, method: str) -> str:
        row = METHODS[method]
        arguments = ["papermill", f"notebooks/polyphony/{row.notebook}.ipynb", "out.ipynb"]
        for name in ("dataset", "budget"):
            arguments += ["-p", name, self.runs.get_shared_parameter(name)]
        if row.notebook == PAPER_NOTEBOOK:
            arguments += ["-p", "methods", method]
        return shlex.join([*arguments, *row.papermill_options.split()])


def load_results(run_dir: str | Path) -> Results:
    """Read one run, or all the runs under a directory."""
    runs = open_runs(run_dir, "polyphony")
    check_distinct(
        ("{method}, seed {seed}".format_map(run["parameters"]), path) for path, run in runs.descriptions.items()
    )
    finished = {directory: run for directory, run in runs.descriptions.items() if not run["skipped"]}
    if not finished:
        raise ValueError(f"Every run under {run_dir} was skipped: {_collect_skip_reasons(runs)}")
    _check_comparable(finished)
    predictions = [read_predictions(directory, run["parameters"]) for directory, run in finished.items()]
    methods = sort_methods(run.method for run in predictions)
    return Results(runs, sorted(predictions, key=lambda run: (methods.index(run.method), run.seed)))


def read_predictions(run_directory: Path, parameters: Mapping[str, Any]) -> Predictions:
    """Read a run's tables."""
    tables = {path.stem: read_csv(path) for path in run_directory.glob("*.csv")}
    return Predictions(parameters["method"], parameters["seed"], tables)


def _collect_skip_reasons(runs: Runs) -> dict[str, str]:
    return {method: reason for run in runs.descriptions.values() for method, reason in run["skipped"].items()}


def _check_comparable(descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
    """Require one test set for all runs, and the same options for the seeds of each method."""
    check_poolable((None, path, {"test": run["settings"].get("test")}) for path, run in descriptions.items())
    check_poolable(
        (
            run["parameters"]["method"],
            path,
            {name: run["parameters"].get(name) for name in ("without", "percent", "schedule")},
        )
        for path, run in descriptions.items()
    )
