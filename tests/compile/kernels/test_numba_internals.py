"""Why each patch of numba is there. When one of these fails, delete the patch that it names."""

import numba
import numpy as np
import pytest
from numba import njit, types
from numba.core import inline_closurecall, ir_utils
from numba.core.errors import UnsupportedBytecodeError
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

import minirt as mrt
from minirt.compile.kernels import numba_internals

LEAST = -(2**63)


def _keyword_only_default(x):
    def inner(*, k=2):
        return k * x

    return inner()


def _keyword_of_inner_function(x):
    def inner(a=1, b=2):
        return 10 * a + b

    return inner(b=x)


def _joined_dicts(x):
    first = {"a": x}
    return len({**first, "b": x, **first})


@njit
def _identity(a):
    return a


def _unpacked_keywords(x):
    keywords = {"a": x}
    return _identity(**keywords)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        pytest.param(_keyword_only_default, NotImplementedError, id="op_MAKE_FUNCTION"),
        pytest.param(_joined_dicts, UnsupportedBytecodeError, id="op_DICT_UPDATE"),
        pytest.param(_unpacked_keywords, UnsupportedBytecodeError, id="op_DICT_MERGE"),
    ],
)
def test_numba_still_refuses(function, error):
    assert int(mrt.kernel(function)(5)) == function(5)
    with pytest.raises(error):
        njit(function)(5)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        pytest.param(_keyword_of_inner_function, (5,), id="inliner"),
        pytest.param(lambda a, b: np.fmod(a, b), (-7, 3), id="signed_loops"),
        pytest.param(lambda a, b: a // b, (np.int64(LEAST), np.int64(-1)), id="signed_divmod"),
    ],
)
def test_numba_still_differs_from_python(function, arguments):
    with np.errstate(over="ignore"):
        expected = function(*arguments)
    assert int(mrt.kernel(function, semantics="numba")(*arguments)) == expected
    assert njit(function)(*arguments) != expected


def test_numba_still_only_widens_a_variable():
    """`inferer`"""

    def total(x):
        found = 0.0
        for each in x:
            found += each
        return np.array([found])

    x = np.ones(2, np.float32)
    assert (mrt.kernel(total)(x).dtype, njit(total)(x).dtype) == (total(x).dtype, np.float64)


def test_numba_still_keeps_a_wide_tuple_in_registers():
    """`extract_value` and `cast`"""
    wide = types.UniTuple(types.float64[::1], 1000)
    assert len(cpu_target.target_context.get_value_type(wide)) == 1000


def test_numba_still_confuses_equal_defaults():
    """`get_hashable_key`"""
    assert types.Omitted(0.0) == types.Omitted(-0.0)


def test_numba_still_freezes_overloads_and_intrinsics():
    """`overload_replaced` and `intrinsic_forgotten`"""
    value = 1

    def overloaded():
        raise NotImplementedError

    overload(overloaded)(lambda: lambda: value)

    @intrinsic
    def emitted(_):
        constant = value
        return types.int64(), lambda context, *_: context.get_constant(types.int64, constant)

    assert njit(lambda: (overloaded(), emitted()))() == (1, 1)
    value = 2
    assert njit(lambda: (overloaded(), emitted()))() == (1, 1)
    assert mrt.device_get(mrt.kernel(lambda: (overloaded(), emitted()))()) == (2, 2)


def test_numba_still_drops_what_a_ufunc_raises():
    """`_call_ufunc_body`"""

    @numba.vectorize
    def refuse(x):
        if x:
            raise KeyError("refused")
        return x

    with pytest.raises(KeyError, match="refused"):
        np.asarray(mrt.kernel(lambda x: refuse(x))(np.ones(1)))
    assert njit(lambda x: refuse(x))(np.ones(1)).shape == (1,)


def test_patches_are_gone_after_a_compilation():
    before = inline_closurecall.InlineClosureCallPass
    with pytest.raises(mrt.CompileError):
        mrt.kernel(lambda x: x.missing)(1)
    assert inline_closurecall.InlineClosureCallPass is before
    assert before.__module__.startswith("numba.")


def test_another_numba_is_refused_with_the_cure(monkeypatch):
    monkeypatch.delattr(ir_utils, "_the_max_label")
    with pytest.raises(ImportError, match=r"no numba.core.ir_utils._the_max_label.*pip install"):
        numba_internals.check_numba(numba_internals._NEEDED)
    monkeypatch.setattr(numba, "__version__", "0.69.0")
    with pytest.raises(ImportError, match=r"numba 0\.69\.0 is installed.*pip install"):
        numba_internals.check_numba(numba_internals._NEEDED)
