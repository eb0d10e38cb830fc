"""Every use of the private parts of jax and jaxlib, which is why only tested versions may run."""

import ctypes
import functools
import importlib.metadata
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from minirt.collectives.groups import MeshAxesReplicaGroups
from minirt.core import xla_protos
from minirt.errors import CompileError, FailedPreconditionError, InvalidArgumentError

TESTED_VERSIONS = ("0.10.2",)


def _check_versions() -> None:
    for package in ("jax", "jaxlib"):
        try:
            found = f"{package} {(version := importlib.metadata.version(package))}"
        except importlib.metadata.PackageNotFoundError:
            found, version = f"no {package}", ""
        if version not in TESTED_VERSIONS:
            raise ImportError(
                f"minirt.jax works with jax and jaxlib {' or '.join(TESTED_VERSIONS)}, but this "
                f"environment has {found}. Run: pip install 'minirt[jax]'"
            )


_check_versions()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax._src import compiler, literals, xla_bridge  # noqa: E402
from jax._src.interpreters import pxla  # noqa: E402
from jaxlib import _hlo, _jax, _profiler, _xla, xla_client  # type: ignore[attr-defined]  # noqa: E402
from jaxlib.mlir import ir  # noqa: E402
from jaxlib.mlir.dialects import stablehlo  # noqa: E402

PLATFORM = "minirt"
_ABOVE_ALL = 1000
_CAPSULE_NAME = b"pjrt_c_api"

CompileOptions: TypeAlias = _jax.CompileOptions
HostCallback = Callable[..., Sequence[Any]]


# Registration


def check_not_started() -> None:
    if xla_bridge.backends_are_initialized():
        raise FailedPreconditionError(
            "JAX has already started on another backend. Call minirt.jax.install() before making "
            "an array or asking for devices, or start Python with JAX_PLATFORMS=minirt."
        )


def register_backend(api: int) -> None:
    """Make the PJRT function table at `api` JAX's default backend, and its "cpu" backend too.

    Scripts ask for `jax.devices("cpu")`, and JAX runs the operations in a callback there.
    """
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(api, _CAPSULE_NAME, None)
    xla_bridge._nonexperimental_plugins.add(PLATFORM)  # or each start logs a warning
    xla_bridge.register_plugin(PLATFORM, c_api=capsule, factory=_start, priority=_ABOVE_ALL)
    xla_bridge.register_backend_factory("cpu", _start, fail_quietly=False)
    _profiler.register_plugin_profiler(capsule)
    if (jax.config.values["jax_platforms"] or PLATFORM).split(",")[0] not in (PLATFORM, "cpu"):
        jax.config.update("jax_platforms", PLATFORM)
    compiler.backend_compile_and_load = _compile_with_callbacks
    setattr(_jax, _from_dlpack.__name__, _from_dlpack_then_copy)
    pxla.shard_arg_handlers.update(dict.fromkeys(literals.typed_scalar_types, _put_scalars))


def _start() -> Any:
    """JAX asks for one name or both, as its settings say, and gets one client under both."""
    if PLATFORM not in xla_bridge._backends:
        client = xla_bridge.make_pjrt_c_api_client(PLATFORM)
        # Its destructor would wait for good if the exit of Python had ended a thread in a slot.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
        xla_bridge._backends.update({PLATFORM: client, "cpu": client})
    return xla_bridge._backends[PLATFORM]


_from_dlpack = _jax.dlpack_managed_tensor_to_buffer


def _from_dlpack_then_copy(capsule: Any, device: Any, stream: Any, copy: Any, *rest: Any) -> Any:
    """For `copy=True` jaxlib would use a kind of transfer that it refuses to pass to plugins."""
    shared = _from_dlpack(capsule, device, stream, None if copy else copy, *rest)
    return shared.copy().block_until_ready() if copy else shared


_put_as_arrays = pxla.shard_arg_handlers[literals.TypedInt]


def _put_scalars(scalars: Any, shardings: Any, layouts: Any, semantics: Any) -> Sequence[Any]:
    """Replicate Python numbers. JAX's own way, through arrays, is a third of an eager `x + 1`."""
    results = []
    for x, sharding, layout in zip(scalars, shardings, layouts, strict=True):
        if layout is not None or not sharding.is_fully_replicated:
            return _put_as_arrays(scalars, shardings, layouts, semantics)
        devices = sharding._addressable_device_assignment
        results.append(xla_client.batched_device_put(x.aval, sharding, [x] * len(devices), devices))
    return results


def stablehlo_version() -> list[int]:
    return [int(part) for part in stablehlo.get_current_version().split(".")]


# Python callbacks. JAX gives them to the compiler, but PJRT has no argument for them. So they wait
# here while their program compiles, under a number that travels in its options.

_CALLBACKS_OPTION = "minirt_callbacks"
_waiting_callbacks: dict[int, Sequence[HostCallback]] = {}
_numbers = itertools.count()
_compile_and_load = compiler.backend_compile_and_load


