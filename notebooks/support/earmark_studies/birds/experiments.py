"""The parameters, sizes and run names of the bird study's training notebooks, and the grids that are recorded."""

import hashlib
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from earmark.birds.batches import Schedule
from earmark.birds.finetuning import SCHEDULES as FINE_TUNING_SCHEDULES
from earmark.io.files import compute_file_checksum
from earmark.runs import get_dataset_name
from earmark.validation import check_choice
from earmark_studies.birds.data.catalog import (
    DATASETS,
    Dataset,
    compute_loader_checksum,
    get_dataset,
    list_conditions,
    load_folds,
    plan_directory,
)
from earmark_studies.birds.data.corpora import CONDITIONS, FINE_TUNING_SPLITS, SPECIES
from earmark_studies.birds.dcca.blocks import SPLITS, Fold, check_labels, split_randomly, truncate_training_blocks
from earmark_studies.birds.methods import METHODS, PAPER_NOTEBOOK
from earmark_studies.parameters import Experiment, Rule, list_dataset_choices

PRETRAINED_WEIGHTS = Path(__file__).with_name("pretrained.safetensors")
MAPPING_NAMES = ("count", "sqrt", "square", "softplus")  # `03_dcca_vs_bdcca` defines them


@dataclass(frozen=True)
class Budget:
    """The amount of simulated audio and of training for the paper's methods."""

    minutes: dict[str, int]  # of simulated audio in each part of the fold
    detector_steps: int
    encoder_steps: int
    encoder_clips: int  # in a batch
    width: int = 8  # of the DCRNN
    detector_rate: float = 3e-3  # learning rates, under their stored keys
    encoder_rate: float = 1e-3


BUDGETS = {
    "quick": Budget({"train": 2, "validation": 1, "test": 2, "unlabelled": 8}, 120, 40, 8),
    "standard": Budget({"train": 4, "validation": 2, "test": 6, "unlabelled": 30}, 400, 150, 8),
    "paper": Budget({"train": 120, "validation": 20, "test": 40, "unlabelled": 480}, 20_000, 1125, 32),
}


@dataclass(frozen=True, kw_only=True)
class TableExperiment(Experiment):
    """What the notebooks behind Table 1 have in common."""

    study = "birds"

    condition: str = "clean"
    seed: int = 0
    ignore: str = ""

    def list_rules(self) -> dict[str, Rule]:
        return {"condition": list_conditions(self.dataset), "ignore": [""] if self.dataset in DATASETS else str}

    @property
    def source(self) -> Dataset | None:
        row = get_dataset(self.dataset)
        return None if row.plan is plan_directory else row

    @property
    def loader_settings(self) -> dict[str, str]:
        checksum = compute_loader_checksum(self.dataset)
        return {"loader_checksum": checksum} if checksum else {}

    @property
    def run_name(self) -> str:
        """The name has every option that is not at its default."""
        parameters = self.stored_parameters
        parts = [get_dataset_name(self.dataset), self.budget, self.condition]
        parts += [
            f"{name}={parameters[name]}" for name, value in OPTIONS.items() if parameters.get(name, value) != value
        ]
        if self.ignore:  # a digest, as labels can hold "/" or differ only in case
            parts.append(f"ignore={hashlib.sha256(self.ignore.encode()).hexdigest()[:8]}")
        if parameters["methods"].split() != PaperExperiment.methods.split():
            parts.append("+".join(parameters["methods"].replace("*", "acc").split()))
        return "-".join([*parts, f"seed{self.seed}"])


