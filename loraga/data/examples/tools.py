"""Reads the descriptions of tools and their calls, without the nulls and the quoting that storage has added."""

from typing import Any

from loraga.data.examples.values import data_of, structure_of
from loraga.errors import InputError

Tool = dict[str, Any]
Call = dict[str, Any]  # Both have OpenAI's form, with a call's arguments as a mapping.

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NESTED_KEYS = ("function", "parameters", "input_schema", "properties")
_VALUE_KEYS = ("default", "const", "enum", "examples")  # In a schema, only these can mean a null.


def parse_tools(value: Any, column: str) -> list[Tool]:
    """ShareGPT's form lists bare functions. Templates expect each inside OpenAI's wrapper."""
    tools = data_of(structure_of(value, column), column) or []
    tools = [structure_of(tool, column) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{column} must be a list of functions' descriptions")
    tools = [_schema(tool, column) for tool in tools]
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def _schema(value: Any, column: str, *, has_names: bool = False) -> Any:
    """Arrow gives each mapping all the keys that any row has, so people often store a part of a schema as JSON.

    With `has_names`, the keys are the names of properties, and have no meaning of their own.
    """
    if isinstance(value, list):
        return [_schema(item, column) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {}
    for key, item in value.items():
        if not has_names and key in _VALUE_KEYS and (item is not None or key in ("default", "const")):
            schema[key] = item
        elif item is not None:
            if (has_names or key in _NESTED_KEYS) and isinstance(item, str) and item.lstrip().startswith("{"):
                item = structure_of(item, f"{key} in {column}", "a mapping")
            schema[key] = _schema(item, column, has_names=not has_names and key == "properties")
    return schema


def parse_calls(value: Any) -> list[Call]:
    listed = data_of(structure_of(value, "a tool call", "a mapping"), "a tool call") or []
    calls = []
    for call in listed if isinstance(listed, list) else [listed]:
        call = structure_of(call, "a tool call", "a mapping")
        function = structure_of(call.get("function") or call, "a tool call") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("a tool call must have a name and arguments")
        stored = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
        others = sorted(set(function) - {"name", "id", "type", "index", *_ARGUMENT_KEYS})
        if stored is None and others:
            raise InputError(f"a tool call has {others[0]!r}, but no arguments")
        arguments = structure_of(stored, "a tool call's arguments", "a mapping") or {}
        if not isinstance(arguments, dict):
            raise InputError("a tool call's arguments must be a mapping, or its JSON")
        body = {"name": function["name"], "arguments": data_of(arguments, "a tool call")}
        call_id = {"id": call["id"]} if call.get("id") else {}
        calls.append({**call_id, "type": "function", "function": body})
    return calls


def without_padding(call: Call, tools: list[Tool]) -> Call:
    """The call without those null arguments that its tool doesn't take. Arrow adds them for other rows' calls."""
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    own = next((function for function in functions if function.get("name") == call["function"]["name"]), None)
    if own is None:
        return call
    arguments = _taken(call["function"]["arguments"], own.get("parameters") or {"properties": {}})
    return call | {"function": call["function"] | {"arguments": arguments}}


def _taken(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_taken(item, schema.get("items")) for item in value]
    properties = schema.get("properties")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    kept = [key for key, item in value.items() if item is not None or _takes_null(properties.get(key))]
    return {key: _taken(value[key], properties.get(key)) for key in kept}


def _takes_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kind = schema.get("type")
    is_optional = kind is None or "null" in str(kind) or "optional" in str(kind).lower()
    return is_optional or bool(schema.get("nullable")) or schema.get("default", "") is None
