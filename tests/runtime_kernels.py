"""Small kernels that the tests of the runtime interface share. Each is compiled once."""

import functools

import numpy as np

import minirt as mrt

VECTOR = mrt.ShapeSpec([None], np.float64)
LONG = 30  # seconds: only turns a hang into a failure


def add_one(x):
    return x + 1


def add_one_in_place(x):
    x += 1
    return x


def gated(x):
    """Runs until the host feeds it a number, and raises if that is negative."""
    gate = mrt.infeed(np.empty(()))[()]
    if gate < 0:
        raise ValueError("a negative gate")
    return mrt.psum(x + gate)


@functools.cache
def _serialized(kernel, specs, donate_argnums):
    return mrt.default_client().compile(kernel, specs, donate_argnums=donate_argnums).serialize()


def load(client, kernel, specs=(VECTOR,), *, devices=None, donate_argnums=()):
    """`kernel` as an executable of `client`: on its first `devices` devices, or else portable."""
    assignment = devices and client.default_device_assignment(devices)
    data = _serialized(kernel, specs, donate_argnums)
    return client.deserialize_executable(data, device_assignment=assignment)


def put(device, values=(1.0, 2.0)):
    return device.client.buffer_from_host(np.asarray(values), device)


def run_on_ones(executable, **options):
    return executable.execute([[put(device, [1.0])] for device in executable.devices], **options)


def result_of(run, position=0):
    run.future.result(LONG)
    return run.outputs[position][0].to_numpy().tolist()


def bytes_in_use(device):
    return device.memory_stats()["bytes_in_use"]


def aligned(count, offset=0):
    """`arange(count)` in float64, starting `offset` bytes after a multiple of 64."""
    room = np.empty(8 * count + 128, np.uint8)
    start = -room.ctypes.data % 64 + offset
    array = room[start : start + 8 * count].view(np.float64)
    array[:] = np.arange(count)
    return array
