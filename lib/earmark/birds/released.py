"""Kumar et al.'s released Keras models, read without TensorFlow.

They take ``(257, 375)`` spectrograms in dB below their own maximum. They are in the dataset ``bdcca-release``, which is
fetched on first use, as HDF5 files that need h5py.
"""

from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from earmark import datasets
from earmark.birds.features import BAND_COUNT, CLIP_FRAMES
from earmark.birds.models import DCRNN, Encoder
from earmark.model_io import preserve_rng_state
from earmark.validation import check_choice

__all__ = ["get_unavailable_reason", "predict"]

DATASET = "bdcca-release"
DETECTORS = {"mic": "CRNN_cls_mic_only_76.h5", "acc": "CRNN_cls_acc_only_92.h5", "bdcca": "CRNN_cls_dcca_83.h5"}
ENCODERS = {"dcca": "dcca_without_binning.h5", "bdcca": "dcca_with_binning.h5"}
VIEWS = ("mic", "acc")
KERAS_NORM_EPSILON = 1e-3


@torch.no_grad()
def predict(name: str, spectrograms: np.ndarray) -> np.ndarray:
    """Compute the probability that each frame is vocal, with a released detector.

    Parameters
    ----------
    name : {"mic", "acc", "bdcca"}
        The DCRNN, DCRNN*, or the b-DCCA microphone encoder followed by its DCRNN.
    spectrograms : ndarray, shape (clip_count, 257, 375)
        In dB below each clip's maximum.

    Returns
    -------
    ndarray, shape (clip_count, 375)

    Raises
    ------
    ValueError
        If `name` is unknown, or `spectrograms` has another shape or a value that is not finite.
    ModuleNotFoundError
        If h5py is not installed.
    DataUnavailableError
        If the models cannot be fetched.

    Examples
    --------
    >>> import numpy as np
    >>> if datasets.is_downloaded("bdcca-release") and not get_unavailable_reason():
    ...     probabilities = predict("mic", np.zeros((1, 257, 375)))
    """
    check_choice("name", name, DETECTORS)
    batches = split_batches(spectrograms)
    if name in ENCODERS:
        batches = [load_encoder(name, "mic")(batch) for batch in batches]
    return torch.cat([load_detector(name)(batch) for batch in batches]).sigmoid().numpy()


def get_unavailable_reason() -> str | None:
    """Return why the released models cannot be read in this environment, or None if they can.

    Examples
    --------
    >>> can_predict = get_unavailable_reason() is None
    """
    if find_spec("h5py") is None:
        return "The released models need h5py, which is not installed. If it has no build for this Python, use 3.14"
    return None


@cache
@preserve_rng_state()
def load_detector(name: str) -> DCRNN:
    """Build the library's DCRNN with a released detector's weights."""
    *block_layers, gru_layer, (dense_kernel, dense_bias) = _read_layers(DETECTORS[name])
    width = len(dense_kernel)
    model = DCRNN(bands=8 * len(gru_layer[0]) // width, width=width)
    _load_blocks(model.blocks, block_layers, nn.BatchNorm2d)
    gru_weights = {}
    for suffix, (kernel, recurrent_kernel, biases) in (("", gru_layer[:3]), ("_reverse", gru_layer[3:])):
        weights = {"weight_ih": kernel.T, "weight_hh": recurrent_kernel.T, "bias_ih": biases[0], "bias_hh": biases[1]}
        for key, weight in weights.items():
            update, reset, candidate = weight.chunk(3)  # Keras's order of gates
            gru_weights[f"{key}_l0{suffix}"] = torch.cat([reset, update, candidate])
    model.gru.load_state_dict(gru_weights)
    model.output.load_state_dict({"weight": dense_kernel.T, "bias": dense_bias})
    return model.eval()


@cache
@preserve_rng_state()
def load_encoder(name: str, view: str) -> Encoder:
    """Build the library's encoder with the released weights of one of `VIEWS`."""
    encoder = Encoder()
    layers = _read_layers(ENCODERS[name])[VIEWS.index(view) :: 2]  # the file alternates between the two views
    _load_blocks(encoder.blocks, layers, _FrameNorm)
    return encoder.eval()


class _FrameNorm(nn.BatchNorm2d):
    """The released encoders' batch norm, which has statistics for each frame instead of each channel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 3)).transpose(1, 3)


def _load_blocks(blocks: nn.Sequential, layers: list[list[Tensor]], norm_class: type[nn.Module]) -> None:
    """Copy Keras's alternating convolution and batch norm layers into `blocks`."""
    for index, block in enumerate(blocks):
        assert isinstance(block, nn.Sequential)
        kernel, bias = layers[2 * index]
        statistics = layers[2 * index + 1]
        # Keras has (bands, frames, in, out) or (frames, in, out); ours are those reversed, with one row for 1-D layers.
        weight = kernel.reshape(len(kernel), -1, *kernel.shape[-2:]).permute(3, 2, 1, 0)
        block[0].load_state_dict({"weight": weight, "bias": bias})
        block[1] = norm_class(len(statistics[0]), KERAS_NORM_EPSILON)
        keys = ("weight", "bias", "running_mean", "running_var")
        block[1].load_state_dict(block[1].state_dict() | dict(zip(keys, statistics, strict=True)))
        if index:  # the release has a second ReLU here
            block.insert(1, nn.ReLU())


def _read_layers(file_name: str) -> list[list[Tensor]]:
    """Read the weights of each layer that has any, in the model's order."""
    if reason := get_unavailable_reason():
        raise ModuleNotFoundError(reason, name="h5py")
    import h5py

    (path,) = (path for path in datasets.fetch(DATASET) if path.name == file_name)
    with h5py.File(path) as file:
        groups = [file["model_weights"][name] for name in file["model_weights"].attrs["layer_names"]]
        layers = [[torch.from_numpy(group[name][()]) for name in group.attrs["weight_names"]] for group in groups]
    return [layer for layer in layers if layer]


def split_batches(spectrograms: np.ndarray) -> list[Tensor]:
    """Validate `spectrograms` and split them into batches."""
    x = torch.from_numpy(np.array(spectrograms, np.float32))
    if x.shape[1:] != (BAND_COUNT, CLIP_FRAMES) or not len(x):
        raise ValueError(
            f"The released models take (clips, {BAND_COUNT}, {CLIP_FRAMES}) spectrograms, not {tuple(x.shape)}"
        )
    if not x.isfinite().all():
        raise ValueError("The spectrograms hold NaN or infinite values")
    return list(x.split(8))
