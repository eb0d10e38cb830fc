"""The two ways to call a compiled function: as a launch's entry, or from other compiled code."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.emitter import ABORTED, Cause, Emitter
from minirt.compile.llvm.registers import I64, POINTER, VOID
from minirt.compile.lowering.kernel_calls import KernelCall
from minirt.compile.lowering.kernel_calls_native import give_result
from minirt.compile.lowering.profiling import Label, StageClock
from minirt.compile.lowering.runtime_calls import new_view
from minirt.compile.lowering.stages import Lowering
from minirt.compile.passes import ScheduledFunction
from minirt.devices.execution import slots_native
from minirt.devices.execution.arguments_native import keep_result
from minirt.native.strided_native import StridedArray


class Interface(NamedTuple):
    """What the runtime must know of a function, and what the numbers in its code stand for."""

    group_keys: tuple[str, ...]
    causes: tuple[Cause, ...]
    has_while_loop: bool = False
    labels: tuple[Label, ...] = ()


def _item(emitter: Emitter, pointers: llvm.Value, index: int) -> llvm.Value:
    return emitter.builder.load(emitter.at(pointers, index, ir.INDEX), typ=POINTER)


def add_launch_entry(
    module: llvm.Module, symbol: str, plan: ScheduledFunction, kernels: Sequence[KernelCall] = ()
) -> Interface:
    """Define `status = entry(task, arguments, error_slot)`."""
    function = llvm.Function(module, llvm.FunctionType(I64, [POINTER] * 3), symbol)
    task, arguments, error_slot = function.args
    emitter = Emitter(function)
    emitter.task, emitter.error_slot = task, error_slot
    clock = StageClock(emitter, plan.fusion.fused)
    clock.begin()
    lowering = Lowering(emitter, plan, kernels, clock)
    for index, x in enumerate(plan.function.parameters):
        view = lowering.views[x] = _item(emitter, arguments, index)
        if x in plan.buffers.slots:
            slot = lowering.variable(plan.buffers.slots[x])
            data = emitter.call(slots_native.adopt.symbol, POINTER, [task, slot, view])
            emitter.abort_if(emitter.builder.icmp_unsigned("==", data, POINTER(None)))
        else:
            data = emitter.read(StridedArray, view, "data")
        emitter.bind(x, data)
    lowering.block(plan.block)
    slots = {move.value: move.slot for move in plan.buffers.moves[plan.block]}
    for index, x in enumerate(plan.function.results):
        call = [task, I64(index), new_view(emitter, x, emitter.pointer(x))]
        slot = slots.pop(x, None)
        if slot is None or slot.is_on_stack:
            emitter.call(keep_result.symbol, VOID, call)
        else:
            emitter.call(slots_native.return_slot.symbol, VOID, [*call, lowering.variable(slot)])
    emitter.builder.ret(I64(0))
    if any(each.blocks for each in module.functions if each is not function):
        emitter.spare_optimization(function)  # The work is elsewhere.
    has_while_loop = any(stage.ops[0].name == "while" for stage in plan.block.walk())
    return Interface(
        tuple(lowering.runtime_calls.group_keys),
        tuple(emitter.causes),
        has_while_loop,
        tuple(clock.labels),
    )


def add_helper_entry(module: llvm.Module, symbol: str, plan: ScheduledFunction) -> Interface:
    """Define `status = helper(arguments, results)`, for two arrays of `StridedArray`s.

    Arguments are dense. A result's view brings room for a scalar, or for a new array's dimensions.
    """
    function = llvm.Function(module, llvm.FunctionType(I64, [POINTER] * 2), symbol)
    arguments, results = function.args
    emitter = Emitter(function)
    emitter.task = emitter.call(slots_native.running_task.symbol, POINTER, [])
    with emitter.builder.if_then(emitter.builder.icmp_unsigned("==", emitter.task, POINTER(None))):
        emitter.builder.ret(I64(ABORTED))
    emitter.error_slot = emitter.stack(POINTER)
    lowering = Lowering(emitter, plan, ())
    for index, x in enumerate(plan.function.parameters):
        view = lowering.views[x] = emitter.offset(arguments, StridedArray.SIZE * index)
        emitter.bind(x, emitter.read(StridedArray, view, "data"))
    lowering.block(plan.block)
    slots = {move.value: move.slot for move in plan.buffers.moves[plan.block]}
    for index, x in enumerate(plan.function.results):
        slot = slots.pop(x, None)
        own = emitter.new_slot() if slot is None or slot.is_on_stack else lowering.variable(slot)
        views = (
            emitter.offset(results, StridedArray.SIZE * index),
            new_view(emitter, x, emitter.pointer(x)),
        )
        is_given = emitter.call(give_result.symbol, I64, [emitter.task, *views, own])
        emitter.abort_if(emitter.builder.icmp_unsigned("==", is_given, I64(0)))
    for slot in emitter.slots:
        emitter.release(slot)
    emitter.builder.ret(I64(0))
    return Interface((), tuple(emitter.causes))
