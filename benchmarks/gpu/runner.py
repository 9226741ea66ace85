"""Runs sections in processes of their own: all prepare at once, then each is timed alone."""

import contextlib
import dataclasses
import importlib.util
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing import connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import timing

# The share of the time limit for checks and compiling. The rest is for timing.
_PREPARING = 0.8
# The seconds that interrupted sections get to say how far they came.
_GRACE = 5
_READY = None
_SHARED_IMPORTS = ["benchmarks.gpu.__main__", "matplotlib.pyplot", "sklearn.datasets"]


@dataclasses.dataclass(frozen=True)
class Setup:
    """What every section is told."""

    folder: Path
    has_gpu: bool
    is_small: bool

    @property
    def batch(self):
        return 2 if self.is_small else 256

    def images(self):
        side = 32 if self.is_small else 224
        return np.random.default_rng(0).standard_normal((self.batch, side, side, 3), np.float32)


class Section(NamedTuple):
    """`prepare(setup)` returns a result, or a function that measures one on an idle GPU."""

    name: str
    prepare: Callable
    needs: tuple[str, ...] = ()


class Failure(str):
    """The result of a section that did not succeed."""


class Run:
    """Appends results to `<name>.md` in the folder, and the sections' output to `<name>.log`."""

    def __init__(self, setup, name):
        setup.folder.mkdir(parents=True, exist_ok=True)
        self.setup, self.report = setup, setup.folder / f"{name}.md"
        self.results, self._jobs, self._start = {}, {}, time.monotonic()

    @property
    def failed(self):
        return [name for name, result in self.results.items() if isinstance(result, Failure)]

    def write(self, text):
        with self.report.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n\n")
        print(text, end="\n\n", flush=True)

    def all(self, sections, seconds):
        """Runs the sections, and stops any that would pass the time limit."""
        context = multiprocessing.get_context("forkserver")
        # Shared imports save time, but CUDA does not survive a fork.
        context.set_forkserver_preload([] if self.setup.has_gpu else _SHARED_IMPORTS)
        # Unwinding stops the sections, which are out of reach of signals to this process group.
        handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        try:
            for section in sections:
                self._launch(context, section)
            ready = self._collect(list(self._jobs), _PREPARING * seconds)
            for pipe in [each for each in self._jobs if each in ready]:
                if self._elapsed() > seconds:
                    self._finish(pipe, Failure("no time was left to time it"))
                    continue
                with contextlib.suppress(BrokenPipeError):  # `_collect` reports a dead process.
                    pipe.send(_READY)
                self._collect([pipe], seconds)
        finally:
            for pipe in list(self._jobs):
                self._finish(pipe, Failure("interrupted"))
            signal.signal(signal.SIGTERM, handler)

    def _launch(self, context, section):
        if missing := [name for name in section.needs if not importlib.util.find_spec(name)]:
            self._record(section.name, f"skipped, not installed: {', '.join(missing)}")
            return
        ours, theirs = context.Pipe()
        log = self.report.with_suffix(".log")
        process = context.Process(target=_work, args=(section, self.setup, log, theirs))
        process.start()
        theirs.close()
        self._jobs[ours] = section.name, process

    def _collect(self, pipes, limit):
        """Records results until `limit` seconds into the run. Returns the pipes ready to time."""
        ready = self._receive(pipes, limit)
        late = [pipe for pipe in pipes if pipe in self._jobs and pipe not in ready]
        for pipe in late:
            _signal(self._jobs[pipe][1], signal.SIGINT)
        ready += self._receive(late, self._elapsed() + _GRACE)
        for pipe in late:
            if pipe in self._jobs and pipe not in ready:
                self._finish(pipe, Failure("stopped at the time limit"))
        return ready

    def _receive(self, pipes, limit):
        pending, ready = list(pipes), []
        while pending and (arrived := connection.wait(pending, limit - self._elapsed())):
            for pipe in arrived:
                pending.remove(pipe)
                try:
                    result = pipe.recv()
                except (EOFError, ConnectionResetError):
                    result = Failure("its process died; see the log")
                if result is _READY:
                    ready.append(pipe)
                else:
                    self._finish(pipe, result)
        return ready

    def _finish(self, pipe, result):
        name, process = self._jobs.pop(pipe)
        # The next section may need all the GPU's memory.
        _signal(process, signal.SIGKILL)
        process.kill()
        process.join()
        self._record(name, result)

    def _record(self, name, result):
        self.results[name] = result
        text = f"{result * 1e3:.3f} ms" if isinstance(result, timing.Seconds) else result
        verdict = "FAILED: " * isinstance(result, Failure)
        self.write(f"**{name}** (at {self._elapsed():.0f} s): {verdict}{text}")

    def _elapsed(self):
        return time.monotonic() - self._start


def _signal(process, number):
    """Signals a section and the processes that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _work(section, setup, log, pipe):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    try:
        result = section.prepare(setup)
        if callable(result):
            pipe.send(_READY)
            pipe.recv()
            result = result()
    except (Exception, KeyboardInterrupt) as error:
        print(f"{section.name}: {traceback.format_exc()}")
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        result = Failure(summary if isinstance(error, Exception) else "stopped at the time limit")
    pipe.send(result)
