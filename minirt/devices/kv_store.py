"""PJRT's key-value store, in memory."""

import math
import numbers
import threading
import time

from minirt.core.validation import describe
from minirt.errors import AlreadyExistsError, ArgumentTypeError, InvalidArgumentError, NotFoundError

# A signal that another thread receives does not wake the main thread's wait on a lock, so a
# wait returns to the interpreter this often to let Ctrl-C through.
SIGNAL_CHECK_SECONDS = 0.1


class KeyTimeoutError(NotFoundError, TimeoutError):
    """A key was not set in time. Its code is NOT_FOUND, as in PJRT's in-memory store."""


class KeyValueStore:
    """A thread-safe map from byte strings to byte strings, in which a reader can wait for a key.

    A `str` key or value stands for its UTF-8 bytes. With `allow_overwrite=False`, a key can be
    set only once.
    """

    def __init__(self, allow_overwrite: bool = True) -> None:
        self._allow_overwrite = allow_overwrite
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str | bytes, value: str | bytes) -> None:
        """Stores a copy of `value`, and wakes those who wait for `key`."""
        key_bytes, value_bytes = as_bytes(key, "key"), as_bytes(value, "value")
        with self._changed:
            if not self._allow_overwrite and key_bytes in self._values:
                raise AlreadyExistsError(
                    f"The key {key!r} is already set, and this store has allow_overwrite=False. "
                    f"Use another key."
                )
            self._values[key_bytes] = value_bytes
            self._changed.notify_all()

    def get(self, key: str | bytes, timeout: float | None = None) -> bytes:
        """The value of `key`, waiting up to `timeout` seconds for it; with None, for ever.

        A timeout raises an error with code NOT_FOUND that is a `KeyError` and a `TimeoutError`.
        """
        if (value := self._find(as_bytes(key, "key"), _as_seconds(timeout))) is None:
            raise KeyTimeoutError(
                f"The key {key!r} was not set within the timeout of {timeout} s. Check that its "
                "writer is running, or wait longer."
            )
        return value

    def try_get(self, key: str | bytes) -> bytes:
        """The value of `key`. Raises `NotFoundError` at once if it is not set."""
        if (value := self._find(as_bytes(key, "key"), 0)) is None:
            raise NotFoundError(f"The key {key!r} is not set. Use get() to wait for it.")
        return value

    def _find(self, key: bytes, seconds: float) -> bytes | None:
        deadline = time.monotonic() + seconds
        with self._changed:
            while key not in self._values and (left := deadline - time.monotonic()) > 0:
                self._changed.wait(min(left, SIGNAL_CHECK_SECONDS))
            return self._values.get(key)


def as_bytes(data: object, what: str) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise ArgumentTypeError(f"{what} must be a str or bytes, got {describe(data)}.")
    try:
        return data.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(
            f"{what} {describe(data)} has a lone surrogate, which UTF-8 cannot encode. Pass bytes."
        ) from None


def _as_seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise ArgumentTypeError(f"timeout must be seconds or None, got {describe(timeout)}.")
    if math.isnan(timeout):
        raise InvalidArgumentError("timeout is NaN. Give seconds, or None to wait for ever.")
    return float(timeout)
