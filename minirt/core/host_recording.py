"""What the host records for the profiler. While no profile runs, this costs one test."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from minirt.core.python_code import users_location

_P = ParamSpec("_P")
_R = TypeVar("_R")


def clock() -> int:
    """Nanoseconds on the clock that devices read."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


@dataclasses.dataclass(frozen=True)
class HostSpan:
    name: str
    category: str
    thread: int
    start: int
    end: int
    details: dict[str, Any]


@dataclasses.dataclass
class HostRecording:
    capacity: int
    on_scheduler: Callable[[Any], None]
    """Called for each scheduler that starts."""
    spans: list[HostSpan] = dataclasses.field(default_factory=list)
    dropped: int = 0
    programs: list[Any] = dataclasses.field(default_factory=list)
    """The loaded programs that its events may name, which it keeps from being unloaded."""
    in_numpy: dict[tuple[str, str], tuple[int, int]] = dataclasses.field(default_factory=dict)
    """The calls and nanoseconds of what NumPy ran, by its name and the user's line."""

    launches: list[tuple[int, int, str]] = dataclasses.field(default_factory=list)
    """The thread, the time and the user's line, just before each launch from Python."""
    agreements: list[int] = dataclasses.field(default_factory=list)
    """The times at which a job's processes would have had to agree on what a tape keeps."""
    deferred_lines: dict[int, str] = dataclasses.field(default_factory=dict)
    """By thread: the line that asked for the deferred operation that it runs now."""

    @contextlib.contextmanager
    def on_behalf_of(self, line: str) -> Iterator[None]:
        self.deferred_lines[threading.get_ident()] = line
        try:
            yield
        finally:
            self.deferred_lines.pop(threading.get_ident(), None)

    def note_agreement(self) -> None:
        if len(self.agreements) < self.capacity:
            self.agreements.append(clock())

    def note_launch(self) -> None:
        if len(self.launches) < self.capacity:
            thread = threading.get_ident()
            line = self.deferred_lines.get(thread) or users_location()
            self.launches.append((thread, clock(), line))

    def count(self, name: str, location: str, start: int) -> None:
        calls, total = self.in_numpy.get((name, location), (0, 0))
        self.in_numpy[name, location] = calls + 1, total + clock() - start

    def add(self, name: str, category: str, start: int, **details: Any) -> None:
        if len(self.spans) < self.capacity:
            thread = threading.get_ident()
            self.spans.append(HostSpan(name, category, thread, start, clock(), details))
        else:
            self.dropped += 1


current: HostRecording | None = None


def recorded(
    name: str, category: str, details: Callable[..., dict[str, Any]]
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Record each call that returns, with `details(result, *args)`."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if (timeline := current) is None:
                return function(*args, **kwargs)
            start, result = clock(), function(*args, **kwargs)
            timeline.add(name, category, start, **details(result, *args))
            return result

        return call

    return decorate
