"""Writes the LLVM code of a planned function, stage by stage."""

from collections.abc import Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library import registry
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I8, I64
from minirt.compile.loops import nests, scatters, tiles
from minirt.compile.loops.lanes import Point
from minirt.compile.lowering import kernel_calls, pieces
from minirt.compile.lowering.profiling import StageClock
from minirt.compile.lowering.runtime_calls import RuntimeCalls
from minirt.compile.lowering.sharing import Sharing
from minirt.compile.passes import ScheduledFunction
from minirt.compile.passes.buffers import Move, Slot
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Stage
from minirt.devices.execution import slots_native
from minirt.devices.execution.launch_native import Task
from minirt.devices.memory.allocator_native import Allocation
from minirt.errors import CompileError
from minirt.native.strided_native import StridedArray


def buffer_symbol(number: int) -> str:
    return f"minirt_buffer_{number}"


class Lowering:
    """`entry_points.py` binds the parameters before `block` runs, and takes the results after."""

    def __init__(
        self,
        emitter: Emitter,
        plan: ScheduledFunction,
        kernels: Sequence[kernel_calls.KernelCall],
        clock: StageClock | None = None,
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._buffers, self._fusion = plan.buffers, plan.fusion
        self._variables = {
            slot: emitter.stack(I8, slot.size[0]) if slot.is_on_stack else emitter.new_slot()
            for slot in plan.buffers.all_slots
        }
        self._loops = 0
        self._sharing = Sharing(emitter, plan.block, plan.fusion.fused, self._write)
        self._kernels, self._clock = kernels, clock
        self.runtime_calls = RuntimeCalls(
            emitter, [key for each in kernels for key in each.group_keys]
        )
        self.views: dict[ir.Value, llvm.Value] = {}
        """Each parameter's `StridedArray`."""

    def variable(self, slot: Slot) -> llvm.Value:
        """A slot's `slots_native.Slot`, or its very memory if that is on the stack."""
        return self._variables[slot]

    def _reserve(self, slot: Slot, x: ir.Value) -> llvm.Value:
        variable = self.variable(slot)
        return (
            variable
            if slot.is_on_stack
            else self._emitter.reserve(variable, self._emitter.nbytes(x))
        )

    def _data_of(self, variable: llvm.Value) -> llvm.Value:
        owner = self._emitter.read(slots_native.Slot, variable, "owner")
        return self._emitter.read(Allocation, owner, "data")

    def _bind_to_slots(self, values: Sequence[ir.Value], slots: Sequence[Slot]) -> None:
        """After a swap, only the slot knows where its memory is."""
        for x, slot in zip((x for x in values if x.ndim), slots, strict=True):
            self._emitter.pointers[x] = self._data_of(self.variable(slot))

    def _move(self, move: Move) -> llvm.Value:
        source = self._emitter.pointers[move.value]
        if not move.is_copy:
            return source
        target = self._reserve(move.slot, move.value)
        parallel.copy(self._emitter, target, source, self._emitter.nbytes(move.value))
        return target

    def block(self, block: ScheduledRegion) -> None:
        last = block.stages[-1] if block.stages else None
        pieces.write_block(
            self._emitter,
            block,
            lambda stages: self._stages(stages, last),
            is_repeated=self._loops > 0,
        )

    def _stages(self, stages: Sequence[Stage], last: Stage | None) -> None:
        emitter = self._emitter
        for stage in stages:
            op, scratch_count = stage.ops[0], len(emitter.scratch_slots)
            if stage.kind is Kind.SCALAR:
                self._scalar(op)
            elif stage.kind is Kind.ALIAS:
                emitter.pointers[op.result] = self._alias(op)
            elif stage.blocks:
                self._while(stage) if op.name == "while" else self._case(stage)
            elif op.name == "call_kernel":
                self._call_kernel(op)
            else:
                self._with_memory(stage)
            # In a loop, scratch memory is kept for the next pass.
            for variable in () if self._loops else emitter.scratch_slots[scratch_count:]:
                emitter.release(variable)
            for slot in self._buffers.releases[stage] if stage is not last else ():
                emitter.release(self.variable(slot))
            if self._clock and stage.kind not in (Kind.SCALAR, Kind.ALIAS):
                self._clock.end(stage)

    def _scalar(self, op: ir.Op) -> None:
        emitter = self._emitter
        if op.name == "constant":
            emitter.scalars[op.result] = registers.constant(op.attrs["value"])
        elif op.name == "dimension":
            shape = emitter.read(StridedArray, self.views[op.operands[0]], "shape")
            emitter.scalars[op.result] = emitter.load(shape, op.attrs["axis"], ir.INDEX)
        elif op.name == "partition_id":
            emitter.scalars[op.result] = emitter.read(Task, emitter.task, "position", I64)
        else:
            nests.emit_scalar(emitter, op, self._fusion.fused)

    def _alias(self, op: ir.Op) -> llvm.Value:
        emitter = self._emitter
        if op.name == "constant":
            return emitter.data(op.attrs["value"].tobytes())
        if op.name == "buffer":
            return emitter.address(buffer_symbol(op.attrs["number"]))
        (x,) = op.operands
        if op.name != "slice":
            return emitter.pointers[x]
        first = Point.outside_loops(emitter).offset(x, op.attrs["starts"])
        return emitter.at(emitter.pointers[x], first, x.dtype)

    def _with_memory(self, stage: Stage) -> None:
        """Give the results memory, and compute them."""
        emitter, buffers = self._emitter, self._buffers
        moved = iter(buffers.moves.get(stage, ()))
        spilled = []
        for index, x in enumerate(stage.results):
            if x in buffers.overwrites:
                emitter.pointers[x] = emitter.pointers[buffers.overwrites[x]]
            elif x.ndim:
                memory = (
                    self._move(next(moved))
                    if stage.consumed
                    else self._reserve(buffers.slots[x], x)
                )
                emitter.pointers[x] = memory
            elif stage.kind is Kind.OTHER:
                spilled.append(x)
                emitter.pointers[x] = emitter.stack(I8, x.dtype.itemsize)
                if stage.consumed:
                    emitter.store(
                        emitter.scalars[stage.consumed[index]], emitter.pointers[x], 0, x.dtype
                    )
        if stage.ops[0].name != "empty":
            self._sharing.emit(stage)
        for x in spilled:
            emitter.scalars[x] = emitter.load(emitter.pointers.pop(x), 0, x.dtype)

    def _write(self, emitter: Emitter, stage: Stage) -> None:
        op, fused = stage.ops[0], self._fusion.fused
        if stage.kind is Kind.NEST:
            nests.emit_nest(emitter, nests.plan_nest(stage, fused))
        elif stage.kind is Kind.TILES:
            tiles.emit_tiles(emitter, stage, fused, registry.EMITTERS["custom_call"])
        elif op.name == "update_slice":
            nests.emit_nest(emitter, nests.plan_update(op, fused))
        elif op.name == "scatter":
            scatters.emit_scatter(emitter, op, fused)
        elif op.name == "reinterpret":
            target, source = emitter.pointer(op.result), emitter.pointer(op.operands[0])
            emitter.copy(target, source, emitter.nbytes(op.result))
        elif op.name == "check":
            ok, *details = (emitter.scalars[x] for x in op.operands)
            emitter.fail_if(
                self._builder.not_(ok), op.attrs["error"], op.attrs["message"], *details
            )
        elif op.name in (*ir.COLLECTIVES, "send", "recv"):
            self.runtime_calls.emit(op)
        elif op.name in registry.EMITTERS:
            registry.EMITTERS[op.name](emitter, op)
        else:
            raise CompileError(f"The array compiler has no code for the operation {op.name}.")

    def _call_kernel(self, op: ir.Op) -> None:
        emitter, number = self._emitter, self._kernels.index(op.attrs["kernel"])
        first_key = sum(len(kernel.group_keys) for kernel in self._kernels[:number])
        variables = [
            self.variable(self._buffers.slots[x]) if x.ndim else emitter.new_slot()
            for x in op.results
        ]
        kernel_calls.emit_call(emitter, op, number, first_key, variables)
        for x, variable in zip(op.results, variables, strict=True):
            emitter.bind(x, self._data_of(variable))

    def _leave(self, block: ScheduledRegion, variables: Sequence[Variable]) -> None:
        """Put the block's results into the variables and slots that outlast it."""
        emitter = self._emitter
        self.block(block)
        scalars = (emitter.scalars[x] for x in block.region.results if x.ndim == 0)
        for variable, scalar in zip(variables, scalars, strict=True):
            variable.set(scalar)
        for move in self._buffers.moves[block]:
            self._move(move)
        for pair in self._buffers.swaps[block]:
            slots = [self.variable(slot) for slot in pair]
            owners = [emitter.read(slots_native.Slot, slot, "owner") for slot in slots]
            for slot, owner in zip(slots, reversed(owners), strict=True):
                emitter.write(slots_native.Slot, slot, owner=owner)

    def _bind(
        self, stage: Stage, values: Sequence[ir.Value], variables: Sequence[Variable]
    ) -> None:
        for x, variable in zip((x for x in values if x.ndim == 0), variables, strict=True):
            self._emitter.scalars[x] = variable.get()
        self._bind_to_slots(values, [self._buffers.slots[x] for x in stage.results if x.ndim])

    def _while(self, stage: Stage) -> None:
        emitter, (condition, body) = self._emitter, stage.blocks
        for move in self._buffers.moves.get(stage, ()):
            self._move(move)
        variables = [Variable(emitter, emitter.scalars[x]) for x in stage.consumed if x.ndim == 0]
        self._loops += 1
        with emitter.repeat() as go_on_if:
            self._bind(stage, condition.region.parameters, variables)
            self.block(condition)
            go_on_if(emitter.scalars[condition.region.results[0]])
            emitter.stop_if_aborted()
            self._bind(stage, body.region.parameters, variables)
            self._leave(body, variables)
        self._loops -= 1
        self._bind(stage, stage.results, variables)

    def _case(self, stage: Stage) -> None:
        emitter, builder, (index,) = self._emitter, self._builder, stage.ops[0].operands
        variables = [
            Variable(emitter, registers.zero(x.dtype)) for x in stage.results if x.ndim == 0
        ]
        starts, done = [emitter.block() for _ in stage.blocks], emitter.block()
        chosen = emitter.elementwise("convert", index.dtype, emitter.scalars[index], to=ir.INDEX)
        switch = builder.switch(chosen, starts[-1])
        for number, (start, branch) in enumerate(zip(starts, stage.blocks, strict=True)):
            switch.add_case(number, start)
            builder.position_at_end(start)
            self._leave(branch, variables)
            builder.branch(done)
        builder.position_at_end(done)
        self._bind(stage, stage.results, variables)
