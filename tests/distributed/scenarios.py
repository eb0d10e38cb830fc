"""What every process of a test job runs: `mpiexec -n 3 python scenarios.py FOLDER 2 [NAME...]`."""

import ctypes
import functools
import itertools
import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from collectives.test_reduce_ops import COMPOSED_SPECS, check_composing, composing
from distributed import job_chaos
from failures import interpreter as steps
from failures.interpreter import Gate, InjectedError, Machine, step

import minirt as mrt
from minirt import P

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def grid():
    """Axis 0 goes across the processes."""
    return mrt.process_count(), mrt.local_device_count()


def line():
    return mrt.make_mesh(mrt.device_count(), "x")


def plane():
    return mrt.make_mesh(grid(), ("p", "d"))


def machine(shape=None, ids=None):
    return Machine(mrt.default_client(), shape or grid(), ids)


def assert_whole(array, expected):
    np.testing.assert_array_equal(mrt.process_allgather(array), expected, strict=True)


def assert_usable(on):
    script = [step(steps.PSUM, steps.SMALL), step(steps.PPERMUTE, steps.LARGE, a=1)]
    assert_whole(on.run(script), on.answer(script))


@scenario
def devices_are_numbered_as_in_pjrt(folder):
    client, (processes, local) = mrt.default_client(), grid()
    ids = [2048 * process + index for process in range(processes) for index in range(local)]
    assert [device.id for device in client.devices()] == ids
    assert [description.id for description in client.topology.device_descriptions] == ids
    assert {device.process_index for device in client.local_devices()} == {client.process_index}
    everything = mrt.DeviceList(client.devices())
    assert not everything.is_fully_addressable
    assert list(everything.addressable_device_list) == client.local_devices()
    remote = next(device for device in everything if not device.is_addressable)
    with pytest.raises(ValueError, match="local_devices"):
        client.buffer_from_host(1.0, remote)
    assert mrt.distributed.initialize(local) is client


@scenario
def every_collective_on_every_group(folder):
    size, pick = mrt.device_count(), random.Random(0)
    shuffled = pick.sample([device.id for device in mrt.devices()], size)
    for on in (machine(), machine(grid()[::-1]), machine(ids=shuffled)):
        for length, group in itertools.product((0, 3, 400, 1100, 5000, 90_000), range(3)):
            script = [
                step(operation, length, group=group, a=pick.randrange(size))
                for operation in range(len(steps.COLLECTIVES))
            ]
            assert_whole(on.run(script), on.answer(script))


@scenario
def messages_are_cut_into_chunks(folder):
    on = machine((2, 1), [0, 2048])
    script = [step(operation, 2_200_000, a=1) for operation in (steps.PPERMUTE, steps.PSUM)]
    assert_whole(on.run(script), on.answer(script))


@scenario
def two_halos_for_one_partner_keep_their_sides(folder):
    """In one envelope, in one each, and as bulk data, with lengths on both sides of the limits."""
    on = machine((2, 1), [0, 2048])
    script = [step(steps.HALO_EXCHANGE, 3 * width, a=1) for width in (499, 500, 2048, 2049, 1)]
    assert_whole(on.run(script), on.answer(script))


def _reductions(x):
    return mrt.psum(x[0], "x"), mrt.pmean(x[0], "x"), mrt.pmax(x[0, ::2], "x")


@scenario
def reductions_have_the_same_bits_everywhere(folder):
    reduce = mrt.shard_map(_reductions, mesh=line(), in_specs=P("x"), out_specs=P())
    for length in (5, 200_001):
        x = np.random.default_rng(0).normal(size=(mrt.device_count(), length)) * 1e8
        total, mean, greatest = first = mrt.device_get(reduce(x))
        np.testing.assert_allclose(total, x.sum(0), atol=1e-6)
        np.testing.assert_allclose(mean, x.mean(0), atol=1e-6)
        np.testing.assert_array_equal(greatest, x.max(0)[::2])
        assert all(map(np.array_equal, first, mrt.device_get(reduce(x))))
        assert len({row.tobytes() for row in mrt.process_allgather(total)}) == 1


def _sum_of_each(arrays):
    return mrt.psum(arrays, "x")


