"""What a tool's schema says of its parameters, for a format that writes their values bare."""

import json
from typing import Any

from tasuki_gateway.fields import Json

ANNOTATIONS = {"type", "enum", "title", "description", "default", "examples"}
DEEPEST_REFERENCE = 4
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def properties(schema: Json | None) -> Json:
    found = (schema or {}).get("properties")
    return found if isinstance(found, dict) else {}


def is_bare_text(schema: Any) -> bool:
    """Whether the value is the text as it stands. Other values are written as JSON."""
    return (
        isinstance(schema, dict) and schema.get("type") == "string" and set(schema) <= ANNOTATIONS
    )


def typed(text: str, schema: Any, root: Json | None) -> str:
    """As JSON: a value of one of the schema's types if it reads as one, or else a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    types = _types(schema, root or {}, 0)
    fits = types & TYPE_NAMES[type(value)] or "string" not in types
    return written if fits else json.dumps(text, ensure_ascii=False)


def _types(schema: Any, root: Json, depth: int) -> set[str]:
    if not isinstance(schema, dict) or depth > DEEPEST_REFERENCE:
        return set()
    types = {x for x in _listed(schema.get("type")) if isinstance(x, str)}
    types.update(*(TYPE_NAMES[type(value)] for value in _listed(schema.get("enum"))))
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        parts.append(target)
    return types.union(*(_types(part, root, depth + 1) for part in parts[:8]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
