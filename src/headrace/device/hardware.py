"""The machine's devices, as the planner and the runner see them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Literal

import pynvml
import torch
from cuda.bindings import driver
from torch import Tensor

from headrace.device.launcher import Card, CardLauncher, Launcher, checked
from headrace.device.rates import Rates, measure_link, measure_rates
from headrace.device.streams import Graphs, HostBuffer, Pinner, Stream, card_stream

PIN_STEP = 256 << 20

Way = Literal["in", "out"]


class Meter:
    """An observer of the transfers over one lane's link. This one does nothing; a benchmark's slows them down."""

    def carrying(
        self, site: str, way: Way, units: int | Tensor, unit_bytes: int, late: bool = False
    ) -> AbstractContextManager[None]:
        """Surrounds a transfer on the current stream.

        Where only the card knows the amount, `units` is a counter that rises by it. A `late` transfer is short and
        starts only when the work inside ends.
        """
        return nullcontext()


class Hardware:
    """By default the machine as it is. Tests and benchmarks make it imitate another.

    `arch` and `processors` run another card's kernels, as PTX. `pin_limit` caps pinned memory as some drivers do.
    """

    def __init__(self, arch: int | None = None, processors: int | None = None, pin_limit: int | None = None) -> None:
        self.arch = arch
        self.processors = processors
        self.pinner = Pinner(pin_limit)

    def cards(self) -> list[torch.device]:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]

    def card(self, device: torch.device) -> Card | None:
        if device.type != "cuda":
            return None
        real = Card.of(device)
        arch = self.arch or real.arch
        return Card(arch, self.processors or real.processors, has_bf16=arch >= 80)

    def stream(self, device: torch.device, urgent: bool = False) -> Stream:
        return Stream(device, card_stream(device, urgent) if device.type == "cuda" else None, self.pinner)

    def launcher(self, device: torch.device) -> Launcher:
        return CardLauncher(device, self.card(device), self.stream(device).cuda)

    def graph_maker(self, device: torch.device) -> Callable[[], Graphs] | None:
        """For graphs that never run at once. They share a pool, since from PyTorch 2.15 on each product under capture
        takes cuBLAS's workspace from it."""
        return partial(Graphs, torch.cuda.graph_pool_handle()) if device.type == "cuda" else None

    def meter(self, lane: int, launcher: Launcher | None) -> Meter:
        return Meter()

    def rates(self, device: torch.device, lane: int = 0) -> Rates:
        return measure_rates(self.stream(device))

    def link_bytes_s(self, device: torch.device, lane: int = 0) -> float:
        """0 for a device without one."""
        return measure_link(self.stream(device)) if device.type == "cuda" else 0.0

    def compare(self, devices: Sequence[torch.device]) -> list[Rates] | None:
        """Each lane's rates, or None if all the lanes share one device and so its link and its arithmetic."""
        return None if len(set(devices)) == 1 else [self.rates(device, lane) for lane, device in enumerate(devices)]

    def total_bytes(self, device: torch.device) -> int:
        return torch.cuda.mem_get_info(device)[1]

    def free_bytes(self, device: torch.device) -> int:
        """The smaller of two figures: under Windows the runtime also counts what it could push out to RAM."""
        free, idle = self.runtime_free_bytes(device), self.idle_bytes(device)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return unused + (free if idle is None else min(free, idle))

    def runtime_free_bytes(self, device: torch.device) -> int:
        return torch.cuda.mem_get_info(device)[0]

    def idle_bytes(self, device: torch.device) -> int | None:
        """NVML's figure of a card's free memory, which takes no context. Some containers hide it."""
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        return None

    def rest(self, device: torch.device) -> None:
        """Free the stacks that the driver keeps for a card's threads. A kernel that needs them brings them back."""
        with self.stream(device).current():
            checked(driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 0))

    def pinnable_bytes(self, device: torch.device, wanted: int) -> int:
        """How much of that the driver pins, found by trying. The caller must have the RAM to spare."""
        stream, buffers, pinned = self.stream(device), [], 0
        while pinned < wanted and (buffer := HostBuffer(step := min(PIN_STEP, wanted - pinned))).pin(stream):
            buffers.append(buffer)
            pinned += step
        return pinned

    def graph_spans(self, primary: torch.device, peer: torch.device) -> bool:
        """Whether one CUDA graph can hold work for both cards, found by trying."""
        first, second = self.stream(primary), self.stream(peer)
        with second.current():
            flag = torch.zeros(1, device=peer)
        second.synchronize()
        try:
            with first.current():
                with Graphs() as graphs:
                    second.wait(first.record())
                    with second.current():
                        flag.fill_(1)
                    first.wait(second.record())
                graphs.replay()
            first.synchronize()
        except RuntimeError:
            return False
        return bool(flag.item())
