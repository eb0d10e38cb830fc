"""The scheduler of a client that spans the processes of an MPI job."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from minirt.devices.execution.launch_native import MAX_DEVICES, process_of
from minirt.devices.execution.loaded_program import LoadedProgram, ProgramSpec
from minirt.devices.scheduler import STOP_SECONDS, Scheduler
from minirt.distributed.communicator import SpanningCommunicators
from minirt.distributed.coordination_service import CoordinationService
from minirt.distributed.mpi.bootstrap import Membership, new_job
from minirt.errors import CancelledError


class JobScheduler(Scheduler):
    ids_per_process = MAX_DEVICES

    def __init__(self, comm: MPI.Intracomm, membership: Membership, *options: Any) -> None:
        self.process_index = membership.process
        super().__init__(membership.device_ids, *options)
        self._membership = membership
        self._local_count = membership.device_counts[membership.process]
        data_comm, control_comm = comm.Dup(), comm.Dup()
        data_comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # native code reads no error codes
        self._job = new_job(data_comm, self._local_count, self.in_flight.arena)
        self.control = CoordinationService(control_comm, data_comm, self._job, self.in_flight)
        self.start()

    def _place(self, spec: ProgramSpec, device_ids: tuple[int, ...], stream: int) -> LoadedProgram:
        if not 0 < sum(map(self.is_local, device_ids)) < len(device_ids):
            return super()._place(spec, device_ids, stream)
        communicators = SpanningCommunicators(spec, device_ids, self._job, self.control.report)
        spec = dataclasses.replace(spec, communicators=communicators)
        loaded = super()._place(spec, device_ids, stream)
        loaded.plan.spans_job = len(communicators.others) == self._job.process_count - 1
        return loaded

    def transport_stats(self) -> dict[str, int]:
        endpoints = [self._job.endpoints[index] for index in range(self._local_count)]
        return {
            "messages_sent": sum(endpoint.messages_sent for endpoint in endpoints),
            "bytes_sent": sum(endpoint.bytes_sent for endpoint in endpoints),
        }

    def _threads_and_cores(self, device_ids: Sequence[int]) -> tuple[int, int]:
        membership = self._membership
        here = sum(process_of(device_id) in membership.neighbours for device_id in device_ids)
        _, own_cores = super()._threads_and_cores(device_ids)
        local = sum(map(self.is_local, device_ids))
        # A process that is bound to some cores is crowded even if the machine is not.
        if local * membership.cores > here * own_cores:
            return local, own_cores
        return max(1, here), membership.cores

    def _memory_share(self) -> int:
        return super()._memory_share() // len(self._membership.neighbours)

    def close(self, grace: float | None) -> None:
        """Unless `grace` is 0, launches that another process may be waiting for go on."""
        if not self.in_flight.is_stale_after_fork:
            self._refuse_work()
            self.control.leave()
            if grace != 0:
                _wait_until(
                    lambda: self.control.is_alone() or not self.control.has_spanning_launches()
                )
        super().close(grace)

    def end_job(self, grace: float) -> None:
        """Close, and wait for all processes to. After this, minirt makes no more MPI calls."""
        self.close(grace)
        _wait_until(self.control.is_alone)
        self.in_flight.synchronize(grace if self.control.has_spanning_launches() else 0)
        if self.control.has_spanning_launches():  # some process's kernel cannot be stopped
            self.control.break_job(CancelledError("The job ended before this launch finished."))
            self.in_flight.synchronize(STOP_SECONDS)
        self.control.end()


def _wait_until(condition: Callable[[], bool]) -> None:
    pause = 0.0002
    while not condition():
        time.sleep(pause := min(2 * pause, 0.02))
