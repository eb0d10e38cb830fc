import climate
import numpy as np
import pytest
import xarray as xr

import minirt as mrt
import minirt.numpy as mnp


def test_the_trend_is_a_least_squares_fit_on_the_devices():
    values = np.random.default_rng(0).normal(size=(9, 5, 2))
    values[3, 1, 1] = np.nan
    data = xr.DataArray(values, {"time": np.arange(9) ** 2}, ("time", "y", "x"))
    with mrt.set_mesh(mrt.make_mesh((3,), ("x",))), mrt.transfer_guard("disallow"):
        found = climate.trend(data.copy(data=mnp.asarray(values, device=mrt.P(None, "x")))).data
    assert found.block_sizes(0) == (2, 2, 1)
    np.testing.assert_allclose(found, data.polyfit("time", 1).polyfit_coefficients[0])


def test_the_command_line(run, tmp_path):
    climate.write_sample(store := tmp_path / "a.zarr", 12)
    assert "It agrees" in run(climate, store, "--devices", 3, "--plot", tmp_path / "trend.svg")
    assert "change of temperature" in (tmp_path / "trend.svg").read_text()
    with pytest.raises(SystemExit, match=r"\['temperature'\]. Name one"):
        run(climate, store, "--variable", "rain")
