"""`make weights`: train the weights that come with the project, and store them in half precision."""

import sys
import zipfile
from pathlib import Path
from typing import Any

import tflite
import torch
from torch import Tensor

from earmark.datasets import fetch, get_credit, get_url
from earmark.model_io import SHIPPED_WEIGHTS, read_metadata, read_weights, write_weights
from earmark.polyphony.loading import YAMNET_PATH, load_yamnet
from earmark.runs import read_description
from earmark_studies.birds.experiments import PRETRAINED_WEIGHTS
from earmark_studies.jobs import Job, execute_notebook, find_pending_jobs, get_notebook_path

TFLITE_DTYPES = {tflite.TensorType.FLOAT32: "<f4", tflite.TensorType.INT32: "<i4", tflite.TensorType.INT8: "i1"}
# The permutation from each kind of TFLite kernel to PyTorch's.
TFLITE_AXES = {"FULLY_CONNECTED": (0, 1), "CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}


def train_network(notebook: str, file_name: str, **parameters: Any) -> Path:
    """Run a training notebook at the standard budget unless its run is finished, and return its weights file."""
    job = Job(notebook, parameters | {"budget": "standard"}, Path(sys.argv[1]))
    if find_pending_jobs([job]):
        report_path = job.output_dir / f"{parameters['dataset']}.ipynb"
        execute_notebook(get_notebook_path(notebook), report_path, job.notebook_parameters, sys.stderr)
    return job.output_dir / job.create_experiment().run_name / f"{file_name}.safetensors"


def export_weights(source: Path, destination: Path, weights: dict[str, Tensor] | None = None) -> None:
    """Copy a run's weights, or `weights` in their place, in half precision and with their data and commit."""
    run = read_description(source.parent)
    metadata = read_metadata(source) | {"training": {key: run[key] for key in ("parameters", "checksums", "commit")}}
    weights = weights or read_weights(source)
    halved = {key: value.half() if value.is_floating_point() else value for key, value in weights.items()}
    write_weights(halved, destination, metadata)


def export_counter(source: Path, name: str, calibration_source: Path) -> None:
    """Ship a counter in half precision, with another run's calibration and without the layers that YAMNet holds."""
    weights = read_weights(source) | {"calibration": read_weights(calibration_source)["calibration"]}
    for key, value in load_yamnet().get_counter_weights("front").items():
        if not weights.pop(key).equal(value):
            raise ValueError(f"{key} of {source} differs from YAMNet's")
    export_weights(source, SHIPPED_WEIGHTS / f"counter-{name}.safetensors", weights)


def convert_yamnet() -> None:
    """Copy YAMNet's TFLite constants, unrounded, into the layout of `earmark.polyphony.models.YAMNet`."""
    (path,) = fetch("yamnet")
    model = tflite.Model.GetRootAs(path.read_bytes())
    graph = model.Subgraphs(0)
    layer_names = iter(["mel_filters", *(f"layers.{index}.0" for index in range(27)), "classifier"])
    weights = {}
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        kind = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        if kind in TFLITE_AXES:
            name = next(layer_names)
            weight, weight_scale = (x.permute(TFLITE_AXES[kind]) for x in read_constant(model, operator.Inputs(1)))
            weights[f"{name}.weight"] = weight.flip(2, 3) if weight.ndim == 4 else weight
            if weight.dtype == torch.int8:
                weights[f"{name}.weight_scale"] = weight_scale
            weights[f"{name}.bias"] = torch.mul(*read_constant(model, operator.Inputs(2)))
    classes = zipfile.Path(path, "yamnet_label_list.txt").read_text().splitlines()
    source = {"credit": get_credit("yamnet"), "url": get_url("yamnet", path.name)}
    write_weights(weights, YAMNET_PATH, {"classes": classes, "source": source})


def read_constant(model: Any, index: int) -> tuple[Tensor, Tensor]:
    """Read a TFLite tensor and its scale. Quantization is symmetric, with one scale or one for each output channel."""
    tensor = model.Subgraphs(0).Tensors(index)
    values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(TFLITE_DTYPES[tensor.Type()])
    scale_shape = [1] * tensor.ShapeLength()
    scale_shape[tensor.Quantization().QuantizedDimension()] = -1
    scale = [1.0] if tensor.Type() == tflite.TensorType.FLOAT32 else tensor.Quantization().ScaleAsNumpy()
    return torch.tensor(values.reshape(tensor.ShapeAsNumpy())), torch.tensor(scale).reshape(scale_shape)


if __name__ == "__main__":
    DETECTOR = ("batch/train_detector", "earmark-fold1")
    export_weights(train_network(*DETECTOR, dataset="everything"), SHIPPED_WEIGHTS / "detector.safetensors")
    export_weights(train_network(*DETECTOR, dataset="pretraining"), PRETRAINED_WEIGHTS)

    convert_yamnet()
    COUNTER = ("polyphony/08_beyond", "explicit")
    esc10_path = train_network(*COUNTER, dataset="esc10-field")
    export_counter(esc10_path, "esc10", esc10_path)
    # Users' sounds are mostly of other classes, so the calibration is that for unseen ones.
    unseen_path = train_network(*COUNTER, dataset="esc50-unseen-field")
    export_counter(train_network(*COUNTER, dataset="esc50-field"), "esc50", unseen_path)
