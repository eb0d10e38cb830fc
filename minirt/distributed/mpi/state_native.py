"""The native state of a job, and of a program, a launch and a group that span its processes.

Launches that span processes run one at a time in each process, in the order of their submission,
and each ends with an epilogue after which none of its messages is under way. So a tag need only
say which device a message is for, and of what kind it is: 2,048 devices take 8,196 tags.
"""

from minirt.collectives.communicator_native import GroupLocality, Member
from minirt.collectives.transport.inbox_native import Payload
from minirt.devices.execution.launch_native import Assertion, Launch, Task, Transport
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import copy_bytes
from minirt.native.language.structs import (
    I32,
    WORD,
    Atomic,
    CInt,
    Function,
    Struct,
    Words,
    inline,
    new_line,
)

NETWORK = CompilationUnit()
"""All that a program needs only if it spans processes."""

STATUS_BYTES = 128  # room for any implementation's MPI_Status


class _Transfer(Function):
    def __call__(
        self, data: int, count: I32, datatype: int, process: I32, tag: I32, comm: int, out: int
    ) -> I32: ...


class _Probe(Function):
    def __call__(self, process: I32, tag: I32, comm: int, flag: CInt, status: int) -> I32: ...


class _GetCount(Function):
    def __call__(self, status: int, datatype: int, count: CInt) -> I32: ...


class _Test(Function):
    def __call__(self, request: int, flag: CInt, status: int) -> I32: ...


class _Cancel(Function):
    def __call__(self, request: int) -> I32: ...


class Request(Struct):
    handle: int
    """Room for an MPI_Request."""
    is_send: int
    is_done: int
    rank: int
    """The member at the other end."""
    payload: Payload
    """Null, or what is freed once it has been sent."""


class Requests(Struct):
    items: Request
    first: int
    """Those before it are done with."""
    count: int
    capacity: int


class Pool(Struct):
    """Memory for one call, taken from the launch's scratch memory and reused by the next call."""

    chunk: int
    capacity: int
    used: int
    """Of the chunk."""
    taken: int
    """From all chunks."""


class Neighbour(Struct):
    """What a device has exchanged with one in another process. The diagnosis reads this."""

    position: int
    sent: int
    fetched: int
    """This and `sent` count the messages of `send_to`."""
    phases: int
    """Two for each envelope of a neighbour exchange: as it is sent, and as its data is."""


class EarlyEnvelope(Struct):
    """One that came while the device waited for another's. Its bytes follow."""

    next: "EarlyEnvelope"


class Endpoint(Struct):
    """A device's end of the transport. It outlives launches, each of which leaves it empty.

    It is the device's alone, except that the member which speaks for a process also uses `early`
    of the process's first member, which is waiting in the same call.
    """

    requests: Requests = inline(starts_line=True)
    messages: Requests = inline()
    """The sends of `send_to`, which outlive their calls."""
    looks: int
    """How many calls have passed since all of `messages` were tested."""
    early: EarlyEnvelope
    pool: Pool = inline()
    neighbours: Neighbour
    neighbour_count: int
    neighbour_capacity: int
    balance: int
    """Summed over a launch's devices, 0 if all messages were fetched and all called ppermute."""
    messages_sent: int
    bytes_sent: int


class Peer(Struct):
    final: Atomic
    """Once the peer has closed its client, how many launches it submitted together with this
    process. Until then, FOREVER."""


class SharedLaunches(Struct):
    """How many launches this process has submitted together with one other."""

    before: int
    """Up to the start of a series."""
    step: int
    """1 if the process takes part in the series, or else 0."""


class Series(Struct):
    """Consecutive launches on the same processes, which share their counts. It never changes."""

    references: Atomic
    """One for each launch, and the job's for the latest. Dropped with acquire-release."""
    start: int
    """The job's `tickets` before its first launch."""
    process_set: int
    balance: int
    balance_step: int
    """With `balance`, a launch's term in the sum which shows that all processes count alike."""
    shared: SharedLaunches
    """By process. They follow."""


