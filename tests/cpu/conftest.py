import pytest
import torch

from headrace.kernels.cpu.build import instruction_sets
from headrace.kernels.cpu.library import Library
from headrace.kernels.memory import Heap


class Poisoned(Heap):
    """Each result is an allocation of its own, for AddressSanitizer, and starts as NaN."""

    def empty(self, *shape, dtype=torch.float32):
        out = super().empty(*shape, dtype=dtype)
        out.view(torch.uint8).fill_(0xFF)
        return out


@pytest.fixture(scope="session", params=instruction_sets())
def library(request):
    return Library.load(request.param)


@pytest.fixture
def scratch():
    torch.manual_seed(0)
    return Poisoned(torch.device("cpu"))
