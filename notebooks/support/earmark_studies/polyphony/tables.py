"""The tables that the analysis notebooks and the docs show. Those without arguments read the recorded runs."""

import itertools

import numpy as np
import pandas as pd
from scipy import stats

from earmark.io.tables import read_csv
from earmark.polyphony.counting import COLUMNS
from earmark.polyphony.features import POLYPHONIES
from earmark_studies.polyphony import errors, scoring
from earmark_studies.polyphony.methods import METHODS
from earmark_studies.polyphony.results import Predictions, Results, load_results
from earmark_studies.runs import get_recorded_directory

RESAMPLE_COUNT = 400
SHIPPED_DIRECTORY = "studies/shipped-counters"


def build_method_table(dataset: str) -> pd.DataFrame:
    """Return the recorded means over seeds on "esc10" or "esc50", with the cost of one network of each method."""
    table = load_results(get_recorded_directory(f"polyphony/{dataset}")).summarize_methods()
    if dataset != "esc10":
        return table
    long_table = load_results(get_recorded_directory("studies/equal-examples-counting")).summarize_methods()
    return pd.concat([table, long_table.rename(lambda method: f"{method}, equal examples")])


def build_equal_examples_table() -> pd.DataFrame:
    """Compare `earmark` with the EffNetIN that draws as many examples. The time is that of one network."""
    results = load_results(get_recorded_directory("polyphony/esc10"))
    long_runs = load_results(get_recorded_directory("studies/equal-examples-counting")).predictions
    runs = {"EffNetIN": long_runs, "earmark": results.get_runs("earmark")}
    scores = {
        method: resample_scores(method_runs)[["explicit_accuracy", "mae"]] for method, method_runs in runs.items()
    }
    scores["difference"] = scores["earmark"] - scores["EffNetIN"]
    table = pd.DataFrame({name: values.apply(format_interval) for name, values in scores.items()}).T
    network_counts = {"EffNetIN": 2, "earmark": 1}  # the paper trains a network for each task
    for method, method_runs in runs.items():
        training_s = np.mean([run.tables["timing"].training_s.iloc[0] for run in method_runs])
        table.loc[method, "minutes"] = f"{training_s / 60 / network_counts[method]:.0f}"
    return table.fillna("")


def resample_scores(runs: list[Predictions]) -> pd.DataFrame:
    """Bootstrap the mean scores of one method's runs, over its seeds and the test mixtures.

    Row 0 has the scores themselves. Each later row resamples the same mixtures for every method, so that the difference
    of two results is a paired bootstrap.
    """
    weights = scoring.draw_item_weights(runs[0].get_answers("implicit").truth, RESAMPLE_COUNT)
    seed_weights = scoring.draw_item_weights(np.zeros(len(runs)), RESAMPLE_COUNT) / len(runs)
    tables = [
        _compute_weighted_scores(run, weights).mul(seed_weights[:, index], axis=0) for index, run in enumerate(runs)
    ]
    return sum(tables[1:], tables[0])


def _compute_weighted_scores(run: Predictions, weights: np.ndarray) -> pd.DataFrame:
    """Compute a row of scores for each row of item `weights`. A category's score is the mAP of its classes."""
    truth = run.get_answers("implicit").truth.to_numpy()
    estimates = {f"{task}_accuracy": run.get_answers(task).estimate.to_numpy() for task in run.tasks}
    distances = np.abs(estimates[f"{run.tasks[-1]}_accuracy"] - truth)
    estimates |= run.count_at_thresholds()
    scores = {name: scoring.compute_weighted_accuracy(truth, estimate, weights) for name, estimate in estimates.items()}
    scores["mae"] = weights @ distances / len(truth)
    scores["off_by_one"] = weights @ (distances == 1) / (weights @ (distances > 0)).clip(1)
    precisions = pd.DataFrame(
        {
            label: scoring.compute_weighted_average_precision(run.active[label], run.tags[label], weights)
            for label in run.tags
        }
    )
    category = errors.build_category_table(run.tags.columns).category
    scores["map"] = precisions.mean(axis=1).to_numpy()
    return pd.DataFrame(scores).join(precisions.T.groupby(category).mean().T)


