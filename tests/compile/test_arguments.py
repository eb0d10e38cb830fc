"""Arguments bind as in Python, which is the reference here."""

import functools

import numba
import numpy as np
import pytest
from numba.experimental import jitclass
from numba.extending import overload, register_jitable

import minirt as mrt


def _mixed(v, scale=2.0, *, shift=1.0):
    return v * scale + shift


def _every_kind(a, /, b=3.0, *rest, c, d=5.0, **more):
    return a + 10 * b + 100 * len(rest) + 1000 * c + 10_000 * d + 100_000 * len(more)


_jitted = numba.njit(_mixed)
_inlined = numba.njit(inline="always")(_mixed)


@register_jitable
def _jitable(v, scale=2.0, *, shift=1.0):
    return v * scale + shift


def _overloaded(v, scale=2.0, *, shift=1.0):
    return v * scale + shift


@overload(_overloaded)
def _(v, scale=2.0, *, shift=1.0):
    return lambda v, scale=2.0, *, shift=1.0: v * scale + shift


@jitclass([("v", numba.float64)])
class _Holder:
    def __init__(self, v):
        self.v = v

    def mixed(self, scale=2.0, *, shift=1.0):
        return self.v * scale + shift


def _through(f, x):
    return f(x, 10.0), f(x, shift=5.0), f(x), f(shift=4.0, scale=3.0, v=x)


def _helpers(x):
    return (
        _through(_mixed, x),
        _through(_jitted, x),
        _through(_jitable, x),
        _through(_overloaded, x),
        (_inlined(x, 10.0), _inlined(x, shift=5.0)),
        (_Holder(x).mixed(10.0), _Holder(x).mixed(shift=5.0)),
        (_every_kind(x, c=2.0), _every_kind(x, 1.0, 7, 8.0, d=3.0, c=2.0, e=1, a=2.0)),
    )


def test_helpers():
    def scalars(f):
        return f(3.0, 10.0), f(3.0, shift=5.0), f(3.0), f(shift=4.0, scale=3.0, v=3.0)

    every_kind = _every_kind(3.0, c=2.0), _every_kind(3.0, 1.0, 7, 8.0, d=3.0, c=2.0, e=1, a=2.0)
    expected = (*[scalars(_mixed)] * 4, (31, 11), (31, 11), every_kind)
    assert mrt.tree_map(float, mrt.kernel(_helpers)(3.0)) == expected


def _inner_functions(x):
    early = x

    def f(v, scale=2.0, shift=early):
        return v * scale + shift

    def g(a, /, b=3.0, *rest, c, d=x, e=None, **more):
        def nested(*, k=2.0):
            return k * (1 if e is None else 2)

        return a + 10 * b + 100 * len(rest) + 1000 * c + 10_000 * d + nested() * len(more)

    early = x + 1
    return (
        (f(x), f(x, 10.0), f(x, shift=5.0), f(shift=4.0, scale=3.0, v=x)),
        (g(x, c=2.0), g(x, 1.0, 7, 8.0, d=early, c=2.0, z=1)),
        _through(lambda v, scale=2.0, *, shift=1.0: v * scale - shift, x),
    )


def test_inner_functions():
    assert mrt.tree_map(float, mrt.kernel(_inner_functions)(3.0)) == _inner_functions(3.0)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: _mixed(x, 1.0, 2.0), "too many positional"),
        (lambda x: _mixed(x, shfit=2.0), "unexpected keyword argument 'shfit'"),
        (lambda x: (lambda v: v)(x, v=2.0), "multiple values"),
        (lambda x: (lambda v, w: v)(x), "missing a required argument: 'w'"),
    ],
)
def test_a_call_that_python_refuses_is_refused(kernel, text):
    with pytest.raises(mrt.CompileError, match=text):
        mrt.kernel(kernel)(1.0)


@pytest.mark.parametrize("interpret", [False, True])
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"fastmaht": True}, "no option 'fastmaht'. Did you mean 'fastmath'"),
        ({"donate_argnum": 0}, "Did you mean 'donate_argnums'"),
        ({"semantics": "numpi"}, "Did you mean 'numpy'"),
        ({"error_model": "c"}, "error_model is 'c'"),
        ({"fastmath": {"quick"}}, "refuses the option fastmath"),
        ({"forceobj": True}, "forceobj cannot be used"),
    ],
)
def test_an_option_without_effect_is_refused_by_name(client, options, text, interpret):
    options = options | {"interpret": interpret}
    for make in (
        lambda: mrt.shard_map(_mixed, out_specs=mrt.P(), **options),
        lambda: mrt.pmap(_mixed, **options),
        lambda: mrt.kernel(_mixed, **options)(1.0),
        lambda: client.compile(_mixed, [mrt.ShapeSpec((), float)], **options),
    ):
        with pytest.raises(mrt.CompileError, match=text):
            make()


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("interpret", [False, True])
def test_the_error_model_holds_in_both_modes(interpret):
    divide = mrt.kernel(lambda x, y: x / y, error_model="numpy", interpret=interpret)
    assert float(divide(1.0, 0.0)) == np.inf


def test_constants_that_are_equal_but_not_alike():
    def plus(x, zero=0.0, pair=(1, 2)):
        return np.copysign(x, zero), pair[0]

    def minus(x, zero=-0.0, pair=(1.0, 2.0)):
        return np.copysign(x, zero), pair[0]

    results = mrt.kernel(lambda x: plus(x) + minus(x))(3.0)
    assert [repr(each.item()) for each in results] == ["3.0", "1", "-3.0", "1.0"]


def test_static_arguments_that_are_equal_but_not_alike():
    kernel = mrt.kernel(lambda x, pair: np.copysign(x, pair[0]), static_argnums=1)
    assert [float(kernel(3.0, (zero, 1))) for zero in (0.0, -0.0)] == [3.0, -3.0]


def test_a_decorated_function_has_the_wrappers_parameters():
    @functools.wraps(_mixed)
    def swapped(scale, v=7.0):
        return _mixed(v, scale, shift=scale)

    assert float(mrt.kernel(swapped)(3.0)) == swapped(3.0)
    assert float(mrt.kernel(lambda x: swapped(x, 5.0))(3.0)) == swapped(3.0, 5.0)


def test_constants_among_the_results():
    results = mrt.kernel(lambda x: (x, True, False, 7))(3.0)
    assert [repr(each.item()) for each in results] == ["3.0", "True", "False", "7"]


@pytest.mark.parametrize("keyword", ["scale", "shift"])
def test_an_error_about_a_keyword_argument_names_it(keyword):
    mesh = mrt.make_mesh(2, "x")
    run = mrt.shard_map(_mixed, mesh=mesh, in_specs=mrt.P("x"), out_specs=mrt.P("x"))
    with pytest.raises(ValueError, match=f"^{keyword} has 0 dim"):
        run(np.ones(2), **{keyword: 1.0})
