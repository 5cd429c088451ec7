"""A cache folder for one measurement, which neither starts from the user's use counts nor changes them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.system import cache_folder

COMPILED = "kernels", "cpu"


@contextmanager
def fresh_cache(cold: bool = False) -> Iterator[dict[str, str]]:
    """The environment variables that select it. It shares the user's compiled kernels, unless it is `cold`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "headrace").mkdir()
        for name in () if cold else COMPILED:
            cache_folder(name).mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(folder, "headrace", name).symlink_to(cache_folder(name))
        yield dict.fromkeys(["XDG_CACHE_HOME", *["TRITON_CACHE_DIR"] * cold], folder)
