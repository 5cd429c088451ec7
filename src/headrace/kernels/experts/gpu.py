"""Routed experts on a card, read where they lie."""

from typing import Any

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.formats.blocks import BlockType
from headrace.kernels.blocks.gpu import small_book
from headrace.kernels.blocks.tiles import QUANTIZED_BYTES, grouped_shape, routed_shape
from headrace.kernels.dense.gpu import CardDense, Float32Dense
from headrace.kernels.experts.reference import Experts, gated
from headrace.kernels.operands import (
    PATIENCE_MS,
    PLAIN,
    BiasedRule,
    BlobLayout,
    ExpertTerms,
    Groups,
    LayerSlots,
    MissBuffer,
    Routing,
    SlotTable,
)
from headrace.sizes import cdiv

ROUTE = CudaKernel("experts/routing.cu", "route")
ROUTE_BIASED = CudaKernel("experts/routing.cu", "route_biased")
GROUP = CudaKernel("experts/routing.cu", "group")
LOOK_UP = CudaKernel("experts/routing.cu", "look_up")
LIST_TASKS = CudaKernel("experts/routing.cu", "list_tasks")
LIST_FEW = CudaKernel("experts/routing.cu", "list_few")
GROUPED = CudaKernel("experts/grouped.cu", "grouped")
ROUTED = CudaKernel("experts/routed.cu", "routed")
GROUPED_FLOAT32 = CudaKernel("experts/float32.cu", "grouped_float32")

TASK_BYTES = 56
FEW_PAIRS = 24  # for each expert, on average
GROUPED_TOGETHER = 16  # experts whose pairs one block sorts


