"""What the passes make of ordinary programs. Other tests check that results stay right."""

import numpy as np
import pytest
from ir_running import assert_matches_interpreter, build

from minirt.compile import ir, passes
from minirt.compile.loops.nests import plan_nest
from minirt.compile.passes.schedule import Kind

GRID = np.zeros((64, 64))


def planned(body, *arguments, donate=()):
    function = passes.optimize(build(body, *arguments), lambda b, op: None)
    return passes.plan(function, donate)


def work(block):
    """The operations of each step that touches whole arrays."""
    steps = (step for step in block.stages if step.kind not in (Kind.SCALAR, Kind.ALIAS))
    return [[op.name for op in step.ops] for step in steps]


def total(b, x):
    return b.reduce([x], [b.constant(0.0)], range(x.ndim), "add")[0]


def repeated(b, step, *state):
    def condition(i, *_):
        return b.compare("LT", i, b.constant(9))

    inits = [b.constant(0), *state]
    return b.while_loop(condition, lambda i, *x: (b.size_add(i, 1), *step(*x)), inits)[1:]


def loop_body(plan):
    (step,) = (step for step in plan.block.stages if step.blocks)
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


def has_copies(plan, block):
    return any(m.is_copy for key in (block, *block.stages) for m in plan.buffers.moves.get(key, ()))


def test_a_softmax_and_its_sum_are_one_pass_that_stores_nothing():
    def body(b, x):
        def spread(name, y):
            (folded,) = b.reduce([y], [b.constant(0.0)], [2], name)
            return b.broadcast_in_dim(folded, x.shape, [0, 1])

        y = b.elementwise("exponential", b.elementwise("subtract", x, spread("maximum", x)))
        return total(b, b.elementwise("divide", y, spread("add", y)))

    plan = planned(body, np.zeros((4, 100, 300)))
    (step,) = (step for step in plan.block.stages if step.kind is not Kind.SCALAR)
    assert (len(step.members), step.tiled_axes, plan.buffers.slots) == (3, 2, {})


def test_a_gather_fuses_into_its_reader():
    def body(b, x, indices):
        return total(b, b.take(x, b.elementwise("add", indices, indices), 0))

    assert work(planned(body, GRID[0], np.arange(9)).block) == [["reduce"]]


def test_a_loop_that_reads_an_old_element_after_an_update_copies_nothing():
    def body(b, x):
        def step(x, _):
            return b.update_slice(x, b.slice(x, [1], [16]), [0]), b.element(x, 3)

        return repeated(b, step, x, b.constant(0.0))

    plan = planned(body, np.zeros(1000))
    assert not has_copies(plan, loop_body(plan))


def test_a_loop_adds_an_update_of_zeros_in_place():
    def body(b, x):
        def step(x, row):
            change = b.update_slice(b.full(x.shape, 0, x.dtype), row, [5, 0])
            return b.elementwise("add", x, change), b.elementwise("tanh", row)

        return repeated(b, step, x, b.slice(x, [0, 0], [1, 64]))

    plan = planned(body, GRID)
    assert work(loop_body(plan)) == [["update_slice"], ["tanh"]]
    assert not has_copies(plan, loop_body(plan))


def test_adding_to_a_slice_of_unknown_length_is_one_loop_over_that_slice():
    def body(b, x, n):
        part = b.elementwise("add", b.slice(x, [n], [n]), b.constant(1.0))
        return b.update_slice(x, part, [n])

    plan = planned(body, GRID[0], np.int64(3), donate=[0])
    assert work(plan.block) == [["update_slice"]]
    assert not has_copies(plan, plan.block)


def test_a_plan_says_which_loops_run_in_vectors_and_on_cores():
    def loops(body, shape):
        plan = planned(body, np.zeros(shape))
        found = plan_nest(plan.block.stages[-1], plan.fusion.fused).plan
        lengths = [[c.length.constant for c in part] for part in ([found.vector], found.parallel)]
        return *lengths, found.transposition is not None

    assert loops(total, (300, 500)) == ([150_000], [150_000], False)
    assert loops(lambda b, x: b.transpose(x, [1, 0]), (300, 500)) == ([300], [500, 300], True)
    rows = lambda b, x: b.reduce([x], [b.constant(0.0)], [1], "add")  # noqa: E731
    assert loops(rows, (900, 3)) == ([900], [900], False)
    assert loops(rows, (900, 300)) == ([300], [900], False)


@pytest.mark.parametrize(
    ("passes_made", "row", "is_filled"),
    [
        (9, lambda b, i: i, False),
        (9, lambda b, i: b.size_sub(8, i), False),
        (8, lambda b, i: i, True),
        (9, lambda b, i: b.size_div(i, 2), True),
    ],
)
def test_a_scans_output_is_filled_only_if_a_row_stays(client, passes_made, row, is_filled):
    def body(b, x):
        def step(i, rows):
            return b.elementwise("add", i, b.constant(1)), b.update_slice(rows, x, [row(b, i), 0])

        inits = [b.constant(0), b.full([9, 64], 7, x.dtype)]
        return b.while_loop(lambda i, _: b.compare("LT", i, b.constant(passes_made)), step, inits)

    assert work(planned(body, GRID[:1]).block)[0] == ["broadcast_in_dim" if is_filled else "empty"]
    assert_matches_interpreter(client, build(body, GRID[:1]), [[GRID[:1]]])


@pytest.mark.parametrize(("count", "loops"), [(5, 0), (1000, 1), (997, 1)])
def test_passes_of_elementwise_work_fuse(client, count, loops):
    def body(b, x):
        def step(i, y, z):
            shift = b.element(b.constant([3, 1, 2]), b.elementwise("remainder", i, b.constant(3)))
            mixed = b.elementwise("xor", y, b.elementwise("shift_left", z, shift))
            return b.elementwise("add", i, b.constant(1)), b.elementwise("add", mixed, i), y

        inits = [b.constant(0), x, b.reverse(x, [0])]
        return b.while_loop(lambda i, *_: b.compare("LT", i, b.constant(count)), step, inits)

    x = np.arange(5000)
    ops = [op.name for op in planned(body, x).function.walk()]
    assert (ops.count("while"), ops.count("xor") > 1) == (loops, count != 997)
    assert_matches_interpreter(client, build(body, x), [[x]])
