"""`python -m minirt --profile`."""

import contextlib
import sys
from collections.abc import Iterator

from minirt.core import config
from minirt.profiler.profile import profile


@contextlib.contextmanager
def profiled() -> Iterator[None]:
    """The tables go to standard error, however the script ends. In a job they are process 0's."""
    found = profile()
    try:
        with found:
            yield
    finally:
        if not config.launcher_rank():
            sys.stdout.flush()
            print("On the devices:", found.operations(), sep="\n", file=sys.stderr)
            print("\nIn NumPy, on the host:", found.host_operations(), sep="\n", file=sys.stderr)
