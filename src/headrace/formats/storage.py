"""Where headers are read from: the disk, or a repository that has not been downloaded."""

import json
import stat
from pathlib import Path
from typing import Any, Protocol

from headrace.errors import ModelFileError

MAX_HEADER_BYTES = 128 << 20  # a header with a 248K vocabulary takes 11 MB


class Storage(Protocol):
    def size(self, path: Path) -> int | None:
        """None if there is no such file."""

    def read(self, path: Path, offset: int, nbytes: int) -> bytes: ...


class Disk:
    def size(self, path: Path) -> int | None:
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ModelFileError(f"cannot read {path}: {error.strerror}") from error
        if not stat.S_ISREG(status.st_mode):
            raise ModelFileError(f"{path} is not an ordinary file")
        return status.st_size

    def read(self, path: Path, offset: int, nbytes: int) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(nbytes)
        except OSError as error:
            raise ModelFileError(f"cannot read {path}: {error.strerror}") from error


def read_text(storage: Storage, path: Path) -> str | None:
    if (size := storage.size(path)) is None:
        return None
    if size > MAX_HEADER_BYTES:
        raise ModelFileError(f"{path} has {size:,} bytes, far too many for such a file")
    try:
        return storage.read(path, 0, size).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{path} is not UTF-8 text: download it again") from error


def read_json(storage: Storage, path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    return {} if (text := read_text(storage, path)) is None else parse_json(text, path)


def parse_json(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} holds damaged JSON ({error}): download it again") from error
    if not isinstance(value, dict):
        raise ModelFileError(f"{path} holds JSON, but not an object")
    return value


def describe_start(start: bytes) -> str:
    """What a file that is not a model seems to be, from its first bytes."""
    text = start.lstrip().lower()
    if not start:
        return "it is empty"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if text.startswith(b"<"):
        return "it is a web page; download the file itself"
    if start[8:10] == b'{"':
        return "it holds safetensors; give its folder instead"
    return f"it starts with {start[:8]!r}"