@scenario
def operands_of_all_sizes_are_reduced_together(folder):
    rng, count = np.random.default_rng(0), mrt.device_count()
    lengths = 1, 300_000, 0, 7, 250_000, 600_001, 9000, 3
    arrays = tuple(rng.integers(-99, 99, (count, n)).astype(float) for n in lengths)
    totals = mrt.shard_map(_sum_of_each, mesh=line(), in_specs=P("x"), out_specs=P())(arrays)
    for total, x in zip(totals, arrays, strict=True):
        assert_whole(total, x.sum(0, keepdims=True))


@scenario
def one_process_can_read_shapes_and_copies(folder):
    x = np.arange(23.0) % 5
    kept, count = mrt.shard_map(
        lambda x: (x[x > 1], mrt.psum((x > 1).sum(), "x")),
        mesh=line(),
        in_specs=P("x"),
        out_specs=(P("x"), P()),
    )(x)
    if mrt.process_index() == 1:
        assert kept.shape == (int(count),) == x[x > 1].shape
        assert float(mrt.device_put(count, mrt.local_devices()[0])) == len(x[x > 1])
        assert "shape=(13,)" in repr(kept)
        with pytest.raises(mrt.Error, match="process_allgather"):
            np.asarray(kept)
        assert [shard.device for shard in kept.addressable_shards] == mrt.local_devices()
    assert_whole(kept, x[x > 1])
    evened = mrt.device_put(kept, kept.sharding)
    assert evened.block_sizes(0) == tuple(map(len, np.array_split(range(13), mrt.device_count())))
    assert_whole(evened, x[x > 1])


@scenario
def resharding_between_any_two_layouts(folder):
    x, reverse = np.arange(35, dtype=np.float16).reshape(7, 5), mrt.devices()[::-1]
    places = [
        *(mrt.NamedSharding(plane(), spec) for spec in (P(), P("d", "p"), P(None, ("p", "d")))),
        mrt.NamedSharding(mrt.make_mesh(2, "x", devices=reverse), P("x")),
        mrt.devices()[0],
        mrt.devices()[-1],
    ]
    for source, target in itertools.product(places, repeat=2):
        assert_whole(mrt.device_put(mrt.device_put(x, source), target), x)
    sizes = {0: [0] * (mrt.device_count() - 1) + [7]}
    cut = mrt.device_put(
        mrt.device_put(x, places[1]), mrt.NamedSharding(line(), P("x")), sizes=sizes
    )
    assert_whole(cut, x)
    assert_whole(mrt.device_put(mrt.device_put(2.5, places[-1]), places[0]), np.array(2.5))


@scenario
def arrays_from_parts(folder):
    (processes, _), me, rows = grid(), mrt.process_index(), mrt.NamedSharding(line(), P("x"))
    parts = [np.full((3 * process + 1, 2), process) for process in range(processes)]
    whole = np.concatenate(parts)
    assert_whole(mrt.make_array_from_process_local_data(rows, parts[me]), whole)
    assert_whole(mrt.make_array_from_process_local_data(rows, whole, whole.shape), whole)
    np.testing.assert_array_equal(mrt.process_allgather(parts[me], tiled=True), whole)
    first = mrt.make_mesh(1, "x", devices=mrt.devices()[:1])
    own = mrt.make_array_from_process_local_data(
        mrt.NamedSharding(first, P("x")), whole[:0] if me else whole
    )
    assert own.shape == whole.shape and len(own.addressable_shards) == (me == 0)
    with pytest.raises(ValueError, match="do not tile"):
        mrt.make_array_from_process_local_data(rows, np.zeros((2, 1 + me)))

    asked = []
    made = mrt.make_array_from_callback(whole.shape, rows, lambda at: asked.append(at) or whole[at])
    assert asked == [shard.index for shard in made.addressable_shards]
    blocks = [shard.data for shard in made.addressable_shards]
    assert_whole(mrt.make_array_from_single_device_arrays(whole.shape, rows, blocks), whole)


@scenario
def save_on_one_mesh_and_load_on_another(folder):
    x, path = np.arange(77.0).reshape(11, 7), folder / "x.npy"
    mrt.save(path, mrt.device_put(x, mrt.NamedSharding(plane(), P("d", "p"))))
    np.testing.assert_array_equal(np.load(path), x)
    assert_whole(mrt.load(path, mrt.NamedSharding(line(), P("x"))), x)
    mrt.save(path, mrt.device_put(-x, mrt.devices()[-1]))
    np.testing.assert_array_equal(np.load(path), -x)
    on = machine()
    with pytest.raises(InjectedError):
        mrt.save(path, on.run([step(steps.RAISE)]))
    with pytest.raises(FileNotFoundError):
        mrt.load(folder / "absent" if mrt.process_index() else path, mrt.NamedSharding(line(), P()))
    np.testing.assert_array_equal(np.load(path), -x)


