"""Isolates tests and nbval's kernels from the user's runs and cache, and orders the tests for parallel workers."""

import os
import tempfile

from hypothesis import settings

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="earmark-")
os.environ["TQDM_DISABLE"] = "1"  # nbval would compare the progress bars
os.environ["EARMARK_RUNS"] = f"{TEMPORARY_DIRECTORY.name}/runs"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit this, and so share cached features
    os.environ["EARMARK_CACHE"] = f"{TEMPORARY_DIRECTORY.name}/cache"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

LONGEST_FILES = ("02_train", "test_browser", "test_cluster", "03_dcca_vs_bdcca", "test_bird_training", "sweep")


def pytest_collection_modifyitems(items):
    """Start the longest files first, then the other notebooks, so that the workers finish together."""
    items.sort(key=lambda item: (item.path.stem not in LONGEST_FILES, item.path.suffix != ".ipynb"))
