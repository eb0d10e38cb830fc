"""The table of operations: all that the verifier, the interpreter and the passes know of each."""

import dataclasses
import enum
from collections.abc import Callable

from minirt.compile.ir import checks, costs, index_maps
from minirt.compile.ir.elementwise import ELEMENTWISE
from minirt.compile.ir.index_maps import Index
from minirt.compile.ir.semantics import collectives, elementwise, movement, structured
from minirt.compile.ir.semantics.instances import Rule
from minirt.compile.ir.values import Op


class Form(enum.Enum):
    SOURCE = "reads no elements, and takes no time"
    ELEMENTWISE = "computes each element from the operands' elements at the same index"
    VIEW = "gives each element from its index, or from one place in its operand"
    PIECEWISE = "takes each element from one of its operands, chosen by the index"
    INDIRECT = "takes each element from the place that an element of another array gives"
    ROUTINE = "has loops of its own"
    CONTROL = "runs regions of whole arrays"
    COLLECTIVE = "meets other devices"


@dataclasses.dataclass(frozen=True)
class Operation:
    form: Form
    verify: Callable[[Op], None] = checks.unconstrained
    interpret: Rule | None = None
    """None if only the interpreter itself, or its caller, has what that takes, or if only JAX's
    programs have the operation. Those are never interpreted."""
    index_map: Callable[[Op, Index], Index] | None = None
    flops: costs.Cost = costs.nothing
    nbytes: costs.Cost = costs.all_bytes
    """What it reads and writes, if it is not fused."""
    has_effect: bool = False
    consumes: bool = False
    """Whether each result starts as the operand with its number, and so can take its memory."""


def _view(
    verify: Callable[[Op], None], interpret: Rule, index_map: Callable[[Op, Index], Index]
) -> Operation:
    return Operation(Form.VIEW, verify, interpret, index_map, nbytes=costs.selected_bytes)


def _routine(verify: Callable[[Op], None], interpret: Rule | None, flops: costs.Cost) -> Operation:
    return Operation(Form.ROUTINE, verify, interpret, flops=flops)


def _collective(verify: Callable[[Op], None], interpret: Rule) -> Operation:
    return Operation(Form.COLLECTIVE, verify, interpret, flops=costs.fold)


OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(
        ELEMENTWISE,
        Operation(
            Form.ELEMENTWISE, checks.elementwise, elementwise.apply, flops=costs.one_per_result
        ),
    ),
    "constant": Operation(Form.SOURCE, interpret=movement.constant),
    "buffer": Operation(Form.SOURCE),  # a large constant, while its program is compiled
    "dimension": Operation(Form.SOURCE, interpret=movement.dimension),
    "partition_id": Operation(Form.SOURCE),
    "iota": Operation(Form.VIEW, checks.iota, movement.iota),
    "broadcast_in_dim": _view(checks.broadcast, movement.broadcast_in_dim, index_maps.broadcast),
    "reshape": _view(checks.reshape, movement.reshape, index_maps.reshaped),
    "transpose": _view(checks.transpose, movement.transpose, index_maps.transposed),
    "reverse": _view(checks.reverse, movement.reverse, index_maps.flipped),
    "windows": _view(checks.windows, movement.windows, index_maps.windowed),
    "slice": _view(checks.window, movement.take_slice, index_maps.sliced),
    "pad": Operation(Form.PIECEWISE, checks.pad, movement.pad),
    "concatenate": Operation(Form.PIECEWISE, checks.concatenate, movement.concatenate),
    "update_slice": Operation(
        Form.PIECEWISE, checks.window, movement.update_slice, nbytes=costs.updated_bytes
    ),
    "gather": Operation(
        Form.INDIRECT, checks.gather, structured.gather, nbytes=costs.selected_bytes
    ),
    "scatter": Operation(
        Form.ROUTINE,
        checks.combining,
        structured.scatter,
        flops=costs.scatter,
        nbytes=costs.updated_bytes,
        consumes=True,
    ),
    "sort": Operation(Form.ROUTINE, checks.sort, structured.sort, flops=costs.sort, consumes=True),
    "empty": _routine(checks.unconstrained, movement.empty, costs.nothing),  # of any contents
    "reinterpret": _routine(checks.unconstrained, movement.reinterpret, costs.nothing),
    "reduce": _routine(checks.combining, structured.reduce, costs.fold),
    "cumulative": _routine(checks.combining, structured.cumulative, costs.fold),
    "select_and_scatter": _routine(checks.combining, None, costs.window),
    "dot_general": _routine(checks.dot, structured.dot_general, costs.product),
    "convolution": _routine(checks.convolution, None, costs.convolution),
    "fft": _routine(checks.unconstrained, structured.fft, costs.fft),
    "ufunc": _routine(checks.unconstrained, structured.ufunc, costs.routine),
    "custom_call": _routine(checks.unconstrained, None, costs.routine),
    "custom_update": Operation(Form.ROUTINE, flops=costs.routine, consumes=True),  # in place
    "check": Operation(Form.ROUTINE, checks.check, has_effect=True),
    **dict.fromkeys(("call_kernel", "send", "recv"), Operation(Form.ROUTINE, has_effect=True)),
    "while": Operation(Form.CONTROL, checks.loop, nbytes=costs.nothing, consumes=True),
    "case": Operation(Form.CONTROL, checks.case, nbytes=costs.nothing),
    "all_reduce": _collective(checks.collective, collectives.all_reduce),
    "all_gather": _collective(checks.collective, collectives.all_gather),
    "reduce_scatter": _collective(checks.collective, collectives.reduce_scatter),
    "all_to_all": _collective(checks.collective, collectives.all_to_all),
    "ragged_all_to_all": _collective(checks.collective, collectives.ragged_all_to_all),
    "exchange": _collective(checks.collective, collectives.exchange),
    "collective_permute": _collective(checks.permute, collectives.permute),
    "collective_broadcast": _collective(checks.collective, collectives.broadcast),
}


def _named(form: Form) -> frozenset[str]:
    return frozenset(name for name, operation in OPERATIONS.items() if operation.form is form)


VIEWS, PIECEWISE = _named(Form.VIEW), _named(Form.PIECEWISE)
CONTROL, COLLECTIVES = _named(Form.CONTROL), _named(Form.COLLECTIVE)
