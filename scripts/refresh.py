"""`make notebooks`: rebuild notebooks from their .py twins and store fresh outputs, fit to commit."""

import base64
import os
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient

for twin in map(Path, sys.argv[1:]):
    print(twin, flush=True)
    notebook = jupytext.read(twin)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TQDM_DISABLE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", EARMARK_RUNS=scratch)
        NotebookClient(notebook, record_timing=False, store_widget_state=False).execute(cwd=twin.parent)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # random ids would change every cell in each diff
        if "real-audio" in cell.metadata.get("tags", []):  # the recordings are not ours to hand out
            cell.outputs = []
        images = [
            output.data["image/png"] for output in cell.get("outputs", []) if "image/png" in output.get("data", {})
        ]
        for tag in cell.metadata.get("tags", []):
            if tag.startswith("docs/") and images:  # a figure of the README
                (Path(__file__).parents[1] / tag).write_bytes(base64.b64decode(images[-1]))
    nbformat.write(notebook, twin.with_suffix(".ipynb"))
