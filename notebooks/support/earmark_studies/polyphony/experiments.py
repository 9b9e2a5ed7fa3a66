"""The parameters, sizes and run names of the counting study's training notebooks."""

from dataclasses import dataclass, replace
from typing import Any, Self

from earmark.runs import get_dataset_name
from earmark.validation import check_choice
from earmark_studies.parameters import Experiment, Rule, list_dataset_choices
from earmark_studies.polyphony.data.catalog import COUNTER_ONLY_DATASETS, DATASETS, Dataset, MixedDataset, get_dataset
from earmark_studies.polyphony.methods import METHODS, PAPER_NOTEBOOK
from earmark_studies.polyphony.networks import pann

EARMARK_STEPS = {"quick": 40, "standard": 2500, "paper": 100_000}
EARMARK_BATCH = 24

STORED_KEYS = {"validation_count": "checks", "pool_factor": "shrink"}  # the names of these sizes in run.json
ABLATIONS = ("audioset", "altering", "tagging", "ordinal")


@dataclass(frozen=True, kw_only=True)
class Budget:
    train: int  # mixtures for each polyphony, as are the next two
    validation: int
    test: int
    steps: int  # for each network and task
    batch: int
    validation_count: int  # during one training
    pool_factor: int  # spectrograms are average-pooled by this factor
    yolo_steps: int
    yolo_width: float  # as a fraction of YOLOv7's channels
    yolo_image: tuple[int, int]  # height, width
    yolo_batch: int = 8


BUDGETS = {
    "quick": Budget(
        train=40,
        validation=8,
        test=20,
        steps=50,
        batch=8,
        validation_count=1,
        pool_factor=3,
        yolo_steps=50,
        yolo_width=0.125,
        yolo_image=(64, 128),
    ),
    "standard": Budget(
        train=3334,
        validation=50,
        test=200,
        steps=640,
        batch=16,
        validation_count=4,
        pool_factor=1,
        yolo_steps=2000,
        yolo_width=0.25,
        yolo_image=(128, 256),
    ),
    # 200 epochs of 20,000 mixtures, and 100 for YOLO
    "paper": Budget(
        train=3334,
        validation=334,
        test=200,
        steps=125_000,
        batch=32,
        validation_count=200,
        pool_factor=1,
        yolo_steps=250_000,
        yolo_width=1,
        yolo_image=(640, 640),
    ),
}


@dataclass(frozen=True, kw_only=True)
class CountingExperiment(Experiment):
    """What the counting notebooks have in common."""

    study = "polyphony"

    seed: int = 0

    @property
    def source(self) -> Dataset | MixedDataset | None:
        row = get_dataset(self.dataset)
        return row if self.dataset in DATASETS or row.archive else None

    def format_run_name(self, method: str, variant: str) -> str:
        return f"{get_dataset_name(self.dataset)}-{self.budget}-{method}{variant}-seed{self.seed}"


@dataclass(frozen=True, kw_only=True)
class PaperExperiment(CountingExperiment):
    """The paper's networks. Each of `methods` is a run of its own, whose experiment is in `list_runs`."""

    notebook = "polyphony/02_train"

    methods: str = "VGG PANN YAMNet EffNet EffNetIN YoloTF YoloT"
    pann_weights: str = ""
    coco_weights: str = "download"
    schedule: str = "budget"

    def __post_init__(self) -> None:
        super().__post_init__()
        for method in self.method_names or [""]:
            check_choice("methods", method, [name for name, row in METHODS.items() if row.notebook == PAPER_NOTEBOOK])
        if self.pann_weights not in ("", "download"):
            pann.find_checkpoint(self.pann_weights)

    def list_rules(self) -> dict[str, Rule]:
        names = [name for name in DATASETS if name not in COUNTER_ONLY_DATASETS]
        return {"dataset": list_dataset_choices(names, self.dataset), "schedule": ("budget", "earmark")}

    def list_runs(self) -> list[Self]:
        return [replace(self, methods=method) for method in self.method_names]

    @property
    def method_names(self) -> list[str]:
        return list(dict.fromkeys(self.methods.replace(",", " ").split()))

    @property
    def stored_parameters(self) -> dict[str, Any]:
        variant = {} if self.schedule == "budget" else {"schedule": self.schedule}
        return {"dataset": self.dataset, "budget": self.budget, "seed": self.seed, **variant, "method": self.methods}

    @property
    def run_name(self) -> str:
        return self.format_run_name(self.methods, "" if self.schedule == "budget" else f"-schedule={self.schedule}")

    @property
    def settings(self) -> dict[str, Any]:
        return {STORED_KEYS.get(key, key): getattr(self.sizes, key) for key in METHODS[self.methods].settings_keys}

    @property
    def sizes(self) -> Budget:
        """The budget's sizes; with `schedule` "earmark", every network gets that counter's steps and batch size."""
        sizes = BUDGETS[self.budget]
        if self.schedule == "budget":
            return sizes
        steps = EARMARK_STEPS[self.budget]
        return replace(sizes, steps=steps, batch=EARMARK_BATCH, yolo_steps=steps, yolo_batch=EARMARK_BATCH)


@dataclass(frozen=True, kw_only=True)
class CounterExperiment(CountingExperiment):
    """Our counter."""

    notebook = "polyphony/08_beyond"

    without: str = "nothing"
    percent: int = 100

    def list_rules(self) -> dict[str, Rule]:
        return {
            "dataset": list_dataset_choices(DATASETS, self.dataset),
            "without": ["nothing", *ABLATIONS],
            "percent": range(1, 1001),
        }

    @property
    def stored_parameters(self) -> dict[str, Any]:
        return super().stored_parameters | {"method": "earmark"}

    @property
    def run_name(self) -> str:
        is_default = self.without == "nothing" and self.percent == 100
        return self.format_run_name("earmark", "" if is_default else f"-without={self.without}-percent={self.percent}")

    @property
    def settings(self) -> dict[str, Any]:
        return {"test": BUDGETS[self.budget].test, "steps": max(1, EARMARK_STEPS[self.budget] * self.percent // 100)}


EXPERIMENTS: list[type[Experiment]] = [PaperExperiment, CounterExperiment]
