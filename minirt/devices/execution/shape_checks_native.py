"""Checks that need shapes, and so run on the devices: on arguments first, on results last.

HAS_LENGTH: dimension `dim` of argument `value` has length `other`.
SAME_PARTITION: if dimension `dim` of argument `value` and `other_dim` of argument `other` have one
    total over the positions in `line`, then each device has equal lengths.
SAME_LENGTH: result `value` has one length in dimension `dim` at `position` and at `other`.
SAME_BITS: result `value` has the same bytes at `position` and at `other`.
"""

from minirt.devices.execution.launch_native import (
    ASSERTION_FAILED,
    Assertion,
    Input,
    Launch,
    Task,
    fault,
    input_at,
    result_at,
    result_table,
)
from minirt.devices.memory.storage_native import Storage, checksum_at, shape_at
from minirt.native.language.functions import native
from minirt.native.threads import libc

HAS_LENGTH, SAME_PARTITION, SAME_LENGTH, SAME_BITS = range(4)


@native
def _total_length(given: Input, dim: int, assertion: Assertion) -> int:
    total = 0
    for index in range(assertion.line_length):
        position = assertion.line[index]
        total += shape_at(input_at(given, position), position)[dim]
    return total


@native
def check_arguments(task: Task) -> bool:
    plan, inputs = task.launch.plan, task.launch.inputs
    for index in range(plan.argument_assertion_count):
        assertion = plan.argument_assertions[index]
        first = inputs[assertion.value]
        length = input_at(first, task.position).shape[assertion.dim]
        expected = assertion.other
        if assertion.kind == SAME_PARTITION:
            second = inputs[assertion.other]
            expected = input_at(second, task.position).shape[assertion.other_dim]
            if length == expected:
                continue
            if _total_length(first, assertion.dim, assertion) != _total_length(
                second, assertion.other_dim, assertion
            ):
                continue
        if length != expected:
            fault(task, ASSERTION_FAILED, index, length, expected, 0)
            return False
    return True


@native
def _bits_differ(a: Storage, b: Storage, assertion: Assertion, by_checksum: bool) -> bool:
    if by_checksum:
        return checksum_at(a, assertion.position) != checksum_at(b, assertion.other)
    return a.data != b.data and libc.memcmp(a.data, b.data, a.nbytes) != 0


@native
def _all_blocks_agree(launch: Launch) -> bool:
    """In a job, a result has a table of shapes and checksums only if any two of them differ."""
    for result in range(launch.plan.results.count):
        if Storage(result_table(launch, result)[0]).shape_step:
            return False
    return True


@native
def check_results(task: Task) -> None:
    """Run by the last task to finish. A result's lengths are checked before its bits."""
    plan = task.launch.plan
    if plan.transport.address != 0 and _all_blocks_agree(task.launch):
        return
    for index in range(plan.result_assertion_count):
        assertion = plan.result_assertions[index]
        a = result_at(task.launch, assertion.value, assertion.position)
        b = result_at(task.launch, assertion.value, assertion.other)
        number = plan.argument_assertion_count + index
        if assertion.kind == SAME_LENGTH:
            first = shape_at(a, assertion.position)[assertion.dim]
            second = shape_at(b, assertion.other)[assertion.dim]
            if first != second:
                fault(task, ASSERTION_FAILED, number, first, second, 0)
                return
        elif _bits_differ(a, b, assertion, plan.transport.address != 0):
            fault(task, ASSERTION_FAILED, number, 0, 0, 0)
            return
