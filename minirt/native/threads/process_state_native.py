"""The native state that a process has once: contexts, workers and the parking lot."""

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import ProcessWide, fetch_add_relaxed
from minirt.native.language.structs import WORD, Atomic, Struct, inline
from minirt.native.threads import libc

BUCKET_COUNT = 1024
CORE_COUNT = 1024


class Sleeper(Struct):
    """As much of a fiber as it takes to wake one."""

    next: "Sleeper"
    previous: "Sleeper"
    signal: int
    """The address of the signal that it waits on."""
    inbox: int
    """The address of the stack on which it is pushed when woken."""
    is_parked: bool


class Bucket(Struct):
    """Where threads and fibers sleep. Many signals share one, so a woken thread checks its own."""

    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    condition: int = inline(libc.PTHREAD_OBJECT_BYTES)
    parked: Sleeper = inline()
    """The head of a circular list of fibers. The mutex guards it, and their `is_parked`."""


class Gate(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    condition: int = inline(libc.PTHREAD_OBJECT_BYTES)
    inside: int


class Process(Struct):
    context_key: int
    recording: int
    """The profiler's current `Recording`, or 0."""
    gil_queue: Atomic = inline(starts_line=True)
    last_donation: Atomic
    """When a launch last took a donated argument. Relaxed: only its own thread relies on it."""
    awake: Atomic = inline(starts_line=True)
    """How many threads that run devices are not asleep. Relaxed: only speed depends on it."""
    workers: Atomic
    """The address of their table, or 0."""
    blas_gate: Gate = inline(starts_line=True)
    last_waiters: int = inline(CORE_COUNT * WORD, starts_line=True)
    """For each core, the `Waiter` that last gave up spinning there, or 0 if it has left."""
    buckets: Bucket = inline(BUCKET_COUNT * Bucket.SIZE, starts_line=True)


@ProcessWide
def process() -> Process: ...


@CORE.function
def initialize() -> None:
    """Set the state up, while no other thread uses it: at first use, and after a fork."""
    state = process()
    libc.pthread_key_create(state.address, 0)  # context_key is the first field
    state.awake.value = state.workers.value = state.blas_gate.inside = 0
    libc.pthread_mutex_init(state.blas_gate.mutex, 0)
    libc.pthread_cond_init(state.blas_gate.condition, 0)
    for index in range(BUCKET_COUNT):
        bucket = state.buckets[index]
        libc.pthread_mutex_init(bucket.mutex, 0)
        libc.pthread_cond_init(bucket.condition, 0)
        bucket.parked.next = bucket.parked.previous = bucket.parked


@native
def count_awake(change: int) -> None:
    fetch_add_relaxed(process().awake, change)


@native
def current_context() -> int:
    """What this thread or fiber runs, or 0. It lets helpers reach their device with no argument."""
    return libc.pthread_getspecific(process().context_key)


@native
def set_context(context: int) -> None:
    libc.pthread_setspecific(process().context_key, context)
