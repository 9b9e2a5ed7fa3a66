"""The papers' own datasets, on small folders in their layouts."""

import functools
import hashlib
import http.server
import tarfile
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pooch
import pytest
import soundfile

from earmark import datasets
from earmark.birds.features import FRAME_S
from earmark_studies import downloads
from earmark_studies.birds.data.catalog import load_folds
from earmark_studies.birds.dcca.blocks import concatenate_blocks
from earmark_studies.polyphony.data import mixing, usm
from earmark_studies.polyphony.data.catalog import load_splits

ARCHIVE = downloads.Archive("tworadiobirds", "10.5281/zenodo.7253729", "*_SdrChannels.w64")


def test_tworadiobirds_is_split_by_recording_with_both_birds_labels(radio_directory):
    (fold,) = load_folds(str(radio_directory), "clean", {})
    assert [[block.recording[-17] for block in part] for part in vars(fold).values()] == [["1"], ["2"], ["3"], ["4"]]
    labels = pd.concat(map(pd.read_csv, radio_directory.rglob("[!.]*_voc.csv"))).query("file.str.contains('_1_')")
    assert fold.train[0].vocal.sum() * FRAME_S == pytest.approx(labels.duration.sum() / 24_000, abs=0.1)
    # The simulated calls stand out on the accelerometers, and hardly on the microphone.
    mic, acc = (concatenate_blocks(fold.train, view)[10:30, fold.train[0].vocal].mean() for view in ("mic", "acc"))
    assert acc > mic + 0.3


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*_female_voc.csv", "lacks 2018-08-14_female_voc.csv"),
        ("*_voc.csv", "lacks <date>_male_voc.csv"),
        ("*_2_SdrChannels.w64", r"labels b8p2male-b10o15female_2_SdrChannels\.w64, but that recording is missing"),
    ],
)
def test_tworadiobirds_names_what_is_missing(radio_directory, pattern, message):
    for path in radio_directory.rglob(pattern):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=message):
        load_folds(str(radio_directory), "clean", {})


@pytest.mark.parametrize(("cells", "cause"), [("1.5,100", "an integer"), ("9999999,100", "ends after")])
def test_tworadiobirds_names_a_bad_row(radio_directory, cells, cause):
    table = radio_directory / "labels/2018-08-14_male_voc.csv"
    table.write_text(f"file,onset,duration\nb8p2male-b10o15female_1_SdrChannels.w64,{cells}\n")
    with pytest.raises(ValueError, match=f"male_voc.csv: row 2 .*{cause}"):
        load_folds(str(radio_directory), "clean", {})


def test_usm_gives_its_own_mixes_and_some_single_stems(usm_directory):
    stems, mixtures = load_splits(str(usm_directory), {})
    assert [mixture.polyphony for mixture in mixtures["test"]] == [2, 3, 4, 5, 6, 1] and len(stems["test"]) == 20
    mixture = mixtures["test"][1]
    assert sorted(mixture.labels) == [
        usm.CLASSES[k] for k in np.load(usm_directory / "eval/1_mix_target.npy").nonzero()[0]
    ]
    mono = soundfile.read(usm_directory / "eval/1_mix.wav")[0].mean(axis=1)
    assert np.corrcoef(mixture.render_audio(), mono[::2])[0, 1] > 0.99 and np.abs(mixture.render_audio()).max() == 1


def test_usm_trusts_a_stems_own_target_over_the_order_of_the_table(usm_directory):
    labels = usm.load_usm(str(usm_directory))["test"][0].labels[::-1]
    for k, label in enumerate(labels):
        np.save(usm_directory / f"eval/0_stem_{k}_target.npy", np.isin(usm.CLASSES, label))
    assert usm.load_usm(str(usm_directory))["test"][0].labels == labels


