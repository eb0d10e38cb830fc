"""Run the contestants in turn, each in a process of its own, and never two at once."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.cases import OUT_OF_TIME, Case, Measurement
from benchmarks.contestants import CONTESTANTS
from benchmarks.machine import usable_cores
from benchmarks.worker import MARK

HANG_SECONDS = 240
_BUSY_LOOP = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
parent = os.getppid()
while os.getppid() == parent:
    sum(range(10**6))
"""


@dataclasses.dataclass(frozen=True)
class Settings:
    seconds: float
    """The length of one sample."""
    repeats: int
    patience: float
    """The seconds that MPI gets for all its cases when it has too few cores."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The cases of one process. They have one device count."""

    contestant: str
    cases: list[Case]


def jobs(entries: Iterable[tuple[str, Case]]) -> list[Job]:
    """Those that are compared run close in time. Small cases go first, in case time runs out."""
    groups: dict[tuple[bool, int, str], list[Case]] = {}
    for contestant, case in dict.fromkeys(entries):
        groups.setdefault((case.busy, case.devices, contestant), []).append(case)
    return [
        Job(key[2], sorted(groups[key], key=lambda case: case.size))
        for key in sorted(groups, key=lambda key: key[:2])
    ]


@contextlib.contextmanager
def _running(command: list[str], **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:  # type: ignore[call-overload]
        try:
            yield process
        finally:
            process.terminate()  # mpiexec passes this on to its ranks


def _mpiexec(ranks: int) -> list[str]:
    """A launch on this machine alone, whose traffic stays in shared memory or on loopback."""
    loopback = socket.if_indextoname(1)
    command = [str(Path(sysconfig.get_path("scripts"), "mpiexec")), "-launcher", "fork"]
    for name in ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "UCX_NET_DEVICES"):
        command += ["-genv", name, loopback]
    return [*command, "-iface", loopback, "-n", str(ranks)]


def run(job: Job, settings: Settings) -> list[Measurement]:
    devices, busy = job.cases[0].devices, job.cases[0].busy
    request = {
        "contestant": job.contestant,
        "cases": [dataclasses.asdict(case) for case in job.cases],
        # A sample must span many time slices, and dwarf the waking of its devices.
        "seconds": settings.seconds * (5 if busy else min(max(1, devices / 16), 16)),
        "repeats": settings.repeats,
    }
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(request)]
    is_crowded = False
    if CONTESTANTS[job.contestant].under_mpiexec:
        command = _mpiexec(devices) + command
        # MPICH spins, so a rank without a core of its own costs a time slice for each message.
        is_crowded = devices + busy > usable_cores()
    with contextlib.ExitStack() as stack:
        if busy:
            stack.enter_context(_running([sys.executable, "-c", _BUSY_LOOP]))
        process = stack.enter_context(
            _running(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=Path(__file__).parents[1],
                env=os.environ | {"NUMBA_NUM_THREADS": str(devices)},
            )
        )
        try:
            output, errors = process.communicate(
                timeout=settings.patience if is_crowded else HANG_SECONDS
            )
            note = f"failed with status {process.returncode}:\n{errors[-3000:]}"
        except subprocess.TimeoutExpired:
            process.terminate()
            output, _ = process.communicate()
            note = OUT_OF_TIME if is_crowded else f"failed to end in {HANG_SECONDS} s"
    lines = [json.loads(line[len(MARK) :]) for line in output.splitlines() if line.startswith(MARK)]
    return [
        *(
            Measurement(job.contestant, case, tuple(line["samples"]), line["wrong"])
            for case, line in zip(job.cases, lines, strict=False)
        ),
        *(Measurement(job.contestant, case, note=note) for case in job.cases[len(lines) :]),
    ]
