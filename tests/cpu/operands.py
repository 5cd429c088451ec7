import ctypes
import mmap

import numpy as np
import torch

from headrace.kernels.operands import Packed
from tests.tiny import random_blocks


def fenced(data):
    """A copy of uint8 `data` whose last byte is followed by a page that kills whoever touches it."""
    pages = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    copy = memory[pages - data.size : pages].reshape(data.shape)
    copy[:] = data
    return torch.from_numpy(copy)


def packed(block, rows, columns, seed=0):
    return Packed(fenced(random_blocks(block, rows, columns, np.random.default_rng(seed), columns**-0.5)), block)


def eight_bit(count, columns):
    """Inputs that rounding to 8 bits leaves as they are, so that a product of them must match closely."""
    groups = -(-columns // 16)
    codes = torch.randint(-127, 128, (count, groups, 16))
    codes.scatter_(2, torch.randint(16, (count, groups, 1)), 127)
    return (codes * torch.rand(count, groups, 1) / 40).flatten(1)[:, :columns].contiguous()
