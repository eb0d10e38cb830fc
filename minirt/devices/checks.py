"""Checks that need shapes, and so run on the devices: on arguments first, on results last.

HAS_LENGTH: dimension `dim` of argument `value` has length `other`.
CUT_ALIKE: if dimension `dim` of argument `value` and `other_dim` of argument `other` have one total
    over the positions in `line`, then each device has equal lengths.
SAME_LENGTH: result `value` has one length in dimension `dim` at `position` and at `other`.
SAME_BITS: result `value` has the same bytes at `position` and at `other`.
"""

from minirt.devices.cells import Cell, cells_of
from minirt.devices.launch import RULE_BROKEN, Input, Member, Rule, fault
from minirt.native import libc
from minirt.native.functions import native

HAS_LENGTH, CUT_ALIKE, SAME_LENGTH, SAME_BITS = range(4)


@native
def _total_length(given: Input, dim: int, rule: Rule) -> int:
    total = 0
    for index in range(rule.line_length):
        total += Cell(given.cells[rule.line[index]]).shape[dim]
    return total


@native
def check_arguments(member: Member) -> bool:
    plan, inputs = member.launch.plan, member.launch.inputs
    for index in range(plan.argument_rule_count):
        rule = plan.argument_rules[index]
        first = inputs[rule.value]
        length = Cell(first.cells[member.position]).shape[rule.dim]
        expected = rule.other
        if rule.kind == CUT_ALIKE:
            second = inputs[rule.other]
            expected = Cell(second.cells[member.position]).shape[rule.other_dim]
            if length == expected:
                continue
            if _total_length(first, rule.dim, rule) != _total_length(second, rule.other_dim, rule):
                continue
        if length != expected:
            fault(member, RULE_BROKEN, index, length, expected, 0)
            return False
    return True


@native
def _bits_differ(a: Cell, b: Cell, by_checksum: bool) -> bool:
    if by_checksum:
        return a.checksum != b.checksum
    return a.data != b.data and libc.memcmp(a.data, b.data, a.nbytes) & 0xFFFFFFFF != 0


@native
def check_results(member: Member) -> None:
    """Run by the last member to finish. A result's lengths are checked before its bits."""
    plan = member.launch.plan
    for index in range(plan.result_rule_count):
        rule = plan.result_rules[index]
        cells = cells_of(member.launch.event, plan.size, rule.value)
        a, b = Cell(cells[rule.position]), Cell(cells[rule.other])
        number = plan.argument_rule_count + index
        if rule.kind == SAME_LENGTH:
            if a.shape[rule.dim] != b.shape[rule.dim]:
                fault(member, RULE_BROKEN, number, a.shape[rule.dim], b.shape[rule.dim], 0)
                return
        elif _bits_differ(a, b, plan.transport.address != 0):
            fault(member, RULE_BROKEN, number, 0, 0, 0)
            return
