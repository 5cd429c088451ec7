"""`headrace connect`."""

from typing import Annotated, Literal

from typer import Argument, Option

from headrace.server.options import DEFAULT_HOST, DEFAULT_PORT, base_url


def connect(
    client: Annotated[Literal["claude-code", "codex", "opencode"], Argument()],
    host: Annotated[str, Option(metavar="ADDRESS", help="Where the server is.")] = DEFAULT_HOST,
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="Its port.")] = DEFAULT_PORT,
    api_key: Annotated[str | None, Option(metavar="KEY", help="Its key, if it has one.")] = None,
) -> None:
    """Print the settings that point a coding agent at the server."""
    from headrace.server.connect import client_settings

    print(client_settings(client, base_url(host, port), api_key))
