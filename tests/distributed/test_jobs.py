"""Real MPI jobs on loopback."""

import os
import textwrap

import pytest
from distributed.scenarios import SCENARIOS
from support import ROOT, run_job, run_script

from minirt.devices.execution.launch_native import MAX_DEVICES
from minirt.distributed.mpi.requests_native import LANES, device_tag


@pytest.fixture(scope="module", params=[(2, 1), (3, 2)], ids="{0[0]}x{0[1]}".format)
def job(request, tmp_path_factory):
    processes, devices = request.param
    script = ROOT / "tests/distributed/scenarios.py"
    return processes, run_job(processes, script, tmp_path_factory.mktemp("job"), devices)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(job, name):
    processes, done = job
    assert done.stdout.count(f"{name} passed") == processes, done.stderr


def test_the_job_ends_cleanly(job):
    _, done = job
    assert done.returncode == 0, done.stderr


PREAMBLE = """
import os, sys
import numpy as np, minirt as mrt
from failures import interpreter as steps
from failures.interpreter import Gate, Machine, step

def say(value):  # in one write, so that the processes' output does not interleave
    os.write(1, f"{value}\\n".encode())

client = mrt.distributed.initialize(1)
me, script = client.process_index, [step(steps.PSUM, steps.LARGE)]
on = Machine(client, (client.device_count(), 1))
"""


def run(source, processes=2):
    return run_job(processes, "-c", PREAMBLE + textwrap.dedent(source), timeout=100)


def assert_succeeds(done, printed):
    assert (done.returncode, done.stdout.split()) == (0, printed.split()), done.stderr


@pytest.mark.parametrize("ending", ["raise KeyError('oops')", "os.kill(os.getpid(), 9)"])
def test_a_process_that_dies_ends_the_job(ending):
    done = run(f"""
        if me == 1:
            {ending}
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
    """)
    assert done.returncode != 0
    assert "timed out" not in done.stdout + done.stderr
    assert "oops" in done.stderr or "kill" in ending


def test_many_devices_exchange_with_their_partners_in_other_processes():
    source = """
        import numpy as np, minirt as mrt, minirt.numpy as mnp
        mrt.distributed.initialize(17)
        mrt.set_mesh(mrt.make_mesh(34, "x"))
        values = np.random.default_rng(0).normal(size=600)
        x = mnp.asarray(values, device=mrt.P("x"))
        def moved(xp, x):
            return xp.roll(x, 250), xp.sort(x), xp.sort(x.reshape(20, 30), axis=0)
        for ours, theirs in zip(moved(mnp, x), moved(np, values)):
            np.testing.assert_array_equal(mrt.process_allgather(ours), theirs)
    """
    assert_succeeds(run_job(2, "-c", textwrap.dedent(source), timeout=100), "")


def test_a_process_that_ends_early_is_named():
    done = run("""
        if me == 0:
            for wait in (on.run(script).block_until_ready, lambda: client.kv_store.get("k")):
                try:
                    wait()
                except mrt.Error as error:
                    print("Process 1 ended" in str(error) or "have ended" in str(error))
    """)
    assert_succeeds(done, "True True")


def test_queued_work_that_another_process_needs_outlives_the_script():
    done = run("""
        result = on.run([step(steps.SLEEP, a=900_000)] * 3 + script)
        if me == 0:
            print(result.addressable_shards[0].data.item() == on.answer(script)[0])
    """)
    assert_succeeds(done, "True")


@pytest.mark.parametrize(
    "steps",
    ["[*script, step(steps.REPEAT)]", "script, {1: [Gate().hold]}"],
    ids=["endless", "stuck"],
)
def test_exit_does_not_wait_for_work_that_never_ends(steps):
    assert_succeeds(run(f"results = [on.run({steps}) for _ in range(3)]"), "")


