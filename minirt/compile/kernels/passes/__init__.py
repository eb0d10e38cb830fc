"""Passes over numba's IR."""
