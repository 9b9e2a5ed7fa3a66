"""The parameters, sizes and run names of the counting study's training notebooks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from earmark.validation import check_choice
from earmark_studies.downloads import get_dataset_name
from earmark_studies.parameters import COMMON_RULES, check_parameters, list_dataset_choices
from earmark_studies.polyphony.data.catalog import DATASETS, UNSEEN_DATASET, get_dataset
from earmark_studies.polyphony.methods import METHODS, PAPER_NOTEBOOK
from earmark_studies.polyphony.networks import pann
from earmark_studies.runs import RunWriter

EARMARK_STEPS = {"quick": 60, "standard": 2500, "paper": 100_000}
EARMARK_BATCH = 24

IDEAS = ("audioset", "altering", "tagging", "ordinal")


@dataclass(frozen=True, kw_only=True)
class Budget:
    train: int  # mixtures for each polyphony, as are the next two
    validation: int
    test: int
    steps: int  # for each network and task
    batch: int
    checks: int  # validations during one training
    shrink: int  # spectrograms are average-pooled by this factor
    yolo_steps: int
    yolo_width: float  # as a fraction of YOLOv7's channels
    yolo_image: tuple[int, int]  # height, width
    yolo_batch: int = 8


BUDGETS = {
    "quick": Budget(
        train=150,
        validation=8,
        test=20,
        steps=50,
        batch=16,
        checks=1,
        shrink=3,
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
        checks=4,
        shrink=1,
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
        checks=200,
        shrink=1,
        yolo_steps=250_000,
        yolo_width=1,
        yolo_image=(640, 640),
    ),
}


def plan_paper_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `02_train`, and return a writer for each name in `split_methods(methods)`."""
    evaluation_datasets = [name for name in DATASETS if name != UNSEEN_DATASET]
    parameters = check_parameters(
        namespace,
        dataset=list_dataset_choices(evaluation_datasets, namespace["dataset"]),
        budget=BUDGETS,
        **COMMON_RULES,
        methods=str,
        pann_weights=str,
        coco_weights=str,
        schedule=("budget", "earmark"),
    )
    methods = split_methods(parameters["methods"])
    for method in methods or [""]:
        check_choice("methods", method, [name for name, row in METHODS.items() if row.notebook == PAPER_NOTEBOOK])
    if parameters["pann_weights"] not in ("", "download"):
        pann.find_checkpoint(parameters["pann_weights"])
    stored = {key: parameters[key] for key in ("dataset", "budget", "seed", "output_dir", "overwrite")}
    variant = ""
    if parameters["schedule"] != "budget":
        stored["schedule"] = parameters["schedule"]
        variant = f"-schedule={parameters['schedule']}"
    sizes = get_sizes(parameters["budget"], parameters["schedule"])
    return [_create_writer(stored | {"method": method}, sizes, variant) for method in methods]


def plan_counter_runs(namespace: Mapping[str, Any]) -> list[RunWriter]:
    """Validate the parameters of `08_beyond`, and return its one writer."""
    parameters = check_parameters(
        namespace,
        dataset=list_dataset_choices(DATASETS, namespace["dataset"]),
        budget=BUDGETS,
        **COMMON_RULES,
        without=["nothing", *IDEAS],
        percent=range(1, 1001),
    )
    without = parameters["without"]
    percent = parameters["percent"]
    is_default = without == "nothing" and percent == 100
    variant = "" if is_default else f"-without={without}-percent={percent}"
    step_count = count_counter_steps(parameters["budget"], percent)
    return [
        _create_writer(parameters | {"method": "earmark"}, BUDGETS[parameters["budget"]], variant, steps=step_count)
    ]


def split_methods(methods: str) -> list[str]:
    """Return the distinct names in a list separated by spaces or commas."""
    return list(dict.fromkeys(methods.replace(",", " ").split()))


def get_sizes(budget: str, schedule: str) -> Budget:
    """Return a budget's sizes; with `schedule` "earmark", every network gets that counter's steps and batch size."""
    if schedule == "budget":
        return BUDGETS[budget]
    steps = EARMARK_STEPS[budget]
    return replace(BUDGETS[budget], steps=steps, batch=EARMARK_BATCH, yolo_steps=steps, yolo_batch=EARMARK_BATCH)


def count_counter_steps(budget: str, percent: int) -> int:
    """Return `percent` of the `earmark` counter's training steps at a budget, and at least one."""
    return max(1, EARMARK_STEPS[budget] * percent // 100)


def _create_writer(parameters: Mapping[str, Any], sizes: Budget, variant: str, **extra_settings: int) -> RunWriter:
    method = parameters["method"]
    budget = parameters["budget"]
    name = f"{get_dataset_name(parameters['dataset'])}-{budget}-{method}{variant}-seed{parameters['seed']}"
    settings = {key: getattr(sizes, key) for key in METHODS[method].settings_keys}
    return RunWriter(
        "polyphony", name, parameters, settings | extra_settings, source=get_dataset(parameters["dataset"])
    )
