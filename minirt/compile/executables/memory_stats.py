"""`CompiledMemoryStats`: what an executable is known to need before it runs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from minirt.compile.program import Program
from minirt.devices.layout import ShapeSpec


@dataclasses.dataclass(frozen=True)
class CompiledMemoryStats(Mapping[str, int | None]):
    """XLA's fields, for one device, as attributes or as keys. One that cannot be known is None."""

    generated_code_size_in_bytes: int
    argument_size_in_bytes: int | None
    output_size_in_bytes: int | None
    alias_size_in_bytes: int | None
    temp_size_in_bytes: int | None = None
    host_generated_code_size_in_bytes: int = 0
    host_argument_size_in_bytes: int = 0
    host_output_size_in_bytes: int = 0
    host_alias_size_in_bytes: int = 0
    host_temp_size_in_bytes: int = 0
    peak_memory_in_bytes: int | None = None

    def __getitem__(self, name: str) -> int | None:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def memory_stats_of(
    program: Program, specs: Sequence[ShapeSpec], donated: Sequence[bool]
) -> CompiledMemoryStats:
    """A kernel chooses its arrays' shapes as it runs, so only scalar results have known sizes."""
    results = [ShapeSpec([None] * result.ndim, result.dtype) for result in program.results]
    may_alias = any(donated) and any(result.ndim for result in results)
    return CompiledMemoryStats(
        len(program.machine_code()), _nbytes(specs), _nbytes(results), None if may_alias else 0
    )


def _nbytes(specs: Sequence[ShapeSpec]) -> int | None:
    total = 0
    for spec in specs:
        lengths = [length for length in spec.shape if length is not None]
        if len(lengths) < spec.ndim:
            return None
        total += math.prod(lengths) * spec.dtype.itemsize
    return total
