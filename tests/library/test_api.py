import doctest
import importlib
import inspect
import runpy
from pathlib import Path

import pytest

API = runpy.run_path(str(Path(__file__).parents[2] / "scripts/api.py"))
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, API["MODULES"])
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def test_api_reference_is_current():
    assert API["OUTPUT_PATH"].read_text(encoding="utf-8") == API["generate_reference"](), "Run python scripts/api.py"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_function_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = inspect.unwrap(FUNCTIONS[name])
    example = doctest.DocTestParser().get_doctest(function.__doc__, dict(function.__globals__), name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed
