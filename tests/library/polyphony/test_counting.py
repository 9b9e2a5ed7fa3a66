import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from scipy import signal

from earmark import datasets
from earmark.model_io import SHIPPED_WEIGHTS
from earmark.polyphony import count, count_directory, predict_classes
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


@pytest.mark.parametrize("weights", ["esc50", "esc10"])
def test_named_classes_have_the_highest_scores_and_never_outnumber_the_count(weights):
    options = {"sample_rate": SAMPLE_RATE, "weights": weights}
    table = count(AUDIO[: 12 * SAMPLES], **options)
    probabilities = predict_classes(AUDIO[: 12 * SAMPLES], **options).set_index(["start_s", "end_s"])
    assert probabilities.shape == (12, 32)
    assert table.classes.map(len).between(0, table.polyphony).all() and table.classes.map(len).any()
    for classes, (_, row) in zip(table.classes, probabilities.iterrows(), strict=True):
        assert classes == row.nlargest(len(classes)).index.tolist()
    np.testing.assert_allclose(table.expected_polyphony, sum(k * table[f"p{k}"] for k in range(1, 7)))
    assert table[COLUMNS].idxmax(axis=1).tolist() == [f"p{k}" for k in table.polyphony]


@pytest.mark.needs("esc10")
@pytest.mark.parametrize("weights", ["esc50", "esc10"])
def test_a_held_out_dog_is_named(weights):
    paths = [path for path in datasets.fetch("esc10") if path.match("*Dog bark/5-*.ogg")]
    assert np.mean([count(path, weights=weights).classes[0][:1] == ["dogs"] for path in paths]) > 0.7


@pytest.mark.needs("speech-music")
@pytest.mark.parametrize("weights", ["esc50", "esc10"])
@pytest.mark.parametrize("name", ["speech", "music"])
def test_held_out_speech_and_music_are_named(weights, name):
    path = max(path for path in datasets.fetch("speech-music") if path.match(f"{name}/*.ogg"))
    table = count(path, weights=weights)
    assert (table.classes.str[0] == name).mean() > 0.9


@pytest.mark.parametrize("weights", ["esc50", "esc10"])
@pytest.mark.parametrize("pole", [0, 0.9, 0.995])
def test_steady_noise_is_named_noise_or_nothing(weights, pole):
    noise = signal.lfilter([1e-4], [1, -pole], np.random.default_rng(0).normal(size=2 * SAMPLES))
    assert set(count(noise, sample_rate=SAMPLE_RATE, weights=weights).classes.sum()) <= {"noise"}


def test_threshold_and_classes_select_the_names_and_keep_the_counts():
    options = {"path": AUDIO[: 6 * SAMPLES], "sample_rate": SAMPLE_RATE}
    default = count(**options)
    subset = predict_classes(**options)[["bus", "dogs"]]
    table = count(**options, threshold=0, classes=["bus", "dogs"])
    assert table.classes.str[0].tolist() == subset.idxmax(axis=1).tolist()
    assert table.drop(columns="classes").equals(default.drop(columns="classes"))
    assert count(**options, threshold=1).classes.sum() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "esc20"}, "esc50, esc10"),
        ({"weights": "esc10", "run": "."}, "not both"),
        ({"threshold": 25}, "threshold must be from 0 to 1, not 25"),
        ({"threshold": np.nan}, "threshold"),
        ({"classes": ["birds", "dog"]}, "'dog'.*dogs"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        count(AUDIO[:SAMPLES], sample_rate=SAMPLE_RATE, **options)


def test_each_set_of_weights_is_under_5_mb():
    assert max(path.stat().st_size for path in SHIPPED_WEIGHTS.glob("*.safetensors")) < 5e6


def test_a_short_last_window_is_scored_on_the_last_five_seconds():
    audio = AUDIO[4 * SAMPLES :][: SAMPLES + SAMPLE_RATE]
    last_row = count(audio, sample_rate=SAMPLE_RATE)[1:]
    expected = count(audio[-SAMPLES:], sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(last_row[COLUMNS], expected[COLUMNS], atol=1e-5)
    assert last_row[["start_s", "end_s"]].to_numpy().tolist() == [[5, 6]]


def test_the_level_is_that_of_each_rows_own_samples_without_their_offset():
    tone = np.sqrt(2) * np.sin(2 * np.pi * 441 * np.arange(SAMPLES) / SAMPLE_RATE)
    audio = np.r_[0.1 * tone, np.zeros(SAMPLES), 0.5 * tone, 0.001 * tone[:SAMPLE_RATE]] + 0.2
    assert count(audio, sample_rate=SAMPLE_RATE).level_db.tolist() == pytest.approx([-20, -200, -6.02, -60], abs=0.01)


def test_a_directory_gives_the_tables_of_its_files_and_follows_changed_options(tmp_path):
    (tmp_path / "in/day").mkdir(parents=True)
    for index, name in enumerate(["a.wav", "day/b.wav"]):
        soundfile.write(tmp_path / "in" / name, AUDIO[index * SAMPLES :][: 7 * SAMPLE_RATE], SAMPLE_RATE)
    for options in ({}, {"weights": "esc10"}, {"weights": "esc10", "threshold": 0, "classes": ["bus", "dogs"]}):
        table = count_directory(tmp_path / "in", tmp_path / "out", **options)
        expected = count(tmp_path / "in/day/b.wav", **options)
        assert table.recording.tolist() == ["a.wav"] * 2 + ["day/b.wav"] * 2
        pd.testing.assert_frame_equal(table[2:].drop(columns="recording").reset_index(drop=True), expected)
    for name in ("counts.csv", "day/b.wav.counts.csv"):
        assert pd.read_csv(tmp_path / "out" / name).classes[-2:].str.split("; ").tolist() == expected.classes.tolist()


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
