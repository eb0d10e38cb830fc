"""NumPy on the devices, with the array API standard. It has every public name of NumPy.

Nothing moves between devices unless a function says so. What is not built here runs in NumPy.
"""

from typing import TYPE_CHECKING

import numpy

from minirt.arrays.array import Array as ndarray
from minirt.core.collector import collector_paused

with collector_paused():  # As for `minirt` itself.
    # All supporting modules, as one that was imported later would become an attribute.
    from minirt.numpy import (
        borrowed,
        indexing,
        methods,
        operators,
        overlap,
        placed,
        small_work,
        ufuncs,
    )
    from minirt.numpy.borrowed import vectorize
    from minirt.numpy.conversion import asarray
    from minirt.numpy.creation import *
    from minirt.numpy.data_types import *
    from minirt.numpy.differences import *
    from minirt.numpy.elementwise import *
    from minirt.numpy.files import *
    from minirt.numpy.joining import *
    from minirt.numpy.products import *
    from minirt.numpy.reductions import *
    from minirt.numpy.selection import *
    from minirt.numpy.shapes import *
    from minirt.numpy.sorting import *
    from minirt.numpy.statistics import *
    from minirt.numpy.ufuncs import Ufunc as ufunc

if TYPE_CHECKING:
    from typing import Any

    from minirt.numpy import fft, linalg  # Like NumPy's other submodules, they load on first use.

    def __getattr__(name: str) -> Any: ...


__array_api_version__ = methods.API_VERSIONS[-1]

globals().update(ufuncs.UFUNCS)
small_work.give_array_shortcuts()
del TYPE_CHECKING, collector_paused
borrowed.lend(globals(), numpy)
