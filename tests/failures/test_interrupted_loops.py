"""After Ctrl-C, a loop's state is what some number of its steps made."""

import contextlib
import os
import random
import signal
import time

import numpy as np
import pytest
from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from support import run_python

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.compile.kernels.numba_internals import numba_lock
from minirt.core.interrupts import Held
from minirt.devices.execution import stopping
from minirt.tracing import replay

LONG = 60


@pytest.fixture(autouse=True)
def _alarm_is_ctrl_c():
    numbers = signal.SIGALRM, signal.SIGINT, signal.SIGTERM
    before = {number: signal.getsignal(number) for number in numbers}
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in before.items():
        signal.signal(number, handler)


def add_one(x, y, seconds):
    mrt.sleep(seconds)
    x += mrt.pmax(1.0)
    y += 1
    return x, y


def stepper(client, **options):
    mesh = mrt.make_mesh(2, "x", devices=client.devices())
    specs = {"in_specs": (P("x"), P("x"), P()), "out_specs": (P("x"), P("x"))}
    step = mrt.shard_map(add_one, mesh=mesh, donate_argnums=(0, 1), **specs, **options)
    return step, step(np.zeros(4), np.zeros(4), 0.0)


def interrupt_wait_for(array):
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            while True:
                array.block_until_ready()
        finally:  # the launch's own error may come first
            signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.parametrize(
    ("asynchronous", "seconds", "trials"), [(True, 0.0, 200), (True, 0.002, 5), (False, 0.15, 3)]
)
def test_donated_state_survives(asynchronous, seconds, trials):
    chance = random.Random(0).random
    with mrt.Client(2, asynchronous=asynchronous) as client:
        step, (x, y) = stepper(client)
        time.sleep(0.02)  # a handler that was just set is found within this time
        for _ in range(trials):
            x, y = step(x, y, 0.0)
            before = np.asarray(x)[0]
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + 1e-3 * chance())
                while True:
                    x, y = step(x, y, seconds)
            (value,) = {*np.asarray(x), *np.asarray(y)}
            assert value >= before


def test_donated_state_survives_a_stall_before_its_assignment():
    def stalled(state):
        time.sleep(0.15)
        signal.raise_signal(signal.SIGALRM)
        os.system("sleep 0.3")  # no handler runs meanwhile, as when another process has the core
        return state

    with mrt.Client(2) as client:
        step, state = stepper(client)
        time.sleep(0.02)
        with pytest.raises(KeyboardInterrupt):
            while True:
                state = stalled(step(*state, 0.0))
        assert np.asarray(state[0]).tolist() == [2] * 4


def test_an_eager_loop_keeps_its_state():
    u = mnp.zeros(10**6)
    u += 1
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            while True:
                u += 1
        assert len(np.unique(np.asarray(u))) == 1


def test_ctrl_c_just_after_a_donation_ends_a_blocking_call():
    with mrt.Client(2) as client:
        step, state = stepper(client)
        time.sleep(0.02)
        state = step(*state, 0.0)
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            time.sleep(LONG)
        assert time.monotonic() - start < LONG


def test_each_launch_has_the_whole_grace_and_one_past_it_is_stopped(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 1.0)
    with mrt.Client(2) as client:
        step, state = stepper(client)
        for _ in range(25):
            state = step(*state, 0.05)
        endless = [step(np.zeros(4), np.zeros(4), 1e6)[0] for _ in range(3)]
        interrupt_wait_for(endless[-1])
        assert np.asarray(state[0]).tolist() == [26] * 4
        for result in endless:
            with pytest.raises(mrt.CancelledError, match="Ctrl-C, after"):
                result.block_until_ready()


def test_a_step_that_is_known_to_be_long_may_end(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.01)
    with mrt.Client(2) as client:
        step, state = stepper(client)
        state = step(*state, 0.5)
        state[0].block_until_ready()
        state = step(*state, 0.4)
        interrupt_wait_for(state[0])
        assert np.asarray(state[0]).tolist() == [3] * 4


def test_only_an_array_program_with_a_loop_is_cancelled(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0)
    monkeypatch.setattr(stopping, "_GRACE_PER_LONGEST_RUN", 0)
    monkeypatch.setattr(stopping, "SECOND_PRESS_SECONDS", LONG)
    straight = mrt.jit(lambda x: mnp.sin(x) + 1)
    endless = mrt.jit(lambda x: mrt.while_loop(lambda v: v[0] > -1, lambda v: mnp.sin(v) + 1, x))
    x, expected = mnp.zeros(10**6), 0.0
    for _ in range(20):
        x, expected = straight(x), np.sin(expected) + 1
    stopped = endless(x)
    interrupt_wait_for(stopped)
    np.testing.assert_allclose(np.asarray(x), expected)
    with pytest.raises(mrt.CancelledError, match="Ctrl-C"):
        stopped.block_until_ready()


def test_a_second_ctrl_c_stops_the_launch_at_once(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", LONG)
    monkeypatch.setattr(stopping, "SECOND_PRESS_SECONDS", 0.005)
    with mrt.Client(2) as client:
        step, state = stepper(client)
        x, _ = step(*state, 1e6)
        interrupt_wait_for(x)
        with pytest.raises(mrt.CancelledError, match="second Ctrl-C"):
            while True:
                interrupt_wait_for(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_compilers_locks_are_never_left_held():
    chance = random.Random(0).random
    for _ in range(500):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + 2e-4 * chance())
            for _ in range(1000):  # Python drops an interrupt that comes in a finalizer
                with numba_lock, global_compiler_lock:
                    llvm.ffi.lib.LLVMPY_GetVersionInfo()
        except KeyboardInterrupt:
            pass
        assert not llvm.ffi.lib._lock._lock._is_owned() and not global_compiler_lock.is_locked()


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM, signal.SIGTERM])
def test_a_signal_waits_for_deferred_work(monkeypatch, number, presses):
    def run_interrupted(*arguments):
        for _ in range(presses):
            signal.raise_signal(number)
        run(*arguments)

    def save_and_stop(*_):
        saved.append(np.array(u))
        raise KeyboardInterrupt

    u, saved, run = mnp.asarray(np.zeros(10**5)), [], replay.Replay.call_by_call
    u += 1
    monkeypatch.setattr(replay.Replay, "call_by_call", run_interrupted)
    signal.signal(number, save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        u.block_until_ready()
    assert signal.getsignal(number) is save_and_stop
    assert np.array_equal(saved, np.ones((1, 10**5))) and np.array_equal(u, saved[0])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_holding_signals_leaves_their_handlers_in_place():
    chance = random.Random(0).random
    handlers = [*map(signal.getsignal, (signal.SIGALRM, signal.SIGINT))]
    for _ in range(500):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + 1e-4 * chance())
            for _ in range(1000):  # Python drops an interrupt that comes in a finalizer
                with Held():
                    pass
        assert [*map(signal.getsignal, (signal.SIGALRM, signal.SIGINT))] == handlers


def test_ctrl_c_during_a_garbage_collection_is_not_lost():
    source = """
import _thread, gc, operator, minirt.numpy as mnp
mnp.ones(3).sum()
try:
    list(map(operator.call, [_thread.interrupt_main, gc.collect]))  # no bytecode between the two
    print("lost")
except KeyboardInterrupt:
    print("raised")
"""
    done = run_python("-c", source)
    assert done.stdout == "raised\n", done.stderr