def compute_interval(resampled: pd.Series) -> tuple[float, float]:
    """Return the 95% interval of a column of `resample_scores`."""
    low, high = resampled[1:].quantile([0.025, 0.975])
    return low, high


def format_interval(resampled: pd.Series) -> str:
    """Format a column of `resample_scores` as its value and its 95% interval."""
    return "{:.3f} ({:.3f} to {:.3f})".format(resampled[0], *compute_interval(resampled))


def format_tests(tests: pd.DataFrame) -> pd.DataFrame:
    """Round a table of statistical tests, without printing a small `p` as zero. An empty `note` column is dropped."""
    table = tests.round(2).assign(p=tests.p.map(lambda p: "< 0.001" if p < 0.001 else f"{p:.3f}"))
    return table if table.note.fillna("").any() else table.drop(columns="note")


def build_findings_table(results: Results | None = None) -> pd.DataFrame:
    """Decide each finding of the paper's Sec. 6 that needs no listeners; by default, on the recorded `esc10` runs."""
    results = results or load_results(get_recorded_directory("polyphony/esc10"))
    methods = [name for name, row in METHODS.items() if row.published]
    resampled = {method: resample_scores(results.get_runs(method)) for method in methods if method in results.methods}

    def get_score(name: str) -> pd.DataFrame:
        columns = {method: table[name] for method, table in resampled.items() if name in table}
        return pd.DataFrame(columns, index=range(RESAMPLE_COUNT + 1), columns=methods, dtype=float)

    def get_best(score: pd.DataFrame, without: str) -> pd.Series:
        return score.drop(columns=without).max(axis=1)

    tagging, implicit, explicit = map(get_score, ("map", "implicit_accuracy", "explicit_accuracy"))
    test_f1 = get_score("test_f1").EffNetIN
    orders = {
        "The best explicit count beats the best implicit one": (explicit.max(axis=1), implicit.max(axis=1)),
        "EffNetIN has the best explicit count": (explicit.EffNetIN, get_best(explicit, without="EffNetIN")),
        "EffNetIN tags best": (tagging.EffNetIN, get_best(tagging, without="EffNetIN")),
        "Most of EffNetIN's errors are off by one": (get_score("off_by_one").EffNetIN, pd.Series(0.5, tagging.index)),
        "Test-set thresholds raise its implicit count": (test_f1, implicit.EffNetIN),
        "Even so, its explicit count is better": (explicit.EffNetIN, test_f1),
        "ImageNet weights help counting": (explicit.EffNetIN, explicit.EffNet),
        "ImageNet weights help tagging": (tagging.EffNetIN, tagging.EffNet),
        "EffNetIN counts better than the frozen PANN": (explicit.EffNetIN, explicit.PANN),
        "YoloTF has the best implicit count": (implicit.YoloTF, get_best(implicit, without="YoloTF")),
        "Every CNN tags better than either YOLO": (
            tagging[["VGG", "EffNet", "EffNetIN"]].min(axis=1),
            tagging[["YoloTF", "YoloT"]].max(axis=1),
        ),
        "YoloTF tags better than YoloT": (tagging.YoloTF, tagging.YoloT),
        "YoloTF counts better than YoloT": (implicit.YoloTF, implicit.YoloT),
        "YoloTF tags transient, then harmonic, then noisy classes best": tuple(
            get_score(category).YoloTF for category in ("transient", "harmonic", "noisy")
        ),
    }
    rows = {finding: decide_order(*scores) for finding, scores in orders.items()}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["verdict", "scores", "difference (95% interval)"])


def decide_order(*scores: pd.Series) -> tuple[str, str, str]:
    """Decide whether resampled scores descend. Return the verdict, the scores, and their weakest difference."""
    if any(values.isna().all() for values in scores):
        return "not run", "", ""
    differences = [first - second for first, second in itertools.pairwise(scores)]
    weakest = min(differences, key=compute_interval)
    if compute_interval(weakest)[0] > 0:
        verdict = "holds"
    elif any(compute_interval(difference)[1] < 0 for difference in differences):
        verdict = "does not hold"
    else:
        verdict = "no clear difference"
    return verdict, ", ".join(f"{values[0]:.3f}" for values in scores), format_interval(weakest)


