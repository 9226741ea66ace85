"""A work-stealing scheduler in native code, for the caller and helper threads from XLA's pool.

The caller works too, and waits only for tasks that a running thread has claimed, so a pool that is
full of other callers cannot deadlock it. The shared job is on the heap, and reference-counted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.ir import ADDRESS, INDEX, Code, Pointer, Value, Variable

MOST_WORKERS = 256

# Word offsets in the shared job: the fields of `Job`, the caller's thread id, a reference count and
# the number of helpers that have joined. Each stage then has a counter of finished tasks and, for
# each worker, one of claimed tasks. Each counter has its own cache line, against false sharing.
_CALLER, _REFERENCES, _JOINED, _COUNTS, _LINE = 7, 8, 9, 16, 8

# After a job, a helper spins some microseconds on a mailbox for the next call's job, which is
# ten times as quick as the pool's queue. A mailbox holds one of these, or a job's address.
_NOBODY, _WAITING = 0, 1
_SPIN_LIMIT = 50_000


class Stage(NamedTuple):
    """Tasks that start once all those of the stage before are done.

    Attributes:
        first: Where its buffers start in the list of addresses.
    """

    first: int
    tasks: int
    workers: int


class Job(NamedTuple):
    """What to run. A helper that starts after the call reads `stages`, so that must be a global.

    Attributes:
        stages: A table of `length` rows of `Stage`.
        functions: The address of each stage's task.
        scratch: Memory with `scratch_bytes` for each worker.
    """

    stages: Pointer
    functions: Pointer
    addresses: Pointer
    scratch: Pointer
    scratch_bytes: Value
    length: Value
    workers: Value

    @classmethod
    def of(
        cls,
        stages: Sequence[Stage],
        tasks: Sequence[Module],
        addresses: Pointer,
        scratch: Pointer,
        scratch_bytes: int,
    ) -> "Job":
        code = addresses.code
        functions = code.stack(ADDRESS, len(tasks))
        for n, task in enumerate(tasks):
            (functions + n).store(code.link(task))
        sizes = (scratch_bytes, len(stages), max(stage.workers for stage in stages))
        return cls(
            code.table(stages, INDEX), functions, addresses, scratch, *map(code.constant, sizes)
        )

    def stage(self, number: Value) -> list[Value]:
        return [self.stages.to(INDEX)[number * len(Stage._fields) + n] for n in range(3)]

    def run_task(self, stage: Value, task: Value, worker: Value) -> None:
        buffers = self.addresses.to(ADDRESS) + self.stage(stage)[0]
        scratch = self.scratch + worker * self.scratch_bytes
        task.code.call(self.functions.to(ADDRESS)[stage], None, 0, buffers, task, scratch)


JOB_TYPES = (*[ADDRESS] * 4, *[INDEX] * 3)


def run_job(code: Code, borrow: Callable[[Pointer, Pointer], Value], job: Job) -> None:
    """Emits code that runs every task. `borrow(function, job)` queues a call, or returns true."""
    mailboxes = code.table(np.full(MOST_WORKERS * _LINE, _NOBODY), INDEX, writable=True)
    work = _define_work(code.module)
    helper = _define_helper(code.module, work, mailboxes)

    address = Variable(code.constant(0))
    with code.when(job.workers > 1):
        size = job.length * (job.workers + 1) * _LINE + _COUNTS
        address.value = code.call("calloc", ADDRESS, 0, size, code.constant(8)).number
    shared = Pointer.at(address.value, INDEX)
    with code.when(is_alone := shared.equals(0)):
        for stage in code.times(job.length):
            for task in code.range(0, job.stage(stage)[1]):
                job.run_task(stage, task, code.constant(0))
    with code.when(~is_alone):
        for field, value in enumerate(job):
            (shared + field).store(value)
        (shared + _CALLER).store(code.call("pthread_self", INDEX, 0))
        (shared + _REFERENCES).store(job.workers)
        for worker in code.range(1, job.workers):
            is_taken = (mailboxes + worker * _LINE).compare_exchange(_WAITING, shared.number)
            with code.when(~is_taken), code.when(borrow(helper, shared)):
                (shared + _REFERENCES).fetch_add(-1)
        code.call(work, None, 0, shared, code.constant(0))
        _release(shared)


def _define_helper(module: Module, work: Pointer, mailboxes: Pointer) -> Pointer:
    """Defines a helper's entry point. It may start after the call is over, and find no task."""
    code = Code(module, "helper", [ADDRESS])
    first = code.parameters[0].to(INDEX)
    # When its queue is full, the pool runs this inline. The caller would then wait for itself.
    with code.when(first[_CALLER].equals(code.call("pthread_self", INDEX, 0))):
        _release(first)
        code.leave()
    mail = Variable(first.number)
    for _ in code.repeat(lambda: mail.value > _WAITING):
        shared = Pointer.at(mail.value, INDEX)
        worker = (shared + _JOINED).fetch_add(1) + 1
        code.call(work, None, 0, shared, worker)
        _release(shared)
        mail.value = _wait_for_mail(Pointer(code, mailboxes.name, INDEX) + worker * _LINE)
    code.finish()
    return code.address


