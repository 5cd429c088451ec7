"""A request's failure, before it takes the shape of one API's errors."""

import logging

from headrace.errors import ContextOverflowError, HeadraceError

log = logging.getLogger("headrace")

OVERFLOW = "context_length_exceeded"
RETRY_AFTER_S = 2


class Refusal(Exception):
    """Clients retry 429 and 5xx, so a fault that a retry cannot mend must have another status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": str(RETRY_AFTER_S)} if self.status in (429, 503) else {}

    @staticmethod
    def of(error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextOverflowError):  # Claude Code compacts its history when it sees this wording
            most = min(error.context, error.tokens - 1)
            return Refusal(400, f"prompt is too long: {error.tokens} tokens > {most} maximum", OVERFLOW)
        if isinstance(error, HeadraceError):
            return Refusal(400, str(error))
        log.error("a request failed", exc_info=error)
        return Refusal(500, f"the request failed with {type(error).__name__}: see the server's log")
