"""Seeded chaos: each launch must give the NumPy answer or the error that was put into it.

    python tests/chaos.py --launches 100000 --seed 1 [--devices 256] [--busy]

Two host threads launch random collectives on overlapping sets of 2 to 16 devices, or to 256, with
random delays, faults, cancellations and dependencies. The main thread does so on devices of its
own, and a timer interrupts it as Ctrl-C does, which must leave the results it has as they are. No
byte may be in use at the end. The seed fixes the launches, not their timing.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import gc
import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
from failures import interpreter as steps
from failures.interpreter import InjectedError, Machine, step
from support import wait_until

import minirt as mrt

DEVICES = 16
SHAPES = ((2, 1), (1, 2), (3, 1), (2, 2), (1, 5), (2, 3), (4, 2), (3, 3), (1, 10), (6, 2), (4, 4))
LARGE_SHAPES = ((1, 33), (8, 8), (10, 12), (16, 16))
"""Used if there are enough devices."""
HOST_THREADS = 2
INTERRUPTED_SHAPE = (2, 2)
HANG_SECONDS = 120

# Working an answer out takes longer than a launch, so each serves several, disturbed differently.
_LAUNCHES_PER_ANSWER = 4
BREAKABLE = [
    operation
    for operation in range(len(steps.COLLECTIVES))
    if operation not in (steps.BARRIER, steps.PMAX, steps.PSUM_IN_PLACE)
]


@dataclasses.dataclass
class Fault:
    kind: type
    pattern: str

    def matches(self, error):
        text = re.sub(r" of process \d+", "", str(error))
        return type(error) is self.kind and re.search(self.pattern, text, re.DOTALL)


@dataclasses.dataclass
class Launch:
    machine: Machine
    program: np.ndarray
    result: object
    answer: np.ndarray | None
    """None if the launch must fail."""
    faults: list[Fault]

    def check(self):
        """Wait, and return the name of the outcome."""
        try:
            if isinstance(self.result, mrt.Execution):
                found = np.concatenate([outputs[0].to_numpy() for outputs in self.result.outputs])
            else:
                found = np.asarray(self.result)
        except Exception as error:
            if any(fault.matches(error) for fault in self.faults):
                return type(error).__name__
            raise AssertionError(self._report(repr(error))) from error
        if self.answer is None or not np.array_equal(found, self.answer):
            raise AssertionError(self._report(found))
        return "answer"

    def _report(self, found):
        positions = collections.defaultdict(list)
        for position, own in enumerate(self.program.tolist()):
            positions[str(own)].append(position)
        return (
            f"Expected {self.faults or self.answer}, but got {found}, on a {self.machine.shape} "
            f"grid of devices {self.machine.ids} with these steps by position: {dict(positions)}"
        )


class Host:
    """One thread's stream of launches."""

    def __init__(self, client, devices, seed, on_progress):
        self._random = random.Random(seed)
        self._on_progress = on_progress
        self._machines = [
            Machine(client, shape, self._random.sample(range(devices), shape[0] * shape[1]))
            for shape in SHAPES + LARGE_SHAPES
            if shape[0] * shape[1] <= devices
        ]

    def run(self, count):
        outcomes, pending, last = collections.Counter(), collections.deque(), None
        for index in range(count):
            if index % _LAUNCHES_PER_ANSWER == 0:
                machine = self._random.choice(self._machines)
                script = [self._collective() for _ in range(self._random.randint(1, 6))]
                answer, last = machine.answer(script), None
                depth = self._random.choice((0, 1, 4, 12))
                self._on_progress()
            last = self._launch(machine, script, answer, last)
            pending.append(last)
            while len(pending) > depth:
                outcomes[pending.popleft().check()] += 1
        outcomes.update(launch.check() for launch in pending)
        return outcomes

    def _length(self):
        # Inside a slot, staged, around the limits for copying and for folding, and beyond them.
        ranges = ((0, 12), (13, 300), (500, 2100), (2049, 5000))
        return self._random.randint(*self._random.choices(ranges, (12, 4, 1, 2))[0])

    def _collective(self):
        pick = self._random.randrange
        return step(pick(len(steps.COLLECTIVES)), self._length(), group=pick(3), a=pick(DEVICES))

    def _program(self, machine, script):
        """The script for each device, perhaps disturbed, and the errors of which one must come."""
        chance, pick = self._random.random, self._random.randrange
        columns = [np.tile(common, (machine.size, 1)) for common in script]
        faults = []
        if chance() < 0.25:
            common, odd_one, fault = self._fault(machine, victim := pick(machine.size))
            columns.insert(pick(len(columns) + 1), _column(machine, common, victim, odd_one))
            faults.append(fault)
        if chance() < 0.3:
            # Long enough that peers go on yielding, fall asleep, or are shown to the watchdog.
            [longest] = self._random.choices((50, 600, 40_000), (300, 200, 1))
            delay = step(steps.SLEEP, a=pick(longest))
            column = _column(machine, step(steps.NOTHING), pick(machine.size), delay)
            columns.insert(pick(len(columns) + 1), column)
        if chance() < 0.2 and not (faults and faults[0].kind is InjectedError):
            columns.insert(0, np.tile(step(steps.SWALLOW), (machine.size, 1)))
        return np.stack(columns, axis=1), faults

    def _launch(self, machine, script, answer, previous):
        chance, (program, faults) = self._random.random, self._program(machine, script)
        if chance() < 0.08:
            result = machine.execute_program(program)
            if chance() < 0.5:
                time.sleep(0)
            if result.cancel():
                faults = [Fault(mrt.CancelledError, "cancelled")]
        elif previous is not None and isinstance(previous.result, mrt.Array) and chance() < 0.3:
            result = machine.call(program, previous.result)
            if previous.answer is None:
                faults = previous.faults
            else:
                answer = answer + previous.answer
        else:
            result = machine.call(program, machine.zeros)
        return Launch(machine, program, result, None if faults else answer, faults)

    def _fault(self, machine, victim):
        """A step for the others, one for the victim, and the error that must come of them."""
        choice, length = self._random.choice, self._length()
        operation, kind = choice(range(steps.MESSAGES)), self._random.random()
        common = step(operation, length, a=1)
        if kind < 0.08:
            stray = step(steps.SEND, length, a=self._random.randrange(machine.size), b=9)
            return step(steps.NOTHING), stray, Fault(mrt.CollectiveMismatchError, "never received")
        if kind < 0.1:
            unanswered = step(steps.RECEIVE, length, a=choice((mrt.ANY, 0, 1)), b=9)
            return step(steps.NOTHING), unanswered, Fault(mrt.DeadlockError, "recv_from")
        if kind < 0.4:
            tag = self._random.getrandbits(60)
            fault = Fault(InjectedError, re.escape(str((victim, tag))))
            return choice((common, step(steps.NOTHING))), step(steps.RAISE, length, a=tag), fault
        if kind < 0.6:
            text = f"Device {machine.ids[victim]} returned while"
            if operation == steps.PPERMUTE:
                text += ".*Only some members called ppermute"
            fault = Fault(mrt.DeadlockError, text)
            return common, step(steps.RETURN), fault
        if kind < 0.8:
            odd_one = step(steps.PSUM, length + 1)
            if operation in (steps.PPERMUTE, steps.HALO_EXCHANGE) and machine.size > 8:
                # The watchdog may have to find this one, which would slow the run down.
                odd_one = step(steps.PPERMUTE, length, a=2)
            is_partial = operation == steps.PPERMUTE != odd_one[0]
            text = "disagree" + ".*Only some members called ppermute" * is_partial
            return common, odd_one, Fault(mrt.CollectiveMismatchError, text)
        operation = choice(BREAKABLE)
        fault = Fault(mrt.InvalidArgumentError, f"on device {machine.ids[victim]}:")
        return step(operation, length, a=1), step(operation, length, a=1, b=1), fault


