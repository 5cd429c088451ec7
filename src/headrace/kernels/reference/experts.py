"""Routed experts, read through a table of addresses."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from headrace.formats.blocks import BlockType
from headrace.kernels.memory import view_at
from headrace.kernels.operands import BlobLayout, Groups, Packed, Routing
from headrace.kernels.reference.dense import Dense


class Experts:
    row_type = torch.float32  # of the experts' outputs

    def __init__(self, dense: Dense) -> None:
        self.dense = dense

    def route(self, logits: Tensor, out: Routing) -> None:
        """The K best of logits ([T, experts], rows may be strided), the lower index on a tie, and their softmax."""
        best = logits.sort(dim=1, descending=True, stable=True)
        choices = out.experts.shape[1]
        out.experts.copy_(best.indices[:, :choices])
        out.weights.copy_(best.values[:, :choices].softmax(1))

    def group(self, routing: Routing, experts: int) -> Groups:
        chosen, pairs = routing.experts.flatten().sort(stable=True)
        bounds = torch.arange(experts + 1, dtype=torch.int32, device=chosen.device)
        return Groups(pairs.int(), torch.searchsorted(chosen, bounds, out_int32=True))

    def multiply(self, x: Tensor, groups: Groups, layout: BlobLayout, table: Tensor, span: range, out: Tensor) -> None:
        """Write out[t, j] = expert(x[t]) for every pair whose expert is in `span`. x is [T, N] and out [T, K, N].

        table is int64 [experts, 3]: where each one's gate, up and down rows start. It is not read for an expert
        without pairs. A pair's result does not depend on where its expert lies, or on the span.
        """
        starts, addresses = groups.starts.tolist(), table.tolist()

        def matrix(address: int, block: BlockType, rows: int) -> Tensor:
            data = view_at(address, block.nbytes(layout.width * layout.hidden), x.device)
            return self.dense.expand(Packed(data.view(rows, -1), block))

        for expert in span:
            pairs = groups.pairs[starts[expert] : starts[expert + 1]].long()
            if len(pairs):
                gate, up, down = addresses[expert]
                inputs = x[pairs // out.shape[1]].float()
                hidden = silu(inputs @ matrix(gate, layout.gate, layout.hidden).T)
                hidden *= inputs @ matrix(up, layout.up, layout.hidden).T
                out.flatten(0, 1)[pairs] = (hidden @ matrix(down, layout.down, layout.width).T).to(out.dtype)
