"""Reads one device's StableHLO module into the array IR. Importing this package imports jaxlib."""

from minirt.compile.stablehlo.custom_calls import CustomCall, Handler
from minirt.compile.stablehlo.modules import (
    device_grid,
    donated_parameters,
    parse_module,
    temporary_module,
)
from minirt.compile.stablehlo.reader import read_module

__all__ = [
    "CustomCall",
    "Handler",
    "device_grid",
    "donated_parameters",
    "parse_module",
    "read_module",
    "temporary_module",
]
