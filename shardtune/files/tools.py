"""Bring tool schemas and tool calls into the chat format of transformers."""

import ast
from collections.abc import Iterator
from typing import Any

from shardtune.files.faults import BadRow
from shardtune.files.spellings import SCHEMAS, TOOL_LISTS, spell_key
from shardtune.files.values import Fields, dump_json, to_list, to_structure, to_text

SERVICE_TOOL = (
    "it has a tool that a service runs or defines itself, or a free-form one, and a chat template has no form for "
    "those. Remove it, or write it as a function with parameters."
)
_PYTHON_NAMES = {
    "string": ("str",),
    "integer": ("int",),
    "number": ("float",),
    "boolean": ("bool",),
    "array": ("list", "tuple", "set", "frozenset", "sequence", "iterable"),
    "object": ("dict", "mapping"),
    "null": ("none", "nonetype"),
}
_JSON_TYPES = {name: kind for kind, names in _PYTHON_NAMES.items() for name in (kind, *names)}
_GOOGLE_TYPES = tuple(map(str.upper, _PYTHON_NAMES))
_MAX_TYPE_CHARS = 2000


def take_call(fields: Fields) -> dict[str, Any]:
    fields.unwrap("function")
    if fields.left.get("type") == "server_tool_use":
        raise BadRow(SERVICE_TOOL)
    name, arguments, identity = fields.take("name"), fields.take("arguments"), fields.take("call_id")
    if not isinstance(name, str) or not name:
        raise BadRow('a tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    arguments = to_structure(arguments or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments are not an object. Write them as {name: value}.")
    dump_json(arguments)
    with_id = {} if identity in (None, "") else {"id": to_text(identity, "a tool call's id")}
    return {"type": "function", **with_id, "function": {"name": name, "arguments": arguments}}


def normalise_tools(raw: Any) -> list[dict[str, Any]] | None:
    """Return schemas as {"type": "function", "function": {...}}, or None if there are none."""
    tools = []
    for tool in _list_tools(raw):
        if isinstance(tool, dict) and "function" not in tool:
            tool = {"type": "function", "function": dict(_respell(tool))}
        if not isinstance(tool, dict) or not isinstance(tool["function"], dict) or "name" not in tool["function"]:
            raise BadRow('a tool has no name. Write it as {"name": ..., "description": ..., "parameters": {...}}.')
        if isinstance(parameters := tool["function"].get("parameters"), str):
            tool["function"]["parameters"] = _drop_nulls(to_structure(parameters or "{}", "a tool's parameters"))
        tools.append(tool if "type" in tool else {"type": "function", **tool})
    dump_json(tools)
    return tools or None


def _list_tools(raw: Any) -> Iterator[Any]:
    """Yield each tool, from within the lists and wrappers that Google and Amazon put around them."""
    if isinstance(raw, str) and (raw := raw.strip()):
        raw = to_structure(raw, "the tools")
    for item in to_list(raw or []):
        tool = _drop_nulls(to_structure(item, "a tool"))
        if isinstance(tool, dict) and not _is_function(tool):
            raise BadRow(SERVICE_TOOL)
        is_wrapper = isinstance(tool, dict) and tool.keys().isdisjoint(("name", "function"))
        inside = {spell_key(key): value for key, value in tool.items()} if is_wrapper else {}
        if key := next((key for key in (*TOOL_LISTS, "tool_spec") if key in inside), None):
            yield from map(_lower_types, _list_tools(inside[key]))
        elif inside.keys() != {"cache_point"}:
            yield tool


def _is_function(tool: dict[str, Any]) -> bool:
    """A service's own tool has a type of its own and no schema. At Google and Amazon it has a key of its own."""
    keys = {spell_key(key): value for key, value in tool.items()}
    if "function" in keys:
        return True
    if str(keys.get("type", "function")).lower() != "function":
        return "name" in keys and not keys.keys().isdisjoint(("parameters", "parameter_definitions", *SCHEMAS))
    known = (*TOOL_LISTS, "tool_spec", "tool_choice", "cache_point", "parameters", "parameter_definitions", *SCHEMAS)
    return "name" in keys or not any(isinstance(keys[key], dict | list) for key in keys.keys() - known)


def _respell(function: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in function.items():
        name = key if "parameters" in function else spell_key(key)
        if name in SCHEMAS:
            yield "parameters", value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value
        elif name == "parameter_definitions" and isinstance(value, dict):
            yield "parameters", _build_schema(value)
        elif name not in ("type", "cache_control"):
            yield key, value


def _build_schema(definitions: dict[str, Any]) -> dict[str, Any]:
    """Turn Cohere's {name: {type, description, required}} into a JSON schema."""
    properties = {name: Fields(item, "a tool's parameter").left for name, item in definitions.items()}
    required = [name for name, item in properties.items() if item.pop("required", item.pop("is_required", False))]
    for name, item in properties.items():
        if isinstance(item.get("type"), str):
            properties[name] = _read_type(item.pop("type")) | item
    return {"type": "object", "properties": properties, "required": required}


def _read_type(text: str) -> dict[str, Any]:
    try:
        if len(text) > _MAX_TYPE_CHARS:
            raise ValueError
        return _to_schema(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadRow("a tool's parameter has a type that JSON lacks. Write one such as str or List[int].") from None


def _to_schema(node: ast.expr) -> dict[str, Any]:
    """Turn a Python type into the schema that transformers writes for it."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return _unite([_to_schema(node.left), _to_schema(node.right)])
    inner: list[ast.expr] = []
    if isinstance(node, ast.Subscript):
        inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        node = node.value
    spelling = ast.unparse(node).removeprefix("typing.")
    if (name := spelling.lower()) == "literal":
        values = [ast.literal_eval(item) for item in inner]
        return _unite([_read_type(type(value).__name__) for value in values]) | {"enum": values}
    schemas = [_to_schema(item) for item in inner if ast.unparse(item) != "..."]
    if name in ("union", "optional"):
        return _unite([*schemas, {"type": "null"}] if name == "optional" else schemas)
    if name == "any":
        return {}
    if name not in _JSON_TYPES and not (spelling.isidentifier() and spelling[0].isupper()):
        raise ValueError
    schema: dict[str, Any] = {"type": _JSON_TYPES.get(name, "object")}  # a class of the user's is an object
    if name == "tuple" and len(schemas) > 1:
        schema["prefixItems"] = schemas
    elif schemas and schemas[-1]:
        schema["items" if schema["type"] == "array" else "additionalProperties"] = schemas[-1]
    return schema


def _unite(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    kinds = [kind for at, kind in enumerate(schemas) if kind not in (*schemas[:at], {"type": "null"})]
    if len(kinds) == 1:
        schema = kinds[0]
    elif all(kind.keys() == {"type"} and isinstance(kind["type"], str) for kind in kinds):
        schema = {"type": sorted(kind["type"] for kind in kinds)}
    else:
        schema = {"anyOf": kinds}
    return schema | {"nullable": True} if {"type": "null"} in schemas else schema


def _lower_types(schema: Any) -> Any:
    """Google writes the types of a schema in capitals, which chat templates do not know."""
    if isinstance(schema, list):
        return list(map(_lower_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _GOOGLE_TYPES else _lower_types(value)
        for key, value in schema.items()
    }


def _drop_nulls(schema: Any, keep: tuple[str, ...] = ()) -> Any:
    """A null in a schema comes from merging it with other rows' schemas, unless it is a default or a constant."""
    if isinstance(schema, list):
        return [_drop_nulls(item, keep) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in keep else _drop_nulls(value, () if key == "properties" else ("default", "const"))
        for key, value in schema.items()
        if value is not None or key in keep
    }


def drop_merged_arguments(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Remove null arguments that the called tool does not declare: they are other rows' arguments."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            for tool in tools:
                schema = tool["function"].get("parameters", {})
                if tool["function"]["name"] == function["name"] and isinstance(schema, dict):
                    declared = schema.get("properties", schema)
                    pairs = function["arguments"].items()
                    if isinstance(declared, dict):
                        function["arguments"] = {k: v for k, v in pairs if v is not None or k in declared}
