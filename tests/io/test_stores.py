import io
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from support import run_job, run_python

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.io import hdf5, slabs

VALUES = np.arange(13 * 11.0).reshape(13, 11)


@pytest.fixture(autouse=True)
def mesh(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 200)
    monkeypatch.setattr(hdf5, "_LEAST_CHUNK_BYTES", 0)
    with mrt.set_mesh(mrt.make_mesh((3, 2), ("x", "y"))):
        yield


@pytest.fixture
def netcdf(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("place", 11)
        yield lambda dtype, **options: file.createVariable("v", dtype, ("time", "place"), **options)


@pytest.fixture(params=["h5py", "zarr 2", "zarr shards", "netCDF", "memmap"])
def target(request, tmp_path, netcdf):
    """Compressed and big-endian where that can be, with chunks that lie across the blocks."""
    if request.param == "h5py":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            yield file.create_dataset("v", (13, 11), ">f8", chunks=(13, 2), compression="gzip")
    elif request.param == "netCDF":
        yield netcdf(">f8", zlib=True, chunksizes=(4, 3), endian="big")
    elif request.param == "memmap":
        yield np.memmap(tmp_path / "a", ">f8", "w+", shape=(13, 11), order="F")
    else:
        options = {"zarr_format": 2} if request.param == "zarr 2" else {"shards": (4, 6)}
        yield zarr.create_array(
            tmp_path / "a", shape=(13, 11), dtype=">f8", chunks=(2, 3), **options
        )


@pytest.mark.parametrize("spec", [P("x"), P("y", "x"), P()], ids=str)
def test_there_and_back(target, spec):
    mrt.store(mnp.asarray(VALUES.T, device=spec).T, target)
    assert_array_equal(target[:], VALUES)
    x = mnp.asarray(target, device=spec)
    assert x.sharding.spec == spec
    assert_array_equal(np.asarray(x), VALUES, strict=True)
    assert_array_equal(np.asarray(mnp.array(target, "f4")), VALUES.astype("f4"), strict=True)
    assert (x + 1).sum() == (VALUES + 1).sum()


@pytest.mark.parametrize("dtype", ["f4", ">i2", "c16", "?"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"fletcher32": True}], ids=str)
def test_deflated_hdf5_is_what_h5py_reads(tmp_path, dtype, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        source = file.create_dataset("v", (13, 11), dtype, chunks=(4, 3), compression=1, **options)
        source[:9, 4:] = VALUES[:9, 4:].astype(dtype)  # The rest is never written.
        if "fletcher32" not in options:  # A writer may leave the filters out for a chunk.
            source.id.write_direct_chunk((0, 0), np.ones(12, dtype).tobytes(), filter_mask=3)
            file.flush()
        source[5, 5] = 0  # This is still in HDF5's cache.
        assert_array_equal(mnp.asarray(source, device=P("x", "y")), source[:])


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_deflated_hdf5_with_no_stored_chunk(tmp_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        source = file.create_dataset("v", (13, 11), "f8", chunks=(4, 3), compression=1, fillvalue=1)
        assert_array_equal(mnp.asarray(source, device=P("x")), np.ones((13, 11)))
        source[:] = VALUES  # All of it is still in HDF5's cache.
        assert_array_equal(mnp.asarray(source, device=P("x")), VALUES)


def test_hdf5_is_read_while_the_caller_holds_its_lock(tmp_path):
    found = []
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (13, 11), "f8", chunks=(4, 3), compression=1)[:8] = VALUES[:8]
        assert hdf5.is_deflated(file["v"])
        file.visititems(lambda _, source: found.append(mnp.asarray(source, device=P("x"))))
        assert_array_equal(found[0], file["v"][:])


def test_a_damaged_hdf5_chunk_raises(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        source = file.create_dataset("v", (4,), "f8", chunks=(2,), compression=1)
        source.id.write_direct_chunk((2,), b"not deflated")
        with pytest.raises(OSError, match=r"chunk at \[2\] of /v is damaged"):
            mnp.asarray(source)


class Counted:
    """Has nothing but the common interface, and counts how often each chunk is touched."""

    shape, dtype, chunks = VALUES.shape, VALUES.dtype, (3, 4)

    def __init__(self):
        self.touched, self.largest = np.zeros((5, 3), int), 0

    def __getitem__(self, box):
        parts = zip(box, self.chunks, strict=True)
        self.touched[*(slice(part.start // n, -(-part.stop // n)) for part, n in parts)] += 1
        self.largest = max(self.largest, VALUES[box].nbytes)
        return VALUES[box]

    def __setitem__(self, box, values):
        assert_array_equal(values, self[box])


def test_each_chunk_is_touched_once():
    x = mnp.asarray(source := Counted(), device=P("x", "y"))
    assert_array_equal(x, VALUES)
    assert (source.touched == 1).all() and source.largest <= 200
    mrt.store(x, source)
    assert (source.touched == 2).all() and source.largest <= 200


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_odd_shapes(tmp_path, shape):
    values = np.full(shape, 7, np.int16)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for target in file.create_dataset("v", shape, "i2"), zarr.zeros(shape, dtype="i2"):
            mrt.store(mnp.asarray(values), target)
            found = mnp.asarray(target, device=P("x") if shape else P())
            assert_array_equal(np.asarray(found), values, strict=True)


GAPS = np.where(VALUES % 7 == 3, np.nan, VALUES / 2)


def test_packed_and_masked_netcdf(netcdf):
    variable = netcdf("i2", fill_value=-99)
    variable.scale_factor = 0.5
    mrt.store(mnp.asarray(GAPS, device=P("x")), variable)
    assert_array_equal(variable[:].mask, np.isnan(GAPS))
    assert_array_equal(mnp.asarray(variable, device=P("x")), GAPS)


@pytest.mark.parametrize("value", [400, -400, np.inf])
def test_packing_does_not_wrap_around(netcdf, value):
    variable = netcdf("i2")
    variable.scale_factor = 0.01
    with pytest.raises(ValueError, match="cannot hold with scale_factor"):
        mrt.store(np.full((1, 11), value), variable)
    variable.set_auto_scale(False)
    with pytest.raises(TypeError, match="with astype"):
        mrt.store(GAPS, variable)


def test_a_packed_scalar(tmp_path):
    with netCDF4.Dataset(tmp_path / "b.nc", "w") as file:
        variable = file.createVariable("v", "i2")
        variable.scale_factor = 0.5
        mrt.store(2.5, variable)
        assert float(mnp.asarray(variable)) == 2.5


def assigned(source):
    x = mnp.zeros(GAPS.shape)
    x[...] = source
    return x


WAYS_IN = {
    "device_put": lambda s: mrt.device_put(s, P("x")),
    "jit": mrt.jit(lambda s: s + 0),
    "a capture": lambda s: mrt.jit(lambda x: x + s)(mnp.zeros(11)),
    "a kernel": mrt.kernel(lambda s: s, interpret=True),
    "map_overlap": lambda s: mrt.map_overlap(np.positive, s, 1),
    "store": lambda s: (mrt.store(s, copy := np.zeros(s.shape)), copy)[1],
    "an assignment": assigned,
    "an operator": lambda s: mnp.zeros(11) + s,
    "a sharded operator": lambda s: mnp.zeros(11, device=P("x")) + s,
    "a ufunc": mnp.positive,
    "a reduction": lambda s: mnp.sum(s, axis=()),
    "a view": lambda s: mnp.transpose(s).T,
    "a keyword": lambda s: mnp.nansum(a=s, axis=()) / mnp.isfinite(s),
    "a list": lambda s: mnp.asarray([s, s], float)[1],
    "a long list": lambda s: mnp.stack([s] * 12)[11],
    "a mixed list": lambda s: mnp.concatenate([mnp.zeros((2, 11), device=P("x")), s])[2:],
    "a fallback": lambda s: mnp.apply_along_axis(np.positive, 0, s),
}


@pytest.fixture(params=["netCDF", "zarr", "h5py"])
def with_gaps(request, tmp_path, netcdf):
    filled = np.nan_to_num(GAPS, nan=-99)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=filled).attrs["missing_value"] = -99
        (variable := netcdf("f8", fill_value=-99))[:] = filled
        declared = zarr.array(filled, attributes={"_FillValue": -99})
        yield {"netCDF": variable, "zarr": declared, "h5py": file["v"]}[request.param]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("way", WAYS_IN)
def test_fill_values_are_no_data_on_any_way_in(with_gaps, way):
    assert_array_equal(WAYS_IN[way](with_gaps), GAPS)


def test_a_script_for_numpy_gets_numpys_answer(tmp_path):
    zarr.array([1.0, -9.0], store=tmp_path / "a", attributes={"_FillValue": -9})
    source = "import sys, numpy as np, zarr; z = zarr.open(sys.argv[1])\n"
    (tmp_path / "script.py").write_text(source + "print(np.sum(z), np.ones(2) + z)")
    done = run_python("-m", "minirt", tmp_path / "script.py", tmp_path / "a")
    assert done.stdout == "-8.0 [ 2. -8.]\n", done.stderr


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="masked entries"):
        mnp.asarray(np.ma.masked_invalid(GAPS), "f4", device=P("x"))


def test_a_view_of_the_target_is_stored(tmp_path):
    target = np.memmap(tmp_path / "a", float, "w+", shape=VALUES.shape)
    target[:] = VALUES
    mrt.store(target[::-1], target)
    assert_array_equal(target, VALUES[::-1])


def test_masked_integers_are_refused(netcdf):
    variable = netcdf("i4")
    variable[:] = np.ma.masked_array(VALUES, np.isnan(GAPS))
    for device in None, P("x"):
        with pytest.raises(ValueError, match="Give dtype=float"):
            mnp.asarray(variable, device=device)
    with pytest.raises(ValueError, match="Give dtype=float"):
        mnp.sum(variable)
    assert_array_equal(mnp.asarray(variable, float, device=P("x")), 2 * GAPS)
    assert_array_equal(mnp.asarray([variable], float)[0], 2 * GAPS)
    assert_array_equal(assigned(variable), 2 * GAPS)
    assert_array_equal(mnp.zeros_like(variable), 0 * VALUES)


@pytest.mark.filterwarnings("ignore:.*onsolidated metadata")
def test_fill_values_that_xarray_wrote(tmp_path):
    data = xr.Dataset({"v": (("time", "place"), GAPS.astype("f4"))})
    encoding = {"v": {"_FillValue": -9999.9}}
    data.to_netcdf(tmp_path / "b.nc", encoding=encoding)
    with h5py.File(tmp_path / "b.nc") as file:
        assert_array_equal(mnp.asarray(file["v"], device=P("x")), GAPS)
    for version in 2, 3:
        data.to_zarr(path := tmp_path / str(version), encoding=encoding, zarr_format=version)
        for source in zarr.open(path)["v"], xr.open_zarr(path, chunks=None)["v"]:
            assert_array_equal(mnp.asarray(source, device=P("x")), GAPS)


def test_unwritten_chunks_are_pointed_out():
    source = zarr.full((6,), -9999, chunks=(2,))
    source[:4] = 1
    with pytest.warns(UserWarning, match="fill value -9999"):
        assert_array_equal(mnp.asarray(source, device=P("x")), source[:])


def test_load_takes_a_device(tmp_path):
    np.save(tmp_path / "a.npy", VALUES.astype(">f8").T)
    np.savez(tmp_path / "b.npz", v=VALUES.T)
    with open(tmp_path / "a.npy", "rb") as file:
        found = [mnp.load(source, device=P("x")) for source in (tmp_path / "a.npy", file)]
    for x in *found, mnp.load(tmp_path / "b.npz", device=P("x"))["v"]:
        assert x.block_sizes(0) == (4, 4, 3)
        assert_array_equal(x, VALUES.T)


def test_progress_shows_on_a_terminal(monkeypatch):
    import tqdm.std

    screen, clock = io.StringIO(), iter(range(0, 10**6, 2))
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(clock))
    mrt.store(mnp.asarray(Counted()), Counted())
    assert not screen.getvalue()
    screen.isatty = lambda: True
    mrt.store(mnp.asarray(Counted()), Counted())
    assert "Reading" in screen.getvalue() and "Writing" in screen.getvalue()


def test_mistakes_are_explained():
    x = mnp.asarray(VALUES, device=P("x"))
    with pytest.raises(ValueError, match="Make them equal"):
        mrt.store(x, np.zeros((14, 11)))
    with pytest.raises(TypeError, match="with astype"):
        mrt.store(x, np.zeros((13, 11), int))
    with pytest.raises(ValueError, match="int8 cannot hold"):
        mrt.store(x.astype(int), np.zeros((13, 11), np.int8))
    with pytest.raises(TypeError, match=r"use save\(path, x\)"):
        mrt.store(x, "a.h5")
    with pytest.raises(TypeError, match="devices cannot hold"):
        mnp.asarray(zarr.zeros(3, dtype="M8[s]"), device=P("x"))


def test_in_a_job(tmp_path):
    done = run_job(2, __file__.replace("test_stores", "stores_job"), tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["passed"] * 2), done.stderr
