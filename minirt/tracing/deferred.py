"""Deferred execution: steps are recorded on a tape, which runs when one of its values is needed.

The tapes seen so far form a tree, with a `Branch` for each step. All that can be known of a step
without values is found the first time, so recording it again is one native look-up. Numbers
and the offsets of views are not part of a branch, so the passes of a loop take the same path.

Where the processes of a job share a tape, all must run it at the same point. So it has only sharded
arrays, which they read together: a replicated operand is copied, and a replicated result is not
left waiting.
"""

import functools
import math
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import SMALL, lock
from minirt.arrays.host import SCALAR_TYPES
from minirt.arrays.host_exchange import gather_bytes
from minirt.arrays.readable import posing
from minirt.arrays.shortcuts import exactly, shortcut
from minirt.arrays.view import SCALAR, spans_processes
from minirt.core import deferral, host_recording
from minirt.core.collector import for_ever
from minirt.core.dtypes import host_array
from minirt.core.numpy_internals import error_state
from minirt.core.python_code import users_location
from minirt.errors import FailedPreconditionError
from minirt.native.language.functions import NativeFunction
from minirt.native.language.structs import Arena
from minirt.sharding.mesh import Mesh
from minirt.tracing import eager, recording_native, replay
from minirt.tracing.rules.elementwise import elementwise
from minirt.tracing.steps import Step, applying, at_once, is_strict, lenient, split_exponent
from minirt.tracing.tape_tree import AT_ONCE, CUT, Branch, is_shared, tree_of, work_of
from minirt.tracing.trace import active

_NUMBERS = SCALAR_TYPES | {float, int, complex, bool}


class Tape:
    """One thread's steps that have not run. It is used only under the arrays' lock."""

    __slots__ = ("bases", "branch", "children", "numbers", "offsets", "users_lines")

    def __init__(self) -> None:
        self.branch: Branch | None = None
        """The last step. None while there is none."""
        self.children: dict[bytes, Any] | None = None
        """The branch's."""
        self.bases: list[Any] = []
        """By slot: those that the steps read, write and make."""
        self.numbers: list[Any] = []
        """The steps' other operands, in order: numbers, and copies of NumPy's arrays."""
        self.offsets: list[int] = []
        """Of each operand that is a view, in order."""
        self.users_lines: tuple[str, ...] = ()
        """Of each step, while a profile runs. A branch knows only the first that came its way."""

    def record(self, step: Step, given: Sequence[Any]) -> Any:
        """The step's result, or `AT_ONCE`."""
        operands, first, is_common = [], None, is_shared()
        for x in given:
            if type(x) is Array and (x._owner is not SCALAR or x._data is None):
                base = x._based()
                if base.tape is not self:
                    base.settle(writes=True)  # It may be on another thread's tape.
                tiling = base.array_type.tiling
                if is_common and tiling.mesh != auto.mesh:
                    return AT_ONCE
                if any(tiling.axes) if is_common else not base.is_shown():
                    base.shown, first = None, first or base
                    base.stop_writes()
                elif not _is_worth_a_copy(x, step, given) or (step.writes and x is given[0]):
                    return AT_ONCE
                else:
                    x = np.array(x._read())
            elif type(x) is np.ndarray:
                if not _is_worth_a_copy(x, step, given):
                    return AT_ONCE
                x = x.copy()
            operands.append(x)
        if first is None or len(operands) > recording_native.MOST_OPERANDS:
            return AT_ONCE
        parent = self.branch or tree_of(first.array_type.tiling.mesh.client).start()
        try:
            deferral.pending.add(self)
            self.children = parent.children
            record = _entered(recording_native.record_prepared)
            while type(result := record(self, step, step.writes, *operands)) is bytes:
                edge = parent.children.get(result) or parent.grow(
                    result, step, operands, self.bases
                )
                if edge is AT_ONCE:
                    return AT_ONCE
                if edge is CUT:
                    self.run()
                    return self.record(step, given)
        finally:
            if self.branch is None:
                self._clear()
        if host_recording.current is not None:
            self.users_lines += (users_location(),)
            self.children = None  # So that no shortcut records the next step.
        if is_common and type(result) is Array and not any(result.array_type.tiling.axes):
            self.run()
        return result

    def run(self) -> None:
        """Give each base that is still in use its value, or a launch that will compute it."""
        with lock:
            if (branch := self.branch) is not None:
                uses = list(map(sys.getrefcount, self.bases))
                kept = tuple([slot for slot in branch.written if uses[slot] > _UNUSED])
                if branch.mesh and spans_processes(branch.slots[0][0]):
                    kept = _kept_anywhere(branch.mesh, branch, kept)
                elif (profile := host_recording.current) and len(branch.written) > 1:
                    profile.note_agreement()
                state = self.bases, self.numbers, self.offsets, self.users_lines
                replay.run(branch, kept, *state, self._clear)

    def _clear(self) -> None:
        for base in self.bases:
            base.tape, base.is_written = None, False
        self.branch, self.children, self.bases, self.numbers, self.offsets = None, None, [], [], []
        self.users_lines = ()
        deferral.pending.discard(self)


