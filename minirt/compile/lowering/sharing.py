"""Equal steps, as in the layers of a network, share one function: less code to compile."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Step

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


def _inputs(step: Step) -> list[ir.Value]:
    lengths = (n for x in step.consumed for n in x.shape if isinstance(n, ir.Value))
    return list(dict.fromkeys((*step.reads, *step.consumed, *lengths)))


def _can_share(step: Step) -> bool:
    op = step.ops[0]
    if op.attrs.get("target") == "ffi":  # each call has its own state, and its errors have details
        return False
    if step.kind is Kind.OTHER:
        is_local = ir.OPERATIONS[op.name].form in (ir.Form.ROUTINE, ir.Form.PIECEWISE)
        return is_local and not op.has_effect and all(x.ndim for x in op.results)
    return step.kind in (Kind.NEST, Kind.TILES)


def _text(step: Step, fused: Collection[ir.Value]) -> str:
    """Equal for steps that differ only in their operands, constants included."""
    ops, inputs = step.all_ops(fused), _inputs(step)
    text = ir.to_text(ir.Function(inputs, ops, tuple(step.results)))
    text += repr([len(member.ops) for member in step.members or [step]])
    fixed = {
        op.result.dtype
        for op in ops
        if op.name in _NEED_CONSTANTS and (op.name == "power" or ir.kind(op.result.dtype) in "iu")
    }
    return text + repr([_literal(x) for x in inputs if x.dtype in fixed])


class Sharing:
    """`write(emitter, step)` writes a step's code, once its array results have their memory."""

    def __init__(
        self,
        emitter: Emitter,
        block: ScheduledRegion,
        fused: Collection[ir.Value],
        write: Callable[[Emitter, Step], None],
    ) -> None:
        self._emitter, self._write = emitter, write
        alike = collections.defaultdict(list)
        for step in filter(_can_share, block.walk()):
            alike[len(step.reads), *(op.name for op in step.ops)].append(step)
        equal = collections.defaultdict(list)
        for step in (s for steps in alike.values() if len(steps) >= _LEAST_COPIES for s in steps):
            equal[_text(step, fused)].append(step)
        self._copies: dict[Step, tuple[Step, list[bool]]] = {}
        """The first equal step, and for each input whether it is one constant in all of them."""
        for steps in (steps for steps in equal.values() if len(steps) >= _LEAST_COPIES):
            columns = zip(*map(_inputs, steps), strict=True)
            fixed = [
                len(found := set(map(_literal, xs))) == 1 and None not in found for xs in columns
            ]
            self._copies.update(dict.fromkeys(steps, (steps[0], fixed)))
        self._functions: dict[Step, _Shared] = {}

    def emit(self, step: Step) -> None:
        e = self._emitter
        if step not in self._copies:
            self._write(e, step)
            return
        first, fixed = self._copies[step]
        inputs = [x for x, is_fixed in zip(_inputs(step), fixed, strict=True) if not is_fixed]
        outputs = [
            e.pointers[x] if x.ndim else e.shared_stack(f"result {k}", x.dtype.itemsize)
            for k, x in enumerate(step.results)
        ]
        given = [e.pointers[x] if x.ndim else e.scalars[x] for x in inputs]
        arguments = [
            e.task,
            e.error_slot,
            *(part for x in given for part in registers.parts(x)),
            *outputs,
        ]
        if first not in self._functions:
            self._functions[first] = self._define(step, inputs, [x.type for x in arguments])
        function, may_fail = self._functions[first]
        status = e.builder.call(function, arguments)
        if may_fail:
            e.pass_on(status)
        for x, memory in zip(step.results, outputs, strict=True):
            e.bind(x, memory)

    def _define(self, step: Step, inputs: Sequence[ir.Value], kinds: list[llvm.Type]) -> _Shared:
        module = self._emitter.module
        function = llvm.Function(
            module, llvm.FunctionType(I64, kinds), module.get_unique_name("step")
        )
        e, arguments = Emitter(function), iter(function.args)
        e.task, e.error_slot, e.causes = next(arguments), next(arguments), self._emitter.causes
        e.scalars.update(
            (x, registers.constant(x.op.attrs["value"]))
            for x in _inputs(step)
            if x.op and _is_literal(x)
        )
        for x in inputs:
            if x.ndim:
                e.pointers[x] = next(arguments)
            else:
                e.scalars[x] = registers.from_parts(
                    next(arguments) for _ in range(1 + (x.dtype.kind == "c"))
                )
        outputs = dict(zip(step.results, arguments, strict=True))
        e.pointers.update(outputs)
        self._write(e, step)
        for x, memory in outputs.items():
            if x.ndim == 0:
                e.store(e.scalars[x], memory, 0, x.dtype)
        for slot in e.slots:
            e.release(slot)
        e.builder.ret(I64(0))
        return _Shared(function, e.exits > 0)
