import numpy as np
import pytest
import soundfile
import soxr

from earmark.model_io import SHIPPED_WEIGHTS
from earmark.polyphony import count, predict_classes
from earmark.polyphony.counting import COLUMNS
from earmark.polyphony.features import SAMPLE_RATE, SAMPLES
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.augmentation import Remixer, augment_stem
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import Stem

STEMS = load_stems("simulated")
MIXTURES = mixing.draw_split(STEMS, "test", per_polyphony=5)
AUDIO = mixing.render_mixtures(MIXTURES).ravel()


@pytest.fixture
def count_in_file(tmp_path):
    def write_and_count(audio, rate=SAMPLE_RATE):
        soundfile.write(path := tmp_path / "x.wav", audio, rate, "FLOAT")
        return count(path)

    return write_and_count


@pytest.mark.parametrize("rate", [16_000, 48_000])
def test_counts_correlate_with_the_reference(count_in_file, rate):
    table = count_in_file(soxr.resample(AUDIO, SAMPLE_RATE, rate), rate)
    assert table.start_s.tolist() == list(range(0, 150, 5))
    np.testing.assert_allclose(table[COLUMNS].sum(axis=1), 1, atol=1e-5)
    assert np.corrcoef(table.polyphony, [mixture.polyphony for mixture in MIXTURES])[0, 1] > 0.7


@pytest.mark.parametrize(
    "change",
    [lambda x: x * 1e3, lambda x: x * 1e-7, lambda x: x + 0.2, lambda x: np.c_[x, 3 * x], lambda x: np.c_[x, -x]],
)
def test_gain_offset_and_channels_change_nothing(count_in_file, change):
    np.testing.assert_allclose(
        count_in_file(change(AUDIO[: 6 * SAMPLES]))[COLUMNS], count_in_file(AUDIO[: 6 * SAMPLES])[COLUMNS], atol=1e-2
    )


def test_digital_silence_counts_zero(count_in_file):
    table = count_in_file(np.r_[np.zeros(SAMPLES), AUDIO[:SAMPLES], np.full(SAMPLES, 0.1)])
    assert (table.polyphony > 0).tolist() == [False, True, False] and not table[COLUMNS].iloc[0].any()
    assert (table.expected_polyphony[0], table.classes[0]) == (0, [])


@pytest.mark.parametrize(("weights", "class_count"), [("esc50", 50), ("esc10", 10)])
def test_named_classes_are_the_most_probable_and_never_outnumber_the_count(weights, class_count):
    options = {"sample_rate": SAMPLE_RATE, "weights": weights}
    table = count(AUDIO[: 12 * SAMPLES], **options)
    probabilities = predict_classes(AUDIO[: 12 * SAMPLES], **options).set_index(["start_s", "end_s"])
    assert probabilities.shape == (12, class_count)
    assert table.classes.map(len).between(0, table.polyphony).all() and table.classes.map(len).any()
    for classes, (_, row) in zip(table.classes, probabilities.iterrows(), strict=True):
        assert classes == row.nlargest(len(classes)).index.tolist()
    np.testing.assert_allclose(table.expected_polyphony, sum(k * table[f"p{k}"] for k in range(1, 7)))
    assert table[COLUMNS].idxmax(axis=1).tolist() == [f"p{k}" for k in table.polyphony]


@pytest.mark.needs("esc10")
@pytest.mark.parametrize(("weights", "name"), [("esc50", "dog"), ("esc10", "dog bark")])
def test_a_held_out_dog_is_named(weights, name):
    paths = [stem.origin for stem in load_stems("esc10")["test"] if stem.label == "dog bark"]
    assert np.mean([count(path, weights=weights).classes[0][:1] == [name] for path in paths]) > 0.7


@pytest.mark.parametrize(
    ("options", "message"), [({"weights": "esc20"}, "esc50, esc10"), ({"weights": "esc10", "run": "."}, "not both")]
)
def test_invalid_weights_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        count(AUDIO[:SAMPLES], sample_rate=SAMPLE_RATE, **options)


def test_each_set_of_weights_is_under_3_mb():
    assert max(path.stat().st_size for path in SHIPPED_WEIGHTS.glob("*.safetensors")) < 3e6


@pytest.mark.parametrize(("seconds", "ends"), [(0.02, [0.02]), (2, [2]), (5.02, [5]), (12, [5, 10, 12])])
def test_any_length(count_in_file, seconds, ends):
    table = count_in_file(AUDIO[5 * SAMPLES :][: round(seconds * SAMPLE_RATE)])
    assert table.end_s.tolist() == pytest.approx(ends) and table.polyphony.between(1, 6).all()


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


def test_array_gives_the_counts_of_the_file(count_in_file):
    audio = AUDIO[: 4 * SAMPLES].reshape(2, -1)
    assert count(audio, sample_rate=16_000).equals(count_in_file(audio.T, 16_000))


def test_fractional_sample_rate_gives_the_counts_of_the_nearest_integer_rate():
    audio = AUDIO[: 2 * SAMPLES]
    table = count(audio, sample_rate=24_414.0625)
    np.testing.assert_allclose(table[COLUMNS], count(audio, sample_rate=24_414)[COLUMNS], atol=0.01)
    assert table.end_s.iloc[-1] == len(audio) / 24_414.0625