@dataclass(frozen=True, kw_only=True)
class PaperExperiment(TableExperiment):
    """The paper's methods. The defaults give Table 1."""

    notebook = "birds/03_dcca_vs_bdcca"

    methods: str = "DCRNN DCRNN* DCCA b-DCCA fb-DCCA teacher-labels"
    bins: int = 10
    mapping: str = "count"
    labelled_percent: int = 100
    split: str = "time"
    vocal_percent: int = 8
    unlabelled_minutes: int = 0
    wing_flaps: bool = True
    detector_steps: int = 0
    encoder_steps: int = 0
    dropout: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.methods.split() or [""]:
            check_choice("methods", name, [name for name, row in METHODS.items() if row.notebook == PAPER_NOTEBOOK])

    def list_rules(self) -> dict[str, Rule]:
        has_scene = get_dataset(self.dataset).has_scene
        is_simulated = self.dataset == "simulated"
        return super().list_rules() | {
            "bins": range(1, 376),
            "mapping": [*MAPPING_NAMES, "labels"] if is_simulated else MAPPING_NAMES,
            "labelled_percent": range(1, 101),
            "split": SPLITS,
            "vocal_percent": range(1, 41) if has_scene else [PaperExperiment.vocal_percent],
            "unlabelled_minutes": range(601) if is_simulated else [0],
            "wing_flaps": bool if has_scene else [True],
            "detector_steps": range(10**7),
            "encoder_steps": range(10**7),
            "dropout": [tenths / 10 for tenths in range(10)],
        }

    @property
    def settings(self) -> dict[str, Any]:
        settings = asdict(BUDGETS[self.budget]) | self.loader_settings
        revisions = {name: METHODS[name].revision for name in self.methods.split() if METHODS[name].revision > 1}
        return settings | {"revisions": revisions} if revisions else settings

    @property
    def sizes(self) -> Budget:
        """The budget, with the sizes that the parameters override."""
        sizes = BUDGETS[self.budget]
        return replace(
            sizes,
            minutes=sizes.minutes | {"unlabelled": self.unlabelled_minutes or sizes.minutes["unlabelled"]},
            detector_steps=self.detector_steps or sizes.detector_steps,
            encoder_steps=self.encoder_steps or sizes.encoder_steps,
        )

    def load_folds(self) -> list[Fold]:
        """Load the dataset's folds, with the `split` and the `labelled_percent` of this run."""
        folds = load_folds(
            self.dataset,
            self.condition,
            self.sizes.minutes,
            vocal_fraction=self.vocal_percent / 100,
            ignore=self.ignore,
            wing_flaps=self.wing_flaps,
        )
        if self.split != "time":
            folds = split_randomly(folds, copy=self.split == "copied", seed=self.seed)
        return [check_labels(truncate_training_blocks(fold, self.labelled_percent)) for fold in folds]


MAP_BUDGETS = {  # the only detector is the teacher
    "quick": Budget({"train": 1, "validation": 1, "test": 1, "unlabelled": 1}, 50, 2, 2),
    "standard": Budget({"train": 6, "validation": 3, "test": 8, "unlabelled": 30}, 600, 600, 8),
}
# The simulated microphone is poor as it is. At 10 dB, the real one's median call is as far under the noise.
MAP_CONDITIONS = {"simulated": "clean", "finch-pairs-constructed": "noisy"}


@dataclass(frozen=True, kw_only=True)
class BalancingExperiment(Experiment):
    """One seed of one cell of the balancing map."""

    notebook = "batch/balancing_cell"
    study = "balancing"

    vocal_percent: int = 16
    wing_flaps: bool = True
    seed: int = 0

    def list_rules(self) -> dict[str, Rule]:
        return {"dataset": MAP_CONDITIONS, "budget": MAP_BUDGETS, "vocal_percent": range(1, 41)}

    @property
    def source(self) -> Dataset:
        return DATASETS[self.dataset]

    @property
    def run_name(self) -> str:
        scene = f"vocal_percent={self.vocal_percent}-wing_flaps={self.wing_flaps}"
        return f"{self.dataset}-{self.budget}-{scene}-seed{self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.sizes)

    @property
    def sizes(self) -> Budget:
        return MAP_BUDGETS[self.budget]

    def load_folds(self) -> list[Fold]:
        """Load the folds of this seed's own draw of the scene."""
        folds = load_folds(
            self.dataset,
            MAP_CONDITIONS[self.dataset],
            self.sizes.minutes,
            vocal_fraction=self.vocal_percent / 100,
            wing_flaps=self.wing_flaps,
            audio_seed=self.seed,
        )
        return [check_labels(fold) for fold in folds]


EARMARK_SCHEDULES = {"quick": Schedule(100, 8), "standard": Schedule(400, 8), "paper": Schedule(20_000, 16)}
LABEL_FREE_METHODS = ("earmark-zero-shot", "earmark-no-labels", "earmark-mic-only")
ABLATIONS = ("teacher", "apart", "sinking", "warping")


