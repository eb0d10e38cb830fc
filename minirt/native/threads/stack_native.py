"""The stacks of threads and fibers: their size, and how much of one is left."""

import sys

from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Words
from minirt.native.threads import libc
from minirt.native.threads.waiter_native import Waiter

STACK_BYTES = 8 * 2**20
"""What a thread usually has, and libraries count on. Only the pages that are touched take memory.

It is always asked for: under `ulimit -s unlimited` glibc would give 2 MiB, and macOS gives less.
"""

_IS_LINUX = sys.platform == "linux"
_ATTRIBUTE_BYTES = 128
# Left for the runtime, BLAS and Python, which do not check.
_RESERVE_BYTES = 2**20


@native
def start_thread(body: int, argument: int) -> bool:
    """Run `body(argument)` on a detached thread. False if the system refuses one."""
    attributes, thread = stack(_ATTRIBUTE_BYTES), Words(stack(WORD))
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, STACK_BYTES)
    has_started = libc.pthread_create(thread, attributes, body, argument) == 0
    libc.pthread_attr_destroy(attributes)
    if has_started:
        libc.pthread_detach(thread[0])
    return has_started


@native
def thread_stack_floor() -> int:
    """The lowest address of this thread's stack."""
    thread = libc.pthread_self()
    if not _IS_LINUX:
        return libc.pthread_get_stackaddr_np(thread) - libc.pthread_get_stacksize_np(thread)
    attributes, floor, size = stack(_ATTRIBUTE_BYTES), Words(stack(WORD)), Words(stack(WORD))
    if libc.pthread_getattr_np(thread, attributes) != 0:
        return 0
    libc.pthread_attr_getstack(attributes, floor, size)
    libc.pthread_attr_destroy(attributes)
    return floor[0]


@native
def set_stack_limit(waiter: Waiter, floor: int) -> None:
    """Call near the top of the stack that reaches down to `floor`."""
    waiter.stack_limit = floor + min(_RESERVE_BYTES, (stack(WORD) - floor) >> 2)


@native
def is_past_stack_limit(waiter: Waiter) -> bool:
    return stack(WORD) < waiter.stack_limit
