"""send_to, recv_from and probe within one process, and how they fail."""

import numpy as np
import pytest
from collective_models import assert_same, blocks_of, on_line
from failures import interpreter as steps
from failures.interpreter import Machine, step

import minirt as mrt
from minirt import ANY, P


def ring_of_tuples(x):
    """Strided arrays and a scalar in one message, into strided arrays of another shape."""
    rank, size = mrt.axis_index("x"), mrt.axis_size("x")
    sent = x.copy()
    mrt.send_to((sent.T[::-1], rank, (sent[0, ::2] > 0,)), "x", (rank + 1) % size, tag=2**40)
    sent[:] = 0
    flat, sender, signs = np.zeros(2 * x.size), np.zeros(1, np.int64), np.zeros(3, np.bool_)
    seen = mrt.probe("x")
    source, tag = mrt.recv_from((flat[::2], sender, (signs,)), "x")
    return flat[::2], np.array([*seen, source, tag, sender[0]]), signs


@pytest.mark.parametrize(("size", "interpret"), [(1, False), (3, False), (3, True)])
def test_tuples_with_any_strides(size, interpret):
    x = np.random.default_rng(0).normal(size=(size, 4, 5))
    flat, facts, signs = on_line(ring_of_tuples, size, interpret=interpret)(x.reshape(-1, 5))
    before = np.roll(x, 1, axis=0)
    assert_same(flat, before.transpose(0, 2, 1)[:, ::-1].ravel())
    assert_same(signs, (before[:, 0, ::2] > 0).ravel())
    for rank, found in enumerate(blocks_of(facts)):
        source = (rank - 1) % size
        assert found.tolist() == [source, 2**40, 20 + 1 + 3, source, 2**40, source]


