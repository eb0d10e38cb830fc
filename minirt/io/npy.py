"""`save` and `load`: a sharded array as one plain `.npy` file, on a file system that all share.

Every process makes the same call, and they compare outcomes after each step, so a failure in one
is an error in all.
"""

import contextlib
import errno
import itertools
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import ArrayLike

from minirt.arrays.array import Array
from minirt.arrays.assembly import make_array_from_callback
from minirt.arrays.device_put import Place, as_sharding
from minirt.arrays.filling import own_blocks
from minirt.arrays.geometry import dense_strides
from minirt.arrays.host_exchange import is_alone, run_and_gather, together
from minirt.client import default_client
from minirt.core.drafts import Draft
from minirt.core.dtypes import host_array, storage_dtype
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.partition import Sizes, edges, gather

_Piece = tuple[Sequence[int], np.ndarray]
"""Where a part of the array starts in each dimension, and its values."""

_Description = tuple[tuple[int, ...], np.dtype]

_SLAB_BYTES = 8 * 2**20


def save(path: str | os.PathLike[str], array: Array | ArrayLike) -> None:
    """Write `array` to `path`, under exactly that name, as a file that `np.load` reads.

    Each process writes its own blocks. An old file is replaced only once the new one is whole.
    """
    client = array.sharding.mesh.client if isinstance(array, Array) else default_client()
    is_first = client.process_index == 0
    with together(client, "save") as descriptions:
        checked_path(path, "save(path, array)")
        value = _savable(array)
        is_elsewhere = isinstance(value, Array) and not value.array_type.tiling.local_positions
        descriptions.append(None if is_elsewhere else (value.shape, value.dtype))
    shape, dtype = _agreed(descriptions, "save")
    if not is_alone(client):
        checksums = run_and_gather(client, "save", lambda: _checksum_if_own(value))
        if len(set(checksums) - {None}) > 1:
            raise InvalidArgumentError(
                "Each process gave save an array of its own, and they differ. Join them with "
                "make_array_from_process_local_data, or save process_allgather of them."
            )
    with contextlib.ExitStack() as cleanup:
        with together(client, "save") as begun, _blamed_on(path):
            if is_first:
                target = _replaceable(path)
                draft = cleanup.enter_context(Draft(target, is_shared=not is_alone(client)))
                if os.path.exists(target):
                    shutil.copymode(target, draft.path)
                begun.append((draft.path, _write_header(draft.file, shape, dtype)))
        draft_path, data_offset = begun[0]
        # In turns: NFS caches whole pages, so two machines that write to one would undo each other.
        for process in (at for at, description in enumerate(descriptions) if description):
            with together(client, "save"), _blamed_on(path):
                if process == client.process_index:
                    with open(draft_path, "r+b", buffering=0) as file:
                        for piece in _own_pieces(value, is_first):
                            _write_piece(file, data_offset, shape, piece)
                        os.fsync(file.fileno())
        with together(client, "save"), _blamed_on(path):
            if is_first:
                draft.commit()


def _write_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Give the file its whole length. Returns where the data starts."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, header)
    file.truncate(file.tell() + math.prod(shape) * dtype.itemsize)
    os.fsync(file.fileno())
    return file.tell()


def _checksum_if_own(value: Array | np.ndarray) -> int | None:
    """Of an `Array` that lies wholly in this process, which would write all of the file."""
    is_own = isinstance(value, Array) and value.is_fully_addressable
    return zlib.crc32(np.asarray(value).tobytes()) if is_own else None


def _savable(array: object) -> Array | np.ndarray:
    parts = array if isinstance(array, tuple | list) else ()
    is_mixed = len({part.dtype for part in parts if isinstance(part, Array)}) > 1
    if (
        isinstance(array, Mapping)
        or (isinstance(array, tuple | list) and hasattr(array, "_fields"))
        or is_mixed
    ):
        raise ArgumentTypeError(
            f"A .npy file holds one array, but save was given a {type(array).__name__} of several. "
            "Save each to its own file, or all with save_checkpoint(path, tree)."
        )
    value = array if isinstance(array, Array) else host_array(array, "The array to save")
    if isinstance(value, Array):
        value.block_until_ready()
        if not value.is_fully_addressable:
            value.ready_storage()  # A view takes a launch of all processes, which write in turns.
    if value.dtype.name == "bfloat16":
        raise ArgumentTypeError(
            "The .npy format has no bfloat16. Save astype(np.float32), which is exact."
        )
    return value


