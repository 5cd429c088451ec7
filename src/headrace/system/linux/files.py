"""Reading and mapping files."""

import ctypes
import mmap
import os
import resource
import stat
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from headrace.sizes import cdiv
from headrace.system.linux import NO_RESERVE

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

assert sys.platform != "win32"

_PIDFD_OPEN, _PROCESS_MADVISE = 434, 440  # system calls that not every Python and C library has a function for
_MAX_RANGES = 1024  # in one call
SCRATCH_FOLDER = Path("/var/tmp")  # /tmp may be RAM


class ScatteredFile:
    """A file's first bytes, mapped for small reads all over them: touching a page reads that page and no other."""

    def __init__(self, path: Path, nbytes: int) -> None:
        import numpy as np

        self._nbytes = nbytes
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.check()
        mapping = mmap.mmap(self._descriptor, nbytes, prot=mmap.PROT_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        self.bytes = np.frombuffer(mapping, np.uint8)

    def check(self) -> None:
        """Touching a page past the file's end would kill the process."""
        if os.lseek(self._descriptor, 0, os.SEEK_END) < self._nbytes:
            raise OSError(0, "it has become shorter since it was opened")

    def request(self, starts: Iterable[int], nbytes: int) -> None:
        """Start reading those of these ranges that are not in the page cache, without waiting for them."""
        for start in starts:
            os.posix_fadvise(self._descriptor, start, nbytes, os.POSIX_FADV_WILLNEED)

    def request_pages(self, pages: "NDArray[np.int64]") -> bool:
        """The same for many pages, with the GIL free. False if refused: before Linux 6.12 it takes privileges."""
        import numpy as np

        call = ctypes.CDLL(None).syscall
        if (process := call(_PIDFD_OPEN, os.getpid(), 0)) < 0:
            return False
        ranges = np.stack([self.bytes.ctypes.data + pages * mmap.PAGESIZE, np.full_like(pages, mmap.PAGESIZE)], axis=1)
        try:
            return all(
                call(_PROCESS_MADVISE, process, batch.ctypes, ctypes.c_size_t(len(batch)), mmap.MADV_WILLNEED, 0) > 0
                for batch in np.array_split(ranges, cdiv(len(ranges), _MAX_RANGES))
            )
        finally:
            os.close(process)

    def is_cached(self, offsets: Iterable[int]) -> bool:
        """Touches each of these bytes, up to the first that must come from the disk."""
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        for offset in offsets:
            self.bytes.item(offset)
            if resource.getrusage(resource.RUSAGE_THREAD).ru_majflt != faults:
                return False
        return True


def open_to_read(path: Path) -> int:
    """A descriptor for `read_into`, which many threads may use at once, and for `map_file` and `os.fstat`."""
    return os.open(path, os.O_RDONLY)


def map_file(file: int) -> "NDArray[np.uint8]":
    """All of it, which may be larger than RAM. The array is writable so that torch takes it, but must only be read."""
    import numpy as np

    return np.frombuffer(mmap.mmap(file, 0, mmap.MAP_PRIVATE | NO_RESERVE), np.uint8)


def stop_reading_ahead(file: int) -> None:
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)


def forget_range(file: int, offset: int, nbytes: int) -> None:
    """Drop it from the page cache."""
    os.posix_fadvise(file, offset, nbytes, os.POSIX_FADV_DONTNEED)


def read_into(file: int, offset: int, buffer: memoryview) -> None:
    """Fill the buffer from an open file."""
    while buffer.nbytes:
        if not (done := os.preadv(file, [buffer], offset)):
            raise OSError(0, "it has become shorter since it was opened")
        offset, buffer = offset + done, buffer[done:]


def memory_file() -> tuple[BinaryIO, Path]:
    """An empty file in RAM, and a path that opens it for as long as the file object lives."""
    descriptor = os.memfd_create("headrace")
    file = os.fdopen(descriptor, "wb", closefd=False)
    weakref.finalize(file, os.close, descriptor)
    return file, Path(f"/proc/self/fd/{descriptor}")


def changed_at_ns(path: Path) -> int:
    """The time of the last change of any kind, which no program can put back."""
    return path.stat().st_ctime_ns


def user_id() -> str:
    return str(os.getuid())


def is_own_folder(path: Path) -> bool:
    """False for a link too."""
    status = path.lstat()
    return status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode)
