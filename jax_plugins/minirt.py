"""What JAX imports when it looks for plugins. It lies outside the package `minirt`, so that a
program that did not ask for minirt does not pay for importing it."""

import functools
import os
from typing import NoReturn

import jax


def initialize() -> None:
    if "minirt" not in (jax.config.jax_platforms or "").split(","):
        return
    try:
        from minirt.jax import installation

        installation.install_if_missing()
    except Exception as error:  # JAX would only log it, and then say that it knows no such backend
        from jax.extend.backend import register_backend_factory

        register_backend_factory("minirt", functools.partial(_refuse, error), fail_quietly=False)


def _refuse(error: Exception) -> NoReturn:
    raise error


@functools.cache
def detect_mpiexec() -> None:
    """Let `jax.distributed.initialize()` find its arguments under any MPI's launcher."""
    from jax._src.clusters import ClusterEnv, Mpi4pyCluster

    class MinirtCluster(Mpi4pyCluster):  # JAX knows each such class from its definition on
        name = "minirt"
        opt_in_only_method = False

        @classmethod
        def is_env_present(cls) -> bool:
            from minirt.core.config import launcher_size

            return launcher_size() is not None

        @classmethod
        def get_coordinator_address(
            cls, timeout_secs: int | None, override_coordinator_port: str | None
        ) -> str:
            from minirt.distributed.mpi.addresses import LOOPBACK, address_of_first_process

            host, port = address_of_first_process()
            address = f"{host}:{override_coordinator_port or port}"
            if host == LOOPBACK:  # or JAX would listen on every network
                os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", address)
            return address

    # JAX takes the first that is present. Under mpiexec in a Slurm job, Slurm's variables count
    # the nodes and not the processes.
    known = ClusterEnv._cluster_types
    known.insert(0, known.pop())
