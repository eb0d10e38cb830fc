"""Compiled kernels in the disk cache."""

import io
import pickle

import numba
from numba.core import config

from minirt.compile.kernels.cache.key import Fingerprint
from minirt.compile.kernels.exceptions.source_map import SourceMap, pickled_names
from minirt.compile.kernels.source import KernelCode
from minirt.native.loader import disk_cache

_SETTINGS_THAT_CHANGE_CODE = (
    "BOUNDSCHECK CPU_FEATURES CPU_NAME DEBUGINFO_DEFAULT DEBUG_JIT DEBUG_NRT DISABLE_JIT "
    "ENABLE_AVX EXTEND_VARIABLE_LIFETIMES FULL_TRACEBACKS LLVM_REFPRUNE_FLAGS LLVM_REFPRUNE_PASS "
    "LOOP_VECTORIZE OPT SLP_VECTORIZE USING_SVML"
)


def key_for(kernel: Fingerprint) -> str:
    config.reload_config()  # as numba does before it compiles
    settings = [getattr(config, name) for name in _SETTINGS_THAT_CHANGE_CODE.split()]
    of_numba = repr((numba.__version__, settings))
    return disk_cache.key_for("kernel", kernel.digest, of_numba)


def save(kernel: Fingerprint, code: KernelCode) -> None:
    """Keep `code`, unless it is good for this process only."""
    if kernel.addressed or code.pinned is not None:
        return
    positions = {id(kind): position for position, kind in enumerate(kernel.classes)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return positions.get(id(value))

    try:
        Pickler(data := io.BytesIO()).dump(code)
    except (
        pickle.PicklingError,
        AttributeError,
        TypeError,
    ):  # a result's class was made while compiling
        return
    disk_cache.write(
        key_for(kernel), (data.getvalue(), pickled_names(kernel.classes), kernel.places)
    )


def load(kernel: Fingerprint) -> tuple[KernelCode, SourceMap] | None:
    entry = disk_cache.read(key_for(kernel))
    if entry is None:
        return None
    data, class_names, places = entry

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> type:
            return kernel.classes[position]

    classes = {name: kernel.classes[position] for name, position in class_names.items()}
    source_map = SourceMap(classes, list(zip(places, kernel.places, strict=True)))
    return Unpickler(io.BytesIO(data)).load(), source_map
