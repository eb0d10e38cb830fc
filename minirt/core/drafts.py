"""A file that replaces another only once it is whole, and that a killed writer does not leave.

Where it can, a draft has no name until then. One that has a name is locked while its writer lives,
so the next writer in that folder can tell a dead one, and removes it.
"""

import contextlib
import errno
import fcntl
import glob
import os
import pathlib
import secrets
from typing import BinaryIO, Self

_OWN_FILES = "/proc/self/fd"


def _remove_dead_drafts(folder: str) -> None:
    for name in glob.glob(f".minirt-{'[0-9a-f]' * 16}.partial", root_dir=folder):
        # An error means that it is in use, is another user's, or lies where there are no locks.
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "r+b") as file:
            if os.fstat(file.fileno()).st_size:  # an empty one may be just about to be locked
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.remove(file.name)


def sync_folder(folder: str) -> None:
    """Make the folder's entries outlast a power cut."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # a drop box, which can be written to but not read
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: str) -> None:
    """As `os.makedirs`, but each new folder outlasts a power cut."""
    path = pathlib.Path(folder).absolute()
    missing = [each for each in (path, *path.parents) if not each.exists()]
    os.makedirs(folder, exist_ok=True)
    for each in missing:
        sync_folder(str(each.parent))


class Draft:
    """`path` opens it, in other processes too if it `is_shared`."""

    def __init__(self, target: str, *, is_shared: bool) -> None:
        self._target, folder = target, os.path.dirname(target)
        self.path = self._name = os.path.join(folder, f".minirt-{secrets.token_hex(8)}.partial")
        _remove_dead_drafts(folder)
        source: str | int = self._name
        if not is_shared and hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
            with contextlib.suppress(OSError):  # not every file system has nameless files
                source = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
                self.path = f"{_OWN_FILES}/{source}"
        self.file: BinaryIO = open(source, "xb", buffering=0)  # noqa: SIM115  (closed on exit)
        with contextlib.suppress(OSError):
            fcntl.flock(self.file, fcntl.LOCK_EX)

    def commit(self) -> None:
        os.fsync(self.file.fileno())
        if self.path != self._name:
            # Only with a `dir_fd` does Python ask the system to follow the link.
            os.link(self.path, self._name, src_dir_fd=self.file.fileno(), follow_symlinks=True)
        os.replace(self._name, self._target)
        sync_folder(os.path.dirname(self._target))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self.file, fcntl.LOCK_UN)  # closing would leave it with a forked child
        self.file.close()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._name)
