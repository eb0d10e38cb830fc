"""From numba's exception records to Python's exceptions."""
