"""Count the shipped detector's events in audio without birds: `python scripts/false_alarms.py OUT.csv`.

The audio is an hour each of steady white, pink and brown noise, and ESC-50's machinery classes outside ESC-10.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from earmark import datasets
from earmark.birds import detect
from earmark.birds.features import SAMPLE_RATE
from earmark.io.audio import open_audio
from earmark.io.files import write_atomically
from earmark.io.tables import format_csv
from earmark_studies.birds.data.song_simulator import NOISE_SLOPES, generate_noise

MACHINERY_CLASSES = ["airplane", "engine", "hand_saw", "train", "vacuum_cleaner", "washing_machine"]
NOISE_CLIP_COUNT = 12
NOISE_CLIP_S = 300

output_path = Path(sys.argv[1])
paths = {path.name: path for path in datasets.fetch("esc50")}
rows = []
rng = np.random.default_rng(0)
for colour, slope in NOISE_SLOPES.items():
    for _ in range(NOISE_CLIP_COUNT):
        noise = 0.05 * generate_noise(rng, NOISE_CLIP_S * SAMPLE_RATE, slope)
        rows.append((f"{colour} noise", NOISE_CLIP_S, len(detect(noise, sample_rate=SAMPLE_RATE))))
metadata = pd.read_csv(paths["esc50.csv"])
for clip in metadata[metadata.category.isin(MACHINERY_CLASSES)].sort_values(["category", "filename"]).itertuples():
    path = paths[clip.filename]
    rows.append((clip.category, open_audio(path).duration_s, len(detect(path))))

groups = pd.DataFrame(rows, columns=["sound", "seconds", "events"]).groupby("sound", sort=False)
table = groups.sum().assign(clips=groups.size(), clips_with_events=groups.events.agg(np.count_nonzero)).reset_index()
write_atomically(output_path, format_csv(table).encode())
print(table.to_string(index=False))
