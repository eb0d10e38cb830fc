"""Under `ulimit -s unlimited`, glibc gives a thread less stack than OpenBLAS's LU needs."""

import resource
import subprocess
import sys

import pytest

SOURCE = """
import ctypes
import numpy as np, minirt as mrt

libc, word = ctypes.CDLL(None), ctypes.c_int64
own_thread = ctypes.CFUNCTYPE(word)(("pthread_self", libc))
read_attributes, read_size = (
    ctypes.CFUNCTYPE(ctypes.c_int, word, word)((name, libc))
    for name in ("pthread_getattr_np", "pthread_attr_getstacksize")
)

def stack_bytes():
    attributes, size = np.zeros(32, np.int64), np.zeros(1, np.int64)
    read_attributes(own_thread(), attributes.ctypes.data)
    read_size(attributes.ctypes.data, size.ctypes.data)
    return size, attributes

mrt.set_default_client(mrt.Client(1))
print(mrt.kernel(stack_bytes)()[0].item())
"""


def test_a_device_has_a_full_stack_where_there_is_no_limit():
    unlimited = resource.RLIM_INFINITY
    if sys.platform != "linux" or resource.getrlimit(resource.RLIMIT_STACK)[1] != unlimited:
        pytest.skip("the limit cannot be lifted here")
    command = ["sh", "-c", 'ulimit -s unlimited && exec "$@"', "sh", sys.executable, "-c", SOURCE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 8 * 2**20
