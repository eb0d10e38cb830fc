"""JAX on minirt: `install` makes minirt JAX's backend, and the rest joins the two."""

from minirt.jax import versions

with versions.checked():
    from minirt.jax.arrays import from_jax, to_jax
    from minirt.jax.installation import install, xla_devices
    from minirt.jax.kernels import kernel, native

__all__ = ["from_jax", "install", "kernel", "native", "to_jax", "xla_devices"]
