"""The process's workers: threads that help the devices on the cores that those leave idle.

Worker `k` is used only while more than `k` cores are spare, so workers and devices that are awake
never outnumber the cores for long. A worker starts when it is first needed, and ends when idle.

An errand is offered by compare-and-exchange on the worker's own word, which publishes it. The same
operation decides between the worker's accepting it and its owner's taking it back, so the owner
never waits for a worker that has not started. The errand's signal publishes what the worker wrote.
"""

from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    load_acquire,
    load_relaxed,
    pause,
    store_release,
)
from minirt.native.language.structs import CACHE_LINE, Atomic, Function, Struct, inline, new_line
from minirt.native.threads import libc
from minirt.native.threads.clock_native import FOREVER, SECOND, now
from minirt.native.threads.fiber_native import Body
from minirt.native.threads.process_state_native import CORE_COUNT, process
from minirt.native.threads.signal_native import advance, increment, value_of
from minirt.native.threads.stack_native import start_thread
from minirt.native.threads.waiter_native import (
    AWAKE_NS,
    BACKOFF_SPIN_NS,
    SPINS,
    Waiter,
    sleep_thread,
    wait_as_thread,
    yield_core,
)

WORKERS = CompilationUnit()

# What a worker's word holds, when it is not the address of an errand.
_ABSENT, _IDLE, _BUSY = range(3)
_LIFE_WHEN_IDLE_NS = 2 * SECOND


class RunErrand(Function):
    def __call__(self, errand: int, worker: "Worker") -> None: ...


class Errand(Struct):
    run: RunErrand = new_line()
    cores: int
    """How many the process may use."""
    worker: "Worker"
    """Null, unless it has been offered."""
    is_done: Atomic
    """A signal."""


class Worker(Struct):
    offer: Atomic = new_line()
    calls: Atomic
    """A signal that counts the offers."""
    index: int
    waiter: Waiter = inline(starts_line=True)


@native
def spare_cores(cores: int) -> int:
    return cores - load_relaxed(process().awake)


@native
def _await_call(worker: Worker, call: int, cores: int) -> bool:
    """Stay awake for a while, unless a device wants the core. False after a long sleep."""
    waiter = worker.waiter
    for _ in range(SPINS):
        if value_of(worker.calls) >= call:
            return True
        pause()
    start = latest = now()
    while value_of(worker.calls) < call:
        backs_off, elapsed = latest < waiter.backoff_until, latest - start
        if elapsed >= _LIFE_WHEN_IDLE_NS:
            return False
        if elapsed >= (BACKOFF_SPIN_NS if backs_off else AWAKE_NS) or (
            worker.index >= spare_cores(cores)
        ):
            sleep_thread(waiter, worker.calls, call, _LIFE_WHEN_IDLE_NS - elapsed)
            latest = now()
        else:
            latest = now() if backs_off else yield_core(waiter, latest)
    return True


@WORKERS.function
def _work(address: int) -> None:
    worker, cores = Worker(address), 0
    while True:
        calls = value_of(worker.calls)
        offer = load_acquire(worker.offer)
        if offer > _BUSY:
            if compare_exchange_acq_rel(worker.offer, offer, _BUSY):
                errand = Errand(offer)
                cores = errand.cores
                errand.run(errand.address, worker)
                store_release(worker.offer, _IDLE)  # first, so that the owner's next offer finds it
                advance(errand.is_done, 1)
        elif not _await_call(worker, calls + 1, cores or CORE_COUNT) and compare_exchange_acq_rel(
            worker.offer, _IDLE, _ABSENT
        ):
            return


@native
def _worker_at(index: int) -> Worker:
    """Null if there is no memory for the table."""
    table = process().workers
    if load_acquire(table) == 0:
        made = libc.calloc(CORE_COUNT + 1, Worker.SIZE)
        if made == 0:
            return Worker(0)
        if not compare_exchange_acq_rel(table, 0, made):
            libc.free(made)
    return Worker((load_acquire(table) + CACHE_LINE - 1) & -CACHE_LINE)[index]


@native
def offer(errand: Errand, index: int) -> bool:
    """Offer the errand to one worker, if that is free. If so, `recall` must follow."""
    worker = _worker_at(index)
    if worker.address == 0:
        return False
    errand.is_done.value = 0
    while (state := load_relaxed(worker.offer)) < _BUSY:
        if compare_exchange_acq_rel(worker.offer, state, errand.address):
            break
    else:
        return False
    if state == _IDLE:
        increment(worker.calls)
    else:
        worker.index, worker.waiter.spins = index, SPINS
        if not start_thread(Body.of(_work).address, worker.address):
            store_release(worker.offer, _BUSY)  # for good, as each try takes long
            return False
    errand.worker = worker
    return True


@native
def recall(errand: Errand, waiter: Waiter) -> bool:
    """Take an offer back or, if the worker has begun, wait for it. Says whether it ran."""
    if value_of(errand.is_done):
        return True
    if compare_exchange_acq_rel(errand.worker.offer, errand.address, _IDLE):
        return False
    for _ in range(SPINS):
        if value_of(errand.is_done):
            return True
        pause()
    wait_as_thread(waiter, errand.is_done, 1, FOREVER)
    return True
