"""The tree of all tapes that a client has seen, and the choice of what goes on one.

Each choice depends only on the program's calls so far, never on the clock or on the disk cache. So
a script computes each value in the same way, and gives the same bits, in every run.
"""

import collections
import contextlib
import enum
import math
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import MEDIUM, SMALL, Base, calm_sites, lock, site_of
from minirt.arrays.geometry import memory_order, phantom
from minirt.arrays.host import DTYPES, is_exotic
from minirt.arrays.readable import posing
from minirt.arrays.view import SCALAR, spans_processes, whole_type
from minirt.client import Client
from minirt.core import deferral
from minirt.core.caching import BoundedCache
from minirt.core.python_code import users_frame
from minirt.devices.execution.handles import EventHandle
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType
from minirt.sharding.partition import Lengths
from minirt.tracing import eager
from minirt.tracing.steps import Step, transposed

_LONGEST = 256
_MOST_BRANCHES = 20_000
_ENOUGH_TIME, _ENOUGH_STEPS = 2_000_000, 48
"""With less than both, a tape takes another pass of its loop, to share the cost of its launch."""
_FEW_STEPS = 16
"""So does a shorter one, to go through memory less often, unless that keeps more operands alive."""
_SHORTEST_CHANGING = 8
_CACHED_BYTES = 2**20
_CORNER = 4
_TO_RECORD, _TO_RECORD_IN_PYTHON = 600, 15_000
_PATIENCE = 300_000
"""What the tapes that start at one instruction may lose, before it works at once."""
_AT_FIRST_SIGHT = 2**16
"""A step on fewer elements waits only if one of the same shapes has been seen before."""
_WORTH_A_TRACE = 2**18
"""A step whose result only a trace can tell waits once those like it have had so many elements."""

_BOOL = np.dtype(bool)

Result = tuple[ArrayType, Lengths]


class Verdict(enum.Enum):
    AT_ONCE = "the step is not recorded"
    CUT = "the tape runs, and the step starts the next"


AT_ONCE, CUT = Verdict


Edge = tuple["Branch", dict[bytes, Any], int, ArrayType | None, Lengths | None, Any, Any, object]
"""What recording needs of a branch: itself, its children, its target, and its result's fields."""


def _position(frame: Any) -> Hashable:
    """Of the instruction that made the call, and of the call of its function."""
    code, caller = frame.f_code, frame.f_back and frame.f_back.f_lasti
    return code.co_name, code.co_firstlineno, frame.f_lasti, caller


class Tree:
    def __init__(self) -> None:
        self.roots: dict[Hashable, Branch] = {}
        self.size = 0
        self.results: BoundedCache[Hashable, list[Any]] = BoundedCache(4096)
        """By a step and its operands' types: the elements so far, and then its result."""
        self.plans: dict[Hashable, Any] = {}
        """By a tape's keys and the slots that it keeps, wherever it starts."""
        self.steps: BoundedCache[Hashable, Step] = BoundedCache(_MOST_BRANCHES)
        """The first one at each position."""
        self.changing: set[Hashable] = set()
        """The positions that have had others too."""
        self.compiled: collections.Counter[Hashable] = collections.Counter()
        """For each sequence of steps, for how many shapes it has been compiled."""
        self.warned: set[int] = set()
        """The sites on tapes that lost when their root had no patience left."""
        self.launches: list[EventHandle] = []
        """Of the last two tapes."""
        _trees.add(self)

    def start(self) -> "Branch":
        """The empty tape at the user's current instruction."""
        frame = users_frame()
        key = site_of(frame), frame.f_back and frame.f_back.f_lasti
        if (root := self.roots.get(key)) is None:
            self.size += 1
            root = self.roots[key] = Branch(self, frame)
        return root


_trees: weakref.WeakSet[Tree] = weakref.WeakSet()


