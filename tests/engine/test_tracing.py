"""Logits, hidden states and routed experts, from the steps that generate."""

import pytest
import torch
from helpers.checkpoints import CHECKPOINT, IDS, WINDOW, tiny_gpt_oss, tiny_llama
from helpers.engines import PADDED, TRITON, engine_for, on
from helpers.jobs import Job, run
from helpers.oracles import assert_close, reference_model
from transformers import AutoModelForCausalLM

from minidsv4.errors import RequestError
from minidsv4.reference import model as reference


def traced(engine, job, *others):
    traces = []

    def keep(step):
        traces.extend(request.trace for request in engine.requests.values() if request.trace)

    result = run(engine, job, *others, after_step=keep)[0]
    return result, traces[0]


@on([PADDED, TRITON])
def test_a_trace_equals_the_reference_despite_hits_replay_and_rejections(target, monkeypatch):
    engine = engine_for(CHECKPOINT, target, proposals=3, overlap=True)
    run(engine, Job(IDS[:43], 1))
    wanted = dict(return_logits=True, return_hidden_states=[2, 9], return_routed_experts=True)
    result, trace = traced(engine, Job(IDS[:43], 6, **wanted), Job(IDS[70:75], 14))
    assert result.cached_tokens == 0

    routed = []
    route = reference.route
    monkeypatch.setattr(reference, "route", lambda *args: routed.append(route(*args)) or routed[-1])
    start = 43 - WINDOW
    expected = reference_model(CHECKPOINT).forward(IDS[:43] + result.tokens[:-1], start)
    assert_close(trace.stacked_logits(range(42, 48)), expected.logits[-6:])

    hidden_states = trace.stacked_hidden_states(range(48))
    assert hidden_states.keys() == {2, 9} and hidden_states[9][:start].isnan().all()
    assert_close(hidden_states[2], expected.streams[2].values)
    assert_close(hidden_states[9][start:], expected.streams[9].values)

    experts = trace.stacked_experts(range(48))
    assert (experts[:start, engine.config.cut :] == -1).all()
    for layer_id, (topk_ids, _) in enumerate(routed):
        first = 0 if layer_id < engine.config.cut else start
        assert experts[first:, layer_id].tolist() == topk_ids[first - 48 :].tolist()


@pytest.mark.parametrize("model", [tiny_llama, tiny_gpt_oss])
def test_hidden_states_equal_those_of_transformers(model):
    engine = engine_for(model(), decoder_replay="off")
    _, trace = traced(engine, Job(IDS[:30], 2, return_hidden_states=[0, 1]))
    oracle = AutoModelForCausalLM.from_pretrained(model(), dtype=torch.float32)
    expected = oracle(torch.tensor([IDS[:30]]), output_hidden_states=True).hidden_states
    for layer_id, actual in trace.stacked_hidden_states(range(30)).items():
        assert_close(actual, expected[layer_id + 1][0].detach())


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (dict(return_hidden_states=[3]), "layers are 0 to 2"),
        (dict(return_hidden_states=[-1]), "layers are 0 to 2"),
        (dict(return_routed_experts=True), "no experts"),
    ],
)
def test_what_the_model_lacks_is_refused(wanted, words):
    with pytest.raises(RequestError, match=words):
        run(engine_for(tiny_llama()), Job(IDS[:5], **wanted))
