"""The amount of simulated audio and of training at each budget."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pooch

from earmark.birds.models import SyllableDetector
from earmark.io.files import write_atomically
from earmark.io.tables import format_csv
from earmark.model_io import SHIPPED_WEIGHTS, WEIGHTS_SUFFIX, read_metadata
from earmark.runs import find_runs, find_single_run, read_description
from earmark.validation import check_choice
from earmark_studies.birds.data.catalog import (
    DATASETS,
    Dataset,
    compute_loader_checksum,
    get_dataset,
    list_conditions,
    plan_directory,
)
from earmark_studies.birds.data.corpora import CONDITIONS, SPECIES
from earmark_studies.birds.dcca.blocks import SPLITS
from earmark_studies.birds.dcca.definitions import load_definitions
from earmark_studies.birds.methods import METHODS, PAPER_NOTEBOOK
from earmark_studies.downloads import get_dataset_name
from earmark_studies.jobs import Job, create_grid_jobs
from earmark_studies.parameters import COMMON_RULES, DEVICES, check_parameters, list_dataset_choices
from earmark_studies.runs import Runs, RunWriter, get_default_output_directory, get_output_root

DEFAULT_METHODS = ["DCRNN", "DCRNN*", "DCCA", "b-DCCA", "fb-DCCA"]
# The options of `03_dcca_vs_bdcca`, at the values that give Table 1.
OPTIONS = {
    "bins": 10,
    "mapping": "count",
    "labelled_percent": 100,
    "split": "time",
    "vocal_percent": 8,
    "unlabelled_minutes": 0,
    "wing_flaps": True,
    "detector_steps": 0,
    "encoder_steps": 0,
    "dropout": 0.2,
}
NAMED_OPTIONS = OPTIONS | {"without": "nothing"}  # `without` belongs to `07_beyond`

IDEAS = ["teacher", "apart", "sinking", "warping"]
PRETRAINED_WEIGHTS = Path(__file__).with_name("pretrained.safetensors")

GENERAL_DOWNLOADS = ["esc10", "finch-pairs", "finch-song", "songbirds"]

STUDY = "balancing"
ENCODER_METHODS = ("DCCA", "b-DCCA", "fb-DCCA")
SCENE_COLUMNS = ["vocal_percent", "wing_flaps"]
# The simulated microphone is poor as it is. At 10 dB, the real one's median call is as far under the noise.
MAP_CONDITIONS = {"simulated": "clean", "finch-pairs-constructed": "noisy"}

MAP_GRID = {"budget": "standard", "vocal_percent": [2, 4, 8, 16], "wing_flaps": [True, False]}
RARE_CALL_GRID = MAP_GRID | {"vocal_percent": 2}
DETECTOR_GRID = RARE_CALL_GRID | {
    "methods": "DCRNN DCCA b-DCCA fb-DCCA teacher-labels",
    "encoder_steps": 600,
    "seed": [0, 1, 2],
}
LEAKAGE_GRID = {
    "dataset": "finch-pairs",
    "condition": "noisy",
    "methods": "DCRNN",
    "split": [*SPLITS],
    "seed": [0, 1, 2],
}
# With these steps, each method draws as many examples as `earmark` and its pre-training.
LONG_DCRNN_GRID = {
    "dataset": "finch-pairs",
    "budget": "standard",
    "condition": [*CONDITIONS],
    "methods": "DCRNN",
    "detector_steps": 1650,
}
LONG_FBDCCA_GRID = LONG_DCRNN_GRID | {"condition": "very-noisy", "methods": "fb-DCCA", "detector_steps": 800}

# For each name, the notebook and the grids that it runs.
NAMED_GRIDS: dict[str, tuple[str, list[dict]]] = {
    "balancing": ("birds/10_balancing_runs", [MAP_GRID]),
    "balancing-constructed": ("birds/10_balancing_runs", [RARE_CALL_GRID | {"dataset": "finch-pairs-constructed"}]),
    "balancing-detector": (
        "birds/03_dcca_vs_bdcca",
        [DETECTOR_GRID, DETECTOR_GRID | {"vocal_percent": 8, "wing_flaps": False}],
    ),
    "equal-examples": ("birds/03_dcca_vs_bdcca", [LONG_DCRNN_GRID, LONG_FBDCCA_GRID]),
    "when-it-helps": ("birds/03_dcca_vs_bdcca", [LEAKAGE_GRID]),
}


@dataclass(frozen=True)
class Budget:
    """Stored as `settings` in `run.json`, so a change makes finished runs conflict."""

    minutes: dict[str, int]  # of simulated audio in each part of the fold
    detector_steps: int
    encoder_steps: int
    encoder_clips: int  # in a batch
    width: int = 8  # of the DCRNN
    detector_rate: float = 3e-3
    encoder_rate: float = 1e-3


BUDGETS = {
    "quick": Budget({"train": 2, "validation": 1, "test": 2, "unlabelled": 8}, 120, 40, 8),
    "standard": Budget({"train": 4, "validation": 2, "test": 6, "unlabelled": 30}, 400, 150, 8),
    "paper": Budget({"train": 120, "validation": 20, "test": 40, "unlabelled": 480}, 20_000, 1125, 32),
}


@dataclass(frozen=True)
class Schedule:
    """The length of one training of `SyllableDetector`. A crop lasts 2 s."""

    steps: int
    batch_size: int
    learning_rate: float = 4e-3


# In `07_beyond`, the teacher takes a quarter of the steps, on half as many crops.
EARMARK_SCHEDULES = {"quick": Schedule(100, 8), "standard": Schedule(400, 8), "paper": Schedule(20_000, 16)}
GENERAL_SCHEDULES = {"quick": Schedule(60, 8), "standard": Schedule(5000, 12)}
FINE_TUNING_SCHEDULES = {"quick": Schedule(300, 8, 1e-3), "standard": Schedule(1500, 8, 1e-3)}


def plan_paper_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `03_dcca_vs_bdcca`, and return its one writer."""
    dataset = namespace["dataset"]
    dataset_choices = list_dataset_choices(DATASETS, dataset)
    check_choice("dataset", dataset, dataset_choices)
    is_simulated = dataset == "simulated"
    row = get_dataset(dataset)
    mappings = load_definitions().MAPPINGS
    parameters = check_parameters(
        namespace,
        dataset=dataset_choices,
        budget=BUDGETS,
        condition=list_conditions(dataset),
        **COMMON_RULES,
        methods=str,
        bins=range(1, 376),
        mapping=[*mappings, "labels"] if is_simulated else mappings,
        labelled_percent=range(1, 101),
        split=SPLITS,
        vocal_percent=range(1, 41) if row.has_scene else [OPTIONS["vocal_percent"]],
        unlabelled_minutes=range(601) if is_simulated else [0],
        wing_flaps=bool if row.has_scene else [True],
        detector_steps=range(10**7),
        encoder_steps=range(10**7),
        dropout=[tenths / 10 for tenths in range(10)],
        ignore=[""] if dataset in DATASETS else str,
    )
    method_choices = [name for name, method in METHODS.items() if method.notebook == PAPER_NOTEBOOK]
    for name in parameters["methods"].split() or [""]:
        check_choice("methods", name, method_choices)
    return [create_run_writer(parameters, asdict(BUDGETS[parameters["budget"]]))]


