"""Keeps a second job out of a result file, on any file system."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path
from typing import IO, Self

import filelock

from infer_engines.errors import InvalidRequestError
from infer_engines.logs import logger

LEASE_SECONDS = 30.0  # every job must use the same


class WriterLock:
    """The kernel's lock, and a lease in a file beside it: Lustre and NFS may have no locks, or only local ones."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        real = path.resolve()
        marker = real.with_name(f".{real.name}.lock")
        self._lease = filelock.SoftFileLease(marker, lease_duration=LEASE_SECONDS, thread_local=False)

    def __enter__(self) -> Self:
        is_locked = self._lock()
        try:
            self._take_lease()
        except filelock.Timeout:
            raise self._refusal("is being written by another job") from None
        except OSError as error:
            if not is_locked:
                raise self._refusal(f"cannot be locked ({error.strerror})") from None
        if not os.fstat(self._file.fileno()).st_nlink:  # that job removed it as we opened it
            self._lease.release()
            raise self._refusal("was being written by another job")
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._lease.release()

    @property
    def is_lost(self) -> bool:
        return self._lease.compromise is not None

    def _lock(self) -> bool:
        """This kind of lock dies with its process, and forked workers do not inherit it."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal("is being written by another job") from None
            return False
        return True

    def _take_lease(self) -> None:
        """A dead job's lease is taken at once on its own host, and elsewhere when it has not been renewed."""
        with contextlib.suppress(filelock.Timeout):
            self._lease.acquire(timeout=LEASE_SECONDS / 30)
            return
        logger.warning(f"Another job has {self._path}. Waiting {LEASE_SECONDS:.0f} s to see whether it still runs.")
        self._lease.acquire(timeout=LEASE_SECONDS * 1.2)

    def _refusal(self, state: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._path} {state}: choose another --result_path")
