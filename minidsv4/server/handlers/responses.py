"""`/v1/responses`."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.tools import read_tools
from minidsv4.server.protocol import ResponsesRequest, schema_of_format
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatPrompt, recipe_request
from minidsv4.text.grammars import OutputConstraints


class ResponsesHandler(ConversationHandler):
    id_prefix = "resp_"
    recipe_request_class = recipe.ResponsesRequest
    recipe_response_class = recipe.ResponsesResponse

    def __init__(self, model: ServedModel, request: ResponsesRequest) -> None:
        tools = read_tools(request.tools)
        sent_fields = request.model_dump(exclude_unset=True)
        with recipe_request(self.recipe_request_class, sent_fields) as original:
            # A response repeats the fields of its request as they were sent.
            self.echoed_fields = original.echo()
            # From a tool's name in the prompt to its namespace and its name within that.
            self.namespace_tools = original.namespace_tool_map(recipe.ConversionOptions())
        strict_in_namespaces = {
            prompt_name
            for prompt_name, (_, local_name) in self.namespace_tools.items()
            if local_name in tools.strict_names
        }

        tool_choice = request.tool_choice
        constraints = OutputConstraints(
            schema=schema_of_format(request.text.format),
            require_tool_call=tool_choice not in ("auto", "none"),
            named_tool=None if isinstance(tool_choice, str) else tool_choice.name,
            single_tool_call=not request.parallel_tool_calls,
            strict_tools=tools.strict_names | strict_in_namespaces,
        )
        body = request.model_dump(include={"input", "instructions", "reasoning"}, exclude_none=True)
        body["tools"] = tools.definitions
        body["tool_choice"] = "none" if tool_choice == "none" else "auto"
        prompt = model.chat_format.build_prompt(self.recipe_request_class, body, constraints)
        super().__init__(model, request, prompt, max_tokens=request.max_output_tokens)

    def make_chunk_generator(self, prompt: ChatPrompt) -> Any:
        generator = super().make_chunk_generator(prompt)
        return generator.with_echo(self.echoed_fields).with_namespace_tool_map(self.namespace_tools)

    def take_events(self, index: int) -> list[dict[str, Any]]:
        events = super().take_events(index)
        for event in events:
            response = event.get("response", event)  # A streamed event wraps the response.
            usage = response.get("usage")
            if usage:
                # The openai package's strict validation requires this field.
                usage["input_tokens_details"]["cache_write_tokens"] = 0
                num_reasoning_tokens = self.parsers[index].num_reasoning_tokens
                usage["output_tokens_details"]["reasoning_tokens"] = num_reasoning_tokens
        return events
