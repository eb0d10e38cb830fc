"""XLA's compiler, stopped after its partitioner: from a sharded module to one device's."""

import functools
import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.errors import JaxRuntimeError
from jax.extend import xla
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib import xla_client
from jaxlib.mlir import ir

from minirt.collectives.groups import MeshAxesReplicaGroups
from minirt.compile.library.ffi import targets
from minirt.core import xla_protos
from minirt.errors import CompileError, InvalidArgumentError

CompileOptions: TypeAlias = xla_client.CompileOptions

# All that would run between the partitioner and the hook. The passes that are wanted
# cannot be listed instead, as the hook's has another name in each compilation.
_SKIPPED_PASSES = (
    "SubbytePacker pipeline",
    "HLO passes through layout assignment",
    "hlo normalization",
    "dot-library-passes",
    "after layout assignment",
    "reshape-decomposer",
    "fusion",
    "fusion-wrapper",
    "cpu-all-reduce-combiner",
    "simplification after layout assignment",
    "cpu-parallel-task-assigner",
    "optimize_input_output_buffer_alias",
    "copy-insertion",
    "small-while-loop-hoisting",
    "propagate-call-metadata",
)
_MODULE_NAME = "minirt_partitioned"
_lock = threading.Lock()


class Partitioned(NamedTuple):
    """One device's program. The shardings are serialized `OpSharding`s."""

    module: ir.Module
    parameter_shardings: list[bytes]
    output_shardings: list[bytes]


@functools.lru_cache(maxsize=8)
def xla_cpu_client(num_devices: int) -> Any:
    """XLA's own CPU backend, which JAX does not know of."""
    targets.listen()
    return xla_client.make_cpu_client(num_devices=num_devices)


def check_option_overrides(options: CompileOptions) -> None:
    """minirt ignores `compiler_options`, but refuses those that XLA would."""
    if options.env_option_overrides:
        probe = CompileOptions()
        probe.env_option_overrides = options.env_option_overrides
        module = "module { func.func @main() { return } }"
        client = xla_cpu_client(1)
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), probe)
        except JaxRuntimeError as error:
            raise InvalidArgumentError(str(error).removeprefix("INVALID_ARGUMENT: ")) from None


def partition(module: ir.Module, options: CompileOptions) -> Partitioned:
    """Run XLA's partitioner. This renames `module`."""
    module.operation.attributes["sym_name"] = ir.StringAttr.get(_MODULE_NAME, module.context)
    hlo = _compile_up_to_hook(module, _for_partitioner(options))
    _list_groups(hlo)
    outputs = [hlo.spmd_output_sharding] if hlo.HasField("spmd_output_sharding") else []
    if hlo.spmd_output_sharding.type == xla_client.OpSharding.Type.TUPLE.value:
        outputs = hlo.spmd_output_sharding.tuple_shardings
    return Partitioned(
        ir.Module.parse(hlo_to_stablehlo(hlo.SerializeToString()), module.context),
        [sharding.SerializeToString() for sharding in hlo.spmd_parameters_shardings],
        [sharding.SerializeToString() for sharding in outputs],
    )


def _for_partitioner(given: CompileOptions) -> CompileOptions:
    """`XLA_FLAGS` may have chosen passes too, and jaxlib's own setters cannot undo that."""
    message = xla_protos.message_class("CompileOptionsProto").FromString(given.SerializeAsString())
    debug = message.executable_build_options.debug_options
    debug.xla_disable_hlo_passes[:] = _SKIPPED_PASSES
    debug.ClearField("xla_enable_hlo_passes_only")
    debug.ClearField("xla_disable_all_hlo_passes")
    options = CompileOptions.ParseFromString(message.SerializeToString())
    options.env_option_overrides = []
    grid = np.arange(given.num_replicas * given.num_partitions).reshape(given.num_replicas, -1)
    options.device_assignment = xla_client.DeviceAssignment.create(grid)
    return options


def _compile_up_to_hook(module: ir.Module, options: CompileOptions) -> Any:
    """The `HloModuleProto` that XLA would go on to schedule."""
    client, caught = xla_cpu_client(options.num_replicas * options.num_partitions), []

    def hook(serialized: bytes) -> None:
        # The hook is the whole process's, so it sees what other threads compile, too.
        hlo = xla_protos.message_class("HloModuleProto").FromString(serialized)
        if hlo.name == _MODULE_NAME:
            caught.append(hlo)
            raise InterruptedError

    with _lock:
        xla.register_hlo_module_transformation(hook, name=_MODULE_NAME, platforms="cpu")
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except JaxRuntimeError as error:
            if not caught:
                raise CompileError(f"XLA's partitioner refused the program: {error}") from None
        finally:
            xla.clear_hlo_module_transformation(_MODULE_NAME, platforms="cpu")
    if not caught:
        raise CompileError("This jaxlib's compiler did not hand over the partitioned program.")
    return caught[0]


def _list_groups(hlo: Any) -> None:
    """List the members of groups along mesh axes, since `hlo_to_stablehlo` loses their order."""
    for computation in hlo.computations:
        for instruction in computation.instructions:
            if instruction.HasField("mesh_axes_replica_group_list"):
                along_axes = instruction.mesh_axes_replica_group_list.SerializeToString()
                instruction.ClearField("mesh_axes_replica_group_list")
                for group in MeshAxesReplicaGroups.deserialize(along_axes).groups():
                    instruction.collective_device_list.replica_groups.add(replica_ids=group)
