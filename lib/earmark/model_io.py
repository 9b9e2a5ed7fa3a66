"""Reading and writing weights, as safetensors files.

Those that `detect` or `count` can load have one metadata key, ``earmark``, which holds JSON: the network's
``architecture`` and constructor ``arguments``, which it declares as attributes, its input ``features`` and its decision
``threshold``. A detector may add a ``peak_margin``, a ``speed_factor``, and the names of two files beside it: an
``encoder_file``, whose ``mic`` encoder embeds its features, and a ``types_file``.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from earmark.validation import check_choice

METADATA_KEY = "earmark"  # a single key: safetensors writes several in random order
SHIPPED_WEIGHTS = Path(__file__).with_name("weights")
WEIGHTS_SUFFIX = "-fold1.safetensors"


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


def save_weights(
    model: nn.Module, path: Path, features: str | Mapping[str, Any] | None = None, **settings: Any
) -> None:
    """Write a model's weights, with the metadata that lets `detect` or `count` rebuild it.

    `features` is a key of ``FEATURES`` in the study's ``loading`` module, or a mapping with that key under "name" and
    the feature function's keyword arguments. `settings` are the other keys of the metadata. It is omitted without
    `features`, and for a model that declares no ``architecture``.
    """
    # Not getattr: a subclass may compute something else, so it does not inherit the name.
    architecture = vars(model).get("architecture") or vars(type(model)).get("architecture")
    metadata = {}
    if architecture and features:
        metadata = {"architecture": architecture, "arguments": model.arguments, "threshold": None, **settings}
        metadata["features"] = {"name": features} if isinstance(features, str) else dict(features)
    write_weights(model.state_dict(), path, metadata)


def write_weights(weights: Mapping[str, Tensor], path: Path, metadata: Mapping[str, Any]) -> None:
    """Write tensors to a safetensors file, with `metadata` unless it is empty."""
    tensors = {key: value.cpu().contiguous() for key, value in weights.items()}
    header = {METADATA_KEY: json.dumps(metadata, sort_keys=True, default=float)} if metadata else None
    path.write_bytes(safetensors.torch.save(tensors, header))  # save_file would ignore the umask
