"""What the native slots leave to Python: long waits, the text of errors, and letting go."""

import ctypes
import math
import threading
from collections.abc import Callable

from minirt import errors
from minirt.core.dtypes import MAX_RANK
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.launch_native import Launch, LaunchPlan
from minirt.devices.execution.launcher import Attachment
from minirt.devices.execution.signal_handlers import await_donation
from minirt.devices.execution.submit_native import Submission
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.storage_native import FAILING, Event
from minirt.native.handles import python_object_at
from minirt.native.language.structs import Words
from minirt.native.threads.wait_native import FOREVER, peek
from minirt.pjrt.devices import ClientHandle
from minirt.pjrt.events_native import Subscription, deliver
from minirt.pjrt.executables import ExecutableHandle
from minirt.pjrt.python_calls import Failed, new_error
from minirt.pjrt.slots import handles, short_struct
from minirt.pjrt.state_native import Chore, Refusal, Upcall, state

_REFUSALS: dict[int, Callable[[int], errors.Error]] = {
    Refusal.SHORT_STRUCT: short_struct,
    Refusal.NO_MEMORY: lambda nbytes: errors.ResourceExhaustedError(
        f"{nbytes:,} more bytes do not fit in the device's memory_limit or the machine's memory. "
        "Use smaller arrays or more devices, or delete the ones that are no longer needed."
    ),
    Refusal.DELETED_BUFFER: lambda _: errors.DeletedError(
        "Buffer has been deleted or donated. Use the result of the call that it was donated to."
    ),
    Refusal.DELETED_EXECUTABLE: lambda _: errors.DeletedError("The executable was deleted."),
    Refusal.ELEMENT_TYPE: lambda number: errors.UnimplementedError(
        f"Devices cannot hold elements of PJRT_Buffer_Type {number}."
    ),
    Refusal.RANK: lambda ndim: errors.InvalidArgumentError(
        f"An array has {ndim} dimensions, and the limit is {MAX_RANK}."
    ),
    Refusal.NO_DESTINATION: lambda _: errors.InvalidArgumentError(
        "A buffer needs a memory or a device of this process."
    ),
    Refusal.WRONG_COUNTS: lambda _: errors.InvalidArgumentError(
        "Execute needs one list of arguments for each of the executable's addressable devices, "
        "with one buffer for each parameter."
    ),
    Refusal.WRONG_ARGUMENT: lambda index: errors.InvalidArgumentError(
        f"Argument {index} is not on the device, or not of the size, that the executable was "
        "compiled for."
    ),
    Refusal.NOT_REFERENCED: lambda _: errors.InvalidArgumentError(
        "The buffer has no external reference to drop."
    ),
}


def is_wait(upcall: int, *_: int) -> bool:
    return upcall in (Upcall.AWAIT, Upcall.AWAIT_ROOM, Upcall.LOAD_ON_SIDE_STREAM)


def answer(owner: ClientHandle, upcall: int, first: int, second: int) -> None:
    """Raises the error that the slot is to return."""
    in_flight = owner.client.scheduler.in_flight
    match upcall:
        case Upcall.REFUSE:
            raise _REFUSALS[first](second)
        case Upcall.AWAIT:
            if second:
                await_donation(in_flight, first)
            _await(in_flight, Event(first))
        case Upcall.AWAIT_ROOM:
            _await_room(owner, LaunchPlan(first), Submission(second))
        case Upcall.LOAD_ON_SIDE_STREAM:
            claim = owner.streams.claim_side_stream()
            Words(second)[1] = ctypes.addressof(claim.is_launching)
            Words(second)[0] = ExecutableHandle.at(first).plan_on(claim.stream)
        case Upcall.ATTACH_CALLBACKS:
            handle = ExecutableHandle.at(first)
            assert handle.compiled.make_callbacks is not None
            launch, user_data = Words(second).read(2)
            callbacks = handle.compiled.make_callbacks(handle.devices, user_data)
            attachment = Attachment(in_flight, None, callbacks)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(attachment))  # the launch's reference
            Launch(launch).attachment = id(attachment)


def _await(in_flight: InFlight, event: Event) -> None:
    # `outcome` would stop a long launch at Ctrl-C, but that is for the plugin's caller to decide.
    if threading.current_thread() is threading.main_thread():
        while not in_flight.is_stale_after_fork:
            if in_flight.wait_briefly(event.state, FAILING, math.inf):
                break
    if error := in_flight.outcome(event.address):
        raise Failed(error)


def _await_room(owner: ClientHandle, plan: LaunchPlan, submission: Submission) -> None:
    """An idle stream may always take a launch, as those that fill the limit may wait for it."""
    in_flight, program = owner.client.scheduler.in_flight, python_object_at(plan.loaded_program)
    in_flight.check_open()
    if plan.spans_job and in_flight.state.stop_before == in_flight.state.job_launches + 1:
        return in_flight.stop(program.device_ids)
    device_id = program.device_ids[submission.throttled_position]
    completed = in_flight.devices[device_id].completed
    following = peek(completed) + 1
    if program.stream in owner.streams.busy(device_id):
        in_flight.wait_briefly(completed, following, math.inf)
    else:
        submission.skips_throttle = 1


def do_chores(in_flight: InFlight) -> None:
    """The loop of the plugin's thread."""
    while True:
        first = host_messages.receive(state().chores, FOREVER)
        for chore, subject in host_messages.consume(first.address):
            if chore == Chore.FORGET_HANDLE:
                del handles[subject]
            else:
                subscription = Subscription(subject)
                error = in_flight.error_of(subscription.event.address)
                assert error is not None
                deliver(subscription, new_error(error))
