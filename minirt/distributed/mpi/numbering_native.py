"""The numbers by which two processes know a launch: its place among those that they share.

Only the first launch of a series does work for each process of the job.
"""

from minirt.collectives.communicator_native import mix
from minirt.devices.execution.launch_native import ClientState, Launch
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.distributed.mpi.state_native import (
    NETWORK,
    Job,
    ProgramTransport,
    Series,
    SharedLaunches,
    order_of,
    transport_of,
)
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    load_acquire,
    store_release,
)
from minirt.native.language.structs import Words
from minirt.native.threads import libc


@native
def _count(series: Series, ticket: int, process: int) -> int:
    if series.address == 0:
        return 0
    return series.shared[process].before + (ticket - series.start) * series.shared[process].step


@native
def _weight(own: int, other: int) -> int:
    """A hash of the pair, which the other process has with the opposite sign."""
    sign = int(own < other) - int(other < own)
    return sign * (mix(mix(1, min(own, other)), max(own, other)) | 1)


@native
def _release(series: Series) -> None:
    if series.address != 0 and fetch_add_acq_rel(series.references, -1) == 1:
        libc.free(series.address)


@native
def _start_series(transport: ProgramTransport) -> None:
    job = transport.job
    series = Series(allocate_small(Series.SIZE + job.process_count * SharedLaunches.SIZE))
    series.references.value = 1
    series.start, series.process_set = job.tickets, transport.process_set
    series.shared = SharedLaunches(series.address + Series.SIZE)
    series.balance = series.balance_step = 0
    for process in range(job.process_count):
        shared = series.shared[process]
        shared.before = _count(job.series, job.tickets, process)
        shared.step = transport.is_in_launch[process]
        weight = shared.step * _weight(job.process, process)
        series.balance += weight * shared.before
        series.balance_step += weight
    _release(job.series)
    job.series = series


@NETWORK.function
def number(launch: Launch) -> None:
    transport, order = transport_of(launch), order_of(launch)
    job = transport.job
    if job.series.address == 0 or job.series.process_set != transport.process_set:
        _start_series(transport)
    fetch_add_relaxed(job.series.references, 1)
    order.series = job.series
    job.tickets += 1
    store_release(order.ticket, job.tickets)


@NETWORK.function
def release_number(launch: Launch) -> None:
    _release(order_of(launch).series)


@native
def number_with(launch: Launch, process: int) -> int:
    return _count(order_of(launch).series, order_of(launch).ticket.value, process)


@native
def numbering_balance(launch: Launch) -> int:
    """Summed over the launch's processes this is 0, if every two of them number it alike."""
    series, ticket = order_of(launch).series, order_of(launch).ticket.value
    return series.balance + (ticket - series.start) * series.balance_step


@NETWORK.function
def read_numbers(launch: Launch, numbers: Words) -> bool:
    """For each process. False if the launch is not queued yet, as another thread may be doing."""
    if load_acquire(order_of(launch).ticket) == 0:
        return False
    for process in range(transport_of(launch).job.process_count):
        numbers[process] = number_with(launch, process)
    return True


@NETWORK.function
def launches_with(client: ClientState, job: Job, process: int) -> int:
    """How many launches have been queued together with the process."""
    libc.pthread_mutex_lock(client.mutex)
    count = _count(job.series, job.tickets, process)
    libc.pthread_mutex_unlock(client.mutex)
    return count
