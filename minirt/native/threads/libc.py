"""The C functions that native code calls. All are POSIX or numba's, except as marked."""

import mmap as _mmap
import platform
import sys

from minirt.native.language.functions import external
from minirt.native.language.structs import I32, Struct, Words

# Room for a pthread_mutex_t or a pthread_cond_t on every supported platform.
PTHREAD_OBJECT_BYTES = 64
FENV_BYTES = 64  # likewise for a fenv_t
FE_ALL_EXCEPT = 0x3D if platform.machine() == "x86_64" else 0x1F

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0x40
STACK_MAPPING = _mmap.MAP_PRIVATE | _mmap.MAP_ANONYMOUS | _MAP_NORESERVE
NO_HUGE_PAGES = getattr(_mmap, "MADV_NOHUGEPAGE", 0)


class Timespec(Struct):
    seconds: int
    nanoseconds: int


@external
def malloc(nbytes: int) -> int: ...


@external
def calloc(count: int, nbytes: int) -> int: ...


@external
def free(address: int) -> None: ...


@external
def mmap(address: int, nbytes: int, protection: I32, flags: I32, file: I32, at: int) -> int: ...


@external
def munmap(address: int, nbytes: int) -> None: ...


@external
def mprotect(address: int, nbytes: int, protection: I32) -> I32: ...


@external
def getentropy(address: int, nbytes: int) -> I32:
    """Up to 256 random bytes."""


@external
def madvise(address: int, nbytes: int, advice: int) -> None:
    """Used on Linux only."""


@external
def memcmp(a: int, b: int, nbytes: int) -> I32: ...


@external
def NRT_Free(address: int) -> None: ...


@external
def sched_yield() -> None: ...


@external
def sched_getcpu() -> I32:
    """Linux only, as are the next two."""


@external
def sched_getaffinity(thread: int, nbytes: int, mask: int) -> I32: ...


@external
def sched_setaffinity(thread: int, nbytes: int, mask: int) -> None: ...


@external
def clock_gettime(clock: int, result: Timespec) -> None: ...


@external
def getrusage(who: I32, usage: int) -> None: ...


@external
def pthread_self() -> int: ...


@external
def pthread_create(thread: Words, attributes: int, function: int, argument: int) -> I32: ...


@external
def pthread_detach(thread: int) -> None: ...


@external
def pthread_getattr_np(thread: int, attributes: int) -> I32:
    """Linux only."""


@external
def pthread_attr_init(attributes: int) -> None: ...


@external
def pthread_attr_setstacksize(attributes: int, nbytes: int) -> None: ...


@external
def pthread_attr_getstack(attributes: int, address: Words, nbytes: Words) -> None: ...


@external
def pthread_attr_destroy(attributes: int) -> None: ...


@external
def pthread_get_stackaddr_np(thread: int) -> int:
    """macOS only, as is the next."""


@external
def pthread_get_stacksize_np(thread: int) -> int: ...


@external
def pthread_key_create(key: int, destructor: int) -> None: ...


@external
def pthread_getspecific(key: int) -> int: ...


@external
def pthread_setspecific(key: int, value: int) -> None: ...


@external
def pthread_mutex_init(mutex: int, attributes: int) -> None: ...


@external
def pthread_mutex_lock(mutex: int) -> None: ...


@external
def pthread_mutex_unlock(mutex: int) -> None: ...


@external
def pthread_cond_init(condition: int, attributes: int) -> None: ...


@external
def pthread_cond_wait(condition: int, mutex: int) -> None: ...


@external
def pthread_cond_timedwait(condition: int, mutex: int, deadline: Timespec) -> None: ...


@external
def pthread_cond_signal(condition: int) -> None: ...


@external
def pthread_cond_broadcast(condition: int) -> None: ...


@external
def fegetenv(environment: int) -> None: ...


@external
def fesetenv(environment: int) -> None: ...


@external
def fetestexcept(flags: I32) -> I32: ...


@external
def feraiseexcept(flags: I32) -> None: ...
