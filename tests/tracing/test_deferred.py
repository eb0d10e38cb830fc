"""Deferred execution: what is fused, and that a program cannot tell."""

import gc
import itertools
import os
import signal
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from benchmarks import numpy_programs
from minirt.tracing import deferred, replay, steps, tape_tree

DATA = np.random.default_rng(0).random((400, 400))


@pytest.fixture(autouse=True)
def one_device(mesh):
    with mrt.set_mesh(None):
        yield


@pytest.fixture
def compiled(monkeypatch):
    """The name of each tape that is compiled."""
    names, trace = [], replay.trace_function

    def noting(name, *arguments, **options):
        names.append(name)
        return trace(name, *arguments, **options)

    monkeypatch.setattr(replay, "trace_function", noting)
    return names


def relax(u, count):
    inner = u[1:-1, 1:-1]
    for step in range(count):
        inner[...] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u[0] = step / 7
    return u


def test_a_loop_is_one_program_with_numpys_bits(compiled):
    assert_array_equal(relax(mnp.asarray(DATA), 30), relax(DATA.copy(), 30))
    assert compiled == ["add multiply assign"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16, np.int64])
def test_a_call_that_comes_again_keeps_its_own_arguments(dtype, monkeypatch):
    def churn(xp):
        x, totals = xp.array((DATA * 100).astype(dtype)), []
        for n in range(24):
            y = xp.roll(x + 1, n % 3 - 1, axis=n % 2) - xp.roll(x, (1, n % 2), (0, 1))
            y = xp.where(y > n, y, n % 2) + xp.clip(x, n / 8, 50.0).astype(dtype)
            x = np.dtype(dtype).type(1) + y % 100
            totals += [xp.max(x, axis=(None, 0)[n % 2]), xp.zeros_like(x[0, 0] + 1)]
        return x, *totals

    again, found = deferred.defer_again, []
    monkeypatch.setattr(tape_tree, "_PATIENCE", 10**15)
    monkeypatch.setattr(deferred, "defer_again", lambda *a: found.append(again(*a)) or found[-1])
    for ours, theirs in zip(churn(mnp), churn(np), strict=True):
        assert_array_equal(ours, theirs, strict=True)
        assert ours.is_scalar == isinstance(theirs, np.generic)
    assert any(type(each) is mrt.Array for each in found)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex128, np.int8, np.uint8, bool])
def test_a_number_that_a_loop_assigns_is_converted_as_in_numpy(dtype, monkeypatch):
    def fill(xp):
        x, errors = xp.zeros(DATA.shape, dtype), []
        for n, value in enumerate([0, 1, 0.1, np.float64(2.7), -1, 300, np.nan, 2**70, True] * 4):
            x[1:] = xp.maximum(x[:-1], x[1:])
            try:
                x[n::36] = value
            except (OverflowError, ValueError) as error:
                errors.append((n, type(error)))
            x[:] = xp.roll(x, 1, 0)
        return x, errors

    monkeypatch.setattr(tape_tree, "_PATIENCE", 10**15)
    with np.errstate(all="ignore"):
        (ours, our_errors), (theirs, their_errors) = fill(mnp), fill(np)
    assert_array_equal(ours, theirs, strict=True)
    assert our_errors == their_errors


def test_a_fill_value_wraps_around_as_in_numpy():
    def borders(xp):
        x = xp.array((DATA * 9).astype(np.uint8))
        for _ in range(12):
            x = xp.pad(x + xp.full_like(x, -1.0), 1, constant_values=-1)[:-2, :-2]
        return x

    assert_array_equal(borders(mnp), borders(np), strict=True)
    assert_array_equal(mrt.jit(mnp.full_like)(np.zeros(1, np.uint8), 300.5), [44])


def test_what_is_seen_once_is_not_compiled(compiled):
    x = mnp.asarray(DATA)
    for n in range(300, 400, 10):
        assert_array_equal(x[:n] * 2 + 1, DATA[:n] * 2 + 1)
    assert not compiled


def test_a_copy_is_compiled_only_if_it_transposes(compiled):
    data = np.random.default_rng(1).random((1100, 1000))
    x = mnp.asarray(data)
    for _ in range(4):
        assert_array_equal(x[1:].copy(), data[1:])
    assert not compiled
    for _ in range(4):
        assert_array_equal(mnp.ascontiguousarray(x.T), data.T)
    assert compiled == ["copy"]


def test_indices_and_slice_bounds_are_operands(compiled):
    def sweep(x):
        for k in range(1, len(x)):
            x[k, 1:] += (x[k - 1, :-1] - x[-k, 1:]) * (k / 100)
        return x

    data = np.random.default_rng(1).random((60, 200_000))
    assert_array_equal(sweep(mnp.asarray(data)), sweep(data.copy()))
    assert len(compiled) in (1, 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("stack", lambda xp, x: xp.array([x, x > 1, x.T])),
        ("matmul", lambda xp, x: x @ x[:, :1]),
        ("dot", lambda xp, x: xp.dot(x.reshape(-1, 4), [1.0, 2.0, 3.0, 4.0])),
        ("dot", lambda xp, x: x.astype(int).dot(x.astype("i4")[:, :9])),
        ("vdot", lambda xp, x: xp.vdot(x * 1j, x[::-1].ravel())),
        ("einsum", lambda xp, x: xp.einsum("ij,ji->i", x, x)),
        ("argmax", lambda xp, x: xp.where(x > 1.99, np.nan, x.round(1)).argmax(axis=1)),
        ("repeat", lambda xp, x: xp.repeat(xp.tile(x, 2), 3, axis=0).cumsum(1)),
        ("irfft2", lambda xp, x: xp.fft.irfft2(xp.fft.rfft2(x) * 2)),
    ],
)
def test_a_function_fuses_with_what_computes_its_operand(compiled, name, call):
    x = mnp.asarray(DATA)
    for _ in range(8):
        found = np.array(call(mnp, mnp.exp(x) - x))
    np.testing.assert_allclose(found, call(np, np.exp(DATA) - DATA), rtol=1e-12, strict=True)
    assert {"exp", name} <= {*compiled[-1].split()}


