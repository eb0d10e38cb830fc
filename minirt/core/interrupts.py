"""Steps of several Python statements that Ctrl-C must not leave half done."""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take 30 times as long
import concurrent.futures
import contextlib
import signal
import sys
import threading
import time
from _thread import start_new_thread
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")
_Handler = Callable[[int, FrameType | None], object]

SECOND_PRESS_SECONDS = 1.0
"""Two presses of Ctrl-C that are closer than this count as one."""
_HELD = [
    int(getattr(signal, f"SIG{name}"))
    for name in ("ALRM", "TERM", "HUP", "USR1", "USR2", "XCPU", "VTALRM", "QUIT", "INT")
]
"""Those by which users, timers and batch systems tell a program to stop or to save."""


class Held:
    """In a `with`, signals wait for the end of the block, unless one comes again a while later.

    Their handlers may raise, as that of Ctrl-C does, or may read the program's arrays to save them.
    """

    __slots__ = ("_caught", "_previous")

    def __enter__(self) -> None:
        self._caught: dict[int, float] = {}
        self._previous: dict[int, _Handler] = {}
        if threading.current_thread() is threading.main_thread():
            try:
                for number in compress(_HELD, map(callable, map(_signal.getsignal, _HELD))):
                    self._previous[number] = _signal.getsignal(number)
                    _signal.signal(number, self._catch)
            except BaseException:  # from a handler that was not replaced yet
                self.__exit__()
                raise

    def _catch(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if now - self._caught.setdefault(number, now) >= SECOND_PRESS_SECONDS:
            del self._caught[number]
            self._previous[number](number, frame)

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            _signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        try:
            run_to_completion(self._restore)
        finally:
            if self._caught:
                with contextlib.ExitStack() as handlers:  # All run, whichever raises.
                    for number in reversed(self._caught):
                        handlers.callback(self._previous[number], number, sys._getframe(1))


def run_to_completion(step: Callable[[], object]) -> None:
    """Run `step`, and once more if it is interrupted. A second run must do no harm."""
    try:
        step()
    except BaseException:
        step()
        raise


def run_uninterrupted(step: Callable[[], _T]) -> _T:
    """Run `step` off the main thread, the only one in which signal handlers raise.

    It costs a thread, so it is for what happens once. `step` goes on if the caller is interrupted,
    and must not need a lock that the caller holds.
    """
    if threading.current_thread() is not threading.main_thread():
        return step()
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
    running = threading.Lock()
    running.acquire()

    def run() -> None:
        try:
            outcome.set_result(step())
        except BaseException as error:
            outcome.set_exception(error)
        running.release()

    start_new_thread(run, ())
    running.acquire()
    return outcome.result()