@scenario
def the_store_is_shared(folder):
    store, me, count = mrt.default_client().kv_store, mrt.process_index(), mrt.process_count()
    store.set(f"from {me}", bytes([me]) * 100_000)
    for process in range(count):
        assert store.get(f"from {process}", 60) == bytes([process]) * 100_000
    assert store.get(f"from {me}", 0) == store.try_get(f"from {me}")
    with pytest.raises(TimeoutError):
        store.get("absent", 0.01)
    with pytest.raises(KeyError):
        store.try_get("absent")


@scenario
def an_exception_reaches_all(folder):
    on, last = machine(), mrt.devices()[-1]
    for operation, length in itertools.product((steps.PSUM, steps.PPERMUTE), (3, 90_000)):
        script = [step(operation, length, a=1)] * 2
        failed = on.run(script, {on.size - 1: [script[0], step(steps.RAISE, a=7)]})
        with pytest.raises(InjectedError) as caught:
            on.run(script, carry=failed).block_until_ready()
        assert caught.value.args == (on.size - 1, 7)
        assert f"device {last.id} of process {last.process_index}" in caught.value.__notes__[0]
        assert_usable(on)


@scenario
def an_early_return_is_an_error(folder):
    on = machine((2, 1), [0, 2048])
    for operation in (steps.PSUM, steps.HALO_EXCHANGE):
        result = on.run([step(operation, 6)], {1: [step(steps.RETURN)]})
        if mrt.process_index() < 2:
            with pytest.raises(mrt.DeadlockError, match="Device 2048 of process 1 returned"):
                result.block_until_ready()
        assert_usable(on)


@scenario
def a_ppermute_of_only_some_is_named_whoever_notices_first(folder):
    """Device 0 leaves it out. Its partner is slow, while device 1 goes on to what follows."""
    if mrt.local_device_count() < 2:
        return
    on, swap = machine((2, 2), [0, 1, 2048, 2049]), step(steps.PPERMUTE, 3, a=2)
    local_barrier, late = step(steps.BARRIER, group=steps.PARTITION), step(steps.SLEEP, a=80_000)
    for own, following, kind in (
        (step(steps.RETURN), step(steps.NOTHING), mrt.DeadlockError),
        (step(steps.RETURN), step(steps.RECEIVE, 3), mrt.DeadlockError),
        (step(steps.RETURN), step(steps.SEND, 3), mrt.DeadlockError),
        (step(steps.RETURN), local_barrier, mrt.DeadlockError),
        (step(steps.BARRIER), local_barrier, mrt.CollectiveMismatchError),
    ):
        result = on.run([swap], {0: [own], 1: [swap, following], 2: [late, swap]})
        if mrt.process_index() < 2:
            with pytest.raises(kind, match="Only some members called ppermute"):
                result.block_until_ready()
    assert_usable(on)


@scenario
def a_mismatch_shows_both_sides(folder):
    on, last = machine(), mrt.local_device_count()
    for odd, text in (
        (step(steps.PSUM, 4), r"int64\[4\]"),
        (step(steps.PSUM, 90_000), r"int64\[90000\]"),
        (step(steps.PSUM_OF_FLOATS, 3), r"float64\[3\]"),
        (step(steps.PPERMUTE, 3, a=last), "ppermute"),
    ):
        result = on.run([step(steps.PSUM, 3)], {position: [odd] for position in range(last)})
        with pytest.raises(mrt.CollectiveMismatchError, match=text) as caught:
            result.block_until_ready()
        assert "int64[3]" in str(caught.value) and "of process 0" in str(caught.value)
        assert_usable(on)


