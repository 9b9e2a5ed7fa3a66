import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import soundfile
import torch
from torch import nn

from earmark import model_io
from earmark.birds import detect
from earmark.birds import loading as bird_classifiers
from earmark.birds.features import compute_spectrogram
from earmark.birds.models import DCRNN, Encoder, compute_embedding
from earmark.model_io import save_weights, write_weights
from earmark.polyphony import count
from earmark.polyphony import loading as polyphony_classifiers
from earmark.polyphony.features import SAMPLES, compute_log_mel
from earmark.polyphony.models import VGG

NOISE = np.random.default_rng(0).normal(0, 0.01, 24_064).astype(np.float32)


def create_run(directory, study, method="student"):
    directory.mkdir(exist_ok=True)
    description = {"format_version": 1, "study": study, "parameters": {"method": method}}
    (directory / "run.json").write_text(json.dumps(description))
    return directory


@pytest.fixture
def audio_path(tmp_path):
    soundfile.write(tmp_path / "noise.wav", NOISE, 24_000)
    return tmp_path / "noise.wav"


def test_metadata_is_one_key_of_sorted_json(tmp_path):
    path = tmp_path / "model.safetensors"
    save_weights(DCRNN(50, width=4), path, features="spectrogram", threshold=np.float32(0.5), encoder_file="e")
    expected = {
        "architecture": "dcrnn",
        "arguments": {"bands": 50, "dropout": 0.0, "width": 4},
        "encoder_file": "e",
        "features": {"name": "spectrogram"},
        "threshold": 0.5,
    }
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"earmark": json.dumps(expected)}


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 2), type("Subclass", (DCRNN,), {})])
def test_unknown_architecture_is_saved_without_metadata(tmp_path, build):
    path = tmp_path / "model.safetensors"
    model = build()
    save_weights(model, path, features="spectrogram")
    assert model_io.read_metadata(path) == {}
    torch.testing.assert_close(model_io.load_weights(build(), path).state_dict(), model.state_dict())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_file_mode_follows_the_umask(tmp_path, umask, mode):
    previous_umask = os.umask(umask)
    try:
        save_weights(nn.Linear(2, 2), tmp_path / "model.safetensors")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == mode


def test_new_bird_method_loads_with_its_encoder_and_threshold(tmp_path):
    run = create_run(tmp_path, "birds")
    model = DCRNN(50, width=4, dropout=0.5).eval()
    pair = nn.ModuleDict({"mic": Encoder(), "acc": Encoder()}).eval()
    save_weights(pair, run / "pair.safetensors")
    metadata = {"features": "spectrogram", "threshold": 0.3, "encoder_file": "pair.safetensors"}
    save_weights(model, run / "student-fold1.safetensors", **metadata)
    classifier = bird_classifiers.load_classifier(run, "student")
    expected = model(compute_embedding(pair["mic"], compute_spectrogram(NOISE))[None])[0]
    torch.testing.assert_close(classifier.compute_logits(NOISE, slice(10, 50)), expected[10:50])
    assert classifier.threshold == 0.3
    with pytest.raises(ValueError, match="choices are: student"):
        bird_classifiers.load_classifier(run, "DCRNN")


def test_width_of_a_detector_without_metadata_is_honored(tmp_path):
    run = create_run(tmp_path, "birds")
    (run / "counts.csv").write_text("method,fold,threshold,chosen\nDCRNN,1,0.25,1\n")
    model = DCRNN(width=16).eval()
    save_weights(model, run / "DCRNN-fold1.safetensors")
    classifier = bird_classifiers.load_classifier(run)
    torch.testing.assert_close(
        classifier.compute_logits(NOISE, slice(None)), model(compute_spectrogram(NOISE)[None])[0]
    )
    assert classifier.threshold == 0.25


def test_new_counting_method_loads_with_its_features(tmp_path):
    run = create_run(tmp_path, "polyphony")
    model = VGG(6).eval()
    save_weights(model, run / "explicit.safetensors", features={"name": "log_mel", "shrink": 4})
    audio = torch.from_numpy(np.resize(NOISE, (1, SAMPLES)))
    expected = model(nn.functional.avg_pool2d(compute_log_mel(audio), 4)[:, None])
    torch.testing.assert_close(
        polyphony_classifiers.load_counter(run).predict_probabilities(audio), expected.softmax(dim=1)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "transformer"}, "architecture of .*student-fold1.*dcrnn"),
        ({"features": {"name": "mfcc"}}, "features of .*student-fold1.*spectrogram"),
        ({"arguments": {"width": 4}}, "student-fold1.* does not hold the weights"),
        ({"threshold": None}, "student-fold1.* threshold"),
    ],
)
def test_invalid_metadata_is_reported_with_the_path(tmp_path, change, message):
    path = create_run(tmp_path, "birds") / "student-fold1.safetensors"
    model = DCRNN()
    save_weights(model, path, features="spectrogram", threshold=0.5)
    write_weights(model.state_dict(), path, model_io.read_metadata(path) | change)
    with pytest.raises(ValueError, match=message):
        bird_classifiers.load_classifier(tmp_path)


def test_truncated_weights_are_reported_with_the_path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_weights(DCRNN(), path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        model_io.read_weights(path)


def test_detect_and_count_preserve_the_rng_state(tmp_path, audio_path):
    bird_run = create_run(tmp_path / "birds", "birds")
    save_weights(nn.ModuleDict({"mic": Encoder()}), bird_run / "pair.safetensors")
    metadata = {"features": "spectrogram", "threshold": 0.5, "encoder_file": "pair.safetensors"}
    save_weights(DCRNN(50), bird_run / "DCCA-fold1.safetensors", **metadata)
    polyphony_run = create_run(tmp_path / "polyphony", "polyphony")
    save_weights(VGG(6), polyphony_run / "explicit.safetensors", features={"name": "log_mel", "shrink": 4})
    bird_classifiers._load_shipped_classifier.cache_clear()
    polyphony_classifiers._load_shipped_counter.cache_clear()
    expected = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    for function, run in 2 * [(detect, None), (detect, bird_run), (count, None), (count, polyphony_run)]:
        function(audio_path, run=run)
        torch.testing.assert_close([torch.get_rng_state(), *torch.cuda.get_rng_state_all()], expected)


@pytest.mark.slow
def test_detect_and_count_import_no_optional_package(audio_path):
    program = (
        "import sys; from earmark import birds, polyphony; "
        "birds.detect(sys.argv[1]); polyphony.count(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, audio_path], text=True).split()
    unexpected = {"crowsetta", "h5py", "librosa", "matplotlib", "pooch", "sklearn", "soundfile", "timm"}
    assert not unexpected.intersection(modules)
