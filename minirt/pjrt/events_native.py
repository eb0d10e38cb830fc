"""The slots of events. A `PJRT_Event` is one reference to one of the runtime's own events."""

from minirt.devices.memory.host_messages_native import NOTIFY, HostMessage, Notify, post
from minirt.devices.memory.storage_native import FAILING, Event, add_listener, release_event
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import fetch_add_relaxed
from minirt.native.language.structs import Atomic
from minirt.native.threads import libc
from minirt.native.threads.wait_native import value_of, wait_plainly
from minirt.pjrt import abi
from minirt.pjrt.state_native import (
    PJRT,
    Chore,
    Error,
    Refusal,
    Upcall,
    call_python,
    native_slot,
    refuse,
    state,
)

# The caller may hold the GIL, which the launch may need. So longer waits go through Python.
BRIEF_WAIT_NS = 150_000


class Subscription(HostMessage):
    """A call of `Event_OnReady` that waits. It holds a reference to the event."""

    event: Event
    callback: abi.ReadyCallback
    argument: int


@PJRT.function
def share_event(event: Event) -> int:
    fetch_add_relaxed(event.references, 1)
    return event.address


@native
def _is_ready(event: Event) -> bool:
    return value_of(event.state) >= FAILING


@native
def await_launch(event: Event, has_donated: int) -> Error:
    if wait_plainly(event.state, FAILING, BRIEF_WAIT_NS) and event.failure.address == 0:
        return Error(0)
    return call_python(Upcall.AWAIT, event.address, has_donated)


@native
def await_event(event: Event) -> Error:
    return await_launch(event, 0)


@PJRT.blocking
def deliver(subscription: Subscription, error: Error) -> None:
    subscription.callback(error.address, subscription.argument)
    release_event(subscription.event, 1, Atomic(state().host_queue))
    libc.free(subscription.address)


@PJRT.function
def _notify(message: HostMessage) -> None:
    """Runs on a device, which cannot wait for Python to put a failure into words."""
    subscription = Subscription(message.address)
    if subscription.event.failure.address:
        post(state().chores, Chore.REPORT_FAILURE, subscription.address)
    else:
        deliver(subscription, Error(0))


@native_slot("Event_OnReady")
def _on_ready(args: abi.OnReadyArgs) -> Error:
    event = Event(args.handle)
    if _is_ready(event):
        args.callback(await_event(event).address, args.argument)
        return Error(0)
    subscription = Subscription(libc.malloc(Subscription.SIZE))
    if subscription.address == 0:
        return refuse(Refusal.NO_MEMORY, Subscription.SIZE)
    subscription.kind, subscription.subject = NOTIFY, Notify.of(_notify).address
    subscription.event = Event(share_event(event))
    subscription.callback, subscription.argument = args.callback, args.argument
    if not add_listener(event, subscription):
        deliver(subscription, await_event(event))
    return Error(0)


@native_slot("Event_IsReady")
def _event_is_ready(args: abi.BoolQuery) -> Error:
    args.answer = int(_is_ready(Event(args.handle)))
    return Error(0)


@native_slot("Event_Await", "Event_Error")
def _event_await(args: abi.HandleArgs) -> Error:
    return await_event(Event(args.handle))


@native_slot("Event_Destroy")
def _event_destroy(args: abi.HandleArgs) -> Error:
    if args.handle:
        release_event(Event(args.handle), 1, Atomic(state().host_queue))
    return Error(0)
