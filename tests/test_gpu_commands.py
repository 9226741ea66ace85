"""The commands of `benchmarks.gpu`, at small sizes, and what they report when things go wrong."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import timing
from benchmarks.gpu import __main__ as commands
from benchmarks.gpu import checks, runner
from benchmarks.gpu.runner import Run, Section, Setup


@pytest.mark.slow
@pytest.mark.parametrize("command", commands.COMMANDS)
def test_every_section_reports(command, tmp_path):
    arguments = [sys.executable, "-m", "benchmarks.gpu", command, tmp_path, "--small"]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    process = subprocess.run([*arguments, "--seconds=3000"], cwd=checks.ROOT, env=environment)
    report = (tmp_path / f"{command}.md").read_text("utf-8")
    assert not process.returncode, (tmp_path / f"{command}.log").read_text()
    results = dict(re.findall(r"^\*\*(.*)\*\* \(at \d+ s\): (.*)", report, re.MULTILINE))
    assert set(results) == {section.name for section in commands.COMMANDS[command]()}
    for network in commands.NETWORKS:
        assert float(results[f"{network}/qjax"].removesuffix(" ms")) > 0
    assert report.count("qjax ÷ this") == len(commands.NETWORKS)
    assert "(wrong)" not in report


def raises(setup):
    raise ValueError("a typing error")


def dies(setup):
    os._exit(1)


def hangs(setup):
    time.sleep(600)


def timed(setup):
    """Reports how many results were on disk when it was timed."""
    return lambda: timing.Seconds((setup.folder / "trial.md").read_text().count("(at "))


@pytest.mark.slow
def test_a_bad_section_costs_no_other_result(tmp_path, monkeypatch):
    setup = Setup(tmp_path, has_gpu=False, is_small=True)
    # The first run of a process waits for the imports.
    Run(setup, "first").all([Section("raises", raises)], seconds=3000)
    run = Run(setup, "trial")
    sections = [Section(each.__name__, each) for each in (timed, raises, dies, hangs)]
    monkeypatch.setattr(runner, "_PREPARING", 0.1)
    run.all([*sections, Section("peer", raises, ("no_such_package",))], seconds=150)
    assert run.results == {
        "peer": "skipped, not installed: no_such_package",
        "raises": "ValueError: a typing error",
        "dies": "its process died; see the log",
        "hangs": "stopped at the time limit",
        "timed": 4,
    }
    assert sorted(run.failed) == ["dies", "hangs", "raises"]
    assert "in raises" in (tmp_path / "trial.log").read_text()


def test_a_notebook_skips_only_the_cells_that_need_a_missing_package(tmp_path, monkeypatch):
    def run(*sources):
        cells = [{"cell_type": "code", "source": [each]} for each in ("%pip install", *sources)]
        (path := tmp_path / "trial.ipynb").write_text(json.dumps({"cells": cells}))
        return checks.notebook(path, Setup(tmp_path, has_gpu=False, is_small=False))

    monkeypatch.setenv("MPLBACKEND", "agg")
    report = run("from no_such.part import f\nx = 2", "y = f(x)", "assert x == 2")
    assert report == "ran 2 of 3 cells; not installed: no_such"
    with pytest.raises(NameError):
        run("y = f(2)")
    with pytest.raises(AssertionError):
        run("import no_such", "assert False")