def _before_fork() -> None:
    """The child has no devices, but NumPy can go on with all values that are ready."""
    lock.acquire()
    deferral.run_pending()
    for tree in list(_trees):
        for launch in tree.launches:
            launch.in_flight.outcome(launch.event)


os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)


def tree_of(client: Client) -> Tree:
    tree: Tree = client.dispatch_caches.get(Tree) or client.dispatch_caches.setdefault(Tree, Tree())
    return tree


class Branch:
    """A tape: its last step, and through `parent` all the earlier ones."""

    step: Step
    location: str
    """Of the user's line that first came this way."""
    refs: Sequence[Any]
    """For each operand: a slot; a slot with a view's shape, strides and dtype; or else a number."""
    key: bytes
    """What tells it from its parent's other children."""
    target: int
    """The slot that the step writes or makes."""

    def __init__(self, tree: Tree, frame: Any, parent: "Branch | None" = None) -> None:
        self.tree, self.parent = tree, parent
        self.root: Branch = parent.root if parent else self
        self.site, self.code = site_of(frame), frame.f_code
        self.gain = 0
        """Of a root: the time that the tapes which start there have gained, or lost."""
        self.children: dict[bytes, Edge | Verdict] = {}
        self.plans: dict[Hashable, Any] = {}
        self.mesh: Mesh | None = None
        self.slots: tuple[Result, ...] = ()
        self.written: tuple[int, ...] = ()
        self.positions: tuple[Hashable, ...] = ()
        self.anchor: Hashable = None
        """The first position of the latest loop to come round: tapes start there, to repeat."""
        self.has_late_input = False
        """Whether a pass after the first has read an array that the tape did not have."""
        self.time = 0
        """Roughly what NumPy takes for all the steps. Here all times are in nanoseconds."""
        self.overhead = 0
        """Roughly what it takes to record them."""

    def path(self) -> list["Branch"]:
        branches, branch = [], self
        while branch.parent is not None:
            branches.append(branch)
            branch = branch.parent
        return branches[::-1]

    def count(self, gain: int) -> None:
        """After this tape has run. If those from its root keep losing, its steps stop waiting.

        Every tape loses at first sight, so the steps after the root's have a second chance.
        """
        root, warned = self.root, self.tree.warned
        root.gain = min(root.gain + gain, 16 * _PATIENCE)
        is_losing = gain < 0 and root.gain < -_PATIENCE
        if is_losing and max(len(warned), len(calm_sites)) < _MOST_BRANCHES:
            warned.add(root.site)
            sites = {branch.site: branch.code for branch in (root, *self.path())}
            if calmed := [site for site in sites if site in warned and site not in calm_sites]:
                calm_sites.update((site, sites[site]) for site in calmed)
                for each in self.tree.roots.values():
                    each.children = {}  # Old branches would still record those steps.
            warned.update(sites)

    def grow(
        self, key: bytes, step: Step, operands: Sequence[Any], bases: list[Base]
    ) -> Edge | Verdict:
        """What follows this tape, whose `bases` these are, for a step that has not before."""
        arrays = [x for x in operands if _has_slot(x)]
        new = [base for base in dict.fromkeys(x._based() for x in arrays) if base.tape is None]
        slots = {base: slot for slot, base in enumerate([*bases, *new])}
        is_tied = any(x._base.is_written for x in arrays) or (step.writes and arrays[0]._base.tape)
        mesh, size = arrays[0]._mesh(), work_of(step, operands)
        is_whole = all(x._suits_numpy() for x in arrays)
        if any(x._mesh() != mesh for x in arrays[1:]):
            return AT_ONCE
        if self.mesh not in (None, mesh):
            return CUT if size > SMALL else AT_ONCE
        if not _can_wait(arrays[0]._base.array_type) or (size <= SMALL and not is_tied):
            return self._add(key, AT_ONCE)
        if is_whole and not is_tied:
            if auto.mesh is not None:
                return AT_ONCE  # Its result is then sharded.
            if size <= MEDIUM and site_of(users_frame()) in calm_sites:
                return AT_ONCE
        result = self._result(step, operands, size, is_whole, bool(is_tied))
        if result is None or result[0].sharding.mesh != mesh:
            if is_whole and not self.parent:
                self.count(-_TO_RECORD_IN_PYTHON)
            return AT_ONCE
        if step.takes_out and is_shared() and not any(result[0].tiling.axes):
            return AT_ONCE  # A shortcut would leave it waiting, and one process alone may read it.
        order = _numpys_order(step, operands) if posing.is_on and is_whole else None
        if order:
            result = result[0], tuple([result[1][dim] for dim in order])
        frame = users_frame()
        branch = Branch(self.tree, frame, self)
        branch.slots = *self.slots, *((base.array_type, base.block_lengths()) for base in new)
        branch.target = slots[arrays[0]._base] if step.writes else len(branch.slots)
        if not step.writes:
            branch.slots += (result,)
        elif not is_whole:
            kind, lengths = branch.slots[branch.target]
            if (result[0].tiling.axes, result[1]) != (kind.tiling.axes, lengths):
                return AT_ONCE  # The write changes the target's sharding.
        position = _position(frame)
        branch.anchor = self.anchor
        if self._starts_a_pass(position, step) and self.anchor not in self._last_pass(position):
            branch.anchor = position
        if len(self.positions) >= _LONGEST or (
            position == branch.anchor and self._is_enough(bool(new))
        ):
            return self._add(key, CUT)
        branch.location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        branch.step = transposed(step, order) if order else step
        branch.mesh, branch.positions = mesh, (*self.positions, position)
        branch.has_late_input = self.has_late_input or (bool(new) and position in self.positions)
        branch.key, branch.refs = key, [_ref(x, slots) for x in operands]
        branch.written = self.written + (branch.target,) * (branch.target not in self.written)
        branch.time = self.time + _time(step, arrays, result[0].dtype, size)
        branch.overhead = self.overhead + (_TO_RECORD if step.is_quick else _TO_RECORD_IN_PYTHON)
        if step.writes:
            return self._add(key, (branch, branch.children, branch.target, *(None,) * 5))
        shape = tuple(map(sum, result[1]))
        root = phantom(shape, result[0].dtype)
        data = root.transpose(np.argsort(order)) if order else root
        fields: tuple[Any, Any, Any] = (data, root, None) if shape else (None, None, SCALAR)
        return self._add(key, (branch, branch.children, branch.target, *result, *fields))

    def _is_enough(self, takes_input: bool) -> bool:
        """Whether to run before a loop's next pass, whose first step this describes."""
        steps = len(self.positions)
        is_full = steps >= _FEW_STEPS or takes_input or self.has_late_input
        return steps >= _ENOUGH_STEPS or (self.time >= _ENOUGH_TIME and is_full)

    def _last_pass(self, position: Hashable) -> tuple[Hashable, ...]:
        return self.positions[-1 - self.positions[::-1].index(position) :]

    def _starts_a_pass(self, position: Hashable, step: Step) -> bool:
        """A short loop whose steps change, as over a stencil's shifts, is a part of one formula."""
        tree = self.tree
        if tree.steps.lookup(position, lambda: step) is not step and position not in tree.changing:
            tree.changing.add(position)
            tree.roots = {}  # They may have cut that loop.
        if position not in self.positions:
            return False
        last_pass = self._last_pass(position)
        return len(last_pass) >= _SHORTEST_CHANGING or tree.changing.isdisjoint(last_pass)

    def _result(
        self, step: Step, operands: Sequence[Any], size: int, is_whole: bool, is_tied: bool
    ) -> Result | None:
        """None if the step cannot wait, or if it is too early to spend time on finding out."""
        seen = self.tree.results.lookup((step, *map(_signature, operands)), lambda: [0])
        if len(seen) == 1:
            is_known, seen[0] = seen[0] > 0, seen[0] + max(size, 1)
            has_samples = step.is_elementwise and not any(map(is_exotic, operands))
            is_worth_it = is_known or is_tied or size >= _AT_FIRST_SIGHT
            if is_whole and not (is_worth_it if has_samples else seen[0] >= _WORTH_A_TRACE):
                return None
            mesh = next(filter(_has_slot, operands))._mesh()
            found = _by_broadcasting(step, operands, mesh) if has_samples else None
            if not has_samples or (found and not is_whole):
                found = eager.result_of(step.name, step.ours, operands, step.writes)
            seen.append(found)
        result: Result | None = seen[1]
        return result

    def _add(self, key: bytes, child: Edge | Verdict) -> Edge | Verdict:
        tree = self.tree
        tree.size += 1
        if tree.size > _MOST_BRANCHES:  # Tapes that keep coming will soon be back.
            tree.roots, tree.plans, tree.size = {}, {}, 0
        self.children[key] = child
        return child


