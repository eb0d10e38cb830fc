"""`python -m minirt SCRIPT` does what `python SCRIPT` does."""

import os
import re
import signal
import textwrap

import numpy as np
import pytest
from support import run_job, run_python


@pytest.fixture
def write(tmp_path):
    def write(source, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


def complaints(done):
    return re.sub(r"minirt: compiling .*\n", "", done.stderr)


def assert_as_python(*command, code=0, **options):
    ours, theirs = run_python("-m", "minirt", *command, **options), run_python(*command, **options)
    assert theirs.returncode == code, theirs.stderr
    assert (complaints(ours), ours.stdout, ours.returncode) == (theirs.stderr, theirs.stdout, code)


def test_the_script_is_main(write, tmp_path):
    write(
        '''
        """Its docstring."""
        import multiprocessing, pickle, sys, threading, __main__
        import numpy as np

        class Point: pass
        DATA = np.arange(6.0)

        def work(x):
            return x * DATA.sum()

        if __name__ == "__main__":
            print(sys.argv, sys.path, __file__, __doc__, __spec__, __package__, sorted(globals()))
            print(type(pickle.loads(pickle.dumps(Point()))), __main__.Point is Point)
            print(threading.active_count(), input(), flush=True)
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(work, [1, np.ones(2)]))
        ''',
        "folder/script.py",
    )
    assert_as_python("folder/script.py", "-h", "two words", cwd=tmp_path, input="typed\n")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("import sys; print(1); sys.exit(3)", 3),
        ("raise SystemExit('why')", 1),
        ("import numpy as np\ndef f(): return np.zeros(3)[7]\nf()", 1),
        ("try:\n import failing\nexcept KeyError as error:\n raise ValueError from error", 1),
        ("import numpy\nx = (", 1),
        ("import broken", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_it_ends_as_under_python(write, source, code):
    write("import numpy\n{}[1]", "failing.py"), write("import numpy\ndef", "broken.py")
    assert_as_python(write(source), code=code)


def test_a_missing_script(tmp_path):
    assert_as_python(tmp_path / "absent.py", code=2)


def test_only_the_script_and_its_neighbours_get_minirt(write, tmp_path):
    write("import numpy as np", "beside.py"), write("from .inner import *", "package/__init__.py")
    write("from numpy import zeros", "package/inner.py"), write("import numpy", "env/library.py")
    write("import numba, numpy", "compiled.py")
    script = write(
        """
        import os, sys, numpy.linalg, numpy.random as rand
        from numpy.lib.stride_tricks import as_strided
        sys.path.append(os.path.join(sys.path[0], "env"))
        import beside, compiled, library, package
        print(*(m.__name__ for m in (numpy, rand, beside.np, library.numpy, compiled.numpy)))
        print(package.zeros.__module__, as_strided.__module__)
        """
    )
    done = run_python("-m", "minirt", script)
    assert done.stdout.split() == [
        *["minirt.numpy", "minirt.numpy.random", "minirt.numpy", "numpy", "numpy"],
        *["minirt.numpy", "minirt.numpy.lib.stride_tricks"],
    ], done.stderr
    assert "minirt" not in run_python(script).stdout  # No rewritten code was cached.


def test_arrays_print_and_pass_as_numpys(write):
    script = write(
        """
        import json, numpy as np, scipy.linalg
        from numpy import ndarray

        class Tagged(np.ndarray):
            def __new__(cls, values):
                return np.asarray(values).view(cls)

        x = np.random.default_rng(0).normal(size=(3, 3))
        inverse = scipy.linalg.inv(x)
        print([x, x.sum()], np.where(x > 0), json.dumps(x.max()), np.finfo(np.float32).eps)
        large = np.ones((1000, 900)).T
        print(json.dumps([np.allclose(large * 2, 2), np.array_equal(large, large + 1)]))
        print([isinstance(y, (list, ndarray)) for y in (x, inverse, x[0, 0], 1)])
        print(repr(Tagged([1, 2]) + 1), np.array(["a", "b"])[np.arange(2)[::-1]])
        """
    )
    assert_as_python(script)


def test_libraries_get_numpys_arrays(write):
    write("import numba\n@numba.njit\ndef double(x): x *= 2", "compiled.py")
    script = write(
        """
        "Its docstring."
        from __future__ import annotations
        import hashlib, io, numpy as np, pandas as pd
        import scipy.sparse.linalg as solvers
        from scipy import sparse
        from sklearn.model_selection import ParameterGrid
        import compiled

        x, file = np.arange(3.0), io.BytesIO()
        print(solvers.splu(sparse.eye_array(3).tocsc()).solve(x), hashlib.md5(x).hexdigest())
        print(list(ParameterGrid({"alpha": np.logspace(0, 1, 2)})), file.write(x), __doc__)
        frame, limit = pd.DataFrame({"a": x}), 1
        print(frame[x > 0], frame.groupby(x > 0).sum(), frame.query("a > @limit"))
        compiled.double(x[1:])
        x.resize(4, refcheck=False)
        print(x, np.ndarray[tuple[int], np.dtype[np.float64]] is not None)
        limit(x)
        """
    )
    assert_as_python(script, code=1)


def test_a_scripts_classes_and_tests_of_type_meet_both_kinds_of_array(write):
    script = write(
        """
        import functools, numpy as np

        class Wrapper:
            def __array__(self, dtype=None, copy=None): return np.arange(3.0)
        class Duck:
            def __array_ufunc__(self, ufunc, *_): return ufunc is np.add
            def __array_function__(self, function, *_): return {np.sum: "sum"}[function]
        class Factor:
            def __rmul__(self, other): return other + 1
        class Tagged(np.ndarray): pass

        @functools.singledispatch
        def kind(x): return "other"
        @kind.register(np.ndarray)
        def _(x): return "array"

        SEQUENCES = (list, np.ndarray)
        x = np.arange(3.0)
        print(np.sum(Wrapper()), x + Wrapper(), x + Duck(), np.sum(Duck()), repr(x * Factor()))
        print(repr(x.view(Tagged).view(np.ndarray)), bytes(x), bytearray(x))
        for y in x, np.array(["a"]), 1:
            print(kind(y), isinstance(y, SEQUENCES), type(y) is np.ndarray, type(y) != np.ndarray)
            match y:
                case np.ndarray(ndim=n): print(n)
        """
    )
    assert_as_python(script)


def test_writes_reach_memory_that_others_own(write, tmp_path):
    script = write(
        """
        import array, sys, numpy as np

        raw, numbers = bytearray(8), array.array("d", [1, 2])
        np.ndarray((2,), np.int32, buffer=raw)[1] = 7
        np.asarray(numbers)[0] = 3
        mapped = np.memmap(sys.argv[1], float, "w+", shape=3)
        np.asarray(mapped)[1] = 5
        print(raw, numbers, mapped)
        """
    )
    assert_as_python(script, tmp_path / "mapped")


def test_libraries_take_operands_and_the_results_of_callbacks(write):
    script = write(
        """
        import numpy as np, pandas as pd
        from scipy import optimize, sparse

        x = np.arange(6.0).reshape(3, 2)
        frame, matrix = pd.DataFrame(x + 1), sparse.lil_array((3, 2))
        matrix[0] = x[1]
        print(frame * x, frame > 2 * x, frame - x[0], matrix.toarray())
        print(optimize.least_squares(lambda p: p - x[1], x[0], jac=lambda p: np.eye(2)).x.round(6))
        """
    )
    assert_as_python(script)


def test_results_lie_in_memory_as_numpys_do(write):
    script = write(
        """
        import copy, numpy as np

        def resized(x, *shape):
            y = x.copy("F")
            y.resize(*shape, refcheck=False)
            return y

        CALLS = [
            "copy.copy(x)", "copy.deepcopy(x)", "resized(x, 7, 9)", "resized(x, 2, x.size // 2)",
            "np.einsum('i...j,i...j->j...i', x.copy(), x.copy())",
            "np.einsum('i...,j...->ij...', x[:3], x[:4], optimize=True)",
            "x * 2", "-x[::-1]", "x + x[:1]", "x + x.copy()", "np.where(x > 3, x, 0)",
            "x.clip(1, 5)", "x[::2].ravel('K')",
            "x.astype('f4')", "np.array(x)", "np.array(x, order='C')", "np.copy(x)", "x.copy('K')",
            "x.copy('F')", "np.zeros_like(x)", "np.roll(x, 1, 0)", "np.diff(x)", "np.pad(x, 1)",
            "np.concatenate([x, x])", "np.sort(x)", "x.cumsum(0)", "x[:, [2, 0, 1]]", "x.round()",
            "x[None].sum(0)", "x.reshape(2, -1)", "x.copy().reshape(2, -1, order='F')",
            "np.ones(x.shape, order='F') + 1", "np.asfortranarray(x) * np.float64(2)",
        ]
        for shape in (4, 5, 6), (70, 80, 90):
            cube = np.random.default_rng(0).integers(0, 9, shape).astype(float)
            for x in cube[:, :, 0].T, cube.transpose(1, 2, 0), cube.reshape(-1, shape[2]).T:
                for call in CALLS:
                    f = eval(f"lambda x: {call}")
                    for _ in range(2):  # The second time, a shortcut records it.
                        y = f(x)
                    back = y.transpose(np.argsort(y.strides)[::-1].tolist())
                    back.ravel()[1], y.ravel()[2] = 11, 12
                    print(call, y.strides, y.ravel("K")[:5], y.sum())
            x = cube.T
            for step in range(40):  # It is compiled meanwhile.
                x = np.maximum(x * 0.5 + step, np.roll(x, 1, 1))
                x[1:] -= 1
            print(x.strides, x.base is None, x[1, 2, :3], x.max(axis=0)[2, :3])
        """
    )
    assert_as_python(script)


def test_warnings_of_large_arrays_are_raised_and_recorded(write):
    script = write(
        """
        import warnings, numpy as np

        x, zeros = np.ones(10**6), np.zeros(10**6)
        with np.errstate(all="ignore"):
            for _ in range(3):
                y = (x + 1) / zeros
        for action in "ignore", "always", "error", "ignore":
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("ignore")
                y = x + 1  # A tape has begun, and has gone on with a division before.
                warnings.simplefilter(action)
                try:
                    print((y / zeros)[0], np.sum(x * 1e308), np.log(-x)[0])
                except RuntimeWarning as error:
                    print("raised", error)
            print([str(each.message) for each in seen])
        """
    )
    assert_as_python(script)


def test_a_kernel_in_a_script_uses_numpy(write):
    script = write(
        """
        import minirt, numpy as np
        from numpy import sqrt

        @minirt.kernel
        def roots(x):
            y = np.empty_like(x)
            for i in range(len(x)):
                y[i] = sqrt(x[i]) + np.linalg.norm(x[:1])
            return y

        print(roots(np.array([1.0, 4, 9])))
        """
    )
    done = run_python("-m", "minirt", script)
    assert done.stdout == "[2. 3. 4.]\n", done.stderr


def test_a_long_compilation_shows_that_it_is_working(write, tmp_path):
    script = write(
        """
        import time, minirt, numpy as np
        from minirt.compile.lowering import compiler

        def slowly(*arguments, compile=compiler._cached):
            time.sleep(3)
            return compile(*arguments)

        compiler._cached = slowly
        print(minirt.jit(lambda x: x + 1)(np.zeros(2)))
        """
    )
    done = run_python("-m", "minirt", script)
    assert done.stdout == "[1. 1.]\n" and done.stderr.startswith("minirt: compiling"), done.stderr


def test_a_job_acts_as_one_process(write, tmp_path):
    script = write(
        """
        import multiprocessing, os, random, sys, tempfile, minirt, numpy as np

        x = np.arange(2_000_000.0)
        draws = [np.random.rand(), np.random.default_rng().random(), random.random()]
        with open(f"{sys.argv[1]}/draws{minirt.process_index()}", "w") as file:
            file.write(repr(draws))
        np.save(f"{sys.argv[1]}/x{minirt.process_index()}", x + 1)
        x[:3].tofile(f"{sys.argv[1]}/raw")
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(f"{folder}/text", x[:3])
            print(np.loadtxt(f"{folder}/text"), np.load(f"{sys.argv[1]}/x0.npy").sum())
        print(x, x.is_fully_addressable)
        print("once", file=sys.stderr)

        def work(n):
            return np.ones(n).sum()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(work, [10**6]) == [10**6]
        """
    )
    done = run_job(2, "-m", "minirt", script, tmp_path)
    x = np.arange(2_000_000.0)
    assert (complaints(done), done.stdout) == ("once\n", f"{x[:3]} {(x + 1).sum()}\n{x} False\n")
    assert (tmp_path / "draws0").read_text() == (tmp_path / "draws1").read_text()
    assert sorted(os.listdir(tmp_path)) == ["draws0", "draws1", "raw", "script.py", "x0.npy"]
    assert np.fromfile(tmp_path / "raw").tolist() == [0, 1, 2]


def test_a_job_fuses_a_loop_though_one_process_reads_and_keeps_values(write):
    source = """
        import os, numpy as np

        is_first = os.environ.get("PMI_RANK", "0") == "0"
        u, weights, kept = np.arange(120_000.0).reshape(400, 300) % 7, np.arange(300.0), []
        for step in range(30):
            mean = (u[2:] + u[:-2]) / 2
            u[1:-1] = mean + weights
            u[0] = step
            if is_first:
                kept.append(mean)
                np.asarray(weights).sum()
            del mean
            if step % 10 == 9:
                peaks, row = (u - 1).max(axis=0), u[5] * 2
                u -= 1
                if is_first:
                    print(peaks[:3], row[:3])
        print(u)
        """
    counting = """
        from minirt.tracing import replay
        names, trace = [], replay.trace_function
        def noting(name, *given, **named):
            names.append(name)
            return trace(name, *given, **named)
        replay.trace_function = noting
        """
    expected = run_python(write(source)).stdout
    done = run_job(2, "-m", "minirt", write(counting + source + "print(names[0])"))
    *printed, fused = done.stdout.splitlines() or [""]
    assert printed == expected.splitlines() != [], done.stderr
    assert "add divide assign" in fused


def test_a_job_whose_processes_put_off_different_work_says_so(write):
    source = """
        import os, numpy as np
        u = np.arange(160_000.0)
        if os.environ["PMI_RANK"] == "0":
            unused = u * 3
        print((u + 1).sum())
        """
    done = run_job(2, "-m", "minirt", write(source), MINIRT_INTERPRET="1")
    assert (done.stdout, bool(done.returncode)) == ("", True)
    assert "have done different work on large arrays" in done.stderr


def test_in_a_job_a_repeated_comparison_gives_pythons_bool(write):
    source = """
        import numpy as np
        few = np.arange(160_000.0)[::100] * 2
        few.sum()
        print([np.array_equal(few, few) for _ in range(3)])
        """
    done = run_job(2, "-m", "minirt", write(source), MINIRT_INTERPRET="1")
    assert done.stdout == "[True, True, True]\n", done.stderr


def test_in_a_job_programs_of_views_give_numpys_results(write):
    script = write(
        """
        import numpy as np
        from view_programs import check_program

        for seed in range(6):
            check_program(np, seed, (300, 420), np.array, count=12)
        print("passed")
        """
    )
    done = run_job(2, "-m", "minirt", script, MINIRT_INTERPRET="1")
    assert done.stdout == "passed\n", done.stderr


def test_in_a_job_a_library_writes_to_a_large_array(write):
    script = write(
        """
        import numpy as np
        from scipy import ndimage

        x, y = np.arange(90_000.0).reshape(300, 300), np.zeros((300, 300))
        print(ndimage.maximum_filter(x, 3, output=y) is y, y, x)
        """
    )
    done = run_job(2, "-m", "minirt", script)
    assert done.stdout == run_python(script).stdout != "", done.stderr


def test_in_a_job_a_large_array_has_no_address(write):
    done = run_job(2, "-m", "minirt", write("import numpy\nnumpy.zeros(90_000).ctypes"))
    assert done.returncode and "no one address" in done.stderr, done.stderr


@pytest.mark.parametrize("failing", ["True", "minirt.process_index()"])
def test_a_job_reports_an_error_once(write, failing):
    source = f"import minirt, numpy as np\nassert not {failing}\nprint(np.ones(10**7).sum())"
    done = run_job(2, "-m", "minirt", write(source))
    assert done.returncode and done.stderr.count("AssertionError") == 1, done.stderr
