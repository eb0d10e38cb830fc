"""Calls of handlers that were written for XLA's foreign function interface, as by `jax.ffi`."""
