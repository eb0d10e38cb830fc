"""Keep BLAS's own threads from competing with the devices.

A library has one thread count for the whole process. It is lowered while any kernel that calls
BLAS runs, and put back before the last one's results can be seen. It is 1 while a `parallel_for`
runs, whose chunks have the cores. A mutex orders all of this.

An OpenMP build of OpenBLAS also has a count for each thread, which is set on the devices' own.
"""

import functools
import itertools
import sys
from ctypes import CDLL, CFUNCTYPE, c_int, c_void_p, cast

from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import load_acquire, store_release
from minirt.native.language.structs import I32, Arena, Atomic, Function, Struct, inline
from minirt.native.threads import libc

_LIBRARY = CompilationUnit()
_MOST_LIBRARIES = 16
_OPENMP_BUILD = 2
_GETTERS_AND_SETTERS = (
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    ("bli_thread_get_num_threads", "bli_thread_set_num_threads"),
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
)


class _GetThreads(Function):
    """BLIS gives -1 until a count is chosen, and then uses one thread."""

    def __call__(self) -> I32: ...


class _SetThreads(Function):
    def __call__(self, threads: I32) -> None: ...


class _Enter(Function):
    def __call__(self, state: "Pools", threads: int) -> None: ...


class _Leave(Function):
    def __call__(self, state: "Pools") -> None: ...


class _Narrow(Function):
    def __call__(self, state: "Pools", change: int, threads: int) -> None: ...


class Pool(Struct):
    get: _GetThreads
    set: _SetThreads
    lowered_from: int
    lowered_to: int
    """0 while the count is the host's own."""
    set_for_thread: _SetThreads
    """Null, or OpenMP's setter."""
    most_for_thread: int


class Pools(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    enter: _Enter
    leave: _Leave
    narrow: _Narrow
    """Counts a `parallel_for` in or out, and sets this thread's own count."""
    limit_this_thread: _Enter
    users: int
    limit: int
    """The least that a user has asked for."""
    loops: int
    count: Atomic
    """Stored with release, after its pools."""
    pools: Pool = inline(_MOST_LIBRARIES * Pool.SIZE)


@_LIBRARY.function
def _limit_this_thread(state: Pools, threads: int) -> None:
    for index in range(load_acquire(state.count)):
        pool = state.pools[index]
        if pool.set_for_thread.address:
            pool.set_for_thread(min(threads, pool.most_for_thread))


@native
def _apply_limit(state: Pools) -> None:
    limit = 1 if state.loops else state.limit
    for index in range(load_acquire(state.count)):
        pool = state.pools[index]
        found = pool.get()
        if found != pool.lowered_to:  # the host may have chosen another since
            pool.lowered_from = found
        wanted = min(pool.lowered_from, limit) if state.users else pool.lowered_from
        if wanted != found:
            pool.set(wanted)
        pool.lowered_to = 0 if wanted == pool.lowered_from else wanted


@_LIBRARY.function
def _enter(state: Pools, threads: int) -> None:
    libc.pthread_mutex_lock(state.mutex)
    state.limit = min(state.limit, threads) if state.users else threads
    state.users += 1
    _apply_limit(state)
    libc.pthread_mutex_unlock(state.mutex)
    _limit_this_thread(state, threads)


@_LIBRARY.function
def _leave(state: Pools) -> None:
    libc.pthread_mutex_lock(state.mutex)
    state.users -= 1
    if state.users == 0:
        _apply_limit(state)
    libc.pthread_mutex_unlock(state.mutex)


@_LIBRARY.function
def _narrow(state: Pools, change: int, threads: int) -> None:
    libc.pthread_mutex_lock(state.mutex)
    state.loops += change
    _apply_limit(state)
    libc.pthread_mutex_unlock(state.mutex)
    _limit_this_thread(state, threads)


@_LIBRARY.function
def _open(state: Pools) -> None:
    libc.pthread_mutex_init(state.mutex, 0)
    state.enter, state.leave, state.narrow = (
        _Enter.of(_enter),
        _Leave.of(_leave),
        _Narrow.of(_narrow),
    )
    state.limit_this_thread = _Enter.of(_limit_this_thread)
    state.users = state.loops = 0


@_LIBRARY.function
def _publish(state: Pools, count: int) -> None:
    store_release(state.count, count)


def _address_in(library: CDLL, name: str) -> int:
    """Of a function of the library or of one that it links to, or 0."""
    for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
        if function := getattr(library, prefix + name + suffix, None):
            return cast(function, c_void_p).value or 0
    return 0


def _add_library(state: Pools, library: CDLL) -> None:
    count = state.count.value
    known = {state.pools[index].get.address for index in range(count)}
    pairs = ([_address_in(library, name) for name in pair] for pair in _GETTERS_AND_SETTERS)
    getter, setter = next(filter(all, pairs), (0, 0))
    if not getter or getter in known or count == _MOST_LIBRARIES:
        return
    pool = state.pools[count]
    pool.get, pool.set = _GetThreads(getter), _SetThreads(setter)
    threading_model = _address_in(library, "openblas_get_parallel")
    if threading_model and CFUNCTYPE(c_int)(threading_model)() == _OPENMP_BUILD:
        pool.most_for_thread = library.omp_get_max_threads()
        pool.set_for_thread = _SetThreads(_address_in(library, "omp_set_num_threads"))
    _publish(state, count + 1)


@functools.cache
def _state() -> tuple[Pools, Arena]:
    arena = Arena()
    _open(state := Pools(arena.allocate(Pools.SIZE)))
    return state, arena


@functools.cache
def _find_libraries(has_scipy: bool) -> None:
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        _add_library(_state()[0], library.dynlib)


def start_compiling() -> None:
    """For a program that will need `pools`, and has other units to wait for first."""
    _LIBRARY.start()


def pools() -> Pools:
    """Of the libraries that are loaded. Call under the compiler lock."""
    _find_libraries("scipy.linalg" in sys.modules)  # SciPy brings a library of its own
    return _state()[0]


def reset_after_fork() -> None:
    """The kernels that had lowered the count, and perhaps the mutex's holder, are not here."""
    if _state.cache_info().currsize:
        _open(state := _state()[0])
        state.users = 1
        _leave(state)
