"""Wall time and peak memory of users' commands, each in a new process.

`python benchmarks/scale.py GROUP` prints a row of JSON for each case. It needs Linux or macOS.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inputs import (
    simulate_minute,
    write_audio,
    write_labelled_cage,
    write_mixture_file,
    write_tworadiobirds,
    write_usm,
)

from earmark.validation import check_choice
from earmark_studies.runs import find_repository_root

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
WORK_DIRECTORY = Path(TEMPORARY_DIRECTORY.name)
NOTEBOOK_DIRECTORY = find_repository_root() / "notebooks"
MODULES = {"detect": "earmark.birds", "fine_tune": "earmark.birds", "count": "earmark.polyphony"}
GROWTH_MINUTES = (10, 100)
# Runs the command from a small parent process, as a child's peak memory starts at its parent's.
PEAK_MEMORY_PROGRAM = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""
USM_FEATURES_PROGRAM = """
import sys
from earmark.polyphony import features
from earmark_studies.polyphony.data import mixing, usm
for mixtures in usm.load_usm(sys.argv[1]).values():
    for start in range(0, len(mixtures), 32):
        features.compute_log_mel(mixing.render_mixtures(mixtures[start : start + 32]))
"""


def measure_command(case: str, size: str, arguments: list[str | Path]) -> None:
    """Print the wall time of a Python command, and the peak memory of its largest process. Its cache starts empty."""
    command = [sys.executable, "-c", PEAK_MEMORY_PROGRAM, sys.executable, *arguments]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"EARMARK_RUNS": f"{directory}/runs", "EARMARK_CACHE": f"{directory}/cache"}
        start = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{case} failed: {process.stderr[-2000:]}")
    row = {"case": case, "size": size, "seconds": seconds, "peak_gb": int(process.stdout) / 1e9}
    print(json.dumps(row), flush=True)


def build_call_arguments(function: str, path: Path, **options: str | float) -> list[str | Path]:
    return ["-c", f"from {MODULES[function]} import {function}; {function}({str(path)!r}, **{options!r})"]


def build_papermill_arguments(name: str, **parameters: object) -> list[str | Path]:
    paths = [NOTEBOOK_DIRECTORY / f"{name}.ipynb", WORK_DIRECTORY / "output.ipynb"]
    return ["-m", "papermill", *paths, "--parameters_yaml", json.dumps(parameters, default=str)]


def measure_startup() -> None:
    path = write_audio(WORK_DIRECTORY / "short.wav", [simulate_minute(0).mic[:72_000]], 24_000)
    measure_command("import earmark", "", ["-c", "import earmark"])
    for _ in range(5):  # in turn, so that all run under the same machine load
        measure_command("import torch, pandas", "", ["-c", "import torch, pandas"])
        for function in ("detect", "count"):
            measure_command(f"The first {function}", "3 s", build_call_arguments(function, path))


def measure_growth() -> None:
    for minutes in GROWTH_MINUTES:
        size = f"{minutes} min"
        directory = write_labelled_cage(WORK_DIRECTORY / f"cage-{minutes}", minutes=minutes)
        mixture_path = write_mixture_file(WORK_DIRECTORY / "mixtures.wav", minutes=minutes)
        run = str(WORK_DIRECTORY / f"run-{minutes}")
        measure_command("detect", size, build_call_arguments("detect", directory / "cage.wav"))
        # The simulated calls are low, and a higher speed_factor would shorten the audio.
        measure_command("fine_tune", size, build_call_arguments("fine_tune", directory, output_dir=run, speed_factor=1))
        measure_command("detect with types", size, build_call_arguments("detect", directory / "cage.wav", run=run))
        measure_command("count", size, build_call_arguments("count", mixture_path))


def measure_tworadiobirds() -> None:
    name = "birds/03_dcca_vs_bdcca"
    for minutes in (6, 60):
        directory = write_tworadiobirds(WORK_DIRECTORY / f"radio-{minutes}", minutes=minutes)
        measure_command(name, f"{11 * minutes / 60:g} h", build_papermill_arguments(name, dataset=directory))


def measure_usm() -> None:
    for mixture_count in (2400, 24_000):
        directory = write_usm(WORK_DIRECTORY / f"usm-{mixture_count}", mixture_count=mixture_count)
        size = f"{mixture_count:,} mixtures"
        arguments = build_papermill_arguments("polyphony/02_train", dataset=directory, methods="EffNet")
        measure_command("polyphony/02_train, EffNet", size, arguments)
    measure_command("Features of every mixture", size, ["-c", USM_FEATURES_PROGRAM, directory])


def measure_notebooks() -> None:
    for path in sorted(NOTEBOOK_DIRECTORY.rglob("*.py")):
        name = path.relative_to(NOTEBOOK_DIRECTORY).with_suffix("").as_posix()
        if path.with_suffix(".ipynb").exists() and name != "batch/benchmarks":
            measure_command(name, "", build_papermill_arguments(name))
    script = find_repository_root() / "scripts/reproduce.py"
    measure_command("make reproduce", "", [script, "simulated", "quick", WORK_DIRECTORY / "runs", "0", ""])


GROUPS = {
    "small": measure_startup,
    "growth": measure_growth,
    "tworadiobirds": measure_tworadiobirds,
    "usm": measure_usm,
    "notebooks": measure_notebooks,
}

if __name__ == "__main__":
    group = " ".join(sys.argv[1:])
    check_choice("GROUP", group, GROUPS)
    GROUPS[group]()
