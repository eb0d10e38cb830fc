"""The names that pickles use, besides those in `minirt`. Later releases keep them."""

import copyreg
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType

from minirt.arrays.readable import CopyNeededError
from minirt.client import Client, default_client
from minirt.collectives.groups.iota_transform import IotaTransform
from minirt.devices.device import Device
from minirt.devices.kv_store import KeyTimeoutError
from minirt.devices.placement.assignment import LogicalId
from minirt.distributed.mpi.loading import MissingMpiError
from minirt.profiler.summary import DeviceTimes, Summary

__all__ = [
    "CopyNeededError",
    "DeviceTimes",
    "IotaTransform",
    "KeyTimeoutError",
    "LogicalId",
    "MissingMpiError",
    "Summary",
    "device",
    "from_dict",
]

# Pickles of 0.1.0 name these modules, which no longer exist.
_MODULES_OF_0_1_0 = (
    "collectives.host_io",
    "collectives.tree_map",
    "compile.executable",
    "compile.memory_stats",
    "compile.trees",
    "devices.assignment",
    "devices.device_list",
    "devices.placer",
    "distributed.library",
    "profiler.recording",
    "sharding.array",
    "sharding.creation",
    "sharding.dlpack",
    "sharding.npy",
    "sharding.placement",
    "sharding.processes",
    "sharding.spec",
    "sharding.transforms",
    "sharding.visualize",
)

_clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


def from_dict(items: Mapping[object, object]) -> dict[object, object]:
    """What the pickles of 0.1.0 and 0.2.0 call for a dict that a kernel returned."""
    return dict(items)


def device(token: str, index: int, count: int) -> Device:
    """Device `index` of the client with this token, which had `count`.

    Where that client is not, the default client takes its place, or a new one if that is too small.
    This must not fail: an error while unpickling kills a pool's worker, and hangs the pool.
    """
    client = _clients.get(token)
    if client is None or client.scheduler.in_flight.is_stale_after_fork:
        client = default_client()
        _clients[token] = client = client if client.device_count() >= count else Client(count)
    return client.lookup_device(client.scheduler.device_ids[index])


def _reduce_device(value: Device) -> tuple[Callable[..., Device], tuple[str, int, int]]:
    scheduler = value.scheduler
    _clients[scheduler.token] = value.client
    return device, (scheduler.token, scheduler.device_ids.index(value.id), len(scheduler.devices))


def publish(package: ModuleType) -> None:
    """Have pickles name things by their public modules, and let those of 0.1.0 find them."""
    this = sys.modules[__name__]
    for module in (package, this):
        for name in vars(module).keys() & module.__all__:
            if callable(value := getattr(module, name)):
                value.__module__ = module.__name__

    def find(name: str) -> object:
        if name in __all__ or name in package.__all__:
            return getattr(this if name in __all__ else package, name)
        raise AttributeError(f"minirt has no public name {name!r}")

    everything = ModuleType(f"{__name__}.everything")
    vars(everything)["__getattr__"] = find
    for name in _MODULES_OF_0_1_0:
        sys.modules[f"{package.__name__}.{name}"] = everything
    copyreg.pickle(Device, _reduce_device)
