"""Views of memory by address, and the stack that kernels take their outputs from."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace

import torch
from torch import Tensor

from headrace.sizes import cdiv

ALIGNMENT = 256


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return cdiv(nbytes, alignment) * alignment


def view_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    """The bytes at an address from a table. Their owner must outlive the view."""
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def release_card_caches(is_idle: bool) -> None:
    """Give the cards back what PyTorch holds for later. cuBLAS's workspaces go only if no thread is using them."""
    if is_idle:
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # only this drops the record that PyTorch keeps in RAM of each graph's pool


class Stack:
    """Hands out aligned tensors from a run of bytes. Over meta bytes it only measures."""

    def __init__(self, memory: Tensor) -> None:
        self.peak = 0
        self.rebase(memory)

    @classmethod
    def measuring(cls) -> "Stack":
        return cls(torch.empty(1 << 50, dtype=torch.uint8, device="meta"))

    def rebase(self, memory: Tensor) -> None:
        self.memory = memory[: len(memory) // 8 * 8]
        self.used = 0
        self._typed: dict[torch.dtype, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return self.memory.device

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        start = self.used
        self.used += aligned(prod(shape) * dtype.itemsize)
        assert self.used <= self.memory.shape[0], "the plan left too little scratch"
        self.peak = max(self.peak, self.used)
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self.memory.view(dtype)
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return typed.as_strided(shape, strides, typed.storage_offset() + start // dtype.itemsize)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Frees, on leaving, what was taken inside."""
        used = self.used
        try:
            yield
        finally:
            self.used = used


class Heap(Stack):
    """Scratch from PyTorch's allocator, for the operations that make their own temporaries anyway."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.empty(0, dtype=torch.uint8, device=device))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
