"""The random generators, in the IR, which `minirt.random`, kernels and JAX's programs share."""
