"""Walks a module from `main`, inlining calls, and applies a rule to each operation."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from jaxlib.mlir import ir as mlir

from minirt.compile import ir
from minirt.compile.stablehlo import arrays, collectives, control, linalg, random, structured
from minirt.compile.stablehlo.attributes import flat_types, plain
from minirt.compile.stablehlo.custom_calls import Handler, custom_call_rule
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule
from minirt.compile.stablehlo.modules import device_grid, parse_module, symbols_of, without_chlo
from minirt.core.collector import collector_paused
from minirt.errors import CompileError

_RULES: dict[str, Rule] = {
    name if "." in name else f"stablehlo.{name}": rule
    for module in (arrays, collectives, control, linalg, random, structured)
    for name, rule in module.RULES.items()
}
_FRAME = re.compile(r'"([^"]+)":([0-9]+):[0-9]')


@collector_paused()
def read_module(
    program: mlir.Module | str | bytes,
    *,
    num_replicas: int | None = None,
    num_partitions: int | None = None,
    custom_calls: Mapping[str, Handler] | None = None,
) -> ir.Function:
    """The IR of one device's program. Tuples are flattened, and a token is an empty bool array.

    The counts default to the module's own. A device's position in the launch is
    `replica * num_partitions + partition`. `custom_calls` has a handler for each further target.
    """
    module = parse_module(program)
    replicas, partitions = device_grid(module)
    top = without_chlo(module, _RULES)
    name = plain(top.attributes["sym_name"]) if "sym_name" in top.attributes else "main"
    reader = _Reader(
        ir.Builder(name),
        symbols_of(top),
        num_replicas or replicas,
        num_partitions or partitions,
        _RULES | {"stablehlo.custom_call": custom_call_rule(custom_calls or {})},
    )
    body = reader.symbols["main"].regions[0]
    types = [leaf for each in body.blocks[0].arguments for leaf in flat_types(each.type)]
    parameters = [reader.builder.parameter(*type) for type in types]
    try:
        return reader.builder.finish(reader.inline(body, *parameters))
    except RecursionError:
        raise CompileError("The program's functions are recursive, or nest too deeply.") from None


@dataclasses.dataclass
class _Reader:
    builder: ir.Builder
    symbols: Mapping[str, mlir.Operation]
    num_replicas: int
    num_partitions: int
    _rules: Mapping[str, Rule]
    _leaves: dict[mlir.Value, Sequence[ir.Value]] = dataclasses.field(default_factory=dict)

    def inline(self, region: mlir.Region, *arguments: ir.Value) -> list[ir.Value]:
        block = region.blocks[0]
        self._bind(block.arguments, arguments)
        *body, terminator = (each.operation for each in block.operations)
        callers = self.builder.location
        for op in body:
            self.builder.location = _users_line(op) or callers
            rule = self._rules.get(op.name)
            if rule is None:
                raise CompileError(_unsupported(op.name))
            results = rule(HloOp(self, self.builder, op, self._operands(op)))
            self._bind(op.results, [results] if isinstance(results, ir.Value) else results)
        self.builder.location = callers
        return self._operands(terminator)

    def _bind(self, values: Iterable[mlir.Value], leaves: Sequence[ir.Value]) -> None:
        remaining = iter(leaves)
        for value in values:
            count = len(flat_types(value.type)) if isinstance(value.type, mlir.TupleType) else 1
            self._leaves[value] = list(itertools.islice(remaining, count))

    def _operands(self, op: mlir.Operation) -> list[ir.Value]:
        return [self._local(leaf) for operand in op.operands for leaf in self._leaves[operand]]

    def _local(self, value: ir.Value) -> ir.Value:
        """A scalar constant is made again where it is used, so that bodies need not capture it."""
        if value.op and value.op.name == "constant" and not value.shape:
            return self.builder.constant(value.op.attrs["value"])
        return value


def _users_line(op: mlir.Operation) -> str | None:
    """The innermost frame of its location that is in no installed library."""
    frames = _FRAME.finditer(str(op.location))
    return next((f"{at[1]}:{at[2]}" for at in frames if "-packages/" not in at[1]), None)


def _unsupported(name: str) -> str:
    if name.startswith("sdy."):
        return (
            f"The operation {name} belongs to a program that is not yet partitioned. Give one "
            "device's program, or run the JAX function itself after minirt.jax.install()."
        )
    return f"The operation {name} is not supported."
