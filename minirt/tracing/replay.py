"""Run a tape: as one fused launch where compiling that pays, and else call by call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays import array
from minirt.arrays.array import Array
from minirt.arrays.base import Base, suits_numpy
from minirt.arrays.geometry import Geometry, Phantom
from minirt.core import host_recording, interrupts
from minirt.core.host_recording import HostRecording
from minirt.devices.execution.handles import EventHandle
from minirt.errors import UnimplementedError
from minirt.sharding.partition import Partition
from minirt.tracing.computation import Computation, trace_function
from minirt.tracing.rules.resharding import reshard
from minirt.tracing.rules.views import Box, find_box
from minirt.tracing.steps import Step, at_once
from minirt.tracing.tape_tree import Branch
from minirt.tracing.trace import Tracer, current_trace
from minirt.tracing.views import TracedView

# Rough times, in nanoseconds.
_TO_COMPILE, _TO_COMPILE_A_STEP = 40_000_000, 3_000_000
_FOR_A_CALL, _FOR_A_LAUNCH = 2_000, 15_000
_TO_RUN, _TO_MOVE, _TO_LEND = 60_000, 1_500, 35_000
"""To run a tape in any way; to pass it a view that has moved, and an array from NumPy."""
_TO_FUSE = 60_000
"""What a tape must take call by call, for its one launch to be any quicker."""
_SHARES = 1 / 64, 1 / 16, 1 / 4, 2
"""A tape that comes again is compiled once it has taken this share of the time to compile it: for
the first shapes that its steps have, the second, the third, and any later ones."""
_SHARE_AT_FIRST_SIGHT = 1 / 2
_TILE, _UNCACHED = 64, 2**20


class _Operand(NamedTuple):
    slot: int | None
    """None for a number."""
    view: tuple[Any, ...] | None
    """Its shape, strides and dtype."""
    position: int
    """Among the tape's numbers, or its offsets."""


class _Call(NamedTuple):
    step: Step
    operands: list[_Operand]
    target: int
    dying: list[int]
    """The slots that nothing needs afterwards."""
    location: str


@functools.lru_cache(maxsize=2**14)
def _locate(view: tuple[Any, ...] | None, offset: int) -> tuple[Box | int, Sequence[int]]:
    """A view's box and starts, which can be operands. If it has none, its offset, which cannot.

    `view` is its base's shape, and its own shape, strides and dtype.
    """
    if view is None or 0 in view[1]:
        return offset, ()
    found = find_box(view[0], Geometry(view[1], view[2], view[3], offset))
    return found if found and not found[0].has_windows else (offset, ())


def _is_turned(view: tuple[Any, ...] | None) -> bool:
    """Whether it is large and transposed. NumPy copies that by rows, and compiled code by tiles."""
    _, shape, strides, _ = view or ((), (), (), None)
    is_large = len(shape) > 1 and min(shape[-2:]) >= _TILE and shape[-2] * shape[-1] >= _UNCACHED
    return is_large and 0 < abs(strides[-2]) < abs(strides[-1])


class _Fused(NamedTuple):
    computation: Computation
    varying: list[tuple[int, int]]
    """The starts that are operands. The others are as they were when it was compiled."""


