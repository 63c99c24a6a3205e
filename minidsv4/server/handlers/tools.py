"""Prepares a request's tools and its `tool_choice` for deepseek-recipe and the grammar."""

from dataclasses import dataclass
from typing import Any, Literal

from minidsv4.errors import RequestError
from minidsv4.server.field_policy import log_ignored, log_unread_fields
from minidsv4.server.handlers.custom_tools import ToolKey, function_of_custom_tool
from minidsv4.server.protocol import JsonObject, ToolChoice

Protocol = Literal["chat", "responses", "messages"]

# A tool of any other type is run or defined by a hosted service, and the model is not shown it.
CLIENT_TOOL_TYPES = (None, "function", "custom", "namespace")
MAX_CUSTOM_TOOLS = 1024  # Each grows into a function with a schema.
TOOL_FIELDS = (
    "type",
    "name",
    "description",
    "parameters",
    "input_schema",
    "format",
    "strict",
    "defer_loading",
    "execution",
    "function",
    "custom",
    "tools",
)


@dataclass(frozen=True)
class CallPolicy:
    """A `tool_choice` of any protocol."""

    mode: Literal["auto", "none", "required"]
    named_tool: str | None = None
    allowed_names: frozenset[str] | None = None  # None allows all


ANY_OR_NO_CALL = CallPolicy("auto")


def call_policy(choice: Literal["auto", "none", "required"] | ToolChoice) -> CallPolicy:
    """From the `tool_choice` of Chat Completions or the Responses API."""
    if isinstance(choice, str):
        return CallPolicy(choice)
    if choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        names = {_name_of(tool) for tool in allowed.tools if not is_hosted(tool)}
        return CallPolicy(allowed.mode, allowed_names=frozenset(names))
    if choice.type not in ("function", "custom"):
        raise _hosted_tool_forced(choice.type)
    name = (choice.function or choice.custom or choice).name
    if name is None:
        raise RequestError("tool_choice needs the name of a tool")
    return CallPolicy("required", named_tool=name)


def is_hosted(tool: JsonObject) -> bool:
    # deepseek-recipe knows the search for deferred tools that the client itself carries out.
    is_client_search = tool.get("type") == "tool_search" and tool.get("execution") == "client"
    return tool.get("type") not in CLIENT_TOOL_TYPES and not is_client_search


def _hosted_tool_forced(name: str) -> RequestError:
    return RequestError(
        f"tool_choice forces the hosted tool {name[:100]!r}, which is not supported"
    )


def _name_of(tool: JsonObject) -> str:
    nested = tool.get("function") or tool.get("custom")  # as in Chat Completions
    return str((nested if isinstance(nested, dict) else tool).get("name"))


@dataclass(frozen=True)
class Tools:
    # These lack `strict`, under which deepseek-recipe would drop keywords of a schema.
    definitions: list[JsonObject]
    names: frozenset[str]
    strict_names: frozenset[str]  # the tools that had `strict`
    custom: frozenset[ToolKey]  # those whose calls must be translated


def read_tools(
    tools: list[JsonObject], policy: CallPolicy = ANY_OR_NO_CALL, protocol: Protocol = "chat"
) -> Tools:
    """The tools that the model is shown."""
    hosted = [tool for tool in tools if is_hosted(tool)]
    # Without the hosted search, the model could never find a deferred tool.
    can_defer = not any(str(tool["type"]).startswith("tool_search") for tool in hosted)
    can_defer &= not all(tool.get("defer_loading") or is_hosted(tool) for tool in tools)
    reader = _ToolReader(protocol, policy.allowed_names, can_defer)
    definitions = reader.read_list(tools, namespace=None)

    if policy.mode == "required" and policy.named_tool not in reader.names:
        for tool in hosted:
            is_only_choice = policy.named_tool is None and not definitions
            if is_only_choice or policy.named_tool == _name_of(tool):
                raise _hosted_tool_forced(str(tool.get("name") or tool["type"]))
    missing = (policy.allowed_names or frozenset()) - reader.names
    if missing:
        raise RequestError(f"tool_choice allows {min(missing)[:100]}, which is not among the tools")
    return Tools(
        definitions=definitions,
        names=frozenset(reader.names),
        strict_names=frozenset(reader.strict_names),
        custom=frozenset(reader.custom),
    )


class _ToolReader:
    """Rewrites the definitions, and collects the names that it meets."""

    def __init__(
        self, protocol: Protocol, allowed_names: frozenset[str] | None, can_defer: bool
    ) -> None:
        self.names: set[str] = set()
        self.strict_names: set[str] = set()
        self.custom: set[ToolKey] = set()
        self._protocol = protocol
        self._allowed_names = allowed_names
        self._can_defer = can_defer
        self._num_custom_tools = 0

    def read_list(self, tools: list[Any], namespace: str | None) -> list[Any]:
        definitions = []
        for tool in tools:
            if not isinstance(tool, dict):
                definitions.append(tool)  # deepseek-recipe will refuse it.
            elif is_hosted(tool):
                log_ignored(f"tools of type {tool['type']}")
            elif tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
                self.names.add(_name_of(tool))
                members = self.read_list(tool["tools"], namespace=_name_of(tool))
                if members or not tool["tools"]:
                    definitions.append(tool | {"tools": members})
            elif self._is_allowed(_name_of(tool), namespace):
                self.names.add(_name_of(tool))
                definitions.append(self._read_tool(tool, namespace))
        return definitions

    def _is_allowed(self, name: str, namespace: str | None) -> bool:
        allowed = self._allowed_names
        return allowed is None or name in allowed or namespace in allowed

    def _read_tool(self, tool: JsonObject, namespace: str | None) -> JsonObject:
        log_unread_fields("tools", tool, TOOL_FIELDS)
        is_custom = tool.get("type") == "custom"
        if self._protocol == "messages":
            # Here `custom` is an ordinary tool, for which deepseek-recipe wants no type.
            tool = tool | {"input_schema": tool.get("input_schema") or {}}
            if is_custom:
                del tool["type"]
            return self._read_function(tool)

        nested = tool.get("custom" if is_custom else "function")
        definition = nested if self._protocol == "chat" and isinstance(nested, dict) else tool
        # deepseek-recipe has a description of this tool, and writes its calls itself.
        is_apply_patch = namespace is None and tool.get("name") == "apply_patch"
        is_built_in = self._protocol == "responses" and is_apply_patch
        if is_custom and not is_built_in:
            self.custom.add((namespace, _name_of(tool)))
            self._num_custom_tools += 1
            if self._num_custom_tools > MAX_CUSTOM_TOOLS:
                raise RequestError(f"the custom tools exceed the limit of {MAX_CUSTOM_TOOLS}")
            definition = function_of_custom_tool(definition)
            tool = {"type": "function"}
        if self._protocol == "responses":
            return self._read_function(tool | definition)
        log_unread_fields("tools.function", definition, TOOL_FIELDS)
        return self._read_function(tool | {"function": self._read_function(definition)})

    def _read_function(self, function: JsonObject) -> JsonObject:
        function = dict(function)
        if function.pop("strict", False):
            self.strict_names.add(str(function.get("name")))
        if not self._can_defer and self._protocol == "messages":
            function.pop("defer_loading", None)
        for key in ("parameters", "input_schema"):
            schema = function.get(key)
            # Arguments are always an object, so clients do not always say so.
            if isinstance(schema, dict) and "type" not in schema:
                function[key] = {"type": "object"} | (schema or {"properties": {}})
        return function
