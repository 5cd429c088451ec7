"""Ordered work and pinned memory, alike on a card and on the CPU, where everything happens at once."""

import ctypes
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver

from headrace.device.launcher import checked
from headrace.device.memory import view_at
from headrace.errors import HeadraceError
from headrace.sizes import format_size
from headrace.system import anonymous_memory

CPU = torch.device("cpu")


class PinningRefusedError(HeadraceError):
    pass


class Event:
    def __init__(self, event: torch.cuda.Event | None = None) -> None:
        self.cuda = event
        self._host_s = time.perf_counter()

    def synchronize(self) -> None:
        if self.cuda is not None:
            self.cuda.synchronize()

    @property
    def is_complete(self) -> bool:
        return self.cuda is None or self.cuda.query()

    def seconds_since(self, earlier: "Event") -> float:
        """Both must be timed, complete, and on one device."""
        if self.cuda is None or earlier.cuda is None:
            return self._host_s - earlier._host_s
        return earlier.cuda.elapsed_time(self.cuda) / 1000


class Pinner:
    """Counts pinned host memory. `limit` imitates a driver's cap, on the CPU too."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.nbytes = 0

    def has_room(self, nbytes: int) -> bool:
        return self.limit is None or self.nbytes + nbytes <= self.limit


@cache
def _unwrapped(name: bytes, arguments: int) -> Callable[..., int]:
    """A function of the driver without its binding. The caller keeps the GIL."""
    flags = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    _, address, _ = driver.cuGetProcAddress(name, 12000, flags)
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * arguments)(int(address))


_idle_streams: dict[tuple[int, bool], list[int]] = defaultdict(list)  # by card and urgency


class _LentStream(torch.cuda.ExternalStream):
    give_back: Callable[[], None]

    def __del__(self) -> None:  # a weak reference to one of PyTorch's streams is never cleared, and crashes the exit
        self.give_back()


def card_stream(device: torch.device, urgent: bool = False) -> torch.cuda.Stream:
    """PyTorch would make 128 at once, which take 70 MiB of the card for good.

    A stream is used again and never destroyed, since PyTorch's allocator may still refer to it.
    """
    torch.cuda.init()
    idle = _idle_streams[device.index, urgent]
    if idle:
        handle = idle.pop()
    else:
        checked(driver.cuCtxPushCurrent(_primary_context(device)))
        made = driver.cuStreamCreateWithPriority(driver.CUstream_flags.CU_STREAM_NON_BLOCKING, -int(urgent))
        checked(driver.cuCtxPopCurrent())
        handle = int(checked(made))
    stream = _LentStream(handle, device)
    stream.give_back = partial(idle.append, handle)
    return stream


def _primary_context(device: torch.device) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))


class Stream:
    """A queue of work on one device. `Hardware.stream` makes them."""

    _active = threading.local()

    def __init__(self, device: torch.device, cuda: torch.cuda.Stream | None, pinner: Pinner) -> None:
        self.device = device
        self.cuda = cuda
        self.pinner = pinner
        if cuda is not None:
            self._context = _primary_context(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Kernels launched inside go to this stream, and its card is the current one."""
        outer = getattr(self._active, "stream", None)
        if self.cuda is None or outer is self:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.cuda):
            checked(driver.cuCtxSetCurrent(self._context))
            self._active.stream = self
            try:
                yield
            finally:
                self._active.stream = outer

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Between addresses, by the copy engine. With host memory that is not pinned, it is slow and the host waits."""
        if self.cuda is None:
            ctypes.memmove(to, source, nbytes)
        else:
            checked(driver.cuMemcpyAsync(to, source, nbytes, self.cuda.cuda_stream))

    def copy_all(self, copies: Iterable[Sequence[int]]) -> None:
        """Many copies, none with host memory that is not pinned.

        The GIL is held throughout. Handing it to another busy thread and back costs ten times as much as a copy.
        """
        if self.cuda is None:
            for copy in copies:
                self.copy(*copy)
            return
        start, stream = _unwrapped(b"cuMemcpyAsync", 4), self.cuda.cuda_stream
        for to, source, nbytes in copies:
            if result := start(to, source, nbytes, stream):
                checked((driver.CUresult(result),))

    def call(self, function: Any, argument: ctypes.Structure) -> None:
        """Queue a C function, which the driver's own thread runs without the GIL. Keep `argument` until it has."""
        if self.cuda is None:
            function(ctypes.byref(argument))
            return
        addresses = ctypes.cast(function, ctypes.c_void_p).value, ctypes.addressof(argument)
        checked((driver.CUresult(_unwrapped(b"cuLaunchHostFunc", 3)(self.cuda.cuda_stream, *addresses)),))

    def record(self, timed: bool = False) -> Event:
        return Event() if self.cuda is None else Event(self.cuda.record_event(torch.cuda.Event(enable_timing=timed)))

    def wait(self, event: Event) -> None:
        if self.cuda is None:
            event.synchronize()
        elif event.cuda is not None:
            self.cuda.wait_event(event.cuda)

    def synchronize(self) -> None:
        if self.cuda is not None:
            self.cuda.synchronize()


