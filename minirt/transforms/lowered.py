"""`Lowered`: a traced function's program, to read and to cost."""

import functools

import numpy as np

from minirt.compile import ir
from minirt.compile.executables.memory_stats import CompiledMemoryStats
from minirt.compile.lowering.analysis import Analysis, analyze
from minirt.compile.passes.code_motion import remove_dead_code
from minirt.tracing.computation import Traced
from minirt.tracing.trace import Input


class Lowered:
    """A function traced for some arguments. Its figures are those of the mesh's first device."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        remove_dead_code(traced.function)

    def as_text(self) -> str:
        """The program of one device, with its collectives, before fusion."""
        return ir.to_text(self._traced.function)

    def cost_analysis(self) -> dict[str, float]:
        """`"flops"`, `"transcendentals"` and `"bytes accessed"`. A loop's body counts once."""
        found = self._analysis
        return {
            "flops": found.flops,
            "transcendentals": found.transcendentals,
            "bytes accessed": found.bytes_accessed,
        }

    def memory_analysis(self) -> CompiledMemoryStats:
        """The bytes of the arguments, results and temporaries. No code has been generated."""
        found = self._analysis
        sizes = found.argument_bytes, found.result_bytes, found.alias_bytes, found.temporary_bytes
        return CompiledMemoryStats(0, *sizes, peak_memory_in_bytes=sum(sizes) - 2 * sizes[2])

    @functools.cached_property
    def _analysis(self) -> Analysis:
        inputs, donated = self._traced.inputs, self._traced.donated
        slots = [i for i, x in enumerate(inputs) if x.source.index in donated and x.partition.ndim]
        return analyze(self._traced.function, slots, [*map(_first_block, inputs)])


def _first_block(item: Input) -> np.ndarray | tuple[int, ...]:
    """Its shape, or its values if they may be the table from which uneven blocks get lengths."""
    shape, value = tuple(along[0] for along in item.partition.lengths), item.source.value
    is_table = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == ir.INDEX
    return value[: shape[0]] if is_table else shape