class Job(Struct):
    # MPI's handles, constants and functions. Each handle fits in a word.
    comm: int
    byte: int
    word: int
    any_source: int
    any_tag: int
    source_offset: int
    tag_offset: int
    MPI_Isend: _Transfer
    MPI_Issend: _Transfer
    MPI_Irecv: _Transfer
    MPI_Iprobe: _Probe
    MPI_Get_count: _GetCount
    MPI_Test: _Test
    MPI_Cancel: _Cancel

    process: int
    process_count: int
    peers: Peer
    endpoints: Endpoint
    """By the device's local index in the current launch."""
    tickets: int
    series: Series
    """Null before the first launch. This and `tickets` are under the client's mutex."""
    served: Atomic = new_line()
    """A signal: how many spanning launches have ended."""
    failure: Atomic
    """0, or the `Failure` that has ended all communication. Stored with release."""
    host_queue: Atomic = new_line()
    undelivered: Atomic = new_line()
    """How many requests all endpoints have in `messages`. Relaxed."""


class Roster(Struct):
    """Items grouped by the process that has them. Processes are known by their index in here."""

    count: int
    own: int
    starts: Words
    """By index, and one more: where the process's items start."""
    items: Words


class ProgramTransport(Transport):
    job: Job
    digest: int
    """Of what must be the same in all processes."""
    order_offset: int
    """Where the `LaunchOrder` lies in a launch's shared memory."""
    roster: Roster = inline()
    """Of positions."""
    processes: Words
    """By index in the roster."""
    is_in_launch: Words
    """By process."""
    process_set: int
    """A digest of `is_in_launch`."""
    owners: Words
    """Each position's process."""
    is_compared: Words
    """For each result, whether its copies must have the same bits."""
    copy_assertions: Assertion
    """Each says that argument `value` is the same at `position` and `other`. `dim` is its column
    in `LaunchOrder.checksums`."""
    copy_assertion_count: int
    checksum_columns: int
    summed: Words
    """By local index and column: the argument, or -1 if no assertion names that copy of it."""


class LaunchOrder(Struct):
    """A launch's place among those that span processes."""

    ticket: Atomic
    """0 until the launch is queued. Stored with release, after `series`."""
    series: Series
    epilogue_since: int
    awaited: int
    """In the epilogue: the process that is waited for, plus one. For the watchdog only."""
    has_ended: int
    """Set before the endpoints are emptied."""
    checksums: Words = inline(WORD)
    """By local index and column."""


class SpanningGroup(GroupLocality):
    roster: Roster = inline()
    """Of ranks. Processes are in the order of their first members, which are their *leaders*."""
    process_of: Words
    """By rank: an index in the roster."""
    is_in_rank_order: int
    """Whether each process's ranks are consecutive."""


@native
def transport_of(launch: Launch) -> ProgramTransport:
    return ProgramTransport(launch.plan.transport.address)


@native
def order_of(launch: Launch) -> LaunchOrder:
    return LaunchOrder(launch.shared + transport_of(launch).order_offset)


@native
def endpoint_at(launch: Launch, local_index: int) -> Endpoint:
    return transport_of(launch).job.endpoints[local_index]


@native
def endpoint_of(task: Task) -> Endpoint:
    return endpoint_at(task.launch, task.local_index)


@native
def neighbour_at(endpoint: Endpoint, position: int) -> Neighbour:
    count = endpoint.neighbour_count
    for index in range(count):
        if endpoint.neighbours[index].position == position:
            return endpoint.neighbours[index]
    if count == endpoint.neighbour_capacity:
        # The old table is left, as Python may be reading it. All of them are less than the last.
        endpoint.neighbour_capacity = 2 * count + 2
        grown = allocate_small(endpoint.neighbour_capacity * Neighbour.SIZE)
        copy_bytes(grown, endpoint.neighbours.address, count * Neighbour.SIZE)
        endpoint.neighbours = Neighbour(grown)
    neighbour = endpoint.neighbours[count]
    neighbour.position, neighbour.sent, neighbour.fetched, neighbour.phases = position, 0, 0, 0
    endpoint.neighbour_count += 1
    return neighbour


@native
def group_of(member: Member) -> SpanningGroup:
    return SpanningGroup(member.span.address)


@native
def items_in(roster: Roster, index: int) -> int:
    return roster.starts[index + 1] - roster.starts[index]


@native
def leader_of(roster: Roster, index: int) -> int:
    return roster.items[roster.starts[index]]


@native
def around(roster: Roster, index: int) -> int:
    """An index that is less than one turn out of range, brought back into it."""
    if index < 0:
        return index + roster.count
    return index - roster.count if index >= roster.count else index
