"""Simulated audio in the layouts of the papers' own datasets."""

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr

from earmark_studies.birds.data.cage_simulator import simulate_cage
from earmark_studies.polyphony.data import usm
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import draw_split
from earmark_studies.polyphony.data.simulator import SOUNDS


@pytest.fixture(scope="session")
def radio_cages():
    return [simulate_cage(str(number), 20, vocal_fraction=0.2) for number in (1, 2, 3, 4)]


@pytest.fixture
def radio_directory(tmp_path, radio_cages):
    """Simulated audio in the layout of TwoRadioBirds: three labelled recordings and an unlabelled one."""
    root = tmp_path / "radio"
    audio_directory = root / "2018-08-14"
    audio_directory.mkdir(parents=True)
    (audio_directory / "b8p2male-b10o15female_1_DAQmxChannels.w64").write_text("a sidecar")
    rows = []
    for number, cage in enumerate(radio_cages, 1):
        name = f"b8p2male-b10o15female_{number}_SdrChannels.w64"
        soundfile.write(audio_directory / name, np.vstack([cage.mic, cage.accelerometers]).T, 24_000)
        if number < 4:
            rows += [(name, int(onset), int(offset - onset)) for onset, offset in 24_000 * cage.events.to_numpy()]
    labels = pd.DataFrame(rows, columns=["file", "onset", "duration"])
    (root / "labels").mkdir()
    for bird, bird_labels in {"male": labels[::2], "female": labels[1::2]}.items():
        bird_labels.reset_index(drop=True).to_csv(root / f"labels/2018-08-14_{bird}_voc.csv")
    return root


@pytest.fixture(scope="session")
def usm_mixtures():
    return draw_split(load_stems("simulated"), "test", per_polyphony=1)[1:]


@pytest.fixture
def usm_directory(tmp_path, usm_mixtures):
    """Simulated audio in the layout of USM: a soundscape of each polyphony from 2 in each split."""
    root = tmp_path / "usm"
    columns = ["class_usm", "file", "is_foreground", "mix_coeff_db", "usm_id"]
    for split in usm.SPLIT_DIRECTORIES.values():
        (root / split).mkdir(parents=True)
        rows = []
        for number, mixture in enumerate(usm_mixtures):
            rows += write_usm_soundscape(root / split, number, mixture)
        pd.DataFrame(rows, columns=columns).to_csv(root / f"usm_{split}.csv", sep=";")
    return root


def write_usm_soundscape(directory, number, mixture):
    """Write the mix, its target and its stems, and return a metadata row for each stem."""
    tracks = soxr.resample(mixture.render_tracks().T / 4, 22_050, 44_100)
    labels = [usm.CLASSES[sorted(SOUNDS).index(label)] for label in mixture.labels]
    soundfile.write(directory / f"{number}_mix.wav", tracks.sum(axis=1)[:, None] * [0.3, 0.7], 44_100)
    np.save(directory / f"{number}_mix_target.npy", np.isin(usm.CLASSES, labels).astype(int))
    rows = []
    for index, (label, part) in enumerate(zip(labels, mixture.parts, strict=True)):
        soundfile.write(directory / f"{number}_mix_stem_{index}.wav", tracks[:, index], 44_100)
        rows.append((label, part.stem.name, part.foreground, part.gain_db, number))
    return rows