class Graphs:
    """Captures the current stream's work, in one CUDA graph or in several with the host's actions between them.

    What PyTorch allocates under capture comes from the `pool`, or else from a new one for each graph.
    """

    def __init__(self, pool: Any = None) -> None:
        self._pool = pool
        self._actions: list[Callable[[], object]] = []

    def __enter__(self) -> "Graphs":
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="relaxed")
        return self

    def __exit__(self, *error: object) -> None:
        self._graph.capture_end()
        self._actions.append(self._graph.replay)

    @contextmanager
    def cut(self) -> Iterator[list[Callable[[], object]]]:
        """Nothing is captured inside. What is appended to the list runs at this point of every replay."""
        self.__exit__()
        yield self._actions
        self.__enter__()

    def replay(self) -> None:
        for action in self._actions:
            action()


class HostBuffer:
    """Host memory that, once pinned, every card's copy engines and kernels can reach.

    `host` is for the CPU and the copy engine. `mapped` has the address that kernels use, which WSL2 makes another.
    """

    def __init__(self, nbytes: int, huge_pages: bool = True) -> None:
        self.bytes = anonymous_memory(nbytes, huge_pages)
        self.host = self.mapped = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self._stream: Stream | None = None  # set while it is pinned

    @classmethod
    def for_device(cls, nbytes: int, stream: Stream) -> "HostBuffer":
        buffer = cls(nbytes, huge_pages=stream.cuda is not None)
        if not buffer.pin(stream):
            raise PinningRefusedError(
                f"the driver would not pin {format_size(nbytes)} beside {format_size(stream.pinner.nbytes)} of host "
                "memory: close other programs that use the card, or lower --chunk or --context"
            )
        return buffer

    def pin(self, stream: Stream) -> bool:
        """False if the driver refuses, as under Windows it does at about half of the RAM."""
        if not stream.pinner.has_room(len(self.host)):
            return False
        if stream.cuda is not None:
            flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
            with stream.current():
                (result,) = driver.cuMemHostRegister(self.host.data_ptr(), len(self.host), flags)
                if result != driver.CUresult.CUDA_SUCCESS:
                    return False
                address = int(checked(driver.cuMemHostGetDevicePointer(self.host.data_ptr(), 0)))
            self.mapped = view_at(address, len(self.host), CPU)
        stream.pinner.nbytes += len(self.host)
        self._stream = stream
        return True

    def unpin(self) -> None:
        stream, self._stream = getattr(self, "_stream", None), None
        if stream is not None:
            stream.pinner.nbytes -= len(self.host)
            if stream.cuda is not None and driver is not None:
                driver.cuMemHostUnregister(self.host.data_ptr())

    def __del__(self) -> None:
        self.unpin()
