"""Crops, their labels, and the batches that are mixed from them."""

import numpy as np
import pandas as pd
import pytest
import torch

from earmark.birds import batches as clips
from earmark.birds.batches import (
    GAP_WEIGHT,
    LABEL_SIZE,
    BirdMixer,
    CropSampler,
    assign_fraction,
    compute_detection_loss,
    create_clip,
    rasterize_labels,
)
from earmark.birds.features import SAMPLE_RATE
from earmark.birds.levels import compute_levels
from earmark_studies.birds.data.song_simulator import generate_noise, simulate_machinery, simulate_song
from earmark_studies.birds.scenes import SceneMixer

CPU = torch.device("cpu")


def create_tone_clip(onsets_s, duration_s=10, frequency_hz=3000):
    """Tones of 0.1 s, 40 dB over white noise."""
    events = pd.DataFrame({"onset_s": onsets_s, "offset_s": np.add(onsets_s, 0.1)})
    labels = rasterize_labels(events, duration_s * SAMPLE_RATE)
    tone = np.sin(2 * np.pi * frequency_hz * np.arange(duration_s * SAMPLE_RATE) / SAMPLE_RATE)
    audio = tone * labels.repeat(LABEL_SIZE) + np.random.default_rng(0).normal(0, 0.007, len(tone))
    return create_clip(audio[None].astype(np.float32), labels)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_labels_follow_the_audio_at_any_speed():
    crops = CropSampler([create_tone_clip(np.arange(1, 9, 0.5))], CPU).draw_crops(16, max_speed=2)
    amplitude = crops.audio.abs().view(16, -1, LABEL_SIZE).amax(dim=2)
    assert ((amplitude > amplitude.max() / 3) != crops.labels.bool()).float().mean() < 0.005
    pitches_hz = torch.fft.rfft(crops.audio).abs().argmax(dim=2) * SAMPLE_RATE / crops.audio.shape[2]
    assert 1499 < pitches_hz.min() < 2300
    assert 4000 < pitches_hz.max() < 6001


def test_rare_calls_are_in_half_of_the_crops():
    crops = CropSampler([create_tone_clip([30, 30.2, 30.4, 30.6, 30.8, 31], 60)], CPU).draw_crops(60, max_speed=1)
    assert 0.35 < crops.labels.amax(dim=1).mean() < 0.7


def test_fractions_do_not_depend_on_duration():
    vocal = assign_fraction([create_tone_clip(np.arange(0, 1, 0.2), 1)], 3)
    silent = assign_fraction([create_tone_clip([], 30)], 1)
    crops = CropSampler(vocal + silent, CPU).draw_crops(100, max_speed=1)
    assert crops.labels.amax(dim=1).mean() == pytest.approx(0.75, abs=0.1)


def test_every_shard_is_used_in_turn(monkeypatch):
    monkeypatch.setattr(clips, "MAX_SHARD_S", 10)
    monkeypatch.setattr(clips, "SHARD_BATCHES", 2)
    sampler = CropSampler([create_tone_clip([]), create_tone_clip(np.arange(1, 9))], CPU)
    assert [bool(sampler.draw_crops(2, 1).labels.any()) for _ in range(5)] == [False, False, True, True, False]
    assert len(sampler.audio) < 15 * SAMPLE_RATE


def test_attenuation_lowers_the_calls_and_keeps_the_noise_floor():
    clip = create_tone_clip(np.arange(1, 9, 0.5))
    levels, labels = BirdMixer([clip], 24, CPU, max_speed=1, max_attenuation_db=12, equalizer_db=0).draw_batch()
    assert (levels.noise_floor / clip.noise_floor).mean(dim=2).numpy() == pytest.approx(1, abs=0.15)
    is_vocal = labels[:, ::2] == 1
    calls_db = 10 * ((levels.power.mean(dim=2) * is_vocal).sum(dim=1) / is_vocal.sum(dim=1)).log10()
    assert -13 < calls_db.min() < -6
    assert calls_db.max() == pytest.approx(0, abs=1)


def test_scenes_are_finite_and_some_have_no_bird():
    rng = np.random.default_rng(0)
    negatives = [create_clip(simulate_machinery(rng, 4.2)[None], np.zeros(6300, np.float32)) for _ in range(4)]
    levels, labels = SceneMixer([create_tone_clip(np.arange(0.2, 9.8, 0.3))], negatives, 40, CPU).draw_batch()
    assert all(tensor.isfinite().all() for tensor in levels)
    assert 3 < (labels.amax(dim=1) == 0).sum() < 16


def test_loss_ignores_unlabelled_subframes_and_takes_the_highest_channel():
    logits = torch.tensor([[0.0, -9, *[50] * 4], [-9, 0, *[50] * 4]])
    loss = compute_detection_loss(lambda _: logits, (None, torch.tensor([[1, 0, *[np.nan] * 4]])))
    assert loss.item() == pytest.approx(2 * np.log(2) / 6)


@pytest.mark.parametrize(("gap_size", "gap_weight"), [(4, GAP_WEIGHT), (5, 1)])
def test_loss_weights_short_gaps(gap_size, gap_weight):
    labels = torch.tensor([[1.0, *[0] * gap_size, 1]])
    loss = compute_detection_loss(lambda _: torch.zeros_like(labels), (None, labels))
    assert loss.item() == pytest.approx(np.log(2) * (2 + gap_size * gap_weight) / (2 + gap_size))


def test_simulated_song_is_quiet_outside_its_events():
    song = simulate_song(np.random.default_rng(0), 6)
    is_vocal = rasterize_labels(song.events, len(song.mic)).repeat(LABEL_SIZE) == 1
    assert 0.1 < is_vocal.mean() < 0.9
    assert song.mic[is_vocal].std() > 20 * song.mic[~is_vocal].std()


def test_pink_noise_loses_3_db_an_octave():
    power = compute_levels(generate_noise(np.random.default_rng(0), 500_000, -0.5)).power[0].mean(dim=0)
    assert power[18] / power[78] == pytest.approx(4, rel=0.1)  # bins 20 and 80
