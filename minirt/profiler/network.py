"""A network between nodes, and what each collective costs on it."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Sequence

from minirt.core.validation import as_int64
from minirt.errors import ArgumentTypeError, InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Network:
    """Nodes of consecutive devices, `latency` seconds and `bandwidth` bytes a second apart."""

    latency: float
    bandwidth: float
    devices_per_node: int = 1

    def __post_init__(self) -> None:
        for name in ("latency", "bandwidth"):
            if not isinstance(value := getattr(self, name), numbers.Real):
                raise ArgumentTypeError(f"{name} is {value!r}. Give a number.")
            object.__setattr__(self, name, float(value))
        if not 0 <= self.latency < math.inf:
            raise InvalidArgumentError(f"latency is {self.latency}. Give seconds, from 0 up.")
        if not self.bandwidth > 0:
            raise InvalidArgumentError(
                f"bandwidth is {self.bandwidth}. Give bytes a second above 0, or math.inf."
            )
        count = as_int64(self.devices_per_node, "devices_per_node", 1)
        object.__setattr__(self, "devices_per_node", count)

    def node_of(self, device_id: int) -> int:
        return device_id // self.devices_per_node


def collective_seconds(
    network: Network, name: str, device_ids: Sequence[int], operand_bytes: Sequence[int]
) -> float:
    """The best of the textbook algorithms, as in Thakur, Rabenseifner and Gropp's for MPICH."""
    members = collections.Counter(map(network.node_of, device_ids))
    nodes = len(members)
    if nodes == 1:
        return 0.0
    held: collections.Counter[int] = collections.Counter()
    for device_id, nbytes in zip(device_ids, operand_bytes, strict=True):
        held[network.node_of(device_id)] += nbytes
    latency, rounds = network.latency, (nodes - 1).bit_length()
    whole = max(operand_bytes) / network.bandwidth
    by_doubling = rounds * (latency + whole)
    by_halving = rounds * latency + whole * (nodes - 1) / nodes
    if name in ("barrier", "exclusive_scan"):
        return by_doubling
    if name in ("all_reduce", "pbroadcast"):
        return min(by_doubling, 2 * by_halving)
    if name == "psum_scatter":
        return by_halving
    if name == "all_gather":
        return rounds * latency + (held.total() - min(held.values())) / network.bandwidth
    assert name in ("all_to_all", "ragged_all_to_all"), name
    leaving = max(held[node] * (1 - count / len(device_ids)) for node, count in members.items())
    transfer = leaving / network.bandwidth
    pairwise = (nodes - 1) * latency + transfer
    bruck = rounds * (latency + transfer * nodes / (2 * (nodes - 1)))
    return min(pairwise, bruck)
