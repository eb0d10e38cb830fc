"""Streams, the throttle, poisoning and synchronous clients."""

import concurrent.futures
import queue
import sys
import traceback

import numpy as np
import pytest
from runtime_kernels import LONG, VECTOR, add_one, gated, load, put, result_of, run_on_ones
from support import wait_until

import minirt as mrt


@pytest.fixture
def pair():
    with mrt.Client(2) as client:
        yield client


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        yield threads


def inflight(client):
    return [device.inflight_computations for device in client.devices()]


def wait_until_in(function):
    """Until some thread is inside a function of that name."""

    def is_inside():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return any(frame.f_code.co_name == function for stack in stacks for frame, _ in stack)

    wait_until(is_inside)


def test_launches_on_one_stream_run_in_order(pair):
    executable = load(pair, gated)
    runs = [run_on_ones(executable, stream_id=7) for _ in range(20)]
    pair.devices()[0].transfer_to_infeed(tuple(np.arange(20.0)))
    assert [result_of(run) for run in runs] == [[1 + index] for index in range(20)]


def test_a_blocked_stream_holds_up_only_itself_and_what_needs_its_results(pair):
    plus_one = load(pair, add_one, devices=2)
    held = run_on_ones(load(pair, gated, devices=2), stream_id=1)
    behind = run_on_ones(plus_one, stream_id=1)
    dependent = plus_one.execute(held.outputs, stream_id=2)
    assert result_of(run_on_ones(plus_one)) == [2]
    assert not (held.future.done() or behind.future.done() or dependent.future.done())
    for device in pair.devices():
        device.transfer_to_infeed(10.0)
    assert [result_of(run, 1) for run in (held, behind, dependent)] == [[22], [2], [23]]


def test_a_failure_spreads_through_data_and_not_through_stream_order(pair):
    plus_one = load(pair, add_one)
    failing = run_on_ones(load(pair, gated))
    dependent, behind = plus_one.execute(failing.outputs), run_on_ones(plus_one)
    pair.devices()[0].transfer_to_infeed(-1.0)
    assert result_of(behind) == [2]
    with pytest.raises(ValueError, match="negative gate"):
        result_of(dependent)


def test_streams_have_a_limit(pair):
    executable = load(pair, add_one)
    for stream_id in range(64):
        run_on_ones(executable, stream_id=stream_id)
    with pytest.raises(mrt.ResourceExhaustedError, match="Reuse a stream_id"):
        run_on_ones(executable, stream_id=64)
    assert result_of(run_on_ones(executable, stream_id=63)) == [2]


def test_at_a_limit_of_two_the_third_call_blocks_and_then_resumes(pool):
    with mrt.Client(2, max_inflight_computations=2) as client:
        (first, second), executable = client.devices(), load(client, gated)
        runs = [run_on_ones(executable), run_on_ones(executable)]
        third = pool.submit(run_on_ones, executable, stream_id=1)
        wait_until_in("submit")
        assert result_of(load(client, add_one).execute([[put(second)]])) == [2, 3]
        assert not third.done() and inflight(client) == [2, 0]
        first.transfer_to_infeed(0.0)
        runs.append(third.result(LONG))
        assert inflight(client) == [2, 0]
        first.transfer_to_infeed((0.0, 0.0))
        assert [result_of(run) for run in runs] == [[1]] * 3
        assert inflight(client) == [0, 0]


def test_a_blocked_call_holds_no_unit_of_its_other_devices(pool):
    with mrt.Client(2, max_inflight_computations=1) as client:
        second = client.devices()[1]
        load(client, gated).execute([[put(second)]])
        both = pool.submit(run_on_ones, load(client, add_one, devices=2))
        wait_until_in("submit")
        assert result_of(run_on_ones(load(client, add_one))) == [2]
        assert not both.done()
        second.transfer_to_infeed(0.0)
        assert result_of(both.result(LONG), 1) == [2]


def test_closing_releases_a_blocked_call(pool):
    client = mrt.Client(1, max_inflight_computations=1)
    executable = load(client, gated)
    run_on_ones(executable)
    blocked = pool.submit(run_on_ones, executable)
    wait_until_in("submit")
    client.close(0)
    assert isinstance(blocked.exception(LONG), mrt.FailedPreconditionError)


