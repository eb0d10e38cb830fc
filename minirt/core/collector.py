"""Keep Python's garbage collector out of compilations."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """What a compiler makes lives until it ends, and then dies young. A collection before that
    frees nothing, and brings on a full one, which can take as long as the compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
