"""numba's other decorators in kernels: no stale code, in this process or from the disk cache."""

import gc
import os
import textwrap
import weakref

import numba
import numpy as np
import pytest
from numba.experimental import jitclass
from numba.extending import overload, overload_method
from support import COUNT_COMPILATIONS, resident_bytes, run_python, wait_until

import minirt as mrt

LIBRARY = """
import collections, sys, numba, numpy as np
from numba import types
from numba.experimental import jitclass
from numba.extending import intrinsic, overload, overload_method, register_jitable

K = 1.0

@numba.njit
def jitted(x): return x + K

@jitclass([("a", numba.float64)])
class Inner:
    def __init__(self, a): self.a = a
    def __add__(self, other): return jitted(self.a + other)

@jitclass([("inner", Inner.class_type.instance_type)])
class Outer:
    def __init__(self, a): self.inner = Inner(a)
    @property
    def value(self): return self.inner + 0.0

@numba.vectorize
def vectorized(x): return jitted(x)

@numba.guvectorize(["(f8[:], f8[:])"], "(n)->(n)")
def generalized(x, out): out[0] = x[0] + K

@numba.stencil
def stencil(x): return x[0] + K

@intrinsic
def emitted(context, x):
    k = K
    return x(x), lambda context, builder, signature, args: builder.fadd(args[0], args[0].type(k))

def overloaded(x): ...
@overload(overloaded, inline="always")
def _(x):
    if isinstance(x, types.Float):
        return lambda x: jitted(x)

@overload_method(types.Float, "bumped")
def _(x): return lambda x: x + K

@register_jitable
def jitable(x): return x + K

STEPS = collections.namedtuple("Steps", "all")((jitted,))
def through(module, x): return module.jitted(x)
"""

MAIN = (
    COUNT_COMPILATIONS
    + """
import sys, numpy as np, minirt as mrt, lib

def kernel(x):
    out = np.zeros(1)
    lib.generalized(np.full(1, x), out)
    return (
        lib.Outer(x).value, lib.vectorized(x), out[0], lib.stencil(np.full(1, x))[0],
        lib.emitted(x), lib.overloaded(x), x.bumped(), lib.jitable(x), lib.STEPS.all[0](x),
        lib.through(lib, x),
    )

for value in sys.argv[1:]:
    lib.K = float(value)
    emitted.clear()
    print(*{float(each) for each in mrt.kernel(kernel)(0.0)}, "compiled" if emitted else "cached")
"""
)


def _run(folder, *arguments):
    done = run_python("-B", "main.py", *arguments, cwd=folder, env=os.environ)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_every_decorator_sees_a_changed_global_and_is_cached(tmp_path):
    (tmp_path / "lib.py").write_text(LIBRARY)
    (tmp_path / "main.py").write_text(MAIN)
    first, second = np.random.default_rng().integers(1, 10**9, 2) * 1.0  # new to a kept cache
    assert _run(tmp_path, first, second) == [f"{first} compiled", f"{second} compiled"]
    assert _run(tmp_path, second, first) == [f"{second} cached", f"{first} cached"]


READS = {
    "method": "PARAMS.scale()",
    "property": "Mode.A.weight",
    "attribute": "f.k",
    "class attribute": "Problem.k",
    "file": "float(np.loadtxt(PATH))",
    "file in a helper": "read()",
    "environment": "float(os.environ['MINIRT_TEST_K'])",
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_whatever_an_overload_reads_is_noticed(read, tmp_path, monkeypatch):
    path = tmp_path / "k.txt"
    for k in (1, 2):
        path.write_text(str(k))
        monkeypatch.setenv("MINIRT_TEST_K", str(k))
        scope = {"PATH": str(path), "overload": overload, "np": np, "os": os, "__name__": "lib"}
        source = f"""
            import enum, typing
            class Params(typing.NamedTuple):
                a: float
                def scale(self): return self.a * {k}
            class Mode(enum.Enum):
                A = 0
                @property
                def weight(self): return {k}
            class Problem(Exception): k = {k}
            PARAMS = Params(1.0)
            def f(x): ...
            f.k = {k} if {read == "f.k"} else 0
            @overload(f)
            def _(x):
                k = {read}
                return lambda x: x + k
            def kernel(x): return f(x)
        """
        exec(textwrap.dedent(source), scope)
        scope["read"] = lambda: float(np.fromfile(str(path), sep=" ")[0])
        assert float(mrt.kernel(scope["kernel"])(0.0)) == k


def test_a_redefined_overload_takes_over_and_another_type_adds_to_it():
    def f(x): ...

    for k in (1, 2):

        @overload(f)
        def _(x, k=k):
            if isinstance(x, numba.types.Float):
                return lambda x, k=k: x + k

        @overload_method(numba.types.Float, "redefined")
        def _(x):
            by = 10 * k  # noqa: B023
            return lambda x: x + by

        assert float(mrt.kernel(lambda x: f(x) + x.redefined())(0.0)) == 11 * k

    @overload(f)
    def _(x):
        if isinstance(x, numba.types.Integer):
            return lambda x: -1

    assert float(mrt.kernel(lambda x: f(x) + f(1))(0.0)) == 1


def test_a_linked_jitclass_and_an_overload_that_knows_its_class():
    link = numba.deferred_type()

    @jitclass([("value", numba.float64), ("next", numba.optional(link))])
    class Node:
        def __init__(self, value, following):
            self.value, self.next = value, following

    link.define(Node.class_type.instance_type)

    def head(node): ...

    @overload(head)
    def _(node):
        if node is Node.class_type.instance_type:
            return lambda node: node.value

    assert float(mrt.kernel(lambda x: Node(1.0, Node(x, None)).next.value)(5.0)) == 5
    assert float(mrt.kernel(lambda x: head(Node(x, None)))(5.0)) == 5


@pytest.mark.filterwarnings("ignore::numba.NumbaExperimentalFeatureWarning")
def test_a_helper_that_is_chosen_at_run_time():
    steps = numba.njit("f8(f8)")(lambda x: x + 1.0), numba.njit(lambda x: x * 3.0)
    steps[1](0.0)
    choose = mrt.kernel(lambda index, x: steps[index](x))
    assert [float(choose(index, 2.0)) for index in (0, 1)] == [3, 6]


def _capturing(table):
    nested = (table,)

    def helper(at):
        return nested[0][at]

    return lambda at: table[at] + helper(at)


@pytest.mark.parametrize("table", [np.zeros(200_000), np.zeros(20)[::2]], ids=["large", "strided"])
def test_a_captured_array_is_frozen(table):
    kernel = mrt.kernel(_capturing(table))
    assert float(kernel(5)) == 0
    table[5] = 1
    assert float(kernel(5)) == 0
    assert float(mrt.kernel(_capturing(table))(5)) == 2


def test_a_large_captured_array_and_its_copy_are_freed(client):
    table = np.ones(2**23)
    original, kernel = weakref.ref(table), mrt.kernel(_capturing(table))
    assert float(kernel(5)) == 2
    before = resident_bytes()
    del table, kernel
    client.synchronize()
    wait_until(lambda: gc.collect() >= 0 and resident_bytes() < before - 1.5 * 2**26, timeout=10)
    assert original() is None
