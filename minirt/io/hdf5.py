"""Inflates the chunks of an h5py dataset outside HDF5, whose lock lets only one thread do that."""

import itertools
import zlib
from typing import Any

import numpy as np

from minirt.core.python_code import package_of
from minirt.io import slabs


def is_deflated(source: Any) -> bool:
    """Whether its chunks are NumPy's own bytes, perhaps shuffled, and then deflated."""
    if package_of(type(source)) != "h5py" or getattr(source, "compression", None) != "gzip":
        return False
    from h5py import h5t, h5z

    settings = source.id.get_create_plist()
    filters = [settings.get_filter(n)[0] for n in range(settings.get_nfilters())]
    is_plain = filters in ([h5z.FILTER_DEFLATE], [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE])
    return is_plain and bool(source.id.get_type() == h5t.py_create(source.dtype))


def _chunk(source: Any, box: slabs.Box) -> np.ndarray:
    dtype, shape = source.dtype, slabs.shape_of(box)
    try:
        skipped_filters, stored = source.id.read_direct_chunk([part.start for part in box])
        data = np.frombuffer(zlib.decompress(stored, bufsize=np.prod(shape) * dtype.itemsize), "u1")
    except (OSError, RuntimeError, zlib.error):  # It was never written, or HDF5 will say why not.
        skipped_filters = True
    if skipped_filters:
        return np.asarray(source[box])
    if source.shuffle:
        data = np.stack(np.split(data, dtype.itemsize), axis=1)
    return data.view(dtype).reshape(shape)


def read(source: Any, slab: slabs.Box, target: np.ndarray) -> None:
    along = (
        [slice(start, start + n) for start in range(part.start // n * n, part.stop, n)]
        for part, n in zip(slab, source.chunks, strict=True)
    )
    for box in itertools.product(*along):
        if common := slabs.overlap(slab, box):
            target[slabs.within(common, slab)] = _chunk(source, box)[slabs.within(common, box)]
