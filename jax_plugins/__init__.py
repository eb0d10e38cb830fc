"""The package in which JAX looks for plugins. minirt shares it with all others.

JAX imports the package as it is itself imported, and the plugins in it only when it starts a
backend. That is too late for `jax.distributed.initialize`, which is why this file exists.
"""

import contextlib
import os
import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)

if "minirt" in os.environ.get("JAX_PLATFORMS", "").split(","):
    from jax_plugins.minirt import detect_mpiexec

    # With a JAX that has changed here, the backend's start fails in the same way, and says why.
    with contextlib.suppress(ImportError, AttributeError):
        detect_mpiexec()
