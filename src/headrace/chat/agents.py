"""Keeps an agent's prompt on its cached prefix where its client would throw that away."""

import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from headrace.chat.conversation import Conversation, Effort, Tool

log = logging.getLogger("headrace")

MAX_CONVERSATIONS = 32
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # Claude Code's first line; it changes every time


class Agents:
    """The tools and effort that recent conversations last had, by their opening messages. Safe from any thread."""

    def __init__(self) -> None:
        self._recent: OrderedDict[int, tuple[Sequence[Tool], Effort | None]] = OrderedDict()
        self._lock = threading.Lock()

    def steady(self, conversation: Conversation) -> Conversation:
        """A client that asks for a summary of its history sends no tools. They open the prompt, so all of it would
        be read again, just when it is longest. Such a request gets its earlier tools back, with calls turned off.
        """
        messages = list(conversation.messages)
        if messages and messages[0].role == "system":
            messages[0] = replace(messages[0], content=_BILLING_LINE.sub("", messages[0].content))
        conversation = replace(conversation, messages=messages)
        with self._lock:
            tools, _ = self._recent.get(_opening(conversation), ((), None))
        called = {call.name for message in messages for call in message.calls}
        if not conversation.tools and not called.isdisjoint(tool.name for tool in tools):
            log.info("a history with tool calls came without tools: keeping its earlier ones, with calls off")
            return replace(conversation, tools=tools, tool_choice="none")
        return conversation

    def note(self, conversation: Conversation) -> None:
        key = _opening(conversation)
        with self._lock:
            _, effort = self._recent.pop(key, ((), conversation.effort))
            self._recent[key] = conversation.tools, conversation.effort
            if len(self._recent) > MAX_CONVERSATIONS:
                self._recent.popitem(last=False)
        if effort != conversation.effort:
            log.info(
                "the reasoning effort went from %s to %s: if the template states it, the whole prompt is read again",
                effort or "the default",
                conversation.effort or "the default",
            )


def _opening(conversation: Conversation) -> int:
    messages = conversation.messages
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
    return hash(tuple((message.role, message.content) for message in messages[: first_user + 1]))
