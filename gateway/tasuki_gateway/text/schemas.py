"""Reading and rewriting JSON Schemas. None of this may fail on one that is not valid."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, islice, product
from typing import Any, NamedTuple

from tasuki_gateway.fields import Json

ANNOTATIONS = {"type", "enum", "title", "description", "default", "examples"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
COMBINERS = "allOf", "anyOf", "oneOf"
ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uuid", "uri"}
ENFORCED_FORMATS |= {"ipv4", "ipv6"}
NAMED_PARTS = {"properties", "patternProperties", "$defs", "definitions"}
PARTS = {*COMBINERS, "items", "prefixItems", "additionalProperties"}
DEEPEST_REFERENCE, WIDEST = 3, 8  # which bound the work on a schema that refers to itself
MOST_STEPS, STEPS_A_PART = 4000, 10  # in finding forms, where each property is a step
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


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """With `change` applied to it and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(change(schema))
    for key, part in changed.items():
        if key in PARTS:
            changed[key] = rewritten(part, change)
        elif key in NAMED_PARTS and isinstance(part, dict):
            changed[key] = {name: rewritten(each, change) for name, each in part.items()}
    return changed


def patterns(value: Any) -> Iterator[str]:
    """Wherever they are, since a reference may lead anywhere."""
    if isinstance(value, dict):
        if isinstance(own := value.get("pattern"), str):
            yield own
        if isinstance(named := value.get("patternProperties"), dict):
            yield from named
        yield from patterns(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from patterns(part)


def without_remarks(schema: Json) -> Json:
    """Generators write keywords that rule nothing out, and that a grammar would refuse."""
    remarks = {"propertyNames"} if schema.get("propertyNames") == {"type": "string"} else set()
    remarks |= {"format"} if str(schema.get("format")) not in ENFORCED_FORMATS else set()
    return {key: value for key, value in schema.items() if key not in remarks}


def without_limits(schema: Json) -> Json:
    return {k: x for k, x in schema.items() if k not in BOUNDS | {"pattern", "patternProperties"}}


def closed(schema: Json | None) -> Json:
    """A tool's, with no parameters but its own, or a weak model would invent some."""
    whole: Json = {"type": "object"} | (schema or {"properties": {}})
    own = _own_form(whole)
    combined = whole.keys() & {*COMBINERS, "$ref", "patternProperties"}
    if "properties" in whole and not combined and own.required <= own.properties.keys():
        whole.setdefault("additionalProperties", False)
    return whole


def standing_alone(schema: Any, root: Json) -> Any:
    """A part of `root`, with all that its references lead to."""

    def moved(part: Json) -> Json:
        reference = part.get("$ref")
        local = isinstance(reference, str) and reference.startswith("#")
        return part | {"$ref": f"#/$defs/root{part['$ref'][1:]}"} if local else part

    own = rewritten(schema, moved)
    return schema if own == schema else {"allOf": [own], "$defs": {"root": rewritten(root, moved)}}


class Form(NamedTuple):
    """One way for an object to be."""

    properties: Json
    required: frozenset[str]


def forms(root: Json | None) -> list[Form]:
    """It runs between tokens, so beyond a bounded effort the other parts are passed over."""
    steps = 0

    def of(schema: Any, depth: int) -> list[Form]:
        nonlocal steps
        if not isinstance(schema, dict) or depth > DEEPEST_REFERENCE or steps > MOST_STEPS:
            return [Form({}, frozenset())]
        own = _own_form(schema)
        steps += STEPS_A_PART + len(own.properties) + len(own.required)
        if steps > MOST_STEPS:
            return [own]
        every = [[own]]
        for part in (*listed(schema.get("allOf"))[:WIDEST], *referred(schema, root or {})):
            every.append(of(part, depth + 1))
        for key in ("anyOf", "oneOf"):
            if parts := listed(schema.get(key))[:WIDEST]:
                every.append([form for part in parts for form in of(part, depth + 1)])
        return list(map(_joined, islice(product(*every), WIDEST)))

    return of(root, 0)


def parameter(among: list[Form], key: str) -> Any:
    """Its schema, in whichever form."""
    found = [form.properties[key] for form in among if key in form.properties]
    return found[0] if found and found.count(found[0]) == len(found) else {"anyOf": found}


def is_bare_text(schema: Any) -> bool:
    """Whether a format that writes values bare has this as it stands, and not as JSON."""
    return (
        isinstance(schema, dict) and schema.get("type") == "string" and set(schema) <= ANNOTATIONS
    )


def typed(text: str, schema: Any, root: Json | None) -> str:
    """A bare value as JSON: of one of the schema's types if it reads as one, or else a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        value = text
    types = _types(schema, root or {})
    fits = not isinstance(value, str) and (types & TYPE_NAMES[type(value)] or "string" not in types)
    return written if fits else json.dumps(text, ensure_ascii=False)


def _own_form(schema: Json) -> Form:
    known, required = schema.get("properties"), listed(schema.get("required"))
    names = frozenset(name for name in required if isinstance(name, str))
    return Form(known if isinstance(known, dict) else {}, names)


def _joined(parts: tuple[Form, ...]) -> Form:
    if len(parts) == 1:
        return parts[0]
    properties: Json = {}
    for name, own in (each for part in parts for each in part.properties.items()):
        properties[name] = (
            own if properties.get(name, own) == own else {"allOf": [properties[name], own]}
        )
    return Form(properties, frozenset[str]().union(*(part.required for part in parts)))


def _types(schema: Any, root: Json) -> set[str]:
    types, level = set[str](), [schema]
    for _ in range(DEEPEST_REFERENCE + 1):
        distinct, level = {id(x): x for x in level if isinstance(x, dict)}.values(), []
        for each in distinct:
            types.update(x for x in listed(each.get("type")) if isinstance(x, str))
            types.update(*(TYPE_NAMES[x] for x in set(map(type, listed(each.get("enum"))))))
            parts = (x for key in COMBINERS for x in listed(each.get(key)))
            level += islice(chain(referred(each, root), parts), WIDEST)
    return types


def referred(schema: Json, root: Json) -> list[Any]:
    if not isinstance(reference := schema.get("$ref"), str):
        return []
    document, *path = reference.split("/")
    target: Any = root if document == "#" else None
    for key in path:
        target = target.get(key) if isinstance(target, dict) else None
    return [target]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
