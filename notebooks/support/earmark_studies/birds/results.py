"""The tables of a bird run, and the scores computed from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from earmark.birds.events import convert_frames_to_events
from earmark.birds.features import FRAME_S
from earmark.birds.scoring import Counts
from earmark.io.files import write_atomically
from earmark.io.tables import format_csv
from earmark.runs import find_runs, lock_directory
from earmark_studies.birds.data.catalog import DATASETS, load_folds
from earmark_studies.birds.data.corpora import CONDITIONS
from earmark_studies.birds.dcca import blocks
from earmark_studies.birds.dcca.blocks import Block
from earmark_studies.birds.experiments import OPTIONS
from earmark_studies.birds.methods import METHODS, sort_methods
from earmark_studies.downloads import prepare_dataset
from earmark_studies.methods import get_base_method
from earmark_studies.runs import Runs, check_distinct, check_poolable, get_recorded_directory, open_runs

SCENE_COLUMNS = ["vocal_percent", "wing_flaps"]
SCORES = ["precision", "recall", "f1"]
QUICK_NOTE = """A quick run shows that every method trains, and cannot rank them. The encoders get a few dozen steps, so
the three DCCA rows are far from converged, and one seed cannot separate them. For the comparison, see the
recorded runs in birds/04_table and birds/06_when_it_helps."""
PUBLISHED = pd.DataFrame.from_dict(
    {name: method.published for name, method in METHODS.items() if method.published}, orient="index", columns=SCORES
).rename_axis("method")

type EventList = list[dict[str, object]]


@dataclass(frozen=True)
class LabelledRuns(Runs):
    """Runs whose methods are labelled with the options in which the runs differ, as in "b-DCCA (bins=3)"."""

    suffixes: Mapping[Path, str]

    def read_table(self, name: str, *parameters: str) -> pd.DataFrame:
        """Concatenate one CSV of every run that has it, in the order of the conditions, the methods and the seeds."""
        tables = [self.read_run_table(directory, name, *parameters) for directory in self.descriptions]
        return pd.concat(tables, ignore_index=True)

    def read_run_table(self, run_directory: Path, name: str, *parameters: str) -> pd.DataFrame:
        """Read one CSV of one run; the table is empty if the run lacks it."""
        table = Runs({run_directory: self.descriptions[run_directory]}).read_table(name, *parameters)
        return table.assign(method=table.method + self.suffixes[run_directory]) if "method" in table else table


def load_runs(run_dir: str | Path) -> LabelledRuns:
    """Load one run, or all under a directory. Raise ValueError, naming two runs, if they cannot share a table."""
    descriptions = open_runs(run_dir, "birds").descriptions

    def get_sort_key(directory: Path) -> tuple[int, bool, int]:
        parameters = descriptions[directory]["parameters"]
        return list(CONDITIONS).index(parameters["condition"]), "earmark" in parameters["methods"], parameters["seed"]

    sorted_descriptions = {directory: descriptions[directory] for directory in sorted(descriptions, key=get_sort_key)}
    runs = LabelledRuns(sorted_descriptions, _format_suffixes(descriptions))
    _check_conflicts(runs)
    return runs


def _format_suffixes(descriptions: Mapping[Path, Mapping[str, Any]]) -> dict[Path, str]:
    assignments: dict[Path, list[str]] = {directory: [] for directory in descriptions}
    for option, default in (OPTIONS | {"ignore": ""}).items():
        values = {directory: run["parameters"].get(option, default) for directory, run in descriptions.items()}
        if len(set(values.values())) > 1:
            for directory, value in values.items():
                if value != default:  # quoted, as `ignore` is the user's text and labels reach Matplotlib
                    assignments[directory].append(f"{option}={quote(str(value), safe=',')}")
    return {directory: f" ({', '.join(texts)})" if texts else "" for directory, texts in assignments.items()}


def _check_conflicts(runs: LabelledRuns) -> None:
    rows = [(path, row) for path in runs.descriptions for row in runs.read_run_table(path, "table").itertuples()]
    check_distinct((f"{row.method} ({row.condition}, seed {row.seed})", path) for path, row in rows)
    methods = [(get_base_method(row.method), path) for path, row in rows]
    check_poolable((method, path, _get_training_recipe(runs.descriptions[path], method)) for method, path in methods)


def _get_training_recipe(description: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Runs without `dropout` also had another band limit and threshold rule, which their settings do not show."""
    settings = dict(description["settings"])
    revision = settings.pop("revisions", {}).get(method, 1)
    return settings | {f"the revision of {method}": revision, "has_dropout": "dropout" in description["parameters"]}


