"""Tells a user at a terminal what a slow compilation is working on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE = 2.0  # seconds
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def shown_if_slow(text: str) -> Iterator[None]:
    """Shows one line with the seconds so far, and removes it at the end."""
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    start, is_done = time.monotonic(), threading.Event()
    printable = "".join(character for character in text if character.isprintable())[:60]

    def show() -> None:
        if is_done.wait(_PATIENCE):
            return
        while not is_done.is_set():
            seconds = time.monotonic() - start
            print(f"{_CLEAR_LINE}{printable} ({seconds:.0f} s)", end="", file=terminal, flush=True)
            is_done.wait(1)
        print(_CLEAR_LINE, end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, name="minirt progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
