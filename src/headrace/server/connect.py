"""The settings that point a coding agent at the server."""

import json
import shlex
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Literal

from headrace.errors import HeadraceError

Client = Literal["claude-code", "codex", "opencode"]

ASSUMED_CONTEXT = 32768
_PATIENCE_MS = 3_600_000  # a long prompt can take minutes, and wait behind another
_CODEX_INSTRUCTIONS = (
    "You are a coding agent in the user's workspace. Read files and run commands with the shell, and edit files with "
    "apply_patch. Check your work, keep going until the task is done, and then say briefly what you did."
)


@dataclass(frozen=True)
class _Server:
    url: str
    key: str
    model: str = "headrace"
    context: int = ASSUMED_CONTEXT

    @property
    def max_output(self) -> int:
        return min(32000, self.context // 4)


def client_settings(client: Client, url: str, api_key: str | None = None) -> str:
    """Text to paste. The model's name and context come from the server at `url`, if it is running."""
    if not url.startswith(("http://", "https://")):
        raise HeadraceError(f"the server's address is {url!r}, but must be like http://127.0.0.1:8080")
    server = _Server(url.rstrip("/").removesuffix("/v1"), api_key or "none")
    write, comment = {"claude-code": (_claude_code, "#"), "codex": (_codex, "#"), "opencode": (_opencode, "//")}[client]
    try:
        return write(_ask(server))
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 401:
            raise HeadraceError(f"the server at {server.url} wants its key: give it with --api-key") from None
        note = f"No headrace answered at {server.url}, so this assumes a context of {ASSUMED_CONTEXT} tokens."
        return f"{comment} {note}\n{comment} Start the server and run this again for its real figure.\n{write(server)}"


def _ask(server: _Server) -> _Server:
    request = urllib.request.Request(f"{server.url}/v1/models", headers={"x-api-key": server.key})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as response:
        model = json.load(response)["data"][0]
    return _Server(server.url, server.key, str(model["id"]), int(model["max_input_tokens"]))


def _claude_code(server: _Server) -> str:
    settings = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": server.max_output,
        "API_TIMEOUT_MS": _PATIENCE_MS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _PATIENCE_MS,
        "API_FORCE_IDLE_TIMEOUT": 0,
    }
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in settings.items()]
    return "\n".join(["# Run these in a shell, then run claude in it.", *lines])


def _codex(server: _Server) -> str:
    """Codex gives a model that it does not know no apply_patch tool, so the model gets a catalog of its own."""
    path = Path.home() / ".codex" / "headrace-models.json"
    entry = {
        "slug": server.model,
        "display_name": server.model,
        "base_instructions": _CODEX_INSTRUCTIONS,
        "context_window": server.context,
        "apply_patch_tool_type": "freeform",
        "shell_type": "shell_command",
        "input_modalities": ["text"],
        "default_reasoning_level": "medium",
        "supported_reasoning_levels": [{"effort": level, "description": level} for level in ("low", "medium", "xhigh")],
        "supports_reasoning_summaries": True,
        "supports_parallel_tool_calls": True,
        "support_verbosity": False,
        "truncation_policy": {"mode": "tokens", "limit": 10000},
        "experimental_supported_tools": [],
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
    }
    return f"""\
# Put this at the top of {path.with_name("config.toml")}
model = {json.dumps(server.model, ensure_ascii=False)}
model_provider = "headrace"
model_context_window = {server.context}
model_catalog_json = {json.dumps(str(path), ensure_ascii=False)}
show_raw_agent_reasoning = true
model_providers.headrace.name = "headrace"
model_providers.headrace.base_url = {json.dumps(server.url + "/v1")}
model_providers.headrace.wire_api = "responses"
model_providers.headrace.experimental_bearer_token = {json.dumps(server.key)}

# Save this as {path}
{json.dumps({"models": [entry]}, indent=2)}"""


def _opencode(server: _Server) -> str:
    limit = {"context": server.context, "output": server.max_output}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "headrace",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key, "timeout": _PATIENCE_MS},
        "models": {server.model: {"name": server.model, "tool_call": True, "reasoning": True, "limit": limit}},
    }
    settings = {"model": f"headrace/{server.model}", "provider": {"headrace": provider}}
    return (
        f"// Merge this into opencode.json, in your project or in ~/.config/opencode/\n{json.dumps(settings, indent=2)}"
    )
