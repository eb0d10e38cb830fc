"""pbroadcast and barrier."""

from minirt.collectives.communicator_native import EVERYONE, begin, log_operand, log_word, refuse
from minirt.collectives.ops import BARRIER, PBROADCAST, WRONG_SOURCE
from minirt.collectives.recording_native import end_call
from minirt.collectives.transport.packing_native import (
    IN_PLACE,
    pack_message,
    part_bytes,
    part_of,
    prepare_target,
    unpack_into,
)
from minirt.collectives.transport.shared_memory_native import (
    WHOLE_GROUP,
    leave,
    next_mailbox,
    rendezvous,
)
from minirt.collectives.transport.spanning_native import spanning
from minirt.native.language.functions import exported
from minirt.native.operand_native import Operand


@exported
def barrier(operands: Operand, count: int, key_index: int) -> bool:
    member = begin(key_index, BARRIER)
    if member.address == 0:
        return False
    next_mailbox(member, WHOLE_GROUP)
    if member.span.address:
        return spanning(member).broadcast(member, operands, 0, 0)
    if not rendezvous(member):
        return leave(member, False, EVERYONE)
    end_call(member)
    return True


@exported
def pbroadcast(operands: Operand, count: int, key_index: int, source: int) -> bool:
    member = begin(key_index, PBROADCAST)
    if member.address == 0:
        return False
    log_word(member, source)
    member.timing.source = source
    if source < 0 or source >= member.size:
        return refuse(member, WRONG_SOURCE, source, member.size, member.size - 1)
    for index in range(count):
        log_operand(member, operands[index], -1)
        if not prepare_target(member, operands[index], operands[index].source.shape):
            return False
    next_mailbox(member, WHOLE_GROUP)
    if member.rank == source and pack_message(member, operands, count, 0, IN_PLACE) == 0:
        return False
    if member.span.address:
        return spanning(member).broadcast(member, operands, count, source)
    succeeded, offset = rendezvous(member), 0
    for index in range(count if succeeded else 0):
        unpack_into(operands[index].target, part_of(member, source, offset).data)
        offset += part_bytes(operands[index])
    return leave(member, succeeded, EVERYONE)
