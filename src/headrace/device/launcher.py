"""Every action on the card goes through a launcher, so that a dry run can list the kernels without running any."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from cuda.bindings import driver
from torch import Tensor

from headrace.device.compiler import Binary, CudaKernel, Variant, compile_variant

T = TypeVar("T")
Argument = Tensor | int | float | None
Grid = tuple[int, ...]

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
HIDDEN_ARGUMENTS = 4  # Triton appends pointers to scratch that our kernels do not use


@dataclass(frozen=True)
class Card:
    arch: int  # 86 for sm_86
    processors: int
    has_bf16: bool = True

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        arch = 10 * properties.major + properties.minor
        return cls(arch, properties.multi_processor_count, has_bf16=arch >= 80)

    @property
    def shared_bytes(self) -> int:
        """The most that one block may take."""
        return 1024 * {75: 64, 80: 163, 90: 227, 100: 227}.get(self.arch, 99)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one processor, by their shared memory. From sm_80 on, the driver adds 1 KiB to each."""
        reserved = 1024 * (self.arch >= 80)
        return (self.shared_bytes + reserved) // max(1, shared_bytes + reserved)


class Launcher:
    """Positional arguments are given at run time: tensors, 32-bit ints, floats, and None for a null CUDA pointer.

    Keyword arguments are compiled in. So a new length never compiles anything, unless it is passed by keyword.
    """

    def __init__(self, card: Card) -> None:
        self.card = card

    def triton(self, kernel: Any, grid: Grid, *args: Tensor | int | float, **constants: Any) -> None:
        types = tuple(_type_of(argument) for argument in args)
        self.launch(Variant(kernel, types, tuple(constants.items())), grid, args, 0, 0)

    def cuda(
        self, kernel: CudaKernel, grid: Grid, threads: int, *args: Argument, shared: int = 0, **constants: Any
    ) -> None:
        """The kernel may start before the previous one ends: it must call wait_for_inputs()."""
        self.launch(Variant(kernel, (), tuple(constants.items())), grid, args, threads, shared)

    def call(self, operation: Callable[..., object], *args: Any, **options: Any) -> None:
        """A PyTorch operation that writes into tensors that it is given."""
        operation(*args, **options)

    def beside(self, work: Callable[[], T]) -> Callable[[], T]:
        """See `Ops.beside`."""
        result = work()
        return lambda: result

    def prepare(self, variants: Iterable[Variant], progress: Callable[[int, int], None]) -> None:
        """Make these ready, so that no launch has to."""

    def launch(self, variant: Variant, grid: Grid, args: tuple[Argument, ...], threads: int, shared: int) -> None:
        raise NotImplementedError


def _type_of(argument: Tensor | int | float) -> str:
    if isinstance(argument, Tensor):
        return POINTER_TYPES[argument.dtype] + "?" * bool(argument.storage_offset() * argument.itemsize % 16)
    return "fp32" if isinstance(argument, float) else "i32"


class RecordingLauncher(Launcher):
    """Notes each variant, with the most dynamic shared memory that it is launched with."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.variants: dict[Variant, int] = {}

    def call(self, operation: Callable[..., object], *args: Any, **options: Any) -> None:
        pass

    def launch(self, variant: Variant, grid: Grid, args: tuple[Argument, ...], threads: int, shared: int) -> None:
        self.variants[variant] = max(shared, self.variants.get(variant, 0))


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]


class _Function:
    """A variant loaded on one card, with its launch record. Its code leaves the card with it."""

    def __init__(self, binary: Binary, overlaps: bool) -> None:
        self.binary = binary
        module = checked(driver.cuModuleLoadData(binary.image))
        weakref.finalize(self, _unload, checked(driver.cuCtxGetCurrent()), module).atexit = False
        self.handle = checked(driver.cuModuleGetFunction(module, binary.name.encode()))
        self.shared_limit = 0
        self.config = driver.CUlaunchConfig()
        self.config.blockDimY = self.config.blockDimZ = 1
        if overlaps:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self.config.attrs, self.config.numAttrs = [attribute], 1

    def __call__(self, grid: Grid, threads: int, shared: int, stream: int, arguments: int) -> None:
        config, shared = self.config, shared or self.binary.shared_bytes
        if shared > self.shared_limit:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.handle, limit, shared))
            self.shared_limit = shared
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.sharedMemBytes = threads or self.binary.threads, shared
        config.hStream = driver.CUstream(stream)
        checked(driver.cuLaunchKernelEx(config, self.handle, arguments, 0))


def _unload(context: Any, module: Any) -> None:
    """On any thread. After a fault of the card these calls fail, and there is nothing left to free."""
    if driver.cuCtxPushCurrent(context)[0] == driver.CUresult.CUDA_SUCCESS:
        driver.cuModuleUnload(module)
        driver.cuCtxPopCurrent()


class ArgumentCells:
    """The array of pointers to arguments that a launch takes. Each lies at the start of an 8-byte cell."""

    def __init__(self, count: int = 64) -> None:
        self.cells = (ctypes.c_int64 * count)()
        self.pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self.cells) + 8 * i for i in range(count)))

    def fill(self, args: tuple[Argument, ...]) -> int:
        values: list[Any] = [
            a.data_ptr() if isinstance(a, Tensor) else _float_bits(a) if isinstance(a, float) else a or 0 for a in args
        ]
        self.cells[: len(args) + HIDDEN_ARGUMENTS] = values + [0] * HIDDEN_ARGUMENTS
        return ctypes.addressof(self.pointers)


def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


class CardLauncher(Launcher):
    """Launches on the device's current stream. The device must be the current one.

    With a `card` of another architecture than the device's, that card's code runs, as PTX.
    """

    def __init__(self, device: torch.device, card: Card | None = None, side: torch.cuda.Stream | None = None) -> None:
        super().__init__(card or Card.of(device))
        self.device = device
        self.functions: dict[Variant, _Function] = {}
        self.cells = ArgumentCells()
        self._side = side or torch.cuda.Stream(device)
        self._compile = partial(compile_variant, arch=self.card.arch, portable=self.card.arch != Card.of(device).arch)

    def beside(self, work: Callable[[], T]) -> Callable[[], T]:
        main = torch.cuda.current_stream()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            result = work()

        def join() -> T:
            main.wait_stream(self._side)
            return result

        return join

    def prepare(self, variants: Iterable[Variant], progress: Callable[[int, int], None]) -> None:
        """Compile in parallel, and load."""
        missing = [variant for variant in variants if variant not in self.functions]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            binaries = pool.map(self._compile, missing)
            for done, (variant, binary) in enumerate(zip(missing, binaries, strict=True), 1):
                self._load(variant, binary)
                progress(done, len(missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _load(self, variant: Variant, binary: Binary) -> _Function:
        overlaps = isinstance(variant.kernel, CudaKernel) and variant.kernel.overlaps and self.card.arch >= 90
        self.functions[variant] = _Function(binary, overlaps)
        return self.functions[variant]

    def launch(self, variant: Variant, grid: Grid, args: tuple[Argument, ...], threads: int, shared: int) -> None:
        assert torch.cuda.current_device() == self.device.index
        function = self.functions.get(variant) or self._load(variant, self._compile(variant))
        if all(grid):
            stream = torch._C._cuda_getCurrentRawStream(self.device.index)  # as Triton does, for speed
            function(grid, threads, shared, stream, self.cells.fill(args))
