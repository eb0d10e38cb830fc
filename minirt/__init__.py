"""A JAX-style array runtime for CPUs whose kernels are numba functions.

The public interface is the names here, and `numpy`, `random`, `jax` and `distributed`.
"""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from minirt.core.collector import collector_paused as _collector_paused

with _collector_paused():  # Importing makes little garbage, and is a sixth quicker so.
    from minirt import distributed, pickling
    from minirt.arrays.array import Array, Shard
    from minirt.arrays.assembly import (
        make_array_from_callback,
        make_array_from_single_device_arrays,
    )
    from minirt.arrays.auto_shard import auto_shard
    from minirt.arrays.device_put import block_until_ready, device_get, device_put
    from minirt.arrays.multihost import make_array_from_process_local_data, process_allgather
    from minirt.arrays.transfer_guard import transfer_guard
    from minirt.arrays.visualize import visualize_sharding
    from minirt.client import (
        Client,
        default_client,
        device_count,
        devices,
        local_device_count,
        local_devices,
        process_count,
        process_index,
        set_default_client,
    )
    from minirt.collectives.groups import (
        AbstractMesh,
        AxisRef,
        GroupList,
        IotaReplicaGroups,
        MeshAxesReplicaGroups,
        ReplicaGroups,
        parse_replica_groups,
        replica_groups_of_instruction,
    )
    from minirt.collectives.ops import ANY
    from minirt.compile.executables.executable import Executable
    from minirt.compile.executables.execution import Execution
    from minirt.compile.executables.memory_stats import CompiledMemoryStats
    from minirt.core.slicing import dynamic_slice_in_dim
    from minirt.core.tree_util import tree_map
    from minirt.devices.buffer import Buffer, HostBufferSemantics
    from minirt.devices.device import Device, Memory
    from minirt.devices.future import Future
    from minirt.devices.kv_store import KeyValueStore
    from minirt.devices.layout import Layout, ShapeSpec
    from minirt.devices.placement.assignment import DeviceAssignment
    from minirt.devices.placement.device_list import DeviceList
    from minirt.devices.placement.placer import ComputationPlacer
    from minirt.devices.topology import DeviceDescription, Topology
    from minirt.devices.transfer_manager import TransferManager
    from minirt.errors import (
        AlreadyExistsError,
        ArgumentTypeError,
        CancelledError,
        CollectiveMismatchError,
        CompileError,
        DeadlineExceededError,
        DeadlockError,
        DeletedError,
        Error,
        FailedPreconditionError,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        OutOfRangeError,
        ResourceExhaustedError,
        StatusCode,
        UnimplementedError,
    )
    from minirt.io.dlpack import from_dlpack
    from minirt.io.npy import load, save
    from minirt.profiler.network import Network
    from minirt.sharding.current_mesh import get_mesh, set_mesh
    from minirt.sharding.mesh import Mesh, make_mesh
    from minirt.sharding.named_sharding import NamedSharding
    from minirt.sharding.partition_spec import P, PartitionSpec
    from minirt.transforms.kernel import kernel
    from minirt.transforms.pmap import pmap
    from minirt.transforms.shard_map import shard_map

if _TYPE_CHECKING:  # see _ON_FIRST_USE
    from minirt import jax as jax
    from minirt import numpy as numpy
    from minirt import random as random
    from minirt import sparse as sparse
    from minirt.collectives.api import (
        all_gather,
        all_reduce,
        all_to_all,
        axis_index,
        axis_size,
        barrier,
        block_range,
        exclusive_scan,
        halo_exchange,
        pbroadcast,
        pmax,
        pmean,
        pmin,
        ppermute,
        probe,
        psum,
        psum_scatter,
        ragged_all_to_all,
        recv_from,
        send_to,
        with_halo,
    )
    from minirt.collectives.host_api import infeed, outfeed, recv, send
    from minirt.devices.execution.timing import clock, mark, sleep
    from minirt.io.checkpoints.folder import load_checkpoint, save_checkpoint
    from minirt.io.stores import store
    from minirt.numpy.overlap import map_overlap
    from minirt.numpy.placed import arange, full, ones, zeros
    from minirt.profiler.profile import annotate, profile
    from minirt.transforms.control_flow import (
        cond,
        fori_loop,
        scan,
        while_loop,
        with_sharding_constraint,
    )
    from minirt.transforms.jit import jit

