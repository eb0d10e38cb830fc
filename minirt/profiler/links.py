"""When simulated traffic arrives, given that a node's devices share its link. In nanoseconds."""

import bisect
import collections
from collections.abc import Sequence

from minirt.native.threads.clock_native import SECOND
from minirt.profiler.network import Network, between_nodes, within_a_node


class _Wire:
    """One direction of one link. Traffic is replayed out of order, so it may fill earlier gaps."""

    def __init__(self) -> None:
        self._edges: list[int] = []
        """The starts and ends of the times at which it is busy."""

    def take(self, earliest: int, duration: int) -> int:
        """The start of the first gap that is long enough, which is then taken."""
        if not duration:
            return earliest
        edges, start = self._edges, earliest
        at = bisect.bisect(edges, start)
        if at % 2:
            start, at = edges[at], at + 1
        while at < len(edges) and edges[at] < start + duration:
            start, at = edges[at + 1], at + 2
        if at and edges[at - 1] == start:
            edges[at - 1] += duration
        else:
            edges[at:at] = start, start + duration
        return start


class Links:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._out: dict[int, _Wire] = collections.defaultdict(_Wire)
        self._in: dict[int, _Wire] = collections.defaultdict(_Wire)

    def _in_node(self, steps: int, nbytes: float) -> int:
        network = self._network
        return round((steps * network.node_latency + nbytes / network.node_bandwidth) * SECOND)

    def cross(self, device_ids: Sequence[int]) -> bool:
        """Whether these devices are on more than one node."""
        return len(set(map(self._network.node_of, device_ids))) > 1

    def send(self, source: int, target: int, nbytes: int, time: int) -> int:
        """When a message between two devices has arrived."""
        network = self._network
        sender, receiver = network.node_of(source), network.node_of(target)
        if sender == receiver:
            return time + self._in_node(1, nbytes) * (source != target)
        duration = round(nbytes / network.bandwidth * SECOND)
        start = self._in[receiver].take(self._out[sender].take(time, duration), duration)
        return start + duration + round(network.latency * SECOND)

    def barrier(self, device_ids: Sequence[int], time: int) -> int:
        return self.collective("barrier", device_ids, [0] * len(device_ids), time)

    def collective(
        self, name: str, device_ids: Sequence[int], operand_bytes: Sequence[int], time: int
    ) -> int:
        """When a collective ends, whose last member arrives at `time`."""
        network, by_node = self._network, collections.defaultdict(list)
        for device_id, nbytes in zip(device_ids, operand_bytes, strict=True):
            by_node[network.node_of(device_id)].append(nbytes)
        time += self._in_node(*within_a_node(name, max(map(len, by_node.values())), operand_bytes))
        traffic = between_nodes(name, by_node.values())
        duration = round(traffic.nbytes / network.bandwidth * SECOND)
        start = max(self._out[node].take(time, duration) for node in by_node)
        return start + duration + round(traffic.steps * network.latency * SECOND)
