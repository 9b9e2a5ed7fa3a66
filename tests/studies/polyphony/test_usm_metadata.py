import hashlib
import subprocess
from pathlib import Path

import pooch
import pytest

from earmark import datasets
from earmark_studies.polyphony.data import usm

CONTENTS = b"class_usm;usm_id\ncar;0\n"


@pytest.fixture
def mock_download(tmp_path, monkeypatch):
    """Make every download deliver `CONTENTS`, without a network."""
    monkeypatch.setenv("EARMARK_DATA", str(tmp_path))

    def download(url, output_file, _):
        Path(output_file).write_bytes(CONTENTS)

    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *arguments, **options: download)


@pytest.mark.parametrize("name", ["usm_train.csv", "usm_val.csv", "usm_eval.csv"])
def test_a_table_with_the_wrong_hash_is_refused_and_not_kept(mock_download, tmp_path, name):
    with pytest.raises(datasets.DataUnavailableError, match="does not match"):
        usm.fetch_metadata(name)
    assert not (tmp_path / "usm-metadata" / name).exists()


def test_tables_with_the_expected_hashes_are_accepted(mock_download, monkeypatch):
    blob_id = subprocess.run(["git", "hash-object", "--stdin"], input=CONTENTS, capture_output=True, check=True).stdout
    monkeypatch.setitem(usm.GIT_BLOB_IDS, "usm_train.csv", blob_id.decode().strip())
    checksums = datasets.load_registry()["usm-metadata"]["sha256"]
    monkeypatch.setitem(checksums, "usm_val.csv", hashlib.sha256(CONTENTS).hexdigest())
    assert usm.fetch_metadata("usm_train.csv").read_bytes() == CONTENTS
    assert usm.fetch_metadata("usm_val.csv").read_bytes() == CONTENTS
