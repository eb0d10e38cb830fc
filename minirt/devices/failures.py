"""The exception behind each native `Failure`, from its explanation until nothing refers to it."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from types import TracebackType
from typing import Any

from minirt.devices import notes
from minirt.devices.cells import Failure, announce, new_failure
from minirt.devices.launch import OUT_OF_MEMORY, RAISED, RULE_BROKEN, Launch, Member
from minirt.devices.plan import Plan
from minirt.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from minirt.native import raised

logger = logging.getLogger("minirt")


@dataclasses.dataclass
class _Report:
    # A new exception each time: one that was raised holds the caller's frames, whose arrays would
    # keep the failure, and so this report, alive for good.
    make: Callable[[], BaseException]
    was_seen: bool = False


_reports: dict[int, _Report] = {}


def without_constructor(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    is_group = issubclass(kind, BaseExceptionGroup)  # which cannot be made empty
    error: BaseException = builtin.__new__(kind, *(arguments if is_group else ()))
    error.args = arguments
    return error


def _clone(error: BaseException) -> BaseException:
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor does not take its `args`
        twin = without_constructor(type(error), error.args)
        twin.__dict__.update(error.__dict__)
    twin.args = error.args
    if hasattr(error, "__notes__"):
        twin.__notes__ = list(error.__notes__)
    twin.__cause__ = error.__cause__
    return twin


def record(failure: Failure, make: Callable[[], BaseException], *, was_seen: bool = False) -> None:
    _reports[failure.address] = _Report(make, was_seen)
    announce(failure.explained, 1)


def record_error(
    failure: Failure,
    error: BaseException,
    *,
    was_seen: bool = False,
    traceback: TracebackType | None = None,
) -> None:
    original = _clone(error)
    record(failure, lambda: _clone(original).with_traceback(traceback), was_seen=was_seen)


def from_error(
    error: BaseException, *, was_seen: bool = True, traceback: TracebackType | None = None
) -> Failure:
    """A failure that starts on the host. The caller holds its one reference."""
    failure = new_failure()
    record_error(failure, error, was_seen=was_seen, traceback=traceback)
    return failure


def is_explained(failure: Failure) -> bool:
    return failure.address in _reports


def error_of(failure: Failure, *, mark_seen: bool = True) -> BaseException:
    report = _reports[failure.address]
    report.was_seen |= mark_seen
    return report.make()


def forget(address: int) -> None:
    report = _reports.pop(address)
    notes.free_record(address)
    _log_if_unseen(report)


def log_unseen() -> None:
    for report in list(_reports.values()):
        _log_if_unseen(report)


def mark_all_seen() -> None:
    for report in _reports.values():
        report.was_seen = True


def _log_if_unseen(report: _Report) -> None:
    if report.was_seen:
        return
    report.was_seen = True
    error = report.make()
    if not isinstance(error, CancelledError):
        logger.error("A launch failed and nobody looked at its result: %r", error, exc_info=error)


def exhausted(nbytes: int, device_id: int, limit: int | None) -> ResourceExhaustedError:
    bound = "the machine's memory" if limit is None else f"its memory_limit of {limit:,} bytes"
    return ResourceExhaustedError(
        f"Device {device_id} cannot fit {nbytes:,} more bytes in {bound}. Use smaller arrays or "
        "more devices, or delete the ones that are no longer needed."
    )


def explain(failure: Failure, plan: Plan, memory_limit: int | None) -> None:
    """Record the exception for a fault that a device found. Its launch must still exist."""
    blueprint, position, details = plan.blueprint, failure.position, failure.details.read(4)
    device_id = plan.device_ids[position]
    device = plan.describe(position)
    error: BaseException
    if failure.kind == RAISED:
        member = Launch(failure.launch).members[position]
        found = raised.decode(details[0], member.exception[0])
        if not _is_refused_allocation(found, member):
            record(failure, lambda: _kernel_exception(found, blueprint.name, device))
            return
        error = exhausted(member.heap.refused, device_id, memory_limit)
    elif failure.kind == OUT_OF_MEMORY:
        error = exhausted(details[0], device_id, memory_limit)
    elif failure.kind == RULE_BROKEN:
        check = [*blueprint.argument_checks, *blueprint.result_checks][details[0]]
        error = InvalidArgumentError(check.complain(position, details[1], details[2]))
    else:
        assert blueprint.meeting is not None
        error = blueprint.meeting.explain(failure)
    error.add_note(f"In kernel {blueprint.name}, on {device}.")
    record_error(failure, error)


def _is_refused_allocation(found: raised.Raised, member: Member) -> bool:
    return found.kind is MemoryError and member.heap.refused != 0


def _kernel_exception(found: raised.Raised, kernel: str, device: str) -> BaseException:
    try:
        error = found.kind(*found.arguments)
    except Exception:  # numba does not check the arguments against the constructor
        error = without_constructor(found.kind, found.arguments)
    where = (
        "" if found.location is None else ' (file "{1}", line {2}, in {0})'.format(*found.location)
    )
    error.add_note(f"Raised on {device} by kernel {kernel}{where}.")
    return error