_UNUSED = max(map(sys.getrefcount, [object()]))


def _is_worth_a_copy(x: Array | np.ndarray, step: Step, operands: Sequence[Any]) -> bool:
    """Of an operand that may change unseen before the tape runs: it is small, or is broadcast."""
    return x.size <= SMALL or (step.is_elementwise and 4 * x.size <= work_of(step, operands))


def _kept_anywhere(mesh: Mesh, branch: Branch, kept: tuple[int, ...]) -> tuple[int, ...]:
    """One process alone may still refer to a value, if only because its collector has not run."""
    if len(written := branch.written) == 1:
        return written
    outline = repr((len(branch.positions), branch.time, written)).encode()
    mine = outline + bytes([slot in kept for slot in written])
    found = gather_bytes(mesh.client.scheduler, mine, "deferred operations", mesh.flat_ids)
    if not all(each.startswith(outline) for each in found):
        raise FailedPreconditionError(
            "The processes have done different work on large arrays. All must take the same path "
            "through the script: look for an operation that only some of them reach."
        )
    masks = [each[len(outline) :] for each in found]
    return tuple([slot for slot, *is_kept in zip(written, *masks, strict=True) if any(is_kept)])


class _Local(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


_local = _Local()


@functools.cache
def _recorder() -> int:
    recorder = recording_native.Recorder(for_ever(Arena()).allocate(recording_native.Recorder.SIZE))
    objects = {"local": _local, "tape": "tape", "acquire": lock.acquire, "release": lock.release}
    objects |= {"error_state": error_state, "warnings": vars(warnings), "filters": "filters"}
    for name, value in for_ever(objects).items():
        setattr(recorder, name, id(value))
    recorder.lenient = recording_native.LenientObject(id(for_ever(lenient)))
    return recorder.address


def recording(
    fallback: Callable[..., Any],
    steps: Any,
    count: int,
    entry: NativeFunction[..., int],
    options: int = 0,
) -> Any:
    """`fallback` behind a shortcut that records its step, if the tape has come this way before."""
    return shortcut(
        fallback,
        steps,
        exactly(count),
        entry=entry,
        options=options,
        state=_recorder(),
        least=count,
    )


@functools.cache
def _entered(entry: NativeFunction[..., int]) -> Callable[..., Any]:
    return recording(lambda *_: AT_ONCE, None, 0, entry)


def _is_small(step: Step, operands: Sequence[Any]) -> bool:
    """Such a step never starts a tape, and this is quicker than asking the tree."""
    shapes = {x.shape for x in operands if hasattr(x, "shape")}
    return step.is_elementwise and len(shapes) == 1 and math.prod(*shapes) <= SMALL


def defer(step: Step, operands: Sequence[Any]) -> Any:
    """Record a step outside a trace, and return its result. `AT_ONCE` if it is not to wait.

    Each operand is an `Array`, a number or a NumPy array that devices can hold.
    """
    if is_strict() or (_local.tape.branch is None and _is_small(step, operands)):
        return AT_ONCE
    for x in operands:
        if type(x) is Array and x._data is None:
            x._based().block_lengths()  # It may wait, and a callback may need the lock.
    with lock:
        result = _local.tape.record(step, operands)
    return _as_given(result)


def defer_again(step: Step, operands: Sequence[Any]) -> Any:
    """As `defer`, for a step that gives a result, and only if the tape has come this way before."""
    if auto.mesh is not None:  # The tape may be a job's.
        return AT_ONCE
    return _as_given(_entered(recording_native.record_again)(step, *operands))


def _as_given(result: Any) -> Any:
    if posing.is_on and type(result) is Array and result._owner is SCALAR:
        return result._read()
    return result


def perform(step: Step, operands: Sequence[Any]) -> Any:
    """Do a step outside a trace, now or later."""
    for x in operands:
        if type(x) is not Array and type(x) not in _NUMBERS:
            operands = [*map(as_operand, operands)]
            break
    result = defer(step, operands)
    return at_once(step, operands) if result is AT_ONCE else result


def as_operand(x: Any) -> Any:
    if type(x) in _NUMBERS or isinstance(x := eager.stacked(x), Array):
        return x
    array = host_array(x, "An operand")
    return array[()] if isinstance(x, np.generic) else array


def apply_ufunc(ufunc: np.ufunc, *operands: Any) -> Any:
    """`ufunc(*operands)`, in a trace or outside."""
    if active.trace is not None:
        return elementwise(ufunc, *map(eager.stacked, operands))
    if ufunc is np.power:
        given, constants = split_exponent(ufunc, operands)
        return perform(applying(ufunc, *constants), given)
    return perform(applying(ufunc), operands)
