"""Loops on several cores. Results must have the same bits on any number of them."""

import numpy as np
import pytest
from ir_running import build, run

from minirt.compile import ir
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
