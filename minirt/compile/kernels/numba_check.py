"""Refuse a numba whose private parts minirt does not know, before any of them is used."""

import pkgutil
from collections.abc import Mapping

import numba

_SERIES = "0.68"


def check_numba(needed: Mapping[str, str]) -> None:
    """`needed` has paths inside numba, each with the names that it must have."""
    needs = f"minirt needs numba {_SERIES}, whose private parts it uses"
    cure = f"Run: pip install 'numba=={_SERIES}.*'"
    if not numba.__version__.startswith(f"{_SERIES}."):
        raise ImportError(f"{needs}, but numba {numba.__version__} is installed. {cure}")
    for path in (f"{owner}.{name}" for owner, names in needed.items() for name in names.split()):
        try:
            pkgutil.resolve_name(f"numba.{path}")
        except (AttributeError, ImportError):
            raise ImportError(f"{needs}, but this one has no numba.{path}. {cure}") from None


check_numba({})
