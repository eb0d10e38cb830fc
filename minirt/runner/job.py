"""Make the processes of an MPI job act as the one process that a script was written for."""

import builtins
import functools
import logging
import os
import random
import secrets
import sys
import time
from typing import Any

import numpy as np

import minirt.numpy as mnp
from minirt import auto_shard, distributed
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.host_exchange import run_and_gather, run_in_one
from minirt.client import Client
from minirt.numpy.dispatch import Function
from minirt.numpy.fallback import on_host

_HEAD_START_SECONDS = 2
"""When all processes fail alike, process 0 has this long to report it and to end the job."""


def join() -> None:
    client = distributed.initialize()
    auto_shard()
    os.register_at_fork(after_in_child=_leave)
    _seed_alike(run_in_one(client, "sharing a seed", lambda: secrets.randbits(128)))
    for name in ("save", "savetxt", "savez", "savez_compressed"):
        setattr(mnp, name, _written_once(client, getattr(np, name)))
    for name in ("tofile", "dump"):
        setattr(Array, name, _method_written_once(client, getattr(np.ndarray, name)))
    ask = builtins.input
    builtins.input = lambda *prompt: run_in_one(client, "input", lambda: ask(*prompt))
    if client.process_index:
        _fall_silent()


def _leave() -> None:
    """A forked worker is no part of the job, so the arrays that it makes are its own."""
    auto.mesh = None


def _seed_alike(seed: int) -> None:
    entropy = random.Random(seed)
    # Every generator that is given no seed takes one from here.
    np.random.bit_generator.randbits = entropy.getrandbits  # type: ignore[attr-defined]
    np.random.seed(entropy.getrandbits(32))
    random.seed(entropy.getrandbits(128))


def _written_once(client: Client, write: Function) -> Function:
    """`write(file, ...)` in process 0. The others wait, so that they can read the file next."""

    def once(*arguments: Any, **options: Any) -> None:
        file = arguments[0] if arguments else options.get("file", options.get("fname"))
        path = os.path.abspath(os.fsdecode(file)) if isinstance(file, str | os.PathLike) else ""
        first = run_and_gather(client, write.__name__, lambda: path)[0]
        if not path:  # Each process has opened it for itself, and is at the same place in it.
            is_own = "a" not in str(getattr(file, "mode", ""))
        else:  # A temporary file or folder is private to its process.
            is_apart = os.path.dirname(path) != os.path.dirname(first)
            is_own = is_apart or (path != first and os.path.exists(path))
        writes = is_own or not client.process_index
        run_and_gather(client, write.__name__, lambda: writes and write(*arguments, **options))

    @functools.wraps(write)
    def gathered(*arguments: Any, **options: Any) -> None:
        on_host(None, once, arguments, options)

    return gathered


def _method_written_once(client: Client, method: Function) -> Function:
    @functools.wraps(method)
    def file_first(file: Any, x: np.ndarray, *arguments: Any, **options: Any) -> None:
        method(x, file, *arguments, **options)

    once = _written_once(client, file_first)
    return lambda x, file, *arguments, **options: once(file, x, *arguments, **options)


def _fall_silent() -> None:
    """But for minirt's own log, and for an error that process 0 does not share."""
    nowhere, stderr, show = open(os.devnull, "w"), sys.stderr, sys.excepthook  # noqa: SIM115
    os.dup2(nowhere.fileno(), sys.stdout.fileno())
    logging.getLogger("minirt").addHandler(logging.StreamHandler(stderr))

    def show_later(*failure: Any) -> None:
        time.sleep(_HEAD_START_SECONDS)
        sys.stderr = stderr
        show(*failure)

    sys.stderr, sys.excepthook = nowhere, show_later
