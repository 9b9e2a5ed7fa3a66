import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.io.audio import iterate_windows, open_audio, read_audio, read_audio_start
from earmark.io.decoding import BLOCK_SAMPLES

LOSSLESS_FORMATS = [("WAV", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
LOSSLESS_FORMATS += [(name, "PCM_24") for name in ("WAVEX", "RF64", "W64", "AIFF", "CAF", "FLAC")]
LOSSLESS_FORMATS += [("AIFF", "PCM_S8"), ("AIFF", "FLOAT"), ("CAF", "ALAC_16"), ("FLAC", "PCM_16"), ("AU", "PCM_16")]
FORMATS = [*LOSSLESS_FORMATS, ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")]
NOISE = np.random.default_rng(0).normal(0, 0.1, (50_001, 2)).astype(np.float32)
# A tag whose body looks like MP3 frame headers, as cover art can.
ID3_TAG = b"ID3\3\0\0\0\0\x10\0" + b"\xff\xfb\x90\0" * 512
PCM = np.round(NOISE[:, 0] * 2**15).astype("<i2")
PCM_GUID = bytes.fromhex("0100000000001000800000aa00389b71")
METADATA_CHUNKS = st.tuples(
    st.sampled_from([b"guan", b"LIST", b"iXML", b"cue ", b"xyz1"]),
    st.sampled_from([b"a", b"key: value\n" * 15, bytes(600)]),
)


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


def encode_wav(data, *, leading=(), trailing=(), size=None, tag=1, channels=1, width=2, bits=16, extension=b""):
    def encode_chunks(chunks):
        return b"".join(name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2) for name, body in chunks)

    wave_format = struct.pack("<HHIIHH", tag, channels, 8000, 8000 * channels * width, channels * width, bits)
    header = encode_chunks([(b"fmt ", wave_format + extension), *leading])
    data_header = b"data" + struct.pack("<I", len(data) if size is None else size)
    return encode_chunks([(b"RIFF", b"WAVE" + header + data_header + data + encode_chunks(trailing))])


def encode_with_ffmpeg(audio, container, codec, *, rate=48_000, piped=False, video=False, shift=None, **options):
    """`shift` maps a packet's time to the seconds that are added to it."""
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
        for packet in stream.encode(frame) + stream.encode():
            if shift and packet.pts is not None:
                packet.pts += round(shift(float(packet.pts * packet.time_base)) / packet.time_base)
                packet.dts = packet.pts
            muxer.mux(packet)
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
    assert open_audio(path).frame_count == 147_001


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
    assert 48_000 <= len(audio) == open_audio(path).frame_count < 50_400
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
    assert open_audio(path).frame_count == len(NOISE)
    np.testing.assert_allclose(read_audio(path, sample_rate=48_000), NOISE[:, 0], atol=1e-4)
    span = read_audio(path, sample_rate=48_000, span_s=(0.5, 2))
    np.testing.assert_allclose(span, NOISE[24_000:, 0], atol=1e-4)


@pytest.mark.parametrize("size", [0, 4000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_wav_with_a_wrong_data_size_is_read_to_the_end(write_file, size):
    content = encode_with_soundfile(create_tone(8000), 8000)
    assert open_audio(write_file(content[:40] + struct.pack("<I", size) + content[44:])).duration_s == 1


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
    soundfile.write(tmp_path / "x.wav", create_tone(8000), 8000, "ULAW", endian="BIG")
    with pytest.raises(ValueError, match="big-endian"):
        open_audio(tmp_path / "x.wav")
    with pytest.raises(ValueError, match=r"G\.721"):
        open_audio(write_file(encode_with_soundfile(create_tone(8000), 8000, "WAV", "G721_32")))
    with pytest.raises(ValueError, match="several WAV files joined"):
        open_audio(write_file(2 * encode_with_soundfile(create_tone(8000), 8000)))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_big_endian_wav_matches_libsndfile(tmp_path, subtype):
    soundfile.write(path := tmp_path / "x.wav", NOISE, 8000, subtype, endian="BIG")
    np.testing.assert_allclose(read_audio(path, sample_rate=8000, channel=1), soundfile.read(path)[0][:, 1], atol=1e-6)


@given(
    sample_count=st.sampled_from([0, 200, 4001]),
    leading=st.lists(METADATA_CHUNKS, max_size=2),
    trailing=st.lists(METADATA_CHUNKS, max_size=3),
    counted=st.sampled_from(["data", "data and chunk header", "data and header", "file", "RIFF", "nothing", "pipe"]),
)
@settings(max_examples=120)
def test_wav_gives_its_samples_whatever_its_size_counts(tmp_path_factory, sample_count, leading, trailing, counted):
    samples = PCM[:sample_count]
    header_size = len(encode_wav(b"", leading=leading))
    file_size = len(encode_wav(samples.tobytes(), leading=leading, trailing=trailing))
    sizes = {"data": samples.nbytes, "data and chunk header": samples.nbytes + 8, "nothing": 0, "pipe": 0xFFFFFFFF}
    sizes |= {"data and header": samples.nbytes + header_size, "file": file_size, "RIFF": file_size - 8}
    path = tmp_path_factory.getbasetemp() / "sizes.wav"
    path.write_bytes(encode_wav(samples.tobytes(), leading=leading, trailing=trailing, size=sizes[counted]))
    if sample_count:
        np.testing.assert_array_equal(read_audio(path, sample_rate=8000), samples / 2**15)
    else:
        with pytest.raises(ValueError, match="holds no samples"):
            open_audio(path)


@pytest.mark.parametrize("container", ["WAV", "RF64", "W64", "AIFF", "CAF"])
@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW"])
def test_tag_after_an_empty_data_chunk_is_not_audio(write_file, container, subtype):
    with pytest.raises(ValueError, match="holds no samples"):
        open_audio(write_file(encode_with_soundfile([], 8000, container, subtype) + ID3_TAG))


@pytest.mark.parametrize("channels", [1, 2, 6])
@pytest.mark.parametrize(("valid_bits", "width"), [(12, 2), (16, 3), (20, 3), (16, 4), (20, 4), (24, 4), (32, 4)])
@pytest.mark.parametrize("is_extensible", [False, True])
def test_valid_bits_are_the_high_bits_of_a_container(write_file, valid_bits, width, channels, is_extensible):
    values = np.round(NOISE[:600, 0] * 2.0 ** (valid_bits - 1)).astype(int)
    data = b"".join(int(value << 8 * width - valid_bits).to_bytes(width, "little", signed=True) for value in values)
    options = {"bits": valid_bits}
    if is_extensible:
        options = {"bits": 8 * width, "tag": 0xFFFE, "extension": struct.pack("<HHI", 22, valid_bits, 0) + PCM_GUID}
    path = write_file(encode_wav(data, width=width, channels=channels, **options))
    audio = read_audio(path, sample_rate=8000, channel=channels - 1)
    np.testing.assert_allclose(audio, values[channels - 1 :: channels] / 2 ** (valid_bits - 1), atol=1e-7)


@pytest.mark.parametrize("encoding", ["ALSA", "ALSA without sign extension", "Cool Edit"])
def test_other_encodings_of_24_bits_in_4_bytes_are_recognized(write_file, encoding):
    values = np.r_[np.zeros(20_000), np.round(NOISE[:600, 0] * 2**23)].astype("<i4")
    words = {"ALSA": values, "ALSA without sign extension": values & 0xFFFFFF, "Cool Edit": values.astype("<f4")}
    path = write_file(encode_wav(words[encoding].tobytes(), width=4, bits=24))
    np.testing.assert_allclose(read_audio(path, sample_rate=8000), values / 2**23, atol=1e-7)


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 1200)), min_size=1, max_size=4),
    st.sampled_from([0, 12, BLOCK_SAMPLES - 256, BLOCK_SAMPLES - 255, BLOCK_SAMPLES - 20, BLOCK_SAMPLES - 1]),
    st.floats(0, 1),
)
def test_triggered_recording_is_expanded(tmp_path_factory, runs, first_count, start_fraction):
    stored = [np.resize(PCM, first_count)]
    expanded = stored.copy()
    for audio_count, silence_count in runs:
        marker = np.pad([1 if silence_count >> bit & 1 else -1 for bit in range(32)], (0, 224))
        stored += [marker, PCM[: 256 * audio_count]]
        expanded += [np.zeros(256 * silence_count), PCM[: 256 * audio_count]]
    path = tmp_path_factory.getbasetemp() / "renamed.wav"
    path.write_bytes(encode_wav(np.concatenate(stored).astype("<i2").tobytes()))
    expected = np.concatenate(expanded) / 2**15
    assert open_audio(path).frame_count == len(expected)
    np.testing.assert_array_equal(read_audio(path, sample_rate=8000), expected)
    start = int(start_fraction * len(expected))
    span = read_audio(path, sample_rate=8000, span_s=(start / 8000, (start + 200_000) / 8000))
    np.testing.assert_array_equal(span, expected[start : start + 200_000])


