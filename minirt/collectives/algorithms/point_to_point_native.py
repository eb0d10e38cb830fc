"""send_to, recv_from and probe. A send copies its message, and so never waits."""

from minirt.collectives.communicator_native import (
    NOBODY,
    Member,
    count_bytes,
    enter,
    local_rank_of,
    refuse,
)
from minirt.collectives.ops import (
    ANY,
    NEGATIVE_TAG,
    PROBE,
    RECV_FROM,
    SEND_TO,
    WRONG_MESSAGE_ARRAYS,
    WRONG_MESSAGE_DTYPE,
    WRONG_MESSAGE_LENGTH,
    WRONG_SOURCE,
    WRONG_TARGET,
)
from minirt.collectives.recording_native import count_wait, end_call
from minirt.collectives.transport.inbox_native import (
    IN_PAYLOAD,
    SHORT_BYTES,
    Inbox,
    Leaf,
    Message,
    Payload,
    claim,
    deliver,
    free_payload,
    has_arrival,
    inbox_at,
    keep_unmatched,
    leaves_of,
    new_message,
    new_payload,
    own_inbox,
    point_to_payload,
    recycle,
    remove_unmatched,
    take_arrival,
)
from minirt.collectives.transport.packing_native import array_bytes, in_words, unpack_into
from minirt.collectives.transport.shared_memory_native import wait_watched
from minirt.collectives.transport.spanning_native import spanning
from minirt.devices.execution.launch_native import is_aborted
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import SAME_DTYPE, element_count, pack
from minirt.native.threads.wait_native import now, spin

_MESSAGES = CompilationUnit()

# How many arrivals a receiver takes from one side before it looks at the other.
_BATCH = 1024


@native
def _pack_payload(member: Member, operands: Operand, count: int, tag: int) -> Payload:
    """Null after failing the launch."""
    nbytes = Payload.SIZE + count * Leaf.SIZE
    for index in range(count):
        nbytes += in_words(array_bytes(operands[index].source))
    payload = new_payload(member.task, nbytes)
    if payload.address == 0:
        return payload
    payload.group_id, payload.tag, payload.leaf_count = member.entry.group_id, tag, count
    payload.source, payload.sender = member.rank, member.task.position
    data = leaves_of(payload)[count].address
    for index in range(count):
        source, leaf = operands[index].source, leaves_of(payload)[index]
        leaf.dtype, leaf.elements = operands[index].dtype, element_count(source)
        pack(data, source, source.itemsize, SAME_DTYPE)
        data += in_words(array_bytes(source))
    return payload


@native
def _send_locally(member: Member, operands: Operand, count: int, target: int, tag: int) -> bool:
    task, payload = member.task, Payload(0)
    if count != 1 or array_bytes(operands.source) > SHORT_BYTES:
        payload = _pack_payload(member, operands, count, tag)
        if payload.address == 0:
            return False
    empty = new_message(task, own_inbox(task))
    if empty.address == 0:
        if payload.address:
            free_payload(payload)
        return False
    message = claim(inbox_at(task.launch, member.entry.positions[target]), empty)
    if payload.address:
        point_to_payload(message, payload)
    else:
        message.group_id, message.tag = member.entry.group_id, tag
        message.source, message.sender = member.rank, task.position
        message.dtype, message.elements = operands.dtype, element_count(operands.source)
        pack(message.data.address, operands.source, operands.source.itemsize, SAME_DTYPE)
    deliver(message)
    return True


@_MESSAGES.function
def send_to(operands: Operand, count: int, key_index: int, target: int, tag: int) -> bool:
    member = enter(key_index, SEND_TO)
    if member.address == 0:
        return False
    if target < 0 or target >= member.size:
        return refuse(member, WRONG_TARGET, target, member.size, member.size - 1)
    if tag < 0:
        return refuse(member, NEGATIVE_TAG, tag, 0, 0)
    for index in range(count):
        count_bytes(member, operands[index].source)
    if member.span.address:
        spanning(member).free_delivered(member)
    if local_rank_of(member, target) != NOBODY:
        succeeded = _send_locally(member, operands, count, target, tag)
    else:
        payload = _pack_payload(member, operands, count, tag)
        succeeded = payload.address != 0 and spanning(member).send(member, payload, target)
    member.timing.target, member.timing.tag = target, tag
    end_call(member)
    return succeeded


@native
def _matches(member: Member, message: Message, source: int, tag: int) -> bool:
    return (
        message.group_id == member.entry.group_id
        and (source == ANY or message.source == source)
        and (tag == ANY or message.tag == tag)
    )


