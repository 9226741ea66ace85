import importlib.util
from unittest import mock

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from notebooks import refresh

each_notebook = pytest.mark.parametrize("path", refresh.NOTEBOOKS, ids=lambda path: path.stem)


def plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.slow
@each_notebook
def test_runs_and_draws_the_stored_plots(path):
    notebook = nbformat.read(path, 4)
    stored = plots(notebook)
    refresh.run(notebook)
    assert plots(notebook) == stored > 0


@each_notebook
def test_is_small_and_has_the_install_cell(path):
    assert path.stat().st_size < 250_000
    cell = refresh.install_cell(nbformat.read(path, 4))
    assert cell.source == refresh.INSTALL, "run python notebooks/refresh.py"


def install(url, is_installed):
    """The magic commands that the install cell runs."""
    source = TransformerManager().transform_cell(refresh.INSTALL.replace(refresh.REPOSITORY, url))
    shell = mock.Mock()
    with mock.patch.object(importlib.util, "find_spec", return_value=is_installed or None):
        exec(source, {"get_ipython": lambda: shell})
    return [call.args[0] for call in shell.run_line_magic.call_args_list]


def test_install_cell_acts_only_without_qjax():
    assert install("unset", is_installed=True) == []
    assert install("file:///qjax", is_installed=False) == ["pip"]
    with pytest.raises(RuntimeError, match="set REPOSITORY"):
        install("unset", is_installed=False)
