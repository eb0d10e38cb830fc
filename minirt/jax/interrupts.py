"""Ctrl-C. JAX stops waiting by itself, but tells its backend nothing, so a loop would run on."""

import signal
import threading
from types import FrameType

from minirt.client import Client
from minirt.errors import CancelledError

# Launches that end within this time keep their results, for a script that saves its state.
_GRACE_SECONDS = 1.0


def cancel_launches_on_interrupt(client: Client) -> None:
    """Add to the handler of SIGINT, which only the main thread can do.

    A handler that does not raise means the script to go on, so then nothing is cancelled.
    """
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        return
    in_flight, cancelling = client.scheduler.in_flight, threading.Lock()

    def cancel() -> None:
        try:
            with in_flight.unfinished() as launches:
                in_flight.synchronize(_GRACE_SECONDS)
                error = CancelledError("The launch was cancelled by Ctrl-C.")
                in_flight.abort(launches, error)
        finally:
            cancelling.release()

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException:
            if cancelling.acquire(blocking=False):
                threading.Thread(target=cancel, name="minirt interrupt", daemon=True).start()
            raise

    signal.signal(signal.SIGINT, handle)
