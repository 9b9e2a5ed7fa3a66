"""Names, weight layouts and outputs that programs written for earmark 0.1.0 rely on.

`compatibility.json` holds the outputs of that version on the audio and the runs that this module generates.
"""

import hashlib
import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from torch import nn

from earmark.birds import detect
from earmark.birds.legacy import DilatedDetector
from earmark.birds.models import DCRNN, Encoder
from earmark.polyphony import count
from earmark.polyphony.legacy import ResNetCounter
from earmark.polyphony.models import VGG, create_efficientnet

EXPECTED = json.loads(Path(__file__).with_name("compatibility.json").read_text())
BUILDERS = {
    "DCRNN": DCRNN,
    "DCCA": lambda: DCRNN(50),
    "b-DCCA": lambda: DCRNN(50),
    "encoders": lambda: nn.ModuleDict({"mic": Encoder(), "acc": Encoder()}),
    "detector": DilatedDetector,
    "counter": lambda: ResNetCounter(5),
    "VGG": lambda: VGG(6),
    "EffNet": lambda: create_efficientnet(6),
}


def write_audio(path):
    """Write 5 s of noise with harmonic chirps of rising amplitude."""
    audio = np.random.default_rng(0).normal(0, 0.003, 120_000)
    time_s = np.arange(3600) / 24_000
    chirp = np.hanning(3600) * sum(np.sin(2 * np.pi * k * (600 + 500 * time_s) * time_s) for k in range(1, 9))
    for index in range(1, 7):
        audio[17_000 * index :][:3600] += 0.01 * index * chirp
    soundfile.write(path, audio, 24_000, "FLOAT")
    return path


def write_random_weights(name, path):
    """Write weights without metadata. NumPy draws them, so they do not depend on torch's initialization."""
    rng = np.random.default_rng(list(name.encode()))
    weights = {}
    for key, value in sorted(BUILDERS[name]().state_dict().items()):
        if value.ndim > 1:
            value = torch.tensor(rng.normal(0, value[0].numel() ** -0.5, value.shape), dtype=torch.float32)
        elif value.ndim == 1:
            mean = 1 if key.endswith(("weight", "running_var")) else 0
            value = torch.tensor(rng.normal(mean, 0.1, value.shape), dtype=torch.float32)
        weights[key] = value
    safetensors.torch.save_file(weights, path)


def write_description(directory, study, method):
    description = {"format_version": 1, "study": study, "parameters": {"method": method}, "settings": {"shrink": 3}}
    (directory / "run.json").write_text(json.dumps(description))


def write_bird_run(directory, method, threshold):
    write_description(directory, "birds", method)
    (directory / "counts.csv").write_text(
        f"method,fold,threshold,chosen\n{method},1,0.01,0\n{method},1,{threshold},1\n"
    )
    write_random_weights("detector" if method == "earmark" else method, directory / f"{method}-fold1.safetensors")
    if "DCCA" in method:
        write_random_weights("encoders", directory / f"{method}-encoders-fold1.safetensors")
    return directory


def write_polyphony_run(directory, method):
    write_description(directory, "polyphony", method)
    write_random_weights("counter" if method == "earmark" else method, directory / "explicit.safetensors")
    return directory


def hash_layout(weights):
    layout = sorted((key, list(value.shape)) for key, value in weights.items())
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()


def assert_table_matches(table, expected):
    assert list(table.columns) == list(expected)
    for column, values in expected.items():
        np.testing.assert_allclose(table[column], values, atol=1e-3, rtol=0, err_msg=column)


@pytest.fixture(scope="module")
def audio_path(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("audio") / "chirps.wav")


@pytest.mark.parametrize("method", ["earmark", "DCRNN", "DCCA", "b-DCCA"])
def test_detector_without_metadata_gives_the_stored_events(audio_path, tmp_path, method):
    run = write_bird_run(tmp_path, method, EXPECTED["thresholds"][method])
    assert_table_matches(detect(audio_path, run=run).drop(columns="level_db"), EXPECTED["detect"][method])


@pytest.mark.parametrize("method", ["earmark", "VGG", pytest.param("EffNet", marks=pytest.mark.slow)])
def test_counter_without_metadata_gives_the_stored_counts(audio_path, tmp_path, method):
    table = count(audio_path, run=write_polyphony_run(tmp_path, method))
    assert table.classes.tolist() == [[]]
    assert_table_matches(table.drop(columns=["expected_polyphony", "classes", "level_db"]), EXPECTED["count"][method])


@pytest.mark.parametrize("name", ["DCRNN", "encoders", "detector", "counter", "VGG"])
def test_state_dict_keys_and_shapes_are_unchanged(name):
    assert hash_layout(BUILDERS[name]().state_dict()) == EXPECTED["layouts"][name]


@pytest.mark.parametrize("name", EXPECTED["signatures"])
def test_public_function_keeps_its_parameters(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    expected = EXPECTED["signatures"][name]
    for index, (parameter_name, is_positional, default) in enumerate(expected):
        parameter = parameters[parameter_name]
        if is_positional:
            assert list(parameters)[index] == parameter_name
            assert parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if default is not None:
            assert repr(parameter.default) == default
    added = set(parameters) - {parameter_name for parameter_name, _, _ in expected}
    assert all(parameters[parameter_name].default is not inspect.Parameter.empty for parameter_name in added)
