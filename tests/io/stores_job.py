"""Each process of an MPI job runs this, with a folder that they share."""

import contextlib
import os
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

mrt.distributed.initialize(2)
mrt.set_mesh(mrt.make_mesh((4,), ("x",)))
os.chdir(sys.argv[1])
is_first, values = mrt.process_index() == 0, np.arange(13 * 11.0).reshape(13, 11)
x = mnp.asarray(values, device=P("x"))


class Watched:
    def __init__(self, array):
        self.array, self.rows = array, np.zeros(13, bool)
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks

    def __getitem__(self, box):
        self.rows[box[0]] = True
        return self.array[box]

    def __setitem__(self, box, values):
        self.rows[box[0]] = True
        self.array[box] = values


def barrier():
    mrt.process_allgather(0)


def check(source):
    assert_array_equal(mrt.process_allgather(mnp.asarray(source, device=P("x"))), values)


if is_first:
    zarr.create_array("a.zarr", shape=x.shape, dtype=float, chunks=(5, 4))
    np.save("a.npy", 0 * values)
barrier()
mrt.store(x, written := Watched(zarr.open("a.zarr")))
assert_array_equal(written.rows, (np.arange(13) < 5) == is_first)
check(read := Watched(zarr.open("a.zarr")))
assert_array_equal(read.rows, (np.arange(13) < 7) == is_first)

mrt.store(x, np.load("a.npy", mmap_mode="r+"))
assert_array_equal(mrt.process_allgather(mnp.load("a.npy", device=P(None, "x"))), values)

with h5py.File("a.h5", "w") if is_first else contextlib.nullcontext() as file:
    mrt.store(x, file and file.create_dataset("v", x.shape, ">f8", compression="gzip"))
barrier()
with h5py.File("a.h5") as file:
    check(file["v"])
    with pytest.raises(OSError, match="write"):
        mrt.store(x, file["v"])

if is_first:
    mrt.store(x, None)
else:
    with netCDF4.Dataset("a.nc", "w") as file:
        axes = file.createDimension("time", None), file.createDimension("place", 11)
        mrt.store(x, file.createVariable("v", "f8", axes, zlib=True))
        file.createVariable("gaps", "i4", axes)[:12] = 1
barrier()
with netCDF4.Dataset("a.nc") as file:
    check(file["v"])
    with pytest.raises(ValueError, match="Give dtype=float"):
        mnp.asarray(file["gaps"], device=P("x"))

smooth = mrt.map_overlap(lambda block: ndimage.uniform_filter(block, 11), x, 5)
assert_allclose(mrt.process_allgather(smooth), ndimage.uniform_filter(values, 11))
with pytest.raises(ZeroDivisionError):
    mrt.map_overlap(lambda block: block * (1 / is_first), x, 1)
sys.stdout.write("passed\n")
