import gc
import weakref

import numpy as np
import pytest
from runtime_kernels import LONG, add_one, add_one_in_place, bytes_in_use, gated, load, put
from support import wait_until

import minirt as mrt
from minirt.core.tree_util import normalize

KINDS = ["device", "pinned_host", "unpinned_host"]
COUNT = (mrt.ShapeSpec((), np.int64),)


@pytest.fixture
def pair():
    with mrt.Client(2) as client:
        yield client


def hold_scratch(count):
    """Holds `count` float64s from one word to the host until the next."""
    scratch = np.ones(count)
    mrt.outfeed(count)
    mrt.infeed(scratch[:1])
    return scratch.sum()


def test_each_device_has_three_spaces_with_xlas_ids(pair):
    device = pair.devices()[1]
    spaces = device.addressable_memories()
    assert [(m.id, m.kind, m.kind_id) for m in spaces] == [(3 + i, KINDS[i], i) for i in range(3)]
    assert device.default_memory() is spaces[0]
    for memory in spaces:
        assert device.memory(memory.kind) is device.memory(memory.kind_id) is memory
        assert memory.device is device


@pytest.mark.parametrize("kind", ["hbm", 3, -1, None])
def test_an_unknown_kind_is_refused(pair, kind):
    with pytest.raises(mrt.InvalidArgumentError, match="pinned_host"):
        pair.devices()[0].memory(kind)


@pytest.mark.parametrize("value", [np.arange(6.0).reshape(2, 3), np.int8(3), np.zeros((0, 2))])
def test_copies_reach_every_space_of_every_device(pair, value):
    buffer = pair.buffer_from_host(value, pair.devices()[0].memory("pinned_host"))
    assert buffer.memory.kind == "pinned_host"
    for device in pair.devices():
        for memory in device.addressable_memories():
            source, buffer = buffer, buffer.copy_to(memory)
            source.delete()
            assert (buffer.memory, buffer.device) == (memory, device)
            np.testing.assert_array_equal(buffer.to_numpy(), value, strict=True)
    assert [bytes_in_use(device) for device in pair.devices()] == [0, value.nbytes]


def test_a_copy_can_go_to_another_client(pair, client):
    copy = put(pair.devices()[1]).copy_to(client.devices()[5])
    pair.close()
    assert (copy.device, copy.to_numpy().tolist()) == (client.devices()[5], [1, 2])


def test_a_kernel_takes_any_space_and_its_results_are_in_the_default_one(pair):
    device = pair.devices()[0]
    argument = put(device).copy_to(device.memory("unpinned_host"))
    [[result]] = load(pair, add_one).execute([[argument]]).outputs
    assert (result.memory, result.to_numpy().tolist()) == (device.default_memory(), [2, 3])


def test_donating_a_copy_leaves_the_original_alone(pair):
    original = put(pair.devices()[0])
    in_place = load(pair, add_one_in_place, donate_argnums=0)
    [[result]] = in_place.execute([[original.copy_to(pair.devices()[1])]]).outputs
    assert (result.to_numpy().tolist(), original.to_numpy().tolist()) == ([2, 3], [1, 2])


def test_copies_and_kernels_do_not_hold_each_other_up(pair):
    first, second = pair.devices()
    held = load(pair, gated).execute([[put(first)]])
    pending = held.outputs[0][0].copy_to(second)
    assert put(second).copy_to(first).ready_future().result(LONG) is None
    assert put(first).copy_to(second).ready_future().result(LONG) is None
    assert load(pair, add_one).execute([[put(second)]]).future.result(LONG) is None
    assert not pending.is_ready()
    first.transfer_to_infeed(10.0)
    assert pending.to_numpy().tolist() == [11, 12]


def test_a_copy_of_a_failed_buffer_has_its_error(pair):
    first, second = pair.devices()
    [[result]] = load(pair, gated).execute([[put(first)]]).outputs
    early = result.copy_to(second)
    first.transfer_to_infeed(-1.0)
    assert isinstance(result.ready_future().exception(LONG), ValueError)
    for copy in (early, result.copy_to(second)):
        with pytest.raises(ValueError, match="negative gate"):
            copy.to_numpy()


