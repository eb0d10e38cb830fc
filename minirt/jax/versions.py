"""Which versions of JAX may run on minirt. One that is newer than the tested ones proves itself."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterator

from minirt.native.loader import disk_cache

OLDEST = "0.10.2"
NEWEST = "0.12.2"
_ADVICE = f"Install a tested one with: pip install 'jax>={OLDEST},<={NEWEST}'"

_UNDER_TEST = "minirt_self_check"
_LONGEST_CHECK_SECONDS = 300


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """For the imports of JAX: raise `ImportError` unless this JAX works with minirt."""
    found = {package: _version(package) for package in ("jax", "jaxlib")}
    described = " and ".join(
        f"{package} {version}" if version else f"no {package}" for package, version in found.items()
    )
    releases = list(map(_release, found.values()))
    if min(releases) < _release(OLDEST):
        raise ImportError(
            f"minirt.jax needs jax and jaxlib {OLDEST} or later, but this environment has "
            f"{described}. {_ADVICE}"
        )
    if max(releases) <= _release(NEWEST) or _UNDER_TEST in sys._xoptions:
        yield
        return
    refusal = f"minirt is tested with JAX up to {NEWEST}, and does not work with {described}."
    try:
        yield
    except Exception as error:
        raise ImportError(f"{refusal} {_ADVICE}\nThe cause: {error!r}") from error
    key = disk_cache.key_for("JAX self-check", described)
    if not disk_cache.read(key):
        if cause := _failure_of_self_check():
            raise ImportError(f"{refusal} {_ADVICE}\nThe self-check says:\n{cause}")
        disk_cache.write(key, True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _failure_of_self_check() -> str:
    """It has a process of its own, since jaxlib aborts where it disagrees with a plugin."""
    settings = ("JAX_", "XLA_", "PYTHONWARNINGS")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(settings)}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-X", _UNDER_TEST, "-m", "minirt.jax.self_check"],
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_LONGEST_CHECK_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"It did not end in {_LONGEST_CHECK_SECONDS} s."
    # After the reason for an abort, jaxlib lists the addresses on its stack.
    said = [line for line in done.stderr.splitlines() if not re.match(r"\s*@\s+0x", line)]
    last_lines = [*done.stdout.splitlines()[-1:], *said[-8:]]
    return "\n".join([*last_lines, f"Exit status: {done.returncode}"]) if done.returncode else ""
