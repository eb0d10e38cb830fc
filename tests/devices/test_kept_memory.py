"""Freed memory is kept for the next launch, within bounds, and given back when idle."""

import concurrent.futures
import ctypes
import random
import resource

import numpy as np
import pytest
from support import resident_bytes, wait_until

import minirt as mrt
from minirt.core import cores
from minirt.devices.memory import cache_native as caches
from minirt.devices.memory.allocator_native import NO_LIMIT
from minirt.devices.memory.cache_native import cache_at, give_back, kept_bytes, obtain
from minirt.native.language.functions import exported

MIB = 2**20


@exported
def take(index: int, nbytes: int) -> int:
    return obtain(cache_at(index), nbytes, NO_LIMIT)


@exported
def give(address: int) -> None:
    give_back(address)


@pytest.fixture
def fresh():
    """A started client, and empty caches."""
    with mrt.Client(1) as client:
        client.scheduler.start()
        assert take(0, 2**55) == 0  # a failure gives all back
        assert kept_bytes() == 0
        yield client
    caches.set_bound(cores.usable_memory() // 8)


def sum_of_ones(count):
    return np.ones(count).sum()


def on(client):
    return mrt.kernel(sum_of_ones, device=client.devices()[0])


def test_a_repeated_launch_faults_no_pages_in_and_idle_memory_goes_back(fresh):
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    kernel, count = on(fresh), 8 * MIB  # too large for malloc to keep
    assert float(kernel(count)) == count
    before, resident = faults(), resident_bytes()
    for _ in range(10):
        assert float(kernel(count)) == count
    assert faults() - before < 200  # with huge pages, it would be 320
    assert fresh.devices()[0].memory_stats()["bytes_in_use"] < MIB
    wait_until(lambda: kept_bytes() == 0 and resident_bytes() < resident - 48 * MIB)


def test_kept_memory_counts_against_the_limit(fresh):
    with mrt.Client(1, memory_limit=10 * MIB) as client:
        kernel = on(client)
        for megabytes in (4, 5, 9, 3, 7):
            float(kernel(megabytes * MIB // 8))
            assert megabytes * MIB <= kept_bytes() <= 11 * MIB


def test_ever_new_sizes_keep_little_more_than_the_largest(fresh):
    for nbytes in range(MIB, 20 * MIB, MIB // 4):
        give(take(40, nbytes))
    assert 20 * MIB <= kept_bytes() <= 48 * MIB


def test_all_caches_together_keep_to_the_bound(fresh):
    caches.set_bound(10 * MIB)
    for index in range(30):
        give(take(index, MIB))
    assert 0 < kept_bytes() <= 10 * MIB


def test_blocks_are_large_enough_and_never_shared(fresh):
    def churn(seed):
        chance, held = random.Random(seed), []
        for number in range(1500):
            nbytes = max(
                0, (chance.randint(8, 16) << chance.randint(9, 17)) + chance.randint(-9, 300)
            )
            address = take(chance.randrange(2), nbytes)
            ctypes.memset(address, number % 251, nbytes)
            held.append((address, nbytes, number % 251))
            if len(held) > 6:
                address, nbytes, value = held.pop(chance.randrange(len(held)))
                assert ctypes.string_at(address, nbytes).count(value) == nbytes
                give(address)
        for address, _, _ in held:
            give(address)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))


def test_a_containers_memory_limit_is_found(tmp_path):
    texts = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": "4096"}
    for name, text in (texts | {"sys/fs/cgroup/a/b/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_memory(tmp_path) == 4096
