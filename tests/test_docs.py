"""The README and the docs."""

import re
import runpy
from pathlib import Path

import pytest
import soundfile

from earmark import datasets
from earmark.birds.features import SAMPLE_RATE
from synthetic import synthesize_song

ROOT = Path(__file__).parents[1]
TABLES = runpy.run_path(str(ROOT / "scripts/tables.py"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "lib/earmark/weights/README.md"]
PAGES += [*ROOT.glob("notebooks/*.py"), *ROOT.glob("notebooks/*/*.py")]


def run_readme_example():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    tables = []
    exec(code, {"print": tables.append})
    return tables


def test_readme_example_runs_without_the_real_data(tmp_path, monkeypatch):
    song = synthesize_song(0, 5)
    soundfile.write(tmp_path / "song.wav", song.mic, SAMPLE_RATE)
    monkeypatch.setattr(datasets, "fetch", lambda name: [tmp_path / "song.wav"])
    events, counts = run_readme_example()
    assert len(events) == len(song.events) and len(counts) == 1


@pytest.mark.needs("finch-song")
@pytest.mark.needs("speech-music")
def test_readme_example_finds_the_real_sounds():
    events, counts = run_readme_example()
    assert len(events) > 5 and set(counts.classes.sum()) == {"music"}


@pytest.mark.slow
@pytest.mark.parametrize("page", TABLES["PAGES"], ids=lambda page: page.name)
def test_tables_are_those_of_the_recorded_runs(page):
    text = page.read_text(encoding="utf-8")
    assert TABLES["TABLE_PATTERN"].search(text)
    assert TABLES["fill_tables"](text) == text, "Run python scripts/tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*\.\w+|(?=#))#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path
