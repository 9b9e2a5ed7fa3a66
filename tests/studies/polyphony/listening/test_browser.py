"""The page in Chromium, against scripts/listen.py. One server and two kernels serve all the checks."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from earmark_studies.polyphony.listening.answers import read_records
from notebook_runner import ROOT, run_in_process

SCRIPT = ROOT / "scripts/listen.py"
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_S = 120
IDLE_TIMEOUT_S = 15
PHONE = {"width": 320, "height": 640}
IS_PLAYING = "() => (a => a.duration === 5 && a.currentTime > 0 && !a.error)(document.querySelector('audio'))"
LIST_OVERFLOWING = """() => [...document.querySelectorAll('.earmark-listening *')]
    .filter(node => node.getBoundingClientRect().right > innerWidth).map(node => node.outerHTML.slice(0, 80))"""
# The timing of a busy machine: the widget's state arrives after its first lookup, and before a 100 ms timer fires.
DELAY_WIDGET_STATE = """{
    const isLoading = new Promise(resolve => new MutationObserver(
        () => document.body?.textContent.includes("Loading widget") && resolve()
    ).observe(document, {childList: true, subtree: true}));
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (message) { isLoading.then(() => send.call(this, message)) };
    const setTimer = setTimeout;
    window.setTimeout = (callback, ms, ...rest) => setTimer(callback, ms === 100 ? 10_000 : ms, ...rest);
}"""
DROP_MESSAGES = """() => {
    WebSocket.prototype.send = () => {};
    const now = Date.now;
    const start = now();
    Date.now = () => start + 5 * (now() - start);  // shortens the reply timeout
}"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport=PHONE)
        page.set_default_timeout(1000 * TIMEOUT_S)
        expect.set_options(timeout=1000 * TIMEOUT_S)
        yield page
        browser.close()