@dataclass(frozen=True, kw_only=True)
class DetectorExperiment(TableExperiment):
    """Our detector's rows of Table 1."""

    notebook = "birds/07_beyond"

    method: str = "earmark"
    pretrained: bool = True
    labelled_percent: int = 100
    without: str = "nothing"

    def list_rules(self) -> dict[str, Rule]:
        uses_labels = self.method == "earmark"
        return super().list_rules() | {
            "method": ["earmark", *LABEL_FREE_METHODS] if self.is_pretrained else ["earmark"],
            "labelled_percent": range(1, 101) if uses_labels else [100],
            "without": ["nothing", *ABLATIONS] if uses_labels else ["nothing"],
        }

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained and self.dataset != "finch-song"  # the pre-training audio includes its test files

    @property
    def stored_parameters(self) -> dict[str, Any]:
        parameters = super().stored_parameters
        del parameters["method"], parameters["pretrained"]
        methods = self.method if self.is_pretrained else "earmark-scratch"
        return parameters | {"methods": f"{methods} Otsu" if self.method == "earmark" and self.pretrained else methods}

    @property
    def settings(self) -> dict[str, Any]:
        schedule = EARMARK_SCHEDULES[self.budget] if self.method == "earmark" else FINE_TUNING_SCHEDULES["quick"]
        settings = asdict(schedule) | {"minutes": BUDGETS[self.budget].minutes, "teacher": "both sensors"}
        if self.is_pretrained:
            settings["initial_weights"] = compute_file_checksum(PRETRAINED_WEIGHTS)
        return settings | self.loader_settings


GENERAL_SCHEDULES = {"quick": Schedule(60, 8), "standard": Schedule(5000, 12)}
GENERAL_DOWNLOADS = {
    "simulated": [],
    "everything": ["esc10", "finch-pairs", "finch-song", "songbirds"],
    "pretraining": ["esc10", "finch-song", "songbirds"],
}


@dataclass(frozen=True, kw_only=True)
class GeneralExperiment(Experiment):
    """The recipe of the shipped detector."""

    notebook = "batch/train_detector"
    study = "birds"

    steps: int = 0
    second_stage: bool = True
    without: str = "nothing"
    seed: int = 0

    def list_rules(self) -> dict[str, Rule]:
        return {
            "dataset": GENERAL_DOWNLOADS,
            "budget": GENERAL_SCHEDULES,
            "steps": range(10**7),
            "without": ["nothing", *SPECIES] if self.dataset == "everything" else ["nothing"],
        }

    @property
    def source(self) -> Dataset:
        return Dataset(plan_directory, downloads=GENERAL_DOWNLOADS[self.dataset])

    @property
    def default_output_name(self) -> str:
        return f"general-{self.dataset}-{self.budget}"

    @property
    def run_name(self) -> str:
        return f"{self.default_output_name}-steps={self.schedule.steps}-without={self.without}-seed{self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.schedule)

    @property
    def schedule(self) -> Schedule:
        schedule = GENERAL_SCHEDULES[self.budget]
        return replace(schedule, steps=self.steps or schedule.steps)


@dataclass(frozen=True, kw_only=True)
class FineTuningExperiment(Experiment):
    """The options of `fine_tune`, which writes the run, and keeps one that is finished."""

    notebook = "birds/09_finetune"
    study = "birds"

    initial_run: str = ""
    ignore: str = ""
    annotation_dir: str = ""
    syllable_types: bool = True
    speed_factor: float = 0.0
    seed: int = 0

    def list_rules(self) -> dict[str, Rule]:
        names = ["simulated", *FINE_TUNING_SPLITS]
        directory_options = dict.fromkeys(["ignore", "annotation_dir"], [""] if self.dataset in names else str)
        return {
            "dataset": list_dataset_choices(names, self.dataset),
            "budget": FINE_TUNING_SCHEDULES,
            **directory_options,
        }

    @property
    def name(self) -> str:
        return get_dataset_name(self.dataset)

    @property
    def default_output_name(self) -> str:
        return f"{self.name}-finetuned"

    def list_runs(self) -> list[Experiment]:
        return []


