"""Status codes and exceptions.

Each exception is a `minirt.Error` and also the builtin that a Python programmer would catch.
"""

import concurrent.futures
import enum


class StatusCode(enum.IntEnum):
    """PJRT's status codes, with the same numbers."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """The base of all that minirt raises. `code` is its `StatusCode`."""

    code: StatusCode = StatusCode.UNKNOWN

    def __init__(self, *args: object, code: StatusCode | None = None) -> None:
        super().__init__(*args)
        if code is not None:
            self.code = StatusCode(code)


class InvalidArgumentError(Error, ValueError):
    """An argument has a value that cannot be used."""

    code = StatusCode.INVALID_ARGUMENT


class ArgumentTypeError(Error, TypeError):
    """An argument has a type or dtype that cannot be used."""

    code = StatusCode.INVALID_ARGUMENT


class CompileError(Error, TypeError):
    """A kernel cannot be compiled."""

    code = StatusCode.INVALID_ARGUMENT


class CollectiveMismatchError(Error, ValueError):
    """The members of a group made calls that do not fit together."""

    code = StatusCode.INVALID_ARGUMENT


class DeadlockError(Error, RuntimeError):
    """Devices wait for something that provably cannot happen."""

    code = StatusCode.ABORTED


class CancelledError(Error, concurrent.futures.CancelledError):
    """A launch was cancelled."""

    code = StatusCode.CANCELLED


class DeadlineExceededError(Error, TimeoutError):
    """A wait outlasted its timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(Error, KeyError):
    """A key, platform or channel does not exist."""

    code = StatusCode.NOT_FOUND

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class AlreadyExistsError(Error, ValueError):
    """Something that can be made only once was made again."""

    code = StatusCode.ALREADY_EXISTS


class ResourceExhaustedError(Error, MemoryError):
    """An allocation failed or would pass `memory_limit`."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error, RuntimeError):
    """An object is in no state for this call: a closed client, say."""

    code = StatusCode.FAILED_PRECONDITION


class DeletedError(Error, RuntimeError, ValueError):
    """A buffer or array was used after `delete()` or after donation."""

    code = StatusCode.INVALID_ARGUMENT


class OutOfRangeError(Error, IndexError):
    """An index lies outside its sequence."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(Error, NotImplementedError):
    """A valid request that minirt does not support."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(Error, RuntimeError):
    """What PJRT reports as INTERNAL: a broken invariant."""

    code = StatusCode.INTERNAL
