"""The command line, one file per command.

`--help` must be instant, so these files import torch, numpy and rich only inside the functions that need them.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any, NoReturn

import typer

from headrace.cli import bench, compare, connect, doctor, logits, plan, run, serve
from headrace.errors import HeadraceError


def main() -> None:
    try:
        build_app()(prog_name="headrace")
    except KeyboardInterrupt:
        _leave(signal.SIGINT)


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_headrace)
    commands = (run.run, serve.serve, connect.connect, plan.plan, doctor.doctor, bench.bench)
    for command in (*commands, logits.logits, compare.compare):
        app.command()(_without_tracebacks(command))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


def _headrace(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run mixture-of-experts models far larger than the graphics card."""


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            _leave(signal.SIGINT)
        except BrokenPipeError:
            _leave(signal.SIGPIPE)
        except (HeadraceError, OSError) as error:
            print(f"headrace: {error}", file=sys.stderr)
            raise typer.Exit(1) from None
        except MemoryError:
            print("headrace: out of RAM. Close other programs, or choose a smaller model", file=sys.stderr)
            raise typer.Exit(1) from None

    return guarded


def _leave(cause: signal.Signals) -> NoReturn:
    """End as a shell expects of that signal, without waiting for threads that load or compile."""
    with suppress(OSError):
        if sys.stderr.isatty():
            print(file=sys.stderr)
        sys.stdout.flush()
    os._exit(128 + cause)
