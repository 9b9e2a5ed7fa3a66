"""The committed notebooks. The pre-commit hook runs this file, so it imports neither package."""

from pathlib import Path

import jupytext
import nbformat
import pytest

DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(
    {
        path.with_suffix(".ipynb")
        for pattern in ("*.py", "*.ipynb", "[!.]*/*.py", "[!.]*/*.ipynb")
        for path in DIRECTORY.glob(pattern)
    }
)
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")


def get_tags(cell):
    return cell.metadata.get("tags", [])


def read_cell_inputs(path):
    return [(cell.cell_type, cell.source, get_tags(cell)) for cell in jupytext.read(path).cells]


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def test_notebook_matches_its_twin(path):
    assert read_cell_inputs(path) == read_cell_inputs(path.with_suffix(".py")), "Run: make notebooks"


def test_first_cell_holds_parameters_that_are_validated(path):
    cells = read_code_cells(path)
    assert get_tags(cells[0]) == ["parameters"]
    assert any("(globals()" in "".join(cell.source.split()) for cell in cells)


def test_notebook_was_executed_in_order_without_errors(path):
    cells = read_code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)


def test_nbval_has_text_to_compare(path):
    cells = [cell for cell in read_code_cells(path) if "nbval-ignore-output" not in get_tags(cell)]
    assert any("image/png" not in output.get("data", {}) for cell in cells for output in cell.outputs)


def test_notebook_is_small_and_embeds_no_real_audio(path):
    assert not any(cell.outputs for cell in read_code_cells(path) if "real-audio" in get_tags(cell))
    assert path.stat().st_size < 1.5e6
