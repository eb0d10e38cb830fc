"""The chaos test across the processes of a job, which all draw the same random launches.

    PYTHONPATH=tests mpiexec -n 4 python tests/distributed/job_chaos.py --launches 20000

Now and then one process alone cancels a launch, or is interrupted while it waits for one, which
must do that launch no harm.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import random
import signal
import time

import chaos
import numpy as np
from failures.interpreter import Machine
from support import wait_until

import minirt as mrt

CANCELLED = chaos.Fault(mrt.CancelledError, "")


class JobHost(chaos.Host):
    def __init__(self, client, seed, on_progress):
        self._random, self._on_progress = random.Random(seed), on_progress
        ids = [device.id for device in client.devices()]
        shapes = [shape for shape in chaos.SHAPES if shape[0] * shape[1] <= len(ids)]
        self._machines = [
            Machine(client, shape, self._random.sample(ids, shape[0] * shape[1]))
            for shape in shapes
        ]
        self._machines.append(Machine(client, (mrt.process_count(), mrt.local_device_count())))

    def run(self, count):
        outcomes, pending, chance = collections.Counter(), collections.deque(), self._random.random
        for index in range(count):
            if index % 4 == 0:
                machine = self._random.choice(self._machines)
                script = [self._collective() for _ in range(self._random.randint(1, 6))]
                answer, depth = machine.answer(script), self._random.choice((0, 1, 4))
                self._on_progress()
            program, faults = self._program(machine, script)
            disturbance, delay = chance(), 1e-5 + 5e-4 * chance()
            is_mine = self._random.choice(machine.mesh.flat_devices).is_addressable
            while len(pending) > (0 if disturbance < 0.1 else depth):
                outcomes[check(*pending.popleft())] += 1
            launch = machine.call.launch(program, machine.zeros)
            if disturbance < 0.05 and is_mine:
                launch.cancel()
            elif disturbance < 0.1 and is_mine:
                outcomes["interrupts"] += wait_until_interrupted(launch.outputs, delay)
            pending.append((launch.outputs, None if faults else answer, faults, disturbance < 0.05))
        outcomes.update(check(*launch) for launch in pending)
        return outcomes


def wait_until_interrupted(result, delay):
    with contextlib.suppress(Exception):
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                result.block_until_ready()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            return 1
    return 0


def check(result, answer, faults, may_be_cancelled):
    devices = result.sharding.mesh.flat_devices
    if not any(device.is_addressable for device in devices):
        return "elsewhere"
    try:
        found = [shard.data.item() for shard in result.addressable_shards]
    except Exception as error:
        allowed = faults + [CANCELLED] * may_be_cancelled
        assert any(fault.matches(error) for fault in allowed), faults
        return type(error).__name__
    assert answer is not None, faults
    np.testing.assert_array_equal(found, answer[[device.is_addressable for device in devices]])
    return "answer"


def bytes_in_use():
    gc.collect()
    return sum(device.memory_stats()["bytes_in_use"] for device in mrt.local_devices())


def run(launches, seed, on_progress=lambda: None):
    client, handler = (
        mrt.default_client(),
        signal.signal(signal.SIGALRM, signal.default_int_handler),
    )
    client.synchronize()
    before = bytes_in_use()
    try:
        outcomes = JobHost(client, seed, on_progress).run(launches)
    finally:
        signal.signal(signal.SIGALRM, handler)
    client.synchronize()
    wait_until(lambda: bytes_in_use() <= before)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--devices", type=int, default=2, help="of each process")
    options = parser.parse_args()
    faulthandler.enable()
    mrt.distributed.initialize(options.devices)
    start = time.monotonic()
    outcomes = run(options.launches, options.seed, chaos.HangAlarm())
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.most_common())
    print(
        f"process {mrt.process_index()}, {time.monotonic() - start:.0f} s, no byte in use: {counts}"
    )


if __name__ == "__main__":
    main()
