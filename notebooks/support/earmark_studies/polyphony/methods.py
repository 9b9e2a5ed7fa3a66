"""The counting methods, in the order of Table 1. A new method is a row here and a training cell in its notebook."""

from dataclasses import dataclass
from functools import partial

from matplotlib.typing import ColorType

from earmark_studies.methods import assign_colours, sort_labels

PAPER_NOTEBOOK = "02_train"
CLASSIFIER_SETTINGS = ("train", "validation", "test", "steps", "batch", "validation_count", "pool_factor")
YOLO_SETTINGS = (
    "train",
    "validation",
    "test",
    "validation_count",
    "yolo_steps",
    "yolo_width",
    "yolo_image",
    "yolo_batch",
)


@dataclass(frozen=True)
class Method:
    """How a method is trained, stored and drawn."""

    colour: ColorType
    notebook: str = PAPER_NOTEBOOK  # that trains it
    settings_keys: tuple[str, ...] = CLASSIFIER_SETTINGS  # the fields of `Budget` that affect its result
    published: tuple[float, ...] = ()  # tagging mAP, implicit accuracy and any explicit accuracy on USM
    papermill_options: str = ""  # what its training command needs besides the dataset and the budget


METHODS = {
    "VGG": Method("#0173b2", published=(0.38, 0.10, 0.36)),
    "PANN": Method("#cc78bc", published=(0.41, 0.16, 0.31), papermill_options="-p pann_weights download"),
    "YAMNet": Method("#56b4e9"),
    "EffNet": Method("#de8f05", published=(0.35, 0.17, 0.36)),
    "EffNetIN": Method("#029e73", published=(0.44, 0.19, 0.41)),
    "YoloTF": Method("#d55e00", settings_keys=YOLO_SETTINGS, published=(0.29, 0.30)),
    "YoloT": Method("#ca9161", settings_keys=YOLO_SETTINGS, published=(0.23, 0.15)),
    "earmark": Method("#1a1a1a", notebook="08_beyond", settings_keys=("test",)),
}
sort_methods = partial(sort_labels, METHODS)
get_palette = partial(assign_colours, METHODS)
