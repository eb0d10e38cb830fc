"""Launches whose program is Python: on the same threads, with the same collectives and failures."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.collectives.seating import Seating
from minirt.devices.handles import EventHandle
from minirt.devices.handover import keep_result
from minirt.devices.heap import Block, free_listed
from minirt.devices.launch import Launch, Member
from minirt.devices.plan import Blueprint
from minirt.devices.scheduler import Scheduler
from minirt.native import site_calls
from minirt.native.python_views import as_numpy, new_view
from minirt.native.records import Arena
from minirt.native.sites import LaunchAbortedError
from minirt.native.value_types import ValueType, leaves
from minirt.native.views import View

Task = Callable[[int, list[np.ndarray]], Sequence[np.ndarray]]
"""From a position and its arguments, which are valid during the call, to its results."""

_MOST_LABELS = 32


@dataclasses.dataclass(frozen=True)
class PythonProgram:
    """What all launches of one kind of task share."""

    name: str
    identity: str
    dtypes: tuple[np.dtype[Any], ...]
    """Of the arguments."""
    result_tree: Any = None
    imports: tuple[str, ...] = ()
    label_room: int = _MOST_LABELS

    @property
    def results(self) -> list[ValueType]:
        return list(leaves(self.result_tree))

    def blueprint(
        self,
        axes: Mapping[str, int],
        device_ids: Sequence[int],
        labels: Sequence[str] | None = None,
    ) -> Blueprint:
        """A label in `labels` replaces all that the task uses."""
        seating = Seating(labels or (), axes, device_ids, 0 if labels else self.label_room)
        return Blueprint(
            self.name,
            _entry_address(),
            len(self.dtypes),
            self.results,
            seating,
            imports=self.imports,
            identity=self.identity + repr(labels),
            is_python=True,
        )

    def attach(self, scheduler: Scheduler, task: Task, launch: Launch) -> None:
        """Give the launch its task. Call before it is queued."""
        handle = EventHandle(scheduler, launch.event.address)
        _tasks[handle.event] = scheduler, self.dtypes, task

        def forget(_: object) -> None:
            del _tasks[handle.event]

        if not scheduler.start().listen(handle.event, forget):
            forget(None)


_tasks: dict[int, tuple[Scheduler, tuple[np.dtype[Any], ...], Task]] = {}
"""By the launch's event, until that has settled."""


class _Context:
    def __init__(self, launch: Launch, seating: Any) -> None:
        self.launch, self._seating = launch, seating
        self._indices: dict[str, int] = {}

    def label_index(self, text: str) -> int:
        if text not in self._indices and self._seating.room:
            self._indices[text] = self._seating.index_of(text, self.launch)
        return self._indices.get(text, 0)

    def free(self, block: int) -> None:
        free_listed(Block(block))


def _with_note(error: BaseException, note: str) -> BaseException:
    """Nothing may escape from `_enter`, whose status would then be whatever was on the stack."""
    try:
        error.add_note(note)
    except Exception:  # a frozen dataclass, say
        cause, error = error, RuntimeError(f"The kernel raised {type(error).__name__}.")
        error.__cause__ = cause
        error.add_note(note)
    return error


def _enter(address: int, arguments: int, exception_slot: int) -> int:
    member = Member(address)
    launch = member.launch
    found = _tasks.get(launch.event.address)
    if found is None:  # the launch has failed, or Ctrl-C came before `attach` and now it must
        return 1
    scheduler, dtypes, task = found
    site_calls.this_thread.context = _Context(launch, scheduler.plan_of(launch).blueprint.meeting)
    try:
        views = [as_numpy(View(member.arguments[i]), dtype) for i, dtype in enumerate(dtypes)]
        arena = Arena()
        for index, result in enumerate(task(member.position, views)):
            keep_result(member, index, new_view(result, arena))
    except LaunchAbortedError:
        pass
    except BaseException as error:
        plan = scheduler.plan_of(launch)
        note = f"Raised on {plan.describe(member.position)} by kernel {plan.blueprint.name}."
        frames = error.__traceback__ and error.__traceback__.tb_next
        scheduler.abort([launch], _with_note(error, note), was_seen=False, traceback=frames)
    finally:
        site_calls.this_thread.context = None
    return 0


@functools.cache
def _entry_address() -> int:
    callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(_enter)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # devices may outlive this module
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