def flood(count):
    """All send to member 0, which takes the odd tags first. Lengths cross the short limit."""
    rank, size = mrt.axis_index("x"), mrt.axis_size("x")
    for number in range(count):
        mrt.send_to(np.full(1 + number % 11, number), "x", 0, tag=number % 2)
    log = np.empty((count * size * (rank == 0), 3), np.int64)
    for row in range(len(log)):
        source, tag, length = mrt.probe("x", tag=1 if row < len(log) // 2 else ANY)
        values = np.empty(length, np.int64)
        mrt.recv_from(values, "x", source, tag=tag)
        log[row, 0], log[row, 1], log[row, 2] = source, values.min(), values.sum()
    return log


@pytest.mark.parametrize("size", [2, 16])
def test_each_senders_messages_keep_their_order(client, size):
    result = on_line(flood, size, in_specs=P())(600)
    log, numbers = np.asarray(result), np.r_[1:600:2, 0:600:2]
    for source in range(size):
        assert_same(log[log[:, 0] == source, 1:], np.c_[numbers, numbers * (1 + numbers % 11)])


def test_groups_keep_their_messages_apart(client):
    def kernel(x):
        row, column = mrt.axis_index("a"), mrt.axis_index("b")
        mrt.send_to(10 * row + column, ("a", "b"), 2 * row + 1 - column)
        mrt.send_to(-10 * row - column, "b", 1 - column)
        out = np.empty(2, np.int64)
        mrt.recv_from(out[:1], "b")
        mrt.recv_from(out[1:], None)  # another spelling of ("a", "b")
        return out

    mesh, spec = mrt.make_mesh((2, 2), ("a", "b")), P(("a", "b"))
    found = mrt.shard_map(kernel, mesh=mesh, in_specs=P(), out_specs=spec, interpret=True)(0)
    assert found.tolist() == [-1, 1, 0, 0, -11, 11, -10, 10]


def send(target, length=3, tag=0):
    return step(steps.SEND, length, a=target, b=tag)


def receive(source=ANY, length=3, tag=ANY):
    return step(steps.RECEIVE, length, a=source, b=tag)


BARRIER = step(steps.BARRIER)
PAIRWISE = step(steps.PPERMUTE, 3)  # each member is its own partner, so nobody waits
FAULTS = {
    "the source returns": ({0: [receive(2)]}, mrt.DeadlockError, "never.*device 2 has returned"),
    "all return": ({1: [receive()]}, mrt.DeadlockError, "no other member is still running"),
    "another tag": (
        {0: [send(1, tag=4)], 1: [receive(0, tag=5)]},
        mrt.DeadlockError,
        r"recv_from\(source=0, tag=5\) over .*can never be answered",
    ),
    "from itself": ({0: [receive(0)]}, mrt.DeadlockError, "its own source"),
    "all wait for any": ({at: [receive()] for at in range(3)}, mrt.DeadlockError, "in a cycle"),
    "a cycle through a collective": (
        {0: [receive(), BARRIER], 1: [BARRIER, send(0)], 2: [BARRIER]},
        mrt.DeadlockError,
        r"(?s)recv_from\(source=ANY.*devices 1, 2 wait for device 0 in barrier",
    ),
    "a wrong length": (
        {0: [send(1, 5000)], 1: [receive(0, 4)]},
        mrt.CollectiveMismatchError,
        "on device 1: the message from device 0 has 5000 element.*out has 4",
    ),
    "never received": (
        {2: [send(1), send(1, 5000, 7)], 1: [receive()]},
        mrt.CollectiveMismatchError,
        "on device 1.*tag 7 that device 2 sent.*never received",
    ),
    "no such target": ({0: [send(3)]}, mrt.InvalidArgumentError, "target is 3"),
    "no such source": ({0: [receive(-2)]}, mrt.InvalidArgumentError, "source is -2"),
    "a negative tag": ({0: [send(1, tag=-1)]}, mrt.InvalidArgumentError, "tag is -1"),
    "a ppermute of some": ({1: [PAIRWISE]}, mrt.CollectiveMismatchError, "Only some.*ppermute"),
    "a ppermute of some, and then a receive": (
        {0: [PAIRWISE, receive(2)], 1: [PAIRWISE]},
        mrt.DeadlockError,
        "Device 2 returned while device 0 waits for it in recv_from.*\nOnly some.*ppermute",
    ),
    "a ppermute of some, and then a receive from any": (
        {0: [PAIRWISE, receive(mrt.ANY)], 1: [PAIRWISE]},
        mrt.DeadlockError,
        "never be answered.*\nOnly some.*ppermute.*device 2 has called it 0",
    ),
    "a ppermute of some, and then a send": (
        {1: [PAIRWISE, send(0)], 2: [PAIRWISE]},
        mrt.CollectiveMismatchError,
        "Only some members called ppermute",
    ),
    "a ppermute of some, and then a barrier": (
        {0: [PAIRWISE, BARRIER], 1: [PAIRWISE, BARRIER], 2: [BARRIER]},
        mrt.CollectiveMismatchError,
        "Only some members called ppermute.*use send_to",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_leaves_no_memory(name):
    scripts, kind, text = FAULTS[name]
    with mrt.Client(3) as client:
        on = Machine(client, (3, 1))
        before = [device.memory_stats()["bytes_in_use"] for device in client.devices()]
        with pytest.raises(kind, match=text):
            on.run([step(steps.NOTHING)], scripts).block_until_ready()
        script = [step(steps.MESSAGES, 5000, a=1)]
        assert_same(on.run(script), on.answer(script))
        client.synchronize()
        during = [device.memory_stats()["bytes_in_use"] for device in client.devices()]
        assert np.subtract(during, before).max() < 1000  # the failed launch's own arguments


def test_a_receiver_waits_for_one_slow_sender_among_stuck_ones(client):
    scripts = {
        0: [receive(), send(1), BARRIER],
        1: [receive(0), BARRIER],
        2: [step(steps.SLEEP, a=150_000), send(0), BARRIER],
    }
    Machine(client, (4, 1)).run([BARRIER], scripts).block_until_ready()


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        (np.float32(1), "holds float32, but out is float64"),
        ((1.0, 2.0), r"2 array\(s\), but out has 1"),
    ],
)
def test_a_wrong_dtype_or_structure(sent, text):
    def kernel(x):
        mrt.send_to(sent, "x", 0)
        mrt.recv_from(np.empty(1), "x")
        return x

    with pytest.raises(mrt.CollectiveMismatchError, match=text):
        on_line(kernel, 1, interpret=True)(np.zeros(1))


@pytest.mark.parametrize("length", [1, 1000])
def test_buffered_messages_count_towards_the_memory_limit(length):
    with mrt.Client(2, memory_limit=100_000) as client:
        on = Machine(client, (2, 1))
        endless = {0: [send(1, length), step(steps.REPEAT)]}
        with pytest.raises(mrt.ResourceExhaustedError, match=r"Device 0.*memory_limit"):
            on.run([BARRIER], endless).block_until_ready()
        client.synchronize()
        script = [step(steps.MESSAGES, 1000, a=1)] * 40
        assert_same(on.run(script), on.answer(script))
