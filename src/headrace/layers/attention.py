"""Grouped-query attention, with an output gate, norms, a window or a sparse indexer where a model has them."""

import torch
from torch import Tensor

from headrace.errors import ModelFileError
from headrace.kernels.attention.reference import Axes, CacheLayout, Heads, Indexer, Window
from headrace.kernels.operands import PAGE_TOKENS, Activation, Matrix, Packed, Pages
from headrace.layers.batch import Batch
from headrace.layers.loader import Loader
from headrace.layers.rope import Rope, read_rope
from headrace.sizes import cdiv

CACHE_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.int8}
MAX_WINDOW = 1 << 20


class SelfAttention:
    """With `biased` the projections have biases and the heads sinks. With `norms_values`, keys may serve as values."""

    def __init__(
        self,
        loader: Loader,
        *,
        gated: bool,
        qk_norm: bool,
        compress_ratio: int = 0,
        scale: float | None = None,
        adjacent_pairs: bool = False,
        rounds_ramp: bool = True,
        window: int = 0,
        biased: bool = False,
        norms_values: bool = False,
    ) -> None:
        file = loader.checkpoint
        count = file.integer("attention.head_count")
        shared = file.integer("attention.head_count_kv", count)
        require(loader, 0 < shared <= count and count % shared == 0, "head_count must be a multiple of head_count_kv")
        width = file.integer("attention.key_length", loader.width // count)
        same = width == file.integer("attention.value_length", loader.width // count)
        require(loader, same and width > 0, "key_length and value_length must be equal and above 0")
        require(loader, scale is None or scale >= 0, "attention.scale must not be negative")
        rows = {"attn_q": count * width * (1 + gated), "attn_k": shared * width, "attn_v": shared * width}
        if norms_values and not loader.has("attn_v.weight"):
            both = loader.matrix(loader.width, {name: rows[name] for name in ("attn_q", "attn_k")})
            self.projection = Matrix(both.parts + _rows_from(both, rows["attn_q"]).parts)
        else:
            self.projection = loader.matrix(loader.width, rows, merged="attn_qkv")
        self.bias = _joined_biases(loader, rows) if biased else None
        self.key_value_projection = _rows_from(self.projection, rows["attn_q"])
        self.output = loader.matrix(count * width, {"attn_output": loader.width})
        rope = read_rope(file, width, rounds_ramp=rounds_ramp)
        turns_all = 2 * len(rope.frequencies) == width
        require(loader, qk_norm or turns_all or rope.gain == 1, "YaRN needs a rope.dimension_count of a whole head")
        self.index_projection: Matrix | None
        self.index_projection, indexer = _indexer(loader, compress_ratio, rope) if compress_ratio else (None, None)
        layout = CacheLayout(shared, width, CACHE_TYPES[loader.cache_type])
        ring, pages = _ring(loader, layout, window) if window else (None, loader.pages(layout.nbytes, bool(indexer)))
        self.heads = Heads(
            count=count,
            layout=layout,
            gated=gated,
            scale=(scale or width**-0.5) * (1 if qk_norm else rope.gain**2),
            epsilon=loader.epsilon,
            frequencies=loader.constant(rope.frequencies),
            adjacent_pairs=adjacent_pairs,
            query_norm=_head_norm(loader, "attn_q_norm", width, rope) if qk_norm else None,
            key_norm=_head_norm(loader, "attn_k_norm", width, rope) if qk_norm else None,
            pages=pages,
            indexer=indexer,
            axes=_axes(loader),
            window=ring,
            sinks=loader.floats("attn_sinks.weight", count) if biased else None,
            norms_values=norms_values,
        )

    @property
    def recurrent(self) -> tuple[Tensor, ...]:
        if self.heads.window:
            return (self.heads.window.ring,)
        return (self.heads.indexer.tail,) if self.heads.indexer else ()

    @property
    def pages(self) -> tuple[Pages, ...]:
        if self.heads.window:
            return ()
        return (self.heads.pages, self.heads.indexer.pages) if self.heads.indexer else (self.heads.pages,)

    def __call__(self, batch: Batch, x: Activation) -> Tensor:
        projected, indexed = batch.ops.dense.projections(x, self.projection, self.index_projection)
        if self.bias is not None:
            batch.ops.pointwise.add_bias(projected, self.bias)
        return batch.ops.attention.attend(self.heads, batch.rows, projected, indexed)

    def store(self, batch: Batch, x: Activation) -> None:
        """Only cache the rows, for later ones to attend to."""
        indexed, indexer = self._indexed(batch, x), self.heads.indexer
        raw_keys = indexed[:, -indexer.width :] if indexer and indexed is not None else None
        keys_values = batch.ops.dense.linear(x.half, self.key_value_projection)
        batch.ops.attention.store(self.heads, batch.rows, keys_values, raw_keys)

    def _indexed(self, batch: Batch, x: Activation) -> Tensor | None:
        return batch.ops.dense.precise(x.full, self.index_projection) if self.index_projection else None


def require(loader: Loader, holds: bool, rule: str) -> None:
    if not holds:
        raise ModelFileError(f"{loader.checkpoint.path}: its attention keys cannot be run: {rule}")


def _rows_from(matrix: Matrix, first: int) -> Matrix:
    spans = [(start, part) for start, part in matrix.spans if start + part.rows > first]
    return Matrix(tuple(Packed(part.data[max(0, first - start) :], part.type) for start, part in spans))


def _joined_biases(loader: Loader, rows: dict[str, int]) -> Tensor:
    return torch.cat(
        [loader.floats(f"{name}.bias", count) for name, count in rows.items()], out=loader.zeros(sum(rows.values()))
    )


def _ring(loader: Loader, layout: CacheLayout, tokens: int) -> tuple[Window, Pages]:
    """It is recurrent state, as a delta net's is: a snapshot copies it, and it cannot be rewound."""
    require(loader, tokens <= MAX_WINDOW, f"sliding_window must not exceed {MAX_WINDOW:,}")
    window = Window(tokens, loader.zeros(loader.slots, Window.pages_for(tokens), layout.nbytes, dtype=torch.uint8))
    table = loader.constant(window.addresses(cdiv(loader.context, PAGE_TOKENS)))
    return window, Pages(table, layout.nbytes, offloadable=False)


def _head_norm(loader: Loader, name: str, width: int, rope: Rope) -> Tensor:
    """It carries the RoPE's gain, which the kernels therefore need not know."""
    norm = loader.floats(f"{name}.weight", width)
    norm[: 2 * len(rope.frequencies)] *= rope.gain
    return norm


def _axes(loader: Loader) -> Axes | None:
    if loader.lags is None:
        return None
    sections = loader.checkpoint.integers("rope.dimension_sections")
    require(loader, len(sections) >= 3, "rope.dimension_sections must have the three axes of an image")
    return Axes(loader.lags, *sections[1:3])


def _indexer(loader: Loader, ratio: int, rope: Rope) -> tuple[Matrix, Indexer]:
    keys = ("head_count", "key_length", "top_k")
    heads, width, tokens = (loader.checkpoint.integer(f"attention.indexer.{key}") for key in keys)
    require(loader, heads > 0 and width > 0, "indexer.head_count and indexer.key_length must be above 0")
    require(loader, 2 * len(rope.frequencies) <= width, "rope.dimension_count must fit in the indexer's heads")
    require(
        loader, ratio <= min(tokens, PAGE_TOKENS), f"compress_ratios must not exceed indexer.top_k or {PAGE_TOKENS}"
    )
    dtype = torch.float32 if loader.cache_type == "fp32" else torch.float16
    return loader.matrix(loader.width, {"indexer.q_proj": heads * width, "indexer.k_proj": width}), Indexer(
        heads=heads,
        width=width,
        ratio=ratio,
        budget=tokens // ratio,
        query_norm=_head_norm(loader, "indexer.q_norm", width, rope),
        key_norm=_head_norm(loader, "indexer.k_norm", width, rope),
        dtype=dtype,
        pages=loader.pages(
            cdiv(PAGE_TOKENS, ratio) * width * dtype.itemsize, lookahead=ratio - 1 if PAGE_TOKENS % ratio else 0
        ),
        tail=loader.tail(ratio - 1, width),
    )
