"""Python values that pass between the hosts of a job's processes, in order with their launches."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minirt.client import Client
from minirt.collectives import api
from minirt.compile.kernels.interpreter.python_program import PythonProgram
from minirt.core.error_pickling import pack_error, unpack_error
from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.launcher import LaunchOptions, PythonTask
from minirt.devices.scheduler import Scheduler
from minirt.sharding.mesh import Mesh

_Result = TypeVar("_Result")


def is_alone(client: Client) -> bool:
    return len(client.local_devices()) == client.device_count()


def gather_bytes(
    scheduler: Scheduler, data: bytes, purpose: str, among: Sequence[int] = ()
) -> list[bytes]:
    """The `data` of every process, or of those that have the devices `among`."""
    found: list[bytes] = []

    def python_task(position: int, _: object) -> list[np.ndarray]:
        mine = np.frombuffer(data, np.uint8), np.array([len(data)])
        joined, lengths = api.all_gather(mine, tiled=True)
        found.extend(piece.tobytes() for piece in np.split(joined, np.cumsum(lengths[:-1])))
        return []

    ids = tuple(sorted({id - id % scheduler.ids_per_process for id in among or scheduler.devices}))
    program, event = (
        PythonProgram(purpose, "", spare_group_keys=1),
        EventHandle(scheduler.in_flight),
    )
    launcher = scheduler.load_built_in(
        ("gather", purpose), lambda: program.spec({"all": len(ids)}, ids), ids
    )
    launcher.launch([], LaunchOptions(event, python_task=PythonTask(python_task)))
    scheduler.in_flight.wait(event.event)
    return found


class together:
    """A block that all processes run, or those of `mesh`. If it fails in one of them, all raise.

    Each may put reports in the list, which afterwards has those of all, in process order. A process
    outside `mesh` runs the block alone. It is no generator, as that would change some exceptions.
    """

    def __init__(self, client: Client, purpose: str, mesh: Mesh | None = None) -> None:
        self._client, self._purpose, self._mesh = client, purpose, mesh
        self._reports: list[Any] = []

    def __enter__(self) -> list[Any]:
        return self._reports

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        client, mesh = self._client, self._mesh
        is_apart = mesh and (len(mesh.processes) == 1 or client.process_index not in mesh.processes)
        if is_apart or is_alone(client) or not isinstance(error, Exception | None):
            return
        if error is not None:
            self._gather(pickle.dumps((pack_error(error), None)))
            return
        try:
            outcome = pickle.dumps((None, self._reports))
        except Exception as unpicklable:
            self._gather(pickle.dumps((pack_error(unpicklable), None)))
            raise
        outcomes = list(map(pickle.loads, self._gather(outcome)))
        for process, (packed, _) in enumerate(outcomes):
            if packed is not None:
                failure = unpack_error(packed)
                failure.add_note(
                    f"This happened in process {process}{' of the mesh' * bool(mesh)}."
                )
                raise failure
        self._reports[:] = [report for _, own in outcomes for report in own]

    def _gather(self, data: bytes) -> list[bytes]:
        among = self._mesh.flat_ids if self._mesh else ()
        return gather_bytes(self._client.scheduler, data, self._purpose, among)


def run_and_gather(client: Client, purpose: str, step: Callable[[], _Result]) -> list[_Result]:
    """Each process's result of its `step`, in process order."""
    with together(client, purpose) as results:
        results.append(step())
    return results


def run_in_one(client: Client, purpose: str, step: Callable[[], _Result]) -> _Result:
    """What `step` gives in process 0. The others wait for it, and raise if it does."""
    with together(client, purpose) as results:
        if client.process_index == 0:
            results.append(step())
    return results[0]
