"""What compiled programs do besides computing: collectives, failures, memory and caching."""

import gc
import math
import weakref

import numpy as np
import pytest
from ir_running import assert_matches_interpreter, build, launch, run, run_all
from ml_dtypes import bfloat16

import minirt as mrt
from minirt.compile import ir
from minirt.compile.executables.executable import Executable
from minirt.compile.kernels.kernel import Kernel
from minirt.compile.loops import nests
from minirt.compile.lowering import compiler
from minirt.compile.lowering.kernel_calls import KernelCall
from minirt.core.dtypes import AbstractValue

GROUPS = [[[0, 1, 2, 3]], [[2, 0], [1, 3]]]


def blocks(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [[rng.integers(0, 9, shape).astype(dtype)] for _ in range(4)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("groups", GROUPS)
def test_collectives(client, groups, dynamic):
    def body(b, x):
        position, ring = b.partition_id(), [(0, 1), (1, 2), (2, 0)]
        is_odd = b.convert(b.elementwise("and", position, b.constant(1)), bool)
        return [
            *b.all_reduce([x], groups, "add"),
            *b.all_reduce([position], groups, "add"),
            *b.all_reduce([x], groups, "maximum"),
            *b.all_reduce([is_odd], groups, "or"),
            b.all_gather(b.convert(x, np.dtype(bfloat16)), 1, groups),
            b.reduce_scatter(x, 0, groups, "add"),
            b.all_to_all(x, 0, 1, groups),
            b.collective_permute(x, ring),
            b.collective_permute(position, ring),
            b.collective_broadcast(x, groups, 1),
        ]

    arguments = blocks((8, 3))
    assert_matches_interpreter(client, build(body, *arguments[0], dynamic=dynamic), arguments)


@pytest.mark.parametrize("groups", GROUPS)
def test_reductions_that_the_runtime_has_no_code_for(client, groups):
    def body(b, x):
        def compose(a, p, c, q):
            """Of the maps `t -> a * t + p` and `t -> c * t + q`, which do not commute."""
            shifted = b.elementwise("multiply", b.convert(c, p.dtype), p)
            return b.elementwise("multiply", a, c), b.elementwise("add", shifted, q)

        halves = b.convert(x, np.float16)
        return [
            *b.all_reduce([b.convert(x, np.int16), b.convert(x, np.float64)], groups, compose),
            *b.all_reduce([halves], groups, "add"),
            b.reduce_scatter(halves, 0, groups, "maximum"),
        ]

    arguments = blocks((8, 3))
    assert_matches_interpreter(client, build(body, *arguments[0]), arguments)


def test_collectives_of_ragged_blocks(client):
    counts = np.array([[0, 2, 1], [3, 0, 0], [1, 1, 5]])
    groups = [[0, 1, 2]]

    def body(b, x, own, rows, total):
        return b.ragged_all_to_all(x, own, groups, rows), b.all_gather(x, 0, groups, total)

    arguments = [
        [np.full((own.sum(), 2), rank + 0.5), own, counts[:, rank].sum(), counts.sum()]
        for rank, own in enumerate(counts)
    ]
    assert_matches_interpreter(client, build(body, *arguments[0], dynamic=True), arguments)


def test_an_exchange_among_partners(client):
    tables = [([[2, 1], [1, 3]], [[2, 1]]), ([], [[0, 2], [2, 1]]), ([[0, 1], [1, 3]], [[0, 2]])]
    shapes = [((2, 4), (1, 1)), ((0, 4), (3, 3)), ((1, 4), (2, 1))]

    def body(b, x, sends, receives, height, width):
        return [b.exchange(x, sends, receives, [[0, 1, 2]], (height, width), 1, 0)]

    arguments = [
        [
            np.arange(np.prod(held), dtype=np.float32).reshape(held) + 10 * rank,
            *(np.array(table, np.int64).reshape(-1, 2) for table in tables[rank]),
            *map(np.int64, wanted),
        ]
        for rank, (held, wanted) in enumerate(shapes)
    ]
    assert_matches_interpreter(client, build(body, *arguments[0], dynamic=True), arguments)


def test_a_failed_check_raises_its_error_and_ends_the_other_devices_loop(client):
    def body(b, x):
        position = b.partition_id()
        b.check(b.compare("EQ", position, b.constant(0)), IndexError, "{1} of {0}", position, -7)
        return b.while_loop(lambda x: b.constant(True), lambda x: b.elementwise("not", x), [x])

    execution = launch(client, build(body, np.arange(3)), [[np.arange(3)]] * 2)
    with pytest.raises(IndexError, match="-7 of 1"):
        execution.future.result()


@pytest.mark.parametrize("length", [2**28, 2**40])
def test_an_array_that_is_too_large_is_refused(client, length):
    function = build(lambda b, n: b.iota(np.int64, [n, n]), np.int64(0))
    with pytest.raises(mrt.ResourceExhaustedError):
        run(client, function, np.int64(length))


def test_a_loop_updates_its_state_in_place():
    def body(b, x):
        def step(i, x):
            doubled = b.elementwise("add", x, x)
            return b.size_add(i, 1), b.update_slice(doubled, b.full([1], 0, x.dtype), [i])

        return b.while_loop(
            lambda i, x: b.compare("LT", i, b.constant(5)), step, [b.constant(0), x]
        )[1]

    x = np.ones(100_000)
    with mrt.Client(num_devices=1, memory_limit=x.nbytes + 4096) as small:
        (result,) = run(small, build(body, x), x, donate=[0])
    np.testing.assert_array_equal(result, np.where(np.arange(len(x)) < 5, 0, 32))


def test_an_argument_that_the_launch_does_not_donate_is_kept(client):
    x = np.arange(5.0)
    program = compiler.compile_function(build(lambda b, x: b.elementwise("negate", x), x), [0])
    executable = Executable(client, program, (mrt.ShapeSpec(x.shape, x.dtype),), [False], None)
    buffer = client.buffer_from_host(x, client.devices()[0])
    np.testing.assert_array_equal(executable.execute([[buffer]]).outputs[0][0], -x)
    np.testing.assert_array_equal(buffer, x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_a_long_sum_is_as_accurate_as_numpys(client, dtype, dynamic):
    x = np.full(3_000_001, 0.1, dtype)
    function = build(
        lambda b, x: b.reduce([x], [b.constant(0, dtype)], [0], "add"), x, dynamic=dynamic
    )
    exact = float(x[0].real) * len(x)
    assert abs(complex(run(client, function, x)[0]) - exact) <= 4 * np.finfo(dtype).eps * exact
    x[5] = np.inf
    assert run(client, function, x)[0].real == math.inf


def test_a_chain_of_any_depth_compiles(client):
    def body(b, x):
        for k in range(1200):
            x = b.elementwise("add" if k % 2 else "xor", x, b.constant(k))
        return x

    assert_matches_interpreter(client, build(body, np.arange(4)), [[np.arange(4)]])


def test_a_chain_whose_constants_differ_is_written_once(client, monkeypatch):
    def body(b, x):
        for k in range(1500):
            x = b.elementwise("tanh", b.elementwise("add", x, b.constant(k / 1000)))
        return x

    written, emit_nest = [], nests.emit_nest
    monkeypatch.setattr(nests, "emit_nest", lambda *given: written.append(emit_nest(*given)))
    x = np.linspace(-1, 1, 100)
    assert_matches_interpreter(client, build(body, x), [[x]], rtol=1e-12)
    assert len(written) <= 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_nests_share_code_but_not_their_operands(client, dynamic):
    def layers(count):
        def body(b, x):
            for k in range(count):
                y = b.elementwise("xor", b.reverse(x, [1]), b.constant(k % 2 + 5))
                (total,) = b.reduce([y], [b.constant(0)], [0, 1], "add")
                x = b.elementwise("subtract", b.elementwise("multiply", y, total), x)
            return x

        return build(body, x, dynamic=dynamic)

    x = np.arange(300).reshape(6, 50)
    assert_matches_interpreter(client, layers(16), [[x]])
    few, many = (len(compiler.compile_function(layers(n)).machine_code()) for n in (4, 16))
    assert many < 2 * few


def test_code_is_freed_and_comes_back_from_the_disk(monkeypatch):
    function = build(lambda b, x: b.elementwise("add", x, b.constant(1234.5)), np.zeros(3))
    code = weakref.ref(compiler.compile_function(function).errors.code)
    gc.collect()
    assert code() is None
    monkeypatch.setattr(compiler, "_compile", None)
    assert compiler.compile_function(function).entry


def scaled_by_total(x, limit):
    total = mrt.psum(x.sum(), "replica")
    if total > limit:
        raise OverflowError(total)
    return x[: int(x[0])] * total, mrt.axis_index("replica")


def calling_a_kernel(length):
    signature = (AbstractValue(np.dtype(float), 1), AbstractValue(np.dtype(float), 0))
    kernel = KernelCall(Kernel(scaled_by_total, {}).program(signature))

    def body(b, x, limit):
        (x,) = b.all_reduce([x], [[0], [1, 2]], "maximum")
        return b.call_kernel(kernel, [x, limit], [ir.Type(x.dtype, (length,)), ir.Type(ir.INDEX)])

    return build(body, np.zeros(3), 0.0)


def test_a_kernel_runs_inside_a_program_with_its_own_collectives(client):
    arguments = [[np.array([2.0, rank, 0]), 100.0] for rank in range(3)]
    results = run_all(client, calling_a_kernel(2), arguments)
    assert [(x.tolist(), rank) for x, rank in results] == [
        ([20, 0], 0),
        ([20, 20], 1),
        ([20, 20], 2),
    ]


def test_a_called_kernels_failures_reach_the_caller(client):
    with pytest.raises(OverflowError, match=r"6\.0"):
        run_all(client, calling_a_kernel(2), [[np.array([2.0, 0, 0]), 1.0]] * 3)
    with pytest.raises(ValueError, match="length 2 in dimension 0"):
        run_all(client, calling_a_kernel(3), [[np.array([2.0, 0, 0]), 100.0]] * 3)
