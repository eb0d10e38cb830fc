"""The runtime's own language, its machine code, and threads and fibers."""
