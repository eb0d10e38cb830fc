"""Ctrl-C. JAX stops waiting by itself, but tells its backend nothing, so a loop would run on."""

import signal

from minirt.client import Client
from minirt.devices.execution import signal_handlers


def cancel_launches_on_interrupt(client: Client) -> None:
    """Add to the handler of SIGINT, which only the main thread can do.

    A handler that does not raise means the script to go on, so then no launch is stopped.
    """
    signal_handlers.wrap(signal.SIGINT)
    signal_handlers.wrap_default_handlers()
    signal_handlers.on_interrupt.append(client.scheduler.in_flight.interrupt)
