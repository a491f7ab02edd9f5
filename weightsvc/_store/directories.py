"""Making a registry's directories durably, and deciding which Unix users may enter them.

The default registry is private. Any other follows the umask, except that it is shared with a group in whose
directory it lies.
"""

import contextlib
import errno
import os
import stat
from pathlib import Path

from weightsvc._base.environment import default_registry_path
from weightsvc._io.local import sync

# Some network and FUSE file systems answer a directory's fsync with one of these. EACCES is for a directory
# that may be written but not opened.
_CANNOT_SYNC = {errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EACCES}
# The modes of these tell whether a registry is shared. There are two, since `recover` may find one lost.
_SIGNS_OF_SHARING = ("weightsvc.json", "journal")


def make_directory(path: Path, root: Path) -> None:
    """Create a directory and its parents, durably, for the registry at `root`."""
    if path.is_dir():
        return
    make_directory(path.parent, root)
    if path == root and _is_default(root):
        path.mkdir(stat.S_IRWXU, exist_ok=True)
    else:
        path.mkdir(exist_ok=True)
        share_with_group(path, root)
    sync_directory(path.parent)


def share_with_group(path: Path, root: Path) -> None:
    """Give a new path of the registry at `root` to its directory's group, if that group may write there.

    A umask that shuts the group out keeps a new registry private. It is overruled in a registry that is
    shared already, where one unreadable record would stop all other users.
    A sticky directory, such as /tmp, is everybody's, so nothing in it is shared.
    """
    parent = path.parent.stat()
    if not parent.st_mode & stat.S_IWGRP or parent.st_mode & stat.S_ISVTX:
        return
    if not (_group_may_read(path) or any(_group_may_read(root / name) for name in _SIGNS_OF_SHARING)):
        return
    mode = path.stat().st_mode
    group_rights = stat.S_IRWXG if stat.S_ISDIR(mode) else stat.S_IRGRP | stat.S_IWGRP
    with contextlib.suppress(OSError):
        os.chown(path, -1, parent.st_gid)
        path.chmod(mode | group_rights)


def keep_default_private(root: Path) -> None:
    """Close the registry at `root` to other users if it is the default one, which may have been made open.

    What its user has chosen stays: a link to another place, and a group that was given the right to write.
    """
    # The registry may be absent, or lie on a file system that is read-only or has no modes.
    with contextlib.suppress(OSError):
        status = root.lstat()
        if not (_is_default(root) and stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()):
            return
        unwanted = stat.S_IRWXO | stat.S_IRWXG
        if status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid():
            unwanted = stat.S_IRWXO
        if status.st_mode & unwanted:
            root.chmod(stat.S_IMODE(status.st_mode) & ~unwanted)


def sync_directory(path: Path) -> bool:
    """Make a directory's entries survive a power cut. Return False if its file system cannot be asked to."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
        return False
    return True


def _is_default(root: Path) -> bool:
    return root.absolute() == default_registry_path().absolute()


def _group_may_read(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & stat.S_IRGRP)
    except FileNotFoundError:
        return False