@scenario
def a_cycle_through_processes_is_a_deadlock(folder):
    if mrt.local_device_count() > 1:
        on = machine((2, 2), [0, 1, 2048, 2049])
        order = [step(steps.BARRIER, group=group) for group in (steps.REPLICA, steps.PARTITION)]
        result = on.run(order, {1: order[::-1], 2: order[::-1]})
        if mrt.process_index() < 2:
            with pytest.raises(mrt.DeadlockError, match="device 0 waits for device 2048"):
                result.block_until_ready()
    on = machine((2, 1), [0, 2048])
    result = on.run([step(steps.RECEIVE, 3, a=1), step(steps.BARRIER)], {1: [step(steps.BARRIER)]})
    if mrt.process_index() < 2:
        with pytest.raises(mrt.DeadlockError, match="device 0 waits for device 2048 in recv_from"):
            result.block_until_ready()
    assert_usable(on)


@scenario
def a_different_launch_is_an_error(folder):
    x = np.arange(12.0)
    for kernels in (
        (lambda x: x + 1, lambda x: x + 2),
        (lambda x: mrt.psum(x[:1], "x"), lambda x: mrt.psum(x[:1], "x") * 2),
    ):
        kernel = kernels[mrt.process_index() == 1]
        result = mrt.shard_map(kernel, mesh=line(), in_specs=P("x"), out_specs=P("x"))(x)
        with pytest.raises(mrt.CollectiveMismatchError, match=r"(?s)different launches.*process 1"):
            result.block_until_ready()
        assert_usable(machine())


@scenario
def a_forgotten_psum_is_caught_across_processes(folder):
    x = np.repeat(np.arange(mrt.process_count()), 5 * mrt.local_device_count())
    forgetful = mrt.shard_map(lambda x: x, mesh=line(), in_specs=P("x"), out_specs=P())
    with pytest.raises(ValueError, match="differs along mesh axis 'x'"):
        forgetful(x).block_until_ready()
    assert forgetful(x * 0).tolist() == [0] * 5


@scenario
def cancelling_in_one_process_stops_all(folder):
    on = machine()
    run = on.execute([step(steps.PSUM, 90_000), step(steps.ALL_GATHER, 5000), step(steps.REPEAT)])
    if mrt.process_index() == 1:
        assert run.cancel()
    with pytest.raises(mrt.CancelledError):
        run.outputs[0][0].to_numpy()
    assert len(run.outputs) == mrt.local_device_count()
    assert_usable(on)


@scenario
def a_slow_process_is_left_alone(folder):
    on, script = machine(), [step(steps.PSUM, 3), step(steps.HALO_EXCHANGE, 9000)] * 2
    late = [step(steps.SLEEP, a=150_000), script[0], step(steps.SLEEP, a=150_000), *script[1:]]
    assert_whole(on.run(script, {on.size - 1: late}), on.answer(script))


@scenario
def random_launches_and_faults(folder):
    outcomes = job_chaos.run(100, seed=1)
    assert outcomes["answer"] and outcomes["InjectedError"]


def traffic_of(on, script):
    before = on.client.transport_stats()
    on.run(script).block_until_ready()
    after = on.client.transport_stats()
    return np.array([after[name] - before[name] for name in ("messages_sent", "bytes_sent")])


@scenario
def traffic_is_within_its_bounds(folder):
    on, (processes, local) = machine(), grid()
    steps_needed, words = math.ceil(math.log2(processes)), 48 * 1024
    epilogue = traffic_of(on, [step(steps.NOTHING)])
    assert epilogue[0] == steps_needed
    assert epilogue[1] <= steps_needed * (64 + 16 * local)  # equal reports travel as one
    for operation in range(steps.MESSAGES):
        messages, _ = traffic_of(on, [step(operation, 16, a=1)]) - epilogue
        is_between_neighbours = operation in (steps.PPERMUTE, steps.HALO_EXCHANGE)
        assert 0 < messages <= (2 if is_between_neighbours and local > 1 else steps_needed)
    for operation, least, most in (
        (steps.ALL_TO_ALL, local / 2, 1.1 * local),
        (steps.RAGGED_ALL_TO_ALL, local / 2, 1.1 * local),
        (steps.PSUM_SCATTER, local / 2, 1.1 * local),
        (steps.PSUM, 1, 2.1),
        (steps.EXCLUSIVE_SCAN, 0, 1.1),
        (steps.PBROADCAST, 0, 1.01 * steps_needed),
    ):
        _, nbytes = traffic_of(on, [step(operation, words)]) - epilogue
        assert least <= nbytes / (8 * words) <= most, steps.COLLECTIVES[operation]
    # Empty pieces cost nothing: this is a barrier's traffic.
    assert np.array_equal(
        *(traffic_of(on, [step(op)]) for op in (steps.RAGGED_ALL_TO_ALL, steps.BARRIER))
    )


