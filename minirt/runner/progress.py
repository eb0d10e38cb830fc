"""A sign of life while a script waits for the compiler."""

import _thread
import os
import sys
import time
import traceback

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_COMPILERS = tuple(
    os.path.join(_PACKAGE, folder, "")
    for folder in ("compile/lowering", "compile/kernels", "native/language", "native/loader")
)
_LOOK_SECONDS, _FIRST_SECONDS, _NEXT_SECONDS = 0.25, 2, 10


def report_long_compilations() -> None:
    # The script does not find a bare thread among those of `threading`.
    _thread.start_new_thread(_watch, (_thread.get_ident(),))


def _is_compiling(thread: int) -> bool:
    frame = sys._current_frames().get(thread)  # noqa: SLF001
    stack = traceback.walk_stack(frame) if frame else ()
    return any(each.f_code.co_filename.startswith(_COMPILERS) for each, _ in stack)


def _watch(thread: int) -> None:
    while True:
        start, due = time.monotonic(), _FIRST_SECONDS
        time.sleep(_LOOK_SECONDS)
        while _is_compiling(thread):
            if time.monotonic() - start >= due:
                note = f"minirt: compiling for {due} s so far. Later runs reuse the result."
                print(note, file=sys.stderr, flush=True)
                due += _NEXT_SECONDS
            time.sleep(_LOOK_SECONDS)
