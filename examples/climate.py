"""Map the trend of a variable in a Zarr store, with xarray working on a sharded array."""

import argparse
import tempfile
from pathlib import Path

import common
import numpy as np
import xarray as xr
from scipy import ndimage

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

DAYS_IN_A_DECADE = 3652.5
WINDOW = 5


def write_sample(path: Path, size: int) -> None:
    """Made-up monthly temperatures that rise fastest in the north, with an island left out."""
    time = xr.date_range("1990-01-01", periods=360, freq="MS")
    lat, lon = np.linspace(-88, 88, size), np.linspace(0, 358, 2 * size)
    years, north = np.arange(360)[:, None, None] / 12, np.sin(np.radians(lat))[:, None]
    values = 28 - 30 * north**2 - 8 * north * np.cos(2 * np.pi * years)
    values = values + years * (0.02 + 0.015 * north + 0.005 * np.sin(np.radians(2 * lon)))
    values += np.random.default_rng(0).normal(size=values.shape)
    values[:, np.hypot(lat[:, None] - 10, lon - 100) < 25] = np.nan
    axes = {"time": time, "lat": lat, "lon": lon}
    data = xr.DataArray(values.astype(np.float32), axes, name="temperature")
    encoding = {"temperature": {"chunks": (120, 32, 64), "_FillValue": -999.0}}
    data.to_zarr(path, encoding=encoding, consolidated=False)


def open_variable(path: Path, name: str | None) -> xr.DataArray:
    """Nothing but its coordinates is read yet."""
    data = xr.open_zarr(path, chunks=None, consolidated=False)
    names = [str(key) for key, x in data.items() if x.ndim == 3 and "time" in x.indexes]
    if not names or name not in (None, *names):
        raise ValueError(
            f"{path} has these variables over time and two other dimensions: {names}. Name one "
            "with --variable."
        )
    return data[name or names[0]]


def trend(data: xr.DataArray) -> xr.DataArray:
    """The least-squares slope at each place, over the times that have a value there."""
    elapsed = data.indexes["time"] - data.indexes["time"][0]
    is_dated = hasattr(elapsed, "days")
    steps = elapsed.total_seconds() / 86400 / DAYS_IN_A_DECADE if is_dated else elapsed
    time = 0 * data + xr.DataArray(np.asarray(steps, float), dims="time")  # NaN in the gaps
    time = time - time.mean("time")
    return (time * data).sum("time") / (time * time).sum("time")


def smoothed(block: np.ndarray) -> np.ndarray:
    """The mean of the values in a window, at the places that have one."""
    is_known = np.isfinite(block)
    sums, counts = (
        ndimage.uniform_filter(x, WINDOW) for x in (np.where(is_known, block, 0), is_known * 1.0)
    )
    return np.where(is_known, sums / np.where(is_known, counts, 1), np.nan)


def analyse(stored: xr.DataArray, plot: Path | None) -> None:
    mesh = mrt.make_mesh((mrt.device_count(),), ("x",))
    rows = next(dim for dim in stored.dims if dim != "time")
    place = mrt.NamedSharding(mesh, P(*("x" if dim == rows else None for dim in stored.dims)))
    values, reading = common.timed(mnp.asarray, stored, device=place)
    common.say(f"Read {stored.name} {dict(stored.sizes)} onto {mesh.size} device(s) in {reading}")

    slopes = trend(stored.copy(data=values))
    found = mrt.process_allgather(mrt.map_overlap(smoothed, slopes.data, WINDOW // 2))
    if mrt.process_index() != 0:
        return
    unit = "a decade" if stored["time"].dtype.kind in "MO" else "a unit of time"
    print(f"The trend lies between {np.nanmin(found):.3g} and {np.nanmax(found):.3g} {unit}.")
    with np.errstate(invalid="ignore"):  # A few rows are enough for a check.
        reference = smoothed(trend(stored.isel({rows: slice(2 * WINDOW)})).values)[:WINDOW]
    spread = np.nanmax(abs(found))
    common.conclude(np.allclose(found[:WINDOW], reference, atol=1e-4 * spread, equal_nan=True))
    if plot:
        with common.plot(plot) as axes:
            label = f"change of {stored.name} in {unit}"
            xr.DataArray(found, slopes.coords, slopes.dims, label).plot(ax=axes)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not (path := options.path):
            write_sample(path := Path(folder, "sample.zarr"), options.size)
        analyse(open_variable(path, options.variable), options.plot)


parser = common.parser(__doc__, plot="the trend")
parser.add_argument("path", nargs="?", type=Path, help="a Zarr store (a made-up one)")
parser.add_argument("--variable", help="over time and two other dimensions (the first)")
parser.add_argument("--size", type=common.positive, default=90, help="made-up rows (%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
