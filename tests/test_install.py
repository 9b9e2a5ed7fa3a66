"""scripts/install.sh, with mock interpreters that log their calls and install nothing."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MOCK_PYTHON = """#!/bin/sh
case "$*" in
*_base_executable*) [ {minor} -ge 14 ] && echo "$0" ;;
*version_info*) echo 3.{minor} ;;
"-m venv"*) echo "3.{minor} $*" >>calls; mkdir -p .venv/bin; cp "$0" .venv/bin/python; : >.venv/pyvenv.cfg ;;
"-m pip"*) echo pip >>calls
    case "$*" in *--quiet*) ;; *) echo Collecting ;; esac
    [ ! -e offline ] || ! echo "ERROR: offline" >&2 ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    for name in (".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for command in ("cat", "cksum", "cp", "mkdir", "rm"):
        (tmp_path / "bin" / command).symlink_to(shutil.which(command))
    return tmp_path


def add_python(checkout, command, minor):
    path = checkout / "bin" / command
    path.write_text(MOCK_PYTHON.format(minor=minor))
    path.chmod(0o755)


def run_install(checkout):
    """Return the completed process, and the calls that it made to the mock interpreters."""
    (checkout / "calls").write_text("")
    command = [shutil.which("sh"), ROOT / "scripts/install.sh", ".venv"]
    process = subprocess.run(command, cwd=checkout, env={"PATH": checkout / "bin"}, capture_output=True, text=True)
    return process, (checkout / "calls").read_text().splitlines()


def test_unsupported_python_gives_one_line_and_installs_nothing(checkout):
    add_python(checkout, "python3", 13)
    process, calls = run_install(checkout)
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1 and "Python 3.14 or later" in process.stderr
    assert not calls


def test_pinned_version_is_preferred_and_replaces_another_environment(checkout):
    add_python(checkout, "python3", 15)
    assert run_install(checkout)[1] == ["3.15 -m venv .venv", "pip", "pip"]
    assert run_install(checkout)[1] == []
    add_python(checkout, "python3.14", 14)
    assert run_install(checkout)[1] == ["3.14 -m venv --clear .venv", "pip", "pip"]


def test_interrupted_install_is_rebuilt(checkout):
    add_python(checkout, "python3", 14)
    (checkout / "offline").touch()
    process, _ = run_install(checkout)
    assert process.returncode and process.stderr == "ERROR: offline\n" and len(process.stdout.splitlines()) == 1
    (checkout / "offline").unlink()
    assert run_install(checkout)[1] == ["3.14 -m venv --clear .venv", "pip", "pip"]


def test_changed_constraints_update_the_environment(checkout):
    add_python(checkout, "python3", 14)
    run_install(checkout)
    (checkout / "constraints.txt").write_text("numpy==2.5.0\n")
    assert run_install(checkout)[1] == ["pip", "pip"]
