"""Replays against closed forms. Delays are whole seconds, which dwarf what is really computed."""

import json
import math

import numpy as np
import pytest
from failures import interpreter as steps
from failures.interpreter import Gate, Machine, step

import minirt as mrt
from minirt import P

LENGTH = 100
BYTES = 8 * LENGTH
ROUGHLY = {"abs": 0.1}
END = 3
"""The steps in which 5 to 8 nodes end a launch."""


@pytest.fixture(scope="module")
def machine(client):
    made = Machine(client, (8, 1))
    made.run([step(steps.NOTHING)]).block_until_ready()
    return made


def profile_of(tmp_path, launch):
    with mrt.profile(tmp_path / "t.json") as profile:
        launch()
    return profile


# The seconds for a latency of 1 alone, and for a bandwidth of BYTES a second alone, on 8 nodes.
@pytest.mark.parametrize(
    ("operation", "latencies", "transfers", "sent"),
    [
        (steps.BARRIER, 3, 0, [0] * 8),
        (steps.PSUM, 3, 7, [BYTES] * 8),
        (steps.PBROADCAST, 3, 3, [0, BYTES, 0, 0, 0, 0, 0, 0]),
        (steps.EXCLUSIVE_SCAN, 3, 7, [BYTES] * 8),
        (steps.ALL_GATHER, 3, 7, [BYTES] * 8),
        (steps.PPERMUTE, 1, 1, [BYTES] * 8),
    ],
)
def test_a_collective_costs_its_formula(machine, tmp_path, operation, latencies, transfers, sent):
    profile = profile_of(tmp_path, lambda: machine.run([step(operation, LENGTH, a=1)] * 2))
    assert profile.simulate(mrt.Network(1, math.inf)).seconds == pytest.approx(
        2 * latencies + END, **ROUGHLY
    )
    simulation = profile.simulate(mrt.Network(0, BYTES))
    assert simulation.seconds == pytest.approx(2 * transfers, **ROUGHLY)
    assert profile.simulate(mrt.Network(1, 1, devices_per_node=8)).seconds < 0.1
    for table in (profile.summary(), simulation.summary()):
        assert [row.bytes_sent for row in table] == [2 * each for each in sent]


def test_a_large_message_to_a_neighbour_waits_for_its_envelope(machine, tmp_path):
    profile = profile_of(tmp_path, lambda: machine.run([step(steps.PPERMUTE, steps.LARGE, a=1)]))
    assert profile.simulate(mrt.Network(1, math.inf)).seconds == pytest.approx(2 + END, **ROUGHLY)


def test_only_nodes_count_and_small_groups_run_side_by_side(client, tmp_path):
    machine = Machine(client, (2, 4))
    script = [step(steps.BARRIER, group=steps.PARTITION)]
    profile = profile_of(tmp_path, lambda: machine.run(script))
    for per_node, rounds in {1: 2 + END, 2: 1 + 2, 4: 0 + 1}.items():
        seconds = profile.simulate(mrt.Network(1, 1, per_node)).seconds
        assert seconds == pytest.approx(rounds, **ROUGHLY)


def _sum_of_columns(x):
    return mrt.psum(x, "node")


