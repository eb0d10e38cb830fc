"""A communicator's native state, and how a call describes itself.

Each launch has a `Member` for each local rank of each group that its program uses, so a failed
launch leaves nothing behind. A member numbers its calls in the group, and logs what has to match
between members: the operation, its parameters, dtypes and shapes. The hash of the number and the
log is the call's *signature*. Equal signatures are what make it safe to read a peer's message.

A *rank* is a place in the group, and a *local rank* a place among the group's members in this
process. The two are equal unless the group spans processes.
"""

from minirt.collectives.ops import BAD_ARGUMENT, IN_REDUCE_OP, WRONG_AXIS
from minirt.devices.execution.launch_native import Launch, Task, current_task, fault, is_aborted
from minirt.devices.execution.recording_native import pause_compute
from minirt.native.language.functions import native
from minirt.native.language.structs import WORD, Atomic, Struct, Words, inline, new_line
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray, byte_count, nested_cut_start

MAILBOX_BYTES = 104
MAILBOX_COUNT = 4
LOG_WORDS = 32
FREE_LENGTH = -1
"""Stands in the log for a length that may differ between members."""
EVERYONE = NOBODY = -1


class GroupLocality(Struct):
    """What a group that spans processes adds to its communicator."""

    algorithms: int
    """The address of a `SpanningAlgorithms`."""
    local_ranks: Words
    """By rank. NOBODY for a member in another process."""
    ranks: Words
    """By local rank."""
    sends_copies: int
    """Whether the program's arrays may be freed while an abandoned send still has to read them."""


class RankEntry(Struct):
    """One device's place under one group key."""

    group_offset: int
    """Where the group's `GroupState` lies in a launch's shared memory."""
    rank: int
    size: int
    local_rank: int
    local_count: int
    span: GroupLocality
    factors: Words
    """The count of the key's `outer_factors`, followed by them."""
    positions: Words
    """Each rank's position in the launch."""
    group_id: int
    """The same in every process."""


class RankTable(Struct):
    """All the groups of a loaded program."""

    key_count: Atomic
    """An interpreted kernel adds keys as it runs. Their entries are written before this is."""
    entries: RankEntry
    """By group key, and then by local index."""
    local_indices: Words
    """By position: a device's index among those that its process has in the launch."""


class Mailbox(Struct):
    """One published message. A small one lies in the same cache line as its signal."""

    call: Atomic = new_line()
    signature: int
    body: int
    room: int = inline(MAILBOX_BYTES)


class Outgoing(Struct):
    """What a member remembers about one of its own mailboxes."""

    staging: int
    capacity: int
    readers: Words = inline(2 * WORD)
    """In a neighbour exchange: the local ranks, plus one, that may be reading the mailbox."""


class CallLog(Struct):
    length: int
    words: Words = inline(LOG_WORDS * WORD)


class CallTiming(Struct):
    """The current call, in a profiled launch. Otherwise `started` is 0."""

    started: int
    wait_start: int
    waited: int
    nbytes: int
    # For a call that involves only some ranks. Otherwise NOBODY.
    source: int
    target: int
    tag: int


class LongWait(Struct):
    """A wait that is shown to the watchdog."""

    signal: Atomic
    """The address of the awaited signal, or 0. Stored last, with release."""
    target: int
    call: int
    """The collective's number. Waits for a message are numbered from -1 downwards."""
    since: int
    awaited: int
    """A rank, or EVERYONE."""
    tag: int
    is_disputed: int
    """Whether the awaited member, in another process, is known to have made a different call."""


class Member(Struct):
    mailboxes: Mailbox = inline(MAILBOX_COUNT * Mailbox.SIZE, starts_line=True)
    """Two that alternate for calls of the whole group, then two for neighbour exchanges."""
    published: Atomic = new_line()
    """The number of the last call published in any mailbox."""
    finished: Atomic
    """A signal: up to this call, the member no longer touches its peers' memory."""
    team_arrivals: Atomic
    """In the first member of a team, whose members count their arrivals here first."""

    # The rest is the member's alone, except that Python reads it to diagnose a fault.
    task: Task = new_line()
    group: "GroupState"
    entry: RankEntry
    span: GroupLocality
    rank: int
    size: int
    local_rank: int
    local_count: int
    operation: int
    calls: int
    signature: int
    mailbox: int
    """The index of the current call's."""
    is_zero_copy: int
    """Whether peers use the caller's own arrays in this call, so that it must wait for them."""
    message_bytes: int
    channel_calls: Words = inline(2 * WORD)
    """How many calls of the whole group, and how many neighbour exchanges, it has made."""
    last_rendezvous: int
    permutes: int
    """How many of its calls were ppermutes."""
    perm_marks: int
    """In a very large group, room in which ppermute checks its pairs."""
    timing: CallTiming = inline()
    log: CallLog = inline()
    outgoing: Outgoing = inline(MAILBOX_COUNT * Outgoing.SIZE)
    long_wait: LongWait = inline()


class GroupState(Struct):
    """What a group's local members share. Only a group that counts arrivals uses the fields."""

    arrivals: Atomic = new_line()
    released: Atomic = new_line()
    """A signal: the last call that the last member to arrive has let the others go on from."""
    result: int
    """Written before `released`. Its meaning is the collective's."""
    has_returned_member: Atomic
    span_state: int
    """For the algorithms between processes."""
    sources: Words = new_line()
    """Room for an address for each member, for the last to arrive. Null until one needs it."""
    members: Member = inline(starts_line=True)
    """The first of them, by local rank."""


