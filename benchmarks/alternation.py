"""Two contestants, each in a process of its own, take their samples of a case in turn.

So both meet the machine in the same state, which changes within seconds. The last contestant's
answer is the right one.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import timing
from benchmarks.cases import Case, Measurement, Trial
from benchmarks.contestants import CONTESTANTS
from benchmarks.one_device.trials import count_wrong
from benchmarks.runner import HANG_SECONDS, Settings

_MOST_SLOW_SAMPLES = 3
_SLOW_SECONDS = 0.2


class _Failure(Exception):
    pass


class _Session:
    """The worker's side. Each public method is a request."""

    def __init__(self, prepare: Callable[[Case], Trial]) -> None:
        self._prepare = prepare

    def prepare(self, case: Case) -> None:
        self._trial = self._prepare(case)
        self._trial.advance(0, 1)
        gc.collect()
        gc.freeze()  # or a collection of JAX's many objects would fall into a sample

    def calibrate(self, seconds: float) -> None:
        timed = functools.partial(timing.time_steps, self._trial, 0)
        self._steps = 1 if self._trial.measure else timing.calibrated(timed, seconds)[0]

    def sample(self) -> float:
        if self._trial.measure:
            return self._trial.measure()
        return timing.time_steps(self._trial, 0, self._steps) / self._steps

    def answer(self) -> object:
        return self.__dict__.pop("_trial").blocks()


def _running_threads() -> int:
    """Only Linux tells. A process's CPU time would lag behind its threads by a clock tick."""
    count = 0
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            count += path.read_text().rpartition(") ")[2].startswith("R")
    return count


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the other contestant."""
    deadline = time.monotonic() + 0.5
    while _running_threads() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)


def _serve(module: str, connection: Connection) -> None:
    session = _Session(importlib.import_module(f"benchmarks.contestants.{module}").prepare)
    with contextlib.suppress(EOFError):
        while True:
            name, *arguments = connection.recv()
            try:
                reply = getattr(session, name)(*arguments)
            except Exception:
                reply = _Failure(f"failed:\n{traceback.format_exc()[-3000:]}")
            _wait_until_idle()
            connection.send(reply)


class _Worker:
    def __init__(self, name: str) -> None:
        context, contestant = multiprocessing.get_context("spawn"), CONTESTANTS[name]
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contestant.module, theirs))
        with theirs, mock.patch.dict(os.environ, contestant.environment):
            self._process.start()

    def send(self, *request: object) -> None:
        self._connection.send(request)

    def receive(self) -> Any:
        if not self._connection.poll(HANG_SECONDS):
            raise _Failure(f"failed to end in {HANG_SECONDS} s")
        reply = self._connection.recv()
        if isinstance(reply, _Failure):
            raise reply
        return reply

    def ask(self, *request: object) -> Any:
        self.send(*request)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _samples(workers: Sequence[_Worker], case: Case, settings: Settings) -> list[list[float]]:
    for worker in workers:  # They compile at the same time, as that is not timed.
        worker.send("prepare", case)
    for worker in workers:
        worker.receive()
    for worker in workers:
        worker.ask("calibrate", settings.seconds)
    samples: list[list[float]] = [[] for _ in workers]
    for number in range(settings.repeats):
        if number >= _MOST_SLOW_SAMPLES and max(map(min, samples)) > _SLOW_SECONDS:
            break
        for worker, own in zip(workers, samples, strict=True):
            own.append(worker.ask("sample"))
    return samples


def run(
    names: Sequence[str], cases: Sequence[Case], settings: Settings
) -> Iterator[list[Measurement]]:
    """The contestants' measurements of each case. After a failure, new processes go on."""
    workers: list[_Worker] = []
    try:
        for case in cases:
            workers = workers or [_Worker(name) for name in names]
            try:
                samples = _samples(workers, case, settings)
                answers = [worker.ask("answer") for worker in workers]
            except (_Failure, EOFError, ConnectionError) as error:
                while workers:
                    workers.pop().close()
                yield [Measurement(name, case, note=str(error) or "crashed") for name in names]
                continue
            wrong = [count_wrong(case, answer, answers[-1]) for answer in answers[:-1]]
            yield [
                Measurement(name, case, tuple(own), count)
                for name, own, count in zip(names, samples, [*wrong, 0], strict=True)
            ]
    finally:
        for worker in workers:
            worker.close()
