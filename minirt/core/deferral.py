"""Work that was put off, for the layers that must see all that the program has asked for."""

from typing import Protocol


class Deferred(Protocol):
    def run(self) -> None:
        """Do or launch the work, and leave `pending`."""


pending: set[Deferred] = set()


def run_pending() -> None:
    """Call before waiting for all launches, measuring them or their memory, or ending them."""
    for work in list(pending):
        work.run()