def test_a_silent_stem_of_usm_is_no_error(usm_directory):
    soundfile.write(usm_directory / "eval/0_mix_stem_1.wav", np.zeros(220_500), 44_100)
    assert mixing.describe_mixtures(usm.load_usm(str(usm_directory))["test"][:1]).level_db.tolist() == [0, -100]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("val/*", "lacks the directory val"), ("eval/3_mix_stem_4.wav", r"lacks 1 .*3_mix_stem_4\.wav")],
)
def test_usm_names_what_is_missing(usm_directory, pattern, message):
    for path in usm_directory.glob(pattern):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=message):
        usm.load_usm(str(usm_directory))


def test_usm_refuses_a_table_that_disagrees_with_the_targets(usm_directory):
    np.save(usm_directory / "train/0_mix_target.npy", np.ones(26))
    with pytest.raises(ValueError, match=r"0_mix\.wav disagree with usm_train\.csv"):
        usm.load_usm(str(usm_directory))


@pytest.mark.needs("usm-metadata")
def test_the_real_usm_metadata():
    classes, evaluation, _ = datasets.fetch("usm-metadata")
    assert classes.read_text().splitlines() == usm.CLASSES
    polyphony = usm.read_metadata(evaluation).groupby("usm_id").size()
    assert polyphony.value_counts().sort_index().tolist() == [211, 453, 672, 446, 218]


@pytest.fixture
def record(radio_directory, tmp_path, monkeypatch):
    """A local server as a mock of Zenodo, and an empty data directory."""
    path = tmp_path / "served" / "TwoRadiobirds.zip"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for member in radio_directory.rglob("*"):
            archive.write(member, member.relative_to(radio_directory))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=path.parent)
    md5 = hashlib.md5(path.read_bytes()).hexdigest()
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def registry(store):
            assert store.base_url == "doi:10.5281/zenodo.7253729/"
            store.registry[path.name] = f"md5:{md5}"
            store.urls[path.name] = f"http://127.0.0.1:{server.server_port}/{path.name}"

        monkeypatch.setattr(pooch.Pooch, "load_registry_from_doi", registry)
        monkeypatch.setenv("EARMARK_DATA", str(tmp_path / "data"))
        yield path
        server.shutdown()


def test_an_archive_is_fetched_and_unpacked_once(record, radio_directory):
    assert ARCHIVE.compute_checksum("tworadiobirds") == ARCHIVE.compute_checksum(str(radio_directory))
    record.unlink()
    assert len(load_folds("tworadiobirds", "clean", {})[0].unlabelled) == 1


def test_a_damaged_download_names_its_address_and_directory(record):
    record.write_bytes(b"other")
    with pytest.raises(
        datasets.DataUnavailableError, match=r"(?s)zenodo\.7253729.*Unpack it into .*data.tworadiobirds"
    ):
        ARCHIVE.locate("tworadiobirds")
    assert not ARCHIVE.is_downloaded("tworadiobirds")


def test_transient_errors_of_zenodo_are_retried(record, monkeypatch):
    remaining_statuses = [429, 503]
    sleeps_s = []
    serve_file = http.server.SimpleHTTPRequestHandler.do_GET

    def respond(handler):
        return handler.send_error(remaining_statuses.pop(0)) if remaining_statuses else serve_file(handler)

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", respond)
    monkeypatch.setattr(datasets, "time", SimpleNamespace(sleep=sleeps_s.append))
    ARCHIVE.locate("tworadiobirds")
    assert sleeps_s == [2, 4] and ARCHIVE.is_downloaded("tworadiobirds")


def test_an_empty_record_or_directory_is_no_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))
    monkeypatch.setattr(pooch.Pooch, "load_registry_from_doi", lambda _: None)
    (tmp_path / "tworadiobirds").mkdir()
    with pytest.raises(datasets.DataUnavailableError, match="lists no files"):
        ARCHIVE.locate("tworadiobirds")


def test_unpacking_stays_inside_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../outside"))
    monkeypatch.setattr(downloads, "download_doi", lambda *_: [tmp_path / "data.tar"])
    with pytest.raises(datasets.DataUnavailableError, match="outside"):
        ARCHIVE.locate("tworadiobirds")
    assert not (tmp_path / "outside").exists()