def _has_slot(x: Any) -> bool:
    """A scalar that has been read is a number."""
    return type(x) is Array and (x._owner is not SCALAR or x._data is None)


def _ref(x: Any, slots: dict[Base, int]) -> Any:
    if not _has_slot(x):
        return None
    data = x._data
    return (
        slots[x._base]
        if data is x._root
        else (slots[x._base], data.shape, data.strides, data.dtype)
    )


def _time(step: Step, arrays: Sequence[Array], dtype: np.dtype[Any], size: int) -> int:
    nbytes = size * max(dtype.itemsize, *(x.itemsize for x in arrays))
    is_strided = any(x._data is not None and not x._data.flags.c_contiguous for x in arrays)
    return nbytes * (step.cost + is_strided + (nbytes > _CACHED_BYTES)) // 24


def is_shared() -> bool:
    """Whether all processes of a job keep the same tape. That takes the runner, where they read
    a sharded array together. Elsewhere one alone may read its blocks, and could not run a tape."""
    mesh = auto.mesh
    return posing.is_on and mesh is not None and spans_processes(whole_type(mesh, _BOOL, 0))


def _can_wait(kind: ArrayType) -> bool:
    in_flight = kind.tiling.mesh.client.scheduler.in_flight
    is_usual = in_flight.asynchronous and in_flight.memory_limit is None
    return is_usual and (is_shared() or not spans_processes(kind)) and not in_flight.is_closed