def test_a_large_array_of_numpys_is_copied_to_the_tape_if_it_is_broadcast(compiled):
    points, centres = DATA.reshape(-1, 1, 4).copy(), mnp.asarray(DATA[:8, :4])
    for _ in range(4):
        expected = abs(points - DATA[:8, :4]).max(axis=2)
        found = abs(points - centres).max(axis=2)
        points += 1
        assert_array_equal(found, expected)
    assert compiled == ["subtract absolute max"]


def test_short_passes_share_a_tape_unless_each_has_a_new_operand(monkeypatch):
    lengths, run = [], replay.run
    monkeypatch.setattr(replay, "run", lambda *a: (lengths.append(len(a[0].path())), run(*a)))
    total, rng = mnp.zeros(3_000_000), mnp.random.default_rng(0)
    for _ in range(16):
        total += 1
    assert (float(total[0]), lengths) == (16, [16])
    for _ in range(3):
        total += rng.integers(1, 2, total.size)
    assert (float(total[0]), lengths) == (19, [16, 1, 1, 1])


def test_a_formula_is_fused_although_the_steps_before_it_gain_nothing(monkeypatch):
    expected = [*itertools.islice(numpy_programs.lattice_boltzmann(), 43)]
    monkeypatch.setattr(numpy_programs, "np", mnp)
    results = map(float, numpy_programs.lattice_boltzmann())
    found = [*itertools.islice(results, 40)]
    with mrt.profile() as profile:
        found += itertools.islice(results, 3)
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert {row.name for row in profile.host_operations()} <= {"roll", "assign"}
    assert any("multiply" in row.name for row in profile.operations())


def test_many_lines_that_gain_nothing_all_stop_waiting_within_a_few_passes(monkeypatch):
    tapes, run = [], replay.run
    monkeypatch.setattr(replay, "run", lambda *a: (tapes.append(a[0]), run(*a)))
    lines = compile("".join(f"total += float((x * {n} + x)[3])\n" for n in range(20)), "", "exec")
    names = {"x": mnp.ones(20_000), "total": 0}
    for _ in range(20):
        tapes.clear()
        exec(lines, names)
    assert (names["total"], tapes) == (20 * sum(range(1, 21)), [])


def test_temporaries_die_without_the_collector(monkeypatch):
    """A value that only a cycle refers to would be stored, as the collector's timing has it."""
    kept, run = [], replay.run
    monkeypatch.setattr(replay, "run", lambda *given: (kept.append(given[1]), run(*given)))
    x = mnp.asarray(DATA)
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            found = mnp.where(mnp.roll(x + 1, 1) > 1.5, x * 2, 0).sum(0).tolist()
        transient = weakref.ref(y := x + 1)
        mnp.unwrap(y @ x)
        del y
        assert transient() is None
    finally:
        gc.enable()
    assert len(kept[2]) == 1
    np.testing.assert_allclose(found, np.where(np.roll(DATA, 1) > 0.5, DATA * 2, 0).sum(0))


def test_reads_and_branches_see_program_order():
    def program(xp, x):
        seen, weights = [], np.ones(400)
        while x.max() > 0.5:
            before = x.copy()
            x *= weights
            weights *= 0.9
            x[x < 0.1] = 0
            seen.append((before - x, float(x[3, 3]), len(x[x > 0.3])))
        return seen

    found, expected = program(mnp, mnp.asarray(DATA)), program(np, DATA.copy())
    assert [each[1:] for each in found] == [each[1:] for each in expected]
    assert_array_equal([each[0] for each in found], [each[0] for each in expected])


def test_a_kernel_sees_program_order():
    x = mnp.asarray(DATA)
    x += 1
    doubled = mrt.kernel(lambda x: 2 * x, interpret=True)(x)
    x -= 5
    assert_array_equal(doubled, 2 * (DATA + 1))


def test_a_failed_operand_spoils_only_what_depends_on_it():
    x = mnp.asarray(DATA)
    failed = mrt.jit(lambda x, rows: x[rows])(x, np.arange(400) + 1)
    spoilt = failed + x
    x += 1
    assert_array_equal(x, DATA + 1)
    with pytest.raises(IndexError):
        np.asarray(spoilt)


def test_call_by_call_needs_no_more_memory_than_numpy(monkeypatch):
    def peak(x):
        tracemalloc.start()
        try:
            np.asarray(np.sqrt(x * 2 + 1) - (x / 3 + 4) * x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(replay, "_TO_COMPILE", 10**15)
    assert peak(mnp.asarray(DATA)) <= peak(DATA) + 100_000


def test_ctrl_c_in_a_tape_leaves_whole_steps():
    def add_one(x):
        x += 1
        if x.size > 1:  # NumPy is first asked about a sample.
            os.kill(os.getpid(), signal.SIGINT)

    x = mnp.asarray(DATA)
    step = steps.Step("add", None, add_one, writes=True, is_elementwise=True)
    deferred.perform(step, [x])
    x *= 2
    with pytest.raises(KeyboardInterrupt):
        x.block_until_ready()
        threading.Event().wait(60)  # After an earlier test's donation, it is put off for a moment.
    assert_array_equal(x, (DATA + 1) * 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_go_on():
    x = relax(mnp.asarray(DATA), 30)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(float(relax(x, 3)[5].sum()) != relax(relax(DATA.copy(), 30), 3)[5].sum()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
