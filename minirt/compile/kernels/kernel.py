"""`Kernel`: a user's function, which is compiled or interpreted for each signature."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

from minirt.compile.kernels.interpreter.interpretation import InterpretedProgram
from minirt.compile.kernels.program import NumbaProgram, program_for
from minirt.compile.kernels.source import KernelSource
from minirt.compile.program import Program
from minirt.core.caching import BoundedCache
from minirt.core.tree_util import Tree, flatten, tree_map
from minirt.native.loader.object_code import compiler_lock

_MOST_PROGRAMS = 256


class Kernel:
    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        self.source = KernelSource.of(function, dict(options))
        self._programs: BoundedCache[Hashable, NumbaProgram] = BoundedCache(_MOST_PROGRAMS)

    def program(self, signature: tuple[Tree, ...]) -> Program:
        """`signature` has nested tuples of `AbstractValue`s."""
        if not self.source.follows_numpy:
            signature = tree_map(lambda v: dataclasses.replace(v, is_weak=False), signature)
        if self.source.is_interpreted:
            return InterpretedProgram(self.source, signature)
        values, nesting = flatten(signature)
        if (program := self._programs.get(key := (*values, nesting))) is None:
            with compiler_lock:
                program = self._programs.lookup(key, lambda: program_for(self.source, signature))
            code = self.source.function.__code__
            program.location = f"{code.co_filename}:{code.co_firstlineno}"
        return program
