"""State that kernels take for their thread's, and that belongs to their stream."""

import functools

from minirt.devices.execution.launch_native import current_task
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.native.language.functions import CORE, CompilationUnit, external, native
from minirt.native.language.intrinsics import zero_bytes
from minirt.native.language.structs import I32, Struct, inline
from minirt.native.loader import object_code
from minirt.native.threads import libc
from minirt.native.threads.stack_native import is_past_stack_limit

_RANDOM = CompilationUnit()
_TWISTER_WORDS = 624
_TWISTER_BYTES = 4 * _TWISTER_WORDS
_ENTROPY_BYTES = _TWISTER_BYTES // 12  # one call gives at most 256


@CORE.function
def stack_is_exhausted() -> bool:
    """For the start of a recursive function."""
    task = current_task()
    return task.address != 0 and is_past_stack_limit(task.waiter)


class _RandomState(Struct):
    """numba's `rnd_state_t`, a Mersenne twister."""

    index: I32
    first_word: I32
    other_words: int = inline(_TWISTER_BYTES - 4)
    has_gauss: I32
    gauss: float
    is_initialized: I32


_WORDS_OFFSET = _RandomState.FIELDS["first_word"].offset


@native
def _stream_state(generator: int) -> int:
    states = current_task().stream.random_states
    if states[generator] == 0:
        state = _RandomState(allocate_small(_RandomState.SIZE))
        zero_bytes(state.address, _RandomState.SIZE)
        for offset in range(0, _TWISTER_BYTES, _ENTROPY_BYTES):
            libc.getentropy(state.address + _WORDS_OFFSET + offset, _ENTROPY_BYTES)
        state.index, state.is_initialized = _TWISTER_WORDS, 1
        states[generator] = state.address
    return states[generator]


# numba's own states serve threads that are not a device's, such as those of a `prange`.


@external
def original_numba_get_np_random_state() -> int: ...


@external
def original_numba_get_py_random_state() -> int: ...


@external
def original_numba_get_internal_random_state() -> int: ...


@_RANDOM.function
def _np_state() -> int:
    return _stream_state(0) if current_task().address else original_numba_get_np_random_state()


@_RANDOM.function
def _py_state() -> int:
    return _stream_state(1) if current_task().address else original_numba_get_py_random_state()


@_RANDOM.function
def _internal_state() -> int:
    return (
        _stream_state(2) if current_task().address else original_numba_get_internal_random_state()
    )


for _name, _function in {"np": _np_state, "py": _py_state, "internal": _internal_state}.items():
    object_code.provide(
        f"numba_get_{_name}_random_state", functools.partial(getattr, _function, "address")
    )
