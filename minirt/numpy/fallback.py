"""What is not built for the devices runs in NumPy, on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays import host
from minirt.arrays.array import Array
from minirt.errors import UnimplementedError
from minirt.tracing.steps import everywhere
from minirt.tracing.trace import widest_mesh


class NotBuiltError(UnimplementedError):
    """A case of a function that is otherwise built."""

    def __init__(self, case: str) -> None:
        super().__init__(f"With {case}, this runs only on the host, so jit cannot trace it.")
        self.case = case


def on_host(
    name: str | None,
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: Mapping[str, object],
    written: Sequence[object] = (),
) -> Any:
    """Call `function` on the arrays' elements. Its results are replicated where those lay.

    It changes those in `written`. Without a `name` the user has asked to read them, and so is not
    told if they must be gathered.
    """
    given = [*arguments, *options.values()]
    arrays = host.arrays_in(given)
    if tr.is_tracing():
        if arrays or any(isinstance(x, np.ndarray) for x in given):  # Not so for `hanning(8)`.
            tr.host_fallback(name or function.__name__)
        return function(*arguments, **options)
    if not arrays:
        return host.call(function, arguments, options, host.default_mesh(), written)
    mesh = widest_mesh([x._mesh() for x in arrays])
    sharded = [x for x in arrays if x._base and len(x._based().array_type.tiling.holders) > 1]
    if sharded and name:
        tr.host_fallback(name)
    copies = {id(x): everywhere(x) for x in sharded if not x.is_fully_addressable}
    if not copies:
        return host.call(function, arguments, options, mesh, written, shows=True)
    targets = [x for x in written if id(x) in copies and isinstance(x, Array)]
    copies |= {id(x): copies[id(x)].copy() for x in targets}
    keywords = {key: _exchanged(value, copies) for key, value in options.items()}
    result = host.call(
        function, _exchanged(arguments, copies), keywords, mesh, _exchanged(written, copies)
    )
    for x in targets:
        x[...] = copies[id(x)]
    for view in host.arrays_in([result]):
        if any(view.base is copy for copy in copies.values()):
            view.setflags(write=False)  # A write would reach only the gathered copy.
    return _exchanged(result, {id(copies[id(x)]): x for x in arrays if id(x) in copies})


def _exchanged(value: Any, by_id: Mapping[int, Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_exchanged(item, by_id) for item in value)
    return by_id.get(id(value), value)
