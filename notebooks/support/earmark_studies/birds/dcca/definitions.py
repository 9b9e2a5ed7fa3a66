"""Eq. 4, the mappings and the sampler are defined in `03_dcca_vs_bdcca`. This executes those cells for other code."""

import json
from functools import cache
from types import SimpleNamespace
from typing import Any

from earmark_studies.birds.methods import PAPER_NOTEBOOK
from earmark_studies.runs import find_repository_root


@cache
def load_definitions() -> SimpleNamespace:
    """Execute the notebook's cells with the tag `definition`, which read no parameter, and return their names."""
    path = find_repository_root() / f"notebooks/birds/{PAPER_NOTEBOOK}.ipynb"
    namespace: dict[str, Any] = {"__name__": PAPER_NOTEBOOK}
    for cell in json.loads(path.read_bytes())["cells"]:
        if "definition" in cell["metadata"].get("tags", []):
            exec(compile("".join(cell["source"]), f"<{path.name}>", "exec"), namespace)
    return SimpleNamespace(**namespace)
