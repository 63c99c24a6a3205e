"""`/v1/responses`."""

import itertools
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.custom_tools import ResponsesCustomCalls
from minidsv4.server.handlers.history import responses_history
from minidsv4.server.handlers.tools import Tools, call_policy, is_hosted, read_tools
from minidsv4.server.protocol import JsonObject, ResponsesRequest
from minidsv4.server.response_store import StoredConversation
from minidsv4.server.served_model import ServedModel
from minidsv4.server.structured_outputs import content_format
from minidsv4.text.chat_format import ChatPrompt, recipe_request
from minidsv4.text.grammars import OutputConstraints

REASONING_SUMMARIES = ("auto", "concise", "detailed")  # those that deepseek-recipe can repeat


@dataclass(frozen=True)
class ResponsesPrompt:
    prompt: ChatPrompt
    tools: Tools
    # From a tool's name in the prompt to its namespace and its name within that.
    namespace_tools: dict[str, tuple[str, str]]


def build_responses_prompt(
    model: ServedModel, request: ResponsesRequest, conversation: StoredConversation
) -> ResponsesPrompt:
    items = []
    all_tools = list(request.tools)
    for item in conversation.load_items():
        match item:
            case {"type": "additional_tools", "tools": list(more_tools)}:
                all_tools += [tool for tool in more_tools if isinstance(tool, dict)]
            case _:
                items.append(item)
    policy = call_policy(request.tool_choice)
    tools = read_tools(all_tools, policy, "responses")
    with recipe_request(recipe.ResponsesRequest, {"tools": tools.definitions}) as declared:
        namespace_tools = declared.namespace_tool_map(recipe.ConversionOptions())
    strict_in_namespaces = {
        prompt_name
        for prompt_name, (_, local_name) in namespace_tools.items()
        if local_name in tools.strict_names
    }

    constraints = OutputConstraints(
        content=content_format(request),
        require_tool_call=policy.mode == "required",
        named_tool=policy.named_tool,
        single_tool_call=not request.parallel_tool_calls,
        strict_tools=tools.strict_names | strict_in_namespaces,
    )
    effort = request.effort()
    body = {
        "input": responses_history(items, tools.custom),
        "instructions": request.instructions,
        "reasoning": None if effort is None else {"effort": effort},
        "tools": tools.definitions,
        "tool_choice": "none" if policy.mode == "none" else "auto",
    }
    prompt = model.chat_format.build_prompt(recipe.ResponsesRequest, body, constraints)
    return ResponsesPrompt(prompt, tools, namespace_tools)


def _echo(request: ResponsesRequest) -> recipe.ResponsesEcho:
    """A response repeats the fields of its request, as far as they were used."""
    sent = request.model_dump(exclude_unset=True, exclude={"input", "tools"})
    sent["tools"] = [tool for tool in request.tools if not is_hosted(tool)]
    summary = request.reasoning.get("summary")
    sent["reasoning"] = {
        "effort": request.effort(),
        "summary": summary if summary in REASONING_SUMMARIES else None,
    }
    policy = call_policy(request.tool_choice)
    if policy.named_tool is None:
        sent["tool_choice"] = policy.mode
    else:
        tool_type = sent["tool_choice"].get("type", "function")
        sent["tool_choice"] = {"type": tool_type, "name": policy.named_tool}
    with recipe_request(recipe.ResponsesRequest, sent) as original:
        return original.echo()


class ResponsesHandler(ConversationHandler):
    id_prefix = "resp_"
    recipe_request_class = recipe.ResponsesRequest
    recipe_response_class = recipe.ResponsesResponse

    def __init__(
        self, model: ServedModel, request: ResponsesRequest, conversation: StoredConversation
    ) -> None:
        built = build_responses_prompt(model, request, conversation)
        self.echoed_fields = _echo(request)
        self.namespace_tools = built.namespace_tools
        self.custom_calls = ResponsesCustomCalls(built.tools.custom)
        self.conversation = conversation if request.store else None
        self.previous_response_id = request.previous_response_id
        self.sequence_numbers = itertools.count()
        super().__init__(model, request, built.prompt, max_tokens=request.max_output_tokens)

    def make_chunk_generator(self, prompt: ChatPrompt) -> Any:
        generator = super().make_chunk_generator(prompt)
        return generator.with_echo(self.echoed_fields).with_namespace_tool_map(self.namespace_tools)

    def take_events(self, index: int) -> list[dict[str, Any]]:
        events = []
        for event in super().take_events(index):
            events += self.custom_calls.translate_event(event)
        for event in events:
            if self.stream:
                event["sequence_number"] = next(self.sequence_numbers)
            response = event.get("response") if self.stream else event
            if response:
                self._complete(response)
        return events

    def _complete(self, response: JsonObject) -> None:
        """Fill in what deepseek-recipe does not know, and store a response that has ended."""
        response["output"] = list(map(self.custom_calls.translate_item, response["output"]))
        response["store"] = self.conversation is not None
        response["previous_response_id"] = self.previous_response_id
        usage = response["usage"]
        if not usage:
            return
        # The openai package's strict validation requires this field.
        usage["input_tokens_details"]["cache_write_tokens"] = 0
        usage["output_tokens_details"]["reasoning_tokens"] = self.parsers[0].num_reasoning_tokens
        usage |= self.engine_stats()
        if self.conversation:
            self.conversation.save(response)
