import itertools

import numpy as np
import pytest
from xla_vectors import each_case

from minirt.devices.options import validate_options
from minirt.errors import ArgumentTypeError, Error, InvalidArgumentError, StatusCode

# For each type, a plain value and NumPy's spelling of it.
VALUES = {
    "string": ("fast", np.str_("fast")),
    "int64": (1, np.uint8(1)),
    "int64_list": ((1, 2), np.array([1, 2])),
    "float": (1.0, np.float32(1)),
    "bool": (True, np.True_),
}


@each_case("create_options")
def test_matches_xla(case):
    expected = case["expected_types"]
    if case["valid"]:
        assert validate_options(case["options"], expected) == case["options"]
        return
    with pytest.raises(Error, match=next(iter(case["options"]))) as info:
        validate_options(case["options"], expected)
    assert info.value.code == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("kind", VALUES)
def test_values_come_back_as_plain_python(kind):
    plain = VALUES[kind][0]
    for value in VALUES[kind]:
        checked = validate_options({"a": value}, {"a": kind, "missing": kind})
        assert checked == {"a": plain}
        assert type(checked["a"]) is type(plain)


def test_nothing_is_coerced():
    for given, expected in itertools.permutations(VALUES, 2):
        for value in [*VALUES[given], None]:
            with pytest.raises(ArgumentTypeError, match=f"'a' has type {expected},"):
                validate_options({"a": value}, {"a": expected})


def test_the_last_value_of_a_name_wins():
    assert validate_options([("a", "one"), ("a", 2)], {"a": "int64"}) == {"a": 2}


def test_mistakes_are_explained():
    expected = {"num_devices": "int64", "ids": "int64_list"}
    with pytest.raises(InvalidArgumentError, match="Did you mean 'num_devices'"):
        validate_options({"num_device": 2}, expected)
    with pytest.raises(InvalidArgumentError, match=r"2\*\*63"):
        validate_options({"num_devices": 2**63}, expected)
    with pytest.raises(ArgumentTypeError, match=r"options\['ids'\]\[1\] must be an integer"):
        validate_options({"ids": [0, True]}, expected)
    with pytest.raises(ArgumentTypeError, match="str name"):
        validate_options({1: 2}, expected)
    with pytest.raises(ArgumentTypeError, match="or a mapping"):
        validate_options(None, expected)