def create_run_writer(parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> RunWriter:
    """Return the writer of a bird run. Runs that differ in `ignore` get different directories."""
    if checksum := compute_loader_checksum(parameters["dataset"]):
        settings = {**settings, "loader_checksum": checksum}
    return RunWriter("birds", _select_run_name(parameters), parameters, settings, get_dataset(parameters["dataset"]))


def format_run_name(parameters: Mapping[str, Any], ignore: str | None = None) -> str:
    """Return a directory name with every option that is not at its default, and a digest of `ignore` if given."""
    parts = [get_dataset_name(parameters["dataset"]), parameters["budget"], parameters["condition"]]
    for option, default in NAMED_OPTIONS.items():
        if parameters.get(option, default) != default:
            parts.append(f"{option}={parameters[option]}")
    if ignore is not None:  # a digest, as labels can hold "/" or differ only in case
        parts.append(f"ignore={hashlib.sha256(ignore.encode()).hexdigest()[:8]}")
    if parameters["methods"].split() != DEFAULT_METHODS:
        parts.append("+".join(parameters["methods"].replace("*", "acc").split()))
    return "-".join([*parts, f"seed{parameters['seed']}"])


def _select_run_name(parameters: Mapping[str, Any]) -> str:
    """Existing runs can have any `ignore` under the name without a digest, so that name's `run.json` decides."""
    default_directory = get_default_output_directory("birds", parameters["dataset"], parameters["budget"])
    output_directory = Path(parameters["output_dir"] or default_directory).expanduser()
    ignore = parameters.get("ignore", "")
    short_name = format_run_name(parameters)
    digest_name = format_run_name(parameters, ignore)
    if (output_directory / digest_name).exists():
        return digest_name
    short_name_ignore = ""
    if (output_directory / short_name / "run.json").exists():
        short_name_ignore = read_description(output_directory / short_name)["parameters"].get("ignore", "")
    return short_name if ignore == short_name_ignore else digest_name


def plan_detector_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `07_beyond`, and return the writer of its one run."""
    dataset = namespace["dataset"]
    parameters = check_parameters(
        namespace,
        dataset=list_dataset_choices(DATASETS, dataset),
        budget=BUDGETS,
        condition=list_conditions(dataset),
        **COMMON_RULES,
        pretrained=bool,
        without=["nothing", *IDEAS],
        ignore=[""] if dataset in DATASETS else str,
    )
    settings = asdict(EARMARK_SCHEDULES[parameters["budget"]]) | {"minutes": BUDGETS[parameters["budget"]].minutes}
    if not parameters.pop("pretrained"):
        parameters["methods"] = "earmark-scratch"
    elif dataset == "finch-song":  # the pre-training audio includes its test files
        parameters["methods"] = "earmark-scratch Otsu"
    else:
        parameters["methods"] = "earmark Otsu"
        settings["initial_weights"] = pooch.file_hash(str(PRETRAINED_WEIGHTS))
    return [create_run_writer(parameters, settings)]


def plan_general_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `11_general_detector`, and return the writer of its one run."""
    is_real = namespace["dataset"] != "simulated"
    parameters = check_parameters(
        namespace,
        dataset=["simulated", "everything", "pretraining"],
        budget=GENERAL_SCHEDULES,
        steps=range(10**7),
        second_stage=bool,
        without=["nothing", *SPECIES] if namespace["dataset"] == "everything" else ["nothing"],
        **COMMON_RULES,
    )
    settings = asdict(GENERAL_SCHEDULES[parameters["budget"]])
    settings["steps"] = parameters["steps"] or settings["steps"]
    prefix = "general-{dataset}-{budget}".format_map(parameters)
    parameters["output_dir"] = parameters["output_dir"] or str(get_output_root() / "birds" / prefix)
    name = f"{prefix}-steps={settings['steps']}-without={parameters['without']}-seed{parameters['seed']}"
    source = Dataset(plan_directory, downloads=GENERAL_DOWNLOADS if is_real else [])
    return [RunWriter("birds", name, parameters, settings, source)]


def plan_fine_tuning_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `09_finetune`, and return the writer of its one run."""
    dataset = namespace["dataset"]
    names = ["simulated", *SPECIES]
    parameters = check_parameters(
        namespace,
        dataset=list_dataset_choices(names, dataset),
        initial_run=str,
        ignore=[""] if dataset in names else str,
        budget=FINE_TUNING_SCHEDULES,
        **COMMON_RULES,
    )
    name = get_dataset_name(dataset)
    parameters["output_dir"] = parameters["output_dir"] or str(get_output_root() / "birds" / f"{name}-finetuned")
    settings = asdict(FINE_TUNING_SCHEDULES[parameters["budget"]])
    settings["initial_weights"] = pooch.file_hash(str(find_initial_weights(parameters["initial_run"])))
    source = Dataset(plan_directory, downloads=["songbirds"] if dataset in SPECIES else [])
    return [RunWriter("birds", f"{name}-finetuned", parameters, settings, source)]


def find_initial_weights(initial_run: str) -> Path:
    """Return the weights of a run's `SyllableDetector`, or the shipped ones if `initial_run` is empty."""
    if not initial_run:
        return SHIPPED_WEIGHTS / "detector.safetensors"
    for path in sorted(find_single_run(initial_run, "birds").glob(f"earmark*{WEIGHTS_SUFFIX}")):
        if read_metadata(path).get("architecture") == SyllableDetector.architecture:
            return path
    raise ValueError(
        f"initial_run {initial_run} holds no weights of the shipped detector's network. "
        "Give a new run of 07_beyond, 09_finetune or 11_general_detector, or leave it empty for the shipped weights"
    )


@dataclass(frozen=True)
class MapBudget:
    """The sizes of one cell of the map."""

    minutes: dict[str, int]
    seed_count: int
    teacher_steps: int
    encoder_steps: int
    checks: int  # how many times the probe is fitted
    encoder_clips: int = BUDGETS["standard"].encoder_clips
    encoder_rate: float = BUDGETS["standard"].encoder_rate
    teacher_rate: float = BUDGETS["standard"].detector_rate


MAP_BUDGETS = {
    "quick": MapBudget({"train": 1, "validation": 1, "test": 1, "unlabelled": 1}, 2, 50, 2, 1, encoder_clips=2),
    "standard": MapBudget({"train": 6, "validation": 3, "test": 8, "unlabelled": 30}, 8, 600, 600, 4),
}


def get_map_budget(dataset: str, budget: str) -> MapBudget:
    """Return a cell's sizes. Each seed trains in every fold, so two folds give as many runs with half of the seeds."""
    sizes = MAP_BUDGETS[budget]
    return replace(sizes, seed_count=sizes.seed_count // DATASETS[dataset].fold_count)


def plan_balancing_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `10_balancing_runs`, and return its one writer."""
    parameters = check_parameters(
        namespace,
        dataset=MAP_CONDITIONS,
        budget=MAP_BUDGETS,
        vocal_percent=range(1, 41),
        wing_flaps=bool,
        device=DEVICES,
        output_dir=str,
        overwrite=bool,
    )
    name = "{dataset}-{budget}-vocal_percent={vocal_percent}-wing_flaps={wing_flaps}".format(**parameters)
    settings = asdict(get_map_budget(parameters["dataset"], parameters["budget"]))
    return [RunWriter(STUDY, name, parameters, settings, source=DATASETS[parameters["dataset"]])]


def load_cells(run_dir: str | Path) -> Runs:
    """Load the runs that are directly in `run_dir`. They must share their dataset and budget."""
    directory = Path(run_dir).expanduser()
    runs = Runs({path: run for path, run in find_runs(directory, STUDY).items() if path.parent == directory})
    if not runs.descriptions:
        raise FileNotFoundError(f"No finished run of 10_balancing_runs in {directory}")
    runs.get_shared_parameter("dataset")
    runs.get_shared_parameter("budget")
    return runs


def write_probe_table(output_directory: Path) -> None:
    """Combine the tables of the cells in a directory into its `probe.csv`."""
    sorted_table = load_cells(output_directory).read_table("table").sort_values(SCENE_COLUMNS, kind="stable")
    write_atomically(output_directory / "probe.csv", format_csv(sorted_table).encode())


def create_named_jobs(name: str, output_directory: Path) -> list[Job]:
    """Create the jobs of a row of `NAMED_GRIDS`."""
    notebook, grids = NAMED_GRIDS[name]
    return [job for grid in grids for job in create_grid_jobs(notebook, grid, output_directory)]