@scenario
def launches_keep_their_numbers_as_the_processes_change(folder):
    """A failure is passed on by its launch's number, so only that launch may fail."""
    processes, me = range(mrt.process_count()), mrt.process_index()
    sets = [processes, *itertools.combinations(processes, 2)]
    machines = [(machine((len(each), 1), [2048 * at for at in each]), each) for each in sets]
    script, pick, launches = [step(steps.PSUM, 3)], random.Random(0), []
    for _ in range(40):
        (on, members), fails = pick.choice(machines), pick.random() < 0.3
        if me in members:
            launches.append((on, fails, on.run(script, {1: [step(steps.RAISE)]} if fails else {})))
    for on, fails, result in launches:
        if fails:
            with pytest.raises(InjectedError):
                result.block_until_ready()
        else:
            [shard] = result.addressable_shards
            assert shard.data.item() == on.answer(script)[shard.index].item()


@scenario
def a_launch_is_in_flight_on_every_device(folder):
    on, gate = machine(), Gate()
    on.client.synchronize()
    results = [on.run([gate.hold]) for _ in range(2)]
    assert {device.inflight_computations for device in mrt.devices()} == {2}
    gate.open()
    mrt.block_until_ready(results)
    gate.close()
    assert {device.inflight_computations for device in mrt.devices()} == {0}


@scenario
def resharding_takes_no_gil(folder):
    x = np.arange(60_000.0).reshape(-1, 12)
    rows, columns = (mrt.NamedSharding(line(), spec) for spec in (P("x"), P(None, "x")))
    placed = mrt.device_put(x, rows)
    mrt.device_put(placed, columns).block_until_ready()
    on, sleep_with_gil = machine(), ctypes.PyDLL(None).usleep
    on.run([step(steps.SLEEP, a=50_000)])  # so the reshard starts once this thread has the GIL
    interval = sys.getswitchinterval()
    moved, deadline = mrt.device_put(placed, columns), time.monotonic() + 100
    sys.setswitchinterval(1000)
    try:
        while not moved.is_ready():
            assert time.monotonic() < deadline
            sleep_with_gil(1000)
    finally:
        sys.setswitchinterval(interval)
    assert_whole(moved, x)


@scenario
def messages_keep_the_failure_model(folder):
    on = machine()
    last, nothing = on.size - 1, [step(steps.NOTHING)]
    send, receive = (
        functools.partial(step, operation) for operation in (steps.SEND, steps.RECEIVE)
    )
    for scripts, kind, text in (
        ({0: [send(90_000, a=last, b=5)]}, mrt.CollectiveMismatchError, "tag 5 that device 0 sent"),
        ({0: [receive(3, a=mrt.ANY)]}, mrt.DeadlockError, "no other member is still running"),
        ({0: [receive(3, a=last, b=1)], last: [send(3)]}, mrt.DeadlockError, "never be answered"),
        ({0: [send(3, a=last)], last: [receive(4)]}, mrt.CollectiveMismatchError, "has 3 element"),
        (
            {position: [step(steps.PPERMUTE, 3)] for position in range(mrt.local_device_count())},
            mrt.CollectiveMismatchError,
            "Only some members called ppermute",
        ),
        (
            {0: [step(steps.PPERMUTE, 3), receive(3, a=mrt.ANY)]},
            mrt.DeadlockError,
            "never be answered.*\nOnly some members called ppermute",
        ),
    ):
        with pytest.raises(kind, match=text):
            on.run(nothing, scripts).block_until_ready()
        assert_usable(on)
    # The last process has no part in the first launch, so its message comes during that one.
    first, second = machine((2, 1), [0, 2048]), machine((2, 1), [0, on.ids[-1]])
    late = [step(steps.SLEEP, a=100_000), send(3)]
    results = [
        first.run([receive(3, a=mrt.ANY)], {1: late}),
        second.run([receive(4, a=mrt.ANY)], {1: [send(4)]}),
    ]
    mrt.block_until_ready(results)


@scenario
def functions_reduce_in_rank_order(folder):
    size, devices = mrt.device_count(), mrt.devices()
    for order, length in itertools.product(
        (devices[::-1], devices[::2] + devices[1::2]), (7, 3001)
    ):
        mesh = mrt.make_mesh(size, "x", devices=order)
        run = mrt.shard_map(composing, mesh=mesh, in_specs=P("x"), out_specs=COMPOSED_SPECS)
        check_composing(run, size, length, mrt.process_allgather)


