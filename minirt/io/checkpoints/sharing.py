"""How saves and loads share a folder: which files a save may remove, and when.

A save holds the lock on the folder's journal, so saves take turns. Before it writes, it lists there
the prefix of its own files and that of the checkpoint which it replaces. Only files of a listed
prefix are ever removed, and never those that the manifest names. So the next save clears away what
a killed one has left, and no file of the user's is touched.

A load holds a shared lock on the manifest that it reads, and a save waits for that before it
removes the old files.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Collection, Iterator
from typing import BinaryIO

from minirt.core.drafts import make_folder, sync_folder
from minirt.errors import InvalidArgumentError
from minirt.io.checkpoints import manifest

_JOURNAL = ".minirt-saving"
_BLOCK_FILE = re.compile(r"([0-9a-f]{16})(-[0-9]+)+\.npy")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _lock(file: BinaryIO, operation: int) -> bool:
    """False on a file system without locks, as some of clusters' are."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextlib.contextmanager
def _locked(path: str, mode: str, operation: int) -> Iterator[tuple[BinaryIO, bool]]:
    """The file that still has this name once its lock is held, and whether there are locks."""
    while True:
        file: BinaryIO
        with open(path, mode, buffering=0) as file:  # type: ignore[assignment]
            has_lock, is_current = _lock(file, operation), False
            try:
                with contextlib.suppress(FileNotFoundError):
                    is_current = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
                if is_current:
                    yield file, has_lock
                    return
            finally:
                _lock(file, fcntl.LOCK_UN)  # closing would leave it with a forked child


@contextlib.contextmanager
def loading(folder: str) -> Iterator[dict[str, manifest.Json]]:
    """The folder's manifest, whose files stay until the block ends."""
    with _locked(os.path.join(folder, manifest.NAME), "rb", fcntl.LOCK_SH) as (file, _):
        yield manifest.read(file)


def current_prefix(folder: str) -> str | None:
    try:
        with open(os.path.join(folder, manifest.NAME), "rb") as file:
            return str(manifest.read(file).get("files"))
    except FileNotFoundError:
        return None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"Saving to {folder!r} would replace a file that minirt cannot read. Remove it, or "
            f"save to another folder. ({error})"
        ) from None


def _remove_unused(folder: str, prefixes: Collection[str | None]) -> None:
    unused = set(prefixes) - {current_prefix(folder)}
    for name in os.listdir(folder):
        if (match := _BLOCK_FILE.fullmatch(name)) and match[1] in unused:
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(folder, name))


@contextlib.contextmanager
def _waiting_for_loads(folder: str) -> Iterator[None]:
    """The block replaces the manifest. Its end waits for those who still read the old one."""
    with contextlib.ExitStack() as stack:
        old = None
        with contextlib.suppress(FileNotFoundError, PermissionError):
            # NFS gives an exclusive lock only on a file that is open for writing.
            old = stack.enter_context(open(os.path.join(folder, manifest.NAME), "r+b"))
        yield
        if old:
            _lock(old, fcntl.LOCK_EX)
            _lock(old, fcntl.LOCK_UN)


@contextlib.contextmanager
def saving(folder: str, *, is_alone: bool) -> Iterator[str]:
    """A turn to save, and the prefix for its files. What the manifest then lacks is removed."""
    make_folder(folder)
    prefix, path = secrets.token_hex(8), os.path.join(folder, _JOURNAL)
    with _locked(path, "a+b", fcntl.LOCK_EX) as (journal, has_lock):
        journal.seek(0)
        # Without a lock, a listed save may still be running.
        left = journal.read().decode(errors="replace").split() if has_lock else []
        try:
            if left:
                sync_folder(folder)  # a killed save's manifest must outlast the files it replaced
                _remove_unused(folder, left)
                left = []
            replaced = current_prefix(folder)
            journal.write(f"\n{replaced or ''} {prefix}\n".encode())
            os.fsync(journal.fileno())
            left = [prefix]
            with _waiting_for_loads(folder):
                yield prefix
            _remove_unused(folder, [replaced])
            left = []
        except BaseException as error:
            if left == [prefix] and current_prefix(folder) != prefix:
                _remove_unused(folder, left)
                if is_alone or isinstance(error, Exception):  # else other processes still write
                    left = []
            raise
        finally:
            if not left:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
