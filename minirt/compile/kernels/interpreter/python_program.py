"""Launches whose program is Python: on the same threads, with the same collectives and failures."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

from minirt.compile.program import Program
from minirt.core.collector import for_ever
from minirt.core.tree_util import Tree
from minirt.devices.execution import python_context
from minirt.devices.execution.arguments_native import keep_result
from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.launcher import attachment_of
from minirt.devices.execution.loaded_program import Needs, program_of
from minirt.devices.execution.python_context import LaunchAbortedError
from minirt.native.language.structs import Arena
from minirt.native.strided import as_numpy, new_view
from minirt.native.strided_native import StridedArray


class PythonProgram(Program):
    """Each launch brings its code, as `LaunchOptions.python_task`."""

    needs = Needs.PYTHON

    def __init__(
        self,
        name: str,
        identity: str,
        argument_count: int = 0,
        result_tree: Tree = None,
        spare_group_keys: int = 0,
    ) -> None:
        self.name = name
        self.identity = identity
        self.argument_count = argument_count
        self.result_tree = result_tree
        self.spare_group_keys = spare_group_keys

    @property
    def entry(self) -> int:
        return _entry_address()


class _Context:
    def __init__(self, task: Task, communicators: Any) -> None:
        self._task, self.launch, self._communicators = task, task.launch, communicators
        self._indices: dict[str, int] = {}

    def group_key_index(self, text: str) -> int:
        if text not in self._indices and self._communicators.spare_keys:
            self._indices[text] = self._communicators.index_of(text, self.launch)
        return self._indices.get(text, 0)

    def fail(self, error: BaseException) -> None:
        """Fail the launch with what the frame that caught `error` had called."""
        attachment, loaded = attachment_of(self.launch), program_of(self.launch)
        assert attachment is not None
        note = f"Raised on {loaded.describe(self._task.position)} by kernel {loaded.spec.name}."
        frames = error.__traceback__ and error.__traceback__.tb_next
        attachment.in_flight.abort(
            [self.launch], _with_note(error, note), was_seen=False, traceback=frames
        )

    def call(self, function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
        from minirt.compile.kernels import api  # noqa: F401
        from minirt.compile.kernels.interpreter import runtime_calls

        return runtime_calls.call(self, function, given)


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
    task = Task(address)
    launch = task.launch
    attachment, loaded = attachment_of(launch), program_of(launch)
    assert attachment is not None and attachment.python_task is not None
    python_task = attachment.python_task
    context = python_context.this_thread.context = _Context(task, loaded.spec.communicators)
    try:
        views = [
            as_numpy(StridedArray(task.arguments[index]), dtype)
            for index, dtype in enumerate(python_task.dtypes)
        ]
        arena = Arena()
        for index, result in enumerate(python_task.run(task.position, views)):
            keep_result(task, index, new_view(result, arena))
    except LaunchAbortedError:
        pass
    except BaseException as error:
        context.fail(error)
    finally:
        python_context.this_thread.context = None
    return 0


@functools.cache
def _entry_address() -> int:
    callback = for_ever(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(_enter))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
