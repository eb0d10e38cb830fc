"""The benchmark's own judgement: which answers are wrong, and which time counts."""

import numpy as np

from benchmarks.cases import Case, Measurement
from benchmarks.one_device.trials import count_wrong
from benchmarks.results import Results

CASE = Case("mlp_training", 1)


def test_an_answer_is_compared_with_the_peers():
    x = np.linspace(-1, 1, 9, dtype=np.float32)
    assert count_wrong(CASE, {0: x + np.float32(1e-6)}, {0: x}) == 0
    assert count_wrong(CASE, {0: np.where(x > 0.6, np.nan, x)}, {0: x}) == 2
    assert count_wrong(CASE, {0: x + np.float32(0.01)}, {0: x}) == 9
    assert count_wrong(CASE, {0: x.astype(float)}, {0: x}) == count_wrong(CASE, {}, {0: x}) == 9
    assert count_wrong(CASE, {0: np.array([10**9, 1])}, {0: np.array([10**9 + 1, 1])}) == 1


def test_rounds_are_pooled_and_a_wrong_answer_stays():
    results = Results("", [])
    for samples in ((1.0,), (5.0, 6.0)):
        results.add(Measurement("minirt", CASE, samples))
    assert results.seconds("minirt", CASE) == 5
    for wrong in (3, 0):
        results.add(Measurement("minirt", CASE, (1.0,), wrong))
    assert results.seconds("minirt", CASE) is None
