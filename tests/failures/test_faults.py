"""Faults inside a launch: each is a prompt error, and the client works afterwards."""

import concurrent.futures
import logging

import chaos
import numpy as np
import pytest
from collective_models import on_line
from failures import interpreter as steps
from failures.interpreter import LARGE, SMALL, Gate, InjectedError, Machine, step
from support import resident_bytes, wait_until

import minirt as mrt

every_collective = pytest.mark.parametrize(
    "operation", range(steps.MESSAGES), ids=steps.COLLECTIVES.__getitem__
)
# Small groups watch each other, and large ones count arrivals.
SHAPES = [(3, 1), (5, 2)]


@pytest.fixture(params=SHAPES, ids=str)
def machine(client, request):
    made = Machine(client, request.param)
    yield made
    script = [step(steps.PSUM, LARGE), step(steps.HALO_EXCHANGE, SMALL)]
    np.testing.assert_array_equal(made.run(script), made.answer(script))


@pytest.fixture
def gate(client):
    made = Gate()
    yield made
    made.open()
    client.synchronize()
    made.close()


@every_collective
def test_an_exception_reaches_the_caller_and_what_depends_on_it(machine, operation):
    for length in (SMALL, LARGE):
        script = [step(operation, length, a=1)]
        failed = machine.run(script, {1: [step(steps.RAISE, a=42)]})
        unrelated, dependent = machine.run(script), machine.run(script, carry=failed)
        for read in (lambda x: x.addressable_shards, np.asarray):
            for result in (failed, dependent):
                with pytest.raises(InjectedError) as caught:
                    read(result)
                assert caught.value.args == (1, 42)
                assert "device 1 by kernel interpret" in caught.value.__notes__[0]
        np.testing.assert_array_equal(unrelated, machine.answer(script))


def test_the_error_does_not_wait_for_a_busy_peer(machine, gate):
    result = machine.run([step(steps.BARRIER)], {0: [gate.hold], 2: [step(steps.RAISE)]})
    with pytest.raises(InjectedError):
        result.block_until_ready()
    gate.open()


def test_a_kernel_cannot_swallow_an_abort(machine):
    forever = [step(steps.SWALLOW), *[step(steps.PSUM, SMALL)] * 50]
    with pytest.raises(InjectedError):
        machine.run(forever, {2: [step(steps.RAISE)]}).block_until_ready()


def test_only_a_failure_that_nobody_looks_at_is_logged(machine, caplog):
    with pytest.raises(InjectedError):
        machine.run([step(steps.RAISE, a=111)]).block_until_ready()
    machine.run([step(steps.RAISE, a=222)])
    wait_until(lambda: "222" in caplog.text)
    assert "111)" not in caplog.text


@every_collective
def test_an_early_return_is_named(machine, operation):
    name = steps.COLLECTIVES[operation].replace("pmax", "psum")
    name = "all_reduce" if name in ("psum", "psum in place") else name
    result = machine.run([step(operation, SMALL, a=1)], {1: [step(steps.RETURN)]})
    with pytest.raises(mrt.DeadlockError, match=f"Device 1 returned while .* in {name}"):
        result.block_until_ready()


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        (step(steps.PSUM, SMALL + 1), r"int64\[4\]"),
        (step(steps.PSUM, LARGE), r"int64\[5000\]"),
        (step(steps.PMAX, SMALL), "op='max'"),
        (step(steps.PSUM_OF_FLOATS, SMALL), r"float64\[3\]"),
        (step(steps.ALL_GATHER, SMALL), "all_gather"),
        (step(steps.BARRIER), "barrier"),
        (step(steps.PPERMUTE, SMALL, a=1), "ppermute"),
    ],
)
def test_a_mismatch_shows_both_sides(machine, odd, text):
    result = machine.run([step(steps.PSUM, SMALL)], {2: [odd]})
    with pytest.raises(mrt.CollectiveMismatchError, match=f"device 2, call 1: .*{text}") as caught:
        result.block_until_ready()
    assert "all_reduce(int64[3], op='sum')" in str(caught.value)


@pytest.mark.parametrize("operation", [steps.PSUM, steps.PPERMUTE, steps.HALO_EXCHANGE])
def test_a_cycle_is_a_deadlock_that_lists_the_waits(client, operation):
    order = [step(operation, SMALL, group=group, a=1) for group in (steps.REPLICA, steps.PARTITION)]
    run = Machine(client, (2, 2)).execute(order, {1: order[::-1], 2: order[::-1]})
    with pytest.raises(mrt.DeadlockError) as caught:
        run.future.result(30)
    for waiter, awaited in ((0, 2), (2, 3), (3, 1), (1, 0)):
        assert f"device {waiter} waits for device {awaited} in" in str(caught.value)


