"""A `KeyValueStore` that the processes of a job share. Process 0 holds the values."""

import collections
import itertools
import math
import queue
import time
from collections.abc import Callable

from minirt.devices.kv_store import SIGNAL_CHECK_SECONDS, KeyValueStore, as_bytes
from minirt.distributed.coordination.messages import ControlChannel
from minirt.errors import NotFoundError


class SharedStore(KeyValueStore):
    def __init__(self, channel: ControlChannel, is_alone: Callable[[], bool]) -> None:
        super().__init__()
        self._channel, self._is_alone = channel, is_alone
        self._request_ids = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[bytes | None]] = {}
        self._waiting: dict[bytes, dict[tuple[int, int], None]] = collections.defaultdict(dict)
        channel.handlers |= {
            "set": self._on_set,
            "get": self._on_get,
            "give up": self._on_give_up,
            "reply": self._on_reply,
        }

    def set(self, key: str | bytes, value: str | bytes) -> None:
        self._ask("set", as_bytes(key, "key"), as_bytes(value, "value"))

    def _find(self, key: bytes, seconds: float) -> bytes | None:
        value = self._ask("get", key, True, patience=seconds) if seconds > 0 else None
        value = self._ask("get", key, False) if value is None else value
        if value is None and seconds == math.inf:
            raise NotFoundError(f"The key {key!r} is not set, and all other processes have ended.")
        return value

    def _ask(
        self, kind: str, key: bytes, field: object, patience: float | None = None
    ) -> bytes | None:
        """With `patience`, the answer may never come."""
        request_id, deadline = next(self._request_ids), time.monotonic() + (patience or 0)
        reply = self._replies[request_id] = queue.SimpleQueue()
        try:
            self._channel.request(0, kind, request_id, key, field)
            while True:
                left = math.inf if patience is None else deadline - time.monotonic()
                if left <= 0 or (patience == math.inf and self._is_alone()):
                    self._channel.send(0, "give up", request_id, key)
                    return None
                try:
                    return reply.get(timeout=min(left, SIGNAL_CHECK_SECONDS))
                except queue.Empty:
                    pass
        finally:
            del self._replies[request_id]

    def _on_set(self, source: int, request_id: int, key: bytes, value: bytes) -> None:
        self._values[key] = value
        self._channel.send(source, "reply", request_id, None)
        for process, waiting_ticket in self._waiting.pop(key, ()):
            self._channel.send(process, "reply", waiting_ticket, value)

    def _on_get(self, source: int, request_id: int, key: bytes, waits: bool) -> None:
        if waits and key not in self._values:
            self._waiting[key][source, request_id] = None
        else:
            self._channel.send(source, "reply", request_id, self._values.get(key))

    def _on_give_up(self, source: int, request_id: int, key: bytes) -> None:
        self._waiting.get(key, {}).pop((source, request_id), None)

    def _on_reply(self, source: int, request_id: int, value: bytes | None) -> None:
        if reply := self._replies.get(request_id):
            reply.put(value)
