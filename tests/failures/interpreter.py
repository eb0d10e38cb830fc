"""One kernel that runs a different list of steps on each device, so that little is compiled.

A step is `(operation, group, length, a, b)`. Each device keeps a running hash. A collective sends
`length` words made from that hash, and what it returns is hashed in, so one wrong word shows.
"""

import os

import numpy as np
from numba import types

import minirt as mrt
from minirt import P

AXES = ("replica", "partition")
ALL, REPLICA, PARTITION = range(3)
GROUP_AXES = (AXES, "replica", "partition")

# Where `b` is not 0, it makes the call's arguments invalid.
COLLECTIVES = (
    "barrier",
    "psum",
    "pmax",
    "psum in place",
    "psum_scatter",
    "exclusive_scan",
    "all_gather",
    "all_to_all",
    "ragged_all_to_all",
    "pbroadcast",  # from member `a`
    "ppermute",  # a rotation by `a`
    "halo_exchange",  # periodic if `a` is odd
    "messages",  # to the members `a` and `a + 1` further on, received in the other order
)
(
    BARRIER,
    PSUM,
    PMAX,
    PSUM_IN_PLACE,
    PSUM_SCATTER,
    EXCLUSIVE_SCAN,
    ALL_GATHER,
    ALL_TO_ALL,
    RAGGED_ALL_TO_ALL,
    PBROADCAST,
    PPERMUTE,
    HALO_EXCHANGE,
    MESSAGES,
    PSUM_OF_FLOATS,
    SEND,  # to member `a`, with tag `b`
    RECEIVE,  # from member `a`, with tag `b`. Either may be ANY
    NOTHING,
    RETURN,
    RAISE,  # InjectedError(position, a), in a helper, while `length` words are allocated
    SLEEP,  # for `a` microseconds
    HOLD,  # at a Gate
    ARRIVE,  # at a Gate
    PRINT,
    SWALLOW,  # every later exception
    REPEAT,  # from the first step
) = range(25)

# Words in a message that is copied, and in one that is read in place.
SMALL, LARGE = 3, 5000

_THREE_WORDS = types.int64(types.int64, types.int64, types.int64)
_read = types.ExternalFunction("read", _THREE_WORDS)
_write = types.ExternalFunction("write", _THREE_WORDS)
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


class InjectedError(Exception):
    pass


