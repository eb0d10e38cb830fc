"""What a kernel may contain, and what is said when it may not."""

import io
import sys

import numba
import numpy as np
import pytest
import threadpoolctl
from collective_models import assert_same, on_line
from numba import njit, prange
from support import run_script, wait_until

import minirt as mrt
from minirt import P
from minirt.compile.kernels import progress

X = np.arange(8.0)


@pytest.mark.parametrize(
    "statement",
    [
        "x[0] = 1",
        "x += 1",
        "x.flat[0] = 1",
        "np.ascontiguousarray(x)[0] = 1",
        "np.asfortranarray(x)[0] = 1",
        "x.sort()",
        "np.add(x, 1, x)",
        "np.fill_diagonal(x.reshape(2, 2), 1)",
        "np.dot(np.eye(4), x, x)",
        "np.nan_to_num(x, copy=False)",
        "for item in np.nditer(x): item[()] = 1",
        "mrt.psum(x, 'x', out=x)",
    ],
)
def test_a_write_to_a_block_is_refused_also_in_a_helper(statement):
    scope = {"np": np, "mrt": mrt}
    exec(f"def write(x):\n    {statement}\ndef kernel(x):\n    write(x)", scope)
    with pytest.raises(mrt.CompileError, match=r"x\.copy\(\).*donate_argnums") as caught:
        on_line(scope["kernel"], 2)(X)
    assert "line 2" in str(caught.value)


def _concatenate(x):
    return x + "text"


def test_a_typing_error_starts_with_the_cause_and_the_users_lines():
    with pytest.raises(mrt.CompileError) as caught:
        on_line(lambda x: _concatenate(x), 2)(X)
    lines = str(caught.value).splitlines()
    assert "cannot be compiled: numba has no add(" in lines[0]
    assert lines[1] == f'  File "{__file__}", line {_concatenate.__code__.co_firstlineno + 1}'
    assert lines[2] == '    return x + "text"'
    assert len(lines) == 6
    assert caught.value.__cause__ is None
    assert "donate" not in str(caught.value)


def _in_object_mode(x):
    with numba.objmode():
        print(x)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: np.pad(x, 1, "median"), "has the modes"),
        (lambda x: undefined(x), r"(?s)'undefined' is not defined.*lambda x: undefined"),  # noqa: F821
        (lambda x: list(range(len(x))), "can return numbers"),
        (_in_object_mode, "objmode cannot be used"),
        (lambda x: x.at[0].set(1), "assigns to a copy"),
        (lambda x: mrt.fori_loop(0, 3, lambda _, y: y + 1, x), "Python's own for"),
        (lambda x: sum(item for item in x), "generator expression as a list"),
    ],
)
def test_other_refusals_name_their_cure(kernel, text):
    with pytest.raises(mrt.CompileError, match=text):
        on_line(kernel, 2)(X)


def test_minirts_numpy_is_numpy_in_a_kernel():
    mnp, sqrt = mrt.numpy, mrt.numpy.sqrt
    kernel = mrt.kernel(
        lambda x: mnp.ones_like(x) + sqrt(x) / mnp.linalg.norm(x) + mrt.numpy.abs(x)
    )
    x = np.array([9.0, 0.0])
    np.testing.assert_allclose(kernel(x), 1 + np.sqrt(x) / 9 + x)


def _factorial(n):
    return 1 if n < 2 else n * _factorial(n - 1)


def _is_even(n):
    return True if n == 0 else _is_odd(n - 1) and n > -1


def _is_odd(n):
    return False if n == 0 else _is_even(n - 1) or n < -1


def test_a_recursion_that_is_too_deep_raises():
    is_even = mrt.kernel(lambda n: _is_even(n))
    with pytest.raises(RecursionError):
        bool(is_even(10**9))
    assert bool(is_even(1000))


def test_plain_helpers_recursion_and_captured_lists():
    weights = [1.0, 2.0, 3.0]
    assert_same(on_line(lambda x: x * weights[1] + _factorial(4), 2)(X), 2 * X + 24)


@pytest.mark.parametrize("layer", ["workqueue", "default"])
def test_a_parallel_helper_runs_on_any_threading_layer(layer, monkeypatch):
    monkeypatch.setenv("NUMBA_THREADING_LAYER", layer)
    done = run_script("""
        import numpy as np, minirt as mrt
        from numba import njit, prange

        @njit(parallel=True)
        def total(x):
            found = 0.0
            for index in prange(len(x)):
                found += x[index]
            return found

        mrt.set_default_client(mrt.Client(4))
        print(mrt.pmap(lambda x: mrt.psum(total(x)))(np.ones((4, 100_000)))[0])
    """)
    assert (done.stdout, done.stderr) == ("400000.0\n", "")


def test_an_exception_in_prange_is_not_lost():
    @njit(parallel=True)
    def check(x):
        for index in prange(len(x)):
            if x[index] == 7:
                raise KeyError(index)
        return x

    with pytest.raises(KeyError, match="3"):
        np.asarray(on_line(lambda x: check(x), 2)(X))


def _blas_threads():
    return {
        each["num_threads"]
        for each in threadpoolctl.threadpool_info()
        if each["user_api"] == "blas"
    }


def test_blas_has_one_thread_while_kernels_use_it_and_the_hosts_setting_after(client):
    def kernel(x):
        mrt.outfeed(x @ x)
        return mrt.psum(mrt.infeed(np.empty(1))[0], "x")

    launch, devices = on_line(kernel, 24, out_specs=P()), client.devices()
    for device in devices:
        device.transfer_to_infeed(np.ones(1))
    assert float(launch(X)) == 24  # loads the library
    with threadpoolctl.threadpool_limits(30, "blas"):
        chosen, result = _blas_threads(), launch(X)
        wait_until(lambda: max(_blas_threads()) < min(chosen))
        for device in devices:
            device.transfer_to_infeed(np.ones(1))
        result.block_until_ready()
        assert _blas_threads() == chosen
    for device in devices * 2:
        device.transfer_from_outfeed(30)


def test_scalar_and_out_collectives_allocate_nothing():
    def kernel(x, calls):
        out, gathered = np.empty_like(x), np.empty((2, len(x)))
        for _ in range(calls):
            mrt.psum(x[0], "x")
            mrt.psum(x, "x", out=out)
            mrt.all_gather(x, "x", out=gathered)
            mrt.ppermute(x, "x", [(0, 1)], out=out)

    peaks = []
    for calls in (0, 10):
        with mrt.Client(2) as client:
            mesh = mrt.make_mesh(2, "x", devices=client.devices())
            mrt.shard_map(kernel, mesh=mesh, in_specs=(P("x"), P()), out_specs=P())(X, calls)
            client.synchronize()
            peaks.append(client.devices()[0].memory_stats()["peak_bytes_in_use"])
    assert peaks[0] == peaks[1] > X.nbytes


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compilation_is_shown_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    with progress.shown_if_slow("Compiling kernel f"):
        wait_until(lambda: stream.getvalue() or not is_terminal)
    assert ("Compiling kernel f (" in stream.getvalue()) == is_terminal
    assert stream.getvalue().endswith("\r\x1b[K") == is_terminal
