"""Run by scripts/check_wheel.sh, in an environment that has only the wheel and its dependencies."""

import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from earmark.birds import detect, fine_tune, read_events, score_events, write_events
from earmark.polyphony import count

SAMPLE_RATE = 32_000
ONSETS_S = np.arange(0.5, 10)


def write_calls(path):
    """Write 10 s of faint noise with a harmonic call of 150 ms at each of ONSETS_S."""
    samples = np.random.default_rng(0).normal(0, 1e-3, 10 * SAMPLE_RATE)
    times = np.arange(int(0.15 * SAMPLE_RATE)) / SAMPLE_RATE
    phase = 2 * np.pi * (700 * times - 300 * times**2)
    call = sum(0.03 * np.sin(harmonic * phase) for harmonic in range(1, 10))
    for onset_s in ONSETS_S:
        samples[int(onset_s * SAMPLE_RATE) :][: len(call)] += call
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())


assert find_spec("earmark").origin.startswith(sys.prefix)
assert find_spec("earmark_studies") is None
write_calls("calls.wav")
np.testing.assert_allclose(detect("calls.wav").onset_s, ONSETS_S, atol=0.02)
assert count("calls.wav").polyphony.tolist() == [1, 1]
Path("my-bird").mkdir()
write_calls("my-bird/calls.wav")
rows = [f"{onset_s}\t{onset_s + 0.15}\ttet\n" for onset_s in ONSETS_S]
Path("my-bird/calls.txt").write_text("".join(rows) + "0.1\t0.2\tn\n")
result = fine_tune("my-bird", "runs/my-bird", ignore=["n"])
assert result.run_directory.is_dir() and result.scores.query("kept").f1.item() > 0.9
events = detect("calls.wav", run="runs/my-bird")
write_events(events, "calls.txt", format="raven")
assert (
    score_events(read_events("my-bird/calls.txt", ignore=["n"]), read_events("calls.txt"), duration_s=10).frame_f1 > 0.9
)
print(f"detect, fine_tune and count run from the wheel on Python {sys.version.split()[0]}")
