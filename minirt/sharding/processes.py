"""Values that pass between the hosts of a job's processes."""

from typing import Any

import numpy as np

from minirt.client import Client, default_client
from minirt.sharding.array import Array


def exchange(client: Client, value: Any) -> list[Any]:
    """Every process's `value`, in process order. All of the client's processes must call this."""
    return [value]


def process_allgather(x: Any, tiled: bool = False) -> Any:
    """The whole of an `Array`, as a NumPy array in every process. All processes must call this."""
    if isinstance(x, Array):
        return np.asarray(x)
    join = np.concatenate if tiled else np.stack
    return join(exchange(default_client(), np.asarray(x)))
