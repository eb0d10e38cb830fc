"""What must hold when devices outnumber the cores."""

import glob
import os
import threading
import time

import numpy as np
import psutil
import pytest
from failures import interpreter as steps
from failures.interpreter import Gate, Machine, step
from support import run_script, wait_until

import minirt as mrt
from minirt import P
from minirt.core import cores

MANY = 4 * cores.usable_cores() + 1


def on_all(client, kernel, **options):
    mesh = mrt.make_mesh((client.device_count(),), ("x",), devices=client.devices())
    return mrt.shard_map(kernel, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options)


def _sum_and_shift(x):
    size = mrt.axis_size("x")
    padded = np.full(3, x[0])
    mrt.halo_exchange(padded, "x", axis=0, periodic=True)
    return np.array([mrt.psum(x[0], "x") + size * padded[0]])


def test_the_most_devices_share_a_few_threads_which_end_with_their_client():
    threads, x = psutil.Process().num_threads, np.arange(16384)
    with mrt.Client(1) as client:
        on_all(client, _sum_and_shift)(x[:1])  # compiling may load a BLAS, which starts threads
    before = threads()
    with mrt.Client(len(x)) as client:
        last = client.devices()[-1]
        assert (last.id, last.process_index, last.local_device_id) == (16383, 0, 16383)
        found = on_all(client, _sum_and_shift)(x)
        np.testing.assert_array_equal(found, x.sum() + len(x) * np.roll(x, 1))
        mesh = mrt.make_mesh((128, 128), ("a", "b"), devices=client.devices())
        moved = mrt.device_put(found, mrt.NamedSharding(mesh, P(("b", "a"))))
        np.testing.assert_array_equal(moved, found)
        own = cores.usable_cores() + 3  # with the monitor, and the service's two
        wait_until(lambda: threads() <= before + own)
    wait_until(lambda: threads() <= before)


@pytest.mark.parametrize(("setting", "threads"), [("", 0), ("0", MANY)])
def test_one_setting_turns_fibers_off(monkeypatch, setting, threads):
    monkeypatch.setenv("MINIRT_FIBERS", setting)
    before = set(threading.enumerate())
    with mrt.Client(MANY) as client:
        x = np.arange(MANY)
        found = on_all(client, _sum_and_shift)(x)
        np.testing.assert_array_equal(found, x.sum() + MANY * np.roll(x, 1))
        started = set(threading.enumerate()) - before
        assert sum(thread.name.startswith("minirt device") for thread in started) == threads


def _draw(seed):
    if seed[0] >= 0:
        np.random.seed(seed[0])
    drawn = np.empty((1, 4))
    for index in range(4):
        drawn[0, index] = np.random.normal() if index % 2 else np.random.random()
        mrt.barrier("x")
    return drawn


def test_each_device_has_its_own_random_state_from_launch_to_launch():
    with mrt.Client(MANY) as client:
        draw, unseeded = on_all(client, _draw), np.full(MANY, -1)
        assert len(np.unique(draw(unseeded))) == 4 * MANY
        found = np.asarray(np.hstack([draw(np.arange(MANY)), draw(unseeded)]))
    for seed, row in enumerate(found):
        state = np.random.RandomState(seed)
        assert row.tolist() == [draw() for draw in (state.random, state.normal) * 4]


def test_blocked_devices_do_not_hold_up_another_launch(client):
    gate, script = Gate(), [step(steps.PSUM, 3)]
    held, free = Machine(client, (16, 1)), Machine(client, (8, 1), list(range(16, 24)))
    late = held.run([gate.hold, *script])
    np.testing.assert_array_equal(free.run(script), free.answer(script))
    gate.open()
    np.testing.assert_array_equal(late, held.answer(script))
    gate.close()


def _nap(seconds):
    start = mrt.clock()
    mrt.sleep(seconds[0])
    return np.array([[start, mrt.clock()]])


@pytest.mark.parametrize(("size", "interpret"), [(1, False), (MANY, False), (MANY, True)])
def test_sleep_lasts_and_a_failure_ends_it(size, interpret):
    with mrt.Client(size) as client:
        nap, seconds = on_all(client, _nap, interpret=interpret), np.linspace(0.03, 0, size)
        before = mrt.clock()
        start, end = np.asarray(nap(seconds)).T
        assert before <= start.min() and end.max() <= mrt.clock()
        assert (end - start >= seconds - 1e-6).all()
        for wrong, words in ((-1, "a negative time"), (np.nan, "NaN")):
            with pytest.raises(mrt.InvalidArgumentError, match=f"sleep was given {words}"):
                nap(np.array([np.inf] * (size - 1) + [wrong])).block_until_ready()
            client.synchronize()


