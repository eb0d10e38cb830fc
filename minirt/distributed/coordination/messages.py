"""Small Python messages between the processes of a job, apart from the collectives' traffic."""

import threading
from collections.abc import Callable

from mpi4py import MPI

from minirt.errors import FailedPreconditionError


class ControlChannel:
    """Any thread sends. One thread polls, and runs the handler of each message's kind."""

    def __init__(self, comm: MPI.Intracomm, wake: Callable[[], None]) -> None:
        self._comm, self._wake = comm, wake
        self.handlers: dict[str, Callable[..., None]] = {}
        self._sends: list[MPI.Request] = []
        self._lock = threading.RLock()  # a signal handler sends too
        self._has_stopped = False
        self._barrier: MPI.Request | None = None

    def send(self, process: int, kind: str, *fields: object) -> bool:
        """False if this process has stopped sending."""
        with self._lock:
            if not self._has_stopped:
                self._sends.append(self._comm.issend((kind, fields), process))
                self._wake()
            return not self._has_stopped

    def request(self, process: int, kind: str, *fields: object) -> None:
        if not self.send(process, kind, *fields):
            raise FailedPreconditionError("The MPI job has ended. Use its client before that.")

    def poll(self) -> bool:
        """Returns whether anything is under way."""
        has_heard, status = False, MPI.Status()
        while message := self._comm.improbe(status=status):
            kind, fields = message.recv()
            self.handlers[kind](status.source, *fields)
            has_heard = True
        with self._lock:
            self._sends = [request for request in self._sends if not request.Test()]
            return has_heard or bool(self._sends)

    def try_to_end(self) -> bool:
        """Stop sending. True once every message of every process has been received."""
        with self._lock:
            self._has_stopped = True
            if self._sends:
                return False
        if self._barrier is None:
            self._barrier = self._comm.Ibarrier()
        return bool(self._barrier.Test())
