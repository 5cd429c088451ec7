"""Files that a command writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import disk_usage
from typing import BinaryIO

from headrace.errors import HeadraceError
from headrace.sizes import format_size


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise HeadraceError(f"cannot write {path}: it is a folder. Name a file")
    if not path.parent.is_dir():
        raise HeadraceError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise HeadraceError(f"cannot write {path}: permission denied")


def check_room(folder: Path, nbytes: int, advice: str) -> None:
    if nbytes > (free := disk_usage(folder).free):
        raise HeadraceError(f"the logits take {format_size(nbytes)}, but {folder} has {format_size(free)}: {advice}")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole. A pipe or a device is written directly."""
    direct = path.exists() and not path.is_file()
    target = path if direct else path.resolve()
    partial = target if direct else target.with_name(f".headrace-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if not direct:
            partial.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HeadraceError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if not direct:
            partial.unlink(missing_ok=True)
