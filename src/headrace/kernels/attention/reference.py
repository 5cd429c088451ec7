"""Causal attention over paged keys and values, which a window or an indexer may restrict to some of the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, inf

import torch
from torch import Tensor

from headrace.device.memory import view_at
from headrace.kernels.operands import PAGE_TOKENS, Pages, Rows, Span
from headrace.sizes import cdiv

SLAB_SCORES = 1 << 24  # computed at a time
HALF_MAX = 65504.0
RING_SLACK = 64  # rows that a window's ring takes at once, at the least. No kernel's tile of keys is longer.
MAX_SCALE = 515.5  # 127 times it is still a float16


@dataclass(frozen=True)
class CacheLayout:
    """A page is [heads, PAGE_TOKENS, 2, width], each key before its value, so that a block's tokens are adjacent.

    int8 codes are followed by their float16 scales, in the same order, one for each `group` values.
    With `latent`, a token has only a key. Its first `latent` values are normed and are its value. The rest turn.
    """

    heads: int
    width: int
    dtype: torch.dtype
    latent: int = 0

    @property
    def parts(self) -> int:
        return 1 if self.latent else 2

    @property
    def value_width(self) -> int:
        return self.latent or self.width

    @property
    def group(self) -> int:
        return gcd(self.width, 32)

    @property
    def values(self) -> int:
        return self.heads * PAGE_TOKENS * self.parts * self.width

    @property
    def nbytes(self) -> int:
        return self.values * self.dtype.itemsize + (2 * self.values // self.group if self.dtype == torch.int8 else 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexer:
    heads: int
    width: int
    ratio: int  # tokens a block
    budget: int  # blocks that a query sees, besides the open one
    query_norm: Tensor
    key_norm: Tensor
    dtype: torch.dtype
    pages: Pages  # [ceil(PAGE_TOKENS / ratio), width]: the pooled keys of the blocks that start in the page
    tail: Tensor  # the last raw keys, as `Loader.tail` lays them out


@dataclass(frozen=True, eq=False)
class Window:
    """A query sees only the last `tokens` keys. A slot's table then goes round and round the pages of its ring."""

    tokens: int
    ring: Tensor  # uint8 [slots, pages, bytes of a page]

    @staticmethod
    def pages_for(tokens: int) -> int:
        return cdiv(tokens + RING_SLACK - 1, PAGE_TOKENS)

    def addresses(self, pages: int) -> Tensor:
        """The table, on the CPU."""
        slots, length, nbytes = self.ring.shape
        return self.ring.data_ptr() + nbytes * (length * torch.arange(slots)[:, None] + torch.arange(pages) % length)


@dataclass(frozen=True, eq=False)
class Axes:
    """RoPE by time, row and column, for a model that sees images. Each of the three lags behind the cache's position.

    Pair i turns by the row if i % 3 is 1 and i < 3 * rows, by the column likewise, and otherwise by the time.
    """

    lags: Tensor  # int32 [slots, all the positions of a page table, 3]
    rows: int
    columns: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Heads:
    """One layer's attention: its shape, its small weights and its state."""

    count: int
    layout: CacheLayout
    gated: bool
    scale: float
    epsilon: float
    frequencies: Tensor  # float32, one for each pair of values that RoPE turns
    adjacent_pairs: bool
    query_norm: Tensor | None
    key_norm: Tensor | None
    pages: Pages
    indexer: Indexer | None = None
    window: Window | None = None
    axes: Axes | None = None
    sinks: Tensor | None = None  # float32: each head's softmax has this further logit, without a value
    norms_values: bool = False  # by their RMS alone

    @property
    def query_columns(self) -> int:
        """A head's gate follows its query."""
        return self.count * self.layout.width * (1 + self.gated)

    def pieces(self, rows: Rows) -> Iterator[tuple[slice, Rows]]:
        """As many of a prompt's rows at a time as can be stored before any of them attends."""
        most = self.window.ring.shape[1] * PAGE_TOKENS - self.window.tokens + 1 if self.window else len(rows)
        if rows.span is None or len(rows) <= most:
            yield slice(None), rows
            return
        for first in range(0, len(rows), most):
            own = slice(first, first + most)
            yield own, Rows(rows.slots[own], rows.positions[own], Span(rows.span.slot, rows.span.start + first))