__all__ = [
    "ANY",
    "AbstractMesh",
    "AlreadyExistsError",
    "ArgumentTypeError",
    "Array",
    "AxisRef",
    "Buffer",
    "CancelledError",
    "Client",
    "CollectiveMismatchError",
    "CompileError",
    "CompiledMemoryStats",
    "ComputationPlacer",
    "DeadlineExceededError",
    "DeadlockError",
    "DeletedError",
    "Device",
    "DeviceAssignment",
    "DeviceDescription",
    "DeviceList",
    "Error",
    "Executable",
    "Execution",
    "FailedPreconditionError",
    "Future",
    "GroupList",
    "HostBufferSemantics",
    "InternalError",
    "InvalidArgumentError",
    "IotaReplicaGroups",
    "KeyValueStore",
    "Layout",
    "Memory",
    "Mesh",
    "MeshAxesReplicaGroups",
    "NamedSharding",
    "Network",
    "NotFoundError",
    "OutOfRangeError",
    "P",
    "PartitionSpec",
    "ReplicaGroups",
    "ResourceExhaustedError",
    "ShapeSpec",
    "Shard",
    "StatusCode",
    "Topology",
    "TransferManager",
    "UnimplementedError",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "annotate",
    "arange",
    "auto_shard",
    "axis_index",
    "axis_size",
    "barrier",
    "block_range",
    "block_until_ready",
    "clock",
    "cond",
    "default_client",
    "device_count",
    "device_get",
    "device_put",
    "devices",
    "distributed",
    "dynamic_slice_in_dim",
    "exclusive_scan",
    "fori_loop",
    "from_dlpack",
    "full",
    "get_mesh",
    "halo_exchange",
    "infeed",
    "jit",
    "kernel",
    "load",
    "load_checkpoint",
    "local_device_count",
    "local_devices",
    "make_array_from_callback",
    "make_array_from_process_local_data",
    "make_array_from_single_device_arrays",
    "make_mesh",
    "map_overlap",
    "mark",
    "ones",
    "outfeed",
    "parse_replica_groups",
    "pbroadcast",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "probe",
    "process_allgather",
    "process_count",
    "process_index",
    "profile",
    "psum",
    "psum_scatter",
    "ragged_all_to_all",
    "recv",
    "recv_from",
    "replica_groups_of_instruction",
    "save",
    "save_checkpoint",
    "scan",
    "send",
    "send_to",
    "set_default_client",
    "set_mesh",
    "shard_map",
    "sleep",
    "store",
    "transfer_guard",
    "tree_map",
    "visualize_sharding",
    "while_loop",
    "with_halo",
    "with_sharding_constraint",
    "zeros",
]


# A program of kernels alone starts faster without these modules, and one of arrays alone without
# numba, which the other names of `__all__` that are missing above bring with them.
_ON_FIRST_USE = {
    **dict.fromkeys(["arange", "full", "ones", "zeros"], "numpy.placed"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "io.checkpoints.folder"),
    **dict.fromkeys(["annotate", "profile"], "profiler.profile"),
    **dict.fromkeys(
        ["cond", "fori_loop", "scan", "while_loop", "with_sharding_constraint"],
        "transforms.control_flow",
    ),
    "jit": "transforms.jit",
    "map_overlap": "numpy.overlap",
    "store": "io.stores",
}


def __getattr__(name: str) -> object:
    if name in ("jax", "numpy", "random", "sparse"):
        return _import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _collector_paused():
        home = _import_module(f"{__name__}.{_ON_FIRST_USE.get(name, 'compile.kernels.api')}")
    value = getattr(home, name)
    value.__module__ = __name__  # as `pickling.publish` does for the others
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


pickling.publish(_sys.modules[__name__])
