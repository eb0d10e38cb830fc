import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
from runtime_kernels import LONG, add_one, load, put, result_of, run_on_ones
from support import wait_until

import minirt as mrt

SIX = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def pair():
    with mrt.Client(2, max_inflight_computations=1) as client:
        yield client


def converse(x):
    mrt.send(x + mrt.axis_index(), 1)
    answer = mrt.recv(np.empty((3, 2)).T, 2)
    mrt.send(answer.sum(), 3)
    return answer


def ignore(device, array):
    pass


def start(client, answer=lambda device: SIX, *, first=ignore, devices=1):
    executable = load(client, converse, devices=devices)
    return run_on_ones(executable, send_callbacks={1: first, 3: ignore}, recv_callbacks={2: answer})


def test_callbacks_get_their_device_and_channel(pair):
    sent = []
    run = run_on_ones(
        load(pair, converse, devices=2),
        send_callbacks={
            channel: lambda device, x, channel=channel: sent.append((channel, device.id, x))
            for channel in (1, 3)
        },
        recv_callbacks={2: lambda device: SIX * (device.id + 1)},
    )
    assert [result_of(run, 0), result_of(run, 1)] == [SIX.tolist(), (2 * SIX).tolist()]
    assert sorted((channel, who, x.tolist()) for channel, who, x in sent) == [
        (1, 0, [1]),
        (1, 1, [2]),
        (3, 0, 15),
        (3, 1, 30),
    ]


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: np.asfortranarray(SIX),
        lambda _: SIX.tobytes(),
        lambda _: (SIX.tobytes()[start : start + 5] for start in range(0, 55, 5)),
        lambda _: list(SIX),
        lambda device: put(device, SIX),
    ],
)
def test_recv_takes_arrays_and_chunks(pair, answer):
    assert result_of(start(pair, answer)) == SIX.tolist()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (SIX.T, r"returned float64 of shape \(3, 2\)"),
        (SIX.astype(np.int64), "returned int64"),
        ([bytes(40)], "48 bytes, but the callback's chunks came to 40"),
        (itertools.repeat(bytes(7)), "came to at least 49"),
        ([1.0] * 6, "must be bytes"),
        (None, "returned None"),
    ],
)
def test_a_wrong_answer_fails_the_launch(pair, answer, message):
    with pytest.raises(mrt.Error, match=message) as caught:
        start(pair, lambda _: answer).future.result(LONG)
    assert caught.value.code == mrt.StatusCode.INVALID_ARGUMENT


def test_a_missing_channel_fails_the_launch(pair):
    executable = load(pair, converse)
    with pytest.raises(mrt.NotFoundError, match="send on channel 1"):
        run_on_ones(executable).future.result(LONG)
    with pytest.raises(mrt.NotFoundError, match="recv on channel 2"):
        run_on_ones(executable, send_callbacks={1: ignore, 2: ignore}).future.result(LONG)


def test_a_callback_that_raises_fails_the_launch_with_its_error(pair):
    def refuse(device, array):
        raise PermissionError("not now")

    with pytest.raises(PermissionError, match="not now") as caught:
        start(pair, first=refuse).outputs[0][0].to_numpy()
    notes = "\n".join(caught.value.__notes__)
    assert "send callback of channel 1, for device 0" in notes
    assert "in refuse" in notes
    assert result_of(start(pair)) == SIX.tolist()


def test_callbacks_of_different_devices_can_wait_for_each_other(pair):
    both = threading.Barrier(2)
    run = start(pair, first=lambda device, array: both.wait(LONG), devices=2)
    assert result_of(run, 1) == SIX.tolist()


def test_a_callback_can_launch_past_the_throttle(pair):
    increment = load(pair, add_one)

    def answer(device):
        run = increment.execute([[put(device, SIX.ravel())]], stream_id=1)
        return np.reshape(result_of(run), (2, 3))

    assert result_of(start(pair, answer)) == (SIX + 1).tolist()


def test_a_launch_can_be_cancelled_while_its_callback_blocks(pair):
    entered, may_answer, answered = threading.Event(), threading.Event(), threading.Event()

    def answer(device):
        entered.set()
        may_answer.wait(LONG)
        yield SIX.tobytes()
        answered.set()

    run = start(pair, answer)
    assert entered.wait(LONG)
    assert run.cancel()
    assert result_of(start(pair)) == SIX.tolist()
    may_answer.set()
    assert answered.wait(LONG)
    assert run.future.cancelled()


def test_callbacks_are_let_go_when_the_launch_ends(pair):
    def answer(device):
        return SIX

    reference = weakref.ref(answer)
    start(pair, answer)
    del answer
    wait_until(lambda: (gc.collect(0), reference() is None)[1])


@pytest.mark.parametrize("callbacks", [[ignore], {1: "ignore"}, {"one": ignore}])
def test_bad_callbacks_are_refused_at_the_call(pair, callbacks):
    with pytest.raises(mrt.ArgumentTypeError, match="send_callbacks"):
        run_on_ones(load(pair, converse), send_callbacks=callbacks)
