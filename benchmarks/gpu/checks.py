"""The sections that pass or fail: the GPU's tests, the demo and the notebooks."""

import ast
import contextlib
import io
import json
import os
import re
import tempfile
from pathlib import Path

from benchmarks.gpu.runner import Failure

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
_QUICK_TEST = "test_plain.py::test_sums_pass_what_float32_holds"


def tests(setup):
    """`tests/kernels/gpu`, with each test's outcome in `tests.log`."""
    import pytest

    folder, log = ROOT / "tests/kernels/gpu", setup.folder / "tests.log"
    chosen = [f"{folder}/{_QUICK_TEST}", "-n0"] if setup.is_small else [str(folder), "-n8"]
    with log.open("a", buffering=1) as file, contextlib.redirect_stdout(file):
        status = pytest.main([*chosen, "--dist=worksteal", "-v", "--tb=short", "--durations=10"])
    counts = log.read_text().strip().rpartition("\n")[2].strip("= ")
    return Failure(f"{counts} ({status.name.lower()}); see {log.name}") if status else counts


def demo(setup):
    from qjax.demo.__main__ import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["--epochs", "1"] if setup.is_small else [])
    # Its speeds are left out, since other sections share the GPU meanwhile.
    lines = re.findall(r"^(?:\w+ accuracy|outputs that differ).*", output.getvalue(), re.MULTILINE)
    report = "; ".join(" ".join(line.split()) for line in lines)
    return report if "differ 0 of" in report else Failure(report)


def notebook(path, setup):
    """Runs the cells without Jupyter, and skips those that need a package that is not installed."""
    os.environ["MPLBACKEND"] = "agg"
    cells = json.loads(path.read_text("utf-8"))["cells"]
    # The first one installs qjax.
    _, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names, missing, done = {"__name__": "__main__"}, set(), 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, source in enumerate(sources[: 1 if setup.is_small else None], 2):
            done += _run_cell(source, f"{path.name}, code cell {number}", names, missing)
    absent = f"; not installed: {', '.join(sorted(missing))}" if missing else ""
    return f"ran {done} of {len(sources)} cells{absent}"


def _run_cell(source, label, names, missing):
    """Whether the cell ran to its end, apart from imports of what it adds to `missing`."""
    for statement in ast.parse(source).body:
        try:
            exec(compile(ast.Module([statement], []), label, "exec"), names)
        except ModuleNotFoundError as error:
            missing.add(error.name.partition(".")[0])
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                return False
        except NameError:
            if not missing:
                raise
            return False
    return True
