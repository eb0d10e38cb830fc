"""What a rule of the reader is given."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

from jaxlib.mlir import ir as mlir

from minirt.compile import ir
from minirt.compile.stablehlo.attributes import flat_types, plain


class Context(Protocol):
    """The module that is being read."""

    builder: ir.Builder
    symbols: Mapping[str, mlir.Operation]
    num_replicas: int
    num_partitions: int

    def inline(self, region: mlir.Region, *arguments: ir.Value) -> list[ir.Value]:
        """Add the region's operations to the builder, and return its results."""


@dataclasses.dataclass(slots=True)
class HloOp:
    """A StableHLO operation whose operands have been read. Tuples are flattened."""

    context: Context
    b: ir.Builder
    op: mlir.Operation
    operands: list[ir.Value]

    @property
    def types(self) -> list[ir.Type]:
        return [leaf for result in self.op.results for leaf in flat_types(result.type)]

    @property
    def dtype(self) -> ir.DType:
        return self.types[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return static(self.types[0].shape)

    def __getitem__(self, name: str) -> Any:
        return plain(self.op.attributes[name])

    def get(self, name: str, default: Any = None) -> Any:
        attributes = self.op.attributes
        return plain(attributes[name]) if name in attributes else default

    def body(self, index: int = 0) -> Callable[..., list[ir.Value]]:
        return functools.partial(self.context.inline, self.op.regions[index])

    def call(self, function: str) -> Callable[..., list[ir.Value]]:
        return functools.partial(self.context.inline, self.context.symbols[function].regions[0])

    def promoted(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """`values` in the results' dtypes: a reduction's body may be wider than its operands."""
        return [self.b.convert(x, type.dtype) for x, type in zip(values, self.types, strict=True)]


Rule: TypeAlias = Callable[[HloOp], ir.Value | Sequence[ir.Value]]


def static(shape: ir.Shape) -> tuple[int, ...]:
    """Every length in a StableHLO program is a constant."""
    return cast(tuple[int, ...], shape)