def _compile_with_callbacks(
    backend: Any, module: ir.Module, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    if not host_callbacks or backend is not xla_bridge.get_backend(PLATFORM):
        return _compile_and_load(backend, module, executable_devices, options, host_callbacks)
    number = next(_numbers)
    options = parse_options(options.SerializeAsString())
    options.env_option_overrides = [*options.env_option_overrides, (_CALLBACKS_OPTION, number)]
    _waiting_callbacks[number] = host_callbacks
    try:
        return _compile_and_load(backend, module, executable_devices, options, [])
    finally:
        del _waiting_callbacks[number]


def callbacks_for(options: CompileOptions) -> Sequence[HostCallback]:
    number = dict(options.env_option_overrides).get(_CALLBACKS_OPTION, -1)
    return _waiting_callbacks.get(int(number), ())


# Programs


def parse_options(serialized: bytes) -> CompileOptions:
    return CompileOptions.ParseFromString(serialized)


def check_option_overrides(options: CompileOptions) -> None:
    """minirt ignores `compiler_options`, but refuses those that XLA would."""
    probe = CompileOptions()
    probe.env_option_overrides = [
        pair for pair in options.env_option_overrides if pair[0] != _CALLBACKS_OPTION
    ]
    if probe.env_option_overrides:
        try:
            _run_passes(f"module @{_MODULE_NAME} {{ func.func @main() {{ return }} }}", probe, 1)
        except _jax.JaxRuntimeError as error:
            raise InvalidArgumentError(str(error).removeprefix("INVALID_ARGUMENT: ")) from None


class Partitioned(NamedTuple):
    """One device's program. The shardings are serialized `OpSharding`s."""

    module: ir.Module
    parameter_shardings: list[bytes]
    output_shardings: list[bytes]


# The last of these calls the hook, and comes before any optimisation or code generation.
_PARTITIONER_PASSES = (
    "pre-spmd-partitioner,spmd-partitioner,spmd-cleanup,sharding-removal,apply-xla-transforms"
)
_HOOK_STAGE = 0
_MODULE_NAME = "minirt_partitioned"
_partitioner_lock = threading.Lock()


def partition(module: ir.Module, options: CompileOptions) -> Partitioned:
    """Run XLA's partitioner. This renames `module`."""
    count = options.num_replicas * options.num_partitions
    options = _with_no_pass_disabled(options)
    options.env_option_overrides = []
    options.executable_build_options.debug_options.xla_enable_hlo_passes_only = _PARTITIONER_PASSES
    options.device_assignment = xla_client.DeviceAssignment.create(
        np.arange(count).reshape(options.num_replicas, options.num_partitions)
    )
    module.operation.attributes["sym_name"] = ir.StringAttr.get(_MODULE_NAME, module.context)
    try:
        [serialized] = _run_passes(module, options, count)
    except _jax.JaxRuntimeError as error:
        raise CompileError(f"XLA's partitioner refused the program: {error}") from None
    hlo = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    output = hlo.spmd_output_sharding
    is_tuple = output is not None and output.type == xla_client.OpSharding.Type.TUPLE
    outputs = output.tuple_shardings if is_tuple else filter(None, [output])
    return Partitioned(
        ir.Module.parse(
            _jax.mlir.hlo_to_stablehlo(_with_listed_groups(serialized)), module.context
        ),
        [sharding.SerializeToString() for sharding in hlo.spmd_parameters_shardings or ()],
        [sharding.SerializeToString() for sharding in outputs],
    )


def _with_no_pass_disabled(options: CompileOptions) -> CompileOptions:
    """`XLA_FLAGS` may disable passes, and XLA aborts if others are then enabled by name.

    jaxlib's own setter cannot empty the list.
    """
    message = xla_protos.message_class("CompileOptionsProto").FromString(
        options.SerializeAsString()
    )
    for field in ("xla_disable_hlo_passes", "xla_disable_all_hlo_passes"):
        message.executable_build_options.debug_options.ClearField(field)
    return parse_options(message.SerializeToString())


def _with_listed_groups(serialized: bytes) -> bytes:
    """List the members of groups along mesh axes, since `hlo_to_stablehlo` loses their order."""
    hlo = xla_protos.message_class("HloModuleProto").FromString(serialized)
    for computation in hlo.computations:
        for instruction in computation.instructions:
            if instruction.HasField("mesh_axes_replica_group_list"):
                along_axes = instruction.mesh_axes_replica_group_list.SerializeToString()
                instruction.ClearField("mesh_axes_replica_group_list")
                for group in MeshAxesReplicaGroups.deserialize(along_axes).groups():
                    instruction.collective_device_list.replica_groups.add(replica_ids=group)
    return hlo.SerializeToString()


def _run_passes(module: ir.Module | str, options: CompileOptions, count: int) -> list[bytes]:
    """Have XLA begin to compile, up to the hook. Gives the `HloModuleProto` that reached it."""
    client, caught = xla_cpu_client(count), list[bytes]()

    def hook(serialized: bytes) -> None:
        # The hook is the whole process's, so it sees what other threads compile, too.
        if _hlo.HloModule.from_serialized_hlo_module_proto(serialized).name == _MODULE_NAME:
            caught.append(serialized)
            raise InterruptedError

    with _partitioner_lock:
        _xla.register_xla_transform(_MODULE_NAME, _HOOK_STAGE, hook)
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except _jax.JaxRuntimeError:
            if not caught:
                raise
        finally:
            _xla.clear_xla_transform(_MODULE_NAME, _HOOK_STAGE)
    return caught


@functools.lru_cache(maxsize=8)
def xla_cpu_client(num_devices: int) -> Any:
    """XLA's own CPU backend, which JAX does not know of."""
    return xla_client.make_cpu_client(num_devices=num_devices)
