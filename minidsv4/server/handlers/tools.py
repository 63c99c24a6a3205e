"""Prepares a request's tool definitions for deepseek-recipe."""

from dataclasses import dataclass
from typing import Any

from minidsv4.errors import RequestError

SUPPORTED_TOOL_TYPES = (None, "function", "custom", "namespace")


@dataclass(frozen=True)
class Tools:
    # These lack `strict`, under which deepseek-recipe would drop keywords of a schema.
    definitions: list[dict[str, Any]]
    strict_names: frozenset[str]  # the tools that had it


def read_tools(tools: list[dict[str, Any]]) -> Tools:
    """Check the tools of any protocol, and set their `strict` flags aside."""
    strict_names = set()

    def without_strict(tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool  # deepseek-recipe will refuse it.
        if tool.get("type") not in SUPPORTED_TOOL_TYPES:
            raise RequestError(f"tools of type {tool['type']!r} are not supported")
        tool = dict(tool)
        if tool.pop("strict", False):
            strict_names.add(str(tool.get("name")))
        if "function" in tool:  # Chat Completions nests the definition.
            tool["function"] = without_strict(tool["function"])
        if isinstance(tool.get("tools"), list):  # A namespace holds further tools.
            tool["tools"] = [without_strict(member) for member in tool["tools"]]
        return tool

    definitions = [without_strict(tool) for tool in tools]
    return Tools(definitions, frozenset(strict_names))
