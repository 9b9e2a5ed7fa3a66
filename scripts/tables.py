"""`python scripts/tables.py`: fill in the docs' tables from the recorded runs.

A table follows a line `<!-- table: name -->`, where `name` is a key of `TABLES`.
"""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from earmark.io.tables import read_csv
from earmark.runs import find_runs
from earmark_studies.birds import results as birds
from earmark_studies.polyphony import tables as counting
from earmark_studies.runs import Runs, get_recorded_directory

PAGES = [Path(__file__).parents[1] / name for name in ("docs/results.md", "lib/earmark/weights/README.md")]
TABLE_PATTERN = re.compile(r"(<!-- table: ([\w-]+) -->\n)(?:\|.*\n)*")


def read_fine_tuning_scores(pattern: str) -> pd.DataFrame:
    """Return the test scores of the fine-tuning runs whose dataset matches `pattern`."""
    scores = Runs(find_runs(get_recorded_directory("studies/fine-tuning"), "birds")).read_table("table", "dataset")
    return scores[(scores.part == "test") & scores.dataset.str.fullmatch(pattern)].sort_values("dataset")


def build_f1_table(pattern: str, *scores: str) -> pd.DataFrame:
    """Return each dataset's mean scores for Otsu's method, and for the detector before and after fine-tuning."""
    groups = read_fine_tuning_scores(pattern).groupby(["dataset", "method"])[list(scores)]
    table = groups.mean().unstack().reindex(["Otsu", "before", "after"], axis=1, level="method")
    return table.set_axis([f"{score}: {method}" for score, method in table], axis=1).map("{:.3f}".format)


def build_type_table() -> pd.DataFrame:
    """Return the scores of the kept detector and its types."""
    scores = read_fine_tuning_scores(".*-types").query("kept")
    groups = scores.groupby(scores.dataset.str.removesuffix("-types"))
    table = groups[["f1", "event_f1"]].mean().map("{:.3f}".format)
    return table.join(groups.syllable_error_rate.mean().map("{:.2%}".format))


def build_false_alarm_table() -> pd.DataFrame:
    """Pool the three colours of noise, and the six classes of machinery."""
    table = read_csv(get_recorded_directory("studies/false-alarms/false_alarms.csv"))
    audio = table.sound.str.endswith("noise").map({True: "noise", False: "machinery"})
    return table.drop(columns="sound").groupby(audio.rename("audio"), sort=False).sum().astype(int)


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "bird-table1": lambda: birds.summarize_table1(birds.load_table1()),
    "scarce-labels": lambda: birds.summarize_trend(birds.load_scarce_label_scores(), "labelled_percent"),
    "unlabelled-audio": lambda: birds.summarize_trend(birds.load_unlabelled_audio_scores(), "unlabelled_minutes"),
    "balancing": lambda: birds.summarize_cells(birds.load_cells().read_table("table")),
    "unseen-species": lambda: build_f1_table("zebra-finch|bengalese-finch|canary", "f1", "event_f1"),
    "syllable-types": build_type_table,
    "other-recordings": lambda: build_f1_table(r"mouse-\d|bdcca-release", "f1"),
    "false-alarms": build_false_alarm_table,
    "esc10": lambda: counting.build_method_table("esc10").drop(columns="start"),
    "esc50": lambda: counting.build_method_table("esc50").drop(columns="start"),
    "shipped-counts": counting.build_shipped_count_table,
    "first-names": counting.build_first_name_table,
    "mixture-names": counting.build_mixture_name_table,
}


def format_column(column: pd.Series) -> pd.Series:
    """Format counts with separators, and scores with two decimals."""
    if column.dtype.kind in "if":
        template = "{:,.0f}" if (column.dropna() % 1 == 0).all() else "{:.2f}"
        column = column.map(template.format, na_action="ignore")
    return column.fillna("")


def format_table(name: str) -> str:
    """Format a table of `TABLES` as Markdown."""
    table = TABLES[name]()
    text = table.rename_axis([level or "" for level in table.index.names]).reset_index().apply(format_column)
    return text.rename(columns=lambda name: str(name).replace("_", " ")).to_markdown(index=False, disable_numparse=True)


def fill_tables(text: str) -> str:
    """Return a page with its tables up to date."""
    return TABLE_PATTERN.sub(lambda match: f"{match[1]}{format_table(match[2])}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill_tables(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