def load(
    path: str | os.PathLike[str], sharding: Place = None, *, sizes: Sizes | None = None
) -> Array:
    """The array in a `.npy` file, cut as by `device_put`. Each process reads its own blocks."""
    named = as_sharding(sharding)
    with together(named.mesh.client, "load") as descriptions:
        name = checked_path(path, "load(path, sharding)")
        source = mapped(name)
        dtype = storage_dtype(source.dtype, f"The array in {name!r}")
        made = make_array_from_callback(source.shape, named, source.__getitem__, dtype, sizes=sizes)
        descriptions.append((source.shape, dtype))
    _agreed(descriptions, "load")
    return made


def _agreed(descriptions: list[_Description | None], verb: str) -> _Description:
    """The shape and dtype. A process outside the array's mesh describes nothing."""
    (first, agreed), *rest = ((at, found) for at, found in enumerate(descriptions) if found)
    for process, (shape, dtype) in rest:
        if (shape, dtype) != agreed:
            raise InvalidArgumentError(
                f"Process {process} would {verb} {dtype} of shape {shape}, but process {first} "
                f"{agreed[1]} of shape {agreed[0]}. All must make the same call."
            )
    return agreed


def checked_path(path: object, call: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"path must be a str or a Path, but it is a {type(path).__name__}. Call {call}."
        )
    return os.fspath(path)


def _replaceable(path: str | os.PathLike[str]) -> str:
    """The file behind any links. Renaming would replace things that writing would not."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise InvalidArgumentError(
            f"{os.fspath(path)!r} exists and is not a regular file. Give the name of a file."
        )
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    return target


@contextlib.contextmanager
def _blamed_on(path: str | os.PathLike[str]) -> Iterator[None]:
    """Errors name the user's file, not the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _own_pieces(array: Array | np.ndarray, is_first: bool) -> Iterator[_Piece]:
    """What this process writes. Blocks side by side are joined, or each row would cost a write."""
    blocks, shape = own_blocks(array, is_first), array.shape
    lengths = array.block_lengths() if isinstance(array, Array) else [(n,) for n in shape]
    bounds, row_bytes = list(map(edges, lengths)), math.prod(shape[1:]) * array.itemsize
    for _, group in itertools.groupby(sorted(blocks), key=lambda block: block[:1]):
        band = list(group)
        if 1 < len(band) == math.prod(map(len, lengths[1:])) and 0 < row_bytes <= _SLAB_BYTES:
            number, height = band[0][0], _SLAB_BYTES // row_bytes
            start, stop = bounds[0][number : number + 2]
            for top in range(start, stop, height):
                box = [range(top, min(top + height, stop)), *map(range, shape[1:])]
                slab = gather(lengths, array.dtype, box, blocks.__getitem__)
                yield [part.start for part in box], slab
        else:
            yield from (([*map(list.__getitem__, bounds, block)], blocks[block]) for block in band)


def _write_piece(file: BinaryIO, data_offset: int, shape: tuple[int, ...], piece: _Piece) -> None:
    """Plain writes: a full disk would kill a process that wrote through a memory map."""
    start, values = piece
    if not values.size:
        return
    strides = dense_strides(shape, values.itemsize)
    last_cut = max((dim for dim, n in enumerate(shape) if values.shape[dim] != n), default=0)
    origin = data_offset + sum(at * stride for at, stride in zip(start, strides, strict=True))
    for index in np.ndindex(values.shape[:last_cut]):
        file.seek(origin + sum(at * stride for at, stride in zip(index, strides, strict=False)))
        run = np.ascontiguousarray(values[index]).reshape(-1).view(np.uint8).data
        while run:
            run = run[file.write(run) :]


def is_archive(name: str | os.PathLike[str]) -> bool:
    with open(name, "rb") as file:
        return file.read(2) == b"PK"


def mapped(name: str) -> np.ndarray:
    if is_archive(name):
        raise InvalidArgumentError(
            f"{name!r} is an archive, such as .npz, and not a .npy file. Use "
            "device_put(np.load(path)[key], sharding)."
        )
    try:
        return np.asarray(npy_format.open_memmap(name, mode="r"))
    except Exception as error:  # the header is parsed as Python, which can fail in many ways
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        raise InvalidArgumentError(
            f"{name!r} is not a whole .npy file of numbers ({error}). Write it again, with "
            "minirt.save or np.save."
        ) from None
