"""The environment variables. Each is read when it is needed, so a script can set it."""

import functools
import logging
import os
import sys
from pathlib import Path

import platformdirs

from minirt.errors import InvalidArgumentError

logger = logging.getLogger("minirt")

_DEFAULT_WARNING_SECONDS = 10.0


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _is_on(variable: str) -> bool:
    return _text(variable) not in ("", "0")


def _count(variable: str, limit: int, things: str) -> int | None:
    text = _text(variable)
    if text and not (text.isdecimal() and 1 <= int(text) <= limit):
        shown = int(text) if text.isdecimal() else text
        raise InvalidArgumentError(
            f"{variable} is {shown!r}, but the limit is 1 to {limit} {things} in a process."
        )
    return int(text) if text else None


def num_devices(limit: int) -> int | None:
    return _count("MINIRT_NUM_DEVICES", limit, "devices")


def num_threads(limit: int) -> int | None:
    return _count("MINIRT_NUM_THREADS", limit, "threads")


def cache_folder() -> Path:
    return Path(os.environ.get("MINIRT_CACHE_DIR") or platformdirs.user_cache_dir("minirt"))


def interprets_kernels() -> bool:
    return _is_on("MINIRT_INTERPRET")


def interprets_arrays() -> bool:
    return interprets_kernels() or _is_on("NUMBA_DISABLE_JIT")


def cpu_name() -> str:
    return _text("NUMBA_CPU_NAME")


def cpu_features() -> str | None:
    return os.environ.get("NUMBA_CPU_FEATURES")


def avoids_avx() -> bool:
    return _text("NUMBA_ENABLE_AVX") == "0"


def uses_fibers() -> bool:
    return _text("MINIRT_FIBERS") != "0"


def checks_native_assertions() -> bool:
    return _is_on("MINIRT_ASSERTIONS")


def launcher_size() -> int | None:
    """How many processes MPI's own launcher says that it has started."""
    texts = filter(str.isdecimal, map(_text, ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")))
    return max(map(int, texts), default=None)


def launcher_rank() -> int:
    """This process's number among those that a launcher started, known before MPI is."""
    texts = map(_text, ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    return next(map(int, filter(str.isdecimal, texts)), 0)


def slurm_tasks() -> int:
    """How many tasks `srun` has started together with this one."""
    text = _text("SLURM_STEP_NUM_TASKS")
    return int(text) if text.isdecimal() else 1


def python_cpu_count() -> int | None:
    """Python's own override, which versions before 3.13 do not read."""
    text = str(sys._xoptions.get("cpu_count") or _text("PYTHON_CPU_COUNT"))
    return int(text) or None if text.isdecimal() else None


def slow_warning_seconds() -> float:
    return _parse_seconds(_text("MINIRT_SLOW_WARNING"))


@functools.lru_cache(maxsize=1)  # so that a bad setting is reported once
def _parse_seconds(text: str) -> float:
    try:
        return float(text or _DEFAULT_WARNING_SECONDS)
    except ValueError:
        logger.warning("MINIRT_SLOW_WARNING is %r, and is ignored. Give seconds, or inf.", text)
        return _DEFAULT_WARNING_SECONDS
