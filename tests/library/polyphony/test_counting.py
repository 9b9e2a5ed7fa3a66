import numpy as np
import pytest
import soundfile
import soxr
from scipy import signal

from earmark import datasets
from earmark.model_io import SHIPPED_WEIGHTS
from earmark.polyphony import count, predict_classes
from earmark.polyphony.counting import COLUMNS
from earmark.polyphony.features import SAMPLE_RATE, SAMPLES


def generate_sounds(rng):
    """Generate 5 s of six unlike sounds: three tonal ones, and three bands of noise."""
    times = np.arange(SAMPLES) / SAMPLE_RATE

    def generate_tone(pitch_hz, harmonic_count):
        phase = 2 * np.pi * rng.uniform(0.8, 1.2) * np.cumsum(pitch_hz) / SAMPLE_RATE
        return sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, harmonic_count + 1))

    def generate_noise(*band_hz):
        return signal.sosfilt(
            signal.butter(2, band_hz, "bandpass", fs=SAMPLE_RATE, output="sos"), rng.normal(size=SAMPLES)
        )

    def generate_decays(period_s, decay_s):
        return np.exp(-((times + rng.random()) % period_s) / decay_s)

    sounds = [
        generate_tone(700 + 200 * np.sin(4 * times), 4),
        generate_tone(np.full(SAMPLES, 250), 8) * generate_decays(1.3, 0.2),
        generate_tone(3500 + 400 * np.sin(40 * times), 1) * generate_decays(0.7, 0.1),
        generate_noise(2000, 7000) * generate_decays(0.3, 0.004),
        generate_noise(150, 900) * generate_decays(0.6, 0.02),
        generate_noise(40, 220),
    ]
    return [sound / sound.std() / 100 for sound in sounds]


def generate_mixtures(polyphonies):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.permutation(generate_sounds(rng))[:polyphony].sum(axis=0) for polyphony in polyphonies])


POLYPHONIES = [1, 2, 3, 4, 5, 6] * 2
AUDIO = generate_mixtures(POLYPHONIES)


@pytest.fixture
def count_in_file(tmp_path):
    def write_and_count(audio, rate=SAMPLE_RATE):
        soundfile.write(path := tmp_path / "x.wav", audio, rate, "FLOAT")
        return count(path)

    return write_and_count


@pytest.mark.parametrize("rate", [16_000, 48_000])
def test_counts_correlate_with_the_reference(count_in_file, rate):
    table = count_in_file(soxr.resample(AUDIO, SAMPLE_RATE, rate), rate)
    assert table.start_s.tolist() == list(range(0, 60, 5))
    np.testing.assert_allclose(table[COLUMNS].sum(axis=1), 1, atol=1e-5)
    assert np.corrcoef(table.polyphony, POLYPHONIES)[0, 1] > 0.7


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
    paths = [path for path in datasets.fetch("esc10") if path.match("*Dog bark/5-*.ogg")]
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


def test_array_gives_the_counts_of_the_file(count_in_file):
    audio = AUDIO[: 4 * SAMPLES].reshape(2, -1)
    assert count(audio, sample_rate=16_000).equals(count_in_file(audio.T, 16_000))


def test_fractional_sample_rate_gives_the_counts_of_the_nearest_integer_rate():
    audio = AUDIO[: 2 * SAMPLES]
    table = count(audio, sample_rate=24_414.0625)
    np.testing.assert_allclose(table[COLUMNS], count(audio, sample_rate=24_414)[COLUMNS], atol=0.01)
    assert table.end_s.iloc[-1] == len(audio) / 24_414.0625
