"""Run a script as `python SCRIPT` does."""

import builtins
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

import numpy as np

import minirt.numpy as mnp
from minirt.arrays.readable import pose_as_numpy
from minirt.core import config
from minirt.runner import imports, library_calls, progress, rewriting

_OUR_FILES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen importlib",
    "<frozen runpy",
)


def run(command: list[str], around: AbstractContextManager[None] | None = None) -> None:
    """`command` is the script's path and its arguments. It runs inside `around`."""
    path = os.path.join(os.getcwd(), command[0])
    if os.path.isdir(path):
        path = os.path.join(path, "__main__.py")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.executable}: can't open file {path!r}: {reason}", file=sys.stderr)
        sys.exit(2)

    folder = os.path.dirname(os.path.realpath(path))
    sys.argv[:] = command
    if not sys.flags.safe_path:
        sys.path[0] = folder
    imports.redirect_beside(folder, rewriter := rewriting.Rewriter())
    pose_as_numpy()
    library_calls.answer_libraries_in_kind()
    mnp.finfo = np.finfo  # Its limits print as their own dtype does.
    if not config.launcher_rank():
        progress.report_long_compilations()

    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(
        __file__=path, __cached__=None, __loader__=loader, __builtins__=builtins, __annotations__={}
    )
    try:
        if config.launcher_size() is not None or config.slurm_tasks() > 1:
            from minirt.runner import job

            job.join()
        with around or nullcontext():
            exec(rewriter.compiled(source, path), vars(main))
    except SystemExit:
        raise
    except BaseException:
        # Python itself goes on to report it, and so to choose how the process ends.
        show = sys.excepthook

        def without_our_frames(kind: type[BaseException], error: BaseException, _: object) -> None:
            _trim(error, set())
            show(kind, error, error.__traceback__)

        sys.excepthook = show if sys.flags.dev_mode else without_our_frames
        raise


def _trim(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        if not each.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
            entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry
    for other in (error.__cause__, error.__context__):
        _trim(other, seen)
