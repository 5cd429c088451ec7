import json
import shlex
import socket
import tomllib

import pytest

from headrace.errors import HeadraceError
from headrace.server.connect import ASSUMED_CONTEXT, client_settings
from tests.server.harness import serving


def exports(text):
    return dict(shlex.split(line)[1].split("=", 1) for line in text.splitlines() if not line.startswith("#"))


def test_claude_code(site):
    settings = exports(client_settings("claude-code", f"{site.url}/v1/", "it's$secret"))
    assert (settings["ANTHROPIC_BASE_URL"], settings["ANTHROPIC_AUTH_TOKEN"]) == (site.url, "it's$secret")
    assert (settings["ANTHROPIC_MODEL"], settings["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("tiny", "4096")


def test_codex(site):
    first, rest = client_settings("codex", site.url).split("# Save this as ")
    path, catalog = rest.split("\n", 1)
    config, (model,) = tomllib.loads(first), json.loads(catalog)["models"]
    assert config["model_providers"][config["model_provider"]]["base_url"] == f"{site.url}/v1"
    assert (config["model"], config["model_context_window"], config["model_catalog_json"]) == ("tiny", 4096, path)
    assert (model["slug"], model["apply_patch_tool_type"]) == ("tiny", "freeform")


def test_opencode(site):
    settings = json.loads(client_settings("opencode", site.url).split("\n", 1)[1])
    provider = settings["provider"]["headrace"]
    assert (settings["model"], provider["options"]["baseURL"]) == ("headrace/tiny", f"{site.url}/v1")
    assert provider["models"]["tiny"]["limit"] == {"context": 4096, "output": 1024}


def test_without_a_server_the_context_is_said_to_be_a_guess():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        text = client_settings("claude-code", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert "assumes" in text and exports(text)["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(ASSUMED_CONTEXT)


def test_a_server_with_a_key_needs_it(engine):
    with serving(engine, api_key="sesame") as site:
        with pytest.raises(HeadraceError, match="--api-key"):
            client_settings("codex", site.url)
        assert "model_context_window = 4096" in client_settings("codex", site.url, "sesame")
