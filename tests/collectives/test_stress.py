"""Exact results under jitter, at sizes on both sides of every switch of algorithm."""

import random

import numpy as np
import pytest
from collective_models import blocks_of, on_line
from failures import interpreter as steps
from failures.interpreter import Machine, step

import minirt as mrt
from minirt.collectives.algorithms.all_reduce_native import (
    EVERYONE_REDUCES_LIMIT,
    LAST_REDUCES_LIMIT,
)
from minirt.collectives.algorithms.reducing_native import TILE_BYTES
from minirt.collectives.communicator_native import MAILBOX_BYTES


@pytest.mark.parametrize("size", [2, 3, 8, 24])
def test_jittered_calls_are_exact(client, size):
    machine, pick = Machine(client, (size, 1)), random.Random(size)
    limits = (
        MAILBOX_BYTES // 2,
        MAILBOX_BYTES,
        LAST_REDUCES_LIMIT,
        EVERYONE_REDUCES_LIMIT // size,
        TILE_BYTES * size,
    )
    script = [
        step(operation, limit // 8 + offset, a=pick.randrange(size))
        for operation in range(len(steps.COLLECTIVES))
        for limit in limits
        for offset in (-1, 0, 1)
    ]
    pick.shuffle(script)
    answer = machine.answer(script)

    def jittered():
        pauses = (step(steps.SLEEP, a=pick.randrange(300)), step(steps.NOTHING))
        return [each for call in script for each in (pauses[pick.random() > 0.1], call)]

    for _ in range(4):
        found = machine.run([], {position: jittered() for position in range(size)})
        np.testing.assert_array_equal(found, answer)


@pytest.mark.parametrize("length", [1, 5000])
def test_a_sum_is_folded_left_to_right_in_every_run(length):
    def kernel(x):
        totals = np.empty(200)
        for run in range(len(totals)):
            totals[run] = mrt.psum(x[0], "x")[-1]
        return totals

    x = np.repeat([[1e16], [1], [-1e16], [1], [3]], length, axis=1)
    assert set(np.concatenate(blocks_of(on_line(kernel, 5)(x)))) == {(((1e16 + 1) - 1e16) + 1) + 3}
