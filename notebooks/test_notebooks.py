"""Run each notebook from top to bottom. The assertions in its cells check what its text says."""

from pathlib import Path

import matplotlib.font_manager  # noqa: F401  (builds the font cache now, or a kernel would say so on stderr)
import nbformat
import pytest
from nbclient import NotebookClient

every_notebook = pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*.ipynb")), ids=lambda path: path.stem
)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def warnings_in(notebook):
    return [out.text for cell in code_cells(notebook) for out in cell.outputs if out.get("name") == "stderr"]


@every_notebook
def test_runs_without_warnings(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert not warnings_in(notebook)
    assert {left.name for left in tmp_path.iterdir()} <= {".hypothesis"}, "the notebook left files behind"


@every_notebook
def test_is_saved_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert notebook.cells[0].source.startswith("# ")
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell.outputs)
    assert not warnings_in(notebook)
