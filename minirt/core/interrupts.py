"""Steps of several Python statements that Ctrl-C must not leave half done."""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take 30 times as long
import concurrent.futures
import threading
from _thread import start_new_thread
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")


class Held:
    """In a `with`, the first Ctrl-C waits for the end of the block. A second one does not."""

    __slots__ = ("_caught", "_previous")

    def __enter__(self) -> None:
        self._caught: list[FrameType | None] = []
        self._previous = previous = _signal.getsignal(_signal.SIGINT)
        if callable(previous) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, self._catch)
        else:
            self._previous = None

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._caught:
            self._caught.clear()
            self._previous(number, frame)
        else:
            self._caught.append(frame)

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            _signal.signal(_signal.SIGINT, self._previous)
            if self._caught:
                self._previous(_signal.SIGINT, self._caught.pop())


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