def test_an_interpreted_kernel_may_free_what_a_failed_reduction_was_sending():
    done = run("""
        import signal, time
        from minirt.devices.execution import stopping

        stopping.GRACE_SECONDS = stopping._GRACE_PER_LONGEST_RUN = 0

        def kernel(x, count):
            try:
                for _ in range(count):
                    total = mrt.psum(np.ones(5_000_000))  # large enough to be unmapped when freed
            finally:
                if mrt.axis_index() == 0:
                    time.sleep(0.1)  # the other process's sends are received after this
            return x + total.sum()

        specs = {"in_specs": (mrt.P("x"), mrt.P()), "out_specs": mrt.P("x")}
        call = mrt.shard_map(kernel, mesh=mrt.make_mesh(2, "x"), interpret=True, **specs)
        assert mrt.process_allgather(call(np.zeros(2), 1)).tolist() == [1e7, 1e7]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0 if me else 0.03 + 0.003 * attempt)
                call(np.zeros(2), 10**6)
            except (KeyboardInterrupt, mrt.CancelledError):
                mrt.process_allgather(0)
    """)
    assert_succeeds(done, "")


def test_ctrl_c_stops_all_processes_at_one_step(tmp_path):
    done = run(f"""
        import signal, time
        from minirt.distributed.coordination import stopping_point

        stopping_point.PATIENCE_SECONDS = 60
        mrt.set_mesh(mrt.make_mesh(2, "x"))
        specs = dict(in_specs=mrt.P("x"), out_specs=mrt.P("x"))
        for advance in (mrt.shard_map(lambda x: x + 1, donate_argnums=0, **specs), lambda x: x + 1):
            x, steps = mrt.device_put(np.zeros(4), mrt.P("x")), 0
            try:
                while True:
                    x = advance(x)
                    steps += 1
                    if steps == 3 + 2 * me:
                        signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                mrt.save_checkpoint({str(tmp_path)!r}, x)
            say(mrt.process_allgather(mrt.load_checkpoint({str(tmp_path)!r})).tolist() == [5] * 4)

        stopping_point.PATIENCE_SECONDS = 0.2
        for signalled in ([0, 1], [1]):  # with no launch to come; in one process alone
            mrt.process_allgather(0)
            try:
                if me in signalled:
                    signal.raise_signal(signal.SIGINT)
                    time.sleep(1000)
            except KeyboardInterrupt:
                say(True)
        mrt.process_allgather(0)
    """)
    assert_succeeds(done, "True " * 7)


def test_errors_that_are_hard_to_pickle_reach_all(tmp_path):
    source = """
        class Diverged(Exception):
            pass

        class Mixin:
            pass

        class Unprintable(Exception):
            def __repr__(self):
                raise TypeError

        def mixed():
            class Local(Mixin, KeyError):
                pass

            return Local(1)

        def kernel(x, index):
            if mrt.axis_index() == 1:
                raise cases[index][0]
            return mrt.psum(x)

        cases = [
            (Diverged(1), Diverged),
            (ExceptionGroup("several", [Diverged(1)]), ExceptionGroup),
            (Unprintable(), Unprintable),
            (mixed(), KeyError),
        ]
        call = mrt.shard_map(
            kernel, mesh=on.mesh, in_specs=mrt.P(), out_specs=mrt.P(), interpret=True
        )
        for index, (_, kind) in enumerate(cases):
            try:
                call(1, index)
            except kind:
                sys.stdout.write("True ")
    """
    # While a module is being imported, another thread's import of it waits.
    (tmp_path / "simulation.py").write_text(PREAMBLE + textwrap.dedent(source))
    importer = f"import sys; sys.path.append({str(tmp_path)!r}); import simulation"
    assert_succeeds(run_job(2, "-c", importer, timeout=100), "True " * 8)


def test_a_wait_for_a_process_that_has_not_launched_is_logged(monkeypatch):
    monkeypatch.setenv("MINIRT_SLOW_WARNING", "0.05")
    done = run("""
        import logging
        class Release(logging.Handler):
            def emit(self, record):
                client.kv_store.set("warning", record.getMessage())
        logging.getLogger("minirt").addHandler(Release())
        if me == 1:
            say("for process 1" in client.kv_store.get("warning").decode())
        on.run([step(steps.NOTHING)]).block_until_ready()
    """)
    assert_succeeds(done, "True")


def test_the_script_may_finalize_mpi_itself():
    done = run("""
        from mpi4py import MPI
        result = on.run(script)
        MPI.Finalize()
        say(result.addressable_shards[0].data.item() == on.answer(script)[me])
    """)
    assert_succeeds(done, "True True")