def _wait_for_mail(mailbox: Pointer) -> Value:
    """Spins for a while, and returns the address of a posted job, or `_NOBODY`."""
    code = mailbox.code
    mail, spins = Variable(code.constant(_NOBODY)), Variable(code.constant(0))
    with code.when(mailbox.compare_exchange(_NOBODY, _WAITING)):
        for _ in code.repeat(
            lambda: mailbox.load_acquire().equals(_WAITING) & (spins.value < _SPIN_LIMIT)
        ):
            spins.value += 1
        with code.when(~mailbox.compare_exchange(_WAITING, _NOBODY)):
            mail.value = mailbox.load_acquire()
            mailbox.compare_exchange(mail.value, _NOBODY)
    return mail.value


def _define_work(module: Module) -> Pointer:
    """Defines the worker loop: its own share first, for cache affinity, and then work stealing."""
    code = Code(module, "work", [ADDRESS, INDEX])
    shared, worker = code.parameters[0].to(INDEX), code.parameters[1]
    job = Job(*(shared.to(dtype)[n] for n, dtype in enumerate(JOB_TYPES)))
    for stage in code.times(job.length):
        _, tasks, most = job.stage(stage)
        finished = shared + _COUNTS + stage * (job.workers + 1) * _LINE
        workers, turn = most.minimum(job.workers), Variable(code.constant(0))
        is_done = Variable(worker >= workers)
        for _ in code.repeat(lambda: ~is_done.value):  # noqa: B023  It is called at once.
            share = (worker + turn.value) % workers
            start, stop = share * tasks // workers, (share + 1) * tasks // workers
            count = _take_tasks(job, stage, worker, finished + (share + 1) * _LINE, start, stop)
            turn.value += 1
            is_done.value = (finished.fetch_add(count) + count).equals(tasks) | (
                turn.value >= workers
            )
        _wait_until(finished, tasks)
    code.finish()
    return code.address


def _take_tasks(
    job: Job, stage: Value, worker: Value, claimed: Pointer, start: Value, stop: Value
) -> Value:
    """Runs the tasks of a share that nobody has claimed, and returns how many."""
    task, count = Variable(start + claimed.fetch_add(1)), Variable(stage.like(0))
    for _ in stage.code.repeat(lambda: task.value < stop):
        job.run_task(stage, task.value, worker)
        count.value += 1
        task.value = start + claimed.fetch_add(1)
    return count.value


def _wait_until(count: Pointer, total: Value) -> None:
    """The barrier after a stage. It spins at first, and then yields the core."""
    code, spins = count.code, Variable(total.like(0))
    for _ in code.repeat(lambda: count.load_acquire() < total):
        spins.value += 1
        with code.when(spins.value > _SPIN_LIMIT):
            code.call("sched_yield", np.int32, 0)


def _release(shared: Pointer) -> None:
    with shared.code.when((shared + _REFERENCES).fetch_add(-1).equals(1)):
        shared.code.call("free", None, 0, shared)
