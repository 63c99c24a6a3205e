"""Harmony, gpt-oss's chat format: prompts through the checkpoint's template, and answers by channel."""

import json
import re
from contextlib import suppress
from typing import Any

from deepseek_recipe import Conversation, Message
from pydantic_core import from_json

from minidsv4.errors import RequestError
from minidsv4.text.grammars import DSML, THINKING_END
from minidsv4.text.template import BREAK, ChatTemplate

STOPS = ["<|return|>", "<|call|>"]
TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", *STOPS]
MARK = re.compile(f"({BREAK}(?:{'|'.join(map(re.escape, TOKENS))}))")
EFFORTS = {None: "medium", "none": "low", "minimal": "low", "low": "low", "medium": "medium"}
REASONING, CONTENT, CALL = range(3)  # the order of an answer's parts in every protocol


def effort_of(body: dict[str, Any]) -> str:
    """As any of the protocols asks for it. The library would make both medium and no choice high."""
    asked = body.get("reasoning_effort") or (
        body.get("reasoning") or body.get("output_config") or {}
    ).get("effort")
    return EFFORTS.get(asked, "high")


def render(
    template: ChatTemplate,
    given: Conversation,
    last: Message,
    thinking: bool,
    schema: Any,
    variables: dict[str, Any],
) -> tuple[str, bool]:
    """The prompt, and whether it ends in the final channel. If `last` is a prefix, it is continued."""
    if last.prefix and thinking:
        raise RequestError("this model's reasoning cannot be continued, only its content")
    if unknown := sorted(variables.keys() - {"reasoning_effort", "model_identity"}):
        raise RequestError(f"chat_template_kwargs: {unknown[0]} is not supported")
    tools = [
        {"name": t.name, "description": t.description or "", "parameters": t.parameters}
        for t in given.tools
    ]
    variables = variables | {
        "tools": [{"type": "function", "function": tool} for tool in tools] or None
    }
    history = _history(given.messages[:-1] if last.prefix else given.messages, schema)
    text = template.render(history, False, template.escape(variables))
    reasoning, content = (
        template.escape([last.reasoning_content or "", last.content]) if last.prefix else ("", "")
    )
    if not thinking:  # the model has no switch, so its reasoning is written for it
        text += f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant"
    in_final = last.prefix or not (thinking or tools)
    return text + f"<|channel|>final<|message|>{content}" * in_final, in_final


def _history(messages: list[Message], schema: Any) -> list[dict[str, Any]]:
    """The template drops all but a first system message and a message's first call, and names a result by that call."""
    instructions, history = [], list[dict[str, Any]]()
    for message in messages:
        if message.tool_calls:  # the library has checked that their results follow
            calls = {call.id: call for call in message.tool_calls}
            thinking = "\n\n".join(filter(None, [message.reasoning_content, message.content]))
        elif message.tool_call_id is not None:
            call = calls[message.tool_call_id]
            function = {"name": call.name, "arguments": call.arguments}
            with suppress(
                ValueError
            ):  # a model can write broken JSON, and must get to read the tool's complaint
                function["arguments"] = from_json(call.arguments)
            history.append(
                {"role": "assistant", "thinking": thinking, "tool_calls": [{"function": function}]}
            )
            history.append({"role": "tool", "content": message.content})
            thinking = ""
        elif message.role in ("user", "assistant"):
            history.append({"role": message.role, "content": message.content})
        else:
            instructions.append(message.content)
    if schema is not None:
        instructions.append(
            f"# Response Formats\n\n## answer\n\n{json.dumps(schema, ensure_ascii=False)}"
        )
    return [{"role": "system", "content": "\n\n".join(instructions)}, *history]


class Channels:
    """Respells one answer in DeepSeek's markup, from which the library writes every protocol's events."""

    def __init__(self, thinking: bool, has_tools: bool, in_final: bool) -> None:
        self.has_tools, self.reached = has_tools, REASONING if thinking else CONTENT
        self.part = CONTENT if in_final else None  # None in a header
        self.shown, self.header, self.gap = in_final, "", ""
        self.arguments: str | None = None  # of a call, until its first key is complete

    def read(self, text: str) -> str:
        return "".join(map(self._take, filter(None, MARK.split(text))))

    def close(self) -> str:
        """Ends a call without a first key. DeepSeek's markup holds only objects, so other text is wrapped in one."""
        if self.arguments is None:
            return ""
        wrapped = f'<{BREAK}{DSML} parameter name="arguments" string="true">{self.arguments}</{BREAK}{DSML} parameter>'
        return (
            "" if re.fullmatch(r"\s*(\{\s*\}\s*)?", self.arguments) else wrapped
        ) + f"\n</{BREAK}{DSML} invoke>"

    def _take(self, text: str) -> str:
        if self.part is None and text == BREAK + "<|message|>":
            return self._open()
        if self.part is None or MARK.fullmatch(text):
            self.part, self.header = None, self.header + text
            return ""
        if not self.shown or self.arguments is None:
            return text if self.shown else ""
        self.arguments += text
        if not (first := re.match(r'(?s)\s*\{\s*"([^"]*)"\s*:\s*(\S.*)', self.arguments)):
            return ""
        self.arguments = None  # the library copies a JSON value unread, so all the rest can pass for the first one
        return f'<{BREAK}{DSML} parameter name="{first[1]}" string="false">{first[2]}'

    def _open(self) -> str:
        """A message that would go back in the protocols' order is dropped, and so is all after a call."""
        header, self.header, before = self.header, "", self.reached
        recipient = re.search(r"to=(?:functions\.)?([\w.:-]+)", header)
        name = recipient[1] if recipient and self.has_tools else None
        self.part = CALL if name else REASONING if recipient or "analysis" in header else CONTENT
        self.shown, self.reached = before <= self.part and before != CALL, max(before, self.part)
        if not self.shown:
            return ""
        text = (
            self.gap if self.part == before else BREAK + THINKING_END if before == REASONING else ""
        )
        self.gap, self.arguments = "\n\n", "" if name else None
        return text + (
            f'\n\n<{BREAK}{DSML} calls>\n<{BREAK}{DSML} invoke name="{name}">\n' if name else ""
        )
