"""Loads values observed in XLA. The file lies beside the repository, and may be absent."""

import functools
import json
from pathlib import Path

import pytest

RELATIVE_PATH = "../shared/xla-vectors.json"
PATH = (Path(__file__).resolve().parents[1] / RELATIVE_PATH).resolve()


@functools.cache
def _sections():
    return json.loads(PATH.read_text(encoding="utf-8"))


def each_case(section, **required):
    """Runs a test with each `case` of `section` whose fields have the `required` values."""
    if not PATH.exists():
        skip = pytest.mark.skip(reason=f"XLA's expected values are not at {RELATIVE_PATH}")
        return pytest.mark.parametrize("case", [pytest.param(None, marks=skip, id=section)])
    cases = [
        pytest.param(case, id=f"{section}-{index}")
        for index, case in enumerate(_sections()[section])
        if required.items() <= case.items()
    ]
    assert cases, f"no case of {section!r} has {required}"
    return pytest.mark.parametrize("case", cases)
