"""A program placed on devices: the Python side of a native `LaunchPlan`."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from minirt.core.dtypes import AbstractValue
from minirt.devices.execution.launch_native import (
    Assertion,
    DiscardError,
    Entry,
    Launch,
    LaunchPlan,
    process_of,
)
from minirt.devices.execution.operation_totals_native import OperationTotals
from minirt.devices.memory.storage_native import Failure, ResultLayout
from minirt.errors import Error
from minirt.native.handles import python_object_at
from minirt.native.language.structs import Arena, Struct


class Needs(enum.Flag):
    """What a program needs of the runtime besides memory and collectives."""

    NOTHING = 0
    INFEED = enum.auto()
    OUTFEED = enum.auto()
    BLAS = enum.auto()
    """BLAS's own threads are limited while it runs."""
    PYTHON = enum.auto()
    """It runs Python code, and its arrays are NumPy's, which the task's allocator cannot keep."""


class ErrorDecoder(Protocol):
    """Reads what an entry leaves in its error slot when it returns a code other than 0."""

    @property
    def discard_error(self) -> int:
        """0, or the address of a native function `(record)` that frees one unread."""

    def decode_error(self, code: int, record: int, where: str) -> Callable[[], BaseException]:
        """Read and free a record. Returns what makes its exception, with a note of `where`.

        The task's arrays still exist during this call.
        """


@dataclasses.dataclass(frozen=True)
class Stall:
    """A task that has waited for a while in a collective."""

    position: int
    what: str
    blockers: frozenset[int]
    since: int
    needs_all: bool = True
    """If not, any one of the blockers could end the wait."""


class Communicators(Protocol):
    """What the tasks of a launch share, and how to read it."""

    def install(self, plan: LaunchPlan) -> None:
        """Fill in the plan's fields for collectives. They stay valid while this object lives."""

    def explain(self, failure: Failure) -> Error: ...
    def stalls(self, launch: Launch) -> Iterator[Stall]: ...


@dataclasses.dataclass(frozen=True)
class Check:
    """An `Assertion`, and the message for when it fails: `complain(position, found, expected)`."""

    complain: Callable[[int, int, int], str]
    kind: int
    value: int
    dim: int = 0
    other: int = 0
    position: int = 0
    other_dim: int = 0
    line: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class ProgramSpec:
    """All that the runtime must know of a program, apart from its devices."""

    name: str
    entry: int
    """The address of `(task, arguments, error slot) -> code`, which gives 0 for a success."""
    argument_count: int
    results: Sequence[AbstractValue]
    communicators: Communicators | None = None
    data: tuple[Struct, Arena] | None = None
    """A struct for the entry, and what holds it."""
    argument_checks: Sequence[Check] = ()
    result_checks: Sequence[Check] = ()
    unit_dims: Sequence[int] = ()
    needs: Needs = Needs.NOTHING
    always_ends: bool = False
    """Whether it has no loop that could go on for good, and be stopped."""
    identity: str = ""
    """Equal in all processes that launch the same kernel."""
    errors: ErrorDecoder | None = None
    """None if the entry always returns 0. Launches hold it, so it can own the code."""
    copy_checks: Sequence[Check] = ()
    """Each says that argument `value` has the same bytes at positions in two processes."""
    operations: OperationTotals | None = None
    location: str = ""
    """The `file:line` of its definition, for a profile."""


def fill_layout(
    layout: ResultLayout,
    arena: Arena,
    results: Sequence[AbstractValue],
    memory_stats: Sequence[int],
    local_positions: Sequence[int],
) -> None:
    layout.count, layout.size = len(results), len(memory_stats)
    if len(local_positions) < len(memory_stats):
        remote = min(set(range(len(local_positions) + 1)) - set(local_positions))
        layout.size = 1 + len(local_positions)
        layout.positions = arena.words([remote, *local_positions])
    layout.ndims = arena.words(result.ndim for result in results)
    layout.itemsizes = arena.words(result.dtype.itemsize for result in results)
    layout.memory_stats = arena.words(memory_stats)


class LoadedProgram:
    """It lives while its `Launcher` or one of its launches does, and must not refer to a client."""

    def __init__(
        self,
        spec: ProgramSpec,
        device_ids: Sequence[int],
        memory_stats: Sequence[int],
        streams: Sequence[int],
        stream: int,
    ) -> None:
        self.stream = stream
        self.spec = spec
        self.device_ids = tuple(device_ids)
        self.size = len(device_ids)
        self.arena = arena = Arena()
        self.plan = plan = LaunchPlan(arena.allocate(LaunchPlan.SIZE))
        self.address = plan.address
        self.total = OperationTotals([(spec.name, (spec.location,))])
        """Its launches as wholes, in a profile."""
        plan.total = self.total.address
        plan.size = self.size
        plan.streams = arena.words(streams)
        self.local_positions = [position for position, own in enumerate(streams) if own]
        plan.local_count = len(self.local_positions)
        plan.local_positions = arena.words(self.local_positions or [0])
        plan.entry = Entry(spec.entry)
        plan.discard_error = DiscardError(spec.errors.discard_error if spec.errors else 0)
        plan.argument_count = spec.argument_count
        fill_layout(plan.results, arena, spec.results, memory_stats, self.local_positions)
        value_count = spec.argument_count + len(spec.results)
        plan.unit_dims = arena.words(spec.unit_dims or [-1] * value_count)
        plan.argument_assertions = self._assertions(spec.argument_checks)
        plan.argument_assertion_count = len(spec.argument_checks)
        plan.result_assertions = self._assertions(spec.result_checks)
        plan.result_assertion_count = len(spec.result_checks)
        plan.program_data = spec.data[0].address if spec.data else 0
        if spec.communicators is not None:
            spec.communicators.install(plan)

    def describe(self, position: int) -> str:
        """The device at `position`, with its process if the plan spans several."""
        device_id = self.device_ids[position]
        spans = self.plan.local_count < self.size
        return f"device {device_id}" + f" of process {process_of(device_id)}" * spans

    def _assertions(self, checks: Sequence[Check]) -> Assertion:
        assertions = Assertion(self.arena.allocate(Assertion.SIZE * len(checks)))
        for index, check in enumerate(checks):
            assertion = assertions[index]
            for name in ("kind", "value", "dim", "position", "other", "other_dim"):
                setattr(assertion, name, getattr(check, name))
            if check.line:
                assertion.line, assertion.line_length = (
                    self.arena.words(check.line),
                    len(check.line),
                )
        return assertions


def program_of(launch: Launch) -> LoadedProgram:
    loaded: LoadedProgram = python_object_at(launch.plan.loaded_program)
    return loaded
