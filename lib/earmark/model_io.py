"""Reading weights, and finding run directories.

Weights are safetensors files. Those that `detect` or `count` can load have one metadata key, ``earmark``, which holds
JSON: the network's ``architecture`` and constructor ``arguments``, its input ``features``, its decision ``threshold``
and, for a detector on an embedding, the ``encoder_file``; optionally a ``peak_margin``.
A network declares the first two as attributes.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from earmark.validation import check_choice

FORMAT_VERSION = 1
METADATA_KEY = "earmark"  # a single key: safetensors writes several in random order
SHIPPED_WEIGHTS = Path(__file__).with_name("weights")


def read_description(run_directory: Path) -> dict[str, Any]:
    """Read a run's ``run.json``; raise ValueError if it is damaged or has another format version."""
    path = run_directory / "run.json"
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(description, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    version = description.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"{run_directory} has format version {version}; this earmark reads {FORMAT_VERSION}")
    return description


def find_runs(run_dir: str | Path, study: str) -> dict[Path, dict[str, Any]]:
    """Map the directory of each finished run of `study` in or under `run_dir` to its ``run.json``."""
    directories = sorted(path.parent for path in Path(run_dir).expanduser().rglob("run.json"))
    runs = {directory: read_description(directory) for directory in directories if ".partial-" not in directory.name}
    return {directory: run for directory, run in runs.items() if run["study"] == study}


def find_single_run(run_dir: str | Path, study: str) -> Path:
    """Return the directory of the only run of `study` in or under `run_dir`."""
    directories = list(find_runs(run_dir, study))
    if not directories:
        raise FileNotFoundError(f"No finished {study} run in or under {run_dir}")
    if len(directories) > 1:
        raise ValueError(f"{run_dir} holds several runs. Give one of: {', '.join(map(str, directories))}")
    return directories[0]


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors file."""
    with _open_weights(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)


def read_metadata(path: Path) -> dict[str, Any]:
    """Read a file's metadata; it is empty for a file without any."""
    with _open_weights(path) as file:
        return json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))


def load_weights[Model: nn.Module](model: Model, path: Path, prefix: str = "") -> Model:
    """Copy a file's weights whose keys begin with `prefix` into `model`, and return it in evaluation mode."""
    weights = {key.removeprefix(prefix): value for key, value in read_weights(path).items() if key.startswith(prefix)}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"{path} does not hold the weights of this {type(model).__name__}: {error}") from None
    return model.eval()


def load_model(path: Path, metadata: Mapping[str, Any], architectures: Mapping[str, Callable[..., Any]]) -> nn.Module:
    """Build the network that `metadata` names among `architectures`, with the weights in `path`."""
    check_choice(f"The architecture of {path}", metadata["architecture"], architectures)
    with preserve_rng_state():
        return load_weights(architectures[metadata["architecture"]](**metadata["arguments"]), path)


def bind_features(path: Path, metadata: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]]) -> Callable:
    """Return the feature function that `metadata` names among `functions`, with its stored keyword arguments."""
    arguments = dict(metadata["features"])
    name = arguments.pop("name")
    check_choice(f"The features of {path}", name, functions)
    return partial(functions[name], **arguments)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Build networks on the CPU without advancing any of torch's global random number generators."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        yield


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. The recorded runs come without weights: train one yourself")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