def test_a_shortened_list_of_waits_begins_with_the_cycle(client):
    sources = [*range(1, 24), 22]
    scripts = {at: [step(steps.RECEIVE, SMALL, a=source)] for at, source in enumerate(sources)}
    with pytest.raises(mrt.DeadlockError, match=r"cycle.(\n.* for device 2[23] .*){2}"):
        Machine(client, (24, 1)).execute([], scripts).future.result(30)


def test_a_slow_device_finishes_after_one_warning(client, gate, caplog, monkeypatch):
    monkeypatch.setenv("MINIRT_SLOW_WARNING", "0.05")
    machine, script = Machine(client, (3, 1)), [step(steps.PSUM, SMALL)]
    result = machine.run(script, {2: [gate.hold, step(steps.SLEEP, a=200_000), *script]})
    wait_until(lambda: caplog.records)
    gate.open()
    np.testing.assert_array_equal(result, machine.answer(script))
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "devices 0, 1 wait for device 2 in all_reduce" in record.getMessage()


@every_collective
def test_collective_timeout_makes_a_long_wait_an_error(operation, gate):
    with mrt.Client(2, collective_timeout=0.05) as client:
        result = Machine(client, (2, 1)).run([step(operation, SMALL, a=1)], {1: [gate.hold]})
        with pytest.raises(TimeoutError, match="device 0 waits for device 1"):
            result.block_until_ready()
        gate.open()


def test_cancel_stops_a_launch_at_its_next_collective(machine, gate):
    run = machine.execute([step(steps.PSUM, LARGE), step(steps.REPEAT)])
    queued = machine.execute([gate.hold])
    assert queued.cancel()
    assert run.cancel()
    for each in (run, queued):
        with pytest.raises(concurrent.futures.CancelledError):
            each.outputs[0][0].to_numpy()
        assert not each.cancel()


@pytest.mark.parametrize("operation", chaos.BREAKABLE, ids=steps.COLLECTIVES.__getitem__)
def test_one_members_bad_argument_fails_all(machine, operation):
    result = machine.run([step(operation, LARGE, a=1)], {1: [step(operation, LARGE, a=1, b=1)]})
    with pytest.raises(ValueError, match="on device 1:"):
        result.block_until_ready()


def test_an_allocation_that_fails_is_a_memory_error(machine):
    result = machine.run([step(steps.BARRIER)], {0: [step(steps.PSUM, 2**50)]})
    with pytest.raises(MemoryError, match="Device 0 cannot fit") as caught:
        result.block_until_ready()
    assert caught.value.code == mrt.StatusCode.RESOURCE_EXHAUSTED


def _divide(temporary, by):
    return len(temporary) // by


def test_failing_launches_leak_no_arrays():
    def kernel(x):
        temporary = x + 1
        return mrt.psum(temporary[:1], "x") + _divide(temporary, mrt.axis_index("x"))

    def fail():
        with pytest.raises(ZeroDivisionError):
            launch(np.ones(2_500_000)).block_until_ready()

    launch = on_line(kernel, 2)
    fail()
    before = resident_bytes()
    for _ in range(200):
        fail()
    assert resident_bytes() - before < 200e6


def test_host_threads_on_overlapping_meshes_with_printing_kernels(capsys):
    def launch_many(machine):
        results = [machine.run([step(steps.PRINT, a=5), *script]) for _ in range(100)]
        return all(np.array_equal(result, machine.answer(script)) for result in results)

    script = [step(steps.PSUM, SMALL)]
    with mrt.Client(4, max_inflight_computations=2) as client:
        machines = [Machine(client, (3, 1), ids) for ids in ([0, 1, 2], [3, 2, 1], [2, 0, 3])]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert all(pool.map(launch_many, machines))
    assert capsys.readouterr().out.count("5") == 900


def test_chaos_on_many_devices():
    outcomes, _ = chaos.run(160, seed=1, devices=256)
    assert outcomes.total() == 160 > outcomes["answer"] > 0


def test_chaos():
    outcomes, interrupts = chaos.run(2500, seed=0)
    assert interrupts > 0
    assert outcomes.total() == 2500
    assert len(outcomes) == 6


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_an_absurd_device_count_is_refused(count):
    with pytest.raises(ValueError, match="the limit is 1 to 16384"):
        mrt.Client(count)


def test_1024_devices():
    script = [step(operation, SMALL, a=1) for operation in (steps.PSUM, steps.PPERMUTE)]
    with mrt.Client(1024) as client:
        machine = Machine(client, (32, 32))
        np.testing.assert_array_equal(machine.run(script), machine.answer(script))
