"""The layout of the two packages, and their declared dependencies."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "lib/earmark"
STUDIES = ROOT / "notebooks/support/earmark_studies"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def list_imports(path):
    """List the dotted names that a file imports, at any depth."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_top_level_imports(*directories):
    paths = [path for directory in directories for path in directory.rglob("*.py")]
    return {name.split(".")[0] for path in paths for name in list_imports(path)} - sys.stdlib_module_names


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def find_undeclared(modules, requirements):
    declared = set(map(normalize_name, requirements))
    providers = packages_distributions()
    return {name for name in modules if declared.isdisjoint(map(normalize_name, providers.get(name, [name])))}


@pytest.mark.parametrize("package", [LIBRARY, STUDIES], ids=lambda path: path.name)
def test_only_a_study_imports_its_own_modules(package):
    for path in set(package.rglob("*.py")) - {STUDIES / "jobs.py"}:  # a sweep runs the notebooks of both
        matches = [re.match(r"earmark\w*\.(birds|polyphony)\b", name) for name in list_imports(path)]
        assert {match[1] for match in matches if match} <= {path.relative_to(package).parts[0]}, path


def test_the_library_and_its_tests_need_no_study_code():
    assert "earmark_studies" not in list_top_level_imports(LIBRARY, ROOT / "tests/library")


@pytest.mark.slow
def test_library_imports_exactly_its_declared_dependencies():
    modules = list_top_level_imports(LIBRARY) - {"earmark"}
    # Only runs of EfficientNet need timm, and training them has installed it.
    assert find_undeclared(modules, PROJECT["dependencies"]) == {"timm"}
    assert set(map(normalize_name, PROJECT["dependencies"])) <= modules


@pytest.mark.slow
def test_notebooks_and_tests_import_only_declared_dependencies():
    extras = PROJECT["optional-dependencies"]
    requirements = PROJECT["dependencies"] + extras["notebooks"]
    local_modules = {"earmark", "earmark_studies", *(path.stem for path in (ROOT / "tests").glob("*.py"))}
    notebook_modules = list_top_level_imports(ROOT / "notebooks", ROOT / "scripts") - local_modules
    assert not find_undeclared(notebook_modules, requirements)
    assert not find_undeclared(list_top_level_imports(ROOT / "tests") - local_modules, requirements + extras["test"])


def test_constraints_pin_every_dependency_without_an_address():
    extras = PROJECT["optional-dependencies"]
    text = (ROOT / "constraints.txt").read_text()
    pinned = set(re.findall(r"^([\w-]+)==", text, re.MULTILINE))
    assert set(map(normalize_name, PROJECT["dependencies"] + extras["notebooks"] + extras["test"])) <= pinned
    assert "://" not in text


def test_environments_agree():
    environment = (ROOT / "environment.yml").read_text()
    version = (ROOT / ".python-version").read_text().strip()
    assert (ROOT / "binder/environment.yml").read_text() == environment
    assert f"- python={version}\n" in environment
    assert PROJECT["requires-python"] == f">={version}"
