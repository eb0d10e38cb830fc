"""The figures of a program, its source lines, and its large constants."""

import numpy as np
from ir_running import build, run

from minirt.compile import ir, passes
from minirt.compile.lowering import compiler
from minirt.compile.lowering.analysis import analyze

X, W = np.zeros((200, 300), np.float32), np.zeros((300, 100), np.float32)


def layer(b, x, w):
    y = b.dot_general(b.elementwise("add", x, x), w, ([1], [0]))
    return b.elementwise("tanh", b.elementwise("multiply", y, y))


def test_flops_bytes_and_memory():
    found = analyze(build(layer, X, W))
    result = 200 * 100 * 4
    assert (found.flops, found.transcendentals) == (X.size + 2 * 300 * 20_000 + 20_000, 20_000)
    assert found.bytes_accessed == 3 * X.nbytes + W.nbytes + 3 * result
    assert found[3:] == (X.nbytes + W.nbytes, result, 0, X.nbytes)


def test_run_time_lengths_come_from_the_arguments():
    found = analyze(build(layer, X, W, dynamic=True), arguments=[X.shape, W.shape])
    assert found == analyze(build(layer, X, W))


def test_locations_reach_the_steps_but_not_the_key():
    def body(b, x):
        b.location = "model.py:1"
        y = b.elementwise("add", x, x)
        b.location = "model.py:2"
        return b.elementwise("tanh", y)

    plain = build(lambda b, x: b.elementwise("tanh", b.elementwise("add", x, x)), X)
    assert ir.digest(build(body, X)) == ir.digest(plain)
    plan = passes.plan(passes.optimize(build(body, X), lambda b, op: None))
    (step,) = plan.block.stages
    assert {op.location for op in step.all_ops(plan.fusion.fused)} == {"model.py:1", "model.py:2"}


def test_a_large_constant_is_not_in_the_code(client, monkeypatch):
    x = np.arange(50_000.0)
    for shift in (1, 2):
        function = build(lambda b, y, k=shift: b.elementwise("add", y, b.constant(x + k)), x)
        assert len(compiler.compile_function(function).machine_code()) < x.nbytes // 10
        np.testing.assert_array_equal(run(client, function, x)[0], 2 * x + shift)
        monkeypatch.setattr(compiler, "_compile", None)  # Other values need no other code.
