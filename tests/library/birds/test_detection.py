import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from scipy import signal

from earmark.birds import detect, detection
from earmark.birds.events import extract_spans
from earmark.birds.features import FRAME_S, SAMPLE_RATE
from earmark.birds.scoring import count_frame_matches
from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.birds.data.song_simulator import simulate_song

CAGE = simulate_cage("detection", 20, vocal_share=0.2, mic_gain_db=25)
TIMES = ["onset_s", "offset_s"]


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
    estimate = detect_in_file(soxr.resample(CAGE.mic, SAMPLE_RATE, rate), rate)
    assert list(estimate) == [*TIMES, "probability", "level_db"]
    assert count_frame_matches(CAGE.events, estimate).f1 > 0.85


@pytest.mark.parametrize("change", [lambda x: x + 0.2, lambda x: np.c_[x, 3 * x], lambda x: np.c_[x, -x]])
def test_offset_and_channels_change_nothing(detect_in_file, change):
    assert_same_events(detect_in_file(change(CAGE.mic)), detect_in_file(CAGE.mic))


def test_a_channel_can_be_selected(detect_in_file):
    assert_same_events(detect_in_file(np.c_[-CAGE.mic, CAGE.mic], channel=1), detect_in_file(CAGE.mic))


def test_long_digital_silence_only_shifts_the_events(detect_in_file):
    silence_samples = 100 * SAMPLE_RATE + 77
    assert_same_events(
        detect_in_file(np.pad(CAGE.mic, silence_samples))[TIMES] - silence_samples / SAMPLE_RATE,
        detect_in_file(CAGE.mic),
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
    longest = CAGE.events.loc[CAGE.events.eval("offset_s - onset_s").idxmax()]
    audio = CAGE.mic[: int((longest.offset_s - 0.04) * SAMPLE_RATE)][-SAMPLE_RATE - 13 :]
    assert 0 <= len(audio) / SAMPLE_RATE - detect_in_file(audio).offset_s.max() < 2 * FRAME_S


def test_windowing_does_not_change_events(detect_in_file, monkeypatch):
    expected = detect_in_file(CAGE.mic)
    # Begin so that a boundary between windows falls inside a call.
    call = expected.query("onset_s > 4").iloc[0]
    audio = CAGE.mic[int(((call.onset_s + call.offset_s) / 2 - 4) * SAMPLE_RATE) :]
    expected = detect_in_file(audio)
    monkeypatch.setattr(detection, "WINDOW_S", 4)
    assert len(expected.query("onset_s < 4 < offset_s")) == 1
    assert_same_events(detect_in_file(audio), expected, atol=FRAME_S / 2)


@pytest.mark.parametrize("chunk_count", [1, 2, 7])
def test_edges_are_interpolated_and_chunks_change_nothing(chunk_count):
    steps = np.array([[0, 1, 0.75, 0.25, 0, 0, 1], [1, 2, 3, 4, 5, 6, 7]])
    spans = pd.concat(extract_spans(np.array_split(steps, chunk_count, axis=1), 0.5))
    assert spans[["start", "stop", "step_count", "peak", "probability", "power"]].to_numpy().tolist() == [
        [1, 3, 2, 1, 1.75, 5],
        [6, 7, 1, 1, 1, 7],
    ]


@pytest.mark.parametrize("gain_db", [60, -30, -140])
def test_gain_changes_nothing(detect_in_file, gain_db):
    assert_same_events(detect_in_file(CAGE.mic * 10 ** (gain_db / 20)), detect_in_file(CAGE.mic), atol=1e-4)


@pytest.mark.parametrize("audio", [CAGE.mic, np.stack([CAGE.mic, -0.5 * CAGE.mic])])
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
    own, neighbour = (simulate_song(np.random.default_rng(seed), 6) for seed in (0, 1))
    audio = np.r_[own.mic, 10 ** (-50 / 20) * neighbour.mic]
    audio += np.random.default_rng(0).normal(0, 10 ** (-60 / 20), len(audio))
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
    tables = [detect(CAGE.mic, sample_rate=SAMPLE_RATE, threshold=value) for value in (0.1, None, 0.9)]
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
def test_sounds_above_the_band_are_refused_unless_there_is_song_too(rate, start_hz):
    ultrasound = create_sweeps([(1.0, 1.05), (2.5, 2.6)], rate=rate, start_hz=start_hz)
    with pytest.raises(ValueError, match="band, 190 to 10,600 Hz"):
        detect(ultrasound, sample_rate=rate)
    assert len(detect(ultrasound + create_sweeps(SPANS_S, rate=rate), sample_rate=rate)) == len(SPANS_S)


@pytest.mark.parametrize("rate", [44_100, 192_000])
def test_noise_and_low_rumble_give_no_events_and_no_error(rate):
    rumble = create_sweeps([(0.5, 0.9), (1.5, 2.5)], rate=rate, start_hz=60)
    assert detect(rumble, sample_rate=rate).empty
    assert detect(NOISE, sample_rate=rate).empty


def test_faint_intermittent_high_bands_of_a_codec_are_no_error():
    audio = soxr.resample(NOISE[:72_000], SAMPLE_RATE, 44_100)
    audio += 0.01 * create_sweeps([(0.5, 0.7), (2.0, 2.2)], rate=44_100, start_hz=16_000)
    assert detect(audio, sample_rate=44_100).empty
