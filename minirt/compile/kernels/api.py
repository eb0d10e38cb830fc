"""The functions that exist only in kernels. Importing this checks numba, and teaches it them."""

# ruff: noqa: F401, F403

from minirt.collectives.api import *
from minirt.collectives.host_api import *
from minirt.compile.kernels import numba_check, numba_internals
from minirt.compile.kernels.runtime_calls import collectives, host_io, timing
from minirt.devices.execution.timing import clock, mark, sleep
