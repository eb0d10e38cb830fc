"""Rebuilding a function through a rule. The builder shares equal operations on the way."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from minirt.compile import ir
from minirt.compile.ir.scopes import as_length

Rule: TypeAlias = Callable[[ir.Builder, ir.Op], Sequence[ir.Value] | None]
"""Builds what replaces an operation, whose inputs are already rebuilt. None keeps it."""

_PLAIN = frozenset({int})


def rewrite(function: ir.Function, rule: Rule) -> ir.Function:
    builder = ir.Builder(function.name)
    parameters = {old: builder.parameter(old.dtype) for old in function.parameters}
    # A parameter's lengths are computed by the function itself, so they are known only later.
    rewriter = _Rewriter(builder, rule, parameters, set(parameters))
    return builder.finish(rewriter.run(function))


def inline(
    builder: ir.Builder, region: ir.Region, arguments: Sequence[ir.Value], rule: Rule
) -> list[ir.Value]:
    """Build the operations of a region again, where the builder is. It is one of its own."""
    new = {x: x for x in region.captures()} | dict(zip(region.parameters, arguments, strict=True))
    return _Rewriter(builder, rule, new, set()).run(region)


class _Rewriter:
    def __init__(
        self,
        builder: ir.Builder,
        rule: Rule,
        new: dict[ir.Value, ir.Value],
        unshaped: set[ir.Value],
    ) -> None:
        self._builder, self._rule, self._new, self._unshaped = builder, rule, new, unshaped

    def run(self, region: ir.Region) -> list[ir.Value]:
        self._shape(region.parameters)
        results = self._ops(region)
        self._shape(region.parameters)
        return results

    def _shape(self, parameters: Sequence[ir.Value]) -> None:
        for parameter in parameters:
            self._value(parameter)

    def _value(self, old: ir.Value) -> ir.Value:
        new = self._new[old]
        if old in self._unshaped and all(isinstance(n, int) or n in self._new for n in old.shape):
            self._unshaped.remove(old)
            new.shape = self._attribute(old.shape)
        return new

    def _attribute(self, item: Any) -> Any:
        if isinstance(item, ir.Value):
            return as_length(self._new[item])
        if type(item) is not tuple or _PLAIN.issuperset(map(type, item)):
            return item
        return tuple(map(self._attribute, item))

    def _type(self, old: ir.Value) -> ir.Type:
        return ir.Type(old.dtype, self._attribute(old.shape))

    def _ops(self, region: ir.Region) -> list[ir.Value]:
        for op in region.ops:
            self._new.update(zip(op.results, self._op(op), strict=True))
        return [self._value(result) for result in region.results]

    def _region(self, region: ir.Region, isolated: bool) -> ir.Region:
        def body(*parameters: ir.Value) -> list[ir.Value]:
            self._new.update(zip(region.parameters, parameters, strict=True))
            return self._ops(region)

        return self._builder.region(map(self._type, region.parameters), body, isolated=isolated)

    def _op(self, old: ir.Op) -> Sequence[ir.Value]:
        operands = tuple(
            map(self._value if self._unshaped else self._new.__getitem__, old.operands)
        )
        op = ir.Op(old.name, operands, old.attrs, (), (), old.has_effect, old.location)
        if old.attrs:
            op.attrs = {
                name: item if name in ("groups", "pairs") else self._attribute(item)
                for name, item in old.attrs.items()
            }
        if old.regions:
            op.regions = tuple(self._region(r, old.name not in ir.CONTROL) for r in old.regions)
        op.results = tuple([ir.Value(x.dtype, self._attribute(x.shape), op) for x in old.results])
        self._builder.location = old.location
        replacement = self._rule(self._builder, op)
        if replacement is None:
            return self._builder.append(op)
        return [self._as_precise(x, y.shape) for x, y in zip(replacement, op.results, strict=True)]

    def _as_precise(self, x: ir.Value, shape: ir.Shape) -> ir.Value:
        """A constant length must stay one: a broadcast stretches only a constant 1."""
        pairs = zip(x.shape, shape, strict=True)
        if any(isinstance(wanted, int) and not isinstance(n, int) for n, wanted in pairs):
            return self._builder.broadcast_in_dim(x, shape, range(x.ndim))
        return x
