"""Loops and conditions. In a trace they stay inside the one launch; outside they are plain Python.

A state's dtype and partition must be the same in each step. A Python number takes the dtype that
the body gives it, and a replicated array the sharding, for which the body is traced again.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.device_put import as_sharding, place
from minirt.compile import ir
from minirt.core.tree_util import Tree, leaves, map_with_prefix, tree_map, unflatten
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.partition import Partition
from minirt.tracing.computation import Computation, trace_function
from minirt.tracing.eager import fresh, stack
from minirt.tracing.promotion import result_type
from minirt.tracing.rules.elementwise import convert, elementwise, full
from minirt.tracing.rules.gather_scatter import take_in_bounds, with_row
from minirt.tracing.rules.resharding import reshard
from minirt.tracing.rules.shapes import reshape
from minirt.tracing.trace import Tracer, current_trace, is_tracing, lift, partition_for


@dataclasses.dataclass(frozen=True)
class _StateType:
    dtype: ir.DType
    partition: Partition
    weak: bool

    @classmethod
    def of(cls, x: Tracer) -> "_StateType":
        return cls(x.dtype, x.partition, x.weak)

    def tracer(self, block: ir.Value) -> Tracer:
        return Tracer(block, self.partition, weak=self.weak)

    def block_of(self, x: Tracer) -> ir.Value:
        return reshard(convert(x, self.dtype), self.partition).value

    def joined(self, x: Tracer, what: str) -> "_StateType":
        """The type that can hold `x` too."""
        own = self.dtype.type(0).item() if self.weak else self.dtype
        dtype = result_type(own, x)
        keeps_dtypes = (self.weak or dtype == self.dtype) and (x.weak or dtype == x.dtype)
        if x.shape != self.partition.shape or not keeps_dtypes:
            raise ArgumentTypeError(
                f"{what} {x.dtype}{list(x.shape)} in place of {self.dtype}"
                f"{list(self.partition.shape)}. Make the shapes and dtypes equal, as with astype."
            )
        partition = self.partition if self.partition.used_axes else x.partition
        return _StateType(dtype, partition, self.weak and x.weak)


def _tracers(tree: Tree) -> list[Tracer]:
    return [*map(lift, leaves(tree))]


def _leaves_like(like: Tree, tree: Tree, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of those of `like`."""
    found: list[Any] = []
    try:
        tree_map(lambda _, leaf: found.append(leaf), like, tree)
        is_alike = len(found) == len(leaves(tree)) and all(map(operator.is_, found, leaves(found)))
    except InvalidArgumentError:
        is_alike = False
    if not is_alike:
        raise ArgumentTypeError(f"{what} is {tree!r}, where {like!r} belongs. Nest them alike.")
    return found


def _region(types: Sequence[ir.Type], body: Callable[..., Sequence[ir.Value]]) -> ir.Region:
    trace = current_trace()
    with trace.scope():
        return trace.builder.region(types, body)


def _predicate(x: Any, what: str) -> ir.Value:
    x = lift(x)
    if x.size != 1:
        raise ArgumentTypeError(
            f"{what} has shape {x.shape}, but must be one truth value. Use any() or all()."
        )
    return convert(reshape(x, ()), ir.BOOL).value


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """`while cond_fun(state): state = body_fun(state)`."""
    if not is_tracing():
        state = fresh(init_val)
        while cond_fun(state):
            state = body_fun(state)
        return state
    inits = _tracers(init_val)
    types = wanted = [*map(_StateType.of, inits)]

    def state_of(blocks: Sequence[ir.Value]) -> Any:
        return unflatten(init_val, map(_StateType.tracer, types, blocks))

    def step(*blocks: ir.Value) -> Sequence[ir.Value]:
        nonlocal wanted
        after = body_fun(state_of(blocks))
        found = [*map(lift, _leaves_like(init_val, after, "The loop body's result"))]
        wanted = [t.joined(x, "The loop's body returns") for t, x in zip(types, found, strict=True)]
        return [*map(_StateType.block_of, types, found)] if wanted == types else ()

    while True:
        blocks = [*map(_StateType.block_of, types, inits)]
        block_types = [block.type for block in blocks]
        body = _region(block_types, step)
        if wanted == types:
            break
        types = wanted
    condition = _region(
        block_types,
        lambda *blocks: [_predicate(cond_fun(state_of(blocks)), "The loop's condition")],
    )
    return state_of(
        current_trace().builder.emit("while", blocks, block_types, None, [condition, body])
    )


