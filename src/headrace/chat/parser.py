"""Splits a model's output into reasoning, answer and tool calls, as it streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from headrace.chat.calls import CallReader
from headrace.chat.conversation import Tool
from headrace.chat.events import CallArguments, CallEnd, CallStart, Delta, Reasoning, Text, append
from headrace.chat.marks import mark, unmark
from headrace.chat.scanner import Reading, Scanner, pending
from headrace.chat.template import CALL_CLOSE, THINK_CLOSE, THINK_OPEN, CallForm

# A call is held back until it ends, so that an unreadable one can go out as text. Past this many characters of
# arguments it streams: the model is writing a file, and the user should see that.
HOLD_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """What to look for in the output. The default takes all of it as the answer."""

    markers: Mapping[str, int] = field(default_factory=dict)
    reasons: bool = False  # the model may open a think block
    in_reasoning: bool = False  # the prompt has opened one
    call_form: CallForm = CallForm.XML
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    stop: Sequence[str] = ()

    @property
    def tags(self) -> list[str]:
        thinking = [THINK_OPEN, THINK_CLOSE] if self.reasons else []
        return thinking + ([self.call_form.opener, CALL_CLOSE] if self.tools else [])


class ReplyParser:
    """Takes marked text. After each `feed`, and after `close`, `take` gives whatever has become certain."""

    def __init__(self, form: ReplyForm) -> None:
        self.in_reasoning = form.in_reasoning
        self.done = False  # nothing more is wanted from the model
        self.stop_string: str | None = None
        self._form = form
        self._think_open, self._think_close = mark(THINK_OPEN, form.markers), mark(THINK_CLOSE, form.markers)
        self._openers = (
            [mark(form.call_form.opener, form.markers), *form.call_form.spelled_openers] if form.tools else []
        )
        self._stops = [stop for stop in form.stop if stop]
        self._schemas = {tool.name: tool.parameters for tool in form.tools}
        self._scanner = Scanner()
        self._reader = CallReader(self._scanner, self._hold, self._schemas, mark(CALL_CLOSE, form.markers))
        self._out: list[Delta] = []
        self._held: list[Delta] = []  # calls that may yet turn out to be text
        self._is_streaming = False  # the present call is past holding back
        self._has_called = False  # a whole call has followed the last opening tag
        self._unread = 0  # the position after that call, or after the tag
        self._maybe_stop = ""  # the end of the answer so far, if a stop string begins with it
        self._blank = ""  # white space that is dropped if a tag comes next
        self._reading = self._read()

    def feed(self, text: str) -> None:
        self._scanner.text += text
        if not self.done:
            next(self._reading, None)

    def close(self, *, cut_short: bool) -> None:
        self._scanner.closed, self._reader.cut_short = True, cut_short
        self.feed("")

    def take(self) -> list[Delta]:
        out, self._out = self._out, []
        return out

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if self._form.reasons and (yield from scanner.take(self._think_open)):
            self.in_reasoning = True
        if self.in_reasoning:
            yield from self._read_reasoning()
            self.in_reasoning, self._blank = False, ""
            yield from scanner.skip("\n")
        while not self.done and (tag := (yield from scanner.until(self._openers, self._answer, forget=True))):
            self._answer("", last=True)
            if not self.done:
                yield from self._read_answer_calls(tag)
        self._answer("", last=True)
        append(self._out, Text(self._blank))
        self.done = True

    def _read_reasoning(self) -> Reading[None]:
        scanner, tags = self._scanner, (self._think_close, *self._openers)
        yield from scanner.skip()
        self._reader.breakers = tags
        while (tag := (yield from scanner.until(tags, self._reason, forget=True))) in self._openers:
            position = scanner.position
            if (yield from self._read_last_calls()):
                self._release()
            else:
                self._held, scanner.position = [], position
                self._reason(tag or "")
        self._reader.breakers = ()

    def _read_last_calls(self) -> Reading[bool]:
        """In reasoning a call is only a thought, unless it is whole, names a declared tool and ends the turn."""
        scanner = self._scanner
        while (yield from self._read_calls()):
            if not (yield from scanner.expect(self._openers[0])):
                yield from scanner.take(self._think_close)
                yield from scanner.skip()
                if (yield from scanner.peek()) or self._reader.cut_short:
                    return False
                return all(delta.name in self._schemas for delta in self._held if isinstance(delta, CallStart))
        return False

    def _read_answer_calls(self, tag: str) -> Reading[None]:
        scanner = self._scanner
        self._unread, self._has_called = scanner.position, False
        if (yield from self._read_calls()):
            yield from scanner.skip()
            return
        if self._is_streaming:
            append(self._out, CallEnd(whole=False))
        self._held, self._is_streaming = [], False
        if self._reader.cut_short and self._is_at_end():
            scanner.position = len(scanner.text)
        elif not self.done:
            scanner.position = self._unread
            self._answer("" if self._has_called else tag)

    def _is_at_end(self) -> bool:
        """Whether the reader gave up for want of text: at most a tag cut short is left."""
        rest = self._scanner.text[self._scanner.position :]
        return any(tag.startswith(rest) for tag in ("<function=", "</function>", "<parameter=", CALL_CLOSE))

    def _read_calls(self) -> Reading[bool]:
        """What follows one opening tag."""
        scanner, form = self._scanner, self._form.call_form
        if form is CallForm.XML:
            return (yield from self._reader.xml())
        if form is CallForm.JSON or not (yield from scanner.expect("[")):
            return (yield from self._reader.json(closed_by_tag=form is CallForm.JSON))
        while (yield from self._reader.json(closed_by_tag=False)):
            if not (yield from scanner.expect(",")):
                yield from scanner.take("]")
                return True
        return False

    def _hold(self, delta: Delta) -> None:
        append(self._held, delta)
        if self.in_reasoning or not self._held:
            return
        last = self._held[-1]
        if isinstance(last, CallEnd):
            self._unread, self._has_called = self._scanner.position, True
            self._release()
        elif self._is_streaming or (isinstance(last, CallArguments) and len(last.text) > HOLD_CHARACTERS):
            self._release()

    def _release(self) -> None:
        held, self._held, self._blank = self._held, [], ""
        for delta in held:
            if not self.done:
                append(self._out, delta)
                self._is_streaming = not isinstance(delta, CallEnd)
                self.done = not self._is_streaming and not self._form.parallel_calls

    def _reason(self, text: str) -> None:
        text = self._blank + unmark(text)
        body = text.rstrip()
        append(self._out, Reasoning(body))
        self._blank = text[len(body) :]

    def _answer(self, text: str, *, last: bool = False) -> None:
        if self.done:
            return
        text = self._maybe_stop + unmark(text)
        if self._stops:
            if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
                _, end, self.stop_string = min(found)  # the first to end, as if it came a character at a time
                self.done = True
            else:
                end = len(text) if last else pending(text, 0, self._stops)
            text, self._maybe_stop = text[:end], text[end:]
        text = self._blank + text
        body = text.rstrip("\n") if self._openers and not self.done else text
        append(self._out, Text(body))
        self._blank = text[len(body) :]
