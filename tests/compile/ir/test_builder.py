"""The IR's builder, verifier and text form."""

import numpy as np
import pytest

import minirt as mrt
from minirt.compile import ir


def test_equal_lengths_are_one_value():
    b = ir.Builder()
    n, m = b.parameter(np.int64), b.parameter(np.int64)
    assert b.size_add(b.size_sub(n, 1), 1) is n
    assert b.size_add(n, m, n) is b.size_add(m, b.size_mul(2, n))
    assert b.size_sub(b.size_add(n, 3), n) == 3
    assert b.size_max(n, b.size_sub(n, 1)) is n


def test_a_length_computed_in_a_branch_can_be_its_results():
    b = ir.Builder()
    x, flag = b.parameter(np.float32, [None]), b.parameter(bool)
    branches = [lambda k=k: b.slice(x, [k], [b.size_sub(x.shape[0], 1)]) for k in (0, 1)]
    ir.verify(b.finish(b.case(flag, branches)))


def returning(constant):
    b = ir.Builder()
    return b.finish([b.constant(constant)])


def test_the_digest_tells_constants_apart_by_their_bits():
    tail = np.zeros(1000)
    tail[500] = 1
    constants = [0.0, -0.0, np.nan, -np.nan, 0, False, np.float32(0), np.zeros(1000), tail]
    assert len({ir.digest(returning(constant)) for constant in constants}) == len(constants)
    assert ir.digest(returning(tail)) == ir.digest(returning(tail.copy()))


def leaked_from_a_loop(b, x):
    inner = []
    b.while_loop(lambda y: b.constant(False), lambda y: inner.append(y) or y, [x])
    return b.elementwise("negate", inner[0])


MALFORMED = {
    "the lengths differ": lambda b, x: b.elementwise("add", x, b.transpose(x, [1, 0])),
    "the dtypes differ": lambda b, x: b.elementwise("add", x, b.constant(1)),
    "not defined for this dtype": lambda b, x: b.elementwise("xor", x, x),
    "out of bounds": lambda b, x: b.slice(x, [0, 1], [2, 2], [1, 2]),
    "number of elements changes": lambda b, x: b.reshape(x, [5]),
    "a length is negative": lambda b, x: b.pad(x, b.constant(0.0), [-3, 0], [0, 0]),
    "the inits do not match": lambda b, x: b.reduce([x], [b.constant(0)], [0], "add")[0],
    "exactly one group": lambda b, x: b.all_gather(x, 0, [[0, 1], [1, 2]]),
    "a region returns": lambda b, x: b.while_loop(lambda y: y, lambda y: y, [x])[0],
    "not defined before it": leaked_from_a_loop,
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_the_verifier_names_what_is_wrong(complaint):
    b = ir.Builder()
    function = b.finish([MALFORMED[complaint](b, b.parameter(float, [2, 3]))])
    with pytest.raises(mrt.CompileError, match=complaint):
        ir.verify(function)
