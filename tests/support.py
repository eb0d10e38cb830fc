"""What tests in several folders need."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# A script that starts with this has an item in `emitted` for each pipeline that LLVM runs.
COUNT_COMPILATIONS = """
import llvmlite.binding as llvm
emitted, create_pass_builder = [], llvm.create_pass_builder
llvm.create_pass_builder = lambda *given: emitted.append(1) or create_pass_builder(*given)
"""


def wait_until(condition, timeout=30):
    """Wait on state. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def run_python(*arguments, timeout=120, **options):
    """Run a new interpreter, which shares this one's cache, and return the finished process."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run_job(processes, *arguments, timeout=200, **variables):
    """Run a new interpreter in each process of an MPI job on this machine."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-n", processes, "-iface", LOOPBACK, sys.executable, *arguments]
    # The launcher's own timeout ends all of its processes.
    environment = os.environ | {
        "UCX_NET_DEVICES": LOOPBACK,  # MPICH's own sockets, which -iface leaves out
        "FI_TCP_IFACE": LOOPBACK,
        "MPIEXEC_TIMEOUT": str(timeout),
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests",
        **variables,
    }
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=environment,
    )


def run_script(source, prelude="", **options):
    return run_python("-c", prelude + textwrap.dedent(source), **options)


def resident_bytes():
    return psutil.Process().memory_info().rss
