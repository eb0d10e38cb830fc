"""The uses of JAX's private parts, and the changes that minirt makes to JAX."""

import ctypes
import functools
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.interpreters import pxla
from jax.extend.backend import register_backend_factory
from jaxlib import _jax, _profiler, xla_client  # type: ignore[attr-defined]

from minirt.compile.library.ffi import targets
from minirt.core.collector import for_ever
from minirt.errors import CompileError, FailedPreconditionError
from minirt.jax.compiler import costs_of_whole

PLATFORM = "minirt"
_ABOVE_ALL = 1000
_CAPSULE_NAME = b"pjrt_c_api"


def check_not_started() -> None:
    if xla_bridge.backends_are_initialized():
        raise FailedPreconditionError(
            "JAX has already started on another backend. Call minirt.jax.install() before making "
            "an array or asking for devices, or start Python with JAX_PLATFORMS=minirt."
        )


def announced_process_count() -> int:
    """What `jax.distributed.initialize` was told. `jax.process_count` would start the backend."""
    return distributed.global_state.num_processes


def register_backend(api: int) -> None:
    """Make the PJRT function table at `api` JAX's default backend, and its "cpu" backend too.

    Scripts ask for `jax.devices("cpu")`, and JAX runs the operations in a callback there.
    """
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(api, _CAPSULE_NAME, None)
    xla_client.load_pjrt_plugin_with_c_api(PLATFORM, capsule)
    targets.listen()
    _profiler.register_plugin_profiler(capsule)
    register_backend_factory(PLATFORM, _start, priority=_ABOVE_ALL, fail_quietly=False)
    register_backend_factory("cpu", _start, fail_quietly=False)
    if (jax.config.values["jax_platforms"] or PLATFORM).split(",")[0] not in (PLATFORM, "cpu"):
        jax.config.update("jax_platforms", PLATFORM)
    setattr(pxla.MeshComputation, _cost_analysis.__name__, _cost_before_compiling)


def _start() -> Any:
    """JAX asks for one name or both, as its settings say, and gets one client under both."""
    xla_bridge._backends.update(dict.fromkeys((PLATFORM, "cpu"), _client()))
    return _client()


@functools.cache
def _client() -> Any:
    # Its destructor would wait for good if the exit of Python had ended a thread in a slot.
    client = for_ever(xla_bridge.make_pjrt_c_api_client(PLATFORM))
    if _refuses_to_copy_dlpack(client.local_devices()[0]):
        setattr(_jax, _from_dlpack.__name__, _from_dlpack_then_copy)
    return client


# Two calls that JAX refuses for every plugin, without asking it. Other backends get JAX's own.

_from_dlpack = _jax.dlpack_managed_tensor_to_buffer
_cost_analysis = pxla.MeshComputation.cost_analysis


def _refuses_to_copy_dlpack(device: Any) -> bool:
    """For `copy=True` jaxlib uses a kind of transfer that its older releases keep from plugins."""
    try:
        _from_dlpack(np.zeros(0, np.float32).__dlpack__(), device, None, True)
    except jax.errors.JaxRuntimeError:
        return True
    return False


def _from_dlpack_then_copy(capsule: Any, device: Any, stream: Any, copy: Any, *rest: Any) -> Any:
    if not copy or device.client is not _client():
        return _from_dlpack(capsule, device, stream, copy, *rest)
    return _from_dlpack(capsule, device, stream, None, *rest).copy().block_until_ready()


def _cost_before_compiling(lowered: Any) -> dict[str, float]:
    if lowered.compile_args["backend"] is not _client():
        return _cost_analysis(lowered)
    try:
        return costs_of_whole(lowered.stablehlo())
    except CompileError:  # it has parts that only the partitioner can read
        return lowered.compile().cost_analysis()
