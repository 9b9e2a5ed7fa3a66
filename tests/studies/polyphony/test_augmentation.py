import numpy as np
import pytest

from earmark.polyphony.features import SAMPLE_RATE
from earmark_studies.polyphony.data.augmentation import Remixer, augment_stem
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import Stem

STEMS = load_stems("simulated")


def test_an_augmented_stem_changes_pitch_and_length_together():
    tone = Stem("x", "x", "x", lambda: np.sin(2 * np.pi * 1000 * np.arange(SAMPLE_RATE) / SAMPLE_RATE))
    audio = augment_stem(tone, np.random.default_rng(0)).audio
    assert len(audio) != SAMPLE_RATE and np.abs(np.fft.rfft(audio)).argmax() == pytest.approx(1000, abs=1)


def test_remixed_batches_are_balanced_and_labelled():
    remixer = Remixer(STEMS["train"])
    batch = remixer(2)
    assert batch.polyphony.tolist() == batch.tags.sum(dim=1).tolist() == [1, 2, 3, 4, 5, 6] * 2
    assert (batch.tags_in_time.amax(dim=2) <= batch.tags).all() and batch.tags_in_time.sum(dim=(1, 2)).all()
    assert {stem.source for group in remixer.pool for stem in group} == {stem.source for stem in STEMS["train"]}


def test_a_floor_fills_the_silence_and_is_neither_counted_nor_tagged():
    def create_beep(label, hz):
        return Stem(label, label, label, lambda: np.sin(2 * np.pi * hz * np.arange(2000) / SAMPLE_RATE))

    labels = ["music", "speech", *"abcdefghij"]
    beeps = [create_beep(label, 300 * index) for index, label in enumerate(labels, 1)]
    assert (Remixer(beeps)(2).audio == 0).float().mean(dim=1).min() > 0.5
    batch = Remixer(beeps, is_field=True, seed=1)(16)
    has_floor = (batch.audio == 0).float().mean(dim=1) < 0.01
    has_stems = batch.tags.any(dim=1)
    assert 0.3 < has_floor.float().mean() < 0.7
    assert batch.polyphony.tolist() == [1, 2, 3, 4, 5, 6] * 16
    assert batch.tags.sum(dim=1).tolist() == (batch.polyphony * has_stems).tolist()
    assert batch.tags[:, -2:].sum() / 2 > 1.15 * batch.tags[:, :-2].sum() / 10  # music and speech sort last
    assert not has_stems.all() and has_floor[~has_stems].all()
