"""`Kernel`: a user's function, which is compiled or interpreted for each signature."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

from minirt.compile.kernels.interpreter.interpretation import InterpretedProgram
from minirt.compile.program import Program
from minirt.core.caching import BoundedCache
from minirt.core.collector import collector_paused
from minirt.core.tree_util import Tree, flatten, tree_map
from minirt.native.loader.object_code import compiler_lock

_MOST_PROGRAMS = 256


class Kernel:
    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        with collector_paused():
            from minirt.compile.kernels import api  # noqa: F401
            from minirt.compile.kernels.options import source_of
        self.source = source_of(function, options)
        self._programs: BoundedCache[Hashable, Program] = BoundedCache(_MOST_PROGRAMS)

    def program(self, signature: tuple[Tree, ...]) -> Program:
        """`signature` has nested tuples of `AbstractValue`s."""
        if not self.source.follows_numpy:
            signature = tree_map(lambda v: dataclasses.replace(v, is_weak=False), signature)
        if self.source.is_interpreted:
            return InterpretedProgram(self.source, signature)
        values, nesting = flatten(signature)
        if (program := self._programs.get(key := (*values, nesting))) is None:
            from minirt.compile.kernels.numba_internals import numba_lock
            from minirt.compile.kernels.program import program_for

            with numba_lock, compiler_lock:
                program = self._programs.lookup(key, lambda: program_for(self.source, signature))
            code = self.source.function.__code__
            program.location = f"{code.co_filename}:{code.co_firstlineno}"
        return program
