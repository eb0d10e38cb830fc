"""Random arrays, shardings and cuts, and chains of operations to compare with NumPy."""

import math

import numpy as np
from hypothesis import strategies as st

import minirt as mrt
from minirt import P
from minirt import tracing as tr
from minirt.numpy import asarray

MAX_SIZE = 4000


def cuts(length, parts):
    edges = st.lists(st.integers(0, length), min_size=parts - 1, max_size=parts - 1)
    return edges.map(lambda inner: np.diff([0, *sorted(inner), length]).tolist())


@st.composite
def placements(draw, mesh, shape):
    """A sharding and the `sizes` of `device_put`: even, or ragged with empty blocks."""
    entries = [[] for _ in shape]
    for name in draw(st.permutations(mesh.axis_names)):
        if shape and draw(st.integers(0, 4)) < 4:
            entries[draw(st.integers(0, len(shape) - 1))].append(name)
    counts = [math.prod(mesh.shape[name] for name in names) for names in entries]
    sizes = {d: draw(cuts(n, counts[d])) for d, n in enumerate(shape) if draw(st.booleans())}
    return mrt.NamedSharding(mesh, P(*entries)), sizes


class Drawer:
    """Draws a chain's steps. Each is a function of an array and of the operands that it made."""

    def __init__(self, draw, mesh):
        self.draw, self.mesh = draw, mesh
        self.rng = np.random.default_rng(draw(st.integers(0, 99)))
        self.on_host, self.on_devices = [], []

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def choice(self, items):
        return self.draw(st.sampled_from(list(items)))

    def axis(self, x):
        return self.integer(0, x.ndim - 1)

    def shape(self):
        lengths = st.sampled_from([6, 5, 12, 2, 3, 1, 7, 9, 4, 8, 0])
        return tuple(self.draw(st.lists(lengths, min_size=1, max_size=3)))

    def operand(self, value, may_stay_on_host=True):
        """The operand's number."""
        self.on_host.append(value)
        if not (may_stay_on_host and self.integer(0, 5) == 5):
            sharding, sizes = self.draw(placements(self.mesh, value.shape))
            value = asarray(mrt.device_put(value, sharding, sizes=sizes))
        self.on_devices.append(value)
        return len(self.on_host) - 1

    def numbers(self, shape, **options):
        return self.operand(np.asarray(self.rng.integers(-9, 10, shape)), **options)

    def broadcastable(self, shape):
        kept = shape[self.integer(0, len(shape)) if self.integer(0, 2) == 2 else 0 :]
        return tuple(1 if self.integer(0, 4) == 4 else n for n in kept)

    def slice(self, n):
        bound = st.none() | st.integers(-n - 1, n + 1) | st.integers(-2, 2)
        start, stop = self.draw(bound), self.draw(bound)
        step = self.choice([None, None, 2, -1, 3, -2])
        return (
            slice(start, stop, step) if range(n)[start:stop:step] or n % 5 == 0 else slice(1, None)
        )

    def key(self, x, with_arrays):
        """A function from the operands to a key."""
        parts, shape = [], self.shape()[:2]
        for n in x.shape[: self.integer(1, x.ndim)]:
            kind = self.choice(["slice", "int", "none"] + ["array"] * 3 * with_arrays) if n else ""
            if kind == "array":
                indices = self.rng.integers(-n, n, self.broadcastable(shape))
                parts.append([self.operand(np.asarray(indices))])
            else:
                parts += [None] * (kind == "none")
                parts.append(self.integer(-n, n - 1) if kind == "int" else self.slice(n))
        return lambda ops: tuple(ops[p[0]] if isinstance(p, list) else p for p in parts)


def either(on_host, on_devices):
    """A step that is NumPy's function for NumPy's arrays, and a primitive for ours."""
    operation = tr.operation("x", "*ops")(lambda x, ops: on_devices(x, ops))
    return lambda x, ops: operation(x, ops) if isinstance(x, mrt.Array) else on_host(x, ops)


def binary(d, x):
    other, ufunc = d.numbers(d.broadcastable(x.shape)), d.choice([np.add, np.maximum, np.remainder])
    order = d.choice([1, -1])
    return either(
        lambda x, ops: ufunc(*[x, ops[other]][::order]),
        lambda x, ops: tr.elementwise(ufunc, *[x, ops[other]][::order]),
    )


def stencil(d, x):
    before = (slice(None),) * d.axis(x)

    def step(x, ops):
        x = x + 0
        x[*before, 1:-1] = x[*before, 2:] - 2 * x[*before, :-2]
        x[*before, :-1] -= x[*before, 1:]
        x[*before, 2:] = x[*before, :-2]
        return x

    return step


def get_item(d, x):
    key = d.key(x, with_arrays=d.choice([True, False]))
    return lambda x, ops: x[key(ops)]


def set_item(d, x):
    key = d.key(x, with_arrays=d.choice([True, False]))
    value = d.numbers(d.broadcastable(np.shape(x[key(d.on_host)])))
    op = d.choice(["set", "add", "max", "multiply"])

    def step(x, ops):
        if isinstance(x, mrt.Array):
            return getattr(x.at[key(ops)], op)(ops[value])
        x = x.copy()
        if op == "set":
            x[key(ops)] = ops[value]
        else:
            ufunc = {"add": np.add, "max": np.maximum, "multiply": np.multiply}[op]
            ufunc.at(x, key(ops), np.broadcast_to(ops[value], x[key(ops)].shape).copy())
        return x

    return step


