"""The processor and the memory."""

import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headrace.sizes import cdiv
from headrace.system.linux import NO_RESERVE

assert sys.platform != "win32"


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.*)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else platform.machine()


def processor_flags() -> set[str]:
    """The x86 instruction sets that the processor has and the kernel has enabled."""
    lines = _text(Path("/proc/cpuinfo")).splitlines()
    return next((set(line.split()[2:]) for line in lines if line.startswith("flags")), set())


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads can compute at once: one for each physical core in the affinity mask, within the CPU quota."""
    cpus = root / "sys/devices/system/cpu"
    cores = len({_text(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)})
    for folder in _control_groups(root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # version 2 has one file, version 1 two
        limit = " ".join(_text(folder / name) for name in names).split()
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, max(1, round(int(limit[0]) / int(limit[1]))))
    return cores


def available_ram(root: Path = Path("/")) -> int:
    """What this process can take more without swapping, within its container's limit."""
    available = 1024 * _field(root / "proc/meminfo", "MemAvailable")
    for folder in _control_groups(root):
        limit = (_text(folder / "memory.max") + _text(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():  # the page cache counts against it too, but gives way
            held = sum(_field(folder / "memory.stat", name) for name in ("anon", "total_rss", "shmem"))
            available = min(available, max(0, int(limit) - held))
    return available


def anonymous_bytes() -> int:
    """This process's memory that no file backs."""
    return 1024 * _field(Path("/proc/self/status"), "RssAnon")


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _control_groups(root: Path) -> Iterable[Path]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _text(path: Path) -> str:
    """Empty where the file is missing or forbidden."""
    try:
        return path.read_text()
    except OSError:
        return ""


def anonymous_memory(nbytes: int, huge_pages: bool) -> memoryview:
    """Zeroed, and taken from the machine only where touched. Huge pages make pinning ten times as fast."""
    memory = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE | NO_RESERVE)
    if huge_pages:
        memory.madvise(mmap.MADV_DONTFORK)  # a child's copy-on-write would part pinned pages from the card
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def discard_pages(address: int, nbytes: int) -> None:
    """Give the machine back the whole pages in this part of some anonymous memory."""
    start, end = cdiv(address, mmap.PAGESIZE) * mmap.PAGESIZE, (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(0, end - start)), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give the machine back what `malloc` holds for later."""
    ctypes.CDLL(None).malloc_trim(0)
