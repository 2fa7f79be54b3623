"""A JSON Schema as a grammar of Gemma's notation.

llguidance can compile a schema only to JSON. So a part whose keywords are not followed here is
held as JSON, which the reader also takes.
"""

import json
import re
from itertools import accumulate
from typing import Any

from llguidance import regex_to_lark

from tasuki_gateway.fields import Json
from tasuki_gateway.text import schemas
from tasuki_gateway.text.gemma_values import QUOTE
from tasuki_gateway.text.rules import ANY_TEXT, Rules, check, literal

FOLLOWED = {"type", "enum", "const", "$ref", "anyOf", "allOf", "minLength", "maxLength", "pattern"}
FOLLOWED |= {"items", "minItems", "maxItems", "properties", "required", "additionalProperties"}
FOLLOWED |= schemas.BOUNDS
NOT_FOLLOWED = {"oneOf", "not", "if", "format", "prefixItems", "contains", "uniqueItems"}
NOT_FOLLOWED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
NOT_FOLLOWED |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
TYPES = "string", "number", "boolean", "null", "array", "object"
BARE_KEY = r"[A-Za-z0-9_$@./-]{1,64}"
DEEPEST = 48  # references may lead on further than the stack would


def gemma_arguments(rules: Rules, schema: Json, lenient: bool) -> str:
    _check_as_json(schema, lenient)  # after which its keywords can be trusted
    root = schemas.rewritten(schema, schemas.without_remarks)
    return _Notation(rules, root, lenient).value(root, 0)


def _check_as_json(schema: Json, lenient: bool) -> None:
    rules = Rules()
    check(rules.text(rules.json(schema, lenient)), "tools")


