"""A kernel compiled for one signature and loaded, and the kernel that it came from."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from minirt.collectives.seating import Seating
from minirt.compile.trees import structure
from minirt.devices.handover import keep_result
from minirt.devices.plan import Blueprint
from minirt.native import objects
from minirt.native.entry import ENTRY
from minirt.native.kernel_code import KernelCode, KernelSource
from minirt.native.value_types import ValueType, leaves


class Program:
    def __init__(self, name: str, arguments: tuple[Any, ...], code: KernelCode) -> None:
        self.name = name
        self.arguments = arguments
        """Nested tuples of `ValueType`s, as are `code.results`."""
        self.code = code
        self.results: list[ValueType] = list(leaves(code.results))

    @functools.cached_property
    def entry(self) -> int:
        return objects.load(self.code.code)[ENTRY]

    def blueprint(
        self,
        axes: Mapping[str, int],
        device_ids: Sequence[int],
        labels: Sequence[str] | None = None,
    ) -> Blueprint:
        """For a launch on a grid with these `axes`. `labels` replace the kernel's own."""
        seating = Seating(self.code.labels if labels is None else labels, axes, device_ids)
        count = len(list(leaves(self.arguments)))
        return Blueprint(self.name, self.entry, count, self.results, meeting=seating)


class Kernel:
    """A user's function, with its programs so far."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.source = KernelSource.of(function, options)
        self._programs: dict[Hashable, Program] = {}

    def program(self, arguments: tuple[Any, ...]) -> Program:
        key = structure(arguments)
        if key not in self._programs:
            with objects.compiler_lock:
                if key not in self._programs:
                    self._programs[key] = self._compile(arguments)
        return self._programs[key]

    def _compile(self, arguments: tuple[Any, ...]) -> Program:
        from minirt.native.export import compile_kernel  # numba's compiler is slow to import

        code = compile_kernel(self.source, arguments, keep_result.symbol)
        return Program(self.source.name, arguments, code)
