import ctypes
import ctypes.util
import os
import platform
import threading

import numpy as np
import psutil
import pytest
import threadpoolctl
from parallel_programs import count, count_in_inner_loop, meeting, run
from support import ROOT, run_script, wait_until

import minirt as mrt
from minirt.core.cores import usable_cores
from minirt.devices.execution.loaded_program import Needs
from minirt.native.language.structs import Arena
from minirt.native.threads.libc import FENV_BYTES


@pytest.fixture
def client_with(monkeypatch):
    clients = []

    def make(threads, devices=1):
        monkeypatch.setenv("MINIRT_NUM_THREADS", str(threads))
        clients.append(mrt.Client(devices))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.mark.parametrize(
    ("threads", "devices"), [(1, 1), (2, 1), (7, 1), (64, 1), (16, 2), (16, 9)]
)
def test_each_chunk_runs_once_with_its_own_scratch(client_with, threads, devices):
    client = client_with(threads, devices)
    for chunks in (-1, 0, 1, 2, 3, 17, 1000):
        for request in run(client, count, chunks, devices=devices, repeats=30, steps=100):
            assert request.code == 0
            assert request.counts.read(max(chunks, 1)) == ((30,) * chunks or (0,))


@pytest.mark.parametrize("devices", [1, 40], ids=["thread", "fiber"])
def test_all_the_threads_take_part(client_with, devices):
    threads = 22 + usable_cores()  # three levels of seats, even if each carrier is awake
    assert run(client_with(threads, devices), meeting(22), 100)[0].code == 0


def test_a_loop_inside_a_chunk_runs(client_with):
    (request,) = run(client_with(4), count_in_inner_loop, 20, steps=50)
    assert request.code == 0 and request.counts.read(20) == (20,) * 20


def test_the_first_chunk_to_fail_gives_the_code(client_with):
    ran = set()
    for first in (0, 31, 58):

        def chunk(index, first=first):
            ran.add(index)
            return 2**40 + index if index >= first else 0

        ran.clear()
        assert run(client_with(6), meeting(4, chunk), 60)[0].code == 2**40 + first
        assert ran >= set(range(first))


def test_a_busy_device_on_each_core_leaves_a_plain_loop(client_with):
    client, other = client_with(2), client_with(2)
    is_busy, may_end, order = threading.Event(), threading.Event(), []
    rival = threading.Thread(
        target=run, args=(other, lambda _: is_busy.set() or int(not may_end.wait(30)), 1)
    )
    rival.start()
    assert is_busy.wait(30)
    run(client, lambda index: order.append((threading.get_native_id(), index)) or 0, 200, beside=1)
    may_end.set()
    rival.join()
    assert order == [(order[0][0], index) for index in range(200)]


def test_a_worker_leaves_when_a_device_wants_its_core(client_with):
    client, other = client_with(2), client_with(2)
    is_busy, may_end, threads = threading.Event(), threading.Event(), []
    rival = threading.Thread(
        target=run,
        args=(other, lambda _: is_busy.set() or int(not may_end.wait(30)), 1),
        kwargs={"beside": 1},
    )

    def chunk(index):
        if index == 0:
            rival.start()
        threads.append(threading.get_native_id())
        return int(not is_busy.wait(30))

    (request,) = run(client, meeting(2, chunk), 200)
    may_end.set()
    rival.join()
    assert request.code == 0
    assert sorted(map(threads.count, set(threads))) == [1, 199]


def test_floating_point_modes_and_flags_are_the_callers(client_with):
    libm, arena = ctypes.CDLL(ctypes.util.find_library("m")), Arena()
    is_x86 = platform.machine() == "x86_64"
    upward, overflow = (0x800, 8) if is_x86 else (0x400000, 4)
    environment = arena.allocate(FENV_BYTES)
    libm.fesetround(upward)
    libm.feclearexcept(overflow)
    libm.fegetenv(ctypes.c_void_p(environment))
    libm.fesetround(0)
    one, large = 1.0, 1e300

    def chunk(index):
        if index == 3:
            assert large * large
        return int(one + 1e-30 == one)

    (request,) = run(client_with(4), meeting(4, chunk), 4, environment=environment)
    assert request.code == 0 and request.flags & overflow
    (request,) = run(client_with(4), meeting(3, chunk), 3, environment=environment)
    assert request.code == 0 and not request.flags & overflow


def test_blas_has_one_thread_in_a_chunk(client_with):
    np.ones((2, 2)) @ np.ones((2, 2))
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def most_threads():
        return max(library["num_threads"] for library in blas.info())

    with blas.limit(limits=2):
        chunk = meeting(2, lambda _: most_threads() - 1)
        assert run(client_with(2), chunk, 4, needs=Needs.BLAS)[0].code == 0
        assert most_threads() == 2


def test_idle_workers_end_and_start_again(client_with):
    threads = set()
    run(client_with(3), meeting(3, lambda _: threads.add(threading.get_native_id()) or 0), 3)
    wait_until(lambda: len(threads & {each.id for each in psutil.Process().threads()}) == 1)
    assert run(client_with(3), meeting(3), 3)[0].code == 0


def test_a_forked_child_has_workers_of_its_own():
    done = run_script(
        """
        import os, warnings, minirt as mrt
        from parallel_programs import meeting, run
        warnings.simplefilter("ignore")
        assert run(mrt.Client(1), meeting(4), 8)[0].code == 0
        if (child := os.fork()) == 0:
            os._exit(run(mrt.Client(1), meeting(4), 8)[0].code)
        assert os.waitpid(child, 0)[1] == 0
        """,
        env=os.environ | {"MINIRT_NUM_THREADS": "6"},
        cwd=ROOT / "tests",
    )
    assert done.returncode == 0, done.stderr
