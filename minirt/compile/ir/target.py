"""The CPU that code is made for, and the model of what work costs on it.

Every figure follows from the CPU's features, which are part of the cache key. The number of cores
is left out on purpose: no code, and so no result, may depend on it.
"""

import dataclasses
import functools

from minirt.native.loader import object_code


@dataclasses.dataclass(frozen=True)
class Target:
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    """The least that one core of a CPU with these features has."""
    line_bytes: int = 64
    run_bytes: int = 1024
    """A loop that takes less of each row gains nothing from the prefetcher."""
    most_cores: int = 64
    """Work is split so that this many can be busy, however many there are."""
    bytes_per_cycle: float = 20
    """The rate at which one core streams arrays through its caches."""
    chunk_cycles: int = 24_000
    """The work in a chunk of a parallel loop: far more than it takes to hand one out."""
    sharing_cycles: int = 60_000
    """The least work that repays waking other cores."""

    def has(self, feature: str) -> bool:
        """Whether the CPU has the feature that LLVM calls so, such as "avx512vnni"."""
        return feature in self.features

    @property
    def has_masks(self) -> bool:
        """Whether a load or a store can leave out lanes of any size, in one instruction."""
        return self.has("avx512vl") and self.has("avx512bw")

    @property
    def can_compress(self) -> bool:
        """Whether a few instructions move the chosen lanes of a vector together."""
        return self.has_masks or (self.has("avx2") and self.vector_bytes == 32)

    @property
    def most_chunks(self) -> int:
        """Several for each core, so that a slow one holds nobody up."""
        return 8 * self.most_cores

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def cycles(self, instructions: float, lanes: float, nbytes: float) -> float:
        """For one element: its share of `instructions` on `lanes`, and of the memory's time."""
        return max(instructions / (2 * lanes), nbytes / self.bytes_per_cycle)


@functools.cache
def target() -> Target:
    flags = object_code.cpu_description()[2].split(",")
    features = frozenset(flag[1:] for flag in flags if flag.startswith("+"))
    if "avx512vl" in features:
        return Target(features, 64, 32, 32 * 1024, 1024 * 1024)
    if "avx" in features:
        return Target(features, 32, 16, 32 * 1024, 256 * 1024)
    return Target(features, 16, 32 if "neon" in features else 16, 32 * 1024, 256 * 1024)