EXPERIMENTS: list[type[Experiment]] = [
    PaperExperiment,
    BalancingExperiment,
    DetectorExperiment,
    GeneralExperiment,
    FineTuningExperiment,
]
# The parameters that run names and row labels show where they differ from these defaults.
OPTIONS = {
    field.name: field.default
    for field in (*fields(PaperExperiment), *fields(DetectorExperiment))
    if not hasattr(TableExperiment, field.name) and field.name not in ("methods", "method", "pretrained")
}

MAP_GRID = {"budget": "standard", "seed": [*range(8)], "vocal_percent": [2, 4, 8, 16], "wing_flaps": [True, False]}
# Each seed trains in both folds, so four seeds give as many encoders as a simulated cell has.
CONSTRUCTED_GRID = MAP_GRID | {"dataset": "finch-pairs-constructed", "seed": [*range(4)], "vocal_percent": 2}
RARE_CALL_CELL = {"budget": "standard", "vocal_percent": 2, "encoder_steps": 600}
DETECTOR_GRID = RARE_CALL_CELL | {"methods": "DCRNN DCCA b-DCCA fb-DCCA DCCA-top5 teacher-labels", "seed": [*range(8)]}
# Each is compared with b-DCCA in `DETECTOR_GRID`.
FREE_CHOICE_GRIDS = [
    RARE_CALL_CELL | {"methods": "b-DCCA", "seed": [*range(5)]} | choices
    for choices in ({"methods": "untrained end-to-end"}, {"bins": [3, 30]}, {"mapping": ["sqrt", "square", "softplus"]})
]
# An encoder makes five passes over the audio, as in the release. The DCRNN's steps double from one size to the next.
UNLABELLED_AUDIO_GRIDS = [
    {"budget": "standard", "unlabelled_minutes": minutes, "seed": [0, 1, 2]} | training
    for minutes, detector_steps in {8: 300, 30: 600, 120: 1200, 480: 2400}.items()
    for training in (
        {"methods": "DCCA b-DCCA fb-DCCA", "encoder_steps": 5 * minutes * 15 // 8},  # 15 clips a minute, 8 a batch
        {"methods": "DCRNN teacher-labels", "detector_steps": detector_steps},
    )
]
SCARCE_LABEL_GRID = {
    "dataset": "finch-pairs",
    "budget": "standard",
    "condition": "noisy",
    "seed": [0, 1, 2],
    "labelled_percent": [10, 25, 50],
}
TABLE1_GRID = {"dataset": "finch-pairs", "budget": "standard", "condition": [*CONDITIONS], "seed": [0, 1, 2]}
EARMARK_GRIDS: list[dict] = [
    TABLE1_GRID | {"pretrained": [True, False]},
    TABLE1_GRID | {"method": ["earmark-no-labels", "earmark-mic-only"]},
    TABLE1_GRID | {"method": "earmark-zero-shot", "seed": 0},
]
SPLIT_GRID = {
    "dataset": "finch-pairs",
    "condition": "noisy",
    "methods": "DCRNN",
    "split": [*SPLITS],
    "seed": [0, 1, 2],
}
LONG_DCRNN_GRID = TABLE1_GRID | {"methods": "DCRNN", "detector_steps": 1650, "seed": 0}

# For each name, the notebook and the grids that it runs.
NAMED_GRIDS: dict[str, tuple[str, list[dict]]] = {
    "balancing": ("batch/balancing_cell", [MAP_GRID]),
    "balancing-constructed": ("batch/balancing_cell", [CONSTRUCTED_GRID]),
    "balancing-detector": ("birds/03_dcca_vs_bdcca", [DETECTOR_GRID]),
    "free-choices": ("birds/03_dcca_vs_bdcca", FREE_CHOICE_GRIDS),
    "unlabelled-audio": ("birds/03_dcca_vs_bdcca", UNLABELLED_AUDIO_GRIDS),
    "paper-rows": ("birds/03_dcca_vs_bdcca", [TABLE1_GRID]),
    "scarce-labels": ("birds/03_dcca_vs_bdcca", [SCARCE_LABEL_GRID]),
    "earmark-rows": ("birds/07_beyond", EARMARK_GRIDS),
    "earmark-scarce-labels": ("birds/07_beyond", [SCARCE_LABEL_GRID]),
    "equal-examples": ("birds/03_dcca_vs_bdcca", [LONG_DCRNN_GRID]),
    "splits": ("birds/03_dcca_vs_bdcca", [SPLIT_GRID]),
}