def _counter(x: Any, name: str) -> Tracer:
    x = lift(x)
    if x.ndim or x.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must be an integer, but it is {x.dtype}{list(x.shape)}.")
    return Tracer(convert(x, ir.INDEX).value, x.partition, weak=True)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """`for i in range(lower, upper): state = body_fun(i, state)`."""
    if not is_tracing():
        state = fresh(init_val)
        for index in range(lower, upper):
            state = body_fun(index, state)
        return state
    stop = _counter(upper, "upper")

    def step(state: tuple[Tracer, Any]) -> tuple[Tracer, Any]:
        index = state[0]
        following = current_trace().builder.size_add(index.value, 1)
        return Tracer(following, index.partition, weak=True), body_fun(*state)  # type: ignore[arg-type]

    start = _counter(lower, "lower"), init_val
    return while_loop(lambda state: elementwise(np.less, state[0], stop), step, start)[1]


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`."""
    if not is_tracing():
        return (true_fun if pred else false_fun)(*fresh(operands))
    trace, index = current_trace(), _predicate(pred, "The predicate")
    types: list[_StateType] | None = None
    first: Tree = None

    def branch(function: Callable[..., Any]) -> Sequence[ir.Value]:
        nonlocal types, first
        result = function(*fresh(tree_map(lift, operands)))
        if types is None:
            first, types = result, [*map(_StateType.of, _tracers(result))]
        found = [*map(lift, _leaves_like(first, result, "A branch's result"))]
        types = [t.joined(x, "One branch returns") for t, x in zip(types, found, strict=True)]
        return [*map(_StateType.block_of, types, found)]

    on_true, first_types = _region([], lambda: branch(true_fun)), types
    on_false = _region([], lambda: branch(false_fun))
    if types != first_types:
        on_true = _region([], lambda: branch(true_fun))
    assert types is not None
    block_types = [ir.Type(t.dtype, trace.block_shape(t.partition)) for t in types]
    blocks = trace.builder.emit("case", [index], block_types, None, [on_false, on_true])
    return unflatten(first, map(_StateType.tracer, types, blocks))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Each `y` is stacked."""
    lengths = {*map(len, leaves(xs))} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise InvalidArgumentError(
            f"scan needs one length, from xs or from length=, but got {sorted(lengths)}."
        )
    [count], f = lengths, functools.partial(_scan_step, f)
    if is_tracing():
        return _traced_scan(f, init, tree_map(lift, xs), count, reverse)
    if not count:  # Only a trace can tell the shapes of the results.
        traced = trace_function("scan", lambda _: scan(f, init, xs, 0), [], is_eager=True)
        return Computation(traced).launch([])
    carry, steps = fresh(init), []
    for index in reversed(range(count)) if reverse else range(count):
        carry, y = f(carry, tree_map(operator.itemgetter(index), xs))
        steps.append(fresh(y))
    rows = [_leaves_like(steps[0], y, "A step's result") for y in steps[:: -1 if reverse else 1]]
    return carry, unflatten(steps[0], map(stack, zip(*rows, strict=True)))


def _scan_step(f: Callable[[Any, Any], Any], carry: Any, x: Any) -> tuple[Any, Any]:
    result = f(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentTypeError(
            f"scan's function must return a pair (carry, y), but it returned {result!r}. Return "
            "(carry, None) if there is nothing to stack."
        )
    return result[0], result[1]


def _traced_scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Tree,
    count: int,
    reverse: bool,
) -> tuple[Any, Any]:
    trace = current_trace()
    outputs: list[Tracer] = []
    nesting: Tree = None

    def step(index: Tracer, carry: Any) -> Any:
        nonlocal outputs, nesting
        row = (
            take_in_bounds(x, index, 0)
            if count
            else full(x.partition.select(range(1, x.ndim)), 0, x.dtype)
            for x in leaves(xs)
        )
        carry, nesting = f(carry, unflatten(xs, row))
        outputs = _tracers(nesting)
        return carry

    def step_and_store(index: Tracer, state: tuple[Any, list[Tracer]]) -> tuple[Any, list[Tracer]]:
        index = elementwise(np.subtract, count - 1, index) if reverse else index
        carry = step(index, state[0])
        pairs = zip(state[1], outputs, strict=True)
        return carry, [with_row(rows, index, y) if count else rows for rows, y in pairs]

    # A first trace, which is thrown away, finds the types of the outputs.
    _region([], lambda: (fori_loop(0, count, step, init), ())[1])
    partitions = [
        Partition.of_dims(trace.mesh, [((), (count,)), *y.partition.dims]) for y in outputs
    ]
    empty = [full(partition, 0, y.dtype) for partition, y in zip(partitions, outputs, strict=True)]
    carry, stacks = fori_loop(0, count, step_and_store, (init, empty))
    return carry, unflatten(nesting, stacks)


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """`x`, sharded evenly in these places. An array that is so sharded keeps its block lengths."""
    mismatch = "The shardings are not nested as the arrays are. Give one for each, or one for all."
    placed = map_with_prefix(constrained, x, shardings, lambda _: False, mismatch)
    return fresh(unflatten(x, leaves(placed)))


def constrained(x: Any, where: Any) -> Any:
    """`x` itself if it is so sharded already."""
    if where is None:
        return x
    if is_tracing():
        x = lift(x)
        partition = partition_for(x.shape, where)
        return x if x.partition.axes == partition.axes else reshard(x, partition)
    sharding = as_sharding(where)
    if isinstance(x, Array) and x.array_type.tiling is sharding.tiling(x.ndim, "x"):
        return x
    return place(x, sharding, "x")