@pytest.mark.parametrize("tail", [np.full(100, -1), np.r_[1, 0, np.full(30, -1)]])
def test_fade_into_digital_silence_is_not_a_marker(write_file, tail):
    samples = np.r_[PCM[:256], tail, np.zeros(1000)].astype("<i2")
    assert open_audio(write_file(encode_wav(samples.tobytes()))).frame_count == len(samples)


def test_gaps_beyond_the_limit_are_an_error(write_file):
    marker = np.pad([1] * 24 + [-1] * 8, (0, 224)).astype("<i2")
    with pytest.raises(ValueError, match="omits 149 hours"):
        open_audio(write_file(encode_wav(marker.tobytes())))
    content = encode_with_ffmpeg(
        create_tone(48_000), "webm", "libopus", shift=lambda time_s: 49 * 3600 * (time_s > 0.5)
    )
    with pytest.raises(ValueError, match="omits 49 hours"):
        read_audio(write_file(content), sample_rate=48_000)


@pytest.mark.parametrize("gap_s", [0.02, 1, 7])
@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libopus", {}),
        ("webm", "libopus", {"piped": True}),
        ("matroska", "aac", {"video": True}),
        ("matroska", "flac", {}),
        ("ipod", "aac", {}),
        ("mp4", "aac", {"piped": True, "movflags": "empty_moov", "frag_duration": "200000"}),
        ("mp4", "libopus", {}),
        ("mov", "alac", {}),
        ("ogg", "libopus", {"page_duration": "20000"}),  # Ogg has one timestamp for each page
        ("asf", "libmp3lame", {}),
    ],
)
def test_gaps_in_a_container_are_silence(write_file, container, codec, options, gap_s):
    audio = np.zeros(3 * 48_000)
    for onset in (12_000, 72_000, 132_000):
        audio[onset : onset + 2400] = create_tone(48_000)[:2400]

    def find_onsets(shift):
        path = write_file(encode_with_ffmpeg(audio, container, codec, shift=shift, **options))
        loud_times_s = np.flatnonzero(np.abs(read_audio(path, sample_rate=48_000)) > 0.25) / 48_000
        return loud_times_s[np.diff(loud_times_s, prepend=-1) > 0.1]

    onsets_s = find_onsets(lambda time_s: gap_s * ((time_s > 0.8) + (time_s > 2.1)))
    np.testing.assert_allclose(onsets_s - find_onsets(lambda time_s: 0), [0, gap_s, 2 * gap_s], atol=0.002)


