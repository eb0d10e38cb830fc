"""One client's device threads: one for each stream that is used on a device."""

import threading

from minirt.devices.launch import Worker
from minirt.devices.worker import dismiss, serve
from minirt.errors import ResourceExhaustedError
from minirt.native.records import Arena

MAX_STREAMS = 64


class Crew:
    """Its owner serialises calls, and keeps the arena alive until `stop` has returned."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._workers: dict[int, dict[int, tuple[Worker, threading.Thread]]] = {}

    def worker(self, device_id: int, stream: int) -> Worker:
        """The stream's worker, whose thread starts on first use."""
        streams = self._workers.setdefault(device_id, {})
        if stream not in streams:
            if len(streams) == MAX_STREAMS:
                raise ResourceExhaustedError(
                    f"Device {device_id} already has {MAX_STREAMS} streams, which is the limit, as "
                    "each is a thread. Reuse a stream_id."
                )
            worker = Worker(self._arena.allocate(Worker.SIZE))
            name = f"minirt device {device_id} stream {stream}"
            thread = threading.Thread(
                target=serve.raw, args=[worker.address], name=name, daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise ResourceExhaustedError(
                    f"The system refuses a thread for device {device_id}. Use fewer devices, or "
                    "raise the limit on threads."
                ) from error
            except KeyboardInterrupt:
                dismiss(worker)  # its thread may be running, and nothing else would end it
                raise
            streams[stream] = worker, thread
        return streams[stream][0]

    def stop(self) -> None:
        """End the threads. No launch may be left, or be added."""
        workers = [entry for streams in self._workers.values() for entry in streams.values()]
        for worker, _ in workers:
            dismiss(worker)
        for _, thread in workers:
            thread.join()
