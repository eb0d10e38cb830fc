"""A launch's memory and set-up in one process do not grow with the devices of the others."""

import sys

import pytest
from support import run_job

SCRIPT = """
import ctypes
import minirt as mrt
from failures.interpreter import Gate, Machine
from mpi4py import MPI

client = mrt.distributed.initialize(300 if MPI.COMM_WORLD.rank else 2)
size_of = ctypes.CDLL(None).malloc_usable_size
for remote in (range(1), range(300)):
    others = [2048 + index for index in remote]
    on, gate = Machine(client, (1, len(others) + 2), [0, *others, 1]), Gate()
    result = on.run([gate.hold])
    with client.scheduler.in_flight.unfinished() as launches:
        blocks = [each.malloc_address for launch in launches for each in (launch, launch.event)]
        if client.process_index == 0:
            print(sum(size_of(ctypes.c_void_p(block)) for block in blocks))
    gate.open()
    result.block_until_ready()
    gate.close()
    client.synchronize()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs malloc_usable_size")
def test_a_launch_has_no_memory_for_other_processes_devices():
    done = run_job(2, "-c", SCRIPT, timeout=100)
    assert done.returncode == 0, done.stderr
    beside_one, beside_many = map(int, done.stdout.split())
    assert 0 < beside_many < beside_one + 100  # malloc may hand out a slightly larger block


COUNT_LINES = """
import gc, sys
import numpy as np, minirt as mrt
from mpi4py import MPI

def count_lines(launch):
    seen = []
    def trace(*_):
        seen.append(1)
        return trace
    launch()
    client.synchronize()
    sys.settrace(trace)
    launch()
    sys.settrace(None)
    return len(seen)

def total(x):
    return mrt.psum(x, "replica")

gc.disable()  # its finalizers would be counted
client = mrt.distributed.initialize(1 if MPI.COMM_WORLD.rank else 20)
for remote in (1, 20):
    devices = [*client.devices()[:remote], client.devices()[-1]]
    mapped = mrt.pmap(total, "replica", devices=devices)
    executable = client.compile(
        total,
        [mrt.ShapeSpec((), np.float64)],
        device_assignment=mrt.DeviceAssignment([[device.id] for device in devices]),
    )
    rows = [[1.0] for _ in executable.addressable_devices]
    x = mapped(np.ones(len(rows)))
    count = count_lines(lambda: (mapped(x), executable.execute(rows)))
    if client.process_index == 1:
        print(count)
"""


def test_pmap_and_execute_run_no_python_for_other_processes_devices():
    done = run_job(2, "-c", COUNT_LINES, timeout=100)
    assert done.returncode == 0, done.stderr
    beside_one, beside_many = map(int, done.stdout.split())
    assert beside_many < beside_one + 19  # less than a line for each further device
