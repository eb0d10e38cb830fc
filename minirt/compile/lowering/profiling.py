"""What lets a profile tell a program's stages apart, and name their lines of the user's code.

Cached code serves every function of the same text, wherever that was written. So a stage is
labelled with the numbers of its operations, and their lines are looked up when the code is loaded.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64, POINTER, VOID
from minirt.compile.passes.schedule import Stage
from minirt.devices.execution.launch_native import Launch, Task
from minirt.devices.execution.operation_totals_native import OperationTotals, Total, end_operation

TOTALS = "minirt_operation_totals"
_MOST_NAMES = 3
_UNKNOWN_LENGTH = 1000
_ROUTINE_FIRST = 2**62


class Label(NamedTuple):
    name: str
    operations: tuple[int, ...]
    """Their places in a walk of the function as it was given, the costliest first."""


@contextlib.contextmanager
def numbered(function: ir.Function) -> Iterator[None]:
    """Meanwhile each operation's location, which the passes carry along, is its number."""
    locations = {op: op.location for op in function.walk()}
    try:
        for number, op in enumerate(locations):
            op.location = str(number)
        yield
    finally:
        for op, location in locations.items():
            op.location = location


def totals_for(labels: Sequence[Label], locations: Sequence[str | None]) -> OperationTotals:
    def lines(label: Label) -> tuple[str, ...]:
        known = (locations[number] for number in label.operations if locations)
        return tuple(dict.fromkeys(filter(None, known)))

    return OperationTotals([(label.name, lines(label)) for label in labels])


def _size(lengths: Iterable[ir.Length]) -> int:
    return math.prod(n if isinstance(n, int) else _UNKNOWN_LENGTH for n in lengths)


def _cost(op: ir.Op) -> float:
    if op.name == "custom_call":
        return _ROUTINE_FIRST
    if op.name in ir.ELEMENTWISE:
        return costs.instructions(op) * _size(op.result.shape)
    return ir.OPERATIONS[op.name].flops(op, _size)


class StageClock:
    """Without a profile, a stage costs one test of a word that is in the cache."""

    def __init__(self, emitter: Emitter, fused: Collection[ir.Value]) -> None:
        self._emitter, self._fused = emitter, fused
        self.labels: list[Label] = []

    def begin(self) -> None:
        self._note(POINTER(None))

    def end(self, stage: Stage) -> None:
        ops = sorted(stage.all_ops(self._fused), key=_cost, reverse=True)
        busy = [op for op in ops if _cost(op)] or stage.ops
        names = dict.fromkeys(op.attrs.get("target", op.name) for op in busy)
        name = ", ".join(list(names)[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        numbers = dict.fromkeys(int(op.location) for op in ops if op.location)
        total = self._emitter.offset(self._emitter.address(TOTALS), Total.SIZE * len(self.labels))
        self.labels.append(Label(name, tuple(numbers)))
        self._note(total)

    def _note(self, total: llvm.Value) -> None:
        e = self._emitter
        recording = e.read(Launch, e.read(Task, e.task, "launch"), "recording", I64)
        with e.builder.if_then(e.builder.icmp_unsigned("!=", recording, I64(0)), likely=False):
            e.call(end_operation.symbol, VOID, [e.task, total])
