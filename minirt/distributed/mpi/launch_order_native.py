"""How a launch that spans processes takes its turn, starts, and tells the others if it fails."""

from minirt.collectives.communicator_native import mix
from minirt.devices.execution.launch_native import Launch, Task, abort
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.storage_native import Failure, Storage
from minirt.distributed.mpi.state_native import NETWORK, order_of, transport_of
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, fetch_add_relaxed, load_acquire, stack
from minirt.native.language.structs import WORD, Struct, Words
from minirt.native.threads.wait_native import FOREVER, REACHED, wait_slowly

UNCOMPARED = 1
"""As a checksum: a result whose copies were allowed to differ. It matches any other."""

_LANES_BYTES = 4 * WORD


class FailedLaunch(Struct):
    """A host message for the control thread, which gets a reference to each of the two."""

    launch: Launch
    failure: Failure


@native
def is_broken(launch: Launch) -> bool:
    """Whether all communication in the job has ended. If so, that fails the launch."""
    failure = Failure(load_acquire(transport_of(launch).job.failure))
    if failure.address:
        abort(launch, failure)
    return failure.address != 0


@NETWORK.function
def enter(task: Task) -> bool:
    launch = task.launch
    served, earlier = transport_of(launch).job.served, order_of(launch).ticket.value - 1
    return wait_slowly(task.waiter, served, earlier, FOREVER) == REACHED and not is_broken(launch)


@native
def checksum(data: int, nbytes: int) -> int:
    """Four chains, as each step must wait for the multiplication before it. Never 0 or 1."""
    a, b, c, d, whole = 1, 2, 3, 4, nbytes & -_LANES_BYTES
    for offset in range(0, whole, _LANES_BYTES):
        words = Words(data + offset)
        a, b, c, d = mix(a, words[0]), mix(b, words[1]), mix(c, words[2]), mix(d, words[3])
    tail = Words(stack(_LANES_BYTES))
    tail[0] = tail[1] = tail[2] = tail[3] = 0
    copy_bytes(tail.address, data + whole, nbytes - whole)
    a = mix(mix(mix(mix(a, nbytes), b), c), d)
    return mix(mix(mix(mix(a, tail[0]), tail[1]), tail[2]), tail[3]) | 2


@NETWORK.function
def sum_arguments(task: Task) -> None:
    """Before the program runs, as it may overwrite a donated one. A storage is summed only once."""
    transport, order = transport_of(task.launch), order_of(task.launch)
    first = task.local_index * transport.checksum_columns
    for cell in range(first, first + transport.checksum_columns):
        argument = transport.summed[cell]
        if argument < 0:
            continue
        given = task.launch.inputs[argument]
        if given.count:
            storage = Storage(task.arguments[argument])
            storage.checksum = storage.checksum or checksum(storage.data, storage.nbytes)
            found = storage.checksum
        else:
            found = checksum(given.data, 2 * WORD)
        order.checksums[cell] = found


@NETWORK.function
def fail(launch: Launch, failure: Failure) -> None:
    failed = FailedLaunch(host_messages.allocate_small(FailedLaunch.SIZE))
    failed.launch, failed.failure = launch, failure
    fetch_add_relaxed(launch.references, 1)
    fetch_add_relaxed(failure.references, 1)
    host_messages.post(transport_of(launch).job.host_queue, host_messages.FAILED, failed.address)
