"""What a member can know about its group without meeting it."""

from minirt.collectives.operations import BLOCK_RANGE, NEGATIVE_LENGTH
from minirt.collectives.seats import complain, route_of, share_start
from minirt.devices.launch import current_member
from minirt.native.functions import CORE
from minirt.native.records import Words
from minirt.native.sites import Operand


@CORE.function
def rank_and_size(operands: Operand, count: int, label: int) -> bool:
    route = route_of(current_member(), label)
    Words(operands[0].target.data)[0] = route.rank
    Words(operands[1].target.data)[0] = route.size
    return True


@CORE.function
def block_range(operands: Operand, count: int, label: int, length: int) -> bool:
    member = current_member()
    if length < 0:
        return complain(member, BLOCK_RANGE, NEGATIVE_LENGTH, length, 0, 0)
    route = route_of(member, label)
    for end in range(2):
        Words(operands[end].target.data)[0] = share_start(member, route, length, route.rank + end)
    return True