def _shape(x: Any) -> tuple[int, ...]:
    return getattr(x, "shape", ())


def work_of(step: Step, operands: Sequence[Any]) -> int:
    """How many elements the step goes through."""
    shapes = {*map(_shape, operands)} - {()}
    if step.name == "outer":
        return math.prod(math.prod(_shape(x)) for x in operands)
    if step.name in ("dot", "matmul") and len(right := _shape(operands[-1])) > 1:
        return max(math.prod(_shape(operands[0])) * right[-1], math.prod(right))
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


def _numpys_order(step: Step, operands: Sequence[Any]) -> tuple[int, ...] | None:
    """The `memory_order` of NumPy's result, which follows the operands or the axes named."""
    layouts = [x._layout()[0] if _has_slot(x) else getattr(x, "_data", x) for x in operands]
    is_turned = any(isinstance(x, np.ndarray) and memory_order(x) for x in layouts)
    if step.writes or not (is_turned or step.name in ("cross", "einsum")):
        return None
    try:
        with np.errstate(all="ignore"):
            sample = step.theirs(*[_corner(x) if isinstance(x, np.ndarray) else x for x in layouts])
    except (ValueError, IndexError):  # It needs the real shapes, as `reshape` does.
        return None
    return memory_order(np.asarray(sample))


def _corner(x: np.ndarray) -> np.ndarray:
    """A few ones along each axis, laid out as `x` is."""
    part = x[tuple([slice(_CORNER if stride else 1) for stride in x.strides])]
    return np.broadcast_to(np.ones_like(part, subok=False), np.minimum(x.shape, _CORNER).tolist())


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
