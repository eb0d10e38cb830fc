"""What the examples share: their command line, their output and their start-up."""

import argparse
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import minirt as mrt


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def output_path(text: str) -> Path:
    """Checked before the run, so that a slip of the finger does not cost its result."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def parser(description: str | None, plot: str = "") -> argparse.ArgumentParser:
    """A parser with the options of every example. `plot` says what there is to see."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--devices", type=positive, help="devices of each process (one a core)")
    made.add_argument("--mpi", action="store_true", help="span the processes of mpiexec")
    if plot:
        made.add_argument("--plot", type=output_path, metavar="PATH", help=f"draw {plot}")
    return made


def run(main: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Make the devices and call `main`. Bad input ends in a message, not a traceback."""
    try:
        if options.mpi:
            mrt.distributed.initialize(num_local_devices=options.devices)
        elif options.devices:
            mrt.set_default_client(mrt.Client(num_devices=options.devices))
        main(options)
    except (OSError, ValueError, MemoryError, mrt.Error) as error:
        sys.exit(f"error: {error}")


def mesh_2d(names: tuple[str, str]) -> mrt.Mesh:
    """All devices, as near to a square as their number allows."""
    count = mrt.device_count()
    columns = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return mrt.make_mesh((count // columns, columns), names)


def read_npy(path: Path) -> np.ndarray:
    """The real numbers of a `.npy` file, which is mapped and not read at once."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not an array of numbers from np.save: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds {array.dtype}. Save it as integers or floats.")
    return array


def say(text: str) -> None:
    if mrt.process_index() == 0:
        print(text, flush=True)


def conclude(agrees: bool | np.bool_) -> None:
    if not agrees:
        sys.exit("error: the result differs from the reference.")
    print("It agrees with the reference.")


def progress(items: Sequence[Any], unit: str) -> tqdm:
    """`items`, with a bar if they take more than a second."""
    return tqdm(items, unit=unit, delay=1, leave=False, disable=mrt.process_index() != 0)


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, str]:
    """The result of a call, once it is ready, and how long that took."""
    start = time.perf_counter()
    result = mrt.block_until_ready(function(*arguments, **options))
    return result, f"{(time.perf_counter() - start) * 1e3:,.1f} ms"


@contextlib.contextmanager
def plot(path: Path, **labels: str) -> Iterator[Any]:
    """Axes to draw on, which are then saved."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4.5), layout="constrained")
    yield figure.add_subplot(**labels)
    figure.savefig(path, dpi=120)
