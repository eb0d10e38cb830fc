import subprocess
import sys

import numpy as np
import pytest

from minirt.core import numpy_internals


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("_ABI_VERSION", 0x03000000, "binary interface"),
        ("_CALL_INFO", b"another", "describes a ufunc's loop"),
        ("_C_API", "numpy._core._multiarray_umath._MOVED", "_MOVED"),
        ("_LOOP_SIGNATURES", {numpy_internals.FFT_LOOPS: {"fft": "(n)->(n)"}}, "signature"),
    ],
)
def test_another_numpy_is_refused_clearly(monkeypatch, name, value, cause):
    monkeypatch.setattr(numpy_internals, name, value)
    with pytest.raises(ImportError, match=f"NumPy {np.__version__}: .*{cause}.*Install"):
        numpy_internals.check()


WITHOUT_ROOM = """
import resource, numpy as np, minirt as mrt, minirt.numpy as mnp
mrt.set_default_client(mrt.Client(2))
mrt.set_mesh(mrt.make_mesh((2,), ("x",)))
def put(x):  # sharded, so that the devices do the work, and not NumPy itself
    return mnp.asarray(x[None], device=mrt.P("x"))
for function, small, large, room in (
    (lambda a: mnp.linalg.slogdet(a)[1], np.eye(2), np.eye(4000), 40),
    (lambda z: mnp.fft.fft(z), np.ones(3, complex), np.ones(3_000_017, complex), 100),
):
    large, wanted = put(large).block_until_ready(), np.asarray(function(put(small)))
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + room * 2**20, -1))
    try:
        np.asarray(function(large))
    except mrt.ResourceExhaustedError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert (np.asarray(function(put(small))) == wanted).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_borrowed_loop_without_its_workspace_raises():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_ROOM], text=True)
    assert printed.count("could not allocate its workspace") == 2
