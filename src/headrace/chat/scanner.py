"""Reading text that has not all arrived.

A parser is a generator that yields whenever it needs more text. It never sees where the text was cut, so its result
cannot depend on that.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


def pending(text: str, start: int, needles: Sequence[str]) -> int:
    """Where the first needle begins that the end of the text cuts short, or the text's length."""
    first = len(text)
    for needle in needles:
        at = text.find(needle[0], max(start, len(text) - len(needle) + 1), first)
        while at >= 0 and not needle.startswith(text[at:]):
            at = text.find(needle[0], at + 1, first)
        if at >= 0:
            first = at
    return first


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # a parser may set it back
        self.closed = False

    def forget(self) -> None:
        """Drop what has been read. Earlier positions lose their meaning."""
        self.text, self.position = self.text[self.position :], 0

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self.position == len(self.text) and not self.closed:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = " \t\r\n") -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def take(self, literal: str) -> Reading[bool]:
        """Read the literal if it comes next."""
        while not self.text.startswith(literal, self.position):
            if self.closed or not literal.startswith(self.text[self.position : self.position + len(literal)]):
                return False
            yield
        self.position += len(literal)
        return True

    def expect(self, literal: str) -> Reading[bool]:
        """Read white space, and then the literal if it comes next."""
        yield from self.skip()
        return (yield from self.take(literal))

    def until(self, needles: Sequence[str], sink: Sink, *, forget: bool = False) -> Reading[str | None]:
        """Pass on the text before the first needle, then read that and return it. None at the end of the text."""
        while True:
            text, start = self.text, self.position
            end, found = len(text) if self.closed else pending(text, start, needles), None
            for needle in needles:
                if (at := text.find(needle, start, end + len(needle) - 1)) >= 0:
                    end, found = at, needle
            if end > start:
                sink(text[start:end])
            self.position = end + len(found or "")
            if found or self.closed:
                return found
            if forget:
                self.forget()
            yield
