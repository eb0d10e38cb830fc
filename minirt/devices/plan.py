"""A program placed on devices: the Python side of a native `Plan`."""

import dataclasses
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from minirt.devices import launch
from minirt.devices.cells import Event, Failure, ResultLayout
from minirt.errors import Error
from minirt.native.records import WORD, Arena
from minirt.native.value_types import ValueType

# How the host packs one argument of a launch: see `admission.Request`.
pack_cells = struct.Struct("qqq").pack


@dataclasses.dataclass(frozen=True)
class Stall:
    """A member that has waited for a while in a collective."""

    position: int
    identity: Hashable
    """Equal in two looks only if it is the very same wait."""
    what: str
    blockers: frozenset[int]
    since: int


class Meeting(Protocol):
    """What the members of a launch share, and how to read it."""

    shared_bytes: int
    routes: list[int]

    @property
    def on_return(self) -> int: ...
    def explain(self, failure: Failure) -> Error: ...
    def stalls(self, launch: launch.Launch) -> Iterator[Stall]: ...


@dataclasses.dataclass(frozen=True)
class Check:
    """A `Rule`, and the message for when it is broken: `complain(position, found, expected)`."""

    complain: Callable[[int, int, int], str]
    kind: int
    value: int
    dim: int = 0
    other: int = 0
    position: int = 0
    other_dim: int = 0
    line: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that a plan needs, apart from its devices."""

    name: str
    entry: int
    argument_count: int
    results: Sequence[ValueType]
    meeting: Meeting | None = None
    routes: Sequence[int] = ()
    argument_checks: Sequence[Check] = ()
    result_checks: Sequence[Check] = ()
    unit_dims: Sequence[int] = ()
    imports: Sequence[str] = ()
    """The symbols that the program's code needs, which tell whether it talks to the host."""
    identity: str = ""
    """Equal in all processes that launch the same kernel."""
    is_python: bool = False
    """If so, its arrays are NumPy's, and the member's heap cannot keep them alive."""


def fill_layout(
    layout: ResultLayout, arena: Arena, results: Sequence[ValueType], accounts: Sequence[int]
) -> None:
    layout.count, layout.size = len(results), len(accounts)
    layout.ndims = arena.words(result.ndim for result in results)
    layout.itemsizes = arena.words(result.dtype.itemsize for result in results)
    layout.accounts = arena.words(accounts)


class Plan:
    """It lives as long as its client's scheduler, so launches need not count references to it."""

    def __init__(
        self,
        blueprint: Blueprint,
        device_ids: Sequence[int],
        accounts: Sequence[int],
        workers: Sequence[int],
        stream: int,
    ) -> None:
        self.stream = stream
        self.blueprint = blueprint
        self.device_ids = tuple(device_ids)
        self.size = len(device_ids)
        self.table_offsets = [
            Event.SIZE + WORD * self.size * index for index in range(len(blueprint.results))
        ]
        """Where each result's cell table lies in a launch's event."""
        self.arena = arena = Arena()
        self.record = record = launch.Plan(arena.allocate(launch.Plan.SIZE))
        self.address = record.address
        record.size = self.size
        record.workers = arena.words(workers)
        record.local_count = sum(map(bool, workers))
        record.entry = blueprint.entry
        record.argument_count = blueprint.argument_count
        fill_layout(record.results, arena, blueprint.results, accounts)
        value_count = blueprint.argument_count + len(blueprint.results)
        record.unit_dims = arena.words(blueprint.unit_dims or [-1] * value_count)
        record.argument_rules = self._rules(blueprint.argument_checks)
        record.argument_rule_count = len(blueprint.argument_checks)
        record.result_rules = self._rules(blueprint.result_checks)
        record.result_rule_count = len(blueprint.result_checks)
        meeting = blueprint.meeting
        record.routes = arena.words(blueprint.routes if meeting is None else meeting.routes)
        if meeting is not None:
            record.shared_bytes = meeting.shared_bytes
            record.on_return = meeting.on_return

    def describe(self, position: int) -> str:
        """The device at `position`, with its process if the plan spans several."""
        device_id = self.device_ids[position]
        spans = self.record.local_count < self.size
        return f"device {device_id}" + f" of process {device_id // launch.MAX_DEVICES}" * spans

    def _rules(self, checks: Sequence[Check]) -> Any:
        rules = launch.Rule(self.arena.allocate(launch.Rule.SIZE * len(checks)))
        for index, check in enumerate(checks):
            rule = rules[index]
            for name in ("kind", "value", "dim", "position", "other", "other_dim"):
                setattr(rule, name, getattr(check, name))
            if check.line:
                rule.line, rule.line_length = self.arena.words(check.line), len(check.line)
        return rules
