"""Replica groups, the rendezvous, and the functions that kernels call."""

from minirt.collectives import planners  # noqa: F401  (teaches numba the functions in `api`)