class _Notation:
    def __init__(self, rules: Rules, root: Json, lenient: bool) -> None:
        self._rules, self._root, self._lenient = rules, root, lenient
        self._named: dict[str, str] = {}

    def value(self, schema: Any, depth: int) -> str:
        """Equal schemas share a rule, which is also how one that refers to itself ends."""
        schema = {} if schema is True else schema
        if (key := json.dumps(schema)) not in self._named:
            self._named[key] = name = self._rules.reserve()
            own = isinstance(schema, dict) and depth < DEEPEST and self._body(schema, depth + 1)
            self._rules.add(own or self._json(schema), name=name)
        return self._named[key]

    def _json(self, schema: Any) -> str:
        return self._rules.json(schemas.standing_alone(schema, self._root), self._lenient)

    def _body(self, schema: Json, depth: int) -> str | None:
        if schema.keys() & NOT_FOLLOWED:
            return None
        keywords = schema.keys() & FOLLOWED - {"type"}
        if keywords & {"$ref", "anyOf", "allOf"}:
            return self._alternatives(schema, depth) if len(keywords) == 1 else None
        types = schemas.listed(schema.get("type")) or TYPES
        if keywords & {"enum", "const"}:
            return self._constants(schema, set(types)) if len(keywords) == 1 else None
        ways = [self._of_type(kind, schema, depth) for kind in types]
        return None if None in ways else " | ".join(filter(None, ways))

    def _alternatives(self, schema: Json, depth: int) -> str | None:
        parts = schema.get("anyOf") or schema.get("allOf") or schemas.referred(schema, self._root)
        own = {"type": schema["type"]} if "type" in schema else {}
        agree = all(isinstance(part, dict) and part | own == own | part for part in parts)
        if not agree or ("allOf" in schema and parts[1:]):
            return None
        return " | ".join(self.value(part | own, depth) for part in parts)

    def _constants(self, schema: Json, types: set[str]) -> str | None:
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not all(isinstance(x, str | None) and QUOTE not in (x or "") for x in values):
            return None
        allowed = [x for x in values if types & schemas.TYPE_NAMES[type(x)]]
        written = ["null" if x is None else QUOTE + x + QUOTE for x in allowed]
        return self._rules.one_of(written) if written else None

    def _of_type(self, kind: str, schema: Json, depth: int) -> str | None:
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema, depth)
        if kind == "object":
            return self._object(schema, depth)
        return self._json({"type": kind} | {x: schema[x] for x in schema if x in schemas.BOUNDS})

    def _string(self, schema: Json) -> str | None:
        if (length := _repeats(schema, "Length")) is None:
            return None
        text = f"/(?s:.{length})/ & ~({ANY_TEXT} {literal(QUOTE)} {ANY_TEXT})"
        if pattern := schema.get("pattern"):
            if not (whole := _matching_whole(pattern)):
                return None
            if length != "{0,}":  # if nothing fits both, an answer would be stuck here
                limits = {
                    x: schema[x] for x in ("pattern", "minLength", "maxLength") if x in schema
                }
                _check_as_json(limits | {"type": "string"}, self._lenient)
            text += f" & {whole}"
        return self._rules.terminal(f"{literal(QUOTE)} ({text}) {literal(QUOTE)}")

    def _array(self, schema: Json, depth: int) -> str | None:
        items, more = schema.get("items", True), _repeats(schema, "Items", taken=1)
        if more is None or not (items is True or isinstance(items, dict)):
            return None
        item = self.value(items, depth)
        rest = "" if schema.get("maxItems") == 1 else f'("," {item}){more}'
        return f'"[" ({item} {rest}){"" if schema.get("minItems") else "?"} "]"'

    def _object(self, schema: Json, depth: int) -> str | None:
        """Keys come in the order in which the template sorts them, as the model learnt to."""
        known, required = schema.get("properties", {}), set(schema.get("required", ()))
        others = schema.get("additionalProperties", not known)
        if not required <= known.keys() or False in known.values():
            return None
        # What may follow an entry, and what may come when there has been none.
        rest = first = ""
        if others is not False:
            entry = f"{self._other_key(known)} {self.value(others, depth)}"
            rest = self._rules.add(f'("," {entry})*')
            first = self._rules.add(f"({entry} {rest})?")
        for key in sorted(known, key=str.lower, reverse=True):
            entry = f"{_key(key)} {self.value(known[key], depth)}"
            skipped = "" if key in required else f"| {first}"
            first = self._rules.add(f"{entry} {rest} {skipped}")
            rest = self._rules.add(f'("," {entry}){"?" * (key not in required)} {rest}')
        return f'"{{" {first} "}}"'

    def _other_key(self, known: Json) -> str:
        taken = f" & ~({' | '.join(map(_key, known))})" if known else ""
        return self._rules.terminal(f"/{regex_to_lark(BARE_KEY)}:/{taken}")


def _key(key: str) -> str:
    return literal(
        f"{key if re.fullmatch(BARE_KEY, key) else json.dumps(key, ensure_ascii=False)}:"
    )


def _repeats(schema: Json, unit: str, taken: int = 0) -> str | None:
    """How many there may be, beyond those that are `taken`."""
    least, most = max(int(schema.get(f"min{unit}", 0)) - taken, 0), schema.get(f"max{unit}")
    if most is None:
        return f"{{{least},}}"
    return f"{{{least},{int(most) - taken}}}" if most - taken >= least else None


def _matching_whole(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, and a grammar's has no anchors."""
    parts = re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    starts, ends = parts[0] == "^", parts[-1] == "$"
    inner = parts[starts : len(parts) - ends]
    if {"^", "$", r"\A", r"\z", r"\Z", r"\b", r"\B"}.intersection(inner):
        return None
    depths = accumulate((part == "(") - (part == ")") for part in inner)
    if (starts or ends) and ("|", 0) in zip(inner, depths, strict=True):
        return None  # an anchor belongs to only one of the alternatives
    before, after = ("" if anchored else "(?s:.*)" for anchored in (starts, ends))
    return f"/{before}(?:{regex_to_lark(''.join(inner), 'dw')}){after}/"
