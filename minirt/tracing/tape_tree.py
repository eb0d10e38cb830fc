"""The tree of all tapes that a client has seen, and the choice of what goes on one.

Each choice depends only on the program's calls so far, never on the clock or on the disk cache. So
a script computes each value in the same way, and gives the same bits, in every run.
"""

import collections
import contextlib
import enum
import math
import os
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import SMALL, Base, lock
from minirt.arrays.geometry import phantom
from minirt.arrays.host import DTYPES, is_exotic
from minirt.arrays.view import SCALAR, spans_processes, whole_type
from minirt.client import Client
from minirt.core import deferral
from minirt.core.caching import BoundedCache
from minirt.devices.execution.handles import EventHandle
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType
from minirt.sharding.partition import Lengths
from minirt.tracing import eager
from minirt.tracing.steps import Step

_LONGEST = 256
_MOST_NODES = 20_000
_ENOUGH_WORK, _ENOUGH_STEPS = 2**19, 24
"""With less than both, a tape takes another pass of its loop, to share the cost of its launch."""
_AT_FIRST_SIGHT = 2**16
"""A step on fewer elements waits only if one of the same shapes has been seen before."""
_WORTH_A_TRACE = 2**18
"""A step whose result only a trace can tell waits once those like it have had so many elements."""

Result = tuple[ArrayType, Lengths]


class Verdict(enum.Enum):
    AT_ONCE = "the step is not recorded"
    CUT = "the tape runs, and the step starts the next"


AT_ONCE, CUT = Verdict


def users_position() -> Hashable:
    """Of the instruction that made the call, and of the call of its function."""
    frame: Any = sys._getframe(3)
    while frame.f_back and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    return frame.f_code.co_firstlineno, frame.f_lasti, frame.f_back and frame.f_back.f_lasti


_OURS = frozenset({"minirt.arrays", "minirt.numpy", "minirt.tracing"})


class Tree:
    def __init__(self) -> None:
        self.root, self.size = Node(self), 0
        self.results: BoundedCache[Hashable, list[Any]] = BoundedCache(4096)
        """By a step and its operands' types: the elements so far, and then its result."""
        self.compiled: collections.Counter[Hashable] = collections.Counter()
        """For each sequence of steps, for how many shapes it has been compiled."""
        self.launches: list[EventHandle] = []
        """Of the last two tapes."""
        _trees.add(self)


_trees: weakref.WeakSet[Tree] = weakref.WeakSet()


def _before_fork() -> None:
    """The child has no devices, but NumPy can go on with all values that are ready."""
    lock.acquire()
    deferral.run_pending()
    for tree in list(_trees):
        for launch in tree.launches:
            launch.in_flight.outcome(launch.event)


os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)


class _Key:
    pass


_TREE = _Key()


def tree_of(client: Client) -> Tree:
    tree: Tree = client.dispatch_caches.get(_TREE) or client.dispatch_caches.setdefault(
        _TREE, Tree()
    )
    return tree


