"""What the passes make of ordinary programs. Other tests check that results stay right."""

import numpy as np
from ir_running import build

from minirt.compile import ir, passes
from minirt.compile.passes.schedule import Kind

GRID = np.zeros((64, 64))


def planned(body, *arguments, donate=()):
    function = passes.optimize(build(body, *arguments), lambda b, op: None)
    return passes.plan(function, donate)


def work(block):
    """The operations of each step that touches whole arrays."""
    steps = (step for step in block.steps if step.kind in (Kind.NEST, Kind.OTHER))
    return [[op.name for op in step.ops] for step in steps]


def total(b, x):
    return b.reduce([x], [b.constant(0.0)], range(x.ndim), "add")[0]


def repeated(b, step, *state):
    def condition(i, *_):
        return b.compare("LT", i, b.constant(9))

    inits = [b.constant(0), *state]
    return b.while_loop(condition, lambda i, *x: (b.size_add(i, 1), *step(*x)), inits)[1:]


def loop_body(plan):
    (step,) = (step for step in plan.block.steps if step.blocks)
    return step.blocks[1]


def test_a_stencil_and_its_sum_are_one_loop_that_swaps_two_buffers():
    def body(b, u):
        def step(u, _):
            wide = b.pad(u, b.constant(0.0), [1, 1], [1, 1])
            up, down = (b.slice(wide, [row, 1], u.shape) for row in (0, 2))
            new = b.elementwise("add", up, down)
            return new, total(b, b.elementwise("multiply", new, u))

        return repeated(b, step, u, b.constant(0.0))

    plan = planned(body, GRID, donate=[0])
    assert work(loop_body(plan)) == [["add", "reduce"]]
    assert len(plan.buffers.swaps[loop_body(plan)]) == 1
    assert not any(move.is_copy for moves in plan.buffers.moves.values() for move in moves)


def test_costly_work_is_not_repeated():
    def body(b, x, row):
        wide = b.broadcast_in_dim(b.elementwise("tanh", row), x.shape, [1])
        y = b.elementwise("exponential", x)
        return b.elementwise("add", b.elementwise("add", y, b.transpose(y, [1, 0])), wide)

    assert work(planned(body, GRID, GRID[0]).block) == [["tanh"], ["exponential"], ["add"]]


def test_state_that_never_changes_lets_its_work_leave_the_loop():
    def body(b, x, y):
        return repeated(b, lambda x, y: (b.elementwise("add", x, b.elementwise("log", y)), y), x, y)

    plan = planned(body, GRID, GRID)
    assert (work(plan.block), work(loop_body(plan))) == ([["log"], ["while"]], [["add"]])


def test_all_reduces_that_are_ready_together_share_a_rendezvous():
    def body(b, x):
        def summed(y):
            return b.all_reduce([total(b, y)], [[0, 1]], "add")[0]

        scaled = b.elementwise("divide", x, summed(x))
        return summed(scaled), summed(b.elementwise("multiply", x, x))

    function = planned(body, GRID).function
    assert [len(op.operands) for op in function.ops if op.name in ir.COLLECTIVES] == [2, 1]


def test_swapping_two_rows_copies_only_those():
    def body(b, x):
        first, second = (b.slice(x, [row, 0], [1, 64]) for row in (3, 5))
        return b.update_slice(b.update_slice(x, second, [3, 0]), first, [5, 0])

    plan = planned(body, GRID, donate=[0])
    assert not any(move.is_copy for moves in plan.buffers.moves.values() for move in moves)


def test_a_chain_of_updates_in_place_is_one_loop():
    def body(b, u):
        v = b.elementwise("tanh", u)
        for here, there in ([1, 0], [0, 0]), ([0, 0], [1, 0]):
            parts = b.slice(v, here, [63, 64]), b.slice(u, there, [63, 64])
            v = b.update_slice(v, b.elementwise("subtract", *parts), here)
        return v

    assert work(planned(body, GRID).block) == [["subtract"]]
