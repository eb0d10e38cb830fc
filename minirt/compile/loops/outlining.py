"""Equal loop nests, as in the layers of a network, share one function: less code to compile."""

import collections
from collections.abc import Collection, Iterator

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I8, POINTER, VOID
from minirt.compile.loops.nests import emit_nest
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Step

_LEAST_COPIES = 3


def _nests(block: ScheduledRegion) -> Iterator[Step]:
    for step in block.steps:
        if step.kind is Kind.NEST:
            yield step
        for inner in step.blocks:
            yield from _nests(inner)


def _is_literal(x: ir.Value) -> bool:
    return x.ndim == 0 and x.op is not None and x.op.name == "constant"


def _as_function(step: Step, fused: Collection[ir.Value]) -> ir.Function:
    """The nest by itself, for comparing. Its operations are in no particular order."""
    ops = dict.fromkeys(step.ops)
    pending = list(ops)
    while pending:
        for x in pending.pop().inputs():
            if x.op is not None and x.op not in ops and (x in fused or _is_literal(x)):
                ops[x.op] = None
                pending.append(x.op)
    parameters = [x for x in step.reads if not _is_literal(x)]
    return ir.Function(parameters, list(ops), tuple(step.results))


class Outliner:
    def __init__(
        self, emitter: Emitter, block: ScheduledRegion, fused: Collection[ir.Value]
    ) -> None:
        self._emitter, self._fused = emitter, fused
        self._texts = {step: ir.to_text(_as_function(step, fused)) for step in _nests(block)}
        self._counts = collections.Counter(self._texts.values())
        self._functions: dict[str, llvm.Function] = {}

    def emit(self, step: Step) -> None:
        """The nest, whose array results have their memory, or a call of it."""
        emitter, text = self._emitter, self._texts[step]
        if self._counts[text] < _LEAST_COPIES:
            emit_nest(emitter, step, self._fused)
            return
        inputs = [x for x in step.reads if not _is_literal(x)]
        if text not in self._functions:
            self._functions[text] = self._define(step, inputs)
        outputs = [
            emitter.pointers[x] if x.ndim else emitter.stack(I8, x.dtype.itemsize)
            for x in step.results
        ]
        emitter.builder.call(self._functions[text], [*map(emitter.pointer, inputs), *outputs])
        for x, memory in zip(step.results, outputs, strict=True):
            emitter.bind(x, memory)

    def _define(self, step: Step, inputs: list[ir.Value]) -> llvm.Function:
        module = self._emitter.module
        kind = llvm.FunctionType(VOID, [POINTER] * (len(inputs) + len(step.results)))
        function = llvm.Function(module, kind, module.get_unique_name("nest"))
        inner = Emitter(function)
        inner.scalars.update((x, self._emitter.scalars[x]) for x in step.reads if _is_literal(x))
        for x, memory in zip(inputs, function.args, strict=False):
            inner.bind(x, memory)
        outputs = dict(zip(step.results, function.args[len(inputs) :], strict=True))
        inner.pointers.update(outputs)
        emit_nest(inner, step, self._fused)
        for x, memory in outputs.items():
            if x.ndim == 0:
                inner.store(inner.scalars[x], memory, 0, x.dtype)
        inner.builder.ret_void()
        return function
