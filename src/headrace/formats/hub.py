"""Hugging Face repositories: their file lists, ranges of their files, and downloads that resume.

Downloads land in huggingface_hub's cache, so other tools share them. The bytes are fetched here because
that library starts an interrupted file again from zero, and a shard can be 50 GB.
"""

import hashlib
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from headrace.errors import ModelFileError

_ATTEMPTS = 4  # in a row that bring no new bytes
_PIECE_BYTES = 1 << 20


def snapshots(repo: str) -> list[Path]:
    """The repository's revisions in the cache, newest first."""
    return sorted(_cache_folder(repo).glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))


class Repository:
    """One revision of a repository, as a Storage whose paths lie under `root`."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.root = Path(f"hf:{repo}")
        with self._explained():
            api = hf.HfApi()
            self._revision = api.model_info(repo, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).sha
            entries = api.list_repo_tree(repo, recursive=True, revision=self._revision)
            self.files = {self.root / entry.path: entry for entry in entries if isinstance(entry, hf.hf_api.RepoFile)}

    def size(self, path: Path) -> int | None:
        return self.files[path].size if path in self.files else None

    def read(self, path: Path, offset: int, nbytes: int) -> bytes:
        with self._explained():
            return b"".join(self._pieces(path, offset, offset + nbytes))

    def download(self, paths: list[Path]) -> Path:
        """Fetch the files in order, and return the folder that stands for `root`."""
        with self._explained():
            blobs = _cache_folder(self.repo) / "blobs"
            blobs.mkdir(parents=True, exist_ok=True)
            large = {path: blobs / lfs.sha256 for path in paths if (lfs := self.files[path].lfs)}
            needed = sum(self.files[path].size - _bytes_present(blob) for path, blob in large.items())
            if needed > (free := shutil.disk_usage(blobs).free):
                raise ModelFileError(
                    f"{self.repo} needs {needed / 1e9:.1f} GB more, but {constants.HF_HUB_CACHE} has "
                    f"{free / 1e9:.1f} GB free. Make room, or set HF_HOME to a folder on another disk"
                )
            for path in paths:
                if path in large:
                    self._fetch(path, large[path])
                hf.hf_hub_download(self.repo, self.files[path].path, revision=self._revision)  # links a fetched blob
        return _cache_folder(self.repo) / "snapshots" / str(self._revision)

    def _fetch(self, path: Path, blob: Path) -> None:
        """A blob's name is its SHA-256."""
        partial, size = blob.with_suffix(".partial"), self.files[path].size
        locks = Path(constants.HF_HUB_CACHE, ".locks", _cache_folder(self.repo).name)
        with FileLock(locks / f"{blob.name}.lock"):
            if blob.exists():
                return
            with partial.open("a+b") as file:
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256")
                with _progress_bar(path.name, file.tell(), size) as bar:
                    for piece in self._pieces(path, file.tell(), size):
                        file.write(piece)
                        digest.update(piece)
                        bar.update(len(piece))
            if digest.hexdigest() != blob.name:
                partial.unlink()
                raise ModelFileError(f"{path} arrived damaged and was deleted. Run the command again")
            partial.rename(blob)

    def _pieces(self, path: Path, at: int, end: int) -> Iterator[bytes]:
        url, failures = hf.hf_hub_url(self.repo, self.files[path].path, revision=self._revision), 0
        while at < end:
            headers = build_hf_headers() | {"Range": f"bytes={at}-{end - 1}", "Accept-Encoding": "identity"}
            try:
                with hf.get_session().stream(
                    "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
                ) as response:
                    hf_raise_for_status(response)
                    position = at if response.status_code == 206 else 0  # a mirror may ignore the range
                    for piece in response.iter_bytes(_PIECE_BYTES):
                        if wanted := piece[at - position : end - position]:
                            at, failures = at + len(wanted), 0
                            yield wanted
                        if at == end:
                            return
                        position += len(piece)
                raise ConnectionError(f"{path.name} ended early")
            except errors.RepositoryNotFoundError:
                raise
            except Exception:  # the HTTP library, and so its errors, differ between versions of huggingface_hub
                if (failures := failures + 1) == _ATTEMPTS:
                    raise
                time.sleep(failures - 1)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ModelFileError:
            raise
        except errors.GatedRepoError as error:
            raise ModelFileError(f"{self.repo} is gated: accept its terms, then run `hf auth login`") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelFileError(
                f"{self.repo} is neither a path nor a Hugging Face repository. If it is private, run `hf auth login`"
            ) from error
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ModelFileError(
                f"{self.repo} is not on this machine, and fetching it from Hugging Face failed: {reason}\n"
                "Check the name and the connection, and run the command again: a download resumes where it stopped"
            ) from error


def _progress_bar(name: str, done: int, total: int) -> tqdm:
    interval_s = 0.1 if sys.stderr and sys.stderr.isatty() else 60  # a log keeps every redraw
    return tqdm(desc=name, initial=done, total=total, unit="B", unit_scale=True, mininterval=interval_s, miniters=1)


def _bytes_present(blob: Path) -> int:
    return next((path.stat().st_size for path in (blob, blob.with_suffix(".partial")) if path.exists()), 0)