@pytest.mark.parametrize("shift", [lambda time_s: 5, lambda time_s: 0.018 * (round(time_s / 0.02) % 5 == 3)])
def test_late_start_and_jitter_are_not_gaps(write_file, shift):
    path = write_file(encode_with_ffmpeg(create_tone(48_000), "webm", "libopus", shift=shift))
    assert open_audio(path).duration_s == pytest.approx(1, abs=0.007)


@pytest.mark.parametrize(
    ("rate_text", "rate"), [("32000", 32_000), ("3.2000000E+4", 32_000), ("24414.0625", 24_414.0625)]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_cbin_is_read_with_its_rec_file(write_file, rate_text, rate, channels):
    samples = PCM[:3000].reshape(-1, channels)
    path = write_file(samples.astype(">i2").tobytes(), "bird.138.cbin")
    header = f"File created: Fri\r\n\r\n  begin rec = 0 ms\r\nADFREQ =  {rate_text}\r\nChans = {channels}\r\n"
    write_file(f"{header}Samples = {len(samples)}\r\nT BEFORE = 2.0E+0\r\n".encode(), "bird.138.rec")
    assert open_audio(path).duration_s == len(samples) / rate
    np.testing.assert_array_equal(read_audio(path, sample_rate=rate, channel=channels - 1), samples[:, -1] / 2**15)


@pytest.mark.parametrize(
    ("header", "cause"),
    [(None, r"needs x\.rec"), (b"Chans = 1", "ADFREQ"), (b"ADFREQ=8000\nChans=2\nSamples=60", "truncated.*60.*50")],
)
def test_cbin_error_names_the_cause(write_file, header, cause):
    if header:
        write_file(header, "x.rec")
    with pytest.raises(ValueError, match=rf"x\.cbin .*{cause}"):
        open_audio(write_file(PCM[:100].tobytes(), "x.cbin"))


@pytest.mark.parametrize("factor", [0.5, 2, 3])
def test_flac_with_a_wrong_sample_count_is_read_if_its_last_frame_is_short(write_file, factor):
    def write_flac(sample_count):
        content = encode_with_soundfile(PCM[:sample_count], 8000, "FLAC")
        return write_file(content[:22] + struct.pack(">I", int(factor * sample_count)) + content[26:])

    np.testing.assert_array_equal(read_audio(write_flac(9000), sample_rate=8000), PCM[:9000] / 2**15)
    if factor > 1:
        with pytest.raises(
            ValueError, match=f"truncated: its header declares {factor * 8192} samples, and it has 8192"
        ):
            read_audio(write_flac(8192), sample_rate=8000)


@pytest.mark.parametrize("padding", [1, 512, 100_000])
def test_padding_after_an_id3_tag_is_skipped(write_file, padding):
    content = encode_with_soundfile(create_tone(44_100), 44_100, "MP3")
    assert open_audio(write_file(ID3_TAG + bytes(padding) + content)).frame_count == 44_100


def test_vbr_mp3_without_a_xing_header_is_read_to_the_end(write_file):
    content = encode_with_soundfile(np.r_[NOISE[:9000, 0], np.zeros(79_200)], 44_100, "MP3")
    path = write_file(content[content.index(b"\xff\xfb", 200) :])
    assert 2 <= open_audio(path).duration_s < 2.06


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
    with pytest.raises(ValueError, match=r"x\.audio .*truncated"):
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
    with pytest.raises(ValueError, match=r"x\.audio .*truncated"):
        read_audio(write_file(content[: len(content) // 2]), sample_rate=24_000)


@pytest.mark.parametrize("rate", [8000, 24_414, 192_000])
def test_resampling_preserves_times(write_file, rate):
    audio = read_audio(write_file(encode_with_soundfile(create_tone(rate), rate)), sample_rate=24_000)
    np.testing.assert_allclose(audio[500:-500], create_tone(24_000)[500:-500], atol=1e-3)


def test_blockwise_resampling_matches_one_call(write_file):
    noise = np.resize(NOISE, 2 * BLOCK_SAMPLES + 5)
    path = write_file(encode_with_soundfile(noise, 44_100, "WAV", "FLOAT"))
    np.testing.assert_allclose(read_audio(path, sample_rate=24_000), soxr.resample(noise, 44_100, 24_000), atol=1e-6)


@pytest.mark.parametrize("container", ["W64", "AIFF", "FLAC", "MP3", "OGG"])
def test_spans_are_sample_exact(write_file, monkeypatch, container):
    monkeypatch.setattr("earmark.io.decoding._MAX_DISCARDED_SAMPLES", 20_000)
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
        open_audio(write_file(playlist, "x.m3u8"))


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
