"""Sees to it that a model's reasoning ends in an answer."""

import sys
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto

from headrace.chat.events import CallEnd
from headrace.chat.parser import ReplyForm, ReplyParser
from headrace.formats.tokenizer import Tokenizer
from headrace.sizes import cdiv

MAX_ANSWER_ROOM = 4096  # a quarter of the output limit is kept for the answer, up to this many tokens
MAX_BLANK_TOKENS = 16  # for which a stop is forbidden, while the answer is still blank


class _Phase(Enum):
    START = auto()  # the model may yet open a think block
    REASONING = auto()
    BLANK = auto()  # the block is closed, and only white space has followed
    ANSWER = auto()


class ReasoningSteering:
    """A `request.Steering` that closes the think block at its budget, or in the place of a stop.

    `budget` counts the closing tag too. With `is_bound`, a grammar has the say once the block is closed.
    """

    def __init__(
        self, tokenizer: Tokenizer, form: ReplyForm, *, max_tokens: int, budget: int | None, is_bound: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._form = form
        self._is_bound = is_bound
        self._think = think = form.call_form.think
        self._decoder = form.decoder(tokenizer)
        self._open, self._close = form.think_tags
        self._closing = tokenizer.encode(think.closer, special=True)
        self._gap = [] if is_bound else tokenizer.encode(think.gap, special=True)
        # A model that is left free to call may reason on instead. The second closing has all of the gap.
        self._first_gap = tokenizer.encode(think.gap_before_call, special=True) if form.tools and not is_bound else []
        most = max_tokens - min(cdiv(max_tokens, 4), MAX_ANSWER_ROOM) - len(self._gap)
        self._left = (most if budget is None else min(most, budget)) - len(self._closing)  # until the closing begins
        self._phase = _Phase.REASONING if form.in_reasoning else _Phase.START
        self._pieces: list[str] = []
        self._tail = ""
        self._forced: deque[int] = deque()
        self._blanks_left: int | None = None  # set once the model has been kept from stopping
        self._close_if_due()

    def free_tokens(self) -> int:
        if self._forced or self._forbids_stop:
            return 0
        return max(self._left, 1) if self._phase in (_Phase.START, _Phase.REASONING) else sys.maxsize

    def allowed(self) -> bytes | None:
        if self._forced:
            return self._mask(1 << self._forced[0])
        if self._forbids_stop:
            tags = (self._tokenizer.markers.get(tag) for tag in (self._think.open_token, self._think.close_token))
            forbidden = {*self._tokenizer.stop_ids, *(token for token in tags if token is not None)}
            return self._mask((1 << self._tokenizer.vocab_size) - 1 & ~sum(1 << token for token in forbidden))
        return None

    def instead_of_stop(self) -> int | None:
        is_unanswered = self._phase is _Phase.REASONING or (self._phase is _Phase.BLANK and self._blanks_left is None)
        if not is_unanswered or self._ends_in_call():
            return None
        if self._phase is _Phase.REASONING:
            self._force_closing()
        else:
            self._force(self._tokenizer.encode("\n\n", special=False))
        return self._forced[0]

    def advance(self, token: int) -> None:
        if self._phase is _Phase.ANSWER:
            return
        self._left -= 1
        if self._forced:
            self._forced.popleft()
        elif self._blanks_left:
            self._blanks_left -= 1
        self._pieces.append(piece := self._decoder.push(token))
        self._follow(piece)
        self._close_if_due()

    @property
    def _forbids_stop(self) -> bool:
        return self._phase is _Phase.BLANK and bool(self._blanks_left)

    def _follow(self, piece: str) -> None:
        text = self._tail + piece
        if self._phase is _Phase.START:
            if text.startswith(self._open):
                self._phase = _Phase.REASONING
            elif not self._open.startswith(text):
                self._phase = _Phase.ANSWER
        if self._phase is _Phase.REASONING and self._close in text:
            self._phase = _Phase.ANSWER if self._is_bound else _Phase.BLANK
            piece = text.partition(self._close)[2]
        if self._phase is _Phase.BLANK and piece.strip():
            self._phase = _Phase.ANSWER
        if self._phase is _Phase.ANSWER:
            self._forced.clear()
        self._tail = text[-len(self._close) :]

    def _close_if_due(self) -> None:
        if self._phase is _Phase.REASONING and self._left <= 0 and not self._forced and not self._decoder.in_header:
            self._force_closing()

    def _force_closing(self) -> None:
        self._force(self._closing + (self._first_gap or self._gap))
        self._first_gap = []

    def _force(self, tokens: Iterable[int]) -> None:
        self._forced.extend(tokens)
        self._blanks_left = MAX_BLANK_TOKENS

    def _ends_in_call(self) -> bool:
        """A call at the end of the reasoning is the reply, if the turn ends there."""
        if not self._form.tools:
            return False
        parser = ReplyParser(self._form)
        parser.feed("".join(self._pieces))
        parser.close(cut_short=False)
        return CallEnd(whole=True) in parser.take()

    def _mask(self, bits: int) -> bytes:
        return bits.to_bytes(cdiv(self._tokenizer.vocab_size, 8), "little")
