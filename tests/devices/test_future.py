import asyncio
import concurrent.futures
import contextlib
import gc
import queue
import sys
import threading

import pytest
from runtime_kernels import LONG, add_one, gated, load, put, result_of, run_on_ones
from support import wait_until

import minirt as mrt


@pytest.fixture
def trio():
    with mrt.Client(3) as client:
        yield client


def hold(device):
    """The future of a launch that runs until its device is fed."""
    return load(device.client, gated).execute([[put(device)]]).future


def test_a_wait_times_out_and_the_launch_goes_on(trio):
    device = trio.devices()[0]
    future = hold(device)
    for wait in (future.result, future.exception):
        with pytest.raises(TimeoutError) as info:
            wait(timeout=0.001)
        assert info.value.code == mrt.StatusCode.DEADLINE_EXCEEDED
    assert future.running() and not future.done()
    device.transfer_to_infeed(0.0)
    assert (future.result(LONG), future.exception(0)) == (None, None)
    assert future.done() and not (future.running() or future.cancel() or future.cancelled())


def test_as_completed_follows_the_order_of_ending(trio):
    devices = trio.devices()
    futures = [hold(device) for device in devices]
    completed = concurrent.futures.as_completed(futures, LONG)
    for index in (2, 0, 1):
        devices[index].transfer_to_infeed(0.0)
        assert next(completed) is futures[index]


def test_wait_has_its_three_modes_and_mixes_with_other_futures(trio):
    devices, foreign = trio.devices(), concurrent.futures.Future()
    futures = [*map(hold, devices), foreign]
    assert concurrent.futures.wait(futures, 0).done == set()
    devices[0].transfer_to_infeed(0.0)
    assert concurrent.futures.wait(futures, LONG, "FIRST_COMPLETED").done == {futures[0]}
    devices[1].transfer_to_infeed(-1.0)
    assert concurrent.futures.wait(futures, LONG, "FIRST_EXCEPTION").done == set(futures[:2])
    assert isinstance(futures[1].exception(), ValueError)
    foreign.set_result(None)
    assert futures[2].cancel()
    assert concurrent.futures.wait(futures, LONG).not_done == set()
    assert [future.cancelled() for future in futures] == [False, False, True, False]


def test_callbacks_run_once_in_order_and_outlive_the_callers_references(trio, caplog):
    device, calls = trio.devices()[0], queue.SimpleQueue()
    future = hold(device)
    future.add_done_callback(lambda done: calls.put(("first", type(done.exception()))))
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: calls.put(("last", done.done())))
    del future
    gc.collect()
    assert calls.empty()
    device.transfer_to_infeed(-1.0)
    assert [calls.get(timeout=LONG) for _ in range(2)] == [("first", ValueError), ("last", True)]
    trio.close()
    assert calls.empty() and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("step", ["notify_all", "_invoke_callbacks"])  # the last of set_result
def test_ctrl_c_in_the_thread_that_sees_the_end_first_loses_no_callback(trio, monkeypatch, step):
    device, calls, has_seen = trio.devices()[0], queue.SimpleQueue(), threading.Event()
    service = device.scheduler.start()
    notify = service._notify
    monkeypatch.setattr(service, "_notify", lambda each: (has_seen.wait(LONG), notify(each)))
    future = hold(device)
    future.add_done_callback(calls.put)

    def interrupt(frame, *_):
        if frame.f_code.co_name == step:
            raise KeyboardInterrupt

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        awaited = pool.submit(asyncio.run, asyncio.wait_for(future, LONG))
        wait_until(lambda: len(future._done_callbacks) == 2)
        device.transfer_to_infeed(0.0)
        sys.settrace(interrupt)  # as a signal does, it reaches this thread only
        with contextlib.suppress(KeyboardInterrupt):
            future.result()
        sys.settrace(None)
        has_seen.set()
        assert (calls.get(timeout=LONG), awaited.result()) == (future, None)


def test_a_callback_on_a_done_future_runs_at_once(trio):
    future, calls = put(trio.devices()[0]).ready_future(), []
    future.add_done_callback(lambda done: calls.append((done, threading.current_thread())))
    assert calls == [(future, threading.current_thread())]


def test_a_callback_can_launch_and_wait(trio):
    device, results = trio.devices()[0], queue.SimpleQueue()
    executable = load(trio, add_one)
    hold(device).add_done_callback(lambda _: results.put(result_of(run_on_ones(executable))))
    device.transfer_to_infeed(0.0)
    assert results.get(timeout=LONG) == [2]


def test_awaiting_leaves_the_event_loop_free(trio):
    devices = trio.devices()

    async def feed():
        await asyncio.sleep(0)
        for device, gate in zip(devices, (0.0, -1.0, 0.0), strict=True):
            device.transfer_to_infeed(gate)

    async def main():
        first, second, third = map(hold, devices)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first, 0.001)
        awaited = first, second, asyncio.wrap_future(third), feed()
        return await asyncio.gather(*awaited, return_exceptions=True)

    outcomes = asyncio.run(main())
    assert [type(each) for each in outcomes] == [type(None), ValueError, type(None), type(None)]


def test_a_future_asked_for_as_its_launch_ends_is_still_resolved(trio):
    executable, argument = load(trio, add_one), put(trio.devices()[0])
    futures = [executable.execute([[argument]]).future for _ in range(2000)]
    assert concurrent.futures.wait(futures, LONG).not_done == set()


def test_a_launch_makes_no_future_and_no_mail_unless_asked(trio, monkeypatch):
    device, executable = trio.devices()[0], load(trio, gated)
    service, mail = trio.scheduler.start(), []
    handle = service._handle
    monkeypatch.setattr(service, "_handle", lambda *note: (mail.append(note), handle(*note)))
    unasked, asked = run_on_ones(executable), run_on_ones(executable).future
    device.transfer_to_infeed((0.0, 0.0))
    concurrent.futures.wait([asked], LONG)
    assert len(mail) == 1
    assert not any(isinstance(value, mrt.Future) for value in vars(unasked).values())
