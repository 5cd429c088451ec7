"""The processor and the memory."""

import ctypes
import mmap
import sys
import weakref
import winreg
from importlib import import_module

import psutil

from headrace.sizes import cdiv
from headrace.system.windows import api

assert sys.platform == "win32"

_COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4
_LINUX_NAMES = {"FMA3": "fma", "AVX512VNNI": "avx512_vnni", "AVX512FP16": "avx512_fp16"}


def processor_name() -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
        return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()


def processor_flags() -> set[str]:
    """Windows itself reports only a few of them, and NumPy asks the processor."""
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    return {_LINUX_NAMES.get(name, name.lower()) for name, is_there in features.items() if is_there}


def usable_cores() -> int:
    allowed = len(psutil.Process().cpu_affinity())
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def available_ram() -> int:
    return psutil.virtual_memory().available


def anonymous_bytes() -> int:
    """The private bytes also count what is promised and untouched, and the working set also counts files."""
    memory = psutil.Process().memory_info()
    return min(memory.private, memory.wset)


def anonymous_memory(nbytes: int, huge_pages: bool) -> memoryview:
    """All of it counts against RAM and the page file together. Large pages would take a privilege."""
    try:
        address = api.VirtualAlloc(None, nbytes := max(nbytes, 1), _RESERVE | _COMMIT, _READ_WRITE)
    except OSError as error:
        raise MemoryError from error
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(memory, api.VirtualFree, address, 0, _RELEASE).atexit = False  # threads may still be using it
    return memoryview(memory).cast("B")


def discard_pages(address: int, nbytes: int) -> None:
    start, end = cdiv(address, mmap.PAGESIZE) * mmap.PAGESIZE, (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        api.VirtualFree(start, end - start, _DECOMMIT)
        api.VirtualAlloc(start, end - start, _COMMIT, _READ_WRITE)


def trim_heap() -> None:
    """Windows's heap gives large blocks back as they are freed."""
