"""`Kernel`: a user's function, which is compiled or interpreted for each signature."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

from minirt.compile.kernels.interpreter.interpretation import InterpretedProgram
from minirt.compile.kernels.program import NumbaProgram, program_for
from minirt.compile.kernels.source import KernelSource
from minirt.compile.program import Program
from minirt.core.caching import BoundedCache
from minirt.core.config import logger
from minirt.core.tree_util import Tree, leaves, map_leaves, structure
from minirt.native.loader.object_code import compiler_lock

_MOST_PROGRAMS = 256


class Kernel:
    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        self.source = KernelSource.of(function, dict(options))
        self._programs: BoundedCache[Hashable, NumbaProgram] = BoundedCache(_MOST_PROGRAMS)
        self._has_warned = "semantics" in options

    def program(self, signature: tuple[Tree, ...]) -> Program:
        """`signature` has nested tuples of `AbstractValue`s."""
        has_python_numbers = any(value.is_weak for value in leaves(signature))
        if not self.source.follows_numpy:
            signature = map_leaves(lambda v: dataclasses.replace(v, is_weak=False), signature)
        if self.source.is_interpreted:
            return InterpretedProgram(self.source, signature)
        key = structure(signature)
        if (program := self._programs.get(key)) is None:
            with compiler_lock:
                program = self._programs.lookup(key, lambda: program_for(self.source, signature))
        if not self._has_warned and (place := program.first_widening(has_python_numbers)):
            self._has_warned = True
            logger.warning(
                'Kernel %s widens float32 to float64 by a Python number (file "%s", line %d). '
                'With semantics="numpy" it stays float32, as in NumPy.',
                self.source.name,
                *place[1:],
            )
        return program
