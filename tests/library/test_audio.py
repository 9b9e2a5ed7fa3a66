import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from earmark.io.audio import AudioFile, iterate_windows, open_audio, read_audio, read_audio_start
from earmark.io.decoding import BLOCK_SAMPLES

LOSSLESS_FORMATS = [("WAV", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
LOSSLESS_FORMATS += [(name, "PCM_24") for name in ("WAVEX", "RF64", "W64", "AIFF", "CAF", "FLAC")]
LOSSLESS_FORMATS += [("AIFF", "PCM_S8"), ("AIFF", "FLOAT"), ("CAF", "ALAC_16"), ("FLAC", "PCM_16"), ("AU", "PCM_16")]
FORMATS = [*LOSSLESS_FORMATS, ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")]
NOISE = np.random.default_rng(0).normal(0, 0.1, (50_001, 2)).astype(np.float32)
# A tag whose body looks like MP3 frame headers, as cover art can.
ID3_TAG = b"ID3\3\0\0\0\0\x10\0" + b"\xff\xfb\x90\0" * 512


class Pipe:
    """An output that cannot seek, so that a muxer cannot update its header."""

    def __init__(self):
        self.buffer = io.BytesIO()
        self.write = self.buffer.write
        self.getvalue = self.buffer.getvalue


def create_tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def encode_with_soundfile(audio, rate, container="WAV", subtype=None):
    soundfile.write(buffer := io.BytesIO(), audio, rate, subtype, format=container)
    return buffer.getvalue()


def encode_with_ffmpeg(audio, container, codec, *, rate=48_000, piped=False, video=False, **options):
    output = Pipe() if piped else io.BytesIO()
    with av.open(output, "w", container, options=options) as muxer:
        if video:
            picture = muxer.add_stream("mjpeg", 1, width=16, height=16, pix_fmt="yuvj420p")
        stream = muxer.add_stream(codec, rate, layout="mono")
        if video:
            muxer.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + picture.encode())
        frame = av.AudioFrame.from_ndarray(np.array([audio], np.float32), "flt", "mono")
        frame.sample_rate = rate
        frame.time_base = Fraction(1, rate)
        frame.pts = 0
        muxer.mux(stream.encode(frame) + stream.encode())
    return output.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write_bytes(content, name="x.audio"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_bytes


@pytest.mark.parametrize(("container", "subtype"), FORMATS)
def test_samples_match_libsndfile(write_file, container, subtype):
    audio = np.resize(create_tone(48_000), 147_001)[:, None] * [1, 0.5]
    path = write_file(encode_with_soundfile(audio, 48_000, container, subtype), "été 1.WAV")
    expected = soundfile.read(path)[0].mean(axis=1)
    np.testing.assert_allclose(read_audio(path, sample_rate=48_000), expected, atol=1e-3 if subtype == "OPUS" else 1e-5)
    assert AudioFile(path).frames == 147_001


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("ipod", "aac", {}),
        ("ipod", "alac", {}),
        ("adts", "aac", {}),
        ("mp4", "aac", {"video": True}),
        ("mp4", "aac", {"piped": True, "movflags": "empty_moov"}),
        ("mp3", "libmp3lame", {"video": True}),
        ("mp3", "libmp3lame", {"piped": True}),
        ("matroska", "flac", {"video": True}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"piped": True}),
        ("ogg", "libopus", {"piped": True}),
    ],
)
def test_compressed_containers_are_read_to_the_end(write_file, container, codec, options):
    path = write_file(encode_with_ffmpeg(create_tone(48_000), container, codec, **options))
    audio = read_audio(path, sample_rate=48_000)
    assert 48_000 <= len(audio) == AudioFile(path).frames < 50_400
    assert np.abs(np.fft.rfft(audio[:48_000])).argmax() == 440
    assert audio[2000:47_000].std() == pytest.approx(0.5**1.5, rel=0.1)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("w64", "pcm_s16le", {}),
        ("aiff", "pcm_s16be", {}),
        ("caf", "pcm_s16be", {}),
        ("flac", "flac", {}),
    ],
)
def test_piped_files_have_their_exact_length(write_file, container, codec, options):
    path = write_file(encode_with_ffmpeg(NOISE[:, 0], container, codec, piped=True, **options))
    assert AudioFile(path).frames == len(NOISE)
    np.testing.assert_allclose(read_audio(path, sample_rate=48_000), NOISE[:, 0], atol=1e-4)
    span = read_audio(path, sample_rate=48_000, span_s=(0.5, 2))
    np.testing.assert_allclose(span, NOISE[24_000:, 0], atol=1e-4)


