"""`/v1/chat/completions`, `/v1/responses` and `/v1/messages`.

deepseek-recipe gets the conversation. The sampling fields and whatever must be enforced are read here,
since it would override or ignore some of them.
"""

import time
import uuid
from typing import Any, ClassVar

import deepseek_recipe as recipe

from minidsv4.engine.request import Output
from minidsv4.errors import RequestError
from minidsv4.server.bodies import ChatBody, GenerationBody, MessagesBody, ResponsesBody, schema_of
from minidsv4.server.exchange import Exchange, Served, event
from minidsv4.text.chat import Parser, Turn, reading
from minidsv4.text.grammars import Demands
from minidsv4.text.transcript import Completion, Transcript


class Conversation(Exchange):
    """What the three protocols share."""

    kinds: ClassVar[tuple[str, Any, Any]]  # the ids' prefix, and the library's request and response

    def __init__(self, served: Served, body: GenerationBody, turn: Turn, **more: Any) -> None:
        more["stop_token_ids"] = body.stop_token_ids + (
            [] if body.ignore_eos else served.chat.stops
        )
        super().__init__(
            served, [turn.prompt], body.params(grammar=turn.grammar, **more), body.stream
        )
        self.id, self.created = self.kinds[0] + uuid.uuid4().hex, int(time.time())
        turn.parsing.stop_sequences = self.params.stop
        self.parsers, self.started = [], set[int]()
        for _ in range(self.params.n):
            whole = (
                None
                if self.stream
                else self.kinds[2](self.id, served.name, self.created, len(turn.prompt), 0)
            )
            self.parsers.append(Parser(self.generator(turn), turn, whole))
        spellings = served.chat.spellings
        self.transcripts = [
            Transcript(served.tokenizer, turn.prompt, self.params, p, spellings)
            for p in self.parsers
        ]

    def generator(self, turn: Turn) -> Any:
        return self.kinds[1].chunk_generator(turn.request, self.id, self.served.name)

    def add(self, index: int, output: Output) -> bool:
        transcript, parser = self.transcripts[index], self.parsers[index]
        if index not in self.started:
            self.started.add(index)
            parser.start(len(transcript.prompt), output.cached_tokens)
        finished = transcript.add(output)
        if transcript.finish_reason:
            parser.finish(transcript.finish_reason)
        return finished

    def take(self, index: int) -> list[dict[str, Any]]:
        return self.parsers[index].take()

    def events(self, index: int) -> bytes:
        return b"".join(event(item, item.get("type")) for item in self.take(index))

    def last_events(self) -> bytes:
        return b""

    def whole(self) -> dict[str, Any]:
        return self.take(0)[0]


def read_tools(tools: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], frozenset[str]]:
    """The tools without `strict`, under which the library drops keywords of a schema, and the names that had it."""
    strict = set()

    def relaxed(tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        if tool.get("type") not in (None, "function", "custom", "namespace"):
            raise RequestError(f"tools of type {tool['type']!r} are not supported")
        if tool.get("strict"):
            strict.add(str(tool.get("name")))
        inner = {"function": relaxed(tool["function"])} if "function" in tool else {}
        inner |= (
            {"tools": list(map(relaxed, tool["tools"]))}
            if isinstance(tool.get("tools"), list)
            else {}
        )
        return {key: value for key, value in (tool | inner).items() if key != "strict"}

    return list(map(relaxed, tools)), frozenset(strict)


class Chat(Conversation):
    kinds = "chatcmpl-", recipe.ChatCompletionRequest, recipe.ChatCompletionResponse

    def __init__(self, served: Served, body: ChatBody) -> None:
        self.body = body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs")
        (tools, strict), choice = read_tools(body.tools), body.tool_choice
        named = None if isinstance(choice, str) else choice.function.name
        forced, budget = (
            choice not in ("auto", "none"),
            body.thinking.budget_tokens if body.thinking else None,
        )
        demands = Demands(
            body.answer_schema(), forced, named, not body.parallel_tool_calls, strict, budget
        )
        given = body.model_dump(include={"thinking", "reasoning_effort"}, exclude_none=True)
        variables = dict(body.chat_template_kwargs)
        for name in ("thinking", "enable_thinking") if served.chat.thinks else ():
            if name in variables:
                given["thinking"] = {"type": "enabled" if variables.pop(name) else "disabled"}
        messages = [
            m | {"role": "system"} if m.get("role") == "developer" else m for m in body.messages
        ]
        messages = [
            {"reasoning_content": m.get("reasoning")} | m for m in messages
        ]  # vLLM's name for it
        given |= {
            "messages": messages,
            "tools": tools,
            "tool_choice": "none" if choice == "none" else "auto",
        }
        turn = served.chat.prepare(
            self.kinds[1], given, demands, body.continue_final_message, variables
        )
        top = body.top_logprobs if body.logprobs else None
        super().__init__(served, body, turn, max_tokens=body.most_tokens(), logprobs=top)
        self.head = {
            "id": self.id,
            "object": "chat.completion.chunk",
            "created": self.created,
            "model": served.name,
        }

    def take(self, index: int) -> list[dict[str, Any]]:
        """The library knows one choice and no tokens, and puts usage on the finishing chunk."""
        items, extras = super().take(index), self._extras(self.transcripts[index].take())
        if extras and not items:  # the tokens' text is held back
            items = [self.head | {"choices": [{"delta": {}, "finish_reason": None}]}]
        for item in items:
            item.pop("usage", None)
            item["choices"][0] |= {"index": index} | (extras if item is items[-1] else {})
            item["created"] = self.created
        return items

    def _extras(self, part: Completion) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            piece = self.served.tokenizer.piece(token)
            return {
                "token": piece.decode(errors="replace"),
                "logprob": logprob,
                "bytes": list(piece),
            }

        scores = zip(part.token_ids, part.logprobs, strict=False)
        content = [
            entry(token, own) | {"top_logprobs": [entry(*t) for t in top]}
            for token, (own, top) in scores
        ]
        extras: dict[str, Any] = {"token_ids": part.token_ids} if self.body.return_token_ids else {}
        return extras | {"logprobs": {"content": content}} if self.body.logprobs else extras

    def usage(self) -> dict[str, Any]:
        reasoning = sum(parser.reasoning_tokens for parser in self.parsers)
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}

    def last_events(self) -> bytes:
        return self.usage_and_done(self.head, self.body.stream_options.include_usage)

    def whole(self) -> dict[str, Any]:
        choices = [self.take(index)[0]["choices"][0] for index in range(self.params.n)]
        return self.head | {"object": "chat.completion", "choices": choices, "usage": self.usage()}


