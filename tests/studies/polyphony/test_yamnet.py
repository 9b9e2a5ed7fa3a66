import numpy as np
import pytest
import soxr
import torch

from earmark import datasets
from earmark.polyphony.features import SAMPLE_RATE, compute_yamnet_input
from earmark.polyphony.loading import load_counter
from earmark.polyphony.models import YAMNetCounter
from earmark.training import count_parameters
from earmark_studies.polyphony.data.simulator import SOUNDS, simulate_stem
from earmark_studies.polyphony.networks import yamnet

PATCH_SAMPLES = 15_600


@pytest.fixture(scope="module")
def network():
    return yamnet.load_embedder().network


@pytest.mark.needs("yamnet")
def test_class_scores_agree_with_the_tflite_interpreter(network):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(str(datasets.fetch("yamnet")[0]))
    interpreter.allocate_tensors()
    for label in SOUNDS:
        audio = soxr.resample(simulate_stem(label, 0), SAMPLE_RATE, yamnet.SAMPLE_RATE)[:PATCH_SAMPLES]
        audio = (0.3 * audio / np.abs(audio).max()).astype(np.float32)
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], audio)
        interpreter.invoke()
        (expected,) = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        scores = (
            network.yamnet.classifier(network.embed_patches(torch.from_numpy(audio)[None])).sigmoid().flatten().numpy()
        )
        # The interpreter also rounds every activation to int8.
        assert np.abs(scores - expected).max() < 0.06
        assert np.corrcoef(scores, expected)[0, 1] > 0.98


def test_the_counters_input_is_that_of_yamnet_without_resampling(network):
    audio = np.random.default_rng(0).normal(size=SAMPLE_RATE) * np.hanning(SAMPLE_RATE)
    audio = torch.from_numpy(audio / np.abs(audio).max()).float()
    # At this rate, YAMNet's hop of 160 samples equals the counter's 220.
    resampled = torch.from_numpy(soxr.resample(audio.numpy(), 220, 160))
    frames = resampled.unfold(0, yamnet.WINDOW_SIZE, yamnet.HOP) * torch.hann_window(yamnet.WINDOW_SIZE)
    expected = network.yamnet.mel_filters(torch.fft.rfft(frames, yamnet.FFT_SIZE).abs()).log()
    differences = compute_yamnet_input(audio[None])[0, 0].flip(1) - expected
    assert differences.mean().abs() < 0.02
    assert differences.std() < 0.1


def test_the_counter_starts_from_yamnets_first_layers(network):
    counter = YAMNetCounter(["a"])
    for part in ("front", "back"):
        counter.load_state_dict(network.yamnet.get_counter_weights(part), strict=False)
    # With 16 n + 1 frames, the padding at each stride is symmetric, so reversing the time commutes with the layers.
    log_mel = torch.randn(1, 1, 97, 64, generator=torch.Generator().manual_seed(0))
    expected = network.yamnet.layers[:15](log_mel.flip(2)).flip(2)
    torch.testing.assert_close(counter.back(counter.front(log_mel)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("weights", ["esc50", "esc10"])
def test_the_names_come_from_the_whole_of_yamnet(network, weights):
    counter = load_counter(weights=weights)
    audio = np.stack([np.resize(simulate_stem(label, 0), 5 * SAMPLE_RATE) for label in ("siren", "knock", "surf")])
    audio = (audio / np.abs(audio).max(axis=1, keepdims=True)).astype(np.float32)
    front_maps = counter.model.compute_front_maps(compute_yamnet_input(torch.from_numpy(audio)))
    scores = counter.yamnet.classify_front_maps(front_maps).sigmoid().mean(dim=1).detach()
    resampled = torch.from_numpy(soxr.resample(audio.T, SAMPLE_RATE, yamnet.SAMPLE_RATE).T)
    expected = network.yamnet.classifier(network.embed_patches(resampled)).sigmoid().mean(dim=1)
    # The shared layers see past the edges of a patch, where YAMNet alone sees padding.
    assert np.corrcoef(scores.ravel(), expected.ravel())[0, 1] > 0.9
    assert all(
        value.equal(counter.model.state_dict()[key])
        for key, value in network.yamnet.get_counter_weights("front").items()
    )


def test_the_network_is_frozen_and_covers_five_seconds(network):
    audio = torch.zeros(2, 5 * yamnet.SAMPLE_RATE)
    audio[1, -800] = 1
    silence, late_click = network(audio)
    assert count_parameters(network) == 0
    assert silence.shape == (yamnet.EMBEDDING_SIZE,)
    assert (silence - late_click).abs().max() > 0.1