class Attention:
    def store(self, heads: Heads, rows: Rows, keys_values: Tensor, raw_keys: Tensor | None) -> None:
        """Cache [T, all keys | all values], and the indexer's [T, width]. Rows of either may be strided."""
        layout = heads.layout
        keys, *values = keys_values.unflatten(1, (layout.parts, layout.heads, -1)).unbind(1)
        values = [_normed(heads, each) if heads.norms_values else each for each in values]
        turns = rotary_positions(heads, rows.slots, rows.positions)
        pairs = torch.stack([_prepared(heads, keys, heads.key_norm, turns), *values], dim=2)
        for run, span in rows.runs():
            _write_pairs(heads, span, pairs[run].transpose(0, 1))
            if raw_keys is not None:
                _pool(heads, span, raw_keys[run])

    def attend(self, heads: Heads, rows: Rows, projected: Tensor, indexed: Tensor | None) -> Tensor:
        """Store the rows, then attend. The result, [T, heads * width], is fit only as the input of `linear`.

        projected is [T, queries | keys | values], and indexed [T, the indexer's queries | its raw key].
        """
        parts = [
            _attend(heads, some, projected[own], None if indexed is None else indexed[own])
            for own, some in heads.pieces(rows)
        ]
        return torch.cat(parts)


def _attend(heads: Heads, rows: Rows, projected: Tensor, indexed: Tensor | None) -> Tensor:
    layout, indexer = heads.layout, heads.indexer
    raw_keys = indexed[:, -indexer.width :] if indexer and indexed is not None else None
    Attention().store(heads, rows, projected[:, heads.query_columns :], raw_keys)
    both = projected[:, : heads.query_columns].unflatten(1, (layout.heads, -1, 1 + heads.gated, layout.width))
    turns = rotary_positions(heads, rows.slots, rows.positions)
    queries = _prepared(heads, both[..., 0, :], heads.query_norm, turns) * heads.scale
    out = queries.new_empty(*queries.shape[:-1], layout.value_width)
    for run, span in rows.runs():
        end = span.start + run.stop - run.start
        reach = heads.window.tokens if heads.window else end
        keys = torch.arange(start := max(0, span.start + 1 - reach), end, device=out.device)
        cached = [torch.cat(parts, 1) for parts in zip(*_page_parts(heads, span.slot, start, end), strict=True)]
        pooled = pooled_keys(indexer, span.slot, end // indexer.ratio) if indexer else None
        slab = max(1, SLAB_SCORES // (len(keys) * heads.count))
        for first in range(run.start, run.stop, slab):
            some = slice(first, min(first + slab, run.stop))
            positions = rows.positions[some]
            visible = (keys <= positions[:, None]) & (keys > positions[:, None] - reach)
            if indexer and indexed is not None and pooled is not None:
                scores = block_scores(heads, indexed[some], turns[some], pooled)
                chosen = best_blocks(scores, positions, indexer)
                visible[:, : len(pooled) * indexer.ratio] &= chosen.repeat_interleave(indexer.ratio, dim=1)
            out[some] = _weighted_values(heads, queries[some], cached, visible)
    return (out * both[..., 1, :].sigmoid() if heads.gated else out).flatten(1)


def rotary_positions(heads: Heads, slots: Tensor | int, positions: Tensor) -> Tensor:
    """[T, pairs], or [T] where all pairs turn alike."""
    if (axes := heads.axes) is None:
        return positions
    ends = 0, 3 * axes.rows, 3 * axes.columns
    chosen = [pair % 3 * (pair < ends[pair % 3]) for pair in range(len(heads.frequencies))]
    return positions[:, None] - axes.lags[slots, positions][:, chosen]


def block_scores(heads: Heads, indexed: Tensor, positions: Tensor, pooled: Tensor) -> Tensor:
    """[T, blocks], less the constant factor, which changes no rank."""
    assert heads.indexer
    queries = indexed.unflatten(1, (-1, heads.indexer.width))[:, :-1]
    return (_prepared(heads, queries, heads.indexer.query_norm, positions) @ pooled.T).relu().sum(1)


def best_blocks(scores: Tensor, positions: Tensor, indexer: Indexer) -> Tensor:
    """bool [T, blocks]. A block that is not yet full at a row's position does not compete, and counts as chosen."""
    unfilled = torch.arange(scores.shape[1], device=scores.device) >= ((positions + 1) // indexer.ratio)[:, None]
    order = scores.masked_fill(unfilled, -inf).argsort(dim=1, descending=True, stable=True)
    return unfilled.scatter(1, order[:, : indexer.budget], True)


def pooled_keys(indexer: Indexer, slot: int, blocks: int) -> Tensor:
    parts = list(_pooled_parts(indexer, slot, 0, blocks))
    return torch.cat(parts).float() if parts else indexer.tail.new_empty(0, indexer.width)


def _normed(heads: Heads, x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + heads.epsilon)


def _prepared(heads: Heads, x: Tensor, norm: Tensor | None, positions: Tensor) -> Tensor:
    """The RMS norm and RoPE of [T, ..., width]. Angles are rounded to float32, as they were in training."""
    if norm is not None:
        x = torch.cat([_normed(heads, x[..., : len(norm)]) * norm, x[..., len(norm) :]], -1)
    latent, x = x[..., : heads.layout.latent], x[..., heads.layout.latent :]
    pairs = len(heads.frequencies)
    angles = positions.float().view(len(x), *[1] * (x.dim() - 2), -1) * heads.frequencies
    cos, sin, axis = angles.cos(), angles.sin(), -1 if heads.adjacent_pairs else -2
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if heads.adjacent_pairs else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    return torch.cat([latent, turned, x[..., 2 * pairs :]], -1)


def _weighted_values(heads: Heads, queries: Tensor, cached: list[Tensor], visible: Tensor) -> Tensor:
    """queries is [T, key heads, queries a key head, width], and visible [T, tokens]."""
    tokens = visible.any(0).nonzero()[:, 0]
    pairs, *scales = (part.index_select(1, tokens).float() for part in cached)
    if scales:
        pairs = (pairs.unflatten(-1, (scales[0].shape[-1], -1)) * scales[0][..., None]).flatten(-2)
    scores = torch.einsum("thgd,hnd->htgn", queries, pairs[:, :, 0])
    scores.masked_fill_(~visible[:, None, tokens], -inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks.view(len(scores), 1, -1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : len(tokens)]
    return torch.einsum("htgn,hnd->thgd", weights, pairs[:, :, -1, : heads.layout.value_width])


def _pieces(pages: Pages, slot: int, start: int, end: int) -> Iterator[tuple[Tensor, int, int, int]]:
    """The pages that hold these tokens: each one's bytes, its first token, and the part of the range in it."""
    first = start // PAGE_TOKENS
    for index, address in enumerate(pages.table[slot, first : cdiv(end, PAGE_TOKENS)].tolist(), first):
        base = index * PAGE_TOKENS
        yield view_at(address, pages.nbytes, pages.table.device), base, max(start, base), min(end, base + PAGE_TOKENS)


def _page_parts(heads: Heads, slot: int, start: int, end: int) -> Iterator[list[Tensor]]:
    """For each page, views [heads, tokens, parts, ...] of its values, and of their scales if there are any."""
    layout = heads.layout
    for page, base, low, high in _pieces(heads.pages, slot, start, end):
        parts = [page.view(layout.dtype)[: layout.values]]
        if layout.dtype == torch.int8:
            parts.append(page[layout.values :].view(torch.float16))
        yield [part.view(layout.heads, PAGE_TOKENS, layout.parts, -1)[:, low - base : high - base] for part in parts]


def _pooled_parts(indexer: Indexer, slot: int, first: int, last: int) -> Iterator[Tensor]:
    ratio = indexer.ratio
    for page, base, low, high in _pieces(indexer.pages, slot, first * ratio, last * ratio):
        before = cdiv(base, ratio)
        yield page.view(indexer.dtype).view(-1, indexer.width)[cdiv(low, ratio) - before : cdiv(high, ratio) - before]


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if dtype == torch.float32 else x.clamp(-HALF_MAX, HALF_MAX).half()


def _write_pairs(heads: Heads, span: Span, pairs: Tensor) -> None:
    """pairs is [heads, tokens, parts, width]."""
    sources = [_narrowed(pairs, heads.layout.dtype)]
    if heads.layout.dtype == torch.int8:
        groups = pairs.unflatten(-1, (-1, heads.layout.group))
        scales = (groups.abs().amax(-1) / 127).clamp(max=MAX_SCALE).half()
        sources = [(groups / scales[..., None]).nan_to_num().round().clamp(-127, 127).flatten(-2), scales]
    done = 0
    for parts in _page_parts(heads, span.slot, span.start, span.start + pairs.shape[1]):
        count = parts[0].shape[1]
        for part, source in zip(parts, sources, strict=True):
            part.copy_(source[:, done : done + count])
        done += count


def _pool(heads: Heads, span: Span, raw_keys: Tensor) -> None:
    """Write the key of each block that these tokens fill, and keep the last raw keys."""
    indexer = heads.indexer
    assert indexer
    ratio, tail, end = indexer.ratio, indexer.tail[span.slot], span.start + len(raw_keys)
    first, last = span.start // ratio, end // ratio
    positions = torch.arange(first * ratio, end, device=tail.device)
    raw = torch.cat([tail[positions[: span.start % ratio] % len(tail)], raw_keys])
    tail[positions[-len(tail) :] % len(tail)] = raw[-len(tail) :]
    if filled := (last - first) * ratio:
        means = raw[:filled].unflatten(0, (-1, ratio)).mean(1)
        turns = rotary_positions(heads, span.slot, positions[:filled:ratio])
        keys = _narrowed(_prepared(heads, means, indexer.key_norm, turns), indexer.dtype)
        parts = list(_pooled_parts(indexer, span.slot, first, last))
        for part, source in zip(parts, keys.split([len(part) for part in parts]), strict=True):
            part.copy_(source)