def test_stats_follow_buffers_and_the_views_that_outlive_them(pair):
    device, other = pair.devices()
    assert device.memory_stats() == {"bytes_in_use": 0, "peak_bytes_in_use": 0}
    large = put(device, np.zeros(1000))
    small = pair.buffer_from_host(np.zeros(5, np.int16), device.memory("pinned_host"))
    view = large.to_numpy()
    large.delete()
    assert bytes_in_use(device) == 8010
    del view
    assert bytes_in_use(device) == small.nbytes == 10
    del small
    assert device.memory_stats() == {"bytes_in_use": 0, "peak_bytes_in_use": 8010}
    assert other.memory_stats()["peak_bytes_in_use"] == 0


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_stats_follow_a_running_kernels_arrays(pair, is_cancelled):
    device = pair.devices()[0]
    run = load(pair, hold_scratch, COUNT).execute([[1000]])
    device.transfer_from_outfeed(LONG)
    assert bytes_in_use(device) == 8000 + 8  # and the argument
    if is_cancelled:
        assert run.cancel()
    else:
        device.transfer_to_infeed(np.ones(1))
        assert run.outputs[0][0].to_numpy() == 1000
    pair.synchronize()
    assert bytes_in_use(device) == (0 if is_cancelled else 8)
    assert 8008 <= device.memory_stats()["peak_bytes_in_use"] <= 8016


def test_the_limit_holds_for_each_devices_buffers():
    with mrt.Client(2, memory_limit=800) as client:
        first, second = client.devices()
        full, other = put(first, np.zeros(100)), put(second, [1.0])
        with pytest.raises(MemoryError, match=r"Device 0 .* 8 more bytes .* 800 bytes") as info:
            put(first, [1.0])
        assert info.value.code == mrt.StatusCode.RESOURCE_EXHAUSTED
        with pytest.raises(mrt.ResourceExhaustedError, match="Device 0"):
            other.copy_to(first).block_until_ready()
        full.delete()
        assert other.copy_to(first).to_numpy().tolist() == [1]
        expected = {"bytes_in_use": 0, "peak_bytes_in_use": 800, "bytes_limit": 800}
        assert first.memory_stats() == expected


def test_the_limit_holds_for_a_kernels_arrays():
    with mrt.Client(1, memory_limit=800) as client:
        [device], executable = client.devices(), load(client, hold_scratch, COUNT)
        with pytest.raises(mrt.ResourceExhaustedError, match="800 more bytes"):
            executable.execute([[100]]).future.result(LONG)
        wait_until(lambda: bytes_in_use(device) == 0)
        run = executable.execute([[90]])
        device.transfer_to_infeed(np.ones(1))
        assert run.outputs[0][0].to_numpy() == 90


def test_donation_lets_a_kernel_work_on_all_of_the_limit():
    with mrt.Client(1, memory_limit=800) as client:
        buffer = put(client.devices()[0], np.zeros(100))
        with pytest.raises(MemoryError):
            load(client, add_one).execute([[buffer]]).future.result(LONG)
        client.synchronize()
        in_place = load(client, add_one_in_place, donate_argnums=0)
        for _ in range(200):
            [[buffer]] = in_place.execute([[buffer]]).outputs
        assert buffer.to_numpy().tolist() == [200] * 100


def test_a_destructor_in_a_cycle_can_still_use_its_buffer(pair):
    device, seen = pair.devices()[0], []

    class Solver:
        def __init__(self, buffer, future):
            self.buffer, self.future, self.cycle = buffer, future, self

        def __del__(self):
            seen.append((self.future.exception(), self.buffer.to_numpy().tolist()))

    buffer = pair.buffer_from_host(np.arange(3.0), device)
    Solver(buffer, buffer.ready_future())
    del buffer
    gc.collect()
    assert seen == [(None, [0.0, 1.0, 2.0])]
    assert device.memory_stats()["bytes_in_use"] == 0


def test_the_classes_of_dicts_with_ever_new_keys_are_freed():
    kept, dropped = normalize({"kept": 0}), weakref.ref(type(normalize({"dropped": 0})))
    for number in range(300):
        normalize({f"key{number}": 0})
    gc.collect()
    assert dropped() is None
    assert type(normalize({"kept": 1})) is type(kept)
