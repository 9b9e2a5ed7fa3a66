"""Two ways to run a notebook in a test: in this process, which is fast, or through papermill, as users do."""

import jupytext
import matplotlib
import matplotlib.pyplot as plt
import nbformat
import papermill

from earmark_studies.runs import find_repository_root

ROOT = find_repository_root()


def read_notebook(name):
    """Read the `.py` twin of a notebook such as "birds/04_table"."""
    return jupytext.read(ROOT / f"notebooks/{name}.py")


def execute_cells(cells, namespace):
    """Execute the code cells in `namespace`, and return it."""
    for index, cell in enumerate(cells):
        if cell.cell_type == "code":
            exec(compile(cell.source, f"<cell {index}>", "exec"), namespace)
    return namespace


def run_in_process(name, *, stop_at=None, **parameters):
    """Run a notebook without a kernel and return its globals. Budgets can be monkeypatched.

    `stop_at` is the start of the first cell to omit, such as "## The recorded results".
    """
    cells = read_notebook(name).cells
    if stop_at:
        cells = cells[: [cell.source.startswith(stop_at) for cell in cells].index(True)]
    body_start = 1 + ["parameters" in cell.metadata.get("tags", []) for cell in cells].index(True)
    namespace = execute_cells(cells[:body_start], {"__name__": "__main__"})
    assert set(parameters) <= set(namespace)
    matplotlib.use("agg")
    try:
        return execute_cells(cells[body_start:], namespace | _stringify_paths(parameters))
    finally:
        plt.close("all")


def run_with_papermill(name, directory, *, setup_code="", **parameters):
    """Run a copy of a notebook, kept in `directory`, in a new kernel. `setup_code` runs first."""
    notebook = read_notebook(name)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup_code))
    nbformat.write(notebook, directory / "notebook.ipynb")
    return papermill.execute_notebook(directory / "notebook.ipynb", None, _stringify_paths(parameters), cwd=ROOT)


def read_file_contents(directory):
    """Map each relative path under `directory` to the file's bytes."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _stringify_paths(parameters):
    return {name: str(value) if hasattr(value, "__fspath__") else value for name, value in parameters.items()}