ENDINGS = {
    "a raise": (ValueError, lambda run, device: device.transfer_to_infeed(-1.0)),
    "a wrong infeed": (ValueError, lambda run, device: device.transfer_to_infeed(np.ones(2))),
    "cancelling": (mrt.CancelledError, lambda run, device: run.cancel()),
    "poison": (KeyError, lambda run, device: device.poison_execution(0, KeyError())),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_launch_that_is_ended_returns_its_units(ending):
    error, end = ENDINGS[ending]
    with mrt.Client(2, max_inflight_computations=1) as client:
        for _ in range(3):
            run = run_on_ones(load(client, gated, devices=2))
            assert inflight(client) == [1, 1]
            end(run, client.devices()[1])
            assert isinstance(run.future.exception(LONG), error)
        wait_until(lambda: inflight(client) == [0, 0])


def test_a_launch_that_never_starts_returns_its_unit():
    with mrt.Client(1, max_inflight_computations=1, memory_limit=100) as client:
        [device], plus_one = client.devices(), load(client, add_one)
        manager = client.create_transfer_manager([mrt.ShapeSpec([1], np.float64)], device)
        failed_input = plus_one.execute([[manager.buffer(0)]])
        manager.set_error(0, OSError("no data"))
        of_one = load(client, add_one, (mrt.ShapeSpec([1], VECTOR.dtype),))
        wrong_length = of_one.execute(plus_one.execute([[put(device)]]).outputs)
        no_memory = plus_one.execute([[put(device, np.zeros(7))]])
        with pytest.raises(ValueError, match="dtype"):
            plus_one.execute([[put(device, [1])]])
        errors = [
            type(run.future.exception(LONG)) for run in (failed_input, wrong_length, no_memory)
        ]
        assert errors == [OSError, mrt.InvalidArgumentError, mrt.ResourceExhaustedError]
        wait_until(lambda: inflight(client) == [0])


def test_a_done_callback_launches_past_the_throttle():
    with mrt.Client(2, max_inflight_computations=1) as client:
        (first, second), runs = client.devices(), queue.SimpleQueue()
        executable = load(client, gated)
        run_on_ones(executable)
        trigger = executable.execute([[put(second)]]).future
        trigger.add_done_callback(lambda _: runs.put(run_on_ones(executable)))
        second.transfer_to_infeed(0.0)
        extra = runs.get(timeout=LONG)
        assert inflight(client) == [2, 0]
        first.transfer_to_infeed((0.0, 5.0))
        assert result_of(extra) == [6]


def test_threads_that_share_a_throttle_all_get_through(pool):
    with mrt.Client(3, max_inflight_computations=2) as client:

        def chain(devices):
            executable = load(client, add_one, devices=devices)
            run = run_on_ones(executable)
            for step in range(200):
                run = executable.execute(run.outputs, stream_id=step % 2)
                assert max(inflight(client)) <= 2
            return result_of(run)

        assert list(pool.map(chain, [1, 2, 3, 3], timeout=4 * LONG)) == [[202]] * 4


def test_poison_releases_peers_and_reaches_what_depends_on_the_launch(pair):
    first, second = pair.devices()
    plus_one = load(pair, add_one, devices=2)
    run = run_on_ones(load(pair, gated, devices=2), launch_id=7)
    dependent, unrelated = plus_one.execute(run.outputs), run_on_ones(plus_one, launch_id=8)
    first.transfer_to_infeed(0.0)  # it goes on into the collective, where it waits for the second
    assert second.poison_execution(7, OSError(5, "the link is down"))
    assert not first.poison_execution(7, KeyError("the first error stays"))
    for [output] in (*run.outputs, *dependent.outputs):
        with pytest.raises(OSError, match="the link is down") as info:
            output.to_numpy()
        assert info.value.errno == 5
    assert result_of(unrelated) == [2]


def test_poison_hits_every_unfinished_launch_with_that_id_on_that_device(pair):
    first, second = pair.devices()
    executable = load(pair, gated)
    finished = run_on_ones(load(pair, add_one), launch_id=7)
    finished.future.result(LONG)
    assert not first.poison_execution(7, KeyError())
    ahead = run_on_ones(executable, launch_id=1)
    queued = [run_on_ones(load(pair, add_one), launch_id=7) for _ in range(2)]
    elsewhere = executable.execute([[put(second)]], launch_id=7)
    assert not first.poison_execution(2, KeyError())
    assert first.poison_execution(7, mrt.Error("gone", code=mrt.StatusCode.DATA_LOSS))
    assert [run.future.exception(LONG).code for run in queued] == [mrt.StatusCode.DATA_LOSS] * 2
    for device in pair.devices():
        device.transfer_to_infeed(0.0)
    assert [result_of(run) for run in (finished, ahead, elsewhere)] == [[2], [1], [1, 2]]


def test_poison_takes_an_exception(pair):
    with pytest.raises(TypeError, match="must be an exception"):
        pair.devices()[0].poison_execution(0, "bad")


def test_a_synchronous_call_returns_when_its_launch_has_ended(pool):
    with mrt.Client(1, asynchronous=False) as client:
        [device], executable = client.devices(), load(client, gated)
        call = pool.submit(run_on_ones, executable)
        wait_until(lambda: inflight(client) == [1])
        assert not call.done()
        device.transfer_to_infeed(1.0)
        assert call.result(LONG).outputs[0][0].is_ready() and inflight(client) == [0]
        device.transfer_to_infeed(-1.0)
        with pytest.raises(ValueError, match="negative gate"):
            run_on_ones(executable)


def test_shard_map_is_synchronous_too():
    with mrt.Client(2, asynchronous=False) as client:
        mesh = mrt.make_mesh((2,), ("x",), devices=client.devices())
        total = mrt.shard_map(gated, mesh=mesh, in_specs=mrt.P("x"), out_specs=mrt.P())
        for device in client.devices():
            device.transfer_to_infeed((1.0, -1.0))
        assert total(np.ones(2)).is_ready()
        with pytest.raises(ValueError, match="negative gate"):
            total(np.ones(2))