class Leftover(Struct):
    """A fault that shows only once all tasks have returned: the arguments of `fault`."""

    task: Task
    kind: int
    details: Words = inline(3 * WORD)


class SharedHeader(Struct):
    """The start of a launch's shared memory: what the last task has to check."""

    has_messages: Atomic = new_line()
    has_permutes: Atomic
    """This and `has_messages` are relaxed."""
    leftover: Leftover = inline()
    """The first that the last task has found, if its `task` is not null."""


@native
def rank_table(launch: Launch) -> RankTable:
    return RankTable(launch.plan.rank_table)


@native
def rank_entry(task: Task, key_index: int) -> RankEntry:
    key_index += task.first_group_key
    index = key_index * task.launch.plan.local_count + task.local_index
    return rank_table(task.launch).entries[index]


@native
def group_of(launch: Launch, entry: RankEntry) -> GroupState:
    return GroupState(launch.shared + entry.group_offset)


@native
def peer_of(member: Member, local_rank: int) -> Member:
    return member.group.members[local_rank]


@native
def local_rank_of(member: Member, rank: int) -> int:
    """NOBODY for NOBODY, and for a member in another process."""
    return rank if member.span.address == 0 or rank == NOBODY else member.span.local_ranks[rank]


@native
def share_start(entry: RankEntry, length: int, rank: int) -> int:
    """Where member `rank`'s block of `length` items starts. One past the last gives `length`."""
    return nested_cut_start(entry.factors, entry.size, length, rank)


@native
def share_length(entry: RankEntry, length: int, rank: int) -> int:
    return share_start(entry, length, rank + 1) - share_start(entry, length, rank)


@native
def mix(state: int, word: int) -> int:
    """One step of the hash that signatures and checksums are made with."""
    state = (state ^ word) * 0x2545F4914F6CDD1D
    return state ^ ((state >> 32) & 0xFFFFFFFF)


@native
def log_word(member: Member, word: int) -> None:
    member.signature = mix(member.signature, word)
    if member.log.length < LOG_WORDS:
        member.log.words[member.log.length] = word
        member.log.length += 1


@native
def count_bytes(member: Member, sent: StridedArray) -> None:
    if member.timing.started:
        member.timing.nbytes += byte_count(sent.shape, sent.ndim, sent.itemsize)


@native
def log_operand(member: Member, operand: Operand, free_dim: int) -> None:
    count_bytes(member, operand.source)
    log_word(member, operand.dtype)
    log_word(member, operand.source.ndim)
    for dim in range(operand.source.ndim):
        log_word(member, FREE_LENGTH if dim == free_dim else operand.source.shape[dim])


@native
def refuse_task(task: Task, operation: int, error: int, a: int, b: int, c: int) -> bool:
    """Fail the launch with one of `ARGUMENT_ERRORS`. Returns False, for the caller to pass on."""
    fault(task, BAD_ARGUMENT + error, operation, a, b, c)
    return False


@native
def note_leftover(task: Task, kind: int, a: int, b: int, c: int) -> None:
    leftover = SharedHeader(task.launch.shared).leftover
    if leftover.task.address == 0:
        leftover.task, leftover.kind = task, kind
        leftover.details[0], leftover.details[1], leftover.details[2] = a, b, c


@native
def has_leftover(launch: Launch) -> bool:
    return launch.plan.rank_table != 0 and SharedHeader(launch.shared).leftover.task.address != 0


@native
def report_leftover(launch: Launch) -> None:
    if has_leftover(launch):
        leftover = SharedHeader(launch.shared).leftover
        details = leftover.details
        fault(leftover.task, leftover.kind, details[0], details[1], details[2], 0)


@native
def enter(key_index: int, operation: int) -> Member:
    """Start any call on a group. Null if the launch has failed, so that an abort is final."""
    task = current_task()
    if is_aborted(task.launch):
        return Member(0)
    if task.is_in_reduce_op:
        refuse_task(task, operation, IN_REDUCE_OP, 0, 0, 0)
        return Member(0)
    entry = rank_entry(task, key_index)
    assert entry.size > 0  # the key's groups cover every device
    group = group_of(task.launch, entry)
    member = group.members[entry.local_rank]
    if member.size == 0:
        member.task, member.group, member.span = task, group, entry.span
        member.rank, member.size = entry.rank, entry.size
        member.local_rank, member.local_count = entry.local_rank, entry.local_count
    member.entry, member.operation = entry, operation
    if task.launch.recording:
        timing = member.timing
        timing.started, timing.waited, timing.nbytes = pause_compute(task), 0, 0
        timing.source, timing.target, timing.tag = NOBODY, NOBODY, 0
    return member


@native
def begin(key_index: int, operation: int) -> Member:
    """Start a collective, which all members number alike. Null if the launch has failed."""
    member = enter(key_index, operation)
    if member.address:
        member.calls += 1
        member.signature = member.calls << 8
        member.log.length = member.is_zero_copy = member.message_bytes = 0
        log_word(member, operation)
    return member


@native
def refuse(member: Member, error: int, a: int, b: int, c: int) -> bool:
    return refuse_task(member.task, member.operation, error, a, b, c)


@native
def resolve_axis(member: Member, axis: int, ndim: int) -> int:
    """The dimension that `axis` means, or -1 after failing the launch."""
    if axis < -ndim or axis >= ndim:
        refuse(member, WRONG_AXIS, axis, ndim, 0)
        return -1
    return axis + ndim if axis < 0 else axis
