"""Store what the shipped counters say about test audio: `python scripts/run_counters.py OUTPUT_DIRECTORY`.

`earmark_studies.polyphony.tables` scores the outputs. It fetches ESC-50, and reads none of its training folds.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import fft

from earmark.datasets import fetch
from earmark.io.audio import read_audio
from earmark.io.tables import format_csv
from earmark.polyphony import count
from earmark.polyphony.counting import COLUMNS
from earmark.polyphony.features import SAMPLE_RATE, SAMPLES
from earmark.polyphony.naming import NAMES, TAG_CLASSES
from earmark_studies.polyphony.data.catalog import load_speech_music_stems, load_stems
from earmark_studies.polyphony.data.mixing import draw_split

NAME_BY_LABEL = {label: name for name, labels in TAG_CLASSES.items() for label in labels.split("; ")}
PAPER_NAMES = NAMES[:26]

type Window = tuple[str, np.ndarray, int | None, list[str]]  # the test, the audio, any true count, and the true names


def generate_noise(seed: int) -> np.ndarray:
    """Generate 5 s of noise of unit deviation, whose slope lies between white and brown."""
    rng = np.random.default_rng(seed)
    hz = fft.rfftfreq(SAMPLES, 1 / SAMPLE_RATE).clip(20)
    noise = fft.irfft(fft.rfft(rng.normal(size=SAMPLES)) * hz ** rng.uniform(-1, 0))
    return noise / noise.std()


def iterate_esc50_windows() -> Iterator[Window]:
    stems = load_stems("esc50")
    for mixture in draw_split(stems, "test", per_polyphony=200):
        names = sorted({NAME_BY_LABEL[label] for label in mixture.labels if label in NAME_BY_LABEL})
        yield "Mixtures of ESC-50", mixture.render_audio(), mixture.polyphony, names
    for index, stem in enumerate(stems["test"]):
        audio = read_audio(stem.origin, sample_rate=SAMPLE_RATE)[:SAMPLES]
        name = NAME_BY_LABEL.get(stem.label)
        if name is None:
            yield "Clips of other classes", audio, None, []
        else:
            yield f"Clips of {"the paper's" if name in PAPER_NAMES else 'the added'} classes", audio, None, [name]
        if name == "birds":
            yield "Birds in noise at 0 dB", audio / audio.std() + generate_noise(index), None, [name]


def iterate_other_windows() -> Iterator[Window]:
    for stem in load_speech_music_stems()["test"]:
        yield stem.label.capitalize(), stem.audio[:SAMPLES], 1, [stem.label]
    for seed in range(50):
        yield "Generated noise", generate_noise(seed), None, []
    for path in fetch("finch-song") + fetch("songbirds")[:70]:  # a zebra finch's room, and a Bengalese finch's
        if path.suffix == ".wav":
            audio = read_audio(path, sample_rate=SAMPLE_RATE)
            spans = np.lib.stride_tricks.sliding_window_view(audio, SAMPLE_RATE)[:: SAMPLE_RATE // 10]
            yield "Quietest second of bird recordings", min(spans, key=np.std), None, []
    for path in fetch("usm-stimuli"):
        yield "USM stimuli", read_audio(path, sample_rate=SAMPLE_RATE)[:SAMPLES], int(path.parent.name), []


rows: dict[str, list[pd.DataFrame]] = {"esc50": [], "esc10": []}
for windows in (iterate_esc50_windows(), iterate_other_windows()):
    for test, audio, truth, names in windows:
        for weights, tables in rows.items():
            table = count(audio, sample_rate=SAMPLE_RATE, weights=weights)
            labels = {
                "classes": table.classes.map("; ".join),
                "test": test,
                "truth": truth,
                "expected": "; ".join(names),
            }
            tables.append(table[COLUMNS].assign(**labels))
for weights, tables in rows.items():
    Path(sys.argv[1], f"{weights}.csv").write_text(format_csv(pd.concat(tables), "%.5f"))
