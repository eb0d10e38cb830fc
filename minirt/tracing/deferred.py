"""Deferred execution: steps are recorded on a tape, which runs when one of its values is needed.

The tapes seen so far form a tree, with a `Node` for each step. All that can be known of a step
without values is found the first time, so recording it again is one look-up. Numbers and the
offsets of views are not part of a node, so the passes of a loop take the same path.
"""

import sys
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array, posing
from minirt.arrays.base import SMALL, Base, lock
from minirt.arrays.view import SCALAR
from minirt.core import deferral
from minirt.core.dtypes import host_array
from minirt.core.numpy_internals import address_of
from minirt.tracing import eager, replay
from minirt.tracing.rules.elementwise import elementwise
from minirt.tracing.steps import Step, applying, at_once, is_strict, split_exponent
from minirt.tracing.tape_tree import AT_ONCE, CUT, Node, Verdict, tree_of, users_position
from minirt.tracing.trace import active

_NUMBERS = frozenset({float, int, complex, bool})
_INTEGER_RANGES = ["below 2**7"] * 8 + [
    f"below 2**{next(b for b in (8, 15, 16, 31, 32, 63, 64) if bits <= b)}" for bits in range(8, 65)
]
"""By bit length. All Python ints of one sign in such a range fit the same dtypes."""
_NEGATIVE_RANGES = ["negative, " + name for name in _INTEGER_RANGES]
_AGAIN: Any = object()
_new = object.__new__


class Tape:
    """One thread's steps that have not run. It is used only under the arrays' lock."""

    def __init__(self) -> None:
        self.node: Node | None = None
        """The last step. None while there is none."""
        self.bases: list[Any] = []
        """By slot: those that the steps read, write and make."""
        self.numbers: list[Any] = []
        """The steps' other operands, in order: numbers, and copies of small NumPy arrays."""
        self.offsets: list[int] = []
        """Of each operand that is a view, in order."""

    def record(self, step: Step, operands: Sequence[Any]) -> Any:
        """The step's result. Or `AT_ONCE`, or `_AGAIN` once the operands' shapes are known."""
        bases = self.bases
        key: list[Any] = [step]
        new: list[Base] = []
        numbers, offsets = [], []
        x: Any
        ref: Any
        for x in operands:
            kind = type(x)
            if kind is Array:
                data, root, base = x._data, x._root, x._base
                if base is not None and base.tape is self:
                    ref = base.slot
                elif data is not None and data is root and x._owner is SCALAR:
                    key.append(type(data))
                    numbers.append(data)
                    continue
                else:
                    if base is None or base.array_type is None:
                        base = x._based()
                    if base.shown is not None and base.is_shown():
                        if x.size > SMALL or (step.writes and x is operands[0]):
                            return AT_ONCE
                        key.append(f"{x.dtype}{x.shape}")
                        numbers.append(np.array(x._read()))
                        continue
                    if base not in new:
                        new.append(base)
                    ref = len(bases) + new.index(base)
                if data is not root:
                    ref = ref, data.shape, data.strides, data.dtype
                    offsets.append(address_of(data) - address_of(root))
            else:
                if kind is int:
                    if (bits := (x if x >= 0 else ~x).bit_length()) > 63:
                        return AT_ONCE
                    ref = (_INTEGER_RANGES if x >= 0 else _NEGATIVE_RANGES)[bits]
                elif kind is np.ndarray:
                    if x.size > SMALL:  # It may change before the tape runs.
                        return AT_ONCE
                    ref, x = f"{x.dtype}{x.shape}", x.copy()
                else:
                    ref = kind
                numbers.append(x)
            key.append(ref)
        for base in new:
            lengths = base.lengths or base.found_lengths
            if lengths is None and base.array_type.tiling.ndim:
                return _AGAIN
            if base.storage is base.memory and not base.is_written:  # It has no value.
                return AT_ONCE
            key += base.array_type, lengths
        if (parent := self.node) is None:
            if not new:
                return AT_ONCE
            parent = tree_of(new[0].array_type.tiling.mesh.client).root
            key.append(users_position())
        edge: Hashable = tuple(key)
        node = parent.children.get(edge) or parent.grow(edge, step, operands, new)
        if type(node) is Verdict:
            if node is not CUT:
                return node
            self.run()
            return self.record(step, operands)
        assert isinstance(node, Node)
        return self._append(node, new, numbers, offsets)

    def _append(self, node: Node, new: list[Base], numbers: list[Any], offsets: list[int]) -> Any:
        bases, result = self.bases, None
        for base in new:
            base.settle(writes=True)  # It may be on another thread's tape.
        counts = len(bases), len(self.numbers), len(self.offsets)
        try:
            for base in new:
                base.slot = len(bases)
                bases.append(base)
                base.tape = self
                base.stop_writes()
            self.numbers += numbers
            self.offsets += offsets
            if self.node is None:
                deferral.pending.add(self)
            if node.step.writes:
                base = bases[node.target]
            else:
                base = Base(None, node.array_type, node.lengths)
                base.tape, base.slot = self, node.target
                bases.append(base)
                result = _new(Array)
                result._base, result._owner, result._home = base, node.owner, None
                result._data = result._root = node.phantom
            # Python takes no signal within this statement, which makes the step part of the tape.
            self.node, base.is_written, base.readable = node, True, False
        except BaseException:
            for base in bases[counts[0] :]:
                base.tape = None
            del bases[counts[0] :], self.numbers[counts[1] :], self.offsets[counts[2] :]
            raise
        return result

    def run(self) -> None:
        """Give each base that is still in use its value, or a launch that will compute it."""
        with lock:
            if (node := self.node) is not None:
                uses = list(map(sys.getrefcount, self.bases))
                kept = tuple([slot for slot in node.written if uses[slot] > _UNUSED])
                replay.run(node, kept, self.bases, self.numbers, self.offsets, self._clear)

    def _clear(self) -> None:
        for base in self.bases:
            base.tape, base.is_written = None, False
        self.node, self.bases, self.numbers, self.offsets = None, [], [], []
        deferral.pending.discard(self)


_UNUSED = max(map(sys.getrefcount, [object()]))


class _Local(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


_local = _Local()


def defer(step: Step, operands: Sequence[Any]) -> Any:
    """Record a step outside a trace, and return its result. `AT_ONCE` if it is not to wait.

    Each operand is an `Array`, a number or a NumPy array that devices can hold.
    """
    if is_strict():
        return AT_ONCE
    with lock:
        result = _local.tape.record(step, operands)
    if result is _AGAIN:
        for x in operands:
            if type(x) is Array:
                x._based().block_lengths()  # Not under the lock, which a callback may need.
        return defer(step, operands)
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