def _strided(x):
    block, size = x[0].copy(), mrt.axis_size("x")
    wide = np.zeros((2 * len(block), block.shape[1]))
    mrt.ppermute(block.T, "x", [(at, (at + 1) % size) for at in range(size)], out=wide[::2].T)
    moved = wide[::2].copy()
    mrt.pbroadcast(block, "x", size - 1, out=wide[::2])
    gathered = mrt.all_gather(block, "x", axis=1, tiled=True)
    stacked = mrt.all_to_all(block[:, :size], "x", 1, 0)
    scattered = mrt.psum_scatter(block > 0, "x", scatter_dimension=1, tiled=True)
    mrt.halo_exchange(block, "x", axis=1, periodic=True)
    return moved, wide[::2], gathered, stacked, scattered.T, block


@scenario
def strided_operands_and_inner_axes(folder):
    size = mrt.device_count()
    run = mrt.shard_map(_strided, mesh=line(), in_specs=P("x"), out_specs=P("x"), interpret=True)
    for rows in (4, 3000):
        x = np.random.default_rng(0).normal(size=(size, rows, size + 3))
        halos = x.copy()
        halos[..., 0], halos[..., -1] = np.roll(x[..., -2], 1, 0), np.roll(x[..., 1], -1, 0)
        expected = (
            np.roll(x, 1, 0),
            [x[-1]] * size,
            [np.hstack(x)] * size,
            x[..., :size].transpose(2, 0, 1),
            [(x > 0).sum(0, np.int32).T],
            halos,
        )
        for found, blocks in zip(run(x), expected, strict=True):
            assert_whole(found, np.concatenate(blocks))


@scenario
def an_empty_share_keeps_its_other_lengths(folder):
    size, x = mrt.device_count(), np.arange(5.0 * mrt.device_count()).reshape(-1, 5)
    turn = mrt.shard_map(
        lambda x: mrt.all_to_all(x, "x", 0, 1, tiled=True),
        mesh=line(),
        in_specs=P("x"),
        out_specs=P("x"),
        interpret=True,
    )
    assert_whole(turn(x), x.reshape(1, 5 * size))


def _first(x, copy, number):
    return x + copy.sum() * number


@scenario
def copies_of_a_host_value_must_agree(folder):
    x, odd = np.zeros(mrt.device_count()), float(mrt.process_index() == 1)
    specs = {"mesh": plane(), "in_specs": (P(("p", "d")), P("d"), P()), "out_specs": P(("p", "d"))}
    run, placed = mrt.shard_map(_first, **specs), mrt.NamedSharding(plane(), P("d"))
    for arguments, name in (
        ((x + odd, 1.0), r"args\[1\]"),
        ((mrt.device_put(x + odd, placed), 1.0), r"args\[1\]"),
        ((x, odd), r"args\[2\]"),
    ):
        with pytest.raises(ValueError, match=f"{name} differs between processes 0 and 1"):
            run(x, *arguments).block_until_ready()
    assert_whole(run(x + odd, x, 1.0), np.repeat(np.arange(grid()[0]) == 1, grid()[1]) * 1.0)
    mrt.shard_map(_first, check_vma=False, **specs)(x, x + odd, odd).block_until_ready()


