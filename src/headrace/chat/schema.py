"""What a JSON schema says about a value's type, for models that write arguments as bare text."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from headrace.chat.conversation import Schema

ANY = frozenset({"string", "number", "boolean", "null", "array", "object"})
_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates spell past calls


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema, and those that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        if not isinstance(node := waiting.pop(), Mapping) or id(node) in found:
            continue
        found[id(node)] = node
        for key in ("allOf", "oneOf", "anyOf"):
            if isinstance(node.get(key), list):
                waiting += reversed(node[key])
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target: Any = root
            with suppress(LookupError, TypeError, ValueError):
                for step in reference.split("/")[1:]:
                    step = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(step) if isinstance(target, list) else step]
                waiting.append(target)
    return list(found.values())


def properties(root: Schema) -> dict[str, Any]:
    """Each parameter's schema. A parameter that several branches describe may fit any of them."""
    found: dict[str, Any] = {}
    for branch in branches(root, root):
        if isinstance(listed := branch.get("properties"), Mapping):
            found |= {key: {"anyOf": [found[key], item]} if key in found else item for key, item in listed.items()}
    return found


def types(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have. Integers count as numbers."""
    names: list[Any] = []
    for branch in branches(schema, root):
        if "type" in branch:
            names += branch["type"] if isinstance(branch["type"], list) else [branch["type"]]
        elif "const" in branch:
            names.append(_type_of(branch["const"]))
        elif isinstance(branch.get("enum"), list):
            names += map(_type_of, branch["enum"])
    return ANY & {"number" if name == "integer" else str(name) for name in names} or ANY


def to_json(text: str, allowed: frozenset[str]) -> str:
    """Bare text as a JSON value of an allowed type. What fits none stays a string, for the tool to complain of."""
    with suppress(ValueError, RecursionError):
        word = text.strip()
        value = json.loads(word if allowed == ANY else _PYTHON_WORDS.get(word, word))
        if not isinstance(value, str) and _type_of(value) in allowed:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: Any) -> str:
    return _NAMES.get(type(value), "null")
