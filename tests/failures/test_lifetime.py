"""Ctrl-C, exit, closing and fork."""

import gc
import os
import textwrap
import threading

import numpy as np
import pytest
from failures import interpreter as steps
from failures.interpreter import Machine, step
from runtime_kernels import gated, load, run_on_ones
from support import COUNT_COMPILATIONS, ROOT, run_script, wait_until

import minirt as mrt

PREAMBLE = f"""
import os, signal, sys, threading
sys.path.insert(0, {str(ROOT / "tests")!r})
import numpy as np, minirt as mrt
from failures import interpreter as steps
from failures.interpreter import Gate, Machine, step

client = mrt.Client(2, max_inflight_computations=2)
mrt.set_default_client(client)
machine, gate, script = Machine(client, (2, 1)), Gate(), [step(steps.PSUM, 3)]
endless = [*script, step(steps.REPEAT)]
assert (np.asarray(machine.run(script)) == machine.answer(script)).all()
"""


def run(source):
    return run_script(PREAMBLE + textwrap.dedent(source))


def assert_prints(source, printed, status=0):
    done = run(source)
    assert (done.returncode, done.stdout.split(), done.stderr) == (status, printed.split(), "")


INTERRUPT = """
import contextlib, time, traceback
from minirt.devices.execution import stopping

stopping.GRACE_SECONDS, stopping._GRACE_PER_LONGEST_RUN = 0.05, 0

@contextlib.contextmanager
def interrupted():
    def send():
        while not any(
            frame.f_code.co_name in ("outcome", "submit", "synchronize")
            for frame, _ in traceback.walk_stack(sys._current_frames()[main])
        ):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    main = threading.get_ident()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=send, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    "wait",
    ["np.asarray(result)", "client.synchronize()", "[machine.run(script) for _ in range(3)]"],
)
def test_ctrl_c_ends_the_wait_and_an_endless_launch(wait):
    source = f"""
        result = machine.run(endless)
        with interrupted():
            {wait}
        try:
            result.block_until_ready()
        except mrt.CancelledError as error:
            print(str(error).count("Ctrl-C"))
        print((np.asarray(machine.run(script)) == machine.answer(script)).all())
    """
    assert_prints(INTERRUPT + textwrap.dedent(source), "interrupted 1 True")


def test_a_kernel_that_cannot_be_stopped_does_not_hold_the_prompt_or_the_exit():
    source = """
        result = machine.run([gate.arrive, gate.hold])
        gate.await_arrivals()
        with interrupted():
            result.block_until_ready()
        sys.exit(3)
    """
    assert_prints(INTERRUPT + textwrap.dedent(source), "interrupted", status=3)


def test_queued_work_is_drained_at_exit():
    assert_prints(
        "machine.run([], {1: [step(steps.SLEEP, a=100_000), step(steps.PRINT, a=7)]})",
        "7",
    )


def test_endless_work_is_cancelled_at_exit():
    assert_prints("results = machine.run(endless), machine.run(script)", "")


def test_exit_with_a_kernel_inside_blas():
    source = """
        def multiply(a):
            mrt.outfeed(0)
            while a[0, 0] < 1:
                a = a @ a
            return a

        result = mrt.kernel(multiply)(np.zeros((300, 300)))
        client.devices()[0].transfer_from_outfeed()
        print("bye")
    """
    assert_prints(source, "bye")


def test_a_failure_is_logged_at_exit():
    done = run("result = machine.run([step(steps.RAISE, a=99)]); client.synchronize()")
    assert done.returncode == 0
    assert done.stderr.count("nobody looked") == 1


def test_a_forked_child_gets_new_devices_and_a_clear_error_for_the_old():
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        pending = machine.run([gate.hold])
        if os.fork() == 0:
            for use in (lambda: machine.run(script), pending.block_until_ready):
                try:
                    use()
                except mrt.FailedPreconditionError as error:
                    print("forked" in str(error))
            own = Machine(mrt.default_client(), (2, 1))
            print((np.asarray(own.run(script)) == own.answer(script)).all())
            sys.exit()
        print(os.wait()[1], flush=True)
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1])
        gate.open()
        pending.block_until_ready()
    """
    assert_prints(source, "True True True 0 0")


def test_importing_starts_no_thread_and_compiles_nothing(tmp_path):
    source = """
        import threading, minirt
        minirt.devices()
        print(threading.active_count(), bool(emitted))
    """
    done = run_script(
        source, COUNT_COMPILATIONS, env=os.environ | {"MINIRT_CACHE_DIR": str(tmp_path)}
    )
    assert done.stdout == "1 False\n"


def _use(client):
    before = set(threading.enumerate())
    result = Machine(client, (2, 1)).run([step(steps.PSUM, 3)]).block_until_ready()
    threads = set(threading.enumerate()) - before
    assert len(threads) == 4
    return result, threads


def test_close_ends_the_threads_and_keeps_finished_results():
    client = mrt.Client(2)
    result, threads = _use(client)
    machine = Machine(client, (2, 1))
    endless = machine.run([step(steps.BARRIER), step(steps.REPEAT)])
    client.close(0.01)
    assert not any(thread.is_alive() for thread in threads)
    np.testing.assert_array_equal(result, machine.answer([step(steps.PSUM, 3)]))
    with pytest.raises(mrt.CancelledError, match="closed"):
        endless.block_until_ready()
    for use in (lambda: machine.run([step(steps.NOTHING)]), client.synchronize):
        with pytest.raises(mrt.FailedPreconditionError, match="closed"):
            use()
    client.close()


def test_a_plan_that_outlasts_its_client_is_freed():
    with mrt.Client(1) as client:
        run_on_ones(load(client, gated))
        held = client.scheduler.in_flight.unfinished()
        client.devices()[0].transfer_to_infeed(0.0)
    gc.collect()
    assert len(client.scheduler.programs) == 1
    held.release()
    assert len(client.scheduler.programs) == 0


def test_a_dropped_client_ends_its_threads():
    _, threads = _use(mrt.Client(2))
    del _
    gc.collect()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
