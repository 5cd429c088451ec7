"""Readers for the three forms of tool call. Each starts after the opening tag, and says if the call was whole."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace.chat import schema
from headrace.chat.conversation import Schema
from headrace.chat.events import CallArguments, CallEnd, CallStart, Delta
from headrace.chat.marks import unmark
from headrace.chat.scanner import Reading, Scanner, Sink

_NAME = re.compile(r"[^<>\n]{1,256}")


class CallReader:
    def __init__(
        self, scanner: Scanner, emit: Callable[[Delta], None], schemas: Mapping[str, Schema], closer: str
    ) -> None:
        self._scanner = scanner
        self._emit = emit
        self._schemas = schemas
        self._closer = closer
        self.breakers: Sequence[str] = ()  # tags that no value can hold
        self.cut_short = False  # the text ends at the output limit, and not where the model chose to

    def xml(self) -> Reading[bool]:
        """`<function=NAME>`, any number of `<parameter=KEY>VALUE</parameter>`, `</function>` and the closing tag.

        Values are not escaped, so `</parameter>` counts only if the rest of a call goes on from it.
        """
        scanner = self._scanner
        if not (name := (yield from self._tag("<function="))):
            return False
        self._emit(CallStart(name))
        root = self._schemas.get(name, {})
        properties = schema.properties(root)
        seen: set[str] = set()
        self._arguments("{")
        key = yield from self._next_key(seen)
        while key:
            self._arguments((", " if seen else "") + json.dumps(key, ensure_ascii=False) + ": ")
            seen.add(key)
            yield from scanner.take("\n")
            if (types := schema.types(properties.get(key), root)) == {"string"}:
                self._arguments('"')
                key = yield from self._value(seen, self._string_piece)
                self._arguments('"' if key is not None else "")
            else:
                pieces: list[str] = []
                key = yield from self._value(seen, pieces.append)
                self._arguments(schema.to_json(unmark("".join(pieces)), types) if key is not None else "")
        return key is not None and self._finish()

    def json(self, *, closed_by_tag: bool) -> Reading[bool]:
        """An object with a `name` and `arguments`. The arguments stream if the name comes first."""
        scanner = self._scanner
        if not (yield from scanner.expect("{")):
            return False
        fields: dict[str, Any] = {}
        streamed = False
        try:
            while True:
                if not isinstance(key := (yield from self._json_value()), str) or not (yield from scanner.expect(":")):
                    return False
                key = "arguments" if key == "parameters" else key
                if key in fields:
                    return False
                yield from scanner.skip()
                if key == "arguments" and _is_name(fields.get("name")) and (yield from scanner.peek()) == "{":
                    streamed = True
                    self._emit(CallStart(fields["name"]))
                    fields[key] = yield from self._json_value(self._arguments)
                else:
                    fields[key] = yield from self._json_value()
                if not (yield from scanner.expect(",")):
                    break
            if not (yield from scanner.take("}")) or (closed_by_tag and not (yield from self._close())):
                return False
            if not streamed:
                arguments = fields.get("arguments") or {}
                arguments = _loads(arguments) if isinstance(arguments, str) else arguments
                if not _is_name(fields.get("name")) or not isinstance(arguments, dict):
                    return False
                self._emit(CallStart(fields["name"]))
                self._arguments(json.dumps(arguments, ensure_ascii=False)[:-1])
        except (ValueError, RecursionError):
            return False
        return self._finish()

    def _arguments(self, text: str) -> None:
        self._emit(CallArguments(unmark(text)))

    def _string_piece(self, text: str) -> None:
        self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _finish(self) -> bool:
        """The last brace waits until now, so that a client can never take part of a call for all of it."""
        self._arguments("}")
        self._emit(CallEnd(whole=True))
        return True

    def _close(self) -> Reading[bool]:
        """The closing tag, which a model may leave out at the end of its turn."""
        if (yield from self._scanner.expect(self._closer)):
            return True
        return not (yield from self._scanner.peek()) and not self.cut_short

    def _tag(self, opening: str) -> Reading[str | None]:
        pieces: list[str] = []
        if (yield from self._scanner.expect(opening)):
            end = yield from self._scanner.until((">", "<", "\n"), pieces.append)
            if end == ">" and _is_name(name := unmark("".join(pieces)).strip()):
                return name
        return None

    def _next_key(self, seen: set[str]) -> Reading[str | None]:
        """The next parameter's key, an empty string at the call's end, or None if neither comes next."""
        if (yield from self._scanner.expect("</function>")):
            return "" if (yield from self._close()) else None
        key = yield from self._tag("<parameter=")
        return None if key in seen else key

    def _value(self, seen: set[str], sink: Sink) -> Reading[str | None]:
        scanner, ends = self._scanner, ("\n</parameter>", "</parameter>")
        while (end := (yield from scanner.until((*ends, *self.breakers), sink))) in ends:
            position = scanner.position
            if (key := (yield from self._next_key(seen))) is not None:
                return key
            scanner.position = position
            sink(end or "")
        return None

    def _json_value(self, sink: Sink | None = None) -> Reading[Any]:
        """Read one value, or raise ValueError. `sink` gets an object's text but for its last brace."""
        scanner = self._scanner
        yield from scanner.skip()
        start, depth, quoted = scanner.position, 0, False
        passed = sink or (lambda text: None)
        while True:
            needles = ('"', "\\") if quoted else ('"', "{", "}", "[", "]", ",", "<")
            found = yield from scanner.until((*needles, *self.breakers), passed)
            if found not in needles or found == "<":
                raise ValueError("the value does not end")
            if found == "\\":
                found += yield from scanner.peek()
                scanner.position += len(found) - 1
            elif found == '"':
                quoted = not quoted
            elif found in ("{", "["):
                depth += 1
            elif depth == 0:  # what follows a number or a word
                scanner.position -= 1
            elif found != ",":
                depth -= 1
            if depth == 0 and not quoted:
                return _loads(unmark(scanner.text[start : scanner.position]))
            passed(found or "")


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def _loads(text: str) -> Any:
    def finite(word: str) -> float:
        if not math.isfinite(number := float(word)):
            raise ValueError(f"{word} is not a number that JSON can carry")
        return number

    return json.loads(text, parse_constant=finite, parse_float=finite)