def _column(machine, common, position, odd_one):
    column = np.tile(common, (machine.size, 1))
    column[position] = odd_one
    return column


class Interrupter:
    """Launches on the main thread, with a `KeyboardInterrupt` at a random moment of each."""

    def __init__(self, machine, seed):
        self._machine = machine
        self._random = random.Random(seed)
        self._is_armed = False
        self.count = 0

    def run_while(self, condition):
        handler = signal.signal(signal.SIGALRM, self._interrupt)
        hook, sys.unraisablehook = sys.unraisablehook, lambda found: self._pass_on(found, hook)
        try:
            while condition():
                self._try_once()
                time.sleep(0.03)  # or this thread would take a third of the GIL from the hosts
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            sys.unraisablehook = hook

    def _pass_on(self, unraisable, hook):
        if unraisable.exc_type is not KeyboardInterrupt:  # Python drops one inside a finalizer
            hook(unraisable)

    def _interrupt(self, *_):
        if self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt

    def _try_once(self):
        machine, pick = self._machine, self._random.randrange
        script = [step(pick(len(steps.COLLECTIVES)), pick(300), a=1) for _ in range(pick(1, 4))]
        answer, use_executable, made = machine.answer(script), pick(2), []

        def launch():
            result = machine.execute(script) if use_executable else machine.run(script)
            made.append(Launch(machine, np.array(script), result, answer, []))
            if use_executable:
                result.future.result()
            made[-1].check()

        start = time.monotonic()
        launch()  # whatever was interrupted before, this one must be right
        delay = self._random.uniform(1e-5, min(time.monotonic() - start, 0.01))
        try:
            self._is_armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            launch()
            self._is_armed = False
        except KeyboardInterrupt:
            self.count += 1
            made[-1].check()


