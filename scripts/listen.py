"""Serve the listening test on the loopback address: python scripts/listen.py DATASET ANSWERS PORT."""

import argparse
import os
import secrets
import sys
from pathlib import Path

from earmark_studies.polyphony.listening.answers import Study
from earmark_studies.polyphony.listening.stimuli import DATASET_NAMES, load_stimuli
from earmark_studies.runs import find_repository_root

# A page in use pings its kernel, at least once a minute in a background tab, so only abandoned kernels are idle.
IDLE_TIMEOUT_S = 300
# Voilà's template links to a CDN for icons, which the page does not use. This keeps the browser from requesting them.
CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'self'"
# Without JupyterLab's widget manager, Voilà uses its own, which draws a widget whenever its state arrives. JupyterLab's
# polls for 2 s, and ends on "model not found" if the state arrives after the last poll and before the timeout.
EXTENSIONS = ["anywidget", "@voila-dashboards/widgets-manager8"]


def resolve_dataset(dataset: str) -> str:
    """Make a relative directory absolute, as the kernel runs in the notebook's directory."""
    if dataset in DATASET_NAMES:
        return dataset
    path = Path(dataset).expanduser()
    if not dataset or not path.is_dir():
        raise ValueError(f"DATASET must be {', '.join(DATASET_NAMES)} or a directory of stems, not {dataset!r}")
    # Records store this string, so an absolute path is passed on unchanged.
    return dataset if path.is_absolute() else str(path.resolve())


def build_command(port: int) -> list[str]:
    """Build the Voilà command line."""
    headers = {
        "Content-Security-Policy": CONTENT_SECURITY_POLICY,
        # A closing page shuts its kernel down with this cookie as the XSRF token, but Voilà never sets it.
        "Set-Cookie": f"_xsrf={secrets.token_hex(16)}; Path=/; SameSite=Strict",
    }
    options = {
        "Voila.ip": "127.0.0.1",
        "Voila.port": port,
        "Voila.open_browser": False,
        "Voila.tornado_settings": {"headers": headers},
        "VoilaConfiguration.extension_allowlist": EXTENSIONS,
        "TagRemovePreprocessor.remove_cell_tags": "experimenter",
        "MappingKernelManager.cull_idle_timeout": IDLE_TIMEOUT_S,
        "MappingKernelManager.cull_interval": IDLE_TIMEOUT_S // 10,
        "MappingKernelManager.cull_connected": True,  # a suspended device can leave its WebSocket open
    }
    notebook = find_repository_root() / "notebooks/polyphony/06_listening_test.ipynb"
    return [sys.executable, "-m", "voila", str(notebook), *(f"--{name}={value}" for name, value in options.items())]


def main() -> None:
    """Validate the arguments, then replace this process with Voilà."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", metavar="DATASET", help=f"{', '.join(DATASET_NAMES)} or a directory of stems")
    parser.add_argument("answers", metavar="ANSWERS", type=Path, help="directory for the participants' files")
    parser.add_argument("port", metavar="PORT", type=int)
    arguments = parser.parse_args()
    answers_directory = arguments.answers.expanduser().resolve()
    if arguments.port not in range(1, 2**16):
        parser.error(f"PORT must be from 1 to 65535, not {arguments.port}")
    existing_path = next(path for path in (answers_directory, *answers_directory.parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
        parser.error(f"ANSWERS cannot be written: {existing_path} is not a writable directory")
    try:
        dataset = resolve_dataset(arguments.dataset)
        load_stimuli(Study(dataset))  # Voilà would show a failed download or bad stems as a generic cell error
    except (ValueError, OSError) as error:
        parser.error(str(error))

    environment = os.environ | {"EARMARK_LISTEN_DATASET": dataset, "EARMARK_ANSWERS": str(answers_directory)}
    os.execve(sys.executable, build_command(arguments.port), environment)


if __name__ == "__main__":
    main()
