"""The command line, one file per command.

`--help` must be instant, so these files import torch, numpy and rich only inside the functions that need them.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> None:
    try:
        from headrace.cli.app import build_app  # here, so that Ctrl-C during the imports is clean too

        build_app()(prog_name="headrace")
    except KeyboardInterrupt:
        leave(signal.SIGINT)


def leave(cause: signal.Signals) -> NoReturn:
    """End as a shell expects of that signal, without waiting for threads that load or compile."""
    with suppress(OSError):
        if sys.stderr.isatty():
            print(file=sys.stderr)
        sys.stdout.flush()
    os._exit(128 + cause)
