"""The keys and entries of compiled kernels on disk."""
