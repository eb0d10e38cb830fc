import concurrent.futures
import os
import sys

import pytest

from minirt.native.language.functions import exported
from minirt.native.language.structs import Arena
from minirt.native.threads.affinity_native import migrate_after_task, migrate_if_sharing_core
from minirt.native.threads.waiter_native import Waiter


@exported
def moves(waiter: Waiter) -> bool:
    return migrate_if_sharing_core(waiter)


@exported
def moves_after(waiter: Waiter, took: int) -> bool:
    return migrate_after_task(waiter, took)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a thread choose its core")
def test_only_one_of_two_threads_on_a_core_leaves_it():
    arena = Arena()
    waiters = [Waiter(arena.allocate(Waiter.SIZE)) for _ in range(2)]
    for waiter in waiters:
        waiter.spins = 1

    def take_turns():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return [turn for turn in range(500) if moves(waiters[turn % 2])]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        turns = pool.submit(take_turns).result()
    assert turns and not {turn + 1 for turn in turns} & set(turns)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a thread choose its core")
def test_only_long_tasks_make_a_thread_leave_a_shared_core_soon():
    arena = Arena()
    waiters = [Waiter(arena.allocate(Waiter.SIZE)) for _ in range(2)]
    for waiter in waiters:
        waiter.spins = 1

    def take_turns(count, took):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return any(moves_after(waiters[turn % 2], took) for turn in range(count))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert not pool.submit(take_turns, 500, 10_000).result()
        assert pool.submit(take_turns, 4, 1_000_000).result()
