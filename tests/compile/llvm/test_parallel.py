"""Loops on several cores. Results must have the same bits on any number of them."""

import numpy as np
import pytest
import scipy.sparse
from ir_running import build, run

import minirt as mrt
from minirt.compile import ir, passes
from minirt.compile.library import registry
from minirt.compile.llvm import parallel


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_chunk_uses_values_from_around_it_and_can_fail(client, monkeypatch, dynamic):
    def emit(e, op):
        (x,), y = op.operands, op.result
        first = e.load(e.pointer(x), 0, x.dtype)
        with parallel.ranges(e, e.product(x.shape), 100.0, 8) as (start, stop):
            cell = e.scratch(8)
            with e.loop(stop, start) as i:
                e.store(e.load(e.pointer(x), i, x.dtype), cell, 0, x.dtype)
                total = e.builder.add(first, e.load(cell, 0, x.dtype))
                e.fail_if(e.builder.icmp_signed("<", total, first), ValueError, "negative")
                e.store(total, e.pointer(y), i, x.dtype)

    monkeypatch.setitem(registry.EMITTERS, "custom_call", emit)
    x = np.arange(5, 10_006)
    types = lambda x: [ir.Type(x.dtype, x.shape)]  # noqa: E731
    function = build(lambda b, x: b.custom_call("shift", [x], types(x)), x, dynamic=dynamic)
    np.testing.assert_array_equal(run(client, function, x)[0], x + 5)
    if dynamic:  # a single chunk
        np.testing.assert_array_equal(run(client, function, x[:9])[0], x[:9] + 5)
    x[9000] = -1
    with pytest.raises(ValueError, match="negative"):
        run(client, function, x)


@pytest.fixture(scope="module")
def clients():
    """With one thread, and with more than there are cores."""
    made = []
    with pytest.MonkeyPatch.context() as patch:
        for threads in (1, 3, 64):
            patch.setenv("MINIRT_NUM_THREADS", str(threads))
            made.append(mrt.Client(num_devices=1))
    yield made
    for client in made:
        client.close()


def total(b, x, *axes):
    return b.reduce([x], [b.constant(0, x.dtype)], axes, "add")[0]


def normalized(b, x):
    y = b.elementwise("exponential", x)
    return b.elementwise("divide", y, b.broadcast_in_dim(total(b, y, 1), x.shape, [0]))


def added_at(b, x, indices, is_rows):
    zeros = b.full([50, *x.shape[1:]][: 1 + is_rows], 0, x.dtype)
    return b.scatter(
        [zeros],
        b.reshape(b.slice(indices, [0, 0], [x.shape[0], 1]), x.shape[:1]) if is_rows else indices,
        [x],
        "add",
        update_window_dims=[1] * is_rows,
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=2 - is_rows,
    )[0]


def numpy_added_at(x, indices, shape):
    totals = np.zeros(shape, x.dtype)
    np.add.at(totals, indices, x)
    return totals


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


PROGRAMS = {
    "sum": (lambda b, x, i: total(b, x, 0, 1), lambda x, i: x.sum()),
    "columns": (lambda b, x, i: total(b, x, 0), lambda x, i: x.sum(0)),
    "rows": (lambda b, x, i: total(b, x, 1), lambda x, i: x.sum(1)),
    "softmax": (lambda b, x, i: normalized(b, x), lambda x, i: softmax(x)),
    "its columns": (lambda b, x, i: total(b, normalized(b, x), 0), lambda x, i: softmax(x).sum(0)),
    "scalars": (lambda b, x, i: added_at(b, x, i, False), lambda x, i: numpy_added_at(x, i, 50)),
    "segments": (
        lambda b, x, i: added_at(b, x, i, True),
        lambda x, i: numpy_added_at(x, i[:, 0], (50, x.shape[1])),
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_bits_do_not_depend_on_the_number_of_cores(clients, name, dynamic):
    rng, (body, right) = np.random.default_rng(0), PROGRAMS[name]
    for shape in [(2003, 301), (3, 100_003), (100_003, 3), (5, 7)][: 4 if dynamic else 1]:
        x, indices = rng.random(shape, np.float32), rng.integers(0, 50, shape)
        function = build(body, x, indices, dynamic=dynamic)
        first, *others = (run(client, function, x, indices)[0] for client in clients)
        np.testing.assert_allclose(first, right(x.astype(float), indices), rtol=2e-5)
        assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "complex128"])
