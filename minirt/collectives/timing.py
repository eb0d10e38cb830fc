"""How long a collective waited and copied, in a launch that is being profiled."""

from minirt.collectives.seats import Seat
from minirt.devices.intervals import new_interval
from minirt.devices.launch import DeviceState
from minirt.native.functions import CORE, native
from minirt.native.primitives import fetch_add_relaxed, store_release
from minirt.native.waiting import now


@CORE.function
def count_wait(seat: Seat, start: int) -> None:
    if seat.waited == 0:
        seat.wait_start = start
    seat.waited += now() - start


@CORE.function
def _trace_call(seat: Seat) -> None:
    member, end = seat.member, now()
    device = DeviceState(member.heap.account.address)
    fetch_add_relaxed(device.waiting_ns, seat.waited)
    fetch_add_relaxed(device.copying_ns, end - seat.started - seat.waited)
    interval = new_interval(member.launch, seat.log[0], member.position, seat.started)
    if interval.address:
        interval.wait_start, interval.waited = seat.wait_start, seat.waited
        interval.route, interval.nbytes = seat.route.address, seat.operand_bytes
        store_release(interval.end, end)


@native
def end_call(seat: Seat) -> None:
    if seat.started:
        _trace_call(seat)
