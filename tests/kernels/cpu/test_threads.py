"""The job scheduler, with a stand-in for XLA's thread pool."""

import ctypes
import subprocess
import sys

import pytest

from qjax.kernels.cpu import compiler, isa, runtime, threads
from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.ir import BOOL, INDEX, Code


def count_tasks_with_a_full_queue():
    """Eigen's pool runs a function on the calling thread when its queue is full."""
    machine = isa.supported()[0]
    task = Code(Module(machine.name), "main", runtime.TASK_PARAMETERS)
    task.parameters[0].to(INDEX).fetch_add(1)
    task.finish()

    def run_inline(function, job):
        code.call(function, None, 0, job)
        return code.constant(False, BOOL)

    code = Code(Module(machine.name), "main", [], INDEX)
    count = code.stack(INDEX, 1)
    count.store(0)
    stages = [threads.Stage(0, tasks=1, workers=1), threads.Stage(0, tasks=8, workers=3)]
    threads.run_job(code, run_inline, threads.Job.of(stages, [task.module] * 2, count, count, 0))
    code.finish(count.load())
    return ctypes.CFUNCTYPE(ctypes.c_int64)(compiler.load(code.module, machine))()


@pytest.mark.skipif(not isa.supported(), reason="needs the CPU's kernels")
def test_a_full_queue_does_not_deadlock_a_chain():
    program = f"import {__name__} as test; assert test.count_tasks_with_a_full_queue() == 9"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
