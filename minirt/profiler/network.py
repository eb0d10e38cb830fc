"""A network between nodes, and what each collective costs on it."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Sequence
from typing import NamedTuple

from minirt.collectives.transport.limits import (
    EAGER_LIMIT,
    GATHER_LIMIT,
    LEAST_CHUNK_BYTES,
    LEAST_PART_BYTES,
    LONGEST_CHUNK_BYTES,
    STRETCH_BYTES,
)
from minirt.core.validation import as_int64
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.native.language.structs import CACHE_LINE


@dataclasses.dataclass(frozen=True)
class Network:
    """Nodes of consecutive devices, `latency` seconds and `bandwidth` bytes a second apart.

    A node's devices share its one link. Between themselves they have `node_latency`, and each of
    them `node_bandwidth`.
    """

    latency: float
    bandwidth: float
    devices_per_node: int = 1
    _: dataclasses.KW_ONLY
    node_latency: float = 0.0
    node_bandwidth: float = math.inf

    def __post_init__(self) -> None:
        for name in ("latency", "bandwidth", "node_latency", "node_bandwidth"):
            if not isinstance(value := getattr(self, name), numbers.Real):
                raise ArgumentTypeError(f"{name} is {value!r}. Give a number.")
            object.__setattr__(self, name, number := float(value))
            if name.endswith("latency") and not 0 <= number < math.inf:
                raise InvalidArgumentError(f"{name} is {number}. Give seconds, from 0 up.")
            if name.endswith("bandwidth") and not number > 0:
                raise InvalidArgumentError(
                    f"{name} is {number}. Give bytes a second above 0, or math.inf."
                )
        count = as_int64(self.devices_per_node, "devices_per_node", 1)
        object.__setattr__(self, "devices_per_node", count)

    def node_of(self, device_id: int) -> int:
        return device_id // self.devices_per_node


class Traffic(NamedTuple):
    """A collective's longest path: its steps that follow one another, and the bytes along it."""

    steps: int
    nbytes: float


def within_a_node(name: str, members: int, operand_bytes: Sequence[int]) -> Traffic:
    """For the algorithms of `collectives/`, with so many `members` on the fullest node."""
    size, largest = len(operand_bytes), max(operand_bytes)
    if members == 1:
        return Traffic(0, 0)
    if name in ("all_reduce", "exclusive_scan"):
        if largest <= EAGER_LIMIT:
            return Traffic(1, (members - 1) * largest)
        return Traffic(2, 2 * largest * (members - 1) / members)
    if name == "all_gather":
        return Traffic(1, sum(operand_bytes) - min(operand_bytes))
    if name in ("barrier", "pbroadcast"):
        return Traffic(1, largest)
    return Traffic(1, largest * (size - 1) / size)


def between_nodes(name: str, by_node: Collection[Sequence[int]]) -> Traffic:
    """For the algorithms of `distributed/`, with one process on each node.

    Each begins with Bruck's steps, which carry a small operand, and only describe a large one.
    """
    nodes, size = len(by_node), sum(map(len, by_node))
    if nodes == 1:
        return Traffic(0, 0)
    rounds, largest = (nodes - 1).bit_length(), max(map(max, by_node))
    is_large = largest > EAGER_LIMIT
    lacking = sum(map(sum, by_node)) - min(map(sum, by_node))
    if name == "barrier":
        return Traffic(rounds, 0)
    if name == "pbroadcast":
        return Traffic(rounds * (1 + is_large), rounds * largest)
    if name == "all_gather":
        return Traffic(rounds + is_large, lacking)
    if name in ("all_reduce", "exclusive_scan"):
        if largest <= CACHE_LINE or (not is_large and largest * size <= GATHER_LIMIT):
            return Traffic(rounds, lacking)
        if name == "exclusive_scan":
            chunk = min(max(largest / (nodes - 1), LEAST_CHUNK_BYTES), LONGEST_CHUNK_BYTES, largest)
            return Traffic(rounds + nodes - 1, largest + (nodes - 2) * chunk)
        stretches = math.ceil(largest / max(STRETCH_BYTES, nodes * LEAST_PART_BYTES))
        copies = 1 if is_large else max(map(len, by_node))
        return Traffic(rounds + 2 * stretches, (copies + 1) * largest * (nodes - 1) / nodes)
    assert name in ("all_to_all", "ragged_all_to_all", "psum_scatter"), name
    leaving = max(sum(own) * (1 - len(own) / size) for own in by_node)
    if is_large:
        return Traffic(rounds + 1, leaving)
    return Traffic(rounds, rounds * leaving * nodes / (2 * (nodes - 1)))