class Replay:
    """How to run one tape, when it is known which of its values are `kept`."""

    def __init__(self, leaf: Branch, kept: tuple[int, ...], lines: tuple[str, ...]) -> None:
        self._tree, self._types, self._kept = leaf.tree, leaf.slots, kept
        self.lines = lines
        self._calls: list[_Call] = []
        self._shapes = [tuple(map(sum, lengths)) for _, lengths in leaf.slots]
        self._is_for_numpy = all(suits_numpy(kind) for kind, _ in leaf.slots)
        self._views: list[tuple[Any, ...] | None] = []
        numbers = 0
        for branch, line in zip(leaf.path(), lines, strict=True):
            operands = []
            for ref in branch.refs:
                if type(ref) is tuple:
                    operands.append(_Operand(ref[0], ref[1:], len(self._views)))
                    is_plain = self._is_for_numpy and leaf.slots[ref[0]][0].dtype == ref[-1]
                    self._views.append((self._shapes[ref[0]], *ref[1:]) if is_plain else None)
                else:
                    operands.append(_Operand(ref if type(ref) is int else None, None, numbers))
                    numbers += type(ref) is not int
            self._calls.append(_Call(branch.step, operands, branch.target, [], line))
        made = {call.target for call in self._calls if not call.step.writes}
        self._inputs = [slot for slot in range(len(leaf.slots)) if slot not in made]
        self._made, self._written = made, frozenset(leaf.written)
        needed = set(kept)
        for call in reversed(self._calls):
            used = {call.target, *(each.slot for each in call.operands if each.slot is not None)}
            call.dying.extend(used - needed)
            needed |= used
        overhead = _FOR_A_CALL if self._is_for_numpy else _FOR_A_LAUNCH
        self._time = leaf.time + overhead * len(self._calls)
        only_moves = all(call.step.name in ("assign", "copy") for call in self._calls)
        is_as_quick = only_moves and self._is_for_numpy and not any(map(_is_turned, self._views))
        self._can_fuse = self._time >= _TO_FUSE and not is_as_quick
        self._family = tuple(call.step for call in self._calls)
        self._spent = 0
        """The time that it has taken call by call, since it was last compiled."""
        self._fused: _Fused | None = None
        self._offsets: list[int] | None = None
        self._boxes: list[Box | int | None] = [None] * len(self._views)
        self._starts: list[Sequence[int]] = [()] * len(self._views)
        """As `_locate` gives them, for each view in the last call."""
        self._varying: set[tuple[int, int]] = set()
        """Each view and dimension whose start has differed between calls."""

    def choose(
        self, leaf: Branch, bases: list[Base], numbers: list[Any], offsets: list[int]
    ) -> _Fused | None:
        """The program that serves this call. It is compiled now, if the time has come."""
        is_again, moved = bool(self._spent or self._fused), 0
        if self._can_fuse and offsets != self._offsets:
            moved = self._move_to(offsets)
        fused = self._fused
        if fused and len(fused.varying) != len(self._varying):
            fused = None
        share = _SHARES[min(self._tree.compiled[self._family], len(_SHARES) - 1)]
        if self._is_for_numpy:
            has_hope = fused or (self._can_fuse and is_again and share < 1)
            gain = self._time * 2 // 3 - leaf.overhead - moved * _TO_MOVE if has_hope else 0
            lent = sum(bases[slot].storage is None for slot in self._inputs) if fused else 0
            leaf.count(gain - _TO_RUN - lent * _TO_LEND)
        if fused or not self._can_fuse:
            return fused
        share = share if self._spent else max(share, _SHARE_AT_FIRST_SIGHT)
        self._spent += self._time
        if self._spent < share * (_TO_COMPILE + _TO_COMPILE_A_STEP * len(self._calls)):
            return None
        try:
            self._fused = self._compile(numbers, offsets)
        except UnimplementedError:  # NumPy can do what a trace cannot, such as an unaligned view.
            self._can_fuse = False
            return None
        self._tree.compiled[self._family] += 1
        self._spent = 0
        return self._fused

    def _move_to(self, offsets: list[int]) -> int:
        """Find the views that are not where they were, and return how many there are."""
        before = self._offsets or [-1] * len(offsets)
        moved = [view for view, offset in enumerate(offsets) if offset != before[view]]
        boxes, starts = self._boxes.copy(), self._starts.copy()
        for view in moved:
            boxes[view], starts[view] = _locate(self._views[view], offsets[view])
        if boxes == self._boxes:
            for view in moved:
                pairs = enumerate(zip(starts[view], self._starts[view], strict=True))
                self._varying.update([(view, dim) for dim, (a, b) in pairs if a != b])
        else:
            self._fused, self._spent, self._varying = None, 0, set()
        self._boxes, self._starts, self._offsets = boxes, starts, offsets
        return len(moved)

    def _compile(self, numbers: list[Any], offsets: list[int]) -> _Fused:
        boxes, starts, varying = self._boxes, self._starts, sorted(self._varying)
        first_number, first_start = len(self._inputs), len(self._inputs) + len(numbers)

        def body(tracers: list[Tracer]) -> list[Tracer]:
            values = dict(zip(self._inputs, tracers, strict=False))
            traced = dict(zip(varying, tracers[first_start:], strict=True))

            def operand(slot: int | None, view: Any, position: int) -> Tracer:
                if slot is None or view is None:
                    return tracers[first_number + position] if slot is None else values[slot]
                x = TracedView(values[slot], Geometry(*view, offsets[position]))  # type: ignore[call-arg]
                if isinstance(box := boxes[position], Box):
                    x.place = (
                        box,
                        [
                            traced.get((position, dim), at)
                            for dim, at in enumerate(starts[position])
                        ],
                    )
                return x

            for step, operands, target, _, location in self._calls:
                current_trace().builder.location = location
                result = step.ours(*[operand(*each) for each in operands])
                if not step.writes:
                    values[target] = result.__copy__()
            return [reshard(values[slot], self._partition(slot)) for slot in self._kept]

        models = [array.from_storage(None, *self._types[slot]) for slot in self._inputs]  # type: ignore[arg-type]
        operands = [*models, *numbers, *(starts[view][dim] for view, dim in varying)]
        donated = {index for index, slot in enumerate(self._inputs) if slot in self._written}
        name = " ".join(dict.fromkeys(call.step.name for call in self._calls))
        traced = trace_function(name, body, operands, is_eager=False, donated=donated)
        return _Fused(Computation(traced), varying)

    def _partition(self, slot: int) -> Partition:
        kind, lengths = self._types[slot]
        return Partition(kind.tiling.mesh, kind.tiling.axes, lengths)

    def await_inputs(self, bases: list[Base]) -> bool:
        """Whether none has failed. The last tape's launch may go on, so that it overlaps this."""
        launches = self._tree.launches
        for earlier in launches[:-1]:
            earlier.in_flight.outcome(earlier.event)
        last, is_sound = launches[-1].event if launches else 0, True
        for slot in self._inputs:
            if (storage := bases[slot].storage) is not None and storage.event != last:
                is_sound &= storage.in_flight.outcome(storage.event) is None
        return is_sound and not self._types[0][0].tiling.mesh.client.scheduler.in_flight.is_closed

    def await_last_launch(self) -> None:
        for launch in self._tree.launches if self._is_for_numpy else ():
            launch.in_flight.outcome(launch.event)

    def launch(self, fused: _Fused, bases: list[Base], numbers: list[Any]) -> None:
        varying, operands = [self._starts[view][dim] for view, dim in fused.varying], []
        try:
            for slot in self._inputs:
                base = bases[slot]
                storage = base.surrender() if slot in self._written else base.live_storage()
                operands.append(array.from_storage(storage, *self._types[slot]))
            del storage  # A reference here would keep the launch from reusing the memory.
            results = fused.computation.launch([*operands, *numbers, *varying])
        except BaseException as error:
            for slot in self._kept:
                bases[slot].fail(error)
            raise
        for slot, result in zip(self._kept, results, strict=True):
            bases[slot].hold(storage := result._base.storage, *self._types[slot])
        event = EventHandle(storage.in_flight, storage.event)
        self._tree.launches[:-1] = []
        self._tree.launches.append(event)
        for slot in self._inputs:
            bases[slot].reader = event

    def call_by_call(self, bases: list[Any], numbers: list[Any], offsets: list[int]) -> None:
        """A step that fails passes its error on to the values that depend on it."""
        values: list[Any] = [None] * len(bases)
        for slot in self._inputs:
            try:
                is_written = slot in self._written
                values[slot] = (
                    bases[slot].open(is_written) if self._is_for_numpy else _whole(bases[slot])
                )
            except Exception as error:
                values[slot] = error
            if slot not in self._kept:
                bases[slot] = None  # So that its memory goes after its last use, as in NumPy.
        apply = self._in_numpy if self._is_for_numpy else self._on_devices
        if recording := host_recording.current:
            apply = functools.partial(self._recorded, recording, apply)
        unfinished = {call.target: index for index, call in enumerate(self._calls)}
        try:
            with np.errstate(all="ignore"):
                for index, call in enumerate(self._calls):
                    try:
                        apply(call, values, numbers, offsets)
                    except Exception as error:
                        values[call.target] = error
                    if unfinished[call.target] == index:
                        del unfinished[call.target]
                    for slot in call.dying:
                        values[slot] = None
        except BaseException as error:
            for slot in unfinished:
                values[slot] = error
            raise
        finally:
            for slot in self._kept:
                self._keep(bases[slot], values[slot], slot)

    def _recorded(
        self, recording: HostRecording, apply: Callable[..., None], call: _Call, *state: Any
    ) -> None:
        start = host_recording.clock()
        with recording.on_behalf_of(call.location):
            apply(call, *state)
        if self._is_for_numpy:
            recording.count(call.step.name, call.location, start)

    def _keep(self, base: Base, value: Any, slot: int) -> None:
        if isinstance(value, BaseException):
            base.fail(value)
        elif slot in self._made and self._is_for_numpy:
            base.hold_memory(value)
        elif slot in self._made:
            base.hold(value.live_storage(), *self._types[slot])

    def _in_numpy(
        self, call: _Call, values: list[Any], numbers: list[Any], offsets: list[int]
    ) -> None:
        step, target = call.step, call.target
        arguments, shape, out = [], self._shapes[target], None
        dtype = self._types[target][0].dtype
        for slot, view, position in call.operands:
            x = numbers[position] if slot is None else values[slot]
            if isinstance(x, Exception):
                raise x
            if view is not None:
                x = Geometry(view[0], view[1], view[2], offsets[position]).on(x)
            elif slot in call.dying and slot in self._made and (x.shape, x.dtype) == (shape, dtype):
                out = x
            arguments.append(x)
        if step.writes:
            step.theirs(*arguments)
        elif step.takes_out:
            values[target] = step.theirs(
                *arguments, out=np.empty(shape, dtype) if out is None else out
            )
        else:
            result = np.asarray(step.theirs(*arguments), dtype, order="C")
            is_shared = any(np.may_share_memory(result, x) for x in arguments)
            values[target] = result.copy() if is_shared else result

    def _on_devices(
        self, call: _Call, values: list[Any], numbers: list[Any], offsets: list[int]
    ) -> None:
        arguments = []
        for slot, view, position in call.operands:
            x = numbers[position] if slot is None else values[slot]
            if isinstance(x, Exception):
                raise x
            if view is not None:
                root = x._layout()[1]
                data = Geometry(view[0], view[1], view[2], offsets[position]).on(root)
                x = x._viewed(data.view(Phantom), root)
            arguments.append(x)
        result = at_once(call.step, arguments)
        if not call.step.writes:
            values[call.target] = _as_base(result, self._types[call.target])


