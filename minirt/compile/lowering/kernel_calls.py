"""Calls from an array program into a compiled kernel, inside the same launch."""

import hashlib
from collections.abc import Mapping, Sequence

from llvmlite import ir as llvm

from minirt.collectives.groups import ReplicaGroups
from minirt.collectives.groups.resolve import group_key, groups_of
from minirt.compile import ir
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I8, I64, POINTER
from minirt.compile.lowering import kernel_calls_native
from minirt.compile.lowering.runtime_calls import describe
from minirt.compile.program import Program
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_util import Tree, leaves
from minirt.devices.execution.launch_native import Task
from minirt.errors import CompileError, InvalidArgumentError
from minirt.native.strided_native import StridedArray


class KernelCall:
    """What `Builder.call_kernel` takes.

    The kernel's collectives see the launch's own axes, or else `axes`: a row-major grid of its
    devices.
    """

    def __init__(self, program: Program, axes: Mapping[str, int] | None = None) -> None:
        self.program = program
        self.group_keys = tuple(
            key if axes is None else _explicit(key, axes) for key in program.group_keys
        )
        facts = repr((program.name, self.group_keys)).encode()
        self.digest = hashlib.sha256(facts + program.machine_code()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KernelCall) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _explicit(key: str, axes: Mapping[str, int]) -> str:
    return group_key(ReplicaGroups(groups_of(key, axes)), None, False)


def kernels_in(function: ir.Function) -> list[KernelCall]:
    """In the order of the numbers by which compiled code knows them."""
    calls = (op.attrs["kernel"] for op in function.walk() if op.name == "call_kernel")
    return list(dict.fromkeys(calls))


def entry_symbol(number: int) -> str:
    return f"minirt_called_kernel_{number}"


def emit_call(
    emitter: Emitter, op: ir.Op, number: int, first_key: int, slots: Sequence[llvm.Value]
) -> None:
    """Run kernel `number`, whose group keys start at `first_key`. Its results go into `slots`."""
    program: Program = op.attrs["kernel"].program
    signature: Tree = getattr(program, "arguments", ())
    arguments: list[AbstractValue] = list(leaves(signature))
    _check_types(program, "takes", arguments, op.operands)
    _check_types(program, "returns", program.results, op.results)
    builder, views = emitter.builder, []
    for x, argument in zip(op.operands, arguments, strict=True):
        data = emitter.pointer(x)
        if argument.writable and x.ndim:
            source, data = data, emitter.scratch(emitter.nbytes(x))
            emitter.copy(data, source, emitter.nbytes(x))
        views.append(describe(emitter, emitter.stack(I8, StridedArray.SIZE), x, data))
    shapes = [emitter.stack(I64, x.ndim + 1) for x in op.results]
    caller = emitter.stack(I8, kernel_calls_native.Caller.SIZE)
    emitter.write(
        kernel_calls_native.Caller,
        caller,
        take_result=emitter.address(kernel_calls_native.take_result.symbol),
        slots=emitter.words(slots),
        shapes=emitter.words(shapes),
    )
    error_slot = emitter.stack(POINTER, zeroed=True)
    emitter.write(Task, emitter.task, caller=caller, first_group_key=first_key)
    status = emitter.call(
        entry_symbol(number), I64, [emitter.task, emitter.words(views), error_slot]
    )
    emitter.write(Task, emitter.task, caller=0, first_group_key=0)
    with builder.if_then(builder.icmp_signed("!=", status, I64(0)), likely=False):
        discard = emitter.address(entry_symbol(number) + "_discard")
        emitter.fail(number, [builder.load(error_slot, typ=I64), status], discard)
    emitter.stop_if_aborted()
    for index, (x, shape) in enumerate(zip(op.results, shapes, strict=True)):
        for axis, wanted in enumerate(emitter.shape(x)):
            found = emitter.load(shape, axis, ir.INDEX)
            message = (
                f"Result {index} of kernel {program.name} has length {{0}} in dimension {axis} of "
                "a device's block, but out_shapes gives that block {1}. Make the two agree."
            )
            differs = builder.icmp_signed("!=", found, wanted)
            emitter.fail_if(differs, InvalidArgumentError, message, found, wanted)


def _check_types(
    program: Program, verb: str, actual: Sequence[AbstractValue], given: Sequence[ir.Value]
) -> None:
    own, wanted = ([f"{x.ndim}-d {x.dtype}" for x in side] for side in (actual, given))
    if own != wanted:
        raise CompileError(
            f"Kernel {program.name} {verb} ({', '.join(own)}), but it is called for "
            f"({', '.join(wanted)}). Make out_shapes and the kernel agree."
        )
