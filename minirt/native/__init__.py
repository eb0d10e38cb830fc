"""The runtime's own language, its machine code, and threads and fibers."""

from minirt.native.numba_check import check_numba

check_numba()
