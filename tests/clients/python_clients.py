"""The tool loops of the Python clients, whole and streamed. run.py starts this."""

import asyncio
import json
import os
import sys
from functools import partial
from pathlib import Path

API_KEY = os.environ["MINIDSV4_API_KEY"]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def read_note(path: str) -> str:
    """Read one note."""
    return Path(path).read_text()


def litellm_loop(provider, base_path, url, task, stream):
    import litellm

    litellm.telemetry = False
    messages = [{"role": "user", "content": task}]
    while True:
        response = litellm.completion(
            model=f"{provider}/tiny",
            api_base=url + base_path,
            api_key=API_KEY,
            messages=messages,
            tools=[
                {"type": "function", "function": {"name": "read_note", "parameters": PARAMETERS}}
            ],
            stream=stream,
        )
        if stream:
            response = litellm.stream_chunk_builder(list(response))
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = read_note(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def agents_loop(url, task, stream, *, chat=False, custom_tool=False, **run_options):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=API_KEY)
    if chat:
        model = agents.OpenAIChatCompletionsModel("tiny", client)
        tools = [agents.function_tool(read_note)]
    else:
        model = agents.OpenAIResponsesModel("tiny", client)
        tools = [agents.function_tool(read_note), agents.WebSearchTool()]
    if custom_tool:
        tools[0] = agents.CustomTool("read_note", "Read one note.", lambda _, text: read_note(text))
    agent = agents.Agent(name="reader", instructions="Be brief.", model=model, tools=tools)

    async def run():
        if not stream:
            return await agents.Runner.run(agent, task, **run_options)
        result = agents.Runner.run_streamed(agent, task, **run_options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


def anthropic_sdk(url, task, stream):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=API_KEY)
    fields = {"model": "tiny", "messages": [{"role": "user", "content": task}]}
    assert client.messages.count_tokens(**fields).input_tokens > 0
    runner = client.beta.messages.tool_runner(
        **fields,
        max_tokens=4096,
        tools=[anthropic.beta_tool(read_note)],
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]},
        stream=stream,
    )
    return runner.until_done().content[-1].text


LOOPS = {
    "litellm_openai": partial(litellm_loop, "openai", "/v1"),
    "litellm_anthropic": partial(litellm_loop, "anthropic", ""),
    "agents_responses": agents_loop,
    "agents_previous_id": partial(agents_loop, auto_previous_response_id=True),
    "agents_chat": partial(agents_loop, chat=True),
    "agents_custom_tool": partial(agents_loop, custom_tool=True),
    "anthropic_sdk": anthropic_sdk,
}

if __name__ == "__main__":
    name, url, task = sys.argv[1:]
    whole = LOOPS[name](url, task, stream=False)
    streamed = LOOPS[name](url, task, stream=True)
    assert whole == streamed, (whole, streamed)
    print(streamed)