def _run_hosts(client, devices, launches, seed, on_progress):
    hosts = [Host(client, devices, f"{seed} {index}", on_progress) for index in range(HOST_THREADS)]
    shares = [len(range(index, launches, HOST_THREADS)) for index in range(HOST_THREADS)]
    spare = [device.id for device in client.devices()[devices:]]
    interrupter = Interrupter(Machine(client, INTERRUPTED_SHAPE, spare), seed)
    with concurrent.futures.ThreadPoolExecutor(HOST_THREADS) as pool:
        runs = list(map(pool.submit, [Host.run] * HOST_THREADS, hosts, shares))
        interrupter.run_while(lambda: not all(each.done() for each in runs))
    return sum((each.result() for each in runs), collections.Counter()), interrupter.count


def run(launches, seed, on_progress=lambda: None, devices=DEVICES):
    """How often each outcome came about, and the interrupts. A wrong one is an AssertionError."""
    count = devices + int(np.prod(INTERRUPTED_SHAPE))
    with mrt.Client(count, max_inflight_computations=8) as client:
        found = _run_hosts(client, devices, launches, seed, on_progress)
        client.synchronize()
        gc.collect()
        wait_until(lambda: not any(d.memory_stats()["bytes_in_use"] for d in client.devices()))
        return found


@contextlib.contextmanager
def busy_process():
    """It also ends by itself if this process is killed."""
    source = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", source, str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.kill()


class HangAlarm:
    """Prints all stacks and ends the process if it is not called for HANG_SECONDS."""

    def __init__(self):
        self._armed_at = -HANG_SECONDS

    def __call__(self):
        if time.monotonic() > self._armed_at + 1:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--devices", type=int, default=DEVICES, choices=(16, 64, 256))
    parser.add_argument("--busy", action="store_true", help="run beside a process that spins")
    options = parser.parse_args()
    faulthandler.enable()
    start = time.monotonic()
    with busy_process() if options.busy else contextlib.nullcontext():
        outcomes, interrupts = run(options.launches, options.seed, HangAlarm(), options.devices)
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.most_common())
    print(f"{outcomes.total()} launches as expected in {time.monotonic() - start:.0f} s: {counts}")
    print(f"{interrupts} interrupts, and no byte in use")


if __name__ == "__main__":
    main()
