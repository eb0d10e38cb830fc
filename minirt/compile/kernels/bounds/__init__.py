"""Bounds checks on a kernel's indices, and their hoisting out of loops."""
