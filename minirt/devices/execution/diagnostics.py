"""From a fault that a device found to its exception."""

from collections.abc import Callable

from minirt.devices.execution.launch_native import (
    ASSERTION_FAILED,
    BAD_SLEEP,
    OUT_OF_MEMORY,
    RAISED,
    Launch,
)
from minirt.devices.execution.loaded_program import program_of
from minirt.devices.memory.failures import copies_of, exhausted
from minirt.devices.memory.storage_native import Failure
from minirt.errors import InvalidArgumentError


def explain(failure: Failure, memory_limit: int | None) -> Callable[[], BaseException]:
    """What makes the exception. Call once, while the failure's launch exists."""
    launch = Launch(failure.launch)
    loaded, position, details = program_of(launch), failure.position, failure.details.read(4)
    spec, device_id, device = loaded.spec, loaded.device_ids[position], loaded.describe(position)
    error: BaseException
    if failure.kind == RAISED:
        assert spec.errors is not None
        task = launch.tasks[loaded.local_positions.index(position)]
        where = f"on {device} by kernel {spec.name}"
        make = spec.errors.decode_error(details[0], task.exception[0], where)
        if not (task.allocator.refused and type(make()) is MemoryError):
            return make
        error = exhausted(task.allocator.refused, device_id, memory_limit)
    elif failure.kind == OUT_OF_MEMORY:
        error = exhausted(details[0], device_id, memory_limit)
    elif failure.kind == ASSERTION_FAILED:
        check = [*spec.argument_checks, *spec.result_checks, *spec.copy_checks][details[0]]
        error = InvalidArgumentError(check.complain(position, details[1], details[2]))
    elif failure.kind == BAD_SLEEP:
        given = "NaN" if details[0] else "a negative time"
        error = InvalidArgumentError(f"sleep was given {given}. Give seconds, from 0 up.")
    else:
        assert spec.communicators is not None
        error = spec.communicators.explain(failure)
    error.add_note(f"In kernel {spec.name}, on {device}.")
    return copies_of(error)
