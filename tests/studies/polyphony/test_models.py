import importlib
import sys
import types
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from earmark.datasets import DataUnavailableError
from earmark.polyphony.models import VGG, create_efficientnet
from earmark.training import count_parameters
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.experiments import BUDGETS
from earmark_studies.polyphony.networks import pann
from earmark_studies.polyphony.networks.classifiers import build_efficientnet
from earmark_studies.polyphony.networks.inputs import Embedder
from earmark_studies.polyphony.results import load_results
from notebook_runner import read_file_contents, run_in_process


@pytest.mark.slow
def test_the_networks_have_the_papers_sizes():
    assert count_parameters(VGG(6)) == 216_134
    assert count_parameters(pann.build_head(6)) == 66_438
    assert count_parameters(build_efficientnet(26, imagenet=False)) == pytest.approx(4.1e6, rel=0.02)


@pytest.fixture(scope="module")
def reference_model():
    """panns-inference's CNN14, with random weights and the published checkpoint's 512 dimensions."""
    # Importing the package itself would download a file, so its models are imported on their own.
    package = types.ModuleType("panns_models")
    package.__path__ = find_spec("panns_inference").submodule_search_locations
    sys.modules["panns_models"] = package
    torch.manual_seed(0)
    model = importlib.import_module("panns_models.models").Cnn14(32_000, 1024, 320, 64, 50, 14_000, 527)
    model.fc1, model.fc_audioset = torch.nn.Linear(2048, 512), torch.nn.Linear(512, 527)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.3, 1)
            layer.bias.data.normal_(0, 0.1)
    return model.eval()


@pytest.fixture(scope="module")
def checkpoint(reference_model, tmp_path_factory):
    """A checkpoint in the format of 2020, with the NumPy state of PANN's sampler."""
    path = tmp_path_factory.mktemp("pann") / "cnn14.pth"
    contents = {"iteration": 1, "model": reference_model.state_dict(), "sampler": {"indexes_per_class": [np.arange(3)]}}
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    yield path
    path.unlink()


@pytest.mark.slow
def test_the_port_agrees_with_panns_inference(reference_model, checkpoint):
    audio = 0.1 * torch.randn(2, 32_000, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = reference_model(audio)["embedding"]
    network = pann.load_embedder(checkpoint).network
    assert expected.std() > 0.1
    assert count_parameters(network) == 0
    torch.testing.assert_close(network(audio), expected, atol=1e-4, rtol=0)


def test_embeddings_are_computed_once_for_each_checksum(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path))
    mixtures = mixing.draw_split(load_stems("simulated"), "test", per_polyphony=1)[:2]

    def embed(network, checksum):
        return Embedder(network, 8000, checksum).embed_mixtures(mixtures, torch.device("cpu"))

    first = embed(torch.nn.Identity(), "a")
    assert first.shape == (2, 40_000)
    assert torch.equal(embed(torch.nn.ReLU(), "a"), first)
    assert torch.equal(embed(torch.nn.ReLU(), "b"), first.relu())


@pytest.mark.slow
def test_missing_and_mismatched_checkpoints_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))
    with pytest.raises(DataUnavailableError, match="pann_weights"):
        pann.find_checkpoint("")
    torch.save({"model": {}}, tmp_path / "other.pth")
    with pytest.raises(ValueError, match="layout"):
        pann.load_embedder(tmp_path / "other.pth")


@pytest.mark.slow
def test_the_pann_row_needs_a_checkpoint_and_survives_its_loss(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))
    monkeypatch.setitem(BUDGETS, "quick", replace(BUDGETS["quick"], train=1, validation=1, test=1, steps=2))
    # CNN14 needs 32 frames. A tenth of its sample rate gives 51, at a tenth of the cost.
    load_embedder = pann.load_embedder
    monkeypatch.setattr(pann, "load_embedder", lambda path: replace(load_embedder(path), sample_rate=3200))
    train = partial(run_in_process, "polyphony/02_train", output_dir=tmp_path)

    train(methods="VGG PANN")
    results = load_results(tmp_path)
    assert results.format_table1().loc["PANN", ("ours", "map")] == "not run"
    assert "pann_weights download" in results.list_missing_runs().command["PANN"]
    vgg_description = tmp_path / "simulated-quick-VGG-seed0/run.json"
    modification_time = vgg_description.stat().st_mtime_ns

    train(methods="VGG PANN", pann_weights=checkpoint)
    network = load_results(tmp_path).get_first_run("PANN").tables["network"].iloc[0]
    assert "SHA-256" in network.start and network.parameters == 66_438
    assert vgg_description.stat().st_mtime_ns == modification_time

    (tmp_path / "simulated-quick-PANN-seed0/notes.txt").write_text("the user's notes")
    expected = read_file_contents(tmp_path)
    train(methods="PANN", overwrite=True)
    assert read_file_contents(tmp_path) == expected


@pytest.mark.slow
def test_padding_small_maps_ahead_keeps_the_output_of_efficientnet():
    torch.manual_seed(0)
    model = build_efficientnet(6, imagenet=False)
    reference = create_efficientnet(6)
    reference.load_state_dict(model.state_dict())
    for x in (torch.rand(2, 1, 42, 83), torch.rand(2, 1, 128, 64)):
        torch.testing.assert_close(model(x), reference(x), atol=1e-4, rtol=0)
