"""What headrace asks of Linux."""

import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np


class ScatteredFile:
    """A file's first bytes, mapped for small reads all over them: touching a page reads that page and no other."""

    def __init__(self, path: Path, nbytes: int) -> None:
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