class Node:
    """A tape: its last step, and through `parent` all the earlier ones."""

    step: Step
    refs: Sequence[Any]
    """For each operand: a slot; a slot with a view's shape, strides and dtype; or else a number."""
    target: int
    """The slot that the step writes or makes."""
    array_type: ArrayType
    lengths: Lengths
    phantom: np.ndarray | None
    owner: object

    def __init__(self, tree: Tree, parent: "Node | None" = None) -> None:
        self.tree, self.parent = tree, parent
        self.children: dict[Hashable, Node | Verdict] = {}
        self.plans: dict[Hashable, Any] = {}
        self.mesh: Mesh | None = None
        self.slots: tuple[Result, ...] = ()
        self.written: tuple[int, ...] = ()
        self.positions: tuple[Hashable, ...] = ()
        self.anchor: Hashable = None
        """The first position that came round again. Tapes start there, so that they repeat."""
        self.work = 0
        """Elements, each weighted by its step's cost."""

    def path(self) -> list["Node"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def grow(
        self, edge: Any, step: Step, operands: Sequence[Any], new: list[Base]
    ) -> "Node | Verdict":
        """What follows this tape, for a step that has not followed it before."""
        tree, refs = self.tree, edge[1 : 1 + len(operands)]
        slots = [ref[0] if type(ref) is tuple else ref for ref in refs]
        is_tied = any(slot in self.written for slot in slots if type(slot) is int)
        is_tied |= step.writes and slots[0] < len(self.slots)
        arrays = [x for x, slot in zip(operands, slots, strict=True) if type(slot) is int]
        meshes = {x._mesh() for x in arrays}
        if len(meshes) != 1:
            return AT_ONCE
        [mesh] = meshes
        size = _size(step, operands)
        is_whole = all(x._suits_numpy() for x in arrays)
        if not _can_wait(arrays[0]._based().array_type) or (size <= SMALL and not is_tied):
            return AT_ONCE if self.parent else self._add(edge, AT_ONCE)
        if self.mesh not in (None, mesh):
            return CUT
        if is_whole and auto.mesh is not None and not is_tied:
            return AT_ONCE  # Its result is then sharded.
        signature = step, *map(_signature, operands)
        seen = tree.results.lookup(signature, lambda: [0])
        if len(seen) == 1:
            is_known, seen[0] = seen[0] > 0, seen[0] + max(size, 1)
            has_samples = step.is_elementwise and not any(map(is_exotic, operands))
            if is_whole and has_samples:
                if not (is_known or is_tied or size >= _AT_FIRST_SIGHT):
                    return AT_ONCE
                seen.append(_by_broadcasting(step, operands, mesh))
            elif is_whole and seen[0] < _WORTH_A_TRACE:
                return AT_ONCE
            elif has_samples and not _by_broadcasting(step, operands, mesh):
                seen.append(None)
            else:
                seen.append(eager.result_of(step.name, step.ours, operands, step.writes))
        if (result := seen[1]) is None or result[0].sharding.mesh != mesh:
            return AT_ONCE
        node = Node(tree, self)
        node.slots = *self.slots, *((base.array_type, base.block_lengths()) for base in new)
        if step.writes:
            node.target, (kind, lengths) = slots[0], node.slots[slots[0]]
            if not is_whole and (result[0].tiling.axes, result[1]) != (kind.tiling.axes, lengths):
                return AT_ONCE  # The write changes the target's sharding.
        else:
            node.target, node.slots = len(node.slots), (*node.slots, result)
            node.array_type, node.lengths = result
            shape = tuple(map(sum, node.lengths))
            node.phantom = phantom(shape, node.array_type.dtype) if shape else None
            node.owner = None if shape else SCALAR
        position = users_position()
        node.anchor = self.anchor or (position if position in self.positions else None)
        is_enough = self.work >= _ENOUGH_WORK or len(self.positions) >= _ENOUGH_STEPS
        if (position == node.anchor and is_enough) or len(self.positions) >= _LONGEST:
            return self._add(edge, CUT)
        node.step, node.refs, node.mesh = step, refs, mesh
        node.written = self.written + (node.target,) * (node.target not in self.written)
        node.positions, node.work = (*self.positions, position), self.work + size * step.cost
        return self._add(edge, node)

    def _add(self, edge: Hashable, child: "Node | Verdict") -> "Node | Verdict":
        tree = self.tree
        tree.size += 1
        if tree.size > _MOST_NODES:  # Tapes that keep coming will soon be back.
            tree.root, tree.size = Node(tree), 0
        self.children[edge] = child
        return child


def _can_wait(kind: ArrayType) -> bool:
    """In a job, each process would have to run its tape whenever another reads a value."""
    in_flight = kind.tiling.mesh.client.scheduler.in_flight
    is_usual = in_flight.asynchronous and in_flight.memory_limit is None
    return is_usual and not spans_processes(kind) and not in_flight.is_closed


def _shape(x: Any) -> tuple[int, ...]:
    return getattr(x, "shape", ())


def _size(step: Step, operands: Sequence[Any]) -> int:
    """How many elements the step goes through."""
    shapes = {*map(_shape, operands)} - {()}
    if step.name == "outer":
        return math.prod(math.prod(_shape(x)) for x in operands)
    if len(shapes) > 1 and step.is_elementwise:
        with contextlib.suppress(ValueError):
            return math.prod(np.broadcast_shapes(*shapes))
    return max(map(math.prod, shapes), default=1)


def _signature(x: Any) -> Any:
    """All that decides the type of a step's result, and the errors that it raises at once."""
    if type(x) is int:
        return x < 0, (x if x >= 0 else ~x).bit_length()
    if type(x) is not Array or x._suits_numpy():
        return type(x), getattr(x, "dtype", None), _shape(x), type(x) is Array and x._mesh()
    base = x._based()
    return base.array_type, base.block_lengths(), x._geometry()


def _by_broadcasting(step: Step, operands: Sequence[Any], mesh: Mesh) -> Result | None:
    """None if the step must run at once: to raise its error, or as one may depend on values."""
    samples = [np.ones(1, x.dtype) if hasattr(x, "dtype") else x for x in operands]
    try:
        shape = np.broadcast_shapes(*map(_shape, operands))
        with np.errstate(all="ignore"):
            sample = step.theirs(*samples)
    except (TypeError, ValueError, OverflowError):
        return None
    dtype = (samples[0] if step.writes else sample).dtype
    may_fail = step.name == "power" and dtype.kind == "i" and len(operands) > 1
    if may_fail or dtype not in DTYPES or (step.writes and shape != operands[0].shape):
        return None
    return whole_type(mesh, dtype, len(shape)), tuple([(n,) for n in shape])
