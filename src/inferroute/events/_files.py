"""Files that several processes write: their paths, their locks, whole lines and rotation."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from inferroute._runtime._deadline import Deadline
from inferroute.errors import ConfigError

if sys.platform != "win32":
    import fcntl


def check_path(what: str, path: object) -> Path:
    """Absolute, so that it means the same after the host changes directory."""
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not name or "\0" in name:
        raise ConfigError(f"{what} is named by a path, not {path!r:.100}")
    return Path(name).absolute()


def try_lock(descriptor: int) -> bool:
    """Lock an open file until it is closed. Windows has no such lock, and always succeeds."""
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@contextlib.contextmanager
def locked(
    descriptor: int, timeout: float | None, *, shared: bool = False, waited: float = 0.0
) -> Iterator[None]:
    """Hold the lock on an open file or folder, or raise ``TimeoutError``.

    The system releases it if its holder dies. Only a wait without a timeout can be ``shared``.
    ``waited`` is the part of the timeout that the caller has spent behind other threads.
    """
    if timeout is not None:
        deadline = Deadline(timeout - waited)
        while not try_lock(descriptor):
            if deadline.passed:
                raise TimeoutError(f"another process has held the lock for over {timeout:g} s")
            time.sleep(0.002)
    elif sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    try:
        yield
    finally:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a fork has a copy.


def end_torn_line(file: io.FileIO) -> int:
    """Keep half a line, left by a crash or a full disk, from swallowing the next one.

    Returns the file's size.
    """
    if size := file.seek(0, os.SEEK_END):
        file.seek(size - 1)
        if file.read(1) != b"\n":
            size += file.write(b"\n")
    return size


def append_lines(file: io.FileIO, data: bytes) -> Iterator[int]:
    """Yields how many lines each system call completed, so a full disk leaves the count exact."""
    offset = 0
    while offset < len(data):
        start, offset = offset, offset + file.write(memoryview(data)[offset:])
        yield data.count(b"\n", start, offset)


def backup_path(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}")


def is_at(status: os.stat_result, path: Path) -> bool:
    """Whether that file has this name now."""
    try:
        return os.path.samestat(status, path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def holding_rotation(path: Path) -> Iterator[None]:
    """Keeps writers from renaming the backups while a reader looks through them."""
    for _ in range(100):
        try:
            file = io.FileIO(path)
        except OSError:
            time.sleep(0.001)  # A writer that has just rotated it is about to make the next.
            continue
        with file, locked(file.fileno(), None, shared=True):
            if is_at(os.fstat(file.fileno()), path):
                yield
                return
    yield
