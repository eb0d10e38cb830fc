"""Runs a function's operations in order, for one device.

The interpreter also checks the promises about lengths that compiled code takes on trust, and raises
`InternalError` for a broken one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minirt.compile.ir.accumulation import widened_op
from minirt.compile.ir.elementwise import ELEMENTWISE
from minirt.compile.ir.operations import COLLECTIVES, OPERATIONS, PIECEWISE, VIEWS
from minirt.compile.ir.semantics import collectives, elementwise
from minirt.compile.ir.semantics.instances import Array, Instance
from minirt.compile.ir.values import Function, Groups, Op, Region, Type, Value
from minirt.errors import InternalError, UnimplementedError

Exchange: TypeAlias = Callable[[Op, Groups, Sequence[Array]], Sequence[Sequence[Array]]]
"""Given a collective, its groups and this device's operands: those of each member of this device's
group, in the group's order. The members' shapes may differ."""

Call: TypeAlias = Callable[[Op, Sequence[Array], Sequence[Type], int], Sequence[Array]]
"""Runs a `custom_call`, `call_kernel`, `send` or `recv`, given its operands, the types of its
results and the device's position."""


def interpret(
    function: Function,
    arguments: Sequence[ArrayLike],
    *,
    position: int = 0,
    device_count: int = 1,
    exchange: Exchange = lambda op, groups, operands: [operands],
    call: Call | None = None,
) -> list[Array]:
    """One device's results. They may share memory with the arguments, and may be read-only."""
    device = _Device(position, device_count, exchange, call)
    arrays = [np.asarray(x) for x in arguments]
    with np.errstate(all="ignore"):
        results = device.run(function, arrays)
    device.check_types("The function's parameters", function.parameters, arrays)
    return results


def known_value(x: Value, known: dict[Value, Array], depth: int = 6) -> Array | None:
    """A few elements that follow, in so many steps, from constants and from the `known` values, to
    which it adds. A known scalar may be a vector of cases, for elementwise operations."""
    op, is_small = x.op, all(isinstance(n, int) and n <= 8 for n in x.shape)
    if x in known or op is None or depth < 0 or not is_small:
        return known.get(x)
    if op.name == "constant":
        return op.attrs["value"]
    if op.name not in ELEMENTWISE and op.name not in VIEWS and op.name not in PIECEWISE:
        return None
    found: dict[Value, Array] = {}
    for y in (*op.inputs(), *(n for z in op.operands for n in z.shape if isinstance(n, Value))):
        if (array := known_value(y, known, depth - 1)) is None:
            return None
        found[y] = array
    if op.name in ELEMENTWISE:
        with np.errstate(all="ignore"):
            known[x] = elementwise.evaluate(op, [found[y] for y in op.operands])
    elif all(array.ndim == y.ndim for y, array in found.items()):
        (known[x],) = interpret(Function(list(found), [op], op.results), list(found.values()))
    return known.get(x)


class _Device:
    def __init__(
        self, position: int, device_count: int, exchange: Exchange, call: Call | None
    ) -> None:
        self._position, self._device_count = position, device_count
        self._exchange, self._call = exchange, call
        self._values: dict[Value, Array] = {}

    def _numbers(self, item: Any) -> Any:
        if isinstance(item, Value):
            return int(self._values[item])
        return tuple(map(self._numbers, item)) if type(item) is tuple else item

    def check_types(self, what: str, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        declared = [(x.dtype, self._numbers(x.shape)) for x in values]
        found = [(x.dtype, x.shape) for x in arrays]
        if declared != found:
            raise InternalError(
                f"{what} are declared as {declared}, but are {found} on device {self._position}."
            )

    def run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        values = self._values
        values.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            results = self._run_op(op, [values[x] for x in op.operands])
            self.check_types(f"The results of {op.name}", op.results, results)
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in region.results]

    def _run_op(self, op: Op, operands: list[Array]) -> list[Array]:
        if op.name == "while":
            while self.run(op.regions[0], operands)[0]:
                operands = self.run(op.regions[1], operands)
            return operands
        if op.name == "case":
            index = int(operands[0])
            return self.run(op.regions[index if 0 <= index < len(op.regions) else -1], [])
        written = op
        if wide := widened_op(op):
            op = wide
            operands = [x.astype(y.dtype) for x, y in zip(operands, op.operands, strict=True)]
        attrs = {name: self._numbers(item) for name, item in op.attrs.items()}
        shapes = [self._numbers(x.shape) for x in op.results]
        bodies = [functools.partial(self._apply, region) for region in op.regions]
        given = Instance(op, operands, attrs, shapes, list(bodies), self._position)
        given.require(all(n >= 0 for shape in shapes for n in shape), "no length is negative")
        if op.name in COLLECTIVES:
            groups = collectives.groups_of(op, self._device_count)
            group = next(group for group in groups if self._position in group)
            members = self._exchange(written, groups, operands)
            given.members = dict(zip(group, members, strict=True))
        results = self._results(given)
        arrays = map(np.asarray, results if isinstance(results, list | tuple) else [results])
        if wide:
            return [x.astype(y.dtype) for x, y in zip(arrays, written.results, strict=True)]
        return list(arrays)

    def _results(self, given: Instance) -> Array | Sequence[Array]:
        op, operands = given.op, given.operands
        if rule := OPERATIONS[op.name].interpret:
            return rule(given)
        if op.name == "partition_id":
            return np.array(self._position, np.int64)
        if op.name == "check":
            if not operands[0]:
                raise op.attrs["error"](op.attrs["message"].format(*map(int, operands[1:])))
            return []
        if self._call is None:
            raise UnimplementedError(f"Interpreting {op.name} needs a function as `call`.")
        types = [Type(x.dtype, shape) for x, shape in zip(op.results, given.shapes, strict=True)]
        return self._call(op, operands, types, self._position)

    def _apply(self, body: Region, *operands: ArrayLike) -> list[Array]:
        """A region of scalars, for each element of `operands`."""
        arrays, values = np.broadcast_arrays(*operands), self._values
        shape = arrays[0].shape
        if all(op.name in ELEMENTWISE or op.name == "constant" for op in body.ops):
            values.update(zip(body.parameters, arrays, strict=True))
            for op in body.ops:
                inputs = [values[x] for x in op.operands]
                values[op.result] = (
                    elementwise.evaluate(op, inputs) if inputs else op.attrs["value"]
                )
            return [np.broadcast_to(values[x], shape) for x in body.results]
        results = [np.empty(shape, x.dtype) for x in body.results]
        for index in np.ndindex(*shape):
            scalars = self.run(body, [np.asarray(x[index]) for x in arrays])
            for result, scalar in zip(results, scalars, strict=True):
                result[index] = scalar
        return results
