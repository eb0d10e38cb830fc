"""The disk cache of machine code.

An entry is named by a hash of everything that it depends on, so it can be absent but not stale.
It carries a checksum and is replaced atomically, so processes share the folder without locks.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from typing import Any

import llvmlite
import numpy as np

from minirt.core.config import cache_folder
from minirt.native.loader import object_code, sources

MAX_BYTES = 512 * 2**20
_EVICTIONS_PER_FILL = 64
_SUFFIX = ".minirt"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _toolchain() -> object:
    versions = (sys.version, llvmlite.__version__, np.__version__)
    return versions, object_code.cpu_description(), sources.digest(("native/loader",))


def key_for(*parts: str, folders: tuple[str, ...] = ("",)) -> str:
    """A hash of the parts, the toolchain, the CPU, and minirt's source or some of its folders."""
    facts = _toolchain(), sources.digest(folders), parts
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def read(key: str) -> Any:
    """The entry stored under `key`, or None if it is absent or damaged."""
    path = cache_folder() / (key + _SUFFIX)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return pickle.loads(payload)


def write(key: str, entry: object) -> None:
    """Store `entry` if the folder allows it. Programs run the same without a cache."""
    payload = pickle.dumps(entry)
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # A partial file has the suffix too, so that eviction finds it if this process dies.
        with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=_SUFFIX, delete=False) as file:
            file.write(_checksum(key, payload) + payload)
        os.replace(file.name, cache_folder() / (key + _SUFFIX))
        # A look at the folder costs as much as it has entries. Chance spreads the looks evenly
        # over the bytes written, by whichever processes.
        if int.from_bytes(os.urandom(8)) % MAX_BYTES < _EVICTIONS_PER_FILL * len(payload):
            _evict()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _evict() -> None:
    entries = []
    for path in cache_folder().glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process got there first
            entries.append((path.stat(), path))
    excess = sum(status.st_size for status, _ in entries) - MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