def test_launches_that_cross_are_a_deadlock():
    source = """
        before, own, after = (2048 * ((me + k) % 3) for k in (-1, 0, 1))
        pairs = [Machine(client, (2, 1), ids) for ids in ([own, after], [before, own])]
        for result in [pair.run(script) for pair in pairs]:
            try:
                result.block_until_ready()
            except mrt.DeadlockError as error:
                say("in different launches" in str(error))
    """
    assert_succeeds(run(source, 3), "True " * 6)


def test_a_communicator_of_some_processes_and_the_default_device_count():
    source = """
        from mpi4py import MPI
        half = MPI.COMM_WORLD.Split(me // 2)
        mrt.distributed.initialize(comm=half)
        cores = len(os.sched_getaffinity(0))
        assert mrt.device_count() == max(half.size, cores)
        assert mrt.process_allgather(me).tolist() == half.allgather(me)
    """
    if not hasattr(os, "sched_getaffinity"):
        pytest.skip("this system does not tell which cores a process may use")
    assert_succeeds(run(source, 3), "")


def test_without_mpiexec_the_script_is_one_process():
    done = run_script("""
        import minirt as mrt
        mrt.distributed.initialize(3)
        print(mrt.process_count(), mrt.device_count(), mrt.process_allgather(5))
    """)
    assert_succeeds(done, "1 3 [5]")


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['mpi4py'] = None", "pip install '.[mpi]'"),
        ("import mpi4py; mpi4py.rc.thread_level = 'funneled'", "MPI_THREAD_MULTIPLE"),
        ("os.environ['OMPI_COMM_WORLD_SIZE'] = '4'", "Use the mpiexec of"),
        ("os.environ['SLURM_STEP_NUM_TASKS'] = '4'", "cannot talk to Slurm"),
    ],
)
def test_an_unusable_mpi_is_an_error_at_start_up(setup, advice):
    done = run_script(f"import os, sys\n{setup}\nimport minirt\nminirt.distributed.initialize()")
    assert done.returncode == 1
    assert advice in done.stderr.splitlines()[-1]


def test_many_groups_fit_in_the_tags_that_mpi_promises():
    assert device_tag.source(MAX_DEVICES - 1, LANES - 1) <= 32767
    done = run("""
        client.close()
        mrt.distributed.initialize(40)
        mesh, spec = mrt.make_mesh((2, 40), ("node", "core")), mrt.P(("node", "core"))
        total = mrt.shard_map(
            lambda x: mrt.psum(x, "node"), mesh=mesh, in_specs=spec, out_specs=spec, interpret=True
        )(np.arange(80))
        say(mrt.process_allgather(total).tolist() == list(range(40, 120, 2)) * 2)
    """)
    assert_succeeds(done, "True True")


def test_another_thread_may_cancel_or_close_before_a_launch_is_queued():
    done = run("""
        import threading, time
        from minirt.devices.execution.launcher import PendingLaunch

        def interpose(action):
            def release(pending):
                PendingLaunch.release = original
                threading.Thread(target=action).start()
                time.sleep(0.1)  # the control thread sees the launch meanwhile
                original(pending)

            original = PendingLaunch.release
            if me == 1:
                PendingLaunch.release = release

        def cancel_all():
            in_flight = client.scheduler.in_flight
            with in_flight.unfinished() as launches:
                in_flight.abort(launches, mrt.CancelledError("cancelled"))

        on.execute(script).outputs[0][0].to_numpy()
        for action in (cancel_all, client.close):
            interpose(action)
            try:
                say(on.execute(script).outputs[0][0].to_numpy()[0] == on.answer(script)[me])
            except mrt.CancelledError:
                say("cancelled")
    """)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == ["True", "True", "cancelled", "cancelled"]


def test_execute_reuses_donated_memory_in_every_process():
    done = run("""
        def increment(x):
            x += 1
            return x

        executable = client.compile(
            increment,
            [mrt.ShapeSpec((None,), np.float64)],
            device_assignment=mrt.DeviceAssignment([[0], [2048]]),
            donate_argnums=0,
        )
        [device] = client.local_devices()
        donated = client.buffer_from_host(np.ones(10_000), device)
        [[result]] = executable.execute([[donated]]).outputs
        say(result.to_numpy()[0] == 2 and device.memory_stats()["peak_bytes_in_use"] < 160_000)
    """)
    assert_succeeds(done, "True True")
