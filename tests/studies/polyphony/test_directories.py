import itertools
import shutil

import numpy as np
import pytest
import soundfile

from earmark_studies.polyphony.data.catalog import get_dataset, load_stems
from earmark_studies.polyphony.data.mixing import SPLITS


def write_stems(directory, classes="abcdef", names=("1.wav", "2.wav", "3/x.wav", "3/y.wav")):
    rng = np.random.default_rng(0)
    for label, name in itertools.product(classes, names):
        path = directory / label / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, rng.normal(0, 0.1, 800), 8000)
    return str(directory)


def list_split_names(directory, label="a"):
    stems = load_stems(str(directory))
    return [[stem.name for stem in stems[split] if stem.label == label] for split in SPLITS]


def test_a_directory_is_split_by_source(tmp_path):
    write_stems(tmp_path)
    assert list_split_names(tmp_path) == [["a/1.wav"], ["a/2.wav"], ["a/3/x.wav", "a/3/y.wav"]]


def test_one_name_with_two_extensions_is_one_source(tmp_path):
    write_stems(tmp_path, names=("r0.wav", "r1.wav", "r2.flac", "r2.wav"))
    assert list_split_names(tmp_path) == [["a/r0.wav"], ["a/r1.wav"], ["a/r2.flac", "a/r2.wav"]]


def test_identical_files_are_one_source(tmp_path):
    write_stems(tmp_path)
    shutil.copy(tmp_path / "a/1.wav", tmp_path / "a/copy.wav")
    assert list_split_names(tmp_path) == [["a/1.wav", "a/copy.wav"], ["a/2.wav"], ["a/3/x.wav", "a/3/y.wav"]]


def test_a_copy_in_another_class_keeps_its_split(tmp_path):
    write_stems(tmp_path)
    shutil.copy(tmp_path / "a/1.wav", tmp_path / "b/copy.wav")
    assert list_split_names(tmp_path, "b") == [["b/1.wav", "b/copy.wav"], ["b/2.wav"], ["b/3/x.wav", "b/3/y.wav"]]


@pytest.mark.parametrize(
    ("layout", "message"),
    [({"classes": "abc"}, "at least 6 classes"), ({"names": ["1.wav", "2.wav", "2.flac"]}, "needs 3 recordings")],
)
def test_the_error_names_what_a_directory_lacks(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        load_stems(write_stems(tmp_path, **layout))


def test_every_invalid_stem_is_listed(tmp_path):
    write_stems(tmp_path)
    soundfile.write(tmp_path / "a/1.wav", np.zeros(800), 8000)
    (tmp_path / "b/2.wav").write_text("words")
    with pytest.raises(ValueError, match=r"(?s)a/1\.wav is silent.*2\.wav is not audio"):
        load_stems(str(tmp_path))


@pytest.mark.parametrize("name", ["esc11", "finch-pairs", ""])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="simulated, esc10, esc50, esc50-unseen, usm"):
        get_dataset(name)
