"""`transfer_guard`: find or forbid the operations that bring a whole array to one place."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from minirt.errors import FailedPreconditionError, InvalidArgumentError

_LEVELS = ("allow", "log", "disallow")


class _Guard(threading.local):
    level = "allow"


_guard = _Guard()


@contextlib.contextmanager
def transfer_guard(level: str) -> Iterator[None]:
    """In this thread, "allow", "log" or "disallow" falling back to the host or to one device.

    Explicit reads, such as `np.asarray`, `float` and `device_get`, are always allowed.
    """
    if level not in _LEVELS:
        raise InvalidArgumentError(f"The guard's level is {level!r}. Use one of {_LEVELS}.")
    previous, _guard.level = _guard.level, level
    try:
        yield
    finally:
        _guard.level = previous


def note_transfer(what: str) -> None:
    """Call this before an implicit transfer. `what` is a clause that describes it."""
    if _guard.level == "disallow":
        raise FailedPreconditionError(
            f"{what}, which transfer_guard disallows. Use minirt.numpy's functions, "
            "or read the array explicitly with np.asarray(x)."
        )
    if _guard.level == "log":
        logging.getLogger("minirt").warning("%s.", what)
