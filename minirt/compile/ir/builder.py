"""The builder: control flow, calls and collectives, on top of the array operations."""

from collections.abc import Iterable, Mapping, Sequence

from minirt.compile.ir.array_builder import common_shape
from minirt.compile.ir.dtypes import INDEX
from minirt.compile.ir.scopes import Body, as_length, as_shape
from minirt.compile.ir.structured_builder import Combiner, StructuredBuilder
from minirt.compile.ir.values import Callee, Groups, Length, Shape, Type, Value

GroupsLike = Iterable[Iterable[int]]


def _groups(groups: GroupsLike) -> Groups:
    return tuple(tuple(map(int, group)) for group in groups)


def _with_length(shape: Shape, axis: int, n: Length) -> Shape:
    return (*shape[:axis], as_length(n), *shape[axis + 1 :])


class Builder(StructuredBuilder):
    """Builds a `Function`, and infers each result's type. `verify` checks what was built.

    Axes are never negative. Lengths that must agree are checked if both are constants; otherwise
    their agreement is the caller's promise.
    """

    def while_loop(self, condition: Body, body: Body, inits: Sequence[Value]) -> tuple[Value, ...]:
        """The operation `while`. The state keeps the types of `inits`."""
        types = [x.type for x in inits]
        regions = [self.region(types, condition), self.region(types, body)]
        return self.emit("while", inits, types, None, regions)

    def case(self, index: Value, branches: Sequence[Body]) -> tuple[Value, ...]:
        """Run `branches[index]()`, or the last if there is none. A bool counts as 0 or 1.

        The results' lengths must not be computed from anything that a branch defines.
        """
        regions = [self.region([], branch) for branch in branches]
        types = [
            Type(alike[0].dtype, common_shape(x.shape for x in alike))
            for alike in zip(*(region.results for region in regions), strict=True)
        ]
        return self.emit("case", [index], types, None, regions)

    def ufunc(
        self, name: str, operands: Sequence[Value], types: Sequence[Type]
    ) -> tuple[Value, ...]:
        """The loop for exactly these dtypes of the ufunc with this dotted name, such as
        "numpy.arctanh". It may be a generalised one. Nothing is broadcast."""
        return self.emit("ufunc", operands, types, {"name": name})

    def custom_call(
        self,
        target: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        config: Mapping[str, object] | None = None,
        *,
        effect: bool = False,
    ) -> tuple[Value, ...]:
        """A routine of the code generator's library. `config` holds numbers, text, arrays and
        tuples, or objects with a `digest` like a `Callee`'s.

        A routine with one result may promise `row_axes`, a count for each operand: it can then be
        run on a part of the result, and of each operand, along that many of their first axes."""
        attrs = {"target": target, "config": dict(config or {}), "effect": effect}
        return self.emit("custom_call", operands, types, attrs)

    def call_kernel(
        self, kernel: Callee, operands: Sequence[Value], types: Sequence[Type]
    ) -> tuple[Value, ...]:
        """Run a compiled kernel. The launch fails if its results do not have `types`."""
        return self.emit("call_kernel", operands, types, {"kernel": kernel})

    def check(self, ok: Value, error: type[Exception], message: str, *details: Length) -> None:
        """Unless the scalar `ok` holds, fail the launch with `error(message.format(*details))`."""
        operands = [ok, *map(self.size_value, details)]
        self.emit("check", operands, [], {"error": error, "message": message})

    def send(self, x: Value, channel: int) -> None:
        """Hand `x` to the host's callback for `channel`, as a kernel's `send` does."""
        self.emit("send", [x], [], {"channel": channel})

    def recv(self, type: Type, channel: int) -> Value:
        return self._one("recv", [], *type, channel=channel)

    def partition_id(self) -> Value:
        """This device's position in the launch, as an int64."""
        return self._one("partition_id", [], INDEX, ())

    def all_reduce(
        self, operands: Sequence[Value], groups: GroupsLike, body: Combiner
    ) -> tuple[Value, ...]:
        """Fold the members' elements from left to right. As in `reduce`, the body takes an element
        of every operand at once; it may capture nothing."""
        types = [x.type for x in operands]
        region = self.combiner(operands, body)
        return self.emit("all_reduce", operands, types, {"groups": _groups(groups)}, [region])

    def all_gather(
        self, x: Value, axis: int, groups: GroupsLike, length: Length | None = None
    ) -> Value:
        """Join the members' `x` along `axis`. If their lengths differ, give the total `length`."""
        groups = _groups(groups)
        length = self.size_mul(x.shape[axis], len(groups[0])) if length is None else length
        shape = _with_length(x.shape, axis, length)
        return self._one("all_gather", [x], x.dtype, shape, axis=axis, groups=groups)

    def reduce_scatter(self, x: Value, axis: int, groups: GroupsLike, body: Combiner) -> Value:
        """This member's block of the fold, which is cut evenly along `axis`."""
        groups = _groups(groups)
        length = self.size_div(x.shape[axis], len(groups[0]))
        types = [Type(x.dtype, _with_length(x.shape, axis, length))]
        attrs = {"axis": axis, "groups": groups}
        return self.emit("reduce_scatter", [x], types, attrs, [self.combiner([x], body)])[0]

    def all_to_all(self, x: Value, split_axis: int, concat_axis: int, groups: GroupsLike) -> Value:
        """Send equal pieces of `split_axis` to the members, and join along `concat_axis`."""
        groups = _groups(groups)
        size = len(groups[0])
        shape = _with_length(x.shape, split_axis, self.size_div(x.shape[split_axis], size))
        shape = _with_length(shape, concat_axis, self.size_mul(shape[concat_axis], size))
        attrs = {"split_axis": split_axis, "concat_axis": concat_axis, "groups": groups}
        return self._one("all_to_all", [x], x.dtype, shape, **attrs)

    def ragged_all_to_all(self, x: Value, counts: Value, groups: GroupsLike, rows: Length) -> Value:
        """Send the next `counts[j]` rows (int64s that add up to all) to member `j`. The `rows`
        that arrive are in the order of their senders."""
        shape = _with_length(x.shape, 0, rows)
        return self._one("ragged_all_to_all", [x, counts], x.dtype, shape, groups=_groups(groups))

    def exchange(
        self,
        x: Value,
        sends: Value,
        receives: Value,
        groups: GroupsLike,
        shape: Shape,
        split_axis: int = 0,
        concat_axis: int = 0,
    ) -> Value:
        """An all-to-all among few partners. `sends` and `receives` have a row of two int64s, a rank
        and a length, for each consecutive piece of `x` and of the result."""
        attrs = {"split_axis": split_axis, "concat_axis": concat_axis, "groups": _groups(groups)}
        return self._one("exchange", [x, sends, receives], x.dtype, as_shape(shape), **attrs)

    def collective_permute(self, x: Value, pairs: GroupsLike, shape: Shape | None = None) -> Value:
        """Send `x` along (source, target) pairs of positions in the launch. A device that is no
        target gets zeros. If the devices' shapes may differ, give the `shape` that arrives."""
        shape = x.shape if shape is None else as_shape(shape)
        return self._one("collective_permute", [x], x.dtype, shape, pairs=_groups(pairs))

    def collective_broadcast(self, x: Value, groups: GroupsLike, source: Length = 0) -> Value:
        """The `x` of the group's member number `source`."""
        attrs = {"groups": _groups(groups), "source": as_length(source)}
        return self._one("collective_broadcast", [x], x.dtype, x.shape, **attrs)
