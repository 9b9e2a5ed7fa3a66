import pytest

from earmark import datasets


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not datasets.is_downloaded(mark.args[0]):
            pytest.skip(f"needs {mark.args[0]} under EARMARK_DATA")
