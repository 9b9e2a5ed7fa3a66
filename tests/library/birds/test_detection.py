import warnings

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from scipy import signal

from earmark import datasets
from earmark.birds import detect, detect_directory, detection, read_events
from earmark.birds.events import extract_spans
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.birds.scoring import Counts, count_frame_matches
from synthetic import synthesize_song, synthesize_syllable, write_song

SONG = synthesize_song(0, 20, snr_db=20, gaps_s=(0.04, 0.2, 0.8))
TIMES = ["onset_s", "offset_s"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def detect_in_file(tmp_path):
    def write_and_detect(audio, rate=SAMPLE_RATE, **options):
        soundfile.write(path := tmp_path / "x.wav", audio, rate, "FLOAT")
        return detect(path, **options)

    return write_and_detect


def assert_same_events(a, b, atol=1e-3):
    assert len(a) == len(b) > 0
    np.testing.assert_allclose(a[TIMES], b[TIMES], atol=atol)


@pytest.mark.parametrize("rate", [8000, 24_414, 44_100, 192_000])
def test_calls_are_detected_at_any_rate(detect_in_file, rate):
    estimate = detect_in_file(soxr.resample(SONG.mic, SAMPLE_RATE, rate), rate)
    assert list(estimate) == [*TIMES, "probability", "level_db"]
    assert count_frame_matches(SONG.events, estimate).f1 > 0.85


@pytest.mark.parametrize("change", [lambda x: x + 0.2, lambda x: np.c_[x, 3 * x], lambda x: np.c_[x, -x]])
def test_offset_and_channels_change_nothing(detect_in_file, change):
    assert_same_events(detect_in_file(change(SONG.mic)), detect_in_file(SONG.mic))


def test_a_channel_can_be_selected(detect_in_file):
    assert_same_events(detect_in_file(np.c_[-SONG.mic, SONG.mic], channel=1), detect_in_file(SONG.mic))


def test_long_digital_silence_only_shifts_the_events(detect_in_file):
    silence_samples = 100 * SAMPLE_RATE + 77
    assert_same_events(
        detect_in_file(np.pad(SONG.mic, silence_samples))[TIMES] - silence_samples / SAMPLE_RATE,
        detect_in_file(SONG.mic),
        atol=3e-3,
    )


NOISE = np.random.default_rng(0).normal(0, 0.01, 30 * SAMPLE_RATE)
HUM = sum(0.02 * np.sin(2 * np.pi * f * np.arange(len(NOISE)) / SAMPLE_RATE) for f in range(600, 4000, 600))


@pytest.mark.parametrize(
    "audio", [0 * NOISE, 0 * NOISE + 0.1, NOISE, signal.lfilter([1], [1, -0.99], NOISE), NOISE + HUM, NOISE[:9], [0.1]]
)
def test_no_bird_gives_no_events(detect_in_file, audio):
    assert detect_in_file(audio).empty


def test_no_event_ends_after_the_audio(detect_in_file):
    longest = SONG.events.loc[SONG.events.eval("offset_s - onset_s").idxmax()]
    audio = SONG.mic[: int((longest.offset_s - 0.04) * SAMPLE_RATE)][-SAMPLE_RATE - 13 :]
    assert 0 <= len(audio) / SAMPLE_RATE - detect_in_file(audio).offset_s.max() < 2 * FRAME_S


def test_windowing_does_not_change_events(detect_in_file, monkeypatch):
    expected = detect_in_file(SONG.mic)
    # Begin so that a boundary between windows falls inside a call.
    call = expected.query("onset_s > 4").iloc[0]
    audio = SONG.mic[int(((call.onset_s + call.offset_s) / 2 - 4) * SAMPLE_RATE) :]
    expected = detect_in_file(audio)
    monkeypatch.setattr(detection, "WINDOW_S", 4)
    assert len(expected.query("onset_s < 4 < offset_s")) == 1
    assert_same_events(detect_in_file(audio), expected, atol=FRAME_S / 2)


@pytest.mark.parametrize("chunk_count", [1, 2, 7])
def test_edges_are_interpolated_and_chunks_change_nothing(chunk_count):
    steps = np.array([[0, 1, 0.75, 0.25, 0, 0, 1], [1, 2, 3, 4, 5, 6, 7]])
    spans = np.concatenate(list(extract_spans(np.array_split(steps, chunk_count, axis=1), 0.5)))
    assert spans.tolist() == [(1, 3, 2, 1, 1.75, 5), (6, 7, 1, 1, 1, 7)]


@pytest.mark.parametrize("gain_db", [60, -30, -140])
def test_gain_changes_nothing(detect_in_file, gain_db):
    assert_same_events(detect_in_file(SONG.mic * 10 ** (gain_db / 20)), detect_in_file(SONG.mic), atol=1e-4)


@pytest.mark.parametrize("audio", [SONG.mic, np.stack([SONG.mic, -0.5 * SONG.mic])])
def test_array_gives_the_events_of_the_file(detect_in_file, audio):
    events = detect(audio, sample_rate=22_050)
    assert len(events) and events.equals(detect_in_file(audio.T, 22_050))


def create_sweeps(spans_s, *, rate=SAMPLE_RATE, start_hz=2500, duration_s=3):
    """Rising whistles of amplitude 0.1 with 1 ms ramps, 40 dB over white noise."""
    audio = np.random.default_rng(0).normal(0, 7e-4, duration_s * rate)
    for onset_s, offset_s in spans_s:
        time_s = np.arange(round((offset_s - onset_s) * rate)) / rate
        ramps = signal.windows.tukey(len(time_s), 0.002 / time_s[-1])
        audio[round(onset_s * rate) :][: len(time_s)] += (
            0.1 * ramps * signal.chirp(time_s, start_hz, time_s[-1], 1.3 * start_hz)
        )
    return audio


SPANS_S = np.array([(0.5, 0.6), (0.63, 0.75), (1.5, 1.53), (2.0, 2.2)])
SWEEPS = create_sweeps(SPANS_S)


def test_median_boundary_error_is_under_3_ms_and_levels_are_rms():
    events = detect(SWEEPS, sample_rate=SAMPLE_RATE)
    errors_s = abs(events[TIMES].to_numpy() - SPANS_S)
    assert np.median(errors_s) < 0.003
    assert errors_s.max() < 0.005
    np.testing.assert_allclose(events.level_db, 20 * np.log10(0.1 / 2**0.5), atol=1)


def test_trill_with_gaps_of_12_ms_is_resolved():
    onsets_s = 1 + 0.037 * np.arange(20)
    assert len(detect(create_sweeps(np.c_[onsets_s, onsets_s + 0.025]), sample_rate=SAMPLE_RATE)) == 20


def test_faint_neighbour_is_ignored():
    own, neighbour = (synthesize_song(seed, 6, snr_db=100) for seed in (0, 1))
    audio = np.r_[own.mic, 10 ** (-55 / 20) * neighbour.mic]
    audio += np.random.default_rng(0).normal(0, 0.1 * 10 ** (-60 / 20), len(audio))
    assert 5 < detect(audio, sample_rate=SAMPLE_RATE).offset_s.max() < 6.05
    assert detect(audio[len(own.mic) :], sample_rate=SAMPLE_RATE, method="Otsu").size > 0


@pytest.mark.parametrize(
    ("options", "expected_s"),
    [
        ({"min_duration_s": 0.05}, SPANS_S[[0, 1, 3]]),
        ({"min_gap_s": 0.05}, [(0.5, 0.75), *SPANS_S[2:]]),
        ({"min_gap_s": 0.05, "min_duration_s": 0.22}, [(0.5, 0.75)]),
        ({"method": "Otsu"}, SPANS_S),
    ],
)
def test_options_merge_and_drop_events(options, expected_s):
    np.testing.assert_allclose(detect(SWEEPS, sample_rate=SAMPLE_RATE, **options)[TIMES], expected_s, atol=0.016)


def test_higher_threshold_marks_less_audio():
    tables = [detect(SONG.mic, sample_rate=SAMPLE_RATE, threshold=value) for value in (0.1, None, 0.9)]
    low, default, high = ((table.offset_s - table.onset_s).sum() for table in tables)
    assert low > default > high > 0


@pytest.mark.parametrize("options", [{"threshold": 0}, {"threshold": 1}, {"min_gap_s": -1}, {"min_duration_s": np.nan}])
def test_invalid_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        detect(SWEEPS, sample_rate=SAMPLE_RATE, **options)


@pytest.mark.parametrize("audio", [0 * NOISE, NOISE, np.pad(NOISE, (0, 10**6))])
def test_otsu_finds_nothing_in_steady_noise(audio):
    assert detect(audio, sample_rate=SAMPLE_RATE, method="Otsu").empty


@pytest.mark.parametrize(("rate", "start_hz"), [(250_000, 60_000), (44_100, 14_000)])
def test_sounds_above_the_band_give_a_warning_and_the_events_inside(rate, start_hz):
    ultrasound = create_sweeps([(1.0, 1.05), (2.5, 2.6)], rate=rate, start_hz=start_hz)
    for spans_s in ([], SPANS_S):
        with pytest.warns(UserWarning, match="band, 190 to 10,600 Hz.*speed_factor"):
            assert len(detect(ultrasound + create_sweeps(spans_s, rate=rate), sample_rate=rate)) == len(spans_s)


def test_speed_factor_moves_ultrasound_into_the_band_and_keeps_its_times():
    events = detect(SWEEPS, sample_rate=10 * SAMPLE_RATE, speed_factor=0.1, min_duration_s=0.005)
    np.testing.assert_allclose(events[TIMES], SPANS_S[[0, 1, 3]] / 10, atol=5e-4)


@pytest.mark.parametrize("rate", [44_100, 192_000])
def test_noise_and_low_rumble_give_no_events_and_no_warning(rate):
    rumble = create_sweeps([(0.5, 0.9), (1.5, 2.5)], rate=rate, start_hz=60)
    assert detect(rumble, sample_rate=rate).empty
    assert detect(NOISE, sample_rate=rate).empty


def test_faint_intermittent_high_bands_of_a_codec_give_no_warning():
    audio = soxr.resample(NOISE[:72_000], SAMPLE_RATE, 44_100)
    audio += 0.01 * create_sweeps([(0.5, 0.7), (2.0, 2.2)], rate=44_100, start_hz=16_000)
    assert detect(audio, sample_rate=44_100).empty


NOISY_SONG = synthesize_song(0, 20, snr_db=10).mic
PART = slice(8 * SAMPLE_RATE, 9 * SAMPLE_RATE + SAMPLE_RATE // 2)


def add_burst(audio):
    audio = audio.copy()
    audio[PART] += 1000 * NOISE[PART]
    return audio


@pytest.mark.parametrize("method", ["earmark", "Otsu"])
@pytest.mark.parametrize(
    ("audio", "delay_s"),
    [
        pytest.param(np.r_[1e-3 * NOISE[: 8 * SAMPLE_RATE], NOISY_SONG], 8, id="muted start"),
        pytest.param(np.r_[NOISY_SONG, 1e-3 * NOISE], 0, id="muted end"),
        pytest.param(np.r_[NOISY_SONG[: PART.start], 30 * NOISY_SONG[PART.start :]], 0, id="gain step"),
        pytest.param(add_burst(NOISY_SONG), 0, id="burst"),
    ],
)
def test_a_changing_background_changes_no_event_elsewhere(audio, delay_s, method):
    expected, events = (detect(x, sample_rate=SAMPLE_RATE, method=method)[TIMES] for x in (NOISY_SONG, audio))
    expected, events = (table.query("offset_s < 7.9 or onset_s > 9.6") for table in (expected, events - delay_s))
    assert len(expected) > 60
    assert count_frame_matches(expected, events).f1 > 0.98


def test_a_fan_that_switches_on_gives_the_events_of_each_part():
    quiet, loud = (synthesize_song(seed, 8, snr_db=snr_db).mic for seed, snr_db in enumerate([40, 10]))
    parts = [detect(x, sample_rate=SAMPLE_RATE)[TIMES] + 8 * index for index, x in enumerate([quiet, loud])]
    assert_same_events(detect(np.r_[quiet, loud], sample_rate=SAMPLE_RATE), pd.concat(parts))


@pytest.mark.parametrize("padding", [0, SAMPLE_RATE])
@pytest.mark.parametrize(
    "sound",
    [
        *(0.1 * signal.chirp(np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE, 3000, 2, stop_hz) for stop_hz in (3000, 4500)),
        *(synthesize_syllable(label, np.random.default_rng(0)) for label in "abc"),
    ],
)
def test_a_sound_without_background_is_one_whole_event(sound, padding):
    events = detect(np.pad(sound, padding), sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(
        events[TIMES], np.array([[0, len(sound)]]) / SAMPLE_RATE + padding / SAMPLE_RATE, atol=0.005
    )


def test_a_directory_gives_the_tables_of_detect_and_a_rerun_does_only_what_changed(tmp_path, monkeypatch):
    paths = [write_song(tmp_path / "in", synthesize_song(seed, 2), has_accelerometer=True) for seed in (0, 1)]
    with pytest.raises(ValueError, match="detect_directory"):
        detect(tmp_path / "in")
    table = detect_directory(tmp_path / "in", tmp_path / "out")
    assert table.recording.unique().tolist() == ["0.wav", "1.wav"]
    for name in ("1.wav.calls.raven.txt", "all.calls.csv"):
        assert_same_events(read_events(tmp_path / "out" / name, recording="1.wav"), detect(paths[1]))

    opened = []
    open_audio = detection.open_audio
    monkeypatch.setattr(detection, "open_audio", lambda path: opened.append(path.name) or open_audio(path))
    (tmp_path / "in/bad.wav").write_text("words")
    with pytest.raises(ValueError, match=r"(?s)1 of the files failed.*bad\.wav"):
        detect_directory(tmp_path / "in", tmp_path / "out")
    (tmp_path / "in/bad.wav").unlink()
    assert detect_directory(tmp_path / "in", tmp_path / "out", min_duration_s=1).empty
    assert opened == ["bad.wav", "0.wav", "1.wav"]


@pytest.mark.slow
@pytest.mark.needs("finch-song")
def test_the_shipped_detector_finds_real_song():
    counts = Counts(0, 0, 0)
    for path in [path for path in datasets.fetch("finch-song") if path.suffix == ".wav"][:3]:
        counts += count_frame_matches(read_events(f"{path}.not.mat", ignore="n"), detect(path))
    assert counts.f1 > 0.95


@pytest.mark.slow
@pytest.mark.needs("esc10")
def test_the_shipped_detector_ignores_real_machinery():
    paths = [path for path in datasets.fetch("esc10") if path.match("* - Helicopter/5-*.ogg")]
    with warnings.catch_warnings(action="ignore"):
        assert len(paths) == 8 and sum(not detect(path).empty for path in paths) <= 1
