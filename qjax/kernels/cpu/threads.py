"""Native code that spreads a call's tasks over the caller and some borrowed threads.

The caller works too, and waits only for tasks that a running thread has claimed, so a pool that is
full of other callers cannot deadlock it. The job lives on the heap until its last owner is done.
"""

from collections.abc import Callable

import numpy as np

from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.ir import ADDRESS, INDEX, Code, Pointer, Value, Variable

MOST_WORKERS = 256

# A job is a header and then one task counter for each worker, each on a cache line of its own.
_TASK, _BUFFERS, _TASKS, _WORKERS, _SCRATCH, _SCRATCH_BYTES = range(6)
_OWNERS, _JOINED, _DONE, _COUNTERS, _LINE = 8, 9, 16, 24, 8

# A thread that has helped waits some microseconds at a mailbox for the next layer's job, which is
# ten times as quick as the pool's queue. A mailbox holds one of these, or a job's address.
_NOBODY, _WAITING = 0, 1
_PATIENCE = 30_000


def run_tasks(
    code: Code,
    borrow: Callable[[Pointer, Pointer], Value],
    task: Pointer,
    buffers: Pointer,
    tasks: Value,
    workers: Value,
    scratch: Pointer,
    scratch_bytes: Value,
) -> None:
    """Emits code that runs every task. `borrow(function, job)` queues a call, or returns true."""
    mailboxes = code.table(np.full(MOST_WORKERS * _LINE, _NOBODY), INDEX, writable=True)
    work = _define_work(code.module)
    helper = _define_helper(code.module, work, mailboxes)

    place = Variable(code.constant(0))
    with code.when(workers > 1):
        size = workers * _LINE + _COUNTERS
        place.value = code.call("calloc", ADDRESS, 0, size, code.constant(8)).number
    job = Pointer.at(place.value, INDEX)
    with code.when(is_alone := job.equals(0)):
        for n in code.range(0, tasks):
            code.call(task, None, 0, buffers, n, scratch)
    with code.when(~is_alone):
        for field, value in enumerate((task, buffers, tasks, workers, scratch, scratch_bytes)):
            (job + field).store(value)
        (job + _OWNERS).store(workers)
        for worker in code.range(1, workers):
            is_taken = (mailboxes + worker * _LINE).replace(_WAITING, job.number)
            with code.when(~is_taken), code.when(borrow(helper, job)):
                (job + _OWNERS).fetch_add(-1)
        code.call(work, None, 0, job, code.constant(0))
        spins = Variable(code.constant(0))
        for _ in code.repeat(lambda: (job + _DONE).acquire() < tasks):
            spins.value += 1
            with code.when(spins.value > _PATIENCE):
                code.call("sched_yield", np.int32, 0)
        _release(code, job)


def _define_helper(module: Module, work: Pointer, mailboxes: Pointer) -> Pointer:
    """What a borrowed thread runs. It may start after the call is over, and then finds no task."""
    code = Code(module, "helper", [ADDRESS])
    mail = Variable(code.parameters[0].number)
    for _ in code.repeat(lambda: mail.value > _WAITING):
        job = Pointer.at(mail.value, INDEX)
        worker = (job + _JOINED).fetch_add(1) + 1
        code.call(work, None, 0, job, worker)
        _release(code, job)
        mail.value = _wait_for_mail(Pointer(code, mailboxes.name, INDEX) + worker * _LINE)
    code.finish()
    return code.address


def _wait_for_mail(mailbox: Pointer) -> Value:
    code = mailbox.code
    mail, spins = Variable(code.constant(_NOBODY)), Variable(code.constant(0))
    with code.when(mailbox.replace(_NOBODY, _WAITING)):
        for _ in code.repeat(
            lambda: mailbox.acquire().equals(_WAITING) & (spins.value < _PATIENCE)
        ):
            spins.value += 1
        with code.when(~mailbox.replace(_WAITING, _NOBODY)):
            mail.value = mailbox.acquire()
            mailbox.replace(mail.value, _NOBODY)
    return mail.value


def _define_work(module: Module) -> Pointer:
    """A worker starts on its own share, whose data its cache may hold, and then helps others."""
    code = Code(module, "work", [ADDRESS, INDEX])
    job, worker = code.parameters[0].to(INDEX), code.parameters[1]
    addresses, tasks, workers = job.to(ADDRESS), job[_TASKS], job[_WORKERS]
    scratch = addresses[_SCRATCH] + worker * job[_SCRATCH_BYTES]
    done = Variable(code.constant(0))
    for turn in code.range(0, workers):
        share = (worker + turn) % workers
        start, stop = share * tasks // workers, (share + 1) * tasks // workers
        counter = job + _COUNTERS + share * _LINE
        task = Variable(start + counter.fetch_add(1))
        for _ in code.repeat(lambda task=task, stop=stop: task.value < stop):
            code.call(addresses[_TASK], None, 0, addresses[_BUFFERS], task.value, scratch)
            done.value += 1
            task.value = start + counter.fetch_add(1)
    (job + _DONE).fetch_add(done.value)
    code.finish()
    return code.address


def _release(code: Code, job: Pointer) -> None:
    with code.when((job + _OWNERS).fetch_add(-1).equals(1)):
        code.call("free", None, 0, job)
