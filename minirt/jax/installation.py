"""`install`: make minirt JAX's backend."""

import atexit
import contextlib
import os
import re
import threading
from typing import Any

import jax
from jaxlib.mlir.dialects import stablehlo

from jax_plugins.minirt import detect_mpiexec
from minirt import distributed
from minirt.client import Client, default_client, has_default_client, set_default_client
from minirt.core import config
from minirt.core.validation import as_int64
from minirt.errors import ArgumentTypeError, FailedPreconditionError, InvalidArgumentError
from minirt.jax import internals, interrupts, partitioner
from minirt.jax.compiler import compile_program
from minirt.pjrt.plugin import Plugin

_plugin: Plugin | None = None
_lock = threading.Lock()

detect_mpiexec()


def install(num_devices: int | None = None, *, client: Client | None = None) -> Client:
    """Make minirt JAX's backend, before JAX's first use. Returns the client, now the default one.

    With neither argument there are as many devices as the script asks of JAX's CPU backend, if it
    does, or else those of the default client. After `jax.distributed.initialize`, the client spans
    the MPI job, and the number is that of each process.
    """
    global _plugin
    if client is not None and not isinstance(client, Client):
        raise ArgumentTypeError(f"client is {client!r}. Give a minirt.Client.")
    if client is not None and num_devices is not None:
        raise InvalidArgumentError("Give num_devices or client, not both.")
    with _lock:
        if _plugin is not None:
            return _installed_again(_plugin.client, num_devices, client)
        internals.check_not_started()
        if client is None:
            client = _client_with(_count_asked_of_jax() if num_devices is None else num_devices)
        version = [int(part) for part in stablehlo.get_current_version().split(".")]
        _plugin = Plugin(client, compile_program, {"stablehlo_current_version": version})
        internals.register_backend(_plugin.api)
        interrupts.cancel_launches_on_interrupt(client)
        atexit.register(_finish_effects)
        set_default_client(client)
        return client


def xla_devices(count: int = 1) -> list[Any]:
    """Devices of XLA's own CPU backend, to compare with. Arrays that are put there run on XLA."""
    return list(partitioner.xla_cpu_client(as_int64(count, "count", 1)).devices())


def install_if_missing() -> None:
    """For JAX's search for plugins, which also runs after an explicit `install`."""
    if _plugin is None:
        install()


def installed_plugin() -> Plugin:
    jax.devices()  # JAX_PLATFORMS installs it only when JAX starts
    if _plugin is None:
        raise FailedPreconditionError(
            "JAX is not running on minirt. Call minirt.jax.install() before JAX's first use."
        )
    return _plugin


def _finish_effects() -> None:
    """JAX does this at exit too, and reports errors, but perhaps after the client has closed."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def _installed_again(installed: Client, num_devices: int | None, client: Client | None) -> Client:
    if num_devices not in (None, installed.device_count()) or client not in (None, installed):
        raise FailedPreconditionError(
            f"JAX already runs on {installed}, and a process can install only one client."
        )
    return installed


def _client_with(count: int | None) -> Client:
    if count is None and has_default_client():
        return default_client()
    processes = max(internals.announced_process_count(), config.launcher_size() or 1)
    if jax.distributed.is_initialized() and processes > 1:
        return distributed.initialize(count)
    return default_client() if count is None else Client(count)


def _count_asked_of_jax() -> int | None:
    if (count := jax.config.values["jax_num_cpu_devices"]) > 0:
        return int(count)
    flags = os.environ.get("XLA_FLAGS", "")
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(counts[-1]) if counts else None
