"""Makes generated tasks callable from XLA, through its foreign function interface."""

import ctypes
import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.kernels.cpu import abi, compiler, threads
from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.ir import ADDRESS, BOOL, INDEX, Code, Pointer, Value
from qjax.kernels.cpu.isa import InstructionSet

_METADATA_EXTENSION = 1
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

TASK_PARAMETERS = (ADDRESS, INDEX, ADDRESS)  # The buffers, the task's number, and scratch.

# Freeing one large block raises glibc's dynamic mmap threshold, which is capped at 32 MiB.
# Otherwise each call's results may be mapped afresh, and their page faults outlast the kernel.
np.empty(2**25 - 2**16, np.uint8)

_registered: set[str] = set()
_registering = threading.Lock()


def register(
    task: Module,
    isa: InstructionSet,
    inputs: int,
    result_bytes: Sequence[int],
    tasks: int,
    workers: int,
) -> str:
    """Makes an FFI target of a task's code, and returns the target's name.

    The call's last result is scratch memory, in equal parts for the workers. Tasks get a list of
    the buffers' addresses, with the call frame's address at index -1.
    """
    code = Code(Module(isa.name), "main", [ADDRESS], ADDRESS)
    frame, slots = code.parameters[0], code.stack(ADDRESS, 1 + inputs + len(result_bytes))
    sizes = code.table(result_bytes, INDEX)
    with code.when(code.call(code.link(_frame_reader(isa.name)), BOOL, 0, frame, slots, sizes)):
        buffers, share = slots + 1, result_bytes[-1] // workers
        scratch = buffers[inputs + len(result_bytes) - 1]
        job = threads.Job.of([threads.Stage(0, tasks, workers)], [task], buffers, scratch, share)
        run(buffers, job)
    code.finish(code.constant(0, ADDRESS))
    with _registering:
        if (name := code.module.name) not in _registered:
            handler = ctypes.CFUNCTYPE(None)(compiler.load(code.module, isa))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _registered.add(name)
    return name


def run(buffers: Pointer, job: threads.Job) -> None:
    """Within a task that was given `buffers`, runs a job on XLA's threads."""
    code = buffers.code
    code.call(code.link(_runner(code.module.target)), None, 0, buffers.to(ADDRESS)[-1], *job)


@functools.cache
def _runner(target: str) -> Module:
    """The function that runs a job on the call frame's thread pool. All kernels share it."""
    code = Code(Module(target), "main", [ADDRESS, *threads.JOB_TYPES])
    frame, job = code.parameters[0].to(ADDRESS), threads.Job(*code.parameters[1:])
    pool_size = code.stack(INDEX, 1)
    pool_size.store(1)
    with code.when(job.workers > 1):
        _call_api(code, frame, "ThreadPool_NumThreads", pool_size)
    borrow = functools.partial(_call_api, code, frame, "ThreadPool_Schedule")
    threads.run_job(code, borrow, job._replace(workers=pool_size.load().minimum(job.workers)))
    code.finish()
    return code.module


@functools.cache
def _frame_reader(target: str) -> Module:
    """The function that lists a frame's buffers. It returns false for a metadata query."""
    code = Code(Module(target), "main", [ADDRESS] * 3, BOOL)
    frame, slots = (each.to(ADDRESS) for each in code.parameters[:2])
    _answer_metadata_query(code, frame)
    slots.store(frame)
    results = slots + 1 + _copy_addresses(frame, "args", slots + 1)
    for n in code.range(0, _copy_addresses(frame, "rets", results)):
        _ask_for_huge_pages(results[n], code.parameters[2].to(INDEX)[n])
    code.finish(code.constant(True, BOOL))
    return code.module


def _copy_addresses(frame: Pointer, name: str, addresses: Pointer) -> Value:
    """Copies where each buffer of the list `name` has its data, and returns their number."""
    count = frame.to(INDEX)[abi.CALL_FRAME[f"{name}.size"]]
    buffers = frame[abi.CALL_FRAME[f"{name}.{name}"]].to(ADDRESS)
    for n in count.code.range(0, count):
        (addresses + n).store(buffers[n].to(ADDRESS)[abi.BUFFER["data"]])
    return count


def _ask_for_huge_pages(start: Pointer, size: Value) -> None:
    """XLA maps a large program's memory afresh on each run, and small pages fault in slowly."""
    if sys.platform == "linux":
        code, first = start.code, start.number & -_HUGE_PAGE
        length = (start.number + size + (_HUGE_PAGE - 1) & -_HUGE_PAGE) - first
        with code.when(size >= _HUGE_PAGE):
            code.call(
                "madvise", np.int32, 0, first, length, code.constant(_MADV_HUGEPAGE, np.int32)
            )


def _answer_metadata_query(code: Code, frame: Pointer) -> None:
    """XLA asks which version of the protocol a handler speaks when it is registered."""
    version = abi.version()
    assert version is not None
    extension = frame[abi.CALL_FRAME["extension_start"]].to(ADDRESS)
    with code.when(extension.differs(0)):
        kind = (extension + abi.EXTENSION["extension_base.type"]).to(np.int32).load()
        with code.when(kind.equals(_METADATA_EXTENSION)):
            metadata = extension[abi.EXTENSION["metadata"]].to(INDEX)
            (metadata + abi.METADATA["api_version.struct_size"]).store(24)
            major_and_minor = metadata + abi.METADATA["api_version.major_version"]
            major_and_minor.store(version[0] | version[1] << 32)
            (metadata + abi.METADATA["traits"]).to(np.int32).store(0)
            code.leave(code.constant(False, BOOL))


def _call_api(code: Code, frame: Pointer, function: str, *fields: Value) -> Any:
    """Calls one of XLA's thread pool functions, and returns whether it failed."""
    api = frame[abi.CALL_FRAME["api"]].to(ADDRESS)

    def arguments(*values: Value) -> Pointer:
        struct = code.stack(INDEX, 2 + len(values))
        for n, value in enumerate((8 * (2 + len(values)), 0, *values)):
            (struct + n).store(value)
        return struct

    context = frame[abi.CALL_FRAME["ctx"]]
    error = code.call(api[abi.API[function]], ADDRESS, 0, arguments(context, *fields))
    with code.when(error.differs(0)):
        code.call(api[abi.API["Error_Destroy"]], None, 0, arguments(error))
    return error.differs(0)
