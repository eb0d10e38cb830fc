"""Interpret mode: kernels that run as Python."""