class Float32Experts(Experts):
    dense: Float32Dense

    def multiply(
        self,
        x: Tensor,
        groups: Groups,
        layout: BlobLayout,
        table: Tensor,
        span: range,
        out: Tensor,
        terms: ExpertTerms = PLAIN,
    ) -> None:
        def product(inputs: Tensor, part: int, block: BlockType, result: Tensor) -> Tensor:
            rows = result.shape[-1]
            self.dense.launcher.cuda(
                GROUPED_FLOAT32,
                (len(span), cdiv(rows, 64)),
                64,
                *(inputs, groups.pairs, groups.starts, table, self.dense.books[block], result),
                *(span.start, part, len(groups.pairs) // len(inputs), *terms.affines[part]),
                F=block.name,
                ROWS=rows,
                COLUMNS=inputs.shape[1],
            )
            return result

        gate = product(x, 0, layout.gate, x.new_empty(len(groups.pairs), layout.hidden))
        product(gated(gate, product(x, 1, layout.up, torch.empty_like(gate)), terms.gating), 2, layout.down, out)


class CardExperts(Experts):
    row_type = torch.float16

    def __init__(self, dense: CardDense, tickets: Tensor) -> None:
        """`tickets` is an int32 that holds 0, for the grouped kernel alone."""
        super().__init__(dense)
        self.launcher, self.scratch, self.books, self.tickets = dense.launcher, dense.scratch, dense.books, tickets

    def route(self, logits: Tensor, out: Routing) -> None:
        (count, experts), choices = logits.shape, out.experts.shape[1]
        args = (logits, out.experts, out.weights, count, logits.stride(0))
        self.launcher.cuda(ROUTE, (cdiv(count, 4),), 128, *args, EXPERTS=experts, CHOICES=choices)

    def route_biased(self, logits: Tensor, rule: BiasedRule, out: Routing) -> None:
        args = logits, logits.stride(0), rule.bias, rule.total, out.experts, out.weights
        self.launcher.cuda(
            ROUTE_BIASED, (len(logits),), 32, *args, EXPERTS=len(rule.bias), CHOICES=out.experts.shape[1]
        )

    def group(self, routing: Routing, experts: int) -> Groups:
        count = routing.experts.numel()
        groups = Groups(
            self.scratch.empty(count, dtype=torch.int32), self.scratch.empty(experts + 1, dtype=torch.int32)
        )
        args = (routing.experts, groups.pairs, groups.starts, count, experts)
        self.launcher.cuda(GROUP, (experts // GROUPED_TOGETHER + 1,), 1024, *args, OWN=GROUPED_TOGETHER)
        return groups

    def multiply(
        self,
        x: Tensor,
        groups: Groups,
        layout: BlobLayout,
        table: Tensor,
        span: range,
        out: Tensor,
        terms: ExpertTerms = PLAIN,
    ) -> None:
        """In a short sub-chunk, an expert with few tokens has the bits of `integer.expert`.

        It is left out if its address is 0, which it may be if it has no tokens outside the first such sub-chunk.
        """
        card, choices = self.launcher.card, out.shape[1]
        few = groups.short[0] if groups.short else slice(0, 0)

        def product(inputs: Tensor, blocks: tuple[BlockType, ...], result: Tensor) -> None:
            shape = grouped_shape(card, blocks[0], blocks[-1], len(groups.pairs) <= FEW_PAIRS * len(table))
            self.launcher.cuda(
                GROUPED,
                (shape.blocks * card.processors,),
                32 * shape.warps,
                *(inputs, groups.pairs, groups.starts, table, self.books[blocks[0]], self.books[blocks[-1]]),
                *(result, self.tickets, span.start, span.stop, choices, few.start * choices, few.stop * choices),
                *_affines(blocks, terms),
                shared=shape.shared,
                **_product_constants(blocks, inputs.shape[1], terms),
                ROWS=result.shape[-1],
                WARPS=shape.warps,
                TOKENS=shape.tokens,
                BLOCKS=shape.blocks,
            )

        with self.scratch.scope():
            hidden = self.scratch.empty(len(groups.pairs), layout.hidden, dtype=torch.float16)
            product(x, (layout.gate, layout.up), hidden)
            product(hidden, (layout.down,), out)
        for rows in groups.short:
            with self.scratch.scope():
                tasks, own = self.scratch.empty(len(span), TASK_BYTES, dtype=torch.uint8), x[rows]
                quantized, blocks = self._quantized(*own.shape), cdiv(max(32 * len(span), own.numel()), 128)
                args = groups.pairs, groups.starts, table, tasks, span.start, span.stop
                pairs = rows.start * choices, rows.stop * choices, choices
                self.launcher.cuda(LIST_FEW, (blocks,), 128, *args, *pairs, own, quantized, own.numel())
                self._multiply_integers(quantized, tasks, layout, terms, out[rows])

    def _quantized(self, rows: int, columns: int) -> Tensor:
        return self.scratch.empty(rows, columns // 32, QUANTIZED_BYTES, dtype=torch.uint8)

    def _multiply_integers(
        self,
        x: Tensor,
        tasks: Tensor,
        layout: BlobLayout,
        terms: ExpertTerms,
        out: Tensor,
        host: MissBuffer | None = None,
    ) -> None:
        def product(inputs: Tensor, blocks: tuple[BlockType, ...], offsets: tuple[int, ...], result: Tensor) -> None:
            rows, columns = (layout.width, layout.hidden) if result is out else (layout.hidden, layout.width)
            shape = routed_shape(self.launcher.card, blocks, rows, columns, len(x))
            self.launcher.cuda(
                ROUTED,
                (rows // shape.rows, len(tasks)),
                32 * shape.warps,
                *(inputs, tasks, *(small_book(self.books, blocks[i]) for i in (0, -1)), result),
                *(offsets[0], offsets[-1], *((host.words, host.rows) if host else (None, None)), PATIENCE_MS),
                *_affines(blocks, terms),
                shared=shape.shared,
                **_product_constants(blocks, columns, terms),
                **shape.constants,
            )

        hidden = self._quantized(len(out) * out.shape[1], layout.hidden)
        product(x, (layout.gate, layout.up), layout.offsets[:2], hidden)
        product(hidden, (layout.down,), layout.offsets[2:], out)


class DecodeExperts(CardExperts):
    """Whoever looks the experts up, a pair's result has the bits of `integer.expert`."""

    def multiply(
        self,
        x: Tensor,
        groups: Groups,
        layout: BlobLayout,
        table: Tensor,
        span: range,
        out: Tensor,
        terms: ExpertTerms = PLAIN,
    ) -> None:
        """The table must point at blobs."""
        with self.scratch.scope():
            tasks = self.scratch.empty(len(groups.pairs), TASK_BYTES, dtype=torch.uint8)
            args = groups.pairs, groups.starts, table, tasks, len(table), span.start, span.stop, out.shape[1]
            quantized, blocks = self._quantized(*x.shape), cdiv(max(len(table), x.numel()), 128)
            self.launcher.cuda(LIST_TASKS, (blocks,), 128, *args, x, quantized, x.numel())
            self._multiply_integers(quantized, tasks, layout, terms, out)

    def fetch_and_multiply(
        self,
        x: Tensor,
        routing: Routing,
        table: SlotTable,
        layer: LayerSlots,
        out: Tensor,
        host: MissBuffer | None = None,
        terms: ExpertTerms = PLAIN,
    ) -> None:
        """A decode step's experts in kernels alone: look each up, evict for the misses, fetch them, and multiply.

        The routing need not be settled. A thread must be serving `host`, which is needed if some are not pinned.
        """
        count, routing = routing.experts.numel(), routing if routing.rule is None else self.settled(routing)
        tasks, quantized = self.scratch.empty(count, TASK_BYTES, dtype=torch.uint8), self._quantized(*x.shape)
        self.launcher.cuda(
            LOOK_UP,
            (1 + cdiv(x.numel(), 1024),),
            1024,
            *(routing.logits, 0 if routing.logits is None else routing.logits.stride(0)),
            *(routing.experts, routing.weights, tasks, table.slots, table.owners, table.scores, table.addresses),
            *(table.host_addresses, table.gain, table.tallies[layer.layer], count, layer.base),
            *(layer.owned.start, layer.owned.stop, layer.slots.start, layer.slots.stop),
            *(x, quantized, x.numel()),
            *((host.words, host.posted, host.handed, host.x, host.blobs) if host else (None,) * 5),
            *(layer.layout.nbytes, layer.layer, host.first if host else 0, PATIENCE_MS),
            EXPERTS=layer.experts,
            CHOICES=out.shape[1],
        )
        self._multiply_integers(quantized, tasks, layer.layout, terms, out, host)


def _affines(blocks: tuple[BlockType, ...], terms: ExpertTerms) -> tuple[Tensor | None, ...]:
    gate, up, down = terms.affines
    return (*gate, *up) if len(blocks) == 2 else (*down, *down)


def _product_constants(blocks: tuple[BlockType, ...], columns: int, terms: ExpertTerms) -> dict[str, Any]:
    is_gated, is_affine = len(blocks) == 2, any(each is not None for each in _affines(blocks, terms))
    shape = {"A": blocks[0].name, "B": blocks[-1].name, "GATED": is_gated, "COLUMNS": columns}
    return shape | {"GATING": int(terms.gating) * is_gated, "AFFINE": is_affine}
