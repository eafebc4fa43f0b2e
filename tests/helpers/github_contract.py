"""Checks the loopback server's traffic against GitHub's OpenAPI description."""

import functools
import json
import os
import re
import runpy
import warnings
from pathlib import Path

DESCRIPTION = Path(__file__).resolve().parents[2] / ".venv" / "share" / "github-openapi.json"
STAMP = runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts" / "github_openapi.py"))["STAMP"]
MISSING = "GitHub's OpenAPI description is not installed, or is old; run `python scripts/github_openapi.py`"
# Any operation can answer with these, though the description lists them for only some.
_GENERAL_ERRORS = (401, 403, 404, 429, 500, 502, 503, 504)


def is_installed():
    """Without the description, CI fails."""
    is_current = DESCRIPTION.is_file() and _description()["stamp"] == STAMP
    assert is_current or os.environ.get("CI") != "true", MISSING
    return is_current


def check(traffic):
    if not traffic:
        return
    if not is_installed():
        warnings.warn(MISSING, stacklevel=1)
        return
    found = [
        f"{exchange[0]} {exchange[1]}: {problem}" for exchange in traffic for problem in problems(*exchange)
    ]
    assert not found, "\n".join(["this is not GitHub's API:", *dict.fromkeys(found)])


def problems(method, path, query, sent, status, answer):
    """How one request and its answer differ from the description."""
    operation, in_path = _find(method, path.removeprefix("/api/v3"))
    if operation is None:
        yield "no such operation (a new one goes into scripts/github_openapi.py)"
        return

    parameters = {(p["in"], p["name"]): p["schema"] for p in map(_follow, operation.get("parameters", ()))}
    for place, values in (("path", in_path), ("query", query)):
        for name, value in values.items():
            if (schema := parameters.get((place, name))) is None:
                yield f"unknown parameter {name}"
            else:
                is_number = schema.get("type") == "integer" and value.isdigit()
                yield from _errors(name, schema, int(value) if is_number else value)

    if schema := _json_schema(operation.get("requestBody", {})):
        yield from _errors("request", schema, sent)
        known = {name for form in schema.get("oneOf", [schema]) for name in form.get("properties", ())}
        yield from (f"request: unknown field {name}" for name in sent or () if name not in known)
    elif sent is not None:
        yield "the operation takes no body"

    if (response := operation["responses"].get(str(status))) is not None:
        if schema := _json_schema(response):
            yield from _errors("answer", schema, answer)
    elif status in _GENERAL_ERRORS:
        yield from _errors("answer", {"$ref": "#/components/schemas/basic-error"}, answer)
    else:
        yield f"the operation never answers {status}"


@functools.cache
def _description():
    return json.loads(DESCRIPTION.read_bytes())


def _find(method, path):
    for template, operations in _description()["paths"].items():
        found = re.fullmatch(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", template), path)
        if found and method.lower() in operations:
            return operations[method.lower()], found.groupdict()
    return None, {}


def _follow(node):
    if "$ref" not in node:
        return node
    kind, name = node["$ref"].split("/")[2:]
    return _description()["components"][kind][name]


def _json_schema(message):
    return _follow(message).get("content", {}).get("application/json", {}).get("schema")


def _errors(what, schema, value):
    for error in _validator().evolve(schema=schema).iter_errors(value):
        yield f"{what}, at {error.json_path}: {error.message[-200:]}"


@functools.cache
def _validator():
    from jsonschema import Draft4Validator, validators

    seen = set()

    # Every pull request holds the same repository twice, and checking it is most of the work.
    def reference(validator, ref, value, schema):
        if (key := (ref, repr(value))) not in seen:
            errors = list(validator.descend(value, _follow({"$ref": ref})))
            if not errors:
                seen.add(key)
            yield from errors

    return validators.extend(Draft4Validator, {"$ref": reference})({})