@native
def _await_arrival(member: Member, inbox: Inbox, source: int, tag: int) -> bool:
    """Wait for any message at all. `source` and `tag` are for the watchdog."""
    start = now() if member.timing.started else 0
    signal, target = inbox.head.filled, inbox.head_filled
    if member.span.address or not spin(member.task.waiter, signal, target):
        inbox.waits = inbox.waits % 2**30 + 1
        member.long_wait.tag = tag
        if member.span.address:
            spanning(member).await_message(member, -inbox.waits, signal, target, source)
        else:
            wait_watched(member, -inbox.waits, signal, target, source)
    if start:
        count_wait(member, start)
    return not is_aborted(member.task.launch)


@native
def _collect(member: Member, inbox: Inbox) -> bool:
    """Add what has come, from this process and from others, to the unmatched messages."""
    for _ in range(_BATCH):
        if not has_arrival(inbox):
            break
        keep_unmatched(inbox, take_arrival(inbox))
    for _ in range(_BATCH):
        payload = spanning(member).fetch(member)
        if payload.address == 0:
            break
        message = new_message(member.task, inbox)
        if message.address == 0:
            free_payload(payload)
            break
        point_to_payload(message, payload)
        keep_unmatched(inbox, message)
    return not is_aborted(member.task.launch)


@native
def _find(member: Member, inbox: Inbox, source: int, tag: int, removes: bool) -> Message:
    """Wait for the oldest message that matches. Null if the launch has failed."""
    if source < ANY or source >= member.size:
        refuse(member, WRONG_SOURCE, source, member.size, member.size - 1)
        return Message(0)
    if tag < ANY:
        refuse(member, NEGATIVE_TAG, tag, 0, 0)
        return Message(0)
    previous = Message(0)
    while True:
        message = previous.later if previous.address else inbox.oldest_unmatched
        if message.address:
            if _matches(member, message, source, tag):
                if removes:
                    remove_unmatched(inbox, previous, message)
                return message
            previous = message
        elif not _await_arrival(member, inbox, source, tag):
            return Message(0)
        elif member.span.address:
            if not _collect(member, inbox):
                return Message(0)
        else:
            message = take_arrival(inbox)
            if removes and _matches(member, message, source, tag):
                return message
            keep_unmatched(inbox, message)


@native
def _unpack(member: Member, message: Message, operands: Operand, count: int) -> bool:
    leaves, leaf_count, data = Leaf(stack(Leaf.SIZE)), 1, message.data.address
    if message.dtype == IN_PAYLOAD:
        payload = Payload(message.data[0])
        leaves, leaf_count = leaves_of(payload), payload.leaf_count
        data = leaves[leaf_count].address
    else:
        leaves.dtype, leaves.elements = message.dtype, message.elements
    if leaf_count != count:
        return refuse(member, WRONG_MESSAGE_ARRAYS, leaf_count, count, message.sender)
    for index in range(count):
        leaf, operand = leaves[index], operands[index]
        elements = element_count(operand.target)
        if leaf.dtype != operand.dtype:
            return refuse(member, WRONG_MESSAGE_DTYPE, leaf.dtype, operand.dtype, message.sender)
        if leaf.elements != elements:
            return refuse(member, WRONG_MESSAGE_LENGTH, leaf.elements, elements, message.sender)
        count_bytes(member, operand.target)
        unpack_into(operand.target, data)
        data += in_words(array_bytes(operand.target))
    return True


@native
def _give_source_and_tag(member: Member, message: Message, results: Operand) -> None:
    Words(results[0].target.data)[0] = member.timing.source = message.source
    Words(results[1].target.data)[0] = member.timing.tag = message.tag


@_MESSAGES.function
def recv_from(operands: Operand, count: int, key_index: int, source: int, tag: int) -> bool:
    """Each array is its operand's source and target. Two more targets get the source and tag."""
    member = enter(key_index, RECV_FROM)
    if member.address == 0:
        return False
    inbox = own_inbox(member.task)
    message = _find(member, inbox, source, tag, True)
    if message.address == 0:
        return False
    succeeded = _unpack(member, message, operands, count - 2)
    _give_source_and_tag(member, message, operands[count - 2])
    recycle(inbox, message)
    end_call(member)
    return succeeded


@_MESSAGES.function
def probe(operands: Operand, count: int, key_index: int, source: int, tag: int) -> bool:
    """The three targets get the source, the tag and the number of elements."""
    member = enter(key_index, PROBE)
    if member.address == 0:
        return False
    message = _find(member, own_inbox(member.task), source, tag, False)
    if message.address == 0:
        return False
    elements = 0
    if message.dtype == IN_PAYLOAD:
        payload = Payload(message.data[0])
        for index in range(payload.leaf_count):
            elements += leaves_of(payload)[index].elements
    else:
        elements = message.elements
    _give_source_and_tag(member, message, operands)
    Words(operands[2].target.data)[0] = elements
    end_call(member)
    return True
