"""A limit on how many device threads are awake in programs that call BLAS.

OpenBLAS has room for a fixed number of callers at once, which is 128 in NumPy's wheels. A thread
leaves the gate whenever it sleeps or polls, so those inside never wait for good for those outside.
"""

from minirt.native.language.functions import CORE
from minirt.native.threads import libc
from minirt.native.threads.process_state_native import process

MOST_THREADS_IN_BLAS = 96
"""Unless there are more cores."""


@CORE.function
def enter_gate(limit: int) -> None:
    gate = process().blas_gate
    libc.pthread_mutex_lock(gate.mutex)
    while gate.inside >= limit:
        libc.pthread_cond_wait(gate.condition, gate.mutex)
    gate.inside += 1
    libc.pthread_mutex_unlock(gate.mutex)


@CORE.function
def leave_gate() -> None:
    gate = process().blas_gate
    libc.pthread_mutex_lock(gate.mutex)
    gate.inside -= 1
    libc.pthread_mutex_unlock(gate.mutex)
    libc.pthread_cond_signal(gate.condition)