def test_a_nodes_devices_share_its_link(client, tmp_path):
    mesh = mrt.make_mesh((2, 4), ("node", "core"))
    f = mrt.shard_map(_sum_of_columns, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    x = mrt.device_put(np.ones(2**14), mrt.NamedSharding(mesh, P()))
    profile = profile_of(tmp_path, lambda: f(x))
    # Four groups reduce and gather half of x each, on four links or on one.
    for per_node, transfers in {1: 1, 4: 4}.items():
        seconds = profile.simulate(mrt.Network(0, x.nbytes, per_node)).seconds
        assert seconds == pytest.approx(transfers, **ROUGHLY)
    assert profile.simulate(mrt.Network(1, math.inf, 4)).seconds == pytest.approx(3 + 1, **ROUGHLY)


@pytest.mark.parametrize(("operation", "transfers"), [(steps.PSUM, 7), (steps.PPERMUTE, 1)])
def test_traffic_within_a_node_has_its_own_costs(machine, tmp_path, operation, transfers):
    profile = profile_of(tmp_path, lambda: machine.run([step(operation, LENGTH, a=1)]))
    network = mrt.Network(100, 1, 8, node_latency=2, node_bandwidth=BYTES)
    assert profile.simulate(network).seconds == pytest.approx(2 + transfers, **ROUGHLY)
    for wrong in [{"node_latency": -1}, {"node_bandwidth": 0}, {"node_bandwidth": "fast"}]:
        with pytest.raises(mrt.Error, match=next(iter(wrong))):
            mrt.Network(1, 1, **wrong)


def test_a_tape_waits_for_the_nodes_to_agree_on_what_it_keeps(client, tmp_path):
    x = mrt.device_put(np.ones(10**5), mrt.NamedSharding(mrt.make_mesh(2, "x"), P("x")))
    network = mrt.Network(1, math.inf)
    one = profile_of(tmp_path, lambda: (x + 1).block_until_ready())
    assert one.simulate(network).seconds == pytest.approx(1, **ROUGHLY)
    two = profile_of(tmp_path, lambda: mrt.block_until_ready([x + 1, x * 2]))
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    launches = sum(event.get("cat") == "launch" for event in events) // 2
    assert two.simulate(network).seconds == pytest.approx(2 + launches, **ROUGHLY)


def _staggered(x, pause):
    """Device 0 is late. Its delay crosses one halo at each step."""
    mrt.mark("pause")
    mrt.sleep(pause if mrt.axis_index("x") == 0 else 0)
    mrt.mark('halos "é')
    padded = np.zeros(LENGTH + 2)
    for _ in range(2):
        mrt.halo_exchange(padded, "x", axis=0)
    return x


def test_a_straggler_delays_only_those_that_depend_on_it(client, tmp_path):
    mesh = mrt.make_mesh((6,), ("x",))
    f = mrt.shard_map(_staggered, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    f(np.zeros(6), 0.0).block_until_ready()
    profile = profile_of(tmp_path, lambda: f(np.zeros(6), 0.25))
    assert profile.summary()[0].wait >= 0.25 > 5 * profile.summary()[0].compute
    assert [row.bytes_sent for row in profile.summary()] == [16, 32, 32, 32, 32, 16]
    simulation = profile.simulate(mrt.Network(1, math.inf))
    assert simulation.seconds == pytest.approx(2.25 + END, **ROUGHLY)
    assert simulation.seconds_of("pause") == pytest.approx(0.25, **ROUGHLY)
    totals = [row.compute + row.wait + row.copy for row in simulation.summary()]
    assert totals == pytest.approx([2.25, 2, 2.25, 2, 2, 2], **ROUGHLY)
    simulation.save(tmp_path / "simulated.json")
    for file in ("t.json", "simulated.json"):
        events = json.loads((tmp_path / file).read_text())["traceEvents"]
        marks = [event["name"] for event in events if event.get("cat") == "mark"]
        assert marks == ["pause", 'halos "é'] * 6


def _relay(x):
    rank, size = mrt.axis_index("x"), mrt.axis_size("x")
    message = np.zeros(LENGTH)
    if rank > 0:
        mrt.probe("x")
        mrt.recv_from(message, "x", tag=2)  # the second to be sent
        mrt.recv_from(message, "x", tag=1)
    if rank + 1 < size:
        mrt.send_to(message, "x", rank + 1, tag=1)
        mrt.send_to(message, "x", rank + 1, tag=2)
    return x


def test_messages_chain_and_share_their_senders_link(client, tmp_path):
    f = mrt.shard_map(_relay, mesh=mrt.make_mesh((4,), ("x",)), in_specs=P("x"), out_specs=P("x"))
    profile = profile_of(tmp_path, lambda: f(np.zeros(4)))
    assert profile.simulate(mrt.Network(5, BYTES)).seconds == pytest.approx(
        3 * (5 + 2) + 2 * 5, **ROUGHLY
    )
    assert [row.bytes_sent for row in profile.summary()] == [2 * BYTES] * 3 + [0]


def test_a_reshard_is_counted_and_waits_for_its_input(client, machine, tmp_path):
    gate, elsewhere = Gate(), client.devices()[20]

    def launch():
        result = machine.run([gate.hold, step(steps.BARRIER)])
        mrt.device_put(result, elsewhere)
        gate.open()

    profile = profile_of(tmp_path, launch)
    gate.close()
    assert {row.device_id: row.bytes_sent for row in profile.summary()} == {
        **dict.fromkeys(range(8), 8),
        20: 0,
    }
    assert profile.simulate(mrt.Network(1, 8)).seconds == pytest.approx(3 + END + 1 + 8, abs=0.5)


def _count(x, rounds):
    total = 0.0
    for index in range(rounds):
        total += np.sqrt(index + total)
    return x + mrt.psum(total, "x")


def test_compute_time_leaves_out_the_time_that_others_had_the_core(client, tmp_path):
    def compute_times(size):
        mesh = mrt.make_mesh((size,), ("x",))
        f = mrt.shard_map(_count, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
        f(np.zeros(size), 1).block_until_ready()
        return [
            row.compute
            for row in profile_of(tmp_path, lambda: f(np.zeros(size), 3_000_000)).summary()
        ]

    [alone] = compute_times(1)
    assert alone / 3 < np.median(compute_times(24)) < 3 * alone


def test_refusals(machine, tmp_path):
    network = mrt.Network(1e-6, 1e9)
    with mrt.profile(tmp_path / "t.json", max_events=20) as profile:
        machine.run([step(steps.BARRIER)] * 50)
        with pytest.raises(mrt.FailedPreconditionError, match="has not ended"):
            profile.simulate(network)
    with pytest.raises(mrt.FailedPreconditionError, match=r"dropped .* max_events=(\d+)") as caught:
        profile.simulate(network)
    enough = int(str(caught.value).split("max_events=")[1].split()[0])
    with mrt.profile(tmp_path / "t.json", max_events=enough) as profile:
        machine.run([step(steps.BARRIER)] * 50)
    assert profile.simulate(network).seconds > 50 * 3e-6
    with pytest.raises(TypeError, match="Give a Network"):
        profile.simulate((1e-6, 1e9))
    for wrong in [(-1, 1), (math.nan, 1), (1, 0), (1, math.nan), (1, 1, 0), ("1", 1), (1, 1, 1.5)]:
        with pytest.raises(mrt.Error):
            mrt.Network(*wrong)


def test_a_failed_launch_is_replayed_as_far_as_it_got(machine, tmp_path):
    meet = step(steps.BARRIER)
    with mrt.profile(tmp_path / "t.json") as profile, pytest.raises(steps.InjectedError):
        machine.run([meet, meet], {3: [meet, step(steps.RAISE)]}).block_until_ready()
    assert profile.simulate(mrt.Network(1, 1)).seconds < 3.1 + END
