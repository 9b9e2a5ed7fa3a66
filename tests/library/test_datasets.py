import hashlib
import re
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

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


@pytest.fixture
def sleeps_s(monkeypatch):
    """The delays that downloads request, on a clock that stays at the epoch."""
    delays_s = []
    monkeypatch.setattr(datasets, "time", SimpleNamespace(sleep=delays_s.append, time=lambda: 0))
    return delays_s


@pytest.mark.parametrize(
    ("responses", "expected_sleeps_s", "error"),
    [
        ([(429, None), (503, "soon")], [2, 4], None),
        ([(429, "60"), (429, "1")], [60, 4], None),
        ([(503, "Thu, 01 Jan 1970 00:01:30 GMT")], [90], None),
        ([("disconnect", None), (200, None)], [2, 4], None),
        ([(404, "1")], [], "404"),
        ([(429, "86400")], [], "retry after 86400 s"),
        ([(500, None)] * 7, [2, 4, 8, 16, 32, 64], "500"),
    ],
)
def test_only_transient_errors_are_retried(upstream, sleeps_s, monkeypatch, responses, expected_sleeps_s, error):
    pending = list(responses)
    serve_file = SimpleHTTPRequestHandler.do_GET

    def respond(handler):
        if not pending:
            return serve_file(handler)
        status, retry_after = pending.pop(0)
        if status != "disconnect":
            handler.send_response(status)
            handler.send_header("Content-Length", "5")  # no body follows, so a transfer is interrupted
            if retry_after:
                handler.send_header("Retry-After", retry_after)
            handler.end_headers()

    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", respond)
    if error:
        with pytest.raises(datasets.DataUnavailableError, match=error):
            datasets.fetch("toy")
    else:
        assert datasets.fetch("toy")[0].read_bytes() == b"sound"
    assert sleeps_s == expected_sleeps_s


def test_failure_to_connect_is_retried_only_after_a_download_has_succeeded(upstream, sleeps_s):
    entry = datasets.load_registry()["toy"]
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        entry["url"] = {"": entry["url"], "b": f"http://127.0.0.1:{not_listening.getsockname()[1]}/b"}
        entry["sha256"]["b.wav"] = "0" * 64
        for _ in range(2):  # the second call downloads nothing before it fails
            with pytest.raises(datasets.DataUnavailableError, match=r"b\.wav from"):
                datasets.fetch("toy")
            assert sleeps_s == [2, 4, 8, 16, 32, 64]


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
