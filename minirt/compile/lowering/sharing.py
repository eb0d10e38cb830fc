"""Equal stages, as in the layers of a network, share one function: less code to compile."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Stage

_LEAST_COPIES = 3
_NEED_CONSTANTS = frozenset(
    {"divide", "remainder", "power", "shift_left", "shift_right_arithmetic", "shift_right_logical"}
)
"""Of integers, these are much faster with a constant. So is a power of floats."""


class _Shared(NamedTuple):
    function: llvm.Function
    may_fail: bool


def _is_literal(x: ir.Value) -> bool:
    return x.ndim == 0 and x.op is not None and x.op.name == "constant"


def _literal(x: ir.Value) -> bytes | None:
    return x.op.attrs["value"].tobytes() if x.op and _is_literal(x) else None


def _inputs(stage: Stage) -> list[ir.Value]:
    lengths = (n for x in stage.consumed for n in x.shape if isinstance(n, ir.Value))
    return list(dict.fromkeys((*stage.reads, *stage.consumed, *lengths)))


def _can_share(stage: Stage) -> bool:
    op = stage.ops[0]
    if op.attrs.get("target") == "ffi":  # each call has its own state, and its errors have details
        return False
    if stage.kind is Kind.OTHER:
        is_local = ir.OPERATIONS[op.name].form in (ir.Form.ROUTINE, ir.Form.PIECEWISE)
        return is_local and not op.has_effect and all(x.ndim for x in op.results)
    return stage.kind in (Kind.NEST, Kind.TILES)


def _text(stage: Stage, fused: Collection[ir.Value]) -> str:
    """Equal for stages that differ only in their operands, constants included."""
    ops, inputs = stage.all_ops(fused), _inputs(stage)
    text = ir.to_text(ir.Function(inputs, ops, tuple(stage.results)))
    text += repr([len(member.ops) for member in stage.members or [stage]])
    fixed = {
        op.result.dtype
        for op in ops
        if op.name in _NEED_CONSTANTS and (op.name == "power" or ir.kind(op.result.dtype) in "iu")
    }
    return text + repr([_literal(x) for x in inputs if x.dtype in fixed])


class Sharing:
    """`write(emitter, stage)` writes a stage's code, once its array results have their memory."""

    def __init__(
        self,
        emitter: Emitter,
        block: ScheduledRegion,
        fused: Collection[ir.Value],
        write: Callable[[Emitter, Stage], None],
    ) -> None:
        self._emitter, self._write = emitter, write
        alike = collections.defaultdict(list)
        for stage in filter(_can_share, block.walk()):
            alike[len(stage.reads), *(op.name for op in stage.ops)].append(stage)
        equal = collections.defaultdict(list)
        for stage in (
            s for stages in alike.values() if len(stages) >= _LEAST_COPIES for s in stages
        ):
            equal[_text(stage, fused)].append(stage)
        self._copies: dict[Stage, tuple[Stage, list[bool]]] = {}
        """The first equal stage, and for each input whether it is one constant in all of them."""
        for stages in (stages for stages in equal.values() if len(stages) >= _LEAST_COPIES):
            columns = zip(*map(_inputs, stages), strict=True)
            fixed = [
                len(found := set(map(_literal, xs))) == 1 and None not in found for xs in columns
            ]
            self._copies.update(dict.fromkeys(stages, (stages[0], fixed)))
        self._functions: dict[Stage, _Shared] = {}

    def emit(self, stage: Stage) -> None:
        e = self._emitter
        if stage not in self._copies:
            self._write(e, stage)
            return
        first, fixed = self._copies[stage]
        inputs = [x for x, is_fixed in zip(_inputs(stage), fixed, strict=True) if not is_fixed]
        outputs = [
            e.pointers[x] if x.ndim else e.shared_stack(f"result {k}", x.dtype.itemsize)
            for k, x in enumerate(stage.results)
        ]
        given = [e.pointers[x] if x.ndim else e.scalars[x] for x in inputs]
        arguments = [
            e.task,
            e.error_slot,
            *(part for x in given for part in registers.parts(x)),
            *outputs,
        ]
        if first not in self._functions:
            self._functions[first] = self._define(stage, inputs, [x.type for x in arguments])
        function, may_fail = self._functions[first]
        status = e.builder.call(function, arguments)
        if may_fail:
            e.pass_on(status)
        for x, memory in zip(stage.results, outputs, strict=True):
            e.bind(x, memory)

    def _define(self, stage: Stage, inputs: Sequence[ir.Value], kinds: list[llvm.Type]) -> _Shared:
        module = self._emitter.module
        function = llvm.Function(
            module, llvm.FunctionType(I64, kinds), module.get_unique_name("stage")
        )
        e, arguments = Emitter(function), iter(function.args)
        e.task, e.error_slot, e.causes = next(arguments), next(arguments), self._emitter.causes
        e.scalars.update(
            (x, registers.constant(x.op.attrs["value"]))
            for x in _inputs(stage)
            if x.op and _is_literal(x)
        )
        for x in inputs:
            if x.ndim:
                e.pointers[x] = next(arguments)
            else:
                e.scalars[x] = registers.from_parts(
                    next(arguments) for _ in range(1 + (x.dtype.kind == "c"))
                )
        outputs = dict(zip(stage.results, arguments, strict=True))
        e.pointers.update(outputs)
        self._write(e, stage)
        for x, memory in outputs.items():
            if x.ndim == 0:
                e.store(e.scalars[x], memory, 0, x.dtype)
        for slot in e.slots:
            e.release(slot)
        e.builder.ret(I64(0))
        return _Shared(function, e.exits > 0)