def _whole(base: Base) -> Array:
    x = object.__new__(Array)
    x._base = base
    x._data = x._root = x._owner = x._home = None
    return x


def _as_base(result: Any, promised: tuple[Any, Any]) -> Array:
    """A later step may write to it, even if it has no dimensions."""
    if isinstance(result, Array) and not result.is_scalar:
        return result
    base = Base().of(result.live_storage() if isinstance(result, Array) else None, *promised)
    if not isinstance(result, Array):
        base.memory = np.array(result)
    return _whole(base)


def _plan_for(leaf: Branch, kept: tuple[int, ...], lines: tuple[str, ...]) -> Replay:
    """Equal tapes share one, unless a profile has noted `lines` that are not those of the first."""
    plans = leaf.tree.plans
    if (plan := leaf.plans.get(kept)) is None:
        keys, first = zip(*((branch.key, branch.location) for branch in leaf.path()), strict=True)
        plan = plans.get((keys, kept)) or plans.setdefault((keys, kept), Replay(leaf, kept, first))
        leaf.plans[kept] = plan
    if len(lines) == len(plan.lines) and lines != plan.lines:
        key = plan, lines
        plan = plans.get(key) or plans.setdefault(key, Replay(leaf, kept, lines))
    found: Replay = plan
    return found


def run(
    leaf: Branch,
    kept: tuple[int, ...],
    bases: list[Base],
    numbers: list[Any],
    offsets: list[int],
    lines: tuple[str, ...],
    clear: Callable[[], None],
) -> None:
    """Run the tape that ends at `leaf`. Until it is cleared, Ctrl-C leaves it as it was."""
    if not kept:
        with interrupts.Held():
            return clear()
    plan = _plan_for(leaf, kept, lines)
    fused = plan.choose(leaf, bases, numbers, offsets) if plan.await_inputs(bases) else None
    if fused is None:
        plan.await_last_launch()
    with interrupts.Held():
        clear()
        if fused is None:
            plan.call_by_call(bases, numbers, offsets)
        else:
            plan.launch(fused, bases, numbers)
