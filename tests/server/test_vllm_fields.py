"""The fields of vLLM's that need a real engine."""

import json
import re

import pytest
from serving import HELLO, THINKING_END

PROMPT = list(range(120, 150))
CONSTRAINTS = [
    ({"regex": r"[a-c]{2}/\d"}, r"[a-c]{2}/\d"),
    ({"choice": ["yes", 'a "no" é', "</think>"]}, r'yes|a "no" é|</think>'),
    ({"json": json.dumps({"enum": [[1], "two"]})}, r'\[1\]|"two"'),
    ({"grammar": 'start: content "!"\ncontent: "up" | "down" // a comment'}, r"(up|down)!"),
    ({"grammar": 'root ::= "x=" digit digit\ndigit ::= [0-9]'}, r"x=\d\d"),
]


@pytest.mark.parametrize(("constraint", "pattern"), CONSTRAINTS)
def test_structured_outputs_hold_for_a_completion_and_after_reasoning(server, constraint, pattern):
    fields = {"structured_outputs": constraint, "max_tokens": 40, "seed": 1}
    (choice,) = server.complete(prompt="a", **fields)["choices"]
    assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"
    answer = server.post(
        "/v1/chat/completions", messages=HELLO, logit_bias={THINKING_END: 7}, **fields
    )
    assert re.fullmatch(pattern, answer["choices"][0]["message"]["content"])


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "a", "json_object": True}, "one of"),
        ({"regex": "("}, "regex"),
        ({"choice": []}, "choice"),
        ({"choice": ["a" * 1000] * 2000}, "exceeds"),
        ({"json": "[" * 1000}, "structured_outputs.json"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "GBNF"),
        ({"grammar": "root ::= " + '"a" ' * 5000}, "limit"),
        ({"structural_tag": "{}"}, "structural_tag"),
    ],
)
def test_a_bad_constraint_is_refused(server, constraint, cause):
    body = {"prompt": "a", "structured_outputs": constraint}
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_prompt_logprobs_are_those_of_echo(server):
    fields = {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 3, "return_token_ids": True}
    chat = server.post("/v1/chat/completions", **fields, logprobs=True, top_logprobs=1)
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1
    prompt = chat["prompt_token_ids"]
    echoed = server.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=3)["choices"][0]
    (choice,) = server.complete(
        prompt_token_ids=prompt, max_tokens=1, prompt_logprobs=3, return_token_ids=True
    )["choices"]
    assert choice["logprobs"] is None and choice["prompt_token_ids"] == prompt
    for entries in (chat["prompt_logprobs"], choice["prompt_logprobs"]):
        assert len(entries) == len(prompt) and entries[0] is None
        for position in range(1, len(prompt)):
            entry = entries[position]
            expected = echoed["logprobs"]["token_logprobs"][position]
            assert entry[str(prompt[position])]["logprob"] == pytest.approx(expected, abs=1e-5)
            by_rank = {top["rank"]: top["logprob"] for top in entry.values()}
            best = max(echoed["logprobs"]["top_logprobs"][position].values())
            assert by_rank[1] == pytest.approx(best, abs=1e-5)
            assert by_rank[1] >= by_rank[2] >= by_rank[3] and len(entry) <= 4


def test_a_response_reports_its_share_of_the_metrics(server):
    names = ["spec_drafts", "spec_accepted_tokens"]
    fields = {"return_engine_stats": True, "ignore_eos": True, "temperature": 0}
    before = [server.metric(f"{name}_total") for name in names]
    stats = server.complete(prompt=PROMPT * 10, n=2, **fields)["usage"]["engine_stats"]
    drafts, accepted = (stats[name] for name in names)
    assert 0 < drafts <= server.metric("spec_drafts_total") - before[0]
    assert accepted <= server.metric("spec_accepted_tokens_total") - before[1]
    assert stats["spec_acceptance_length"] == 1 + accepted / drafts
    assert "engine_stats" not in server.complete(prompt=PROMPT, max_tokens=1)["usage"]

    fields["stream"] = True
    chat = server.post("/v1/chat/completions", messages=HELLO, max_tokens=4, **fields)[-1]
    message = server.post("/v1/messages", messages=HELLO, max_tokens=4, **fields)[-2]
    response = server.post("/v1/responses", input=HELLO, max_output_tokens=4, **fields)[-1]
    for last in (chat, message, response["response"]):
        assert last["usage"]["engine_stats"]["spec_drafts"] > 0
