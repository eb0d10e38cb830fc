import ctypes

import pytest

from minirt.native.builtin_native import as_builtin
from minirt.native.language.functions import CompilationUnit
from minirt.native.language.structs import Words

UNIT = CompilationUnit()


@UNIT.blocking
def add_into(total: Words, addend: Words, number: int) -> int:
    total[0] += addend[0] + number
    return total[0]


@UNIT.function
def halve(value: float) -> float:
    return value / 2


def test_a_builtin_takes_structs_bytes_and_ints():
    total = ctypes.c_int64(1)
    assert as_builtin(add_into)(total, bytes(ctypes.c_int64(20)), -(2**40)) == 21 - 2**40
    assert total.value == 21 - 2**40


def test_a_builtin_refuses_what_is_not_a_word():
    total = ctypes.c_int64(1)
    with pytest.raises(TypeError):
        as_builtin(add_into)(total, total, "3")
    assert total.value == 1
    with pytest.raises(TypeError, match="words"):
        as_builtin(halve)
