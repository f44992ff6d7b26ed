"""Replacing a file in one step, or leaving it as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Union

PathLike = Union[str, "os.PathLike[str]"]

# Some file systems cannot sync a folder, and a folder may be writable but not readable.
_NO_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES


@contextlib.contextmanager
def replacing(target: PathLike) -> Iterator[BinaryIO]:
    """A new file. Once it is whole it takes the place of `target`, with its owner and rights."""
    path = Path(os.path.realpath(target))
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        old = _replaceable(target)
        with open(temporary, "xb") as file:
            if old is not None:
                _keep_owner(file, old)
                shutil.copystat(path, temporary)  # permissions and access lists
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(target)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync(path.parent)


def _replaceable(target: PathLike) -> os.stat_result | None:
    """The status of any old file. A rename would replace even a device or a read-only file."""
    try:
        old = os.stat(target)
    except FileNotFoundError:
        if os.fspath(target).endswith(os.sep):
            raise
        return None
    if stat.S_ISDIR(old.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "A device, pipe or socket is never replaced by a saved file")
    if not os.access(target, os.W_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return old


def _keep_owner(file: BinaryIO, old: os.stat_result) -> None:
    new = os.fstat(file.fileno())
    if (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid):
        return
    try:
        os.fchown(file.fileno(), old.st_uid, old.st_gid)
    except OSError as error:
        cause = "Replacing this file would change its owner or group; remove it, or save elsewhere"
        raise OSError(error.errno, cause) from error


def _sync(folder: Path) -> None:
    """A rename survives a power cut only once its folder is synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
