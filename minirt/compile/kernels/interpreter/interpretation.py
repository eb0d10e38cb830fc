"""Interpret mode: a kernel as a Python task. Its results' types are known once it has run."""

import pickle
from collections.abc import Callable, Sequence

import numpy as np

from minirt.compile.kernels.interpreter.python_program import PythonProgram
from minirt.compile.kernels.interpreter.unjit import Unjit
from minirt.compile.kernels.source import KernelSource
from minirt.core import tree_util
from minirt.core.dtypes import AbstractValue, check_kernel_dtype, host_array
from minirt.core.tree_nodes import StaticNode, split_call
from minirt.core.tree_util import Tree, leaves, tree_map
from minirt.devices.execution.launcher import PythonTask
from minirt.devices.execution.loaded_program import Needs
from minirt.errors import CompileError

_MOST_GROUP_KEYS = 32
_PYTHON_NUMBERS = (np.bool_, np.int64, np.float64, np.complex128)


class InterpretedProgram(PythonProgram):
    """Its launch has no results. They are left in its `Interpretation`."""

    needs = Needs.PYTHON | Needs.INFEED | Needs.OUTFEED  # there is no telling which it uses

    def __init__(self, source: KernelSource, arguments: tuple[Tree, ...]) -> None:
        count = len(leaves(arguments))
        super().__init__(source.name, source.identity, count, None, _MOST_GROUP_KEYS)
        self._source, self._arguments = source, arguments

    def python_task(self) -> "Interpretation":
        Unjit()(self._source.function)  # waits for captured arrays, which a device cannot do
        return Interpretation(self._source, self._arguments)


class Interpretation(PythonTask):
    """The task of one launch, which keeps what each device returned."""

    def __init__(self, source: KernelSource, arguments: tuple[Tree, ...]) -> None:
        self.dtypes = [value.dtype for value in leaves(arguments)]
        self.source = source
        self.arguments = arguments
        self._error_model = source.options.get("error_model", "python")
        self.returned: dict[int, Tree] = {}

    def run(self, position: int, views: list[np.ndarray]) -> list[np.ndarray]:
        source, unjit = self.source, Unjit()
        values = tree_util.restore(self.arguments, map(self._copy, views, leaves(self.arguments)))
        views.clear()  # a debugger may look at this frame when their memory is gone
        pairs = zip(self.arguments, values, strict=True)
        given = [unjit(value) if isinstance(like, StaticNode) else value for like, value in pairs]
        args, keywords = split_call(self.arguments, given)
        keywords = {name: unjit(value) for name, value in source.keywords.items()} | keywords
        # Compiled code gives inf and NaN without a warning.
        with np.errstate(all="ignore" if source.follows_numpy else None):
            result = unjit(source.function)(*map(unjit, source.bound), *args, **keywords)
        tree = tree_util.normalize(result)
        self.returned[position] = tree_map(self._checked, tree)
        return []

    def _copy(self, view: np.ndarray, kind: AbstractValue) -> object:
        """A copy, as Python code can keep it beyond the launch."""
        if kind.ndim:
            block = view.copy()
            block.flags.writeable = kind.writable
            return block
        # Python's numbers raise where NumPy's give inf or NaN.
        is_python = (
            kind.is_weak if self.source.follows_numpy else kind.dtype.type in _PYTHON_NUMBERS
        )
        is_python &= self._error_model == "python"
        return view.item() if is_python else view[()]

    def _checked(self, value: object) -> np.ndarray:
        what = f"A result of {self.source.name}"
        array = host_array(value, what)
        check_kernel_dtype(array.dtype, what)
        return array

    def results(
        self, gather: Callable[[bytes], Sequence[bytes | memoryview]] = lambda data: [data]
    ) -> tuple[Tree, dict[int, list[np.ndarray]]]:
        """Nested `AbstractValue`s, and each position's leaves.

        Dtypes are unified, as numba does, over the processes that `gather` reaches.
        """
        found = list(self.returned.values())
        ranks = {(tree_util.flatten(tree)[1], *map(np.ndim, leaves(tree))) for tree in found}
        own = [[(x.dtype, x.ndim) for x in leaves(tree)] for tree in found]
        rows = [row for data in gather(pickle.dumps(own)) for row in pickle.loads(data)]
        if len(ranks) > 1 or len({tuple(ndim for _, ndim in row) for row in rows}) > 1:
            raise CompileError(
                f"Kernel {self.source.name} returned values of different nesting or rank on "
                "different devices. Every path must return the same kind of value."
            )
        columns = list(zip(*rows, strict=True))
        kinds = [
            AbstractValue(np.result_type(*{dtype for dtype, _ in each}), each[0][1])
            for each in columns
        ]
        return tree_util.unflatten(found[0], kinds), {
            position: [x.astype(kind.dtype) for x, kind in zip(leaves(tree), kinds, strict=True)]
            for position, tree in self.returned.items()
        }