class Responses(Conversation):
    kinds = "resp_", recipe.ResponsesRequest, recipe.ResponsesResponse

    def __init__(self, served: Served, body: ResponsesBody) -> None:
        (tools, strict), choice = read_tools(body.tools), body.tool_choice
        with reading(self.kinds[1], body.model_dump(exclude_unset=True)) as original:
            self.echo, self.namespaces = (
                original.echo(),
                original.namespace_tool_map(recipe.ConversionOptions()),
            )
        strict |= {name for name, (_, local) in self.namespaces.items() if local in strict}
        named = None if isinstance(choice, str) else choice.name
        forced = choice not in ("auto", "none")
        demands = Demands(
            schema_of(body.text.format), forced, named, not body.parallel_tool_calls, strict
        )
        given = body.model_dump(include={"input", "instructions", "reasoning"}, exclude_none=True)
        given |= {"tools": tools, "tool_choice": "none" if choice == "none" else "auto"}
        turn = served.chat.prepare(self.kinds[1], given, demands, False, {})
        super().__init__(served, body, turn, max_tokens=body.max_output_tokens)

    def generator(self, turn: Turn) -> Any:
        return super().generator(turn).with_echo(self.echo).with_namespace_tool_map(self.namespaces)

    def take(self, index: int) -> list[dict[str, Any]]:
        items = super().take(index)
        for item in items:
            if usage := item.get("response", item).get("usage"):
                usage["input_tokens_details"]["cache_write_tokens"] = (
                    0  # the openai package requires it
                )
                usage["output_tokens_details"]["reasoning_tokens"] = self.parsers[
                    0
                ].reasoning_tokens
        return items


class Messages(Conversation):
    kinds = "msg_", recipe.MessagesRequest, recipe.MessagesResponse

    def __init__(self, served: Served, body: MessagesBody) -> None:
        (tools, strict), choice = read_tools(body.tools), body.tool_choice
        budget = body.thinking.budget_tokens if body.thinking else None
        budget = budget if budget and budget < body.max_tokens - 1 else None  # else it cannot bind
        forced, named = (
            choice.type in ("any", "tool"),
            choice.name if choice.type == "tool" else None,
        )
        schema = schema_of(body.output_config.format)
        demands = Demands(schema, forced, named, choice.disable_parallel_tool_use, strict, budget)
        include = {"messages": True, "system": True, "thinking": True, "output_config": {"effort"}}
        given = body.model_dump(include=include, exclude_none=True)  # type: ignore[arg-type]
        given |= {
            "tools": tools,
            "tool_choice": {"type": "none" if choice.type == "none" else "auto"},
        }
        turn = served.chat.prepare(self.kinds[1], given, demands, True, {})
        super().__init__(served, body, turn, max_tokens=body.max_tokens)