def load_test_blocks(description: Mapping[str, Any], *, download: bool) -> list[list[blocks.Block]]:
    """Load each fold's test blocks. The list is empty for a user's directory, an archive or absent data."""
    parameters = OPTIONS | description["parameters"]
    dataset = DATASETS.get(parameters["dataset"])
    if not dataset or dataset.archive or not all(prepare_dataset(key, download=download) for key in dataset.downloads):
        return []
    is_shuffled = parameters["split"] != "time"
    folds = load_folds(
        parameters["dataset"],
        parameters["condition"],
        description["settings"]["minutes"],
        vocal_fraction=parameters["vocal_percent"] / 100,
        wing_flaps=parameters["wing_flaps"],
        parts=["train", "test"] if is_shuffled else ["test"],
    )
    if is_shuffled:
        folds = blocks.split_randomly(folds, copy=parameters["split"] == "copied", seed=parameters["seed"])
    return [fold.test for fold in folds]


def aggregate_counts(counts: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Sum `tp`, `fp`, `fn` and any `tn` within groups, and add precision, recall and F1."""
    count_columns = list(counts.filter(["tp", "fp", "fn", "tn"]))
    sums = counts.groupby(list(by), sort=False)[count_columns].sum()
    group_counts = [Counts(*row) for row in sums[["tp", "fp", "fn"]].to_numpy()]
    scores = {score: [getattr(group, score) for group in group_counts] for score in SCORES}
    return sums.assign(**scores).reset_index()


def compute_frame_scores(counts: pd.DataFrame, by: Sequence[str] = ("method", "condition", "seed")) -> pd.DataFrame:
    """Compute frame scores at the thresholds selected on validation data, pooled over clips and folds."""
    return aggregate_counts(counts[counts.chosen == 1], by)


def build_run_tables(
    evaluations: Mapping[str, Sequence[Mapping[str, pd.DataFrame]]], **run_columns: object
) -> dict[str, pd.DataFrame]:
    """Build a run's tables from each method's `evaluate_test_blocks` in each fold. Pass its condition and seed."""
    fold_tables: dict[str, list[pd.DataFrame]] = {}
    for method, folds in evaluations.items():
        for fold_number, evaluation in enumerate(folds, 1):
            for name, table in evaluation.items():
                fold_tables.setdefault(name, []).append(table.assign(method=method, fold=fold_number))
    tables = {name: pd.concat(parts) for name, parts in fold_tables.items()}
    tables["example"] = tables["example"].query("fold == 1").drop(columns="fold")
    counts = tables["counts"].assign(**run_columns)
    print(*find_constant_predictors(counts) or ["No detector collapsed to one class."], sep="\n")
    return tables | {"table": compute_frame_scores(counts)[["method", "condition", "seed", *SCORES]]}


def find_constant_predictors(counts: pd.DataFrame) -> list[str]:
    """Return a sentence for each detector that predicted one class for all its test frames."""
    return [
        f"{row.method} ({row.condition}, seed {row.seed}, fold {row.fold}) predicts only "
        + ("vocal frames" if row.tp + row.fp else "silence")
        for row in compute_frame_scores(counts, ["method", "condition", "seed", "fold"]).itertuples()
        if not (row.tp + row.fp and row.fn + row.tn)
    ]


def format_table1(runs: Runs) -> pd.DataFrame:
    """Format each condition's means over seeds and standard deviation of F1, beside the published figures."""
    scores = sort_rows(compute_frame_scores(runs.read_table("counts", "condition", "seed")))
    groups = scores.groupby(["condition", "method"], sort=False)
    ours = groups[SCORES].mean().assign(f1_sd=groups.f1.std())
    published = PUBLISHED.reindex(ours.index, level="method")
    text = pd.concat({"ours": ours, "published (TwoRadioBirds)": published}, axis=1).map("{:.2f}".format)
    text.insert(4, ("ours", "seeds"), groups.size())
    return text.replace("nan", "")


def describe_budget(runs: Runs) -> str:
    """Say what a table at the quick budget can show; the text is empty at other budgets."""
    return QUICK_NOTE if runs.get_shared_parameter("budget") == "quick" else ""


def sort_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Sort by condition, then by method in table order. The sort is stable."""
    orders = {"condition": list(CONDITIONS), "method": sort_methods(table.method)}
    return table.sort_values(list(orders), key=lambda column: column.map(orders[column.name].index), ignore_index=True)


def append_published(scores: pd.DataFrame) -> pd.DataFrame:
    """Append the published scores as one more condition."""
    published = PUBLISHED.reset_index().assign(condition="published\n(by segment)")
    return pd.concat([scores, published], ignore_index=True)


def compute_t_interval(values: ArrayLike) -> tuple[float, float]:
    """Compute Student's 95% interval of the mean over seeds; NaN for a single seed."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return np.nan, np.nan
    if np.allclose(values, values[0]):  # the t statistic is undefined without variance
        return values[0], values[0]
    return tuple(stats.ttest_1samp(values, 0).confidence_interval())


def compare_methods(
    scores: pd.DataFrame, score: str, by: Sequence[str], pairs: Iterable[tuple[str, str]]
) -> pd.DataFrame:
    """Describe the differences in `score`, seed by seed: a row for each group, and a column for each pair present."""
    by_seed = pivot_seeds(scores, *by, score=score)
    differences = {
        f"{first} minus {second}": by_seed[first] - by_seed[second]
        for first, second in pairs
        if first in by_seed and second in by_seed
    }
    groups = by_seed.index.droplevel("seed").unique()
    return pd.DataFrame(
        {name: values.groupby(by).agg(describe_difference) for name, values in differences.items()}, groups
    )


def describe_difference(differences: ArrayLike) -> str:
    """Format the mean of paired differences with its interval. Seeds that only one side has (NaN) are omitted."""
    values = pd.Series(differences).dropna()
    if values.empty:
        return "no common seed"
    low, high = compute_t_interval(values)
    interval = "one seed" if np.isnan(low) else f"{low:+.2f} to {high:+.2f}"
    return f"{values.mean():+.2f} ({interval})"


@dataclass(frozen=True)
class TrainingCost:
    """One network's training in one fold."""

    examples: int  # crops or clips drawn
    audio_s: float  # their total duration
    training_s: float


def measure_cost(history: pd.DataFrame, batch_size: int, example_frames: int) -> TrainingCost:
    """Compute the cost of the training whose history `train_model` returned."""
    example_count = int(history.step.iloc[-1]) * batch_size
    return TrainingCost(example_count, example_count * example_frames * FRAME_S, history.attrs["training_s"])


def build_cost_tables(
    costs: Mapping[tuple[str, int], Sequence[TrainingCost]], parameter_counts: Mapping[str, int]
) -> dict[str, pd.DataFrame]:
    """Sum the trainings behind each (method, fold number). `parameter_counts` counts those used at test time.

    Times have a table of their own, as they differ between otherwise identical runs.
    """
    rows = [
        {"method": method, "fold": fold_number, "parameters": parameter_counts[method], **asdict(cost)}
        for (method, fold_number), trainings in costs.items()
        for cost in trainings or [TrainingCost(0, 0, 0)]
    ]
    sums = pd.DataFrame(rows).groupby(["method", "fold", "parameters"], sort=False).sum().reset_index()
    return {"costs": sums.drop(columns="training_s"), "timing": sums[["method", "fold", "training_s"]]}


def summarize_costs(runs: Runs) -> pd.DataFrame:
    """Return each method's median cost in one fold. The table is empty if the runs record none."""
    costs = runs.read_table("costs")
    if costs.empty:
        return costs
    medians = costs.groupby("method")[["parameters", "examples", "audio_s"]].median()
    medians["training_s"] = runs.read_table("timing").groupby("method").training_s.median()
    return medians.loc[sort_methods(medians.index)].round().astype(int)


def list_event_pairs(
    test_blocks: Sequence[Sequence[Block]], detected_events: pd.DataFrame, method: str
) -> Iterator[tuple[EventList, EventList, int]]:
    """Yield the reference, the method's estimate and the frame count of each test block of each fold."""
    method_events = detected_events[detected_events.method == method]
    for fold_number, fold_blocks in enumerate(test_blocks, 1):
        fold_events = method_events[method_events.fold == fold_number]
        for block_index, block in enumerate(fold_blocks):
            reference = (convert_frames_to_events(block.vocal) / FRAME_S).round().to_numpy()
            estimate = fold_events.loc[fold_events.block == block_index, ["start_frame", "stop_frame"]].to_numpy(float)
            yield _format_events(reference), _format_events(estimate), len(block.vocal)


def _format_events(bounds: np.ndarray) -> EventList:
    return [{"event_label": "call", "onset": onset, "offset": offset} for onset, offset in bounds.tolist()]


def load_study(name: str, run_dir: str | Path = "") -> Runs:
    """Open the runs of a named grid of `03_dcca_vs_bdcca`: those in `run_dir`, or the recorded ones if it is empty."""
    return open_runs(run_dir or get_recorded_directory(f"studies/{name}"), "birds")


def load_table1(run_dir: str | Path = "") -> LabelledRuns:
    """Load the runs in `run_dir`, or the recorded runs of Table 1 if it is empty."""
    return load_runs(run_dir or get_recorded_directory("birds/finch-pairs"))


def load_cells(run_dir: str | Path = "") -> Runs:
    """Load the runs of `balancing_cell` that are directly in `run_dir`; if it is empty, the recorded map."""
    directory = Path(run_dir or get_recorded_directory("studies/balancing")).expanduser()
    runs = Runs({path: run for path, run in find_runs(directory, "balancing").items() if path.parent == directory})
    if not runs.descriptions:
        raise FileNotFoundError(f"No finished cell of the balancing map in {directory}")
    runs.get_shared_parameter("dataset")
    check_poolable((None, path, run["settings"]) for path, run in runs.descriptions.items())
    return runs


def write_probe_table(output_directory: Path) -> None:
    """Combine the tables of the cells in a directory into its `probe.csv`."""
    with lock_directory(output_directory):  # or a job could write a table that lacks another job's cell
        sorted_table = load_cells(output_directory).read_table("table").sort_values(SCENE_COLUMNS, kind="stable")
        write_atomically(output_directory / "probe.csv", format_csv(sorted_table).encode())


def pivot_seeds(scores: pd.DataFrame, *by: str, score: str = "f1") -> pd.DataFrame:
    """Return a column for each method, and a row for each value of `by` and seed."""
    by_seed = scores.pivot(index=[*by, "seed"], columns="method", values=score)
    return by_seed[sort_methods(by_seed)]


def summarize_table1(runs: Runs) -> pd.DataFrame:
    """Return each method's seed count, its mean F1 in each condition, and its costs."""
    scores = sort_rows(runs.read_table("table"))
    table = scores.pivot_table(index="method", columns="condition", values="f1", sort=False).round(2)
    table.insert(0, "seeds", scores.groupby("method").seed.nunique())
    return table.join(summarize_costs(runs).astype("Int64"))


def load_scarce_label_scores() -> pd.DataFrame:
    """Return the recorded scores at each `labelled_percent`. Those at 100 are Table 1's, for the same seeds."""
    scores = load_study("scarce-labels").read_table("table", "labelled_percent")
    full_scores = load_table1().read_table("table").merge(scores[["method", "condition", "seed"]].drop_duplicates())
    scores = pd.concat([scores, full_scores.assign(labelled_percent=100)], ignore_index=True)
    return scores[~scores.method.isin(["DCRNN*", "Otsu"])]


def load_unlabelled_audio_scores() -> pd.DataFrame:
    """Return the recorded scores at each `unlabelled_minutes`."""
    return load_study("unlabelled-audio").read_table("table", "unlabelled_minutes")


def summarize_trend(scores: pd.DataFrame, parameter: str) -> pd.DataFrame:
    """Return each method's mean F1 at each value of a parameter."""
    return pivot_seeds(scores, parameter).groupby(parameter).mean().T.round(2)


def summarize_cells(scores: pd.DataFrame) -> pd.DataFrame:
    """Format each cell's median average precision, with the number of seeds that beat their own spectrogram."""
    by_seed = pivot_seeds(scores, "wing_flaps", "vocal_percent", score="average_precision")
    cell_key = ["wing_flaps", "vocal_percent"]
    table = by_seed.groupby(cell_key).median().map("{:.2f}".format)
    win_counts = by_seed.gt(by_seed.spectrogram, axis=0).drop(columns="spectrogram").groupby(cell_key).sum()
    table[win_counts.columns] += win_counts.map(" ({})".format)
    table.insert(0, "spectrogram", table.pop("spectrogram"))
    table.insert(0, "seeds", by_seed.groupby(cell_key).size())
    return table.sort_index(ascending=[False, True])


def load_detector_scores(run_dir: str | Path = "") -> pd.DataFrame:
    """Return the full detector's scores at 2% with wing flaps: from `run_dir`, or recorded, with the free choices."""
    tables = [load_study("balancing-detector", run_dir).read_table("table", *SCENE_COLUMNS)]
    if not run_dir:
        tables.append(load_runs(get_recorded_directory("studies/free-choices")).read_table("table", *SCENE_COLUMNS))
    return pd.concat(tables, ignore_index=True).query("vocal_percent == 2 and wing_flaps")


def summarize_detectors(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean F1 in one cell, and its paired differences from DCCA, b-DCCA and the DCRNN."""
    by_seed = pivot_seeds(scores)
    table = pd.DataFrame({"seeds": by_seed.count(), "f1": by_seed.mean().round(2)})
    for baseline in ("DCCA", "b-DCCA", "DCRNN"):
        differences = by_seed.drop(columns=baseline).sub(by_seed[baseline], axis=0)
        table[f"minus {baseline}"] = differences.apply(describe_difference)
    return table.fillna("")


def evaluate_claims() -> pd.DataFrame:
    """Test the paper's claims on the recorded runs. A claim holds if its difference is positive."""
    table1 = load_table1()
    real = pivot_seeds(table1.read_table("table"), "condition")
    f1 = {f"real, {condition}": real.loc[condition] for condition in CONDITIONS}
    f1["simulated, 2% vocal, wing flaps"] = pivot_seeds(load_study("balancing-detector").read_table("table"))
    entropy = table1.read_table("batches", "seed").pivot_table(index="seed", columns="method", values="entropy_bits")
    scarce = pivot_seeds(load_scarce_label_scores(), "labelled_percent").loc[10]
    by_minutes = pivot_seeds(load_unlabelled_audio_scores(), "unlabelled_minutes")["b-DCCA"]

    def subtract_f1(first: str, second: str, sources: Iterable[str] = f1) -> dict[str, pd.Series]:
        return {source: f1[source][first] - f1[source][second] for source in sources}

    claims = {
        "Accelerometers beat a noisy microphone": subtract_f1("DCRNN*", "DCRNN", ["real, noisy"]),
        "The DCRNN beats DCCA": subtract_f1("DCRNN", "DCCA"),
        "b-DCCA's batches have more entropy": {"real, in bits": entropy["b-DCCA"] - entropy["DCCA"]},
        "b-DCCA beats DCCA": subtract_f1("b-DCCA", "DCCA"),
        "b-DCCA beats the DCRNN": subtract_f1("b-DCCA", "DCRNN"),
        "b-DCCA beats it with scarce labels": {"real, noisy, 10% of the labels": scarce["b-DCCA"] - scarce["DCRNN"]},
        "More unlabelled audio improves b-DCCA": {"simulated, 480 minus 8 minutes": by_minutes[480] - by_minutes[8]},
    }
    rows = [
        (claim, evidence, values.count(), describe_difference(values), judge_difference(values))
        for claim, differences in claims.items()
        for evidence, values in differences.items()
    ]
    columns = ["claim", "evidence", "seeds", "difference (95% interval)", "verdict"]
    return pd.DataFrame(rows, columns=columns).set_index(["claim", "evidence"])


def judge_difference(differences: ArrayLike) -> str:
    """Say whether the 95% interval of the mean lies above zero, below it, or neither."""
    low, high = compute_t_interval(pd.Series(differences).dropna())
    return "holds" if low > 0 else "reversed" if high < 0 else "undecided"
