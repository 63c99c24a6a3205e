"""Turns the content of a message into parts that deepseek-recipe reads.

The library would drop any other part, or put a placeholder in its place, without a word.
"""

import base64
import re
from typing import Any

from minidsv4.errors import RequestError
from minidsv4.server.field_policy import log_ignored, log_unread_fields
from minidsv4.server.protocol import JsonObject

TEXT_TYPES = ("text", "input_text", "output_text")
DOCUMENT_TYPES = ("document", "search_result", "file", "input_file")
# These have a structure that the protocol's adapter or deepseek-recipe checks.
STRUCTURED_TYPES = (
    "message",
    "thinking",
    "reasoning",
    "reasoning_text",
    "tool_use",
    "tool_result",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
# Reasoning that only another service can read, and the records of its hosted tools. What the
# assistant made of them is in its text.
OMITTED_TYPES = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "advisor_tool_result",
    "mcp_tool_listing",
    "mcp_tool_use",
    "mcp_tool_result",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
    "mcp_call",
)
TEXT_DATA_URL = re.compile(r"data:(text/[^;,]*|application/json)(;charset=[^;,]*)?;base64,")


def unreadable(content_type: Any) -> RequestError:
    return RequestError(
        f"content of type {str(content_type)[:100]!r} is not supported: this server reads text only"
    )


def read_content(content: Any, *, text_type: str = "text", in_tool_result: bool = False) -> Any:
    """`content` with its documents as parts of `text_type`.

    An image from the user is refused. One from a tool becomes a note, since the client would send
    it again with every later turn.
    """
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if not isinstance(part, dict):
            parts.append(part)  # deepseek-recipe will refuse it.
            continue
        part_type = part.get("type") or "text"
        if part_type in TEXT_TYPES:
            log_unread_fields("content", part, ("type", "text"))
            parts.append({"type": text_type, "text": part.get("text")})
        elif part_type in STRUCTURED_TYPES:
            parts.append(_read_structured_part(part))
        elif part_type in OMITTED_TYPES:
            log_ignored(f"content of type {part_type}")
        elif (text := _text_of(part)) is not None:
            parts.append({"type": text_type, "text": text})
        elif in_tool_result:
            log_ignored(f"content of type {part_type} in a tool's result")
            kind = "An image" if "image" in str(part_type) else "An attachment"
            note = f"[{kind} was left out here, because this model reads text only.]"
            parts.append({"type": text_type, "text": note})
        else:
            raise unreadable(part_type)
    return parts


def _read_structured_part(part: JsonObject) -> JsonObject:
    read = ("type", "text", "thinking", "id", "name", "input", "tool_use_id", "content")
    log_unread_fields("content", part, read)
    if part["type"] != "tool_result" or not isinstance(part.get("content"), list):
        return part
    # deepseek-recipe reads a reference here, and then shows the deferred tool to the model.
    content: list[Any] = []
    for inner in part["content"]:
        is_reference = isinstance(inner, dict) and inner.get("type") == "tool_reference"
        content += [inner] if is_reference else read_content([inner], in_tool_result=True)
    return part | {"content": content}


def _text_of(part: JsonObject) -> str | None:
    """None if the part holds anything but text."""
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": "file", "file": dict(file)}:  # Chat Completions nests the fields.
            return _document_text(file)
    return _document_text(part) if part["type"] in DOCUMENT_TYPES else None


def _document_text(document: JsonObject) -> str | None:
    """The text under its title. Nothing is fetched."""
    match document:
        case {"source": {"type": "text", "data": str(text)}}:
            pass
        case {"source": {"type": "content", "content": str(text)}}:
            pass
        case {"source": {"type": "content", "content": list(blocks)}} | {"content": list(blocks)}:
            texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
            if not all(isinstance(block_text, str) for block_text in texts):
                return None
            text = "\n\n".join(map(str, texts))
        case {"source": {"type": "base64", "media_type": "text/plain", "data": str(data)}}:
            text = _decode(data)
        case {"file_data": str(url)} if prefix := TEXT_DATA_URL.match(url):
            text = _decode(url[prefix.end() :])
        case _:
            return None
    log_unread_fields("document", {"citations": document.get("citations")}, read=())
    headings = [document.get(name) for name in ("title", "filename", "source", "context")]
    return "\n\n".join([*(heading for heading in headings if isinstance(heading, str)), text])


def _decode(data: str) -> str:
    try:
        return base64.b64decode(data).decode(errors="replace")
    except ValueError as error:
        raise RequestError(f"a document is not valid base64: {error}") from None
