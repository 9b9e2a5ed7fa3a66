import hashlib
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from earmark import datasets


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    (served := tmp_path / "upstream").mkdir()
    (served / "a b.wav").write_bytes(b"sound")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        files = {"a b.wav": hashlib.sha256(b"sound").hexdigest()}
        entry = {"url": f"http://127.0.0.1:{server.server_port}/", "sha256": files}
        monkeypatch.setattr(datasets, "load_registry", lambda: {"toy": entry})
        monkeypatch.setenv("EARMARK_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served / "a b.wav"
        server.shutdown()


def test_a_file_is_fetched_once(upstream):
    assert not datasets.is_downloaded("toy")
    assert datasets.fetch("toy")[0].read_bytes() == b"sound"
    upstream.unlink()
    assert datasets.is_downloaded("toy") and datasets.fetch("toy")[0].read_bytes() == b"sound"


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"other")])
def test_failed_download_names_the_file_its_address_and_its_directory(upstream, damage):
    damage(upstream)
    with pytest.raises(datasets.DataUnavailableError, match=r"(?s)a b\.wav from http://127.*into .*toy"):
        datasets.fetch("toy")
    assert not datasets.is_downloaded("toy")


def test_longest_prefix_selects_the_address(monkeypatch):
    entry = {"url": {"a/": "first/", "a/b.wav": "second/c.wav"}}
    monkeypatch.setattr(datasets, "load_registry", lambda: {"toy": entry})
    assert datasets.get_url("toy", "a/x y.wav") == "first/x%20y.wav"
    assert datasets.get_url("toy", "a/b.wav") == "second/c.wav"


@pytest.mark.parametrize("dataset", datasets.load_registry())
def test_every_registered_file_has_a_pinned_address_and_a_checksum(dataset):
    assert datasets.get_credit(dataset)
    for name, checksum in datasets.load_registry()[dataset]["sha256"].items():
        assert re.match("https://.*/[0-9a-f]{40}/", datasets.get_url(dataset, name))
        assert re.fullmatch("[0-9a-f]{64}", checksum)


def test_unknown_dataset_is_rejected_with_the_valid_names():
    with pytest.raises(ValueError, match=r"'esc-10'.*esc10"):
        datasets.fetch("esc-10")
