"""What is measured, and what a contestant and a measurement hand back."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping

import numpy as np

KIB, MIB = 2**10, 2**20

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "psum_scatter",
    "all_to_all",
    "ragged_all_to_all",
    "ppermute",
    "pbroadcast",
    "exclusive_scan",
    "halo_exchange",
)
IN_PIECES = ("all_gather", "psum_scatter", "all_to_all", "ragged_all_to_all")
"""The collectives whose array has one piece for each device."""

OUT_OF_TIME = "out of time"

RESCALE_PERIOD = 64
"""A sum that is fed back grows, so all contestants scale it back after this many steps."""
CG_STEPS = 40
PI_REDUCTIONS, PI_INTERVALS = 10_000, 1_000


@dataclasses.dataclass(frozen=True)
class Case:
    work: str
    devices: int
    size: int = 0
    """The bytes of one device's whole array or, for CG, the side of the grid."""
    busy: bool = False
    """Whether another process keeps one core busy."""

    @property
    def shrink(self) -> float:
        """Undoes the growth of `RESCALE_PERIOD` sums: exactly, as devices come in powers of two."""
        return float(self.devices) ** -RESCALE_PERIOD

    def __str__(self) -> str:
        is_literal = self.work in COLLECTIVES or " " in self.work
        parts = [self.work if is_literal else self.work.replace("_", " ")]
        if self.size:
            parts.append(f"{self.size}²" if self.work == "cg_step" else bytes_text(self.size))
        parts.append(f"{self.devices} device{'s' * (self.devices > 1)}")
        return ", ".join(parts + ["one core busy"] * self.busy)


@dataclasses.dataclass(frozen=True)
class Trial:
    """A case that one contestant has set up."""

    advance: Callable[[int, int], object]
    """Run the steps from `start` to `stop`, on what the steps before left, and wait for them."""
    blocks: Callable[[], Mapping[int, np.ndarray]]
    """The state of each device of this process."""
    warm_up: bool = True
    measure: Callable[[], float] | None = None
    """If it times itself: gives the seconds of the one sample, and `advance` is not used."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    contestant: str
    case: Case
    samples: tuple[float, ...] = ()
    """Seconds for one step."""
    wrong: int = 0
    """How many elements of the answer were wrong."""
    note: str = ""
    """Why there are no samples."""

    @property
    def seconds(self) -> float | None:
        """The median. A wrong answer has no time."""
        return statistics.median(self.samples) if self.samples and not self.wrong else None


def bytes_text(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} B"