def load_shipped_run(dataset: str) -> Predictions:
    """Read a run behind the shipped counters: "esc10-field", "esc50-field" or "esc50-unseen-field"."""
    directory = get_recorded_directory(f"{SHIPPED_DIRECTORY}/{dataset}-standard-earmark-seed0")
    return load_results(directory).predictions[0]


def load_shipped_outputs(weights: str) -> pd.DataFrame:
    """Read what `scripts/run_counters.py` stored of a shipped counter. `classes` and `expected` are lists of names."""
    outputs = read_csv(get_recorded_directory(f"{SHIPPED_DIRECTORY}/{weights}.csv"))
    for column in ("classes", "expected"):
        outputs[column] = outputs[column].fillna("").str.findall(r"[^; ][^;]*")
    return outputs


def build_shipped_count_table(weights: str = "esc50") -> pd.DataFrame:
    """Score a shipped counter's counts. Unseen classes are tested on the 30-class run, whose calibration it has."""
    outputs = load_shipped_outputs(weights).dropna(subset="truth")
    tests = {test: (rows.truth.astype(int), rows[COLUMNS]) for test, rows in outputs.groupby("test", sort=False)}
    if weights == "esc50":
        run = load_shipped_run("esc50-unseen-field")
        tests["Mixtures of unseen classes"] = run.get_answers("explicit").truth, run.tables["explicit"]
    return pd.DataFrame.from_dict({test: _score_counts(*pair) for test, pair in tests.items()}, orient="index")


def _score_counts(truth: pd.Series, probabilities: pd.DataFrame) -> dict[str, float]:
    estimate = scoring.count_explicitly(probabilities)
    interval = stats.binomtest(int((estimate == truth).sum()), len(truth)).proportion_ci(method="wilson")
    return {
        "windows": len(truth),
        "accuracy": (estimate == truth).mean(),
        "low": interval.low,
        "high": interval.high,
        "mae": np.abs(estimate - truth).mean(),
        "log loss": scoring.compute_log_loss(truth, probabilities),
        "mean count": estimate.mean(),
        "mean expected": (probabilities @ np.array(POLYPHONIES)).mean(),
    }


def build_first_name_table(weights: str = "esc50") -> pd.DataFrame:
    """Return how often a shipped counter's first name for one sound is right, wrong or absent; `noise` is absent."""
    outputs = load_shipped_outputs(weights).query("not truth > 1 and test not in ['Mixtures of ESC-50', 'USM stimuli']")
    first_names = outputs.classes.map(_drop_noise).str[0]
    columns = {
        "right": first_names == outputs.expected.str[0],
        "wrong": first_names.notna() & (first_names != outputs.expected.str[0]),
        "no name": first_names.isna(),
        "rain named": outputs.classes.map(lambda names: "rain" in names),
    }
    groups = pd.DataFrame(columns).groupby(outputs.test, sort=False)
    return groups.size().to_frame("windows").join(groups.mean())


def build_mixture_name_table(weights: str = "esc50") -> pd.DataFrame:
    """Return, by polyphony, the precision of a shipped counter's names, and their recall of classes that have one."""
    outputs = load_shipped_outputs(weights).query("test == 'Mixtures of ESC-50'")
    rows = [
        (int(row.truth), len(_drop_noise(row.classes)), len(row.expected), len({*row.classes} & {*row.expected}))
        for row in outputs.itertuples()
    ]
    sums = pd.DataFrame(rows, columns=["polyphony", "named", "present", "right"]).groupby("polyphony").sum()
    return pd.DataFrame({"precision": sums.right / sums.named, "recall": sums.right / sums.present})


def _drop_noise(names: list[str]) -> list[str]:
    """No test labels the background, so `noise` is neither right nor wrong."""
    return [name for name in names if name != "noise"]