@scenario
def copies_are_compared_wherever_their_devices_lie(folder):
    devices, me = mrt.devices(), mrt.process_index()
    for order in (devices, devices[::-1], random.Random(1).sample(devices, len(devices))):
        mesh = mrt.make_mesh(len(order), "x", devices=order)
        run = mrt.shard_map(_first, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x"))
        x = np.zeros(mesh.size)
        assert_whole(run(x, np.ones(2), 3.0), x + 6)
        for process in range(mrt.process_count()):
            odd = float(me == process)
            for copy, number, index in ((x + odd, 1.0, 1), (x, odd, 2)):
                with pytest.raises(ValueError, match=rf"args\[{index}\] differs between"):
                    run(x, copy, number).block_until_ready()


def _share(x, scale):
    return scale * x / mrt.psum(x, "i"), mrt.axis_index("i")


@scenario
def pmap_covers_the_job(folder):
    (processes, local), me = grid(), mrt.process_index()
    whole = 1.0 + np.arange(processes * local * 3).reshape(processes, local, 3)
    for options in ({}, {"interpret": True}, {"devices": mrt.devices(), "donate_argnums": 0}):
        share = mrt.pmap(_share, "i", in_axes=(0, None), **options)
        result = share(share(whole[me], 2.0)[0], 3.0)
        np.testing.assert_allclose(result[0], 3 * whole[me] / whole.sum((0, 1)))
        assert result[1].tolist() == list(range(me * local, (me + 1) * local))
    assert_whole(result[1], np.arange(processes * local).reshape(processes, local))
    assert_whole(share(np.concatenate(whole), 1.0)[1], np.arange(processes * local))
    if me == 0:  # without a collective, or on its own devices, it needs no other process
        assert mrt.pmap(lambda x: x + 1)(whole[0]).tolist() == (whole[0] + 1).tolist()
        alone = mrt.pmap(_share, "i", in_axes=(0, None), devices=mrt.local_devices())
        np.testing.assert_allclose(alone(whole[0], 1.0)[0], whole[0] / whole[0].sum(0))


@scenario
def arrays_of_one_process_are_stacked(folder):
    own = mrt.device_put(np.arange(3) + 10 * mrt.process_index())
    whole = np.arange(3) + 10 * np.arange(mrt.process_count())[:, None]
    assert_whole(own, whole)
    with pytest.raises(ValueError, match="an array of its own"):
        mrt.save(folder / "own.npy", own)
    mrt.save(folder / "own.npy", mrt.device_put(whole))
    np.testing.assert_array_equal(np.load(folder / "own.npy"), whole)
    np.testing.assert_array_equal(mrt.process_allgather(own, tiled=True), whole.ravel())


@scenario
def views_are_saved(folder):
    x = np.arange(77.0).reshape(11, 7)
    for spec in P("p"), P("d"), P("d", "p"):
        whole = mrt.device_put(x, mrt.NamedSharding(plane(), spec))
        mrt.save_checkpoint(folder / "view", [whole[3:]])
        assert_whole(mrt.load_checkpoint(folder / "view", mesh=plane())[0], x[3:])
        mrt.save(folder / "view.npy", whole[3:])
        np.testing.assert_array_equal(np.load(folder / "view.npy"), x[3:])


@scenario
def a_checkpoint_is_written_by_all(folder):
    x, path = np.arange(77.0).reshape(11, 7), folder / "checkpoint"
    sizes = {0: [0] * (mrt.device_count() - 1) + [11]}
    cut = mrt.device_put(x, mrt.NamedSharding(line(), P("x")), sizes=sizes)
    mrt.save_checkpoint(path, {"x": cut, "step": 3})
    assert mrt.load_checkpoint(path, mesh=line())["x"].block_sizes(0) == tuple(sizes[0])
    with pytest.raises(ValueError, match="different arrays"):
        mrt.save_checkpoint(path, mrt.device_put(x))
    state = mrt.load_checkpoint(path, mesh=mrt.make_mesh(grid(), ("x", "y")))
    assert state["step"] == 3
    assert_whole(state["x"], x)


@scenario
def interpreted_kernels_span_processes(folder):
    x = np.arange(12.0)
    centre = mrt.shard_map(
        lambda x: x - mrt.psum(mrt.psum(sum(x.tolist()), "p"), "d") / 12,
        mesh=plane(),
        in_specs=P(("p", "d")),
        out_specs=P(("p", "d")),
        interpret=True,
    )
    assert_whole(centre(x), x - x.mean())
    # An empty sum is the integer 0, in all processes but the last.
    last = mrt.shard_map(
        lambda x: np.array([sum(x[x > 10].tolist())]),
        mesh=line(),
        in_specs=P("x"),
        out_specs=P("x"),
        interpret=True,
    )
    assert_whole(last(x), np.append(np.zeros(mrt.device_count() - 1), 11))


if __name__ == "__main__":
    folder, local_devices, *names = sys.argv[1:]
    mrt.distributed.initialize(int(local_devices))
    for name in names or SCENARIOS:
        SCENARIOS[name](Path(folder))
        sys.stdout.write(f"{name} passed\n")
        sys.stdout.flush()
    if mrt.process_index() == 0:
        Path(folder, "bytes_sent").write_text(
            str(mrt.default_client().transport_stats()["bytes_sent"])
        )