def test_transposes_reversals_and_strides_of_every_size(clients, dtype):
    def body(b, x):
        every_other = b.slice(x, [0, 0], [x.shape[0], b.size_div(x.shape[1], 2)], [1, 2])
        return b.transpose(x, [1, 0]), b.reverse(x, [1]), every_other

    rng = np.random.default_rng(0)
    for shape in (517, 613), (64, 128), (9, 5), (3, 70), (0, 4):
        x = (rng.integers(0, 100, shape) * rng.integers(0, 2, shape)).astype(dtype)
        found = run(clients[1], build(body, x, dynamic=True), x)
        for got, right in zip(found, (x.T, x[:, ::-1], x[:, : shape[1] // 2 * 2 : 2]), strict=True):
            np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize(
    "lengths",
    [[14] * 9000, np.arange(9000) // 300, [0] * 4000 + [90_000, 3] + [0] * 4998],
    ids=["even", "sorted", "one long row"],
)
def test_a_sparse_product_has_the_bits_of_a_plain_loop(clients, lengths):
    rng, offsets = np.random.default_rng(0), np.cumulative_sum(lengths, include_initial=True)
    entries = rng.random(offsets[-1]), rng.integers(700, size=offsets[-1]), offsets
    matrix, vector = scipy.sparse.csr_array(entries, (9000, 700)), rng.random(700)

    def body(b, data, columns, offsets, x):
        kind = ir.Type(x.dtype, (b.size_sub(offsets.shape[0], 1),))
        return b.custom_call("sparse_product", [offsets, columns, data, x], [kind])[0]

    right = np.zeros(9000)
    np.add.at(right, matrix.tocoo().row, matrix.data * vector[matrix.indices])
    arguments = matrix.data, matrix.indices, matrix.indptr, vector
    for client in clients:
        (found,) = run(client, build(body, *arguments, dynamic=True), *arguments)
        np.testing.assert_array_equal(found, right)


def test_points_are_paired_with_their_coordinates_in_front(clients):
    def body(b, x):
        n, k = x.shape
        gaps = [b.broadcast_in_dim(x, [n, n, k], [axis, 2]) for axis in (0, 1)]
        gaps = b.elementwise("subtract", *gaps)
        squares = b.elementwise("tanh", total(b, b.elementwise("multiply", gaps, gaps), 2))
        pulls = b.elementwise("multiply", gaps, b.broadcast_in_dim(squares, gaps.shape, [0, 1]))
        return total(b, pulls, 0), total(b, pulls, 1), pulls

    for k in (2, 3, 4):
        x = np.random.default_rng(0).random((203, k))
        pulls = (x[:, None] - x) * np.tanh(((x[:, None] - x) ** 2).sum(2))[..., None]
        found = run(clients[1], build(body, x), x)
        for got, right in zip(found, (pulls.sum(0), pulls.sum(1), pulls), strict=True):
            np.testing.assert_allclose(got, right, atol=1e-11)


@pytest.mark.parametrize("stack", [(), (40,)])
def test_products_take_turns_with_nests_on_panels(clients, stack):
    def body(b, x, w):
        axes = ([x.ndim - 1], [w.ndim - 2]), (range(len(stack)),) * 2
        y = b.elementwise("tanh", b.dot_general(x, w, *axes))
        return b.dot_general(y, w, *axes)

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(*stack, 101 if stack else 4001, 48)), rng.normal(size=(*stack, 48, 48))
    function = build(body, x, w)
    (step,) = passes.plan(passes.optimize(function, registry.expand)).block.stages
    assert len(step.members) == 3
    first, *others = (run(client, function, x, w)[0] for client in clients)
    np.testing.assert_allclose(first, np.tanh(x @ w) @ w, atol=1e-11)
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_chain_in_four_registers_has_numpys_bits(clients, dynamic):
    def chain(apply, x):
        y = x
        for _ in range(30):
            y = apply("add", apply("multiply", y, x), x)
        return y

    for n in (100_037, 64, 1)[: 3 if dynamic else 1]:
        x = np.random.default_rng(0).random(n, np.float32)
        function = build(lambda b, x: chain(b.elementwise, x), x, dynamic=dynamic)
        right = chain(lambda name, *operands: getattr(np, name)(*operands), x)
        np.testing.assert_array_equal(run(clients[1], function, x)[0], right)


def test_workspaces_count_towards_the_memory_limit():
    def rows(b, x, y):
        shape = (*x.shape, *y.shape)
        pairs = b.broadcast_in_dim(x, shape, [0]), b.broadcast_in_dim(y, shape, [1])
        return total(b, normalized(b, b.elementwise("multiply", *pairs)), 1)

    x, y = np.zeros(64), np.zeros(2**18)
    for function, arguments, needed in [
        (build(rows, x, y, dynamic=True), (x, y), y.nbytes),
        (build(lambda b, y: b.fft(y, "RFFT", y.shape), y), (y,), 2 * y.nbytes),
    ]:
        tight = mrt.Client(num_devices=1, memory_limit=needed + y.nbytes // 2)
        with tight, pytest.raises(mrt.ResourceExhaustedError, match="its workspace"):
            run(tight, function, *arguments)
        with mrt.Client(num_devices=1, memory_limit=80 * y.nbytes) as roomy:
            for _ in range(100):  # Each run gives back what it took.
                run(roomy, function, *arguments)
