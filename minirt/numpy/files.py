"""`load`, which can shard what it reads."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from minirt.io import npy
from minirt.numpy.arguments import Place
from minirt.numpy.conversion import asarray
from minirt.numpy.dispatch import in_numpy, query

__all__ = ["load"]


@query
def load(file: Any, *arguments: Any, device: Place = None, **options: Any) -> Any:
    """NumPy's `load`. With `device`, each process reads only its own blocks of a named `.npy` file.
    An `.npz` file then gives a dict, whose arrays are each read whole and placed so."""
    if device is None:
        return in_numpy("numpy.load", np.load, (file, *arguments), options)
    if isinstance(file, str | os.PathLike) and not npy.is_archive(file):
        return asarray(npy.mapped(os.fspath(file)).view(np.memmap), device=device)
    found = np.load(file, *arguments, **options)
    if isinstance(found, np.ndarray):
        return asarray(found, device=device)
    with found:
        return {name: asarray(values, device=device) for name, values in found.items()}
