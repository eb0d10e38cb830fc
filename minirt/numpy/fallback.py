"""What is not built for the devices runs in NumPy, on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.device_put import device_put
from minirt.errors import ArgumentTypeError, UnimplementedError
from minirt.numpy.arguments import kind_of
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec


class NotBuiltError(UnimplementedError):
    """A case of a function that is otherwise built."""

    def __init__(self, case: str) -> None:
        super().__init__(f"With {case}, this runs only on the host, so jit cannot trace it.")
        self.case = case


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def to_host(value: Any, meshes: list[Mesh]) -> Any:
    """`value` with each array read, in every process. Their meshes are added to `meshes`."""

    def read(x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        meshes.append(mesh := x.sharding.mesh)
        whole = NamedSharding(mesh, PartitionSpec())
        host = np.asarray(x if x.is_fully_addressable else device_put(x, whole))
        host.flags.writeable = False  # A function that writes to its argument must fail.
        return host

    return _mapped(read, value)


def on_host(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: Mapping[str, object],
) -> Any:
    """Call `function` on host copies. Arrays in its result are replicated where those lay."""
    if isinstance(options.get("out"), Array):
        raise ArgumentTypeError(f"{name} runs on the host, so it cannot write to out. Assign it.")
    leaves: list[Any] = []
    _mapped(leaves.append, [list(arguments), dict(options)])
    if any(isinstance(leaf, Array | np.ndarray) for leaf in leaves):  # Not so for `hanning(8)`.
        tr.host_fallback(name)
    meshes: list[Mesh] = []
    result = function(*to_host(list(arguments), meshes), **to_host(dict(options), meshes))
    mesh = max(meshes, key=lambda mesh: mesh.size, default=get_mesh())
    place = None if mesh is None else NamedSharding(mesh, PartitionSpec())

    def put(x: Any) -> Any:
        is_array = type(x) is np.ndarray or isinstance(x, np.generic)
        is_storable = (
            is_array
            and not tr.is_tracing()
            and kind_of(x.dtype) in "biufc"
            and x.dtype.char not in "gG"
        )
        return device_put(x, place) if is_storable else x

    return _mapped(put, result)
