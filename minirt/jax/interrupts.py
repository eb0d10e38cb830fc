"""Ctrl-C. JAX stops waiting by itself, but tells its backend nothing, so a loop would run on."""

import signal
import sys

from minirt.client import Client
from minirt.devices.execution import signal_handlers


def cancel_launches_on_interrupt(client: Client) -> None:
    """Add to the handler of SIGINT, which only the main thread can do.

    A handler that does not raise means the script to go on, so then no launch is stopped.
    """
    _wrap_handlers()
    signal_handlers.on_interrupt.append(client.scheduler.in_flight.interrupt)
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("pre_run_cell", _wrap_handlers)  # Jupyter resets it for each cell


def _wrap_handlers(*_: object) -> None:
    signal_handlers.wrap(signal.SIGINT)
    signal_handlers.wrap_default_handlers()
