"""Inflates the chunks of an h5py dataset outside HDF5, whose lock lets only one thread do that.

Only the caller's thread may call h5py, as it may hold that lock already: `visititems` does.
"""

import itertools
import math
import zlib
from typing import Any

import numpy as np

from minirt.core.python_code import package_of
from minirt.io import slabs

_LEAST_CHUNK_BYTES = 2**14
"""HDF5 has read a smaller chunk before Python has found it."""

Fetched = list[tuple[slabs.Box, bytes | np.ndarray]]
"""Chunks as they are stored, or else their values."""


def is_deflated(source: Any) -> bool:
    """Whether it has large chunks of NumPy's own bytes, perhaps shuffled, and then deflated."""
    if package_of(type(source)) != "h5py" or getattr(source, "compression", None) != "gzip":
        return False
    from h5py import h5t, h5z

    settings = source.id.get_create_plist()
    filters = [settings.get_filter(n)[0] for n in range(settings.get_nfilters())]
    return bool(
        filters in ([h5z.FILTER_DEFLATE], [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE])
        and source.id.get_type() == h5t.py_create(source.dtype)
        and math.prod(source.chunks) * source.dtype.itemsize >= _LEAST_CHUNK_BYTES
        # Before any chunk is stored, `read_direct_chunk` returns arbitrary memory.
        and source.id.get_storage_size()
    )


class Deflated:
    """A dataset for which `is_deflated` holds."""

    def __init__(self, source: Any) -> None:
        self._source, self._name, self._is_shuffled = source, source.name, source.shuffle
        self._shape, self._dtype = source.chunks, source.dtype
        self._nbytes = math.prod(self._shape) * self._dtype.itemsize

    def fetch(self, slab: slabs.Box) -> Fetched:
        along = (
            [slice(start, start + n) for start in range(part.start // n * n, part.stop, n)]
            for part, n in zip(slab, self._shape, strict=True)
        )
        return [(box, self._chunk(box)) for box in itertools.product(*along)]

    def _chunk(self, box: slabs.Box) -> bytes | np.ndarray:
        try:
            skipped_filters, stored = self._source.id.read_direct_chunk([x.start for x in box])
        except (OSError, RuntimeError):  # It was never written, or HDF5 will say why not.
            return np.asarray(self._source[box])
        # A file may leave the chunks at its edges unfiltered, which only their size tells.
        is_as_usual = not skipped_filters and len(stored) != self._nbytes
        return bytes(stored) if is_as_usual else np.asarray(self._source[box])

    def inflate(self, chunks: Fetched, slab: slabs.Box, target: np.ndarray) -> np.ndarray:
        """Fill `target`, on any thread. Returns its values in the dataset's dtype."""
        values = target if self._dtype == target.dtype else np.empty_like(target, self._dtype)
        for box, stored in chunks:
            if common := slabs.overlap(slab, box):
                chunk = self._values(box, stored) if isinstance(stored, bytes) else stored
                values[slabs.within(common, slab)] = chunk[slabs.within(common, box)]
        target[...] = values
        return values

    def _values(self, box: slabs.Box, stored: bytes) -> np.ndarray:
        try:
            data = np.frombuffer(zlib.decompress(stored, bufsize=self._nbytes), "u1")
            if self._is_shuffled:
                data = np.stack([*data.reshape(self._dtype.itemsize, -1)], axis=1)
            return data.view(self._dtype).reshape(self._shape)
        except (zlib.error, ValueError) as error:
            start = [part.start for part in box]
            raise OSError(f"The chunk at {start} of {self._name} is damaged: {error}") from None