def set_masked(d, x):
    first = d.axis(x)
    mask = d.operand(d.rng.random(x.shape[first : d.integer(first + 1, x.ndim)]) < 0.5)

    def step(x, ops):
        x = x + 0
        x[*[slice(None)] * first, ops[mask]] = 7
        return x

    return step


def get_masked(d, x):
    first = d.axis(x)
    mask = d.operand(d.rng.random(x.shape[first : d.integer(first + 1, x.ndim)]) < 0.6)
    return lambda x, ops: x[*[slice(None)] * first, ops[mask]]


def reshape(d, x):
    shape, rest = [], x.size
    for _ in range(d.integer(0, 2)):
        shape.append(d.choice([n for n in range(1, 13) if rest % n == 0][::-1]))
        rest //= shape[-1]
    shape = d.draw(st.permutations([*shape, rest]))
    return either(lambda x, _: x.reshape(shape), lambda x, _: tr.reshape(x, shape))


def transpose(d, x):
    order = d.draw(st.permutations(range(x.ndim)))
    return either(lambda x, _: x.transpose(order), lambda x, _: tr.transpose(x, order))


def roll(d, x):
    shift, axis = d.choice([1, -1, 2, -3, 5, 14]), d.axis(x)
    return either(lambda x, _: np.roll(x, shift, axis), lambda x, _: tr.roll(x, shift, axis))


def pad(d, x):
    widths = [(d.integer(0, 2), d.integer(0, 2)) for _ in x.shape]
    return either(
        lambda x, _: np.pad(x, widths, constant_values=3), lambda x, _: tr.pad(x, widths, 3)
    )


def concatenate(d, x):
    axis = d.axis(x)
    other = d.numbers((*x.shape[:axis], d.integer(0, 9), *x.shape[axis + 1 :]))
    return either(
        lambda x, ops: np.concatenate([ops[other], x, ops[other]], axis),
        lambda x, ops: tr.concatenate([ops[other], x, ops[other]], axis),
    )


def reduce(d, x):
    axes = tuple(d.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)))
    op, keep = d.choice(["sum", "max", "min"]) if x.size else "sum", d.choice([True, False])
    return either(
        lambda x, _: getattr(np, op)(x, axes, keepdims=keep),
        lambda x, _: tr.reduce(x, op, axes, keep),
    )


def arg_reduce(d, x):
    if not x.size:
        return reduce(d, x)
    axis, op = d.choice([*range(x.ndim), None]), d.choice(["max", "min"])
    return either(
        lambda x, _: getattr(np, f"arg{op}")(x, axis), lambda x, _: tr.arg_reduce(x, op, axis)
    )


def cumulative(d, x):
    axis, (op, ufunc) = d.axis(x), d.choice([("sum", np.add), ("max", np.maximum)])
    return either(lambda x, _: ufunc.accumulate(x, axis), lambda x, _: tr.cumulative(x, op, axis))


def contract(d, x):
    axis = d.axis(x)
    other = d.numbers((x.shape[axis], *d.shape()[:1]))
    return either(
        lambda x, ops: np.tensordot(x, ops[other], (axis, 0)),
        lambda x, ops: tr.dot_general(x, ops[other], ([axis], [0])),
    )


def take_along_axis(d, x):
    axis = d.axis(x)
    shape = (*x.shape[:axis], d.integer(1, 5) * bool(x.shape[axis]), *x.shape[axis + 1 :])
    indices = d.operand(d.rng.integers(0, x.shape[axis] or 1, shape))
    return either(
        lambda x, ops: np.take_along_axis(x, ops[indices], axis),
        lambda x, ops: tr.take_along_axis(x, ops[indices], axis),
    )


def reshard(d, x):
    sharding, _ = d.draw(placements(d.mesh, x.shape))
    return either(lambda x, _: x, lambda x, _: mrt.with_sharding_constraint(x, sharding))


STEPS = [
    binary, stencil, get_item, set_item, set_masked, get_masked, reshape, transpose, roll, pad,
    concatenate, reduce, arg_reduce, cumulative, contract, take_along_axis, reshard,
]  # fmt: skip


def check_chain(draw, mesh, first, is_traced, read=np.asarray):
    """Apply `first` and up to two more random steps to a random array, here and in NumPy."""
    d = Drawer(draw, mesh)
    expected = d.on_host[d.numbers(d.shape(), may_stay_on_host=False)]
    allowed = [step for step in STEPS if not (is_traced and step is get_masked)]
    steps = []
    for make in [first, *draw(st.lists(st.sampled_from(allowed), max_size=2))]:
        if expected.ndim and expected.size < MAX_SIZE:
            steps.append(make(d, expected))
            with np.errstate(all="ignore"):
                expected = np.asarray(steps[-1](expected, d.on_host))

    def chain(ops):
        x = ops[0]
        for step in steps:
            x = step(x, ops)
        return x

    with mrt.transfer_guard("disallow"):
        result = (mrt.jit(chain) if is_traced else chain)(d.on_devices)
    assert type(result) is mrt.Array
    assert result.shape == expected.shape
    np.testing.assert_array_equal(read(result), expected, strict=True)
    for shard in result.addressable_shards:  # Copies must be right too, and cut as it says.
        np.testing.assert_array_equal(np.asarray(shard.data), expected[shard.index], strict=True)
