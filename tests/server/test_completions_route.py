"""`/v1/completions` and the small routes, and how every route refuses bad input."""

import json
import subprocess

import pytest
from serving import COMMAND, ENVIRONMENT, EOS, HELLO, TOKENIZER

from minidsv4 import SamplingParams

PROMPT = list(range(20, 70))


def test_batches_and_choices_are_the_librarys_answers(server, plain):
    fields = {
        "n": 2,
        "seed": 5,
        "max_tokens": 9,
        "temperature": 0.9,
        "top_p": 0.9,
        "top_k": 50,
        "min_p": 0.01,
    }
    expected = plain.generate(["Hello", "there you"], SamplingParams(**fields))
    whole = server.complete(prompt=["Hello", "there you"], return_token_ids=True, **fields)
    assert [(c["text"], c["token_ids"]) for c in whole["choices"]] == [
        (e.text, e.token_ids) for e in expected
    ]
    *chunks, last = server.complete(
        prompt=["Hello", "there you"], stream=True, stream_options={"include_usage": True}, **fields
    )
    for index, answer in enumerate(expected):
        assert (
            "".join(c["text"] for chunk in chunks for c in chunk["choices"] if c["index"] == index)
            == answer.text
        )
    assert last["choices"] == [] and last["usage"] == whole["usage"]
    assert whole["usage"]["completion_tokens"] == sum(len(answer.token_ids) for answer in expected)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_even_if_cached_or_eos(server, max_tokens):
    fields = {
        "prompt": [PROMPT],
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
        "logit_bias": {EOS: 100},
    }
    first, again = (server.complete(**fields)["choices"][0] for _ in range(2))
    scores = first["logprobs"]["token_logprobs"]
    assert first == again and first["text"] == TOKENIZER.decode(PROMPT)
    assert len(scores) == len(PROMPT) + max_tokens and scores[0] is None and None not in scores[1:]
    assert server.complete(**fields, stream=True)[0]["choices"] == [first]
    late = server.complete(**fields, prompt_logprobs_from=40)["choices"][0]["logprobs"][
        "token_logprobs"
    ]
    assert [score is None for score in late] == [index < 40 for index in range(len(scores))]


def test_a_greedy_token_has_exactly_the_best_logprob(server):
    scores = server.complete(prompt=PROMPT, logprobs=20, max_tokens=12)["choices"][0]["logprobs"]
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]


def test_stops_and_cached_tokens(server):
    prompt = PROMPT[::-1]
    free = server.complete(prompt=prompt, return_token_ids=True)
    tokens = free["choices"][0]["token_ids"]
    stopped = server.complete(prompt=prompt, stop_token_ids=[tokens[3]])
    assert stopped["choices"][0]["text"] == TOKENIZER.decode(tokens[: tokens.index(tokens[3])])
    assert [
        answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in (free, stopped)
    ] == [0, 48]
    assert server.metric("cached_tokens_total") >= 32 and server.metric("spec_drafts_total") > 0


def test_a_response_format(server):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [[1], "two"]}}}
    assert json.loads(
        server.complete(prompt="a", response_format=format)["choices"][0]["text"]
    ) in ([1], "two")


def test_the_small_routes(server):
    tokens = server.post("/tokenize", prompt="é <｜User｜>", add_special_tokens=False)["tokens"]
    assert tokens == TOKENIZER.encode("é <｜User｜>").ids
    assert server.post("/detokenize", tokens=tokens) == {"prompt": "é <｜User｜>"}
    assert server.http.get("/tokenizer_info").json()["eos_token"] == TOKENIZER.id_to_token(EOS)
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 4096


def schema(content):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}
    }


def chain(length):
    definitions = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)} | {
        str(length): False
    }
    return schema({"$ref": "#/$defs/0", "$defs": definitions})


IMAGE = [
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}],
    }
]
BASES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
}
BAD = {
    "/v1/completions": [
        (b"{", "JSON"),
        (b"[]", "object"),
        (b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (b'{"prompt": "\\ud800"}', "JSON"),
        (b'{"prompt": "\xff"}', "JSON"),
        (b'{"prompt": ' + b"[" * 100_000, "recursion"),
        (b" " * (64 << 20), "32 MiB"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "prompts"),
        ({"prompt": [1, 1.5]}, "integer"),
        ({"prompt": [512]}, "vocabulary"),
        ({"prompt": [[1], [-1]], "stream": True}, "vocabulary"),
        ({"prompt": [10**30]}, "vocabulary"),
        ({"prompt": "ab " * 10**6}, "context length"),
        ({"prompt": ["a"] * 100, "n": 100}, "2048"),
        ({"prompt": [[1] * 4000] * 2, "n": 128, "echo": True, "logprobs": 20}, "echoed logprobs"),
        ({"prompt": "a" * 10**7}, "limit"),
        ({"max_tokens": 4096}, "context length"),
        ({"n": 10**9}, "n:"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"best_of": 2}, "best_of"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt": [[1] * 4000] * 2, "n": 128, "prompt_logprobs": 20}, "echoed logprobs"),
        ({"prompt_logprobs_from": 2}, "echo"),
        (schema({"type": "nothing"}) | {"stream": True}, "cannot be enforced"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({}) | {"ignore_eos": True}, "ignore_eos"),
        (
            schema({"type": "object", "properties": {str(name): {} for name in range(600)}}),
            "grammar failed",
        ),
        (chain(4900), "cannot be enforced"),
        (chain(5000), "5000 objects"),
    ],
    "/v1/chat/completions": [
        ({"messages": []}, "messages"),
        ({"messages": IMAGE}, "image_url"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
        (schema({"type": "integer", "maximum": 10**30}), "range"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {
                            "name": "f",
                            "strict": True,
                            "parameters": {"type": "object", "minProperties": 1},
                        },
                    }
                ]
            },
            "strict",
        ),
        ({"chat_template_kwargs": {"thinkng": False}}, "thinkng"),
    ],
    "/v1/responses": [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"n": 2}, "n:"),
    ],
}


@pytest.mark.parametrize("path", BAD)
def test_a_bad_request_is_refused_by_name_and_the_server_goes_on(server, path):
    for body, cause in BAD[path]:
        response = server.http.post(
            path, content=body if isinstance(body, bytes) else json.dumps(BASES[path] | body)
        )
        assert (
            response.status_code in (400, 413) and cause in response.json()["error"]["message"]
        ), cause
    assert server.complete(prompt="a", max_tokens=2)["usage"]["completion_tokens"] == 2


def test_a_body_of_unknown_length_is_limited_too(server):
    assert (
        server.http.post("/tokenize", content=(b" " * (1 << 20) for _ in range(33))).status_code
        == 413
    )


def test_terminal_chat(smollm):
    command = [*COMMAND, "chat", "--url", smollm.url, "--temperature", "0", "--max-tokens", "12"]
    asked = "What is the capital of France?\nWhich city did you just name?\n"
    done = subprocess.run(command, input=asked, capture_output=True, text=True, env=ENVIRONMENT)
    assert (
        done.returncode == 0
        and done.stdout.count("Paris") >= 2
        and done.stdout.count("tokens/s]") == 2
    )
