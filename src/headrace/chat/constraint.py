"""Holds a model's output to a grammar, token by token."""

import threading
from collections.abc import Sequence
from copy import copy, deepcopy

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headrace.chat.conversation import Conversation
from headrace.chat.grammar import gbnf_grammar, reply_grammar
from headrace.chat.parser import ReplyForm
from headrace.chat.trial import PARSER_LIMITS, error_of
from headrace.chat.triggers import Trigger, trigger_for
from headrace.errors import HeadraceError
from headrace.formats.tokenizer import Tokenizer
from headrace.request import Constraint
from headrace.sizes import cdiv


class Constraints:
    """Makes each request's constraint. Safe from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def build(self, conversation: Conversation, form: ReplyForm) -> Constraint | None:
        """A schema or a forced call binds the whole reply. Strict tools bind it from the model's first call on."""
        is_forced = conversation.must_call or conversation.schema is not None
        trigger = None if is_forced else trigger_for(self._tokenizer, form)
        if not is_forced and trigger is None:
            return None
        if conversation.answer_prefix and is_forced:
            raise HeadraceError("a schema or a forced tool cannot follow the start of an answer: end with a user turn")
        return self._constraint(reply_grammar(conversation, form), form, trigger)

    def from_gbnf(self, gbnf: str, form: ReplyForm) -> Constraint:
        """A grammar in llama.cpp's notation binds all of the reply after its reasoning."""
        return self._constraint(gbnf_grammar(gbnf, form), form, trigger=None)

    def _constraint(self, grammar: str, form: ReplyForm, trigger: Trigger | None) -> Constraint:
        markers, think = self._tokenizer.markers, form.call_form.think
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0, limits=PARSER_LIMITS)
        _check(matcher)
        think_close = markers.get(think.close_token)
        if form.in_reasoning and think_close is None:
            raise HeadraceError("this model's reasoning cannot be told from its answer: turn reasoning off")
        return _Grammar(
            matcher,
            self._tokenizer,
            trigger=trigger,
            think_open=markers.get(think.open_token) if form.reasons and think_close is not None else None,
            think_close=think_close,
            in_reasoning=form.in_reasoning,
            reasoning_mask=self._all_but_stops() if trigger is None else None,
        )

    def _all_but_stops(self) -> bytes:
        bits = (1 << self._vocab_size) - 1 - sum(1 << token for token in self._tokenizer.stop_ids)
        return bits.to_bytes(cdiv(self._vocab_size, 32) * 4, "little")

    def _vocabulary(self) -> LLTokenizer:
        """Built at first use, since it takes about a second for a large vocabulary."""
        with self._lock:
            if self._index is None:
                if not self._tokenizer.stop_ids:
                    raise HeadraceError("the model has no stop token, so a schema cannot be enforced")
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocab_size))
                self._index = LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stop_ids))
            return self._index


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for. It takes a token that begins with 0xFF as a marker."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        markers = {*tokenizer.markers.values(), *tokenizer.stop_ids}
        self.tokens = [b"\xff" * (token in markers) + tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), special=False)


class _Grammar:
    """A `request.Lookahead`. Reasoning is free, and so is the text before the trigger, if there is one."""

    def __init__(
        self,
        matcher: LLMatcher,
        tokenizer: Tokenizer,
        *,
        trigger: Trigger | None,
        think_open: int | None,
        think_close: int | None,
        in_reasoning: bool,
        reasoning_mask: bytes | None,
    ) -> None:
        self._matcher, self._unused = matcher, matcher.deep_copy()
        self._consumed: list[int] = []
        self._tokenizer = tokenizer
        self._trigger = trigger
        self._think_open = think_open  # until the first token, which may open a think block
        self._think_close = think_close
        self._in_reasoning = in_reasoning
        self._reasoning_mask = reasoning_mask

    def allowed(self) -> bytes | None:
        if self._in_reasoning:
            return self._reasoning_mask
        if self._trigger is not None:
            return None
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        if self._think_open is not None:
            return (int.from_bytes(mask, "little") | 1 << self._think_open).to_bytes(len(mask), "little")
        return mask

    def advance(self, token: int) -> None:
        think_open, self._think_open = self._think_open, None
        if self._in_reasoning or token == think_open:
            self._in_reasoning = token != self._think_close
        elif self._trigger is None:
            self._consume([token])
        elif (opening := self._trigger.opening(token)) and self._matcher.validate_tokens(opening) == len(opening):
            self._trigger = None
            self._consume(opening)

    def allowed_after(self, drafts: Sequence[int]) -> list[bytes | None]:
        """The matcher goes ahead and back, since a copy would have to learn its lexer's states anew."""
        ahead, kept = copy(self), len(self._consumed)
        ahead._trigger = deepcopy(self._trigger, {id(self._tokenizer): self._tokenizer})
        masks: list[bytes | None] = []
        try:
            for token in drafts:
                if not ahead._takes(token):
                    break
                ahead.advance(token)
                masks.append(ahead.allowed())
        except HeadraceError:
            masks.append(b"")  # the failure is the request's only if the model does get there
        taken = len(self._consumed) - kept
        del self._consumed[kept:]
        if self._matcher.is_error():  # which no rollback undoes
            self._matcher = self._unused.deep_copy()
            self._matcher.consume_tokens(self._consumed)
        elif taken:
            self._matcher.rollback(taken)
        return masks

    def _takes(self, token: int) -> bool:
        is_free = self._in_reasoning or token == self._think_open or self._trigger is not None
        return is_free or self._matcher.validate_tokens([token]) == 1

    def _consume(self, tokens: list[int]) -> None:
        self._consumed += tokens
        self._matcher.consume_tokens(tokens)
        _check(self._matcher)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise HeadraceError(f"the schema or grammar cannot be enforced, so make it simpler: {error_of(matcher)}")