@pytest.mark.parametrize("interpret", [False, True])
def test_sleep_takes_any_real_number(interpret):
    def nap(short, whole):
        start = mrt.clock()
        mrt.sleep(short)
        mrt.sleep(whole)
        return mrt.clock() - start

    nap = mrt.kernel(nap, interpret=interpret)
    assert float(nap(np.float32(0.01), np.int8(0))) >= 0.0099
    with pytest.raises(mrt.InvalidArgumentError):
        float(nap(np.float32(0), np.int8(-1)))


def test_sleeping_and_idle_devices_use_no_core():
    done = run_script(f"""
        import time, numpy as np, minirt as mrt
        client = mrt.Client({MANY})
        mesh = mrt.make_mesh(({MANY // 2},), ("x",), devices=client.devices()[:{MANY // 2}])
        nap = mrt.shard_map(lambda s: mrt.sleep(s), mesh=mesh, in_specs=mrt.P(), out_specs=None)
        nap(0)
        client.synchronize()
        nap(1000)
        time.sleep(0.2)
        start = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - start)
        client.close(0)
    """)
    assert float(done.stdout) < 0.01, done.stderr


def _too_large(x):
    return np.broadcast_to(x[:1], (2**31, 2**31))


def test_a_result_whose_size_overflows_is_refused():
    with mrt.Client(1) as client, pytest.raises(mrt.ResourceExhaustedError, match="cannot fit"):
        on_all(client, _too_large)(np.zeros(1)).block_until_ready()


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ("0::/hidden", {"cpu.max": "50000 100000"}, 0.5),
        ("3:memory:/a\n2:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, np.inf),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, quota):
    texts = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000", "../../../proc/self/cgroup": groups}
    for name, text in texts.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cores.cpu_quota(tmp_path) == quota


def test_the_default_device_count_follows_the_quota_and_pythons_override(monkeypatch):
    monkeypatch.delenv("MINIRT_NUM_DEVICES", raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: 0.5)
    assert mrt.Client().device_count() == 1
    monkeypatch.setenv("PYTHON_CPU_COUNT", "5")
    assert mrt.Client().device_count() == 5


OPENMP_BUILDS = glob.glob("/usr/lib/*/openblas-openmp/libopenblas.so.0")


@pytest.mark.skipif(not OPENMP_BUILDS, reason="needs Debian's libopenblas0-openmp")
@pytest.mark.parametrize("fibers", ["0", "1"])
def test_an_openmp_blas_is_limited_on_every_devices_thread(fibers):
    source = f"""
        import ctypes, numpy as np, minirt as mrt
        threads = ctypes.CDLL({OPENMP_BUILDS[0]!r}).omp_get_max_threads
        threads.argtypes, threads.restype = [], ctypes.c_int

        def kernel(x):
            most = int(x @ x)
            for _ in range(3):
                mrt.sleep(0.001)
                most = max(most, threads())
            return mrt.pmax(most, "x")

        mesh = mrt.make_mesh(({MANY},), ("x",), devices=mrt.Client({MANY}).devices())
        f = mrt.shard_map(kernel, mesh=mesh, in_specs=mrt.P(), out_specs=mrt.P())
        print(int(f(np.zeros(2))), threads())
    """
    done = run_script(source, env=os.environ | {"OMP_NUM_THREADS": "7", "MINIRT_FIBERS": fibers})
    assert done.stdout == "1 7\n", done.stderr


def test_few_threads_are_inside_blas_at_once():
    def multiply(x, steps):
        a = np.full((100, 100), 0.01)
        for _ in range(steps):
            a = a @ a
            a[0, 0] = 0.01
        return x + a.sum()

    with mrt.Client(cores.usable_cores() + 60) as client:
        mesh = mrt.make_mesh(client.device_count(), "x", devices=client.devices())
        f = mrt.shard_map(multiply, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
        x = f(np.zeros(client.device_count()), 1).block_until_ready()
        threads = psutil.Process().num_threads
        result, most = f(x, 1000), 0
        before = threads()
        while not result.is_ready():
            most = max(most, threads())
            time.sleep(0.005)
        assert most <= before + 20


def test_threads_take_turns_in_blas():
    source = """
        import numpy as np, minirt as mrt

        def multiply(x):
            a = np.full((300, 300), 1 / 300)
            for _ in range(2):
                mrt.barrier("x")
                for _ in range(4):
                    a = a @ a
            return x + a.sum()

        mesh = mrt.make_mesh((300,), ("x",), devices=mrt.Client(300).devices())
        f = mrt.shard_map(multiply, mesh=mesh, in_specs=mrt.P("x"), out_specs=mrt.P("x"))
        assert np.allclose(np.asarray(f(np.zeros(300))), 300)
    """
    done = run_script(source, env=os.environ | {"MINIRT_FIBERS": "0"})
    assert (done.returncode, done.stderr) == (0, "")  # OpenBLAS warns of too many callers