def _collectives_over(axis):
    def collective(operation, x, a, b):
        size, rank, length = mrt.axis_size(axis), mrt.axis_index(axis), len(x)
        if operation == BARRIER:
            mrt.barrier(axis)
        elif operation == PSUM:
            return mrt.psum(x, axis, out=np.empty(length + b, np.int64))
        elif operation == PMAX:
            return mrt.pmax(x, axis)
        elif operation == PSUM_IN_PLACE:
            mrt.psum(x, axis, out=x)
        elif operation == PSUM_SCATTER:
            return mrt.psum_scatter(x, axis, scatter_dimension=b, tiled=True)
        elif operation == EXCLUSIVE_SCAN:
            return mrt.exclusive_scan(x, axis, out=np.empty(length + b, np.int64))
        elif operation == ALL_GATHER:
            return mrt.all_gather(x, axis, tiled=True, out=np.empty(size * length + b, np.int64))
        elif operation == ALL_TO_ALL:
            return mrt.all_to_all(x, axis, b, 0, tiled=True)
        elif operation == RAGGED_ALL_TO_ALL:
            counts = np.empty(size, np.int64)
            for member in range(size):
                counts[member] = length // size
            counts[(rank + 1) % size] += length % size + b
            return mrt.ragged_all_to_all(x, counts, axis)[0]
        elif operation == PBROADCAST:
            return mrt.pbroadcast(x, axis, a % size + b * size)
        elif operation == PPERMUTE:
            perm = np.empty((size, 2), np.int64)
            for member in range(size):
                perm[member, 0], perm[member, 1] = member, (member + a) % size
            perm[0, 1] += b
            return mrt.ppermute(x, axis, perm)
        elif operation == HALO_EXCHANGE:
            mrt.halo_exchange(x, axis, axis=0, width=length // 3 + b, periodic=a % 2 == 1)
        elif operation == MESSAGES:
            for tag in range(2):
                mrt.send_to(x + tag, axis, (rank + a + tag) % size + b * size, tag=tag)
            second = np.empty(mrt.probe(axis, (rank - a - 1) % size, tag=1)[2], np.int64)
            mrt.recv_from(second, axis, (rank - a - 1) % size, tag=1)
            mrt.recv_from(x, axis, (rank - a) % size, tag=0)
            x += 3 * second
        elif operation == SEND:
            mrt.send_to(x, axis, a, tag=b)
        elif operation == RECEIVE:
            mrt.recv_from(x, axis, a, tag=b)
        else:
            mrt.psum(np.empty(length, np.float64), axis)
        return x

    return collective


_over_all, _over_replica, _over_partition = map(_collectives_over, GROUP_AXES)


def _fail(position, tag):
    raise InjectedError(position, tag)


def _perform(step, state):
    operation, group, length, a, b = step[0], step[1], step[2], step[3], step[4]
    position = mrt.axis_index()
    x = np.empty(length, np.int64)
    for index in range(length):
        x[index] = state + index * (position + 1)
    if operation == RAISE:
        _fail(position, a)
    elif operation == SLEEP:
        _usleep(np.int32(a))
    elif operation == HOLD:
        while _read(a, np.int64(step.ctypes.data), 1) != 0:  # no byte comes, only the end
            pass
    elif operation == ARRIVE:
        _write(b, np.int64(step.ctypes.data), 1)
    elif operation == PRINT:
        print(a)
    elif operation < NOTHING:
        if group == ALL:
            x = _over_all(operation, x, a, b)
        elif group == REPLICA:
            x = _over_replica(operation, x, a, b)
        else:
            x = _over_partition(operation, x, a, b)
        state = 31 * state + len(x)
        for index in range(len(x)):
            state += (2 * index + 1) * x[index]
    # Using `x` last keeps it alive during the calls above.
    return state + 0 * len(x)


def interpret(program, carry):
    """Returns `carry[0]` plus this device's hash."""
    state, swallows, index = mrt.axis_index() + 1, False, 0
    while index < program.shape[1]:
        step = program[0, index]
        index += 1
        if step[0] == RETURN:
            break
        elif step[0] == SWALLOW:
            swallows = True
        elif step[0] == REPEAT:
            index = 0
        elif swallows:
            try:  # noqa: SIM105  (numba has no `suppress`)
                state = _perform(step, state)
            except Exception:
                pass
        else:
            state = _perform(step, state)
    result = np.empty(1, np.int64)
    result[0] = carry[0] + state
    return result


def step(operation, length=0, *, group=ALL, a=0, b=0):
    return (operation, group, length, a, b)


def program_for(size, steps, exceptions=None):
    """Every device gets `steps`, but those in `exceptions` get the list that is given there."""
    lists = [(exceptions or {}).get(position, steps) for position in range(size)]
    longest = max(map(len, lists))
    return np.array([[*own, *[step(NOTHING)] * (longest - len(own))] for own in lists], np.int64)


class Machine:
    """The interpreter on a grid of a client's devices."""

    def __init__(self, client, shape, ids=None):
        self.client, self.shape, self.size = client, shape, shape[0] * shape[1]
        self.ids = list(ids or [device.id for device in client.devices()[: self.size]])
        devices = np.array([client.lookup_device(id) for id in self.ids], object)
        self.mesh = mrt.Mesh(devices.reshape(shape), AXES)
        self.call = mrt.shard_map(interpret, mesh=self.mesh, in_specs=P(AXES), out_specs=P(AXES))
        self.zeros = mrt.device_put(
            np.zeros(self.size, np.int64), mrt.NamedSharding(self.mesh, P(AXES))
        )
        self._executable = None

    def run(self, steps, exceptions=None, carry=None):
        program = program_for(self.size, steps, exceptions)
        return self.call(program, self.zeros if carry is None else carry)

    def execute(self, steps, exceptions=None):
        return self.execute_program(program_for(self.size, steps, exceptions))

    def execute_program(self, program):
        """Through the runtime interface, whose launches have futures and can be cancelled."""
        if self._executable is None:
            self._executable = self.client.compile(
                interpret,
                [mrt.ShapeSpec((1, None, 5), np.int64), mrt.ShapeSpec((1,), np.int64)],
                device_assignment=mrt.DeviceAssignment(np.reshape(self.ids, self.shape)),
            )
            self._carries = [
                self.client.buffer_from_host(np.zeros(1, np.int64), device)
                for device in self._executable.addressable_devices
            ]
        program = program[[device.is_addressable for device in self._executable.devices]]
        return self._executable.execute(
            [
                [self.client.buffer_from_host(own[None], carry.device), carry]
                for own, carry in zip(program, self._carries, strict=True)
            ]
        )

    def answer(self, steps):
        return answer(self.shape, steps)


class Gate:
    """Holds devices, asleep in a read from a pipe, until the host opens it."""

    def __init__(self):
        self._held, self._opener = os.pipe()
        self._arrivals, self._bell = os.pipe()
        self.hold = step(HOLD, a=self._held)
        self.arrive = step(ARRIVE, b=self._bell)

    def await_arrivals(self, count=1):
        while count:
            count -= len(os.read(self._arrivals, count))

    def open(self):
        if self._opener is not None:
            os.close(self._opener)
            self._opener = None

    def close(self):
        """Only when no launch can use the gate any more."""
        for descriptor in (self._held, self._arrivals, self._bell):
            os.close(descriptor)


def _cut(x, factors):
    """Along the last axis, by one mesh axis after the other."""
    pieces = [x]
    for parts in factors:
        pieces = [part for piece in pieces for part in np.array_split(piece, parts, axis=-1)]
    return pieces


def _exchange(operation, x, a, factors):
    """What the members of one group receive, by NumPy. `x` has a row for each."""
    size, length = x.shape
    if operation in (PSUM, PSUM_IN_PLACE):
        return [x.sum(0)] * size
    if operation == PMAX:
        return [x.max(0)] * size
    if operation == PSUM_SCATTER:
        return _cut(x.sum(0), factors)
    if operation == EXCLUSIVE_SCAN:
        return x.cumsum(0) - x
    if operation == ALL_GATHER:
        return [x.ravel()] * size
    if operation == ALL_TO_ALL:
        return [piece.ravel() for piece in _cut(x, factors)]
    if operation == RAGGED_ALL_TO_ALL:
        counts = length // size + length % size * np.roll(np.eye(size, dtype=int), 1, axis=1)
        targets = np.array([np.repeat(np.arange(size), row) for row in counts])
        return [x[targets == member] for member in range(size)]
    if operation == PBROADCAST:
        return [x[a % size]] * size
    if operation == PPERMUTE:
        return np.roll(x, a, axis=0)
    if operation == MESSAGES:
        return np.roll(x, a, axis=0) + 3 * np.roll(x + 1, a + 1, axis=0)
    if operation == HALO_EXCHANGE and (width := length // 3):
        filled, edge = x.copy(), 1 - a % 2
        filled[edge:, :width] = np.roll(x[:, -2 * width : -width], 1, axis=0)[edge:]
        filled[: size - edge, -width:] = np.roll(x[:, width : 2 * width], -1, axis=0)[: size - edge]
        return filled
    return x


def answer(shape, steps):
    """The hashes that `interpret` must return when all devices run `steps`."""
    grid = np.arange(shape[0] * shape[1]).reshape(shape)
    state = grid.ravel() + 1
    for operation, group, length, a, _ in steps:
        if operation >= NOTHING:
            continue
        x = state[:, None] + np.arange(length) * (grid.reshape(-1, 1) + 1)
        weights = 2 * np.arange(grid.size * (length + grid.size)) + 1
        lengths, sums = np.empty_like(state), np.empty_like(state)
        for members in (grid.reshape(1, -1), grid.T, grid)[group]:
            rows = _exchange(operation, x[members], a, (shape, shape[:1], shape[1:])[group])
            for position, row in zip(members, rows, strict=True):
                lengths[position], sums[position] = len(row), row @ weights[: len(row)]
        state = 31 * state + lengths + sums
    return state
