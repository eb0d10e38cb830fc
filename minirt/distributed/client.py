"""The client of an MPI job, and how its process ends."""

import atexit
import os
import sys
import time
from types import TracebackType
from typing import Any

from mpi4py import MPI

from minirt.client import Client
from minirt.devices.scheduler import Scheduler
from minirt.devices.service.exit_and_fork import DEFAULT_GRACE_SECONDS
from minirt.distributed.coordination.stopping_point import StoppingPoint
from minirt.distributed.kv_store import SharedStore
from minirt.distributed.mpi.bootstrap import Membership
from minirt.distributed.scheduler import JobScheduler

# The launcher drops whatever output it has not passed on when the job is aborted.
_OUTPUT_SECONDS = 0.2


class JobClient(Client):
    scheduler: JobScheduler

    def __init__(self, comm: MPI.Intracomm, membership: Membership, **options: Any) -> None:
        self._comm, self._membership = comm, membership
        super().__init__(membership.device_counts[membership.process], **options)
        control = self.scheduler.control
        self._kv_store = SharedStore(control.channel, control.is_alone)
        StoppingPoint(self.scheduler.in_flight, control.channel, len(membership.device_counts))
        control.start()
        self._pid, self._has_ended = os.getpid(), False
        atexit.register(self._end_job)
        # MPI_Finalize deletes the attributes of COMM_SELF first, while MPI still works.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._end_job())
        MPI.COMM_SELF.Set_attr(key, None)
        self._show_exception, sys.excepthook = sys.excepthook, self._abort_job

    def _make_scheduler(self, count: int, *options: Any) -> Scheduler:
        return JobScheduler(self._comm, self._membership, *options)

    def transport_stats(self) -> dict[str, int]:
        return self.scheduler.transport_stats()

    def _end_job(self) -> None:
        if os.getpid() == self._pid and not self._has_ended:
            self._has_ended = True
            self.scheduler.end_job(DEFAULT_GRACE_SECONDS)

    def _abort_job(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        """The other processes may be waiting for this one, in MPI calls of their own."""
        self._show_exception(kind, error, traceback)
        if os.getpid() == self._pid and not self._has_ended:
            sys.stdout.flush()
            sys.stderr.flush()
            try:
                time.sleep(_OUTPUT_SECONDS)
            finally:  # even after Ctrl-C
                MPI.COMM_WORLD.Abort(1)