@pytest.fixture
def url(tmp_path):
    """Run the script in `tmp_path`, with a relative ANSWERS and a short idle timeout."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = f"import sys; sys.path.append({str(SCRIPT.parent)!r}); import listen; "
    code += f"listen.IDLE_TIMEOUT_S = {IDLE_TIMEOUT_S}; listen.main()"
    log_path = tmp_path / "server.log"
    command = [sys.executable, "-c", code, "simulated", "answers", str(port)]
    with log_path.open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as server:
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not is_port_open(port):
                assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sign_in(page, code):
    page.get_by_label("Age group").select_option("25-34")
    page.get_by_label("Code").fill(code)
    press_keys(page, "Enter")


def expect_screen(page, heading):
    expect(page.get_by_role("heading", name=heading)).to_be_visible()
    expect(page.get_by_text("Classes: chime, click")).to_be_visible()
    assert page.evaluate(LIST_OVERFLOWING) == []


def click_twice(page, name, next_heading):
    """A slow double click, whose second click lands on the next screen."""
    get_button(page, name).click()
    expect_screen(page, next_heading)
    get_button(page, name).hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.wait_for_timeout(700)
    assert next_heading in page.get_by_role("heading").inner_text()
    expect(page.get_by_role("alert")).to_have_count(0)


def submit_answer(page, position):
    expect_screen(page, f"Clip {position + 1} of 15")
    page.wait_for_function(IS_PLAYING)
    expect(page.get_by_role("img", name="Plot")).to_have_count(int(position >= 5))
    expect(page.get_by_label("Count")).to_be_focused()
    press_keys(page, str(1 + position % 6), *["Tab"] * (1 + position % 2), "Space")


def check_sign_in(page, directory):
    expect(page.get_by_label("Code").or_(page.get_by_text("Error displaying widget"))).to_be_visible()
    assert "Error displaying widget" not in page.inner_text("body")
    expect_screen(page, "How many kinds of sound")
    assert page.title() == "Listening test"
    assert "Sec. 4" not in page.inner_text("body")
    sign_in(page, "../x")
    expect(page.get_by_role("alert")).to_contain_text("1 to 32 letters")
    assert not directory.exists()
    sign_in(page, "P01")


def check_training(page):
    expect_screen(page, "Training 1 of 2")
    page.wait_for_function(IS_PLAYING)
    expect(get_button(page, "Next example")).to_be_focused()
    expect(get_button(page, "Next example")).to_be_in_viewport()
    click_twice(page, "Next step", "Training 2 of 2")
    page.wait_for_function(IS_PLAYING)


def check_playback_is_required(page, directory):
    page.evaluate("document.querySelector('audio').autoplay = false")  # as a browser that blocks autoplay
    get_button(page, "Start the test").dblclick()
    expect_screen(page, "Clip 1 of 15")
    page.get_by_label("Count").fill("1")
    get_button(page, "Certain").click()
    expect(page.get_by_role("alert")).to_contain_text("Play the clip")
    assert read_records(directory)[0].answers == []
    get_button(page, "Play again").click()
    page.wait_for_function(IS_PLAYING)
    page.evaluate("document.querySelector('audio').autoplay = true")
    click_twice(page, "Certain", "Clip 2 of 15")


def wait_until(page, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(200)


def check_lost_connection(page, kernel_url):
    """Pings count as kernel activity. Without replies the page shows a notice, whose reload stops the kernel."""
    last_activity = page.request.get(kernel_url).json()["last_activity"]
    wait_until(page, lambda: page.request.get(kernel_url).json()["last_activity"] > last_activity)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.evaluate(DROP_MESSAGES)
    expect(page.get_by_role("alert")).to_contain_text("Disconnected")
    with page.expect_navigation():
        get_button(page, "Reload").click()
    wait_until(page, lambda: page.request.get(kernel_url).status == 404)


@pytest.mark.slow
def test_a_whole_session(url, page, tmp_path, capsys):
    directory = tmp_path / "answers"
    log_path = tmp_path / "server.log"
    messages = []
    failures = []
    console_lines = []
    page.on("console", lambda message: console_lines.append(message.text))
    page.on("websocket", lambda channel: channel.on("framereceived", lambda frame: messages.append(str(frame))))
    page.on("requestfailed", lambda request: failures.append((request.url, request.failure)))
    page.add_init_script(DELAY_WIDGET_STATE)
    with page.expect_websocket() as channel:
        messages.append(page.goto(url).text())
    check_sign_in(page, directory)
    check_training(page)
    check_playback_is_required(page, directory)
    for position in range(1, 7):
        submit_answer(page, position)
    expect_screen(page, "Clip 8 of 15")
    assert len(read_records(directory / "simulated/listener-p01.json")[0].answers) == 7
    for path in ("files/answers/simulated/listener-p01.json", "voila/files/06_listening_test.py"):
        assert not page.request.get(f"{url}/{path}").ok

    assert page.request.post(f"{url}/voila/api/shutdown/unknown").status == 403  # it has no XSRF token
    check_lost_connection(page, url + urlsplit(channel.value.url).path.removesuffix("/channels"))
    assert "Culling '" not in log_path.read_text()
    sign_in(page, "p01")
    for position in range(7, 14):
        submit_answer(page, position)
    expect_screen(page, "Clip 15 of 15")
    traffic = "".join(messages)
    submit_answer(page, 14)
    expect_screen(page, "Thank you")
    expect(page.get_by_role("row", name="published")).to_contain_text("0.31")
    assert "Binder" not in page.inner_text("body")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download your answers").press("Enter")
    download.value.save_as(directory / "listener-p01 (1).json")
    assert not [failure for failure in failures if "NAME_NOT_RESOLVED" in failure[1]]  # requests to other hosts
    assert not [line for line in console_lines if "No version of module" in line]

    (record,) = read_records(directory)
    assert read_records(directory / "listener-p01 (1).json") == [record]
    expected = [(1 + position % 6, position % 2 == 0) for position in range(15)]
    assert [(answer.estimate, answer.certain) for answer in record.answers] == expected
    assert [answer.view for answer in record.answers] == ["none"] * 5 + ["waveform"] * 5 + ["mel"] * 5
    assert record.age_group == "25-34"
    assert min(record.training_s["stems"], record.training_s["mixtures"]) > 0
    stem_names = [name for answer in record.answers for name in answer.stems.values()]
    assert "Clip 15 of 15" in traffic
    assert not re.findall("|".join(map(re.escape, ["truth", "data:application/json", *stem_names])), traffic)

    namespace = run_in_process("polyphony/07_listeners", answers_dir=directory)
    output = capsys.readouterr().out
    assert "15 answers to 15 items" in output and "No Humans row" not in output
    assert namespace["listeners"].compute_view_anova()["note"].startswith("too few")
    assert namespace["table"].loc["Humans", ("published (USM)", "implicit")] == 0.31

    wait_until(page, lambda: "Culling 'idle' kernel" in log_path.read_text())  # the last screen sends no pings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["esc1O", "answers", "8866"], "simulated, esc10, esc50, usm-stimuli or a directory of stems, not 'esc1O'"),
        (["", "answers", "8866"], "DATASET must be"),
        (["empty", "answers", "8866"], "empty"),
        (["simulated", "file/answers", "8866"], "not a writable directory"),
        (["simulated", "answers", "88660"], "PORT must be"),
    ],
)
def test_bad_arguments_fail_before_the_server_starts(arguments, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["listen.py", *arguments])
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the server started"))
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert message in capsys.readouterr().err


def test_a_relative_dataset_is_resolved_in_the_working_directory(tmp_path, monkeypatch):
    resolve_dataset = runpy.run_path(str(SCRIPT))["resolve_dataset"]
    monkeypatch.chdir(tmp_path)
    for name in ("stems", "simulated"):
        (tmp_path / name).mkdir()
    assert resolve_dataset("stems") == str(tmp_path.resolve() / "stems")
    assert resolve_dataset("simulated") == "simulated"
