"""Hand-offs by a card's processors. The copy engine would queue them behind expert blobs."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Launcher
from headrace.kernels.blocks.tiles import row_threads
from headrace.kernels.operands import Routing
from headrace.kernels.transfer.reference import Transfer
from headrace.sizes import cdiv

# Each may follow a wait for another card's event, and an early start is only defined after a kernel on the same card.
CARRY, PICK, WEIGH, ADD = (
    CudaKernel("transfer/transfer.cu", name, overlaps=False) for name in ("carry", "pick", "weigh", "add")
)
CARRY_BLOCKS = 48  # enough to fill a link, and few enough to leave the card to other streams
TYPES = {torch.float16: "u16", torch.float32: "float"}


class CardTransfer(Transfer):
    """Widths must be multiples of 4."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def carry(self, x: Tensor, routing: Routing, to_x: Tensor, to_routing: Routing) -> None:
        fours = x.numel() // 4
        self.launcher.cuda(
            CARRY,
            (min(CARRY_BLOCKS, cdiv(fours, 512)) + 1,),
            512,
            *(x, routing.experts, routing.weights, to_x, to_routing.experts, to_routing.weights),
            *(fours, routing.experts.numel()),
            In=TYPES[x.dtype],
            Out=TYPES[to_x.dtype],
        )

    def pick(self, rows: Tensor, experts: Tensor, span: range, out: Tensor) -> None:
        pairs, width = experts.numel(), rows.shape[-1]
        grid, args = (min(pairs, self.launcher.card.processors),), (rows, experts, out, pairs, width)
        self.launcher.cuda(
            PICK, grid, row_threads(width), *args, span.start, span.stop, In=TYPES[rows.dtype], Out=TYPES[out.dtype]
        )

    def weigh(
        self, rows: Tensor, routing: Routing, span: range, start: Tensor | None, out: Tensor, ones: Tensor | None = None
    ) -> None:
        tokens, choices, width = rows.shape
        self.launcher.cuda(
            WEIGH,
            (min(tokens, self.launcher.card.processors),),
            row_threads(width),
            *(rows, routing.experts, routing.weights, start, out, ones, tokens, width, span.start, span.stop),
            In=TYPES[rows.dtype],
            Start=TYPES[(out if start is None else start).dtype],
            Out=TYPES[out.dtype],
            CHOICES=choices,
            PARTS=out.shape[1],
        )

    def add(self, first: Tensor, second: Tensor, out: Tensor) -> None:
        fours = out.numel() // 4
        grid = (min(self.launcher.card.processors, cdiv(fours, 512)),)
        self.launcher.cuda(
            ADD, grid, 512, first, second, out, fours, First=TYPES[first.dtype], Second=TYPES[second.dtype]
        )
