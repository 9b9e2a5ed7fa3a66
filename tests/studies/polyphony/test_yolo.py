import librosa
import numpy as np
import pytest
import torch
from scipy import signal
from sklearn.metrics import average_precision_score

from earmark.polyphony.features import SAMPLE_RATE, SAMPLES, compute_log_mel
from earmark.training import count_parameters, train_model
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.figures import convert_hz_to_height
from earmark_studies.polyphony.networks.yolo import LabelledBoxes, Yolo, estimate_boxes, estimate_mixture_boxes


def estimate_box_table(sound, onset_s):
    audio = np.zeros(SAMPLES)
    audio[int(onset_s * SAMPLE_RATE) :][: len(sound)] = sound
    boxes = estimate_boxes(audio).boxes
    return LabelledBoxes(["x"] * len(boxes), boxes).build_table()


@pytest.mark.slow
def test_heights_follow_the_mel_scale_of_librosa():
    heights = np.linspace(0, 1, 50)
    expected = librosa.mel_frequencies(50, fmax=SAMPLE_RATE / 2)
    table = LabelledBoxes(["x"] * 50, np.tile(heights[:, None], 4)).build_table()
    np.testing.assert_allclose(table.low_hz, expected)
    np.testing.assert_allclose(convert_hz_to_height(expected), heights)


def test_a_chirp_gets_its_box():
    t = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    (box,) = estimate_box_table(signal.chirp(t, 1000, 2, 3000) * signal.windows.tukey(len(t), 0.05), 1).itertuples()
    assert (box.onset_s, box.offset_s) == pytest.approx((1, 3), abs=0.06)
    assert (box.low_hz, box.high_hz) == pytest.approx((1000, 3000), rel=0.08)


def test_a_click_gets_a_narrow_box_over_all_frequencies():
    (box,) = estimate_box_table([1], 4).itertuples()
    assert 3.93 < box.onset_s < 4 < box.offset_s < 4.07
    assert box.low_hz < 50 and box.high_hz > 11_000


def test_silence_has_no_box_and_small_boxes_are_dropped():
    assert estimate_box_table([], 0).empty
    tone = np.sin(np.arange(SAMPLE_RATE)) * signal.windows.tukey(SAMPLE_RATE, 0.1)
    steps = estimate_boxes(np.r_[tone, np.zeros(2 * SAMPLE_RATE), tone[:4000] * np.hanning(4000), np.zeros(40_000)])
    assert len(steps.candidates) == 2 and steps.boxes[:, 0].tolist() == [0]


@pytest.fixture(scope="module")
def mixtures():
    stems = {stem.label: stem for stem in load_stems("simulated")["train"]}
    groups = [["knock"], ["whistle"], ["chime"], ["knock", "chime"]]
    return [
        mixing.Mixture(tuple(mixing.StemPlacement(stems[label], True, 0, 0.5) for label in group)) for group in groups
    ]


def test_yolot_keeps_the_times_and_spans_all_frequencies(mixtures):
    original = estimate_mixture_boxes(mixtures[3])
    spanning = original.span_all_frequencies()
    assert np.array_equal(original.boxes[:, [0, 2]], spanning.boxes[:, [0, 2]])
    assert (spanning.boxes[:, [1, 3]] == [0, 1]).all() and not np.array_equal(original.boxes, spanning.boxes)


@pytest.mark.slow
def test_the_detector_can_overfit_one_batch(mixtures):
    torch.manual_seed(0)
    classes = ["chime", "knock", "whistle"]
    spectrograms = compute_log_mel(mixing.render_mixtures(mixtures))
    boxes = list(map(estimate_mixture_boxes, mixtures))
    model = Yolo(classes, width=0.125, image_size=(64, 128))
    model.set_batch_norm_momentum(180)
    history = train_model(model, lambda: model.compute_loss(spectrograms, boxes), steps=180, learning_rate=5e-3)
    scores = model.predict_scores(spectrograms)
    active = mixing.encode_multi_hot(mixtures, classes)
    assert history.loss.iloc[-1] < history.loss.iloc[0] / 2
    assert average_precision_score(active, scores) == 1 and scores[active].mean() > scores[~active].mean() + 0.4


@pytest.mark.slow
def test_a_class_that_is_second_at_every_anchor_keeps_its_score(monkeypatch):
    model = Yolo(["a", "b"], width=0.125, image_size=(64, 128))
    probabilities = torch.full((1, 3, 7, 2, 2), 1e-6)  # batch, anchor, (box, objectness, classes), rows, columns
    probabilities[0, 1, :, 0, 1] = torch.tensor([0.5, 0.5, 0.5, 0.5, 0.9, 0.8, 0.6])
    monkeypatch.setattr(model, "forward", lambda _: [probabilities.logit().flatten(1, 2)] * 3)
    spectrograms = torch.zeros(1, 128, 251)
    assert model.predict_scores(spectrograms)[0] == pytest.approx([0.9 * 0.8, 0.9 * 0.6])
    assert model.predict_suppressed_scores(spectrograms)[0] == pytest.approx([0.9 * 0.8, 0])


@pytest.mark.slow
def test_evaluation_is_in_float32_on_a_processor_with_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    model = Yolo(["a"], width=0.125, image_size=(64, 128))
    autocast_states = []
    model.network.register_forward_hook(
        lambda _, inputs, maps: autocast_states.append(torch.is_autocast_enabled("cpu"))
    )
    for is_training in (True, False):
        model.train(is_training)(torch.rand(2, 128, 251))
    assert autocast_states == [True, False]


@pytest.mark.slow
def test_the_full_network_takes_coco_weights_and_a_narrow_one_refuses_them(tmp_path):
    coco_model = Yolo(list(map(str, range(80))), width=1, image_size=(640, 640))
    model = Yolo(list(map(str, range(26))), width=1, image_size=(640, 640))
    path = tmp_path / "coco.pt"
    contents = {"model": coco_model.network.state_dict(), "best_fitness": np.float64(0.5)}
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    model.load_coco_weights(str(path))
    assert count_parameters(model) / 1e6 == pytest.approx(37.3, abs=0.05)
    assert torch.equal(next(model.parameters()), next(coco_model.parameters()))
    with pytest.raises(ValueError, match="paper budget"):
        Yolo(["a"], width=0.125, image_size=(64, 128)).load_coco_weights(str(path))
    path.unlink()
