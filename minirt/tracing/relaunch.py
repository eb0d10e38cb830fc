"""A small call on sharded arrays goes straight to the launch that the last one like it came to.

Choosing between NumPy, the tape and a launch takes several times as long as that launch does.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from minirt.arrays import host
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import SMALL
from minirt.sharding.current_mesh import current
from minirt.tracing.computation import Computation, ComputationCache, home_of
from minirt.tracing.eager import checked
from minirt.tracing.steps import is_strict
from minirt.tracing.trace import active

Find = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Computation | None, Sequence[int]]]
"""The computation that a call has launched, and the places of its operands among the arguments."""

_launches = ComputationCache(4096)


def relaunching(function: Callable[..., Any], find: Find, has_statics: bool) -> Callable[..., Any]:
    """`function`, but quicker. Without `has_statics`, the value of an int does not matter."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        mesh = current.mesh  # Hashing it would take a call. An entry keeps its address in use.
        key: tuple[object, ...] = function, mesh and id(mesh), auto.mesh
        given = args
        if kwargs:
            key, given = (*key, *kwargs), (*args, *kwargs.values())
        for x in given:
            kind = type(x)
            if kind is Array:
                base = x._base
                if not (base and base.lengths) or base.tape or x._data is not x._root:
                    return function(*args, **kwargs)
                key += base.array_type, base.lengths
            elif kind is float or (kind is int and not has_statics and x.bit_length() < 64):
                key += (kind,)
            elif kind is int or kind is bool or x is None:
                key += kind, x
            else:
                return function(*args, **kwargs)
        found: Any = _launches.get(key)
        if found is False or active.trace is not None or is_strict():
            return function(*args, **kwargs)
        if found:
            return checked(found[0].launch(found[1](given)))
        result = function(*args, **kwargs)
        if arrays := host.arrays_in(given):
            is_small = all(map(_is_small, host.arrays_in([result, arrays])))
            is_launched = is_small and host.mesh_for_numpy(arrays) is None
            computation, places = find(args, kwargs) if is_launched else (None, ())
            found = computation is not None and (computation, operator.itemgetter(*places, 0), mesh)
            _launches.share_of(home_of(arrays)).lookup(key, lambda: found)
        return result

    return call


def _is_small(x: Array) -> bool:
    return x._data is x._root and x.known_lengths is not None and x.size <= SMALL
