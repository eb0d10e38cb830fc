"""`Program`: what any front end gives to the runtime."""

import abc
from collections.abc import Callable, Mapping, Sequence

from minirt.collectives.communicator import CommunicatorSet
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_util import Tree, leaves
from minirt.devices.execution.launcher import PythonTask
from minirt.devices.execution.loaded_program import ErrorDecoder, Needs, ProgramSpec
from minirt.devices.execution.operation_totals_native import OperationTotals
from minirt.errors import UnimplementedError


class Program(abc.ABC):
    """One device's code, for arguments of given dtypes and ranks. It knows nothing of a mesh.

    `spec` fits it to a grid of devices, `Scheduler.load` places that, and the `Launcher` runs it.
    """

    name: str
    argument_count: int
    result_tree: Tree
    """Nested tuples of `AbstractValue`s."""
    identity: str
    """Equal in all processes that run the same program."""
    group_keys: tuple[str, ...] = ()
    """The replica groups of its collectives, which name them by their index here."""
    spare_group_keys: int = 0
    """How many more it may add while it runs."""
    needs: Needs = Needs.NOTHING
    always_ends: bool = False
    operations: OperationTotals | None = None
    location: str = ""

    @property
    @abc.abstractmethod
    def entry(self) -> int:
        """The address of its code, which is loaded by now. `ProgramSpec.entry` gives its type."""

    @property
    def errors(self) -> ErrorDecoder | None:
        """What reads its errors. Launches hold this object, so it can also own the code."""
        return None

    @property
    def results(self) -> list[AbstractValue]:
        return list(leaves(self.result_tree))

    def python_task(self) -> PythonTask | None:
        """If it needs Python, what the devices are to run in a new launch."""
        return None

    def machine_code(self) -> bytes:
        raise UnimplementedError(
            f"Kernel {self.name} is interpreted, so it has no machine code. Compile it without "
            "interpret, MINIRT_INTERPRET or NUMBA_DISABLE_JIT."
        )

    def serializable(self) -> tuple[Callable[..., "Program"], tuple[object, ...]]:
        """A function and arguments that can be pickled, and that make it in another process."""
        self.machine_code()
        raise UnimplementedError(f"{self.name} cannot be serialized. Compile it in each process.")

    def spec(
        self,
        axes: Mapping[str, int],
        device_ids: Sequence[int],
        group_keys: Sequence[str] | None = None,
    ) -> ProgramSpec:
        """For a launch on a grid with these `axes`. `group_keys` replace the program's own."""
        spare = 0 if group_keys else self.spare_group_keys
        return ProgramSpec(
            self.name,
            self.entry,
            self.argument_count,
            self.results,
            CommunicatorSet(group_keys or self.group_keys, axes, device_ids, spare),
            needs=self.needs,
            always_ends=self.always_ends,
            identity=self.identity + repr(group_keys),
            errors=self.errors,
            operations=self.operations,
            location=self.location,
        )