@pytest.mark.parametrize("size", [0, 4000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_wav_with_a_wrong_data_size_is_read_to_the_end(write_file, size):
    content = encode_with_soundfile(create_tone(8000), 8000)
    assert AudioFile(write_file(content[:40] + struct.pack("<I", size) + content[44:])).duration_s == 1


@pytest.mark.parametrize("trailer", [b"LIST\4\0\0\0INFO", b"TAG" + b"a" * 125, ID3_TAG, bytes(5000), b"junk data"])
@pytest.mark.parametrize("container", ["WAV", "AIFF", "OGG", "MP3", "FLAC"])
def test_trailing_metadata_is_not_audio(write_file, container, trailer):
    path = write_file(encode_with_soundfile(create_tone(8000), 8000, container) + trailer)
    max_padding = 256 if container in ("OGG", "MP3") else 0
    assert 0 <= len(read_audio(path, sample_rate=8000)) - 8000 <= max_padding


def test_short_last_alac_packet_is_exact(write_file):
    path = write_file(encode_with_soundfile(create_tone(48_000), 48_000, "CAF", "ALAC_24"))
    np.testing.assert_allclose(read_audio(path, sample_rate=48_000), create_tone(48_000), atol=1e-6)


def test_formats_that_ffmpeg_misreads_are_errors(write_file, tmp_path):
    with pytest.raises(ValueError, match=r"G\.721"):
        AudioFile(write_file(encode_with_soundfile(create_tone(8000), 8000, "WAV", "G721_32")))
    with pytest.raises(ValueError, match="several WAV files joined"):
        AudioFile(write_file(2 * encode_with_soundfile(create_tone(8000), 8000)))
    soundfile.write(tmp_path / "x.wav", create_tone(8000), 8000, endian="BIG")
    with pytest.raises(ValueError, match="big-endian"):
        AudioFile(tmp_path / "x.wav")


@pytest.mark.parametrize("padding", [1, 512, 100_000])
def test_padding_after_an_id3_tag_is_skipped(write_file, padding):
    content = encode_with_soundfile(create_tone(44_100), 44_100, "MP3")
    assert AudioFile(write_file(ID3_TAG + bytes(padding) + content)).frames == 44_100


def test_vbr_mp3_without_a_xing_header_is_read_to_the_end(write_file):
    content = encode_with_soundfile(np.r_[NOISE[:9000, 0], np.zeros(79_200)], 44_100, "MP3")
    path = write_file(content[content.index(b"\xff\xfb", 200) :])
    assert 2 <= AudioFile(path).duration_s < 2.06


@pytest.mark.parametrize("separator", [b"", b"TAG" + bytes(125) + ID3_TAG])
@pytest.mark.parametrize(("rate", "channels"), [(44_100, 1), (22_050, 2)])
def test_joined_mp3_files_are_read_to_the_end(write_file, separator, rate, channels):
    first = encode_with_soundfile(np.zeros(44_100), 44_100, "MP3")
    second = encode_with_soundfile(np.tile(create_tone(rate)[:, None], channels), rate, "MP3")
    audio = read_audio(write_file(first + separator + second), sample_rate=44_100)
    assert 2 <= len(audio) / 44_100 < 2.11  # the second file keeps its encoder delay and padding
    assert np.square(audio).sum() == pytest.approx(np.square(create_tone(44_100)).sum(), rel=0.02)


@pytest.mark.parametrize("fraction", [0.5, 0.99])
@pytest.mark.parametrize(("container", "subtype"), FORMATS)
def test_truncated_file_is_an_error(write_file, container, subtype, fraction):
    content = encode_with_soundfile(NOISE, 48_000, container, subtype)
    with pytest.raises(ValueError, match=r"x\.audio .*cut short"):
        read_audio(write_file(content[: int(len(content) * fraction)]), sample_rate=24_000)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("ipod", "aac", {}),
        ("mp4", "aac", {"movflags": "empty_moov"}),
        ("webm", "libopus", {}),
        ("avi", "pcm_s16le", {}),
    ],
)
def test_truncated_multimedia_container_is_an_error(write_file, container, codec, options):
    content = encode_with_ffmpeg(NOISE[:, 0], container, codec, **options)
    with pytest.raises(ValueError, match=r"x\.audio .*cut short"):
        read_audio(write_file(content[: len(content) // 2]), sample_rate=24_000)


@pytest.mark.parametrize("rate", [8000, 24_414, 192_000])
def test_resampling_preserves_times(write_file, rate):
    audio = read_audio(write_file(encode_with_soundfile(create_tone(rate), rate)), sample_rate=24_000)
    np.testing.assert_allclose(audio[500:-500], create_tone(24_000)[500:-500], atol=1e-3)


def test_blockwise_resampling_matches_one_call(write_file):
    noise = np.resize(NOISE, 2 * BLOCK_SAMPLES + 5)
    path = write_file(encode_with_soundfile(noise, 44_100, "WAV", "FLOAT"))
    np.testing.assert_allclose(read_audio(path, sample_rate=24_000), soxr.resample(noise, 44_100, 24_000), atol=1e-6)


@pytest.mark.parametrize("container", ["W64", "FLAC", "MP3", "OGG"])
def test_spans_are_sample_exact(write_file, monkeypatch, container):
    monkeypatch.setattr("earmark.io.audio._MAX_DISCARDED_SAMPLES", 20_000)
    path = write_file(encode_with_soundfile(NOISE, 16_000, container))
    expected = read_audio(path, sample_rate=16_000, channel=1)
    for start, stop in [(0, 5), (4096, 9000), (12_345, 30_000), (33_333, 99_000), (50_000, 50_001), (60_000, 70_000)]:
        span = read_audio(path, sample_rate=16_000, channel=1, span_s=(start / 16_000, stop / 16_000))
        np.testing.assert_array_equal(span, expected[start:stop])
    assert len(read_audio_start(path, 2, sample_rate=8000)) == 16_000


@pytest.mark.parametrize(("container", "channels"), [("WAV", 3), ("WAV", 70), ("FLAC", 8), ("OGG", 10)])
def test_channels_are_averaged_unless_one_is_selected(write_file, container, channels):
    path = write_file(encode_with_soundfile(NOISE[:4000, :1] * np.linspace(1, 2, channels), 8000, container))
    expected = soundfile.read(path)[0]
    np.testing.assert_allclose(read_audio(path, sample_rate=8000), expected.mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(read_audio(path, sample_rate=8000, channel=2), expected[:, 2], atol=1e-5)
    with pytest.raises(ValueError, match=f"no channel {channels}"):
        read_audio(path, sample_rate=8000, channel=channels)


@pytest.mark.parametrize("polarities", [[1, -1], [1, -1, -1, 1]])
@pytest.mark.parametrize("span_s", [None, (1, 2), (33, 34)])
def test_opposite_polarities_do_not_cancel(write_file, polarities, span_s):
    audio = np.random.default_rng(0).normal(0, 1e-3, (BLOCK_SAMPLES + len(NOISE), len(polarities)))
    audio[BLOCK_SAMPLES:] += NOISE[:, :1] * polarities
    path = write_file(encode_with_soundfile(audio, 8000, "WAV", "FLOAT"))
    expected = (audio * polarities).mean(axis=1)[slice(*np.multiply(span_s, 8000)) if span_s else slice(None)]
    np.testing.assert_allclose(read_audio(path, sample_rate=8000, span_s=span_s), expected, atol=1e-6)


def test_uncorrelated_channels_with_opposite_offsets_give_the_plain_mean(write_file):
    path = write_file(encode_with_soundfile(NOISE + np.array([0.3, -0.3]), 8000, "WAV", "FLOAT"))
    np.testing.assert_allclose(read_audio(path, sample_rate=8000), NOISE.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (b"words" * 99, "not audio"), ([], "no samples"), ([0, np.nan], "NaN")]
)
def test_error_names_the_file_and_the_cause(write_file, content, cause):
    if isinstance(content, list):
        content = encode_with_soundfile(content, 8000, "WAV", "FLOAT")
    with pytest.raises(ValueError, match=rf"x\.wav .*{cause}"):
        read_audio(write_file(content, "x.wav"), sample_rate=8000)


@pytest.mark.parametrize(
    "playlist", [b"ffconcat version 1.0\nfile a.wav\n", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n"]
)
def test_only_the_given_file_is_opened(write_file, tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_file(encode_with_soundfile(NOISE, 8000), "a.wav")
    write_file(encode_with_soundfile(NOISE[:99], 8000), "concat:a.wav")
    assert len(read_audio("concat:a.wav", sample_rate=8000)) == 99
    with pytest.raises(ValueError, match="not audio"):
        AudioFile(write_file(playlist, "x.m3u8"))


@pytest.mark.parametrize("container", ["WAV", "W64", "AIFF", "CAF", "FLAC", "OGG", "MP3"])
def test_damaged_header_gives_samples_or_an_error_that_names_the_file(write_file, container):
    content = np.frombuffer(encode_with_soundfile(NOISE[:2000], 8000, container), np.uint8)
    rng = np.random.default_rng(0)
    for _ in range(30):
        damaged = content.copy()
        damaged[rng.integers(0, 110, 3)] = rng.choice([0, 1, 127, 255], 3)
        try:
            assert all(
                np.isfinite(block).all() for block in open_audio(write_file(damaged.tobytes())).process_blocks(list)
            )
        except ValueError as error:
            assert "x.audio" in str(error)


@pytest.mark.parametrize(
    ("source", "sample_rate", "message"),
    [
        (np.zeros(99), None, "sample_rate=None"),
        (np.zeros(99), np.nan, "sample_rate=nan"),
        ("x.wav", 8000, "sample_rate=8000 applies only to arrays"),
        (np.zeros((99, 2)), 8000, r"\(channels, samples\), but has shape \(99, 2\)"),
        (np.zeros((1, 2, 99)), 8000, "shape"),
        (np.zeros(0), 8000, "no samples"),
        (np.array([0, np.nan]), 8000, "NaN"),
    ],
)
def test_invalid_array_arguments_are_errors(source, sample_rate, message):
    with pytest.raises(ValueError, match=message):
        open_audio(source, sample_rate).process_blocks(list)


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 12), st.integers(0, 15), st.integers(0, 15))
def test_windows_are_slices_of_the_signal(length, block_count, size, before, after):
    x = np.arange(length, dtype=np.float32)
    expected = [(x[max(k - before, 0) : k + size + after].tolist(), min(k, before)) for k in range(0, length, size)]
    windows = iterate_windows(np.array_split(x, block_count), size, before=before, after=after)
    assert [(window.tolist(), start) for window, start in windows] == expected
